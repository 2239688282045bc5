"""One job per folder, across machines. The lock ends with its process.

It is held on a regular file that is open for writing, as NFS and Lustre lock a folder only on one
machine. The folder is locked too, since jobs of the first release look there.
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
    """A loader's worker that outlives a killed job must not keep the folder locked."""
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
    """Yield whether somebody else holds the lock. Without locks nobody does."""
    if fcntl is None:
        yield False
        return
    descriptor, taken = os.open(path, flags, 0o666), True
    _held.add(descriptor)
    try:
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
            taken = exclusive and not is_at(descriptor, path)  # its last holder has deleted it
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
    for _ in range(5):  # `is_locked` holds the lock for a moment
        with contextlib.ExitStack() as stack:
            if not any(stack.enter_context(_attempt(*place, exclusive=True)) for place in places):
                yield
                return
        time.sleep(0.05)
    remedy = _ranks.hint_at_srun() or 'Wait for it or choose another folder.'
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
    """Whether this process holds the lock of what is now at `folder`."""
    return any(is_at(descriptor, folder) for descriptor in _held)
