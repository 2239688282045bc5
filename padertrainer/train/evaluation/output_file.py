"""`predict(..., to=path)`: which batches are left to compute, and the order of their lines."""

import collections
import contextlib
import itertools
import os
import time
import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from padertrainer import _console, _ranks
from padertrainer._types import Checkpoint, Dataset, Example, Output, PathLike, UserModel
from padertrainer.checkpoint.weights import get_weights
from padertrainer.data import loader_context
from padertrainer.data.division import refuse_equal_starts
from padertrainer.data.loader import Loader
from padertrainer.data.loading import Loaded
from padertrainer.train.distributed.ranks import Ranks
from padertrainer.train.evaluation.output_order import by_item, is_in_order, is_loader
from padertrainer.train.evaluation.output_values import full_digest, json_lines, settings_of
from padertrainer.train.evaluation.partial_output import PartialOutput
from padertrainer.train.signals.workers import loads_data

#: Yields the model's output for each batch. The second argument gives the bar its length.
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


class _AnyData:
    """Data that can only be iterated. Its batches are numbered in turn over the ranks."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset, self._count, self.left_out = dataset, 0, 0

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

    def lines(self, number: int, output: Output) -> list[Output]:
        return output if isinstance(output, list) else [output]

    def empty_batches(self) -> list[tuple[int, int, list[Output]]]:
        """Return the records of the batches without items that have come since the last call."""
        return []

    def wanted(self) -> np.ndarray:
        counts = np.array(_ranks.gather(self._count))
        return (np.arange(counts.max())[:, None] < counts).reshape(-1)

    def places(self, number: int, count: int) -> Sequence[int]:
        return [number] * count


class _FromLoader(_AnyData):
    """A Loader's batches, under the seed of the present context."""

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        self._plan, self._is_in_order = loader.plan(), is_in_order(loader)
        self._in_work: dict[int, Loaded] = {}
        self._empty: list[tuple[int, int, list[Output]]] = []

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
        for index, loaded in enumerate(self.dataset.load(numbers).with_empty_batches()):
            if full_digest(loaded.batch) != done[numbers[index]]:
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
        batches = self.dataset.load(numbers)
        for number, loaded in zip(numbers, batches.with_empty_batches(), strict=True):
            if any(loaded.is_there):
                self._in_work[number] = loaded._replace(batch=None)
                yield number, full_digest(loaded.batch), loaded.batch
            else:
                self._empty.append((number, full_digest(None), [None] * len(loaded.indices)))
        self.left_out = batches.left_out

    def lines(self, number: int, output: Output) -> list[Output]:
        loaded = self._in_work.pop(number)
        if isinstance(output, list) and len(output) != (count := sum(loaded.is_there)):
            raise ValueError(
                f'The model returned a list of {len(output)} for a batch of {count} '
                'items, but predict writes a list as one line for each item. Return one entry '
                'for each item, or put the list into a dict to write it as one line.'
            )
        return by_item(output, loaded, not self._is_in_order) or [output]

    def empty_batches(self) -> list[tuple[int, int, list[Output]]]:
        empty, self._empty = self._empty, []
        return empty

    def wanted(self) -> np.ndarray:
        _ranks.barrier()  # wait until all ranks have closed their parts
        return np.ones(len(self._plan), bool)

    def places(self, number: int, count: int) -> Sequence[int]:
        items = self._plan[number]
        return items if count == len(items) else [min(items)]


def _source(dataset: Dataset) -> _AnyData:
    return _FromLoader(dataset) if is_loader(dataset) else _AnyData(dataset)


def _obstacle(kept: Checkpoint, done: Sequence[int], weights: list[int], dataset: Dataset) -> str:
    """Return, on all ranks, why the kept outputs cannot be used, or '' if they can."""
    if kept.get('weights') != weights:
        return 'other weights or settings'
    with loader_context.evaluating(kept['seed']):
        source = _source(dataset)
        if _ranks.anyone(source.checksum() != kept['batches']):
            return 'other batches'
        return 'other data' if _ranks.anyone(not source.still_gives(done)) else ''


def write(
    target: Path,
    dataset: Dataset,
    is_stream: bool,
    computation: tuple[UserModel, object, str],
    ranks: Ranks,
    compute: Compute,
) -> None:
    """Compute what an earlier call has left undone, and write `target`. All ranks must call it.

    `computation` is the model, the step and the precision, which decide the outputs.
    """
    model, step, precision = computation
    own = full_digest([dict(get_weights(model)), settings_of(model, step), precision])
    targets, digests = zip(*_ranks.gather((str(target), own)), strict=True)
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
        elif is_stream and not done and None not in starts:
            refuse_equal_starts(first[0][2] if first else None, dataset)

        def examples() -> Iterator[Example]:
            while batch := (first.pop() if first else next(remaining, None)):
                in_work.append(batch[:2])
                yield batch[2]

        with partial.appending(job, _ranks.rank()) as append:
            for output in compute(examples(), source.share(done)):
                number, digest = in_work.popleft()
                append(number, digest, json_lines(source.lines(number, output)))
            for number, digest, lines in source.empty_batches():
                append(number, digest, json_lines(lines))
        if left_out := _ranks.sums(source.left_out)[0]:
            _console.say(f'predict has left out {left_out:.0f} items. Their lines are null.')
        wanted = source.wanted()
        _ranks.on_first(lambda: partial.finish(wanted, source.places))
