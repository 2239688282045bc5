"""The training data of a run: its epochs, the batches of each update, and data modules."""

from __future__ import annotations

import contextlib
import copy
import math
import sys
import warnings
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import TYPE_CHECKING

from torch.utils.data import DataLoader

from padertrainer import _console, _random, _ranks
from padertrainer._types import Batches, Checkpoint, Dataset, Example
from padertrainer.checkpoint.migrations import positions
from padertrainer.data.loader import Loader
from padertrainer.data.module import DataModule, check_iterable, length
from padertrainer.data.position.cursor import END, Cursor, warn_inexact
from padertrainer.train.faults.stopping import is_stop
from padertrainer.train.requests import Requests, Stop
from padertrainer.train.signals.handlers import Signals
from padertrainer.train.signals.workers import loads_data

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer


def _settings_of(source: Dataset) -> Checkpoint:
    if isinstance(source, Loader):
        return {f'Loader.{key}': value for key, value in source.settings().items()}
    return {'DataLoader.batch_size': source.batch_size} if isinstance(source, DataLoader) else {}


class TrainData:
    """Owns the position in the data, and hands out the batches of one update at a time.

    If the data raises StopTraining, or fails after a signal, the update gets the batches so far
    and a stop is added to `requests`. Without `replay`, a resume that would have to load a part of
    its epoch again starts that epoch anew.
    """

    def __init__(
        self,
        data: Dataset,
        trainer: Trainer,
        signals: Signals,
        requests: Requests,
        replay: bool,
    ) -> None:
        self._trainer, self._signals, self._requests = trainer, signals, requests
        self._replays = replay
        self._module = data if isinstance(data, DataModule) else None
        self.cursor = Cursor([] if self._module else data)
        #: The arguments of the last source, by which two runs are compared.
        self.settings = _settings_of(data)
        # the counters and states with which the module built its dataset
        self._built: Checkpoint | None = None
        self._saved: Checkpoint | None = None  # the loaded state, until `seek` has applied it
        self._source_has_stopped = self._source_has_failed = False
        self.in_epoch = self.must_seek = False
        #: False for a stored run that began before the trainer divided data among the ranks.
        self.divides = True
        #: Whether the run is saved, or was resumed, at a fetch that has failed on some rank.
        self.is_at_failed_fetch = False
        #: On that rank, the state of the global generators once `seek` has repeated the fetch.
        self.random_after_seek: Checkpoint | None = None
        self._update_began = self._loading = self._longest_fetch = self._training = 0.0  # seconds
        self._updates, self._has_advised = 0, False

    def divide(self) -> None:
        """Called once the saved state is loaded."""

    def _own_part(self, source: Dataset) -> Dataset:
        return source

    def drawing_alike(self) -> contextlib.AbstractContextManager[None]:
        """Return the context in which hooks and data modules prepare an epoch."""
        return contextlib.nullcontext()

    def updates_per_epoch(self) -> int | None:
        count = length(self.cursor.source)
        return math.ceil(count / self._trainer.virtual_minibatch_size) if count else None

    # Epochs

    def _circumstances(self, module: DataModule) -> Checkpoint:
        """Return what `train_dataset()` may depend on, so that a resume can call it alike."""
        counters = {'iteration': self._trainer.iteration, 'epoch': self._trainer.epoch}
        state = copy.deepcopy(module.state_dict())
        return {**counters, 'random': _random.get_state(), 'module': state}

    def _build(self, built: Checkpoint) -> None:
        assert self._module is not None
        self._built = built
        # The module may read the trainer's counters, so a resume shows it those of its first call.
        trainer, now = self._trainer, (self._trainer.iteration, self._trainer.epoch)
        trainer.iteration, trainer.epoch = built['iteration'], built['epoch']
        try:
            source = self._module.train_dataset()
        finally:
            trainer.iteration, trainer.epoch = now
        check_iterable('train_dataset()', source)
        order, self.cursor = self.cursor.order, Cursor(self._own_part(source), self.cursor.passes)
        self.cursor.order = order
        self.settings.clear()
        self.settings.update(_settings_of(source))

    def _needs_a_new_dataset(self) -> bool:
        every = self._module.reload_every_n_epochs if self._module is not None else 0
        is_due = self._built is None or bool(every and self.cursor.passes % every == 0)
        return self._module is not None and is_due

    def announce_epoch(self) -> None:
        """Called before `on_train_epoch_start`. `begin_epoch` is called after it."""
        if not self._needs_a_new_dataset():
            self.cursor.announce_pass()

    @loads_data
    def begin_epoch(self) -> None:
        self._renew_dataset()
        self._begin_pass()

    def _renew_dataset(self) -> None:
        self._update_began = perf_counter()
        if self._module is not None and self._needs_a_new_dataset():
            with self.drawing_alike():
                self._build(self._circumstances(self._module))

    def _begin_pass(self) -> None:
        self.cursor.begin()
        self.in_epoch = True
        duration = perf_counter() - self._update_began
        self._loading += duration
        self._training += duration
        self._trainer.train_timer.timings['time_per_data_loading'].append(duration)

    def end_epoch(self) -> None:
        self.cursor.finish()
        self.in_epoch = False

    def close(self) -> None:
        """Let a loader's workers go now, and not when the garbage collector finds the run."""
        self.cursor.finish()
        self.cursor, self._module = Cursor([]), None

    # Batches

    def next_batches(self) -> Batches:
        """Return the batches of one update. Each is fetched when its turn comes."""
        self._update_began = perf_counter()
        size, cursor = self._trainer.virtual_minibatch_size, self.cursor
        return self._take(size) if size > 1 else [(cursor.position, cursor.take(), False)]

    def _take(self, size: int) -> Iterator[tuple[int, Example, bool]]:
        cursor = self.cursor
        yield cursor.position, cursor.take(), False
        for _ in range(size - 1):
            self._fetch(False)
            if self._source_has_failed:
                warn_inexact('its last update was made with fewer batches, as loading had failed')
            if self._source_has_stopped or cursor.pending is END:
                return
            yield cursor.position, cursor.take(), False

    def put_back(self, example: Example) -> None:
        """Undo handing out the last batch, so that a resume starts with it."""
        self.cursor.put_back(example)

    def fetch(self, may_save: bool) -> bool:
        """Fetch the next update's first batch, and return False if this rank has none.

        With `may_save`, the random state from before the fetch is kept for a checkpoint.
        """
        try:
            self._fetch(may_save)
        except Exception as error:
            if not self.cursor.can_repeat_fetch():
                raise
            self._requests.fail(error)
        self._training += perf_counter() - self._update_began
        self._updates += 1
        if self._updates == 1:  # the first update also starts workers and fills caches
            self._loading = self._longest_fetch = self._training = 0.0
        elif self._loading > self._training / 3 and not self._has_advised:
            self._advise_of_slow_loading()
        return self.cursor.pending is not END

    @loads_data
    def _fetch(self, keeps_rng: bool) -> None:
        start = perf_counter()
        try:
            if not self._source_has_stopped:
                self.cursor.fetch(keeps_rng)
        except Exception as error:
            if not (is_stop(error) or self._signals.received):
                raise
            self._source_has_stopped, self._source_has_failed = True, not is_stop(error)
            if self._source_has_failed:  # the signal has ended a worker, or a program that it ran
                print(f'After the signal, loading failed: {error!r}', file=sys.stderr)
            self._requests.add(Stop(self._signals.received * self._source_has_failed))
        duration = perf_counter() - start
        self._loading += duration
        if duration > self._longest_fetch:
            self._longest_fetch = duration
        self._trainer.train_timer.timings['time_per_data_loading'].append(duration)

    def _advise_of_slow_loading(self) -> None:
        usual = self._loading - self._longest_fetch  # one pause may be the garbage collector's
        if self._updates > 5 and usual > max(0.25, 0.001 * self._updates):
            self._has_advised = True
            _console.say(
                f'Loading data takes {self._loading / self._training:.0%} of the training time. '
                'Try pt.data.Loader(workers=...), or caching the features.'
            )

    # Saving and resuming

    def state_dict(self) -> Checkpoint:
        if self._saved is not None:
            return self._saved
        state: Checkpoint = {'cursor': self.cursor.state_dict()}
        if self.is_at_failed_fetch:
            state['own_fetch_failed'] = self._requests.error is not None
        if self._module is not None:
            state.update(built=self._built, module=self._module.state_dict())
        return state

    def load_state_dict(self, state: Checkpoint) -> None:
        """Note where the data had got to. Going there can take long, so `seek` does it later."""
        self._saved, self.must_seek = state, True
        self.is_at_failed_fetch = 'own_fetch_failed' in state
        self.in_epoch = 'position' in state['cursor']
        if self._module is not None and state.get('module') is not None:
            self._module.load_state_dict(copy.deepcopy(state['module']))

    @loads_data
    def seek(self, tick: Callable[[Example], None], was_edited: Callable[[], bool]) -> bool:
        """Go to the position that was loaded. Return False if a rank has no batch left there.

        `tick` is called for each batch that is loaded only to get there. `was_edited` tells, once a
        data module has built its dataset, whether the script has changed the Loader.
        """
        state, module, replay = self._saved, self._module, self._replays
        assert state is not None
        saved = state['cursor']
        self.cursor.passes = saved['passes']
        if module is not None and (state.get('built') or self.in_epoch):
            self._build_again(module, state.get('built') or self._circumstances(module))
        self.cursor.was_edited = was_edited()
        if 'from_ranks' in saved and not self.cursor.takes_over(saved):
            if _ranks.rank() == 0:
                warn_of_lost_position(saved['from_ranks'], self._trainer.epoch)
            saved, self.cursor.passes, self.in_epoch = {}, 0, False
        if 'length' in saved and (module is None or self._built is not None):
            saved = positions.upgraded(saved, self.cursor)
            count = 0 if replay else int(_ranks.maxima(self.cursor.replay_count(saved))[0])
            positions.load_cursor(self.cursor, saved, tick, ends_pass=count > 0)
            if count:
                self.in_epoch = False
                if _ranks.rank() == 0:
                    warnings.warn(
                        f'The resume is not exact: with replay=False, epoch {self._trainer.epoch} '
                        f'starts again, to save loading {count:,} batches. pt.data.Loader '
                        'resumes exactly and at once.',
                        stacklevel=2,
                    )
        self._saved, self.must_seek, self.is_at_failed_fetch = None, False, False
        if state.get('own_fetch_failed'):
            self.random_after_seek = self.cursor.random_after_seek
        self._note_resumed(saved)
        if not (self.in_epoch and _ranks.anyone(self.cursor.pending is END)):
            return True
        self.cursor.finish()  # the data has shrunk, or there are now more ranks
        self.in_epoch = False
        return False

    def _note_resumed(self, saved: Checkpoint) -> None:
        """Called with the cursor's saved state, once `seek` has got there."""

    def _build_again(self, module: DataModule, built: Checkpoint) -> None:
        now = copy.deepcopy(module.state_dict())
        with _random.preserved():
            _random.set_state(built['random'])
            if built['module'] is not None:
                module.load_state_dict(copy.deepcopy(built['module']))
            self._build(built)
        if now is not None:
            module.load_state_dict(now)


def warn_of_lost_position(ranks: int, epoch: int) -> None:
    origin, remedy = 'does not say how much of the data was read', ''
    if ranks:
        origin = f'is from {ranks} ranks, not {_ranks.world_size()}'
        remedy = ' A pt.data.Loader would go on at the same batch.'
    warnings.warn(
        f'The checkpoint {origin}. Weights, optimizer and counters are restored, but epoch '
        f'{epoch} starts again from its first batch.{remedy}',
        stacklevel=2,
    )
