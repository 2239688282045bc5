"""Telling whether two scripts or two ranks have the same dataset, from a few of its items.

The batch size, random augmentation, and the last bits of features must make no difference.
"""

import itertools
import math
import numbers
import zlib
from collections.abc import Sequence

import numpy as np
import torch
from torch.utils import data

from padertrainer import _random
from padertrainer._nested import leaves
from padertrainer._types import Checkpoint, Dataset, UserValue
from padertrainer.data import workers
from padertrainer.data.loader import Loader
from padertrainer.data.loading import Batches, Epoch, Source
from padertrainer.data.module import length
from padertrainer.data.position.history import History
from padertrainer.data.position.search import LISTS, is_hub_data
from padertrainer.data.position.skipping import is_lazy_dataset
from padertrainer.data.tar_shards import TarShards
from padertrainer.utils import to_numpy

_MOST_FROM_A_LIST, _MOST_LEAVES, _MOST_VALUES = 500, 32, 4096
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
    """A dataset of one entry: those values of the items at `indices` that two loads agree on."""

    def __init__(self, items: Dataset, indices: Sequence[UserValue]) -> None:
        self._items, self._indices = items, indices

    def _load(self, index: UserValue) -> _Values:
        _random.set_state(_random.seeded_state(0))
        try:
            return _values(self._items[index])
        except Exception:  # its real use reports that
            return {}

    def __getitem__(self, _: int) -> _Values:
        found = {}
        for place, index in enumerate(self._indices):
            first, second = self._load(index), self._load(index)
            found.update({f'{place}{k}': x for k, x in first.items() if second.get(k) == x})
        return found


def _in_a_worker(sample: _Sample, processes: int) -> _Values:
    batches = Batches(Source(sample, None, forgives=False), Epoch([[0]], ''))
    (loaded,) = workers.load(batches, [0], processes, needs_new=workers.forks())
    return loaded.batch


def _of_a_list(batches: Sequence[UserValue]) -> _Values:
    """Sums, so that the order does not matter."""
    total: _Values = {}
    for batch in batches[:: math.ceil(len(batches) / _MOST_FROM_A_LIST) or 1]:
        for path, value in _values(batch).items():
            total[path] = total.get(path, 0) + value
    return {**total, 'paths': zlib.crc32(repr(sorted(total)).encode(errors='replace'))}


def _items_of(source: Dataset) -> tuple[Dataset, int]:
    """Return what `source` takes its items from, and the number of processes that load them."""
    if isinstance(source, Loader):
        return source.items, source.workers
    if isinstance(source, data.DataLoader):
        return source.dataset, source.num_workers
    while is_lazy_dataset(source) and hasattr(source, 'input_dataset'):
        if source.indexable and type(source).__name__ != 'BatchDataset':
            break
        source = source.input_dataset
    return source, 0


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
    items, processes = _items_of(source)
    if type(items) in (*LISTS, range):
        ends = [items[0], items[len(items) // 2], items[-1]] if in_order and items else []
        ordered = {f'{i} {k}': x for i, end in enumerate(ends) for k, x in _values(end).items()}
        return {'items': len(items), 'values': {**_of_a_list(items), **ordered}}
    is_stream = isinstance(items, data.IterableDataset) or not getattr(items, 'indexable', True)
    if items is source and hasattr(source, '__iter__'):  # it may shuffle or batch
        is_known = isinstance(source, (np.ndarray, torch.Tensor, TarShards)) or is_hub_data(source)
        is_stream |= not (is_known or is_lazy_dataset(source))
    if is_stream or not hasattr(items, '__getitem__') or not (count := length(items)):
        return None
    history, order, values = History(items), np.arange(count), _Values()
    for part in history.parts():
        if (subset := indices_in(part)) and len(indices := subset[1]) == count:
            order = order if in_order else np.argsort(indices)
            values['indices'] = zlib.crc32(indices[order].astype(np.int64).tobytes())
            break
    sample = _Sample(items, order[sorted({0, count // 2, count - 1})].tolist())
    before = history.capture()
    with _random.preserved():
        # A file that the dataset opens here would later be shared by all forked workers.
        found = _in_a_worker(sample, processes) if processes else sample[0]
    history.restore(before)
    return {'items': count, 'values': {**values, **found}}


def differ(a: Checkpoint | None, b: Checkpoint | None) -> bool:
    if a is None or b is None:
        return (a is None) != (b is None)
    shared = a['values'].keys() & b['values'].keys()
    return a['items'] != b['items'] or not all(
        _agree(a['values'][k], b['values'][k]) for k in shared
    )
