"""Pipes, loggers, signals, workers and other people's files cost no run."""

import errno
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
import zipfile

import lazy_dataset
import pytest
import torch
from torch.utils.data import DataLoader

from padertrainer.checkpoint import files
from padertrainer.cli import main
from padertrainer.train import hooks
from tests import sources
from tests.helpers import (
    Scored,
    assert_equal,
    curves,
    every,
    examples,
    forked,
    link,
    listing,
    load,
    make,
    on,
    python,
    script,
)
from tests.train.test_signals import sender


@pytest.mark.parametrize('number', [signal.SIGINT, signal.SIGTERM])
def test_a_pipe_whose_reader_has_died_with_the_signal(tmp_path, number):
    source = f"""
        import os, signal
        from tests.helpers import *
        # torch imports it at exit if it can, and an import there makes Python forget the Ctrl-C.
        with contextlib.suppress(ImportError):
            import tabulate
        signal.signal(signal.SIGINT, signal.default_int_handler)
        read, write = os.pipe()
        os.dup2(write, 1), os.dup2(write, 2)
        def cut(trainer, *args):
            if trainer.iteration == 2:
                os.close(read), os.kill(os.getpid(), {number})
            print('a hook of the user', flush=True)
        trainer = make({str(tmp_path)!r}, stop=9)
        trainer.register_hook(on(post_step=cut, close=lambda t: (t.storage_dir / 'closed').touch()))
        trainer.train(examples(9))
    """
    python(script(tmp_path / 'train.py', source), status=143 if number == 15 else -number)
    assert link(tmp_path) == 'ckpt_3.pth' and (tmp_path / 'closed').exists()


def test_without_streams(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, 'stdout', None)
    monkeypatch.setattr(sys, 'stderr', None)
    trainer = make(tmp_path)
    trainer.register_validation_hook(examples(1))
    trainer.train(examples(2))
    assert link(tmp_path) == 'ckpt_4.pth'


def full(*args):
    raise OSError(errno.ENOSPC, 'full')


@pytest.mark.parametrize('log', ['stdout', 'jsonl', 'hook', 'writer'])
def test_a_full_log_warns_once(tmp_path, monkeypatch, log):
    trainer = make(tmp_path, summary_trigger=every(1))
    trainer.register_hook(on(post_step=lambda *_: print('text', flush=True)))
    if log == 'stdout':
        monkeypatch.setattr(sys, 'stdout', open('/dev/full', 'w'))  # noqa: SIM115
    elif log == 'writer':
        methods = {'add_scalar': full, 'close': lambda _: None}
        trainer.writer_cls = lambda folder: type('Writer', (), methods)()
    else:
        trainer.register_hook(
            hooks.JsonlLoggerHook('/dev/full') if log == 'jsonl' else on(on_summary=full)
        )
    with pytest.warns(UserWarning, match='The run goes on') as caught:
        trainer.train(examples(2))
    assert len(caught) == 1 and link(tmp_path) == 'ckpt_4.pth'


@pytest.mark.parametrize(
    ('event', 'iteration', 'saved'),
    [
        ('setup', -1, 0),
        ('on_train_start', 0, 0),
        *((e, 4, 4) for e in ('on_train_end', 'close', 'teardown')),
    ],
)
def test_a_signal_at_either_end(tmp_path, event, iteration, saved):
    def train():
        trainer = make(tmp_path)
        marks = {name: lambda *_, n=name: (tmp_path / n).touch() for name in ('close', 'teardown')}
        trainer.register_hook([sender(event, iteration), on(**marks)])
        trainer.train(examples(2))

    assert forked(train) == 143
    assert load(tmp_path)['iteration'] == saved and {'close', 'teardown'} < set(
        os.listdir(tmp_path)
    )


def slow(item):
    time.sleep(0.02)
    return item


def peeked():
    loader = DataLoader(sources.Items(slow, 50), None, num_workers=2, persistent_workers=True)
    next(iter(loader))
    return loader


def pool(backend):
    return lambda: lazy_dataset.new(examples(50)).map(slow).prefetch(2, 2, backend=backend)


@pytest.mark.timeout(60)
@pytest.mark.parametrize('send', [os.killpg, os.kill])
@pytest.mark.parametrize('source', [peeked, pool('concurrent_mp'), pool('multiprocessing')])
def test_forked_workers_of_any_kind(tmp_path, source, send):
    def train():
        trainer = make(tmp_path, stop=9, virtual_minibatch_size=5)
        trainer.register_hook(sender('on_train_batch_start', 1, send=send))
        trainer.train(source())

    assert forked(train) == 143
    assert load(tmp_path)['model']['norm.num_batches_tracked'] == 10


