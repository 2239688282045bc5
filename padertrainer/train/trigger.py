"""Triggers say at which counters, or after how much time, a hook acts.

Wherever a trigger is asked for, `(period, unit)` or a function of `(iteration, epoch)` will
do. The units are 'iteration', 'epoch', and 'second', 'minute' and 'hour', counted from the
call of `train`. A unit such as 'counts/hours' is the total of that entry of the reviews' `counts`.
"""

import contextlib
import contextvars
import copy
import functools
import inspect
import time
from collections.abc import Callable, Iterator

from padertrainer._checks import one_of, plain, positive, whole
from padertrainer._types import UserTrigger, UserValue
from padertrainer.compat.objects import trigger_recipe
from padertrainer.train import units

__all__ = ['AllTrigger', 'AnyTrigger', 'EndTrigger', 'IntervalTrigger', 'NotTrigger', 'Trigger']

SECONDS = {'second': 1, 'minute': 60, 'hour': 3600}
COUNTERS = ('iteration', 'epoch')

#: True while a resumed run repeats a `pre_step` that had run before the save.
repeating = contextvars.ContextVar('repeating', default=False)


def parse_unit(unit: object, choices: tuple[str, ...] = (*COUNTERS, *SECONDS)) -> str:
    if units.is_count(unit):
        return str(unit)
    meant = unit.strip().lower().removesuffix('s') if isinstance(unit, str) else ''
    return meant if meant in choices else one_of('unit', unit, (*choices, 'counts/<name>'))


class Clock:
    """Counts the seconds since the start of a run.

    A run freezes the reading between two updates, so that all hooks and ranks see the same time.
    """

    def __init__(self) -> None:
        self._start = time.monotonic()
        self._held: float | None = None

    def hold(self, seconds: float | None = None) -> None:
        """Freeze the reading at `seconds`, by default the present time, until the next call."""
        self._held = time.monotonic() - self._start if seconds is None else seconds

    def read(self) -> float:
        return time.monotonic() - self._start if self._held is None else self._held


def _silent_when_repeated(call: Callable[..., bool]) -> Callable[..., bool]:
    @functools.wraps(call)
    def ask(*args: object, **kwargs: object) -> bool:
        return False if repeating.get() else call(*args, **kwargs)

    return ask


class Trigger:
    """Called as `trigger(iteration, epoch)`; returns whether to act.

    If your subclass keeps state, define `state_dict` and `load_state_dict` to have it saved. A
    resumed run repeats the `pre_step` calls of its checkpoint. A trigger that was asked before the
    save returns False there, so it never fires twice.
    """

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        if '__call__' in vars(cls) and cls.__module__ != __name__:
            cls.__call__ = _silent_when_repeated(cls.__call__)  # type: ignore[method-assign]

    @classmethod
    def new(cls, interval_trigger: UserTrigger) -> UserTrigger:
        """Return a copy of a trigger, or one of this kind for `(period, unit)`.

        A function, a bound method or a partial is not copied, so it sees later changes.
        """
        value = plain(interval_trigger)
        if recipe := trigger_recipe(value):
            return globals()[recipe[0]](*recipe[1])
        if callable(value) and not isinstance(value, type):
            return copy.deepcopy(value if hasattr(value, 'set_last') else _Callable(value))
        if not isinstance(value, (tuple, list)) or len(value) != 2:
            raise ValueError(
                f"{value!r} is not a trigger. Give (period, unit), such as (1, 'epoch')."
            )
        return (cls if issubclass(cls, IntervalTrigger) else IntervalTrigger)(*value)

    def __call__(self, iteration: int, epoch: int) -> bool:
        raise NotImplementedError

    def set_last(self, iteration: int, epoch: int) -> None:
        """Called on resume and rollback. Act as if the last call had been at these counters."""

    def state_dict(self) -> UserValue:
        """Return the state to save in a checkpoint, or None if the trigger has none."""
        return None

    def load_state_dict(self, state_dict: UserValue) -> None:
        """Called on resume and rollback, after `set_last`, with what `state_dict` returned."""
        raise NotImplementedError(f'Define {type(self).__name__}.load_state_dict(state_dict).')


class _Callable:
    """Makes a trigger of a function or a callable object, and forwards its attributes."""

    __wrapped__: Callable[[int, int], bool]

    def __init__(self, function: Callable[[int, int], bool]) -> None:
        vars(self)['__wrapped__'] = function

    def __call__(self, iteration: int, epoch: int) -> bool:
        return False if repeating.get() else self.__wrapped__(iteration, epoch)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce__(self) -> tuple[type, tuple[object]]:
        return type(self), (self.__wrapped__,)

    def __deepcopy__(self, memo: dict[int, object]) -> '_Callable':
        # Do not copy a method or a partial. That would copy its object too, and the trigger would
        # never see the original change.
        function = self.__wrapped__
        is_shared = inspect.isroutine(function) or isinstance(function, functools.partial)
        return _Callable(function if is_shared else copy.deepcopy(function, memo))

    def __getattr__(self, name: str) -> UserValue:
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.__wrapped__, name, value)

    def set_last(self, iteration: int, epoch: int) -> None:
        pass


