"""Validation data, with the state that a resume needs to get the same scores."""

import contextlib
import copy
import warnings
from collections.abc import Iterator
from typing import Protocol

from padertrainer import _random
from padertrainer._types import Checkpoint, Dataset
from padertrainer.checkpoint.migrations import positions
from padertrainer.data.division import divided
from padertrainer.data.module import DataModule, dataset_for
from padertrainer.data.position import probes, skipping
from padertrainer.data.position.cursor import END, REMEDY
from padertrainer.data.position.digest import digest
from padertrainer.data.position.kinds import Declared, Replayed, kind_of


class HasData(Protocol):
    iterator: Dataset


class ValidationData:
    """The dataset in `owner.iterator`, which the user may replace at any time.

    If `owner.iterator` is a DataModule, its `validation_dataset` is called only once.
    """

    def __init__(self, owner: HasData, divides: bool) -> None:
        self._owner, self._divides = owner, divides
        #: On several ranks, whether it has no indices, and so could not be divided.
        self.is_stream = False
        self._opened: tuple[Dataset, Replayed] | None = None

    @property
    def _kind(self) -> Replayed:
        given = self._owner.iterator
        if self._opened is None or self._opened[0] is not given:
            with _random.preserved():
                source = self._whole = dataset_for('validation', given)
                if self._divides:
                    source, self.is_stream = divided(source, evaluates=True)
                self._opened = (given, kind_of(source))
        return self._opened[1]

    @property
    def dataset(self) -> Dataset:
        return self._kind.source

    @property
    def whole(self) -> Dataset:
        """The dataset before it was divided among the ranks."""
        _ = self._kind  # builds it
        return self._whole

    def _capture(self) -> Checkpoint:
        return {'history': self._kind.history.capture(), **self._kind.state_between_passes()}

    def _rewind(self, state: Checkpoint) -> None:
        kind = self._kind
        kind.history.rewind(state.get('history', {}))
        if type(kind) is not Declared or 'source' not in state:
            return
        if digest(state['source']) != digest(kind.source.state_dict()):
            kind.load_between_passes(copy.deepcopy(state))
            # A state that was saved after a whole pass may mean "all read", so that the next pass
            # is empty. Use up that empty pass here. If the pass is not empty, load the state again.
            with _random.preserved():
                if next(iter(kind.source), END) is not END:
                    kind.load_between_passes(state)

    @contextlib.contextmanager
    def rewound(self, after: type[BaseException] | None = None) -> Iterator[None]:
        """Restore the dataset's state after the block; with `after`, only on that exception."""
        before = self._capture()
        try:
            yield
        except BaseException as error:
            if after is None or isinstance(error, after):
                self._rewind(before)
            raise
        if after is None:
            self._rewind(before)

    def state_dict(self) -> Checkpoint:
        given = self._owner.iterator
        module = given.state_dict() if isinstance(given, DataModule) else None
        return {**self._capture(), 'module': module}

    def load_state_dict(self, state: Checkpoint) -> None:
        given = self._owner.iterator
        if state.get('module') is not None and isinstance(given, DataModule):
            given.load_state_dict(state['module'])
        self._rewind(positions.upgraded_validation(state, self._kind.history))
        reason = doubt(self._kind, trains=False) if state and self._kind.is_guessed else None
        if reason := reason or ''.join(probes.unplaced(self._kind.history)):
            warnings.warn(
                f'The resume is not exact for the validation data: {reason}. The validation '
                'scores, and so the choice of the best checkpoint, can differ from an '
                f'uninterrupted run. {REMEDY}',
                stacklevel=2,
            )


def doubt(kind: Replayed, trains: bool) -> str | None:
    """Return why a new pass over a source would differ after a resume, or None."""
    history = kind.history
    if probes.thread_draws(history)[1] == 'shared' or (
        kind.is_guessed and probes.starts_drawing_threads(history)
    ):
        return probes.THREADS
    if skipping.persistent_loaders(kind.source) and (trains or any(probes.workers_draw(history))):
        return probes.PERSISTENT
    can_try = not isinstance(kind, Declared) or kind.is_guessed
    return probes.HIDDEN if can_try and probes.has_hidden_state(history) else None
