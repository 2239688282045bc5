"""Undoing what an update or an extra forward pass has done to a model's buffers."""

import contextlib
import math
from collections.abc import Iterator

import torch
from torch.nn.parameter import is_lazy

from padertrainer import _random, _tensors


class BufferCopy:
    """A copy of all buffers as they are now."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._copies = [
            (module, name, buffer.detach().clone())
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if not is_lazy(buffer)
        ]

    def restore(self) -> None:
        for module, name, before in self._copies:
            buffer = getattr(module, name)
            is_dense = buffer is not None and _tensors.is_dense(buffer)
            if is_dense and buffer.shape == before.shape and 0 not in buffer.stride():
                buffer.data.copy_(before)
            else:
                setattr(module, name, before.clone())

    def any_spoiled(self) -> torch.Tensor:
        """Return whether a buffer that was finite no longer is, as a tensor on the device."""
        pairs = [(getattr(module, name), before) for module, name, before in self._copies]
        pairs = [pair for pair in pairs if all(map(_tensors.can_be_infinite, pair))]
        now, before = (_tensors.norms([x[i] for x in pairs], math.inf).isfinite() for i in (0, 1))
        return (before & ~now).any()


@contextlib.contextmanager
def without_trace(model: torch.nn.Module) -> Iterator[None]:
    """Restore the model's buffers and the random state after an extra forward pass in the block."""
    buffers = BufferCopy(model)
    try:
        with _random.preserved(), torch.enable_grad():
            yield
    finally:
        buffers.restore()
