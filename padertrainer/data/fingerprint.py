"""Telling whether two scripts or two ranks have the same dataset, from a few of its items.

The batch size, random augmentation, and the last bits of features must make no difference.
"""

import contextlib
import itertools
import math
import numbers
import zlib
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch.utils import data

from padertrainer import _random
from padertrainer._nested import leaves
from padertrainer._types import Checkpoint, Dataset, UserValue
from padertrainer.data import pipelines, workers
from padertrainer.data.loader import Loader
from padertrainer.data.loading import Batches, Epoch, Source
from padertrainer.data.module import length
from padertrainer.data.position.digest import digest
from padertrainer.data.position.history import History
from padertrainer.data.position.search import LISTS, is_hub_data, reachable
from padertrainer.data.position.skipping import is_lazy_dataset
from padertrainer.data.tar_shards import TarShards
from padertrainer.utils import to_numpy

_MOST_FROM_A_LIST, _MOST_THROUGH_A_FILTER, _MOST_LEAVES, _MOST_VALUES = 500, 12, 32, 4096
_Collate = Callable[[list[UserValue]], UserValue] | None
#: For an integer or a text its checksum, and for real numbers the sum of their magnitudes.
_Values = dict[str, int | float]


def _values(item: UserValue) -> _Values:
    values: _Values = {}
    for path, leaf in itertools.islice(leaves(item), _MOST_LEAVES):
        if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and not leaf.is_meta:
            leaf = to_numpy(leaf.flatten()[:: max(leaf.numel() // _MOST_VALUES, 1)], detach=True)
        elif isinstance(leaf, np.ndarray):
            leaf = leaf.flat[:: max(leaf.size // _MOST_VALUES, 1)]
        elif not isinstance(leaf, (numbers.Number, np.generic)):
            continue  # such as a path, which differs between machines
        if (array := np.asarray(leaf)).dtype.kind in 'fc':
            values[path] = float(np.abs(array[np.isfinite(array)]).sum(dtype=np.float64))
        elif array.dtype.kind in 'biu':
            values[path] = zlib.crc32(array.astype(np.int64).tobytes())
    texts = [x.rpartition('/')[2] for _, x in leaves(item) if isinstance(x, str)][:_MOST_LEAVES]
    return {**values, 'texts': zlib.crc32(repr(texts).encode(errors='replace'))}


def _agree(a: float, b: float) -> bool:
    return a == b if isinstance(a, int) else math.isclose(a, b, rel_tol=1e-4)


class _Sample:
    """Its one entry has those values of the items at `indices` that two loads agree on.

    For a pipeline, an index is a slice of its sources.
    """

    def __init__(self, items: Dataset, indices: Sequence[UserValue], collate: _Collate) -> None:
        self._items, self._indices, self._collate = items, indices, collate

    def _load(self, index: UserValue, generators: list[UserValue]) -> _Values:
        _random.set_state(_random.seeded_state(0))
        for generator in generators:
            _random.seed_generator(generator, 0)
        values: _Values = {}
        with contextlib.suppress(Exception):  # its real use reports that
            if isinstance(index, slice):
                passed = [_values(x) for x in pipelines.part_of(self._items, index)]
                return {'passed': len(passed), **_sums(passed)}
            values.update(_values(item := self._items[index]))
            if self._collate is not None:  # it may be the one that loads the files
                values.update({f' batch{k}': x for k, x in _values(self._collate([item])).items()})
        return values

    def __getitem__(self, _: int) -> _Values:
        parts = [*reachable(self._items).values(), *reachable(self._collate).values()]
        found, generators = {}, list(filter(_random.is_generator, parts))
        for place, index in enumerate(self._indices):
            first, second = self._load(index, generators), self._load(index, generators)
            found.update({f'{place}{k}': x for k, x in first.items() if second.get(k) == x})
        return found


def _in_a_worker(sample: _Sample, processes: int) -> _Values:
    batches = Batches(Source(sample, None, forgives=False), Epoch([[0]], ''))
    (loaded,) = workers.load(batches, [0], processes, needs_new=workers.forks())
    return loaded.batch


def _sums(entries: Iterable[_Values]) -> _Values:
    """Sums, so that the order does not matter."""
    total: _Values = {}
    for entry in entries:
        for path, value in entry.items():
            total[path] = total.get(path, 0) + value
    return {**total, 'paths': zlib.crc32(repr(sorted(total)).encode(errors='replace'))}


def _items_of(source: Dataset) -> tuple[Dataset, _Collate, int]:
    """Return what `source` takes its items from, the user's `collate_fn`, and its workers."""
    if isinstance(source, Loader):
        items, collate, processes = source.items, source.collate_fn, source.workers
    elif isinstance(source, data.DataLoader):
        items, processes = source.dataset, source.num_workers
        collate = source.collate_fn if source.batch_sampler is not None else None
    else:
        return pipelines.item_by_item(source) if is_lazy_dataset(source) else source, None, 0
    return items, None if collate is data.default_collate else collate, processes


def _of_the_sampler(source: Dataset) -> _Values:
    """Return which items a DataLoader's sampler chooses, if it simply lists them."""
    sampler = source.sampler if isinstance(source, data.DataLoader) else None
    chosen = sampler.indices if isinstance(sampler, data.SubsetRandomSampler) else sampler
    is_listed = isinstance(chosen, (list, tuple, range, np.ndarray, torch.Tensor))
    return {'chosen': digest(np.sort(np.asarray(chosen))) if is_listed else 0}


def indices_in(items: Dataset) -> tuple[Dataset, np.ndarray] | None:
    """If `items` is a subset, return the whole dataset and the subset's indices in it."""
    if isinstance(items, data.Subset):
        whole, indices = items.dataset, np.asarray(items.indices)
    elif type(items).__name__ == 'SliceDataset' and is_lazy_dataset(items):
        whole, indices = items.input_dataset, np.asarray(items.slice)
    else:
        return None
    if indices.dtype.kind not in 'iu':
        return None
    inner = indices_in(whole)
    return (whole, indices) if inner is None else (inner[0], inner[1][indices])


def fingerprint(source: Dataset, in_order: bool = False) -> Checkpoint | None:
    """Return None for a stream, which cannot be looked at without a trace.

    With `in_order`, the same items in another order count as other data.
    """
    items, collate, processes = _items_of(source)
    chosen = _choose(items, items is source, in_order)
    if chosen is None:
        return None
    count, indices, values = chosen
    if collate is not None or type(items) not in (*LISTS, range):
        sample, history = _Sample(items, indices, collate), History(source)
        before = history.capture()
        with _random.preserved():
            # A file that the dataset opens here would later be shared by all forked workers.
            values.update(_in_a_worker(sample, processes) if processes else sample[0])
        history.restore(before)
    return {'items': count, 'values': {**values, **_of_the_sampler(source)}}


def _choose(
    items: Dataset, is_the_source: bool, in_order: bool
) -> tuple[int, list[UserValue], _Values] | None:
    """Return the number of items, the indices of those to load, and what is known without that."""
    if type(items) in (*LISTS, range):
        some = range(0, len(items), math.ceil(len(items) / _MOST_FROM_A_LIST) or 1)
        entries = {index: _values(items[index]) for index in some}
        order = list(some) if in_order else sorted(some, key=lambda index: repr(entries[index]))
        places = {f'{i} {k}': x for i in _ends(some) * in_order for k, x in entries[i].items()}
        return len(items), _ends(order), {**_sums(entries.values()), **places}
    if is_lazy_dataset(items) and not items.indexable:
        try:
            sources = pipelines.sources_of(items)
        except TypeError:
            return None
        count = sum(map(len, sources))
        return count, [slice(0, None, math.ceil(count / _MOST_THROUGH_A_FILTER) or 1)], {}
    is_stream = isinstance(items, data.IterableDataset)
    if is_the_source and hasattr(items, '__iter__'):  # it may shuffle or batch
        is_known = isinstance(items, (np.ndarray, torch.Tensor, TarShards)) or is_hub_data(items)
        is_stream |= not (is_known or is_lazy_dataset(items))
    if is_stream or not hasattr(items, '__getitem__') or not (count := length(items) or 0):
        return None
    for part in reachable(items).values():
        if (subset := indices_in(part)) and len(indices := subset[1]) == count:
            by_index = np.arange(count) if in_order else np.argsort(indices)
            checksum = zlib.crc32(indices[by_index].astype(np.int64).tobytes())
            return count, list(map(int, _ends(by_index))), {'indices': checksum}
    return count, _ends(range(count)), {}


def _ends(indices: UserValue) -> list[int]:
    """Return the first, the middle and the last."""
    count = len(indices)
    return [indices[place] for place in sorted({0, count // 2, count - 1})] if count else []


def differ(a: Checkpoint | None, b: Checkpoint | None) -> bool:
    if a is None or b is None:
        return (a is None) != (b is None)
    shared = a['values'].keys() & b['values'].keys()
    return a['items'] != b['items'] or not all(
        _agree(a['values'][k], b['values'][k]) for k in shared
    )
