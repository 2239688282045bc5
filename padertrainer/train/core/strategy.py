"""All that the core asks about ranks, with the answers for one process."""

from collections.abc import Callable, Iterator

from padertrainer._types import Device, Example, Results, UserModel

Counts = dict[str, float]
Step = Callable[[UserModel, Example, Device], Results]
Evaluate = Callable[[Example], Results]


class SingleDevice:
    """The strategies in `train/distributed` override what differs for several ranks."""

    has_peers = False
    #: Whether all ranks must take part in each forward and backward pass. It can become True.
    needs_lockstep = False
    #: Whether the ranks will not communicate again before the next update.
    can_skip_sync = False
    #: Whether another rank is expected to request something before the next update.
    peer_may_ask = False
    #: Whether this rank's gradients of the current update have been averaged with the others'.
    has_reduced = False

    def agree(self, loads: bool = False) -> None:
        """Make each rank's requests known to all. `loads` marks a call of `load_checkpoint`."""

    def must_agree(self) -> bool:
        """Return whether there may be requests to serve after the `pre_step` calls."""
        return True

    def all_have_more(self, has_more: bool) -> bool:
        """Return whether all ranks have another batch in this epoch."""
        return has_more

    def reduce(self, counts: Counts) -> Counts:
        """Average the gradients over the ranks, and return the sums of their `counts`."""
        return counts

    def skip_backward(self, results: Results) -> None:
        """Called in place of the backward pass of a batch with nothing to learn from."""

    def check_weights(self) -> None:
        """Called before a save, to warn if the ranks' copies of the weights differ."""

    def evaluation_step(self, step: Step) -> Step:
        return step

    def evaluation_examples(
        self,
        examples: Iterator[Example],
        step: Evaluate,
        is_interrupted: Callable[[], bool],
        on_all_ranks: bool,
    ) -> Iterator[Example]:
        """Yield `examples`. A rank that has none left may call `step` to keep up with others."""
        return examples

    def release(self) -> None:
        """Undo all changes to the model."""
