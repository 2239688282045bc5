"""The Hook class and its events."""

from __future__ import annotations

import contextlib
import enum
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from padertrainer import _ranks
from padertrainer._types import Checkpoint, Example, Output, Review, Summary, UserTrigger, UserValue
from padertrainer.train import trigger as triggers
from padertrainer.train.hooks.services import Phase, services_of

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer

#: A schedule that the script has changed gets a dict with only this key in place of its state.
FROM_THE_START = '__from_the_start__'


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
    """The base class of hooks. Override the events that you need; the others cost nothing.

    The events are called in this order::

        setup
          on_load_checkpoint
          on_train_start
            pre_step
              on_summary, on_save_checkpoint, on_checkpoint_saved
              on_load_checkpoint, on_rollback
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

    #: Whether `post_step` and `on_evaluation_batch_end` take a review with tensors in place of
    #: floats. If all hooks do, values are read from a GPU asynchronously, which is faster.
    accepts_tensors = False
    #: Whether the hook computes learning rates from a base rate of its own. Its `on_rollback` is
    #: then also called when `padertrainer ask` changes the rate, and a branch starts it anew.
    sets_learning_rate = False

    @property
    def priority(self) -> int:
        return Priority.DEFAULT

    @property
    def uid(self) -> str:
        """The key of this hook's state in a checkpoint."""
        name = getattr(self, 'name', None)
        return type(self).__qualname__ + ('' if name is None else f'({name})')

    def state_dict(self) -> UserValue:
        """Return the state to save in a checkpoint, or None if the hook has none."""
        return None

    def load_state_dict(self, state_dict: UserValue) -> None:
        """Called on resume and rollback, after `set_last`, with what `state_dict` returned."""
        raise NotImplementedError(f'Define {type(self).__name__}.load_state_dict(state_dict).')

    def set_last(self, iteration: int, epoch: int) -> None:
        """Called on resume and rollback, with the counters of the loaded checkpoint."""

    def restore_hook_state(self, trainer: Trainer, state: UserValue) -> None:
        """Called on resume and rollback, once the model, optimizer and counters are loaded.

        `state` is what `state_dict` returned, or None if the checkpoint has nothing for this hook.
        This base method calls `set_last` and then `load_state_dict`.
        """
        self.set_last(trainer.iteration, trainer.epoch)
        if state is not None:
            self.load_state_dict(state)

    def reset_hook_state(self) -> None:
        """Forget what an earlier run has left, because a new run starts at iteration 0.

        A hook that overrides this also starts a branch without the parent's state.
        """

    def kept_files(self, trainer: Trainer, name: str) -> Iterable[str]:
        """Return the names of the checkpoints that the save of the file `name` must not delete."""
        return ()

    def evaluation_weights(self, trainer: Trainer) -> contextlib.AbstractContextManager[None]:
        """Return a context within which the model has the weights to evaluate, such as averaged.

        To have a checkpoint evaluated with them too, put them under 'averaged_model' in
        `on_save_checkpoint`.
        """
        return contextlib.nullcontext()

    def on_not_finite(self, trainer: Trainer, iteration: int, what: str) -> bool:
        """Called when the run is about to fail, because `what` was not finite at `iteration`.

        To rescue the run, call `trainer.roll_back` and return True.
        """
        return False

    def setup(self, trainer: Trainer, stage: str) -> None:
        """Called first in `train`, `evaluate`, `test` and `predict`.

        `stage` is 'train', 'validation', 'test' or 'predict'.
        """

    def teardown(self, trainer: Trainer, stage: str) -> None:
        """Called last in `train`, `evaluate`, `test` and `predict`, also after an error."""

    def on_load_checkpoint(self, trainer: Trainer, checkpoint: Checkpoint) -> None:
        """Called before `checkpoint` is loaded into the trainer. The hook may edit it."""

    def on_rollback(self, trainer: Trainer, lr_factor: float) -> None:
        """Called after a rollback or back-off, which has multiplied all rates by `lr_factor`.

        If your hook computes the learning rate from a base rate that it stores, multiply that base
        rate by `lr_factor` here.
        """

    def on_save_checkpoint(self, trainer: Trainer, checkpoint: Checkpoint) -> None:
        """Called before `checkpoint` is written. The hook may edit it."""

    def on_checkpoint_saved(self, trainer: Trainer, path: Path) -> None:
        """Called on rank 0, in the training thread, once the file is completely on disk."""

    def on_train_start(self, trainer: Trainer) -> None:
        """Called once the model is on its device and `trainer.writer` is open."""

    def pre_step(self, trainer: Trainer) -> None:
        """Called before each update and once at the end of the run. The gradients are empty.

        Checkpoints are saved during these calls, so a resumed run calls `pre_step` again at the
        iteration of its checkpoint. Triggers that had already fired there do not fire again.
        """

    def on_summary(self, trainer: Trainer, prefix: str, summary: Mapping[str, UserValue]) -> None:
        """Called with each summary of training or validation, after `modify_summary`."""

    def on_train_epoch_start(self, trainer: Trainer) -> None:
        """Called before an epoch's first batch is fetched. A resume in mid-epoch skips it."""

    def on_train_batch_start(self, trainer: Trainer, example: Example) -> None:
        """Called for each training batch, before it is moved to the device."""

    def post_step(
        self, trainer: Trainer, example: Example, model_output: Output, review: Review
    ) -> None:
        """Called after each training batch's review, before the backward pass.

        The loss has moved to `review['scalars']['loss']`, and is a float.
        """

    def on_before_backward(self, trainer: Trainer, loss: torch.Tensor) -> None:
        """Called before each backward pass. `loss` is not multiplied by fp16's loss scale."""

    def on_after_backward(self, trainer: Trainer) -> None:
        """Called after each backward pass. With fp16 the gradients are still scaled."""

    def on_train_batch_end(self, trainer: Trainer, example: Example) -> None:
        """Called last for each training batch."""

    def on_before_optimizer_step(self, trainer: Trainer) -> None:
        """Called before clipping and the optimizer's step, unless the update is dropped.

        The gradients are unscaled, and averaged over the ranks.
        """

    def on_before_zero_grad(self, trainer: Trainer) -> None:
        """Called after the optimizer's step, while the clipped gradients still exist."""

    def post_optimize(self, trainer: Trainer, summary: Summary) -> None:
        """Called after each update, before `trainer.iteration` is increased.

        `summary` has the gradient norms and the learning rates.
        """

    def on_train_epoch_end(self, trainer: Trainer) -> None:
        """Called after an epoch's last update, before `trainer.epoch` is increased."""

    def on_train_end(self, trainer: Trainer) -> None:
        """Called when a run has finished and its last checkpoint is completely on disk."""

    def on_exception(self, trainer: Trainer, error: BaseException) -> None:
        """Called in place of `on_train_end` when a run fails or is interrupted."""

    def close(self, trainer: Trainer) -> None:
        """Called after `on_train_end` or `on_exception`, while `trainer.writer` is still open."""

    def on_evaluation_start(self, trainer: Trainer, name: str | None) -> None:
        """Called before a validation, test or prediction; `trainer.stage` says which."""

    def on_evaluation_batch_start(self, trainer: Trainer, example: Example) -> None:
        """Called for each evaluated batch, before it is moved to the device."""

    def on_evaluation_batch_end(
        self, trainer: Trainer, example: Example, model_output: Output, review: UserValue
    ) -> None:
        """Called after each evaluated batch. In `predict`, `review` is None."""

    def on_evaluation_end(
        self, trainer: Trainer, name: str | None, metrics: dict[str, float]
    ) -> None:
        """Called after a validation, test or prediction, with the scalars of its summary."""


