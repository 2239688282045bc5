"""The mode 'ddp'."""

import warnings
from collections.abc import Mapping, Sequence

import torch

from padertrainer import _ranks, _tensors
from padertrainer._types import UserModel, UserValue
from padertrainer.train.compute.parallel import Distributed, broadcast, is_shareable
from padertrainer.train.distributed.reducer import Reducer

#: What `exchange` can sum.
_MOST_NUMBERS = 9


class DDP(Distributed):
    """Each rank holds the whole model, and takes part in one `Reducer` of gradients per step.

    `rounds_as_ddp` is for runs of format 1. From three ranks on, a bucket's size decides the order
    of its sums.
    """

    def __init__(
        self,
        model: UserModel,
        compile: bool | Mapping[str, UserValue],
        accumulates: bool,
        rounds_as_ddp: bool,
    ) -> None:
        super().__init__(model, compile, accumulates)
        self._rides = not rounds_as_ddp or _ranks.world_size() == 2
        self._ever_trainable: set[torch.Tensor] = set()
        self._parameters = list(model.parameters())
        self._sparse = {m.weight for m in model.modules() if getattr(m, 'sparse', None) is True}
        #: By the ids of the trainable parameters; a manual step has one for each optimizer.
        self._exchanges: dict[tuple[int, ...], Reducer] = {}
        self._under_way: Reducer | None = None
        #: Copies of the buffers as they were last shared, while they seem to be constants.
        self._shared: list[torch.Tensor] | None = None
        self._warned = False
        shapes = [(tuple(x.shape), x.dtype) for x in (*self._parameters, *self._buffers())]
        if _ranks.anyone(shapes != _ranks.from_first(shapes)):
            raise ValueError(
                "The ranks' models differ in their parameters or buffers. Build the same on all."
            )
        for parameter in filter(is_shareable, self._parameters):  # one by one, to spare memory
            broadcast([parameter])
        self.share_buffers()
        if all(buffer.is_cpu for buffer in self._buffers()):  # on a GPU, comparing is a wait
            self._shared = [buffer.clone() for buffer in self._buffers()]

    def _exchange_for(self, parameters: Sequence[torch.Tensor] | None) -> Reducer:
        if parameters is None:
            trainable = [p for p in self._parameters if p.requires_grad]
        else:  # a manual step may have frozen some since its backward pass
            trainable = [p for p in parameters if p in self._ever_trainable]
        key = tuple(map(id, trainable))
        if key not in self._exchanges:
            if parameters is None or len(self._exchanges) > 8:  # something was frozen or unfrozen
                self.release()
            self._exchanges[key] = Reducer(trainable, self._sparse, _MOST_NUMBERS + 1, self._rides)
        return self._exchanges[key]

    def note_manual_backward(self) -> None:
        self._ever_trainable.update(p for p in self._parameters if p.requires_grad)

    def expect_backward(self, is_last: bool) -> None:
        if is_last:
            self._under_way = self._under_way or self._exchange_for(None)
            self._under_way.expect_last_backward()
        elif self._under_way is not None:
            self._under_way.expect_nothing()

    def exchange(
        self, numbers: Sequence[float], parameters: Sequence[torch.Tensor] | None = None
    ) -> Sequence[float]:
        if parameters is not None:
            self.note_manual_backward()
        exchange, self._under_way = self._under_way or self._exchange_for(parameters), None
        buffers, shared = self._buffers(), self._shared
        differ = (
            shared is None
            or len(shared) != len(buffers)
            or not all(map(torch.equal, shared, buffers))
        )
        differ, *sums = exchange.finish([differ, *numbers, *[0] * (_MOST_NUMBERS - len(numbers))])  # type: ignore[assignment]
        if differ:
            self._shared = None
        return sums[: len(numbers)]

    def share_buffers(self, may_have_changed: bool = True) -> None:
        if self._buffer_names and (may_have_changed or self._shared is None):
            super().share_buffers()

    def check_agreement(self) -> None:
        checksum = _tensors.total_norm([p.detach() for p in self._parameters]).item()
        highest, lowest = _ranks.maxima(checksum, -checksum)
        if highest + lowest > 1e-6 * highest and not self._warned:
            self._warned = True
            warnings.warn(
                "The ranks' weights have drifted apart, and rank 0's are saved. Look for a "
                'second backward pass, or a hook that changes weights or gradients per rank.',
                stacklevel=2,
            )

    def release(self) -> None:
        while self._exchanges:
            self._exchanges.popitem()[1].close()
