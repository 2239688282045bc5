"""How a worker's batch gets to the training process.

torch sends each tensor as a file of shared memory. To get that file, the training process must call
the worker and wait for its answer, which takes half a millisecond. Most of a batch's tensors, such
as labels and lengths, are copied in much less time.
"""

import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import torch

from padertrainer._types import UserValue

_MOST_COPIED_BYTES = 100_000


def _storage_of(content: np.ndarray) -> torch.UntypedStorage:
    return torch.tensor(content, device='cpu').untyped_storage()


class _Pickler(ForkingPickler):
    def reducer_override(self, value: UserValue) -> UserValue:
        """Copy storages and not tensors, so that strides stay and views go on sharing memory."""
        is_on_host = type(value) is torch.UntypedStorage and value.device.type == 'cpu'
        if not (is_on_host and 0 < value.nbytes() <= _MOST_COPIED_BYTES):
            return NotImplemented
        return _storage_of, (torch.empty(0, dtype=torch.uint8, device='cpu').set_(value).numpy(),)


class Pickled:
    """Pickles `value` at once, in the worker. Unpickling this object gives `value`.

    A value that cannot be pickled raises here. In torch's queue it would be lost, and the training
    process would wait for ever.
    """

    def __init__(self, value: UserValue) -> None:
        self._content = bytes(_Pickler.dumps(value))

    def __reduce__(self) -> UserValue:
        return pickle.loads, (self._content,)
