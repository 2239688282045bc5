"""The kinds of data source: what each one saves, and how it resumes within a pass (an epoch)."""

import copy
from collections.abc import Iterator

from torch.utils.data import DataLoader

from padertrainer import _ranks
from padertrainer._types import Checkpoint, Dataset, Example
from padertrainer.data.loader import Loader, SizeChanges
from padertrainer.data.loading import Pass
from padertrainer.data.module import length
from padertrainer.data.position import probes, search, skipping
from padertrainer.data.position.history import History
from padertrainer.data.shares import Share

_PLAIN_LHOTSE = {
    'SimpleCutSampler', 'DynamicCutSampler', 'DynamicBucketingSampler', 'LazyManifestIterator',
    'LazyJsonlIterator', '_filter_nothing',
}  # fmt: skip


class Replayed:
    """Any iterable. `History` searches it for state, and a resume loads its batches again."""

    #: Whether a resume may have to load the batches before the position.
    replays = True
    #: Whether a probe must confirm that `history` holds all the state.
    is_guessed = True
    #: Whether a resume always fetches the pending batch again, so that it is never stored.
    refetches = False
    #: Whether the cursor must record `rng_before_fetch` before every fetch.
    always_saves_rng = False

    def __init__(self, source: Dataset, history: History | None = None) -> None:
        self.source = source
        self.history = history or History(source)

    def size(self) -> int | None:
        return length(self.source)

    def outline(self) -> int:
        return self.history.outline()

    def adapted(self, state: Checkpoint) -> Checkpoint:
        """Return the cursor's saved `state`, fitted to the changes that this source allows."""
        return state

    def continues_alike(self, rng_before_fetch: Checkpoint) -> bool:
        """Return whether the batch after `jump` should be the one that the saved run had."""
        return True

    def state_within_pass(self) -> Checkpoint:
        """Return what `rng_before_fetch` holds besides the random generators."""
        return {}

    def state_between_passes(self) -> Checkpoint:
        return {}

    def load_between_passes(self, state: Checkpoint) -> None:
        pass

    def must_replay(self, rng_before_fetch: Checkpoint) -> bool:
        return True

    def begin(self) -> Iterator[Example]:
        return iter(self.source)

    def jump(self, count: int, rng_before_fetch: Checkpoint) -> Iterator[Example]:
        """Begin a pass after its first `count` batches. Not called if `must_replay` is true."""
        raise NotImplementedError

    def note_finished(self) -> None:
        """Called when a pass is over. Let go of its iterator."""

    def note_started(self) -> None:
        """Called once the iterator from `jump` has given its first batch."""


class Skipped(Replayed):
    """A list, or a loader or pipeline that draws its whole order first and loads by index."""

    replays = False

    def __init__(self, source: Dataset, history: History) -> None:
        super().__init__(source, history)
        self.is_guessed = type(source) not in (*search.LISTS, range, Share)

    def must_replay(self, rng_before_fetch: Checkpoint) -> bool:
        return False

    def jump(self, count: int, rng_before_fetch: Checkpoint) -> Iterator[Example]:
        return skipping.skip(self.source, count)


