"""Writing a row for each update into the run's record."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import os
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch

from padertrainer import _ranks
from padertrainer._checks import is_number
from padertrainer._nested import leaves
from padertrainer._types import Batches, Checkpoint, Example, Output, Review, Summary, UserValue
from padertrainer.checkpoint import encoding, files
from padertrainer.data.loader import Loader
from padertrainer.data.position.digest import digest
from padertrainer.history.record import FOLDER, INDEX, ROW, ROWS, VERSION
from padertrainer.train.core.run import Run
from padertrainer.train.core.state import Reason
from padertrainer.train.faults.finite_state import NotFinite
from padertrainer.train.history.numbers import Numbers, Rows
from padertrainer.train.hooks import Phase
from padertrainer.train.optim.optimizer_state import saved_groups
from padertrainer.train.optimizer import by_name

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer

#: Rows are written this many at a time, and before each save. The ranks then add up their losses.
_ROWS_PER_WRITE = 100
#: What the save after a rollback changes in its target file, besides the optimizers' groups.
_REPLACED = ('run', 'hooks', 'training', 'loss_scale')


class Recorder:
    """Checkpoints hold the number of rows and the events, and a resume cuts the record to these.

    A rollback cuts nothing, but adds an event. A disk error loses rows and ends no run.
    """

    def __init__(self, trainer: Trainer, run: Run, seed: int) -> None:
        self._trainer, self._run, self._seed = trainer, run, seed
        self._folder = trainer.storage_dir / FOLDER
        self._optimizer = next(iter(by_name(trainer.optimizer).values()))
        self._norm_keys = [
            f'{x}_grad_norm' if x else 'grad_norm' for x in by_name(trainer.optimizer)
        ]
        self._numbers = Numbers(torch.device(trainer.device or 'cpu'))
        self._count = self._written = 0  # of rows
        self._has_warned = False
        self._events: list[Checkpoint] = []
        self._events_on_disk: int | None = None
        self._synced = (-1, -1)
        self._rows: Rows = []
        self._losses: list[UserValue] = []  # of this update: each batch's loss, and its weight
        self._norms: list[UserValue] = []
        self._rate: UserValue = None
        self._data_epoch = self._data_checksum = self._offset = 0
        self._stride = 1
        self._loaded: Checkpoint = {}

        loaders = {Reason.RESUME: self._resume, Reason.ROLLBACK: self._roll_back}
        run.state.add('record', self._state, loaders)
        update, events = run.update, run.events
        update.report = partial(self._report, update.report)
        update.run = partial(self._update, update.run)
        events.post_optimize = partial(self._post_optimize, events.post_optimize)
        events.on_load_checkpoint = partial(self._note_loaded, events.on_load_checkpoint)
        run.seek = partial(self._seek, run.seek)
        run.begin_epoch = partial(self._begin_epoch, run.begin_epoch)
        run.settle = partial(self._settle, run.settle)
        run.close = partial(self._close, run.close)

    def add_event(self, kind: str, **facts: UserValue) -> None:
        """Note something that happens before the next update."""
        place = {'row': self._count, 'iteration': self._trainer.iteration}
        self._events.append({'kind': kind, **place, **facts})

    # Each update

    def _report(
        self,
        inner: Callable[[UserValue, Example, Output, Review], None],
        loss: UserValue,
        example: Example,
        output: Output,
        review: Review,
    ) -> None:
        if loss is not None:
            value = review.get('scalars', review).get('loss', loss)
            weight = review.get('weight', 1.0)
            if type(value) is not float or type(weight) is not float:
                value, weight = self._numbers.keep(value), self._numbers.keep(weight)
            self._losses += value, weight
        inner(loss, example, output, review)

    def _post_optimize(self, inner: Callable[[Summary], None], summary: Summary) -> None:
        rate = self._optimizer.optimizer.param_groups[0].get('lr')
        self._rate = rate if type(rate) is float else self._numbers.keep(rate)
        if summary and (scalars := summary.get('scalars')):
            for key in self._norm_keys:
                if key in scalars:
                    self._norms.append(self._numbers.keep(scalars[key]))
        inner(summary)

    def _update(self, inner: Callable[[Batches], None], batches: Batches) -> None:
        cursor = self._run.data.cursor
        # A list has been taken from the data already. An iterator takes its batches later.
        taken = batches if type(batches) is list else None
        first = taken[0][0] if taken else cursor.position
        self._losses, self._norms, self._rate = [], [], None
        if not self._rows:
            self._numbers.begin_rows()
        try:
            inner(batches)
        except NotFinite:  # this is the update that the user will want to see
            self._add_row(first, len(taken) if taken else cursor.position - first, True)
            raise
        count = len(taken) if taken else cursor.position - first
        self._add_row(first, count, self._run.update.was_dropped)
        if len(self._rows) == _ROWS_PER_WRITE:
            self._flush(waits=False)

    def _add_row(self, first: int, count: int, dropped: bool) -> None:
        rate = self._rate
        if rate is None:
            rate = self._numbers.keep(self._optimizer.optimizer.param_groups[0].get('lr'))
        position = self._offset + first * self._stride
        place = position, self._data_epoch, self._data_checksum, count, dropped
        self._rows.append((self._losses, self._norms, rate, self._trainer.iteration, place))
        self._count += 1

    # The place in the data

    def _seek(self, inner: Callable[[], bool]) -> bool:
        goes_on = inner()
        if self._run.data.in_epoch and self._note_data() and self._data_checksum:
            self._data_checksum = _checksum(self._run.data.cursor.pending)
        return goes_on

    def _begin_epoch(self, inner: Callable[[], None]) -> None:
        inner()
        self._note_data()
        self._data_checksum = _checksum(self._run.data.cursor.pending)

    def _note_data(self) -> bool:
        """Return whether a Loader has other arguments than the last event says, and add one."""
        cursor = self._run.data.cursor
        self._data_epoch, self._offset, self._stride, facts = cursor.passes - 1, 0, 1, None
        if planned := cursor.planned():
            loader: Loader = planned.source
            self._data_epoch = loader.seed_and_epoch()[1]
            self._offset, self._stride = planned.offset, _ranks.world_size()
            sizes = [[first, list(sizes)] for first, sizes in planned.changes]
            is_pure = not planned.always_saves_rng
            facts = {'checksum': loader.checksum(), 'sizes': sizes, 'is_pure': is_pure}
        last = next((x['loader'] for x in reversed(self._events) if x['kind'] == 'data'), None)
        if facts != last:
            self.add_event('data', loader=facts)
        return facts != last

    # Writing

    def _flush(self, waits: bool, alone: bool = False) -> None:
        """Unless it `waits`, a GPU's values are only sent off, and are written the next time."""
        rows, self._rows = self._numbers.read(self._rows, waits), []
        if rows:
            start, self._written = self._written, self._written + len(rows)
            self._write(start, _table(rows, alone).tobytes())

    def _write(self, start: int, content: bytes, syncs: bool = False) -> None:
        """Write from row `start` on, and cut off the rest. Rows that were lost stay zeros."""
        if _ranks.rank() != 0:
            return
        with self._forgiving():
            self._folder.mkdir(exist_ok=True)
            with (self._folder / ROWS).open('ab') as file:
                if file.tell() != start * ROW.itemsize:
                    file.truncate(start * ROW.itemsize)
                file.write(content)
                if syncs:
                    os.fsync(file.fileno())
            if self._events_on_disk != len(self._events) or not (self._folder / INDEX).exists():
                index = {'format_version': VERSION, 'seed': self._seed, 'events': self._events}
                text = json.dumps(index).encode()
                files.write_whole(self._folder / INDEX, lambda file: file.write(text))
                self._events_on_disk = len(self._events)

    @contextlib.contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError) as error:
            if not self._has_warned:
                self._has_warned = True
                warnings.warn(
                    f'The record of the updates cannot be written to {self._folder}: {error}. The '
                    'run goes on, and the record will lack some updates.',
                    stacklevel=2,
                )

    def _settle(self, inner: Callable[[], None]) -> None:
        """No checkpoint may count rows that a crash of the machine could still lose."""
        self._flush(waits=True)
        if self._synced != (now := (self._count, len(self._events))):
            self._synced = now
            self._write(self._written, b'', syncs=True)
        inner()

    def _close(
        self, inner: Callable[[BaseException | None], None], error: BaseException | None
    ) -> None:
        with contextlib.suppress(RuntimeError):  # the GPU may be the cause of the `error`
            self._flush(waits=True, alone=True)
        inner(error)

    # Checkpoints

    def _state(self) -> Checkpoint:
        place = {'rows': self._count, 'events': list(self._events)}
        return {**place, 'data_checksum': self._data_checksum}

    def _resume(self, state: Checkpoint | None) -> None:
        if state is not None:
            self._count = self._written = state['rows']
            self._events, self._data_checksum = list(state['events']), state['data_checksum']
        self._write(self._written, b'')

    def _note_loaded(self, inner: Callable[[Checkpoint], None], checkpoint: Checkpoint) -> None:
        self._loaded = {key: checkpoint[key] for key in _REPLACED if key in checkpoint}
        self._loaded['groups'] = saved_groups(checkpoint)
        inner(checkpoint)

    def _roll_back(self, _: object) -> None:
        """Keep what the target file is about to lose, for a revisit of the abandoned updates."""
        number, loaded, self._loaded = len(self._events), self._loaded, {}
        self.add_event('rollback')
        if _ranks.rank() == 0 and self._run.phase is not Phase.ENDED:
            with self._forgiving():
                files.save(encoding.encode(loaded), self._folder / before_rollback(number))


