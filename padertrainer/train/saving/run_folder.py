"""Claiming the folder of a run before anything is trained, and finding a file in it."""

import contextlib
import errno
import os
import tempfile
from pathlib import Path
from typing import NamedTuple

from padertrainer._checks import suggestion
from padertrainer._event_files import event_files, read_events
from padertrainer._types import PathLike
from padertrainer.checkpoint import files
from padertrainer.checkpoint.lock import locked
from padertrainer.checkpoint.retention import iteration_of
from padertrainer.checkpoint.store import Store
from padertrainer.history import jobs

_NOT_WRITABLE = (errno.EACCES, errno.EPERM, errno.EROFS)


class Start(NamedTuple):
    """What the script would start a new run from."""

    has_loaded_weights: bool
    branch_from: Path | None


def claim(folder: Path, resume: bool | str, start: Start, stack: contextlib.ExitStack) -> bool:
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
    if resume and (chosen := store.chosen_by_the_user()):
        raise ValueError(
            f'ckpt_latest.pth in {store.folder} points to {chosen}, and a resume from there would '
            'overwrite the later checkpoints. To keep them, give a new storage_dir and pass '
            f'branch_from={str(store.folder / chosen)!r}. Or move them out of the folder.'
        )
    return bool(resume and store.candidates()) and not _starts_again(store, resume, start)


def _starts_again(store: Store, resume: bool | str, start: Start) -> bool:
    """If a run has saved nothing but its own start, the script's weights win."""
    names = [name for name in store.candidates() if iteration_of(name) is not None]
    # A file that a user has edited lacks its age, and one that was copied here names another job.
    if len(names) != 1 or files.age(path := store.folder / names[0]) is None:
        return False
    if not store.is_intact(path.name):
        return False
    header = files.peek(path)
    job, had_loaded_weights = header.get('run', {}).get('start') or (None, False)
    if job not in [entry['id'] for entry in jobs.read(store.folder.parent)]:
        return False
    if start.branch_from is not None or header['iteration'] > 0:  # a branch may outlive its parent
        return start.branch_from is not None and start.branch_from.exists()
    # A script may load its pretrained weights only if it does not resume.
    return not (resume is True and had_loaded_weights and not start.has_loaded_weights)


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
