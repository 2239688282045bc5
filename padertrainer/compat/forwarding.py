"""Forwarding the names of padertorch's layers and losses to an installed padertorch."""

import difflib
import importlib
import importlib.abc
import importlib.machinery
import sys
from types import ModuleType

from padertrainer._checks import suggestion
from padertrainer._types import Untyped

_PACKAGES = ('ops', 'modules', 'contrib', 'testing', 'data.segment')


def _is_forwarded(module: str) -> bool:
    return f'{module}.'.startswith(tuple(f'padertrainer.{name}.' for name in _PACKAGES))


def _original(module: str, wanted: str) -> ModuleType:
    try:
        importlib.import_module('padertorch')
    except ImportError as error:
        raise ImportError(
            f'{wanted} is not part of padertrainer. Layers, losses and segmenters come from '
            f'padertorch, which cannot be imported: {error}.',
            name=wanted,
        ) from error
    return importlib.import_module(module.replace('padertrainer', 'padertorch', 1))


def attribute(module: str, name: str) -> Untyped:
    """The `__getattr__` of `module`: return padertorch's `name`, or raise with the nearest one."""
    wanted = f'{module}.{name}'
    names = [known for known in vars(sys.modules[module]) if not known.startswith('_')]
    # Do not import padertorch for a private name or a likely typo. Tools probe for many names, and
    # the import takes seconds.
    is_typo = name.startswith('_') or difflib.get_close_matches(name, names, cutoff=0.85)
    try:
        if _is_forwarded(wanted):
            return _original(wanted, wanted)
        if not is_typo:
            theirs = vars(_original(module, wanted))
            if name in theirs and not name.endswith('Trainer'):
                return theirs[name]
            names += [known for known in theirs if not known.endswith('Trainer')]
    except ImportError as error:
        raise AttributeError(f'{error} {suggestion(name, names, list_all=False)}') from error
    raise AttributeError(f'{wanted} does not exist. {suggestion(name, names, list_all=False)}')


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Imports a forwarded module as padertorch's own. A second copy would have other classes."""

    def find_spec(
        self, name: str, path: object = None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        return importlib.machinery.ModuleSpec(name, self) if _is_forwarded(name) else None

    def exec_module(self, module: ModuleType) -> None:
        try:
            sys.modules[module.__name__] = _original(module.__name__, module.__name__)
        except ModuleNotFoundError as error:
            if module.__name__.replace('padertrainer', 'padertorch', 1) == error.name:
                error.name = module.__name__  # importers check which module is the missing one
            raise


def install() -> None:
    sys.meta_path.insert(0, _Finder())
