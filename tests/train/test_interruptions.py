"""Neither a stop, a signal nor a lost file may steer a run, or leave it without its best model."""

import contextlib
import copy
import functools
import os
import signal
import types
import weakref
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import padertrainer as pt
from padertrainer import cli
from padertrainer.checkpoint.lock import is_locked
from padertrainer.train import hooks
from padertrainer.train.saving import writer
from padertrainer.train.trigger import AnyTrigger, IntervalTrigger
from tests.helpers import (
    MODES,
    Net,
    Scored,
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
    weights,
)
from tests.ranks.launch import all_succeed


def signal_after(*ids):
    def send(trainer, example):
        if example['id'] in ids:
            os.kill(os.getpid(), signal.SIGTERM)

    return on(on_train_batch_end=send)


def until_done(build, data):
    """Train and resume until no signal ends the run."""
    while True:
        trainer = build()
        with contextlib.suppress(pt.TrainingInterrupted):
            trainer.train(data, resume='auto', progress_bar=False)
            return trainer


def halving(event, place, trigger):
    """A hook that halves the rate on `trigger`, and keeps that in one of many places."""

    def act(trainer, *args):
        if find()(trainer.iteration, trainer.epoch):
            trainer.optimizer.optimizer.param_groups[0]['lr'] /= 2

    class Helper:
        pass

    hook, helper = on(**{event: act}), Helper()
    if place == 'closure':
        find = lambda: trigger  # noqa: E731
    elif place == 'attribute':
        hook.second, find = trigger, lambda: hook.second
    elif place == 'on_train_start':
        type(hook).on_train_start = lambda self, _: vars(self).update(late=copy.deepcopy(trigger))
        find = lambda: hook.late  # noqa: E731
    elif place == 'inner hook':
        hook.inner = types.SimpleNamespace(hook=hooks.TriggeredHook(trigger))
        find = lambda: hook.inner.hook.trigger  # noqa: E731
    elif place == 'container':
        hook.all, find = {'a': [None, trigger]}, lambda: hook.all['a'][1]
    else:
        helper.trigger, hook.helper, find = trigger, helper, lambda: hook.helper.trigger
    return hook


@pytest.mark.parametrize(
    'place', ['closure', 'attribute', 'on_train_start', 'inner hook', 'container', 'helper']
)
@pytest.mark.parametrize('event', ['pre_step', 'post_optimize'])
@pytest.mark.parametrize('period', [(4, 'iteration'), (1, 'epoch')])
def test_a_trigger_resumes_wherever_a_hook_keeps_it(tmp_path, place, event, period):
    def train(name, stop):
        trainer = make(tmp_path / name, stop=stop)
        trainer.register_hook(halving(event, place, AnyTrigger(IntervalTrigger(*period))))
        trainer.train(examples(6), resume='auto')
        return rate(trainer)

    train('parts', 4)
    train('parts', 7)
    assert train('parts', 10) == train('whole', 10) < 0.01 / 2


def test_the_search_for_triggers_runs_none_of_the_users_code(tmp_path):
    class Lazy(dict):
        def items(self):
            raise AssertionError('it was loaded')

    trainer, hook = make(tmp_path), on()
    hook.gone, hook.lazy = weakref.proxy(Lazy()), Lazy(a=IntervalTrigger(1, 'epoch'))
    trainer.register_hook(hook)
    trainer.train(examples(4))
    assert list(load(tmp_path)['run']['other_triggers']['On']) == ['lazy.a']


@pytest.mark.parametrize('kind', ['method', 'partial', 'within another'])
def test_a_method_as_a_trigger_sees_its_object_change(tmp_path, kind):
    class Switch:
        is_on = False

        def ask(self, iteration, epoch):
            return self.is_on

    switch = Switch()
    trigger = functools.partial(Switch.ask, switch) if kind == 'partial' else switch.ask
    trainer = make(tmp_path, stop=AnyTrigger(trigger, (9, 'iteration')) if ' ' in kind else trigger)
    trainer.register_hook(on(post_step=lambda t, *_: setattr(switch, 'is_on', t.iteration > 0)))
    trainer.train(examples(9))
    assert trainer.iteration == 2


@pytest.mark.parametrize('keep_last', [None, 1, 2])
@pytest.mark.parametrize('how', ['roll_back', 'load_checkpoint'])
def test_latest_is_no_file_of_a_signal(tmp_path, keep_last, how):
    def build(name, *ids):
        trainer = make(tmp_path / name, stop=10, checkpoint_trigger=every(5), keep_last=keep_last)
        go_back = on(on_train_batch_end=lambda t, x: x['id'] == 8 and getattr(t, how)())
        trainer.register_hook([go_back, signal_after(*ids)])
        return trainer

    whole = until_done(lambda: build('whole'), examples(30))
    parts = until_done(lambda: build('parts', 2, 5, 6), examples(30))
    assert_equal(weights(parts), weights(whole))
    assert keep_last is None or listing(tmp_path / 'parts') == listing(tmp_path / 'whole')