class IntervalTrigger(Trigger):
    """Fires once at each multiple of `period`, 0 included.

    A total of counts can jump. The trigger then fires once, when the total has reached or passed
    one multiple or more.
    """

    _fires_once, _counts = True, False
    _last_total: float | None = None  # at the last call, if the unit is a count

    def __init__(self, period: float, unit: str) -> None:
        self.unit = parse_unit(unit)
        if isinstance(period, str):  # YAML 1.1 reads 1e5 as a string
            with contextlib.suppress(ValueError):
                period = float(period)
        is_counter = self.unit in COUNTERS
        self.period = whole('period', period, 1) if is_counter else positive('period', period)
        self.last = (-1, -1)
        self._clock = Clock()
        self._last_period = -1
        self._counts = units.is_count(self.unit)

    def __repr__(self) -> str:
        return f'{type(self).__name__}({self.period}, {self.unit!r})'

    def use_clock(self, clock: Clock) -> None:
        """Called when a run starts, with the clock that its hooks and ranks share."""
        self._clock = clock

    def _periods(self) -> int:
        return int(self._clock.read() / (self.period * SECONDS[self.unit]))

    def would_fire(self, iteration: int, epoch: int) -> bool:
        """Return whether a call would fire, without changing the trigger."""
        if self.unit == 'iteration':
            return iteration != self.last[0] and iteration % self.period == 0
        if self.unit == 'epoch':
            return epoch != self.last[1] and epoch % self.period == 0
        if self.unit in SECONDS:
            return self._periods() != self._last_period
        return self._last_total is None or multiples_since_last_call(self) != 0

    def __call__(self, iteration: int, epoch: int) -> bool:
        fires = self.would_fire(iteration, epoch)
        self.last = (iteration, epoch)
        if self._counts:
            self._last_total = units.total(self.unit)
        if not fires:
            return False
        if self.unit in SECONDS:
            self._last_period = self._periods()
        return not (repeating.get() and self._fires_once)

    def set_last(self, iteration: int, epoch: int) -> None:
        self.last = (iteration, epoch)
        if self.unit in SECONDS:
            self._last_period = self._periods() if iteration >= 0 else -1
        elif self._counts:
            self._last_total = units.total(self.unit) if iteration >= 0 else None

    def state_dict(self) -> UserValue:
        return {'last': self.last, **({self.unit: self._last_total} if self._counts else {})}

    def load_state_dict(self, state_dict: UserValue) -> None:
        self.last = state_dict['last']
        self._last_total = state_dict.get(self.unit, self._last_total)


def multiples_since_last_call(trigger: IntervalTrigger) -> int:
    """For a trigger whose unit is a count: return how many multiples the total has passed."""
    now, last = units.total(trigger.unit), trigger._last_total or 0  # noqa: SLF001 (of this module)
    return units.multiples(now, trigger.period) - units.multiples(last, trigger.period)


class EndTrigger(IntervalTrigger):
    """Fires at `period` and ever after."""

    _fires_once = False

    def would_fire(self, iteration: int, epoch: int) -> bool:
        if self.unit in SECONDS:
            return self._periods() >= 1
        if self._counts:
            return units.multiples(units.total(self.unit), self.period) >= 1
        return (iteration if self.unit == 'iteration' else epoch) >= self.period


class AnyTrigger(Trigger):
    """Fires when one of `triggers` does."""

    def __init__(self, *triggers: UserTrigger) -> None:
        self.triggers = tuple(Trigger.new(trigger) for trigger in triggers)

    def __repr__(self) -> str:
        return f'{type(self).__name__}({", ".join(map(repr, self.triggers))})'

    def _ask_all(self, iteration: int, epoch: int) -> list[bool]:
        # Ask every trigger, even if the answer is already known, because each tracks its last call.
        return [trigger(iteration, epoch) for trigger in self.triggers]

    def __call__(self, iteration: int, epoch: int) -> bool:
        return any(self._ask_all(iteration, epoch))

    def set_last(self, iteration: int, epoch: int) -> None:
        for trigger in self.triggers:
            set_last(trigger, iteration, epoch)

    def state_dict(self) -> UserValue:
        return [get_state(trigger) for trigger in self.triggers]

    def load_state_dict(self, state_dict: UserValue) -> None:
        if len(state_dict) == len(self.triggers):  # else the script has other triggers now
            for trigger, state in zip(self.triggers, state_dict, strict=True):
                set_state(trigger, state)


