"""When to save, and when to stop."""

from typing import Any

from padertrainer import _console
from padertrainer.train.faults.stopping import StopTraining
from padertrainer.train.hooks.base import Priority, TriggeredHook, active_run
from padertrainer.train.trigger import EndTrigger


class CheckpointHook(TriggeredHook):
    """Saves on `trigger`, large states in the background. With it a run also saves at its end."""

    def __init__(self, trigger: Any) -> None:
        super().__init__(trigger)

    @property
    def priority(self) -> int:
        return Priority.CHECKPOINT

    def pre_step(self, trainer: Any) -> None:
        run = active_run(trainer)
        fires = self._fires(trainer)
        if run is None:
            if fires:
                trainer.save_checkpoint()
        elif fires or run.saver.wanted:
            run.save()

    def close(self, trainer: Any) -> None:
        if active_run(trainer) is None:  # a run saves by itself, and only between updates
            trainer.save_checkpoint()


class StopTrainingHook(TriggeredHook):
    """Ends the run when `trigger`, an EndTrigger or `(period, unit)`, fires."""

    def __init__(self, trigger: Any) -> None:
        super().__init__(EndTrigger.new(trigger))

    @property
    def priority(self) -> int:
        return Priority.END

    def pre_step(self, trainer: Any) -> None:
        if self.trigger(trainer.iteration, trainer.epoch):
            _console.say(f'Finished after {trainer.iteration} updates, in epoch {trainer.epoch}.')
            raise StopTraining


def stop_trigger_of(trainer: Any) -> Any:
    """Return the trigger in force, also if the user has replaced the hook."""
    triggers = [hook.trigger for hook in trainer.hooks if isinstance(hook, StopTrainingHook)]
    return triggers[0] if triggers else EndTrigger.new(trainer._stop_trigger)
