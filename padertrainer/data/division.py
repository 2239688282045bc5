"""Dividing data among the ranks, where the script has given all of them the same."""

import itertools
from typing import NoReturn

from torch.utils import data

from padertrainer import _ranks
from padertrainer._nested import leaves
from padertrainer._types import Dataset, Example
from padertrainer.data import shares, subsets
from padertrainer.data.fingerprint import differ, fingerprint
from padertrainer.data.loader import Loader
from padertrainer.data.module import length
from padertrainer.data.position import probes
from padertrainer.data.position.digest import digest
from padertrainer.data.position.history import History
from padertrainer.data.position.skipping import is_lazy_dataset


def divided(
    source: Dataset, evaluates: bool = False, in_turn: bool = False
) -> tuple[Dataset, bool]:
    """Return this rank's data, and whether it is a stream, of which only its batches can tell.

    With `in_turn`, the ranks' batches, taken in turn, have the order of the whole data. All ranks
    must call it.
    """
    if isinstance(source, subsets.Replicated):
        return source.dataset, False
    if _ranks.world_size() == 1:
        return source, False
    if isinstance(source, Loader):
        if not _is_the_same(source, in_order=True):
            raise ValueError(
                "The Loader's dataset differs between the ranks. A Loader divides its dataset "
                'itself, so a part of each would be left out. Give it the same whole dataset on '
                'all ranks: do not shard it, and seed whatever shuffles or generates it.'
            )
        return source, False
    if subsets.is_sharded(source):
        return source, False
    if (sampler := _distributed_sampler(source)) is not None:
        return _without_padding(source, sampler, in_turn) if evaluates else source, False
    if not (is_same := _is_the_same(source, in_order=True)):
        if is_same is not None and _is_the_same(source, in_order=False):
            _refuse_other_orders(source)
        return source, is_same is None
    if isinstance(source, data.DataLoader):
        return _divided_loader(source), False
    if is_lazy_dataset(source):
        is_by_item = in_turn and not source.indexable
        return subsets.batches_in_turn(source) if is_by_item else subsets.shard(source), False
    return shares.Share(source), False


def _is_the_same(source: Dataset, in_order: bool) -> bool | None:
    """Return None for a stream."""
    first, *others = _ranks.gather(fingerprint(source, in_order))
    if first is None:
        return isinstance(source, Loader) or None
    return not any(differ(first, other) for other in others)


def _refuse_other_orders(source: Dataset) -> NoReturn:
    raise ValueError(
        f'All ranks have the same items in the {type(source).__name__}, but in different orders, '
        'so it cannot be divided. Shuffle with the same seed on all ranks. If each rank is to read '
        'all of it, pass pt.data.replicate(dataset).'
    )


def _distributed_sampler(source: Dataset) -> data.DistributedSampler | None:
    sampler = shares.sampler_of(source) if isinstance(source, data.DataLoader) else None
    inner = sampler.sampler if type(sampler) is data.BatchSampler else sampler
    return inner if isinstance(inner, data.DistributedSampler) else None


def _without_padding(loader: Dataset, sampler: data.DistributedSampler, in_turn: bool) -> Dataset:
    """A DistributedSampler repeats or drops items, so that all ranks get equally many."""
    if type(sampler) is not data.DistributedSampler:
        return loader
    everything = range(len(loader.dataset))
    if in_turn:
        whole = shares.batched_like(loader, everything)
        return shares.with_sampler(loader, shares.SamplerShare(whole))
    own = everything[sampler.rank :: sampler.num_replicas]
    return shares.with_sampler(loader, shares.batched_like(loader, own))


def _divided_loader(loader: Dataset) -> Dataset:
    share = shares.SamplerShare(shares.sampler_of(loader))
    with probes.borrowed(History(share), share):
        start = digest(list(itertools.islice(share.whole_order(), 8)))
    if len(set(_ranks.gather(start))) == 1:
        return shares.with_sampler(loader, share)
    if type(sampler := loader.sampler) is data.RandomSampler:  # each rank has seeded its generator
        unseeded = data.RandomSampler(sampler.data_source, sampler.replacement, len(sampler))
        share = shares.SamplerShare(shares.batched_like(loader, unseeded))
        return shares.with_sampler(loader, share)
    with probes.borrowed(History(share), share):
        entries = list(share.whole_order()) if length(share.sampler) else [_ranks.rank()]
    if len(set(_ranks.gather(digest(sorted(map(repr, (x for _, x in leaves(entries)))))))) == 1:
        _refuse_other_orders(loader)
    return loader  # its sampler divides the data


def refuse_equal_starts(first_batch: Example, source: Dataset) -> None:
    """All ranks must call it with the first batch of their stream, or None."""
    starts = _ranks.gather(None if first_batch is None else digest(first_batch))
    if len(set(starts)) == 1 and starts[0] is not None:
        raise ValueError(
            f'All ranks start on the same batch of the {type(source).__name__}, which has no '
            'indices to divide it by. If it gives the same order on all ranks, pass '
            'pt.data.shard(dataset). If each rank is to read all of it, pass '
            'pt.data.replicate(dataset).'
        )
