"""Finding tensors that live longer than they should."""

from __future__ import annotations

import collections
import gc
import sys
import types
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from padertrainer._types import (
    UserTrigger,
    UserValue,
)
from padertrainer.train.hooks.base import TriggeredHook
from padertrainer.train.hooks.services import services_of

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer

_GROWING_CHECKS = 10
_UNKNOWN = 'a closure or a local variable'
_SKIPPED = (str, bytes, int, float, type, types.ModuleType, types.FunctionType, types.MethodType)


def _live_tensors() -> list[torch.Tensor]:
    return [x for x in gc.get_objects() if issubclass(type(x), torch.Tensor)]


def held_tensors(roots: dict[str, UserValue]) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield each tensor that `roots` lead to, with the shortest expression for it."""
    seen = set()
    queue = collections.deque(roots.items())
    while queue:
        path, value = queue.popleft()
        if id(value) in seen or issubclass(type(value), _SKIPPED):
            continue
        seen.add(id(value))
        if issubclass(type(value), torch.Tensor):
            yield path, value
        elif isinstance(value, dict):
            queue.extend((f'{path}[{key!r}]', item) for key, item in value.items())
        elif isinstance(value, (list, tuple, collections.deque, set)):
            queue.extend((f'{path}[{index}]', item) for index, item in enumerate(value))
        elif hasattr(value, '__dict__') and not hasattr(value, 'register_hook'):
            attributes = dict(vars(value))
            if isinstance(value, torch.nn.Module):
                for store in ('_modules', '_parameters', '_buffers'):
                    attributes.update(attributes.pop(store))
            queue.extend((f'{path}.{name}', item) for name, item in attributes.items())


def _roots(trainer: Trainer) -> dict[str, UserValue]:
    roots = {type(hook).__name__: hook for hook in trainer.hooks}
    roots['model'] = trainer.model
    for name in {'__main__', *(type(owner).__module__ for owner in roots.values())}:
        for key, value in getattr(sys.modules.get(name), '__dict__', {}).items():
            if isinstance(value, (list, dict, torch.Tensor)) and not key.startswith('_'):
                roots[f'{name}.{key}'] = value
    return roots


def _recomputed(model: torch.nn.Module) -> set[int]:
    """Return the ids of the weights that `weight_norm` and its kin compute before each pass."""
    return {
        id(getattr(module, getattr(hook, 'name', None) or getattr(hook, '_tensor_name', ''), None))
        for module in model.modules()
        for hook in module._forward_pre_hooks.values()  # noqa: SLF001 (torch cannot list them)
    }


def graph_holders(trainer: Trainer) -> list[str]:
    """Return the attributes and global variables that hold a tensor with a graph."""
    expected = _recomputed(trainer.model)
    held = held_tensors(_roots(trainer))
    return [path for path, x in held if x.grad_fn is not None and id(x) not in expected]


class TensorReleaseHook(TriggeredHook):
    """Raises if a tensor with a graph outlives its update, or live tensors keep growing in number.

    The error names what holds them. Each check searches the whole heap: use it to debug.
    """

    def __init__(self, trigger: UserTrigger = (1, 'iteration')) -> None:
        super().__init__(trigger)
        self._before: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        self._counts: collections.deque[int] = collections.deque(maxlen=_GROWING_CHECKS + 1)

    def on_train_start(self, trainer: Trainer) -> None:
        self._before = weakref.WeakValueDictionary({id(x): x for x in _live_tensors()})
        self._counts.clear()

    def _new_tensors(self, trainer: Trainer) -> list[torch.Tensor]:
        # A summary's buffers grow by design, until its interval ends.
        services = services_of(trainer)
        roots: dict[str, object] = {str(id(h)): h.summary for h in services.roles.summaries}
        roots['optimizer'] = trainer.optimizer  # LBFGS keeps a history
        expected = {id(x) for _, x in held_tensors({**roots, 'late': services.readback})}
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
            paths = [path for path, x in held_tensors(_roots(trainer)) if id(x) in new]
            places = collections.Counter(path.split('[')[0] for path in paths)
            raise RuntimeError(
                f'The number of live tensors keeps growing, now to {counts[-1]}. Most are held '
                f'by {max(places, key=places.__getitem__, default=_UNKNOWN)}: '
                'store numbers, or empty it now and then.'
            )
