"""When to save, and when to stop."""

from __future__ import annotations

from typing import TYPE_CHECKING

from padertrainer import _console
from padertrainer._types import Checkpoint, UserTrigger
from padertrainer.checkpoint.retention import file_name
from padertrainer.train.faults.stopping import StopTraining
from padertrainer.train.hooks.base import Priority, TriggeredHook
from padertrainer.train.hooks.services import Phase, services_of
from padertrainer.train.trigger import EndTrigger, as_limits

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

    def pre_step(self, trainer: Trainer) -> None:
        services = services_of(trainer)
        if self._fires(trainer) or services.save_is_due:
            services.save_now()

    def close(self, trainer: Trainer) -> None:
        if services_of(trainer).phase is Phase.IDLE:  # a run has saved its final state by now
            trainer.save_checkpoint()


class MilestoneHook(TriggeredHook):
    """Saves a checkpoint on `trigger` that neither `keep_last` nor a validation hook deletes.

    It also keeps the checkpoint that a rollback has gone back to. The rollback deletes the later
    milestones, as the run makes these updates anew.
    """

    def __init__(self, trigger: UserTrigger) -> None:
        super().__init__(trigger)
        self._iterations: set[int] = set()

    def kept_files(self, trainer: Trainer, name: str) -> list[str]:
        return list(map(file_name, self._iterations))

    def reset_hook_state(self) -> None:
        self._iterations.clear()

    def pre_step(self, trainer: Trainer) -> None:
        if self._fires(trainer):
            self._iterations.add(trainer.iteration)
            services_of(trainer).request_save()

    def on_rollback(self, trainer: Trainer, lr_factor: float) -> None:
        self._iterations.add(trainer.iteration)

    def set_last(self, iteration: int, epoch: int) -> None:
        super().set_last(iteration, epoch)
        self._iterations -= {later for later in self._iterations if later > iteration}

    def state_dict(self) -> Checkpoint:
        return {'iterations': sorted(self._iterations)}

    def load_state_dict(self, state_dict: Checkpoint) -> None:
        self._iterations.update(state_dict['iterations'])


class StopTrainingHook(TriggeredHook):
    """Ends the run when `trigger`, an EndTrigger or `(period, unit)`, fires.

    `(period, unit)` means "stop once this is reached". It means the same inside an AnyTrigger or
    AllTrigger, wherever reading it as an interval would end the run at iteration 0.
    """

    _loaded_at = -1

    def __init__(self, trigger: UserTrigger) -> None:
        trigger = EndTrigger.new(trigger)
        super().__init__(as_limits(trigger))

    @property
    def priority(self) -> int:
        return Priority.END

    def set_last(self, iteration: int, epoch: int) -> None:
        super().set_last(iteration, epoch)
        self._loaded_at = iteration

    def pre_step(self, trainer: Trainer) -> None:
        if not self._fires(trainer):
            return
        # Carry out a pending rollback first and ask the trigger again. Another rank may have just
        # requested a rollback to an iteration at which the run is not over.
        if not services_of(trainer).serve_rollback() or self._fires(trainer):
            is_old = self._loaded_at == trainer.iteration and trainer.iteration > 0
            epochs = (
                f' ({trainer.epoch} epoch{"s" * (trainer.epoch > 1)})' if trainer.epoch > 0 else ''
            )
            said = 'The run had already finished' if is_old else 'Finished'
            updates = f'{trainer.iteration} update{"s" * (trainer.iteration != 1)}'
            remedy = ' To train on, raise stop_trigger, which is a total.' * is_old
            _console.say(f'{said} after {updates}{epochs}.{remedy}')
            raise StopTraining
