"""Kills, damage, full disks, copied folders and locks."""

import contextlib
import errno
import itertools
import os
import re
import resource
import shutil
import signal
import sys
import time
import types
import warnings

import pytest
import torch

from padertrainer.checkpoint import files
from tests import sources
from tests.helpers import (
    Net,
    assert_equal,
    every,
    examples,
    forked,
    link,
    listing,
    load,
    make,
    on,
    rate,
)


class Dips(Net):
    """Best at iteration 2 and, once the rate is lowered, at 5."""

    def modify_summary(self, summary):
        if not self.training:
            iteration, lowered = self.where()
            summary['scalars']['score'] = -1 if lowered and iteration == 5 else abs(iteration - 2)
        return super().modify_summary(summary)


def train(folder, stop=6, seed=0, hook=(), **options):
    trainer = make(folder, Dips, stop=stop, seed=seed, checkpoint_trigger=every(1), **options)
    trainer.model.where = lambda: (trainer.iteration, rate(trainer) < 0.01)
    trainer.register_validation_hook(examples(1), 'score', n_back_off=1, back_off_patience=1)
    trainer.register_hook(hook)
    trainer.train(sources.loader(), resume='auto')
    return trainer


def outcome(folder):
    latest = load(folder)
    return (
        latest['model'],
        load(folder, 'best_score')['model'],
        latest['optimizer']['param_groups'][0]['lr'],
    )


@pytest.fixture(scope='module')
def reference(tmp_path_factory):
    folder = tmp_path_factory.mktemp('reference')
    train(folder, keep_last=2)
    assert (link(folder, 'best_score'), outcome(folder)[2]) == ('ckpt_5.pth', 1e-3)
    return outcome(folder), listing(folder)


def assert_finishes(folder, reference, seed=1):
    train(folder, seed=seed, keep_last=2)
    assert_equal(outcome(folder), reference[0])
    assert listing(folder) == reference[1]


def without_links(patch):
    def refuse(*args, **kwargs):
        raise OSError(errno.EPERM, 'no links here')

    patch(os, 'symlink', refuse)
    patch(os, 'link', refuse)


def train_in_steps(folder, before_step):
    """Call `before_step` ahead of each call that renames, links, deletes or syncs a file."""

    def announced(function):
        def call(*args, **kwargs):
            before_step()
            return function(*args, **kwargs)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ('replace', 'symlink', 'unlink', 'fsync'):
            patch.setattr(os, name, announced(getattr(os, name)))
        train(folder, keep_last=2)


def contents(folder):
    """What a kill would leave now: each file's bytes, each link's target, and None for folders."""

    def content(path):
        if path.is_symlink():
            return os.readlink(path)
        return path.read_bytes() if path.is_file() else None

    return {str(path.relative_to(folder)): content(path) for path in sorted(folder.rglob('*'))}


def recreate(folder, left):
    folder.mkdir()
    for name, content in left.items():
        if content is None:
            (folder / name).mkdir()
        elif isinstance(content, str):
            (folder / name).symlink_to(content)
            os.utime(folder / name, (0, 0), follow_symlinks=False)  # a newer link is the user's
        else:
            (folder / name).write_bytes(content)


def outline(left):
    """The names and the links' targets, without what differs from run to run."""
    return sorted(
        (
            re.sub(r'\w+\.tmp$|tfevents.*|job-\w+', '', name),
            content if isinstance(content, str) else '',
        )
        for name, content in left.items()
    )


@pytest.mark.filterwarnings('ignore:ckpt_latest.pth points to')
@pytest.mark.parametrize('links', [True, False])
def test_a_kill_at_every_step_of_saving_rotating_and_backing_off(
    tmp_path, reference, links, monkeypatch
):
    """One run shows what a kill leaves at each step. Real kills at some steps confirm that."""

    def doomed(folder, step):
        calls = itertools.count()
        train_in_steps(folder, lambda: next(calls) == step and os.kill(os.getpid(), signal.SIGKILL))

    if not links:
        without_links(monkeypatch.setattr)
    steps = []
    train_in_steps(tmp_path / 'whole', lambda: steps.append(contents(tmp_path / 'whole')))
    assert len(steps) > 60
    for step, left in enumerate(steps):
        folder = tmp_path / str(step)
        if step % 11 == 0:
            assert forked(doomed, folder, step) == -signal.SIGKILL
            assert outline(contents(folder)) == outline(left)
        elif left == steps[step - 1]:  # the same bytes have just been tried
            continue
        else:
            recreate(folder, left)
        names = listing(folder)
        if 'ckpt_1.pth' in names or 'ckpt_2.pth' in names:
            outcome(folder)  # both links lead to whole files
        assert_finishes(folder, reference, seed=int(any(re.match('ckpt_[1-9]', n) for n in names)))


def flip(path, position):
    content = bytearray(path.read_bytes())
    content[position] ^= 0xFF
    path.write_bytes(content)


