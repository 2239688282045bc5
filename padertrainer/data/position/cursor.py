"""The position in the training data, and how a resume returns to it.

In this package, the "source" is the iterable that the user gave as the dataset, and a "pass" is one
iteration over it: a data epoch.

When a checkpoint is saved in the middle of a data epoch, `position` batches have been trained on,
and one more has been fetched: the pending batch. A resume restores the state from the start of
the epoch, and skips or replays `position` batches. It then restores `rng_before_fetch`, fetches
the pending batch again, and compares its checksum.

`rng_before_fetch` holds the state of the random generators, and of a source with `state_dict`.
Its key in a checkpoint is 'mark'. Recording it is slow, so the trainer asks for it only if a save
is likely. After an unexpected save, the checkpoint holds the pending batch itself. If that would
change the types in the source's batches, `rng_before_fetch` is recorded before every fetch.
"""

import collections
import contextlib
import copy
import threading
import warnings
from collections.abc import Callable, Iterator

from torch import default_generator

from padertrainer import _console, _random, _ranks
from padertrainer._types import Checkpoint, Dataset, Example
from padertrainer.data import loader_context
from padertrainer.data.position import probes, search, shuffling, skipping
from padertrainer.data.position.digest import digest
from padertrainer.data.position.kinds import Declared, Planned, kind_of
from padertrainer.data.position.stored_example import can_store

END: Example = object()
_NOT_FETCHED: Example = object()
_WATCHED_FETCHES = 4
_REMEMBERED_DRAWS = 8
REMEDY = (
    'Use pt.data.Loader, which resumes exactly even if the dataset draws from the global random '
    'generators. Or keep a seeded generator in the dataset, and draw from it outside of '
    'prefetching threads and persistent workers. Or give the dataset state_dict() and '
    'load_state_dict().'
)


def warn_inexact(reason: str) -> None:
    warnings.warn(
        f'The resume is not exact: {reason}. Training goes on, but may differ from an '
        f'uninterrupted run. If you changed the data on purpose, ignore this. {REMEDY}',
        stacklevel=2,
    )


def _torch_state() -> bytes:
    return _random.get_generator_state(default_generator)


