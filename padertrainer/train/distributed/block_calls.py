"""The order in which the ranks call FSDP's blocks, each of which needs all ranks to be gathered."""

# ruff: noqa: SLF001 (torch has no public access to how far FSDP thinks a block's passes have got)

import contextlib
import functools
from collections.abc import Iterator, Sequence

import torch
from torch import nn
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState

from padertrainer import _ranks
from padertrainer._types import Untyped

_PRIME = 2**31 - 1


class BlockCalls:
    """In training, the ranks' orders are compared. In an evaluation they may differ.

    `blocks` must have inner blocks before those that hold them.
    """

    def __init__(self, root: nn.Module, blocks: Sequence[Untyped]) -> None:
        self._blocks, self._order, self._announces = blocks, 0, False
        self._generating = [module for module in root.modules() if hasattr(module, 'generate')]
        for index, block in enumerate(blocks):
            hook = torch.compiler.disable(functools.partial(self._before, index))
            block.register_forward_pre_hook(hook, prepend=True)

    def _before(self, index: int, block: Untyped, inputs: object) -> None:
        if self._announces:
            return self._wait_for_turn(index)
        self._order = (self._order * 1_000_003 + index + 1) % _PRIME
        # Reentrant checkpointing runs a shared block again after its backward pass. FSDP would take
        # that for a part of the finished pass, and never reduce the new gradients.
        state = block._get_fsdp_state()
        if any(x._training_state is TrainingState.POST_BACKWARD for x in state._fsdp_param_groups):
            state._training_state = TrainingState.IDLE

    def take_order(self) -> int:
        """Return a checksum of the calls in training since it was last taken."""
        order, self._order = self._order, 0
        return order

    def check_order(self, own: int, sum_of_all: float) -> None:
        if own * _ranks.world_size() != sum_of_all:
            raise RuntimeError(
                "The ranks have called different blocks in this update, so parallel='fsdp' has "
                'mixed up their weights. Choose the blocks alike on all ranks, for example with '
                "a generator that has the same seed on each, or pass parallel='ddp'."
            )

    @contextlib.contextmanager
    def in_any_order(self) -> Iterator[None]:
        """For an evaluation step: each rank joins the gathers of the blocks that others call."""
        self._set_announcing(True)
        try:
            yield
            self._wait_for_turn(len(self._blocks))
        finally:
            self._set_announcing(False)

    def _set_announcing(self, announces: bool) -> None:
        self._announces = announces and bool(self._blocks)
        # With this flag, transformers' `generate` waits for all ranks at each token.
        for module in self._generating:
            vars(module)['_is_fsdp_managed_module'] = not announces

    def _wait_for_turn(self, index: int) -> None:
        """The lowest index goes first, because no rank can be within that block."""
        while self._announces and (lowest := -int(_ranks.maxima(-index)[0])) != index:
            self._blocks[lowest].unshard()
            self._blocks[lowest].reshard()
