"""Averaging gradients over the ranks, and summing a few numbers while they travel.

Gradients are sent in flat buckets with a fixed layout, so their rounding never depends on timing. A
bucket is a copy, and `.grad` keeps this rank's own gradient until `finish`. So a rank can still
skip a batch or redo its update after some buckets were sent. All ranks then send their buckets
again.
"""

import collections
from collections.abc import Sequence

import torch
from torch import distributed

from padertrainer import _ranks, _torch
from padertrainer._ranks import connection
from padertrainer._types import Untyped

BUCKET_BYTES = 25 * 2**20


class _Bucket:
    def __init__(self, parameters: list[torch.Tensor]) -> None:
        sizes = [parameter.numel() for parameter in parameters]
        self.parameters, self.flat = parameters, parameters[0].new_zeros(sum(sizes))
        parts = self.flat.split(sizes)
        layouts = [torch.empty_like(parameter, device='meta') for parameter in parameters]
        self.views = [
            x.as_strided(p.shape, p.stride()) for x, p in zip(parts, layouts, strict=True)
        ]
        self.sent: list[tuple[torch.Tensor | None, int]] = []
        self.work: Untyped = None

    def _gradients(self) -> list[tuple[torch.Tensor | None, int]]:
        gradients = [parameter.grad for parameter in self.parameters]
        return [(x, 0 if x is None else _torch.version(x)) for x in gradients]

    def fill(self, ranks: int) -> None:
        views, gradients = [], []
        for parameter, view in zip(self.parameters, self.views, strict=True):
            gradient = parameter.grad
            if gradient is None:
                view.zero_()
                continue
            # Give the parameter a dense gradient of its own. After an in-place `zero_grad`, the
            # gradient is still the bucket's memory.
            if gradient.is_sparse or gradient.data_ptr() == view.data_ptr():
                gradient = parameter.grad = gradient.to_dense().clone()
            views.append(view)
            gradients.append(gradient)
        if views:
            _torch.foreach_copy_(views, gradients)
        self.flat.mul_(1 / ranks)

    def send(self) -> None:
        self.work = distributed.all_reduce(
            self.flat, group=connection.group('tensors'), async_op=True
        )

    def send_early(self, ranks: int) -> None:
        self.fill(ranks)
        self.sent = self._gradients()
        self.send()

    def is_stale(self) -> bool:
        pairs = zip(self.sent, self._gradients() if self.sent else (), strict=True)
        return any(then[0] is not now[0] or then[1] != now[1] for then, now in pairs)


