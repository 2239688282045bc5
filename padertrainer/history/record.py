"""The record of a run's updates, in its folder `history`.

`updates.bin` has one row for each update, in the order in which they were made. `index.json` has
the format's version, the run's seed, and the rare events, such as rollbacks. An event's 'row' is
the number of rows that came before it. A row has the 56 bytes of `ROW`, and a row of zeros stands
for one that could not be written. Each event has an 'iteration' and one of these kinds:

- 'rollback': the run went back to that iteration. The rollback saves its target anew, so
  `before_rollback_<event number>.pth` keeps that file's former rates, hook states, generators and
  place in the data.
- 'rate': `padertrainer ask` multiplied the rates by 'factor'.
- 'change': a resume found the script's 'changes', each with its old and its new value.
- 'data': from here on, the Loader has the checksum and the batch sizes in 'loader'.
- 'empty batch': a rank skipped a batch in 'data_epoch', so the ranks' places differ after it.
"""

import itertools
import json
from pathlib import Path

import numpy as np

from padertrainer._checks import whole
from padertrainer._types import Checkpoint, PathLike

VERSION = 2
FOLDER, ROWS, INDEX = 'history', 'updates.bin', 'index.json'
ROW = np.dtype(
    [
        ('iteration', '<i8'),
        ('loss', '<f8'),
        ('grad_norm', '<f8'),
        ('lr', '<f8'),
        ('position', '<i8'),
        ('data_epoch', '<u4'),
        ('data_checksum', '<u4'),
        ('batches', '<u4'),
        ('ranks', '<u2'),
        ('dropped', '?'),
        ('has_loss', '?'),
    ]
)


class Record:
    """Reads a record, also while its run goes on. A last row that is half written is left out."""

    def __init__(self, run: PathLike) -> None:
        self.folder = folder = Path(run).expanduser() / FOLDER
        if not (folder / INDEX).is_file():
            raise FileNotFoundError(
                f'{folder.parent} has no record of its updates. Give the storage_dir of a run. '
                'A run without one gets it from its next resume on.'
            )
        try:
            index = json.loads((folder / INDEX).read_bytes())
            version = index['format_version']
        except (ValueError, KeyError, TypeError):
            raise ValueError(f'{folder / INDEX} is damaged. A resume writes it anew.') from None
        if version > VERSION:
            raise ValueError(
                f'{folder} has the format version {version}, and this padertrainer reads only up '
                f'to {VERSION}. Upgrade padertrainer.'
            )
        self.seed: int = index['seed']
        self.events: list[Checkpoint] = index['events']
        count = (folder / ROWS).stat().st_size // ROW.itemsize
        self.rows: np.ndarray = np.zeros(0, ROW)
        if count:
            self.rows = np.asarray(np.memmap(folder / ROWS, ROW, 'r', shape=count))
        if not (is_written := self.rows['ranks'] > 0).all():  # a failed write leaves zeros
            for event in self.events:
                event['row'] = int(is_written[: event['row']].sum())
            self.rows = self.rows[is_written]

    def events_before(self, row: int, kind: str) -> list[Checkpoint]:
        return [x for x in self.events if x['kind'] == kind and x['row'] <= row]

    def abandoned(self) -> np.ndarray:
        """Return for each row whether a rollback has gone back to before it."""
        rollbacks = self.events_before(len(self.rows), 'rollback')
        starts = [0, *(event['row'] for event in rollbacks)]
        mask = np.zeros(len(self.rows), bool)
        for number, (start, stop) in enumerate(itertools.pairwise(starts)):
            lowest = min(event['iteration'] for event in rollbacks[number:])
            mask[start:stop] = self.rows['iteration'][start:stop] >= lowest
        return mask

    def columns(self, abandoned: bool = False) -> dict[str, np.ndarray]:
        chosen = self.abandoned() == abandoned
        return {name: self.rows[name][chosen] for name in ROW.names or ()}

    def attempts(self, iteration: int) -> tuple[list[int], list[int]]:
        """Return the rows that have this iteration: the valid one, and the abandoned ones."""
        rows, mask = np.flatnonzero(self.rows['iteration'] == iteration), self.abandoned()
        return rows[~mask[rows]].tolist(), rows[mask[rows]].tolist()

    def find(self, iteration: int, abandoned: int) -> int:
        """Return the row of an update. `abandoned=n` is its n-th abandoned attempt."""
        valid, others = self.attempts(whole('iteration', iteration))
        abandoned = whole('abandoned', int(abandoned) if type(abandoned) is bool else abandoned)
        if 0 < abandoned <= len(others):
            return others[abandoned - 1]
        if not abandoned and (valid or others):
            return (valid or others)[-1]
        if valid or others:
            raise ValueError(
                f'abandoned={abandoned} is not valid: rollbacks have abandoned iteration '
                f'{iteration} {len(others)} times. Leave it out for the update that counts.'
            )
        known = self.rows['iteration']
        has = f'the iterations {known.min()} to {known.max()}' if len(known) else 'no update yet'
        raise ValueError(f'iteration={iteration} is not in the record {self.folder}. It has {has}.')
