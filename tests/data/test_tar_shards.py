import gzip
import io
import os
import pickle
import resource
import shutil
import subprocess
import tarfile

import numpy as np
import pytest

from padertrainer.data import Loader, TarShards, mix, tar_index
from tests.data.test_loader import epoch_of
from tests.data.test_mixture import flat
from tests.helpers import assert_equal, example, make, weights

webdataset = pytest.importorskip('webdataset')
pytestmark = pytest.mark.usefixtures('own_cache')


def write(folder, shards=12, each=10, name='part'):
    folder.mkdir(exist_ok=True)
    with webdataset.ShardWriter(f'{folder}/{name}-%03d.tar', maxcount=each, verbose=0) as writer:
        for index in range(shards * each):
            files = {'txt': str(index), 'left.WAV': bytes(index * 7)}
            writer.write({'__key__': f'{name}/größe_{index}', **files})
    return sorted(folder.glob(f'{name}-*.tar'))


def number(item):
    return int(item['txt'])


def pack(path, files, mode='w', time=0):
    with tarfile.open(path, mode) as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(text), time
            archive.addfile(member, io.BytesIO(text.encode()))
    return path


def test_items_are_those_that_webdataset_reads(tmp_path):
    paths = write(tmp_path / 'a [b]', 3)
    theirs = webdataset.WebDataset(list(map(str, paths)), shardshuffle=False)
    expected = [{key: x[key] for key in ('__key__', 'txt', 'left.wav')} for x in theirs]
    folder = paths[0].parent
    for given in (paths, folder, reversed(paths), f'{folder}/part-{{000..002}}.tar'):
        assert list(TarShards(given)) == expected
    shards = TarShards(f'{tmp_path}/*/part-*.tar', number)
    assert (len(shards), shards[-1], shards[np.int32(4)]) == (30, 29, 4)
    assert list(pickle.loads(pickle.dumps(shards))) == list(range(30))


def test_shards_made_with_tar(tmp_path):
    folder = tmp_path / 'corpus' / ('long' * 40)
    folder.mkdir(parents=True)
    for name in ('a.wav', 'a.txt', 'b.wav', '._b.wav', '.DS_Store', 'README'):
        (folder / name).write_text(name)

    def items(*arguments):
        subprocess.run(['tar', 'cf', tmp_path / 'x.tar', '-C', folder, *arguments], check=True)
        return list(TarShards(tmp_path / 'x.tar'))

    for kind in ('gnu', 'pax'):
        assert items('--sort=name', f'--format={kind}', '-C', '..', folder.name) == [
            {'__key__': f'{folder.name}/a', 'txt': b'a.txt', 'wav': b'a.wav'},
            {'__key__': f'{folder.name}/b', 'wav': b'b.wav'},
        ]
    assert items('a.wav', 'b.wav', 'README', 'a.txt') == [
        {'__key__': 'a', 'wav': b'a.wav', 'txt': b'a.txt'},
        {'__key__': 'b', 'wav': b'b.wav'},
    ]
    (folder / 'c.wav').symlink_to('a.wav')
    with pytest.raises(ValueError, match=r"'c.wav' only as a link.*--dereference"):
        items('c.wav')
    with pytest.raises(ValueError, match='hold no items'):
        items('README')


@pytest.mark.parametrize('kind', ['gnu', 'pax'])
def test_a_sparse_file_has_its_zeros(tmp_path, kind):
    with open(tmp_path / 'a.raw', 'wb') as file:
        file.seek(2**20)
        file.write(b'end')
    (tmp_path / 'b.raw').write_text('b')
    command = ['tar', 'cf', 'x.tar', '--sparse', f'--format={kind}', 'a.raw', 'b.raw']
    subprocess.run(command, cwd=tmp_path, check=True)
    assert [x['raw'] for x in TarShards(tmp_path / 'x.tar')] == [bytes(2**20) + b'end', b'b']


def test_an_error_in_decode_ends_no_loop_and_names_the_item(tmp_path):
    with pytest.raises(IndexError) as caught:
        list(TarShards(write(tmp_path, 2, 2), lambda item: 'abc'[int(item.pop('txt'))]))
    [note] = caught.value.__notes__
    assert f"'part/größe_3' of the shard {tmp_path}/part-001.tar" in note
    assert "['left.wav', 'txt']" in note


def test_a_shard_that_is_still_compressed_is_not_passed_over(tmp_path):
    paths = write(tmp_path, 2, 2)
    paths[1].with_suffix('.tar.gz').write_bytes(gzip.compress(paths[1].read_bytes()))
    assert len(TarShards(tmp_path)) == 4
    paths[1].unlink()
    for given in (tmp_path, tmp_path / 'part-*.tar', paths):
        with pytest.raises(ValueError, match=r'part-001.tar.gz is compressed'):
            TarShards(given)