def test_latest_is_no_file_of_a_stop_or_the_run_says_so(tmp_path):
    def train(name, stop, keep_last=None):
        trainer = make(tmp_path / name, stop=stop, checkpoint_trigger=every(5), keep_last=keep_last)
        trainer.register_hook(on(on_train_batch_end=lambda t, x: x['id'] == 8 and t.roll_back()))
        trainer.train(examples(30), resume='auto')
        return weights(trainer)

    train('parts', 7)
    assert_equal(train('parts', 10), train('whole', 10))
    train('rotated', 7, 1)
    with pytest.warns(UserWarning, match='not exact.*ckpt_5.pth.*ckpt_7.pth'):
        train('rotated', 10, 1)


def with_nan(index):
    data = examples(40)
    data[index]['y'] = data[index]['y'] * np.nan
    return data


@pytest.mark.parametrize('trigger', [every(5), lambda iteration, _: iteration % 5 == 0])
def test_a_signal_does_not_move_the_target_of_a_divergence(tmp_path, trigger):
    def build(name, *ids):
        trainer = make(tmp_path / name, stop=18, checkpoint_trigger=trigger, keep_last=1)
        trainer.register_hook([hooks.RollbackHook(), signal_after(*ids)])
        return trainer

    whole = until_done(lambda: build('whole'), with_nan(14))
    parts = until_done(lambda: build('parts', 9, 11), with_nan(14))
    assert_equal(weights(parts), weights(whole))
    assert 'Rolled back to iteration 10' in parts.hooks[-2].history[0]


@pytest.mark.parametrize('harm', [os.unlink, lambda path: os.truncate(path, 100)])
@pytest.mark.parametrize('asker', ['RollbackHook', 'latest', 'back-off', 'best'])
def test_a_rollback_to_a_lost_file_takes_an_intact_one(tmp_path, harm, asker):
    def act(trainer, example):
        if example['id'] == 11:
            harm(trainer.checkpoint_dir / 'ckpt_10.pth')
        elif example['id'] == 13 and asker in ('latest', 'best'):
            trainer.roll_back(asker)

    reached = []
    trainer = make(tmp_path, Scored([3, 2, 1, 4, 4, 4, 4]), stop=16, checkpoint_trigger=every(5))
    options = {'n_back_off': int(asker == 'back-off'), 'back_off_patience': 0}
    trainer.register_validation_hook(examples(1), 'score', max_checkpoints=3, **options)
    note = on(on_train_batch_end=act, on_rollback=lambda t, _: reached.append(t.iteration))
    trainer.register_hook([hooks.RollbackHook(), note])
    with pytest.warns(UserWarning, match='damaged or gone, so the run goes back to ckpt_5.pth'):
        trainer.train(with_nan(14) if asker == 'RollbackHook' else examples(40))
    assert reached == [5] and trainer.iteration == 16


@pytest.mark.parametrize('later_score', [3, 0.1])
def test_a_rollback_past_the_best_keeps_it(tmp_path, capsys, later_score):
    def act(trainer, example):
        best.append(load(tmp_path, 'best_score')['model'])
        if example['id'] == 8:
            trainer.roll_back('ckpt_6.pth')

    def build(scores):
        trainer = make(tmp_path, Scored(scores), stop=10, checkpoint_trigger=every(2), keep_last=2)
        trainer.register_validation_hook(examples(1), 'score', trigger=every(4))
        trainer.register_hook([on(on_train_batch_end=act), signal_after(9)])
        return trainer

    best, scores = [], iter([5, 1, 0.5, later_score, 4])
    until_done(lambda: build(scores), examples(30))
    assert_equal(best[9], best[8])
    kept = 'ckpt_8_abandoned.pth' if later_score == 3 else 'ckpt_8.pth'
    assert link(tmp_path, 'best_score') == kept
    assert ('ckpt_8_abandoned.pth' in listing(tmp_path)) == (later_score == 3)
    if later_score == 3:
        assert_equal(load(tmp_path, 'best_score')['model'], best[8])
    cli.main(['status', str(tmp_path)])
    assert str(min(0.5, later_score)) in capsys.readouterr().out


