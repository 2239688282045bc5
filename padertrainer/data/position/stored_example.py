"""Whether a checkpoint can hold an example, and the repair of examples in older checkpoints."""

import collections
import copy
import datetime
import enum

import numpy as np
import torch

from padertrainer._types import Example
from padertrainer.checkpoint.encoding import decode, encode


def can_store(example: Example) -> bool:
    """Return whether `example` would come back from a checkpoint with all types and attributes."""
    try:
        return _has_same_types(example, decode(encode(example)))
    except Exception:  # The user's classes may raise anything, for example from `__getattr__`.
        return False


def _has_same_types(value: Example, loaded: Example) -> bool:
    if type(value) is not type(loaded):
        return False
    if isinstance(value, torch.Tensor):  # `torch.load` refuses subclasses.
        return type(value) is torch.Tensor and not (value.requires_grad or vars(value))
    if value is loaded:
        return True
    if isinstance(value, np.ndarray):
        return value.dtype == loaded.dtype and (
            not value.dtype.hasobject or _has_same_types(value.tolist(), loaded.tolist())
        )
    if isinstance(value, datetime.datetime):
        return type(value.tzinfo) is type(loaded.tzinfo)
    if isinstance(value, (set, frozenset)):
        return collections.Counter(map(type, value)) == collections.Counter(map(type, loaded))
    parts, loaded_parts = _parts(value), _parts(loaded)
    return len(parts) == len(loaded_parts) and all(map(_has_same_types, parts, loaded_parts))


def _parts(value: Example) -> list[Example]:
    """Return the attributes of `value`, and its keys and items if it is a container."""
    parts = list(getattr(value, '__dict__', {}).values())
    if isinstance(value, (dict, list, tuple, collections.deque)):
        parts += value
    if isinstance(value, dict):
        parts += value.values()
    return parts


def with_types_of(template: Example, stored: Example, guessed: list[str]) -> Example:
    """Return the values of `stored` in the types of `template`, an example of the same source.

    Older checkpoints hold a dict subclass as a dict, and some NumPy scalars as Python's. They
    lack the attributes of such a subclass. These are copied from `template`, and their names
    are appended to `guessed`.
    """
    if isinstance(template, np.generic) and type(stored) is type(template.item()):
        return type(template)(stored)
    if isinstance(template, dict) and isinstance(stored, dict):
        items = {key: with_types_of(template.get(key), x, guessed) for key, x in stored.items()}
        result = copy.copy(template)
        result.clear()
        for key, item in items.items():
            result[key] = item
        attributes = getattr(result, '__dict__', {})
        attributes.update({key: items[key] for key in attributes.keys() & items.keys()})
        guessed += [name for name in attributes if name not in items]
        return result
    if type(template) is type(stored) and isinstance(stored, (list, tuple)) and template:
        # Batches differ in length, so the template's last item stands for any further ones.
        last = len(template) - 1
        parts = [with_types_of(template[min(i, last)], x, guessed) for i, x in enumerate(stored)]
        return parts if isinstance(stored, list) else tuple.__new__(type(stored), parts)
    if type(template) is type(stored) and getattr(stored, '__dict__', None):
        if isinstance(stored, enum.Enum):
            return stored
        stored = copy.copy(stored)
        stored.__dict__.update(with_types_of(vars(template), vars(stored), guessed))
    return stored