DAMAGE = {
    'cut': lambda path: os.truncate(path, path.stat().st_size // 2),
    'empty': lambda path: os.truncate(path, 0),
    'flipped': lambda path: flip(
        path, path.read_bytes().index(torch.load(path)['model']['last.weight'].numpy().tobytes())
    ),
}


@pytest.mark.parametrize('damage', DAMAGE)
def test_damage_is_passed_over(tmp_path, reference, damage):
    train(tmp_path, stop=3, keep_last=2)
    DAMAGE[damage](tmp_path / 'checkpoints/ckpt_3.pth')
    with pytest.warns(UserWarning, match='Using ckpt_2.pth.*ckpt_3.pth is damaged'):
        assert_finishes(tmp_path, reference)
    for name in ('ckpt_5.pth', 'ckpt_6.pth'):
        DAMAGE[damage](tmp_path / 'checkpoints' / name)
    with pytest.raises(RuntimeError, match='No checkpoint is intact'):
        train(tmp_path)


def test_a_damaged_best_is_reported_and_replaced(tmp_path):
    train(tmp_path, stop=3)
    DAMAGE['flipped'](tmp_path / 'checkpoints/ckpt_2.pth')
    with pytest.warns(UserWarning, match='best checkpoint ckpt_2.pth is damaged'):
        train(tmp_path)
    outcome(tmp_path)


def test_no_flipped_byte_goes_unnoticed(tmp_path):
    path, state = tmp_path / 'a.pth', {'model': {'w': torch.arange(5.0)}, 'iteration': 7}
    files.save(state, path)
    for position in range(path.stat().st_size):
        flip(path, position)
        with contextlib.suppress(files.DamagedCheckpoint):
            assert_equal(files.load(path), state)  # padding and dates do not matter
        flip(path, position)


def test_an_edited_checkpoint_stays_valid(tmp_path):
    train(tmp_path, stop=1)
    checkpoint = load(tmp_path)
    checkpoint['optimizer']['param_groups'][0]['lr'] = 0.5
    torch.save(checkpoint, tmp_path / 'checkpoints/ckpt_latest.pth')
    assert rate(train(tmp_path, stop=2)) == 0.5


def test_one_failed_write_is_retried(tmp_path, reference, monkeypatch):
    failures, fsync = [OSError(errno.EIO, 'hiccup')], os.fsync

    def flaky(descriptor):
        if failures and 'ckpt_' in os.readlink(f'/proc/self/fd/{descriptor}'):
            raise failures.pop()
        fsync(descriptor)

    monkeypatch.setattr(os, 'fsync', flaky)
    with pytest.warns(UserWarning, match='hiccup.*once more'):
        assert_finishes(tmp_path, reference, seed=0)


def test_a_full_disk_loses_nothing(tmp_path, reference):
    train(tmp_path, stop=3, keep_last=2)
    before = listing(tmp_path), outcome(tmp_path)

    def starved():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (300, 300))
        with (
            pytest.warns(UserWarning, match='Summaries are lost'),
            pytest.warns(UserWarning, match='once more'),
            pytest.raises(OSError, match='Cannot write .*ckpt_2.pth.*File too large'),
            open(os.devnull, 'w') as sink,
            contextlib.redirect_stdout(sink),
        ):
            warnings.simplefilter('always')
            train(tmp_path, keep_last=2)

    assert forked(starved) == 0
    assert listing(tmp_path) == before[0]
    assert_equal(outcome(tmp_path), before[1])
    assert_finishes(tmp_path, reference)


MOVES = {
    'moved': shutil.move,
    'links as files': shutil.copytree,
    'links left out': lambda a, b: shutil.copytree(
        a, b, ignore=shutil.ignore_patterns('*best*', '*latest*')
    ),
    'only the links': lambda a, b: shutil.copytree(
        a, b, ignore=shutil.ignore_patterns('ckpt_?.pth')
    ),
}


@pytest.mark.parametrize('move', MOVES)
def test_a_moved_or_copied_folder_resumes(tmp_path, reference, move):
    train(tmp_path / 'a', stop=3, keep_last=2)
    MOVES[move](tmp_path / 'a', tmp_path / 'b')
    assert_finishes(tmp_path / 'b', reference)
    assert link(tmp_path / 'b', 'best_score') == 'ckpt_5.pth'


def test_a_second_job_is_refused(tmp_path):
    def second_job():
        with pytest.raises(RuntimeError, match='in use by another job'):
            train(tmp_path)

    statuses = []
    train(tmp_path, stop=1, hook=on(post_optimize=lambda *_: statuses.append(forked(second_job))))
    assert statuses == [0]


def test_a_killed_jobs_orphan_holds_no_lock(tmp_path, reference):
    def die(trainer, summary):
        if os.fork() == 0:
            time.sleep(3)
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)

    assert forked(lambda: train(tmp_path, hook=on(post_optimize=die))) == -signal.SIGKILL
    assert_finishes(tmp_path, reference, seed=0)


def test_a_file_system_without_locks(tmp_path, reference, monkeypatch):
    def refuse(*args):
        raise OSError(errno.ENOLCK, 'no locks here')

    monkeypatch.setattr('fcntl.flock', refuse)
    assert_finishes(tmp_path, reference, seed=0)


def test_resume_true_starts_only_a_run_that_died_in_its_first_save(tmp_path):
    def doomed():
        os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        make(tmp_path).train(examples(2))

    assert forked(doomed) == -signal.SIGKILL
    trainer = make(tmp_path)
    trainer.train(examples(2), resume=trainer.checkpoint_dir.exists())
    for path in trainer.checkpoint_dir.iterdir():
        path.unlink()
    with pytest.raises(FileNotFoundError, match='no checkpoint'):
        make(tmp_path).train(examples(2), resume=True)


@pytest.mark.timeout(30)
def test_a_job_killed_while_printing_does_not_block_its_parent(tmp_path):
    def doomed():
        sys.stdout = types.SimpleNamespace(write=lambda _: os.kill(os.getpid(), signal.SIGKILL))
        train(tmp_path / 'killed')

    train(tmp_path / 'before', stop=1)
    assert forked(doomed) == -signal.SIGKILL
    assert train(tmp_path / 'after', stop=1).iteration == 1
