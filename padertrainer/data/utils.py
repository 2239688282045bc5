"""Building batches."""

import dataclasses
from typing import Any

import numpy as np

__all__ = ['collate_fn', 'pad_tensor']


def pad_tensor(vec: Any, pad: int, axis: int) -> np.ndarray:
    """Append zeros to `vec` until `axis` has the length `pad`. Real input becomes float64."""
    vec = np.asarray(vec)
    if pad < vec.shape[axis]:
        raise ValueError(f'pad={pad} would cut the array. Give at least {vec.shape[axis]}.')
    widths = [(0, 0)] * vec.ndim
    widths[axis] = (0, pad - vec.shape[axis])
    return np.pad(vec.astype(np.result_type(vec, np.float64)), widths)


def collate_fn(batch: Any) -> Any:
    """Turn a list of nested dicts or dataclasses into one whose leaves are lists."""
    if not isinstance(batch, (list, tuple)) or not batch:
        raise ValueError(f'batch={batch!r} is not valid. Give a list or tuple of items.')
    first = batch[0]
    if isinstance(first, dict):
        rows = batch
    elif dataclasses.is_dataclass(first):
        rows = [{f.name: getattr(row, f.name) for f in dataclasses.fields(row)} for row in batch]
    else:
        return batch
    for row in rows:
        if row.keys() != rows[0].keys():
            raise ValueError(
                f'The items of a batch need the same keys, not {list(rows[0])} and {list(row)}.'
            )
    columns = {key: collate_fn(type(batch)(row[key] for row in rows)) for key in rows[0]}
    kind: Any = type(first)
    return kind(columns) if isinstance(first, dict) else kind(**columns)
