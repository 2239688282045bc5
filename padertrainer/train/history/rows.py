"""Collecting the numbers of each update, without waiting for a GPU."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np
import torch

from padertrainer import _ranks
from padertrainer._types import Batches, Summary, UserValue
from padertrainer.history.record import ROW
from padertrainer.summary.readback import AsyncReadback
from padertrainer.train.compute import devices
from padertrainer.train.optimizer import by_name, param_groups

if TYPE_CHECKING:
    from padertrainer.train.run import Run

_COLUMNS = (
    'total_loss', 'weight', 'grad_norm', 'lr', 'iteration', 'position', 'data_epoch',
    'data_checksum', 'batches', 'dropped',
)  # fmt: skip


class _Slot(int):
    """Stands for the number at this index of the buffer on the GPU."""


class Rows:
    """Notes one row for each update. Call `take` once it has `limit` of them."""

    def __init__(self, run: Run, limit: int) -> None:
        self._trainer, self._data = run.trainer, run.data
        #: A batch with the index `i` has the position `offset + i * stride` in its epoch.
        self.offset, self.stride = 0, 1
        self.data_epoch = self.data_checksum = 0
        self._values: list[UserValue] = []
        self._buffer: torch.Tensor | None = None
        if devices.reads_asynchronously(device := run.device):
            self._buffer = torch.zeros(4 * limit, dtype=torch.float32, device=device)
        # The stage's readback would lose the last values before a rollback, which hold the spike.
        self._readback = AsyncReadback()
        self._readback.UPDATES_PER_BATCH = 1
        self._arrived: list[float] = []

    def __len__(self) -> int:
        """The number of rows since the last `take`."""
        return len(self._values) // len(_COLUMNS)

    def begin(self, batches: Batches) -> None:
        self._total: UserValue = 0.0
        self._weight: UserValue = 0.0
        self._norm: UserValue = None
        self._rate: UserValue = None
        # A list has been taken from the data already. An iterator takes its batches later.
        self._listed = len(batches) if isinstance(batches, list) else 0
        self._first = next(iter(batches))[0] if self._listed else self._data.cursor.position
        planned = self._data.cursor.planned()
        self._empty_before = planned.empty_batches if planned else 0

    def add_loss(self, loss: float | torch.Tensor, weight: float | torch.Tensor) -> None:
        loss = loss.detach().float() if isinstance(loss, torch.Tensor) else loss
        self._total, self._weight = self._total + loss * weight, self._weight + weight

    def add_step(self, summary: Summary) -> None:
        """Called after each step of a manual step too, whose norms add up."""
        self._rate = self._read_rate()
        scalars = summary.get('scalars', {}) if summary else {}
        for name in by_name(self._trainer.optimizer):
            if (norm := scalars.get(f'{name}_grad_norm' if name else 'grad_norm')) is not None:
                self._norm = norm if self._norm is None else (self._norm**2 + norm**2) ** 0.5

    def _read_rate(self) -> UserValue:
        rate = param_groups(self._trainer.optimizer)[0].get('lr')
        return rate.clone() if isinstance(rate, torch.Tensor) else rate

    def end(self, was_dropped: bool) -> None:
        rate = self._read_rate() if self._rate is None else self._rate
        numbers = list(map(self._keep, (self._total, self._weight, self._norm, rate), range(4)))
        position = self.offset + (self._first + self._empty_before) * self.stride
        batches = self._listed or self._data.cursor.position - self._first
        self._values += [*numbers, self._trainer.iteration, position, self.data_epoch]
        self._values += [self.data_checksum, batches, was_dropped]
        self._total = self._weight = self._norm = self._rate = None  # they may be tensors

    def _keep(self, value: UserValue, column: int) -> float:
        if isinstance(value, torch.Tensor) and self._buffer is not None and not value.is_cpu:
            slot = _Slot(4 * len(self) + column)
            self._buffer[slot].copy_(value.detach().reshape(()))
            return slot
        return float(value) if hasattr(value, '__float__') else math.nan

    def take(self, waits: bool, alone: bool) -> np.ndarray:
        """Return the new rows. Unless it `waits`, a GPU's are sent off, and returned next time.

        The loss is the mean over all ranks, which must all make this call, unless it is `alone`.
        """
        values = self._values.copy()
        self._values.clear()
        if self._buffer is not None:
            values = self._read(values, waits)
        table = np.zeros(len(values) // len(_COLUMNS), ROW)
        if not values:
            return table
        matrix = np.fromiter(values, np.float64, len(values)).reshape(len(table), -1).T
        for name, column in zip(_COLUMNS[2:], matrix[2:], strict=True):
            table[name] = column
        total, weight = matrix[:2]
        if not alone and _ranks.world_size() > 1:
            total, weight = np.reshape(_ranks.sums(*matrix[:2].ravel().tolist()), (2, -1))
        with np.errstate(all='ignore'):
            table['loss'], table['has_loss'] = total / weight, weight != 0
        table['ranks'] = _ranks.world_size()
        return table

    def _read(self, values: list[UserValue], waits: bool) -> list[float]:
        def receive(numbers: list[float]) -> None:
            self._arrived += [numbers[x] if type(x) is _Slot else x for x in values]

        self._readback.drain()
        if values:
            self._readback.put(self._buffer, receive)
            (self._readback.drain if waits else self._readback.poll)()
        arrived, self._arrived = self._arrived, []
        return arrived