class AllTrigger(AnyTrigger):
    """Fires when all of `triggers` do."""

    def __call__(self, iteration: int, epoch: int) -> bool:
        return all(self._ask_all(iteration, epoch))


class NotTrigger(AnyTrigger):
    """Fires when `trigger` does not."""

    def __init__(self, trigger: UserTrigger) -> None:
        super().__init__(trigger)
        self.trigger = self.triggers[0]

    def __call__(self, iteration: int, epoch: int) -> bool:
        return not repeating.get() and not self.trigger(iteration, epoch)


def use_clock(trigger: UserTrigger, clock: Clock) -> None:
    for part in parts(trigger):
        if isinstance(part, IntervalTrigger):
            part.use_clock(clock)


def is_trigger(value: object) -> bool:
    return issubclass(type(value), (Trigger, _Callable))


def set_last(trigger: UserTrigger, iteration: int, epoch: int) -> None:
    if hasattr(trigger, 'set_last'):  # a hook may hold a bare function
        trigger.set_last(iteration, epoch)


def _kind(trigger: UserTrigger) -> str:
    return type(getattr(trigger, '__wrapped__', trigger)).__name__


def name_of(trigger: UserTrigger) -> str:
    """Return the names of the user's functions and classes in `trigger`."""
    own = [part for part in parts(trigger) if not is_built_in(part)]
    return ', '.join(getattr(part, '__qualname__', _kind(part)) for part in own)


def _parts_with_last(trigger: UserTrigger) -> list[UserTrigger]:
    return [part for part in parts(trigger) if hasattr(part, 'last')]


def get_state(trigger: UserTrigger) -> dict[str, UserValue]:
    """Return the `state_dict` of `trigger`. If it has none, return the `last` of its parts."""
    state = trigger.state_dict() if hasattr(trigger, 'state_dict') else None
    if state is None:
        return {'lasts': [part.last for part in _parts_with_last(trigger)]}
    return {'kind': _kind(trigger), 'state': state}


def set_state(trigger: UserTrigger, saved: dict[str, UserValue]) -> None:
    """Load what `get_state` returned, unless the script now has another kind of trigger."""
    if saved.get('kind') == _kind(trigger):
        trigger.load_state_dict(saved['state'])
    elif len(own := _parts_with_last(trigger)) == len(lasts := saved.get('lasts', ())):
        for part, last in zip(own, lasts, strict=True):
            part.last = last


def may_fire(trigger: UserTrigger, iteration: int, epoch: int) -> bool:
    """Return whether `trigger` can fire at these counters, without calling it."""
    kind = type(trigger)
    if kind is IntervalTrigger or kind is EndTrigger:
        return trigger.would_fire(iteration, epoch)
    if kind is AnyTrigger or kind is AllTrigger:
        combine = any if kind is AnyTrigger else all
        return combine(may_fire(inner, iteration, epoch) for inner in trigger.triggers)
    return True


def parts(trigger: UserTrigger) -> Iterator[UserTrigger]:
    """Yield the simple triggers that `trigger` is made of."""
    if hasattr(trigger, 'triggers'):
        for inner in trigger.triggers:
            yield from parts(inner)
    elif trigger is not None:
        yield trigger


def is_built_in(trigger: UserTrigger) -> bool:
    return all(type(part) in (IntervalTrigger, EndTrigger) for part in parts(trigger))


def _fires_at_the_start(trigger: UserTrigger) -> bool:
    if type(trigger) in (AnyTrigger, AllTrigger):
        combine = any if type(trigger) is AnyTrigger else all
        return combine(map(_fires_at_the_start, trigger.triggers))
    return type(trigger) is IntervalTrigger


def as_limits(trigger: UserTrigger) -> UserTrigger:
    """Return `trigger` with an EndTrigger for each interval that makes it fire at iteration 0."""
    if not _fires_at_the_start(trigger):
        return trigger
    if type(trigger) is IntervalTrigger:
        return EndTrigger(trigger.period, trigger.unit)
    return type(trigger)(*map(as_limits, trigger.triggers))


def count_limit(stop_trigger: UserTrigger) -> tuple[float, str] | None:
    """Return the period and the unit of the first limit in `stop_trigger` that is a count."""
    limits = (part for part in parts(stop_trigger) if isinstance(part, IntervalTrigger))
    return next(((x.period, x.unit) for x in limits if units.is_count(x.unit)), None)


def total_updates(stop_trigger: UserTrigger, per_epoch: int | None) -> int | None:
    """Return the iteration at which `stop_trigger` fires, if that can be known."""
    unit = getattr(stop_trigger, 'unit', None)
    if unit == 'iteration':
        return stop_trigger.period
    return stop_trigger.period * per_epoch if unit == 'epoch' and per_epoch else None


def describe(trigger: UserTrigger) -> str:
    """Return a text that is the same in every process, unlike the repr of a function."""
    return repr(trigger) if is_built_in(trigger) else "a trigger of the user's"
