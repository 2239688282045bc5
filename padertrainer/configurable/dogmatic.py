"""A config in layers: the user's values, then each enclosing factory's defaults, then its own.

Nothing is cached. A nested config computes its defaults whenever it is read, so they always reflect
the current values in the layers that take precedence.
"""

import dataclasses
import functools
import inspect
from collections.abc import Iterator, Mapping, MutableMapping
from pathlib import Path
from typing import Any

import numpy as np

from padertrainer._checks import plain
from padertrainer.configurable.paths import (
    check_arguments,
    class_to_str,
    import_class,
    parameters,
    special_key,
)


def normalized(value: Any) -> Any:
    """Return a copy of plain dicts and lists in which the factories are imported."""
    value = plain(value)
    if isinstance(value, Mapping):
        result = {key: normalized(item) for key, item in value.items()}
        # sacred keeps the values from the command line in `fixed`, apart from the dict's items.
        if type(value).__name__ == 'DogmaticDict':
            result = merged(normalized(value.fallback), result)  # type: ignore[attr-defined]
            result = merged(result, normalized(value.fixed))  # type: ignore[attr-defined]
        if special := special_key(result):
            result[special] = import_class(result[special])
        return result
    if isinstance(value, (list, tuple)):
        return [normalized(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def merged(base: Any, updates: Any) -> Any:
    if not (isinstance(base, Mapping) and isinstance(updates, Mapping)):
        return updates
    return {**base, **{key: merged(base.get(key), value) for key, value in updates.items()}}


def _defaults(factory: Any) -> dict[str, Any]:
    named = parameters(factory)[0]
    defaults = {name: p.default for name, p in named.items() if p.default is not p.empty}
    for name, value in defaults.items():
        if inspect.isclass(value) or inspect.isroutine(value):
            defaults[name] = {'partial': value}
    if dataclasses.is_dataclass(factory):
        for field in dataclasses.fields(factory):
            make = field.default_factory
            if field.name in named and make is not dataclasses.MISSING:
                if isinstance(make, functools.partial) and not make.args:
                    defaults[field.name] = {'factory': make.func, **make.keywords}
                elif getattr(make, '__name__', '<lambda>') == '<lambda>':
                    # A lambda has no dotted path, so store its result.
                    defaults[field.name] = make()
                else:
                    defaults[field.name] = {'factory': make}
    return defaults


def dataclass_to_config(
    cls: Any, depth: int = 0, force_valid_config: bool = True
) -> dict[str, Any]:
    """Return the config of the dataclass `cls` with its fields' defaults, nested ones too.

    Factories stay objects. With `force_valid_config`, a field without a default is an error.
    `depth` is accepted for padertorch's sake.
    """
    if not (dataclasses.is_dataclass(cls) and inspect.isclass(cls)):
        raise TypeError(f'cls={cls!r} is no dataclass. Give the class, not an instance.')
    return _with_defaults({'factory': cls}, force_valid_config)


def _with_defaults(given: dict[str, Any], complete: bool) -> dict[str, Any]:
    cls: Any = given.get('factory')
    if not hasattr(cls, '__dataclass_fields__'):
        return given
    config = {'factory': cls, **_defaults(cls)}
    for field in dataclasses.fields(cls):
        if type(config.get(field.name)) is dict and field.name not in given:
            config[field.name] = _with_defaults(config[field.name], complete)
    config.update(given)
    if complete and (missing := [name for name in parameters(cls)[0] if name not in config]):
        raise RuntimeError(
            f'The fields {missing} of {cls} have no default. Give them one, or pass '
            'force_valid_config=False.'
        )
    return config


class DogmaticConfig(MutableMapping[str, Any], dict[str, Any]):  # type: ignore[misc, metaclass]
    """The argument of `finalize_dogmatic_config`. An assignment only sets a default.

    It subclasses dict and has `copy` only so that padertorch's `from_config` accepts it.
    """

    def __init__(
        self, layers: list[dict[str, Any]], path: str, target: int = 0, filled: bool = False
    ) -> None:
        self._layers = layers  # Earlier layers take precedence.
        self._path = path
        self._target = target  # The index of the layer that assignments go to.
        self._filled = filled

    def defaults_being_set(self) -> dict[str, Any]:
        return self._layers[self._target]

    def _special(self) -> tuple[str | None, Any]:
        for layer in self._layers:
            if special := special_key(layer):
                return special, layer[special]
        return None, None

    def _with_defaults(self) -> list[dict[str, Any]]:
        special, factory = self._special()
        if self._filled or special is None:
            return self._layers
        named, open_ended = parameters(factory)
        layers = list(self._layers)
        for index, layer in enumerate(layers):
            if (key := special_key(layer)) and (key, layer[key]) != (special, factory):
                # This layer's factory was replaced by another. Keep only those of its defaults that
                # the new factory accepts.
                layers[index] = {
                    k: v for k, v in layer.items() if k != key and (open_ended or k in named)
                }
        keys = [key for layer in layers for key in layer if key != special]
        check_arguments(factory, keys, self._path, complete=False)
        layers.append(normalized(_defaults(factory)))
        if hasattr(factory, 'finalize_dogmatic_config'):
            if inspect.isfunction(factory.finalize_dogmatic_config) and 'self' in (
                inspect.signature(factory.finalize_dogmatic_config).parameters
            ):
                raise TypeError(f'Make {factory.__name__}.finalize_dogmatic_config a classmethod.')
            own = type(self)(layers, self._path, len(layers) - 1, filled=True)
            factory.finalize_dogmatic_config(own)
        return layers

    def _child(self, layers: list[dict[str, Any]], key: str) -> Any:
        values = [layer[key] for layer in layers if key in layer]
        if not values:
            raise KeyError(key)
        if not isinstance(values[0], dict):
            return values[0]
        inner: list[Any] = [
            layer[key] if isinstance(layer.get(key), dict) else {} for layer in layers
        ]
        return type(self)(inner, f'{self._path}.{key}', self._target)

    def __getitem__(self, key: str) -> Any:
        special, factory = self._special()
        if key == special:
            return factory
        child = self._child(self._with_defaults(), key)
        # Link the child's layer into ours, so that assignments to the child are kept.
        if isinstance(child, DogmaticConfig):
            self._layers[self._target][key] = child.defaults_being_set()
        return child

    def __setitem__(self, key: str, value: Any) -> None:
        value = normalized(value)
        is_special = key in ('factory', 'partial')
        self._layers[self._target][key] = import_class(value) if is_special else value

    def __delitem__(self, key: str) -> None:
        self._layers[self._target].pop(key, None)

    def __contains__(self, key: Any) -> bool:
        return any(key in layer for layer in self._with_defaults())

    def _keys(self, layers: list[dict[str, Any]]) -> list[str]:
        return list(dict.fromkeys(key for layer in reversed(layers) for key in layer))

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys(self._with_defaults()))

    def __len__(self) -> int:
        return len(self._keys(self._with_defaults()))

    def __repr__(self) -> str:
        return f'{type(self).__name__}({self._layers})'

    def to_dict(self) -> dict[str, Any]:
        """Return the finished config, which JSON can hold."""
        layers = self._with_defaults()
        keys = self._keys(layers)
        result: dict[str, Any] = {}
        special, factory = self._special()
        if special is not None:
            result[special] = class_to_str(factory)
            keys.remove(special)
            check_arguments(factory, keys, self._path, complete=special == 'factory')
            keys = [key for key in dict.fromkeys([*parameters(factory)[0], *keys]) if key in keys]
        for key in keys:
            result[key] = _finished(self._child(layers, key), f'{self._path}.{key}')
        return result

    copy = __copy__ = to_dict


def _finished(value: Any, path: str) -> Any:
    if type(value) is dict:
        value = DogmaticConfig([value], path)
    if isinstance(value, DogmaticConfig):
        return value.to_dict()
    if isinstance(value, list):
        return [_finished(item, f'{path}[{index}]') for index, item in enumerate(value)]
    if not isinstance(value, (str, int, float, type(None), np.ndarray, np.generic)):
        raise ValueError(
            f'{path} is {value!r}, which a config file cannot hold. '
            "Describe it as {'factory': ...}, or a function as {'partial': ...}."
        )
    return value
