"""The position in the training data, and the way back to it.

When a checkpoint is saved in the middle of a pass, `position` examples are trained on
and one more, the pending one, is fetched. A resume restores the state from the start
of the pass, skips or replays `position` examples, restores the mark that was set before
the last fetch, fetches again and compares. If no mark was set, the checkpoint holds the
pending example itself.
"""

import collections
import copy
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from padertrainer import _console, _random
from padertrainer.data.module import length
from padertrainer.data.position import skipping
from padertrainer.data.position.digest import digest
from padertrainer.data.position.history import History, has_state

END: Any = object()
_NOT_FETCHED: Any = object()
_REMEDY = (
    'Training goes on, but not as the uninterrupted run would. If the data is unchanged: draw '
    'random numbers from the global generators or from one that the dataset keeps, not in '
    'prefetching threads or persistent workers, or give the dataset state_dict() and '
    'load_state_dict().'
)


def warn_inexact(reason: str) -> None:
    warnings.warn(f'The resume is not exact: {reason}. {_REMEDY}', stacklevel=2)


class Cursor:
    """Hands out the examples of one source, pass by pass."""

    def __init__(self, source: Any, passes: int = 0) -> None:
        self.source = source
        self.passes = passes  # begun so far; unlike the epoch, no back-off turns it back
        self.position = 0
        self.pending = _NOT_FETCHED
        self._iterator: Iterator[Any] | None = None
        self._keeps_history = has_state(source)
        self._history = History([] if self._keeps_history else source)
        self._stateful = self._keeps_history or skipping.is_stateful_loader(source)
        self._just_loaded = False
        skips = skipping.can_skip(source) and not self._history.stateful_parts()
        self._replayed = not (self._stateful or skips)
        self._start: dict[str, Any] = {}
        self._mark: dict[str, Any] | None = None
        # A replay lacks the model's draws from torch's generator. A stream that reshuffles on
        # its way still comes back, given the states at the last few fetches that drew.
        self._draws: collections.deque[tuple[int, bytes]] = collections.deque(maxlen=8)

    def begin(self) -> None:
        """Start a pass and fetch its first example."""
        self.position = 0
        self._draws.clear()
        self._start = {'random': _random.get_state(), 'history': self._history.capture()}
        iterator = iter(self.source)
        self.pending = next(iterator, END)
        self._iterator = iterator
        retry, self._just_loaded = self._just_loaded, False
        if self.pending is END and retry:  # the loaded state was the end of the last pass
            _random.set_state(self._start['random'])
            return self.begin()
        self.passes += 1
        if self.pending is END:
            self._refuse_empty()
        if self._replayed:
            self._start['digest'] = digest(self.pending)

    def _refuse_empty(self) -> None:
        name = type(self.source).__name__
        if self.passes > 1 and isinstance(self.source, Iterator):
            raise ValueError(
                f'train_dataset, a {name}, is used up after one epoch. Give something that can '
                'be iterated again, such as a list, a DataLoader or an object with __iter__.'
            )
        raise ValueError(f'train_dataset, a {name}, is empty. Check its paths and filters.')

    def take(self) -> Any:
        """Return the next example of this pass, or END."""
        if self.pending is _NOT_FETCHED:
            self.fetch()
        example = self.pending
        if example is not END:
            self.pending = _NOT_FETCHED
            self.position += 1
        return example

    def put_back(self, example: Any) -> None:
        """Undo the last `take`."""
        self.pending = example
        self.position -= 1

    def fetch(self, mark: bool = False) -> None:
        """Fetch the pending example; with `mark`, so that a resume can fetch it again."""
        if self.pending is not _NOT_FETCHED:
            return
        assert self._iterator is not None
        self._mark = self._here() if mark else None
        if not self._replayed:
            self.pending = next(self._iterator, END)
            return
        before = torch.get_rng_state().numpy().tobytes()
        self.pending = next(self._iterator, END)
        if before != torch.get_rng_state().numpy().tobytes():
            self._draws.append((self.position, before))

    def finish(self) -> None:
        """End the pass, which lets a loader's workers go."""
        self._iterator, self.pending = None, _NOT_FETCHED

    def _here(self) -> dict[str, Any]:
        here = {'random': _random.get_state(), 'generators': self._history.generators()}
        if self._stateful:
            here['source'] = copy.deepcopy(self.source.state_dict())
        return here

    def state_dict(self, storable: Callable[[Any], bool]) -> dict[str, Any]:
        """Return the position; `storable` says whether a checkpoint can hold an example."""
        state: dict[str, Any] = {'passes': self.passes, 'length': length(self.source)}
        state['outline'] = self._history.outline()
        if self._iterator is None:
            state['history'] = self._history.capture()
            if self._keeps_history:
                state['source'] = copy.deepcopy(self.source.state_dict())
            return state
        state.update(position=self.position, start=self._start, draws=list(self._draws))
        state.update(mark=self._mark or self._here(), digest=None)
        if self.pending is _NOT_FETCHED:  # the source has raised StopTraining in its place
            return state
        state['digest'] = digest(self.pending)
        if self._mark is None and storable(self.pending):
            state['example'] = self.pending
        return state

    def load_state_dict(self, state: dict[str, Any], tick: Callable[[], None]) -> None:
        """Go back to `state`, calling `tick` now and then. Leaves the global generators alone."""
        self.passes = state['passes']
        reasons = []
        with _random.preserved():
            draws = skipping.background_draws(self._history)
            if 'shared' in draws:
                reasons.append('prefetching threads draw from a shared random generator')
            if self.passes > ('position' in state):
                for loader in skipping.persistent_loaders(self.source):
                    iter(loader)  # only its first pass draws seeds for the workers
                    reasons.append('persistent workers keep random state that cannot be saved')
            if 'position' in state:
                replay = self._replayed or bool(draws)
                if skipping.is_stateful_loader(self.source):  # it saves no worker's generator
                    replay = skipping.workers_draw(self._history)
                reasons += self._seek(state, replay, tick)
            else:
                self._history.rewind(state['history'])
                self._just_loaded = self._load_source(state)
        if state['outline'] != self._history.outline():
            reasons.append('train_dataset holds other examples, as after a split without a seed')
        if state['length'] != length(self.source):
            reasons.append(
                f'train_dataset had {state["length"]} examples and now has {length(self.source)}'
            )
        if reasons:
            warn_inexact(reasons[-1])

    def _load_source(self, state: dict[str, Any]) -> bool:
        loads = self._stateful and 'source' in state
        if loads:
            self.source.load_state_dict(state['source'])
        return loads

    def _seek(self, state: dict[str, Any], replay: bool, tick: Callable[[], None]) -> list[str]:
        self.position, self._start, mark = state['position'], state['start'], state['mark']
        self._draws.extend(state['draws'])
        count = self.position + ('example' in state)
        same = True
        _random.set_state(self._start['random'])
        self._history.rewind(self._start['history'])
        if not replay and self._load_source(mark):
            self._iterator = iter(self.source)
        elif replay or self._stateful:
            self._iterator = iter(self.source)
            same = self._replay(self._iterator, count, tick)
        else:
            self._iterator = skipping.skip(self.source, count)
        if not replay:
            self._history.restore(mark['generators'])
        _random.set_state(mark['random'])
        self._mark = None
        self.pending = state['example'] if 'example' in state else next(self._iterator, END)
        if same and state['digest'] in (None, digest(self.pending)):
            return []
        return [f'example {self.position} of this epoch did not come back as it was saved']

    def _replay(self, iterator: Iterator[Any], count: int, tick: Callable[[], None]) -> bool:
        same = True
        draws = dict(self._draws)
        for index in _console.bar(range(count), desc='Replaying the data', leave=False):
            tick()
            if index in draws:
                _random.set_state({'torch': draws[index]})
            example = next(iterator, END)
            if example is END:
                return False
            if index == 0 and 'digest' in self._start:
                same = digest(example) == self._start['digest']
        return same
