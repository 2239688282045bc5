"""Giving the outputs of `predict` the order of the dataset."""

import collections
import itertools
from collections.abc import Iterable, Iterator

from torch.utils import data

from padertrainer import _console
from padertrainer._types import Dataset, Example, Output
from padertrainer.data import shares
from padertrainer.data.loader import Loader
from padertrainer.data.loading import Loaded, Pass
from padertrainer.train.signals.workers import loads_data


def is_loader(dataset: Dataset) -> bool:
    """A subclass with its own `__iter__` may give other batches than its plan has."""
    return getattr(type(dataset), '__iter__', None) is Loader.__iter__


def unshuffled(dataset: Dataset) -> Dataset:
    if isinstance(dataset, Loader):
        return dataset.unshuffled()
    sampler = dataset.sampler if isinstance(dataset, data.DataLoader) else None
    if type(sampler) is not data.RandomSampler or len(sampler) != len(dataset.dataset):
        return dataset
    return shares.with_sampler(dataset, shares.batched_like(dataset, range(len(sampler))))


def is_in_order(loader: Loader) -> bool:
    items = itertools.chain.from_iterable(loader.plan())
    return all(a < b for a, b in itertools.pairwise(items))


def by_item(output: Output, loaded: Loaded, needs_items: bool) -> list[Output] | None:
    """Return an entry for each item of the plan's batch, or None if the output has no such parts.

    An item that was left out gets None.
    """
    count = sum(loaded.is_there)
    if isinstance(output, list) and len(output) == count:
        entries = iter(output)
        return [next(entries) if is_there else None for is_there in loaded.is_there]
    if needs_items and len(loaded.indices) > 1:
        raise ValueError(
            f'The model returned a {type(output).__name__} that is no list of {count} outputs, but '
            "the Loader batches by length or mixes, so predict cannot restore the dataset's order. "
            'Return a list with one entry for each item, or use a Loader without lengths.'
        )
    return None


class Order:
    """Collects the outputs that `predict` returns, one for each of this rank's batches."""

    def __init__(self, dataset: Dataset, keeps: bool) -> None:
        self._dataset, self._keeps = dataset, keeps
        self._must_sort = keeps and is_loader(dataset) and not is_in_order(dataset)
        self._waiting: collections.deque[Loaded] = collections.deque()
        #: Each batch's output, its indices, and whether the output is a list with one for each.
        self._done: list[tuple[Output, list[int], bool]] = []

    def batches(self) -> Iterable[Example]:
        return self._of_the_loader() if is_loader(self._dataset) else self._dataset

    @loads_data
    def _of_the_loader(self) -> Iterator[Example]:
        batches = iter(self._dataset)
        assert isinstance(batches, Pass)
        for loaded in batches.with_empty_batches():
            self._waiting.append(loaded._replace(batch=None))
            if any(loaded.is_there):
                yield loaded.batch
        if batches.left_out:
            _console.say(f'predict has left out {batches.left_out} items.')

    def _add_empty_batches(self) -> None:
        while self._waiting and not any(self._waiting[0].is_there):
            indices = self._waiting.popleft().indices
            self._done.append(([None] * len(indices), indices, True))

    def add(self, output: Output) -> None:
        self._add_empty_batches()
        loaded = self._waiting.popleft() if self._waiting else None
        if not self._keeps:
            return self._done.clear()
        entries = by_item(output, loaded, self._must_sort) if loaded else None
        indices = loaded.indices if loaded else []
        self._done.append((output if entries is None else entries, indices, entries is not None))

    def outputs(self) -> list[Output]:
        self._add_empty_batches()
        done = self._done if self._keeps else []
        if not all(has_items for *_, has_items in done):  # an empty batch has no such output
            done = [x for x in done if not (x[2] and all(entry is None for entry in x[0]))]
            done = sorted(done, key=lambda x: x[1]) if self._must_sort else done
        elif self._must_sort:
            pairs = [pair for x in done for pair in zip(x[1], x[0], strict=True)]
            entries = (entry for _, entry in sorted(pairs, key=lambda pair: pair[0]))
            return [list(itertools.islice(entries, len(x[1]))) for x in done]
        return [output for output, *_ in done]
