"""The objects behind a Trainer's methods."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from padertrainer.train.evaluation.evaluator import Evaluator
    from padertrainer.train.routing import Routing
    from padertrainer.train.run import Run
    from padertrainer.train.saving.trainer_state import TrainerState
    from padertrainer.train.stages import Stages
    from padertrainer.train.trainer import Trainer
    from padertrainer.train.update import Update

#: One mangled attribute holds them all, because subclasses of Trainer may use any other name.
ATTRIBUTE = '_Trainer__internals'


@dataclasses.dataclass
class Internals:
    stages: Stages
    state: TrainerState
    evaluator: Evaluator
    routing: Routing
    #: The call of `train` that is in progress.
    run: Run | None = None
    #: Whether this is the copy of a trainer that `test_run` trains in a temporary folder.
    is_trial: bool = False

    @property
    def update(self) -> Update | None:
        """The update of the run, once `setup` is over and a checkpoint is loaded."""
        return self.run.update if self.run is not None and self.run.is_built else None


def internals_of(trainer: Trainer) -> Internals:
    return getattr(trainer, ATTRIBUTE)
