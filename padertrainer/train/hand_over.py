"""Passing a signal on to the handler of the script or of a launcher, once the run is saved."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from padertrainer import _random, _ranks
from padertrainer._ranks import connection
from padertrainer.history import jobs
from padertrainer.train.hooks import Phase
from padertrainer.train.requests import Pause, Stop
from padertrainer.train.signals.handlers import TrainingInterrupted

if TYPE_CHECKING:
    from padertrainer.train.run import Run


class HandOver:
    def __init__(self, run: Run) -> None:
        self._run = run
        #: What this rank's handler has raised to leave. `train` raises it once the run is closed.
        self.exit: BaseException | None = None

    def serve(self) -> bool:
        """Serve a pause whose save has been made. Return whether there was one that is now over.

        All ranks must call it. If a handler leaves on any rank, the pause becomes a stop on all.
        """
        run = self._run
        if (pause := run.requests.take(Pause)) is None:
            return False
        run.checkpoints.writer.wait()
        with self._recorded_as_interrupted():
            leaves = self._call_on_all_ranks(pause.signal)
        if leaves and not run.requests.signal:
            run.signals.stop = run.signals.stop or pause.signal
            run.requests.add(Stop(pause.signal), is_agreed=True)
        return not run.requests.signal

    def _call_on_all_ranks(self, number: int) -> bool:
        run = self._run
        _ranks.on_first(lambda: None)  # if rank 0 could not write, the others fail here
        try:
            _ranks.barrier()  # no process may end before all have written their parts
            try:
                with _random.preserved():
                    run.signals.call_handlers()
            except (SystemExit, KeyboardInterrupt) as error:
                self.exit = self.exit or error
            except Exception as error:
                run.requests.absorb(error)
            return _ranks.anyone(self.exit is not None)
        except _ranks.RankFailed:  # a handler has ended its process
            run.phase, run.signals.stop = Phase.FAILED, number
            connection.disconnect()  # further ranks may be waiting for this one
            raise self.exit or TrainingInterrupted(number) from None

    @contextlib.contextmanager
    def _recorded_as_interrupted(self) -> Iterator[None]:
        """A handler may end the process at once, so the job's state is written beforehand."""
        trainer = self._run.trainer
        known = jobs.read(trainer.storage_dir) if _ranks.rank() == 0 else []
        if not known or known[-1]['id'] != self._run.job.id:
            yield
            return
        ended = {**known[-1], 'state': 'interrupted', 'iteration': trainer.iteration}
        jobs.write(trainer.storage_dir, [*known[:-1], ended])
        try:
            yield
        finally:
            jobs.write(trainer.storage_dir, known)
