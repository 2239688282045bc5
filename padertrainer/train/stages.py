"""What the trainer is doing: training, an evaluation, or an evaluation within a training."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

from padertrainer._types import Dataset, Review, UserHook
from padertrainer.data.module import DataModule, prepare_once
from padertrainer.summary.accumulate import ITEMS
from padertrainer.summary.readback import Readback
from padertrainer.train import listeners
from padertrainer.train.distributed.ranks import Ranks
from padertrainer.train.events import Events
from padertrainer.train.hooks import Hook, SummaryHook
from padertrainer.train.requests import Requests

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer


@dataclasses.dataclass
class Stage:
    """Stages nest like calls. The innermost gives `trainer.stage`, and gets what is logged."""

    events: Events
    name: str | None = None
    ranks: Ranks = dataclasses.field(default_factory=Ranks)
    readback: Readback = dataclasses.field(default_factory=Readback)
    example_index: int | None = None
    #: In an evaluation, the number of items in the present batch, if its loader tells it.
    items: int | None = None
    #: The number of items that the loader has left out of this evaluation.
    left_out: int = 0
    #: Whether the ranks must compare their first batches, since the data could not be divided.
    reads_a_stream: bool = False
    #: Whether a batch is computed a second time, so that what it logs has already been counted.
    is_repeating: bool = False
    #: In an evaluation, this gets the reviews and what is logged.
    collector: SummaryHook | None = None
    #: Whether the model is in eval mode, with the training's random state set aside.
    is_evaluating: bool = False
    #: Whether the model already has the weights to evaluate: averaged ones, or a checkpoint's.
    has_chosen_weights: bool = False
    #: Returns whether a signal has arrived that ends this evaluation early.
    is_interrupted: Callable[[], bool] = bool

    def log(self, review: Review) -> None:
        """Add `review` to the summaries of this stage. `predict` and `validate` have none."""
        collectors = self.events.summary_hooks if self.name == 'train' else [self.collector]
        for collector in filter(None, () if self.is_repeating else collectors):
            self.readback.put_review(self.weighted(review), collector.update_summary)

    def weighted(self, review: Review) -> Review:
        return review if self.items is None or 'weight' in review else {**review, ITEMS: self.items}


class Stages:
    """The open stages of one trainer, and the hooks that listen to them."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._configured_model: object = None
        self.innermost: Stage | None = None
        #: In a run, this gets the hooks' StopTraining.
        self.requests: Requests | None = None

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

    @property
    def current(self) -> Stage:
        """The innermost stage. If none is open, a new one with the present hooks."""
        trainer = self._trainer
        return self.innermost or Stage(
            Events(trainer, self.hooks(), [trainer.model], self.requests)
        )

    @contextlib.contextmanager
    def within(self, stage: Stage) -> Iterator[Stage]:
        """No generator may yield in this block, or stages would end out of order."""
        outer, self.innermost = self.innermost, stage
        try:
            yield stage
        finally:
            self.innermost = outer

    @contextlib.contextmanager
    def set_up(
        self,
        name: str,
        data: Sequence[Dataset],
        own_hooks: Sequence[UserHook] = (),
        muted: Sequence[str] = (),
    ) -> Iterator[Stage]:
        """Call `setup` before the block and `teardown` after it. The block is not `within` it."""
        modules = list({id(x): x for x in data if isinstance(x, DataModule)}.values())
        others, hooks = [self._trainer.model, *modules], list(self.hooks())
        for module in modules:
            if prepare_once(module):
                listeners.warn_of_near_misses(module)
        events = partial(Events, self._trainer, requests=self.requests, muted=muted)
        stage, failed = Stage(events([*hooks, *own_hooks], others), name), True
        if outer := self.innermost:  # a hook evaluates
            stage.ranks, stage.has_chosen_weights = outer.ranks, outer.has_chosen_weights
        try:
            with self.within(stage):
                stage.events.setup(name)
                if self._trainer.hooks != hooks:  # `setup` has changed the list
                    new = [x for x in self._trainer.hooks if id(x) not in set(map(id, hooks))]
                    events(new).setup(name)
                    stage.events = events([*self._trainer.hooks, *own_hooks], others)
            yield stage
            failed = False
        finally:
            with self.within(stage):
                stage.events.clean_up(failed, Hook.teardown, name)

    @contextlib.contextmanager
    def open(
        self,
        name: str,
        data: Sequence[Dataset],
        own_hooks: Sequence[UserHook] = (),
        muted: Sequence[str] = (),
    ) -> Iterator[Stage]:
        """Set up a stage for one call of `train`, `evaluate`, `test` or `predict`, and enter it."""
        with self.set_up(name, data, own_hooks, muted) as stage, self.within(stage):
            yield stage
