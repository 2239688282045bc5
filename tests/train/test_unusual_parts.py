"""Models and optimizers that lack what most have, and still train."""

import math

import pytest
import torch
from torch import nn

from padertrainer import cli
from padertrainer.train import hooks
from tests.helpers import Net, assert_equal, every, examples, make, on


class PlainModule(nn.Module):
    """It has no `example_to_device`."""

    def __init__(self, spoiled=None):
        super().__init__()
        self.layer, self.spoiled = nn.Linear(3, 1), spoiled

    def forward(self, example):
        return self.layer(example['x'])

    def review(self, example, output):
        return {'loss': output.mean() * (math.nan if example['id'] == self.spoiled else 1)}


class Counting(Net):
    """It replaces its buffer in each pass."""

    def __init__(self):
        super().__init__()
        self.register_buffer('passes', torch.zeros(()))

    def forward(self, example):
        self.passes = self.passes + 1
        return super().forward(example)


class WithoutRate(torch.optim.Optimizer):
    """Its groups have the rate None, as those of transformers' Adafactor do."""

    def __init__(self, parameters):
        super().__init__(parameters, {'lr': None})

    def step(self):
        for parameter in self.param_groups[0]['params']:
            parameter.data -= 0.01 * parameter.grad


def statistics():
    return hooks.GradientStatisticsHook(clean_loss=lambda m, x: m(x).mean(), batch_size=4)


def without_rate(folder, **options):
    torch.manual_seed(0)
    model = Net()
    return make(folder, model, WithoutRate(model.parameters()), **options)


def test_the_nan_of_a_plain_module_is_explained(tmp_path):
    with pytest.raises(RuntimeError, match='the fault is in review'):
        make(tmp_path, PlainModule(spoiled=2)).train(examples(4))


def test_a_plain_module_has_gradient_statistics(tmp_path):
    trainer, logged = make(tmp_path, PlainModule), {}
    trainer.register_hook([statistics(), on(on_summary=lambda *x: logged.update(x[2]['scalars']))])
    trainer.train(examples(4))
    assert logged['grad/tr_G'] == pytest.approx(0)


def test_the_extra_pass_leaves_a_buffer_that_the_model_replaces(tmp_path):
    trainer = make(tmp_path, Counting)
    trainer.register_hook(statistics())
    trainer.train(examples(4))
    assert trainer.model.passes == 4


def test_a_run_without_a_rate_has_a_status_and_branches(tmp_path):
    parent = without_rate(tmp_path / 'parent', checkpoint_trigger=every(2))
    parent.train(examples(4))
    assert cli.main(['status', str(parent.storage_dir)]) == 0
    branch = without_rate(tmp_path / 'branch')
    branch.train(examples(4), branch_from=parent.checkpoint_dir / 'ckpt_2.pth')
    assert_equal(branch.model.state_dict(), parent.model.state_dict())


def test_a_run_without_a_rate_passes_the_test_run(tmp_path, capsys):
    without_rate(tmp_path).test_run(examples(4), examples(2))
    assert '[ ok ] the loss changes' in capsys.readouterr().out
