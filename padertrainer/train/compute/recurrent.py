"""Making `nn.LSTM`, `nn.GRU` and `nn.RNN` right under cuDNN, which has rules of its own.

- Under any autocast, cuDNN computes in fp16. With bf16 there is no loss scale, so small gradients
  would vanish. The layers therefore compute in float32, and do so on the CPU too.
- cuDNN has no backward pass in eval mode, which the layers before a frozen one need.
- `flatten_parameters` moves the weights into one new buffer, where FSDP no longer updates them.

The hooks are plain functions, so that a model that has them can be copied and pickled.
"""

import contextlib
import dataclasses
import functools
import threading
import warnings
from collections.abc import Iterator

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from padertrainer._nested import map_nested
from padertrainer._types import Untyped

_OWN_FORWARDS = (nn.LSTM.forward, nn.GRU.forward, nn.RNN.forward)
#: torch compiles no recurrent layer. Unlike `torch.compiler.disable`, this imports no compiler yet.
_not_compiled = torch._disable_dynamo  # noqa: SLF001


@dataclasses.dataclass
class _Call:
    """What was changed for one call of a layer."""

    autocast_device: str | None = None
    #: Each is an object, the name of its attribute, and the value to put back.
    settings: list[tuple[object, str, object]] = dataclasses.field(default_factory=list)

    def change(self, owner: object, name: str, value: object) -> None:
        self.settings.append((owner, name, getattr(owner, name)))
        setattr(owner, name, value)

    def restore_settings(self) -> None:
        for owner, name, value in self.settings:
            setattr(owner, name, value)


#: The calls under way, by layer and thread, since each thread has its own autocast.
_calls: dict[tuple[int, int], _Call] = {}


def _layers(model: nn.Module) -> list[nn.RNNBase]:
    return [module for module in model.modules() if isinstance(module, nn.RNNBase)]


@contextlib.contextmanager
def prepared(model: nn.Module, precision: str) -> Iterator[None]:
    """Hook the recurrent layers of `model`, which is on its device, until the block ends."""
    with contextlib.ExitStack() as stack:
        for layer in _layers(model):
            if precision != 'fp32' or any(weight.is_cuda for weight in layer.parameters()):
                # These are the innermost hooks, so the user's hooks see the layer as it was.
                stack.enter_context(layer.register_forward_pre_hook(_before, with_kwargs=True))
                stack.enter_context(
                    layer.register_forward_hook(_after, prepend=True, always_call=True)
                )
                stack.callback(_end_interrupted_call, layer)
        yield


@_not_compiled
def _before(layer: nn.Module, args: Untyped, kwargs: Untyped) -> Untyped:
    call = _calls[id(layer), threading.get_ident()] = _Call()
    weight = next(layer.parameters())
    if weight.is_cuda and not layer.training and torch.is_grad_enabled():
        if type(layer).forward in _OWN_FORWARDS:
            call.change(layer, 'training', True)
            call.change(layer, 'dropout', 0.0)
        else:  # a subclass may do more in training mode, such as dropping weights
            call.change(torch.backends.cudnn, 'enabled', False)
    device = weight.device.type
    if not torch.is_autocast_enabled(device):
        return None
    if weight.is_cuda and torch.get_autocast_dtype(device) is torch.float16:
        return None
    call.autocast_device = device
    torch.set_autocast_enabled(device, False)
    return map_nested(functools.partial(_widened, weight.dtype), (args, kwargs))


def _widened(dtype: torch.dtype, value: Untyped) -> Untyped:
    data = value.data if isinstance(value, PackedSequence) else value
    return value.to(dtype) if torch.is_tensor(data) and data.is_floating_point() else value


@_not_compiled
def _after(layer: nn.Module, args: object, output: object) -> None:
    if call := _calls.pop((id(layer), threading.get_ident()), None):
        call.restore_settings()
        if call.autocast_device:
            torch.set_autocast_enabled(call.autocast_device, True)


def _end_interrupted_call(layer: nn.Module) -> None:
    """torch calls no hook after a KeyboardInterrupt. Autocast's own block has ended by now."""
    if call := _calls.pop((id(layer), threading.get_ident()), None):
        call.restore_settings()


@contextlib.contextmanager
def unflattened(model: nn.Module) -> Iterator[None]:
    """Keep the weights of recurrent layers where they are. cuDNN then copies them in each call."""
    with contextlib.ExitStack() as stack:
        if layers := _layers(model):
            warnings.filterwarnings('ignore', 'RNN module weights are not part', module='torch')
            stack.callback(_remove_filter, warnings.filters[0])
        for layer in layers:
            # torch calls this method whenever the weights are other objects, and has no switch.
            vars(layer)['flatten_parameters'] = _do_nothing
            stack.callback(vars(layer).pop, 'flatten_parameters')
        yield


def _remove_filter(entry: object) -> None:
    """`catch_warnings` would also remove the filters that the user has added since."""
    filters: Untyped = warnings.filters
    if entry in filters:
        filters.remove(entry)


def _do_nothing() -> None:
    pass
