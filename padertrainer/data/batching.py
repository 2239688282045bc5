"""Which items make up the batches of an epoch."""

import math
from collections.abc import Sequence

import numpy as np

#: Lengths are sorted with this much relative noise, so that the batches vary between epochs. The
#: noise adds about the same share of padding.
_JITTER = 0.04


class Plan(Sequence[list[int]]):
    """The batches of an epoch as lists of indices, stored in arrays to save memory."""

    def __init__(self, items: np.ndarray, bounds: np.ndarray, order: np.ndarray | None = None):
        self._items, self._bounds, self._order = items, bounds, order

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, number: int) -> list[int]:  # type: ignore[override]
        place = number if self._order is None else self._order[number]
        return self._items[self._bounds[place] : self._bounds[place + 1]].tolist()


class ByCount:
    """Batches of `size` items each. With `rng=None`, `plan` keeps the dataset's order."""

    def __init__(self, total: int, size: int, drop_last: bool) -> None:
        self._total, self._size = total, size
        self._used = total - total % size if drop_last else total

    def __len__(self) -> int:
        return math.ceil(self._used / self._size)

    def _bounds(self) -> np.ndarray:
        return np.append(np.arange(0, self._used, self._size), self._used)

    def plan(self, rng: np.random.Generator | None) -> Plan:
        items = np.arange(self._total) if rng is None else rng.permutation(self._total)
        return Plan(items, self._bounds())


class ByLength(ByCount):
    """Batches of up to `size` items of similar length.

    A batch's number of items times its longest length is at most `limit`.

    Every epoch has the same number of batches, so that a schedule can rely on it.
    """

    def __init__(
        self, lengths: np.ndarray, limit: float | None, size: int, drop_last: bool, shuffles: bool
    ) -> None:
        super().__init__(len(lengths), size, drop_last)
        self._lengths, self._limit, self._shuffles = lengths, limit, shuffles
        self._count: int | None = None

    def __len__(self) -> int:
        if self._limit is None:
            return super().__len__()
        if self._count is None:
            fewest = len(self._cut(np.sort(self._lengths))) - 1
            usual = fewest
            if self._shuffles:
                usual = len(self._cut(self._lengths[self._sorted(np.random.default_rng(0))])) - 1
            # The noise changes how many batches an epoch needs. Allow a few more than usual, so
            # that `plan` rarely has to try again.
            room = math.isqrt(usual) // 4 if usual > fewest else 0
            self._count = min(max(usual, fewest) + room, self._total)
        return self._count

    def _sorted(self, rng: np.random.Generator | None, jitter: float = _JITTER) -> np.ndarray:
        if rng is None:
            return np.argsort(self._lengths, kind='stable')
        # Shuffle before cutting off, so that `drop_last` drops random items and not the longest.
        items = rng.permutation(self._total)[: self._used]
        keys = self._lengths[items] * rng.uniform(1 - jitter, 1 + jitter, len(items))
        return items[np.argsort(keys, kind='stable')]

    def _cut(self, lengths: np.ndarray) -> list[int]:
        """Return where the batches begin and end, filling each as far as it goes."""
        bounds, count, longest = [0], 0, 0.0
        limit, size = self._limit or math.inf, self._size
        for length in lengths.tolist():
            if length > longest:
                longest = length
            count += 1
            if count * longest > limit or count > size:
                bounds.append(bounds[-1] + count - 1)
                count, longest = 1, length
        return [*bounds, len(lengths)] if count else bounds

    def plan(self, rng: np.random.Generator | None) -> Plan:
        if self._limit is None:
            items, bounds = self._sorted(rng), self._bounds()
        else:
            # Reduce the noise until the items fit into `len(self)` batches. Without noise they
            # always do.
            for jitter in (_JITTER, _JITTER, _JITTER / 2, _JITTER / 4, 0.0):
                items = self._sorted(rng, jitter)
                bounds = np.array(self._cut(self._lengths[items]))
                if len(bounds) - 1 <= len(self):
                    break
            # If there are too few batches, split those with the most items in half.
            while missing := len(self) + 1 - len(bounds):
                sizes = np.diff(bounds)
                fullest = np.argsort(-sizes, kind='stable')[:missing]
                bounds = np.union1d(bounds, bounds[fullest] + sizes[fullest] // 2)
        return Plan(items, bounds, None if rng is None else rng.permutation(len(bounds) - 1))
