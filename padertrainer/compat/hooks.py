"""Giving padertorch's hooks the same roles as the hooks of the same name in this package."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from padertrainer._types import UserHook
from padertrainer.checkpoint.retention import file_name
from padertrainer.compat.objects import HOOKS, derives_from, is_empty_event
from padertrainer.train.hooks.annealing import rates_of
from padertrainer.train.hooks.base import Hook
from padertrainer.train.hooks.roles import Roles, Schedule
from padertrainer.train.hooks.scheduler import schedule_of
from padertrainer.train.hooks.services import services_of

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer


def register_roles(hook: UserHook, roles: Roles) -> None:
    """Register for one of padertorch's hooks what `Hook.register_roles` would."""
    if derives_from(hook, HOOKS, 'ValidationHook'):
        roles.validations.append(hook)
        roles.save_triggers.append(hook.trigger)
        roles.hooks_that_back_off += getattr(hook, 'remaining_back_offs', 0) > 0
    elif derives_from(hook, HOOKS, 'SummaryHook'):
        roles.summaries.append(hook)
    elif derives_from(hook, HOOKS, 'CheckpointHook'):
        roles.save_triggers.append(hook.trigger)
        roles.saves_at_end = True
    elif derives_from(hook, HOOKS, 'StopTrainingHook'):
        roles.stop_triggers.append(hook.trigger)
    elif derives_from(hook, HOOKS, 'ProgressBarHook'):
        roles.shows_progress = True
    elif derives_from(hook, HOOKS, 'LRSchedulerHook'):
        roles.schedules.append(schedule_of(hook.lr_scheduler))
    elif derives_from(hook, HOOKS, 'LRAnnealingHook'):
        roles.schedules.append(Schedule(hook.uid, functools.partial(rates_of, hook.name), True))


def adapted(hook: UserHook, event: str, method: Callable[..., None]) -> Callable[..., None] | None:
    """Return what to call in place of `method`; None if there is nothing to call."""
    if is_empty_event(method):
        return None
    if event == 'pre_step' and derives_from(hook, HOOKS, 'ValidationHook'):
        return functools.partial(_validate_and_tell, hook)
    return method


def _validate_and_tell(hook: UserHook, trainer: Trainer) -> None:
    """Run padertorch's validation hook, and tell the schedules of its score or its back-off.

    That hook fires no events of its own.
    """
    services = services_of(trainer)
    validated_at, back_offs = hook.last_validation, getattr(hook, 'remaining_back_offs', 0)
    hook.pre_step(trainer)
    score = dict(hook.ckpt_ranking).get(file_name(trainer.iteration))
    if getattr(hook, 'remaining_back_offs', 0) < back_offs:
        services.fire(Hook.on_rollback, hook.lr_update_factor)
    elif hook.last_validation != validated_at and score is not None:
        for listener in services.roles.score_listeners:
            listener(trainer, hook, {hook.metric: float(score)})


def warn_of_lost_schedules(hooks: Iterable[UserHook]) -> None:
    for hook in hooks:
        if derives_from(hook, HOOKS, 'LRAnnealingHook', 'LRSchedulerHook'):
            warnings.warn(
                f"padertorch's {type(hook).__name__} saves no state, so its schedule changes on "
                'this resume. Import the hook from padertrainer.train.hooks.',
                stacklevel=2,
            )
