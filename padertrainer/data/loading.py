"""Loading the batches of a Loader's plan, without the items that are left out."""

import hashlib
import random
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch.utils import data

from padertrainer import _console, _ranks
from padertrainer._types import Dataset, Example, UserValue


class Loaded(NamedTuple):
    """A batch, and what has become of its items."""

    batch: Example
    #: The indices that the plan has for it, and for each whether the batch has that item.
    indices: list[int]
    is_there: list[bool]
    #: By index, the error of each item whose loading has failed.
    errors: dict[int, str]


def _is_a(error: Exception, name: str) -> bool:
    """By name, since lazy_dataset and padertorch may not be installed."""
    return any(kind.__name__ == name for kind in type(error).__mro__)


class Source(NamedTuple):
    dataset: Dataset
    collate: Callable[..., Example] | None
    #: Whether an item whose loading raises is left out.
    forgives: bool


class Epoch(NamedTuple):
    plan: Sequence[list[int]]
    #: With the number of a batch, this seeds its loading.
    key: str


class Batches(data.Dataset):
    """The batches of one epoch, by their number. Loading one seeds the global generators."""

    def __init__(self, source: Source, epoch: Epoch) -> None:
        self.source, self.epoch = source, epoch

    def _seed(self, number: int) -> None:
        # Python and NumPy use one algorithm, so equal seeds would give them equal numbers.
        digest = hashlib.blake2b(f'{self.epoch.key} {number}'.encode(), digest_size=24).digest()
        for_python, for_torch, *for_numpy = struct.unpack('<QQII', digest)
        random.seed(for_python)
        np.random.seed(for_numpy)
        torch.default_generator.manual_seed(for_torch)

    def __getitem__(self, number: int) -> Loaded:
        indices, errors, collate = self.epoch.plan[number], dict[int, str](), self.source.collate
        try:
            items = self._all_at_once(number, indices)
            if items is None:
                self._seed(number)
                items = [self._item(index, errors) for index in indices]
            elif collate and not (type(items) is list and len(items) == len(indices)):
                return Loaded(collate(items), indices, [True] * len(indices), errors)
            is_there = [item is not None for item in items]
            if not (items := [item for item in items if item is not None]):
                return Loaded(None, indices, is_there, errors)
            batch = items[0] if collate is None else collate(items)
        except StopIteration as error:  # it would silently end the epoch
            raise RuntimeError(
                f'Loading the items {indices} raised StopIteration. Look for a next() on an '
                'exhausted iterator in the dataset or in collate_fn.'
            ) from error
        return Loaded(batch, indices, is_there, errors)

    def _all_at_once(self, number: int, indices: list[int]) -> UserValue:
        """Return what `__getitems__` gives, which may be a finished batch, or else None."""
        if self.source.collate is None or not getattr(self.source.dataset, '__getitems__', None):
            return None
        self._seed(number)
        try:
            return self.source.dataset.__getitems__(indices)
        except Exception:  # loading them one by one shows which item is at fault
            return None

    def _item(self, index: int, errors: dict[int, str]) -> UserValue:
        try:
            return self.source.dataset[index]
        except Exception as error:
            if _is_a(error, 'FilterException'):
                return None
            if _is_a(error, 'StopTraining'):
                raise
            notes = vars(error).setdefault('__notes__', [])  # Python 3.10 has no `add_note`
            if self.source.forgives:
                errors[index] = ' '.join([f'{type(error).__name__}: {error}', *notes])[:1000]
                return None
            notes.append(
                f'Loading item {index} of the dataset has failed. To leave out up to n such items '
                'in an epoch, pass max_bad_items=n to the Loader.'
            )
            raise


class Pass(Iterator[Example]):
    """One iteration over a Loader. It passes over the batches that have no item left."""

    def __init__(self, loaded: Iterator[Loaded], max_bad_items: int) -> None:
        self._loaded, self._limit = loaded, max_bad_items
        #: The number of items in the batch that was returned last.
        self.items = 0
        self.empty_batches = self.left_out = 0
        self.bad_items: set[int] = set()

    def with_empty_batches(self) -> Iterator[Loaded]:
        return map(self._counted, self._loaded)

    def __next__(self) -> Example:
        for loaded in self.with_empty_batches():
            if self.items:
                return loaded.batch
        raise StopIteration

    def _counted(self, loaded: Loaded) -> Loaded:
        self.items = sum(loaded.is_there)
        self.left_out += len(loaded.indices) - self.items
        self.empty_batches += not self.items
        for index, error in loaded.errors.items():
            if len(self.bad_items | {index}) > self._limit:
                raise RuntimeError(
                    f'Loading item {index} of the dataset has failed with {error}\nThat is one '
                    f'more than max_bad_items={self._limit} in this epoch, after the items '
                    f'{sorted(self.bad_items)[:20]}. Mend or remove them, or raise the limit.'
                )
            (_console.log if _ranks.rank() else _console.say)(f'Item {index} is left out: {error}')
            self.bad_items.add(index)
        return loaded
