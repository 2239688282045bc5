"""What counts as a hook, under which name its state is saved, and which roles it has."""

from __future__ import annotations

import collections
import difflib
import inspect
import itertools
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING

from padertrainer._checks import warn_of_half_a_pair
from padertrainer._types import UserHook
from padertrainer.checkpoint.ranking import link_of
from padertrainer.compat import hooks as foreign
from padertrainer.compat.objects import HOOKS, derives_from
from padertrainer.train.hooks import Hook, Roles
from padertrainer.train.trigger import Trigger, parts

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer

HOOKS_ONLY = ('pre_step', 'post_step', 'post_optimize', 'close')
BRACKETS = ('setup', 'teardown')
EVENTS = (*HOOKS_ONLY, *BRACKETS, *(name for name in vars(Hook) if name.startswith('on_')))
_BUILT_IN = ('padertrainer.train.hooks.', 'padertrainer.train.engine.')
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
                for event in difflib.get_close_matches(name, EVENTS, 1, cutoff):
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
    warn_of_near_misses(hook)
    if not derives_from(hook, HOOKS, 'Hook'):
        warn_of_half_a_pair(hook, Hook, 'restore_hook_state')
    for part in parts(getattr(hook, 'trigger', None)):
        warn_of_half_a_pair(getattr(part, '__wrapped__', part), Trigger)


def by_uid(hooks: Iterable[UserHook]) -> dict[str, UserHook]:
    """Key hooks by their uid; a second one with the same is `<uid>#2`."""
    seen: collections.Counter[str] = collections.Counter()
    keyed = {}
    for hook in hooks:
        uid = getattr(hook, 'uid', type(hook).__qualname__)
        seen[uid] += 1
        keyed[uid if seen[uid] == 1 else f'{uid}#{seen[uid]}'] = hook
    return keyed


def roles_of(hooks: Iterable[UserHook]) -> Roles:
    roles = Roles()
    for hook in hooks:
        foreign.register_roles(hook, roles)
        if hasattr(hook, 'register_roles'):
            hook.register_roles(roles)
        if type(hook).__module__.startswith(_BUILT_IN):  # a subclass may do anything
            roles.alike_on_all_ranks.append(hook)
    return roles


def check_roles(roles: Roles) -> None:
    if roles.hooks_that_back_off > 1:
        raise ValueError('Only one validation hook may back off. Give the others n_back_off=0.')
    links = list(map(link_of, roles.validations))
    for link in links:
        if links.count(link) > 1:
            raise ValueError(
                f'Two validation hooks would both link {link}. Give each its own name.'
            )


def warn_of_rival_schedules(roles: Roles, trainer: Trainer) -> None:
    for first, second in itertools.combinations(roles.schedules, 2):
        if (first.overwrites or second.overwrites) and first.targets(trainer) & second.targets(
            trainer
        ):
            winner = second if second.overwrites else first
            warnings.warn(
                f'{first.name} and {second.name} set the same value, and {winner.name} does so '
                "from its own base, which undoes the other's changes. Use one schedule, or "
                'torch schedulers that scale the present rate, such as LinearLR for a warm-up.',
                stacklevel=2,
            )
