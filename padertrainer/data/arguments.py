"""Checks of the arguments of a Loader and a mixture."""

import collections
import itertools
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch.utils import data

from padertrainer._checks import positive
from padertrainer._types import Dataset, UserValue
from padertrainer.data.module import length


def checked_length(dataset: Dataset, argument: str = 'dataset') -> int:
    name = type(dataset).__name__
    if getattr(dataset, 'indexable', True) is False:
        raise TypeError(
            f'{argument}, a lazy_dataset {name}, has no indices. Leave out its stages that '
            'shuffle, filter lazily, batch by length or prefetch. The Loader shuffles, batches and '
            'loads ahead itself.'
        )
    total = None if isinstance(dataset, (str, bytes, data.IterableDataset)) else length(dataset)
    if total is None or not hasattr(dataset, '__getitem__'):
        raise TypeError(
            f'{argument}, a {name}, needs a length and integer indices. Give a list or a map-style '
            'Dataset. A stream or a DataLoader goes to the trainer directly, without a Loader.'
        )
    if isinstance(dataset, dict) and 0 not in dataset:
        raise TypeError(
            f'{argument}, a {name}, has keys such as {list(dataset)[:3]}, not indices. Give one of '
            'its values, or list(dataset.values()).'
        )
    if not total:
        raise ValueError(f'{argument}, a {name}, is empty. Check its paths and filters.')
    return total


def check_batching(
    size: int | None, collate_fn: object, has_lengths: bool, limit: float | None, drop_last: bool
) -> None:
    if collate_fn is not None and not callable(collate_fn):
        raise TypeError(f'collate_fn={collate_fn!r} is not callable. Give a function of a list.')
    if limit is not None:
        positive('max_padded_length', limit)
    if limit is not None and not has_lengths:
        raise ValueError(f'max_padded_length={limit!r} needs lengths. Give one for each item.')
    if has_lengths and limit is None and size is None:
        raise ValueError(
            'lengths is given, but nothing limits the size of a batch. Add max_padded_length or '
            'batch_size.'
        )
    if collate_fn is not None and size is None and not has_lengths:
        raise ValueError('collate_fn is given, but the Loader yields single items. Add batch_size.')
    if drop_last and (size is None or limit is not None):
        raise ValueError(
            'drop_last=True needs batches of one size. Give batch_size without max_padded_length.'
        )


def check_names(argument: str, given: object, datasets: Mapping[str, Dataset]) -> None:
    if not isinstance(given, Mapping) or set(given) != set(datasets):
        has = f'has the keys {list(given)[:9]}' if isinstance(given, Mapping) else 'is no dict'
        raise ValueError(
            f'{argument} {has}. Give a dict with one entry for each of the datasets '
            f'{list(datasets)}.'
        )


def _keys_in(
    lengths: Mapping[UserValue, float], dataset: Dataset, argument: str
) -> list[UserValue]:
    """Return the keys of the dataset's items, once it is sure that `lengths` has each of them."""
    some = list(itertools.islice(lengths, 3))
    remedy = 'Give a list of the lengths, in the order of the items.'
    try:
        keys = list(dataset.keys())
    except (AttributeError, NotImplementedError, AssertionError) as error:  # lazy_dataset asserts
        raise TypeError(
            f'{argument}, a {type(lengths).__name__}, is not valid: it has keys such as {some}, '
            f'but the dataset, a {type(dataset).__name__}, has no keys() that name its items. '
            + remedy
        ) from error
    if len(set(keys)) < len(keys):
        [(key, count)] = collections.Counter(keys).most_common(1)
        raise ValueError(f'{argument} is by key, but {count} items have the key {key!r}. {remedy}')
    if missing := [key for key in keys if key not in lengths]:
        raise ValueError(
            f"{argument} lacks {len(missing)} of the dataset's {len(keys)} keys, such as "
            f'{missing[:3]}. It has keys such as {some}. Give a length for each of dataset.keys().'
        )
    return keys


def checked_lengths(
    lengths: UserValue, dataset: Dataset, limit: float | None, argument: str = 'lengths'
) -> np.ndarray:
    """Return the lengths in the items' order. A mapping may give them by index or by key."""
    total = len(dataset)
    remedy = f'Give a number for each of the {total} items, such as [len(x) for x in dataset].'
    names: Sequence[UserValue] = range(total)
    is_by_key = isinstance(lengths, Mapping) and 0 not in lengths
    if is_by_key:
        names = _keys_in(lengths, dataset, argument)
    try:
        if isinstance(lengths, Mapping):
            lengths = [lengths[name] for name in (names if is_by_key else range(len(lengths)))]
        elif isinstance(lengths, torch.Tensor):
            lengths = lengths.tolist()
        values = np.array(lengths if isinstance(lengths, np.ndarray) else list(lengths), np.float64)
    except (TypeError, ValueError, KeyError) as error:
        kind = type(lengths).__name__
        raise TypeError(f'{argument}, a {kind}, is not valid. {remedy}') from error
    if values.shape != (total,):
        raise ValueError(f'{argument} has the shape {values.shape}. {remedy}')
    if len(bad := np.flatnonzero(~np.isfinite(values) | (values < 0))):
        raise ValueError(f'{argument}[{names[bad[0]]!r}] is {values[bad[0]]:g}. Give numbers >= 0.')
    if limit is not None and len(long := np.flatnonzero(values > limit)):
        worst, where = int(values.argmax()), '' if argument == 'lengths' else f' in {argument}'
        raise ValueError(
            f'Item {names[worst]!r} has the length {values[worst]:.10g}{where}, above '
            f'max_padded_length={limit!r} (items above it: {len(long)}). Raise the limit, or cut '
            'or remove such items.'
        )
    return values
