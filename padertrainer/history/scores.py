"""The scores of `trainer.test`, in `history/scores`, and which of them are the run's result.

Each test set and set of weights has a file of its own, so that jobs may test at the same time.
"""

import contextlib
import hashlib
import json
import os
import time
from pathlib import Path

from padertrainer._types import Checkpoint
from padertrainer.checkpoint.files import write_bytes
from padertrainer.history.record import FOLDER, VERSION

_FOLDER = 'scores'
_ENTRIES = {'set', 'checkpoint', 'files', 'time', 'scores'}
_TAIL = 1024  # bytes


def fingerprint(path: Path) -> str | None:
    """Return what tells one checkpoint from any other, under any name and without reading it all.

    The file's last bytes hold its serial number and torch's checksum over all its records. The
    number alone would come again in a folder that is trained anew.
    """
    try:
        with open(path, 'rb') as file:
            file.seek(max(file.seek(0, os.SEEK_END) - _TAIL, 0))
            return hashlib.sha256(file.read()).hexdigest()[:16]
    except OSError:
        return None


def write(
    run: Path, test_set: str, choice: str, files: dict[str, str], scores: dict[str, float]
) -> None:
    """`files` has the fingerprints by name. `choice` is 'best', 'average:3', a name or the like."""
    entry = {'set': test_set, 'checkpoint': choice, 'files': files, 'scores': scores}
    content = json.dumps({'format_version': VERSION, 'time': time.time(), **entry}, indent=1)
    name = hashlib.sha256(json.dumps([test_set, sorted(files.values())]).encode()).hexdigest()[:16]
    write_bytes(run / FOLDER / _FOLDER / f'{name}.json', content.encode())


def read(run: Path, result: Checkpoint) -> list[Checkpoint]:
    """Return each test's 'set', 'checkpoint', 'scores', and whether it 'is_current' for `result`.

    The best checkpoint comes first, then averages, the latest, and what is no result of the run.
    """
    entries = []
    for path in (run / FOLDER / _FOLDER).glob('[!.]*.json'):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            if (entry := json.loads(path.read_bytes())).keys() >= _ENTRIES:
                entries.append((_choice_now(entry, result), entry))
    order = ['best', 'average', 'latest', '']
    entries.sort(key=lambda pair: (order.index(pair[0].partition(':')[0]), -pair[1]['time']))
    return [
        {
            'set': entry['set'],
            'checkpoint': choice or ', '.join(entry['files']),
            'is_current': bool(choice),
            'scores': entry['scores'],
        }
        for choice, entry in entries
    ]


def _choice_now(entry: Checkpoint, result: Checkpoint) -> str:
    """Return the choice that stands for the entry's files today, or ''."""
    files = list(entry['files'].values())
    for choice in ('best', 'latest'):
        if files == [result[choice]]:
            return choice
    kind, _, count = entry['checkpoint'].partition(':')
    if kind == 'average' and files == result['average'][: int(count) if count else None]:
        return entry['checkpoint']
    return ''
