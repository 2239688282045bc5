"""Which of a block's parameters FSDP gathers in bf16 or fp16.

Autocast keeps its copy of a float32 weight until the backward pass, where FSDP cannot free it. So
the matrices that autocast would cast are gathered in that dtype, which changes no result.
"""

import functools
import warnings
from collections.abc import Collection, Iterator

import torch
from torch import nn

_Places = list[tuple[nn.Module, str]]
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_CAST = (nn.Linear, nn.MultiheadAttention, *_CONVOLUTIONS, *_TRANSPOSED)
_NOT_CAST = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm, nn.RNNBase)


def _needs_float32(module: nn.Module) -> bool:
    """Whether `module` computes its weight from others, or its `forward` switches autocast."""
    code = getattr(type(module).forward, '__code__', None)
    names = (code.co_name, *code.co_names) if code else ()
    return (
        isinstance(module, (*_NOT_CAST, nn.utils.parametrize.ParametrizationList))
        or any(name.endswith(('_orig', '_g')) for name, _ in module.named_parameters(recurse=False))
        or any('autocast' in name for name in names)
    )


def matrices(module: nn.Module, dtype: torch.dtype, large: int) -> Iterator[torch.Tensor]:
    """Yield the parameters that autocast would cast to `dtype` wherever they are used.

    In a layer of an unknown kind, these are taken to be the matrices with `large` elements or more.
    """
    if _needs_float32(module):
        return
    for parameter in module.parameters(recurse=False):
        is_factor = isinstance(module, _CAST) or parameter.numel() >= large
        if is_factor and parameter.ndim > 1 and parameter.dtype in (torch.float32, dtype):
            yield parameter
    for child in module.children():
        yield from matrices(child, dtype, large)


def allow_float32(block: nn.Module, cast: Collection[torch.Tensor], device: str) -> None:
    """Give the layers their float32 parameters among `cast` in float32 if autocast is off."""
    narrowed = {parameter for parameter in cast if parameter.dtype is torch.float32}
    for layer in block.modules():
        if not narrowed.isdisjoint(layer.parameters(recurse=False)):
            # MultiheadAttention uses the weight of a child without calling that child.
            places = [
                (module, name)
                for module in layer.modules()
                for name, parameter in module.named_parameters(recurse=False)
                if parameter in narrowed
            ]
            layer.register_forward_pre_hook(functools.partial(_widen, places, device))
            layer.register_forward_hook(functools.partial(_put_back, places), always_call=True)


def _widen(places: _Places, device: str, layer: nn.Module, inputs: object) -> None:
    if not torch.is_autocast_enabled(device):
        warnings.warn(
            f"A {type(layer).__name__} runs without autocast, but parallel='fsdp' has rounded its "
            'weights to 16 bits. To keep them in float32, turn autocast off in the forward method '
            'of its block, or of a module within that block.',
            stacklevel=1,
        )
        for module, name in places:  # an attribute hides the parameter of the same name
            vars(module)[name] = getattr(module, name).float()


def _put_back(places: _Places, layer: nn.Module, inputs: object, output: object) -> None:
    for module, name in places:
        if name in module.__dict__:
            del module.__dict__[name]
