"""What works under the CPU's autocast works under CUDA's, and so do the recipes' models."""

import importlib
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import padertrainer as pt
from padertrainer.train.compute import float32_operators
from padertrainer.train.compute.precision import Precision
from tests.helpers import ROOT, Net, curves, every, examples, make

#: Why the other operators of the CPU's table need no kernel of ours.
NEED_NONE = {
    'CUDA has them in 16 bits': """
        adaptive_avg_pool3d adaptive_max_pool3d avg_pool3d max_pool3d max_unpool2d max_unpool3d
        fractional_max_pool2d fractional_max_pool3d reflection_pad1d reflection_pad2d
        replication_pad1d replication_pad2d replication_pad3d""",
    'they promote by themselves': 'cat stack',
    'autocast reaches their parts': """
        conv1d.padding conv2d.padding conv3d.padding cross_entropy_loss""",
    'only the CPU calls them under autocast': """
        mkldnn_rnn_layer _grid_sampler_2d_cpu_fallback _native_multi_head_attention
        _addmm_activation""",
}


@pytest.mark.skipif(torch.__version__ < '2.13', reason='the tables were read for torch 2.13')
def test_each_operator_of_the_cpus_table_is_accounted_for():
    cpu, cuda = (
        {x.removeprefix('aten::') for x in torch._C._dispatch_get_registrations_for_dispatch_key(y)}
        for y in ('AutocastCPU', 'AutocastCUDA')
    )
    ours = {*float32_operators.IN_FLOAT32, *float32_operators.IN_FLOAT32_IF_MIXED}
    assert cpu - cuda - ours == set(' '.join(NEED_NONE.values()).split())
    assert all(name in cpu for name in ours if hasattr(torch.ops.aten, name.partition('.')[0]))


def window(x):
    return torch.hann_window(12, device=x.device)


def ctc(x):
    targets = torch.tensor([[1, 2]], device=x.device)
    return functional.ctc_loss(x[:, None] - 3, targets, [6], [2])


CALLS = {
    'binary_cross_entropy': lambda x: nn.BCELoss(x[0].detach())(x, torch.ones_like(x).float()),
    'stft': lambda x: torch.stft(x.flatten(), 12, window=window(x), return_complex=True),
    'rfft': lambda x: torch.fft.irfft(torch.fft.rfft(x, norm='ortho') * x[:, :4]),
    'polar': lambda x: torch.polar(x, x.float()),
    'view_as_complex': lambda x: torch.view_as_complex(x.view(6, 3, 2)),
    'solve': lambda x: torch.linalg.solve(x + 3 * torch.eye(6).to(x), x, left=False),
    'svd': lambda x: torch.linalg.svd(x).S,
    'quantile': lambda x: x.quantile(0.3, dim=1),
    'ctc_loss': ctc,
    'index_copy': lambda x: x.index_copy(0, torch.tensor([1], device=x.device), x[:1].float()),
    'index_copy in 16 bits': lambda x: x.index_copy(0, torch.tensor([1], device=x.device), x[:1]),
}


@pytest.mark.cuda
@pytest.mark.parametrize('precision', ['bf16', 'fp16'])
@pytest.mark.parametrize('call', CALLS.values(), ids=CALLS)
def test_values_and_gradients_are_those_of_the_cpu(call, precision):
    def compute(device):
        x = torch.rand(6, 6, generator=torch.Generator().manual_seed(0))
        x = x.to(device, Precision(precision).dtype).requires_grad_()
        with Precision(precision).autocast(device):
            result = call(x)
            assert torch.is_autocast_enabled(device)
        result.abs().sum().backward()
        return result.cpu(), x.grad.cpu()

    (result, gradient), (expected, expected_gradient) = compute('cuda'), compute('cpu')
    torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(gradient, expected_gradient, rtol=0.02, atol=0.02)


class Attends(Net):
    def __init__(self):
        super().__init__(dropout=0, norm=False, width=8)
        self.attention = nn.TransformerEncoderLayer(8, 2, 8, dropout=0, batch_first=True)

    def forward(self, batch):
        padding = torch.arange(4, device=batch['x'].device)[None] > 2
        hidden = self.attention(self.first(batch['x'])[None], src_key_padding_mask=padding)
        return self.last(hidden[0]).sigmoid()

    def review(self, batch, output):
        return {'loss': functional.binary_cross_entropy(output, (batch['y'] > 0).float())}


def from_recipe(monkeypatch, name):
    """Import its modules `model` and `data`, whose names each recipe uses."""
    pytest.importorskip('paderbox')
    monkeypatch.syspath_prepend(ROOT / 'egs' / name)
    for module in ('model', 'data'):
        monkeypatch.setitem(sys.modules, module, None)  # so that the test's end removes it
        del sys.modules[module]
    return importlib.import_module('model'), importlib.import_module('data')


def attention(monkeypatch):
    return Attends, examples(1)[0]


def mask_estimator(monkeypatch):
    model, data = from_recipe(monkeypatch, 'mask_estimator')
    rng = np.random.default_rng(0)
    items = [data.mix(data._synthesise(seed)[:1200], 0, rng) for seed in range(2)]
    return lambda: model.MaskEstimator(units=8, channels=2), data.collate(items)


def recogniser(monkeypatch):
    model, _ = from_recipe(monkeypatch, 'ctc')
    audio = torch.randn(2, 3200, generator=torch.Generator().manual_seed(0))
    batch = {'audio': audio, 'samples': [3200, 2800], 'text': ['12', '7'], 'id': ['a', 'b']}
    return lambda: model.Recogniser(width=8), batch


@pytest.mark.cuda
@pytest.mark.parametrize('precision', ['fp32', 'bf16', 'fp16'])
@pytest.mark.parametrize('case', [attention, mask_estimator, recogniser])
def test_a_model_starts_with_the_loss_of_the_cpu_and_learns(tmp_path, monkeypatch, case, precision):
    build, batch = case(monkeypatch)
    expected = make(tmp_path / 'cpu', build).evaluate([batch], device='cpu')['loss']
    trainer = make(tmp_path / 'card', build, stop=12, precision=precision)
    trainer.register_validation_hook([batch], trigger=every(12))
    trainer.train([batch] * 12)
    (_, first), (_, last) = curves(tmp_path / 'card')['validation/loss']
    assert trainer.device.type == 'cuda'
    assert first == pytest.approx(expected, rel=0.02)
    assert last < first


def test_mps_gets_float32():
    class Elsewhere(torch.overrides.TorchFunctionMode):
        """Lets the meta device stand for MPS, which refuses float64."""

        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.Tensor.to and args[1:2] == (torch.device('mps'),):
                assert args[0].dtype not in (torch.float64, torch.complex128)
                args = (args[0], 'meta')
            return function(*args, **(kwargs or {}))

    batch = [np.ones(2), np.ones(2, complex), torch.ones(2).half(), np.arange(2)]
    batch.append(nn.utils.rnn.pack_sequence([torch.ones(2).double()]))
    with Elsewhere():
        moved = pt.data.example_to_device(batch, 'mps')
    dtypes = [torch.float32, torch.complex64, torch.float16, torch.int64, torch.float32]
    assert [x.data.dtype for x in moved] == dtypes
    assert all(x.data.is_meta for x in moved)
