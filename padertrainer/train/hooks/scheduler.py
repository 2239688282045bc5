"""Driving a torch learning-rate scheduler."""

from __future__ import annotations

import copy
import functools
import inspect
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch.optim import lr_scheduler as schedulers

from padertrainer import _torch
from padertrainer._types import (
    Untyped,
    UserHook,
    UserTrigger,
    UserValue,
)
from padertrainer.checkpoint.live_parts import with_live_parts, without_live_parts
from padertrainer.train import units
from padertrainer.train.hooks import scheduler_settings
from padertrainer.train.hooks.base import TriggeredHook
from padertrainer.train.hooks.kinds import validation_hooks
from padertrainer.train.hooks.scheduler_groups import fit_to_groups, with_inner
from padertrainer.train.hooks.schedules import state_in_parent
from padertrainer.train.hooks.services import Phase, services_of
from padertrainer.train.hooks.validation import score_of
from padertrainer.train.optimizer import Optimizer, param_groups
from padertrainer.train.trigger import IntervalTrigger, describe, multiples_since_last_call

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer

#: The entry of the hook's state that has the scheduler's settings as the script gave them.
_SCRIPT = '__script__'
#: The settings that a OneCycleLR keeps in the optimizer's groups.
_ONE_CYCLE = ('initial_lr', 'max_lr', 'min_lr', 'base_momentum', 'max_momentum')
#: These schedulers scale the present rate, so several of them can be combined.
_RELATIVE = (
    schedulers.ChainedScheduler, schedulers.ConstantLR, schedulers.CosineAnnealingLR,
    schedulers.ExponentialLR, schedulers.LinearLR, schedulers.MultiplicativeLR,
    schedulers.MultiStepLR, schedulers.PolynomialLR, schedulers.ReduceLROnPlateau,
    schedulers.StepLR,
)  # fmt: skip


