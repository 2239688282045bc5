"""The final weights are validated, and a run that is extended takes that back."""

import os
import signal

import pytest
from torch.optim.lr_scheduler import ReduceLROnPlateau

import padertrainer as pt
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
    rate,
    stop_at,
)
from tests.ranks.launch import all_succeed
from tests.train.test_resume import Jumpy


@pytest.mark.parametrize('by', ['trigger', 'hook'])
@pytest.mark.parametrize(('score', 'best'), [(1, 'ckpt_9.pth'), (3, 'ckpt_0.pth')])
def test_they_can_become_best(tmp_path, by, score, best):
    for _ in range(2):  # a finished run that is started again validates nothing
        scores = [] if listing(tmp_path) else [2, score]
        trainer = make(tmp_path, Scored(scores), stop=9 if by == 'trigger' else 99)
        trainer.register_validation_hook(examples(1), 'score', early_stopping_patience=0)
        trainer.register_hook(stop_at(9) if by == 'hook' else [])
        trainer.train(examples(10), resume='auto')
        state = load(tmp_path)['hooks']['BackOffValidationHook']
        assert (link(tmp_path, 'best_score'), state['ckpt_ranking'][0][0]) == (best, best)
        assert state['n_degradations'] == 0
    assert curves(tmp_path)['validation/score'] == [(0, 2), (9, score)]


def test_it_can_be_turned_off_and_a_signal_starts_none(tmp_path):
    def train(name, hook=(), **options):
        trainer = make(tmp_path / name, Scored([2]), stop=3)
        trainer.register_validation_hook(examples(1), 'score', **options)
        trainer.register_hook(hook)
        trainer.train(examples(10))

    train('off', validate_at_end=False)
    sender = on(post_step=lambda t, *_: t.iteration == 2 and os.kill(os.getpid(), signal.SIGTERM))
    assert forked(train, 'signal', sender) == 143
    for name in ('off', 'signal'):
        assert (link(tmp_path / name), link(tmp_path / name, 'best_score')[5]) == (
            'ckpt_3.pth',
            '0',
        )


class Counts(hooks.Hook):
    count = 0

    def on_evaluation_end(self, trainer, name, metrics):
        self.count += 1

    def state_dict(self):
        return self.count

    def load_state_dict(self, count):
        self.count = count


def train(folder, stop, seed=0, hook=(), ranking=None, **options):
    trainer = make(
        folder, Jumpy, stop=stop, seed=seed, loss_weights={'fit': 1, 'size': 1}, **options
    )
    ranking = {'n_back_off': 1, 'back_off_patience': 1, 'trigger': every(5), **(ranking or {})}
    trainer.register_validation_hook(sources.loader(sources.private_noise()), 'score', **ranking)
    trainer.register_validation_hook(examples(2), name='other', trigger=every(10))
    plateau = ReduceLROnPlateau(trainer.optimizer.optimizer, patience=0, factor=0.9)
    trainer.register_hook([hooks.LRSchedulerHook(plateau, metric='score'), Counts(), hook])
    trainer.train(pt.data.shard(examples(20)), resume='auto')
    return trainer


def assert_same_folder(first, second):
    assert_equal(load(first)['model'], load(second)['model'])
    assert load(first)['hooks'] == load(second)['hooks']
    assert listing(first) == listing(second)
    assert link(first, 'best_score') == link(second, 'best_score')


@pytest.mark.parametrize('stops', [[4], [9, 19], [3, 3, 4, 13, 24]])
@pytest.mark.parametrize(('size', 'keep_last'), [(1, None), (2, 3), (None, None)])
def test_an_extended_run_equals_the_uninterrupted_one(tmp_path, stops, size, keep_last):
    options = {'ranking': {'max_checkpoints': size}, 'keep_last': keep_last}
    whole = train(tmp_path / 'a', 27, **options)
    for seed, stop in enumerate([*stops, 27]):
        parts = train(tmp_path / 'b', stop, seed, **options)
    assert rate(parts) == rate(whole) < 0.002  # it has backed off
    assert_same_folder(tmp_path / 'a', tmp_path / 'b')


def test_also_on_two_ranks(tmp_path):
    all_succeed(
        2,
        lambda _: [train(tmp_path / n, stop) and 0 for n, stop in (('a', 17), ('b', 8), ('b', 17))],
    )
    assert_same_folder(tmp_path / 'a', tmp_path / 'b')


@pytest.mark.parametrize('stop', [8, 17])
def test_a_signal_within_it_leaves_it_to_the_resume(tmp_path, stop):
    sent = lambda t, *_: t.iteration == 8 and os.kill(os.getpid(), signal.SIGTERM)  # noqa: E731
    assert forked(train, tmp_path / 'b', 8, 0, on(on_evaluation_batch_end=sent)) == 143
    for name in 'ab':
        train(tmp_path / name, stop)
    assert_same_folder(tmp_path / 'a', tmp_path / 'b')


def test_an_error_within_it_does_not_cost_the_final_weights(tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(
            tmp_path / 'b', 8, hook=on(on_evaluation_batch_end=lambda t, *_: 1 / (t.iteration - 8))
        )
    assert link(tmp_path / 'b') == 'ckpt_8.pth'
    for name in 'ab':
        train(tmp_path / name, 17)
    assert_same_folder(tmp_path / 'a', tmp_path / 'b')


def test_what_a_hook_does_about_the_score_is_taken_back(tmp_path):
    def react(trainer, *_):
        trainer.optimizer.optimizer.param_groups[0]['lr'] *= 0.9
        trainer.model.norm.running_mean.add_(1)
        if trainer.iteration == 8:
            trainer.roll_back()

    for name, stop in (('a', 17), ('b', 8), ('b', 17)):
        assert train(tmp_path / name, stop, hook=on(on_evaluation_end=react)).iteration == stop
    assert_same_folder(tmp_path / 'a', tmp_path / 'b')


def test_a_used_up_generator_only_warns(tmp_path):
    trainer = make(tmp_path)
    trainer.register_validation_hook(iter(examples(2)))
    with pytest.warns(UserWarning, match='final weights are not validated'):
        trainer.train(examples(9))
    assert link(tmp_path) == 'ckpt_4.pth'
