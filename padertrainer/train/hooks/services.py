"""What a hook may ask of the run that calls it."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import TYPE_CHECKING, Concatenate, ParamSpec, TypeVar

import torch

from padertrainer._types import Checkpoint, UserHook, UserOptimizer
from padertrainer.checkpoint import files
from padertrainer.checkpoint.retention import LATEST
from padertrainer.data.module import dataset_for
from padertrainer.summary.readback import Readback
from padertrainer.train.compute.modes import eval_mode
from padertrainer.train.internals import ATTRIBUTE, Internals
from padertrainer.train.optimizer import scale_rates

if TYPE_CHECKING:
    from padertrainer.train.hooks.base import Hook
    from padertrainer.train.run import Run
    from padertrainer.train.stages import Stage
    from padertrainer.train.trainer import Trainer
    from padertrainer.train.update import Update

P = ParamSpec('P')
T = TypeVar('T')


class Phase(enum.Enum):
    """What a run is doing at the moment.

    The phase decides when `save_checkpoint` and `load_checkpoint` act. See the table in
    :doc:`/reference/saving`.
    """

    #: No call of `train` is in progress.
    IDLE = enum.auto()
    #: From `setup` to `on_train_start`.
    OPENING = enum.auto()
    #: During the `pre_step` calls between two updates. A run can be resumed only from here.
    BOUNDARY = enum.auto()
    #: From `on_train_epoch_start` to `on_train_epoch_end`, except during the `pre_step` calls.
    UPDATING = enum.auto()
    #: The run itself is calling the trainer's `save_checkpoint` or `load_checkpoint`, on all ranks.
    SERVING = enum.auto()
    #: During an event of a save or a rollback, such as `on_save_checkpoint`.
    CHECKPOINTING = enum.auto()
    #: From `on_train_end` to `teardown`. Also after a signal, once its checkpoint is saved.
    ENDED = enum.auto()
    #: From `on_exception` to `teardown`, after an error.
    FAILED = enum.auto()


class Services:
    """What a hook may ask of the run. Get it with :func:`services_of`.

    The built-in hooks need nothing else from a run. Each member also works outside a run, and for
    a stand-in for the trainer, as in a unit test.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, internals = trainer, getattr(trainer, ATTRIBUTE, None)
        self._internals = internals if isinstance(internals, Internals) else None

    @property
    def _run(self) -> Run | None:
        return self._internals.run if self._internals else None

    @property
    def _stage(self) -> Stage | None:
        return self._internals.stages.innermost if self._internals else None

    @property
    def _update(self) -> Update | None:
        return self._internals.update if self._internals else None

    @property
    def phase(self) -> Phase:
        """What the run is doing at the moment."""
        return run.phase if (run := self._run) else Phase.IDLE

    @property
    def provenance(self) -> Checkpoint:
        """How the run was started: `command`, `git`, `versions` and `settings`, as saved."""
        if self._internals:
            return self._internals.state.provenance()
        return {'command': [], 'git': {}, 'versions': {}, 'settings': {}}

    @property
    def readback(self) -> Readback:
        """Reads tensors without making the host wait for a GPU.

        `put(values, receiver)` calls `receiver` with the values as numbers, once they are there.
        """
        return stage.readback if (stage := self._stage) else Readback()

    def fire(
        self, event: Callable[Concatenate[Hook, Trainer, P], None], *args: P.args, **_: P.kwargs
    ) -> None:
        """Call `event`, such as `Hook.on_summary`, on all hooks that define it."""
        if self._internals:
            self._internals.stages.current.events.bind(event)(*args, **_)

    # Updates

    @property
    def update_was_dropped(self) -> bool:
        """Whether the last update was dropped. In `post_optimize` that is the current update."""
        return self._update is not None and self._update.was_dropped

    @property
    def applied_optimizer(self) -> UserOptimizer:
        """`trainer.optimizer`, or the part of it that `apply_gradients(name)` is stepping."""
        return (self._update and self._update.chosen) or self._trainer.optimizer

    @property
    def gradient_weights(self) -> tuple[float | torch.Tensor, float | torch.Tensor]:
        """The factor on this batch's gradient, and the divisor of the update's summed gradient.

        If the batch was split, the factor is the weight of the current part. In
        `on_train_batch_end` it is the weight of all parts together.
        """
        update = self._update
        return (update.weights.factor, update.weights.divisor) if update else (1.0, 1.0)

    @property
    def updates_per_epoch(self) -> int | None:
        """The number of updates in an epoch, or None if the training data has no length."""
        return run.data.updates_per_epoch() if (run := self._run) and run.is_built else None

    def autocast(self, function: Callable[P, T]) -> Callable[P, T]:
        """Return `function`, wrapped to run under autocast in the trainer's `precision`."""
        if self._internals is None:
            return function
        return self._internals.state.precision.wrap(function, self._trainer.device)

    # Validation

    @property
    def measuring_hook(self) -> UserHook:
        """The hook whose `measure` is in progress, or None."""
        return stage.collector if (stage := self._stage) else None

    def measure(self, hook: UserHook, name: str | None = None) -> dict[str, float]:
        """Validate on `hook.iterator`, have `hook` write the summary, and return its scalars.

        `hook` is a SummaryHook. All ranks must call it. If a signal arrives meanwhile, an exception
        ends the caller's `pre_step`, and the resumed run calls that again.
        """
        trainer = self._trainer
        if (run := self._run) and run.is_built:
            return run.validations.measure(hook, name)
        if self._internals:
            dataset, write = dataset_for('validation', hook.iterator), hook.dump_summary
            return self._internals.evaluator.measure(hook, dataset, name, lambda: write(trainer))
        hook.reset_summary()
        with eval_mode(trainer.model):
            trainer.model.create_snapshot = True
            for *_, review in trainer.validate(hook.iterator):
                trainer.model.create_snapshot = False
                hook.update_summary(review)
            with torch.no_grad():
                hook.finalize_summary(trainer)
        metrics = {key: float(value) for key, value in hook.summary['scalars'].items()}
        hook.dump_summary(trainer)
        return metrics

    # Checkpoints

    def request_save(self) -> None:
        """Ask for a checkpoint. It is saved during these `pre_step` calls, or else the next."""
        if run := self._run:
            run.checkpoints.request_save()

    @property
    def save_is_due(self) -> bool:
        """Whether a save is requested and all ranks know of it."""
        return self._run is not None and self._run.checkpoints.save_is_due()

    def save_now(self) -> None:
        """Save now. A large checkpoint is written in the background.

        All ranks must call it in the same `pre_step`.
        """
        if run := self._run:
            run.checkpoints.request_save()
            run.checkpoints.serve_now()
        else:
            self._trainer.save_checkpoint()

    def request_rollback(self, to: str, lr_factor: float) -> None:
        """Like `trainer.roll_back`, but without checking that the file `to` exists.

        Rank 0 may still be writing that file.
        """
        if run := self._run:
            run.checkpoints.request_rollback(to, lr_factor)

    def serve_rollback(self) -> bool:
        """Carry out a rollback that any rank has requested, and return whether there was one.

        All ranks must call it in one `pre_step`.
        """
        return self._run is not None and self._run.checkpoints.serve_now(only_rollback=True)

    def roll_back_now(self, to: str, lr_factor: float) -> bool:
        """Roll back to the file `to` at once, and return whether that happened.

        All ranks must call it in the same `pre_step`.
        """
        trainer = self._trainer
        if self._run:
            self.request_rollback(to, lr_factor)
            return self.serve_rollback()
        if to != trainer.default_checkpoint_path().name:
            files.link(trainer.checkpoint_dir / LATEST, to)
            trainer.load_checkpoint()
        scale_rates(trainer.optimizer, lr_factor)
        for hook in getattr(trainer, 'hooks', ()):
            if hasattr(hook, 'on_rollback'):
                hook.on_rollback(trainer, lr_factor)
        return True


def services_of(trainer: Trainer) -> Services:
    """Return the services of the trainer that a hook was called with, which may be a stand-in."""
    return Services(trainer)