class Planned(Replayed):
    """A `pt.data.Loader`. Its position counts all ranks' batches, so their number may change."""

    replays = is_guessed = False
    refetches = True

    def __init__(self, source: Loader) -> None:
        super().__init__(source)
        self.always_saves_rng = bool(self.history.generators() or self.history.stateful_parts())
        #: The batch at position `p` has the number `offset + p * world_size + rank` in the epoch.
        #: `offset` is 0 unless the run was resumed on another number of ranks.
        self.offset = 0
        #: It has one entry, unless the run was resumed with another batch size in this epoch.
        self.changes: SizeChanges = [(0, source.sizes)]
        self._pass: Pass | None = None

    @property
    def empty_batches(self) -> int:
        """How many batches of this epoch had no item. Each moves this rank's position by one."""
        return self._pass.empty_batches if self._pass else 0

    def size(self) -> None:
        return None  # `outline` covers the size, and does not depend on the number of ranks.

    def outline(self) -> int:
        return self.source.checksum() + self.history.outline()

    def adapted(self, state: Checkpoint) -> Checkpoint:
        saved, source = state.get('mark', state), self.source
        if 'dealt' not in saved:  # The checkpoint was saved with another source.
            return state
        checksum = state['outline'] - self.history.outline()
        changes = saved['sizes']
        if source.checksum_with(changes[-1][1]) == checksum:  # at most the sizes differ
            state = {**state, 'outline': self.outline()}
        else:
            changes = [(0, source.sizes)]
        return {**state, 'mark': {**saved, 'sizes': changes}} if 'mark' in state else state

    def continues_alike(self, rng_before_fetch: Checkpoint) -> bool:
        ranks, sizes = _ranks.world_size(), self.source.sizes
        has_same_ranks = rng_before_fetch.get('dealt', (0, ranks))[1] == ranks
        return has_same_ranks and rng_before_fetch.get('sizes', [(0, sizes)])[-1][1] == sizes

    def state_within_pass(self) -> Checkpoint:
        parts = {path: part.state_dict() for path, part in self.history.stateful_parts().items()}
        state: Checkpoint = {
            'dealt': (self.offset, _ranks.world_size()),
            'parts': copy.deepcopy(parts),
        }
        if self._pass and (self._pass.bad_items or self.empty_batches):
            state['left_out'] = (self.empty_batches, sorted(self._pass.bad_items))
        return {**self.state_between_passes(), **state}

    def state_between_passes(self) -> Checkpoint:
        return {'dealt': None, 'sizes': self.changes}

    def must_replay(self, rng_before_fetch: Checkpoint) -> bool:
        if 'dealt' not in rng_before_fetch:  # The checkpoint was saved with another source.
            return True
        can_replay = rng_before_fetch['dealt'][0] == 0 and self.continues_alike(rng_before_fetch)
        can_replay = can_replay and len(rng_before_fetch.get('sizes', ())) <= 1
        if not (self.always_saves_rng and self.source.workers and can_replay):
            return False
        # Each worker has a copy of the dataset's state, and only loading can advance that copy.
        items = (self.source.items[index % len(self.source.items)] for index in range(3))
        return bool(self.history.stateful_parts()) or probes.draws(self.history, items)[1]

    def begin(self) -> Iterator[Example]:
        self.offset, self.changes = 0, [(0, self.source.sizes)]
        iterator = iter(self.source)
        self._pass = iterator if isinstance(iterator, Pass) else None  # a subclass may wrap it
        return iterator

    def jump(self, count: int, rng_before_fetch: Checkpoint) -> Iterator[Example]:
        offset, ranks = rng_before_fetch['dealt']
        self.history.restore(rng_before_fetch['parts'])
        empty, bad_items = rng_before_fetch.get('left_out', (0, ()))
        batch, sizes = offset + (count + empty) * ranks, self.source.sizes
        self.offset = batch - (count + empty) * _ranks.world_size()
        self.changes = rng_before_fetch['sizes']
        if self.changes[-1][1] != sizes:
            self.changes = [*self.changes, (batch, sizes)]
        self._pass = self.source.continuing(batch, self.changes)
        self._pass.empty_batches, self._pass.bad_items = empty, set(bad_items)
        return self._pass

    def note_finished(self) -> None:
        self._pass = None


