"""What a trainer's `state_dict` and its checkpoints hold, and loading these with clear errors."""

from __future__ import annotations

import contextlib
import enum
import warnings
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import torch

from padertrainer import _ranks, _secrets
from padertrainer._types import Checkpoint, Device, UserHook, UserValue
from padertrainer.checkpoint import encoding, migrations, placement
from padertrainer.checkpoint.live_parts import without_live_parts
from padertrainer.checkpoint.weights import get_weights, set_weights
from padertrainer.compat.hooks import warn_of_lost_schedules
from padertrainer.configurable import recursive_class_to_str
from padertrainer.train import units
from padertrainer.train.compute.precision import Precision
from padertrainer.train.distributed import meta_model, rank_states
from padertrainer.train.listeners import by_uid
from padertrainer.train.optim import optimizer_state
from padertrainer.train.optim.state_placement import keys_on_host
from padertrainer.train.optimizer import by_name
from padertrainer.train.saving import provenance, trigger_state
from padertrainer.train.saving.frozen import Frozen
from padertrainer.train.saving.settings import RunSettings, trainable
from padertrainer.train.stages import Stages

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer


class Reason(enum.Enum):
    """Why a checkpoint is loaded."""

    #: To go on where a run has stopped.
    RESUME = enum.auto()
    #: To go back within a run. The data and the random generators move on.
    ROLLBACK = enum.auto()
    #: To start another run from it, whose script may differ on purpose.
    BRANCH = enum.auto()


