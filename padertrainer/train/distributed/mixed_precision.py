"""Which of a block's parameters FSDP gathers in bf16 or fp16.

Autocast keeps its copy of a float32 weight until the backward pass, where FSDP cannot free it. So
the matrices that autocast would cast are gathered in that dtype, which changes no result.
"""

import warnings
from collections.abc import Collection, Iterator

import torch
from torch import nn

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


def owners(block: nn.Module, cast: Collection[torch.Tensor]) -> dict[nn.Module, list[str]]:
    """Return the layers that have float32 parameters among `cast`, with the names of these."""
    return {
        layer: [k for k, p in layer.named_parameters() if p in cast and p.dtype is torch.float32]
        for layer in block.modules()
        if any(p in cast and p.dtype is torch.float32 for p in layer.parameters(recurse=False))
    }


def allow_float32(layer: nn.Module, names: list[str], device: str, dtype: torch.dtype) -> None:
    """Give `layer` its parameters `names` in float32 whenever it is called without autocast."""

    def before(*_: object) -> None:
        if not torch.is_autocast_enabled(device) or torch.get_autocast_dtype(device) != dtype:
            widen()

    @torch.compiler.disable
    def widen() -> None:
        warnings.warn(
            f"A {type(layer).__name__} runs without autocast, but parallel='fsdp' has rounded its "
            f'weights to {dtype}. To keep them in float32, turn autocast off in the forward method '
            'of its block, or of a module within that block.',
            stacklevel=1,
        )
        places = [(layer.get_submodule(x), y) for x, _, y in (k.rpartition('.') for k in names)]
        for module, name in places:  # an attribute hides the parameter of the same name
            vars(module)[name] = getattr(module, name).float()

        def after(*_: object) -> None:
            handle.remove()
            for module, name in places:
                vars(module).pop(name, None)

        handle = layer.register_forward_hook(after, prepend=True)

    layer.register_forward_pre_hook(before)
