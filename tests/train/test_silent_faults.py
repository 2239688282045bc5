"""Faults that would otherwise pass without a word, or with the wrong one."""

import io
import os
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch._functorch import config

import padertrainer as pt
from padertrainer._torch import is_out_of_memory
from padertrainer.summary import accumulate
from padertrainer.summary.output import write_summary
from padertrainer.train.faults.finite_state import NotFinite
from tests.helpers import (
    Net,
    assert_equal,
    every,
    example,
    examples,
    make,
    on,
    stop_at,
    weights,
)
from tests.ranks.launch import all_succeed

# compile under autocast


class Float32(nn.Linear):
    def forward(self, x):
        with torch.autocast('cpu', enabled=False):
            return super().forward(x)


class Island(pt.Model):
    def __init__(self):
        super().__init__()
        self.layer = Float32(16, 16, bias=False)

    def forward(self, x):
        return self.layer(x)

    def review(self, x, y):
        return {'loss': y.square().mean()}


class ManualIsland(Island):
    def manual_step(self, trainer, x):
        trainer.backward(self(x).square().mean())
        trainer.apply_gradients()


@pytest.mark.skipif(not hasattr(config, 'backward_pass_autocast'), reason='torch cannot do it')
@pytest.mark.parametrize(('kind', 'precision'), [(Island, 'fp16'), (ManualIsland, 'bf16')])
def test_compiled_gradients_are_the_eager_ones(tmp_path, kind, precision):
    def note(trainer):
        seen.append(trainer.model.layer.weight.grad.clone())

    seen = []
    torch.compiler.reset()
    for name in ('eager', 'compiled'):
        trainer = make(tmp_path / name, kind, stop=1, precision=precision)
        if name == 'compiled' and kind is Island:
            trainer.compile = {'backend': 'aot_eager'}
        elif name == 'compiled':
            trainer.model.layer.compile(backend='aot_eager')
        trainer.register_hook(on(on_before_optimizer_step=note))
        trainer.train([1e-7 * torch.randn(8, 16)])
    torch.testing.assert_close(*seen, rtol=1e-5, atol=0)
    assert seen[0].all() and config.backward_pass_autocast == 'same_as_forward'


def test_a_torch_without_the_setting_warns(tmp_path, monkeypatch):
    def begin(name, **options):
        trainer = make(tmp_path / name, precision='bf16', **options)
        trainer.register_hook(stop_at(0))  # torch cannot compile without its real settings
        trainer.train(examples(1))

    (model := Net()).first.compile(backend='eager')
    monkeypatch.setattr(torch._functorch, 'config', object())
    begin('eager')
    for name, options in {'a': {'model': model}, 'b': {'compile': {'backend': 'eager'}}}.items():
        with pytest.warns(UserWarning, match='compiles the backward pass under autocast'):
            begin(name, **options)


# Dropped updates


class Faulty(Net):
    def review(self, example, output):
        loss, fault = super().review(example, output)['loss'], example.get('fault')
        if fault == 'memory':
            torch.empty(2**58)
        if fault == 'buffer':
            self.norm.running_mean.data.fill_(np.inf)
        if fault == 'gradient':
            loss = loss + (0 * loss).sqrt()
        return {'loss': loss * np.inf if fault == 'loss' else loss}


class ManualFaulty(Faulty):
    def manual_step(self, trainer, example):
        trainer.backward(loss := self.review(example, self(example))['loss'])
        trainer.apply_gradients()
        return {'loss': loss}


def with_faults(count, faults):
    return [{**one, 'fault': faults.get(one['id'])} for one in examples(count)]


def kept(path):
    return [one['id'] for one in torch.load(path, weights_only=False)]


@pytest.mark.parametrize('model', [Faulty, ManualFaulty])
@pytest.mark.parametrize('fault', ['loss', 'gradient', 'buffer', 'memory'])
def test_a_dropped_update_is_named_and_kept(tmp_path, capsys, model, fault):
    trainer = make(tmp_path, model, stop=3, max_skipped_updates=1, virtual_minibatch_size=2)
    trainer.train(with_faults(6, {2: fault}))
    (line,) = [x for x in capsys.readouterr().out.splitlines() if 'is dropped' in x]
    (path,) = (tmp_path / 'log').iterdir()
    if (model, fault) == (ManualFaulty, 'loss'):  # its step comes before it returns the loss
        fault = 'gradient'
    assert line.startswith('Iteration 1: ') and fault in line.split(',')[0] and str(path) in line
    assert kept(path) == [2, 3]


def test_the_files_are_few_and_small(tmp_path, capsys):
    whole = torch.zeros(10**5, 3)
    data = [example(0), {**example(1), 'x': whole[:4], 'fault': 'loss'}]
    for stop in (12, 24):
        make(tmp_path, Faulty, stop=stop, max_skipped_updates=1).train(data, resume='auto')
    sizes = [path.stat().st_size for path in (tmp_path / 'log').iterdir()]
    assert len(sizes) == 10 and max(sizes) < 10**4
    assert capsys.readouterr().out.count('is dropped') == 12


class DrawsWhenPickled:
    def __reduce__(self):
        return float, (random.random() + torch.rand(()).item(),)


