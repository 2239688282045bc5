"""The points for one tracker, in a file of the run's history, so that a later job can send them."""

import collections
import contextlib
import json
import time
from pathlib import Path
from typing import NamedTuple

from padertrainer._types import UserValue


class Point(NamedTuple):
    number: int
    iteration: int
    time: float
    values: dict[str, float]


class Points:
    """The file only grows. Each line is a JSON list, which is one of these:

    - `["run", id]` names the tracker's run.
    - `["point", number, iteration, time, values]` is one summary.
    - `["sent", destination, number]` says that the points up to `number` have arrived there.
    - `["from", iteration]` drops the points so far that lie beyond `iteration`.
    """

    def __init__(self, path: Path, kept_up_to: int | None) -> None:
        """Keep the points of earlier jobs up to an iteration. With None, the file starts anew."""
        self._path, self._destination = path, ''
        self.run_id: str | None = None
        self.unsent: collections.deque[Point] = collections.deque()
        self._sent: dict[str, int] = {}
        self._count = self._handed_over = 0
        with contextlib.suppress(OSError):
            if kept_up_to is None:
                path.unlink()
            else:
                for line in path.read_bytes().splitlines():
                    with contextlib.suppress(ValueError, TypeError):  # a killed job has torn it
                        self._apply(*json.loads(line))
                self._append('from', kept_up_to, after='\n')  # a torn line has no end

    def _apply(self, kind: str, *fields: UserValue) -> None:
        if kind == 'run':
            (self.run_id,) = fields
        elif kind == 'point':
            self.unsent.append(point := Point(*fields))
            self._count = max(self._count, point.number)
        elif kind == 'sent':
            destination, number = fields
            self._sent[destination], self._count = number, max(self._count, number)
        elif kind == 'from':
            (iteration,) = fields
            self.unsent = collections.deque(x for x in self.unsent if x.iteration <= iteration)

    def _append(self, kind: str, *fields: UserValue, after: str = '') -> None:
        self._apply(kind, *fields)
        with contextlib.suppress(OSError):  # with a full disk, this job can still send
            self._path.parent.mkdir(exist_ok=True)
            with open(self._path, 'a') as file:
                file.write(f'{after}{json.dumps([kind, *fields])}\n')

    def name_run(self, run_id: str) -> None:
        if run_id != self.run_id:
            self._append('run', run_id)

    def add(self, iteration: int, values: dict[str, float]) -> None:
        self._append('point', self._count + 1, iteration, time.time(), values)

    def aim_at(self, destination: str) -> None:
        """Leave in `unsent` what has not arrived at `destination`."""
        self._destination, self._handed_over = destination, self._sent.get(destination, 0)
        while self.unsent and self.unsent[0].number <= self._handed_over:
            self.unsent.popleft()

    def pop(self) -> None:
        """Note that the client has taken the first unsent point."""
        self._handed_over = self.unsent.popleft().number

    def mark_as_sent(self) -> None:
        """Note that all which the client has taken has arrived."""
        if self._handed_over > self._sent.get(self._destination, 0):
            self._append('sent', self._destination, self._handed_over)
