"""Connects a trainer's methods and its hooks to the current run, if there is one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Concatenate, ParamSpec, TypeVar

import torch

from padertrainer import _ranks, _streams
from padertrainer._types import Checkpoint, Dataset, Device, UserHook, UserOptimizer, UserValue
from padertrainer.checkpoint.lock import locked
from padertrainer.checkpoint.store import Store
from padertrainer.data.module import dataset_for
from padertrainer.summary.readback import Readback
from padertrainer.train import units
from padertrainer.train.compute import devices
from padertrainer.train.core.requests import Rollback, Save
from padertrainer.train.core.stages import Stages
from padertrainer.train.distributed import meta_model
from padertrainer.train.evaluation.evaluator import Evaluator
from padertrainer.train.hooks import Hook, Phase, Roles, Services, services_of
from padertrainer.train.hooks.roles import Measurer
from padertrainer.train.saving.checkpointer import Checkpointer
from padertrainer.train.saving.saver import phase_for_saving
from padertrainer.train.saving.starting import Start
from padertrainer.train.saving.trainer_state import TrainerState
from padertrainer.train.training import Features, Training
from padertrainer.train.wrappers.routing import Routing

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer

P = ParamSpec('P')
T = TypeVar('T')
_AT_ONCE = Readback()


class TrainerServices(Services):
    """Each trainer has one. The members of `Services` are for hooks, the others are internal."""

    def __init__(self, trainer: Trainer, precision: str) -> None:
        super().__init__(trainer)
        self.stages = Stages(trainer)
        self.state = TrainerState(trainer, self.stages, precision)
        self.evaluator = Evaluator(trainer, self.stages, self.state)
        self.routing = Routing()
        self.training: Training | None = None

    def copy_for(self, twin: Trainer) -> TrainerServices:
        """Return the services for a shallow copy of the trainer, with no run."""
        copy = TrainerServices(twin, self.state.precision.name)
        copy.state.precision.load_state_dict(self.state.precision.state_dict())
        copy.state.resume_state = self.state.resume_state
        if self.stages.has_model_hooks():
            copy.stages.skip_model_hooks()
        return copy

    @property
    def features(self) -> Features | None:
        return None if self.training is None else self.training.features

    # For the trainer's methods

    def train(
        self,
        data: Dataset,
        own_hooks: list[UserHook],
        resume: bool | str,
        replay: bool,
        device: torch.device,
        start: Start | None = None,
    ) -> None:
        parts = (self.stages, self.state, self.evaluator, self.routing)
        try:
            with (
                _streams.forgiving(),
                units.using(self.state.totals),
                devices.in_use(device) as device,
            ):
                self.training = Training(self._trainer, *parts, device)
                self.training.execute(data, own_hooks, resume, replay, start)
        finally:
            self.training = None

    def log(self, name: str, value: UserValue, reduce: str) -> None:
        stage = self.stages.current
        if stage.is_repeating:
            return
        collectors = stage.events.roles.summaries if stage.name == 'train' else [stage.collector]
        review = (
            {'scalars': {name: value}} if reduce == 'mean' else {'reduced': {name: (reduce, value)}}
        )
        for collector in filter(None, collectors):  # `predict` and `validate` have none
            stage.readback.put_review(review, collector.update_summary)

    def save(self, path: Path, may_lag: bool) -> None:
        if self.training is not None:
            return self.training.saver.save(path, may_lag)
        compose = partial(self.state.compose, self.state.present_resume_state())
        with self.stages.within(self.stages.current) as stage:
            checkpointer = Checkpointer(self._trainer, stage.events.on_checkpoint_saved)
            in_store = path.parent == checkpointer.folder
            locks = in_store and _ranks.rank() == 0
            with locked(self._trainer.storage_dir) if locks else contextlib.nullcontext():
                checkpointer.save(path, compose, in_store, None, False)

    def load(self, map_location: Device) -> None:
        if self.training is not None:
            return self.training.restorer.load(map_location)
        meta_model.materialize(self._trainer)
        if meta_model.stays_sharded(self._trainer.model):
            _, checkpoint = Checkpointer(self._trainer, lambda path: None).newest(map_location)
        else:
            _, checkpoint = Store(self._trainer.checkpoint_dir).newest(map_location)
        self.state.resume_state = self.state.apply(checkpoint, self._trainer.device)

    # For hooks; the base class documents these.

    @property
    def phase(self) -> Phase:
        return Phase.IDLE if self.training is None else self.training.run.phase

    @property
    def roles(self) -> Roles:
        return self.stages.roles

    @property
    def provenance(self) -> Checkpoint:
        return self.state.provenance()

    @property
    def readback(self) -> Readback:
        stage = self.stages.innermost
        return _AT_ONCE if stage is None else stage.readback

    def fire(
        self,
        event: Callable[Concatenate[Hook, Trainer, P], None],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> None:
        self.stages.current.events.bind(event)(*args, **kwargs)

    @property
    def update_was_dropped(self) -> bool:
        return self.features is not None and self.features.update.was_dropped

    @property
    def applied_optimizer(self) -> UserOptimizer:
        return (
            getattr(self.features and self.features.update, 'chosen', None)
            or self._trainer.optimizer
        )

    @property
    def gradient_weights(self) -> tuple[float | torch.Tensor, float | torch.Tensor]:
        if self.features is None:
            return super().gradient_weights
        return self.features.weighting.factor, self.features.weighting.divisor

    @property
    def updates_per_epoch(self) -> int | None:
        if self.training is None or self.features is None:
            return None
        return self.training.run.data.updates_per_epoch()

    def autocast(self, function: Callable[P, T]) -> Callable[P, T]:
        return self.state.precision.wrap(function, self._trainer.device)

    @property
    def measuring_hook(self) -> UserHook:
        return self.stages.innermost and self.stages.innermost.collector

    def measure(self, hook: Measurer, name: str | None = None) -> dict[str, float]:
        if self.features is not None:
            return self.features.validations.measure(hook, name)
        dataset = dataset_for('validation', hook.iterator)
        return self.evaluator.measure(hook, dataset, name, lambda: hook.dump_summary(self._trainer))

    def request_save(self) -> None:
        if self.training is not None:
            self.training.run.requests.add(Save())

    @property
    def save_is_due(self) -> bool:
        run = self.training.run if self.training else None
        return run is not None and Save in run.requests.pending and not run.strategy.has_peers

    def save_now(self) -> None:
        if self.training is None:
            return super().save_now()
        self.request_save()
        self._serve_now()

    def request_rollback(self, to: str, lr_factor: float) -> None:
        if self.training is not None:
            self.training.restorer.request(to, lr_factor)

    def serve_rollback(self) -> bool:
        return self._serve_now(Rollback)

    def roll_back_now(self, to: str, lr_factor: float) -> bool:
        if self.training is None:
            return super().roll_back_now(to, lr_factor)
        self.request_rollback(to, lr_factor)
        return self.serve_rollback()

    def _serve_now(self, *kinds: type[Rollback]) -> bool:
        """Serve the requests, if the caller is a hook's `pre_step`. All ranks must call it."""
        run = self.training.run if self.training else None
        if run is None or phase_for_saving(run, self.stages) is not Phase.BOUNDARY:
            return False
        run.strategy.agree()
        return run.requests.serve(*kinds)


def internals_of(trainer: Trainer) -> TrainerServices:
    services = services_of(trainer)
    assert isinstance(services, TrainerServices)
    return services
