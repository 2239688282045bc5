"""Keeping this job's state and its log in the run's folder."""

from __future__ import annotations

import contextlib
import traceback
import uuid
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING

from padertrainer import _console, _ranks, _secrets
from padertrainer._types import Untyped
from padertrainer.history import jobs
from padertrainer.train.saving import provenance

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer


class Job:
    """It writes nothing before `begin`, so a script that is refused leaves the run as it was."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self.id = trainer, uuid.uuid4().hex
        #: The state to record if `train` returns.
        self.outcome = 'stopped early'
        #: The iteration at which the job before this one completed the run, or None.
        self.completed_at: int | None = None
        self._waiting: list[str] | None = []

    def log(self, text: str) -> None:
        entry = jobs.log_entry(f'Rank {rank}: {text}' if (rank := _ranks.rank()) else text)
        if self._waiting is None:
            jobs.append_to_log(self._trainer.storage_dir, entry)
        else:
            self._waiting.append(entry)

    def look_at_earlier_jobs(self) -> None:
        """All ranks must call it."""
        earlier = _ranks.on_first(lambda: jobs.read(self._trainer.storage_dir))
        completed = [job['iteration'] for job in earlier if job['state'] in jobs.COMPLETE]
        self.completed_at = completed[-1] if completed else None

    def begin(self) -> None:
        folder, waiting, self._waiting = self._trainer.storage_dir, self._waiting or [], None
        if _ranks.rank() == 0:
            command = provenance.command()
            job = {'id': self.id, 'command': command, 'started': jobs.now(), 'state': 'running'}
            job.update(iteration=self._trainer.iteration, error=None)  # type: ignore[call-overload]
            jobs.write(folder, [*jobs.read(folder), job])
            waiting.insert(0, jobs.log_entry(f'Started: {" ".join(command)}'))
        jobs.append_to_log(folder, ''.join(waiting))

    def _end(self, state: str, error: str | None = None) -> None:
        known = jobs.read(self._trainer.storage_dir)
        if self._waiting is None and known and known[-1]['state'] == 'running':
            known[-1].update(state=state, iteration=self._trainer.iteration, error=error)
            jobs.write(self._trainer.storage_dir, known)

    def _fail(self, error: Exception) -> None:
        """Each rank records its own error, since torchrun may kill rank 0 before that hears it."""
        if not isinstance(error, _ranks.RankFailed):
            self.log(''.join(traceback.format_exception(error)))
        elif _ranks.rank() != 0:
            return
        self._end('failed', _secrets.masked_text(f'{type(error).__name__}: {error}'[:2000]))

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
            self._fail(error)
            raise
        except BaseException:
            self.outcome = 'interrupted'
            raise
        finally:
            if warnings.showwarning is log_and_show:
                warnings.showwarning = show
            if _ranks.rank() == 0:
                self._end(self.outcome)
