import copy
import os
import random
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import padertrainer as pt
from padertrainer.train import hooks
from tests import sources
from tests.helpers import Net, assert_equal, every, examples, load, make, on, weights
from tests.train.test_resume import register_schedule

CALLS = []


def planted(init=None, forward=None, review=None, modify=None):
    class Planted(Net):
        def __init__(self):
            super().__init__()
            if init:
                init(self)

        def forward(self, example):
            output = super().forward(example)
            return forward(self, output) if forward else output

        def review(self, example, output):
            result = super().review(example, output)
            return review(result) if review else result

        def modify_summary(self, summary):
            return modify(summary) if modify else super().modify_summary(summary)

    return Planted


def keeps(model, output):
    model.previous = output
    return output


def counts(model, output):
    model.steps += model.training
    return output * model.steps if model.training else output


def counts_globally(model, output):
    CALLS.append(1)
    return output * len(CALLS) if model.training else output


class AlwaysDrops(nn.Dropout):
    def forward(self, x):
        return nn.functional.dropout(x, 0.5)


@pytest.mark.parametrize(
    ('model', 'message'),
    [
        (
            planted(lambda m: m.add_module('spare', nn.Linear(1, 1))),
            'spare.weight, spare.bias gets no gradient',
        ),
        (
            planted(lambda m: setattr(m, 'heads', [nn.Linear(1, 1)]), lambda m, y: m.heads[0](y)),
            r'model\.heads\[0\] is kept.*ModuleList',
        ),
        (
            planted(lambda m: setattr(m, 'heads', {'a': nn.Linear(1, 1)})),
            r"model\.heads\['a'\] is kept",
        ),
        (planted(forward=keeps), r'model\.previous keeps a tensor with a graph'),
        (
            planted(lambda m: setattr(m, 'steps', 1), counts),
            r'model\.steps is not in the checkpoint',
        ),
        (
            planted(
                lambda m: m.register_buffer('steps', torch.ones(()), persistent=False),
                lambda m, y: y * m.steps.add_(m.training).item(),
            ),
            r'model\.steps is not in',
        ),
        (
            planted(
                lambda m: setattr(m, 'rng', random.Random(1)),
                lambda m, y: y + (m.training and m.rng.random()),
            ),
            r'model\.rng is not in',
        ),
        (planted(forward=counts_globally), 'state outside the model'),
    ],
)
def test_what_may_be_intended_is_one_warning(tmp_path, model, message):
    with pytest.warns(UserWarning, match=message) as caught:
        make(tmp_path, model).test_run(examples(2), examples(2))
    assert len(caught) == 1


def test_a_parameter_in_no_optimizer_and_unseeded_data(tmp_path):
    trainer = make(tmp_path)
    trainer.model.dropout = nn.PReLU()
    data = sources.loader(lambda x: sources.noisy(x, np.random.default_rng().random()))
    with (
        pytest.warns(UserWarning, match='dropout.weight is in no optimizer'),
        pytest.warns(
            UserWarning, match='train_iterator: two epochs from the same saved state differ'
        ),
    ):
        trainer.test_run(data, examples(2))


@pytest.mark.parametrize(
    ('model', 'message'),
    [
        (
            planted(lambda m: setattr(m, 'dropout', AlwaysDrops())),
            r"not deterministic.*module 'dropout' \(AlwaysDrops\)",
        ),
        (
            planted(forward=lambda m, y: y + np.random.rand()),
            "not deterministic.*the model's forward",
        ),
        (
            planted(review=lambda r: {'loss': r['loss'] + random.random()}),
            'not deterministic.*in review',
        ),
        (planted(forward=lambda m, y: y * 0), 'loss did not change'),
        (planted(review=lambda r: {'loss': r['loss'].detach()}), 'no graph'),
        (planted(review=lambda r: {**r, 'image': {}}), "Did you mean 'images'"),
        (planted(review=lambda r: r['loss']), 'review is a Tensor'),
        (planted(review=lambda r: {**r, 'images': {'a': np.zeros(2)}}), r"images\['a'\]"),
        (planted(modify=lambda s: s['buffers'].pop('x')), 'modify_summary failed with KeyError'),
        (planted(modify=lambda s: None), 'return summary'),
        (Net, "metric 'acc' is not in the review"),
    ],
)
def test_what_breaks_training_is_an_error(tmp_path, model, message):
    trainer = make(tmp_path, model)
    trainer.register_validation_hook(examples(2), 'acc', maximize=True)
    before = weights(trainer)
    with pytest.raises(AssertionError, match=message):
        trainer.test_run(examples(2), examples(2))
    assert_equal(weights(trainer), before)
    assert torch.is_grad_enabled() and trainer.model.training and not os.listdir(tmp_path)


