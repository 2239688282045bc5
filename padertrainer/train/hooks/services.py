"""What a hook may ask of the run that calls it."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import TYPE_CHECKING, Concatenate, ParamSpec, TypeVar

import torch

from padertrainer._types import Checkpoint, UserHook, UserOptimizer
from padertrainer.checkpoint import files
from padertrainer.checkpoint.retention import LATEST
from padertrainer.summary.readback import Readback
from padertrainer.train.compute.modes import eval_mode
from padertrainer.train.hooks.roles import Measurer, Roles
from padertrainer.train.optimizer import scale_rates

if TYPE_CHECKING:
    from padertrainer.train.hooks.base import Hook
    from padertrainer.train.trainer import Trainer

P = ParamSpec('P')
T = TypeVar('T')


class Phase(enum.Enum):
    """Where a run is. It decides what saving and loading do; :doc:`resuming` has the table."""

    #: No call of `train` is in progress.
    IDLE = enum.auto()
    #: From `setup` to `on_train_start`.
    OPENING = enum.auto()
    #: In the `pre_step` round, the one point from which a run can be resumed.
    BOUNDARY = enum.auto()
    #: From `on_train_epoch_start` to `on_train_epoch_end`, but for the rounds.
    UPDATING = enum.auto()
    #: The run has called the trainer's `save_checkpoint` or `load_checkpoint`, on all ranks.
    SERVING = enum.auto()
    #: In an event of a save or a rollback.
    CHECKPOINTING = enum.auto()
    #: From `on_train_end` to `teardown`; also after a signal, whose save is done.
    ENDED = enum.auto()
    #: From `on_exception` to `teardown`, after an error.
    FAILED = enum.auto()


class Services:
    """What :func:`services_of` returns. The built-in hooks need nothing else from a run.

    This base class stands for "no run", so that hooks also work with a stand-in trainer.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    @property
    def phase(self) -> Phase:
        """Where the run is."""
        return Phase.IDLE

    @property
    def roles(self) -> Roles:
        """What all hooks have registered. Do not change it."""
        return Roles()

    @property
    def provenance(self) -> Checkpoint:
        """What checkpoints hold under this name: `command`, `git`, `versions` and `settings`."""
        return {'command': [], 'git': {}, 'versions': {}, 'settings': {}}

    @property
    def readback(self) -> Readback:
        """Its `put(values, receiver)` reads tensors without making the host wait for a GPU."""
        return Readback()

    def fire(
        self, event: Callable[Concatenate[Hook, Trainer, P], None], *args: P.args, **_: P.kwargs
    ) -> None:
        """Call `event`, such as `Hook.on_summary`, on all who listen to it."""

    # Updates

    @property
    def update_was_dropped(self) -> bool:
        """Whether the last update, or from `post_optimize` on the current one, was dropped."""
        return False

    @property
    def applied_optimizer(self) -> UserOptimizer:
        """`trainer.optimizer`, or the part of it that `apply_gradients(name)` is stepping."""
        return self._trainer.optimizer

    @property
    def gradient_weights(self) -> tuple[float | torch.Tensor, float | torch.Tensor]:
        """What the current example's gradient is multiplied by, and the update's divided by.

        For an example that was split, the first is the weight of the current part, and in
        `on_train_batch_end` that of all parts together.
        """
        return 1.0, 1.0

    @property
    def updates_per_epoch(self) -> int | None:
        """None if the training data has no length."""
        return None

    def autocast(self, function: Callable[P, T]) -> Callable[P, T]:
        """Return `function` in the precision of the training."""
        return function

    # Validation

    @property
    def measuring_hook(self) -> UserHook:
        """The hook whose `measure` is in progress, or None."""
        return None

    def measure(self, hook: Measurer, name: str | None = None) -> dict[str, float]:
        """Validate on `hook.iterator`, have `hook` write the summary, and return its scalars.

        All ranks must call it. A signal leaves the caller's `pre_step` by an exception.
        """
        trainer = self._trainer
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
        """Have a checkpoint saved later in this `pre_step` round, or else in the next one."""

    @property
    def save_is_due(self) -> bool:
        """Whether a save is requested and all ranks know of it."""
        return False

    def save_now(self) -> None:
        """Save now, a large state in the background. All ranks must call it in one `pre_step`."""
        self._trainer.save_checkpoint()

    def request_rollback(self, to: str, lr_factor: float) -> None:
        """Like `trainer.roll_back`, for the name of a file that rank 0 may still be writing."""

    def serve_rollback(self) -> bool:
        """Carry out a rollback that any rank has requested, and return whether there was one.

        All ranks must call it in one `pre_step`.
        """
        return False

    def roll_back_now(self, to: str, lr_factor: float) -> bool:
        """`trainer.roll_back` to the file `to`, then `serve_rollback`."""
        trainer = self._trainer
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
    services = getattr(trainer, '_Trainer__services', None)
    return services if isinstance(services, Services) else Services(trainer)
