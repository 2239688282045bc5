"""Refusing a random split that differs between ranks, or between the jobs of a run."""

import zlib

import numpy as np

from padertrainer import _ranks
from padertrainer._types import Checkpoint, Dataset
from padertrainer.data.fingerprint import indices_in
from padertrainer.data.module import length
from padertrainer.data.position.search import reachable

_REMEDY = (
    'So validation or test items would be trained on. Give the split a seed, as in '
    'random_split(..., generator=torch.Generator().manual_seed(0)).'
)


class Splits:
    """The subsets in the sources whose indices are in random order, as a random split's are.

    The first source is the training data.
    """

    def __init__(self, sources: list[Dataset]) -> None:
        self._found: dict[str, np.ndarray] = {}
        for number, source in enumerate(sources):
            for path, part in reachable(source).items():
                whole, indices = indices_in(part) or ((), np.zeros(0))
                if (np.diff(indices) < 0).any():
                    self._found[f'{number} {path}: {len(indices)} of {length(whole)}'] = indices

    def state_dict(self) -> Checkpoint:
        return {
            key: (zlib.crc32(np.sort(indices).astype(np.int64).tobytes()), indices[:64].tolist())
            for key, indices in self._found.items()
        }

    def _was_drawn_anew(self, other: Checkpoint) -> bool:
        """A subset of another size, or without any item of the other, was chosen on purpose."""
        own = self.state_dict()
        return any(
            own[key][0] != other[key][0] and np.isin(other[key][1], self._found[key]).any()
            for key in own.keys() & other.keys()
        )

    def check_ranks(self) -> None:
        if _ranks.anyone(any(map(self._was_drawn_anew, _ranks.gather(self.state_dict())))):
            raise ValueError(f'Each rank has split the data in another way. {_REMEDY}')

    def load_state_dict(self, saved: Checkpoint) -> None:
        of_training = {key: x for key, x in saved.items() if key.startswith('0 ')}
        if _ranks.anyone(self._was_drawn_anew(of_training)):
            raise ValueError(
                f'The data is split otherwise than when the run was saved. {_REMEDY} Use the seed '
                'that the run began with, or else train in a new folder.'
            )