def test_the_index_is_built_once_and_again_after_a_change(tmp_path, own_cache, monkeypatch):
    paths, scans, scan = write(tmp_path / 'corpus', 3), [], tar_index._scan
    monkeypatch.setattr(tar_index, '_scan', lambda path: scans.append(path) or scan(path))
    old = TarShards(paths)
    assert len(TarShards(paths)) == 30 and scans == paths == sorted(paths[0].parent.iterdir())
    times = paths[0].stat()
    write(tmp_path / 'corpus', 1, 9)
    with pytest.raises(RuntimeError, match=r'part-000.tar has changed while it was in use'):
        old[0]
    assert scans[3:] == paths[:1]
    os.utime(paths[0], ns=(times.st_atime_ns, times.st_mtime_ns))
    assert len(TarShards(paths)) == 29 and scans[4:] == paths[:1]
    for path in own_cache.rglob('*.npz'):
        path.write_bytes(path.read_bytes()[:-9])
    assert len(TarShards(paths)) == 29
    monkeypatch.setenv('XDG_CACHE_HOME', str(paths[0]))
    with pytest.warns(UserWarning, match='cannot be cached'):
        assert len(TarShards(paths)) == 29


def test_a_cut_missing_or_compressed_shard_is_named(tmp_path):
    paths = write(tmp_path, 2)
    content, end = paths[1].read_bytes(), int(tar_index.index(paths[1]).spans.max())
    damaged = content[:4096] + b'x' * 2048 + content[6144:]
    cuts = [content[:size] for size in (0, 100, 512, 700, 4096, end)]
    unfinished = [content[:size].ljust(len(content), b'\0') for size in (0, 4096, end // 2)]
    for cut in (
        *cuts,
        *unfinished,
        damaged,
        content * 2,
        tarfile.TarInfo('a' * 95 + '.wav').tobuf(),
    ):
        paths[1].write_bytes(cut)
        with pytest.raises(ValueError, match=r'part-001.tar is cut off or damaged. Copy'):
            TarShards(paths)
    paths[1].write_bytes(gzip.compress(content))
    with pytest.raises(ValueError, match=r'part-001.tar is compressed.*gunzip'):
        TarShards(paths)
    paths[1].unlink()
    with pytest.raises(FileNotFoundError, match=r'part-001.tar is missing'):
        TarShards(paths)


def test_a_shard_with_a_long_hole_is_refused(tmp_path):
    path = pack(tmp_path / 'a.tar', {f'{n}.txt': 'x' for n in range(300)})
    content = path.read_bytes()
    path.write_bytes(content[:10_240] + bytes(102_400) + content[112_640:])
    with pytest.raises(ValueError, match='a.tar is cut off or damaged'):
        TarShards(path)


@pytest.mark.parametrize('blocks', [1, 20, 128, 2048])
def test_a_shard_may_be_padded_to_its_record_size_or_be_empty(tmp_path, blocks):
    pack(tmp_path / 'empty.tar', {})
    for size in (1, 8704, 9216):  # The last two leave the least and the most padding in 20 blocks.
        (tmp_path / 'a.raw').write_bytes(bytes(size))
        subprocess.run(['tar', f'-b{blocks}', '-cf', 'x.tar', 'a.raw'], cwd=tmp_path, check=True)
        assert list(TarShards(tmp_path)) == [{'__key__': 'a', 'raw': bytes(size)}]


def test_the_case_of_an_ending_does_not_matter(tmp_path):
    pack(tmp_path / 'a.tar', {'a.txt': '1'}), pack(tmp_path / 'B.TAR', {'b.txt': '2'})
    for given in (tmp_path, tmp_path / '*.tar'):
        assert TarShards(given).keys() == ['b', 'a']
    (tmp_path / 'C.TGZ').write_bytes(gzip.compress((tmp_path / 'a.tar').read_bytes()))
    with pytest.raises(ValueError, match='C.TGZ is compressed'):
        TarShards(tmp_path)


@pytest.mark.parametrize('top', ['', './', '../', 'home/.cache/corpus/'])
def test_hidden_folders_are_passed_over_unless_they_hold_everything(tmp_path, top):
    names = ['.git/x.txt', 'a.txt', 'in/.ipynb_checkpoints/b-checkpoint.txt', 'in/b.txt']
    shards = TarShards(pack(tmp_path / 'x.tar', {top + name: '1' for name in names}))
    assert shards.keys() == [x['__key__'] for x in shards] == [f'{top}a', f'{top}in/b']


@pytest.mark.parametrize('name', ['./a.txt', 'a.txt'])
def test_an_appended_file_replaces_the_earlier_one(tmp_path, capsys, name):
    path = pack(tmp_path / 'x.tar', {'./a.txt': 'old', './a.wav': 'a', './b.txt': 'b'})
    shards = TarShards(pack(path, {name: 'new'}, 'a'))
    assert shards.keys() == ['./a', './b']
    assert shards[0] == {'__key__': './a', 'txt': b'new', 'wav': b'a'}
    assert 'replace 1 of the 4 files' in capsys.readouterr().out


def test_a_touched_shard_goes_on_and_a_rewritten_one_does_not(tmp_path):
    path = pack(tmp_path / 'x.tar', {'a.txt': '1', 'b.txt': '2'})
    shards = TarShards(path, number)
    assert shards[0] == 1
    os.utime(path, (5, 5))
    assert list(Loader(shards, shuffle=False, workers=1)) == list(shards) == [1, 2]
    pack(path, {'a.txt': '3', 'b.txt': '4'}, time=1)
    for use in (lambda: shards[0], shards.keys):
        with pytest.raises(RuntimeError, match='x.tar has changed while it was in use'):
            use()
    os.truncate(path, 700)
    with pytest.raises(RuntimeError, match='x.tar has changed while it was in use'):
        shards[0]


def test_all_shards_share_one_limit_of_open_files_and_close_them(tmp_path):
    def open_files():
        return len(os.listdir('/dev/fd'))

    paths, limits = write(tmp_path, 10, 1), resource.getrlimit(resource.RLIMIT_NOFILE)
    sources, before = [TarShards(paths, number) for _ in range(30)], open_files()
    resource.setrlimit(resource.RLIMIT_NOFILE, (before + 200, limits[1]))
    try:
        assert [list(source) for source in sources] == [list(range(10))] * 30
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert open_files() > before
    del sources
    assert open_files() <= before


def test_lengths_by_key_need_no_order_and_no_item(tmp_path, own_cache):
    paths = write(tmp_path / 'corpus', 3)
    unread = TarShards(paths, lambda item: 1 / 0)
    shutil.rmtree(own_cache)
    assert unread.keys() == [item['__key__'] for item in TarShards(paths)]
    listed = np.random.default_rng(0).uniform(1, 9, 30).tolist()
    by_key = {'other': 99, **dict(sorted(zip(unread.keys(), listed, strict=True)))}
    mixture = mix({'tar': unread, 'list': [0]}, {'tar': 9, 'list': 1})
    for data, wrap in (unread, lambda x: x), (mixture, lambda x: {'tar': x, 'list': [2]}):
        a, b = (Loader(data, lengths=wrap(x), max_padded_length=20) for x in (listed, by_key))
        assert a.checksum() == b.checksum() and list(a.plan()) == list(b.plan())
    with pytest.raises(ValueError, match="2 items have the key 'part/größe_0'"):
        Loader(TarShards(paths * 2), 2, lengths=by_key)


@pytest.mark.parametrize('is_mixed', [False, True])
@pytest.mark.parametrize('limit', [None, 40])
def test_few_shards_are_in_use_at_a_time(tmp_path, is_mixed, limit):
    data = TarShards(write(tmp_path, 12, 20), number, open_shards=3)
    lengths = np.random.default_rng(0).uniform(1, 9, 240)
    if is_mixed:
        data = mix({'tar': data, 'list': [-1] * 7}, {'tar': 2, 'list': 1}, 360)
        lengths = {'tar': lengths, 'list': range(1, 8)}
    options = {'lengths': lengths, 'max_padded_length': limit} if limit else {'batch_size': 5}
    loader, first_shards = Loader(data, collate_fn=list, seed=0, **options), set()
    for epoch in range(3):
        batches = epoch_of(loader, epoch)
        items = np.array([item for item in flat(batches) if item >= 0])
        assert sorted(items) == list(range(240)) and len(batches) == len(loader)
        spans = [np.flatnonzero(items // 20 == shard)[[0, -1]] for shard in range(12)]
        in_use = [sum(first <= at <= last for first, last in spans) for at in range(240)]
        assert np.median(in_use) == 3 and max(in_use) <= 6
        first_shards.add(frozenset(items[:20] // 20))
    assert len(first_shards) == 3


def test_a_resume_with_other_workers_and_a_moved_corpus_is_exact(tmp_path, capsys):
    def run(folder, stop, corpus, workers=0):
        shards = TarShards(tmp_path / corpus, lambda item: example(number(item)), open_shards=2)
        trainer = make(tmp_path / folder, stop=stop)
        trainer.train(Loader(shards, workers=workers), resume='auto')
        return weights(trainer)

    write(tmp_path / 'here', 4, 3)
    whole = run('whole', 18, 'here')
    run('parts', 7, 'here', workers=2)
    (tmp_path / 'here').rename(tmp_path / 'there')
    assert_equal(run('parts', 18, 'there'), whole)
    write(tmp_path / 'there', 1, 2)
    run('parts', 19, 'there')
    assert 'Loader.items changed from 12 to 11.' in capsys.readouterr().out
