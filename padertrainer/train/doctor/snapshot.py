"""Everything that a trial run could change in a model and its optimizers."""

from __future__ import annotations

import collections
import sys
import types
from collections.abc import Iterator

import numpy as np
import torch

from padertrainer import _random, _tensors
from padertrainer._types import UserValue
from padertrainer.data.position.digest import digest

_CONTAINERS = (list, dict, set, collections.deque)
_STORES = ('_modules', '_parameters', '_buffers')


def _is_ours_to_restore(value: UserValue) -> bool:
    """Return True for modules and the user's own objects; False for a library's, and a trainer."""
    if isinstance(value, (torch.nn.Module, torch.optim.Optimizer, types.SimpleNamespace)):
        return True
    module = sys.modules.get(type(value).__module__)
    name = getattr(module, '__name__', 'builtins').split('.')[0]
    installed = '-packages' in (getattr(module, '__file__', None) or '')
    foreign = installed or name in sys.stdlib_module_names or hasattr(value, 'register_hook')
    return hasattr(value, '__dict__') and not foreign and not isinstance(value, type)


def _is_table(value: UserValue) -> bool:
    """Return True for a long container of plain values, such as a vocabulary, which is skipped."""
    if not isinstance(value, (*_CONTAINERS, tuple)) or len(value) < 1000:
        return False
    return set(map(type, value.values() if isinstance(value, dict) else value)) <= {int, float, str}


def walk(root: UserValue, name: str) -> Iterator[tuple[str, UserValue]]:
    """Yield every object in `root`, with the expression that reaches it."""
    seen = set()
    queue = collections.deque([(name, root)])
    while queue:
        path, value = queue.popleft()
        if not isinstance(value, (int, float, str, type(None))):
            if id(value) in seen:
                continue
            seen.add(id(value))
        yield path, value
        if _is_table(value):
            continue
        if isinstance(value, dict):
            if path.endswith(_STORES):
                owner = path.rpartition('.')[0]
                queue.extend((f'{owner}.{key}', item) for key, item in value.items())
            else:
                labels = [repr(k) if isinstance(k, (str, int)) else '...' for k in value]
                queue.extend(
                    (f'{path}[{k}]', v) for k, v in zip(labels, value.values(), strict=True)
                )
        elif isinstance(value, (list, tuple, collections.deque)):
            queue.extend((f'{path}[{index}]', item) for index, item in enumerate(value))
        elif not isinstance(value, torch.Tensor) and _is_ours_to_restore(value):
            yield f'{path}.__dict__', vars(value)
            queue.extend((f'{path}.{key}', item) for key, item in vars(value).items())


def fingerprint(model: torch.nn.Module) -> dict[str, int]:
    result = {}
    for path, value in walk(model, 'model'):
        if _random.is_generator(value):
            result[path] = digest(_random.get_generator_state(value))
        elif _is_table(value):
            result[path] = len(value)
        elif isinstance(value, torch.Tensor):
            result[path] = digest(_tensors.local(value))
        elif isinstance(value, (int, float, str, np.ndarray, np.generic, type(None))):
            result[path] = digest(value)
    return result


class Snapshot:
    """Restores tensors, attributes and containers in place, so all references stay valid."""

    def __init__(self, *roots: UserValue) -> None:
        self._random = _random.get_state()
        self._saved: list[tuple[UserValue, UserValue]] = []
        for _, value in walk(roots, ''):
            if isinstance(value, torch.Tensor) and not value.is_meta:
                grad = value.grad if value.is_leaf else None
                copy = value.detach().to('cpu', copy=True)
                hooks = {key for table in _hook_tables(value) for key in table}
                self._saved.append((value, (value.data, copy, grad, value.requires_grad, hooks)))
            elif _random.is_generator(value):
                self._saved.append((value, _random.get_generator_state(value)))
            elif isinstance(value, dict):
                self._saved.append((value, dict(value)))
            elif isinstance(value, _CONTAINERS):
                self._saved.append((value, list(value)))
            elif type(value) is np.ndarray and value.flags.writeable:
                self._saved.append((value, value.copy()))

    def restore(self) -> None:
        for value, saved in self._saved:
            if isinstance(value, torch.Tensor):
                memory, copy, grad, requires_grad, hooks = saved
                for table in _hook_tables(value):
                    for key in table.keys() - hooks:
                        del table[key]
                if value.is_leaf:
                    # An expanded tensor has a stride of 0, and cannot be written to.
                    value.data = memory if 0 in memory.stride() else memory.copy_(copy)
                    value.requires_grad_(requires_grad).grad = grad
            elif _random.is_generator(value):
                _random.set_generator_state(value, saved)
            elif isinstance(value, np.ndarray):
                value[...] = saved
            # Write only to a container that has changed, because an unchanged one may be read-only.
            elif not _holds(value, saved):
                value.clear()
                (value.update if isinstance(value, (dict, set)) else value.extend)(saved)
        _random.set_state(self._random)


def _hook_tables(tensor: UserValue) -> list[UserValue]:
    tables = (tensor._backward_hooks, tensor._post_accumulate_grad_hooks)  # noqa: SLF001 (no public way)
    return [table for table in tables if table]


def _holds(container: UserValue, saved: UserValue) -> bool:
    def identities(x: UserValue) -> list[int]:
        return [*map(id, x), *map(id, x.values() if isinstance(x, dict) else ())]

    return identities(container) == identities(saved)
