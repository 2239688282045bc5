"""Converting between callables and their dotted paths."""

import builtins
import functools
import importlib
import inspect
import re
import sys
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from padertrainer._checks import plain, suggestion

# Paths to padertorch's trainer, hooks and optimizers are redirected to padertrainer. Paths to its
# layers and losses are not.
_REPLACED = re.compile(r'padertorch(?=\.(train|trainer|optimizer|Trainer)(\.|$))')
_local: 'weakref.WeakValueDictionary[str, Any]' = weakref.WeakValueDictionary()


def resolve_main_python_path() -> str:
    """Return the name under which the running script can be imported, or '__main__'."""
    main = sys.modules['__main__']
    if getattr(main, '__spec__', None) is not None:
        return main.__spec__.name  # type: ignore[union-attr]
    return _name_in_package(main) or '__main__'


def _name_in_package(module: Any) -> str | None:
    """Return the dotted name that the place of the module's file implies, if it is in a package."""
    file = Path(getattr(module, '__file__', None) or '/__main__').absolute()
    names = [file.stem]
    for folder in file.parents:
        if not (folder / '__init__.py').is_file():
            break
        names.insert(0, folder.name)
    return '.'.join(names).removesuffix('.__init__') if len(names) > 1 else None


def _longest_module(parts: list[str]) -> tuple[Any, list[str]]:
    for cut in range(len(parts) - 1, 0, -1):
        name = '.'.join(parts[:cut])
        if name == resolve_main_python_path():  # Importing the running script would run it again.
            return sys.modules['__main__'], parts[cut:]
        try:
            return importlib.import_module(name), parts[cut:]
        except ModuleNotFoundError as error:
            if not f'{name}.'.startswith(f'{error.name}.'):
                raise  # The module exists, but one of its own imports is missing.
    main = sys.modules['__main__']
    return main if hasattr(main, parts[0]) else builtins, parts


def import_class(name: Any) -> Any:
    """Return the callable that the dotted path `name` names; a callable is returned as it is."""
    if callable(name):
        return name
    if not isinstance(name, str) or not all(name.split('.')):
        raise TypeError(f'The factory {name!r} is not valid. Give a callable or its dotted path.')
    if name in _local:
        return _local[name]
    if _REPLACED.match(name):
        name = name.replace('padertorch', 'padertrainer', 1)
    found, attributes = _longest_module(name.split('.'))
    for attribute in attributes:
        if not hasattr(found, attribute):
            if found is builtins:
                raise ImportError(
                    f'Cannot import {name!r}. Install its package; or, if it was defined '
                    'in the training script, import it into the script that runs now.'
                )
            hint = suggestion(attribute, dir(found), list_all=False)
            raise ImportError(f'Cannot import {name!r}: there is no {attribute!r}. {hint}')
        found = getattr(found, attribute)
    return found


def class_to_str(cls: Any, fix_module: bool = False) -> str:
    """Return the dotted path of a class, function or class method.

    With `fix_module`, a module that was imported without its package is named within it.
    """
    cls = import_class(cls)
    if not hasattr(cls, '__qualname__'):
        raise TypeError(f'{cls!r} has no dotted path. Give a class or a function.')
    owner = getattr(cls, '__self__', None)
    if inspect.isclass(owner):
        return f'{class_to_str(owner, fix_module)}.{cls.__name__}'
    module = resolve_main_python_path() if cls.__module__ == '__main__' else cls.__module__
    if fix_module and '.' not in module:
        module = _name_in_package(sys.modules.get(module)) or module
    name = cls.__name__ if inspect.isbuiltin(cls) else cls.__qualname__
    path = name if module in ('__main__', 'builtins') else f'{module}.{name}'
    # A class that is defined in a function cannot be imported. Remember it, so that `import_class`
    # finds it in this process.
    if '<locals>' in path and inspect.isclass(cls):
        _local[path] = cls
    return path


def special_key(config: Mapping[str, Any]) -> str | None:
    return next((key for key in ('factory', 'partial') if key in config), None)


@functools.lru_cache(maxsize=1024)
def parameters(factory: Any) -> tuple[dict[str, inspect.Parameter], bool]:
    """Return the parameters that a config can name, and whether others are taken too."""
    try:
        every = inspect.signature(factory).parameters
    except ValueError:  # Callables that are written in C may have no signature.
        return {}, True
    named = {n: p for n, p in every.items() if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    return named, any(p.kind is p.VAR_KEYWORD for p in every.values())


def check_arguments(factory: Any, keys: Any, path: str, complete: bool) -> None:
    """Raise for keys that `factory` does not take and, if `complete`, for missing ones."""
    named, open_ended = parameters(factory)
    name = getattr(factory, '__qualname__', factory)
    for key in keys:
        if key not in named and not open_ended:
            raise TypeError(f'{path}.{key} is not an argument of {name}. {suggestion(key, named)}')
    missing = [n for n, p in named.items() if p.default is p.empty and n not in keys]
    if complete and missing:
        raise TypeError(f'{path} lacks {missing}, which {name} needs. Add them to the config.')


def recursive_class_to_str(config: Any, sort: bool = False) -> Any:
    """Return `config` with dotted paths for its factories, and strings for its paths.

    With `sort`, the top-level keys follow the signature of the factory.
    """
    config = plain(config)
    if isinstance(config, Mapping):
        special = special_key(config)
        keys = list(config)
        if sort and special:
            first = [special, *parameters(import_class(config[special]))[0]]
            keys = [key for key in dict.fromkeys(first + keys) if key in config]
        return {
            key: class_to_str(config[key])
            if key == special
            else recursive_class_to_str(config[key])
            for key in keys
        }
    if isinstance(config, (list, tuple)):
        return (list if isinstance(config, list) else tuple)(map(recursive_class_to_str, config))
    return str(config) if isinstance(config, Path) else config
