"""What counts as a hook, and under which name its state is saved."""

import collections
import difflib
import inspect
import warnings
from collections.abc import Iterable

import torch

from padertrainer._checks import warn_of_half_a_pair
from padertrainer._types import UserHook, UserValue
from padertrainer.checkpoint.encoding import encode
from padertrainer.checkpoint.ranking import link_of
from padertrainer.compat.objects import HOOKS, derives_from
from padertrainer.data.position.digest import digest
from padertrainer.train import foreign_names
from padertrainer.train.hooks import Hook, kinds
from padertrainer.train.trigger import Trigger, parts

HOOKS_ONLY = ('pre_step', 'post_step', 'post_optimize', 'close')
BRACKETS = ('setup', 'teardown')
EVENTS = (*HOOKS_ONLY, *BRACKETS, *(name for name in vars(Hook) if name.startswith('on_')))
#: The other methods of Hook that the trainer calls, if a hook overrides them.
QUESTIONS = ('kept_files', 'evaluation_weights', 'reset_hook_state')
_LIBRARIES = ('torch', 'padertrainer', 'padertorch', 'builtins')


def warn_of_near_misses(owner: object) -> None:
    """Warn about a method that was probably meant as an event, and would never be called."""
    is_hook = hasattr(owner, 'pre_step')
    for kind in type(owner).__mro__:
        if kind.__module__.split('.')[0] in _LIBRARIES:
            continue
        for name, value in vars(kind).items():
            if name in EVENTS or name.startswith('_') or not inspect.isfunction(value):
                continue
            if is_hook or name.startswith('on_'):
                cutoff = 0.7 if name.startswith('on_') else 0.85
                known = [foreign_names.EVENTS[name]] if name in foreign_names.EVENTS else []
                for event in known or difflib.get_close_matches(name, EVENTS, 1, cutoff):
                    warnings.warn(
                        f'{kind.__name__}.{name} is no event and is never called by the trainer. '
                        f'Did you mean {event}? If it is a helper, start its name with _.',
                        stacklevel=4,
                    )


def check_hook(hook: object) -> None:
    if isinstance(hook, type) or not (
        isinstance(hook, Hook) or any(hasattr(hook, event) for event in EVENTS)
    ):
        raise TypeError(f'hook={hook!r} is not a hook. Give an instance of a subclass of Hook.')
    refuse_roles(hook)
    warn_of_near_misses(hook)
    if not derives_from(hook, HOOKS, 'Hook'):
        warn_of_half_a_pair(hook, Hook, 'restore_hook_state')
    for part in parts(getattr(hook, 'trigger', None)):
        warn_of_half_a_pair(getattr(part, '__wrapped__', part), Trigger)


def refuse_roles(hook: object) -> None:
    if hasattr(hook, 'register_roles'):
        raise TypeError(
            f'{type(hook).__name__} defines register_roles, which the trainer no longer calls. '
            'Delete it, and use the members of Hook: set accepts_tensors = True or '
            'sets_learning_rate = True, or override kept_files, evaluation_weights, on_not_finite '
            'or reset_hook_state. To summarise, validate, save or stop, derive from the built-in '
            'hook that does. CHANGELOG.rst has the step for each role.'
        )


def by_uid(hooks: Iterable[UserHook]) -> dict[str, UserHook]:
    """Key hooks by their uid; a second one with the same is `<uid>#2`."""
    seen: collections.Counter[str] = collections.Counter()
    keyed = {}
    for hook in hooks:
        uid = getattr(hook, 'uid', type(hook).__qualname__)
        seen[uid] += 1
        keyed[uid if seen[uid] == 1 else f'{uid}#{seen[uid]}'] = hook
    return keyed


def check_validation_hooks(hooks: Iterable[UserHook]) -> None:
    validations = kinds.validation_hooks(hooks)
    if sum(_may_back_off(hook) for hook in validations) > 1:
        raise ValueError('Only one validation hook may back off. Give the others n_back_off=0.')
    links = list(map(link_of, validations))
    for link in links:
        if links.count(link) > 1:
            raise ValueError(
                f'Two validation hooks would both link {link}. Give each its own name.'
            )


def _may_back_off(hook: UserHook) -> bool:
    return getattr(hook, 'n_back_off', getattr(hook, 'remaining_back_offs', 0)) > 0


def copy_of_state(hook: UserHook) -> UserValue:
    """Return an encoded copy of what the hook's `state_dict` gives, or None.

    A model that is a hook gives None too, since its state is the weights.
    """
    has_state = hasattr(hook, 'state_dict') and hasattr(hook, 'load_state_dict')
    if not has_state or isinstance(hook, torch.nn.Module):
        return None
    return encode(hook.state_dict(), torch.clone)


def has_changed(hook: UserHook, copy: UserValue) -> bool:
    """Return whether the hook's state differs from an earlier result of `copy_of_state`."""
    return copy is not None and digest(copy) != digest(encode(hook.state_dict()))