class TrainerState:
    """Owns the state that outlives a run, but is no attribute of the trainer."""

    def __init__(self, trainer: Trainer, stages: Stages, precision: str) -> None:
        self._trainer, self._stages = trainer, stages
        self.precision = Precision(precision)
        self.frozen = Frozen()
        self.totals = units.Totals()
        #: The entry 'run' of the checkpoint that was last saved or loaded.
        self.resume_state: Checkpoint | None = None
        #: What a Loader without a seed of its own follows.
        self.seed: int | None = None
        #: What the script had set up when the last run began.
        self.settings: RunSettings | None = None
        #: Which other run this one has started from, in words.
        self.origin: str | None = None
        #: Why a load would happen now. It is None outside a run.
        self.reason: Reason | None = None
        #: A run keeps to the hooks that it began with.
        self.hooks_of_the_run: list[UserHook] | None = None

    @contextlib.contextmanager
    def in_a_run(self) -> Iterator[None]:
        self.reason = Reason.RESUME
        try:
            yield
        finally:
            self.reason = self.hooks_of_the_run = None

    def hooks(self) -> list[UserHook]:
        """Return the hooks whose state is saved."""
        return self._stages.hooks() if self.hooks_of_the_run is None else self.hooks_of_the_run

    def agree_on_seed(self) -> int:
        """Take the seed of the checkpoint that was last saved or loaded, or else rank 0's."""
        saved = (self.resume_state or {}).get('seed')
        self.seed = _ranks.from_first(torch.initial_seed()) if saved is None else saved
        return self.seed

    def present_resume_state(self) -> Checkpoint | None:
        """Return `resume_state` if the trainer is still at its iteration."""
        saved = self.resume_state
        return saved if saved and saved['iteration'] == self._trainer.iteration else None

    def _settings(self) -> RunSettings:
        return self.settings or RunSettings(self._trainer, self.hooks())

    def provenance(self) -> Checkpoint:
        return provenance.describe(self._settings().describe(), self.origin)

    # Checkpoints

    def compose(self, resume_state: Checkpoint | None) -> Checkpoint:
        """Return what to write. With a `resume_state`, a run can go on from it exactly."""
        trainer = self._trainer
        checkpoint = trainer.state_dict()
        if resume_state is not None:
            checkpoint['run'] = resume_state
        self._stages.current.events.on_save_checkpoint(checkpoint)
        if resume_state is not None and self.reason is not None and _ranks.world_size() > 1:
            rank_states.add(checkpoint)
        self.frozen.add_to(checkpoint, trainer.model, not trainer.save_frozen)
        return checkpoint

    def decode(self, content: Checkpoint, device: Device) -> Checkpoint:
        """Return the content of a file as this rank's checkpoint in the current format."""
        content = rank_states.for_this_rank(placement.restored(content, device), device)
        return migrations.migrated(encoding.decode(content))

    def load(self, checkpoint: Checkpoint) -> Checkpoint | None:
        """Load what `decode` has returned into the trainer, and return its entry 'run'."""
        trainer, events = self._trainer, self._stages.current.events
        self.origin = (checkpoint.get('provenance') or {}).get('origin')
        checkpoint = self.frozen.load(checkpoint, trainer.model, not trainer.save_frozen)
        events.on_load_checkpoint(checkpoint)
        trainer.load_state_dict(checkpoint)
        saved = checkpoint.get('run', {})
        trigger_state.set_own(self.hooks(), saved.get('triggers', {}))
        others = saved.get('other_triggers', {})
        with units.using(self.totals):
            trigger_state.set_others(events.listeners, others, trainer.iteration, trainer.epoch)
        return checkpoint.get('run')

    # The state dict

    def _hook_states(self) -> dict[str, tuple[UserHook, UserValue]]:
        model = self._trainer.model  # it may be a hook too, but its state is the weights
        hooks = [hook for hook in self.hooks() if hook is not model and hasattr(hook, 'state_dict')]
        states = {id(hook): hook.state_dict() for hook in hooks}
        stateful = by_uid(hook for hook in hooks if states[id(hook)] is not None)
        return {uid: (hook, states[id(hook)]) for uid, hook in stateful.items()}

    def state_dict(self) -> Checkpoint:
        trainer, wrappers = self._trainer, by_name(self._trainer.optimizer)
        meta_model.materialize(trainer)
        optimizers = {name: one.state_dict() for name, one in wrappers.items()}
        for one in optimizers.values():
            if 'param_groups' in one:
                one['param_groups'] = without_live_parts(one['param_groups'], 'param_groups')
        state = {
            'format_version': migrations.FORMAT_VERSION,
            'model': without_live_parts(get_weights(trainer.model), 'model'),
            'optimizer': optimizers.get(None, optimizers),
            'iteration': trainer.iteration,
            'epoch': trainer.epoch,
            'hooks': {uid: state for uid, (_, state) in self._hook_states().items()},
            'training': {
                'script': self._settings().state_dict(),
                'counts': dict(self.totals),
                'trainable': trainable(trainer.model),
                'groups': optimizer_state.layouts(trainer.optimizer, trainer.model),
                'on_host': {name: keys_on_host(one.optimizer) for name, one in wrappers.items()},
            },
            'provenance': self.provenance(),
        }
        config = getattr(trainer.model, 'config', None)
        if isinstance(config, Mapping) and 'factory' in config:
            state['config'] = _secrets.masked(recursive_class_to_str(config))
        if self.precision.scales:
            state['loss_scale'] = self.precision.state_dict()
        return state

    def load_state_dict(self, state: Mapping[str, UserValue]) -> None:
        trainer = self._trainer
        migrations.check_version(state, 'The state')
        meta_model.materialize(trainer)
        try:
            set_weights(trainer.model, state['model'])
        except RuntimeError as error:
            raise RuntimeError(
                f'The model differs from the one in the checkpoint. {error}\nTo resume, build the '
                'model as the saved run did. To reuse the weights that fit, call '
                'model.load_checkpoint(path, strict=False) and train in a new folder.'
            ) from error
        # Report where the script differs from the checkpoint, but not at a rollback or a branch.
        record, reports = state.get('training'), self.reason in (None, Reason.RESUME)
        is_same_script = record is None or self._load_trainable(record)
        optimizer_state.load(trainer.optimizer, trainer.model, state, is_same_script, reports)
        if is_same_script and self.settings is not None and self.reason is Reason.RESUME:
            self.settings.note_saved_optimizers(trainer, state.get('provenance'))
        trainer.iteration, trainer.epoch = int(state['iteration']), int(state['epoch'])
        if self.precision.scales and 'loss_scale' in state:
            self.precision.load_state_dict(state['loss_scale'])
        self.totals.load(
            (record or {}).get('counts', {}), keeps_names=self.reason is Reason.ROLLBACK
        )
        with units.using(self.totals):
            self._load_hooks(state.get('hooks', {}), reports, is_ours='format_version' in state)

    def _load_trainable(self, record: Checkpoint) -> bool:
        """See to the trainable parameters. Return False if the script has changed them."""
        settings, model = self.settings, self._trainer.model
        if settings is None or self.reason is None:  # outside a run, the user decides what trains
            return True
        if self.reason is not Reason.ROLLBACK:
            settings.note_resumed(record, reports=self.reason is Reason.RESUME)
        else:
            settings.restore_trainable(model, record)
        layouts = optimizer_state.layouts(self._trainer.optimizer, model)
        return settings.is_like(record) or layouts == record['groups']

    def _load_hooks(self, saved: Checkpoint, reports: bool, is_ours: bool) -> None:
        trainer = self._trainer
        stateful = {uid: hook for uid, (hook, _) in self._hook_states().items()}
        new = [uid for uid in stateful if uid not in saved]
        hooks = [hook for hook in self.hooks() if hook is not trainer.model]
        for uid, hook in by_uid(hooks).items():  # a fresh hook may have no state yet
            if uid in saved and uid not in stateful and id(hook) not in map(id, stateful.values()):
                stateful[uid] = hook
        states = {id(hook): saved.get(uid) for uid, hook in stateful.items()}
        for hook in self.hooks():
            state = states.get(id(hook))
            if hasattr(hook, 'restore_hook_state'):
                hook.restore_hook_state(trainer, state)
                continue
            if hasattr(hook, 'set_last'):
                hook.set_last(trainer.iteration, trainer.epoch)
            if state is not None:
                hook.load_state_dict(state)
        if not reports:
            return
        warn_of_lost_schedules(hooks)
        if gone := [uid for uid in saved if uid not in stateful]:
            warnings.warn(
                f'The checkpoint holds state of the hooks {gone}, which are not registered now. '
                'It is dropped; register them to keep it.',
                stacklevel=2,
            )
        if new and is_ours:
            warnings.warn(
                f'The hooks {new} are not in the checkpoint and start anew.', stacklevel=2
            )
