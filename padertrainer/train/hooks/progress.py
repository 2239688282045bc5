"""The progress bar."""

import math
from time import monotonic
from typing import Any

from padertrainer import _console
from padertrainer.train.hooks.base import Priority, TriggeredHook, active_run
from padertrainer.train.trigger import EndTrigger

_SECONDS_BETWEEN_REFRESHES = 0.5


def total_updates(stop_trigger: Any, per_epoch: int | None) -> int | None:
    """Return the iteration at which `stop_trigger` fires, if that can be known."""
    unit = getattr(stop_trigger, 'unit', None)
    if unit == 'iteration':
        return stop_trigger.period
    return stop_trigger.period * per_epoch if unit == 'epoch' and per_epoch else None


class ProgressBarHook(TriggeredHook):
    """Shows `trainer.progress_metrics`, the rate and the remaining time, on a terminal only.

    `max_it_len` is the number of updates per epoch. The bar, `self.pbar`, moves every
    `update_interval` updates, and sooner if these are slow.
    """

    def __init__(
        self, stop_trigger: Any, max_it_len: int | None = None, update_interval: int = 100
    ) -> None:
        super().__init__((update_interval, 'iteration'))
        self._stop = EndTrigger.new(stop_trigger)
        self.pbar = _console.bar(total=total_updates(self._stop, max_it_len), delay=0.5)
        self._next_refresh = 0.0

    @property
    def priority(self) -> int:
        return Priority.PROGRESS

    def set_last(self, iteration: int, epoch: int) -> None:
        super().set_last(iteration, epoch)
        self.pbar.n = self.pbar.last_print_n = self.pbar.initial = max(iteration, 0)

    def pre_step(self, trainer: Any) -> None:
        if self.trigger(trainer.iteration, trainer.epoch) or monotonic() > self._next_refresh:
            self._refresh(trainer)

    def _refresh(self, trainer: Any) -> None:
        self._next_refresh = monotonic() + _SECONDS_BETWEEN_REFRESHES
        if self.pbar.total is None:
            run = active_run(trainer)
            per_epoch = run.feed.updates_per_epoch() if run is not None else None
            if per_epoch is None and trainer.epoch > 0:
                per_epoch = math.ceil(trainer.iteration / trainer.epoch)
            self.pbar.total = total_updates(self._stop, per_epoch)
        if self.pbar.disable:
            self.pbar.n = trainer.iteration
            return
        if trainer.iteration < self.pbar.n:  # a back-off
            self.set_last(trainer.iteration, trainer.epoch)
        metrics = {'epoch': trainer.epoch, **getattr(trainer, 'progress_metrics', {})}
        self.pbar.set_postfix(metrics, refresh=False)
        self.pbar.update(trainer.iteration - self.pbar.n)

    def close(self, trainer: Any) -> None:
        self._refresh(trainer)
        self.pbar.close()
