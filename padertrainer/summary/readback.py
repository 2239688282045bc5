"""Getting numbers from the device to the host: at once, or asynchronously without a wait."""

import collections
from collections.abc import Callable
from typing import Any

import torch

from padertrainer._nested import map_nested
from padertrainer._types import Review, UserValue
from padertrainer.summary.metrics import is_metric

_Receiver = Callable[[UserValue], None]
_Entry = tuple[UserValue, _Receiver]
_NUMBERS = ('scalars', 'histograms', 'weight', 'ratios', 'reduced')


def _kept(leaf: object) -> Any:
    """Copy a tensor, because a parameter or a CUDA graph's output changes before it is read."""
    return leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf


def _read(leaf: object) -> object:
    if not isinstance(leaf, torch.Tensor):
        return leaf
    return leaf.reshape(-1).tolist() if leaf.ndim else leaf.item()


class _Pending:
    """Stands for a tensor until its numbers have arrived."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = _kept(tensor)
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

    def wait(self) -> None:
        for event in self.events:
            if not event.query():
                event.synchronize()

    def deliver(self) -> None:
        self.wait()
        for joined, items, shapes in self.copies:
            numbers, start = joined.tolist(), 0
            for item, shape in zip(items, shapes, strict=True):
                item.value = numbers[start : start + shape.numel()] if shape else numbers[start]
                start += shape.numel()
        for values, receiver in self.entries:
            receiver(map_nested(lambda x: x.value if type(x) is _Pending else x, values))


class Readback:
    """Reads tensors as numbers and passes them to callbacks, in the order of the `put` calls.

    This base class calls the receiver at once, which is right for the CPU.
    """

    #: Whether receivers are called some updates later. If so, reading a tensor directly would make
    #: the host wait for the device.
    is_async = False

    def put(self, values: UserValue, receiver: _Receiver) -> None:
        """Call `receiver` with `values`, their tensors turned into numbers or flat lists."""
        receiver(map_nested(_read, values))

    def put_review(self, review: Review, receiver: Callable[[Review], None]) -> None:
        """Hand `review` to `receiver`. If that happens later, its tensors have been read."""
        receiver(review)

    def poll(self) -> None:
        """Called after each update. Deliver the values that have arrived, without waiting."""

    def drain(self) -> None:
        """Wait for the device and deliver everything."""

    def clear(self) -> None:
        """Discard all values that have not been delivered yet."""


class AsyncReadback(Readback):
    """Copies the values of several updates to the host together, and never waits for them."""

    is_async = True
    UPDATES_PER_BATCH = 8

    def __init__(self) -> None:
        self._entries: list[_Entry] = []
        self._pending: list[_Pending] = []
        self._transfers: collections.deque[_Transfer] = collections.deque()
        self._updates = 0

    def put(self, values: UserValue, receiver: _Receiver) -> None:
        self._entries.append((map_nested(self._hold, values), receiver))

    def put_review(self, review: Review, receiver: Callable[[Review], None]) -> None:
        rest = map_nested(_kept, {kind: review[kind] for kind in review if kind not in _NUMBERS})
        numbers = {kind: review[kind] for kind in _NUMBERS if kind in review}
        scalars = numbers.get('scalars', {})
        objects = {key: x for key, x in scalars.items() if is_metric(x)}  # they must not be copied
        if objects:
            numbers['scalars'] = {key: x for key, x in scalars.items() if key not in objects}
            receiver({'scalars': objects})
        self.put(numbers, lambda read: receiver({**read, **rest}))

    def clear(self) -> None:
        self._entries, self._pending = [], []
        self._transfers.clear()

    def _hold(self, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        self._pending.append(_Pending(leaf))
        return self._pending[-1]

    def poll(self) -> None:
        while self._transfers and self._transfers[0].arrived():
            self._transfers.popleft().deliver()
        self._updates += 1
        if self._updates >= self.UPDATES_PER_BATCH:
            self._send()

    def drain(self) -> None:
        self._send()
        if self._transfers:
            self._transfers[-1].wait()  # Copies finish in order, so one wait covers all.
        while self._transfers:
            self._transfers.popleft().deliver()

    def _send(self) -> None:
        if self._entries:
            self._transfers.append(_Transfer(self._entries, self._pending))
        self._entries, self._pending, self._updates = [], [], 0
