"""The engine of one trainer: what outlives a run, and the way from the trainer to the parts."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Concatenate, ParamSpec, TypeVar

import torch

from padertrainer import _connection, _ranks, _streams
from padertrainer._tensors import is_sharded
from padertrainer._types import Checkpoint, Dataset, Device, UserHook, UserOptimizer, UserValue
from padertrainer.checkpoint import encoding, formats, placement
from padertrainer.checkpoint.lock import locked
from padertrainer.checkpoint.retention import LATEST
from padertrainer.checkpoint.store import Store
from padertrainer.data.module import DataModule, prepare_once
from padertrainer.summary.readback import Readback
from padertrainer.train import listeners
from padertrainer.train.compute import devices
from padertrainer.train.compute.parallel import Single
from padertrainer.train.compute.precision import Precision
from padertrainer.train.distributed import rank_states
from padertrainer.train.distributed.ddp import DDP
from padertrainer.train.distributed.fsdp import Sharded
from padertrainer.train.engine import state
from padertrainer.train.engine.events import Events
from padertrainer.train.engine.requests import Rollback
from padertrainer.train.engine.run import Run
from padertrainer.train.engine.scope import Scope
from padertrainer.train.evaluation.evaluator import Evaluator
from padertrainer.train.faults import error_state
from padertrainer.train.faults.explain import Rerun, diagnose
from padertrainer.train.faults.guard import Fault, Guard, NotFinite
from padertrainer.train.faults.tally import LATE_ZERO
from padertrainer.train.hooks import Hook, Phase, Roles, Services, services_of
from padertrainer.train.hooks.roles import Measurer
from padertrainer.train.optimizer import by_name
from padertrainer.train.saving import provenance
from padertrainer.train.saving.checkpointer import Checkpointer, Retention
from padertrainer.train.saving.frozen import Frozen
from padertrainer.train.saving.settings import RunSettings

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer

P = ParamSpec('P')
T = TypeVar('T')


class Engine(Services):
    """Owns the current run and scope, the loss scale and the last position. Hooks see Services."""

    def __init__(self, trainer: Trainer, precision: str) -> None:
        super().__init__(trainer)
        self.trainer = trainer
        self.precision = Precision(precision)
        self.evaluator = Evaluator(self)
        self.frozen = Frozen()
        self.run: Run | None = None
        #: The run, once all its parts exist.
        self.built_run: Run | None = None
        #: The 'run' entry of the checkpoint that was last saved or loaded.
        self.position: Checkpoint | None = None
        #: What a Loader without a seed of its own follows.
        self.seed: int | None = None
        #: What the script had set up when the last run began.
        self.script: RunSettings | None = None
        self._scopes: list[Scope] = []
        self._configured_model: object = None

    def train(
        self,
        data: Dataset,
        own_hooks: list[UserHook],
        resume: bool | str,
        replay: bool,
        device: torch.device,
    ) -> None:
        try:
            with _streams.forgiving(), devices.in_use(device) as device:
                self.run = Run(self, data, own_hooks, replay, device)
                self.run.execute(resume)
        finally:
            self.run = self.built_run = None

    def agree_on_seed(self) -> int:
        """Outside a run and at its start: take the seed of the last position, or else rank 0's."""
        saved = (self.position or {}).get('seed')
        self.seed = _ranks.from_first(torch.initial_seed()) if saved is None else saved
        return self.seed

    def note_script(self, script: RunSettings) -> None:
        self.script = script

    def note_run_built(self) -> None:
        self.built_run = self.run

    def copy_for(self, twin: Trainer) -> Engine:
        """Return an idle engine for a shallow copy of the trainer, with a loss scale of its own."""
        engine = Engine(twin, self.precision.name)
        engine.precision.load_state_dict(self.precision.state_dict())
        engine.note_position(self.position)
        if self._configured_model is twin.model:
            engine.skip_model_hooks()
        return engine

    def set_precision(self, name: str) -> None:
        self.precision = Precision(name)

    # Hooks and scopes

    def hooks(self) -> list[UserHook]:
        """Return the trainer's hooks, once the model has added its own."""
        trainer = self.trainer
        if self._configured_model is not trainer.model:
            self.skip_model_hooks()
            listeners.warn_of_near_misses(trainer.model)
            trainer.register_hook(getattr(trainer.model, 'configure_hooks', list)() or [])
        return trainer.hooks

    def skip_model_hooks(self) -> None:
        """Never call `configure_hooks` of the present model."""
        self._configured_model = self.trainer.model

    def _new_events(self, hooks: Sequence[UserHook], others: Sequence[UserHook] = ()) -> Events:
        if self.run is None:
            return Events(self.trainer, hooks, others)
        return Events(self.trainer, hooks, others, self.run.requests.absorb)

    @property
    def scope(self) -> Scope:
        """The innermost one. Between all stages it is made anew, from the present hooks."""
        if self._scopes:
            return self._scopes[-1]
        return Scope(self._new_events(self.hooks(), [self.trainer.model]))

    @property
    def open_scope(self) -> Scope | None:
        return self._scopes[-1] if self._scopes else None

    def note_example(self, index: int) -> None:
        self._scopes[-1].example_index = index

    def events(self) -> Events:
        return self.scope.events

    @contextlib.contextmanager
    def within(self, scope: Scope) -> Iterator[Scope]:
        """No generator may yield in this block, or scopes would end out of order."""
        self._scopes.append(scope)
        try:
            yield scope
        finally:
            self._scopes.pop()

    def open_stage(
        self, name: str, data: Sequence[Dataset], own_hooks: Sequence[UserHook] = ()
    ) -> Scope:
        """Return the scope of one call of `train`, `evaluate`, `test` or `predict`, after setup."""
        modules = list({id(x): x for x in data if isinstance(x, DataModule)}.values())
        others, hooks = [self.trainer.model, *modules], list(self.hooks())
        for module in modules:
            if prepare_once(module):
                listeners.warn_of_near_misses(module)
        scope = Scope(self._new_events([*hooks, *own_hooks], others), name)
        if outer := self.open_scope:  # a hook evaluates
            scope.parallel, scope.has_chosen_weights = outer.parallel, outer.has_chosen_weights
        try:
            with self.within(scope):
                scope.events.setup(name)
                if len(self.trainer.hooks) != len(hooks):  # `setup` has registered hooks
                    self._new_events(self.trainer.hooks[len(hooks) :]).setup(name)
                    scope.events = self._new_events([*self.trainer.hooks, *own_hooks], others)
        except BaseException:
            self.close_stage(scope, failed=True)
            raise
        return scope

    def close_stage(self, scope: Scope, failed: bool) -> None:
        assert scope.stage is not None
        with self.within(scope):
            scope.events.clean_up(failed, Hook.teardown, scope.stage)

    @contextlib.contextmanager
    def stage(
        self, name: str, data: Sequence[Dataset], own_hooks: Sequence[UserHook] = ()
    ) -> Iterator[Scope]:
        scope, failed = self.open_stage(name, data, own_hooks), True
        try:
            with self.within(scope):
                yield scope
            failed = False
        finally:
            self.close_stage(scope, failed)

    @contextlib.contextmanager
    def placed(
        self, device: torch.device, readback: Readback | None = None, training: bool = False
    ) -> Iterator[None]:
        """Put the model on `device` in the trainer's parallel mode, for the time of the block."""
        trainer, has_peers = self.trainer, _ranks.world_size() > 1
        if has_peers:
            _connection.group()
        options = (trainer.model, trainer.compile, trainer.virtual_minibatch_size > 1)
        if has_peers and trainer.parallel == 'fsdp':  # the whole model may not fit on the device
            mode: Single = Sharded(*options, device, by_name(trainer.optimizer).values())
        else:
            trainer.to(device)
            as_ddp = self.run is not None and self.run.rounds_as_ddp
            mode = DDP(*options, as_ddp) if has_peers and training else Single(*options)
        trainer.device = device  # also under a `to` that does nothing
        scope = dataclasses.replace(self.scope, parallel=mode, readback=readback or Readback())
        with self.within(scope):
            try:
                yield
            except (KeyboardInterrupt, SystemExit):
                if self.phase is Phase.ENDED:  # all ranks have agreed on this signal
                    mode.release()
                raise
            mode.release()

    # Summaries and faults

    def log(self, name: str, value: UserValue) -> None:
        scope = self.scope
        if scope.is_repeating:
            return
        collectors = scope.events.roles.summaries if scope.stage == 'train' else [scope.collector]
        for collector in filter(None, collectors):  # `predict` and `validate` have none
            scope.readback.put_review({'scalars': {name: value}}, collector.update_summary)

    def new_guard(self, readback: Readback) -> Guard:
        trainer = self.trainer

        def show_loss(loss: float) -> None:
            trainer.progress_metrics['loss'] = loss

        limit = trainer.max_skipped_updates
        return Guard(trainer.model, limit, self.precision, readback, self._fail, show_loss)

    def _fail(self, fault: Fault) -> None:
        trainer, run = self.trainer, self.built_run
        iteration = trainer.iteration if fault.iteration is None else fault.iteration
        rescuers = run.events.roles.rescuers if run else ()
        if any(rescue(trainer, iteration, fault.what) for rescue in rescuers):
            return
        rerun = Rerun(trainer.model, trainer.loss_weights, trainer.device, self.precision)
        example, finding = diagnose(fault, rerun)
        remedy = 'To drop such updates, pass max_skipped_updates to the Trainer.'
        if trainer.max_skipped_updates:
            remedy = f'It follows max_skipped_updates={trainer.max_skipped_updates} dropped ones.'
        if run and run.update.weights.tally.has_late_weights:
            remedy += f' {LATE_ZERO}'
        with self.all_optimizers():
            saved = error_state.dump(trainer, example=example, **fault.evidence)
        raise NotFinite(
            f'The {fault.what} is not finite in the update at iteration {iteration}. '
            f'{finding} {remedy}\n{saved}'
        )

    def all_optimizers(self) -> contextlib.AbstractContextManager[None]:
        """Within the block `trainer.optimizer` is whole, even under `apply_gradients(name)`."""
        run = self.built_run
        return run.update.all_optimizers() if run else contextlib.nullcontext()

    # Checkpoints

    def note_position(self, position: Checkpoint | None) -> None:
        self.position = position

    def last_position(self) -> Checkpoint | None:
        """Return the position that was last saved or loaded, if the trainer is still there."""
        position = self.position
        return position if position and position['iteration'] == self.trainer.iteration else None

    def save(self, path: Path, may_lag: bool) -> None:
        if self.run is not None:
            return self.run.keeper.save(path, may_lag)
        folder = self.trainer.storage_dir
        with self.within(self.scope) as scope:
            checkpointer = Checkpointer(folder, scope.events.on_checkpoint_saved)
            in_store = path.parent == checkpointer.folder
            with locked(folder) if in_store and _ranks.rank() == 0 else contextlib.nullcontext():
                self.write(checkpointer, path, self.last_position(), in_store, None, False)

    def write(
        self,
        checkpointer: Checkpointer,
        path: Path,
        position: Checkpoint | None,
        in_store: bool,
        retention: Retention | None,
        background: bool,
    ) -> None:
        """Save the trainer's state; with a `position`, a run can be resumed from it exactly."""
        trainer = self.trainer

        def compose() -> Checkpoint:
            checkpoint = trainer.state_dict()
            if position is not None:
                checkpoint['run'] = position
            self.events().on_save_checkpoint(checkpoint)
            if position is not None and self.run is not None and _ranks.world_size() > 1:
                rank_states.add(checkpoint)
            self.frozen.add_to(checkpoint, trainer.model, not trainer.save_frozen)
            return checkpoint

        with self.all_optimizers():
            model, optimizer = trainer.model, trainer.optimizer
            in_parts = in_store and trainer.sharded_checkpoints
            in_parts = in_parts and any(map(is_sharded, model.parameters()))
            options = (in_store, retention, background, in_parts)
            checkpointer.save(path, compose, model, optimizer, *options)

    def load(self, map_location: Device) -> None:
        if self.run is not None:
            self.run.keeper.load(map_location)
        else:
            self.position = self.apply(Store(self.trainer.checkpoint_dir).newest(map_location)[1])

    def apply(self, encoded: Checkpoint) -> Checkpoint | None:
        """Load a checkpoint into the trainer, and return its 'run' entry."""
        device = self.trainer.device if self.run is None else self.run.device
        encoded = rank_states.for_this_rank(placement.restored(encoded, device), device)
        checkpoint = formats.migrated(encoding.decode(encoded))
        checkpoint = self.frozen.load(checkpoint, self.trainer.model, not self.trainer.save_frozen)
        self.events().on_load_checkpoint(checkpoint)
        self.trainer.load_state_dict(checkpoint)
        state.set_triggers(self.trainer.hooks, checkpoint.get('run', {}).get('triggers', {}))
        return checkpoint.get('run')

    # The services of a run; see the base class.

    @property
    def phase(self) -> Phase:
        return Phase.IDLE if self.run is None else self.run.phase

    @property
    def roles(self) -> Roles:
        return self._scopes[0].events.roles if self._scopes else listeners.roles_of(self.hooks())

    @property
    def provenance(self) -> Checkpoint:
        return provenance.describe(
            (self.script or RunSettings(self.trainer, self.roles)).all_settings
        )

    @property
    def readback(self) -> Readback:
        return self._scopes[-1].readback if self._scopes else Readback()

    def fire(
        self,
        event: Callable[Concatenate[Hook, Trainer, P], None],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> None:
        self.events().bind(event)(*args, **kwargs)

    @property
    def update_was_dropped(self) -> bool:
        run = self.built_run
        return run is not None and run.guard.dropped

    @property
    def applied_optimizer(self) -> UserOptimizer:
        run = self.built_run
        return run.update.applied_optimizer if run else self.trainer.optimizer

    @property
    def gradient_weights(self) -> tuple[float | torch.Tensor, float | torch.Tensor]:
        run = self.built_run
        return (run.update.weights.factor, run.update.weights.divisor) if run else (1.0, 1.0)

    @property
    def updates_per_epoch(self) -> int | None:
        run = self.built_run
        return run.feed.updates_per_epoch() if run else None

    def autocast(self, function: Callable[P, T]) -> Callable[P, T]:
        return self.precision.wrap(function, self.trainer.device)

    @property
    def measuring_hook(self) -> UserHook:
        return self._scopes[-1].collector if self._scopes else None

    def measure(self, hook: Measurer, name: str | None = None) -> dict[str, float]:
        return self.evaluator.measure_for(hook, name)

    def request_save(self) -> None:
        if self.run is not None:
            self.run.requests.save = True

    @property
    def save_is_due(self) -> bool:
        return self.run is not None and self.run.requests.save and _ranks.world_size() == 1

    def save_now(self) -> None:
        if self.run is None:
            super().save_now()
        else:
            self.run.keeper.save_now()

    def request_rollback(self, to: str, lr_factor: float) -> None:
        if self.run is not None:
            self.run.keeper.request_rollback(Rollback(LATEST if to == 'latest' else to, lr_factor))

    def serve_rollback(self) -> bool:
        return self.run is not None and self.run.keeper.serve_rollback()

    def roll_back_now(self, to: str, lr_factor: float) -> bool:
        if self.run is None:
            return super().roll_back_now(to, lr_factor)
        self.request_rollback(to, lr_factor)
        return self.serve_rollback()


def engine_of(trainer: Trainer) -> Engine:
    engine = services_of(trainer)
    assert isinstance(engine, Engine)
    return engine
