"""Norms and times for the training summary."""

from __future__ import annotations

from time import perf_counter
from typing import TYPE_CHECKING

import torch

from padertrainer import _tensors
from padertrainer._checks import is_number
from padertrainer._types import UserTrigger
from padertrainer.checkpoint.weights import plain_key
from padertrainer.train.hooks.base import Hook, Priority, TriggeredHook
from padertrainer.train.hooks.services import services_of
from padertrainer.train.optimizer import unique_parameters

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer

#: Hooks with this priority run before the SummaryHook, so what they log in `pre_step` goes into the
#: summary that is written at the same iteration.
BEFORE_SUMMARY = Priority.SUMMARY + 1


def widest(tensors: list[torch.Tensor]) -> torch.dtype:
    """Return float64, in which powers of small gradients do not underflow. MPS gets float32."""
    return torch.float32 if tensors and tensors[0].is_mps else torch.float64


def applied_gradients(trainer: Trainer) -> dict[str, torch.Tensor]:
    """Return the gradients of the optimizers that are about to step, by parameter name."""
    stepped = set(unique_parameters(services_of(trainer).applied_optimizer))
    named = trainer.model.named_parameters()
    return {name: p.grad for name, p in named if p.grad is not None and p in stepped}


class GradNormHook(TriggeredHook):
    """Logs `grad_<p>_norm_<parameter>` and `grad_<p>_norm_total` before clipping."""

    def __init__(self, trigger: UserTrigger = (1, 'iteration'), norm_type: float | str = 2) -> None:
        super().__init__(trigger)
        if norm_type != 'inf' and not (is_number(norm_type) and float(norm_type) > 0):
            raise ValueError(f"norm_type={norm_type!r} is not valid. Give a p > 0 or 'inf'.")
        self.norm_type = float(norm_type)
        self._measured_at: int | None = None

    def set_last(self, iteration: int, epoch: int) -> None:
        super().set_last(iteration, epoch)
        self._measured_at = None

    def on_before_optimizer_step(self, trainer: Trainer) -> None:
        # A manual step may apply several optimizers in one iteration.
        if not (self._fires(trainer) or self._measured_at == trainer.iteration):
            return
        self._measured_at = trainer.iteration
        named = applied_gradients(trainer)
        if named:
            p, gradients = self.norm_type, list(named.values())
            norms = _tensors.norms(gradients, p, widest(gradients))
            norms = torch.cat([norms, torch.linalg.vector_norm(norms, p)[None]])
            values = norms.unbind() if services_of(trainer).readback.is_async else norms.tolist()
            for name, value in zip([*named, 'total'], values, strict=True):
                trainer.log(f'grad_{p}_norm_{plain_key(name)}', value)


class WeightNormHook(TriggeredHook):
    """Logs `weight/norm`, the 2-norm of all parameters, on `trigger`."""

    def __init__(self, trigger: UserTrigger = (1, 'epoch')) -> None:
        super().__init__(trigger)

    @property
    def priority(self) -> int:
        return BEFORE_SUMMARY

    def pre_step(self, trainer: Trainer) -> None:
        if self._fires(trainer) and trainer.iteration > 0:
            weights = [parameter.detach() for parameter in trainer.model.parameters()]
            norms = _tensors.norms(weights, dtype=widest(weights))
            trainer.log('weight/norm', torch.linalg.vector_norm(norms))


class EpochTimerHook(Hook):
    """Logs `time/sec_per_epoch`. For a resumed epoch, the time before the resume counts too."""

    def __init__(self) -> None:
        self._earlier = 0.0
        self._start: float | None = None

    def _elapsed(self) -> float:
        return self._earlier + (0.0 if self._start is None else perf_counter() - self._start)

    def on_train_start(self, trainer: Trainer) -> None:
        self._start = perf_counter()

    def on_train_epoch_start(self, trainer: Trainer) -> None:
        self._earlier, self._start = 0.0, perf_counter()

    def on_train_epoch_end(self, trainer: Trainer) -> None:
        trainer.log('time/sec_per_epoch', self._elapsed())

    def close(self, trainer: Trainer) -> None:
        self._earlier, self._start = self._elapsed(), None

    def state_dict(self) -> dict[str, float]:
        return {'seconds': self._elapsed()}

    def load_state_dict(self, state_dict: dict[str, float]) -> None:
        if self._start is None:  # a rollback does not restart the epoch, so keep its time
            self._earlier = state_dict['seconds']
