"""Reading a device's values late and in batches, so that the host need not wait."""

import collections
from collections.abc import Callable
from typing import Any

import torch

from padertrainer._nested import map_nested

_Entry = tuple[Any, Callable[[Any], None]]


class _Pending:
    """Stands for a tensor until its numbers have arrived."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = LateReader.keep(tensor)
        self.value: Any = None


class _Transfer:
    """One copy to the host per dtype for a batch of entries."""

    def __init__(self, entries: list[_Entry], pending: list[_Pending]) -> None:
        self.entries = entries
        groups: dict[Any, list[_Pending]] = {}
        for item in pending:
            groups.setdefault((item.tensor.device, item.tensor.dtype), []).append(item)
        self.copies, self.events = [], []
        for (device, _), items in groups.items():
            joined = torch.cat([item.tensor.reshape(-1) for item in items])
            shapes = [item.tensor.shape for item in items]
            for item in items:
                del item.tensor
            self.copies.append((joined.to('cpu', non_blocking=joined.is_cuda), items, shapes))
            if joined.is_cuda:
                self.events.append(torch.cuda.current_stream(device).record_event())

    def arrived(self) -> bool:
        return all(event.query() for event in self.events)

    def deliver(self) -> None:
        for event in self.events:
            if not event.query():
                event.synchronize()
        for joined, items, shapes in self.copies:
            numbers, start = joined.tolist(), 0
            for item, shape in zip(items, shapes, strict=True):
                item.value = numbers[start : start + shape.numel()] if shape else numbers[start]
                start += shape.numel()
        for values, receiver in self.entries:
            receiver(map_nested(lambda x: x.value if type(x) is _Pending else x, values))


class LateReader:
    """Calls receivers, in order, with their tensors turned into numbers or flat lists."""

    UPDATES_PER_BATCH = 8

    def __init__(self) -> None:
        self._entries: list[_Entry] = []
        self._pending: list[_Pending] = []
        self._transfers: collections.deque[_Transfer] = collections.deque()
        self._updates = 0

    def put(self, values: Any, receiver: Callable[[Any], None]) -> None:
        self._entries.append((map_nested(self._hold, values), receiver))

    @staticmethod
    def keep(leaf: Any) -> Any:
        """Copy a tensor, as a parameter or the output of a CUDA graph is overwritten."""
        return leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf

    def _hold(self, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        self._pending.append(_Pending(leaf))
        return self._pending[-1]

    def poll(self) -> None:
        """Called after each update: deliver what has arrived, and send a full batch."""
        while self._transfers and self._transfers[0].arrived():
            self._transfers.popleft().deliver()
        self._updates += 1
        if self._updates >= self.UPDATES_PER_BATCH:
            self._send()

    def drain(self) -> None:
        """Wait for the device and deliver everything."""
        self._send()
        while self._transfers:
            self._transfers.popleft().deliver()

    def _send(self) -> None:
        if self._entries:
            self._transfers.append(_Transfer(self._entries, self._pending))
        self._entries, self._pending, self._updates = [], [], 0
