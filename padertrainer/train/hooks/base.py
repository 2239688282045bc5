"""The Hook class and its events."""

import enum
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from padertrainer import _ranks
from padertrainer.train import trigger as triggers


class Priority(enum.IntEnum):
    """Hooks with a higher priority run first; equal ones in the order of registration."""

    SUMMARY = 50
    PRINT = 40
    PROGRESS = 30
    VALIDATION = 20
    DEFAULT = 15
    CHECKPOINT = 11
    END = 10


class Hook:
    """Override the events that you need; the others cost nothing. In outline::

        setup
          on_load_checkpoint
          on_train_start
            pre_step
              on_summary, on_save_checkpoint, on_checkpoint_saved
              on_evaluation_start
                on_evaluation_batch_start, on_evaluation_batch_end
              on_evaluation_end
            on_train_epoch_start
              on_train_batch_start, post_step, on_before_backward,
              on_after_backward, on_train_batch_end
              on_before_optimizer_step, on_before_zero_grad, post_optimize
            on_train_epoch_end
          on_train_end or on_exception
          close
        teardown

    Arguments are passed by position, so their names are yours to choose.
    """

    @property
    def priority(self) -> int:
        return Priority.DEFAULT

    @property
    def uid(self) -> str:
        """The key of this hook's state in a checkpoint."""
        name = getattr(self, 'name', None)
        return type(self).__qualname__ + ('' if name is None else f'({name})')

    def state_dict(self) -> Any:
        """Return what a checkpoint shall hold, or None."""
        return None

    def load_state_dict(self, state_dict: Any) -> None:
        """Called on resume and back-off, after `set_last`, with what `state_dict` returned."""
        raise NotImplementedError(f'Define {type(self).__name__}.load_state_dict(state_dict).')

    def set_last(self, iteration: int, epoch: int) -> None:
        """Called when the counters jump, on resume and back-off."""

    def setup(self, trainer: Any, stage: str) -> None:
        """Called first in `train`, `evaluate` ('validation'), `test` and `predict`."""

    def teardown(self, trainer: Any, stage: str) -> None:
        """Called last in each of these, also after an error."""

    def on_load_checkpoint(self, trainer: Any, checkpoint: dict[str, Any]) -> None:
        """Called before `checkpoint` is applied; may edit it."""

    def on_save_checkpoint(self, trainer: Any, checkpoint: dict[str, Any]) -> None:
        """Called before `checkpoint` is written; may edit it."""

    def on_checkpoint_saved(self, trainer: Any, path: Path) -> None:
        """Called on rank 0, in the training thread, once the file is durable."""

    def on_train_start(self, trainer: Any) -> None:
        """Called once the model is on its device and `trainer.writer` is open."""

    def pre_step(self, trainer: Any) -> None:
        """Called before each update and once at the end, with empty gradients.

        A resumed run repeats the round at which it was saved, with fired triggers silent.
        """

    def on_summary(self, trainer: Any, prefix: str, summary: Mapping[str, Any]) -> None:
        """Called with each reduced summary, of training and of validation."""

    def on_train_epoch_start(self, trainer: Any) -> None:
        """Called before an epoch's first example is fetched; not on a resume within it."""

    def on_train_batch_start(self, trainer: Any, example: Any) -> None:
        """Called for each example, before it is moved to the device."""

    def post_step(self, trainer: Any, example: Any, model_output: Any, review: Any) -> None:
        """Called after each review. `review['scalars']['loss']` is a float."""

    def on_before_backward(self, trainer: Any, loss: Any) -> None:
        """Called with the loss as the model gave it, never scaled."""

    def on_after_backward(self, trainer: Any) -> None:
        """Called after each backward pass. With fp16 the gradients are still scaled."""

    def on_train_batch_end(self, trainer: Any, example: Any) -> None:
        """Called last for each example."""

    def on_before_optimizer_step(self, trainer: Any) -> None:
        """Called with unscaled, reduced gradients before clipping; not for a dropped update."""

    def on_before_zero_grad(self, trainer: Any) -> None:
        """Called after the step, with the clipped gradients."""

    def post_optimize(self, trainer: Any, summary: Any) -> None:
        """Called with the norms and learning rates, before `iteration` counts on."""

    def on_train_epoch_end(self, trainer: Any) -> None:
        """Called after an epoch's last update, before `epoch` counts on."""

    def on_train_end(self, trainer: Any) -> None:
        """Called when a run has finished and its last checkpoint is durable."""

    def on_exception(self, trainer: Any, error: BaseException) -> None:
        """Called in place of `on_train_end` when a run fails or is interrupted."""

    def close(self, trainer: Any) -> None:
        """Called after either of these, while `trainer.writer` is still open."""

    def on_evaluation_start(self, trainer: Any, name: str | None) -> None:
        """Called before a validation, test or prediction; `trainer.stage` says which."""

    def on_evaluation_batch_start(self, trainer: Any, example: Any) -> None:
        """Called for each example, before it is moved to the device."""

    def on_evaluation_batch_end(
        self, trainer: Any, example: Any, model_output: Any, review: Any
    ) -> None:
        """Called after each example. In `predict`, `review` is None."""

    def on_evaluation_end(self, trainer: Any, name: str | None, metrics: dict[str, float]) -> None:
        """Called with the reduced scalars."""


class TriggeredHook(Hook):
    """A hook with its own copy of `trigger` in `self.trigger`; None fires at each iteration."""

    def __init__(self, trigger: Any = None) -> None:
        self.trigger = triggers.Trigger.new((1, 'iteration') if trigger is None else trigger)

    def set_last(self, iteration: int, epoch: int) -> None:
        triggers.set_last(self.trigger, iteration, epoch)

    def _fires(self, trainer: Any) -> bool:
        fires = self.trigger(trainer.iteration, trainer.epoch)
        run = active_run(trainer)
        if run is not None and run.has_peers and not triggers.is_built_in(self.trigger):
            return _ranks.anyone(fires)  # it may depend on anything, such as a local clock
        return fires


def is_a(hook: Any, class_name: str) -> bool:
    """Like isinstance, but padertorch's class of that name counts too."""
    return any(kind.__name__ == class_name for kind in type(hook).__mro__)


def active_run(trainer: Any) -> Any:
    """Return the run in progress; None outside `train` and for a stand-in trainer."""
    return vars(trainer).get('_run') if hasattr(trainer, '__dict__') else None