class Sound(Net):
    def __init__(self):
        super().__init__()
        with warnings.catch_warnings():
            warnings.simplefilter('ignore')
            tied = [nn.Linear(6, 6), nn.Linear(6, 6), nn.utils.weight_norm(nn.Linear(6, 6))]
        tied[1].weight = tied[0].weight
        self.dropout = nn.Sequential(nn.Dropout(), *tied, nn.Linear(6, 6).requires_grad_(False))
        self.shortcuts = [self.first]
        self.register_buffer('mask', torch.full((1,), -torch.inf).expand(1))
        self.history = []

    def review(self, example, output):
        self.history.append(output.sum().item())
        return super().review(example, output)


def test_a_sound_model_draws_no_complaint_and_keeps_no_trace(tmp_path, capsys):
    optimizers = {name: pt.optimizer.Adam() for name in ('first', 'norm', 'dropout')}
    trainer = make(
        tmp_path, Sound, {**optimizers, 'last': None}, stop=(3, 'epoch'), virtual_minibatch_size=2
    )
    trainer.register_validation_hook(examples(2), n_back_off=1, back_off_patience=0)
    trainer.register_hook(on(pre_step=lambda t: 1 / 0))
    before = copy.deepcopy(trainer.state_dict()), dict(vars(trainer)), torch.get_rng_state()
    trainer.test_run(examples(5), examples(2))
    after = trainer.state_dict()
    assert_equal((after.pop('model'), torch.get_rng_state()), (before[0].pop('model'), before[2]))
    assert (after, vars(trainer), trainer.model.history) == (before[0], before[1], [])
    output = capsys.readouterr().out
    assert output.count('[ ok ]') == 9 and not os.listdir(tmp_path)
    facts = [
        '181 parameters (139 trainable)',
        'ms per update',
        'MB per checkpoint',
        '9 updates, about 0:',
    ]
    assert all(fact in output for fact in facts), output


@pytest.mark.parametrize('source', [name for name in sources.SOURCES if name != 'endless'])
def test_the_run_after_a_test_run_is_the_same(tmp_path, source):
    for name in 'ab':
        trainer, data = make(tmp_path / name, stop=8), sources.SOURCES[source]()
        register_schedule(trainer, 'sequential')
        if name == 'a':
            trainer.test_run(data, data)
        trainer.train(data)
    assert_equal(load(tmp_path / 'a')['model'], load(tmp_path / 'b')['model'])


def test_a_warm_up_from_zero_lazy_layers_and_a_given_folder(tmp_path):
    trainer = make(tmp_path / 'run', planted(lambda m: setattr(m, 'first', nn.LazyLinear(6))))
    warm_up = torch.optim.lr_scheduler.LambdaLR(trainer.optimizer.optimizer, lambda step: step / 9)
    trainer.register_hook(hooks.LRSchedulerHook(warm_up, every(1)))
    trainer.test_run(examples(1), examples(1), temporary_directory=tmp_path / 'trial')
    assert load(tmp_path / 'trial')['iteration'] == 2
    assert trainer.optimizer.optimizer.param_groups[0]['lr'] == 0


@pytest.mark.parametrize(
    'options',
    [
        {'precision': 'fp16', 'model': planted(review=lambda r: {'loss': 2e4 * r['loss']})},
        {'precision': 'bf16', 'optimizer': pt.optimizer.AdamW(lr=1e-6)},
        {'model': lambda: Net(norm=False), 'optimizer': pt.optimizer.SGD(lr=1e-9)},
        {'model': planted(lambda m: nn.init.zeros_(m.last.weight))},
    ],
)
def test_large_losses_small_steps_and_zero_starts_are_sound(tmp_path, options, capsys):
    make(tmp_path, **options).test_run(examples(2), examples(2))
    assert capsys.readouterr().out.count('[ ok ]') == 9


def test_a_blocked_gradient_and_a_counter_without_effect(tmp_path, capsys):
    class Rounds(nn.Module):
        steps = 0

        def forward(self, x):
            self.steps += 1
            return x.round()

    with pytest.warns(UserWarning, match='first.weight gets no gradient'):
        make(tmp_path, planted(lambda m: setattr(m, 'dropout', Rounds()))).test_run(
            examples(2), examples(2)
        )
    assert 'without effect so far: model.dropout.steps' in capsys.readouterr().out


def test_gradient_hooks_of_the_trial_are_removed(tmp_path):
    class Halves(Net):
        def on_train_start(self, trainer):
            self.last.weight.register_hook(lambda gradient: gradient / 2)

    trainer = make(tmp_path, Halves)
    trainer.test_run(examples(2), examples(2))
    trainer.model.last.weight.sum().backward()
    assert trainer.model.last.weight.grad.unique().tolist() == [1]
