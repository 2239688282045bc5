"""Moving the copies of a repeated item, which sorting by length has gathered, to other batches."""

import collections
import itertools

import numpy as np

from padertrainer.data.orders import Draw

#: How many batches on each side are asked to take a copy. It bounds the time where none can.
_REACH = 32
#: So many batches are searched for copies at a time, to save memory.
_CHUNK = 2048


def separate(draw: Draw, bounds: np.ndarray, lengths: np.ndarray, limit: float) -> None:
    """Swap items in place between the batches that hold copies, the nearest in length first.

    All other batches stay as they are. No batch changes its size or exceeds the padded length
    `limit`, and no item moves to a part of the epoch in which other shards are open.
    """
    numbers = _with_copies(draw.items, bounds, len(lengths))
    windows = np.searchsorted(draw.edges, bounds[numbers], side='right')
    for group in np.split(numbers, np.flatnonzero(np.diff(windows)) + 1):
        batches = [_Batch(draw.items[bounds[x] : bounds[x + 1]], lengths, limit) for x in group]
        for distance in range(1, _REACH + 1):
            for shorter, longer in zip(batches, batches[distance:], strict=False):
                shorter.give_copies_to(longer)
                longer.give_copies_to(shorter)


def _with_copies(items: np.ndarray, bounds: np.ndarray, total: int) -> np.ndarray:
    """Return the numbers of the batches that hold an item twice."""
    found = [np.empty(0, np.int64)]
    for first in range(0, len(bounds) - 1, _CHUNK):
        part = bounds[first : first + _CHUNK + 1]
        numbers = np.repeat(np.arange(first, first + len(part) - 1), np.diff(part))
        pairs = np.sort(numbers * total + items[part[0] : part[-1]])
        found.append(np.unique(pairs[1:][pairs[1:] == pairs[:-1]] // total))
    return np.concatenate(found)


class _Batch:
    def __init__(self, items: np.ndarray, lengths: np.ndarray, limit: float) -> None:
        self.items, self._lengths, self._limit = items, lengths, limit
        self.counts = collections.Counter(items.tolist())
        self.repeated = {item for item, count in self.counts.items() if count > 1}

    def takes(self, item: int) -> bool:
        return item not in self.counts and len(self.items) * self._lengths[item] <= self._limit

    def give_copies_to(self, other: '_Batch') -> None:
        for copy in filter(other.takes, sorted(self.repeated)):
            # Getting one of the other's copies in return mends both batches.
            offers = itertools.chain(sorted(other.repeated), other.counts)
            if (offer := next(filter(self.takes, offers), None)) is None:
                return
            self.replace(copy, offer)
            other.replace(offer, copy)

    def replace(self, old: int, new: int) -> None:
        self.items[np.argmax(self.items == old)] = new
        self.counts[new] = 1
        self.counts[old] -= 1
        if self.counts[old] < 2:
            self.repeated.discard(old)
        if not self.counts[old]:
            del self.counts[old]
