"""Finding tensors that live longer than they should."""

import collections
import gc
import sys
import types
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from padertrainer.train.hooks.base import TriggeredHook, active_run
from padertrainer.train.hooks.summary import SummaryHook

_GROWING_CHECKS = 10
_UNKNOWN = 'a closure or a local variable'
_SKIPPED = (str, bytes, int, float, type, types.ModuleType, types.FunctionType, types.MethodType)


def _live_tensors() -> list[torch.Tensor]:
    return [x for x in gc.get_objects() if issubclass(type(x), torch.Tensor)]


def held_tensors(roots: dict[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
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


def _roots(trainer: Any) -> dict[str, Any]:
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
        for hook in module._forward_pre_hooks.values()
    }


def graph_holders(trainer: Any) -> list[str]:
    """Return the attributes and global variables that hold a tensor with a graph."""
    expected = _recomputed(trainer.model)
    held = held_tensors(_roots(trainer))
    return [path for path, x in held if x.grad_fn is not None and id(x) not in expected]


class TensorReleaseHook(TriggeredHook):
    """Raises if a tensor with a graph outlives its update, or live tensors keep growing in number.

    The error names what holds them. Each check searches the whole heap: use it to debug.
    """

    def __init__(self, trigger: Any = (1, 'iteration')) -> None:
        super().__init__(trigger)
        self._before: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._counts: collections.deque[int] = collections.deque(maxlen=_GROWING_CHECKS + 1)

    def on_train_start(self, trainer: Any) -> None:
        self._before = weakref.WeakValueDictionary({id(x): x for x in _live_tensors()})
        self._counts.clear()

    def _new_tensors(self, trainer: Any) -> list[torch.Tensor]:
        # A summary's buffers grow by design, until its interval ends.
        roots = {str(id(h)): h.summary for h in trainer.hooks if isinstance(h, SummaryHook)}
        roots['optimizer'] = trainer.optimizer  # LBFGS keeps a history
        run = active_run(trainer)
        expected = {id(x) for _, x in held_tensors({**roots, 'late': run and run.late})}
        expected |= _recomputed(trainer.model)
        return [x for x in _live_tensors() if id(x) not in self._before and id(x) not in expected]

    def pre_step(self, trainer: Any) -> None:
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
