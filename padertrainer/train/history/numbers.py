"""Keeping a GPU's numbers until they are needed, without a wait and without a tensor for each."""

import math

import torch

from padertrainer._nested import map_nested
from padertrainer._types import UserValue
from padertrainer.summary.readback import AsyncReadback
from padertrainer.train.compute import devices

Rows = list[tuple[UserValue, ...]]


class _Slot(int):
    """Stands for the number at this index of the buffer."""


class Numbers:
    """It has its own readback, since a rollback empties the stage's, and with it the spike."""

    def __init__(self, device: torch.device) -> None:
        self._buffer: torch.Tensor | None = None
        if devices.reads_asynchronously(device):
            self._buffer = torch.zeros(256, device=device, dtype=torch.float32)
        self._used = 0
        self._readback = AsyncReadback()
        self._readback.UPDATES_PER_BATCH = 1
        self._arrived: Rows = []

    def keep(self, value: UserValue) -> float:
        """Return `value` as a float, or something that `read` turns into one."""
        if not isinstance(value, torch.Tensor):
            return float(value) if hasattr(value, '__float__') else math.nan
        if self._buffer is None or not devices.reads_asynchronously(value):
            return value.item()
        if self._used == len(self._buffer):
            self._buffer = self._buffer.repeat(2)
        self._buffer[self._used].copy_(value.detach().reshape(()))
        self._used += 1
        return _Slot(self._used - 1)

    def read(self, rows: Rows, waits: bool) -> Rows:
        """Return the rows with their numbers. Unless it `waits`, return those of the last call."""

        def receive(numbers: list[float]) -> None:
            self._arrived += map_nested(lambda x: numbers[x] if type(x) is _Slot else x, rows)

        if self._buffer is None:
            return rows
        self._readback.drain()
        if rows:
            self._readback.put(self._buffer, receive)
            (self._readback.drain if waits else self._readback.poll)()
        arrived, self._arrived = self._arrived, []
        return arrived

    def begin_rows(self) -> None:
        """Called before an update, when no earlier row is waiting for `read`."""
        self._used = 0
