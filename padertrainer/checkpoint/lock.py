"""A lock that allows one job per folder, across machines. It is released when the process ends.

The lock is held on a regular file that is open for writing, because NFS and Lustre lock a folder
only on one machine. The folder is locked too, because the first release checks only the folder.
"""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

from padertrainer import _ranks

try:
    import fcntl
except ImportError:  # Windows
    fcntl = None  # type: ignore[assignment]

NAME = '.lock'
_held: set[int] = set()


def _release_in_child() -> None:
    """Close the lock in a forked child, so that a worker which outlives a job does not keep it."""
    while _held:
        os.close(_held.pop())


if fcntl is not None:
    os.register_at_fork(after_in_child=_release_in_child)


def is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except OSError:
        return False


@contextlib.contextmanager
def _attempt(path: Path, flags: int, exclusive: bool) -> Iterator[bool]:
    """Try to lock `path`, and yield whether another job holds it. False without lock support."""
    if fcntl is None:
        yield False
        return
    descriptor, taken = os.open(path, flags, 0o666), True
    _held.add(descriptor)
    try:
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
            # The previous holder may have deleted the file after we opened it. Our lock is then
            # worthless, so report it as taken.
            taken = exclusive and not is_at(descriptor, path)
        except OSError as error:
            taken = isinstance(error, BlockingIOError)
        yield taken
    finally:
        if descriptor in _held:
            if flags & os.O_CREAT and not taken and is_at(descriptor, path):
                with contextlib.suppress(OSError):
                    path.unlink()
            _held.remove(descriptor)
            os.close(descriptor)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    places = ((folder, os.O_RDONLY), (folder / NAME, os.O_RDWR | os.O_CREAT))
    for _ in range(5):  # Retry, because `is_locked` in another process holds the lock for a moment.
        with contextlib.ExitStack() as stack:
            if not any(stack.enter_context(_attempt(*place, exclusive=True)) for place in places):
                yield
                return
        time.sleep(0.05)
    remedy = _ranks.hint_at_srun() or 'Wait for that job to end, or choose another folder.'
    raise RuntimeError(f'storage_dir {folder} is in use by another job. {remedy}')


def is_locked(folder: Path) -> bool:
    for path in (folder / NAME, folder):
        with (
            contextlib.suppress(FileNotFoundError, PermissionError),
            _attempt(path, os.O_RDONLY, exclusive=False) as taken,
        ):
            if taken:
                return True
    return False


def is_locked_here(folder: Path) -> bool:
    """Return whether this process has locked the folder that is now at the path `folder`."""
    return any(is_at(descriptor, folder) for descriptor in _held)