def test_a_rollback_to_an_abandoned_best_ranks_no_overwritten_file(tmp_path):
    class TwoScores(Net):
        def modify_summary(self, summary):
            if not self.training:
                scores = first[trainer.iteration] if len(asked) == 2 else (8, 8)
                summary['scalars'].update(zip('ab', scores, strict=True))
            return super().modify_summary(summary)

    def ask(trainer, _):
        if asked and trainer.iteration == asked[0][0]:
            best_of_b.append(load(tmp_path, 'best_b_b')['model'])
            trainer.roll_back(asked.pop(0)[1])

    first = {0: (5, 5), 2: (4, 6), 4: (4.5, 4), 6: (4.6, 1), 8: (1, 3)}
    asked, best_of_b = [(8, 'ckpt_4.pth'), (6, 'best')], []
    trainer = make(tmp_path, TwoScores, stop=12, checkpoint_trigger=every(2), keep_last=3)
    for metric in 'ab':
        trainer.register_validation_hook(examples(1), metric, name=metric)
    trainer.register_hook(on(post_optimize=ask))
    trainer.train(examples(30))
    assert_equal(load(tmp_path, 'best_b_b')['model'], best_of_b[1])
    assert [hook.ckpt_ranking[0][1] for hook in trainer.hooks[3:5]] == [1, 4]

    for name in listing(tmp_path):
        if name[5:-4].isdigit():
            os.truncate(tmp_path / 'checkpoints' / name, 100)
    resumed = make(tmp_path, stop=8)
    with pytest.warns(UserWarning, match='ckpt_8_abandoned.pth'):
        resumed.train(examples(30), resume=True)
    assert resumed.iteration == 8 and link(tmp_path) == 'ckpt_8.pth'


def test_going_back_to_the_best_at_the_end_keeps_the_final_validation(tmp_path):
    trainer = make(tmp_path, Scored([5, 4, 1]), stop=6, checkpoint_trigger=every(4))
    trainer.register_validation_hook(examples(1), 'score')
    trainer.register_hook(on(on_train_end=lambda t: t.roll_back('best')))
    trainer.train(examples(9))
    assert link(tmp_path, 'best_score') == 'ckpt_6.pth'


@pytest.mark.parametrize('mode', ['at once', 'background', *['sharded'] * ('fsdp' in MODES)])
def test_a_folder_that_is_moved_during_a_write(tmp_path, monkeypatch, mode):
    def move_once(descriptor):
        if due and not (tmp_path / 'moved').exists():
            os.rename(folder, tmp_path / 'moved')
        fsync(descriptor)

    def train(rank):
        options = {'parallel': 'fsdp', 'sharded_checkpoints': True} if mode == 'sharded' else {}
        trainer = make(folder, Scored([1, 0, 2, 3]), stop=6, checkpoint_trigger=every(2), **options)
        trainer.register_validation_hook(examples(2), 'score')
        watch = on(
            on_save_checkpoint=lambda t, _: t.iteration == 4 and rank == 0 and due.append(True),
            on_train_end=lambda _: locks.append(is_locked(folder)),
        )
        trainer.register_hook(watch)
        expected = pytest.warns(UserWarning) if rank == 0 else contextlib.nullcontext([])
        with mock.patch('os.fsync', move_once), expected as caught:
            trainer.train(pt.data.Loader(examples(20)))
        return locks, any('moved or deleted' in str(warning.message) for warning in caught)

    folder, fsync, due, locks = tmp_path / 'run', os.fsync, [], []
    monkeypatch.setattr(writer, 'BACKGROUND_BYTES', 0 if mode == 'background' else 10**9)
    assert (all_succeed(2, train)[0] if mode == 'sharded' else train(0)) == ([True], True)
    assert link(tmp_path / 'run', 'best_score') == link(tmp_path / 'run') == 'ckpt_6.pth'
    assert load(folder, 'best_score')['iteration'] == 6


@pytest.mark.parametrize('place', ['.', 'checkpoints'])
def test_a_read_only_folder_is_named_before_any_training(tmp_path, place):
    def resume():
        os.chdir(tmp_path)
        trainer = make('run', stop=9)
        trainer.storage_dir = Path('run')  # the folders above may be closed to another user
        trainer.register_hook(on(setup=lambda *_: pytest.fail('the run has begun')))
        if os.geteuid() == 0:  # root may write anywhere
            os.setuid(65534)
        with pytest.raises(PermissionError, match=f'{Path("run", place)} is read-only'):
            trainer.train(examples(2), resume=True)

    make(tmp_path / 'run').train(examples(2))
    for folder in (tmp_path, tmp_path / 'run', tmp_path / 'run/checkpoints'):
        folder.chmod(0o777)
    (tmp_path / 'run' / place).chmod(0o555)
    assert forked(resume) == 0
    (tmp_path / 'run' / place).chmod(0o755)
