"""Taking a batch that was left out or given back out of the statistics of norm layers."""

import torch
from torch.nn.parameter import is_lazy

from padertrainer import _torch


class RunningStatistics:
    def __init__(self, model: torch.nn.Module) -> None:
        self._layers = [m for m in model.modules() if getattr(m, 'track_running_stats', False)]
        self._copies: list[tuple[list[torch.Tensor], tuple[torch.Tensor, ...]]] = []

    def copy(self) -> None:
        """Called before each forward pass."""
        by_dtype: dict[torch.dtype, list[torch.Tensor]] = {}  # so that each takes one kernel
        for layer in self._layers:
            for buffer in layer.buffers(recurse=False) if layer.training else ():
                if not is_lazy(buffer):
                    by_dtype.setdefault(buffer.dtype, []).append(buffer)
        self._copies = [(live, _torch.foreach_mul(live, 1)) for live in by_dtype.values()]

    def restore(self) -> None:
        """Undo what the last forward pass has done to the statistics."""
        for live, copies in self._copies:
            for buffer, values in zip(live, copies, strict=True):
                buffer.data.copy_(values)

    def release(self) -> None:
        self._copies = []
