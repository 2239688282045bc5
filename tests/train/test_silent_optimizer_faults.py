"""Leftover gradients, and changed optimizers and schedulers."""

import contextlib
import re

import pytest
import torch
from torch.optim import lr_scheduler as S  # noqa: N812

import padertrainer as pt
from padertrainer.train import hooks
from tests.helpers import Net, every, examples, load, make, on, rate

LEAK = "stepped 'last' with gradients that were left over from the loss of 'first'"


class Scripted(Net):
    """`+` is a backward pass through both layers, and `+last` one through that layer alone."""

    def __init__(self, calls):
        super().__init__(norm=False)
        self.calls = [part.split() for part in calls.split('|')]

    def manual_step(self, trainer, example):
        for call in self.calls[trainer.example_index % len(self.calls)]:
            if call == '+':
                trainer.backward(self(example).square().mean())
            elif call.startswith('+'):
                trainer.backward(getattr(self, call[1:]).weight.square().sum())
            elif call in ('drop', 'zero'):
                self.last.zero_grad(set_to_none=call == 'drop')
            elif call == 'clip':
                torch.nn.utils.clip_grad_norm_(self.parameters(), 0.1)
            else:
                trainer.apply_gradients(None if call == 'all' else call)


def scripted(folder, calls, stop=2):
    optimizers = {name: pt.optimizer.SGD(lr=0.01) for name in ('first', 'last')}
    model = Scripted(calls)
    return make(folder, model, optimizers, stop, virtual_minibatch_size=len(model.calls))


def test_leftover_gradients_that_may_be_meant_draw_one_warning(tmp_path):
    with pytest.warns(UserWarning, match=LEAK) as caught:
        scripted(tmp_path, '+ first + last').train(examples(4))
    assert len(caught) == 1


@pytest.mark.parametrize(
    'calls',
    [
        '+ first last',
        '+ first +last last',
        '+ first clip +last all',
        '+last last + first | +last last + first',
        '+ + +last first last',
        '+last last + first',
        '+ first drop +last last',
        '+ first zero +last +last last',
        '+ zero first +last last',
        '+ first | + first last',
        '+ first | + last first',
        '+last +first | +last last +first first',
    ],
)
@pytest.mark.filterwarnings('error:manual_step')
def test_shared_and_accumulated_gradients_draw_none(tmp_path, calls):
    scripted(tmp_path, calls).train(examples(4))


@pytest.mark.cuda
@pytest.mark.parametrize('leaks', [True, False])
def test_looking_for_leftover_gradients_does_not_wait(tmp_path, leaks):
    trainer = scripted(tmp_path, '+ first + last' if leaks else '+ first zero +last last', 12)
    mode = torch.cuda.set_sync_debug_mode
    trainer.register_hook(on(pre_step=lambda t: mode('error' if 2 <= t.iteration < 10 else 0)))
    try:
        with pytest.warns(UserWarning, match=LEAK) if leaks else contextlib.nullcontext():
            trainer.train(examples(12))
    finally:
        mode(0)


@pytest.mark.parametrize('other', ['RAdam', 'Adamax', 'AdamW'])
def test_another_optimizer_class_is_refused(tmp_path, other):
    make(tmp_path, stop=1).train(examples(2))
    model = Net()
    trainer = make(tmp_path, model, getattr(torch.optim, other)(model.parameters()))
    with pytest.raises(ValueError, match=rf'is now {other}, .* which is Adam\.'):
        trainer.train(examples(2), resume=True)
    if other != 'AdamW':
        unnamed = {k: x for k, x in load(tmp_path).items() if k != 'provenance'}
        with pytest.raises(ValueError, match=f'is now {other}, .* which is Adam or AdamW'):
            trainer.load_state_dict(unnamed)


@pytest.mark.parametrize('setting', [{'lr': -0.1}, {'lr': None}, {'betas': 0.9}, {'eps': -1}])
def test_a_bad_value_in_groups_is_refused_as_outside(tmp_path, setting):
    with pytest.raises((TypeError, ValueError)) as outside:
        make(tmp_path, optimizer=pt.optimizer.Adam(**setting))
    groups = [{'params': 'first.*', 'betas': (0, 0.9)}, {'params': 'last.*', **setting}]
    with pytest.raises(outside.type, match=r'^groups\[1\]=.*' + re.escape(str(outside.value)[:20])):
        make(tmp_path, optimizer=pt.optimizer.Adam(groups=groups))


def test_entries_of_groups_are_checked_together(tmp_path):
    groups = [{'params': '*', 'momentum': 0.9}, {'params': 'last.*', 'nesterov': True}]
    make(tmp_path, optimizer=pt.optimizer.SGD(groups=groups))
    with pytest.raises(ValueError, match='Nesterov'):
        make(tmp_path, optimizer=pt.optimizer.SGD(groups=groups[1:]))


def cooldown(optimizer, start=100, length=4):
    parts = [S.ConstantLR(optimizer, 1), S.LinearLR(optimizer, 1, 0.1, length)]
    return S.SequentialLR(optimizer, parts, [start])


