"""Messages and progress bars: from rank 0 only, and no bar in a log file."""

import contextlib
import contextvars
import functools
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from padertrainer import _ranks, _streams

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
    """Return a tqdm class with a lock for threads only.

    tqdm's default lock is shared with forked processes, and is never released if one of them is
    killed while printing.
    """
    from tqdm.auto import tqdm

    return type('Bar', (tqdm,), {'_lock': threading.RLock(), 'monitor_interval': 0})


def say(message: str) -> None:
    if _ranks.rank() == 0 and not _silent.get() and sys.stdout is not None:
        with _streams.forgiving():
            _tqdm().write(message)  # This prints above any progress bar.
            sys.stdout.flush()


def bar(iterable: Iterable[Any] | None = None, *, show: bool = True, **options: Any) -> Any:
    """Return a bar that shows on rank 0, and only on a terminal."""
    try:
        show = show and _ranks.rank() == 0 and sys.stderr.isatty()
    except (AttributeError, ValueError):  # stderr is None or closed.
        show = False
    return _tqdm()(iterable, disable=not show, dynamic_ncols=True, **options)
