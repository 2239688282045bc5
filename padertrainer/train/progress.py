"""What a run has counted so far, besides the trainer's iteration and epoch."""

from padertrainer import _console, _ranks
from padertrainer._types import Checkpoint, UserHook
from padertrainer.summary import accumulate
from padertrainer.train.trigger import Clock

_NOTICES = {
    'skipped_examples': 'a batch with nothing to learn from is left out',
    'split_examples': 'a batch has run out of memory and is split',
}


class Progress:
    def __init__(self) -> None:
        self.clock = Clock()
        #: How often updates were dropped and batches skipped or split, over all ranks and resumes.
        #: A rollback does not take these back.
        self.totals: dict[str, int] = {}
        #: Whether any batch of the present epoch had something to learn from.
        self.epoch_has_a_step = True
        self._notices = dict(_NOTICES)

    def add(self, name: str, count: float, iteration: int) -> None:
        self.totals[name] = self.totals.get(name, 0) + round(count)
        if notice := self._notices.pop(name, None):
            _console.say(f'Iteration {iteration}: {notice}. The scalar {name} counts these.')

    def log_totals(self, summary_hooks: list[UserHook]) -> None:
        """The totals are sums over the ranks already, so only rank 0 logs them."""
        for name, total in self.totals.items():
            for hook in summary_hooks:
                accumulate.set_total(hook.summary, name, None if _ranks.rank() else total)

    def state_dict(self) -> Checkpoint:
        return {'totals': dict(self.totals), 'epoch_counts': self.epoch_has_a_step}

    def load_state_dict(self, state: Checkpoint) -> None:
        self.totals.update(state['totals'])
        self.epoch_has_a_step = state['epoch_counts']
