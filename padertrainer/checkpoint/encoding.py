"""Turning state into what `torch.load` opens with `weights_only`, and back.

Tensors, numbers, strings and plain containers stay as they are. Anything else becomes
a dict whose `TAG` entry names its kind. Decoding imports nothing and calls no
constructor that a checkpoint names.
"""

# ruff: noqa: SLF001 (torch keeps the versions of a module's layers in `_metadata`)

import collections
import datetime
import enum
import io
import random
import sys
import types
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch

from padertrainer import _random
from padertrainer._checks import plain

TAG = '__padertrainer__'
_PLAIN = (type(None), bool, int, float, complex, str, torch.dtype, torch.device, torch.Size)
_FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float, str)}


def encode(value: Any, tensor: Callable[[Any], Any] = lambda x: x, path: str = 'state') -> Any:
    """Return a copy of `value` that shares only its tensors, each passed through `tensor`."""
    kind = type(value)
    if kind in _PLAIN and not (kind is int and value.bit_length() > 2000):
        return value
    if kind is bytes and value:
        return value
    if isinstance(value, torch.Tensor):
        return tensor(value.detach())
    if kind in (np.float64, np.int64, np.bool_, np.str_):
        return value.item()
    if kind in (list, tuple):
        return kind([encode(item, tensor, f'{path}[{i}]') for i, item in enumerate(value)])
    if kind in (dict, collections.OrderedDict) and all(type(key) in _PLAIN for key in value):
        result: Any = kind({k: encode(x, tensor, f'{path}[{k!r}]') for k, x in value.items()})
        if hasattr(value, '_metadata'):  # torch keeps the layers' versions here.
            result._metadata = encode(value._metadata)
        return result
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in 'biufc':
        # As bytes in a tensor, because torch cannot pickle every dtype.
        content = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
        shape = None if isinstance(value, np.generic) else value.shape
        return {TAG: 'array', 'value': (content, value.dtype.str, shape)}
    if (converted := plain(value)) is not value:
        return encode(converted, tensor, path)
    name, parts = _describe(value, path)
    return {TAG: name, 'value': encode(parts, tensor, path)}


def _describe(value: Any, path: str) -> tuple[str, Any]:
    kind = type(value)
    where = (kind.__module__, kind.__qualname__)
    if isinstance(value, np.ndarray):
        return 'other array', (value.ravel().tolist(), value.dtype.str, value.shape)
    if _random.is_generator(value) and str(getattr(value, 'device', 'cpu')) == 'cpu':
        for name, make in _GENERATORS.items():
            fresh = make()
            bits = [type(getattr(x, 'bit_generator', None)) for x in (value, fresh)]
            if type(fresh) is kind and bits[0] is bits[1]:
                return 'generator', (name, _random.get_generator_state(value))
    if isinstance(value, PurePath):
        return 'path', str(value)
    if kind in (bytes, bytearray):
        return kind.__name__, value.hex()
    if kind is io.BytesIO and not value.closed:
        return 'BytesIO', (value.getvalue(), value.tell())
    if kind is int:
        return 'int', hex(value)
    if kind in (set, frozenset):
        return kind.__name__, list(value)
    if kind is range:
        return 'range', (value.start, value.stop, value.step)
    if kind is collections.deque:
        return 'deque', (list(value), value.maxlen)
    if kind is collections.defaultdict and value.default_factory in _FACTORIES.values():
        return 'defaultdict', (value.default_factory.__name__, list(value.items()))
    if kind in (dict, collections.OrderedDict, collections.Counter):
        return kind.__name__, list(value.items())
    if kind is datetime.datetime:
        return 'datetime', value.isoformat()
    if kind is datetime.timedelta:
        return 'timedelta', (value.days, value.seconds, value.microseconds)
    if kind is types.SimpleNamespace:
        return 'namespace', vars(value)
    if '<locals>' not in kind.__qualname__:
        if isinstance(value, enum.Enum):
            return 'enum', (where, value.name)
        if isinstance(value, tuple) and hasattr(value, '_fields'):
            return 'namedtuple', (where, list(value))
        if _is_record(kind) and hasattr(value, '__dict__'):
            return 'object', (where, vars(value))
    if isinstance(value, dict):
        return 'dict', list(value.items())
    raise TypeError(
        f'A checkpoint cannot hold {path}, a {kind.__qualname__}. Return tensors, arrays, '
        'numbers, strings, paths and containers of these from state_dict().'
    )


