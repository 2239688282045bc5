"""Named timers that cost next to nothing."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from time import perf_counter
from typing import TypeVar

import numpy as np

from padertrainer.train import units

T = TypeVar('T')
_SHARES = ('data_loading', 'to_device', 'forward', 'review', 'backward', 'optimize')


class _Span:
    __slots__ = ('_key', '_starts', '_timings')

    def __init__(self, timings: dict[str, list[float]], key: str) -> None:
        self._timings, self._key = timings, key
        self._starts: list[float] = []

    def __enter__(self) -> '_Span':
        self._starts.append(perf_counter())
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        duration = perf_counter() - self._starts.pop()
        if kind is None:
            self._timings[self._key].append(duration)

    @contextlib.contextmanager
    def pause(self) -> Iterator[None]:
        start = perf_counter()
        yield
        self._starts[-1] += perf_counter() - start


class ContextTimerDict:
    """`with timer[key]:` appends the block's seconds to `timer.timings[key]`."""

    timestamp = staticmethod(perf_counter)

    def __init__(self) -> None:
        self.timings: dict[str, list[float]] = defaultdict(list)
        self._spans: dict[str, _Span] = {}

    def __getitem__(self, key: str) -> _Span:
        try:
            return self._spans[key]
        except KeyError:
            return self._spans.setdefault(key, _Span(self.timings, key))

    def __call__(self, key: str, iterable: Iterable[T]) -> Iterator[T]:
        """Yield from `iterable`, timing each fetch."""
        start = perf_counter()
        for item in iterable:
            self.timings[key].append(perf_counter() - start)
            yield item
            start = perf_counter()

    @property
    def as_dict(self) -> dict[str, np.ndarray]:
        return {key: np.array(values) for key, values in self.timings.items()}

    def clear(self) -> None:
        self.timings.clear()


@contextlib.contextmanager
def set_aside(timer: ContextTimerDict) -> Iterator[None]:
    """Give the block an empty `timer`, and restore the earlier timings afterwards."""
    before = dict(timer.timings)
    timer.clear()
    try:
        yield
    finally:
        timer.clear()
        timer.timings.update(before)


def reduce_timings(timer: ContextTimerDict) -> dict[str, float]:
    """Return the mean of each timing, and clear `timer`.

    The parts of an iteration are returned as shares of its time, under `time_rel_<part>`. An entry
    'counts/<name>' holds amounts and no seconds, and is returned as `<name>_per_second`.
    """
    timings = timer.as_dict  # padertorch's hooks ask no more of a timer than this and `clear`
    sums = {key: np.sum(values, dtype=np.float64) for key, values in timings.items() if len(values)}
    counts = {key: len(values) for key, values in timings.items()}
    timer.clear()
    total = sums.get('time_per_iteration', 0)
    shares = {
        f'time_rel_{part}': sums.pop(f'time_per_{part}') / total
        for part in _SHARES
        if total > 0 and f'time_per_{part}' in sums
    }
    for key in [key for key in sums if units.is_count(key)]:
        amount = sums.pop(key)
        if total > 0:
            shares[f'{key.removeprefix(units.PREFIX)}_per_second'] = amount / total
    return {**shares, **{key: seconds / counts[key] for key, seconds in sums.items()}}
