"""How each job of a run has ended, in `history/jobs.json`, and their lines in `history/log.txt`."""

import contextlib
import datetime
import json
from pathlib import Path

from padertrainer import _secrets
from padertrainer._types import Checkpoint
from padertrainer.checkpoint.files import write_whole
from padertrainer.history.record import FOLDER, VERSION

JOBS, LOG = 'jobs.json', 'log.txt'
#: The states of a run that has come to its end.
COMPLETE = ('finished', 'stopped early')


def now() -> str:
    return datetime.datetime.now().astimezone().isoformat(' ', 'seconds')


def read(run: Path) -> list[Checkpoint]:
    """Return the jobs, oldest first. An older folder has none.

    Each has an 'id', its 'command', the time at which it 'started', a 'state', the 'iteration' at
    which it got that state, and an 'error' or None. A killed job's state stays 'running'.
    """
    try:
        return list(json.loads((run / FOLDER / JOBS).read_bytes())['jobs'])
    except (OSError, ValueError, KeyError, TypeError):
        return []


def write(run: Path, jobs: list[Checkpoint]) -> None:
    """A disk error loses the entry, and ends no run."""
    content = json.dumps({'format_version': VERSION, 'jobs': jobs}, indent=1).encode()
    with contextlib.suppress(OSError):
        write_whole(run / FOLDER / JOBS, lambda file: file.write(content))


def log_entry(text: str) -> str:
    """Return `text` with the time. Further lines are indented, so none can pass for an entry."""
    lines = _secrets.masked_text(text).splitlines()
    shown = (''.join(c if c.isprintable() else repr(c)[1:-1] for c in line) for line in lines)
    return f'{now()}  ' + '\n    '.join(shown) + '\n'


def append_to_log(run: Path, entries: str) -> None:
    with contextlib.suppress(OSError):
        (run / FOLDER).mkdir(exist_ok=True)
        with open(run / FOLDER / LOG, 'ab', buffering=0) as file:  # one write, as ranks share it
            file.write(entries.encode())
