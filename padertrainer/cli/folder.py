"""What a run folder says about its run."""

import bisect
import collections
import functools
import math
import pickle
import re
import time
from pathlib import Path
from typing import Any

from padertrainer.checkpoint import files, migrations
from padertrainer.checkpoint.entries import check_entries
from padertrainer.checkpoint.lock import is_locked
from padertrainer.checkpoint.retention import iteration_of
from padertrainer.checkpoint.store import Store
from padertrainer.history import spikes
from padertrainer.history.record import Record
from padertrainer.summary.output import BACK_OFF
from padertrainer.summary.tfevents import event_files, read_events

_RECENT = 300  # seconds


def printable(text: str) -> str:
    return ''.join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def tag_of(name: str) -> str:
    """Return `name` as tensorboardX writes it."""
    return re.sub(r'[^-/\w.]', '_', name)


class RunFolder:
    """A run's curves and newest checkpoint. Damaged files are skipped and listed in `problems`."""

    def __init__(self, path: Path, verify: bool) -> None:
        self.name = str(path)
        self.path = path = path.expanduser()
        if not path.is_dir():
            raise ValueError(f'{path} is not a folder. Give the storage_dir of a run.')
        if not (path / 'checkpoints').is_dir() and not event_files(path):
            inner = [child.parent for child in path.glob('*/checkpoints')]
            guess = path.resolve().parent if path.name == 'checkpoints' else min(inner, default='')
            hint = f'Did you mean {guess}?' if guess else 'Give the storage_dir of a run.'
            raise ValueError(f'{path} holds no checkpoints/ and no event file. {hint}')
        self.problems: list[str] = []
        #: By tag: the valid (step, value) points, and the parts of the curve that back-offs
        #: discarded.
        self.curves: dict[str, list[tuple[int, float]]] = collections.defaultdict(list)
        self.abandoned: dict[str, list[list[tuple[int, float]]]] = collections.defaultdict(list)
        #: The iterations that the run went back to.
        self.back_offs: list[int] = []
        self._has_locks = False
        for file in event_files(path):
            try:
                self._read_events(file, verify)
            except ValueError as error:
                self.problems.append(str(error))
        self.latest: str | None = None
        self.checkpoint: dict[str, Any] = {}
        self._read_checkpoints(verify)

    def _read_events(self, file: Path, verify: bool) -> None:
        validated = -1
        for event in read_events(file, verify):
            if event.HasField('session_log'):
                self._has_locks = True
                self._drop(event.step, event.session_log.msg == BACK_OFF)
                validated = -1
            for value in event.summary.value:
                if value.WhichOneof('value') != 'simple_value':
                    continue
                points = self.curves[value.tag]
                if value.tag == 'validation/loss':
                    # padertorch writes no event for a back-off. A step that does not increase
                    # reveals one.
                    if event.step <= validated:
                        self._drop(event.step, back_off=True)
                    validated = event.step
                while points and points[-1][0] >= event.step:
                    points.pop()
                points.append((event.step, value.simple_value))

    def _drop(self, step: int, back_off: bool) -> None:
        for tag, points in self.curves.items():
            cut = bisect.bisect_left(points, (step, -math.inf))
            if back_off and points[cut:]:
                self.abandoned[tag].append(points[max(cut - 1, 0) :])
            del points[cut:]
        if back_off:
            validations = self.curves.get('validation/loss') or [(step - 1, 0.0)]
            self.back_offs.append(step - 1 if self._has_locks else validations[-1][0])
        elif step == 0:
            self.back_offs.clear()
            self.abandoned.clear()

    def _read_checkpoints(self, verify: bool) -> None:
        store = Store(self.path / 'checkpoints')
        # Retry, because a running job may delete a file while it is being read.
        for _ in range(20):
            problems = []
            try:
                readable, unreadable = store.by_age()
                for name in unreadable + (readable if verify else []):
                    try:
                        check_entries(files.load(store.folder / name, 'meta'), store.folder / name)
                    except (files.DamagedCheckpoint, ValueError) as error:
                        problems.append(str(error))
                        readable = [other for other in readable if other != name]
                if readable:
                    problems += self._read_newest(store, readable)
                break
            except FileNotFoundError:
                continue
        if not self.is_running():
            links = sorted(store.folder.glob('ckpt_*.pth'))
            problems += [f'{x} points to a file that is gone.' for x in links if not x.exists()]
        self.problems += problems

    def _read_newest(self, store: Store, names: list[str]) -> list[str]:
        """Take the first of `names` that can be read, and return what is wrong with the others."""
        problems = []
        for name in names:
            path = store.folder / name
            try:
                checkpoint = files.peek(path)
            except (RuntimeError, EOFError, pickle.UnpicklingError) as error:
                problems.append(f'{path} is damaged: {error}'.splitlines()[0])
                continue
            migrations.check_version(checkpoint, path)
            check_entries(checkpoint, path)
            self.checkpoint, self.latest = checkpoint, name
            break
        return problems

    def is_running(self) -> bool | None:
        """Return whether a job is running in the folder.

        Return None for a padertorch run that has logged recently, because padertorch takes no lock.
        """
        if is_locked(self.path):
            return True
        newest = max((file.stat().st_mtime for file in event_files(self.path)), default=0)
        return None if not self._has_locks and time.time() - newest < _RECENT else False

    @functools.cached_property
    def spikes(self) -> list[int]:
        """The iterations of the ten worst updates. Without a readable record there are none."""
        try:
            return [spike['iteration'] for spike in spikes.worst(Record(self.path), 10)]
        except (OSError, ValueError):
            return []

    def last(self, tag: str) -> tuple[int, float] | None:
        return self.curves[tag][-1] if self.curves.get(tag) else None

    def counts(self) -> dict[str, float]:
        """Return the newest totals of the reviews' counts, from the checkpoint or a summary."""
        totals = dict(self.checkpoint.get('training', {}).get('counts', {}))
        logged = [x.split('/', 2)[2] for x in self.curves if x.startswith('training/counts/')]
        for name in totals or logged:
            step, total = self.last(tag_of(f'training/counts/{name}')) or (-1, 0)
            if step > self.checkpoint.get('iteration', -1):
                totals[name] = total
        return totals

    def rankings(self) -> list[dict[str, Any]]:
        """Return, for each validation hook, its metric and its best and latest scores."""
        links = [
            link.stem[len('ckpt_best_') :] for link in self.path.glob('checkpoints/ckpt_best_*')
        ]
        results = []
        for uid, state in self.checkpoint.get('hooks', {}).items():
            if isinstance(state, dict) and state.get('ckpt_ranking'):
                name = uid.partition('(')[2].rpartition(')')[0]
                metric = state.get('metric', min(links, default='loss'))
                prefix = f'validation_{name}' if name else 'validation'
                file, score = state['ckpt_ranking'][0]
                latest = dict(state['ckpt_ranking']).get(self.latest, math.nan)
                results.append(
                    {
                        'validation': prefix,
                        'metric': metric,
                        'checkpoint': file,
                        'iteration': iteration_of(re.sub(r'_abandoned\w*', '', file)),
                        'score': float(score),
                        'latest_score': float(latest),
                    }
                )
        return results