class LRSchedulerHook(TriggeredHook):
    """Steps `lr_scheduler` on `trigger`, but not at iteration 0.

    With a unit such as 'counts/hours', it steps once for each multiple that the total has passed.

    A ReduceLROnPlateau, or another scheduler whose `step` needs `metrics`, ignores `trigger`. It
    steps after each validation of the first validation hook, with that validation's scalar
    `metric`. The scheduler's state is saved in checkpoints.
    """

    sets_learning_rate = True
    _steps = _group_count = 0
    _one_cycle: Sequence[Mapping[str, UserValue]] = ()
    _has_state = False  # True during `set_last` if a saved state is about to be loaded
    _is_branching = False  # True during `set_last` if the groups have kept the script's rates
    #: The scheduler's settings in this script, and in the script that its state comes from.
    _built: scheduler_settings.Settings | None = None
    _script: scheduler_settings.Settings | None = None

    def __init__(
        self, lr_scheduler: Untyped, trigger: UserTrigger = (1, 'epoch'), metric: str = 'loss'
    ) -> None:
        super().__init__(trigger)
        is_optimizer = isinstance(lr_scheduler, (torch.optim.Optimizer, Optimizer))
        if is_optimizer or not callable(getattr(lr_scheduler, 'step', None)):
            raise TypeError(
                f'lr_scheduler, a {type(lr_scheduler).__name__}, is not a scheduler. '
                'Build one from torch.optim.lr_scheduler on trainer.optimizer.optimizer.'
            )
        self.lr_scheduler = lr_scheduler
        self.metric = metric
        self._built = self._script = scheduler_settings.settings_of(lr_scheduler)
        parts = [x for x in with_inner(lr_scheduler) if isinstance(x, schedulers.OneCycleLR)]
        self._one_cycle = [
            {key: copy.copy(group[key]) for key in _ONE_CYCLE if key in group}
            for group in (groups_of(lr_scheduler) if parts else ())
        ]

    @property
    def steps_on_scores(self) -> bool:
        kind: Untyped = type(self.lr_scheduler)
        return _needs_scores(kind)

    def _fit_to_groups(self) -> None:
        if (count := len(groups_of(self.lr_scheduler))) != self._group_count:
            fit_to_groups(self.lr_scheduler)
            self._group_count = count

    def _step(self) -> None:
        optimizer = getattr(self.lr_scheduler, 'optimizer', None)
        # Keep torch from warning that the scheduler steps before the optimizer. That is in order
        # after a dropped update or a resume.
        if optimizer is not None:
            _torch.note_step(optimizer)
        self._fit_to_groups()
        self.lr_scheduler.step()
        self._steps += 1

    def pre_step(self, trainer: Trainer) -> None:
        steps = 1
        if type(self.trigger) is IntervalTrigger and units.is_count(self.trigger.unit):
            steps = multiples_since_last_call(self.trigger)
        if self._fires(trainer) and trainer.iteration > 0 and not self.steps_on_scores:
            for _ in range(steps):
                self._step()

    def check_optimizer(self, trainer: Trainer) -> None:
        own = set(map(id, param_groups(trainer.optimizer)))
        if (groups := groups_of(self.lr_scheduler)) and own.isdisjoint(map(id, groups)):
            warnings.warn(
                f'The {type(self.lr_scheduler).__name__} belongs to another optimizer, so it does '
                "not change the trainer's rate. Build it on trainer.optimizer.optimizer.",
                stacklevel=3,
            )

    def reset_hook_state(self) -> None:
        steps = getattr(self.lr_scheduler, 'last_epoch', self._steps)
        if steps > 0 and not self.steps_on_scores:
            warnings.warn(
                f'The run starts at iteration 0, but its {type(self.lr_scheduler).__name__} has '
                f'already made {steps} steps, and continues from there. To continue the earlier '
                'run, pass resume=True. To start the schedule anew, build a new Trainer and '
                'scheduler, and load only the weights with model.load_checkpoint(path).',
                stacklevel=2,
            )

    def on_train_start(self, trainer: Trainer) -> None:
        is_in_a_run = services_of(trainer).phase is not Phase.IDLE
        if self.steps_on_scores and is_in_a_run and not validation_hooks(trainer.hooks):
            name = type(self.lr_scheduler).__name__
            raise ValueError(f'{name} needs scores. Call register_validation_hook.')

    def on_evaluation_end(
        self, trainer: Trainer, name: str | None, metrics: dict[str, float]
    ) -> None:
        self.step_on_score(trainer, services_of(trainer).measuring_hook, metrics)

    def step_on_score(self, trainer: Trainer, hook: UserHook, metrics: Mapping[str, float]) -> None:
        services = services_of(trainer)
        counts = services.phase is not Phase.IDLE and not getattr(hook, 'is_provisional', False)
        if self.steps_on_scores and counts and hook is validation_hooks(trainer.hooks)[0]:
            self._fit_to_groups()
            self.lr_scheduler.step(score_of('metric', self.metric, metrics))

    def schedule_settings(self) -> scheduler_settings.Settings:
        """Return the settings by which two runs are compared."""
        return {'trigger': describe(self.trigger), **(self._script or self._built or {})}

    def state_dict(self) -> UserValue:
        save = getattr(self.lr_scheduler, 'state_dict', None)
        state = None if save is None else without_live_parts(save(), 'the scheduler')
        return {**state, _SCRIPT: self._script} if type(state) is dict else state

    def load_state_dict(self, state_dict: UserValue) -> None:
        self._script = None
        if type(state_dict) is dict:
            state_dict = dict(state_dict)
            self._script = state_dict.pop(_SCRIPT, None)
        fit_to_groups(self.lr_scheduler)
        self.lr_scheduler.load_state_dict(
            with_live_parts(state_dict, self.lr_scheduler.state_dict())
        )
        # Fit the scheduler again at its next step: a group may have been added between its last
        # step and the save.
        self._group_count = 0

    def restore_hook_state(self, trainer: Trainer, state: UserValue) -> None:
        self._is_branching = state_in_parent(state) is not None
        state = None if self._is_branching else state
        own, kind_of = self.state_dict(), scheduler_settings.kind_of
        if state is not None and own is not None and kind_of(own) != kind_of(state):
            parts = [type(part).__name__ for part in with_inner(self.lr_scheduler)]
            now = parts[0] + (f' of {", ".join(parts[1:])}' if parts[1:] else '')
            warnings.warn(
                f'The scheduler is now a {now}, unlike the one in '
                'the checkpoint. It keeps the settings from your script, and is stepped forward '
                f'to iteration {trainer.iteration}, epoch {trainer.epoch}.',
                stacklevel=2,
            )
            state = None
        if state is None:  # the script's scheduler holds, so take back what the groups have loaded
            for group, built in zip(groups_of(self.lr_scheduler), self._one_cycle, strict=False):
                group.update(copy.deepcopy(built))
        self._has_state = state is not None
        self.set_last(trainer.iteration, trainer.epoch)
        self._has_state = self._is_branching = False
        if state is not None:
            asked = scheduler_settings.asked_for(self._built or {}, self.lr_scheduler)
            self.load_state_dict(state)
            if services_of(trainer).phase in (Phase.IDLE, Phase.OPENING):
                loaded = scheduler_settings.settings_of(self.lr_scheduler)
                self._script = scheduler_settings.report(asked, self._script, loaded)

    def set_last(self, iteration: int, epoch: int) -> None:
        """Step the scheduler forward to these counters, if the checkpoint has no state for it."""
        super().set_last(iteration, epoch)
        unit, counters = getattr(self.trigger, 'unit', ''), {'iteration': iteration, 'epoch': epoch}
        counter = units.total(unit) if units.is_count(unit) else counters.get(unit)
        if self.steps_on_scores or self._has_state or iteration <= 0:
            return
        if counter is None:
            warnings.warn(
                'The scheduler starts anew: the checkpoint has no state for it, and the trigger '
                f'{self.trigger} does not tell how often it would have stepped. To have it '
                'stepped forward, give a trigger in iterations or epochs.',
                stacklevel=2,
            )
            return
        steps = units.multiples(counter, self.trigger.period) - getattr(
            self.lr_scheduler, 'last_epoch', self._steps
        )
        added = []
        if steps > 0 and hasattr(self.lr_scheduler, 'get_last_lr'):
            # Go back to the scheduler's own last rate first. Most schedulers scale the current
            # rate, and the checkpoint has just replaced that with a rate that is already scaled.
            # In a branch it has not, and another scheduler may have been stepped forward already.
            groups, rates = groups_of(self.lr_scheduler), self.lr_scheduler.get_last_lr()
            for group, rate in zip(groups, rates, strict=False):
                if not self._is_branching:
                    group['lr'] = rate
                group.setdefault('initial_lr', rate)
            # A group that a hook has added has not existed for all steps that scale its rate.
            if not overwrites_the_rate(self.lr_scheduler):
                added = [(group, copy.copy(group['lr'])) for group in groups[len(rates) :]]
        for _ in range(steps):
            self._step()
        for group, rate in added:
            group['lr'] = rate

    def on_rollback(self, trainer: Trainer, lr_factor: float) -> None:
        for scheduler in with_inner(self.lr_scheduler):
            for name in ('base_lrs', 'max_lrs', '_last_lr'):
                if hasattr(scheduler, name):
                    setattr(
                        scheduler, name, [rate * lr_factor for rate in getattr(scheduler, name)]
                    )
            if hasattr(scheduler, 'eta_min'):
                scheduler.eta_min *= lr_factor


@functools.cache
def _needs_scores(kind: Untyped) -> bool:
    if issubclass(kind, schedulers.ReduceLROnPlateau):
        return True
    step = getattr(kind, 'step', None)
    metrics = (
        inspect.signature(step).parameters.get('metrics') if inspect.isfunction(step) else None
    )
    return metrics is not None and metrics.default is metrics.empty


def groups_of(scheduler: Untyped) -> list[Untyped]:
    return getattr(getattr(scheduler, 'optimizer', None), 'param_groups', [])


def overwrites_the_rate(scheduler: Untyped) -> bool:
    return not all(isinstance(part, _RELATIVE) for part in with_inner(scheduler))
