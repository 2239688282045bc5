"""`predict(..., to=path)`: which batches are left to compute, and the order of their lines."""

import collections
import contextlib
import itertools
import os
import time
import warnings
import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from padertrainer import _console, _ranks
from padertrainer._types import Checkpoint, Dataset, Example, Output, PathLike, UserModel
from padertrainer.checkpoint.weights import get_weights
from padertrainer.data import loader_context
from padertrainer.data.loader import Loader
from padertrainer.train.distributed.ranks import Ranks
from padertrainer.train.evaluation.output_values import full_digest, json_lines
from padertrainer.train.evaluation.partial_output import PartialOutput
from padertrainer.train.signals.workers import loads_data

#: Yields the model's output for each example. The second argument gives the bar its length.
Compute = Callable[[Iterable[Example], Dataset], Iterable[Output]]
#: On resume, each rank loads done batches again to compare them: so many, and more for so long.
_FEWEST_CHECKED, _SECONDS_OF_CHECKING = 8, 3.0


def checked_target(to: PathLike) -> Path:
    remedy = "Give the path of a file, such as 'hyp.jsonl'."
    if not isinstance(to, (str, os.PathLike)):
        raise TypeError(f'to={to!r} is not a path. {remedy}')
    path = Path(to).expanduser()
    if path.exists() and not path.is_file():
        raise ValueError(f'to={to!r} exists and is no regular file. {remedy}')
    return path.resolve()


def warn_of_order(dataset: Dataset) -> None:
    """Called if `predict` returns the outputs, which are then in the order of the batches."""
    if isinstance(dataset, Loader):
        items = itertools.chain.from_iterable(dataset.plan())
        if any(a > b for a, b in itertools.pairwise(items)):
            warnings.warn(
                "The outputs of predict are not in the dataset's order, because the Loader "
                'shuffles or batches by length. Use Loader(..., shuffle=False) without lengths, '
                "or predict(..., to='outputs.jsonl'), which restores the order.",
                stacklevel=4,
            )


class _AnyData:
    """Data that can only be iterated. The ranks' batches are numbered in turn, as `shard` deals."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset, self._count = dataset, 0

    def checksum(self) -> int | None:
        return None

    def still_gives(self, done: Sequence[int]) -> bool:
        return True  # `remaining` compares each batch

    def share(self, done: Sequence[int]) -> Dataset:
        return self.dataset

    @loads_data
    def remaining(self, done: Sequence[int]) -> Iterator[tuple[int, int, Example]]:
        numbers = itertools.count(_ranks.rank(), _ranks.world_size())
        for number, example in zip(numbers, self.dataset, strict=False):
            digest, self._count = full_digest(example), self._count + 1
            if number >= len(done) or done[number] != digest:
                yield number, digest, example

    def check(self, number: int, output: Output) -> None:
        pass

    def wanted(self) -> np.ndarray:
        counts = np.array(_ranks.gather(self._count))
        return (np.arange(counts.max())[:, None] < counts).reshape(-1)

    def places(self, number: int, count: int) -> Sequence[int]:
        return [number] * count


class _FromLoader(_AnyData):
    """A Loader's batches, under the seed of the present context."""

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        self._plan, self._has_warned = loader.plan(), False

    def checksum(self) -> int:
        total = self.dataset.checksum() % 2**32
        for items in self._plan:
            total = zlib.crc32(array('q', [*items, -1]), total)
        return total

    @loads_data
    def still_gives(self, done: Sequence[int]) -> bool:
        own = np.flatnonzero(done)[_ranks.rank() :: _ranks.world_size()]
        numbers = np.random.default_rng().permutation(own).tolist()
        checks_all = isinstance(self.dataset.dataset, (list, tuple))
        end = time.monotonic() + _SECONDS_OF_CHECKING
        for index, example in enumerate(self.dataset.load(numbers)):
            if full_digest(example) != done[numbers[index]]:
                return False
            if not checks_all and index + 1 >= _FEWEST_CHECKED and time.monotonic() > end:
                break
        return True

    def share(self, done: Sequence[int]) -> list[int]:
        left = np.setdiff1d(np.arange(len(self._plan)), np.flatnonzero(done))
        return left[_ranks.rank() :: _ranks.world_size()].tolist()

    @loads_data
    def remaining(self, done: Sequence[int]) -> Iterator[tuple[int, int, Example]]:
        numbers = self.share(done)
        for number, example in zip(numbers, self.dataset.load(numbers), strict=True):
            yield number, full_digest(example), example

    def check(self, number: int, output: Output) -> None:
        items = self._plan[number]
        if isinstance(output, list):
            if len(output) != len(items):
                raise ValueError(
                    f'The model returned a list of {len(output)} for a batch of {len(items)} '
                    'items, but predict writes a list as one line for each item. Return one entry '
                    'for each item, or put the list into a dict to write it as one line.'
                )
        elif not self._has_warned and items != list(range(items[0], items[0] + len(items))):
            self._has_warned = True
            warnings.warn(
                f'Each line holds a whole batch, because the model returns a '
                f'{type(output).__name__} and no list. The Loader shuffles or batches by length, '
                "so these items are not in the dataset's order. Return a list with one entry for "
                'each item.',
                stacklevel=5,
            )

    def wanted(self) -> np.ndarray:
        _ranks.anyone(False)  # wait until all ranks have closed their parts
        return np.ones(len(self._plan), bool)

    def places(self, number: int, count: int) -> Sequence[int]:
        items = self._plan[number]
        return items if count == len(items) else [min(items)]


