import os
import pickle
import shutil

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.tensor import DTensor

import padertrainer as pt
from padertrainer import cli
from padertrainer.checkpoint import files, parts
from padertrainer.train import hooks
from padertrainer.train.saving import writer
from tests.helpers import assert_equal, every, examples, listing, load, make, on, weights
from tests.ranks.launch import all_succeed, on_ranks
from tests.ranks.test_ranks import Awkward

pytestmark = pytest.mark.skipif(torch.__version__ < '2.13', reason='FSDP needs torch 2.13')


def train(folder, stop, sharded=True, extra=(), **options):
    options.update(parallel='fsdp', sharded_checkpoints=sharded, checkpoint_trigger=every(2))
    trainer = make(folder, Awkward, stop=stop, keep_last=2, **options)
    trainer.register_validation_hook(pt.data.Loader(examples(3)))
    trainer.register_hook([hooks.WeightAveragingHook(0.5), *extra])
    trainer.train(pt.data.Loader(examples(60)), resume='auto')
    return trainer


def folders(run):
    return sorted(path.name.rpartition('.')[0] for path in run.glob('checkpoints/parts/*'))


@pytest.fixture(scope='module')
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp('sharded')
    all_succeed(2, lambda rank: train(folder, 4).iteration)
    return folder


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original, tmp_path / 'run', symlinks=True)


@pytest.mark.parametrize('background_bytes', [0, 10**9])
def test_it_equals_whole_files_and_gathers_nothing(tmp_path, monkeypatch, background_bytes):
    def both(rank):
        def forbid(trainer, checkpoint):
            DTensor.full_tensor = None if trainer.sharded_checkpoints else gather

        def go_back(trainer, summary):
            if trainer.iteration == 6 and not asked:
                asked.append(trainer.roll_back('ckpt_4.pth', 0.5))

        gather, results = DTensor.full_tensor, []
        allow = on(priority=0, pre_step=lambda t: setattr(DTensor, 'full_tensor', gather))
        for name, stops in (('whole', [8]), ('parts', [2, 8])):
            asked = []
            for stop in stops:
                extra = [on(on_save_checkpoint=forbid, post_optimize=go_back), allow]
                trainer = train(tmp_path / name, stop, name == 'parts', extra)
            scores = [
                trainer.test(pt.data.shard(examples(2)), checkpoint=x) for x in ('best', 'average')
            ]
            results.append((weights(trainer), scores))
        assert_equal(*results)

    monkeypatch.setattr(writer, 'BACKGROUND_BYTES', background_bytes)
    all_succeed(2, both)
    whole, joined = (
        files.load(tmp_path / x / 'checkpoints/ckpt_8.pth') for x in ('whole', 'parts')
    )
    for entry in ('model', 'averaged_model'):
        assert_equal(whole[entry], joined[entry])
    assert_equal(whole['optimizer']['state'], joined['optimizer']['state'])
    assert listing(tmp_path / 'parts') == [*listing(tmp_path / 'whole'), 'parts']
    assert folders(tmp_path / 'parts') == [x for x in listing(tmp_path / 'whole') if x[5].isdigit()]


def test_it_resumes_on_any_number_of_ranks(run):
    all_succeed(3, lambda rank: train(run, 6).iteration)
    assert len(load(run)['parts']['checksums']) == 4
    train(run, 12)
    assert load(run)['optimizer']['state'][0]['step'] == 12 and 'parts' not in load(run)
    assert set(folders(run)) <= set(listing(run)) and 'ckpt_6.pth' not in folders(run)


def test_the_commands_and_torchs_own_reader(run, tmp_path):
    assert cli.main(['status', '--verify', str(run)]) == 0
    assert (
        cli.main(['export', str(run), '-o', str(tmp_path / 'a.pth'), '--checkpoint', 'latest']) == 0
    )
    small = load(run)
    dcp_to_torch_save(run / 'checkpoints/parts' / small['parts']['folder'], tmp_path / 'b.pth')
    key = small['averaged_model']['first.weight'][parts.MARKER]
    assert_equal(
        torch.load(tmp_path / 'a.pth')['first.weight'], torch.load(tmp_path / 'b.pth')[key]
    )


@pytest.mark.parametrize(
    'harm', [os.remove, lambda path: path.write_bytes(path.read_bytes()[:-1] + b'x')]
)
@pytest.mark.parametrize('name', ['__1_0.distcp', '.metadata'])
def test_a_damaged_part_is_named_and_passed_over(run, capsys, harm, name):
    harm(next(run.glob(f'checkpoints/parts/ckpt_4.*/{name}')))
    assert cli.main(['status', '--verify', str(run)]) == 1 and name in capsys.readouterr().err
    trainer = make(run, Awkward)
    with pytest.warns(UserWarning) as said:
        trainer.load_checkpoint()
    assert trainer.iteration == 2 and 'passing over' in str(said[0].message)


def test_the_metadata_runs_no_code(run):
    class Planted:
        def __reduce__(self):
            return os.mkdir, (str(run / 'planted'),)

    small = load(run)
    path = run / 'checkpoints/parts' / small['parts']['folder'] / '.metadata'
    path.write_bytes(pickle.dumps(Planted()))
    small['parts']['checksums']['.metadata'] = parts.checksum(path)
    torch.save(small, run / 'checkpoints/ckpt_4.pth')
    with pytest.raises(ValueError, match='could run code'):
        make(run, Awkward).load_checkpoint()
    assert not (run / 'planted').exists()


def test_a_nan_in_one_ranks_part_is_not_saved(run):
    def spoil(trainer, summary):
        if trainer.rank == 1 and trainer.iteration == 5:
            state = trainer.optimizer.optimizer.state[trainer.model.first.weight]
            state['exp_avg'].to_local().fill_(torch.nan)

    results = on_ranks(2, lambda rank: train(run, 6, extra=[on(post_optimize=spoil)]).iteration)
    assert all('no checkpoint is saved' in str(error) for error in results)
    assert load(run)['iteration'] == 4
