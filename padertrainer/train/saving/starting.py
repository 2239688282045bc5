"""Beginning a run: from nothing, from the newest checkpoint, or from another folder's."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Protocol

import torch

from padertrainer import _console, _ranks
from padertrainer._types import Checkpoint, UserOptimizer
from padertrainer.train.core.events import Events
from padertrainer.train.core.run import Run
from padertrainer.train.core.state import Reason
from padertrainer.train.listeners import by_uid
from padertrainer.train.optimizer import param_groups
from padertrainer.train.saving import resuming, trigger_state
from padertrainer.train.saving.saver import Saver
from padertrainer.train.saving.trainer_state import TrainerState

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer


class Start(Protocol):
    """Starts a run whose own folder has no checkpoint from one that lies elsewhere."""

    def load(self, run: Run, state: TrainerState, events: Events, device: torch.device) -> None:
        """Load the trainer, and set `state.resume_state`."""

    def plug_in(self, run: Run) -> None:
        """Called once all features are in place."""


def start_anew(trainer: Trainer, state: TrainerState, saver: Saver, events: Events) -> None:
    state.resume_state = None
    state.totals.load({})
    _ranks.on_first(saver.checkpointer.store.start_over)
    if trainer.iteration >= 0:  # this trainer has run before, or has loaded a state
        trigger_state.restart(events.listeners)
        for restart in events.roles.restarts:
            restart()
    trainer.iteration = trainer.epoch = 0


def load_newest(trainer: Trainer, run: Run, state: TrainerState, start: Start | None) -> None:
    expects_origin = start is not None or state.origin is not None
    state.resume_state = None  # an override of `load_checkpoint` may not set it
    asked = _rates(trainer.optimizer)
    trainer.load_checkpoint()  # through the instance, so that an override is called
    if expects_origin and state.origin is None and _ranks.rank() == 0:
        warnings.warn(
            f'{"init_from" if start is None else "branch_from"} has no effect: the run in '
            f'{trainer.storage_dir} began without it, and is resumed at iteration '
            f'{trainer.iteration}. To start from that checkpoint, choose a new storage_dir.',
            stacklevel=2,
        )
    rates = _rates(trainer.optimizer)
    _console.say(
        f'Resuming at iteration {trainer.iteration}, epoch {trainer.epoch}, with the saved '
        f'learning rate {rates}' + ('.' if rates == asked else f' (a new run starts at {asked}).')
    )
    run.state.is_saved = True


def _rates(optimizer: UserOptimizer) -> str:
    return ', '.join(f'{float(group["lr"]):.6g}' for group in param_groups(optimizer))


def add_parts(run: Run, state: TrainerState, device: torch.device) -> None:
    """Add those parts of the run's state that no feature owns."""
    trainer, summaries = run.trainer, run.events.roles.summaries

    def snapshot_flags() -> list[bool]:
        return [summary.create_snapshot for summary in summaries]

    def load_snapshot_flags(flags: list[bool] | None) -> None:
        for summary, flag in zip(summaries, flags or (), strict=False):
            trainer.model.create_snapshot = summary.create_snapshot = flag

    def report_other_hooks(triggers: Checkpoint | None) -> None:
        before, now = set(triggers or ()), set(by_uid(state.hooks()))
        if triggers is not None and before != now and state.reason is Reason.RESUME:
            _console.say(
                f'The hooks differ from those of the saved run. Added: {sorted(now - before)}. '
                f'Removed: {sorted(before - now)}.'
            )

    add, resume = run.state.add, Reason.RESUME
    add('iteration', lambda: trainer.iteration, {})
    add('seed', lambda: state.seed, {})
    add('device', lambda: str(device), {}, per_rank=True)
    add('create_snapshot', snapshot_flags, {resume: load_snapshot_flags}, per_rank=True)
    # `TrainerState.apply` loads the triggers, as a load outside a run needs them too.
    add('triggers', lambda: trigger_state.get_own(state.hooks()), {resume: report_other_hooks})
    add('other_triggers', lambda: trigger_state.get_others(run.events.listeners), {})


def load_parts(run: Run, state: TrainerState, device: torch.device) -> None:
    """After `load_newest`: take the data, the generators and all else to where they were."""
    trainer = run.trainer
    parts = resuming.parts_for_a_resume(
        state.resume_state, device, trainer.iteration, trainer.epoch
    )
    run.state.load(parts, state.reason or Reason.RESUME)
    if trainer.iteration < 0:  # the checkpoint was saved before any training
        trainer.iteration = trainer.epoch = 0


def load_triggers_again(run: Run, state: TrainerState) -> None:
    """Called after `on_train_start` of a resume, in which a hook may have built its triggers."""
    saved, trainer = (state.resume_state or {}).get('other_triggers', {}), run.trainer
    if lost := trigger_state.set_others(
        run.events.listeners, saved, trainer.iteration, trainer.epoch
    ):
        warnings.warn(
            f'The checkpoint holds the state of the triggers {", ".join(lost)}, which do not exist '
            "now. If a hook builds them later, they may fire again. Build them in the hook's "
            '__init__ or on_train_start.',
            stacklevel=2,
        )
