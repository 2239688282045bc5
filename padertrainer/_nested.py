"""Walking nested batches without changing their types."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


def map_nested(function: Callable[[Any], Any], value: Any) -> Any:
    """Rebuild mappings, lists, tuples and dataclasses with `function` applied to each leaf."""
    kind = type(value)
    if kind is Tensor:
        return function(value)
    if kind is dict:
        return {key: map_nested(function, item) for key, item in value.items()}
    if kind is list or kind is tuple:
        return kind([map_nested(function, item) for item in value])
    # Keep a PackedSequence whole, because its `batch_sizes` must stay on the CPU.
    if isinstance(value, PackedSequence):
        return function(value)
    if isinstance(value, (list, tuple)):
        items = [map_nested(function, item) for item in value]
        return kind(*items) if hasattr(value, '_fields') else kind(items)
    if isinstance(value, Mapping):
        mapped = {key: map_nested(function, item) for key, item in value.items()}
        if not isinstance(value, dict):
            try:
                return kind(mapped)
            except TypeError:
                return mapped
        result = copy.copy(value)  # A copy keeps a defaultdict's factory.
        for key, item in mapped.items():
            result[key] = item
        return result
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        instance = copy.copy(value)
        for field in dataclasses.fields(value):
            if hasattr(value, field.name):
                item = map_nested(function, getattr(value, field.name))
                # This works for frozen dataclasses too.
                object.__setattr__(instance, field.name, item)
        return instance
    return function(value)


def leaves(value: Any, path: str = '') -> Iterator[tuple[str, Any]]:
    """Yield each leaf with the Python expression that reaches it from `path`."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from leaves(item, f'{path}[{key!r}]')
    elif isinstance(value, (list, tuple)):
        for index, item in enumerate(value):
            yield from leaves(item, f'{path}[{index}]')
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            yield from leaves(getattr(value, field.name, None), f'{path}.{field.name}')
    else:
        yield path, value


def with_tuples(value: Any) -> Any:
    """Turn nested lists into tuples, as a setting has them before it is written as JSON."""
    return tuple(map(with_tuples, value)) if isinstance(value, list) else value


def detach(value: Any) -> Any:
    """Return `value` with its tensors detached, or `value` itself if none requires grad."""
    if any(isinstance(leaf, Tensor) and leaf.requires_grad for _, leaf in leaves(value)):
        return map_nested(_detached, value)
    return value


def _detached(leaf: Any) -> Any:
    if isinstance(leaf, PackedSequence):
        return leaf._replace(data=leaf.data.detach())
    return leaf.detach() if isinstance(leaf, Tensor) else leaf
