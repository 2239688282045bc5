"""Loading a few batches to find out whether a dataset can be resumed exactly.

Each probe loads a few batches and then restores all the state that `History` has found. Any effect
that remains comes from state that no checkpoint holds, which is what the probes look for.
"""

import contextlib
import copy
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from torch.utils import data

from padertrainer import _random
from padertrainer._types import Checkpoint, Dataset, Example
from padertrainer.data.module import length
from padertrainer.data.position import search, skipping
from padertrainer.data.position.digest import digest
from padertrainer.data.position.history import History

T = TypeVar('T')
SAMPLE = 4
THREADS = 'prefetching threads draw from a shared random generator'
PERSISTENT = 'persistent workers keep random state that cannot be saved'
HIDDEN = (
    'two epochs from the same saved state differ, so the dataset keeps state that was not found'
)
REMEMBERED = (
    'the dataset remembers what it drew (as a shuffle buffer does) from a global random '
    'generator that the model draws from too'
)


def unplaced(history: History) -> list[str]:
    """Return the reason for a warning, if `history` had no place for some saved state."""
    paths = [path.replace('source', 'dataset', 1) for path in history.unplaced()]
    return [f'the saved state of {", ".join(paths[:3])} has no place in the data'] if paths else []


@contextlib.contextmanager
def borrowed(history: History, source: Dataset) -> Iterator[Dataset]:
    """Yield `source` to iterate over, and then restore `history` and the global generators."""
    if isinstance(source, data.DataLoader):
        # Iterate a copy, so that the user's loader keeps its workers and its position.
        source = copy.copy(source)
        skipping.drop_workers(source)
    idle = [x for x in skipping.persistent_loaders(source) if not skipping.has_workers(x)]
    before = history.capture()
    with _random.preserved():
        try:
            yield source
        finally:
            for loader in idle:
                skipping.drop_workers(loader)
            history.rewind(before)


def tried(history: History, source: Dataset, use: Callable[[Iterator[Example]], T]) -> T:
    """Return `use(iter(source))`, and then restore `history` and the global generators."""
    with borrowed(history, source) as lent:
        iterator = iter(lent)
        try:
            return use(iterator)
        finally:
            del iterator  # Stop the iterator's threads before their generators are restored.


def _digests(examples: Iterable[Example], count: int = SAMPLE) -> list[int]:
    return [digest(example) for example in itertools.islice(examples, count)]


def has_hidden_state(history: History) -> bool:
    """Return whether the source keeps state that `history` does not restore.

    It does if two passes from the same state begin differently. It also does if a user's iterable
    counts its passes in an attribute, because that count may affect only later batches.
    """
    iterables = [x for x in history.parts() if search.has(x, '__iter__') and search.is_users(x)]
    counts = [(vars(x), k, v) for x in iterables for k, v in vars(x).items() if type(v) is int]

    def beginning() -> list[int]:
        with borrowed(history, history.source) as source:
            # A part that was saved at the end of a pass gives an empty pass first.
            return _digests(source) or _digests(source)

    first, second = beginning(), beginning()
    counts_passes = len(first) > 1 and any(own.get(k) == v + 2 for own, k, v in counts)
    for attributes, name, value in counts:
        attributes[name] = value
    return first != second or counts_passes


def draws(history: History, source: Dataset) -> tuple[set[str], bool]:
    """Return the global generators that loading draws from, and whether it uses its own too.

    What is drawn before the first batch, such as an order, does not count.
    """

    def watch(examples: Iterator[Example]) -> tuple[set[str], bool]:
        next(examples, None)
        shared, private = _random.get_state(), digest(history.generators())
        for _ in itertools.islice(examples, 2):
            pass
        return _random.changed_since(shared), private != digest(history.generators())

    return tried(history, source, watch)


def thread_draws(history: History) -> tuple[set[str], str | None]:
    """Return the global generators that lazy_dataset's prefetching threads draw from, and how.

    The second value is 'shared' if the order of the draws cannot be repeated, 'private' if a single
    thread draws from its own generator, and None if nothing is drawn.
    """
    generators: set[str] = set()
    ways = set()
    for stage in filter(skipping.is_prefetch, history.parts()):
        shared, private = draws(history, stage.input_dataset)
        generators |= shared if stage.backend == 't' else set()
        if shared or private:
            ways.add('shared' if shared or stage.num_workers > 1 else 'private')
    return generators, max(ways, default=None)


def has_known_threads(history: History) -> bool:
    return any(isinstance(x, data.DataLoader) or skipping.is_prefetch(x) for x in history.parts())


def drawn_by_new_threads(threads: set[threading.Thread], random: Checkpoint) -> set[str]:
    """Return the global generators that threads started by the first fetch seem to draw from.

    `threads` and `random` are from before that fetch. If it has started threads, any draw since
    then is attributed to them.
    """
    return set() if threads.issuperset(threading.enumerate()) else _random.changed_since(random)


def starts_drawing_threads(history: History) -> bool:
    def watch(examples: Iterator[Example]) -> bool:
        next(examples, None)
        return bool(drawn_by_new_threads(threads, random))

    threads, random = set(threading.enumerate()), _random.get_state()
    return not has_known_threads(history) and tried(history, history.source, watch)


def workers_draw(history: History) -> tuple[set[str], bool]:
    """Like `draws`, for the workers of the source, if it is a DataLoader that has any."""
    loader = history.source
    if not isinstance(loader, data.DataLoader) or not loader.num_workers:
        return set(), False
    dataset = loader.dataset
    # Do not read a user's stream in this process, because that could use it up.
    if isinstance(dataset, data.IterableDataset):
        return draws(history, dataset) if search.is_hub_data(dataset) else (set(), False)

    def load(keys: list[Example]) -> Iterator[Example]:
        yield None
        items = [dataset[key] for key in keys]
        yield loader.collate_fn(items[0] if loader.batch_sampler is None else items)

    try:
        if size := length(dataset):
            return draws(history, load([size - 1]))
        if loader.batch_sampler is None:
            return draws(history, load([tried(history, loader.sampler, next)]))
        return draws(history, load(tried(history, loader.batch_sampler, next)))
    except Exception:  # The dataset has other keys, or loads only in a worker. Assume the worst.
        return set(), True


def remembers_draws(history: History) -> bool:
    """Return whether a batch depends on the draws for earlier ones, as in a shuffle buffer.

    Two passes get different seeds for their first batches and equal seeds for their last two. If
    those last batches differ, the source remembers its earlier draws.
    """

    def tail(seeds: tuple[int, ...], examples: Iterator[Example]) -> list[int]:
        digests = _digests(examples, 1)
        for seed in seeds:
            _random.seed_host(seed)
            digests += _digests(examples, 1)
        return digests[-2:] if len(digests) > len(seeds) else []

    first = tried(history, history.source, lambda examples: tail((1, 1, 1, 1, 2), examples))
    return first != tried(history, history.source, lambda examples: tail((2, 2, 2, 1, 2), examples))
