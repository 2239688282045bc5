"""The factors on the gradients: each batch's weight in a mean, and the loss scale of fp16."""

from collections.abc import Callable
from functools import partial

import torch

from padertrainer import _ranks, _tensors
from padertrainer._types import Example, Results, UserOptimizer
from padertrainer.train.compute.precision import Precision
from padertrainer.train.core.run import Run
from padertrainer.train.optimizer import unique_parameters
from padertrainer.train.wrappers.logging import log_totals

_ZERO_ON_THE_GPU = (
    "If review['weight'] was 0: that weight is a GPU tensor, which is read too late to leave the "
    'batch out. Give it as a Python number, or return None from review.'
)


class LossWeighting:
    """Multiplies each batch's gradient by its weight, and divides the sum by all ranks' weights.

    A weight that is a tensor on the GPU stays there, and is checked asynchronously.
    """

    def __init__(self, run: Run, takes_mean: bool, precision: Precision, weighs: bool) -> None:
        """Without `weighs` the reviews' weights are ignored, as they are in a manual step."""
        self._run, self._update = run, run.update
        self._takes_mean, self._precision = takes_mean, precision
        self._world_size = _ranks.world_size()
        self._scales = takes_mean or precision.scales
        self._on_device: list[torch.Tensor] = []
        self._has_seen_tensors = False
        #: What the current batch's gradient is multiplied by, and what the sum is divided by.
        self.factor: float | torch.Tensor = 1.0
        self.divisor: float | torch.Tensor = 1.0
        update = run.update
        update.add_count('weight')
        update.add_count('weights_on_device')
        if weighs:
            update.forward = partial(self._forward, update.forward)
        update.backward = partial(self._backward, update.backward)
        update.step = partial(self._step, update.step)

    def add_up_parts(self) -> None:
        """Wrap the splitting: after a split batch, `factor` is the weight of all its parts."""
        if self._takes_mean:
            self._update.learn = partial(self._learn, self._update.learn)

    def advice(self) -> str:
        """Return what to add to the error for a value that is not finite."""
        return _ZERO_ON_THE_GPU if self._has_seen_tensors else ''

    def _forward(
        self, inner: Callable[[Example, bool], Results | None], example: Example, reduces: bool
    ) -> Results | None:
        results = inner(example, reduces)
        if results is None:
            return None
        review, counts = results[-1], self._update.counts
        weight = 0.0 if review is None else review.get('weight', 1.0)
        if type(weight) is float or not isinstance(weight, torch.Tensor):
            self.factor = factor = weight if self._takes_mean else float(weight != 0)
            counts['weight'] += factor
            return results
        self._has_seen_tensors = True
        self.factor = tensor = weight if self._takes_mean else (weight != 0).float()
        # Overwrite the entries beyond the count. They are from a failed attempt, whose counts were
        # reset.
        self._on_device[int(counts['weights_on_device']) :] = [tensor]
        counts['weights_on_device'] += 1
        return results

    def _learn(
        self, inner: Callable[[Example, bool], None], example: Example, reduces: bool
    ) -> None:
        before = self._update.counts.copy()
        inner(example, reduces)
        after = self._update.counts
        if after['batches'] - before['batches'] > 1:
            span = slice(int(before['weights_on_device']), int(after['weights_on_device']))
            self.factor = after['weight'] - before['weight'] + sum(self._on_device[span])

    def _backward(
        self, inner: Callable[[torch.Tensor, bool], None], loss: torch.Tensor, reduces: bool
    ) -> None:
        if not (self._scales or self._has_seen_tensors):
            return inner(loss, reduces)
        # The factor goes on the gradient, so that an overridden `backward` sees the true loss.
        factor = self.factor * self._precision.scale
        loss = loss.clone() if loss.is_leaf else loss
        with loss.register_hook(lambda gradient: gradient * factor):
            inner(loss, reduces)

    def _step(self, inner: Callable[[UserOptimizer], None], optimizer: UserOptimizer) -> None:
        counts = self._update.counts
        weight: float | torch.Tensor = counts['weight']
        if counts['weights_on_device']:
            weight = self._add_weights_on_device(counts['weight'])
        if self._takes_mean:
            self.divisor = weight / self._world_size + (weight == 0)
        if self._scales:
            gradients = _tensors.gradients(unique_parameters(optimizer))
            _tensors.scale_(gradients, 1 / (self.divisor * self._precision.scale))
        inner(optimizer)

    def _add_weights_on_device(self, weight_on_host: float) -> torch.Tensor:
        """Return the weight of the update over all ranks, and have it checked once it is read."""
        run, iteration = self._run, self._run.trainer.iteration

        def check(numbers: list[float]) -> None:
            weight, zeros = numbers
            if zeros:
                run.progress.add('skipped_examples', zeros, iteration)
                log_totals(run)
            if weight == 0:
                raise ValueError(
                    f"At iteration {iteration} every batch had review['weight'] == 0, but the "
                    'optimizer stepped, because that weight is a GPU tensor and is read later. No '
                    'checkpoint contains this step. Give it as a Python number, or return None '
                    'from review.'
                )

        own, self._on_device = self._on_device, []
        weights = torch.stack(own) if own else torch.zeros(0, device=run.trainer.device)
        sums = torch.stack([weights.float().sum(), (weights == 0).float().sum()])
        if self._world_size > 1:
            torch.distributed.all_reduce(sums)
        sums[0] += weight_on_host
        run.stage.readback.put(sums, check)
        return sums[0]
