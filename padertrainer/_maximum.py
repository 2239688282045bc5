"""The maximum of a few numbers over the ranks, several times faster than gloo's all_reduce.

The ranks may need one in each update. all_reduce hands its work to another thread, and a rank must
say that it is ready before its peer sends. Here it says so one call ahead.
"""

from collections.abc import Sequence

import numpy as np
import torch

from padertrainer._types import Untyped

WIDTH = 8


class Maximum:
    """In step k, each rank sends its maximum so far to the rank that is 2**k ahead of it."""

    def __init__(self, group: Untyped) -> None:
        self.group, rank, size = group, group.rank(), group.size()
        distances = [2**step for step in range((size - 1).bit_length())]
        self._peers = [((rank + x) % size, (rank - x) % size) for x in distances]
        self._own = torch.zeros(WIDTH, dtype=torch.float64, device='cpu')
        self._values = self._own.numpy()
        self._inboxes = [[torch.zeros_like(self._own) for _ in distances] for _ in range(2)]
        self._turn = 0
        self._receiving = self._receive(0)

    def _receive(self, turn: int) -> list[Untyped]:
        pairs = zip(self._inboxes[turn], self._peers, strict=True)
        return [self.group.recv([inbox], source, turn) for inbox, (_, source) in pairs]

    def __call__(self, numbers: Sequence[float]) -> list[float]:
        turn, receiving = self._turn, self._receiving
        # Ask for the next call's messages now. After this call, a peer may already have exited.
        self._turn = 1 - turn
        self._receiving = self._receive(self._turn)
        self._values[: len(numbers)] = numbers
        for (target, _), inbox, work in zip(
            self._peers, self._inboxes[turn], receiving, strict=True
        ):
            self.group.send([self._own], target, turn).wait()
            work.wait()
            np.maximum(self._values, inbox.numpy(), out=self._values)
        return self._values[: len(numbers)].tolist()
