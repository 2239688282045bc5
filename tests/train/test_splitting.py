"""What splitting a batch costs, and that it does not matter where the memory has run out."""

import pytest
import torch

import padertrainer as pt
from padertrainer.train import hooks
from tests.helpers import Net, assert_equal, curves, examples, make, weights


class Halves(Net):
    """Runs out of memory on more than `fitting` rows, in the forward or the backward pass."""

    def __init__(self, where, fitting=1, dropout=0.3):
        super().__init__(dropout, norm=False)
        self.where, self.fitting, self.passes = where, fitting, 0
        self.register_buffer('rows', torch.zeros(()))

    def forward(self, example):
        def run_out(*_):
            raise torch.OutOfMemoryError('CUDA out of memory.')

        self.passes += 1
        self.rows += len(example['x'])
        hidden = self.dropout(self.first(example['x'])) * (1 + self.rows.item() / 100)
        if len(hidden) > self.fitting and example['id'] % 3:
            in_forward = self.where == 'forward' or (self.where == 'both' and example['id'] % 2)
            run_out() if in_forward else hidden.register_hook(run_out)
        return self.last(hidden)

    def review(self, example, output):
        return {**super().review(example, output), 'weight': len(output)}

    def split_example(self, example):
        halves = (torch.as_tensor(example[key]).chunk(2) for key in 'xy')
        return [{**example, 'x': x, 'y': y} for x, y in zip(*halves, strict=True)]


def train(folder, model, data, hook=()):
    options = {'virtual_minibatch_size': len(data), 'accumulation': 'mean'}
    trainer = make(folder, model, pt.optimizer.SGD(lr=0.1), stop=2, **options)
    trainer.register_hook(hook)
    trainer.train(data)
    return trainer


@pytest.mark.parametrize('where', ['forward', 'backward', 'both'])
def test_the_passes_grow_with_the_parts_and_the_result_is_that_of_a_split_from_the_start(
    tmp_path, where
):
    trainer = train(tmp_path / 'a', lambda: Halves(where), examples(12))
    attempts = 8 * 7 + 4  # four parts and three failures for each of eight batches
    assert trainer.model.passes <= 2 * (attempts + (where != 'forward') * 12)
    rows = [
        {'id': 0, 'x': x['x'][rows], 'y': x['y'][rows]}
        for x in examples(12)
        for rows in ([[0], [1], [2], [3]] if x['id'] % 3 else [slice(4)])
    ]
    assert_equal(weights(trainer), weights(train(tmp_path / 'b', lambda: Halves(where), rows)))
    assert curves(tmp_path / 'a')['training/split_examples'][-1] == (2, 16)


@pytest.mark.parametrize('where', ['forward', 'backward'])
def test_the_clean_gradient_has_the_weight_of_the_whole_batch(tmp_path, where):
    def clean_loss(model, example):
        return (model.last(model.first(example['x'])) - example['y']).square().mean()

    def logged(name, fitting):
        hook = hooks.GradientStatisticsHook(clean_loss=clean_loss, batch_size=4)
        train(tmp_path / name, lambda: Halves(where, fitting, 0), examples(3), hook)
        return curves(tmp_path / name)['training/grad/norm'][0]

    assert logged('split', 1) == pytest.approx(logged('whole', 4))