class Halving(S.LRScheduler):
    def __init__(self, optimizer, period=2):
        self.period, self.calls = period, 0
        super().__init__(optimizer)

    def get_lr(self):
        self.calls += 1
        return [rate * 0.5 ** (self.calls // self.period) for rate in self.base_lrs]


def from_transformers(optimizer, steps=20):
    transformers = pytest.importorskip('transformers.optimization')
    return transformers.get_linear_schedule_with_warmup(optimizer, 2, steps)


def greedy(optimizer, factor=0.9):
    transformers = pytest.importorskip('transformers.optimization')
    if not hasattr(transformers, 'GreedyLR'):
        pytest.skip('needs a later transformers')
    return transformers.GreedyLR(optimizer, factor=factor, patience=0)


def scheduled(folder, build, stop, name=None):
    trainer = make(folder, stop=stop)
    hook = hooks.LRSchedulerHook(build(trainer.optimizer.optimizer), every(1))
    hook.name = name
    trainer.register_hook(hook)
    trainer.register_validation_hook(examples(1))
    return trainer


# For the words that name a change: a function that builds the scheduler, and the changed argument.
CHANGES = {
    'milestones changed from (100,) to (3,)': (cooldown, {'start': 3}),
    'schedulers[1].total_iters changed from 4 to 5': (cooldown, {'length': 5}),
    'milestones changed from (1, 3)': (lambda o, at=(1, 3): S.MultiStepLR(o, at), {'at': [1]}),
    'eta_min changed': (lambda o, low=1e-4: S.CosineAnnealingLR(o, 9, low), {'low': 0}),
    'T_mult changed from 2 to 3': (lambda o, n=2: S.CosineAnnealingWarmRestarts(o, 1, n), {'n': 3}),
    'end_step changed': (lambda o, **x: S.OneCycleLR(o, 0.1, 20, **x), {'pct_start': 0.5}),
    'max_lr changed': (lambda o, peak=0.1: S.OneCycleLR(o, peak, 20), {'peak': 0.2}),
    'mode changed': (lambda o, **x: S.CyclicLR(o, 0.01, 0.1, 2, **x), {'mode': 'exp_range'}),
    'cooldown': (
        lambda o, **x: S.ReduceLROnPlateau(o, patience=0, **x),
        {'cooldown': 2},
    ),
    'period changed from 2 to 3': (Halving, {'period': 3}),
    'num_training_steps changed from 20 to 30': (from_transformers, {'steps': 30}),
    'factor changed from 0.9': (greedy, {'factor': 0.8}),
}


@pytest.mark.parametrize('words', CHANGES)
def test_a_schedulers_setting_is_named_only_if_the_script_has_changed(tmp_path, capsys, words):
    build, change = CHANGES[words]
    trainer, factors = scheduled(tmp_path, build, 3), [0.5]
    back = on(
        post_optimize=lambda t, _: (
            t.iteration == 1 and factors and t.roll_back(lr_factor=factors.pop())
        )
    )
    trainer.register_hook(back)
    trainer.train(examples(2))
    trainer.hooks = [x for x in trainer.hooks if not isinstance(x, hooks.StopTrainingHook)]
    trainer.register_hook(hooks.StopTrainingHook(every(4)))
    trainer.train(examples(2), resume=True)
    scheduled(tmp_path, build, 5).train(examples(2), resume=True)
    assert not factors and not re.search('scheduler|optimizer', capsys.readouterr().out)

    for stop in (6, 7):
        scheduled(tmp_path, lambda o: build(o, **change), stop).train(examples(2), resume=True)
        assert (words in capsys.readouterr().out) == (stop == 6)


@pytest.mark.parametrize('words', ['milestones changed from (100,) to (3,)', 'max_lr changed'])
def test_a_new_name_gives_the_scripts_schedule(tmp_path, words):
    build, change = CHANGES[words]
    scheduled(tmp_path / 'a', build, 4).train(examples(2))
    renamed = scheduled(tmp_path / 'a', lambda o: build(o, **change), 6, 'second')
    renamed.train(examples(2), resume=True)
    whole = scheduled(tmp_path / 'b', lambda o: build(o, **change), 6)
    whole.train(examples(2))
    assert rate(renamed) == rate(whole)


def test_other_schedulers_within_a_scheduler(tmp_path):
    def other(optimizer):
        parts = [S.ConstantLR(optimizer, 1), S.ExponentialLR(optimizer, 0.5)]
        return S.SequentialLR(optimizer, parts, [2])

    scheduled(tmp_path, cooldown, 2).train(examples(2))
    trainer = scheduled(tmp_path, other, 4)
    trainer.train(examples(2), resume=True)
    assert rate(trainer) == pytest.approx(0.01 / 4)


def test_a_milestone_after_a_resume_counts_once(tmp_path):
    for stop in (1, 2, 4):
        trainer = scheduled(tmp_path, lambda o: S.MultiStepLR(o, [3], 0.5), stop)
        trainer.train(examples(2), resume='auto')
    assert rate(trainer) == 0.005