def before_rollback(event_number: int) -> str:
    return f'before_rollback_{event_number}.pth'


def _table(rows: Rows, alone: bool) -> np.ndarray:
    """The loss is the mean over all ranks' batches. `alone`, it is that of this rank's."""
    totals, weights, norms = [], [], []
    for losses, own_norms, *_ in rows:
        if len(losses) == 2:  # a shortcut for an update of one batch
            total, weight = losses[0] * losses[1], losses[1]
        else:
            pairs = zip(losses[::2], losses[1::2], strict=True)
            total, weight = sum(x * own for x, own in pairs if own), sum(losses[1::2])
        totals.append(total)
        weights.append(weight)
        norms.append(math.hypot(*own_norms) if own_norms else math.nan)
    sums = np.array([*totals, *weights] if alone else _ranks.sums(*totals, *weights))
    table, (total_loss, total_weight) = np.zeros(len(rows), ROW), sums.reshape(2, -1)
    with np.errstate(all='ignore'):
        table['loss'], table['has_loss'] = total_loss / total_weight, total_weight != 0
    _, _, rates, table['iteration'], places = zip(*rows, strict=True)
    table['grad_norm'], table['lr'] = norms, rates
    table['ranks'] = _ranks.world_size()
    names = ('position', 'data_epoch', 'data_checksum', 'batches', 'dropped')
    for name, column in zip(names, zip(*places, strict=True), strict=True):
        table[name] = column
    return table


def _checksum(example: Example) -> int:
    """Return a checksum above 0 of the first values in `example`, without waiting for a GPU."""

    def start_of(leaf: UserValue) -> UserValue:
        if isinstance(leaf, torch.Tensor):
            is_plain = leaf.is_cpu and leaf.layout == torch.strided and not leaf.is_nested
            return leaf.detach().reshape(-1)[:256] if is_plain else None
        if isinstance(leaf, np.ndarray):
            return leaf.flat[:256]
        return leaf[:256] if isinstance(leaf, (str, bytes)) else leaf if is_number(leaf) else None

    return digest({path: start_of(x) for path, x in itertools.islice(leaves(example), 64)}) or 1
