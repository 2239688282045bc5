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
from padertrainer._types import Checkpoint, Untyped, UserHook, UserTrigger, UserValue
from padertrainer.checkpoint.live_parts import with_live_parts, without_live_parts
from padertrainer.train import units
from padertrainer.train.hooks import scheduler_settings
from padertrainer.train.hooks.base import TriggeredHook, to_run_from_the_start
from padertrainer.train.hooks.kinds import validation_hooks
from padertrainer.train.hooks.scheduler_groups import fit_to_groups, groups_of, with_inner
from padertrainer.train.hooks.services import Phase, services_of
from padertrainer.train.hooks.validation import score_of
from padertrainer.train.optimizer import SCHEDULERS_KEYS, Optimizer
from padertrainer.train.trigger import IntervalTrigger, describe, multiples_since_last_call

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer

#: These schedulers scale the present rate, so several of them can be combined.
_RELATIVE = (
    schedulers.ChainedScheduler, schedulers.ConstantLR, schedulers.CosineAnnealingLR,
    schedulers.ExponentialLR, schedulers.LinearLR, schedulers.MultiplicativeLR,
    schedulers.MultiStepLR, schedulers.PolynomialLR, schedulers.ReduceLROnPlateau,
    schedulers.StepLR,
)  # fmt: skip


#: The default trigger. It is built at run time, so that no script has this very object.
_EACH_EPOCH = tuple([1, 'epoch'])


