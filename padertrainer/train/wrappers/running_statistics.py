"""Taking a batch that was left out or given back out of the statistics of norm layers."""

from collections.abc import Callable
from functools import partial

import torch
from torch.nn.parameter import is_lazy

from padertrainer import _torch
from padertrainer._types import Batches, Example, Results
from padertrainer.train.core.update import Update


class RunningStatistics:
    """Copies the statistics before each forward pass. A model without any pays nothing."""

    def __init__(self, update: Update, model: torch.nn.Module) -> None:
        self._layers = [m for m in model.modules() if getattr(m, 'track_running_stats', False)]
        self._copies: list[tuple[list[torch.Tensor], tuple[torch.Tensor, ...]]] = []
        if self._layers:
            update.forward = partial(self._forward, update.forward)
            update.run = partial(self._run, update.run)

    def _forward(
        self, inner: Callable[[Example, bool], Results | None], example: Example, reduces: bool
    ) -> Results | None:
        by_dtype: dict[torch.dtype, list[torch.Tensor]] = {}  # so that each takes one kernel
        for layer in self._layers:
            for buffer in _torch.own_buffers(layer).values() if layer.training else ():
                if buffer is not None and not is_lazy(buffer):
                    by_dtype.setdefault(buffer.dtype, []).append(buffer)
        self._copies = [(live, _torch.foreach_mul(live, 1)) for live in by_dtype.values()]
        return inner(example, reduces)

    def _run(self, inner: Callable[[Batches], None], batches: Batches) -> None:
        try:
            inner(batches)
        finally:
            self._copies = []

    def restore(self) -> None:
        """Undo what the last forward pass has done to the statistics."""
        for live, copies in self._copies:
            for buffer, values in zip(live, copies, strict=True):
                buffer.data.copy_(values)
