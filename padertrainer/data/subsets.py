"""Parts of a dataset."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, Subset

from padertrainer import _ranks
from padertrainer._checks import whole
from padertrainer.data import pipelines
from padertrainer.data.loader import Loader
from padertrainer.data.module import DataModule, check_iterable, length
from padertrainer.data.position.search import Part, reachable
from padertrainer.data.position.skipping import is_lazy_dataset


class _Slice(IterableDataset):
    def __init__(self, dataset: Any, part: slice, freeze: bool = False) -> None:
        self.dataset, self.part, self.freeze = dataset, part, freeze
        self._frozen: list[Any] | None = None  # `History` saves these batches in checkpoints.

    def __iter__(self) -> Iterator[Any]:
        if self._frozen is None:
            part = self.part
            examples = itertools.islice(self.dataset, part.start, part.stop, part.step)
            if not self.freeze:
                return examples
            self._frozen = list(examples)
        return iter(self._frozen)

    def __len__(self) -> int:
        total = length(self.dataset)
        if total is None:
            raise TypeError('The underlying dataset has no length.')
        return len(range(total)[self.part])


def _check(dataset: Any) -> None:
    check_iterable('dataset', dataset)
    if isinstance(dataset, DataModule):
        raise TypeError('dataset is a DataModule. Call this within its train_dataset() instead.')


def take(dataset: Any, n: int, *, freeze: bool = False) -> Any:
    """Return a dataset with the first `n` batches of each epoch of `dataset`.

    With `freeze`, the batches are loaded once and every epoch repeats them.
    """
    _check(dataset)
    return _Slice(dataset, slice(whole('n', n, 1)), freeze)


def shard(dataset: Any) -> Any:
    """Return this rank's part of `dataset`: every item goes to exactly one rank.

    A lazy_dataset pipeline is split before it shuffles, so each rank shuffles its own part. An
    iterable without indices must yield the same order on all ranks.
    """
    _check(dataset)
    if isinstance(dataset, Loader):  # A Loader already gives each rank its own batches.
        return dataset
    if isinstance(dataset, DataLoader) and isinstance(dataset.sampler, RandomSampler):
        raise TypeError(
            'shard got a shuffling DataLoader, whose order differs between ranks. '
            'Write DataLoader(shard(dataset), shuffle=True).'
        )
    if _ranks.world_size() == 1:
        return dataset
    part = slice(_ranks.rank(), None, _ranks.world_size())
    if is_lazy_dataset(dataset):
        return pipelines.part_of(dataset, part)
    if isinstance(dataset, (list, tuple)):
        return Part(dataset[part])
    if isinstance(dataset, (range, np.ndarray)):
        return dataset[part]
    total = length(dataset)
    if isinstance(dataset, IterableDataset) or total is None or not hasattr(dataset, '__getitem__'):
        return _Slice(dataset, part)
    return Subset(dataset, range(total)[part])


def batches_in_turn(dataset: Any) -> Any:
    """Like `shard` for a stream: each rank reads all of it, and keeps every nth batch."""
    return _Slice(dataset, slice(_ranks.rank(), None, _ranks.world_size()))


def is_sharded(source: Any) -> bool:
    """Whether `source` is or holds a result of `shard` that its items need not show."""
    return isinstance(getattr(source, 'dataset', source), Part) or shards_a_stream(source)


def shards_a_stream(source: Any) -> bool:
    return any(isinstance(x, _Slice) and x.part.step for x in reachable(source).values())


class Replicated:
    """What `replicate` returns. The trainer takes `dataset` out of it."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __iter__(self) -> Iterator[Any]:
        return iter(self.dataset)

    def __len__(self) -> int:
        return len(self.dataset)


def replicate(dataset: Any) -> Any:
    """Have each rank read all of `dataset`, which the trainer would else divide among them."""
    _check(dataset)
    if isinstance(dataset, Loader):
        raise TypeError('dataset is a Loader, which always divides. Give a list or a DataLoader.')
    return dataset if _ranks.world_size() == 1 else Replicated(dataset)
