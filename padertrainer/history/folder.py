"""What a run folder says about its run. Each part is read when it is first needed."""

import contextlib
import functools
import json
import math
import pickle
import re
from pathlib import Path

import numpy as np

from padertrainer import _secrets
from padertrainer._event_files import event_files, tag_of
from padertrainer._types import Checkpoint, PathLike
from padertrainer.checkpoint import files, migrations
from padertrainer.checkpoint.choosing import among_the_best
from padertrainer.checkpoint.entries import check_entries
from padertrainer.checkpoint.retention import file_name, iteration_of
from padertrainer.checkpoint.store import Store
from padertrainer.history import jobs, scores
from padertrainer.history.curves import Curves, epochs_in
from padertrainer.history.record import FOLDER, Record


class RunFolder:
    """Damaged files are skipped, and listed in `problems` once they have been read.

    No secret leaves this class, although older checkpoints hold them unmasked.
    """

    def __init__(self, path: PathLike, verify: bool = False) -> None:
        self.name, self._verifies = str(path), verify
        self.path = path = Path(path).expanduser()
        if not path.is_dir():
            raise ValueError(f'{path} is not a folder. Give the storage_dir of a run.')
        self.state, self.jobs = jobs.with_state(path)
        is_begun = self.state != 'unknown' or (path / FOLDER).is_dir()
        if not (is_begun or (path / 'checkpoints').is_dir() or event_files(path)):
            inner = [child.parent for child in path.glob('*/checkpoints')]
            guess = path.resolve().parent if path.name == 'checkpoints' else min(inner, default='')
            hint = f'Did you mean {guess}?' if guess else 'Give the storage_dir of a run.'
            raise ValueError(f'{path} holds no checkpoints/ and no event file. {hint}')
        self.problems: list[str] = []

    @property
    def is_complete(self) -> bool:
        return self.state in jobs.COMPLETE

    @functools.cached_property
    def curves(self) -> Curves:
        curves = Curves(self.path, self._verifies)
        self.problems += curves.problems
        return curves

    # The newest checkpoint

    @property
    def latest(self) -> str | None:
        return self._newest[0]

    @property
    def checkpoint(self) -> Checkpoint:
        """The newest checkpoint, whose tensors are not read. It is empty if there is none."""
        return self._newest[1]

    @functools.cached_property
    def _newest(self) -> tuple[str | None, Checkpoint]:
        store = Store(self.path / 'checkpoints')
        found: tuple[str | None, Checkpoint] = (None, {})
        for _ in range(20):  # a running job may delete a file while it is being read
            problems: list[str] = []
            with contextlib.suppress(FileNotFoundError):
                found = _first_readable(store.folder, self._sound_files(store, problems), problems)
                break
        if self.state != 'running':
            links = sorted(store.folder.glob('ckpt_*.pth'))
            problems += [f'{x} points to a file that is gone.' for x in links if not x.exists()]
        self.problems += problems
        return found

    def _sound_files(self, store: Store, problems: list[str]) -> list[str]:
        readable, unreadable = store.by_age()
        for name in unreadable + (readable if self._verifies else []):
            try:
                check_entries(files.load(store.folder / name, 'meta'), store.folder / name)
            except (files.DamagedCheckpoint, ValueError) as error:
                problems.append(str(error))
                readable = [other for other in readable if other != name]
        return readable

    @functools.cached_property
    def provenance(self) -> Checkpoint | None:
        if not (facts := self.checkpoint.get('provenance')):
            return None
        return _secrets.masked({**facts, 'command': _secrets.masked_command(facts['command'])})

    @property
    def changes(self) -> list[Checkpoint]:
        """Each 'iteration' at which a resume had other settings, and its 'changes': [old, new]."""
        events = self.checkpoint.get('run', {}).get('record', {}).get('events', [])
        return [
            {'iteration': event['iteration'], 'changes': _secrets.masked(event['changes'])}
            for event in events
            if event['kind'] == 'change'
        ]

    def _ranking_hooks(self) -> dict[str, Checkpoint]:
        hooks = self.checkpoint.get('hooks', {})
        return {uid: x for uid, x in hooks.items() if isinstance(x, dict) and x.get('ckpt_ranking')}

    def rankings(self) -> list[Checkpoint]:
        """Return, for each validation hook, its metric and its best and latest scores."""
        links = [
            x.stem.removeprefix('ckpt_best_') for x in self.path.glob('checkpoints/ckpt_best_*')
        ]
        results = []
        for uid, state in self._ranking_hooks().items():
            name = uid.partition('(')[2].rpartition(')')[0]
            file, score = state['ckpt_ranking'][0]
            results.append(
                {
                    'validation': f'validation_{name}' if name else 'validation',
                    'metric': state.get('metric', min(links, default='loss')),
                    'checkpoint': file,
                    'iteration': iteration_of(re.sub(r'_abandoned\w*', '', Path(file).name)),
                    'score': float(score),
                    'latest_score': float(dict(state['ckpt_ranking']).get(self.latest, math.nan)),
                }
            )
        return results

    # The counters

    @property
    def iteration(self) -> int | None:
        """The last summary may be newer than the last checkpoint."""
        saved = self.checkpoint.get('iteration')
        step, _ = self.curves.last('training_timings/time_per_iteration') or (0, 0)
        return step if step > (saved or 0) else saved

    @functools.cached_property
    def record(self) -> Record | None:
        try:
            return Record(self.path)
        except (OSError, ValueError):
            return None

    @functools.cached_property
    def epochs(self) -> dict[int, int]:
        """The number of completed epochs at each iteration for which the folder tells it."""
        known = {0: 0, **(epochs_in(self.record) if self.record else {})}
        if self.checkpoint:
            known[self.checkpoint['iteration']] = self.checkpoint['epoch']
        return known

    def counts(self) -> dict[str, float]:
        """Return the newest totals of the reviews' counts, from the checkpoint or a summary."""
        totals = dict(self.checkpoint.get('training', {}).get('counts', {}))
        tags = [tag for tag in self.curves.points if tag.startswith('training/counts/')]
        for name in totals or [tag.split('/', 2)[2] for tag in tags]:
            step, total = self.curves.last(tag_of(f'training/counts/{name}')) or (-1, 0)
            if step > self.checkpoint.get('iteration', -1):
                totals[name] = total
        return totals

    # The result

    @functools.cached_property
    def result(self) -> Checkpoint:
        """What a table needs: 'iteration', 'settings', 'changes', 'validation' and the `choices`.

        A job that completes the run leaves this in its entry, which spares a reader the checkpoint
        and the event files. That entry also serves a copy of the folder without checkpoints.
        """
        if self.jobs and (kept := self.jobs[-1].get('result')):
            store = Store(self.path / 'checkpoints')
            readable, unreadable = store.by_age()
            newest = [scores.fingerprint(store.folder / name) for name in readable[:1]]
            if newest in ([], [kept['latest']]) and not unreadable:
                return kept
        result = {
            'iteration': self.iteration,
            'settings': (self.provenance or {}).get('settings', {}),
            'changes': self.changes,
            'validation': self._validation_at_the_best(),
            **self.choices(),
        }
        return json.loads(json.dumps(result, default=str))  # alike from both sources

    def choices(self) -> Checkpoint:
        """Return the fingerprints of the 'latest' file, the 'best', and those of an 'average'."""
        store = Store(self.path / 'checkpoints')
        first = next(iter(self._ranking_hooks().values()), None)
        ranked = among_the_best(first, self.latest) if first else []
        names = ranked or [name for name in store.by_age()[0] if iteration_of(name) is not None]
        names = [name for name in names if name != file_name(0)] or names
        return {
            'latest': scores.fingerprint(store.folder / self.latest) if self.latest else None,
            'best': scores.fingerprint(store.folder / ranked[0]) if ranked else None,
            'average': [scores.fingerprint(store.folder / name) for name in names],
        }

    def _validation_at_the_best(self) -> dict[str, float]:
        """Return the scalars of all validation sets at the first hook's best checkpoint."""
        if not (rankings := self.rankings()):
            return {}
        best = rankings[0]
        ranked = tag_of(f'{best["validation"]}/{best["metric"]}')
        with np.errstate(over='ignore'):
            logged = float(np.float32(best['score']))
        attempts = [
            {
                tag: value
                for tag, points in curves.items()
                if re.match('validation(_[^/]*)?(?<!_timings)/', tag)
                for step, value in points
                if step == best['iteration']
            }
            for curves in [self.curves.points, *reversed(self.curves.abandoned)]
        ]
        # A rollback may have abandoned the best checkpoint. Its score tells which attempt it is.
        found = [x for x in attempts if x.get(ranked) == logged]
        found += [{}] if '_abandoned' in best['checkpoint'] else attempts
        return {**found[0], ranked: best['score']}

    @functools.cached_property
    def tests(self) -> list[Checkpoint]:
        return scores.read(self.path, self.result)


def _first_readable(
    folder: Path, names: list[str], problems: list[str]
) -> tuple[str | None, Checkpoint]:
    for name in names:
        path = folder / name
        try:
            checkpoint = files.peek(path)
        except UnicodeEncodeError:  # torch cannot map a file whose path is not UTF-8
            checkpoint = files.load(path)
        except (RuntimeError, EOFError, pickle.UnpicklingError) as error:
            problems.append(f'{path} is damaged: {error}'.splitlines()[0])
            continue
        migrations.check_version(checkpoint, path)
        check_entries(checkpoint, path)
        return name, checkpoint
    return None, {}