class Declared(Replayed):
    """A source with `state_dict` and `load_state_dict`. Only what they cover is saved."""

    replays = is_guessed = False

    def __init__(self, source: Dataset, history: History | None = None) -> None:
        super().__init__(source, history or History([]))

    def state_within_pass(self) -> Checkpoint:
        return {'source': copy.deepcopy(self.source.state_dict())}

    def state_between_passes(self) -> Checkpoint:
        return self.state_within_pass()

    def load_between_passes(self, state: Checkpoint) -> None:
        if 'source' in state:
            self.source.load_state_dict(state['source'])

    def must_replay(self, rng_before_fetch: Checkpoint) -> bool:
        if 'source' not in rng_before_fetch:
            return True
        source = self.source
        if type(self) is Declared and isinstance(source, DataLoader) and source.num_workers:
            samplers = (source.sampler, source.batch_sampler)
            if any(search.has(x, 'state_dict') for x in samplers):
                return True  # The workers load ahead, so a sampler's state is past the position.
        # Replay if the workers draw random numbers, because the state lacks their generators.
        return any(probes.workers_draw(self.history))

    def jump(self, count: int, rng_before_fetch: Checkpoint) -> Iterator[Example]:
        self.source.load_state_dict(rng_before_fetch['source'])
        return iter(self.source)


class DeclaredWithinPass(Declared):
    """torchdata's StatefulDataLoader, and a Hugging Face stream without a shuffle buffer.

    Their state is a position within one pass. It is not loaded between passes, because the next
    pass would then start at that position.
    """

    def __init__(self, source: Dataset, history: History) -> None:
        super().__init__(source, history)
        self._stream = _hub_stream(source)
        self.is_guessed = self._stream is None

    def state_between_passes(self) -> Checkpoint:
        return {}

    def load_between_passes(self, state: Checkpoint) -> None:
        pass

    def note_started(self) -> None:
        # Clear the loaded state, or the stream would start there whenever this epoch comes again.
        if self._stream is not None:
            self._stream.load_state_dict(None)


def _hub_stream(source: Dataset) -> Dataset:
    inner = source.dataset if isinstance(source, DataLoader) else source
    return inner if search.is_hub_data(inner) and hasattr(inner, 'load_state_dict') else None


def _has_shuffle_buffer(stage: object) -> bool:
    """Return whether a Hugging Face stream has a shuffle buffer, which its state leaves out."""
    inner = [value for key, value in vars(stage).items() if 'iterable' in key]
    stages = [x for value in inner for x in (value if isinstance(value, list) else [value])]
    is_buffer = 'Buffer' in type(stage).__name__
    return is_buffer or any(_has_shuffle_buffer(x) for x in stages if hasattr(x, '__dict__'))


def _lhotse_loses_its_place(history: History) -> bool:
    """Return whether a lhotse sampler's state may lead to other batches than the saved ones.

    Loading that state samples the epoch again. It counts filtered cuts as batches, and advances the
    generators and counters of transforms, of other samplers, and of cuts that are changed lazily.
    A sampler with a `constraint` has no state at all.
    """
    samplers = [part for part in history.parts() if search.is_lhotse(part, 'CutSampler')]
    kinds = {type(x) for sampler in samplers for x in search.reachable(sampler).values()}
    lazy = {k for k in kinds if k.__module__.startswith(('lhotse.lazy', 'lhotse.shar'))}
    used = {*lazy, *map(type, samplers), *(type(vars(x)['_filter_fn']) for x in samplers)}
    is_plain = {kind.__name__ for kind in used} <= _PLAIN_LHOTSE
    return not is_plain or any(x['_transforms'] or x.get('constraint') for x in map(vars, samplers))


def kind_of(source: Dataset) -> Replayed:
    if isinstance(source, Loader):
        return Planned(source)
    stream = _hub_stream(source)
    if stream is None and search.has_state(source):
        return Declared(source)
    history = History(source)
    saves_position = stream is source or skipping.is_stateful_loader(source)
    saves_position = saves_position and not _lhotse_loses_its_place(history)
    if saves_position and stream is None and not hasattr(source, 'next_iter_state'):
        return Declared(source, history)  # A DataLoader with state, but not torchdata's.
    if saves_position and not (stream is not None and _has_shuffle_buffer(stream)):
        return DeclaredWithinPass(source, history)
    if skipping.can_skip(source) and not history.stateful_parts():
        return Skipped(source, history)
    kind = Replayed(source, history)
    # Do not probe a one-off iterator, which would be used up, or a stream, which would download.
    kind.is_guessed = stream is None and not isinstance(source, Iterator)
    return kind
