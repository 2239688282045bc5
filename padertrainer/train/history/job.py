"""Keeping this job's state and its log in the run's folder."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import traceback
import uuid
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from padertrainer import _console, _ranks, _secrets
from padertrainer._types import Checkpoint, Untyped
from padertrainer.checkpoint.store import Store
from padertrainer.history import jobs
from padertrainer.history.folder import RunFolder
from padertrainer.train.saving import provenance
from padertrainer.train.saving.script import hparams_of

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer

_NAME_OF_A_PATH = re.compile('(dir|directory|folder|path|out|output)$')


def _own_paths(trainer: Trainer) -> list[str]:
    """Return the hparams that lead into the run's folder. Only the job can resolve them."""
    found = []
    for name, value in hparams_of(trainer).items():
        # A bare word such as 'gru' may be both a setting and the name of the folder.
        if isinstance(value, str) and (os.sep in value or _NAME_OF_A_PATH.search(name)):
            with contextlib.suppress(OSError, ValueError, RuntimeError):
                if Path(value).expanduser().resolve().is_relative_to(trainer.storage_dir):
                    found.append(name)
    return found


class Job:
    """One job of a run. Nothing is written before `begin`, so a refused script leaves no trace."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self.id = trainer, uuid.uuid4().hex
        #: The state to record if `train` returns.
        self.outcome = 'stopped early'
        #: The iteration at which the job before this one completed the run, or None.
        self.completed_at: int | None = None
        self._waiting: list[str] | None = []
        self._entry: Checkpoint = {}

    def log(self, text: str) -> None:
        entry = jobs.log_entry(f'Rank {rank}: {text}' if (rank := _ranks.rank()) else text)
        if self._waiting is None:
            jobs.append_to_log(self._trainer.storage_dir, entry)
        else:
            self._waiting.append(entry)

    def look_at_earlier_jobs(self) -> None:
        """All ranks must call it."""
        folder = self._trainer.storage_dir
        self.id, earlier = _ranks.on_first(lambda: (self.id, jobs.read(folder)))
        completed = [job['iteration'] for job in earlier if job['state'] in jobs.COMPLETE]
        self.completed_at = completed[-1] if completed else None

    def begin(self) -> None:
        trainer, waiting, self._waiting = self._trainer, self._waiting or [], None
        self._entry = {
            'id': self.id,
            'command': provenance.command(),
            'started': jobs.now(),
            'own_paths': _own_paths(trainer),
        }
        if _ranks.rank() == 0:
            self._record('running')
            waiting.insert(0, jobs.log_entry(f'Started: {shlex.join(self._entry["command"])}'))
        jobs.append_to_log(trainer.storage_dir, ''.join(waiting))

    def _record(self, state: str, error: str | None = None, **more: Checkpoint) -> None:
        """Write this job as the last one. The file may have gone with a folder that was moved."""
        folder = self._trainer.storage_dir
        earlier = [job for job in jobs.read(folder) if job['id'] != self.id]
        for job in earlier:
            job.pop('result', None)
        now = {'state': state, 'iteration': self._trainer.iteration, 'error': error}
        jobs.write(folder, [*earlier, {**self._entry, **now, **more}])

    def _end(self) -> None:
        self._record(self.outcome)
        self.log(f'Ended at iteration {self._trainer.iteration}: {self.outcome}')
        if self.outcome in jobs.COMPLETE:
            # This only saves the readers time, so it must not fail a run that has ended well.
            with contextlib.suppress(Exception):
                folder = RunFolder(self._trainer.storage_dir)
                if (result := folder.result) and not folder.problems:
                    self._record(self.outcome, result=result)

    def _fail(self, error: Exception) -> None:
        """Each rank records its own error, since torchrun may kill rank 0 before that hears it."""
        folder, is_own = self._trainer.storage_dir, not isinstance(error, _ranks.RankFailed)
        if is_own:
            self.log(''.join(traceback.format_exception(error)))
        if self._waiting is not None:
            if Store(folder / 'checkpoints').candidates():
                return
            self.begin()  # a new run has nothing to keep, and would show no sign of this job
        text = _secrets.masked_text(f'{type(error).__name__}: {error}')[:2000]
        known = jobs.read(folder)
        if known and known[-1]['id'] == self.id and known[-1]['state'] == 'failed':
            return  # another rank has come first, and has the cause
        if is_own or _ranks.rank() == 0:
            self._record('failed', text)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Log the block's messages and warnings, and record how it ends."""
        show = warnings.showwarning

        def log_and_show(message: Warning | str, kind: type[Warning], *rest: Untyped) -> None:
            self.log(f'{kind.__name__}: {message}')
            show(message, kind, *rest)

        warnings.showwarning = log_and_show  # type: ignore[assignment]
        try:
            with _console.copied_to(self.log):
                yield
        except Exception as error:
            self.outcome = 'failed'
            self._fail(error)
            raise
        except BaseException:
            self.outcome = 'interrupted'
            raise
        finally:
            if warnings.showwarning is log_and_show:
                warnings.showwarning = show
            if _ranks.rank() == 0 and self._waiting is None and self.outcome != 'failed':
                self._end()
