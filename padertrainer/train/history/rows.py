"""Collecting the numbers of each update, at the least cost for the loop and without a GPU wait."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import torch

from padertrainer import _ranks
from padertrainer._types import Batches, Example, Output, Review, Summary, UserValue
from padertrainer.history.record import ROW
from padertrainer.summary.readback import AsyncReadback
from padertrainer.train.compute import devices
from padertrainer.train.core.run import Run
from padertrainer.train.faults.finite_state import NotFinite
from padertrainer.train.optimizer import by_name

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer

_COLUMNS = (
    'total_loss', 'weight', 'grad_norm', 'lr', 'iteration', 'position', 'data_epoch',
    'data_checksum', 'batches', 'dropped',
)  # fmt: skip


class _Slot(int):
    """Stands for the number at this index of the buffer on the GPU."""


class Rows:
    """Notes one row for each update, and calls `on_full` once it has `limit` of them."""

    def __init__(self, trainer: Trainer, run: Run, limit: int, on_full: Callable[[], None]) -> None:
        self.limit = limit
        #: A batch with the index `i` has the position `offset + i * stride` in its epoch.
        self.offset, self.stride = 0, 1
        self.data_epoch = self.data_checksum = 0
        self._values: list[UserValue] = []
        self._buffer: torch.Tensor | None = None
        if devices.reads_asynchronously(device := torch.device(trainer.device or 'cpu')):
            self._buffer = torch.zeros(4 * limit, dtype=torch.float32, device=device)
        # The stage's readback would lose the last values before a rollback, which hold the spike.
        self._readback = AsyncReadback()
        self._readback.UPDATES_PER_BATCH = 1
        self._arrived: list[float] = []
        self._wrap(trainer, run, on_full)

    def __len__(self) -> int:
        """The number of rows since the last `take`."""
        return len(self._values) // len(_COLUMNS)

    def _wrap(self, trainer: Trainer, run: Run, on_full: Callable[[], None]) -> None:
        """These are closures, since methods would cost a small model a hundredth of its time."""
        update, events, data, values = run.update, run.events, run.data, self._values
        inner_report, inner_run = update.report, update.run
        inner_post_optimize, wrappers = events.post_optimize, by_name(trainer.optimizer)
        width, is_async = len(_COLUMNS), self._buffer is not None
        keys = [f'{name}_grad_norm' if name else 'grad_norm' for name in wrappers]
        wrapper = next(iter(wrappers.values()))
        total: UserValue = 0.0
        weight: UserValue = 0.0
        norm: UserValue = None
        rate: UserValue = None

        def report(loss: UserValue, example: Example, output: Output, review: Review) -> None:
            nonlocal total, weight
            if loss is not None:
                value = review.get('scalars', review).get('loss', loss)
                if type(value) is not float and isinstance(value, torch.Tensor):
                    value = value.detach().float()
                own = review.get('weight', 1.0)
                total, weight = total + value * own, weight + own
            inner_report(loss, example, output, review)

        def post_optimize(summary: Summary) -> None:
            nonlocal norm, rate
            rate = wrapper.optimizer.param_groups[0].get('lr')
            if type(rate) is not float and isinstance(rate, torch.Tensor):
                rate = rate.clone()
            scalars: UserValue = summary.get('scalars', ()) if summary else ()
            for key in keys:
                if key in scalars:
                    norm = scalars[key] if norm is None else (norm**2 + scalars[key] ** 2) ** 0.5
            inner_post_optimize(summary)

        def run_update(batches: Batches) -> None:
            nonlocal total, weight, norm, rate
            total, weight, norm, rate, cursor = 0.0, 0.0, None, None, data.cursor
            # A list has been taken from the data already. An iterator takes its batches later.
            taken = batches if type(batches) is list else None
            first, failure = taken[0][0] if taken else cursor.position, None
            try:
                inner_run(batches)
            except NotFinite as error:  # this is the update that the user will want to see
                failure = error
            if not is_async and type(norm) is torch.Tensor:
                norm = norm.item()
            if not type(total) is type(weight) is type(norm) is type(rate) is float:
                rate = wrapper.optimizer.param_groups[0].get('lr') if rate is None else rate
                total, weight, norm, rate = map(self._keep, (total, weight, norm, rate), range(4))
            values.extend(
                (
                    total, weight, norm, rate, trainer.iteration, self.offset + first * self.stride,
                    self.data_epoch, self.data_checksum,
                    len(taken) if taken else cursor.position - first,
                    update.was_dropped or failure is not None,
                )
            )  # fmt: skip
            if failure is not None:
                raise failure
            if len(values) >= width * self.limit:
                on_full()

        update.report, events.post_optimize, update.run = report, post_optimize, run_update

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
