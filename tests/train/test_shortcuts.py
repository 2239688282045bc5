"""The faster ways to the backward pass and to the gradient norm do what torch's usual ones do."""

import concurrent.futures
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode

from padertrainer import _tensors
from tests.helpers import examples, make, python


@pytest.fixture
def backward(tmp_path):
    return make(tmp_path).backward


def leaf():
    return torch.arange(3.0, requires_grad=True)


def test_the_engine_gets_the_call_that_torch_makes(backward):
    loss = leaf().bfloat16().sum()
    with mock.patch.object(torch.autograd.Variable, '_execution_engine') as engine:
        loss.backward()
        with mock.patch('torch.autograd._make_grads', side_effect=AssertionError('no shortcut')):
            backward(loss)
    theirs, ours = engine.run_backward.call_args_list
    assert ours == theirs and ours.args[1][0].dtype is torch.bfloat16


@pytest.mark.parametrize(
    ('loss', 'message'),
    [
        (lambda: leaf() * 2, 'only for scalar outputs'),
        (lambda: leaf().sum() * 1j, 'only for real scalar outputs'),
        (lambda: leaf().sum().detach(), 'does not require grad'),
    ],
)
def test_an_unfit_loss_gets_torchs_error(backward, loss, message):
    with pytest.raises(RuntimeError, match=message):
        backward(loss())


def test_a_subclass_and_a_mode_see_the_call(backward):
    seen = []

    class Traced(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    class Mode(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    backward(leaf().sum().as_subclass(Traced))
    with Mode():
        backward(leaf().sum())
    assert seen.count(torch.Tensor.backward) == 2


@pytest.mark.parametrize('owner', [torch.Tensor, torch.autograd])
def test_a_patch_sees_each_call(tmp_path, owner):
    with mock.patch.object(owner, 'backward', autospec=True, side_effect=owner.backward) as patch:
        make(tmp_path, stop=3).train(examples(3))
    assert patch.call_count == 3


def test_so_does_a_patch_from_before_the_import(tmp_path):
    code = f"""if True:
        import functools, torch
        inner = torch.Tensor.backward
        torch.Tensor.backward = functools.wraps(inner)(lambda x: (print('seen'), inner(x)))
        from tests.helpers import examples, make
        make({str(tmp_path)!r}, stop=3).train(examples(3))
    """
    assert python('-c', code).stdout.count('seen') == 3


def torchs_norm(tensors):
    return torch.linalg.vector_norm(torch.stack([torch.linalg.vector_norm(x) for x in tensors]))


@pytest.mark.parametrize('count', [1, 4, 9, 70])
def test_the_norm_has_torchs_bits_and_outlasts_the_next_one(count):
    torch.manual_seed(count)
    lists = [[torch.randn(i, 37).T for i in range(count, 0, -1)] for _ in range(20)]
    lists[0][0].requires_grad_()  # as after a backward pass with create_graph=True
    assert [_tensors.total_norm(x) for x in lists] == [torchs_norm(x) for x in lists]


def test_a_norm_in_inference_mode_spoils_no_later_one():
    tensors = list(torch.rand(13, 5))
    with torch.inference_mode():
        first = _tensors.total_norm([2 * x for x in tensors])
    assert _tensors.total_norm(tensors) == first / 2 == torchs_norm(tensors)


def test_threads_get_their_own_norms():
    def norms(value):
        tensors = [torch.full((10_000,), value)] * 4
        return {_tensors.total_norm(tensors).item() for _ in range(300)}

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert list(pool.map(norms, (1.0, 2.0, 4.0))) == [{200}, {400}, {800}]


@pytest.mark.cuda
@pytest.mark.parametrize('devices', [('cpu', 'cuda'), ('cuda', 'cpu')])
def test_the_norm_of_tensors_on_two_devices(devices):
    tensors = [torch.full((1,), x, device=d) for x, d in zip((3.0, 4.0), devices, strict=True)]
    assert _tensors.total_norm(tensors).item() == 5
