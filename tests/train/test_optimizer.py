import pytest
import torch
from torch import nn

import padertrainer as pt
from padertrainer import _tensors
from padertrainer.train.optim import fusing
from padertrainer.train.optimizer import SGD, Adadelta, Adam, AdamW


def plain():
    return torch.randn(6, 40)


PARAMETERS = {
    'plain': plain,
    'transposed': lambda: plain().T,
    'strided': lambda: torch.randn(6, 80)[:, ::2],
    'bf16': lambda: plain().bfloat16(),
    'complex': lambda: torch.randn(6, 40, dtype=torch.complex64),
}
KINDS = [(Adam, {}), (AdamW, {'amsgrad': True}), (SGD, {}), (SGD, {'momentum': 0.9})]


def steps(kind, options, make_parameter, fused, gradient=torch.randn_like):
    torch.manual_seed(0)
    parameters = [nn.Parameter(make_parameter()), nn.Parameter(plain())]
    optimizer = kind(lr=0.1, fused=fused, **options)
    optimizer.set_parameters(parameters)
    flags = []
    for index in range(4):
        parameters[0].grad = gradient(parameters[0])
        if index:  # its state starts later
            parameters[1].grad = torch.randn_like(parameters[1])
        optimizer.step()
        optimizer.zero_grad()
        flags.append(bool(optimizer.optimizer.param_groups[0]['fused']))
        optimizer.load_state_dict(optimizer.state_dict())
    return parameters, flags


@pytest.mark.parametrize(('kind', 'options'), KINDS)
@pytest.mark.parametrize('name', PARAMETERS)
def test_the_chosen_kernel_equals_the_unfused_one(kind, options, name):
    ours, flags = steps(kind, options, PARAMETERS[name], None)
    tolerance = {'rtol': 0.02, 'atol': 0.02} if name == 'bf16' else {}
    torch.testing.assert_close(ours, steps(kind, options, PARAMETERS[name], False)[0], **tolerance)
    assert flags[-1] == (name in ('plain', 'transposed') or (name == 'bf16' and kind is not SGD))


@pytest.mark.parametrize(('kind', 'options'), KINDS)
def test_a_gradient_in_another_layout(kind, options):
    def gradient(parameter):
        return torch.randn(40, 6).T

    ours, flags = steps(kind, options, plain, None, gradient)
    torch.testing.assert_close(ours, steps(kind, options, plain, False, gradient)[0])
    assert not any(flags)
    with pytest.raises(ValueError, match='fused=None'):
        steps(kind, options, plain, True, gradient)


def test_state_in_another_layout():
    def run(fused):
        torch.manual_seed(0)
        layer = nn.Conv2d(4, 4, 3)
        optimizer = Adam(lr=0.1, fused=fused)
        optimizer.set_parameters(layer.parameters())
        for layout in (torch.contiguous_format, torch.channels_last, torch.channels_last):
            layer.to(memory_format=layout)(torch.randn(2, 4, 5, 5)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return layer.weight

    torch.testing.assert_close(run(None), run(False))


def test_sparse_gradients():
    table, optimizer = nn.Embedding(5, 4, sparse=True), SGD(gradient_clipping=1, lr=1)
    optimizer.set_parameters(table.parameters())
    before = table.weight.detach().clone()
    table(torch.tensor([1, 1])).sum().backward()
    assert optimizer.clip_grad() == 4
    optimizer.step()
    torch.testing.assert_close((before - table.weight).norm(), torch.tensor(1.0))


@pytest.mark.parametrize(('limit', 'applied', 'passes'), [(1, 1, 1), (6, 5, 0), (None, 5, 0)])
def test_clipping_touches_the_gradients_only_if_it_clips(limit, applied, passes):
    parameter, optimizer = nn.Parameter(torch.zeros(2)), Adadelta(limit)
    optimizer.set_parameters([parameter])
    parameter.grad = torch.tensor([3.0, 4.0])
    assert optimizer.clip_grad() == 5
    assert (parameter.grad.norm(), parameter.grad._version) == (pytest.approx(applied), passes)


def test_bad_arguments():
    with pytest.raises(ValueError, match='gradient_clipping=0'):
        pt.optimizer.Adam(0)
    with pytest.raises(ValueError, match='no fused form'):
        Adadelta(fused=True)
    with pytest.raises(RuntimeError, match='set_parameters'):
        Adam().step()


@pytest.mark.parametrize('device', ['cpu', pytest.param('cuda', marks=pytest.mark.cuda)])
@pytest.mark.parametrize('kind', [Adam, AdamW])
def test_the_direct_kernel_call_equals_torchs_step_bit_for_bit(kind, device, monkeypatch):
    def run(watched):
        torch.manual_seed(0)
        layer, optimizer = nn.Linear(5, 3, device=device), kind(lr=0.1, weight_decay=0.1)
        optimizer.set_parameters([layer.weight])
        optimizer.optimizer.add_param_group({'params': [layer.bias], 'eps': 0.1, 'maximize': True})
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer.optimizer, 0.5, 9)
        if watched:
            optimizer.optimizer.register_step_post_hook(lambda *_: hooked.append(1))
        for _ in range(5):
            layer(torch.randn(2, 5, device=device)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
        return layer.state_dict(), optimizer.state_dict()['state']

    direct, hooked, step = [], [], fusing.step_adam_directly
    monkeypatch.setattr(
        fusing, 'step_adam_directly', lambda x: direct.append(step(x)) or direct[-1]
    )
    torch.testing.assert_close(run(False), run(True), rtol=0, atol=0)
    assert (sum(direct), len(hooked)) == (4, 5)


def torchs_norm(tensors):
    return torch.linalg.vector_norm(torch.stack([torch.linalg.vector_norm(x) for x in tensors]))


@pytest.mark.parametrize('count', [1, 4, 9, 70])
def test_the_norm_has_torchs_bits(count):
    torch.manual_seed(count)
    lists = [[torch.randn(i, 37).T for i in range(count, 0, -1)] for _ in range(20)]
    lists[0][0].requires_grad_()  # as after a backward pass with create_graph=True
    assert [_tensors.total_norm(x) for x in lists] == [torchs_norm(x) for x in lists]


@pytest.mark.cuda
@pytest.mark.parametrize('devices', [('cpu', 'cuda'), ('cuda', 'cpu')])
def test_the_norm_of_tensors_on_two_devices(devices):
    tensors = [torch.full((1,), x, device=d) for x, d in zip((3.0, 4.0), devices, strict=True)]
    assert _tensors.total_norm(tensors).item() == 5
