"""A checksum of a batch that is the same in every process."""

import numbers
import zlib
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from padertrainer._nested import leaves
from padertrainer.utils import to_numpy


def digest(example: Any) -> int:
    """Return a checksum of the tensors, arrays, numbers, strings and paths in `example`.

    Any other object contributes only its type's name and the arrays in its attributes, because its
    repr may contain a memory address.
    """
    total = 0
    for path, leaf in leaves(example):
        if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and not leaf.is_meta:
            leaf = to_numpy(leaf, detach=True)
        if isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
            content = leaf.tobytes()
        elif isinstance(leaf, (str, bytes, numbers.Number, np.generic, PurePath)):
            content = repr(leaf).encode()
        else:
            inner = leaves(getattr(leaf, '__dict__', {}))
            arrays = [x for _, x in inner if isinstance(x, (np.ndarray, torch.Tensor))]
            content = f'{type(leaf).__name__} {arrays and digest(arrays)}'.encode()
        # Add the checksums up, so that the order of a dict's keys does not matter.
        total += zlib.crc32(content, zlib.crc32(path.encode()))
    return total % 2**32
