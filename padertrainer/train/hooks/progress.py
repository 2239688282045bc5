"""The progress bar."""

from __future__ import annotations

import math
from collections.abc import Mapping
from time import monotonic
from typing import TYPE_CHECKING

from padertrainer import _console
from padertrainer._types import UserTrigger, UserValue
from padertrainer.train import units
from padertrainer.train.hooks.base import Priority, TriggeredHook
from padertrainer.train.hooks.services import Phase, services_of
from padertrainer.train.trigger import EndTrigger, count_limit, total_updates

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer

_SECONDS_BETWEEN_REFRESHES = 0.5
_SECONDS_BETWEEN_LINES = 60


class ProgressBarHook(TriggeredHook):
    """Shows `trainer.progress_metrics`, the rate and the remaining time, on a terminal.

    If the output is no terminal, it prints a line with each summary instead, but at most one a
    minute. `max_it_len` is the number of updates per epoch. The bar, `self.pbar`, is refreshed
    every `update_interval` updates, or sooner if the updates are slow.

    If `stop_trigger` has a unit such as 'counts/hours', progress is shown in that unit.
    """

    def __init__(
        self, stop_trigger: UserTrigger, max_it_len: int | None = None, update_interval: int = 100
    ) -> None:
        super().__init__((update_interval, 'iteration'))
        self._stop = EndTrigger.new(stop_trigger)
        limit, self._unit = count_limit(self._stop) or (total_updates(self._stop, max_it_len), '')
        name = self._unit.removeprefix(units.PREFIX)
        unit = f' {name}' if name else 'it'
        self.pbar = _console.bar(total=limit, delay=0.5, unit=unit, unit_scale=bool(name))
        #: The time and the position from which the time left is estimated.
        self._start: tuple[float, float] | None = None
        self._next_refresh = self._next_line = 0.0

    @property
    def priority(self) -> int:
        return Priority.PROGRESS

    def set_last(self, iteration: int, epoch: int) -> None:
        super().set_last(iteration, epoch)
        self.pbar.n = self.pbar.last_print_n = self.pbar.initial = self._position(iteration)
        self._start = None

    def _position(self, iteration: int) -> float:
        return (
            units.present().get(self._unit.removeprefix(units.PREFIX), 0)
            if self._unit
            else max(iteration, 0)
        )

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
        position = self._position(trainer.iteration)
        self._start = self._start or (monotonic(), position)
        if self.pbar.disable:
            self.pbar.n = position
            return
        if position < self.pbar.n:  # the run has rolled back
            self.set_last(trainer.iteration, trainer.epoch)
        metrics = {'epoch': trainer.epoch, **getattr(trainer, 'progress_metrics', {})}
        self.pbar.set_postfix(metrics, refresh=False)
        self.pbar.update(min(position, self.pbar.total or position) - self.pbar.n)

    def on_summary(self, trainer: Trainer, prefix: str, summary: Mapping[str, UserValue]) -> None:
        is_training = getattr(trainer, 'stage', None) == 'train'
        is_training = is_training and services_of(trainer).phase is not Phase.ENDED
        if self.pbar.disable and is_training and monotonic() >= self._next_line:
            self._next_line = monotonic() + _SECONDS_BETWEEN_LINES
            loss = summary['scalars'].get('loss')
            _console.say(
                self._progress(trainer)
                + ('' if loss is None else f': {prefix} loss {float(loss):.6g}')
                + self._time_left(trainer)
            )

    def _progress(self, trainer: Trainer) -> str:
        total, line = self.pbar.total, 'Iteration {}{}, epoch {}'
        if not self._unit:
            return line.format(trainer.iteration, f' of {total}' if total else '', trainer.epoch)
        done, name = self._position(trainer.iteration), self._unit.removeprefix(units.PREFIX)
        line = line.format(trainer.iteration, '', trainer.epoch)
        return f'{line}, {units.spelled(done)} of {units.spelled(total)} {name}'

    def _time_left(self, trainer: Trainer) -> str:
        now, position = monotonic(), self._position(trainer.iteration)
        began, first = self._start or (now, position)
        if not first < position < (self.pbar.total or 0):
            return ''
        seconds = (now - began) * (self.pbar.total - position) / (position - first)
        is_worth_it = self._unit or seconds > _SECONDS_BETWEEN_LINES
        return f'; about {units.duration(seconds)} left' if is_worth_it else ''

    def close(self, trainer: Trainer) -> None:
        self._refresh(trainer)
        self.pbar.close()
