"""When to save, and when to stop."""

from __future__ import annotations

from typing import TYPE_CHECKING

from padertrainer import _console
from padertrainer._types import (
    UserTrigger,
)
from padertrainer.train.faults.stopping import StopTraining
from padertrainer.train.hooks.base import Priority, TriggeredHook
from padertrainer.train.hooks.roles import Roles
from padertrainer.train.hooks.services import Phase, services_of
from padertrainer.train.trigger import AnyTrigger, EndTrigger, as_limits

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer


class CheckpointHook(TriggeredHook):
    """Saves a checkpoint on `trigger`, and at the end of the run.

    A large checkpoint is written in the background while training goes on.
    """

    def __init__(self, trigger: UserTrigger) -> None:
        super().__init__(trigger)

    @property
    def priority(self) -> int:
        return Priority.CHECKPOINT

    def register_roles(self, roles: Roles) -> None:
        roles.save_triggers.append(self.trigger)
        roles.saves_at_end = True

    def pre_step(self, trainer: Trainer) -> None:
        services = services_of(trainer)
        if self._fires(trainer) or services.save_is_due:
            services.save_now()

    def close(self, trainer: Trainer) -> None:
        if services_of(trainer).phase is Phase.IDLE:  # a run has saved its final state by now
            trainer.save_checkpoint()


class StopTrainingHook(TriggeredHook):
    """Ends the run when `trigger`, an EndTrigger or `(period, unit)`, fires.

    `(period, unit)` means "stop once this is reached". It means the same inside an AnyTrigger or
    AllTrigger, wherever reading it as an interval would end the run at iteration 0.
    """

    def __init__(self, trigger: UserTrigger) -> None:
        trigger = EndTrigger.new(trigger)
        super().__init__(as_limits(trigger) if isinstance(trigger, AnyTrigger) else trigger)

    @property
    def priority(self) -> int:
        return Priority.END

    def register_roles(self, roles: Roles) -> None:
        roles.stop_triggers.append(self.trigger)

    def pre_step(self, trainer: Trainer) -> None:
        if not self._fires(trainer):
            return
        # Carry out a pending rollback first and ask the trigger again. Another rank may have just
        # requested a rollback to an iteration at which the run is not over.
        if not services_of(trainer).serve_rollback() or self._fires(trainer):
            _console.say(f'Finished after {trainer.iteration} updates, in epoch {trainer.epoch}.')
            raise StopTraining
