"""Finding the objects that a source is made of, by following its attributes and functions.

This search finds the state of datasets that have no `state_dict` and `load_state_dict`. It can miss
state, so `probes` checks the result.
"""

import collections
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import torch
from torch.utils.data import DataLoader

from padertrainer import _random
from padertrainer._types import Dataset, UserValue
from padertrainer.data.module import DataModule


class Part(list[UserValue]):
    """What `shard` returns for a list. Its type says that it must not be divided again."""


#: The sources that hold their batches, and have no other state.
LISTS = (list, tuple, Part)
_Children = Iterator[tuple[str, UserValue]]
_OPAQUE = (
    str, bytes, int, float, type(None), type, types.ModuleType, np.ndarray, np.generic,
    torch.Tensor,
)  # fmt: skip
_LIBRARIES = ('torch', 'lazy_dataset', 'numpy', 'padertrainer')
#: Their objects are searched, but not their classes and functions, which lead far from the data.
_OTHER_LIBRARIES = (
    'datasets', 'lhotse', 'webdataset', 'torchdata', 'torchaudio', 'torchvision', 'transformers',
    'tokenizers', 'padertorch', 'paderbox', 'librosa', 'soundfile', 'scipy', 'sklearn', 'pandas',
    'pyarrow', 'h5py', 'PIL', 'matplotlib', 'omegaconf', 'sacred', 'tqdm', '_pytest',
)  # fmt: skip
# A longer container is assumed to hold items, and is not searched unless its first item is a
# dataset, a function or a generator.
_SHORT_CONTAINER = 32
_MOST_OBJECTS = 50_000


def has(value: object, name: str) -> bool:
    """Like `hasattr`, but also for attribute dicts, whose `__getattr__` raises KeyError."""
    try:
        return hasattr(value, name)
    except KeyError:
        return False


def attributes_of(value: object) -> dict[str, UserValue]:
    return value.__dict__ if has(value, '__dict__') else {}


def has_state(source: object) -> bool:
    """Return whether `source` has `state_dict` and `load_state_dict` for its data.

    A StatefulDataLoader does not count, because its state is valid only within one pass. Nor does
    a lhotse sampler: its state lacks that of its cuts, and miscounts the batches after a filter.
    """
    pair = has(source, 'state_dict') and has(source, 'load_state_dict')
    if pair and is_lhotse(source, 'CutSampler'):  # A subclass may have a state of its own.
        return not inspect.getattr_static(source, 'state_dict').__module__.startswith('lhotse')
    return pair and not isinstance(source, (type, torch.nn.Module, DataLoader))


def is_lhotse(part: object, name: str) -> bool:
    return any(k.__name__ == name and k.__module__.startswith('lhotse') for k in type(part).__mro__)


def is_data(part: object) -> bool:
    """Whether `part` can be a dataset, a sampler or a transform."""
    return callable(part) or has(part, '__iter__') or has(part, '__getitem__')


def is_sampler(path: str) -> bool:
    return path.endswith('sampler')


def is_hub_data(part: object) -> bool:
    """Return whether `part` is a Hugging Face dataset, whose order depends only on `set_epoch`."""
    kinds = type(part).__mro__
    return any(
        k.__module__ in ('datasets.iterable_dataset', 'datasets.arrow_dataset') for k in kinds
    )


def _is_machinery(item: object) -> bool:
    if isinstance(item, (*_OPAQUE, list, tuple, Mapping)):
        return False
    return is_data(item) or _random.is_generator(item)


def _items(container: UserValue, all_lengths: bool) -> _Children:
    # Pass over the methods of a subclass: its `__iter__` may shuffle, or load files.
    kind = list if isinstance(container, list) else tuple
    is_dict = isinstance(container, dict)
    items = iter(dict.items(container)) if is_dict else enumerate(kind.__iter__(container))
    if (first := next(items, None)) is None:
        return
    if len(container) <= _SHORT_CONTAINER or (all_lengths and _is_machinery(first[1])):
        yield from ((str(key), item) for key, item in (first, *items))


def _attributes(value: object) -> _Children:
    # Skip what each pass creates anew: a DataLoader's iterator, and the order of a lhotse sampler.
    skipped = ['_iterator', '_shuffled_items'] + ['rng'] * is_lhotse(value, 'CutSampler')
    yield from ((k, v) for k, v in list(attributes_of(value).items()) if k not in skipped)


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> tuple[str, ...]:
    """Return the global and attribute names in `code`, its comprehensions and its lambdas."""
    inner = [names_in(c) for c in code.co_consts if isinstance(c, types.CodeType)]
    return tuple(dict.fromkeys(code.co_names + sum(inner, ())))


