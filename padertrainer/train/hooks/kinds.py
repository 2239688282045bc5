"""Finding the hooks that summarise, validate, save or stop, by their base class.

padertorch's hooks count like ours of the same name.
"""

from collections.abc import Iterable

from padertrainer._types import UserHook, UserTrigger
from padertrainer.compat.objects import HOOKS, derives_from
from padertrainer.train.hooks.base import Hook
from padertrainer.train.hooks.checkpoint import CheckpointHook, MilestoneHook, StopTrainingHook
from padertrainer.train.hooks.summary import SummaryHook
from padertrainer.train.hooks.validation import ValidationHook


def is_a(hook: UserHook, *kinds: type[Hook]) -> bool:
    return isinstance(hook, kinds) or derives_from(hook, HOOKS, *(x.__name__ for x in kinds))


def of_kind(hooks: Iterable[UserHook], *kinds: type[Hook]) -> list[UserHook]:
    return [hook for hook in hooks if is_a(hook, *kinds)]


def summary_hooks(hooks: Iterable[UserHook]) -> list[UserHook]:
    """Return the hooks that collect the reviews of training."""
    return [hook for hook in of_kind(hooks, SummaryHook) if not is_a(hook, ValidationHook)]


def validation_hooks(hooks: Iterable[UserHook]) -> list[UserHook]:
    """Return the hooks that rank checkpoints. The first of them defines 'best'."""
    return of_kind(hooks, ValidationHook)


def save_triggers(hooks: Iterable[UserHook]) -> list[UserTrigger]:
    return [hook.trigger for hook in of_kind(hooks, CheckpointHook, MilestoneHook, ValidationHook)]


def stop_triggers(hooks: Iterable[UserHook]) -> list[UserTrigger]:
    return [hook.trigger for hook in of_kind(hooks, StopTrainingHook)]


def accepts_tensors(hook: UserHook) -> bool:
    """A summary takes tensors too, unless an override may expect floats."""
    if not isinstance(hook, SummaryHook) or hook.accepts_tensors:
        return bool(getattr(hook, 'accepts_tensors', False))
    own: list[object] = [SummaryHook.post_step, SummaryHook.update_summary]
    own += [Hook.post_step, Hook.on_evaluation_batch_end]
    methods = (hook.post_step, hook.update_summary, hook.on_evaluation_batch_end)
    return all(getattr(method, '__func__', None) in own for method in methods)
