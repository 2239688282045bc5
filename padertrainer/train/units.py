"""Units such as 'counts/hours', which measure a run by a total of its reviews' `counts`."""

import contextlib
import contextvars
import datetime
import math
from collections.abc import Iterator

PREFIX = 'counts/'


class Totals(dict[str, float]):
    """The totals by name. Until the first update has shown the names, any total is 0."""

    has_all_names = False

    def __init__(self) -> None:
        #: The names that some update has not counted.
        self.sporadic: set[str] = set()

    def __missing__(self, name: str) -> float:
        if self.has_all_names:
            raise KeyError(name)
        return 0

    def load(self, saved: dict[str, float], keeps_names: bool = False) -> None:
        """A rollback `keeps_names`, as they decide the size of the ranks' messages."""
        names = dict.fromkeys(self if keeps_names else (), 0)
        self.clear()
        self.update({**names, **saved})
        self.has_all_names &= keeps_names


#: A trigger gets only the iteration and the epoch, and a hook may keep one anywhere.
_present: contextvars.ContextVar[Totals | None] = contextvars.ContextVar('totals', default=None)


@contextlib.contextmanager
def using(totals: Totals) -> Iterator[None]:
    """Within the block, `total` reads these `totals`."""
    token = _present.set(totals)
    try:
        yield
    finally:
        _present.reset(token)


def is_count(unit: object) -> bool:
    return isinstance(unit, str) and unit.startswith(PREFIX) and unit != PREFIX


def present() -> Totals:
    totals = _present.get()
    return Totals() if totals is None else totals


def total(unit: str) -> float:
    """Return the present total of a unit such as 'counts/hours'."""
    try:
        return present()[unit.removeprefix(PREFIX)]
    except KeyError:
        raise ValueError(not_counted(unit, list(present()))) from None


def not_counted(unit: str, names: list[str]) -> str:
    counted = sorted(names) or 'nothing'
    return (
        f'The unit {unit!r} is in use, but the first update has counted {counted}. Choose a '
        f"name that it counts, or add {unit.removeprefix(PREFIX)!r} to the review's 'counts'."
    )


def multiples(amount: float, period: float) -> int:
    """Return how many multiples of `period` the total `amount` has reached."""
    if isinstance(amount, int) and period % 1 == 0:
        return amount // int(period)
    return math.floor(amount / period * (1 + 1e-12))  # ten times 0.1 must reach 1


def spelled(amount: float) -> str:
    return f'{amount:,.0f}' if amount >= 1000 else f'{amount:.3g}'


def duration(seconds: float) -> str:
    return str(datetime.timedelta(seconds=math.ceil(min(seconds, 1e12))))
