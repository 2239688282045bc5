"""Triggers say at which counters, or after how much time, a hook acts.

Wherever a trigger is asked for, `(period, unit)` will do. The units are 'iteration',
'epoch', and 'second', 'minute' and 'hour', counted from the call of `train`.
"""

import contextlib
import copy
import math
import time
from collections.abc import Iterator
from typing import Any

from padertrainer._checks import is_number, one_of, whole

__all__ = ['AllTrigger', 'AnyTrigger', 'EndTrigger', 'IntervalTrigger', 'NotTrigger', 'Trigger']

SECONDS = {'second': 1, 'minute': 60, 'hour': 3600}
COUNTERS = ('iteration', 'epoch')


def parse_unit(unit: Any, choices: tuple[str, ...] = (*COUNTERS, *SECONDS)) -> str:
    meant = unit.strip().lower().removesuffix('s') if isinstance(unit, str) else None
    return meant if meant in choices else one_of('unit', unit, choices)


class Clock:
    """Seconds since the start. A run sets `held`, so that all hooks and ranks see one time."""

    def __init__(self) -> None:
        self._start = time.monotonic()
        self.held: float | None = None

    def elapsed(self) -> float:
        return time.monotonic() - self._start

    def read(self) -> float:
        return self.elapsed() if self.held is None else self.held


class Trigger:
    """Called as `trigger(iteration, epoch)`; returns whether to act."""

    @classmethod
    def new(cls, interval_trigger: Any) -> Any:
        """Return a copy of a trigger, or one of this kind for `(period, unit)`."""
        value = interval_trigger
        if callable(value) and not isinstance(value, type):
            return copy.deepcopy(value)
        if not isinstance(value, (tuple, list)) or len(value) != 2:
            raise ValueError(
                f"{value!r} is not a trigger. Give (period, unit), such as (1, 'epoch')."
            )
        return (cls if issubclass(cls, IntervalTrigger) else IntervalTrigger)(*value)

    def __call__(self, iteration: int, epoch: int) -> bool:
        raise NotImplementedError

    def set_last(self, iteration: int, epoch: int) -> None:
        """Act as if the last call had been at these counters."""


class IntervalTrigger(Trigger):
    """Fires once at each multiple of `period`, 0 included."""

    def __init__(self, period: float, unit: str) -> None:
        self.unit = parse_unit(unit)
        if isinstance(period, str):  # YAML 1.1 reads 1e5 as a string
            with contextlib.suppress(ValueError):
                period = float(period)
        if self.unit in COUNTERS:
            period = whole('period', period, 1)
        elif not (is_number(period) and 0 < period < math.inf):
            raise ValueError(f'period={period!r} is not valid. Give a number above 0.')
        self.period = period
        self.last = (-1, -1)
        self._clock = Clock()
        self._last_period = -1

    def __repr__(self) -> str:
        return f'{type(self).__name__}({self.period}, {self.unit!r})'

    def _periods(self) -> int:
        return int(self._clock.read() / (self.period * SECONDS[self.unit]))

    def _would_fire(self, iteration: int, epoch: int) -> bool:
        if self.unit == 'iteration':
            return iteration != self.last[0] and iteration % self.period == 0
        if self.unit == 'epoch':
            return epoch != self.last[1] and epoch % self.period == 0
        return self._periods() != self._last_period

    def __call__(self, iteration: int, epoch: int) -> bool:
        fires = self._would_fire(iteration, epoch)
        self.last = (iteration, epoch)
        if fires and self.unit in SECONDS:
            self._last_period = self._periods()
        return fires

    def set_last(self, iteration: int, epoch: int) -> None:
        self.last = (iteration, epoch)
        if self.unit in SECONDS:
            self._last_period = self._periods() if iteration >= 0 else -1


class EndTrigger(IntervalTrigger):
    """Fires at `period` and ever after."""

    def _would_fire(self, iteration: int, epoch: int) -> bool:
        if self.unit in SECONDS:
            return self._periods() >= 1
        return (iteration if self.unit == 'iteration' else epoch) >= self.period


class AnyTrigger(Trigger):
    """Fires when one of `triggers` does."""

    def __init__(self, *triggers: Any) -> None:
        self.triggers = tuple(Trigger.new(trigger) for trigger in triggers)

    def __repr__(self) -> str:
        return f'{type(self).__name__}({", ".join(map(repr, self.triggers))})'

    def _ask_all(self, iteration: int, epoch: int) -> list[bool]:
        return [trigger(iteration, epoch) for trigger in self.triggers]  # each must see each call

    def __call__(self, iteration: int, epoch: int) -> bool:
        return any(self._ask_all(iteration, epoch))

    def set_last(self, iteration: int, epoch: int) -> None:
        for trigger in self.triggers:
            set_last(trigger, iteration, epoch)


class AllTrigger(AnyTrigger):
    """Fires when all of `triggers` do."""

    def __call__(self, iteration: int, epoch: int) -> bool:
        return all(self._ask_all(iteration, epoch))


class NotTrigger(AnyTrigger):
    """Fires when `trigger` does not."""

    def __init__(self, trigger: Any) -> None:
        super().__init__(trigger)
        self.trigger = self.triggers[0]

    def __call__(self, iteration: int, epoch: int) -> bool:
        return not self.trigger(iteration, epoch)


def set_last(trigger: Any, iteration: int, epoch: int) -> None:
    if hasattr(trigger, 'set_last'):  # a plain function is a trigger too
        trigger.set_last(iteration, epoch)


def may_fire(trigger: Any, iteration: int, epoch: int) -> bool:
    """Return False only if a call at these counters would, without making that call."""
    kind = type(trigger)
    if kind is IntervalTrigger or kind is EndTrigger:
        return trigger._would_fire(iteration, epoch)
    if kind is AnyTrigger or kind is AllTrigger:
        combine = any if kind is AnyTrigger else all
        return combine(may_fire(inner, iteration, epoch) for inner in trigger.triggers)
    return True


def parts(trigger: Any) -> Iterator[Any]:
    """Yield the simple triggers that `trigger` is made of."""
    if hasattr(trigger, 'triggers'):
        for inner in trigger.triggers:
            yield from parts(inner)
    elif trigger is not None:
        yield trigger


def is_built_in(trigger: Any) -> bool:
    return all(type(part) in (IntervalTrigger, EndTrigger) for part in parts(trigger))
