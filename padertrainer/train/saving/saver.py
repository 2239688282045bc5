"""What `save_checkpoint` does in a run, and serving the requests to save."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from padertrainer import _ranks
from padertrainer._types import Checkpoint
from padertrainer.checkpoint.retention import Cause, file_name
from padertrainer.train.core.requests import SAVING, Request, Save, Stop, When
from padertrainer.train.core.run import Run
from padertrainer.train.core.stages import Stages
from padertrainer.train.hooks import Phase
from padertrainer.train.saving import resuming
from padertrainer.train.saving.checkpointer import Checkpointer, Retention
from padertrainer.train.saving.trainer_state import TrainerState

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer

_SECONDS_BETWEEN_LOOKS = 10


@dataclasses.dataclass(frozen=True)
class _CheckOwnPaths(Request):
    """Only rank 0 writes, so a path that only another rank was told to save to draws a warning."""

    order = 25
    by_rank: frozenset[tuple[int, str]]

    def merged(self, other: _CheckOwnPaths) -> _CheckOwnPaths:
        return _CheckOwnPaths(self.by_rank | other.by_rank)

    def check(self) -> None:
        for rank, path in self.by_rank:
            if rank == _ranks.rank() and (0, path) not in self.by_rank:
                warnings.warn(
                    f'{path} was not saved: only rank 0 writes, and save_checkpoint was called '
                    f'with this path on rank {rank} but not there. Call it on all ranks.',
                    stacklevel=2,
                )


def phase_for_saving(run: Run, stages: Stages) -> Phase:
    """An evaluation counts as an update: the model is in eval mode, maybe with other weights."""
    is_evaluating = stages.innermost is not None and stages.innermost.name != 'train'
    return Phase.UPDATING if is_evaluating and run.phase is not Phase.FAILED else run.phase


class Saver:
    """Decides when a run is saved, and with which resume state. The Checkpointer writes the files.

    `lock_again` is called on rank 0 if the folder has vanished, since the lock has gone with it.
    """

    def __init__(
        self,
        trainer: Trainer,
        run: Run,
        stages: Stages,
        state: TrainerState,
        lock_again: Callable[[], None],
    ) -> None:
        self._trainer, self._run, self._stages, self._state = trainer, run, stages, state
        self._lock_again = lock_again
        self.checkpointer = Checkpointer(trainer, self._announce)
        #: Returns further files that no rotation may delete.
        self.held_files: Callable[[], Sequence[str]] = tuple
        self._has_ended = False
        self._next_look = 0.0
        #: The iteration and the cause of the last save, or of the one that is being made.
        self._saved_at, self._cause = -1, Cause.REGULAR
        run.requests.handle(Save, self._serve)
        run.requests.handle(_CheckOwnPaths, _CheckOwnPaths.check)
        run.polls.append(self._poll)
        run.settle = partial(self._settle, run.settle)
        run.close = partial(self._close, run.close)

    def save(self, path: Path, may_lag: bool) -> None:
        """`may_lag` allows a save that the run has asked for to be written in the background."""
        run, phase = self._run, phase_for_saving(self._run, self._stages)
        is_default = path == self.checkpointer.folder / file_name(self._trainer.iteration)
        when, is_alone = SAVING[phase], _ranks.world_size() == 1
        if when is When.NOW:
            self._write_resumable(path, is_default, may_lag and not self._has_ended)
        elif when is When.NOW_IF_ALONE and is_alone:
            run.settle()
            self._note(Save() if is_default else None)
            self._write_resumable(path, is_default, False)
        elif not is_default:
            if not is_alone:
                run.requests.add(_CheckOwnPaths(frozenset([(_ranks.rank(), str(path))])))
            self._write(path, None, None, False)
        elif when is When.REFUSE:
            warnings.warn(
                f'{path.name} is not saved: the run has failed, maybe within an update. '
                'To keep this state all the same, give save_checkpoint a path of your own.',
                stacklevel=4,
            )
        else:
            run.requests.add(Save())

    def note_loaded(self, cause: Cause) -> None:
        """Called after a resume or a rollback, with the cause that the present file has."""
        self._saved_at, self._cause = self._trainer.iteration, cause

    def has_regular_save(self) -> bool:
        """Return whether the present iteration has a file that no stop or signal has caused."""
        return self._saved_at == self._trainer.iteration and self._cause is Cause.REGULAR

    def _note(self, request: Save | None) -> None:
        """Find out why the coming save happens. None is a save to a path of the user's."""
        self._has_ended = self._run.phase is Phase.ENDED
        if request is None or (self._has_ended and self._saved_at == self._trainer.iteration):
            return  # writing the final file again does not change why it exists
        if not request.is_extra or self.has_regular_save():
            self._cause = Cause.REGULAR
        else:
            requests = self._run.requests
            is_stop = Stop in requests.pending and not requests.signal
            self._cause = Cause.STOP if is_stop else Cause.SIGNAL
        self._saved_at = self._trainer.iteration

    def _serve(self, request: Save) -> None:
        run = self._run
        run.settle()
        run.requests.drop(Save)
        self._note(request)
        with run.in_phase(Phase.SERVING):
            self._trainer.save_checkpoint()  # through the instance, so that an override is called
        run.state.is_saved = True
        if self._has_ended:  # no rank may return from `train` before the file is there
            _ranks.on_first(self.checkpointer.wait)

    def retention(self) -> Retention:
        keep_last = self._trainer.keep_last
        return Retention(self._stages.roles, keep_last, self.held_files(), self._cause)

    def _write_resumable(self, path: Path, in_store: bool, background: bool) -> None:
        run, state = self._run, self._state
        run.strategy.check_weights()
        # After the end, the final checkpoint is written again with the resume state that it had.
        saved = state.present_resume_state() if self._has_ended else None
        state.resume_state = saved = saved or resuming.collect(run.state)
        if not in_store:
            return self._write(path, saved, None, background)
        run.requests.drop(Save)
        saved = {**saved, 'is_regular': self._cause is Cause.REGULAR}
        self._write(path, saved, self.retention(), background)

    def _write(
        self, path: Path, saved: Checkpoint | None, retention: Retention | None, background: bool
    ) -> None:
        compose, in_store = partial(self._state.compose, saved), retention is not None
        with self._run.in_phase(Phase.CHECKPOINTING):
            self.checkpointer.save(path, compose, in_store, retention, background)

    def _announce(self, path: Path) -> None:
        with self._run.in_phase(Phase.CHECKPOINTING):
            self._stages.current.events.on_checkpoint_saved(path)

    def _poll(self) -> None:
        """If the checkpoints are gone, save soon and do not wait for the trigger."""
        checkpointer, now = self.checkpointer, self._run.progress.clock.read()
        checkpointer.poll()
        if now > self._next_look or checkpointer.has_lost_a_write:
            self._next_look = now + _SECONDS_BETWEEN_LOOKS
            if _ranks.rank() == 0 and checkpointer.has_vanished():
                self._run.requests.add(Save())

    def _settle(self, inner: Callable[[], None]) -> None:
        """Called on all ranks before a validation or a save, which rely on the files."""
        inner()
        self.checkpointer.wait()
        if _ranks.on_first(self.checkpointer.has_vanished):
            _ranks.on_first(self._lock_again)
            self.checkpointer.start_in_empty_folder(self._stages.roles.validations)
            self._run.requests.add(Save())

    def _close(
        self, inner: Callable[[BaseException | None], None], error: BaseException | None
    ) -> None:
        try:
            self.checkpointer.wait()
        except Exception:
            if error is None:  # else that first error is the one to raise
                raise
        inner(error)
