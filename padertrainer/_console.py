"""Messages and progress bars: from rank 0 only, and no bar in a log file."""

import contextlib
import contextvars
import functools
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from padertrainer import _ranks

_silent = contextvars.ContextVar('silent', default=False)


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    token = _silent.set(True)
    try:
        yield
    finally:
        _silent.reset(token)


@functools.cache
def _tqdm() -> Any:
    """tqdm's own lock spans forked processes, and stays taken if one is killed while printing."""
    from tqdm.auto import tqdm

    return type('Bar', (tqdm,), {'_lock': threading.RLock(), 'monitor_interval': 0})


def say(message: str) -> None:
    if _ranks.rank() == 0 and not _silent.get():
        _tqdm().write(message)  # above a bar, if there is one
        sys.stdout.flush()


def bar(iterable: Iterable[Any] | None = None, *, show: bool = True, **options: Any) -> Any:
    quiet = None if show and _ranks.rank() == 0 else True  # None: unless on a terminal
    return _tqdm()(iterable, disable=quiet, dynamic_ncols=True, **options)
