"""Writing a row for each update into the run's record."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import torch

from padertrainer import _ranks
from padertrainer._checks import is_number
from padertrainer._nested import leaves
from padertrainer._types import Checkpoint, Example, UserValue
from padertrainer.checkpoint import encoding, files
from padertrainer.data.loader import Loader
from padertrainer.data.position.digest import digest
from padertrainer.history.record import FOLDER, INDEX, ROW, ROWS, VERSION, Record
from padertrainer.train.history.rows import Rows
from padertrainer.train.hooks import Phase
from padertrainer.train.optim.optimizer_state import saved_groups

if TYPE_CHECKING:
    from padertrainer.train.run import Run

#: Rows are written this many at a time, and before each save. The ranks then add up their losses.
_ROWS_PER_WRITE = 100
#: What the save after a rollback changes in its target file, besides the optimizers' groups.
_REPLACED = ('format_version', 'run', 'hooks', 'training', 'loss_scale', 'provenance')


class Recorder:
    """Checkpoints hold the number of rows and the events, and a resume cuts the record to these.

    A rollback cuts nothing, but adds an event. A disk error loses rows and ends no run.
    """

    def __init__(self, run: Run, seed: int) -> None:
        self._trainer, self._run, self._seed = run.trainer, run, seed
        self._folder = run.trainer.storage_dir / FOLDER
        self.rows = Rows(run, _ROWS_PER_WRITE)
        self._taken = self._written = 0  # rows; on a GPU, some are on their way between the two
        self._events: list[Checkpoint] = []
        self._events_on_disk: int | None = None
        self._synced, self._has_warned = (-1, -1), False

    @property
    def _count(self) -> int:
        return self._taken + len(self.rows)

    def add_event(self, kind: str, **facts: UserValue) -> None:
        """Note something that happens before the next update."""
        place = {'row': self._count, 'iteration': self._trainer.iteration}
        self._events.append({'kind': kind, **place, **facts})

    # The place in the data

    def note_resumed_data(self) -> None:
        if self._run.data.in_epoch and self._note_data() and self.rows.data_checksum:
            self.rows.data_checksum = _checksum(self._run.data.cursor.pending)

    def note_new_epoch(self) -> None:
        self._note_data()
        self.rows.data_checksum = _checksum(self._run.data.cursor.pending)

    def note_empty_batches(self) -> None:
        """After an empty batch the ranks' places differ, and a row has only that of rank 0."""
        planned, epoch = self._run.data.cursor.planned(), self.rows.data_epoch
        has_any = planned and _ranks.world_size() > 1 and _ranks.anyone(planned.empty_batches > 0)
        if has_any and not any(x.get('data_epoch') == epoch for x in self._events):
            self.add_event('empty batch', data_epoch=epoch)

    def _note_data(self) -> bool:
        """Return whether a Loader has other arguments than the last event says, and add one."""
        cursor, rows, facts = self._run.data.cursor, self.rows, None
        rows.data_epoch, rows.offset, rows.stride = cursor.passes - 1, 0, 1
        if planned := cursor.planned():
            loader: Loader = planned.source
            rows.data_epoch = loader.seed_and_epoch()[1]
            rows.offset, rows.stride = planned.offset, _ranks.world_size()
            sizes = [[first, list(sizes)] for first, sizes in planned.changes]
            is_pure = not planned.always_saves_rng
            facts = {'checksum': loader.checksum(), 'sizes': sizes, 'is_pure': is_pure}
        last = next((x['loader'] for x in reversed(self._events) if x['kind'] == 'data'), None)
        if facts != last:
            self.add_event('data', loader=facts)
        return facts != last

    # Writing

    def write_if_full(self) -> None:
        if len(self.rows) >= _ROWS_PER_WRITE:
            self._flush(waits=False)

    def _flush(self, waits: bool, alone: bool = False) -> None:
        self._taken += len(self.rows)
        if len(table := self.rows.take(waits, alone)):
            start, self._written = self._written, self._written + len(table)
            self._write(start, table.tobytes())

    def _write(self, start: int, content: bytes, syncs: bool = False) -> None:
        """Write from row `start` on, and cut off the rest. Rows that were lost stay zeros."""
        if _ranks.rank() != 0:
            return
        with self._forgiving():
            self._folder.mkdir(exist_ok=True)
            files.unshare(self._folder / ROWS)
            with (self._folder / ROWS).open('ab') as file:
                if file.tell() != start * ROW.itemsize:
                    file.truncate(start * ROW.itemsize)
                file.write(content)
                if syncs:
                    os.fsync(file.fileno())
            if self._events_on_disk != len(self._events) or not (self._folder / INDEX).exists():
                index = {'format_version': VERSION, 'seed': self._seed, 'events': self._events}
                files.write_bytes(self._folder / INDEX, json.dumps(index).encode())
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

    def sync(self) -> None:
        """No checkpoint may count rows that a crash of the machine could still lose."""
        self.note_empty_batches()
        self._flush(waits=True)
        if self._synced != (now := (self._count, len(self._events))):
            self._synced = now
            self._write(self._written, b'', syncs=True)

    def close(self) -> None:
        with contextlib.suppress(RuntimeError):  # the GPU may be why the run has failed
            self._flush(waits=True, alone=True)

    # Checkpoints

    def state_dict(self) -> Checkpoint:
        place = {'rows': self._count, 'events': list(self._events)}
        return {**place, 'data_checksum': self.rows.data_checksum}

    def load_state_dict(self, state: Checkpoint) -> None:
        self._taken = self._written = state['rows']
        self._events, self.rows.data_checksum = list(state['events']), state['data_checksum']

    def cut_file(self, is_counted: bool) -> None:
        """After a load, drop the rows that came after the checkpoint.

        One that was saved outside a run has not counted them, so their iteration decides.
        """
        if not is_counted and _ranks.rank() == 0:
            self._keep_earlier_rows()
        self._write(self._written, b'')

    def _keep_earlier_rows(self) -> None:
        iteration, run = self._trainer.iteration, self._trainer.storage_dir
        with contextlib.suppress(OSError, ValueError):
            record = Record(run)
            earlier = np.flatnonzero((record.rows['iteration'] < iteration) & ~record.abandoned())
            if len(earlier) and record.seed == self._seed:  # a Loader's batches depend on the seed
                self._taken = self._written = count = int(earlier[-1]) + 1
                self._events = [x for x in record.events if x['row'] < count]
                self._write(0, record.rows[:count].tobytes())

    def note_rollback(self, target: Checkpoint) -> None:
        """Keep what the `target` file is about to lose, for a revisit of the abandoned updates."""
        loaded = {key: target[key] for key in _REPLACED if key in target}
        number, loaded['groups'] = len(self._events), saved_groups(target)
        self.add_event('rollback')
        if _ranks.rank() == 0 and self._run.phase is not Phase.ENDED:
            with self._forgiving():
                files.save(encoding.encode(loaded), self._folder / before_rollback(number))


def before_rollback(event_number: int) -> str:
    return f'before_rollback_{event_number}.pth'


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