class Reducer:
    """Averages the gradients of `parameters` over the ranks.

    The gradients of the `sparse` parameters stay sparse, and are sent one by one.
    """

    def __init__(self, parameters: Sequence[torch.Tensor], sparse: set[torch.Tensor]) -> None:
        self._parameters, self._ranks = list(parameters), _ranks.world_size()
        self._sparse = [parameter for parameter in parameters if parameter in sparse]
        lists = _by_bucket([parameter for parameter in parameters if parameter not in sparse])
        self._buckets = list(map(_Bucket, lists))
        self._bucket_of = {p: i for i, x in enumerate(self._buckets[:-1]) for p in x.parameters}
        #: How often a parameter's gradient has grown in this backward pass, and at most in any.
        #: That is never for an unused layer, and twice for one that is checkpointed twice.
        self._arrived: collections.Counter[torch.Tensor] = collections.Counter()
        self._usual: collections.Counter[torch.Tensor] = collections.Counter()
        self._is_counting = False
        #: For each bucket that may leave early, the number of gradients that it still waits for.
        self._missing: list[int] = []
        self._left = 0
        #: The updates to go before buckets leave early again, and the length of the next pause.
        self._pause, self._next_pause = 1, 1
        self._handles: list[Untyped] = []

    def expect_last_backward(self, overlaps: bool) -> None:
        """If `overlaps`, send each bucket but the last once the coming pass has filled it."""
        if not self._handles:
            self._handles = [
                p.register_post_accumulate_grad_hook(self._note) for p in self._bucket_of
            ]
        self._is_counting = True
        if overlaps and not self._pause:
            self._missing = [
                sum(map(self._usual.__getitem__, x.parameters)) for x in self._buckets[:-1]
            ]

    def expect_nothing(self) -> None:
        if self._arrived:
            self._usual |= self._arrived
            self._arrived.clear()
        self._missing, self._is_counting = [], False

    def _note(self, parameter: torch.Tensor) -> None:
        self._arrived[parameter] += self._is_counting
        if self._missing and self._arrived[parameter] <= self._usual[parameter]:
            self._missing[self._bucket_of[parameter]] -= 1
            while self._left < len(self._missing) and not self._missing[self._left]:
                with (
                    torch.no_grad(),
                    _ranks.communicating(),
                ):  # all ranks send buckets in this order
                    self._buckets[self._left].send_early(self._ranks)
                self._left += 1

    def finish(self, numbers: Sequence[float]) -> list[float]:
        """Give each parameter the mean gradient, or None if no rank has one; return the sums."""
        self.expect_nothing()
        is_stale = any([bucket.is_stale() for bucket in self._buckets[: self._left]])
        own = [is_stale, *numbers, *[parameter.grad is not None for parameter in self._parameters]]
        with torch.no_grad():
            stale, *sums = self._send(self._buckets[self._left :], own)
            if stale:
                self._send(self._buckets, own)
            # A gradient has changed after it was sent. If that recurs, overlap ever more rarely, so
            # that not each update sends its buckets twice.
            self._pause = self._next_pause if stale else max(self._pause - 1, 0)
            self._next_pause *= 4 if stale else 1
            used = dict(zip(self._parameters, sums[len(numbers) :], strict=True))
            for parameter in filter(used.get, self._sparse):
                self._average_sparse(parameter)
        for bucket in self._buckets:
            for parameter, view in zip(bucket.parameters, bucket.views, strict=True):
                parameter.grad = view if used[parameter] else None
        return sums[: len(numbers)]

    def _send(self, buckets: list[_Bucket], own: list[float]) -> list[float]:
        with _ranks.communicating():
            for bucket in buckets:
                bucket.fill(self._ranks)
                bucket.send()
        # Sum the numbers before waiting for the buckets. The sum goes through gloo, which notices a
        # failed rank; a wait for the GPU would hang.
        sums = _ranks.sums(*own)
        with _ranks.communicating():
            for bucket in self._buckets:
                bucket.work.wait()
                bucket.sent = []
        self._left = 0
        return sums

    def _average_sparse(self, parameter: torch.Tensor) -> None:
        gradient = parameter.grad
        if gradient is None:
            indices = torch.empty(1, 0, dtype=torch.long, device=parameter.device)
            gradient = torch.sparse_coo_tensor(
                indices, parameter.detach()[:0], parameter.shape, check_invariants=False
            )
        gradient = (
            (gradient if gradient.is_sparse else gradient.to_sparse(1)) / self._ranks
        ).coalesce()
        # NCCL takes no sparse tensors, so the ranks exchange their indices and values.
        counts = list(map(int, _ranks.columns(len(gradient.values()))[0]))
        all_indices = _from_all(gradient.indices().T, counts)
        all_values = _from_all(gradient.values(), counts)
        parts = [
            torch.sparse_coo_tensor(index.T, value, parameter.shape, check_invariants=False)
            for index, value in zip(all_indices, all_values, strict=True)
        ]
        parameter.grad = sum(parts[1:], parts[0]).coalesce()

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()


def _from_all(rows: torch.Tensor, counts: list[int]) -> list[torch.Tensor]:
    """Return each rank's `rows`, of which rank r has `counts[r]`."""
    own = rows.new_zeros(max(*counts, 1), *rows.shape[1:])
    own[: len(rows)] = rows
    gathered = [torch.empty_like(own) for _ in counts]
    with _ranks.communicating():
        distributed.all_gather(gathered, own, connection.group('tensors'))
    return [part[:count] for part, count in zip(gathered, counts, strict=True)]


def _by_bucket(parameters: list[torch.Tensor]) -> list[list[torch.Tensor]]:
    """Divide `parameters` into buckets, in the order of sending. torch's DDP has the same layout.

    The last parameters are sent first, because the backward pass reaches them first. The first
    parameters get a small bucket, because no computation is left to overlap with sending it.
    """
    buckets: list[list[torch.Tensor]] = []
    filling: dict[object, tuple[list[torch.Tensor], int]] = {}
    for parameter in parameters:
        kind = (parameter.dtype, parameter.device)
        bucket, room = filling.get(kind, ([], 0))
        if room <= 0:
            bucket, room = [], BUCKET_BYTES if kind in filling else min(BUCKET_BYTES, 2**20)
            buckets.append(bucket)
        bucket.append(parameter)
        filling[kind] = (bucket, room - parameter.nbytes)
    return buckets[::-1]
