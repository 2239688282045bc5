"""What the strategies for several ranks share."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch

from padertrainer import _connection, _ranks, _tensors, _torch
from padertrainer._types import Batches, UserModel
from padertrainer.train.core.run import Run
from padertrainer.train.core.strategy import Counts, SingleDevice
from padertrainer.train.distributed.agreement import Agreement
from padertrainer.train.distributed.digits import Digits

_LARGEST_EXACT = 2**24  # of the whole numbers in float32
#: So many counts travel as they are, and the later ones as digits. From three ranks on, the size of
#: a message decides the order of its sums, so another value would change a resumed run's rounding.
_PLAIN = 5


def broadcast(tensors: Iterable[torch.Tensor]) -> None:
    """Copy rank 0's values to all ranks, in one message per device whatever the dtypes."""
    by_device: dict[torch.device, list[torch.Tensor]] = {}
    for tensor in sorted(tensors, key=lambda tensor: -tensor.itemsize):  # so that all are aligned
        by_device.setdefault(tensor.device, []).append(tensor.data)
    for group in by_device.values():
        joined = torch.cat([tensor.reshape(-1).contiguous().view(torch.uint8) for tensor in group])
        with _ranks.talking():
            torch.distributed.broadcast(joined, 0, _connection.group('tensors'))
        if _ranks.rank() != 0:
            for tensor, part in zip(group, joined.split([x.nbytes for x in group]), strict=True):
                tensor.copy_(part.view(tensor.dtype).view_as(tensor))


def is_shareable(tensor: torch.Tensor | None) -> bool:
    """Return False for a tensor that is empty or not dense, or expanded and so not writable."""
    if tensor is None or not tensor.numel() or not _tensors.is_dense(tensor):
        return False
    return 0 not in tensor.stride() or tensor.numel() == 1


class Distributed(SingleDevice):
    """Each update averages the gradients once. Its counts travel in the same message."""

    has_peers = peer_may_ask = True

    def __init__(self, model: UserModel) -> None:
        self._model = model
        # Buffers that are not persistent are caches, whose size may differ between ranks.
        self._buffer_names = [
            (module, name)
            for module in model.modules()
            for name in _torch.persistent_buffer_names(module)
        ]

    def join(self, run: Run) -> None:
        """Take part in `run`. Call it before other features wrap the update."""
        self._run, self._agreement = run, Agreement(run)
        self._digits = Digits(_ranks.world_size())
        run.update.backward = partial(self._backward, run.update.backward)

    def share_buffers_after_updates(self) -> None:
        """Call it after other features have wrapped the update, as they may restore buffers."""

        def run(inner: Callable[[Batches], None], batches: Batches) -> None:
            self.has_reduced = False
            inner(batches)
            self.share_buffers(may_have_changed=not self.can_skip_sync)

        self._run.update.run = partial(run, self._run.update.run)

    def agree(self, loads: bool = False) -> None:
        self._agreement.agree(loads=loads)

    def must_agree(self) -> bool:
        return self._agreement.must_agree_after_pre_step()

    def all_have_more(self, has_more: bool) -> bool:
        return self._agreement.all_have_more(has_more, self.can_skip_sync)

    # Gradients

    def _backward(
        self, inner: Callable[[torch.Tensor, bool], None], loss: torch.Tensor, reduces: bool
    ) -> None:
        inner(loss, reduces)
        if reduces and not self.has_reduced:
            self._reduce(after_backward=True)

    def reduce(self, counts: Counts) -> Counts:
        # A rank whose last batch was empty has had no backward pass to reduce after. It still gets
        # the event if others do, because a hook may change the averaged gradients there.
        if not self.has_reduced and self._reduce(after_backward=False):
            self._run.events.on_after_backward()
        return self._sums

    def _reduce(self, after_backward: bool) -> bool:
        """Return whether any rank reduces right after a backward pass."""
        self.has_reduced, update, size = True, self._run.update, _ranks.world_size()
        counts, names = update.counts, list(update.count_names)
        plain, long = [counts[x] for x in names[:_PLAIN]], [counts[x] for x in names[_PLAIN:]]
        is_inexact = any(x % 1 or x * size > _LARGEST_EXACT for x in plain)
        has_others = len(counts) > len(names) or not all(map(self._digits.fits, long))
        flags = is_inexact + has_others * (size + 1)  # the sums of both can be told apart
        numbers = (*plain, flags, after_backward, *self._agreement.pack(self.needs_lockstep))
        received = self.average_gradients([*numbers, *self._digits.split(long)])
        *sums, flags_sum, any_after_backward, wanting, seconds = received[: len(numbers)]
        any_has_others, any_inexact = divmod(flags_sum, size + 1)
        if any_inexact:  # the message may be in float32
            sums = _ranks.sums(*plain)
        self._sums = dict(
            zip(names, [*sums, *self._digits.join(received[len(numbers) :])], strict=True)
        )
        if any_has_others:
            parts = _ranks.gather(counts)
            for name in sorted({name for part in parts for name in part} - set(names[:_PLAIN])):
                self._sums[name] = sum(part.get(name, 0) for part in parts)
        self.can_skip_sync, self.peer_may_ask = self._agreement.unpack(wanting, seconds)
        return bool(any_after_backward)

    def _message_size(self) -> int:
        """Return the most numbers that `average_gradients` gets in this update."""
        long = max(len(self._run.update.count_names) - _PLAIN, 0)
        return _PLAIN + 4 + long * len(self._digits)

    def average_gradients(self, numbers: Sequence[float]) -> Sequence[float]:
        """Give each parameter the mean of the ranks' gradients. Return the sums of `numbers`."""
        raise NotImplementedError

    # Buffers

    def _all_buffers(self) -> list[torch.Tensor]:
        buffers = [_torch.own_buffers(module)[name] for module, name in self._buffer_names]
        return [buffer for buffer in buffers if buffer is not None]

    def _buffers(self) -> list[torch.Tensor]:
        return list(filter(is_shareable, self._all_buffers()))

    def share_buffers(self, may_have_changed: bool = True) -> None:
        """Copy rank 0's buffers to all ranks.

        With `may_have_changed=False`, the copy may be skipped if no rank has reported a change
        together with its gradients.
        """
        broadcast(self._buffers())