class TriggeredHook(Hook):
    """A hook that keeps a copy of `trigger` in `self.trigger`.

    With `trigger=None`, the trigger fires at each iteration.
    """

    def __init__(self, trigger: UserTrigger = None) -> None:
        self.trigger = triggers.Trigger.new((1, 'iteration') if trigger is None else trigger)

    def set_last(self, iteration: int, epoch: int) -> None:
        triggers.set_last(self.trigger, iteration, epoch)

    def _fires(self, trainer: Trainer) -> bool:
        if triggers.repeating.get():
            return False
        trigger = self.trigger
        fires = trigger(trainer.iteration, trainer.epoch)
        if triggers.is_built_in(trigger):
            return fires
        # A user's trigger may answer differently on each rank, for example if it reads a clock. So
        # in a run it fires on all ranks if it fires on any.
        if services_of(trainer).phase is Phase.IDLE:
            return fires
        on_any, not_on_all = _ranks.maxima(fires, not fires)
        if on_any and not_on_all and _ranks.rank() == 0:
            warnings.warn(
                f'The trigger {triggers.name_of(trigger)} of {type(self).__name__} fires on some '
                'ranks only. It then counts as fired on all, so it may fire once for each rank. '
                'Base it on values that all ranks share, such as the iteration.',
                stacklevel=2,
            )
        return bool(on_any)


def to_run_from_the_start(state: object) -> Checkpoint | None:
    """Return what a changed schedule may take over from the saved run, and None at other loads."""
    return state.get(FROM_THE_START) if isinstance(state, dict) else None
