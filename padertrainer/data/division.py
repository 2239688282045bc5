"""Dividing data among the ranks, where the script has given all of them the same."""

import contextlib
import itertools

from torch.utils import data

from padertrainer import _ranks
from padertrainer._types import Dataset, Example
from padertrainer.data import shares, subsets
from padertrainer.data.fingerprint import differ, fingerprint
from padertrainer.data.loader import Loader
from padertrainer.data.position import probes
from padertrainer.data.position.digest import digest
from padertrainer.data.position.history import History
from padertrainer.data.position.skipping import is_lazy_dataset


def divided(source: Dataset, evaluates: bool = False) -> tuple[Dataset, bool]:
    """Return this rank's data, and whether it is a stream, of which only its batches can tell.

    All ranks must call it.
    """
    if isinstance(source, subsets.Replicated):
        return source.dataset, False
    if _ranks.world_size() == 1 or isinstance(source, Loader) or subsets.is_sharded(source):
        return source, False
    if isinstance(source, data.DataLoader) and isinstance(source.sampler, data.DistributedSampler):
        return _without_padding(source) if evaluates else source, False
    first, *others = _ranks.gather(fingerprint(source, in_order=True))
    if first is None or any(differ(first, other) for other in others):
        return source, first is None
    if isinstance(source, data.DataLoader):
        return _divided_loader(source), False
    if is_lazy_dataset(source):
        with contextlib.suppress(TypeError):
            return subsets.shard(source), False
        return source, True
    return shares.Share(source), False


def _without_padding(loader: Dataset) -> Dataset:
    """A DistributedSampler repeats or drops items, so that all ranks get equally many."""
    sampler = loader.sampler
    if type(sampler) is not data.DistributedSampler:
        return loader
    own = range(sampler.rank, len(loader.dataset), sampler.num_replicas)
    return shares.with_sampler(loader, shares.batched_like(loader, own))


def _divided_loader(loader: Dataset) -> Dataset:
    share = shares.SamplerShare(shares.sampler_of(loader))
    with probes.borrowed(History(share), share):
        start = digest(list(itertools.islice(share.whole_order(), 8)))
    if len(set(_ranks.gather(start))) > 1:
        if type(loader.sampler) is not data.RandomSampler:  # it divides the data itself
            return loader
        sampler = loader.sampler  # its generator has another seed on each rank
        unseeded = data.RandomSampler(sampler.data_source, sampler.replacement, len(sampler))
        share = shares.SamplerShare(shares.batched_like(loader, unseeded))
    return shares.with_sampler(loader, share)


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
