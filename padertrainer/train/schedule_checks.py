"""Refusing schedules that would not do what the script describes."""

from __future__ import annotations

import contextlib
import itertools
import math
from typing import TYPE_CHECKING, NamedTuple

from torch.optim import lr_scheduler

from padertrainer._types import Untyped, UserHook
from padertrainer.train.hooks import AnnealingHook, LRSchedulerHook, kinds
from padertrainer.train.hooks.annealing import targets_of
from padertrainer.train.hooks.scheduler import overwrites_the_rate
from padertrainer.train.hooks.scheduler_groups import groups_of, with_inner
from padertrainer.train.inputs.planning import update_limit
from padertrainer.train.optimizer import param_groups, unique_parameters
from padertrainer.train.trigger import EndTrigger, IntervalTrigger

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer

_LENGTHS = ('total_steps', 'total_size', 'total_iters', 'T_max', 'T_0', 'step_size')
#: Schedules in epochs are shorter than these: the whole, and its warm-up.
_MOST_EPOCHS, _LONGEST_WARM_UP = 500, 100


class _Schedule(NamedTuple):
    name: str
    #: A key for each value that it sets: the id of a parameter group, or a string.
    targets: set[int | str]
    #: Whether it computes the value from an initial one, and so undoes the changes of others.
    overwrites: bool


def _schedule_of(hook: UserHook, trainer: Trainer) -> _Schedule:
    # Any other trigger may end, as for a warm-up that a second schedule follows.
    goes_on = isinstance(hook.trigger, IntervalTrigger) and not isinstance(hook.trigger, EndTrigger)
    if not kinds.is_a(hook, LRSchedulerHook):
        return _Schedule(hook.uid, targets_of(hook, trainer), overwrites=goes_on)
    scheduler = hook.lr_scheduler
    groups: set[int | str] = set(map(id, groups_of(scheduler)))
    return _Schedule(type(scheduler).__name__, groups, goes_on and overwrites_the_rate(scheduler))


def check_targets(trainer: Trainer) -> None:
    hooks = kinds.of_kind(trainer.hooks, LRSchedulerHook, AnnealingHook)
    for hook in kinds.of_kind(hooks, LRSchedulerHook):
        _check_optimizer(hook.lr_scheduler, trainer)
        _check_direction(hook, trainer)
    for first, second in itertools.combinations([_schedule_of(x, trainer) for x in hooks], 2):
        if (first.overwrites or second.overwrites) and first.targets & second.targets:
            winner = second if second.overwrites else first
            raise ValueError(
                f'{first.name} and {second.name} set the same value, and {winner.name} computes '
                "it from its initial value, which undoes the other's changes. Use one schedule, "
                'or torch schedulers that scale the present rate, such as LinearLR for a warm-up.'
            )


def _check_optimizer(scheduler: Untyped, trainer: Trainer) -> None:
    groups, own = groups_of(scheduler), set(map(id, param_groups(trainer.optimizer)))
    if not groups or not own.isdisjoint(map(id, groups)):
        return
    held = [
        x
        for owner in (trainer.model, *trainer.hooks)
        for x in getattr(owner, '__dict__', {}).values()
    ]
    trained = set(unique_parameters(trainer.optimizer))
    is_twin = any(p in trained for group in groups for p in group['params'])
    if (is_twin or getattr(scheduler, 'last_epoch', 0) > 0 > trainer.iteration) and not any(
        x is scheduler.optimizer for x in held
    ):
        raise ValueError(
            f'The {type(scheduler).__name__} belongs to another optimizer, so it would not change '
            "the trainer's rate. Build it on trainer.optimizer.optimizer. If one of your hooks "
            'steps that other optimizer, make it an attribute of this hook.'
        )


def _check_direction(hook: UserHook, trainer: Trainer) -> None:
    mode, metric = getattr(hook.lr_scheduler, 'mode', None), getattr(hook, 'metric', None)
    for ranker in kinds.validation_hooks(trainer.hooks)[:1]:
        if (
            mode in ('min', 'max')
            and ranker.metric == metric
            and ranker.maximize != (mode == 'max')
        ):
            raise ValueError(
                f'The validation ranks {metric!r} with maximize={ranker.maximize}, but the '
                f'scheduler has mode={mode!r}. Give both the same direction.'
            )


def _lengths(scheduler: Untyped) -> list[int]:
    """Return the step counts at which the schedule turns or ends."""
    found: list[Untyped] = []
    for part in with_inner(scheduler):
        found += [getattr(part, name, None) for name in _LENGTHS]
        found += [*getattr(part, 'milestones', ()), *getattr(part, '_milestones', ())]
        for function in getattr(part, 'lr_lambdas', ()):  # transformers' schedules are partials
            found += [x for name, x in getattr(function, 'keywords', {}).items() if 'steps' in name]
    found = [x for x in found if isinstance(x, (int, float))]
    return [*found, *(x + max(found) for x in getattr(scheduler, '_milestones', ())[-1:])]


def _is_made_for_updates(scheduler: Untyped) -> bool:
    return any(
        isinstance(part, (lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR))
        or any(
            'num_warmup_steps' in getattr(x, 'keywords', ())
            for x in getattr(part, 'lr_lambdas', ())
        )
        for part in with_inner(scheduler)
    )


def _warms_up_beyond(scheduler: Untyped, step: int) -> bool:
    for function in getattr(scheduler, 'lr_lambdas', ())[:1]:
        with contextlib.suppress(Exception):  # it may be a table that ends earlier
            factors = [function(x) for x in (0, 1, step // 2, step - 1, step)]
            return all(a < b for a, b in itertools.pairwise(factors))
    return False


def _evidence_of_updates(scheduler: Untyped, updates: float, epochs: float) -> str | None:
    if getattr(scheduler, 'last_epoch', None) == 0 and not any(
        x['lr'] for x in groups_of(scheduler)
    ):
        return 'the whole first epoch would have the rate 0'
    longest = max(_lengths(scheduler), default=0)
    is_long = longest >= _MOST_EPOCHS or abs(longest - updates) <= 0.05 * longest
    if longest > epochs + 1 and (is_long or _is_made_for_updates(scheduler)):
        return f'its {longest:g} steps look like updates'
    if _warms_up_beyond(scheduler, max(int(epochs), _LONGEST_WARM_UP)):
        return 'its warm-up would outlast the run'
    return None


def check(trainer: Trainer, per_epoch: int | None) -> None:
    """Refuse a scheduler without a `trigger` whose steps are evidently updates."""
    stops = kinds.stop_triggers(trainer.hooks)
    # Without a length, an epoch is taken to be very long.
    updates = update_limit(stops, lambda: per_epoch or 10**12)
    epochs = updates / (per_epoch or 10**12) if updates < math.inf else 0
    for hook in trainer.hooks if per_epoch != 1 else ():
        if not isinstance(hook, LRSchedulerHook) or hook.has_own_trigger or hook.steps_on_scores:
            continue
        if evidence := _evidence_of_updates(hook.lr_scheduler, updates, epochs):
            raise ValueError(
                f'The LRSchedulerHook has no trigger, so its {type(hook.lr_scheduler).__name__} '
                f"would step once an epoch, but {evidence}. Pass trigger=(1, 'iteration') to step "
                "it with each update, or trigger=(1, 'epoch') if you mean epochs."
            )