def test_workers_wait_for_a_trainer_that_notices_the_signal_late(tmp_path):
    def send(trainer, example):
        if example['id'] == 9:
            for worker in multiprocessing.active_children():
                os.kill(worker.pid, signal.SIGUSR1)
            time.sleep(1)  # as long as a slow native call
            os.kill(os.getpid(), signal.SIGUSR1)

    def train():
        trainer = make(tmp_path, stop=9, virtual_minibatch_size=8)
        trainer.register_hook(on(on_train_batch_start=send))
        trainer.train(DataLoader(examples(50), None, num_workers=1))

    assert forked(train) == 138
    assert load(tmp_path)['model']['norm.num_batches_tracked'] == 16


@pytest.mark.parametrize('method', ['spawn', 'forkserver'])
def test_workers_of_any_start_method(tmp_path, method):
    source = f"""
        import os, signal, time
        from tests.helpers import *
        def send(trainer, example):
            if example['id'] == 9:
                os.killpg(os.getpid(), signal.SIGUSR1), time.sleep(1)
        if __name__ == '__main__':
            os.setpgid(0, 0)
            trainer = make({str(tmp_path)!r}, stop=9, virtual_minibatch_size=8)
            trainer.register_hook(on(on_train_batch_start=send))
            options = dict(num_workers=1, multiprocessing_context={method!r})
            trainer.train(torch.utils.data.DataLoader(examples(50), None, **options))
    """
    result = python(script(tmp_path / 'train.py', source), status=138)
    assert load(tmp_path)['model']['norm.num_batches_tracked'] == 16
    assert 'loading failed' not in result.stderr


def terminate_a_tool(item):
    tool = subprocess.Popen(['sleep', '5'])
    tool.terminate()
    return {**item, 'status': tool.wait()}


def test_what_a_worker_or_a_hook_starts_can_be_terminated(tmp_path):
    def look(trainer, example):
        process = multiprocessing.get_context('fork').Process(target=sum, args=[range(10**11)])
        process.start()
        time.sleep(0.2)
        process.terminate()
        process.join()
        statuses.extend([example['status'], process.exitcode])

    trainer, statuses = make(tmp_path, stop=1), []
    trainer.register_hook(on(on_train_batch_start=look))
    trainer.train(DataLoader(sources.Items(terminate_a_tool, 1), None, num_workers=1))
    assert statuses == [-signal.SIGTERM] * 2


@pytest.mark.parametrize('transform', [dict, sources.augment], ids=['plain', 'random'])
def test_loading_that_fails_with_the_signal_is_saved_and_resumes_exactly(tmp_path, transform):
    def train(name, fails=False):
        def tool(item):
            if fails and item['id'] == 3:
                os.kill(os.getpid(), signal.SIGTERM)
                raise subprocess.CalledProcessError(-15, 'sox')
            return transform(item)

        make(tmp_path / name, stop=8).train(sources.loader(tool, shuffle=False), resume='auto')

    assert forked(train, 'b', True) == 143 and link(tmp_path / 'b') == 'ckpt_3.pth'
    train('a'), train('b')
    assert_equal(load(tmp_path / 'a')['model'], load(tmp_path / 'b')['model'])


@pytest.mark.filterwarnings('ignore:Using ckpt_4.pth, passing over')
@pytest.mark.parametrize(
    'add',
    [
        lambda folder: (folder / 'ckpt_3.pth').symlink_to('archive/ckpt_3.pth'),
        lambda folder: (folder / 'ckpt_99.pth').symlink_to('ckpt_99.pth'),
        lambda folder: (folder / 'ckpt_1.pth').mkdir(),
        lambda folder: (folder / '.ckpt_7.pth.tmp').mkdir(),
        lambda folder: torch.save(torch.nn.Linear(1, 1), folder / 'ckpt_best_mine.pth'),
        lambda folder: torch.save({'weight': torch.ones(1)}, folder / 'ckpt_3.pth'),
    ],
)
def test_stray_files(tmp_path, add):
    make(tmp_path).train(examples(2))
    add(tmp_path / 'checkpoints')
    make(tmp_path, stop=6, keep_last=1).train(examples(2), resume=True)
    assert link(tmp_path) == 'ckpt_6.pth'


