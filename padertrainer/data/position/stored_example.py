"""Whether a checkpoint can hold a batch."""

import collections
import datetime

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
