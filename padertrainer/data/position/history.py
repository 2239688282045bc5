"""What a source remembers from earlier passes.

The global generators do not fix an epoch's order: a loader may own a generator, a
sampler may count epochs, and lazy_dataset shuffles one permutation again and again.
Such state is found by following the source's attributes and functions.
"""

import collections
import copy
import functools
import operator
import types
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset

from padertrainer import _random
from padertrainer.checkpoint.encoding import storable
from padertrainer.data.position.digest import digest

_MOST_OBJECTS = 2000
_LONGEST_CONTAINER = 32  # longer ones hold examples, not machinery
_OPAQUE = (
    str, bytes, int, float, type(None), type, types.ModuleType, np.ndarray, np.generic,
    torch.Tensor,
)  # fmt: skip
_LIBRARIES = ('torch', 'lazy_dataset', 'numpy', 'padertrainer')
_SAMPLE = 32
#: Lives as long as the source does, so that a second `train` on it knows the first order.
_first_orders: 'weakref.WeakKeyDictionary[Any, dict[str, Any]]' = weakref.WeakKeyDictionary()


def has_state(source: Any) -> bool:
    """A StatefulDataLoader's state is left out: it is good only within a pass."""
    pair = hasattr(source, 'state_dict') and hasattr(source, 'load_state_dict')
    return pair and not isinstance(source, (type, torch.nn.Module, DataLoader))


def is_sampler(path: str) -> bool:
    return path.endswith('sampler')


def _children(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, (list, tuple, dict)):
        if len(value) <= _LONGEST_CONTAINER:
            items = value.items() if isinstance(value, dict) else enumerate(value)
            yield from ((str(key), item) for key, item in items)
    elif isinstance(value, functools.partial):
        yield from [('func', value.func), ('args', value.args), ('keywords', value.keywords)]
    elif isinstance(value, types.MethodType):
        yield from [('self', value.__self__), ('func', value.__func__)]
    elif isinstance(value, types.FunctionType):
        yield 'defaults', value.__defaults__
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            try:
                yield name, cell.cell_contents
            except ValueError:  # not assigned yet
                continue
        for name in value.__code__.co_names:
            other = value.__globals__.get(name)
            home = getattr(other if callable(other) else type(other), '__module__', None)
            is_neighbour = home == value.__module__ and not str(home).startswith(_LIBRARIES)
            if is_neighbour or _random.is_generator(other):
                yield name, other
    elif hasattr(value, '__dict__'):
        # A loader's live iterator is rebuilt, not restored.
        yield from ((k, v) for k, v in list(vars(value).items()) if k != '_iterator')
        for name in ('__iter__', '__getitem__', '__call__'):
            yield name, getattr(type(value), name, None)


def reachable(source: Any) -> dict[str, Any]:
    """Return the objects that make up `source`, by their path."""
    found: dict[str, Any] = {}
    seen = set()
    queue = collections.deque([('source', source)])
    while queue and len(found) < _MOST_OBJECTS:
        path, value = queue.popleft()
        if isinstance(value, _OPAQUE) or id(value) in seen:
            continue
        if hasattr(value, 'register_hook') or hasattr(value, 'pre_step'):  # saves itself
            continue
        seen.add(id(value))
        found[path] = value
        if not _random.is_generator(value):
            queue.extend((f'{path}.{name}', child) for name, child in _children(value))
    return found


