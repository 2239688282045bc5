"""The training examples of a run: epochs, windows, data modules and the ranks' shares."""

import copy
import math
import sys
import warnings
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Protocol

from torch.utils.data import IterableDataset

from padertrainer import _console, _random, _ranks
from padertrainer._types import Checkpoint, Dataset, Example
from padertrainer.data.loader import Loader
from padertrainer.data.module import DataModule, check_iterable, length
from padertrainer.data.position import probes
from padertrainer.data.position.cursor import END, Cursor, warn_inexact
from padertrainer.data.position.digest import digest
from padertrainer.train.compute.parallel import Window
from padertrainer.train.compute.timer import ContextTimerDict
from padertrainer.train.engine.requests import Requests
from padertrainer.train.faults.stopping import is_stop
from padertrainer.train.signals.handlers import Signals


class Counters(Protocol):
    """The part of a trainer that a feed uses."""

    iteration: int
    epoch: int
    virtual_minibatch_size: int
    train_timer: ContextTimerDict


class TrainData:
    """Owns the cursor, and hands out the examples of one update at a time.

    StopTraining from the data becomes a request, and ends the window that is being filled.
    """

    def __init__(
        self, data: Dataset, counters: Counters, requests: Requests, signals: Signals
    ) -> None:
        self._counters, self._requests, self._signals = counters, requests, signals
        self._source_has_stopped = False
        self._module = data if isinstance(data, DataModule) else None
        self._has_peers = _ranks.world_size() > 1
        self._cursor = Cursor([] if self._module else data)
        self._built: Checkpoint | None = None  # the circumstances of the module's dataset
        self._saved: Checkpoint | None = None  # where `seek` has yet to go
        self._left_out: list[int] = []
        self._reported = self._ranks_share_a_seed = False
        self._sure_length, self._all_are_sure = 0, False
        self.in_epoch = False
        self._loading = self._training = 0.0  # seconds
        self._updates = 0
        self._advised = False

    @property
    def must_seek(self) -> bool:
        return self._saved is not None

    def updates_per_epoch(self) -> int | None:
        count = length(self._cursor.source)
        return math.ceil(count / self._counters.virtual_minibatch_size) if count else None

    def _circumstances(self, module: DataModule) -> Checkpoint:
        """Return what `train_dataset()` may depend on, so that a resume can call it alike."""
        counters = {'iteration': self._counters.iteration, 'epoch': self._counters.epoch}
        state = copy.deepcopy(module.state_dict())
        return {**counters, 'random': _random.get_state(), 'module': state}

    def _build(self, built: Checkpoint) -> None:
        assert self._module is not None
        self._built = built
        # The module may read the trainer's counters, so a resume shows it those of its first call.
        counters, now = self._counters, (self._counters.iteration, self._counters.epoch)
        counters.iteration, counters.epoch = built['iteration'], built['epoch']
        try:
            source = self._module.train_dataset()
        finally:
            counters.iteration, counters.epoch = now
        check_iterable('train_dataset()', source)
        self._cursor = Cursor(source, self._cursor.passes)

    def _needs_a_new_dataset(self) -> bool:
        every = self._module.reload_every_n_epochs if self._module is not None else 0
        is_due = self._built is None or bool(every and self._cursor.passes % every == 0)
        return self._module is not None and is_due

    def announce_epoch(self) -> None:
        """Called before `on_train_epoch_start`, and `begin_epoch` after it."""
        if not self._needs_a_new_dataset():
            self._cursor.announce_pass()

    def begin_epoch(self) -> None:
        start = perf_counter()
        passes = self._cursor.passes
        if self._module is not None and self._needs_a_new_dataset():
            self._build(self._circumstances(self._module))
        random = digest(_random.get_state()) if self._has_peers and passes == 0 else None
        self._cursor.begin()
        self._note_length()
        self.in_epoch = True
        self._note_time(start)
        if random is not None:
            self._compare_ranks(random)

    def _compare_ranks(self, random: int) -> None:
        """Warn if the ranks start on the same example, or would augment theirs alike."""
        examples, states = zip(*_ranks.gather((digest(self._cursor.pending), random)), strict=True)
        if _ranks.rank() != 0 or isinstance(self._cursor.source, Loader):
            return
        if len(set(examples)) == 1:
            warnings.warn(
                'All ranks start on the same example: the data is not sharded. Give each its '
                'part with pt.data.Loader, pt.data.shard or a DistributedSampler.',
                stacklevel=2,
            )
        elif len(set(states)) == 1:
            source = self._cursor.source
            reseeds = getattr(source, 'worker_init_fn', None) or getattr(source, 'generator', None)
            self._ranks_share_a_seed = True
            if not reseeds and probes.workers_draw(self._cursor.history)[0]:
                self._warn_of_equal_draws()

    def _warn_of_equal_draws(self) -> None:
        self._ranks_share_a_seed = False
        warnings.warn(
            'All ranks have the same seed, so they draw the same random numbers to augment their '
            'data. Use pt.data.Loader, or call pt.seed_everything(seed + trainer.rank).',
            stacklevel=2,
        )

    def _note_time(self, start: float) -> None:
        duration = perf_counter() - start
        self._loading += duration
        self._counters.train_timer.timings['time_per_data_loading'].append(duration)

    def watch(self, seconds: float) -> None:
        """Called with the time of each update: say once if loading takes a large share."""
        if not self._updates:  # the first one also starts workers and fills caches
            seconds = self._loading = 0.0
        self._training += seconds
        self._updates += 1
        if self._advised or self._loading < self._training / 3:
            return
        if self._updates > 5 and self._loading > max(0.25, 0.001 * self._updates):
            self._advised = True
            _console.say(
                f'Loading data takes {self._loading / self._training:.0%} of the training time. '
                'Try pt.data.Loader(workers=...), or caching the features.'
            )

    def _take(self, size: int) -> Iterator[tuple[int, Example]]:
        cursor = self._cursor
        yield cursor.position, cursor.take()
        for _ in range(size - 1):
            self.fetch(mark=False)
            if self._source_has_stopped and not self._requests.stop:
                warn_inexact('its last update was made with fewer examples, as loading had failed')
            if self._source_has_stopped or cursor.pending is END:
                return
            yield cursor.position, cursor.take()

    def put_back(self, example: Example) -> None:
        """Hand out the last example again, after a resume."""
        self._cursor.put_back(example)

    def window(self) -> Window:
        """Return the index and example for each part of one update.

        With several ranks it is a list, of the same length on all unless a source fails.
        """
        size = self._counters.virtual_minibatch_size
        if not self._has_peers:
            cursor = self._cursor
            return self._take(size) if size > 1 else [(cursor.position, cursor.take())]
        is_promised, self._all_are_sure = self._all_are_sure, False
        has_any = self._cursor.pending is not END and not self._source_has_stopped
        examples = list(self._take(size)) if has_any else []
        if is_promised and len(examples) < size:
            self._warn_of_short_window()
        if is_promised or size == 1:
            return examples
        common = -int(_ranks.maxima(-len(examples))[0])
        self._left_out += [index for index, _ in examples[common:]]
        return examples[:common]

    def is_sure_of_more(self) -> bool:
        """Whether the source's length leaves a whole window after this one, and one to spare."""
        return self._cursor.position + self._counters.virtual_minibatch_size < self._sure_length

    def note_all_are_sure(self) -> None:
        self._all_are_sure = True

    def _note_length(self) -> None:
        source = self._cursor.source  # torch calls the length of a stream an estimate
        is_stream = isinstance(getattr(source, 'dataset', source), IterableDataset)
        is_stream = is_stream or isinstance(source, IterableDataset)
        self._sure_length = 0 if is_stream or not self._has_peers else length(source) or 0

    def _warn_of_short_window(self) -> None:
        """The other ranks have relied on the length, and are in this update already."""
        self._sure_length = 0
        cause = 'stopped' if self._source_has_stopped else 'run out'
        warnings.warn(
            f'train_dataset has {cause} before its length, so the update at iteration '
            f'{self._counters.iteration} lacks examples of rank {_ranks.rank()}, and a resume from '
            'here is not exact. Give it no length if it may end early.',
            stacklevel=2,
        )

    def fetch(self, mark: bool) -> bool:
        """Fetch the next example; return False if this rank has none."""
        start = perf_counter()
        try:
            if not self._source_has_stopped:
                self._cursor.fetch(mark)
        except Exception as error:
            if self._signals.received and not is_stop(error):  # it has ended a worker or its tool
                self._requests.signal = self._signals.received
                print(f'After the signal, loading failed: {error!r}', file=sys.stderr)
            else:
                self._requests.absorb(error)
            self._source_has_stopped = True
        self._note_time(start)
        if self._ranks_share_a_seed and self._cursor.drawn:
            self._warn_of_equal_draws()
        return self._cursor.pending is not END

    def end_epoch(self) -> None:
        if self._has_peers:
            self._report_left_out()
        self._cursor.finish()
        self.in_epoch = self._all_are_sure = False

    def close(self) -> None:
        """Let a loader's workers go now, and not when the garbage collector finds the run."""
        self._cursor.finish()
        self._cursor, self._module = Cursor([]), None

    def _report_left_out(self) -> None:
        count = len(self._left_out)
        self._left_out = []
        # Reading on leaves a source with state at its end; an endless one must not hold us up.
        limit = count + (length(self._cursor.source) or 1000)
        while count < limit and self._cursor.take() is not END:
            count += 1
        counts = [int(count) for count in _ranks.columns(count)[0]]
        if any(counts) and not self._reported:
            self._reported = True
            _console.say(
                f'An epoch ends when the first rank runs out of data. Epoch {self._counters.epoch} '
                f'left out {sum(counts)} examples, by rank {counts}.'
            )

    def state_dict(self) -> Checkpoint:
        if self._saved is not None:
            return self._saved
        state: Checkpoint = {'cursor': self._cursor.state_dict()}
        if self._module is not None:
            state.update(built=self._built, module=self._module.state_dict())
        return state

    def load_state_dict(self, state: Checkpoint) -> None:
        """Note the position. Getting there can take long, and waits for `seek`."""
        self._saved = state
        self.in_epoch = 'position' in state['cursor']
        if self._module is not None and state.get('module') is not None:
            self._module.load_state_dict(copy.deepcopy(state['module']))

    def seek(self, replay: bool, tick: Callable[[], None]) -> bool:
        """Go to the position that was loaded. Return False if that epoch has no round left.

        Without `replay`, an epoch whose examples would have to be loaded again starts anew.
        """
        state, module = self._saved, self._module
        assert state is not None
        saved = state['cursor']
        self._cursor.passes = saved['passes']
        if module is not None and (state.get('built') or self.in_epoch):
            self._build_again(module, state.get('built') or self._circumstances(module))
        if 'length' in saved and (module is None or self._built is not None):
            count = 0 if replay else int(_ranks.maxima(self._cursor.replay_count(saved))[0])
            self._cursor.load_state_dict(saved, tick, ends_pass=count > 0)
            if count:
                self.in_epoch = False
                if _ranks.rank() == 0:
                    warnings.warn(
                        f'The resume is not exact: with replay=False, epoch {self._counters.epoch} '
                        f'starts again, to save loading {count:,} examples. pt.data.Loader '
                        'resumes exactly and at once.',
                        stacklevel=2,
                    )
        self._saved, ranks = None, _ranks.world_size()
        dealt, among = saved.get('mark', {}).get('dealt', (0, ranks))
        if among == ranks and dealt <= (self._cursor.position + 1) * ranks:
            self._note_length()  # else other ranks have shared this epoch, and it says nothing
        if not (self.in_epoch and _ranks.anyone(self._cursor.pending is END)):
            return True
        self._cursor.finish()  # the data has shrunk, or there are now more ranks
        self.in_epoch = False
        return False

    def _build_again(self, module: DataModule, built: Checkpoint) -> None:
        now = copy.deepcopy(module.state_dict())
        with _random.preserved():
            _random.set_state(built['random'])
            if built['module'] is not None:
                module.load_state_dict(copy.deepcopy(built['module']))
            self._build(built)
        if now is not None:
            module.load_state_dict(now)
