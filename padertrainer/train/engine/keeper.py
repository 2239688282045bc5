"""What saving, loading and rolling back do in each phase of a run.

`docs/resuming.rst` has this as a table. Whatever cannot be done at once becomes a request,
and `Keeper.serve` carries it out at the next resumable point.
"""

from __future__ import annotations

import contextlib
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from padertrainer import _ranks
from padertrainer._types import Checkpoint, Device
from padertrainer.checkpoint import files, ranking
from padertrainer.checkpoint.entries import check_entries
from padertrainer.checkpoint.retention import file_name
from padertrainer.summary import output
from padertrainer.train.engine import resuming
from padertrainer.train.engine.requests import Rollback
from padertrainer.train.hooks import Phase
from padertrainer.train.optim.rate_watch import RateWatch
from padertrainer.train.optimizer import scale_rates
from padertrainer.train.saving.checkpointer import Checkpointer, Retention

if TYPE_CHECKING:
    from padertrainer.train.engine.run import Run

_SECONDS_BETWEEN_LOOKS = 10


class Keeper:
    """Decides when the run's state is saved or replaced. The Checkpointer handles the files."""

    def __init__(self, run: Run) -> None:
        self._run, self._engine, self._trainer = run, run.engine, run.trainer
        self._requests = run.requests
        self._has_peers = _ranks.world_size() > 1
        self._checkpointer = Checkpointer(self._trainer.storage_dir, self._announce_saved)
        #: Whether a checkpoint of the present iteration exists.
        self.is_saved = False
        self._has_ended = False
        self._file_to_load = ''
        self._next_look = 0.0

    def _phase(self) -> Phase:
        """Within an evaluation, other weights and modes are in place, as within an update."""
        phase, scope = self._run.phase, self._engine.open_scope
        evaluating = scope is not None and scope.stage != 'train'
        return Phase.UPDATING if evaluating and phase is not Phase.FAILED else phase

    # What the trainer's methods ask for

    def save(self, path: Path, may_lag: bool) -> None:
        """`may_lag` allows the run's own saves to be written in the background."""
        phase = self._phase()
        is_default = path == self._checkpointer.folder / file_name(self._trainer.iteration)
        is_whole = phase in (Phase.BOUNDARY, Phase.ENDED)
        if phase is Phase.SERVING or (is_whole and not self._has_peers):
            self._write_resumable(path, is_default, may_lag and phase is Phase.SERVING)
        elif not is_default:
            self._requests.note_own_path(str(path))
            self._write(path, None, in_store=False)
        elif phase is Phase.FAILED:
            warnings.warn(
                f'{path.name} is not saved: the run has failed, maybe within an update. '
                'To keep this state all the same, give save_checkpoint a path of your own.',
                stacklevel=3,
            )
        else:
            self._requests.save = True

    def load(self, map_location: Device) -> None:
        phase = self._phase()
        if phase is Phase.OPENING:
            self._load_newest(map_location)
        elif phase is Phase.FAILED:  # the other ranks may not answer
            self._engine.apply(self._checkpointer.store.newest(map_location)[1])
        elif phase is Phase.SERVING:
            self._load_earlier(self._file_to_load)
        elif phase in (Phase.BOUNDARY, Phase.ENDED):
            self._requests.agree(loads=True)
            asked_before = self._requests.save
            self._roll_back(Rollback(), through_trainer=False)
            if phase is Phase.ENDED:  # looking at earlier weights must not cost the later files
                self._requests.save = asked_before
        else:
            self._requests.roll_back(Rollback())

    def request_rollback(self, rollback: Rollback) -> None:
        if self._run.phase is Phase.FAILED:
            warnings.warn('roll_back does nothing: the run has failed.', stacklevel=4)
        else:
            self._requests.roll_back(rollback)

    # Serving requests. All ranks make these calls together.

    def serve(self, final: bool = False) -> None:
        """Carry out what the ranks have just agreed on. With `final` the run is about to end."""
        self._look_for_late_faults()
        asked = self._requests.save
        rolled_back = self._requests.rollback is not None and self.roll_back_if_agreed()
        owed = final and not self.is_saved and self._run.events.roles.saves_at_end
        if asked or rolled_back or owed:
            self._run.settle()
            self._requests.save = False
            with self._run.in_phase(Phase.SERVING):
                self._trainer.save_checkpoint()  # through the instance, for an override's sake
            self.is_saved = True

    def save_now(self) -> None:
        self._requests.save = True
        if self._phase() is Phase.BOUNDARY:
            self._requests.agree()
            self.serve()

    def serve_rollback(self) -> bool:
        if self._phase() is not Phase.BOUNDARY:
            return False
        self._requests.agree()
        self._look_for_late_faults()
        return self.roll_back_if_agreed()

    def _look_for_late_faults(self) -> None:
        """A value that is still on its way from a GPU may cause a rollback, not a failed save."""
        if self._run.events.roles.rescuers and self._run.readback.is_async:
            self._run.readback.drain()
            self._requests.agree()

    def serve_after_the_end(self) -> None:
        """Called after each closing event. No rank goes on before the files are there."""
        self._has_ended = True
        self._requests.agree()
        if self._requests.save or self._requests.rollback:
            self.serve()
            _ranks.on_first(self.wait)

    def close(self) -> None:
        self._checkpointer.free_buffers()
        if self._run.phase is Phase.ENDED and (self._requests.save or self._requests.rollback):
            warnings.warn(
                'A save or rollback was requested too late, and is not carried out. '
                'Ask for it in on_train_end, on_exception or close.',
                stacklevel=2,
            )

    def roll_back_if_agreed(self) -> bool:
        rollback = self._requests.take_rollback()
        if rollback is not None:
            self._roll_back(rollback, through_trainer=True)
        return rollback is not None

    # Saving

    def note_initial_weights(self) -> None:
        self._checkpointer.note_initial_weights(self._trainer.model)

    def note_update(self) -> None:
        self.is_saved = False

    def poll(self, now: float) -> None:
        """Called after each update. A run whose files are gone should not wait for its trigger."""
        self._checkpointer.poll()
        if now > self._next_look:
            self._next_look = now + _SECONDS_BETWEEN_LOOKS
            if _ranks.rank() == 0 and self._checkpointer.has_vanished():
                self._requests.save = True

    def check_folder(self) -> None:
        """Called on all ranks before a validation or a save, which rely on the files."""
        if _ranks.on_first(self._checkpointer.has_vanished):
            _ranks.on_first(self._run.lock_folder_again)
            self._checkpointer.start_in_empty_folder(self._run.events.roles.validations)
            self._requests.save = True

    def wait(self) -> None:
        self._checkpointer.wait()

    def discard_with_next_save(self, name: str) -> None:
        self._checkpointer.store.discard_with_next_save(name)

    def retention(self) -> Retention:
        run = self._run
        return Retention(run.events.roles, self._trainer.keep_last, run.final_validation.kept_files)

    def _write_resumable(self, path: Path, in_store: bool, background: bool) -> None:
        engine = self._engine
        if self._run.phase is not Phase.SERVING:  # else `serve` has done it
            self._run.settle()
        engine.scope.parallel.check_agreement()
        # After the end, the final save is written again with the position that it had.
        position = engine.last_position() if self._has_ended else None
        engine.note_position(position or resuming.position(self._run))
        if in_store:
            self._requests.save = False
        self._write(path, engine.position, in_store, background and not self._has_ended)

    def _write(
        self, path: Path, position: Checkpoint | None, in_store: bool, background: bool = False
    ) -> None:
        with self._checkpointing():
            retention = self.retention() if in_store else None
            self._engine.write(self._checkpointer, path, position, in_store, retention, background)

    def _checkpointing(self) -> contextlib.AbstractContextManager[None]:
        """Within the events of a save or a load, a further one is put off."""
        failed = self._run.phase is Phase.FAILED
        return self._run.in_phase(Phase.FAILED if failed else Phase.CHECKPOINTING)

    def _announce_saved(self, path: Path) -> None:
        with self._checkpointing():
            self._engine.events().on_checkpoint_saved(path)

    # Loading

    def start_over(self) -> None:
        _ranks.on_first(self._checkpointer.store.start_over)

    def note_resumed(self) -> None:
        self.is_saved = True

    def _load_newest(self, map_location: Device) -> None:
        path, checkpoint = self._checkpointer.newest(map_location)
        self._engine.note_position(self._engine.apply(checkpoint))
        self._run.final_validation.load_from(self._engine.position)
        validations = self._engine.events().roles.validations
        self._checkpointer.recover(path, checkpoint, validations)

    def _roll_back(self, rollback: Rollback, through_trainer: bool) -> None:
        """The save that is requested here makes the rollback final, and deletes the later files."""
        run, trainer = self._run, self._trainer
        validations = run.events.roles.validations
        name = ranking.best_of(validations[0]) if rollback.to == 'best' else rollback.to
        # A validation may just have ranked the present state, whose file is yet to be written.
        if name != file_name(trainer.iteration) or not self._requests.save:
            self._file_to_load = _ranks.on_first(lambda: self._checkpointer.existing(name))
            if through_trainer:
                with run.in_phase(Phase.SERVING):
                    trainer.load_checkpoint()  # through the instance, for an override's sake
            else:
                self._load_earlier(self._file_to_load)
        self._requests.save = True
        factor = rollback.lr_factor
        with self._checkpointing():
            if factor != 1:
                scale_rates(trainer.optimizer, factor)
            run.events.on_rollback(factor)
        if factor != 1:
            informed = (hook for hook, _ in run.events.table['on_rollback'])
            run.round.watch_rates(RateWatch(trainer.optimizer, factor, informed))

    def _load_earlier(self, name: str) -> None:
        run, trainer = self._run, self._trainer
        checkpoint = files.load(self._checkpointer.folder / name)
        check_entries(checkpoint, self._checkpointer.folder / name)
        run.readback.clear()
        run.guard.reset()
        with self._checkpointing():
            position = self._engine.apply(checkpoint)
        self._engine.note_position(None)
        run.final_validation.load_from(position)
        run.final_validation.take_back()
        run.update.note_optimizers()
        if position:
            run.round.load_state_dict(position)
        self._checkpointer.abandon_later(trainer.iteration, run.events.roles.validations)
        trainer.train_timer.clear()
        trainer.model.create_snapshot = True
        output.forget_from(trainer.writer, trainer.iteration + 1, output.BACK_OFF)
