"""Noticing training data that is meant to be shuffled, but is not shuffled as the user expects."""

import re
import warnings

import numpy as np
import torch

from padertrainer import _ranks
from padertrainer._nested import leaves
from padertrainer._types import Dataset, Example, UserValue
from padertrainer.data.loader import Loader
from padertrainer.data.position import search
from padertrainer.data.position.digest import digest
from padertrainer.data.position.history import History

_FLAG = re.compile('_?(do_)?shuffle[sd]?(_shards|_iters)?')
#: Fewer passes, or fewer different batches, could come in the same order by chance.
_PASSES, _FEWEST_BATCHES = 3, 5


def _settings(part: UserValue) -> dict[str, UserValue]:
    """Return the attributes of `part`, or the arguments of a stage that webdataset has curried."""
    own = search.attributes_of(part)
    is_stage = type(part).__module__ == 'webdataset.filters'
    if is_stage and getattr(own.get('f'), '__name__', None) == '_shuffle':
        return {'bufsize': (*part.args, 1000)[0], **part.kw}
    return own


def _shuffles(part: UserValue) -> bool:
    """Return whether the settings of `part` say that it shuffles."""
    own, kind = _settings(part), type(part)
    if kind.__module__ == 'webdataset.filters':
        return own.get('bufsize', 0) > 1
    flags = [x for name, x in own.items() if _FLAG.fullmatch(name) and type(x) is bool]
    return search.has(part, '__iter__') and any(flags)


def seeds(history: History) -> list[int]:
    """Return the seeds of the libraries' shuffles. webdataset draws its seed if it gets none."""
    parts = [x for x in history.parts() if type(x).__module__.startswith(('webdataset', 'lhotse'))]
    found = [_settings(part).get('seed') for part in parts if _shuffles(part)]
    return sorted({seed for seed in found if type(seed) is int})


def _identity(example: Example) -> int:
    """Return a checksum of the names and integers in `example`, which augmentation leaves alone."""

    def names_it(leaf: UserValue) -> bool:
        if isinstance(leaf, torch.Tensor):
            return not (leaf.is_floating_point() or leaf.is_complex())
        is_array = isinstance(leaf, (np.ndarray, np.generic))
        return leaf.dtype.kind in 'iuUS' if is_array else isinstance(leaf, (int, str))

    return digest([leaf for _, leaf in leaves(example) if names_it(leaf)])


class OrderWatch:
    """Warns if a source shuffles, and yet its first passes all come in one order."""

    def __init__(self) -> None:
        #: By position, the first pass's checksums of a batch and of its `_identity`. A checksum
        #: that a later pass has contradicted is None. So is the whole, once the watch is over.
        self._first: dict[int, list[int | None]] | None = None

    def start(self, source: Dataset) -> None:
        """Called before the first pass of a run."""
        if isinstance(source, Loader) or _ranks.rank() != 0:
            return
        parts = search.reachable(source).values()
        is_frozen = any(search.attributes_of(part).get('freeze') is True for part in parts)
        self._first = {} if any(map(_shuffles, parts)) and not is_frozen else None

    def note(self, passes: int, position: int, example: Example) -> None:
        """Called for each batch. It looks at the first 8, and then at 4 for each doubling."""
        first = self._first
        if first is None or position % (1 << (position >> 3).bit_length()):
            return
        now: list[int | None] = [digest(example), _identity(example)]
        if passes == 1:
            first[position] = now
            return
        then = first.get(position, [None, None])
        first[position] = [a if a == b else None for a, b in zip(now, then, strict=True)]
        columns = [set(column) for column in zip(*first.values(), strict=True)]
        if passes > _PASSES or all(None in x or len(x) < _FEWEST_BATCHES for x in columns):
            self._first = None
        elif passes == _PASSES and position == max(first):
            self._first = None
            warnings.warn(
                f'train_dataset shuffles, but its first {_PASSES} epochs came in the same order. '
                'Either its seed is the same in every epoch, or it counts the epochs in workers, '
                'whose copies of it are lost after each epoch. Give it a set_epoch(epoch) method '
                'that changes the seed, which the trainer calls, or use pt.data.Loader.',
                stacklevel=2,
            )

    def state_dict(self) -> dict[int, list[int | None]] | None:
        return None if self._first is None else dict(self._first)

    def load_state_dict(self, state: dict[int, list[int | None]] | None) -> None:
        self._first = None if state is None or _ranks.rank() != 0 else dict(state)
