"""A lock that allows one job per folder, across machines. It is released when the process ends.

It is held on a file, because NFS and Lustre lock a folder only on one machine.
"""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

import filelock

from padertrainer import _ranks

NAME = '.lock'
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
#: The files that this process has locked. Their folders may have been moved since.
_held: list[os.stat_result] = []


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """On a file system without locks, the block runs without one."""
    folder.mkdir(parents=True, exist_ok=True)
    # A lock by the file's mere existence would outlive a killed job.
    lock = filelock.FileLock(folder / NAME, thread_local=False, fallback_to_soft=False)
    try:
        lock.acquire(timeout=0.25)  # `is_locked` in another process holds it for a moment
    except filelock.Timeout:
        remedy = _ranks.hint_at_srun() or 'Wait for that job to end, or choose another folder.'
        raise RuntimeError(f'storage_dir {folder} is in use by another job. {remedy}') from None
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        (folder / NAME).touch()
    _held.append(own := (folder / NAME).stat())
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            if is_locked_here(folder):
                (folder / NAME).unlink()
        _held.remove(own)
        lock.release()


def is_locked_here(folder: Path) -> bool:
    """Return whether this process has locked the folder that is now at the path `folder`."""
    try:
        return any(os.path.samestat(own, (folder / NAME).stat()) for own in _held)
    except OSError:
        return False


def is_locked(folder: Path) -> bool:
    """Unlike filelock, this only reads, and so also works in the folder of another user."""
    with contextlib.suppress(ImportError, OSError), open(folder / NAME) as file:
        import fcntl  # Windows lacks it

        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):  # the latter is what CIFS answers
            return True
    return False
