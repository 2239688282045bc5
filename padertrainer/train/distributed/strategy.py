"""What DDP and FSDP share: agreeing between updates, summing counts, and sharing buffers.

With n ranks in a ring, a reduction makes each rank send 2 (n - 1) / n times the message. Under DDP
an update reduces the gradients, about 8 bytes for each trainable tensor and count, and two
agreements of 40 bytes. It also broadcasts the persistent buffers. Accumulation, fp16 and
`max_skipped_updates` add a small message each, and the record one for every hundred updates. A save
sends each rank's generators and place in the data to rank 0.

FSDP gathers the weights twice in an update and scatters the gradients once, and an agreement
precedes each of these to compare the ranks' blocks. Saving one file sends a further (n - 1) / n
times the whole state, while a sharded save sends only its index.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import torch

from padertrainer import _ranks, _tensors, _torch
from padertrainer._ranks import connection
from padertrainer._types import Counts, UserModel
from padertrainer.train.distributed.ranks import Ranks

if TYPE_CHECKING:
    from padertrainer.train.requests import Requests
    from padertrainer.train.trigger import Clock
    from padertrainer.train.update import Update

_LARGEST_EXACT = 2**53  # of the whole numbers in float64


def broadcast(tensors: Iterable[torch.Tensor]) -> None:
    """Copy rank 0's values to all ranks, in one message per device whatever the dtypes."""
    by_device: dict[torch.device, list[torch.Tensor]] = {}
    for tensor in sorted(tensors, key=lambda tensor: -tensor.itemsize):  # so that all are aligned
        by_device.setdefault(tensor.device, []).append(tensor.data)
    for group in by_device.values():
        joined = torch.cat([tensor.reshape(-1).contiguous().view(torch.uint8) for tensor in group])
        with _ranks.communicating():
            torch.distributed.broadcast(joined, 0, connection.group('tensors'))
        if _ranks.rank() != 0:
            for tensor, part in zip(group, joined.split([x.nbytes for x in group]), strict=True):
                tensor.copy_(part.view(tensor.dtype).view_as(tensor))


def is_shareable(tensor: torch.Tensor | None) -> bool:
    """Return False for a tensor that is empty or not dense, or expanded and so not writable."""
    if tensor is None or not tensor.numel() or not _tensors.is_dense(tensor):
        return False
    return 0 not in tensor.stride() or tensor.numel() == 1


class Distributed(Ranks):
    """The ranks exchange three small messages in each update, over gloo and so without a GPU.

    The counts travel while the gradients do. One agreement follows the update, and one the hooks'
    `pre_step`, so that a request from any event on any rank is served at once on all.
    """

    has_peers = True

    def __init__(self, model: UserModel) -> None:
        self._model = model
        # Buffers that are not persistent are caches, whose size may differ between ranks.
        self._buffer_names = [
            (module, name)
            for module in model.modules()
            for name in _torch.persistent_buffer_names(module)
        ]

    def agree(
        self, requests: Requests, clock: Clock, has_more: bool = True, loads: bool = False
    ) -> bool:
        own = list(requests.pending.values())
        ended, loading, not_loading, any_requests, seconds = _ranks.maxima(
            not has_more, loads, not loads, bool(own), (_ranks.rank() == 0) * clock.read()
        )
        if loading and not_loading:
            raise RuntimeError(
                'load_checkpoint was called on some ranks only. It loads at once here, so all '
                'ranks must call it. To go back from one rank, call trainer.roll_back().'
            )
        clock.hold(seconds)
        for of_one_rank in _ranks.gather(own) if any_requests else ():
            for request in of_one_rank:
                requests.add(request, is_agreed=True)
        return not ended

    # Gradients and counts

    def reduce(self, update: Update) -> Counts:
        if not self.has_reduced:
            self._reduce(update, after_backward=False)
            # A rank whose last batch was empty has had no backward pass to reduce after. It still
            # gets the event if others do, because a hook may change the averaged gradients there.
            if self._sums['after_backward']:
                update.events.on_after_backward()
        return {name: total for name, total in self._sums.items() if name != 'after_backward'}

    def _reduce(self, update: Update, after_backward: bool) -> None:
        self.has_reduced = True
        counts = {**update.counts, 'after_backward': after_backward}
        names = [*update.totals.names(), 'after_backward']
        self._sums = _summed(counts, names, self.average_gradients)

    def sum_counts(self, counts: Counts, names: list[str]) -> Counts:
        return _summed(counts, names, lambda numbers: _ranks.sums(*numbers))

    def end_update(self) -> None:
        self.share_buffers()

    # Buffers

    def _all_buffers(self) -> list[torch.Tensor]:
        buffers = [getattr(module, name) for module, name in self._buffer_names]
        return [buffer for buffer in buffers if buffer is not None]

    def _buffers(self) -> list[torch.Tensor]:
        return list(filter(is_shareable, self._all_buffers()))

    def share_buffers(self) -> None:
        """Copy rank 0's buffers to all ranks."""
        broadcast(self._buffers())


def _summed(
    counts: Counts, names: list[str], send: Callable[[list[float]], Sequence[float]]
) -> Counts:
    """Sum `counts` over the ranks. `send` sums a list, which has one number for each of `names`."""
    is_too_large = any(count * _ranks.world_size() > _LARGEST_EXACT for count in counts.values())
    *sums, needs_objects = send(
        [*map(counts.__getitem__, names), is_too_large or len(counts) > len(names)]
    )
    if not needs_objects:
        return {name: x if x % 1 else int(x) for name, x in zip(names, sums, strict=True)}
    parts = _ranks.gather(counts)
    new = sorted({name for part in parts for name in part}.difference(names))
    return {name: sum(part.get(name, 0) for part in parts) for name in [*names, *new]}
