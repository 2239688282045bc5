import math
import os
import re

import numpy as np
import pytest
import torch
from torch import nn

import padertrainer as pt
from tests.helpers import Net, assert_equal, curves, every, examples, load, make, on, weights


class Spoiled(Net):
    """A NaN loss for the ids in `losses`; a finite loss and a NaN gradient for `gradients`."""

    def __init__(self, losses=(), gradients=()):
        super().__init__(dropout=0)
        self.losses, self.gradients = losses, gradients

    def review(self, example, output):
        loss = super().review(example, output)['loss']
        if example['id'] in self.gradients:
            loss = loss + (output * 0).sum().sqrt()
        return {'loss': loss * math.nan if example['id'] in self.losses else loss}


def assert_all_finite(folder):
    for path in (folder / 'checkpoints').iterdir():
        assert all(value.isfinite().all() for value in torch.load(path)['model'].values())


@pytest.mark.parametrize(
    ('fault', 'message', 'files'),
    [
        ({'losses': [3]}, r'loss \(nan\).*iteration 3.*in review', ['model_out', 'review']),
        (
            {'gradients': [6]},
            r'grad_norm \(nan\).*iteration 6.*SqrtBackward0 in review',
            ['grad', 'optimizer_summary'],
        ),
    ],
)
def test_the_error_names_the_update_and_the_files(tmp_path, fault, message, files):
    trainer = make(tmp_path, lambda: Spoiled(**fault), stop=9, checkpoint_trigger=every(1))
    with pytest.raises(RuntimeError, match=message) as error:
        trainer.train(examples(9))
    names = sorted(f'error_state_{name}.pth' for name in ['example', 'model', 'state_dict', *files])
    assert sorted(os.listdir(tmp_path / 'log')) == names
    loaded = eval(re.search(r'torch\.load\(.*\)', str(error.value))[0])
    assert loaded['id'] == trainer.iteration == load(tmp_path)['iteration']
    assert_all_finite(tmp_path)


class Log(nn.Module):
    def forward(self, x):
        return x.log()


class Root(nn.Module):
    def forward(self, x):
        return x + (x * 0).sqrt()


@pytest.mark.parametrize(
    ('layer', 'message'),
    [
        (Log, r"first output that is not finite is that of module 'dropout' \(Log\)"),
        (Root, r"SqrtBackward0 in module 'dropout' \(Root\)"),
        (nn.Identity, r"input example\['x'\] is not finite"),
    ],
)
def test_a_nan_explains_itself(tmp_path, layer, message):
    trainer, data = make(tmp_path, virtual_minibatch_size=2), examples(2)
    trainer.model.dropout = layer()
    if layer is nn.Identity:
        data[1]['x'][0, 0] = np.nan
    with pytest.raises(RuntimeError, match=message):
        trainer.train(data)
    assert trainer.model.norm.num_batches_tracked <= 2  # the second look left no trace


@pytest.mark.any_device
def test_dropped_updates_leave_everything_as_it_was(tmp_path):
    trainer = make(tmp_path / 'a', lambda: Spoiled([3], [6]), stop=9, max_skipped_updates=1)
    trainer.train(examples(9))
    reference = make(tmp_path / 'b', Spoiled, stop=7)
    reference.train([x for x in examples(9) if x['id'] not in (3, 6)])
    assert_equal(weights(trainer), weights(reference))
    assert_equal(trainer.optimizer.state_dict()['state'], reference.optimizer.state_dict()['state'])
    seen = curves(tmp_path / 'a')
    assert seen['training/skipped_updates'] == [(9, 2)]
    assert math.isfinite(seen['training/loss'][0][1])


@pytest.mark.parametrize('fault', ['losses', 'gradients'])
@pytest.mark.any_device
def test_the_limit_ends_a_bad_run_also_across_a_resume(tmp_path, fault):
    def trainer(stop):
        return make(
            tmp_path, lambda: Spoiled(**{fault: range(9)}), stop=stop, max_skipped_updates=3
        )

    trainer(2).train(examples(9))
    with pytest.raises(RuntimeError, match='iteration 3.*max_skipped_updates=3'):
        trainer(9).train(examples(9), resume=True)
    assert_all_finite(tmp_path)


@pytest.mark.parametrize('part', ['weights', 'buffer'])
@pytest.mark.any_device
def test_spoiled_state_is_not_saved(tmp_path, part):
    trainer = make(
        tmp_path, optimizer=pt.optimizer.SGD(lr=3e38 if part == 'weights' else 0.1), stop=1
    )
    trainer.model.register_buffer('mask', torch.full((2,), -math.inf))
    if part == 'buffer':
        trainer.register_hook(
            on(post_step=lambda t, *_: t.model.norm.running_var.data.fill_(math.inf))
        )
    with pytest.raises(RuntimeError, match='not finite, so no checkpoint'):
        trainer.train(examples(1))
    assert load(tmp_path)['iteration'] == 0


@pytest.mark.parametrize('fault', ['losses', 'gradients'])
@pytest.mark.any_device
def test_a_manual_step_is_dropped_whole(tmp_path, fault):
    class Manual(Spoiled):
        def manual_step(self, trainer, example):
            trainer.backward(self(example).mean())
            trainer.apply_gradients('first')
            self.zero_grad()
            review = self.review(example, self(example))
            trainer.backward(review['loss'])
            trainer.apply_gradients('last')
            return review

    def train(name, data):
        optimizers = {'first': pt.optimizer.Adam(), 'last': pt.optimizer.Adam(), 'norm': None}
        options = {'max_skipped_updates': 1, 'summary_trigger': every(1)}
        trainer = make(
            tmp_path / name, lambda: Manual(**{fault: [1]}), optimizers, len(data), **options
        )
        trainer.train(data)
        return weights(trainer)

    assert_equal(train('a', examples(3)), train('b', examples(3)[::2]))


@pytest.mark.any_device
def test_an_interval_of_dropped_updates_spares_modify_summary(tmp_path):
    class Strict(Spoiled):
        def modify_summary(self, summary):
            assert summary['scalars']['loss']
            return super().modify_summary(summary)

    options = {'max_skipped_updates': 1, 'summary_trigger': every(1)}
    make(tmp_path, lambda: Strict([1]), stop=3, **options).train(examples(3))
    assert curves(tmp_path)['training/skipped_updates'] == [(1, 0), (2, 1), (3, 1)]


def test_a_mask_and_unused_infinity_do_not_hide_the_fault(tmp_path):
    class Masks(nn.Module):
        def forward(self, x, mask):
            return (x + mask).softmax(-1)

    class Model(Spoiled):
        def forward(self, example):
            return self.masks(super().forward(example), torch.tensor([0, -math.inf]))

    trainer = make(tmp_path, lambda: Model([0]))
    trainer.model.masks = Masks()
    with pytest.raises(RuntimeError, match=r"example\['snr'\] is not finite.*fault is in review"):
        trainer.train([{**examples(1)[0], 'snr': math.inf}])
