"""Telling users where padertorch's layers and losses are, however they ask for them."""

import sys
from typing import Any

_IN_PADERTORCH = ('ops', 'modules', 'contrib', 'data.segment')


def remedy(name: str) -> str:
    return f'{name} does not exist. Import layers, losses and segmenters from padertorch.'


class _Finder:
    """Last in line, so it is asked only for modules that nobody has found."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> None:
        package, _, rest = name.partition('.')
        if package == 'padertrainer' and rest in _IN_PADERTORCH:
            raise ImportError(remedy(name), name=name)


def install() -> None:
    sys.meta_path.append(_Finder)
