"""How the items of an epoch are put into batches."""

import math
from collections.abc import Sequence

import numpy as np

from padertrainer.data import copies
from padertrainer.data.orders import Draw, Permutation, Rng

#: Lengths are sorted with this much relative noise, so that the batches vary between epochs. The
#: noise adds about the same share of padding.
_JITTER = 0.04


class Plan(Sequence[list[int]]):
    """The batches of an epoch as lists of indices, stored in arrays to save memory."""

    def __init__(self, draw: Draw, bounds: np.ndarray, order: np.ndarray | None = None) -> None:
        (self._items, self._edges), self._bounds, self._order = draw, bounds, order
        #: The number of the first batch. It is above 0 in a plan for the rest of an epoch.
        self.first = 0

    def __len__(self) -> int:
        return self.first + len(self._bounds) - 1

    def __getitem__(self, number: int) -> list[int]:  # type: ignore[override]
        place = number - self.first
        place = place if self._order is None else self._order[place]
        return self._items[self._bounds[place] : self._bounds[place + 1]].tolist()

    def rest(self, number: int) -> Draw:
        """Return the items that are in no batch before batch `number`."""
        is_left = np.ones(len(self._bounds) - 1, bool)
        done = slice(number - self.first)
        is_left[done if self._order is None else self._order[done]] = False
        sizes = np.diff(self._bounds, append=len(self._items))  # the last is what `drop_last` drops
        places = np.flatnonzero(np.repeat(np.append(is_left, True), sizes))
        return Draw(self._items[places], np.searchsorted(places, self._edges).tolist())


class ByCount:
    """Batches of `size` items each."""

    def __init__(self, order: Permutation, size: int, drop_last: bool) -> None:
        self._order, self._size, self._drop_last = order, size, drop_last

    def _used(self, total: int) -> int:
        return total - total % self._size if self._drop_last else total

    def count(self, seed: int, epoch: int) -> int:
        """Return the number of batches in the epoch's plan."""
        return math.ceil(self._used(self._order.size) / self._size)

    def plan(self, seed: int, epoch: int) -> Plan:
        rng = np.random.default_rng([epoch, seed])
        return self.batch(self._order.draw(seed, epoch, rng), rng)

    def batch(self, draw: Draw, rng: Rng) -> Plan:
        return Plan(draw, self._bounds(draw.items))

    def _bounds(self, items: np.ndarray) -> np.ndarray:
        used = self._used(len(items))
        return np.append(np.arange(0, used, self._size), used)


class ByLength(ByCount):
    """Batches of up to `size` items of similar length."""

    _limit = math.inf

    def __init__(self, order: Permutation, size: int, drop_last: bool, lengths: np.ndarray) -> None:
        super().__init__(order, size, drop_last)
        self._lengths = lengths

    def batch(self, draw: Draw, rng: Rng) -> Plan:
        draw = self._sorted(draw, rng)
        return self._finished(draw, self._bounds(draw.items), rng)

    def _sorted(self, draw: Draw, rng: Rng, jitter: float = _JITTER) -> Draw:
        """Sort the items of `draw` in place, between each two of its edges."""
        items = draw.items
        if self._order.shuffles:
            # Cut off before sorting, so that `drop_last` drops random items and not the longest.
            items = items[: self._used(len(items))]
        for part in np.split(items, draw.edges):
            keys = self._lengths[part]
            if self._order.shuffles:
                keys *= rng.uniform(1 - jitter, 1 + jitter, len(part))
            part[:] = part[np.argsort(keys, kind='stable')]
        return draw

    def _finished(self, draw: Draw, bounds: np.ndarray, rng: Rng) -> Plan:
        """Separate the copies of repeated items, and shuffle the batches."""
        if self._order.repeats:
            copies.separate(draw, bounds, self._lengths, self._limit)
        if not self._order.shuffles:
            return Plan(draw, bounds)
        order = rng.permutation(len(bounds) - 1)
        # Shuffle only between two edges. A batch that lies across an edge stays at that edge.
        ends = (bounds[order], bounds[order + 1] - 1)
        windows = np.searchsorted(draw.edges, ends, side='right').sum(0)
        return Plan(draw, bounds, order[np.argsort(windows, kind='stable')])


class ByPaddedLength(ByLength):
    """Like `ByLength`, but a batch's number of items times its longest length is at most `limit`.

    Every epoch has the same number of batches, so that a schedule can rely on it. Only an epoch
    whose items differ from the others' and happen to be much longer can have more.
    """

    def __init__(self, order: Permutation, size: int, lengths: np.ndarray, limit: float) -> None:
        super().__init__(order, size, False, lengths)
        self._limit = limit
        self._usual_count = 0
        self._counts: dict[str, int] = {}

    def count(self, seed: int, epoch: int) -> int:
        if not self._order.varies:
            return self._usual()
        return self._counts.get(f'{seed} {epoch}') or len(self.plan(seed, epoch))

    def _usual(self) -> int:
        if not self._usual_count:
            self._usual_count = min(self._estimate(), self._order.size)
        return self._usual_count

    def _estimate(self) -> int:
        # The noise changes how many batches an epoch needs. Allow a few more than usual, so that
        # `plan` rarely has to try again.
        rng, order = np.random.default_rng(0), self._order

        def needed(epoch: int) -> int:
            return len(self._bounds(self._sorted(order.draw(0, epoch, rng), rng).items)) - 1

        if order.varies:
            usual = max(map(needed, range(min(max(200_000 // order.size, 1), 16))))
            return usual + math.isqrt(usual) // 2
        fewest = len(self._cut(np.sort(self._lengths))) - 1
        usual = needed(0) if order.shuffles else fewest
        return usual + math.isqrt(usual) // 4 if usual > fewest else fewest

    def _bounds(self, items: np.ndarray) -> np.ndarray:
        return np.array(self._cut(self._lengths[items]))

    def _cut(self, lengths: np.ndarray) -> list[int]:
        """Return where the batches begin and end, filling each as far as it goes."""
        bounds, count, longest = [0], 0, 0.0
        limit, size = self._limit, self._size
        for length in lengths.tolist():
            if length > longest:
                longest = length
            count += 1
            if count * longest > limit or count > size:
                bounds.append(bounds[-1] + count - 1)
                count, longest = 1, length
        return [*bounds, len(lengths)] if count else bounds

    def plan(self, seed: int, epoch: int) -> Plan:
        rng, usual = np.random.default_rng([epoch, seed]), self._usual()
        # Reduce the noise until the items fit into the usual number of batches.
        for jitter in (_JITTER, _JITTER, _JITTER / 2, _JITTER / 4, 0.0):
            draw = self._sorted(self._order.draw(seed, epoch, rng), rng, jitter)
            bounds = self._bounds(draw.items)
            if len(bounds) - 1 <= usual:
                break
        # If there are too few batches, split those with the most items in half.
        while (missing := usual + 1 - len(bounds)) > 0:
            sizes = np.diff(bounds)
            fullest = np.argsort(-sizes, kind='stable')[:missing]
            bounds = np.union1d(bounds, bounds[fullest] + sizes[fullest] // 2)
        self._counts[f'{seed} {epoch}'] = len(bounds) - 1
        return self._finished(draw, bounds, rng)
