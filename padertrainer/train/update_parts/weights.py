"""The factors on the gradients: each batch's weight in a mean, and the loss scale of fp16."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from padertrainer import _ranks, _tensors
from padertrainer._types import Review, UserOptimizer
from padertrainer.train.optimizer import unique_parameters

if TYPE_CHECKING:
    from padertrainer.train.run import Run
    from padertrainer.train.update import Update

_ZERO_ON_THE_GPU = (
    "If review['weight'] was 0: that weight is a GPU tensor, which is read too late to leave the "
    'batch out. Give it as a Python number, or return None from review.'
)


class BatchWeights:
    """Multiplies each batch's gradient by its weight, and divides the sum by all ranks' weights.

    A weight that is a tensor on the GPU stays there, and is checked asynchronously.
    """

    def __init__(self, run: Run, update: Update) -> None:
        self._run, self._update, self._precision = run, update, run.state.precision
        self._takes_mean = run.trainer.accumulation == 'mean'
        self._scales = self._takes_mean or self._precision.scales
        self._world_size = _ranks.world_size()
        self._on_device: list[torch.Tensor] = []
        self._has_seen_tensors = False
        #: What the current batch's gradient is multiplied by, and what the sum is divided by.
        self.factor: float | torch.Tensor = 1.0
        self.divisor: float | torch.Tensor = 1.0

    def advice(self) -> str:
        """Return what to add to the error for a value that is not finite."""
        return _ZERO_ON_THE_GPU if self._has_seen_tensors else ''

    def begin_batch(self) -> None:
        self._before = self._update.counts.copy()

    def add(self, review: Review | None) -> None:
        counts = self._update.counts
        weight = 0.0 if review is None else review.get('weight', 1.0)
        if not isinstance(weight, torch.Tensor):
            self.factor = factor = weight if self._takes_mean else float(weight != 0)
            counts['weight'] += factor
            return
        self._has_seen_tensors = True
        self.factor = tensor = weight if self._takes_mean else (weight != 0).float()
        # Overwrite the entries beyond the count. They are from a failed attempt, whose counts were
        # reset.
        self._on_device[int(counts['weights_on_device']) :] = [tensor]
        counts['weights_on_device'] += 1

    def end_batch(self) -> None:
        """After a batch that was split, `factor` is the weight of all its parts."""
        before, after = self._before, self._update.counts
        if self._takes_mean and after['batches'] - before['batches'] > 1:
            span = slice(int(before['weights_on_device']), int(after['weights_on_device']))
            self.factor = after['weight'] - before['weight'] + sum(self._on_device[span])

    @contextlib.contextmanager
    def on_gradient_of(self, loss: torch.Tensor) -> Iterator[torch.Tensor]:
        """The factor goes on the gradient, so that an overridden `backward` sees the true loss."""
        if not (self._scales or self._has_seen_tensors):
            yield loss
            return
        factor = self.factor * self._precision.scale
        loss = loss.clone() if loss.is_leaf else loss
        with loss.register_hook(lambda gradient: gradient * factor):
            yield loss

    def divide_gradients(self, optimizer: UserOptimizer) -> None:
        counts = self._update.counts
        if counts['out_of_memory']:  # the guard drops this update
            return
        weight: float | torch.Tensor = counts['weight']
        if counts['weights_on_device']:
            weight = self._add_weights_on_device(counts['weight'])
        if self._takes_mean:
            self.divisor = weight / self._world_size + (weight == 0)
        if self._scales:
            gradients = _tensors.gradients(unique_parameters(optimizer))
            _tensors.scale_(gradients, 1 / (self.divisor * self._precision.scale))

    def release(self) -> None:
        self._on_device = []

    def _add_weights_on_device(self, weight_on_host: float) -> torch.Tensor:
        """Return the weight of the update over all ranks, and have it checked once it is read."""
        run, iteration = self._run, self._run.trainer.iteration

        def check(numbers: list[float]) -> None:
            weight, zeros = numbers
            if zeros:
                run.progress.add('skipped_examples', zeros, iteration)
                run.progress.log_totals(run.events.summary_hooks)
            if weight == 0:
                raise ValueError(
                    f"At iteration {iteration} every batch had review['weight'] == 0, but the "
                    'optimizer stepped, because that weight is a GPU tensor and is read later. No '
                    'checkpoint contains this step. Give it as a Python number, or return None '
                    'from review.'
                )

        own = self._on_device
        weights = torch.stack(own) if own else torch.zeros(0, device=run.trainer.device)
        sums = torch.stack([weights.float().sum(), (weights == 0).float().sum()])
        if self._world_size > 1:
            torch.distributed.all_reduce(sums)
        sums[0] += weight_on_host
        run.stage.readback.put(sums, check)
        return sums[0]
