"""All that a run asks of its ranks, with the answers for one process."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import torch

from padertrainer._types import Counts, Device, Example, Results, UserModel

if TYPE_CHECKING:
    from padertrainer.train.requests import Requests
    from padertrainer.train.trigger import Clock
    from padertrainer.train.update import Update

Step = Callable[[UserModel, Example, Device], Results]
Compute = Callable[[Example], Results]


class Ranks:
    """One process. `Distributed` and its subclasses override what differs for several."""

    has_peers = False
    #: Whether all ranks must take part in each forward and backward pass. It can become True.
    needs_lockstep = False
    #: Whether this rank's gradients of the current update have been averaged with the others'.
    has_reduced = False

    def agree(
        self, requests: Requests, clock: Clock, has_more: bool = True, loads: bool = False
    ) -> bool:
        """Make each rank's requests and rank 0's time known to all.

        Return whether all ranks have another batch. `loads` marks a call of `load_checkpoint`.
        """
        return has_more

    # An update

    def begin_update(self) -> None:
        self.has_reduced = False

    def forward(self, compute: Compute, example: Example, is_last: bool) -> Results:
        return compute(example)

    def backward_pass(
        self, update: Update, loss: torch.Tensor, is_last: bool
    ) -> contextlib.AbstractContextManager[None]:
        """Return the context of a backward pass. The last one ends with averaged gradients."""
        return contextlib.nullcontext()

    def skip_backward(self, results: Results) -> None:
        """Called in place of the backward pass of a batch with nothing to learn from."""

    def reduce(self, update: Update) -> Counts:
        """Average the gradients unless that is done, and return the sums of `update.counts`."""
        return update.counts

    def sum_counts(self, counts: Counts, names: list[str]) -> Counts:
        """Return the sums over the ranks. `names` are the counts that all ranks know of."""
        return counts

    def note_trainable(self) -> None:
        """Called before each backward pass of a manual step, which may freeze and unfreeze."""

    def average_gradients(
        self, numbers: Sequence[float], parameters: Sequence[torch.Tensor] | None = None
    ) -> Sequence[float]:
        """Give `parameters`, by default all, their mean gradient. Return the sums of `numbers`."""
        return numbers

    def end_update(self) -> None:
        """Called once nothing in the update will change the model's buffers any more."""

    def check_weights(self) -> None:
        """Called before a save, to warn if the ranks' copies of the weights differ."""

    # An evaluation

    def evaluation_step(self, step: Step) -> Step:
        return step

    def evaluation_examples(
        self,
        examples: Iterator[Example],
        step: Compute,
        is_interrupted: Callable[[], bool],
        on_all_ranks: bool,
    ) -> Iterator[Example]:
        """Yield `examples`. A rank that has none left may call `step` to keep up with others."""
        return examples

    def release(self) -> None:
        """Undo all changes to the model."""
