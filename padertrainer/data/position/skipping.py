"""Starting a pass in its middle without loading the examples before, where that is exact."""

# ruff: noqa: SLF001 (a DataLoader has no public way to its sampler's iterator or its workers)

import copy
import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils import data

from padertrainer import _random
from padertrainer.data.position.digest import digest
from padertrainer.data.position.history import History, reachable

# These draw their whole order when a pass begins.
_PLAIN_SAMPLERS = (
    data.SequentialSampler, data.RandomSampler, data.SubsetRandomSampler,
    data.WeightedRandomSampler, data.DistributedSampler, list, range,
)  # fmt: skip
_PLAIN_STAGES = ('MapDataset', 'BatchDataset', 'ReShuffleDataset')


def is_lazy_dataset(source: Any) -> bool:
    return any(kind.__module__ == 'lazy_dataset.core' for kind in type(source).__mro__)


def can_skip(source: Any) -> bool:
    if type(source) in (list, tuple, range):
        return True
    if type(source) is data.DataLoader:
        # Workers own generators that only loading moves forward.
        if source.num_workers or isinstance(source.dataset, data.IterableDataset):
            return False
        sampler: Any = source.sampler if source.batch_sampler is None else source.batch_sampler
        return type(getattr(sampler, 'sampler', sampler)) in _PLAIN_SAMPLERS and (
            type(sampler) is data.BatchSampler or type(sampler) in _PLAIN_SAMPLERS
        )
    if not is_lazy_dataset(source):
        return False
    stage = source.input_dataset if _is_prefetch(source) else source
    while type(stage).__name__ in _PLAIN_STAGES:
        stage = stage.input_dataset
    return bool(stage.indexable) and not getattr(source, 'catch_filter_exception', False)


def skip(source: Any, count: int) -> Iterator[Any]:
    """Begin a pass over a source that `can_skip`, after its first `count` examples."""
    if type(source) is data.DataLoader:
        iterator = iter(source)
        next(itertools.islice(iterator._sampler_iter, count, count), None)
        return iterator
    if not is_lazy_dataset(source):
        return itertools.islice(source, count, None)
    if not _is_prefetch(source):
        return iter(source.copy(freeze=True)[count:])
    rest = copy.copy(source)
    rest.input_dataset = source.input_dataset.copy(freeze=True)[count:]
    return iter(rest)


def _is_prefetch(stage: Any) -> bool:
    return type(stage).__name__ == 'PrefetchDataset' and is_lazy_dataset(stage)


def background_draws(history: History) -> set[str]:
    """Find out by loading two examples what the prefetching threads of a source draw from.

    The result holds 'private' for a generator of one thread, and 'shared' for a generator
    that several threads use, in an order that nobody can repeat.
    """
    draws = set()
    for stage in filter(_is_prefetch, reachable(history.source).values()):
        before = history.capture()
        with _random.preserved():
            states = [
                (digest(_random.get_state()), digest(history.generators()))
                for _ in itertools.islice(stage.input_dataset, 2)
            ]
        history.rewind(before)
        if states and states[0][0] != states[-1][0]:
            draws.add('shared')
        if states and states[0][1] != states[-1][1]:
            draws.add('shared' if stage.num_workers > 1 else 'private')
    return draws


def is_stateful_loader(source: Any) -> bool:
    return isinstance(source, data.DataLoader) and hasattr(source, 'load_state_dict')


def workers_draw(history: History) -> bool:
    """Find out by loading one example whether a loader's workers draw random numbers."""
    loader = history.source
    if not loader.num_workers or isinstance(loader.dataset, data.IterableDataset):
        return False
    before = history.capture()
    with _random.preserved():
        state = digest((_random.get_state(), history.generators()))
        item = loader.dataset[len(loader.dataset) - 1]
        loader.collate_fn(item if loader.batch_sampler is None else [item])
        draws = state != digest((_random.get_state(), history.generators()))
    history.rewind(before)
    return draws


def persistent_loaders(source: Any) -> list[data.DataLoader]:
    parts = [] if type(source) in (list, tuple) else reachable(source).values()
    return [p for p in parts if isinstance(p, data.DataLoader) and p.persistent_workers]


def has_workers(loader: data.DataLoader) -> bool:
    return loader._iterator is not None


def drop_workers(loader: data.DataLoader) -> None:
    """Make the next pass start new persistent workers, as the first one did."""
    loader._iterator = None
