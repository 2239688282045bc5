"""Counting the examples that were left out or split, over all ranks and resumes."""

from padertrainer import _console
from padertrainer._types import Checkpoint

_FIRST_TIME = {
    'skipped_examples': 'an example with nothing to learn from is left out',
    'split_examples': 'an example has run out of memory and is split',
}
LATE_ZERO = (
    "If its review's weight is 0: a weight on the GPU is read too late to leave the example out. "
    'Give it as a Python number, or return None from review.'
)


class Tally:
    """Each rank notes its own, and `add` gets the sums of what all have noted."""

    def __init__(self) -> None:
        #: Only what has happened has an entry.
        self.totals: dict[str, int] = {}
        self.skipped = self.split = 0
        self.epoch_counts = True
        #: Whether a weight was on the device, where a 0 is noticed late.
        self.has_late_weights = False
        self._named: set[str] = set()

    def take(self) -> tuple[int, int]:
        noted, self.skipped, self.split = (self.skipped, self.split), 0, 0
        return noted

    def add(self, iteration: int, skipped: float, split: float) -> None:
        for key, count in zip(_FIRST_TIME, (skipped, split), strict=True):
            if count:
                self.totals[key] = self.totals.get(key, 0) + round(count)
                if key not in self._named:
                    self._named.add(key)
                    _console.say(f'Iteration {iteration}: {_FIRST_TIME[key]}. {key} counts these.')

    def begin_epoch(self) -> None:
        self.epoch_counts = False

    def check_epoch(self, epoch: int) -> None:
        if not self.epoch_counts:
            raise ValueError(
                f'No example of epoch {epoch} counts: each review was None or had the weight 0. '
                "End review with `return {'loss': loss}`, and check the labels."
            )

    def state_dict(self) -> Checkpoint:
        return {'totals': dict(self.totals), 'epoch_counts': self.epoch_counts}

    def load_state_dict(self, state: Checkpoint) -> None:
        self.totals, self.epoch_counts = dict(state['totals']), state['epoch_counts']