class Cursor:
    """Hands out the batches of one source. A pass is one iteration over it: a data epoch."""

    def __init__(self, source: Dataset, passes: int = 0) -> None:
        self.source = source
        self.order = shuffling.OrderWatch()
        #: The number of passes begun so far. A rollback resets `trainer.epoch`, but not this.
        self.passes = passes
        self.position = 0
        self.pending = _NOT_FETCHED
        #: The global generators that the source was seen to draw from after its first batch.
        self.drawn: set[str] = set()
        self.kind = kind_of(source)
        self.history = self.kind.history
        self._has_generators = bool(self.history.generators())
        self._iterator: Iterator[Example] | None = None
        self._just_loaded = self._is_announced = False
        self._start: Checkpoint = {}
        self._rng_before_fetch: Checkpoint | None = None
        #: Whether the source has given a batch that a checkpoint cannot hold unchanged.
        self.must_refetch = False
        self._has_checked_example = False
        #: Whether the script has changed the data on purpose, so that a resume must differ.
        self.was_edited = False
        #: The state of the global generators after a resume has fetched the pending batch.
        self.random_after_seek: Checkpoint | None = None
        # The state of torch's generator before the last few fetches that drew from it. A replay
        # restores these states, because it lacks the model's draws in between. A stream that
        # reshuffles within a pass then gets the same order again.
        self._draws: collections.deque[tuple[int, bytes]] = collections.deque([], _REMEMBERED_DRAWS)
        self._threads: tuple[set[str], str | None] | None = None

    def _thread_draws(self) -> tuple[set[str], str | None]:
        """Return `probes.thread_draws`, cached. Call this before the source starts a thread."""
        if self._threads is None:
            self._threads = probes.thread_draws(self.history)
        return self._threads

    def planned(self) -> Planned | None:
        """Return how this pass is batched and divided, if the source is a Loader."""
        return self.kind if isinstance(self.kind, Planned) else None

    # Passes

    def announce_pass(self) -> None:
        """Call `set_epoch` on all parts but samplers, early enough for a hook to override it."""
        self._is_announced = True
        for path, part in search.with_set_epoch(self.source).items():
            if not search.is_sampler(path):
                part.set_epoch(self.passes)

    def begin(self) -> None:
        """Start a pass and fetch its first batch."""
        self.set_epoch(self.passes, only_samplers=self._is_announced)
        self._is_announced = False
        self._thread_draws()
        if not self.passes:
            self.order.start(self.source)
        with contextlib.nullcontext() if self.passes else loader_context.refusing_twins():
            self._open()
        # A source that was saved at the end of a pass gives an empty iterator first, so open a
        # second one.
        if self.pending is END and self._just_loaded:
            self._undo_draws()
            self._open()
        self._just_loaded = False
        self.passes += 1
        if self.pending is END:
            self._refuse_empty()
        _random.leave_to_threads(self._thread_draws()[0])
        if self.kind.replays:
            self._start['digest'] = digest(self.pending)
        self._check_example_once()

    def _undo_draws(self) -> None:
        """Put the generators back to where they were before an empty pass."""
        _random.set_state(self._start['random'])
        paths = self.history.generators()
        self.history.restore({k: x for k, x in self._start['history'].items() if k in paths})

    def _check_example_once(self) -> None:
        if not (self._has_checked_example or self.kind.refetches or self.pending is END):
            self._has_checked_example = True
            self.must_refetch |= not can_store(self.pending)

    def _open(self) -> None:
        self.position, self._rng_before_fetch = 0, None
        self._draws.clear()
        random, threads = _random.get_state(), set(threading.enumerate())
        self._start = {'random': random, 'history': self.history.capture(), 'epoch_is_set': True}
        if self.must_refetch or skipping.is_stateful_loader(self.source):
            self._start.update(self.kind.state_between_passes())
        iterator = self.kind.begin()
        self.pending = next(iterator, END)
        self._iterator = iterator
        is_opaque = self.kind.is_guessed or isinstance(self.source, Iterator)
        drawn = is_opaque and probes.drawn_by_new_threads(threads, random)
        if drawn and not probes.has_known_threads(self.history):
            self._threads = (drawn, 'shared')

    def _refuse_empty(self) -> None:
        name = type(self.source).__name__
        if self.passes > 1 and isinstance(self.source, Iterator):
            raise ValueError(
                f'train_dataset, a {name}, is used up after one epoch. Give something that can be '
                'iterated again, such as a list, a DataLoader or an object with __iter__.'
            )
        if _ranks.world_size() > 1:
            raise ValueError(
                f'train_dataset has no batch for rank {_ranks.rank()}. Check its paths and '
                'filters, make the batches smaller, or use fewer ranks.'
            )
        raise ValueError(f'train_dataset, a {name}, is empty. Check its paths and filters.')

    def take(self) -> Example:
        """Return the next batch of this pass, or END."""
        if self.pending is _NOT_FETCHED:
            self.fetch()
        example = self.pending
        if example is not END:
            self.order.note(self.passes, self.position, example)
            self.pending = _NOT_FETCHED
            self.position += 1
        return example

    def put_back(self, example: Example) -> None:
        """Undo the last `take`."""
        self.pending = example
        self.position -= 1

    def fetch(self, save_rng: bool = False) -> None:
        """Fetch the pending batch. With `save_rng`, record what a resume needs to refetch it."""
        if self.pending is not _NOT_FETCHED:
            return
        assert self._iterator is not None
        # If loading draws random numbers, a failed fetch can be repeated only from their state.
        save_rng = save_rng or self.must_refetch or self.kind.always_saves_rng or self._draws_any()
        # The first fetches show whether it does, so they record the state in case they raise.
        is_early = self.position <= _WATCHED_FETCHES and self.passes == 1 and not self.planned()
        self._rng_before_fetch = rng = self._current_rng() if save_rng or is_early else None
        watched = rng['random'] if rng and (self.kind.replays or is_early) else None
        before = _torch_state() if self.kind.replays else None
        self.pending = next(self._iterator, END)
        if not save_rng:
            self._rng_before_fetch = None
        if before is not None and before != _torch_state():
            self._draws.append((self.position, before))
        if watched is not None and self.pending is not END:
            self.drawn |= _random.changed_since(watched)

    def _draws_any(self) -> bool:
        return not isinstance(self.kind, Declared) and bool(self.drawn or self._has_generators)

    def can_repeat_fetch(self) -> bool:
        """Return whether a resume would be exact, if the run were saved after a failed fetch."""
        has_own_state = isinstance(self.kind, Declared) or self.history.stateful_parts()
        is_known = self._rng_before_fetch is not None or not has_own_state
        return is_known and not isinstance(self.source, Iterator)

    def finish(self) -> None:
        """End the pass. Dropping the iterator stops the source's workers and threads."""
        if self._iterator is not None:
            self._iterator = None
            self.kind.note_finished()
            _random.leave_to_threads(())
        self.pending = _NOT_FETCHED

    # Saving

    def _current_rng(self) -> Checkpoint:
        rng = {'random': _random.get_state(), 'generators': self.history.generators()}
        return {**rng, **self.kind.state_within_pass()}

    def state_dict(self) -> Checkpoint:
        kind = self.kind
        state: Checkpoint = {'passes': self.passes, 'drawn': sorted(self.drawn)}
        state.update(length=kind.size(), outline=kind.outline(), must_refetch=self.must_refetch)
        state.update(order=self.order.state_dict(), seeds=shuffling.seeds(self.history))
        if self._threads is not None and self._threads[1] == 'shared':
            state['threads'] = sorted(self._threads[0])
        if self._iterator is None:
            return {**state, 'history': self.history.capture(), **kind.state_between_passes()}
        state.update(position=self.position, start=self._start, draws=list(self._draws))
        state.update(mark=self._rng_before_fetch or self._current_rng(), digest=None)
        if self.pending is _NOT_FETCHED:  # the source has raised StopTraining or an error
            state['is_before_fetch'] = True
        else:
            state['digest'] = digest(self.pending)
            if self._rng_before_fetch is None and not kind.refetches and self.pending is not END:
                if can_store(self.pending):
                    state['example'] = self.pending
                else:
                    state['must_refetch'] = self.must_refetch = True
        return state

    # Resuming

    def replay_count(self, state: Checkpoint) -> int:
        """Return how many batches `load_state_dict` would load only to throw them away."""
        return _count(state) if 'position' in state and self._must_replay(state) else 0

    def takes_over(self, state: Checkpoint) -> bool:
        """Return whether this stream can go on from what `for_any_ranks` has returned.

        All ranks must call it. A stream that starts with another state on each rank cannot.
        """
        source, is_declared = self.source, search.has_state(self.source)
        is_declared = is_declared and type(self.kind) is Declared
        own = copy.deepcopy(source.state_dict()) if is_declared else None
        if len(set(_ranks.gather(digest(own)))) > 1 or not is_declared:
            return False
        try:
            source.load_state_dict(copy.deepcopy(state['mark']['source']))
            refuses = False
        except Exception:  # A stream may check the number of ranks itself.
            refuses = True
        source.load_state_dict(own)
        return not _ranks.anyone(refuses)

    def _must_replay(self, state: Checkpoint) -> bool:
        # If a prefetching thread has a generator to itself, only loading can advance it.
        return self._thread_draws()[1] == 'private' or self.kind.must_replay(state['mark'])

    def load_state_dict(
        self, state: Checkpoint, tick: Callable[[Example], None], ends_pass: bool = False
    ) -> None:
        """Return to the position in `state`.

        The global generators stay as they are, unless the run was saved after a fetch that raised.
        That fetch is made now, so its draws must count.
        A replay calls `tick` for each batch. With `ends_pass`, skip the rest of the saved pass.
        """
        state = self.kind.adapted(state)
        self.passes, self.drawn = state['passes'], set(state['drawn'])
        self.must_refetch = state['must_refetch']
        self.order.load_state_dict(state['order'])
        reasons, drawn_by_missed_fetch = [], {}
        with _random.preserved():
            if 'threads' in state:
                self._threads = (set(state['threads']), 'shared')
            if self._thread_draws()[1] == 'shared':
                reasons.append(probes.THREADS)
            if self.passes > ('position' in state):
                for loader in skipping.persistent_loaders(self.source):
                    # A loader with persistent workers draws their seeds in its first pass only.
                    # Start them now.
                    iter(loader)
                    reasons.append(probes.PERSISTENT)
            if 'position' not in state:
                self.history.rewind(state['history'])
                if self.history.unplaced():  # `set_epoch` may create the missing generator.
                    self.set_epoch(self.passes - 1)
                self.kind.load_between_passes(state)
                self._just_loaded = True
                if self.passes and not reasons and self._has_hidden_state():
                    reasons.append(probes.HIDDEN)
            elif ends_pass:
                self.history.rewind(state['start']['history'])
                self.history.restore(state['mark']['generators'])
                return
            else:
                reasons += self._seek(state, tick, is_doubted=bool(reasons))
                self.random_after_seek = after = _random.get_state()
                if state.get('is_before_fetch'):
                    drawn = _random.changed_since(state['mark']['random'])
                    drawn_by_missed_fetch = {name: after[name] for name in drawn}
        _random.set_state(drawn_by_missed_fetch)
        reasons += probes.unplaced(self.history)
        if state.get('seeds', seeds := shuffling.seeds(self.history)) != seeds:
            reasons.append(f'train_dataset had the seeds {state["seeds"]} and now has {seeds}')
        if state['outline'] != self.kind.outline():
            reasons.append('train_dataset holds other items than when the checkpoint was saved')
        if state['length'] != (size := self.kind.size()) and None not in (size, state['length']):
            reasons.append(f'train_dataset had {state["length"]} batches and now has {size}')
        if reasons and not self.was_edited:
            warn_inexact(reasons[-1])

    def _has_hidden_state(self) -> bool:
        return self.kind.is_guessed and probes.has_hidden_state(self.history)

    def _seek(
        self, state: Checkpoint, tick: Callable[[Example], None], is_doubted: bool
    ) -> list[str]:
        self.position, start, rng_before_fetch = state['position'], state['start'], state['mark']
        kept = None if 'example' in state else copy.deepcopy(rng_before_fetch)
        self._draws.extend(state['draws'])
        self.set_epoch(self.passes - 1, only_samplers=not start['epoch_is_set'])
        replay, count = self._must_replay(state), _count(state)
        reasons: list[str] = []
        _random.set_state(start['random'])
        self.history.rewind(start['history'])
        self._start = start
        if self.must_refetch and count == 0:
            # The first fetch may also draw the order of the pass, so repeat it from the start.
            self.kind.load_between_passes(copy.deepcopy(start))
            self._iterator = self.kind.begin()
            self.pending = next(self._iterator, END)
            _random.leave_to_threads(self._thread_draws()[0])
            self._rng_before_fetch = None
            is_same = state['digest'] in (None, digest(self.pending))
            return [] if is_same else [self._did_not_come_back()]
        if replay:
            reasons = self._replay(count, rng_before_fetch, tick, is_doubted)
        else:
            # A stored batch is not fetched again, so no checksum would reveal hidden state.
            if 'example' in state and not is_doubted and self._has_hidden_state():
                reasons.append(probes.HIDDEN)
            self._iterator = self.kind.jump(count, rng_before_fetch)
            self.history.restore(rng_before_fetch['generators'])
        assert self._iterator is not None
        if replay:  # The source's threads have loaded ahead, so keep their generators as they are.
            _random.leave_to_threads(self._thread_draws()[0])
        _random.set_state(rng_before_fetch['random'])
        _random.leave_to_threads(self._thread_draws()[0])
        rng_now = self._current_rng() if self.kind.always_saves_rng else None
        if 'example' in state:
            self.pending = state['example']
        else:
            self.pending = next(self._iterator, END)
            self.kind.note_started()
        self._check_example_once()
        # A save may follow before the next fetch, and must then be able to refetch this batch.
        self._rng_before_fetch = kept if self.must_refetch else rng_now
        is_comparable = self.kind.continues_alike(rng_before_fetch)
        if is_comparable and state['digest'] not in (None, digest(self.pending)):
            reasons.append(self._did_not_come_back())
        return reasons

    def _did_not_come_back(self) -> str:
        return (
            f'batch {self.position} of this epoch did not come back with the same content when '
            'it was loaded again'
        )

    def set_epoch(self, epoch: int, only_samplers: bool = False) -> None:
        for path, part in search.with_set_epoch(self.source).items():
            if search.is_sampler(path) or not only_samplers:
                part.set_epoch(epoch)

    def _replay(
        self,
        count: int,
        rng_before_fetch: Checkpoint,
        tick: Callable[[Example], None],
        is_doubted: bool,
    ) -> list[str]:
        """Load `count` batches. Return why the resume is not exact."""
        _console.say(
            f'The resume must load {count:,} batches again to find its place in the data. To '
            'avoid this, use a pt.data.Loader whose dataset draws only from the global random '
            'generators, or pass replay=False to train(), which restarts the epoch instead.'
        )
        can_try = not isinstance(self.source, Iterator)
        may_remember = bool(self.drawn) and not is_doubted
        may_remember = may_remember and (not can_try or probes.remembers_draws(self.history))
        self.kind.load_between_passes(copy.deepcopy(self._start))
        self._iterator = iterator = self.kind.begin()
        reasons, draws = [], dict(self._draws)
        interleaved: set[str] = set()  # Generators that the model or a hook drew from too.
        for index in _console.bar(range(count), desc='Replaying the data', leave=False):
            if index in draws and draws[index] != _torch_state():
                interleaved.add('torch')
                _random.set_state({'torch': draws[index]})
            example = next(iterator, END)
            if example is END and index == 0:  # The loaded state was from the end of a pass.
                self._undo_draws()
                self._iterator = iterator = self.kind.begin()
                example = next(iterator, END)
            if example is END:
                return [self._did_not_come_back()]
            tick(example)
            if index == 0 and self._start.get('digest') not in (None, digest(example)):
                reasons.append(self._did_not_come_back())
        unknown = self.drawn & (interleaved | _random.changed_since(rng_before_fetch['random']))
        # If the source drew only a few times, the replay has restored torch's state for each draw.
        # Draws that lie far apart are taken for reshuffles, which do not depend on earlier draws.
        are_rare = bool(draws) and max(draws) - min(draws) > 2 * _REMEMBERED_DRAWS
        if len(draws) < _REMEMBERED_DRAWS or (are_rare and not can_try):
            unknown.discard('torch')
        if may_remember and unknown:
            doubt = '' if can_try else 'a one-off iterator cannot be checked, and perhaps '
            reasons.append(doubt + probes.REMEMBERED)
        return reasons


def _count(state: Checkpoint) -> int:
    """Return how many batches of the pass need not be fetched for training again."""
    return state['position'] + ('example' in state)


def for_any_ranks(states: list[Checkpoint]) -> Checkpoint | None:
    """Return a state for any number of ranks from those of all ranks, or None if there is none.

    A Loader has one. So has a stream that has never ended, and whose ranks all save the same state.
    """
    first, marks = states[0], [state.get('mark', state) for state in states]
    if 'dealt' in marks[0]:
        return first
    is_endless = 'position' in first and first['passes'] == 1 and first['length'] is None
    if not (is_endless and all('source' in mark for mark in marks)):
        return None
    if len({digest(mark['source']) for mark in marks}) > 1:
        return None
    # The pending batch was rank 0's alone.
    shared = {
        key: value for key, value in first.items() if key not in ('example', 'is_before_fetch')
    }
    return {**shared, 'digest': None, 'from_ranks': len(states)}
