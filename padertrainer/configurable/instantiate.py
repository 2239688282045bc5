"""Building the objects that a config describes."""

import contextlib
import dataclasses
import functools
import inspect
import sys
from collections.abc import Mapping
from typing import Any

import torch

from padertrainer._checks import plain
from padertrainer.configurable.dogmatic import DogmaticConfig
from padertrainer.configurable.paths import check_arguments, import_class, parameters, special_key


def config_to_instance(config: Any, strict: bool = False) -> Any:
    """Call each `factory` and bind each `partial` in `config`, the innermost first.

    With `strict` the config must also give the arguments that have defaults.
    """
    return _build(config.to_dict() if isinstance(config, DogmaticConfig) else config, strict)


def _build(config: Any, strict: bool, path: str = 'config') -> Any:
    config = plain(config)
    if isinstance(config, (list, tuple)):
        items = [_build(item, strict, f'{path}[{i}]') for i, item in enumerate(config)]
        return items if isinstance(config, list) else tuple(items)
    if not isinstance(config, Mapping):
        return config
    special = special_key(config)
    keys = [key for key in config if key != special]
    if special is not None:
        factory = import_class(config[special])
        check_arguments(factory, keys, path, complete=special == 'factory')
        if strict and (missing := [name for name in parameters(factory)[0] if name not in keys]):
            raise TypeError(f'{path} lacks {missing}. Add them, or pass strict=False.')
    arguments = {key: _build(config[key], strict, f'{path}.{key}') for key in keys}
    if special is None:
        return arguments
    if special == 'partial':
        return functools.partial(factory, **arguments) if arguments else factory
    instance = factory(**arguments)
    # Do not overwrite a `config` attribute that the object has set itself.
    if getattr(instance, 'config', None) is None:
        with contextlib.suppress(AttributeError):
            instance.config = config
    return instance


def refuse_foreign_code(config: Any, path: str = 'config') -> None:
    """Raise unless `config` names only Modules, Configurables and dataclasses."""
    if isinstance(config, (list, tuple)):
        config = dict(enumerate(config))
    if not isinstance(config, Mapping):
        return
    if special := special_key(config):
        name = config[special]
        parts = name.split('.') if isinstance(name, str) else ['']
        # Importing a module runs its code. Refuse the standard library and `__main__` modules
        # without importing them, because some of these are programs.
        importable = len(parts) == 1 or not (
            parts[0] in sys.stdlib_module_names or '__main__' in parts[1:]
        )
        if not (importable and _is_buildable(import_class(name))):
            raise ValueError(
                f'{path} would call {name!r}, which is no Module, Configurable or dataclass. '
                'If you trust the checkpoint, pass trusted=True.'
            )
    for key, value in config.items():
        refuse_foreign_code(value, f'{path}.{key}')


def _is_buildable(factory: Any) -> bool:
    if factory in (list, dict, tuple):  # These are the usual default factories of dataclass fields.
        return True
    return inspect.isclass(factory) and (
        issubclass(factory, torch.nn.Module)
        or dataclasses.is_dataclass(factory)
        or hasattr(factory, 'finalize_dogmatic_config')
    )
