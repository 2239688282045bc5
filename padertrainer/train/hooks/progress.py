"""The progress bar."""

from __future__ import annotations

import math
from collections.abc import Mapping
from time import monotonic
from typing import TYPE_CHECKING

from padertrainer import _console
from padertrainer._types import (
    UserTrigger,
    UserValue,
)
from padertrainer.train.hooks.base import Priority, TriggeredHook
from padertrainer.train.hooks.roles import Roles
from padertrainer.train.hooks.services import services_of
from padertrainer.train.trigger import EndTrigger, total_updates

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer

_SECONDS_BETWEEN_REFRESHES = 0.5
_SECONDS_BETWEEN_LINES = 60


class ProgressBarHook(TriggeredHook):
    """Shows `trainer.progress_metrics`, the rate and the remaining time, on a terminal.

    If the output is no terminal, it prints a line with each summary instead, but at most one a
    minute. `max_it_len` is the number of updates per epoch. The bar, `self.pbar`, is refreshed
    every `update_interval` updates, or sooner if the updates are slow.
    """

    def __init__(
        self, stop_trigger: UserTrigger, max_it_len: int | None = None, update_interval: int = 100
    ) -> None:
        super().__init__((update_interval, 'iteration'))
        self._stop = EndTrigger.new(stop_trigger)
        self.pbar = _console.bar(total=total_updates(self._stop, max_it_len), delay=0.5)
        self._next_refresh = self._next_line = 0.0

    @property
    def priority(self) -> int:
        return Priority.PROGRESS

    def register_roles(self, roles: Roles) -> None:
        roles.shows_progress = True

    def set_last(self, iteration: int, epoch: int) -> None:
        super().set_last(iteration, epoch)
        self.pbar.n = self.pbar.last_print_n = self.pbar.initial = max(iteration, 0)

    def pre_step(self, trainer: Trainer) -> None:
        if self.trigger(trainer.iteration, trainer.epoch) or monotonic() > self._next_refresh:
            self._refresh(trainer)

    def _refresh(self, trainer: Trainer) -> None:
        self._next_refresh = monotonic() + _SECONDS_BETWEEN_REFRESHES
        if self.pbar.total is None:
            per_epoch = services_of(trainer).updates_per_epoch
            if per_epoch is None and trainer.epoch > 0:
                per_epoch = math.ceil(trainer.iteration / trainer.epoch)
            self.pbar.total = total_updates(self._stop, per_epoch)
        if self.pbar.disable:
            self.pbar.n = trainer.iteration
            return
        if trainer.iteration < self.pbar.n:  # the run has rolled back
            self.set_last(trainer.iteration, trainer.epoch)
        metrics = {'epoch': trainer.epoch, **getattr(trainer, 'progress_metrics', {})}
        self.pbar.set_postfix(metrics, refresh=False)
        self.pbar.update(trainer.iteration - self.pbar.n)

    def on_summary(self, trainer: Trainer, prefix: str, summary: Mapping[str, UserValue]) -> None:
        is_training = getattr(trainer, 'stage', None) == 'train'
        if self.pbar.disable and is_training and monotonic() >= self._next_line:
            self._next_line = monotonic() + _SECONDS_BETWEEN_LINES
            total = f' of {self.pbar.total}' if self.pbar.total else ''
            loss = summary['scalars'].get('loss')
            _console.say(
                f'Iteration {trainer.iteration}{total}, epoch {trainer.epoch}'
                + ('' if loss is None else f': {prefix} loss {float(loss):.6g}')
            )

    def close(self, trainer: Trainer) -> None:
        self._refresh(trainer)
        self.pbar.close()