@functools.lru_cache(maxsize=4096)
def is_users_module(module_name: str) -> bool:
    """Where a module is installed must not matter, so the libraries are known by name."""
    top = module_name.partition('.')[0]
    return not (top in (*_LIBRARIES, *_OTHER_LIBRARIES) or top in sys.stdlib_module_names)


def is_users(part: object) -> bool:
    """Return whether `part` has attributes, and its class comes from the user's own code."""
    return has(part, '__dict__') and is_users_module(type(part).__module__)


def _used_by(function: types.FunctionType, thorough: bool) -> _Children:
    yield 'defaults', function.__defaults__
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # The closure's variable has no value yet.
            continue
    names = names_in(function.__code__) if thorough else function.__code__.co_names
    for name in names:
        other = function.__globals__.get(name)
        home = str(getattr(other if callable(other) else type(other), '__module__', None))
        is_neighbour = home == function.__module__ and not home.startswith(_LIBRARIES)
        if is_neighbour or _random.is_generator(other):
            yield name, other
        elif thorough and isinstance(other, types.ModuleType) and is_users_module(other.__name__):
            yield from ((f'{name}.{key}', vars(other)[key]) for key in names if key in vars(other))
        elif thorough and inspect.isfunction(other) and is_users_module(home):
            yield name, other


def children(value: UserValue, thorough: bool) -> _Children:
    if isinstance(value, (list, tuple, dict)):
        yield from _items(value, thorough)
    elif isinstance(value, functools.partial):
        yield from [('func', value.func), ('args', value.args), ('keywords', value.keywords)]
    elif isinstance(value, types.MethodType):
        yield from [('self', value.__self__), ('func', value.__func__)]
    elif isinstance(value, types.FunctionType):
        yield from _used_by(value, thorough)
    elif has(value, '__dict__'):
        yield from _attributes(value)
        for name in ('__iter__', '__getitem__', '__call__'):
            yield name, getattr(type(value), name, None)
        for kind in type(value).__mro__ if thorough else ():
            if is_users_module(kind.__module__) and not isinstance(
                value, (DataModule, torch.nn.Module)
            ):
                for name, member in vars(kind).items():
                    if not name.startswith('__') and name not in vars(value):
                        yield name, getattr(member, '__func__', member)
            elif is_users_module(kind.__module__) and 'forward' in vars(kind):
                yield 'forward', vars(kind)['forward']


def walk(
    source: Dataset, inside: Callable[[str, UserValue], _Children], most: int = _MOST_OBJECTS
) -> dict[str, UserValue]:
    found: dict[str, UserValue] = {}
    seen = set()
    queue = collections.deque([('source', source)])
    while queue and len(found) < most:
        path, value = queue.popleft()
        if isinstance(value, _OPAQUE) or id(value) in seen:
            continue
        # Skip trainers and hooks, because the checkpoint holds their state elsewhere.
        if has(value, 'register_hook') or has(value, 'pre_step'):
            continue
        seen.add(id(value))
        found[path] = value
        if not _random.is_generator(value):
            queue.extend((f'{path}.{name}', child) for name, child in inside(path, value))
    return found


def reachable(source: Dataset) -> dict[str, UserValue]:
    """Return the objects that `source` is made of, by their path.

    The search does not enter a dataset with `state_dict` and `load_state_dict`, because these
    methods must cover everything inside it.
    """

    def inside(path: str, value: UserValue) -> _Children:
        is_closed = is_hub_data(value) or (has_state(value) and is_data(value))
        return iter(()) if is_closed else children(value, thorough=True)

    return {} if type(source) in LISTS else walk(source, inside)


def with_set_epoch(source: Dataset) -> dict[str, UserValue]:
    """Return the outermost parts that have `set_epoch(epoch)`, by their path.

    Of the objects that are reached through a function, only samplers are returned. A function may
    refer to anything, even to the validation data.
    """

    def has_it(part: UserValue) -> bool:
        if not has(part, 'set_epoch'):
            return False
        try:
            inspect.signature(part.set_epoch).bind(0)
        except (TypeError, ValueError):
            return False
        return True

    def held(path: str, value: UserValue) -> _Children:
        if has_it(value) or inspect.isroutine(value) or isinstance(value, DataModule):
            return iter(())
        return _items(value, True) if isinstance(value, (list, tuple, dict)) else _attributes(value)

    def used(path: str, value: UserValue) -> _Children:
        return iter(()) if has_it(value) else children(value, thorough=False)

    if type(source) in LISTS:
        return {}
    samplers = [entry for entry in walk(source, used, 2000).items() if is_sampler(entry[0])]
    entries = [*walk(source, held).items(), *samplers]
    return dict({id(part): (path, part) for path, part in entries if has_it(part)}.values())
