"""Validation data, with the state that a resume needs to get the same scores."""

from typing import Protocol

from padertrainer import _random
from padertrainer._types import Checkpoint, Dataset
from padertrainer.data.module import DataModule, dataset_for
from padertrainer.data.position.history import History


class HasData(Protocol):
    iterator: Dataset


class HeldOut:
    """Follows `owner.iterator`. A data module there is asked for its dataset only once."""

    def __init__(self, owner: HasData) -> None:
        self._owner = owner
        self._opened: tuple[Dataset, History] | None = None

    @property
    def history(self) -> History:
        given = self._owner.iterator
        if self._opened is None or self._opened[0] is not given:
            with _random.preserved():
                self._opened = (given, History(dataset_for('validation', given)))
        return self._opened[1]

    def state_dict(self) -> Checkpoint:
        given = self._owner.iterator
        state = {'history': self.history.capture()}
        return {**state, 'module': given.state_dict() if isinstance(given, DataModule) else None}

    def load_state_dict(self, state: Checkpoint) -> None:
        given = self._owner.iterator
        if state.get('module') is not None and isinstance(given, DataModule):
            given.load_state_dict(state['module'])
        self.history.rewind(state.get('history', {}))