def _is_record(kind: Any) -> bool:
    """Return whether `__dict__` is an instance's whole state, and restoring it runs no code."""
    special = ('__setstate__', '__del__', '__slots__', '__call__')
    return kind.__new__ is object.__new__ and not any(name in dir(kind) for name in special)


class _Missing(ValueError):
    """The checkpoint names a class that has not been imported."""


def _find(where: tuple[str, str], accept: Callable[[Any], bool]) -> Any:
    found: Any = sys.modules.get(where[0])
    for name in where[1].split('.'):
        found = getattr(found, '__dict__', {}).get(name)
    if not (isinstance(found, type) and accept(found)):
        raise _Missing(f'The checkpoint holds a {".".join(where)!r}. Import that class first.')
    return found


def _array(content: Any) -> Any:
    data, dtype, shape = content
    array = np.frombuffer(data.cpu().numpy().tobytes(), dtype).copy()
    return array[0] if shape is None else array.reshape(shape)


def _listed(items: Any) -> list[Any]:
    """Return `items` if it is a list. A range could expand a tiny file to endless items."""
    if type(items) is not list:
        raise TypeError('its items are no list')
    return items


def _pairs(items: Any) -> dict[Any, Any]:
    return {key: value for key, value in _listed(items)}


def _other_array(content: Any) -> Any:
    values, dtype, shape = content
    if max(len(_listed(values)), 1) * np.dtype(dtype).itemsize > 2**28:
        raise ValueError('it would take over 256 MB')
    return np.fromiter(values, dtype=dtype).reshape(shape)


_GENERATORS: dict[str, Callable[[], Any]] = {
    'torch': torch.Generator,
    'numpy': np.random.default_rng,
    'legacy': np.random.RandomState,
    'python': random.Random,
}


def _generator(content: Any) -> Any:
    generator = _GENERATORS[content[0]]()
    _random.set_generator_state(generator, content[1])
    return generator


def _record(content: Any) -> Any:
    instance = object.__new__(_find(content[0], _is_record))
    vars(instance).update(content[1].items())
    return instance


def _bytes_io(content: Any) -> io.BytesIO:
    file = io.BytesIO(content[0])
    file.seek(content[1])
    return file


_DECODERS: dict[str, Callable[[Any], Any]] = {
    'array': _array,
    'other array': _other_array,
    'generator': _generator,
    'path': Path,
    'bytes': bytes.fromhex,
    'bytearray': bytearray.fromhex,
    'BytesIO': _bytes_io,
    'int': lambda x: int(x, 16),
    'set': lambda x: set(_listed(x)),
    'frozenset': lambda x: frozenset(_listed(x)),
    'range': lambda x: range(x[0], x[1], x[2]),
    'deque': lambda x: collections.deque(_listed(x[0]), x[1]),
    'defaultdict': lambda x: collections.defaultdict(_FACTORIES[x[0]], _pairs(x[1])),
    'dict': _pairs,
    'OrderedDict': lambda x: collections.OrderedDict(_pairs(x)),
    'Counter': lambda x: collections.Counter(_pairs(x)),
    'datetime': datetime.datetime.fromisoformat,
    'timedelta': lambda x: datetime.timedelta(x[0], x[1], x[2]),
    'namespace': lambda x: types.SimpleNamespace(**x),
    'enum': lambda x: _find(x[0], lambda kind: issubclass(kind, enum.Enum))[x[1]],
    'namedtuple': lambda x: tuple.__new__(
        _find(x[0], lambda kind: issubclass(kind, tuple)), _listed(x[1])
    ),
    'object': _record,
}


def decode(value: Any) -> Any:
    kind = type(value)
    if kind in (list, tuple):
        return kind([decode(item) for item in value])
    if kind not in (dict, collections.OrderedDict):
        return value
    if TAG in value:
        return _decode_tagged(value)
    result = value.copy()
    result.update({key: decode(item) for key, item in value.items()})
    if hasattr(value, '_metadata'):
        result._metadata = value._metadata
    return result


def _decode_tagged(value: Any) -> Any:
    content = decode(value.get('value'))
    try:
        return _DECODERS[value[TAG]](content)
    except Exception as error:
        if isinstance(error, _Missing):
            raise
        reason = f'{type(error).__name__}: {error}'.splitlines()[0][:100]
        raise ValueError(
            f'The checkpoint holds a malformed {str(value[TAG])[:30]!r}: {reason}'
        ) from None


def storable(value: Any) -> bool:
    try:
        encode(value)
    except (TypeError, RecursionError):
        return False
    return True
