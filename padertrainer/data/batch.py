"""Moving nested batches between NumPy, the host and a device."""

import dataclasses
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from padertrainer._nested import map_nested
from padertrainer.utils import to_numpy

__all__ = ['Sorter', 'example_to_device', 'example_to_numpy']

#: A trainer on the CPU passes this object as the device, because `is` is faster than `==`.
CPU = torch.device('cpu')
_FOR_MPS = {torch.float64: torch.float32, torch.complex128: torch.complex64}


def example_to_device(example: Any, device: Any = None, memo: dict[int, Any] | None = None) -> Any:
    """Return `example` with its numeric arrays and tensors as tensors on `device`.

    Containers keep their types, an array that occurs twice is moved once, other objects
    are moved if they have a `to` method, and `example` itself is not changed.
    A copy to a GPU goes through pinned memory and does not block. Apple's MPS has no
    float64, so it gets float32, and complex64 for complex128.
    """
    kind = type(example)
    if device is CPU and memo is None and (kind is tuple or kind is dict or kind is list):
        for leaf in example.values() if kind is dict else example:
            if type(leaf) is not Tensor or not leaf.is_cpu:
                break
        else:  # Fast path: all values are CPU tensors already.
            return example if kind is tuple else example.copy()
    if device is not None and type(device) is not torch.device:
        device = torch.device(device)
    moved = {} if memo is None else memo

    def move(leaf: Any) -> Any:
        key = id(leaf)
        if key not in moved:
            moved[key] = _move(leaf, device)
        return moved[key]

    return map_nested(move, example)


def moved_for(model: Any, example: Any, device: Any) -> Any:
    """Move a batch with the model's `example_to_device`, which a plain torch module lacks."""
    return getattr(model, 'example_to_device', example_to_device)(example, device)


def _move(leaf: Any, device: torch.device | None) -> Any:
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in 'biufc':
        shareable = leaf.flags.writeable and leaf.dtype.isnative
        if not shareable or any(step < 0 or step % leaf.itemsize for step in leaf.strides):
            leaf = leaf.astype(leaf.dtype.newbyteorder('='), order='C')
        leaf = torch.from_numpy(leaf)
    if device is None:
        return leaf
    if device.type == 'mps' and isinstance(leaf, (Tensor, PackedSequence)):
        leaf = leaf.to(_FOR_MPS.get(leaf.data.dtype, leaf.data.dtype))
    if isinstance(leaf, torch.Tensor):
        if leaf.device == device:
            return leaf
        if device.type == 'cuda' and leaf.is_cpu and leaf.layout == torch.strided:
            # Copy into a new pinned tensor. `pin_memory` would also pin the gaps of a strided view.
            if not leaf.is_pinned():
                leaf = torch.empty_like(leaf, pin_memory=True).copy_(leaf)
            return leaf.to(device, non_blocking=True)
        return leaf.to(device)
    movable = callable(getattr(leaf, 'to', None)) and not isinstance(leaf, type)
    return leaf.to(device) if movable else leaf


def example_to_numpy(example: Any, detach: bool = False, memo: dict[int, Any] | None = None) -> Any:
    """Return `example` with its tensors as NumPy arrays."""
    converted = {} if memo is None else memo

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor) and id(leaf) not in converted:
            converted[id(leaf)] = to_numpy(leaf, detach=detach)
        return converted.get(id(leaf), leaf)

    return map_nested(convert, example)


@dataclasses.dataclass
class Sorter:
    """Sorts the items of a batch by `key`, a dict key or a function; longest first."""

    key: str | Callable[[Any], Any] = 'num_samples'
    reverse: bool = True

    def __call__(self, examples: Iterable[Any]) -> tuple[Any, ...]:
        key = self.key if callable(self.key) else operator.itemgetter(self.key)
        return tuple(sorted(examples, key=key, reverse=self.reverse))
