"""The Hook class and its events."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from padertrainer import _ranks
from padertrainer._types import (
    Checkpoint,
    Example,
    Output,
    Review,
    Summary,
    UserTrigger,
    UserValue,
)
from padertrainer.train import trigger as triggers
from padertrainer.train.hooks.roles import Roles
from padertrainer.train.hooks.services import Phase, services_of

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer

_SAME_ON_ALL_RANKS = (triggers.IntervalTrigger, triggers.EndTrigger)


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

    @property
    def priority(self) -> int:
        return Priority.DEFAULT

    @property
    def uid(self) -> str:
        """The key of this hook's state in a checkpoint."""
        name = getattr(self, 'name', None)
        return type(self).__qualname__ + ('' if name is None else f'({name})')

    def state_dict(self) -> UserValue:
        """Return what a checkpoint shall hold, or None."""
        return None

    def load_state_dict(self, state_dict: UserValue) -> None:
        """Called on resume and rollback, after `set_last`, with what `state_dict` returned."""
        raise NotImplementedError(f'Define {type(self).__name__}.load_state_dict(state_dict).')

    def set_last(self, iteration: int, epoch: int) -> None:
        """Called when the counters jump, on resume and rollback."""

    def restore_hook_state(self, trainer: Trainer, state: UserValue) -> None:
        """Called once model, optimizer and counters are loaded; `state` is None if none was saved.

        This base method calls `set_last` and `load_state_dict`.
        """
        self.set_last(trainer.iteration, trainer.epoch)
        if state is not None:
            self.load_state_dict(state)

    def register_roles(self, roles: Roles) -> None:
        """Add to `roles` what this hook does besides its events. It may be called at any time."""

    def setup(self, trainer: Trainer, stage: str) -> None:
        """Called first in `train`, `evaluate` ('validation'), `test` and `predict`."""

    def teardown(self, trainer: Trainer, stage: str) -> None:
        """Called last in each of these, also after an error."""

    def on_load_checkpoint(self, trainer: Trainer, checkpoint: Checkpoint) -> None:
        """Called before `checkpoint` is applied; may edit it."""

    def on_rollback(self, trainer: Trainer, lr_factor: float) -> None:
        """Called after a rollback or back-off, which has multiplied all rates by `lr_factor`.

        A hook that sets rates from a base of its own multiplies that base here.
        """

    def on_save_checkpoint(self, trainer: Trainer, checkpoint: Checkpoint) -> None:
        """Called before `checkpoint` is written; may edit it."""

    def on_checkpoint_saved(self, trainer: Trainer, path: Path) -> None:
        """Called on rank 0, in the training thread, once the file is durable."""

    def on_train_start(self, trainer: Trainer) -> None:
        """Called once the model is on its device and `trainer.writer` is open."""

    def pre_step(self, trainer: Trainer) -> None:
        """Called before each update and once at the end, with empty gradients.

        A resumed run repeats the round at which it was saved, with fired triggers silent.
        """

    def on_summary(self, trainer: Trainer, prefix: str, summary: Mapping[str, UserValue]) -> None:
        """Called with each reduced summary, of training and of validation."""

    def on_train_epoch_start(self, trainer: Trainer) -> None:
        """Called before an epoch's first example is fetched; not on a resume within it."""

    def on_train_batch_start(self, trainer: Trainer, example: Example) -> None:
        """Called for each example, before it is moved to the device."""

    def post_step(
        self, trainer: Trainer, example: Example, model_output: Output, review: Review
    ) -> None:
        """Called after each review. `review['scalars']['loss']` is a float."""

    def on_before_backward(self, trainer: Trainer, loss: torch.Tensor) -> None:
        """Called with the loss as the model gave it, never scaled."""

    def on_after_backward(self, trainer: Trainer) -> None:
        """Called after each backward pass. With fp16 the gradients are still scaled."""

    def on_train_batch_end(self, trainer: Trainer, example: Example) -> None:
        """Called last for each example."""

    def on_before_optimizer_step(self, trainer: Trainer) -> None:
        """Called with unscaled, reduced gradients before clipping; not for a dropped update."""

    def on_before_zero_grad(self, trainer: Trainer) -> None:
        """Called after the step, with the clipped gradients."""

    def post_optimize(self, trainer: Trainer, summary: Summary) -> None:
        """Called with the norms and learning rates, before `iteration` counts on."""

    def on_train_epoch_end(self, trainer: Trainer) -> None:
        """Called after an epoch's last update, before `epoch` counts on."""

    def on_train_end(self, trainer: Trainer) -> None:
        """Called when a run has finished and its last checkpoint is durable."""

    def on_exception(self, trainer: Trainer, error: BaseException) -> None:
        """Called in place of `on_train_end` when a run fails or is interrupted."""

    def close(self, trainer: Trainer) -> None:
        """Called after either of these, while `trainer.writer` is still open."""

    def on_evaluation_start(self, trainer: Trainer, name: str | None) -> None:
        """Called before a validation, test or prediction; `trainer.stage` says which."""

    def on_evaluation_batch_start(self, trainer: Trainer, example: Example) -> None:
        """Called for each example, before it is moved to the device."""

    def on_evaluation_batch_end(
        self, trainer: Trainer, example: Example, model_output: Output, review: UserValue
    ) -> None:
        """Called after each example. In `predict`, `review` is None."""

    def on_evaluation_end(
        self, trainer: Trainer, name: str | None, metrics: dict[str, float]
    ) -> None:
        """Called with the reduced scalars."""


class TriggeredHook(Hook):
    """A hook with its own copy of `trigger` in `self.trigger`; None fires at each iteration."""

    def __init__(self, trigger: UserTrigger = None) -> None:
        self.trigger = triggers.Trigger.new((1, 'iteration') if trigger is None else trigger)

    def set_last(self, iteration: int, epoch: int) -> None:
        triggers.set_last(self.trigger, iteration, epoch)

    def _fires(self, trainer: Trainer) -> bool:
        if triggers.repeating.get():
            return False
        trigger = self.trigger
        fires = trigger(trainer.iteration, trainer.epoch)
        if type(trigger) in _SAME_ON_ALL_RANKS or triggers.is_built_in(trigger):
            return fires
        # Any other trigger may depend on anything, such as a local clock.
        return fires if services_of(trainer).phase is Phase.IDLE else _ranks.anyone(fires)