@pytest.mark.parametrize('remove', [shutil.rmtree, lambda path: path.rename(f'{path}_moved')])
@pytest.mark.parametrize('period', [2, 99])
def test_a_folder_that_vanishes(tmp_path, monkeypatch, remove, period):
    monkeypatch.setattr(
        'padertrainer.train.saving.checkpoints._SECONDS_BETWEEN_LOOKS', 0 if period > 9 else 99
    )
    folder, saved = tmp_path / 'run', []
    trainer = make(folder, Scored([0, 1, 2, 3]), stop=6, checkpoint_trigger=every(period))
    trainer.register_validation_hook(examples(1), 'score')
    second_job = lambda: make(folder).train(examples(2), resume='auto')  # noqa: E731
    trainer.register_hook(
        on(
            post_optimize=lambda t, _: t.iteration == 2 and remove(folder),
            on_checkpoint_saved=lambda t, _: saved.append(t.iteration),
            on_train_end=lambda t: saved.append(forked(second_job)),
        )
    )
    with pytest.warns(UserWarning, match='moved or deleted'):
        trainer.train(examples(9))
    assert saved == ([0, 2, 4, 6, 1] if period == 2 else [0, 3, 6, 1])
    assert load(folder, 'best_score') and curves(folder)['validation/score']


@pytest.mark.parametrize('place', [(zipfile, '_EndRecData'), (torch, 'load')])
@pytest.mark.parametrize('failures', [1, 999])
def test_a_read_error_is_no_damage(tmp_path, monkeypatch, place, failures):
    def flaky(*args, **kwargs):
        if next(left) > 0:
            raise OSError(errno.ESTALE, 'Stale file handle')
        return function(*args, **kwargs)

    make(tmp_path).train(examples(2))
    function, left = getattr(*place), iter(range(failures, -999, -1))
    monkeypatch.setattr(*place, flaky)
    trainer = make(tmp_path)
    if failures == 1:
        trainer.load_checkpoint()
        assert trainer.iteration == 4
    else:
        with pytest.raises(OSError, match='Stale file handle'):
            trainer.load_checkpoint()


def test_a_device_that_is_not_there_is_no_damage(tmp_path):
    make(tmp_path).train(examples(2))
    with pytest.raises(RuntimeError, match='CUDA device') as error:
        make(tmp_path).load_checkpoint('cuda:99')
    assert 'damaged' not in str(error.value)


@pytest.mark.parametrize(
    ('edit', 'message'),
    [
        (lambda c: c.pop('epoch'), "['epoch'] is missing"),
        (lambda c: c.pop('iteration'), "['iteration'] is missing"),
        (lambda c: c.update(iteration='4'), "['iteration'] is a str, not a whole number"),
        (lambda c: c['optimizer'].pop('param_groups'), "['optimizer']['param_groups'] is missing"),
        (lambda c: c['run']['ranks'][0].pop('feed'), "['run']['ranks'][0]['feed'] is missing"),
        (lambda c: c['hooks']['BackOffValidationHook'].pop('ckpt_ranking'), "'ckpt_ranking'] is m"),
    ],
)
def test_an_edited_checkpoint_gets_one_line(tmp_path, capsys, edit, message):
    trainer = make(tmp_path)
    trainer.register_validation_hook(examples(1))
    trainer.train(examples(2))
    checkpoint = load(tmp_path)
    edit(checkpoint)
    torch.save(checkpoint, tmp_path / 'checkpoints/ckpt_4.pth')
    with pytest.raises(ValueError, match='ckpt_4.pth') as error:
        trainer.train(examples(2), resume=True)
    assert main(['status', str(tmp_path)]) == 1
    for text in (str(error.value), capsys.readouterr().err.strip()):
        assert message in text and '\n' not in text


def test_a_resume_opens_only_the_newest_of_many_files(tmp_path, monkeypatch):
    make(tmp_path, stop=9, checkpoint_trigger=every(1)).train(examples(2))
    opened, torch_load = set(), torch.load
    monkeypatch.setattr(
        torch, 'load', lambda path, **k: opened.add(path.name) or torch_load(path, **k)
    )
    make(tmp_path, stop=9).train(examples(2), resume=True)
    assert opened == {'ckpt_9.pth'} and len(listing(tmp_path)) == 11


def test_shared_lists_are_refused(tmp_path):
    nested = []
    for _ in range(40):
        nested = [nested, nested]
    torch.save({'hooks': nested}, tmp_path / 'a.pth')
    with pytest.raises(ValueError, match='repeats its containers'):
        files.load(tmp_path / 'a.pth')
