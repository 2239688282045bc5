"""Messages and progress bars: from rank 0 only, and no bar in a log file."""

import contextlib
import contextvars
import sys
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


def say(message: str) -> None:
    if _ranks.rank() == 0 and not _silent.get():
        from tqdm import tqdm

        tqdm.write(message)  # above a bar, if there is one
        sys.stdout.flush()


def bar(iterable: Iterable[Any] | None = None, *, show: bool = True, **options: Any) -> Any:
    from tqdm.auto import tqdm

    quiet = None if show and _ranks.rank() == 0 else True  # None: unless on a terminal
    return tqdm(iterable, disable=quiet, dynamic_ncols=True, **options)
