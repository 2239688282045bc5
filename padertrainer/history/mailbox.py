"""Requests to a running job, as small JSON files in the run's folder.

Each job makes a folder `requests/<random name>` and reads only that one, so a request can never
reach a later job. The answer goes into `requests` itself, where it outlives a job that stops.
"""

import contextlib
import json
import os
import shutil
import time
import uuid
from pathlib import Path

from padertrainer._types import Checkpoint, UserValue
from padertrainer.checkpoint.files import write_bytes
from padertrainer.checkpoint.lock import is_locked

_FOLDER = 'requests'
#: An empty file that a job leaves in its folder once that was moved away.
_MOVED = 'moved'
_LONGEST = 1000  # bytes of a request
#: A network disk may take this long to show a new folder on another machine.
_SECONDS_TO_APPEAR = 70


def _jobs(run: Path) -> list[Path]:
    return sorted((run / _FOLDER).glob('job-*'))


class Mailbox:
    """The side of the job, which holds the folder's lock. A disk error only loses requests."""

    def __init__(self, run: Path) -> None:
        self._own = run / _FOLDER / f'job-{uuid.uuid4().hex}'
        self._descriptor: int | None = None  # it reaches the folder also after a move
        with contextlib.suppress(OSError):
            for stale in _jobs(run):
                shutil.rmtree(stale, ignore_errors=True)
            self._open()

    def _open(self) -> None:
        """A job whose folder was moved or deleted goes on under the old path, and listens there."""
        self._own.parent.mkdir(exist_ok=True)
        self._own.mkdir()
        if self._descriptor is not None:
            with contextlib.suppress(OSError):
                os.close(os.open(_MOVED, os.O_CREAT | os.O_WRONLY, 0o666, dir_fd=self._descriptor))
        self._let_go()
        self._descriptor = os.open(self._own, os.O_RDONLY)

    def _let_go(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def take(self) -> tuple[str, UserValue] | None:
        """Remove the oldest request, and return its name and content. That is None if not JSON."""
        with contextlib.suppress(OSError):
            if not self._own.exists():
                self._open()
            for path in sorted(self._own.glob('[!.]*.json')):
                content = None
                with path.open('rb') as file, contextlib.suppress(ValueError, RecursionError):
                    content = json.loads(file.read(_LONGEST))
                path.unlink()
                return path.name, content
        return None

    def answer(self, name: str, is_done: bool, text: str) -> None:
        with contextlib.suppress(OSError):
            write_bytes(
                self._own.parent / name, json.dumps({'done': is_done, 'text': text}).encode()
            )

    def close(self) -> None:
        self._let_go()
        shutil.rmtree(self._own, ignore_errors=True)
        with contextlib.suppress(OSError):
            self._own.parent.rmdir()


def ask(run: Path, request: Checkpoint) -> str:
    """Return the job's answer once it has done what was asked, or raise a RuntimeError."""
    deadline = time.monotonic() + _SECONDS_TO_APPEAR
    while (is_running := is_locked(run)) and not _jobs(run):
        if time.monotonic() > deadline:
            raise RuntimeError(f'The job in {run} takes no requests. Its disk may be full.')
        time.sleep(0.1)
    if not (is_running and (jobs := _jobs(run))):
        raise RuntimeError(f'No job is running in {run}. Give the storage_dir of a running job.')
    name = f'{time.time_ns()}-{uuid.uuid4().hex}.json'
    question, answer = jobs[0] / name, run / _FOLDER / name
    try:
        draft = question.with_name(f'.{name}')
        with contextlib.suppress(FileNotFoundError):  # the job has just ended
            draft.write_text(json.dumps(request))
            draft.rename(question)
        while True:
            is_running = jobs[0].exists() and is_locked(run)
            if answer in answer.parent.glob(name[:-1] + '?'):  # a listing is fresher on NFS
                content = json.loads(answer.read_bytes())
                break
            if (jobs[0] / _MOVED).exists():
                raise RuntimeError(
                    f'{run} was moved here while its job was running. The job goes on under its '
                    'own storage_dir, so ask it there.'
                )
            if not is_running:
                raise RuntimeError(f'The job in {run} has ended without answering the request.')
            time.sleep(0.1)
    finally:
        for remove in (question.unlink, answer.unlink, answer.parent.rmdir):
            with contextlib.suppress(OSError):
                remove()
    if not content['done']:
        raise RuntimeError(f'The job in {run} refuses: {content["text"]}')
    return content['text']
