"""Finding tensors that live longer than they should."""

from __future__ import annotations

import collections
import gc
import itertools
import sys
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import torch

from padertrainer._types import UserTrigger, UserValue
from padertrainer.train.hooks.base import TriggeredHook
from padertrainer.train.hooks.kinds import summary_hooks
from padertrainer.train.hooks.services import services_of

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer

_GROWING_CHECKS = 10
#: `graph_holders` looks at this many items at each end of a container.
_ITEMS_AT_EACH_END = 100
#: `graph_holders` looks at this many objects in each global variable.
_OBJECTS_PER_GLOBAL = 10_000
_UNKNOWN = 'a closure or a local variable'
_SKIPPED = (str, bytes, int, float, type, types.ModuleType, types.FunctionType, types.MethodType)


def _live_tensors() -> list[torch.Tensor]:
    return [x for x in gc.get_objects() if issubclass(type(x), torch.Tensor)]


def _entries(container: UserValue, ends_only: bool) -> Iterable[tuple[UserValue, UserValue]]:
    """Return each key or index with its item. With `ends_only`, leave out the middle."""
    is_dict = isinstance(container, dict)
    entries = container.items() if is_dict else enumerate(container)
    if not ends_only or len(container) <= 2 * _ITEMS_AT_EACH_END:
        return entries
    first = list(itertools.islice(entries, _ITEMS_AT_EACH_END))
    if isinstance(container, set):
        return first
    backwards: Iterable[tuple[UserValue, UserValue]]
    if is_dict:
        backwards = reversed(container.items())
    else:
        backwards = zip(itertools.count(len(container) - 1, -1), reversed(container))
    return first + list(itertools.islice(backwards, _ITEMS_AT_EACH_END))[::-1]


def _children(path: str, value: UserValue, ends_only: bool) -> Iterator[tuple[str, UserValue]]:
    if isinstance(value, (dict, list, tuple, collections.deque, set)):
        yield from ((f'{path}[{key!r}]', item) for key, item in _entries(value, ends_only))
    elif hasattr(value, '__dict__') and not hasattr(value, 'register_hook'):
        attributes = dict(vars(value))
        if isinstance(value, torch.nn.Module):
            for store in ('_modules', '_parameters', '_buffers'):
                attributes.update(attributes.pop(store))
        yield from ((f'{path}.{name}', item) for name, item in attributes.items())


def held_tensors(
    roots: dict[str, UserValue], ends_only: bool = False, most_objects: int | None = None
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield each tensor that `roots` lead to, with the shortest expression for it.

    `ends_only` skips the middle of long containers. The search stops after `most_objects`.
    """
    seen = set()
    queue: list[Iterable[tuple[str, UserValue]]] = [roots.items()]  # It grows during the loop.
    for path, value in itertools.islice(itertools.chain.from_iterable(queue), most_objects):
        if id(value) in seen or issubclass(type(value), _SKIPPED):
            continue
        seen.add(id(value))
        if issubclass(type(value), torch.Tensor):
            yield path, value
        else:
            queue.append(_children(path, value, ends_only))


def _model_and_hooks(trainer: Trainer) -> dict[str, UserValue]:
    return {**{type(hook).__name__: hook for hook in trainer.hooks}, 'model': trainer.model}


def _globals(trainer: Trainer) -> dict[str, UserValue]:
    """Return the lists, dicts and tensors of the script, and of the model's and hooks' modules."""
    modules = {'__main__', *(type(owner).__module__ for owner in (trainer.model, *trainer.hooks))}
    return {
        f'{name}.{key}': value
        for name in sorted(modules)
        for key, value in getattr(sys.modules.get(name), '__dict__', {}).items()
        if isinstance(value, (list, dict, torch.Tensor)) and not key.startswith('_')
    }


def _recomputed(model: torch.nn.Module) -> set[int]:
    """Return the ids of the weights that hooks such as `weight_norm` compute in each forward."""
    return {
        id(getattr(module, getattr(hook, 'name', None) or getattr(hook, '_tensor_name', ''), None))
        for module in model.modules()
        for hook in module._forward_pre_hooks.values()  # noqa: SLF001 (torch cannot list them)
    }


def graph_holders(trainer: Trainer) -> list[str]:
    """Return the attributes and global variables that hold a tensor with a graph.

    The search is limited, because a global variable may hold a whole dataset. It covers both
    ends of each container, which is where a training loop puts its values.
    """
    held = list(held_tensors(_model_and_hooks(trainer), ends_only=True))
    for name, value in _globals(trainer).items():
        held += held_tensors({name: value}, ends_only=True, most_objects=_OBJECTS_PER_GLOBAL)
    expected = _recomputed(trainer.model)
    paths: dict[int, str] = {}
    for path, tensor in held:
        if tensor.grad_fn is not None and id(tensor) not in expected:
            paths.setdefault(id(tensor), path)
    return list(paths.values())


class TensorReleaseHook(TriggeredHook):
    """Raises if a tensor with a graph outlives its update, or live tensors keep growing in number.

    The error names the variable that holds the tensors. Use this hook only to debug, because each
    check searches the whole heap.
    """

    def __init__(self, trigger: UserTrigger = (1, 'iteration')) -> None:
        super().__init__(trigger)
        self._before: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        self._counts: collections.deque[int] = collections.deque(maxlen=_GROWING_CHECKS + 1)

    def on_train_start(self, trainer: Trainer) -> None:
        self._before = weakref.WeakValueDictionary({id(x): x for x in _live_tensors()})
        self._counts.clear()

    def _new_tensors(self, trainer: Trainer) -> list[torch.Tensor]:
        # Leave out the summaries' tensors, which pile up by design until their interval ends.
        services = services_of(trainer)
        roots: dict[str, object] = {str(id(h)): h.summary for h in summary_hooks(trainer.hooks)}
        roots['optimizer'] = trainer.optimizer  # LBFGS keeps a growing history.
        expected = {id(x) for _, x in held_tensors({**roots, 'readback': services.readback})}
        expected |= _recomputed(trainer.model)
        return [x for x in _live_tensors() if id(x) not in self._before and id(x) not in expected]

    def pre_step(self, trainer: Trainer) -> None:
        if not self._fires(trainer):
            return
        gc.collect()
        tensors = self._new_tensors(trainer)
        if any(tensor.grad_fn is not None for tensor in tensors):
            raise RuntimeError(
                f'At iteration {trainer.iteration} a tensor with a graph has outlived its update. '
                f'It is held by {[*graph_holders(trainer), _UNKNOWN][0]}: '
                'store tensor.detach() instead.'
            )
        self._counts.append(len(tensors))
        counts = list(self._counts)
        if len(counts) > _GROWING_CHECKS and counts == sorted(set(counts)):
            new = set(map(id, tensors))
            roots = {**_model_and_hooks(trainer), **_globals(trainer)}
            paths = [path for path, x in held_tensors(roots) if id(x) in new]
            places = collections.Counter(path.split('[')[0] for path in paths)
            raise RuntimeError(
                f'The number of live tensors keeps growing, now to {counts[-1]}. Most are held '
                f'by {max(places, key=places.__getitem__, default=_UNKNOWN)}: '
                'store numbers, or empty it now and then.'
            )
