"""Starting in the middle of an epoch without loading the earlier batches, where that is exact."""

# ruff: noqa: SLF001 (a DataLoader has no public way to its sampler's iterator or its workers)

import copy
import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils import data

from padertrainer.data.position.search import LISTS, reachable
from padertrainer.data.shares import SamplerShare, Share, sampler_of

# These samplers draw their whole order when an epoch begins, so skipping indices is exact.
_PLAIN_SAMPLERS = (
    data.SequentialSampler, data.RandomSampler, data.SubsetRandomSampler,
    data.WeightedRandomSampler, data.DistributedSampler, list, range,
)  # fmt: skip
_PLAIN_STAGES = ('MapDataset', 'BatchDataset', 'ReShuffleDataset')


def is_lazy_dataset(source: Any) -> bool:
    return any(kind.__module__ == 'lazy_dataset.core' for kind in type(source).__mro__)


def can_skip(source: Any) -> bool:
    if type(source) in (*LISTS, range, Share):
        return True
    if type(source) is data.DataLoader:
        # Workers have their own generators, which advance only when batches are loaded.
        if source.num_workers or isinstance(source.dataset, data.IterableDataset):
            return False
        sampler = sampler_of(source)
        sampler = sampler.sampler if type(sampler) is SamplerShare else sampler
        return type(getattr(sampler, 'sampler', sampler)) in _PLAIN_SAMPLERS and (
            type(sampler) is data.BatchSampler or type(sampler) in _PLAIN_SAMPLERS
        )
    if not is_lazy_dataset(source):
        return False
    stage = source.input_dataset if is_prefetch(source) else source
    while type(stage).__name__ in _PLAIN_STAGES:
        stage = stage.input_dataset
    return bool(stage.indexable) and not getattr(source, 'catch_filter_exception', False)


def skip(source: Any, count: int) -> Iterator[Any]:
    """Begin a pass over a source that `can_skip`, after its first `count` batches."""
    if type(source) is data.DataLoader:
        iterator = iter(source)
        next(itertools.islice(iterator._sampler_iter, count, count), None)
        return iterator
    if type(source) is Share:
        return source.starting_at(count)
    if not is_lazy_dataset(source):
        return itertools.islice(source, count, None)
    if not is_prefetch(source):
        return iter(source.copy(freeze=True)[count:])
    rest = copy.copy(source)
    rest.input_dataset = source.input_dataset.copy(freeze=True)[count:]
    return iter(rest)


def is_prefetch(stage: Any) -> bool:
    return type(stage).__name__ == 'PrefetchDataset' and is_lazy_dataset(stage)


def is_stateful_loader(source: Any) -> bool:
    return isinstance(source, data.DataLoader) and hasattr(source, 'load_state_dict')


def persistent_loaders(source: Any) -> list[data.DataLoader]:
    parts = reachable(source).values()
    return [p for p in parts if isinstance(p, data.DataLoader) and p.persistent_workers]


def has_workers(loader: data.DataLoader) -> bool:
    return loader._iterator is not None


def drop_workers(loader: data.DataLoader) -> None:
    """Make the next pass start new persistent workers, as the first one did."""
    loader._iterator = None
