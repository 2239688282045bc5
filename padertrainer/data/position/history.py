"""The state that a dataset carries from one epoch to the next.

The global generators do not fix an epoch's order: a loader may own a generator, a
sampler may count epochs, and lazy_dataset shuffles one permutation again and again.
"""

import copy
import operator
import weakref
from typing import Any

import numpy as np
from torch.utils.data import Subset, TensorDataset

from padertrainer import _random
from padertrainer.checkpoint.encoding import storable
from padertrainer.data.position.digest import digest
from padertrainer.data.position.search import (
    LISTS,
    Part,
    attributes_of,
    has,
    has_state,
    is_data,
    is_hub_data,
    is_lhotse,
    is_sampler,
    reachable,
)

_SAMPLE = 32
#: The names under which libraries count the passes over an iterable.
_COUNTERS = ('epoch', 'num_iters')
#: Each iterable's initial lists and counters. An entry lives as long as its iterable, so that a
#: second `train` on the same dataset still knows the order before any shuffle.
_first_orders: 'weakref.WeakKeyDictionary[Any, dict[str, Any]]' = weakref.WeakKeyDictionary()


class History:
    """Captures and restores the generators, counters and orders inside a source."""

    def __init__(self, source: Any) -> None:
        self.source = source
        self._parts = self.find_parts()
        self._unplaced: set[str] = set()
        # Lists and index arrays by their path, each with a copy of its initial order. Comparing the
        # two reveals a shuffle in place. Only the attributes of iterables are tracked.
        self._orders: dict[str, tuple[Any, Any]] = {}
        if type(source) in (list, Part):  # A hook may shuffle a list of batches in place.
            self._orders['source'] = (source, source.copy())
        self._counters: dict[str, tuple[Any, str, int]] = {}
        for path, part in self._parts.items():
            attributes = attributes_of(part)
            if self.keeps_its_own_state(part):
                continue
            decides = has(part, '__iter__') and bool(attributes)
            first = _first_state(part) if decides else {}
            for name, value in attributes.items():
                if decides and (type(value) is list or _is_index_array(value)):
                    self._orders[f'{path}.{name}'] = (value, first.setdefault(name, value.copy()))
                elif type(value) is int and (is_sampler(path) or name.lstrip('_') in _COUNTERS):
                    self._counters[f'{path}.{name}'] = (part, name, first.setdefault(name, value))

    def find_parts(self) -> dict[str, Any]:
        return reachable(self.source)

    def keeps_its_own_state(self, part: Any) -> bool:
        return is_hub_data(part) or (has_state(part) and is_data(part))

    def parts(self) -> list[Any]:
        return list(self._parts.values())

    def outline(self) -> int:
        """Return a cheap checksum of which items there are, without loading any."""
        source = self.source
        if type(source) in LISTS:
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
        """Return the states of the source's own generators. Cheap enough for every fetch."""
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
            if part is not self.source and has_state(part) and is_data(part)
            if not is_hub_data(part)
        }

    def capture(self) -> dict[str, Any]:
        if self._parts:
            # Search again, because the source may have replaced its generator with a new object.
            self._parts = self.find_parts()
        state = self.generators()
        for path, part in self.stateful_parts().items():
            state[path] = copy.deepcopy(part.state_dict())
        for path, part in self._parts.items():
            attributes = attributes_of(part)
            if (
                attributes.get('freeze')
                and '_frozen' in attributes
                and storable(attributes['_frozen'])
            ):
                state[f'{path}._frozen'] = attributes['_frozen']
            if is_lhotse(part, 'IterableDatasetWrapper') and not part.reset_on_iter:
                # The next pass goes on with an unfinished iterator, which nothing can restore.
                state.update({f'{path}._sampler_iter': None} if attributes['_sampler_iter'] else {})
        for path, (part, name, start) in self._counters.items():
            # Save only integers that changed during the run. The others may be settings, and a
            # resume must not undo the user's change to a setting.
            if getattr(part, name) != start:
                state[path] = getattr(part, name)
        for path, (now, first) in self._orders.items():
            order = _order(now, first, always=path.endswith('._permutation'))
            if order is not None:
                state[path] = order
        return state

    def rewind(self, state: dict[str, Any]) -> None:
        """Restore the result of `capture`, and reset what it left out to the initial values."""
        for part, name, start in self._counters.values():
            setattr(part, name, start)
        for path, (now, first) in self._orders.items():
            if path not in state and _order(now, first, always=False) is not None:
                now[:] = first
        for part in self._parts.values():
            if is_lhotse(part, 'IterableDatasetWrapper'):
                vars(part)['_sampler_iter'] = None
        self.restore(state)

    def restore(self, state: dict[str, Any]) -> None:
        for path, value in state.items():
            part = self._parts.get(path)
            owner, _, name = path.rpartition('.')
            if (path in self._counters or name == '_frozen') and owner in self._parts:
                setattr(self._parts[owner], name, value)
            elif path in self._orders and {*map(len, self._orders[path])} == {len(value)}:
                now, first = self._orders[path]
                now[:] = [first[i] for i in value] if isinstance(now, list) else value
            elif _random.is_generator(part):
                _random.set_generator_state(part, value)
            elif is_hub_data(part):
                continue
            elif part is not None and (has_state(part) or is_lhotse(part, 'CutSampler')):
                part.load_state_dict(copy.deepcopy(value))
            else:
                self._unplaced.add(path)

    def unplaced(self) -> list[str]:
        """Return the paths whose state `restore` had no place for.

        A generator that has appeared since then does not count, because a pass may create its own.
        """
        now = self.find_parts() if self._unplaced else {}
        return sorted(path for path in self._unplaced if not _random.is_generator(now.get(path)))


def _first_state(part: Any) -> dict[str, Any]:
    try:
        return _first_orders.setdefault(part, {})
    except TypeError:  # `part` cannot be hashed or weakly referenced.
        return {}


def _is_index_array(value: Any) -> bool:
    return type(value) is np.ndarray and value.ndim == 1 and value.dtype.kind in 'iu'


def _order(now: Any, first: Any, always: bool) -> np.ndarray | None:
    """Return the order of `now` as an array if it is a shuffled `first`, and else None."""
    if not isinstance(now, list):
        shuffled = always or (
            not np.array_equal(now, first) and np.array_equal(np.sort(now), np.sort(first))
        )
        return now.copy() if shuffled else None
    if len(now) != len(first) or all(map(operator.is_, now, first)):
        return None
    places = {id(item): index for index, item in enumerate(first)}
    order = np.array([places.get(id(item), -1) for item in now])
    return order if order.min() >= 0 else None
