"""What the trainer is doing: training, an evaluation, or an evaluation within a training."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence

from padertrainer._types import Dataset, UserHook
from padertrainer.data.module import DataModule, prepare_once
from padertrainer.summary.readback import Readback
from padertrainer.train import listeners
from padertrainer.train.core.events import Events, reraise
from padertrainer.train.core.strategy import SingleDevice
from padertrainer.train.hooks.base import Hook
from padertrainer.train.hooks.roles import Collector, Roles
from padertrainer.train.trainer_like import TrainerLike


@dataclasses.dataclass
class Stage:
    """Stages nest like calls. The innermost gives `trainer.stage`, and gets what is logged."""

    events: Events
    name: str | None = None
    strategy: SingleDevice = dataclasses.field(default_factory=SingleDevice)
    readback: Readback = dataclasses.field(default_factory=Readback)
    example_index: int | None = None
    #: Whether a batch is computed a second time, so that what it logs has already been counted.
    is_repeating: bool = False
    #: In an evaluation, this gets the reviews and what is logged.
    collector: Collector | None = None
    #: Whether the model is in eval mode, with the training's random state set aside.
    is_evaluating: bool = False
    #: Whether the model already has the weights to evaluate: averaged ones, or a checkpoint's.
    has_chosen_weights: bool = False
    #: Returns whether a signal has arrived that ends this evaluation early.
    is_interrupted: Callable[[], bool] = bool


class Stages:
    """The open stages of one trainer, and the hooks that listen to them."""

    def __init__(self, trainer: TrainerLike) -> None:
        self._trainer = trainer
        self._open: list[Stage] = []
        self._configured_model: object = None
        self.innermost: Stage | None = None
        #: What the errors of hooks go to. A run puts its `Requests.absorb` here.
        self.absorb: Callable[[Exception], None] = reraise

    def hooks(self) -> list[UserHook]:
        """Return the trainer's hooks, after the model has added its own."""
        trainer = self._trainer
        if not self.has_model_hooks():
            self.skip_model_hooks()
            listeners.warn_of_near_misses(trainer.model)
            trainer.register_hook(getattr(trainer.model, 'configure_hooks', list)() or [])
        return trainer.hooks

    def has_model_hooks(self) -> bool:
        return self._configured_model is self._trainer.model

    def skip_model_hooks(self) -> None:
        """Never call `configure_hooks` of the present model."""
        self._configured_model = self._trainer.model

    def _events(self, hooks: Sequence[UserHook], others: Sequence[UserHook] = ()) -> Events:
        return Events(self._trainer, hooks, others, self.absorb)

    @property
    def current(self) -> Stage:
        """The innermost stage. If none is open, a new one with the present hooks."""
        return self.innermost or Stage(self._events(self.hooks(), [self._trainer.model]))

    @property
    def roles(self) -> Roles:
        return self._open[0].events.roles if self._open else listeners.roles_of(self.hooks())

    @contextlib.contextmanager
    def within(self, stage: Stage) -> Iterator[Stage]:
        """No generator may yield in this block, or stages would end out of order."""
        outer, self.innermost = self.innermost, stage
        self._open.append(stage)
        try:
            yield stage
        finally:
            self._open.pop()
            self.innermost = outer

    @contextlib.contextmanager
    def set_up(
        self, name: str, data: Sequence[Dataset], own_hooks: Sequence[UserHook] = ()
    ) -> Iterator[Stage]:
        """Call `setup` before the block and `teardown` after it. The block is not `within` it."""
        modules = list({id(x): x for x in data if isinstance(x, DataModule)}.values())
        others, hooks = [self._trainer.model, *modules], list(self.hooks())
        for module in modules:
            if prepare_once(module):
                listeners.warn_of_near_misses(module)
        stage, failed = Stage(self._events([*hooks, *own_hooks], others), name), True
        if outer := self.innermost:  # a hook evaluates
            stage.strategy, stage.has_chosen_weights = outer.strategy, outer.has_chosen_weights
        try:
            with self.within(stage):
                stage.events.setup(name)
                if self._trainer.hooks != hooks:  # `setup` has changed the list
                    new = [x for x in self._trainer.hooks if id(x) not in set(map(id, hooks))]
                    self._events(new).setup(name)
                    stage.events = self._events([*self._trainer.hooks, *own_hooks], others)
            yield stage
            failed = False
        finally:
            with self.within(stage):
                stage.events.clean_up(failed, Hook.teardown, name)

    @contextlib.contextmanager
    def open(
        self, name: str, data: Sequence[Dataset], own_hooks: Sequence[UserHook] = ()
    ) -> Iterator[Stage]:
        """Set up a stage for one call of `train`, `evaluate`, `test` or `predict`, and enter it."""
        with self.set_up(name, data, own_hooks) as stage, self.within(stage):
            yield stage
