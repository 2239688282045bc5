"""The kinds of source: what each saves of itself, and how it gets back into a pass."""

import copy
from collections.abc import Iterator

from torch.utils.data import DataLoader

from padertrainer import _ranks
from padertrainer._types import Checkpoint, Dataset, Example
from padertrainer.data.loader import Loader
from padertrainer.data.module import length
from padertrainer.data.position import probes, search, skipping
from padertrainer.data.position.history import History


class Replayed:
    """Any iterable. Its state is searched for, and a pass is repeated up to the position."""

    #: Whether a resume may have to load the examples before the position.
    replays = True
    #: Whether a probe must confirm that `history` holds all the state.
    is_guessed = True
    #: Whether a resume always fetches the pending example again, so that it is never stored.
    refetches = False
    #: Whether that takes a mark before every fetch.
    always_marks = False

    def __init__(self, source: Dataset, history: History | None = None) -> None:
        self.source = source
        self.history = history or History(source)

    def size(self) -> int | None:
        return length(self.source)

    def outline(self) -> int:
        return self.history.outline()

    def state_within_pass(self) -> Checkpoint:
        """Return what a mark holds besides the generators."""
        return {}

    def state_between_passes(self) -> Checkpoint:
        return {}

    def load_between_passes(self, state: Checkpoint) -> None:
        pass

    def must_replay(self, mark: Checkpoint) -> bool:
        return True

    def begin(self) -> Iterator[Example]:
        return iter(self.source)

    def jump(self, count: int, mark: Checkpoint) -> Iterator[Example]:
        """Begin a pass after its first `count` examples, unless `must_replay`."""
        raise NotImplementedError

    def note_started(self) -> None:
        """Called once the iterator from `jump` has given its first example."""


class Skipped(Replayed):
    """A list, or a loader or pipeline that draws its whole order first and loads by index."""

    replays = False

    def __init__(self, source: Dataset, history: History) -> None:
        super().__init__(source, history)
        self.is_guessed = type(source) not in (list, tuple, range)

    def must_replay(self, mark: Checkpoint) -> bool:
        return False

    def jump(self, count: int, mark: Checkpoint) -> Iterator[Example]:
        return skipping.skip(self.source, count)


class Planned(Replayed):
    """Our Loader. Its position is a count over all ranks, so their number may change."""

    replays = is_guessed = False
    refetches = True

    def __init__(self, source: Loader) -> None:
        super().__init__(source)
        self.always_marks = bool(self.history.generators() or self.history.stateful_parts())
        #: The batch with which this process began to deal, less a round for each skipped example.
        self.offset = 0

    def size(self) -> None:
        return None  # `outline` covers it, for any number of ranks

    def outline(self) -> int:
        return self.source.checksum() + self.history.outline()

    def state_within_pass(self) -> Checkpoint:
        parts = {path: part.state_dict() for path, part in self.history.stateful_parts().items()}
        return {'dealt': (self.offset, _ranks.world_size()), 'parts': copy.deepcopy(parts)}

    def state_between_passes(self) -> Checkpoint:
        return {'dealt': None}

    def must_replay(self, mark: Checkpoint) -> bool:
        if 'dealt' not in mark:  # the run has so far had another source
            return True
        if not (
            self.always_marks and self.source.workers and mark['dealt'] == (0, _ranks.world_size())
        ):
            return False
        # The workers' copies of the dataset's own state move on only by loading.
        items = (self.source.dataset[index % len(self.source.dataset)] for index in range(3))
        return bool(self.history.stateful_parts()) or probes.draws(self.history, items)[1]

    def begin(self) -> Iterator[Example]:
        self.offset = 0
        return iter(self.source)

    def jump(self, count: int, mark: Checkpoint) -> Iterator[Example]:
        offset, ranks = mark['dealt']
        self.history.restore(mark['parts'])
        batch = offset + count * ranks
        self.offset = batch - count * _ranks.world_size()
        return self.source.starting_at(batch)


class Declared(Replayed):
    """A source with `state_dict` and `load_state_dict`. Its insides are its own business."""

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

    def must_replay(self, mark: Checkpoint) -> bool:
        return 'source' not in mark

    def jump(self, count: int, mark: Checkpoint) -> Iterator[Example]:
        self.source.load_state_dict(mark['source'])
        return iter(self.source)


class DeclaredWithinPass(Declared):
    """torchdata's StatefulDataLoader, and a Hugging Face stream without a shuffle buffer.

    Their state is a place in one pass. Loaded between passes, it would cut the next one short.
    """

    def __init__(self, source: Dataset, history: History) -> None:
        super().__init__(source, history)
        self._stream = _hub_stream(source)
        self.is_guessed = self._stream is None

    def state_between_passes(self) -> Checkpoint:
        return {}

    def load_between_passes(self, state: Checkpoint) -> None:
        pass

    def must_replay(self, mark: Checkpoint) -> bool:
        # The state holds no worker's generator.
        return super().must_replay(mark) or any(probes.workers_draw(self.history))

    def note_started(self) -> None:
        if self._stream is not None:  # or it would start there whenever this epoch comes again
            self._stream.load_state_dict(None)


def _hub_stream(source: Dataset) -> Dataset:
    inner = source.dataset if isinstance(source, DataLoader) else source
    return inner if search.is_hub_data(inner) and hasattr(inner, 'load_state_dict') else None


def _has_shuffle_buffer(stage: object) -> bool:
    """The state of a Hugging Face stream leaves out what is in such a buffer."""
    inner = [value for key, value in vars(stage).items() if 'iterable' in key]
    stages = [x for value in inner for x in (value if isinstance(value, list) else [value])]
    is_buffer = 'Buffer' in type(stage).__name__
    return is_buffer or any(_has_shuffle_buffer(x) for x in stages if hasattr(x, '__dict__'))


def kind_of(source: Dataset) -> Replayed:
    if isinstance(source, Loader):
        return Planned(source)
    stream = _hub_stream(source)
    if stream is None and search.has_state(source):
        return Declared(source)
    history = History(source)
    has_pair = stream is source or skipping.is_stateful_loader(source)
    if has_pair and not (stream is not None and _has_shuffle_buffer(stream)):
        return DeclaredWithinPass(source, history)
    if skipping.can_skip(source) and not history.stateful_parts():
        return Skipped(source, history)
    kind = Replayed(source, history)
    # Trying a one-off iterator would use it up, and trying a stream would start a download.
    kind.is_guessed = stream is None and not isinstance(source, Iterator)
    return kind
