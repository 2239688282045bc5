"""The position in the training data, and the way back to it.

When a checkpoint is saved in the middle of a pass, `position` examples are trained on
and one more, the pending one, is fetched. A resume restores the state from the start
of the pass, skips or replays `position` examples, restores the mark that was set before
the last fetch, fetches again and compares. If no mark was set, the checkpoint holds the
pending example itself.
"""

import collections
import ctypes
import threading
import warnings
from collections.abc import Callable, Iterator

import torch

from padertrainer import _console, _random, _ranks
from padertrainer._types import Checkpoint, Dataset, Example
from padertrainer.checkpoint.encoding import storable
from padertrainer.data.position import probes, search, skipping
from padertrainer.data.position.digest import digest
from padertrainer.data.position.history import History
from padertrainer.data.position.kinds import kind_of

END: Example = object()
_NOT_FETCHED: Example = object()
_WATCHED_FETCHES = 4
_REMEMBERED_DRAWS = 8
REMEDY = (
    'pt.data.Loader resumes exactly with any use of the global generators. Or draw outside of '
    'prefetching threads and persistent workers, from a seeded generator that the dataset keeps; '
    'or give the dataset state_dict() and load_state_dict().'
)


def warn_inexact(reason: str) -> None:
    warnings.warn(
        f'The resume is not exact: {reason}. Training goes on, but not as the uninterrupted run '
        f'would. If the data is unchanged: {REMEDY}',
        stacklevel=2,
    )


def _torch_state() -> bytes:
    """It is read twice per fetch, and the way through NumPy takes twice as long."""
    state = torch.default_generator.get_state()
    return ctypes.string_at(state.data_ptr(), state.numel())


