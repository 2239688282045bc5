"""The same set-ups on padertorch and on padertrainer."""

import os
import tempfile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import padertrainer as pt
from tests.helpers import examples, oracle, rate, tensorboard

triggers = st.one_of(
    st.tuples(st.integers(1, 4), st.just('iteration')),
    st.tuples(st.integers(1, 2), st.just('epoch')),
)


def observe(library, setup, parts=None):
    """Train with `library`'s Trainer and `parts`' model, optimizer, triggers and hooks."""
    parts = parts or library
    seen = {'calls': [], 'files': [], 'rates': []}
    scores = iter(setup['scores'])

    class Model(parts.Model):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(3, 1)

        def forward(self, example):
            return self.layer(example['x'])

        def review(self, example, output):
            error = output - example['y']
            review = {
                'losses': {'square': error.square().mean(), 'abs': error.abs().mean()},
                'histograms': {'error': error},
            }
            if not self.training:
                review['scalars'] = {'score': next(scores, 9)}
                folder = trainer.storage_dir / 'checkpoints'
                files = sorted(folder.iterdir()) if folder.exists() else []
                seen['files'].append([(file.name, file.resolve().name) for file in files])
            return review

    class Log(parts.train.hooks.Hook):
        def pre_step(self, trainer):
            seen['calls'].append(('pre_step', trainer.iteration, trainer.epoch))

        def post_step(self, trainer, example, output, review):
            keys = sorted(review), sorted(review['scalars'])
            seen['calls'].append(
                ('post_step', trainer.iteration, trainer.epoch, example['id'], keys)
            )

        def post_optimize(self, trainer, summary):
            seen['calls'].append(('post_optimize', trainer.iteration, sorted(summary['scalars'])))
            seen['rates'].append(rate(trainer))

        def close(self, trainer):
            seen['calls'].append(('close', trainer.iteration, trainer.epoch))

    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        trainer = library.Trainer(
            Model(),
            folder,
            getattr(parts.optimizer, setup['optimizer'])(gradient_clipping=setup['clip'], lr=0.05),
            loss_weights={'square': 1.0, 'abs': 0.5},
            summary_trigger=setup['summary'],
            checkpoint_trigger=parts.train.trigger.IntervalTrigger(*setup['checkpoint']),
            stop_trigger=setup['stop'],
            virtual_minibatch_size=setup['window'],
        )
        patience = setup['patience']
        trainer.register_validation_hook(
            examples(1),
            metric='score',
            maximize=setup['maximize'],
            max_checkpoints=setup['keep'],
            n_back_off=min(setup['back_offs'], 1 if patience == 0 else 2),
            back_off_patience=patience,
            early_stopping_patience=None if setup['extra'] is None else patience + setup['extra'],
            **({'validate_at_end': False} if library is pt else {}),
        )
        trainer.register_hook(Log())
        trainer.train(examples(setup['length']), progress_bar=False, device='cpu')
        seen['tags'] = sorted(tensorboard(folder).Tags()['tensors'])
        seen['links'] = [
            os.readlink(f'{folder}/checkpoints/ckpt_{name}.pth')
            for name in ('latest', 'best_score')
        ]
    seen['weights'] = trainer.model.state_dict()
    seen['counters'] = (trainer.iteration, trainer.epoch)
    return seen


setups = st.fixed_dictionaries(
    {
        'length': st.integers(1, 5),
        'window': st.integers(1, 3),
        'summary': triggers,
        'checkpoint': triggers,
        'stop': st.sampled_from([(3, 'epoch'), (6, 'epoch'), (7, 'iteration'), (12, 'iteration')]),
        'scores': st.lists(st.integers(0, 5), min_size=12, max_size=12),
        'maximize': st.booleans(),
        'keep': st.sampled_from([1, 1, 2, None]),
        'back_offs': st.integers(0, 2),
        'patience': st.integers(0, 2),
        'extra': st.sampled_from([None, 0, 2]),
        'optimizer': st.sampled_from(['Adam', 'SGD', 'Adadelta']),
        'clip': st.sampled_from([1e10, 0.5]),
    }
)


def compare(ours, theirs, setup):
    calls = ours['calls']
    if calls != theirs['calls']:  # on early stopping our last round is completed
        assert setup['extra'] is not None
        assert calls[-2][0] == 'pre_step'
        calls = calls[:-2] + calls[-1:]
    assert calls == theirs['calls']
    assert ours['counters'] == theirs['counters']
    np.testing.assert_allclose(ours['rates'], theirs['rates'], rtol=1e-12)
    torch.testing.assert_close(ours['weights'], theirs['weights'], rtol=1e-4, atol=1e-5)
    assert ours['links'] == theirs['links']
    backed_off = (
        len(set(ours['rates'])) > 1
        or setup['back_offs']
        and len(ours['rates']) > ours['counters'][0]
    )
    if backed_off and setup['keep'] == 2:  # padertorch goes on ranking files that it has deleted
        for mine, other in zip(ours['files'], theirs['files'], strict=True):
            assert set(other) <= set(mine)
    else:
        assert ours['files'] == theirs['files']
    if backed_off:  # TensorBoard's reader drops our abandoned steps
        assert set(ours['tags']) <= set(theirs['tags'])
    else:
        assert ours['tags'] == theirs['tags']


@settings(max_examples=80)
@given(setups)
def test_same_run_as_padertorch(setup):
    with oracle() as padertorch:
        theirs = observe(padertorch, setup)
    compare(observe(pt, setup), theirs, setup)


@settings(max_examples=10)
@given(setups)
def test_padertorchs_objects_work_in_our_trainer(setup):
    with oracle() as padertorch:
        theirs = observe(padertorch, setup)
    compare(observe(pt, setup, parts=padertorch), theirs, setup)


@pytest.mark.parametrize('unit', ['iteration', 'epoch'])
@pytest.mark.parametrize('start', [None, 3, 4])
def test_triggers_fire_as_padertorchs(unit, start):
    def firings(module):
        every = [
            module.IntervalTrigger(2, unit),
            module.EndTrigger(3, unit),
            module.NotTrigger((2, unit)),
            module.AnyTrigger((2, unit), [3, 'iteration']),
            module.AllTrigger((2, unit), module.EndTrigger(3, 'iteration')),
        ]
        for trigger in every if start else ():
            trigger.set_last(start, start // 3)
        return [[t(i, i // 3) for i in range(start or 0, 14) for _ in range(2)] for t in every]

    with oracle() as padertorch:
        assert firings(pt.train.trigger) == firings(padertorch.train.trigger)


@given(st.lists(st.tuples(st.integers(0, 8), st.floats(0, 2)), min_size=1, max_size=4))
@settings(max_examples=50)
def test_annealing_as_padertorch(breakpoints):
    def values(library):
        trainer = type('StandIn', (), {'loss_weights': {'a': 3.0}, 'epoch': 0})()
        hook = library.train.hooks.LossWeightAnnealingHook(
            (1, 'iteration'), breakpoints, 'iteration', 'a'
        )
        for trainer.iteration in range(10):  # noqa: B020
            hook.pre_step(trainer)
            yield trainer.loss_weights['a']

    with oracle() as padertorch:
        assert list(values(pt)) == list(values(padertorch))
