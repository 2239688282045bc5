"""Taking an example that was not finished out of the running statistics of norm layers."""

import torch
from torch.nn.parameter import is_lazy

from padertrainer import _torch


class RunningStatistics:
    """Holds a copy from `remember` to `forget`. A model without such layers pays nothing."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._layers = [m for m in model.modules() if getattr(m, 'track_running_stats', False)]
        self._copies: list[tuple[list[torch.Tensor], tuple[torch.Tensor, ...]]] = []

    def __bool__(self) -> bool:
        return bool(self._layers)

    def remember(self) -> None:
        by_type: dict[torch.dtype, list[torch.Tensor]] = {}  # so that each takes one kernel
        for layer in self._layers:
            for buffer in _torch.own_buffers(layer).values() if layer.training else ():
                if buffer is not None and not is_lazy(buffer):
                    by_type.setdefault(buffer.dtype, []).append(buffer)
        self._copies = [(live, _torch.foreach_mul(live, 1)) for live in by_type.values()]

    def forget(self) -> None:
        self._copies = []

    def restore(self) -> None:
        for live, copies in self._copies:
            for buffer, values in zip(live, copies, strict=True):
                buffer.data.copy_(values)
        self.forget()
