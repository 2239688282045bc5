"""Which items an epoch has, and in which order, before they are put into batches."""

import itertools
import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

Rng = np.random.Generator
#: A part of a pass over a source: its number of items, and a function that returns them shuffled.
_Group = tuple[int, Callable[[Rng], np.ndarray]]
#: So many items are shuffled at a time, as they fit into the CPU's cache.
_BLOCK = 2**16


class Draw(NamedTuple):
    items: np.ndarray
    #: The positions at which other shards are opened. Items are not moved across these.
    edges: Sequence[int] = ()


class Permutation:
    """Each epoch has all items of one dataset."""

    #: Whether epochs differ in their items or their edges.
    varies = False
    #: Whether an epoch can have an item more than once.
    repeats = False

    def __init__(self, size: int, shuffles: bool) -> None:
        self.size, self.shuffles = size, shuffles

    def draw(self, seed: int, epoch: int, rng: Rng) -> Draw:
        return Draw(rng.permutation(self.size) if self.shuffles else np.arange(self.size))


class Source(NamedTuple):
    name: str
    size: int
    per_epoch: int
    #: The index of each shard's first item, followed by `size`. Empty if there are no shards.
    shard_bounds: Sequence[int] = ()
    open_shards: int = 1


class Interleaving(Permutation):
    """Each epoch has the next items of each source, spread evenly over the epoch.

    A source is read as an endless row of shuffled passes, of which only the part that an epoch
    needs is computed. Indices count through all sources, in their order.
    """

    varies = True

    def __init__(self, sources: Sequence[Source], shuffles: bool) -> None:
        super().__init__(sum(source.per_epoch for source in sources), shuffles)
        self._sources = sources
        self._counts = np.array([source.per_epoch for source in sources], np.int64)
        self.repeats = any(x.per_epoch and x.size % x.per_epoch for x in sources)
        self._dtype = np.int32 if sum(source.size for source in sources) < 2**31 else np.int64

    def draw(self, seed: int, epoch: int, rng: Rng) -> Draw:
        rows, fractions, first = np.empty(self.size, self._dtype), set(), 0
        for source, row in zip(self._sources, np.split(rows, self._counts.cumsum()), strict=False):
            at = 0
            for piece in self._pieces(source, seed, epoch * len(row), (epoch + 1) * len(row)):
                if at and _has_many_shards(source):
                    fractions.add(at / len(row))
                row[at : at + len(piece)] = piece + first
                at += len(piece)
            first += source.size
        edges = sorted({int(self._taken(fraction).sum()) for fraction in fractions})
        if len(self._sources) == 1:
            return Draw(rows, edges)
        fractions.update(np.linspace(0, 1, math.ceil(self.size / _BLOCK) + 1).tolist())
        return Draw(self._interleave(rows, sorted(fractions), rng), edges)

    def _taken(self, fraction: float) -> np.ndarray:
        """Return how many items of each source come before this fraction of the epoch."""
        return np.rint(self._counts * fraction).astype(np.int64)

    def _interleave(self, rows: np.ndarray, fractions: list[float], rng: Rng) -> np.ndarray:
        """Give item `k` of a row of `n` the time `(k + noise) / n`, and sort by that time.

        `rows` has the sources' rows one after another. The number of fractions grows with that of
        the sources, so a loop over the sources for each fraction would take quadratic time.
        """
        items, at = np.empty_like(rows), 0
        row_starts = self._counts.cumsum() - self._counts
        for starts, stops in itertools.pairwise(map(self._taken, fractions)):
            sizes = stops - starts
            places = np.repeat(stops - sizes.cumsum(), sizes)
            places += np.arange(len(places))
            noise = rng.random(len(places)) if self.shuffles else 0.5
            times = (places + noise) / np.repeat(self._counts, sizes)
            places += np.repeat(row_starts, sizes)
            items[at : at + len(places)] = rows[places][np.argsort(times, kind='stable')]
            at += len(places)
        return items

    def _pieces(self, source: Source, seed: int, start: int, stop: int) -> Iterator[np.ndarray]:
        """Yield the items from position `start` to `stop` of the source's row of passes."""
        # A small source is shuffled for many passes at once.
        passes = 1 if _has_many_shards(source) else max(_BLOCK // 16 // source.size, 1)
        period = passes * source.size
        for turn in range(start // period, -(-stop // period)):
            key, at = [seed, zlib.crc32(source.name.encode()), turn], turn * period
            groups = self._groups(source, passes, np.random.default_rng([*key, 0]))
            for number, (size, make) in enumerate(groups, 1):
                if size and at < stop and at + size > start:
                    items = make(np.random.default_rng([*key, number]))
                    yield items[max(start - at, 0) : stop - at]
                at += size

    def _groups(self, source: Source, passes: int, rng: Rng) -> Iterator[_Group]:
        size = source.size
        if _has_many_shards(source):
            bounds = np.asarray(source.shard_bounds)
            shards = self._shuffled(np.arange(len(bounds) - 1), rng)
            for group in np.array_split(shards, math.ceil(len(shards) / source.open_shards)):
                starts, stops = bounds[group], bounds[group + 1]
                yield int((stops - starts).sum()), partial(self._of_ranges, starts, stops)
        elif size <= _BLOCK or not self.shuffles:
            yield passes * size, partial(self._of_passes, size, passes)
        else:
            # Think of the items as a table, and rotate each row at random. Each column then is a
            # random sample from all over the source, however the source is sorted.
            columns = math.ceil(size / _BLOCK)
            shifts = rng.integers(columns, size=math.ceil(size / columns))
            in_last_row = size - (len(shifts) - 1) * columns
            for column in range(columns):
                count = len(shifts) - int((column + shifts[-1]) % columns >= in_last_row)
                yield count, partial(self._of_column, shifts[:count], column, columns)

    def _shuffled(self, items: np.ndarray, rng: Rng) -> np.ndarray:
        return rng.permuted(items, axis=-1, out=items) if self.shuffles else items

    def _of_ranges(self, starts: np.ndarray, stops: np.ndarray, rng: Rng) -> np.ndarray:
        return self._shuffled(np.concatenate(list(map(np.arange, starts, stops))), rng)

    def _of_passes(self, size: int, passes: int, rng: Rng) -> np.ndarray:
        return self._shuffled(np.tile(np.arange(size), (passes, 1)), rng).ravel()

    def _of_column(self, shifts: np.ndarray, column: int, columns: int, rng: Rng) -> np.ndarray:
        places = np.roll(np.arange(columns), -column)[shifts]
        return self._shuffled(np.arange(0, len(shifts) * columns, columns) + places, rng)


def _has_many_shards(source: Source) -> bool:
    return len(source.shard_bounds) - 1 > source.open_shards
