"""The scalars in a run's event files, with each step once."""

import bisect
import collections
from pathlib import Path

import numpy as np

from padertrainer._event_files import BACK_OFF, event_files, read_events
from padertrainer.history.record import Record

#: By tag: (step, value), in the order of the steps.
Points = dict[str, list[tuple[int, float]]]
_LARGEST = 2**16  # bytes; larger events hold images or audio


class Curves:
    """Reads a run's event files. A damaged one is read up to the damage, and is in `problems`."""

    def __init__(self, run: Path, verify: bool = False) -> None:
        self.points: Points = collections.defaultdict(list)
        #: The iterations that the run went back to.
        self.back_offs: list[int] = []
        #: What each back-off has discarded, from the last point that stays.
        self.abandoned: list[Points] = []
        self.problems: list[str] = []
        for file in event_files(run):
            try:
                self._read(file, verify)
            except ValueError as error:
                self.problems.append(str(error))

    def last(self, tag: str) -> tuple[int, float] | None:
        return self.points[tag][-1] if self.points.get(tag) else None

    def _read(self, file: Path, verify: bool) -> None:
        validated, is_ours = -1, False
        for event in read_events(file, verify, _LARGEST):
            if event.HasField('session_log'):
                validated, is_ours = -1, True
                dropped = self._drop(event.step)
                if event.session_log.msg == BACK_OFF:
                    self.abandoned.append(dropped)
                    self.back_offs.append(event.step - 1)
                elif event.step == 0:
                    self.abandoned, self.back_offs = [], []
            for value in event.summary.value:
                if value.WhichOneof('value') != 'simple_value':
                    continue
                points = self.points[value.tag]
                if value.tag == 'validation/loss':
                    # padertorch and other writers leave no event for a back-off, so a step that
                    # goes back reveals one. We repeat a step also for a validation on request.
                    if event.step < validated or (event.step == validated and not is_ours):
                        self.abandoned.append(self._drop(event.step))
                        self.back_offs.append(points[-1][0] if points else event.step - 1)
                    validated = event.step
                while points and points[-1][0] >= event.step:
                    points.pop()
                points.append((event.step, value.simple_value))

    def _drop(self, step: int) -> Points:
        dropped = {}
        for tag, points in self.points.items():
            cut = bisect.bisect_left(points, step, key=lambda point: point[0])
            if points[cut:]:
                dropped[tag] = points[max(cut - 1, 0) :]
            del points[cut:]
        return dropped


def epochs_in(record: Record) -> dict[int, int]:
    """Return `trainer.epoch` by iteration, as far as the record tells it.

    The rows count passes over the data, which a rollback does not take back as it does the epoch.
    So count the valid updates after which a pass has ended.
    """
    passes, valid = record.rows['data_epoch'], ~record.abandoned()
    if not valid.any():
        return {}
    iterations = record.rows['iteration'][valid]
    ends = np.append(passes[1:] != passes[:-1], False)[valid]
    first = int(passes[valid][0]) if iterations[0] else 0
    return dict(zip(iterations.tolist(), (first + np.cumsum(ends) - ends).tolist(), strict=True))
