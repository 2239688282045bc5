"""Claiming the folder of a run before anything is trained, and finding a file in it."""

import contextlib
import errno
import os
import tempfile
from pathlib import Path

from padertrainer._checks import suggestion
from padertrainer._types import PathLike
from padertrainer.checkpoint import files
from padertrainer.checkpoint.lock import locked
from padertrainer.checkpoint.store import Store
from padertrainer.summary.tfevents import event_files, read_events

_NOT_WRITABLE = (errno.EACCES, errno.EPERM, errno.EROFS)


def claim(folder: Path, resume: bool | str, stack: contextlib.ExitStack) -> bool:
    """Lock the folder, and return whether the run resumes. A refusal changes nothing."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f'storage_dir={folder} is a file. Give a folder.')
    for place in (folder, folder / 'checkpoints'):
        _check_writable(place)
    if folder.exists() or resume is not True:
        stack.enter_context(locked(folder))
    store = Store(folder / 'checkpoints')
    if resume is False and store.holds_progress():
        raise FileExistsError(
            f'storage_dir={folder} already holds checkpoints. '
            "Pass resume=True or 'auto' to go on, or choose a new folder."
        )
    if resume is True and not store.candidates() and not _died_in_first_save(store):
        store.newest()  # raises the error that says what to do
    return bool(resume and store.candidates())


def _check_writable(folder: Path) -> None:
    """Create a file for the check, because permission bits do not show a read-only mount."""
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        if error.errno in _NOT_WRITABLE:
            raise PermissionError(
                error.errno,
                f'The folder {folder} is read-only, so the run could not save checkpoints. '
                'Make it writable, or copy the run to another place and give that as storage_dir.',
            ) from None


def _died_in_first_save(store: Store) -> bool:
    """Whether a job was killed in its first save, which leaves an empty `checkpoints` folder.

    Scripts pass `resume=trainer.checkpoint_dir.exists()`, and must be able to start there.
    """
    logs = event_files(store.folder.parent) if store.folder.is_dir() else []
    return bool(logs) and not any(event.step for file in logs for event in read_events(file))


def checked_file(to: PathLike, folder: Path) -> str:
    """Return the path of the checkpoint `to` as seen from the checkpoint `folder`."""
    places = [folder / to, Path(to).expanduser()] if isinstance(to, (str, os.PathLike)) else []
    for path in (place.parent.resolve() / place.name for place in places):
        if path.is_file() and path.is_relative_to(folder.parent):
            try:
                header = files.peek(path)
            except (RuntimeError, OSError, EOFError):  # it is damaged; another will take its place
                header = {}
            if 'format_version' in header and header.keys().isdisjoint({'run', 'store'}):
                raise ValueError(
                    f'to={str(to)!r} was not saved between two updates, and may hold half an '
                    'update. Give a file ckpt_<iteration>.pth.'
                )
            return os.path.relpath(path, folder)
    names = sorted(path.name for path in folder.glob('ckpt_*.pth'))[:9]
    raise ValueError(
        f'to={to!r} is no checkpoint of this run. {suggestion(to, ["latest", "best", *names])}'
    )
