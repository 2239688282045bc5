"""Messages and progress bars: from rank 0 only, and no bar in a log file."""

import contextlib
import contextvars
import functools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from padertrainer import _ranks, _secrets, _streams

_silent = contextvars.ContextVar('silent', default=False)
_log: contextvars.ContextVar[Callable[[str], None] | None] = contextvars.ContextVar(
    'log', default=None
)


@contextlib.contextmanager
def copied_to(log: Callable[[str], None]) -> Iterator[None]:
    token = _log.set(log)
    try:
        yield
    finally:
        _log.reset(token)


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
    from tqdm import tqdm  # a notebook's widget would need ipywidgets, and is lost on reopening

    return type('Bar', (tqdm,), {'_lock': threading.RLock(), 'monitor_interval': 0})


def log(message: str) -> None:
    """Write to the log of the present run, from any rank, without printing."""
    if write := _log.get():
        write(message)


def say(message: str) -> None:
    if _ranks.rank() != 0:
        return
    log(message)
    if not _silent.get() and sys.stdout is not None:
        with _streams.forgiving():
            _tqdm().write(_secrets.masked_text(message))  # This prints above any progress bar.
            sys.stdout.flush()


def bar(iterable: Iterable[Any] | None = None, *, show: bool = True, **options: Any) -> Any:
    """Return a bar that shows on rank 0, and only on a terminal or in a notebook."""
    is_notebook = hasattr(sys.stdout, 'pub_thread')  # as ipykernel's streams have
    try:
        show = show and _ranks.rank() == 0 and (is_notebook or sys.stderr.isatty())
    except (AttributeError, ValueError):  # stderr is None or closed.
        show = False
    # A notebook can redraw only the last line of a stream. On stderr or on a second line, each
    # message and each validation would leave a stale bar behind.
    place = {'file': sys.stdout, 'position': 0, 'ncols': 100} if is_notebook else {}
    return _tqdm()(iterable, disable=not show, dynamic_ncols=not place, **place, **options)
