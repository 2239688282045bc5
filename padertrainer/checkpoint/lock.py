"""One job per folder. The lock is held on the folder itself and ends with its process."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

try:
    import fcntl
except ImportError:  # Windows
    fcntl = None  # type: ignore[assignment]

_held: set[int] = set()


def _release_in_child() -> None:
    """A loader's worker that outlives a killed job must not keep the folder locked."""
    while _held:
        os.close(_held.pop())


if fcntl is not None:
    os.register_at_fork(after_in_child=_release_in_child)


@contextlib.contextmanager
def _attempt(folder: Path, exclusive: bool) -> Iterator[bool]:
    """Yield whether somebody else holds the lock. Without locks nobody does."""
    if fcntl is None:
        yield False
        return
    descriptor = os.open(folder, os.O_RDONLY)
    _held.add(descriptor)
    try:
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
            taken = False
        except OSError as error:
            taken = isinstance(error, BlockingIOError)
        yield taken
    finally:
        if descriptor in _held:
            _held.remove(descriptor)
            os.close(descriptor)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    for _ in range(5):  # `is_locked` holds the lock for a moment
        with _attempt(folder, exclusive=True) as taken:
            if not taken:
                yield
                return
        time.sleep(0.05)
    raise RuntimeError(
        f'storage_dir {folder} is in use by another job. Wait for it or choose another folder.'
    )


def is_locked(folder: Path) -> bool:
    with _attempt(folder, exclusive=False) as taken:
        return taken


def is_locked_here(folder: Path) -> bool:
    """Whether this process holds the lock of what is now at `folder`."""
    return folder.exists() and any(os.path.samestat(os.fstat(x), folder.stat()) for x in _held)
