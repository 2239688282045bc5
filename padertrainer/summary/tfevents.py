"""Reading event files."""

import os
from collections.abc import Iterator
from typing import Any

from padertrainer._checks import one_of
from padertrainer._event_files import read_events

__all__ = ['load_events_as_dict']


def _to_dict(value: Any) -> Any:
    if hasattr(value, 'ListFields'):
        return {field.name: _to_dict(item) for field, item in value.ListFields()}
    return value if isinstance(value, (str, bytes, int, float)) else [_to_dict(x) for x in value]


def load_events_as_dict(path: str | os.PathLike[str], backend: str = 'tbX') -> Iterator[Any]:
    """Yield each event of a file as a nested dict. Both backends use the same reader."""
    one_of('backend', backend, ('tbX', 'tf'))
    return (_to_dict(event) for event in read_events(path))
