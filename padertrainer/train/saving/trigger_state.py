"""Saving and loading the triggers of hooks, wherever a hook keeps them."""

import collections
import contextlib
import inspect
from collections.abc import Iterable, Iterator

from padertrainer._types import Checkpoint, UserHook, UserTrigger, UserValue
from padertrainer.checkpoint.encoding import storable
from padertrainer.compat.objects import TRIGGERS, derives_from
from padertrainer.data.position.search import is_users
from padertrainer.train import trigger as triggers
from padertrainer.train.listeners import by_uid

_DEEPEST = 4
_LONGEST_CONTAINER = 64  # a longer one holds data


def _children(value: UserValue) -> Iterator[tuple[str, UserValue]]:
    if isinstance(value, (dict, list, tuple)):
        if len(value) <= _LONGEST_CONTAINER:
            items = value.items() if isinstance(value, dict) else enumerate(value)
            yield from ((str(key), x) for key, x in items if isinstance(key, (str, int)))
    elif inspect.isfunction(value):
        code = value.__code__
        for name, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # the variable is not assigned yet
                yield name, cell.cell_contents
        named = ((name, value.__globals__.get(name)) for name in code.co_names)
        yield from ((name, x) for name, x in named if _is_trigger(x))
    elif is_users(value):
        for kind in type(value).__mro__:
            if not kind.__module__.startswith(('builtins', 'torch.', 'padertrainer.')):
                members = vars(kind).items()
                yield from ((k, getattr(x, '__func__', x)) for k, x in members if k[:2] != '__')
        yield from vars(value).items()


def _is_trigger(value: object) -> bool:
    return triggers.is_trigger(value) or derives_from(value, TRIGGERS, 'Trigger')


def _others_of(owner: UserHook) -> dict[str, UserTrigger]:
    """Return by path the triggers that `owner` can reach, besides `owner.trigger`.

    The search follows attributes, short containers and the variables that its methods use.
    """
    found = {}
    seen = {id(owner), id(getattr(owner, 'trigger', None))}
    first = {**dict(_children(owner)), **getattr(owner, '__dict__', {})}
    queue = collections.deque((name, x, 1) for name, x in first.items() if name != 'iterator')
    while queue:
        path, value, depth = queue.popleft()
        if id(value) in seen:
            continue
        seen.add(id(value))
        kind = type(value)
        if _is_trigger(value):
            found[path] = value
        # Another hook saves its own triggers, and a trainer leads to all hooks.
        elif depth < _DEEPEST and not (hasattr(kind, 'pre_step') or hasattr(kind, 'register_hook')):
            queue.extend((f'{path}.{name}', x, depth + 1) for name, x in _children(value))
    return found


def get_own(hooks: Iterable[UserHook]) -> Checkpoint:
    """Return by uid the state of each `hook.trigger`."""
    return {k: triggers.get_state(getattr(x, 'trigger', None)) for k, x in by_uid(hooks).items()}


def get_others(listeners: Iterable[UserHook]) -> Checkpoint:
    """Return by uid and path the state of all other triggers."""
    saved = {}
    for uid, owner in by_uid(listeners).items():
        states = {path: triggers.get_state(x) for path, x in _others_of(owner).items()}
        if states := {path: state for path, state in states.items() if storable(state)}:
            saved[uid] = states
    return saved


def set_own(hooks: Iterable[UserHook], saved: Checkpoint) -> None:
    for uid, hook in by_uid(hooks).items():
        if uid in saved:
            triggers.set_state(getattr(hook, 'trigger', None), saved[uid])


def set_others(
    listeners: Iterable[UserHook], saved: Checkpoint, iteration: int, epoch: int
) -> None:
    for uid, owner in by_uid(listeners).items():
        for path, trigger in _others_of(owner).items() if uid in saved else ():
            if path in saved[uid]:
                triggers.set_last(trigger, iteration, epoch)
                triggers.set_state(trigger, saved[uid][path])


def restart(listeners: Iterable[UserHook]) -> None:
    """Make all triggers forget that they have fired."""
    for owner in listeners:
        for trigger in (getattr(owner, 'trigger', None), *_others_of(owner).values()):
            triggers.set_last(trigger, -1, -1)
