"""Calling padertorch's hooks, which fire no events of their own."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from padertrainer._types import UserHook
from padertrainer.checkpoint.retention import file_name
from padertrainer.compat.objects import HOOKS, derives_from, is_empty_event
from padertrainer.train.hooks import Hook, LRSchedulerHook, services_of

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer


def adapted(hook: UserHook, event: str, method: Callable[..., None]) -> Callable[..., None] | None:
    """Return what to call in place of `method`; None if there is nothing to call."""
    if is_empty_event(method):
        return None
    if event == 'pre_step' and derives_from(hook, HOOKS, 'ValidationHook'):
        return functools.partial(_validate_and_tell, hook)
    return method


def _validate_and_tell(hook: UserHook, trainer: Trainer) -> None:
    """Run padertorch's validation hook, and tell the schedules of its score or its back-off."""
    services = services_of(trainer)
    validated_at, back_offs = hook.last_validation, getattr(hook, 'remaining_back_offs', 0)
    hook.pre_step(trainer)
    score = dict(hook.ckpt_ranking).get(file_name(trainer.iteration))
    if getattr(hook, 'remaining_back_offs', 0) < back_offs:
        services.fire(Hook.on_rollback, hook.lr_update_factor)
    elif hook.last_validation != validated_at and score is not None:
        for scheduler in [x for x in trainer.hooks if isinstance(x, LRSchedulerHook)]:
            scheduler.step_on_score(trainer, hook, {hook.metric: float(score)})


def warn_of_lost_schedules(hooks: Iterable[UserHook]) -> None:
    for hook in hooks:
        if derives_from(hook, HOOKS, 'LRAnnealingHook', 'LRSchedulerHook'):
            warnings.warn(
                f"padertorch's {type(hook).__name__} saves no state, so its schedule changes on "
                'this resume. Import the hook from padertrainer.train.hooks.',
                stacklevel=2,
            )
