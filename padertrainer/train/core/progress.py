"""How far a run has got: updates, epochs, seconds, and totals by name."""

from padertrainer import _console
from padertrainer._types import Checkpoint
from padertrainer.train.core.strategy import Counts
from padertrainer.train.trainer_like import TrainerLike
from padertrainer.train.trigger import Clock


class Progress:
    """Counts for the loop. The iteration and the epoch are attributes of the trainer.

    The totals are sums over all ranks and resumes. A rollback does not take them back.
    """

    def __init__(self, trainer: TrainerLike) -> None:
        self._trainer = trainer
        self.clock = Clock()
        #: A total has an entry once something has been added to it.
        self.totals: dict[str, int] = {}
        self._notices: dict[str, str | None] = {}

    def add_total(self, name: str, notice: str | None) -> None:
        """Sum the updates' count `name`. The first update that has any prints the `notice`."""
        self._notices[name] = notice

    def add(self, name: str, count: float, iteration: int) -> None:
        self.totals[name] = self.totals.get(name, 0) + round(count)
        if notice := self._notices.get(name):
            self._notices[name] = None
            _console.say(f'Iteration {iteration}: {notice}. The scalar {name} counts these.')

    def count_update(self, counts: Counts) -> None:
        for name in self._notices:
            if counts[name]:
                self.add(name, counts[name], self._trainer.iteration)
        self._trainer.iteration += 1

    def count_epoch(self) -> None:
        self._trainer.epoch += 1

    def state_dict(self) -> Checkpoint:
        return dict(self.totals)

    def load_state_dict(self, totals: Checkpoint | None) -> None:
        self.totals.update(totals or {})