class LRSchedulerHook(TriggeredHook):
    """Steps `lr_scheduler` on `trigger`, but not at iteration 0.

    Without a `trigger` it steps once an epoch, and a schedule that evidently counts updates is
    refused.

    With a unit such as 'counts/hours', it steps once for each multiple that the total has passed.

    A ReduceLROnPlateau, or another scheduler whose `step` needs `metrics`, ignores `trigger`. It
    steps after each validation of the first validation hook, with that validation's scalar
    `metric`. The scheduler's state is saved in checkpoints.
    """

    sets_learning_rate = has_own_trigger = True
    _steps = _group_count = 0
    _one_cycle: Sequence[Mapping[str, UserValue]] = ()
    _has_state = False  # True during `set_last` if a saved state is about to be loaded
    #: During `set_last`, what a schedule that runs from the start may take from the saved run.
    _from_the_start: Checkpoint | None = None
    has_run = False
    #: The scheduler's settings and its state, as the script has built it.
    _built: scheduler_settings.Settings | None = None
    _first_state: UserValue = None

    def __init__(
        self, lr_scheduler: Untyped, trigger: UserTrigger = _EACH_EPOCH, metric: str = 'loss'
    ) -> None:
        super().__init__(trigger)
        is_optimizer = isinstance(lr_scheduler, (torch.optim.Optimizer, Optimizer))
        if is_optimizer or not callable(getattr(lr_scheduler, 'step', None)):
            raise TypeError(
                f'lr_scheduler, a {type(lr_scheduler).__name__}, is not a scheduler. '
                'Build one from torch.optim.lr_scheduler on trainer.optimizer.optimizer.'
            )
        self.lr_scheduler = lr_scheduler
        self.metric, self.has_own_trigger = metric, trigger is not _EACH_EPOCH
        self._built = scheduler_settings.settings_of(lr_scheduler)
        self._first_state = copy.deepcopy(LRSchedulerHook.state_dict(self))
        parts = [x for x in with_inner(lr_scheduler) if isinstance(x, schedulers.OneCycleLR)]
        self._one_cycle = [
            {key: copy.copy(group[key]) for key in SCHEDULERS_KEYS if key in group}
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

    def reset_hook_state(self) -> None:
        """Start the schedule anew, from the rates that it began with."""
        if self.has_run and self._first_state is not None:
            self._rewind()
            rates = self.lr_scheduler.get_last_lr() if self._first_state.get('_last_lr') else ()
            for group, rate in zip(groups_of(self.lr_scheduler), rates, strict=False):
                group['lr'] = rate

    def _rewind(self) -> None:
        if self._first_state is not None:
            assigned = scheduler_settings.constants_of(self.lr_scheduler)
            self.load_state_dict(copy.deepcopy(self._first_state))
            for name, value in assigned.items():
                setattr(self.lr_scheduler, name, value)
            self._steps = 0

    def on_train_start(self, trainer: Trainer) -> None:
        self.has_run = True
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
            before = [(group, float(group['lr'])) for group in groups_of(self.lr_scheduler)]
            self.lr_scheduler.step(score_of('metric', self.metric, metrics))
            for group, rate in before:  # so that an edit of another schedule keeps this reduction
                if 'initial_lr' in group and rate and rate != group['lr']:
                    group['initial_lr'] = group['initial_lr'] * (float(group['lr']) / rate)

    def schedule_settings(self) -> scheduler_settings.Settings:
        """Return the settings by which two runs are compared."""
        own = (
            {'metric': self.metric} if self.steps_on_scores else {'trigger': describe(self.trigger)}
        )
        return {**own, **scheduler_settings.asked_for(self._built or {}, self.lr_scheduler)}

    def with_counts_of(self, state: Checkpoint) -> Checkpoint:
        """Return the state of the script's plateau scheduler, as far as `state` had counted."""
        counts = ('best', 'num_bad_epochs', 'cooldown_counter', 'last_epoch', '_last_lr')
        own = {**self._first_state, **scheduler_settings.constants_of(self.lr_scheduler)}
        return {**own, **{key: state[key] for key in counts if key in state}}

    def state_dict(self) -> UserValue:
        save = getattr(self.lr_scheduler, 'state_dict', None)
        return None if save is None else without_live_parts(save(), 'the scheduler')

    def load_state_dict(self, state_dict: UserValue) -> None:
        fit_to_groups(self.lr_scheduler)
        self.lr_scheduler.load_state_dict(
            with_live_parts(state_dict, self.lr_scheduler.state_dict())
        )
        # Fit the scheduler again at its next step: a group may have been added between its last
        # step and the save.
        self._group_count = 0

    def restore_hook_state(self, trainer: Trainer, state: UserValue) -> None:
        self._from_the_start, self.has_run = to_run_from_the_start(state), True
        if self._from_the_start is not None:
            self._rewind()
            state = None
        own, kind_of = self.state_dict(), scheduler_settings.kind_of
        if state is not None and own is not None and kind_of(own) != kind_of(state):
            state = None  # of another scheduler, in a checkpoint that knows no script
        if state is None:  # the script's scheduler holds, so take back what the groups have loaded
            for group, built in zip(groups_of(self.lr_scheduler), self._one_cycle, strict=False):
                group.update(copy.deepcopy(built))
        self._has_state = state is not None
        self.set_last(trainer.iteration, trainer.epoch)
        self._has_state, self._from_the_start = False, None
        if state is not None:
            self.load_state_dict(state)

    def set_last(self, iteration: int, epoch: int) -> None:
        """Step the scheduler forward to these counters, if the checkpoint has no state for it."""
        super().set_last(iteration, epoch)
        unit, counters = getattr(self.trigger, 'unit', ''), {'iteration': iteration, 'epoch': epoch}
        counter = units.total(unit) if units.is_count(unit) else counters.get(unit)
        if self.steps_on_scores or self._has_state or iteration <= 0:
            return
        made: Untyped = (self._from_the_start or {}).get('steps')
        if counter is None and made is None:
            warnings.warn(
                'The scheduler starts anew: the checkpoint has no state for it, and the trigger '
                f'{self.trigger} does not tell how often it would have stepped. To have it '
                'stepped forward, give a trigger in iterations or epochs.',
                stacklevel=2,
            )
            return
        steps = made if counter is None else units.multiples(counter, self.trigger.period)
        steps -= getattr(self.lr_scheduler, 'last_epoch', self._steps)
        added = []
        if steps > 0 and hasattr(self.lr_scheduler, 'get_last_lr'):
            # Go back to the scheduler's own last rate first. Most schedulers scale the current
            # rate, and the checkpoint has just replaced that with a rate that is already scaled.
            # From the start it has not, and another scheduler may have been stepped already.
            groups, rates = groups_of(self.lr_scheduler), self.lr_scheduler.get_last_lr()
            for group, rate in zip(groups, rates, strict=False):
                if self._from_the_start is None:
                    group['lr'] = rate
                group.setdefault('initial_lr', rate)
            # A group that a hook has added has not existed for all steps that scale its rate.
            if not overwrites_the_rate(self.lr_scheduler):
                added = [(group, copy.copy(group['lr'])) for group in groups[len(rates) :]]
        for _ in range(steps):
            self._step()
        for group, rate in added:
            group['lr'] = rate

    def multiply_rates(self, trainer: Trainer, factors: dict[int, float]) -> None:
        """`factors` has, by a group's id, what the group's rates were multiplied by."""
        own = [factors.get(id(group), 1.0) for group in groups_of(self.lr_scheduler)]
        for scheduler in with_inner(self.lr_scheduler):
            for name in {'base_lrs', '_last_lr'} & getattr(scheduler, '__dict__', {}).keys():
                rates = zip(getattr(scheduler, name), own, strict=False)
                setattr(scheduler, name, [rate * factor for rate, factor in rates])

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


def overwrites_the_rate(scheduler: Untyped) -> bool:
    return not all(isinstance(part, _RELATIVE) for part in with_inner(scheduler))
