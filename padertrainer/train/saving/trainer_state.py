"""What a trainer's `state_dict` and its checkpoints hold, and loading these with clear errors."""

from __future__ import annotations

import contextlib
import enum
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
from padertrainer.train.distributed import meta_model
from padertrainer.train.internals import internals_of
from padertrainer.train.listeners import by_uid
from padertrainer.train.optim import optimizer_state
from padertrainer.train.optim.state_placement import keys_on_host
from padertrainer.train.optimizer import by_name, outside_parameters
from padertrainer.train.saving import provenance, rank_parts, trigger_state
from padertrainer.train.saving.edits import Changes, Edits
from padertrainer.train.saving.frozen import Frozen
from padertrainer.train.saving.script import Script
from padertrainer.train.saving.trainable import trainable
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
        #: The seed of all evaluations. With None, a stored run's follow its own random state.
        self.evaluation_seed: int | None = 0
        #: What the script had set up when the last run began.
        self._script: Script | None = None
        #: In what it differs from the script of the checkpoint that was last loaded.
        self.changes: Changes = {}
        self.saved_settings: Checkpoint = {}
        self.saved_validation_data: Checkpoint = {}
        #: Whether `revisit` has left the state of an earlier iteration in the trainer.
        self.is_revisited = False
        #: Which other run this one has started from, in words.
        self.origin: str | None = None
        #: The name and the path of the argument that has said so.
        self.origin_argument: tuple[str, str] | None = None
        #: Why a load would happen now. It is None outside a run.
        self.reason: Reason | None = None
        #: A run keeps to the hooks that it began with.
        self.hooks_of_the_run: list[UserHook] | None = None

    @contextlib.contextmanager
    def in_a_run(self) -> Iterator[None]:
        self.reason, self.is_revisited = Reason.RESUME, False
        try:
            yield
        finally:
            if self.hooks_of_the_run is not None and not internals_of(self._trainer).is_trial:
                self.script.note_what_is_left()
            self.reason = self.hooks_of_the_run = None

    def hooks(self) -> list[UserHook]:
        """Return the hooks whose state is saved."""
        return self._stages.hooks() if self.hooks_of_the_run is None else self.hooks_of_the_run

    def agree_on_seed(self) -> int:
        """Take the seed of the checkpoint that was last saved or loaded, or else rank 0's."""
        saved = (self.resume_state or {}).get('seed')
        self.evaluation_seed = (self.resume_state or {}).get('evaluation_seed', 0)
        self.seed = _ranks.from_first(torch.initial_seed()) if saved is None else saved
        return self.seed

    def present_resume_state(self) -> Checkpoint | None:
        """Return `resume_state` if the trainer is still at its iteration."""
        saved = self.resume_state
        return saved if saved and saved['iteration'] == self._trainer.iteration else None

    def read_script(self, hooks: list[UserHook], goes_on: bool) -> None:
        """Called when a run begins. It keeps to these hooks and settings."""
        self._script, self.hooks_of_the_run = Script(self._trainer, hooks, goes_on), hooks

    @property
    def script(self) -> Script:
        """Outside a run, the script may change its settings at any time."""
        if self._script is None:
            self._script = Script(self._trainer, self.hooks())
        elif self.hooks_of_the_run is None:
            self._script.read(self.hooks())
        return self._script

    def provenance(self) -> Checkpoint:
        return provenance.describe(self.script.in_force(), self.origin, self.origin_argument)

    # Checkpoints

    def compose(self, resume_state: Checkpoint | None) -> Checkpoint:
        """Return what to write. With a `resume_state`, a run can go on from it exactly."""
        trainer = self._trainer
        checkpoint = trainer.state_dict()
        if resume_state is not None:
            checkpoint['run'] = resume_state
        self._stages.current.events.on_save_checkpoint(checkpoint)
        if resume_state is not None and self.reason is not None and _ranks.world_size() > 1:
            rank_parts.add_hook_states(checkpoint)
        self.frozen.add_to(checkpoint, trainer.model, not trainer.save_frozen)
        return checkpoint

    def decode(self, content: Checkpoint, device: Device) -> Checkpoint:
        """Return the content of a file as this rank's checkpoint in the current format."""
        content = rank_parts.with_own_hook_states(placement.restored(content, device), device)
        return migrations.migrated(encoding.decode(content))

    def load(self, checkpoint: Checkpoint) -> Checkpoint | None:
        """Load what `decode` has returned into the trainer, and return its entry 'run'."""
        trainer, events = self._trainer, self._stages.current.events
        self.origin, self.origin_argument = map(
            (checkpoint.get('provenance') or {}).get, ('origin', 'origin_argument')
        )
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
                'script': self.script.state_dict(),
                'counts': dict(self.totals),
                'sporadic_counts': sorted(self.totals.sporadic),
                'trainable': trainable(trainer.model),
                'groups': optimizer_state.layouts(trainer.optimizer, trainer.model),
                'on_host': {name: keys_on_host(one.optimizer) for name, one in wrappers.items()},
            },
            'provenance': self.provenance(),
        }
        config = getattr(trainer.model, 'config', None)
        if isinstance(config, Mapping) and 'factory' in config:
            state['config'] = _secrets.masked(recursive_class_to_str(config))
        if outside := outside_parameters(trainer.optimizer, trainer.model):
            state['outside_parameters'] = [parameter.detach() for parameter in outside]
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
        script, record = self.script, state.get('training')
        edits = Edits(trainer, script, self.hooks(), state, self.reason is Reason.BRANCH)
        is_same_script = record is None or self._load_trainable(record)
        edits.apply_to_groups(
            optimizer_state.load(trainer.optimizer, trainer.model, state, is_same_script)
        )
        outside = outside_parameters(trainer.optimizer, trainer.model)
        for parameter, values in zip(outside, state.get('outside_parameters', ()), strict=False):
            parameter.data.copy_(values)
        trainer.iteration, trainer.epoch = int(state['iteration']), int(state['epoch'])
        if self.precision.scales and 'loss_scale' in state:
            self.precision.load_state_dict(state['loss_scale'])
        self.totals.load(
            (record or {}).get('counts', {}), keeps_names=self.reason is Reason.ROLLBACK
        )
        self.totals.sporadic |= set((record or {}).get('sporadic_counts', ()))
        with units.using(self.totals):
            self._load_hooks(edits.hook_states())
        edits.multiply_rates()
        self.changes, self.saved_settings = edits.changes, migrations.settings_in(state)
        self.saved_validation_data = (record or {}).get('script', {}).get('validation_data', {})
        self.is_revisited = False
        if self.reason is None:
            script.note_what_is_left()

    def _load_trainable(self, record: Checkpoint) -> bool:
        """Restore which parameters train. Return False if the script has changed that."""
        choice, model = self.script.trainable, self._trainer.model
        if self.reason is None:  # outside a run, the user decides what trains
            return True
        if self.reason is Reason.ROLLBACK:
            choice.restore(model, record)
        else:
            choice.resumed = record
        layouts = optimizer_state.layouts(self._trainer.optimizer, model)
        return choice.is_like(record) or layouts == record['groups']

    def _load_hooks(self, saved: Checkpoint) -> None:
        trainer = self._trainer
        stateful = {uid: hook for uid, (hook, _) in self._hook_states().items()}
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
        if self.reason in (None, Reason.RESUME):
            warn_of_lost_schedules(hooks)
