"""How each job of a run has ended, in `history/jobs.json`, and their lines in `history/log.txt`."""

import contextlib
import datetime
import json
from pathlib import Path

from padertrainer import _secrets
from padertrainer._types import Checkpoint
from padertrainer.checkpoint.files import unshare, write_bytes
from padertrainer.checkpoint.lock import is_locked
from padertrainer.history.record import FOLDER, VERSION

JOBS, LOG = 'jobs.json', 'log.txt'
#: The states of a run that has come to its end.
COMPLETE = ('finished', 'stopped early')
_ENTRIES = {'id', 'command', 'started', 'state', 'iteration', 'error'}


def now() -> str:
    return datetime.datetime.now().astimezone().isoformat(' ', 'seconds')


def read(run: Path) -> list[Checkpoint]:
    """Return the jobs, oldest first. An older folder has none.

    Each has an 'id', its 'command', the time at which it 'started', a 'state', the 'iteration' at
    which it got that state, and an 'error' or None. A killed job's state stays 'running'.
    'own_paths' names the hparams that are paths in the run's folder. A last job that has completed
    the run also has its 'result'.
    """
    try:
        jobs = json.loads((run / FOLDER / JOBS).read_bytes())['jobs']
        return [job for job in jobs if job.keys() >= _ENTRIES]
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return []


def with_state(run: Path) -> tuple[str, list[Checkpoint]]:
    """Return the run's state, and its jobs with the state 'killed' where that is true."""
    # Look at the lock before and after, as a job may end or begin in between.
    was_locked, jobs = is_locked(run), read(run)
    is_running = was_locked or is_locked(run)
    for job in jobs[: -1 if is_running else None]:
        if job['state'] == 'running':
            job['state'] = 'killed'
    return 'running' if is_running else jobs[-1]['state'] if jobs else 'unknown', jobs


def write(run: Path, jobs: list[Checkpoint]) -> None:
    """A disk error loses the entry, and ends no run."""
    content = json.dumps({'format_version': VERSION, 'jobs': jobs}, indent=1).encode()
    with contextlib.suppress(OSError):
        write_bytes(run / FOLDER / JOBS, content)


def log_entry(text: str) -> str:
    """Return `text` with the time. Further lines are indented, so none can pass for an entry."""
    return f'{now()}  ' + '\n    '.join(map(_secrets.printable, text.splitlines())) + '\n'


def append_to_log(run: Path, entries: str) -> None:
    path = run / FOLDER / LOG
    with contextlib.suppress(OSError):
        path.parent.mkdir(exist_ok=True)
        unshare(path)
        with open(path, 'ab', buffering=0) as file:  # one write, as ranks share it
            file.write(entries.encode())
