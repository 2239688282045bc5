"""What it takes to open the checkpoints that padertorch has written."""

import collections
from pathlib import PosixPath

import numpy as np

from padertrainer._types import Untyped


def safe_globals() -> list[Untyped]:
    """Return the classes that are safe to load from such a file, under NumPy 1's and 2's names."""
    builders: list[Untyped] = [np.float64().__reduce__()[0], np.empty(0).__reduce__()[0]]
    renamed = [
        (builder, f'numpy.{core}.multiarray.{builder.__name__}')
        for builder in builders
        for core in ('core', '_core')
    ]
    dtypes = {type(np.dtype(code)) for code in '?bhilqBHILQefdFDU'}
    containers = [collections.defaultdict, list, dict, int, float, PosixPath]
    return [*renamed, *dtypes, *containers, np.dtype, np.ndarray]
