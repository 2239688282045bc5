"""Trying a source out, to learn what a resume cannot know from its state alone.

Each probe loads a few examples and puts back all the state that it knows of. So it changes only
state that no checkpoint holds either, which is what it is there to find.
"""

import copy
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from torch.utils import data

from padertrainer import _random
from padertrainer._types import Checkpoint, Dataset, Example
from padertrainer.data.position import search, skipping
from padertrainer.data.position.digest import digest
from padertrainer.data.position.history import History

T = TypeVar('T')
SAMPLE = 4
THREADS = 'prefetching threads draw from a shared random generator'
PERSISTENT = 'persistent workers keep random state that cannot be saved'
HIDDEN = 'two passes from the same saved state differ, so it keeps state that was not found'
REMEMBERED = 'it remembers what it drew from a global generator that the model draws from too'


def tried(history: History, source: Dataset, use: Callable[[Iterator[Example]], T]) -> T:
    """Return what `use` makes of a pass over `source`, which is part of `history`."""
    if isinstance(source, data.DataLoader):
        source = copy.copy(source)  # its workers and its position stay with the copy
        skipping.drop_workers(source)
    idle = [x for x in skipping.persistent_loaders(source) if not skipping.has_workers(x)]
    before = history.capture()
    with _random.preserved():
        iterator = iter(source)
        try:
            return use(iterator)
        finally:
            del iterator  # ends its threads, before their generators are set back
            for loader in idle:
                skipping.drop_workers(loader)
            history.rewind(before)


def _digests(examples: Iterable[Example], count: int = SAMPLE) -> list[int]:
    return [digest(example) for example in itertools.islice(examples, count)]


def has_hidden_state(history: History) -> bool:
    """A count of the passes counts too: its effect may show only late in a pass."""
    iterables = [x for x in history.parts() if hasattr(x, '__iter__') and search.is_users(x)]
    counts = [(vars(x), k, v) for x in iterables for k, v in vars(x).items() if type(v) is int]
    first, second = (tried(history, history.source, _digests) for _ in range(2))
    counts_passes = len(first) > 1 and any(own.get(k) == v + 2 for own, k, v in counts)
    for attributes, name, value in counts:
        attributes[name] = value
    return first != second or counts_passes


def draws(history: History, source: Dataset) -> tuple[set[str], bool]:
    """Return the global generators that loading draws from, and whether a private one is too.

    What is drawn before the first example, such as an order, does not count.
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

    That is 'shared' if the order of the draws cannot be repeated, 'private' for a generator of
    one thread, and None if nothing is drawn.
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
    """Called after a first fetch, with the threads and the random state from before it.

    If it has started threads, then what was drawn meanwhile is probably theirs.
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
    if isinstance(dataset, data.IterableDataset):  # reading it here may use it up
        return draws(history, dataset) if search.is_hub_data(dataset) else (set(), False)

    def load() -> Iterator[Example]:
        yield None
        item = dataset[len(dataset) - 1]  # type: ignore[arg-type]
        yield loader.collate_fn(item if loader.batch_sampler is None else [item])

    return draws(history, load())


def remembers_draws(history: History) -> bool:
    """Whether an example depends on what was drawn for earlier ones, as in a shuffle buffer.

    Two passes get different random numbers at first, and then the same.
    """

    def tail(seeds: tuple[int, ...], examples: Iterator[Example]) -> list[int]:
        digests = _digests(examples, 1)
        for seed in seeds:
            _random.seed_host(seed)
            digests += _digests(examples, 1)
        return digests[-2:] if len(digests) > len(seeds) else []

    first = tried(history, history.source, lambda examples: tail((1, 1, 1, 1, 2), examples))
    return first != tried(history, history.source, lambda examples: tail((2, 2, 2, 1, 2), examples))
