"""The order in which the ranks call FSDP's blocks, each of which needs all ranks to be gathered."""

# ruff: noqa: SLF001 (torch has no public access to how far FSDP thinks a block's passes have got)

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch.distributed.fsdp._fully_shard import _fsdp_collectives as collectives
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState

from padertrainer import _ranks
from padertrainer._types import Untyped

_END_OF_PASS = 0


class _Preceded:
    """One of FSDP's collectives, with a call before it."""

    def __init__(self, collective: Untyped, before: Callable[[], None]) -> None:
        self._collective, self._before, self.allocate = collective, before, collective.allocate

    def __call__(self, *args: object, **kwargs: object) -> object:
        self._before()
        return self._collective(*args, **kwargs)


class BlockCalls:
    """In training, the ranks' orders are compared. In an evaluation they may differ.

    `blocks` must have inner blocks before those that hold them.
    """

    def __init__(self, root: Untyped, blocks: Sequence[Untyped]) -> None:
        self._blocks, self._announces, self._is_in_forward = blocks, False, False
        self._generating = [module for module in root.modules() if hasattr(module, 'generate')]
        for index, block in enumerate(blocks):
            hook = torch.compiler.disable(functools.partial(self._before, index))
            block.register_forward_pre_hook(hook, prepend=True)
        for number, module in enumerate([*blocks, root], 1):
            gather, scatter = (functools.partial(self._compare, x) for x in (number, -number))
            module.set_custom_all_gather(_Preceded(collectives.DefaultAllGather(), gather))
            module.set_custom_reduce_scatter(_Preceded(collectives.DefaultReduceScatter(), scatter))

    def _before(self, index: int, block: Untyped, inputs: object) -> None:
        if self._announces:
            return self._wait_for_turn(index)
        # Reentrant checkpointing runs a shared block again after its backward pass. FSDP would take
        # that for a part of the finished pass, and never reduce the new gradients.
        state = block._get_fsdp_state()
        if any(x._training_state is TrainingState.POST_BACKWARD for x in state._fsdp_param_groups):
            state._training_state = TrainingState.IDLE

    def _compare(self, number: int) -> None:
        """Called before each collective. Different ones would hang, or mix up two blocks."""
        if self._is_in_forward and torch._C._current_graph_task_id() != -1:
            raise RuntimeError(
                "With parallel='fsdp', forward and review cannot differentiate through a block, "
                'as a gradient penalty does, because that frees its weights too early. '
                "Pass parallel='ddp'."
            )
        if self._blocks and not self._announces and sum(_ranks.maxima(number, -number)):
            raise RuntimeError(
                "The ranks use different blocks in this update, but parallel='fsdp' needs all "
                'ranks for each block. Call the same blocks on all ranks, and use the outputs of '
                'the same. To skip blocks at random, draw from a generator that has the same seed '
                "on each rank. Or pass parallel='ddp'."
            )

    @contextlib.contextmanager
    def one_pass(self, is_forward: bool) -> Iterator[None]:
        """For a forward or a backward pass, which no rank may end while another goes on."""
        self._is_in_forward = is_forward
        try:
            yield
        finally:
            self._is_in_forward = False
        self._compare(_END_OF_PASS)

    @contextlib.contextmanager
    def in_any_order(self) -> Iterator[None]:
        """For an evaluation step: each rank joins the gathers of the blocks that others call."""
        self._set_announcing(True)
        try:
            with self.one_pass(is_forward=True):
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
