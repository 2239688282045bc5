"""Conversions that models and recipes need everywhere."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from padertrainer.compat import forwarding

__all__ = ['to_list', 'to_numpy']


def to_numpy(array: Any, detach: bool = False, copy: bool = False) -> np.ndarray:
    """Return `array`, from any device, as a NumPy array.

    Without `copy` the result may share memory with `array` and is read-only.
    bfloat16, which NumPy lacks, becomes float32.
    """
    if isinstance(array, torch.Tensor):
        if array.requires_grad and not detach and torch.is_grad_enabled():
            raise RuntimeError(
                'to_numpy got a tensor that requires grad. Pass detach=True, '
                'or compute it under torch.no_grad().'
            )
        array = array.detach().cpu().resolve_conj().resolve_neg()
        array = (array.float() if array.dtype == torch.bfloat16 else array).numpy()
    if copy:
        return np.array(array)
    view = np.asarray(array).view()
    view.flags.writeable = False
    return view


def to_list(x: Any, length: int | None = None) -> Sequence[Any]:
    """Return `x` as a sequence; a single value, string or mapping is repeated `length` times."""
    if isinstance(x, (str, Mapping)) or not isinstance(x, Iterable):
        return [x] * (1 if length is None else length)
    items = x if isinstance(x, Sequence) else list(x)
    if length is not None and len(items) != length:
        raise ValueError(f'x={items!r} has {len(items)} items. Give one value or {length}.')
    return items


def __getattr__(name: str) -> Any:
    return forwarding.attribute(__name__, name)
