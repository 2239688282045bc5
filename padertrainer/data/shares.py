"""One rank's share of a list or of a sampler that is the same on all ranks."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from torch.utils.data import BatchSampler

from padertrainer import _random, _ranks
from padertrainer._types import Dataset, Example, Untyped
from padertrainer.data import loader_context
from padertrainer.data.module import length


class Share:
    """A view, so that a hook's changes to the list take effect."""

    def __init__(self, batches: Sequence[Example]) -> None:
        self.batches = batches

    def __len__(self) -> int:
        return len(range(_ranks.rank(), len(self.batches), _ranks.world_size()))

    def __iter__(self) -> Iterator[Example]:
        return self.starting_at(0)

    def starting_at(self, count: int) -> Iterator[Example]:
        numbers = range(_ranks.rank(), len(self.batches), _ranks.world_size())
        return map(self.batches.__getitem__, numbers[count:])


class SamplerShare:
    """All ranks draw the same order from `sampler`, and take its entries in turn."""

    def __init__(self, sampler: Untyped) -> None:
        self.sampler, self.epoch = sampler, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        for sampler in (self.sampler, getattr(self.sampler, 'sampler', None)):
            if hasattr(sampler, 'set_epoch'):
                return sampler.set_epoch(epoch)  # type: ignore[union-attr]

    def __len__(self) -> int:
        return len(range(_ranks.rank(), len(self.sampler), _ranks.world_size()))

    def whole_order(self) -> Iterator[Untyped]:
        seed = np.random.SeedSequence([loader_context.current().seed or 0, self.epoch])
        with _random.preserved():
            _random.set_state(_random.seeded_state(int(seed.generate_state(1)[0])))
            entries = iter(self.sampler)
            # A sampler without a length may be endless.
            first = list(itertools.islice(entries, None if length(self.sampler) else 1))
        return itertools.chain(first, entries)

    def __iter__(self) -> Iterator[Untyped]:
        return itertools.islice(self.whole_order(), _ranks.rank(), None, _ranks.world_size())


def sampler_of(loader: Dataset) -> Untyped:
    """Return the sampler that gives a DataLoader one entry for each batch."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def with_sampler(loader: Dataset, sampler: Untyped) -> Dataset:
    """Return a copy of a DataLoader with another `sampler_of`."""
    twin = object.__new__(type(loader))
    name = 'sampler' if loader.batch_sampler is None else 'batch_sampler'
    vars(twin).update({**vars(loader), '_iterator': None, 'sampler': sampler, name: sampler})
    return twin


def batched_like(loader: Dataset, sampler: Untyped) -> Untyped:
    if loader.batch_sampler is None:
        return sampler
    return BatchSampler(sampler, loader.batch_sampler.batch_size, loader.batch_sampler.drop_last)