class History:
    """Captures and restores the generators, counters and orders inside a source."""

    def __init__(self, source: Any) -> None:
        self.source = source
        self._parts = {} if type(source) in (list, tuple) else reachable(source)
        # Only iterables decide an order. What they change in place shows against its first state.
        self._orders: dict[str, tuple[Any, Any]] = {}
        if type(source) is list:  # a hook may shuffle it
            self._orders['source'] = (source, source.copy())
        self._counters: dict[str, tuple[Any, str, int]] = {}
        for path, part in self._parts.items():
            attributes = getattr(part, '__dict__', {})
            decides = hasattr(part, '__iter__') and bool(attributes)
            first = _first_state(part) if decides else {}
            for name, value in attributes.items():
                if decides and (type(value) is list or _is_index_array(value)):
                    self._orders[f'{path}.{name}'] = (value, first.setdefault(name, value.copy()))
                elif type(value) is int and (is_sampler(path) or name.lstrip('_') == 'epoch'):
                    self._counters[f'{path}.{name}'] = (part, name, first.setdefault(name, value))

    def outline(self) -> int:
        """Return a cheap checksum of which examples there are, without loading any."""
        source = self.source
        if type(source) in (list, tuple):
            return digest([source[0], source[len(source) // 2], source[-1]] if source else [])
        samples: dict[str, Any] = {}
        for path, part in self._parts.items():
            if isinstance(part, Subset):
                samples[path] = np.asarray(part.indices[:_SAMPLE])
            elif isinstance(part, TensorDataset):
                samples[path] = [tensor[:1] for tensor in part.tensors]
            elif type(part).__name__ == 'SliceDataset':
                samples[path] = np.asarray(part.slice[:_SAMPLE])
        return digest(samples)

    def generators(self) -> dict[str, Any]:
        """Return the cheap part of `capture`, which also changes within a pass."""
        return {
            path: _random.get_generator_state(part)
            for path, part in self._parts.items()
            if _random.is_generator(part)
        }

    def stateful_parts(self) -> dict[str, Any]:
        """Return the inner datasets, samplers and transforms that have a state of their own."""
        return {
            path: part
            for path, part in self._parts.items()
            if part is not self.source and has_state(part)
            if callable(part) or hasattr(part, '__iter__') or hasattr(part, '__getitem__')
        }

    def capture(self) -> dict[str, Any]:
        if self._parts:
            self._parts = reachable(self.source)  # a source may replace its generator
        state = self.generators()
        for path, part in self.stateful_parts().items():
            state[path] = copy.deepcopy(part.state_dict())
        for path, part in self._parts.items():
            attributes = getattr(part, '__dict__', {})
            if (
                attributes.get('freeze')
                and '_frozen' in attributes
                and storable(attributes['_frozen'])
            ):
                state[f'{path}._frozen'] = attributes['_frozen']
        for path, (part, name, start) in self._counters.items():
            if getattr(part, name) != start:  # or a changed setting would be undone
                state[path] = getattr(part, name)
        for path, (now, first) in self._orders.items():
            order = _order(now, first, always=path.endswith('._permutation'))
            if order is not None:
                state[path] = order
        return state

    def rewind(self, state: dict[str, Any]) -> None:
        """Go back to what `capture` returned, which leaves out what was still unchanged."""
        for part, name, start in self._counters.values():
            setattr(part, name, start)
        for path, (now, first) in self._orders.items():
            if path not in state and _order(now, first, always=False) is not None:
                now[:] = first
        self.restore(state)

    def restore(self, state: dict[str, Any]) -> None:
        for path, value in state.items():
            part = self._parts.get(path)
            owner, _, name = path.rpartition('.')
            if (path in self._counters or name == '_frozen') and owner in self._parts:
                setattr(self._parts[owner], name, value)
            elif path in self._orders:
                now, first = self._orders[path]
                if len(now) == len(first) == len(value):
                    now[:] = [first[i] for i in value] if type(now) is list else value
            elif _random.is_generator(part):
                _random.set_generator_state(part, value)
            elif part is not None and has_state(part):
                part.load_state_dict(copy.deepcopy(value))


def _first_state(part: Any) -> dict[str, Any]:
    try:
        return _first_orders.setdefault(part, {})
    except TypeError:  # it cannot be hashed
        return {}


def _is_index_array(value: Any) -> bool:
    return type(value) is np.ndarray and value.ndim == 1 and value.dtype.kind in 'iu'


def _order(now: Any, first: Any, always: bool) -> np.ndarray | None:
    """Describe `now` if it is `first` in another order."""
    if type(now) is not list:
        shuffled = always or (
            not np.array_equal(now, first) and np.array_equal(np.sort(now), np.sort(first))
        )
        return now.copy() if shuffled else None
    if len(now) != len(first) or all(map(operator.is_, now, first)):
        return None
    places = {id(item): index for index, item in enumerate(first)}
    order = np.array([places.get(id(item), -1) for item in now])
    return order if order.min() >= 0 else None
