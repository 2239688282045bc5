"""The path that an accelerator takes, run on the CPU."""

import os
import time

import pytest
import torch
from torch.overrides import TorchFunctionMode

import padertrainer as pt
from padertrainer.train import hooks
from padertrainer.train.compute import devices
from tests.helpers import Net, curves, every, examples, listing, load, make, on, weights
from tests.train.test_guard import Spoiled


class Busy(Net):
    def review(self, example, output):
        loss = super().review(example, output)['loss']
        return {
            'losses': {'a': loss, 'b': output.abs().mean()},
            'scalars': {'ints': (output > 0).long(), 'plain': 1.5, 'bias': self.last.bias},
            'histograms': {'output': output},
            'progress': {'peak': output.max()},
            'weight': example['id'] + 1,
        }


def busy(folder, **options):
    optimizer = pt.optimizer.Adam(gradient_clipping=1)
    options = {'loss_weights': {'a': 1, 'b': 2}, 'accumulation': 'mean', **options}
    trainer = make(folder, Busy, optimizer, virtual_minibatch_size=2, **options)
    trainer.register_hook([hooks.GradNormHook(), hooks.GradientStatisticsHook()])
    return trainer


@pytest.fixture
def late(monkeypatch):
    monkeypatch.setattr(devices, 'reads_late', lambda device: True)


class Reads(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        reading = ('item', 'tolist', 'numpy', '__float__', '__int__', '__bool__', '__array__')
        self.count += getattr(function, '__name__', '') in reading
        return function(*args, **(kwargs or {}))


def test_reads_are_few_and_the_results_the_same(tmp_path, monkeypatch):
    def train(name):
        trainer, counts = busy(tmp_path / name, stop=40), []
        trainer.register_hook(on(pre_step=lambda t: counts.append(reads.count)))
        with Reads() as reads:
            trainer.train(examples(80))
        logged = {tag: x for tag, x in curves(tmp_path / name).items() if 'timings' not in tag}
        return counts[33] - counts[1], logged, weights(trainer), trainer.progress_metrics

    eager = train('eager')
    monkeypatch.setattr(devices, 'reads_late', lambda device: True)
    late = train('late')
    assert late[0] == 4 * 3  # per batch of 8 updates, one for each of the 3 dtypes
    assert eager[0] > 32 * 10
    assert (late[1], late[3]) == (eager[1], eager[3])
    torch.testing.assert_close(late[2], eager[2])


@pytest.mark.parametrize('fault', ['losses', 'gradients'])
@pytest.mark.parametrize('period', [4, 100])
def test_a_late_nan_names_its_update_and_reaches_no_checkpoint(tmp_path, late, fault, period):
    trainer = make(
        tmp_path, lambda: Spoiled(**{fault: [2]}), stop=50, checkpoint_trigger=every(period)
    )
    with pytest.raises(RuntimeError, match='not finite in the update at iteration 2.*in review'):
        trainer.train(examples(50))
    assert 2 < trainer.iteration < 20
    assert torch.load(tmp_path / 'log/error_state_example.pth', weights_only=False)['id'] == 2
    assert listing(tmp_path) == ['ckpt_0.pth', 'ckpt_latest.pth']


def test_a_users_post_step_reads_a_float(tmp_path, late):
    trainer, kinds = make(tmp_path), set()
    trainer.register_hook(
        on(post_step=lambda t, x, y, review: kinds.add(type(review['scalars']['loss'])))
    )
    trainer.train(examples(2))
    assert kinds == {float}


@pytest.mark.parametrize(('delay', 'advice'), [(0.02, 1), (0, 0)])
def test_slow_loading_is_named_once(tmp_path, capsys, delay, advice):
    class Slow(list):
        def __iter__(self):
            for example in super().__iter__():
                time.sleep(delay)
                yield example

    make(tmp_path, stop=45).train(Slow(examples(15)))
    assert capsys.readouterr().out.count('Loading data takes') == advice


@pytest.mark.cuda
def test_no_synchronisation_between_summaries(tmp_path):
    def set_mode(trainer):
        torch.cuda.set_sync_debug_mode('error' if 2 <= trainer.iteration < 38 else 'default')

    trainer = busy(tmp_path, stop=40)
    trainer.register_hook(on(pre_step=set_mode))
    try:
        trainer.train(examples(80), device='cuda')
    finally:
        torch.cuda.set_sync_debug_mode('default')
    assert len(curves(tmp_path)['training/loss']) == 1


@pytest.mark.cuda
@pytest.mark.parametrize(
    'options',
    [{}, {'precision': 'bf16'}, {'precision': 'fp16'}, {'compile': {'mode': 'reduce-overhead'}}],
)
def test_a_run_on_a_gpu_resumes(tmp_path, options):
    for name, stop, seed in (('a', 12, 0), ('b', 7, 0), ('b', 12, 1)):
        trainer = make(tmp_path / name, stop=stop, seed=seed, virtual_minibatch_size=2, **options)
        trainer.register_validation_hook(examples(2))
        trainer.test_run(examples(4), examples(2))
        trainer.train(examples(5), resume='auto')
    assert trainer.device.type == 'cuda' and not os.path.exists(tmp_path / 'b/log')
    torch.testing.assert_close(load(tmp_path / 'a')['model'], load(tmp_path / 'b')['model'])