def test_keeping_the_examples_neither_changes_nor_ends_the_run(tmp_path, capsys):
    (tmp_path / 'blocked').mkdir()
    (tmp_path / 'blocked/log').write_text('a file where the folder must be')
    data, results = with_faults(4, {1: 'loss'}), []
    data[1].update(odd=DrawsWhenPickled(), function=lambda: None)
    for name in ('free', 'blocked'):
        trainer = make(tmp_path / name, Faulty, max_skipped_updates=1)
        trainer.train(data)
        results.append(weights(trainer))
    assert_equal(*results)
    assert kept(tmp_path / 'free/log/dropped_update_1.pth') == [1]
    assert capsys.readouterr().err.count('Cannot keep the dropped batches') == 1


def test_an_overflow_of_the_loss_scale_leaves_no_file(tmp_path, capsys):
    make(tmp_path, precision='fp16', stop=1, max_skipped_updates=1).train(examples(1))
    assert '0: the fp16 gradients overflow at the loss scale 65536' in capsys.readouterr().out
    assert not (tmp_path / 'log').exists()


def test_a_dropped_update_on_two_ranks(tmp_path, capfd):
    def train(rank):
        data = with_faults(6, {3: 'loss'})[rank::2]
        make(tmp_path, Faulty, stop=3, max_skipped_updates=1).train(data)

    all_succeed(2, train)
    assert capfd.readouterr().out.count('Iteration 1: on rank 1, the loss is not finite') == 1
    assert [kept(tmp_path / f'log/rank_{n}/dropped_update_1.pth') for n in (0, 1)] == [[2], [3]]


# Lack of memory


@pytest.mark.parametrize(
    ('error', 'expected'),
    [
        (RuntimeError('MPS backend out of memory (MPS allocated: 9 GB)'), True),
        (RuntimeError('CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate'), True),
        (RuntimeError('cuFFT error: CUFFT_ALLOC_FAILED'), True),
        (RuntimeError('CUDA error: an illegal memory access was encountered'), False),
        (ValueError('out of memory'), False),
        (NotFinite("Running the example again failed: OutOfMemoryError('out of memory')"), False),
    ],
)
def test_the_words_for_a_lack_of_memory(error, expected):
    assert is_out_of_memory(error) is expected


@pytest.mark.parametrize(
    ('allocate', 'kind'), [(torch.empty, RuntimeError), (np.empty, MemoryError)]
)
def test_a_lack_of_host_memory_splits(tmp_path, allocate, kind):
    class Large(Net):
        def forward(self, example):
            allocate(2**58 if len(example['x']) > 2 else 1)
            return super().forward(example)

        def split_example(self, example):
            return [{key: example[key][start::2] for key in 'xy'} for start in (0, 1)]

    trainer = make(tmp_path / 'a', Large, stop=1, accumulation='mean')
    trainer.train(examples(1))
    assert trainer.evaluate(examples(1))['loss'] > 0
    with pytest.raises(kind, match='The batch holds'):
        make(tmp_path / 'b', Large).train(examples(1))
    assert 'log' not in os.listdir(tmp_path / 'a')


# Shapes, state and arguments


def test_the_channel_axis_of_audio():
    class Writer:
        def add_audio(self, tag, signal, step, sample_rate):
            self.shape = signal.shape

    def written(*shape):
        summary = {**accumulate.empty(), 'audios': {'a': (torch.zeros(shape), 8000)}}
        write_summary(writer := Writer(), summary, 'training', 0)
        return writer.shape

    assert written(1, 64) == written(64, 1) == (64, 1) and written(1, 1, 64) == (64,)
    assert written(2, 64) == written(64, 2) == written(1, 2, 64) == (64, 2)
    with pytest.raises(ValueError, match=r'a Tensor of shape \(8, 64\): Give one signal'):
        written(8, 64)
    assert pt.summary.audio(torch.ones(1, 64))[0].shape == (64,)


class WithFile(Net):
    def __init__(self):
        super().__init__()
        self.file = io.BytesIO()

    def forward(self, example):
        if self.training:
            self.file.write(bytes([200 + example['id']]))
        return super().forward(example) + self.file.tell()

    def get_extra_state(self):
        return self.file

    def set_extra_state(self, state):
        self.file = state


def test_extra_state_in_a_bytes_io(tmp_path):
    for stop in (1, 2, 4):
        trainer = make(tmp_path, WithFile, stop=stop)
        trainer.register_validation_hook(examples(1), max_checkpoints=2, trigger=every(2))
        trainer.train(examples(4), resume='auto')
    assert trainer.evaluate(examples(1), checkpoint='average')
    assert trainer.model.file.getvalue() == bytes([200, 201, 202, 203])


def test_arguments_that_are_refused_at_once(tmp_path):
    with pytest.raises(ValueError, match="keep_outputs='False' is not valid"):
        make(tmp_path).predict(examples(1), keep_outputs='False')
    with pytest.raises(ValueError, match='has 3 items, fewer than batch_size=4'):
        pt.data.Loader(examples(3), 4, drop_last=True)
    assert len(pt.data.Loader(examples(4), 4, drop_last=True)) == 1