class Cursor:
    """Hands out the examples of one source, pass by pass."""

    def __init__(self, source: Dataset, passes: int = 0) -> None:
        self.source = source
        self.passes = passes  # begun so far; unlike the epoch, no rollback turns it back
        self.position = 0
        self.pending = _NOT_FETCHED
        #: The global generators that the source was seen to draw from after its first example.
        self.drawn: set[str] = set()
        self._kind = kind_of(source)
        self.history = self._kind.history
        self._iterator: Iterator[Example] | None = None
        self._just_loaded = self._is_announced = False
        self._start: Checkpoint = {}
        self._mark: Checkpoint | None = None
        # A replay lacks the model's draws from torch's generator. A stream that reshuffles on
        # its way still comes back, given the states at the last few fetches that drew.
        self._draws: collections.deque[tuple[int, bytes]] = collections.deque([], _REMEMBERED_DRAWS)
        self._threads: tuple[set[str], str | None] | None = None

    def _thread_draws(self) -> tuple[set[str], str | None]:
        """See `probes.thread_draws`. The first call must come before any thread is started."""
        if self._threads is None:
            self._threads = probes.thread_draws(self.history)
        return self._threads

    # Passes

    def announce_pass(self) -> None:
        """Call `set_epoch` early on all but samplers, so that a hook's own call comes after it."""
        self._is_announced = True
        for path, part in search.with_set_epoch(self.source).items():
            if not search.is_sampler(path):
                part.set_epoch(self.passes)

    def begin(self) -> None:
        """Start a pass and fetch its first example."""
        for path, part in search.with_set_epoch(self.source).items():
            if search.is_sampler(path) or not self._is_announced:
                part.set_epoch(self.passes)
        self._is_announced = False
        self._thread_draws()
        self._open()
        if self.pending is END and self._just_loaded:  # the loaded state was a pass's end
            _random.set_state(self._start['random'])
            self._open()
        self._just_loaded = False
        self.passes += 1
        if self.pending is END:
            self._refuse_empty()
        _random.leave_to_threads(self._thread_draws()[0])
        if self._kind.replays:
            self._start['digest'] = digest(self.pending)

    def _open(self) -> None:
        self.position, self._mark = 0, None
        self._draws.clear()
        random, threads = _random.get_state(), set(threading.enumerate())
        self._start = {'random': random, 'history': self.history.capture(), 'epoch_is_set': True}
        iterator = self._kind.begin()
        self.pending = next(iterator, END)
        self._iterator = iterator
        is_opaque = self._kind.is_guessed or isinstance(self.source, Iterator)
        drawn = is_opaque and probes.drawn_by_new_threads(threads, random)
        if drawn and not probes.has_known_threads(self.history):
            self._threads = (drawn, 'shared')

    def _refuse_empty(self) -> None:
        name = type(self.source).__name__
        if self.passes > 1 and isinstance(self.source, Iterator):
            raise ValueError(
                f'train_dataset, a {name}, is used up after one epoch. Give something that can '
                'be iterated again, such as a list, a DataLoader or an object with __iter__.'
            )
        raise ValueError(f'train_dataset, a {name}, is empty. Check its paths and filters.')

    def take(self) -> Example:
        """Return the next example of this pass, or END."""
        if self.pending is _NOT_FETCHED:
            self.fetch()
        example = self.pending
        if example is not END:
            self.pending = _NOT_FETCHED
            self.position += 1
        return example

    def put_back(self, example: Example) -> None:
        """Undo the last `take`."""
        self.pending = example
        self.position -= 1

    def fetch(self, mark: bool = False) -> None:
        """Fetch the pending example; with `mark`, so that a resume can fetch it again."""
        if self.pending is not _NOT_FETCHED:
            return
        assert self._iterator is not None
        self._mark = self._here() if mark or self._kind.always_marks else None
        watched = self._mark['random'] if self._mark and self._kind.replays else None
        is_early = self.position <= _WATCHED_FETCHES and self.passes == 1
        if watched is None and is_early and (self._kind.replays or _ranks.world_size() > 1):
            watched = _random.get_state()
        before = _torch_state() if self._kind.replays else None
        self.pending = next(self._iterator, END)
        if before is not None and before != _torch_state():
            self._draws.append((self.position, before))
        if watched is not None and self.pending is not END:
            self.drawn |= _random.changed_since(watched)

    def finish(self) -> None:
        """End the pass, which lets a loader's workers and a pipeline's threads go."""
        if self._iterator is not None:
            self._iterator = None
            _random.leave_to_threads(())
        self.pending = _NOT_FETCHED

    # Saving

    def _here(self) -> Checkpoint:
        here = {'random': _random.get_state(), 'generators': self.history.generators()}
        return {**here, **self._kind.state_within_pass()}

    def state_dict(self) -> Checkpoint:
        kind = self._kind
        state: Checkpoint = {'passes': self.passes, 'drawn': sorted(self.drawn)}
        state.update(length=kind.size(), outline=kind.outline())
        if self._threads is not None and self._threads[1] == 'shared':
            state['threads'] = sorted(self._threads[0])
        if self._iterator is None:
            return {**state, 'history': self.history.capture(), **kind.state_between_passes()}
        state.update(position=self.position, start=self._start, draws=list(self._draws))
        state.update(mark=self._mark or self._here(), digest=None)
        if self.pending is not _NOT_FETCHED:  # else the source has raised StopTraining
            state['digest'] = digest(self.pending)
            if self._mark is None and not kind.refetches and storable(self.pending):
                state['example'] = self.pending
        return state

    # Resuming

    def replay_count(self, state: Checkpoint) -> int:
        """Return how many examples `load_state_dict` would load only to throw them away."""
        return _count(state) if 'position' in state and self._must_replay(state) else 0

    def _must_replay(self, state: Checkpoint) -> bool:
        # Only loading moves on a generator that one thread has to itself.
        return self._thread_draws()[1] == 'private' or self._kind.must_replay(state['mark'])

    def load_state_dict(
        self, state: Checkpoint, tick: Callable[[], None], ends_pass: bool = False
    ) -> None:
        """Go back to `state`, calling `tick` now and then. Leaves the global generators alone.

        With `ends_pass`, the rest of a pass in progress is given up.
        """
        self.passes, self.drawn = state['passes'], set(state.get('drawn', ()))
        old = 'format_1' in state and self.history.parts()
        saved_by = History(self.source, search.reachable_in_format_1) if old else self.history
        reasons = []
        with _random.preserved():
            if 'threads' in state:
                self._threads = (set(state['threads']), 'shared')
            if self._thread_draws()[1] == 'shared':
                reasons.append(probes.THREADS)
            if self.passes > ('position' in state):
                for loader in skipping.persistent_loaders(self.source):
                    iter(loader)  # only its first pass draws seeds for the workers
                    reasons.append(probes.PERSISTENT)
            if 'position' not in state:
                saved_by.rewind(state['history'])
                self._kind.load_between_passes(state)
                self._just_loaded = True
                if self.passes and not reasons and self._has_hidden_state():
                    reasons.append(probes.HIDDEN)
            elif ends_pass:
                saved_by.rewind(state['start']['history'])
                saved_by.restore(state['mark']['generators'])
                return
            else:
                reasons += self._seek(state, saved_by, tick, is_doubted=bool(reasons))
        if state['outline'] != (saved_by.outline() if old else self._kind.outline()):
            reasons.append(
                'train_dataset holds other examples, as after a split without a seed or with '
                'other arguments for its loader'
            )
        if state['length'] != (size := self._kind.size()) and None not in (size, state['length']):
            reasons.append(f'train_dataset had {state["length"]} examples and now has {size}')
        if reasons:
            warn_inexact(reasons[-1])

    def _has_hidden_state(self) -> bool:
        return self._kind.is_guessed and probes.has_hidden_state(self.history)

    def _seek(
        self, state: Checkpoint, saved_by: History, tick: Callable[[], None], is_doubted: bool
    ) -> list[str]:
        self.position, start, mark = state['position'], state['start'], state['mark']
        self._draws.extend(state['draws'])
        self._set_epoch_again(start)
        replay, count, reasons = self._must_replay(state), _count(state), []
        _random.set_state(start['random'])
        saved_by.rewind(start['history'])
        self._start = start
        if saved_by is not self.history:  # the next checkpoint needs today's paths
            self._start = {**start, 'history': self.history.capture()}
        if replay:
            reasons += self._replay(count, mark, tick, is_doubted)
        else:
            # A stored example is compared with nothing, so hidden state would not show.
            if 'example' in state and not is_doubted and self._has_hidden_state():
                reasons.append(probes.HIDDEN)
            self._iterator = self._kind.jump(count, mark)
            saved_by.restore(mark['generators'])
        assert self._iterator is not None
        if replay:  # its threads are running, and have loaded ahead
            _random.leave_to_threads(self._thread_draws()[0])
        _random.set_state(mark['random'])
        _random.leave_to_threads(self._thread_draws()[0])
        self._mark = None
        self.pending = state['example'] if 'example' in state else next(self._iterator, END)
        if 'example' not in state:
            self._kind.note_started()
        is_comparable = mark.get('dealt', (0, _ranks.world_size()))[1] == _ranks.world_size()
        if is_comparable and state['digest'] not in (None, digest(self.pending)):
            reasons.append(self._did_not_come_back())
        return reasons

    def _did_not_come_back(self) -> str:
        return f'example {self.position} of this epoch did not come back as it was saved'

    def _set_epoch_again(self, start: Checkpoint) -> None:
        parts = list(search.with_set_epoch(self.source).values())
        if 'epoch_is_set' not in start:  # format 1 told only the samplers
            found = search.reachable_in_format_1(self.source).items()
            parts = [x for path, x in found if search.is_sampler(path) and hasattr(x, 'set_epoch')]
        for part in parts:
            part.set_epoch(self.passes - 1)

    def _replay(
        self, count: int, mark: Checkpoint, tick: Callable[[], None], is_doubted: bool
    ) -> list[str]:
        _console.say(
            f'The resume must load {count:,} examples again to find its place in the data. '
            'A pt.data.Loader needs none if its dataset draws only from the global generators. '
            'train(..., replay=False) starts the epoch again at once.'
        )
        can_try = not isinstance(self.source, Iterator)
        may_remember = bool(self.drawn) and not is_doubted
        may_remember = may_remember and (not can_try or probes.remembers_draws(self.history))
        self._iterator = iterator = self._kind.begin()
        reasons, draws = [], dict(self._draws)
        interleaved: set[str] = set()  # the generators that somebody else has drawn from too
        for index in _console.bar(range(count), desc='Replaying the data', leave=False):
            tick()
            if index in draws and draws[index] != _torch_state():
                interleaved.add('torch')
                _random.set_state({'torch': draws[index]})
            example = next(iterator, END)
            if example is END:
                return [self._did_not_come_back()]
            if index == 0 and self._start.get('digest') not in (None, digest(example)):
                reasons.append(self._did_not_come_back())
        unknown = self.drawn & (interleaved | _random.changed_since(mark['random']))
        # With few draws the replay had the right state at each. Rare ones begin inner passes.
        are_rare = bool(draws) and max(draws) - min(draws) > 2 * _REMEMBERED_DRAWS
        if len(draws) < _REMEMBERED_DRAWS or (are_rare and not can_try):
            unknown.discard('torch')
        if may_remember and unknown:
            doubt = '' if can_try else 'a one-off iterator cannot be checked, and perhaps '
            reasons.append(doubt + probes.REMEMBERED)
        return reasons


def _count(state: Checkpoint) -> int:
    """Return how many examples of the pass need not be fetched for training again."""
    return state['position'] + ('example' in state)


def suits_any_ranks(state: Checkpoint) -> bool:
    """Whether rank 0's `state` is the position of all ranks, however many there are."""
    return 'dealt' in state.get('mark', state)