def _source(dataset: Dataset) -> _AnyData:
    # `load` would bypass the `__iter__` of a subclass.
    is_loader = getattr(type(dataset), '__iter__', None) is Loader.__iter__
    return _FromLoader(dataset) if is_loader else _AnyData(dataset)


def _obstacle(kept: Checkpoint, done: Sequence[int], weights: list[int], dataset: Dataset) -> str:
    """Return, on all ranks, why the kept outputs cannot be used, or '' if they can."""
    if kept.get('weights') != weights:
        return 'other weights'
    with loader_context.evaluating(kept['seed']):
        source = _source(dataset)
        if _ranks.anyone(source.checksum() != kept['batches']):
            return 'other batches'
        return 'other data' if _ranks.anyone(not source.still_gives(done)) else ''


def write(target: Path, dataset: Dataset, model: UserModel, ranks: Ranks, compute: Compute) -> None:
    """Compute what an earlier call has left undone, and write `target`. All ranks must call it."""
    targets, digests = zip(
        *_ranks.gather((str(target), full_digest(dict(get_weights(model))))), strict=True
    )
    if len(set(targets)) > 1:
        raise ValueError(f'`to` differs between the ranks: {targets}. Give all the same path.')
    partial, weights = PartialOutput(target), sorted(set(digests))
    with contextlib.ExitStack() as stack:
        _ranks.on_first(lambda: partial.lock(stack))
        kept, done, job = _ranks.on_first(partial.read)
        obstacle = _obstacle(kept, done, weights, dataset) if done else 'nothing'
        seed = loader_context.current().seed if obstacle else kept['seed']
        stack.enter_context(loader_context.evaluating(seed))
        source = _source(dataset)
        if done and obstacle:
            _console.say(f'Starting {target} anew: the unfinished outputs are from {obstacle}.')
        elif done:
            _console.say(f'Going on with {target}: {np.count_nonzero(done)} batches are done.')
        if obstacle:
            origin, done = {'weights': weights, 'seed': seed, 'batches': source.checksum()}, []
            _ranks.on_first(lambda: partial.start(origin))

        in_work: collections.deque[tuple[int, int]] = collections.deque()
        remaining = source.remaining(done)
        first = list(itertools.islice(remaining, 1))
        starts = _ranks.gather(first[0][1] if first else None)
        if None in starts and not ranks.needs_lockstep and any(starts):
            # A rank without a batch cannot see whether the model calls collectives.
            ranks.needs_lockstep = True
            stack.callback(setattr, ranks, 'needs_lockstep', False)
        elif type(source) is _AnyData and len(starts) > 1 and first and len(set(starts)) == 1:
            warnings.warn(
                f'All ranks start on the same example, so {target} may get each line '
                f'{len(starts)} times. Use pt.data.Loader or pt.data.shard.',
                stacklevel=4,
            )

        def examples() -> Iterator[Example]:
            while batch := (first.pop() if first else next(remaining, None)):
                in_work.append(batch[:2])
                yield batch[2]

        with partial.appending(job, _ranks.rank()) as append:
            for output in compute(examples(), source.share(done)):
                number, digest = in_work.popleft()
                source.check(number, output)
                append(number, digest, json_lines(output if isinstance(output, list) else [output]))
        wanted = source.wanted()
        _ranks.on_first(lambda: partial.finish(wanted, source.places))
