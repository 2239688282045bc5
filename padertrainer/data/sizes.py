"""The number of items in each batch of an evaluation, where the loader tells it."""

import itertools
from collections.abc import Callable, Iterator

from torch.utils import data

from padertrainer import _ranks
from padertrainer._types import Dataset, Example, UserValue
from padertrainer.data import shares
from padertrainer.data.loading import Pass
from padertrainer.data.module import length


class _Counting:
    def __init__(self, collate: Callable[[list[UserValue]], Example]) -> None:
        self._collate = collate

    def __call__(self, items: list[UserValue]) -> tuple[Example, int | None]:
        return self._collate(items), len(items) if isinstance(items, list) else None


class Sized(Iterator[Example]):
    """Iterates over `dataset`. `items` is the size of the last batch, or None if it is unknown."""

    def __init__(self, dataset: Dataset) -> None:
        self._sizes = _sizes_of(dataset)
        is_plain = type(dataset) is data.DataLoader and dataset.batch_sampler is not None
        self._counts = is_plain and self._sizes is None
        if self._counts:
            dataset = shares.with_sampler(dataset, dataset.batch_sampler)
            dataset.collate_fn = _Counting(dataset.collate_fn)
        self._iterator = iter(dataset)
        self.items: int | None = None

    @property
    def left_out(self) -> int:
        return self._iterator.left_out if isinstance(self._iterator, Pass) else 0

    def __next__(self) -> Example:
        batch = next(self._iterator)
        if self._counts:
            batch, self.items = batch
        elif isinstance(self._iterator, Pass):
            self.items = self._iterator.items
        elif self._sizes is not None:
            self.items = next(self._sizes, None)
        return batch


def _sizes_of(loader: Dataset) -> Iterator[int] | None:
    """Where this tells the sizes, the user's own DataLoader is iterated, and keeps its workers."""
    sampler = loader.batch_sampler if isinstance(loader, data.DataLoader) else None
    is_share = isinstance(sampler, shares.SamplerShare)
    whole = sampler.sampler if isinstance(sampler, shares.SamplerShare) else sampler
    if type(whole) is not data.BatchSampler or not (total := length(whole.sampler)):
        return None
    sizes = (min(whole.batch_size, total - x) for x in range(0, total, whole.batch_size))
    return itertools.islice(sizes, _ranks.rank(), None, _ranks.world_size()) if is_share else sizes
