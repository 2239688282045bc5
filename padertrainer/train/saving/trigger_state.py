"""Saving and loading the triggers of hooks, wherever a hook keeps them."""

from __future__ import annotations

import collections
import contextlib
import itertools
import types
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from padertrainer._types import Checkpoint, UserHook, UserTrigger, UserValue
from padertrainer.checkpoint.encoding import storable
from padertrainer.compat.objects import TRIGGERS, derives_from
from padertrainer.data.position.search import is_users_module
from padertrainer.train import trigger as triggers
from padertrainer.train.hooks.base import FROM_THE_START
from padertrainer.train.listeners import by_uid

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer

_DEEPEST = 4
_LONGEST_CONTAINER = 64  # a longer one holds data


def _children(value: UserValue) -> Iterator[tuple[str, UserValue]]:
    """Yield what `value` holds, without calling any method that a user's class may define."""
    kind = type(value)
    if issubclass(kind, dict):
        items = list(itertools.islice(dict.items(value), _LONGEST_CONTAINER + 1))
        if len(items) <= _LONGEST_CONTAINER:
            yield from ((str(key), x) for key, x in items if type(key) in (str, int))
    elif kind in (list, tuple):
        if len(value) <= _LONGEST_CONTAINER:
            yield from ((str(index), x) for index, x in enumerate(value))
    elif kind is types.FunctionType:
        code = value.__code__
        for name, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # the variable is not assigned yet
                yield name, cell.cell_contents
        named = ((name, value.__globals__.get(name)) for name in code.co_names)
        yield from ((name, x) for name, x in named if _is_trigger(x))
    elif (
        kind is types.SimpleNamespace
        or hasattr(kind, 'pre_step')
        or is_users_module(kind.__module__)
    ):
        for base in kind.__mro__:
            if not base.__module__.startswith(('builtins', 'torch.', 'padertrainer.')):
                members = ((name, x) for name, x in vars(base).items() if name[:2] != '__')
                yield from ((k, x.__func__ if type(x) is staticmethod else x) for k, x in members)
        with contextlib.suppress(AttributeError):  # it has slots
            yield from object.__getattribute__(value, '__dict__').items()


def _is_trigger(value: object) -> bool:
    return triggers.is_trigger(value) or derives_from(value, TRIGGERS, 'Trigger')


def _others_of(owner: UserHook, listeners: Sequence[UserHook]) -> dict[str, UserTrigger]:
    """Return by path the triggers that `owner` can reach, besides `owner.trigger`.

    The search follows attributes, short containers and the variables that its methods use. It does
    not enter the other `listeners`, which save their own triggers, or a trainer.
    """
    found = {}
    seen = {*map(id, listeners), id(getattr(owner, 'trigger', None))}
    first = {**dict(_children(owner)), **getattr(owner, '__dict__', {})}
    queue = collections.deque((name, x, 1) for name, x in first.items() if name != 'iterator')
    while queue:
        path, value, depth = queue.popleft()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if _is_trigger(value):
            found[path] = value
        elif depth < _DEEPEST and not hasattr(type(value), 'register_hook'):
            queue.extend((f'{path}.{name}', x, depth + 1) for name, x in _children(value))
    return found


def get_own(hooks: Iterable[UserHook]) -> Checkpoint:
    """Return by uid the state of each `hook.trigger`."""
    return {k: triggers.get_state(getattr(x, 'trigger', None)) for k, x in by_uid(hooks).items()}


def get_others(listeners: Sequence[UserHook]) -> Checkpoint:
    """Return by uid and path the state of all other triggers."""
    saved = {}
    for uid, owner in by_uid(listeners).items():
        states = {path: triggers.get_state(x) for path, x in _others_of(owner, listeners).items()}
        if states := {path: state for path, state in states.items() if storable(state)}:
            saved[uid] = states
    return saved


def set_own(hooks: Iterable[UserHook], saved: Checkpoint) -> None:
    for uid, hook in by_uid(hooks).items():
        if saved.get(uid, FROM_THE_START) != FROM_THE_START:
            triggers.set_state(getattr(hook, 'trigger', None), saved[uid])


def set_others(
    listeners: Sequence[UserHook], saved: Checkpoint, iteration: int, epoch: int
) -> list[str]:
    """Return the names of the saved triggers that a listener of the same uid does not have."""
    lost = []
    for uid, owner in by_uid(listeners).items():
        found = _others_of(owner, listeners) if uid in saved else {}
        for path, state in saved.get(uid, {}).items():
            if path in found:
                triggers.set_last(found[path], iteration, epoch)
                triggers.set_state(found[path], state)
            else:
                lost.append(f'{uid}.{path}')
    return lost


def set_others_again(listeners: Sequence[UserHook], saved: Checkpoint, trainer: Trainer) -> None:
    """Called after `on_train_start` of a resume, in which a hook may have built its triggers."""
    if lost := set_others(listeners, saved, trainer.iteration, trainer.epoch):
        warnings.warn(
            f'The checkpoint holds the state of the triggers {", ".join(lost)}, which do not exist '
            "now. If a hook builds them later, they may fire again. Build them in the hook's "
            '__init__ or on_train_start.',
            stacklevel=2,
        )


def restart(listeners: Sequence[UserHook]) -> None:
    """Make all triggers forget that they have fired."""
    for owner in listeners:
        for trigger in (getattr(owner, 'trigger', None), *_others_of(owner, listeners).values()):
            triggers.set_last(trigger, -1, -1)
