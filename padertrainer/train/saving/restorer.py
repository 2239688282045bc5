"""What `load_checkpoint` does in a run, and serving the requests to roll back."""

from __future__ import annotations

import math
import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from padertrainer import _ranks
from padertrainer._checks import is_number, suggestion
from padertrainer._types import Device, PathLike
from padertrainer.checkpoint import files, ranking, recovery
from padertrainer.checkpoint.entries import check_entries
from padertrainer.checkpoint.retention import LATEST, Cause, file_name
from padertrainer.summary import output
from padertrainer.train.core.requests import LOADING, Rollback, Save, When
from padertrainer.train.core.run import Run
from padertrainer.train.core.stages import Stages
from padertrainer.train.core.state import Reason
from padertrainer.train.distributed import meta_model
from padertrainer.train.hooks import Phase
from padertrainer.train.optim.rate_watch import RateWatch
from padertrainer.train.optimizer import scale_rates
from padertrainer.train.saving import resuming
from padertrainer.train.saving.saver import Saver, phase_for_saving
from padertrainer.train.saving.trainer_state import TrainerState

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer


class Restorer:
    def __init__(
        self,
        trainer: Trainer,
        run: Run,
        stages: Stages,
        state: TrainerState,
        saver: Saver,
        device: torch.device,
    ) -> None:
        self._trainer, self._run, self._stages, self._state = trainer, run, stages, state
        self._saver, self._checkpointer, self._device = saver, saver.checkpointer, device
        self._target = LATEST
        run.requests.handle(Rollback, self._roll_back)

    def load(self, map_location: Device) -> None:
        run, phase = self._run, phase_for_saving(self._run, self._stages)
        if LOADING[phase] is When.LATER:
            run.requests.add(Rollback())
        elif phase is Phase.OPENING:
            path, checkpoint = self._checkpointer.newest(map_location)
            self._state.resume_state = self._state.apply(checkpoint, self._device)
            self._saver.note_loaded(self._checkpointer.recover(path, checkpoint, self._rankers))
        elif phase is Phase.FAILED:  # the other ranks may not answer
            self._state.apply(self._checkpointer.store.newest(map_location)[1], self._device)
        elif phase is Phase.SERVING:
            self._load_target()
        else:
            run.strategy.agree(loads=True)
            had_asked = Save in run.requests.pending
            self._roll_back(Rollback(), through_trainer=False)
            if phase is Phase.ENDED and not had_asked:
                run.requests.drop(Save)  # a look at earlier weights must not delete later files

    @property
    def _rankers(self) -> list[ranking.Ranker]:
        return list(self._stages.roles.validations)

    def request_checked(self, to: PathLike, lr_factor: float) -> None:
        """Request a rollback for the arguments of `trainer.roll_back`."""
        if not (is_number(lr_factor) and 0 < lr_factor < math.inf):
            raise ValueError(f'lr_factor={lr_factor!r} is not valid. Give a number above 0.')
        if to == 'best' and not self._rankers:
            raise ValueError("to='best' needs a validation hook, which says what is best.")
        if to not in ('latest', 'best'):
            self._checkpointer.wait()  # the file may still be on its way
            to = _checked_file(to, self._checkpointer.folder)
        self.request(str(to), lr_factor)

    def request(self, to: str, lr_factor: float) -> None:
        if self._run.phase is Phase.FAILED:
            warnings.warn('roll_back does nothing: the run has failed.', stacklevel=4)
        else:
            self._run.requests.add(Rollback(LATEST if to == 'latest' else to, lr_factor))

    def _roll_back(self, rollback: Rollback, through_trainer: bool = True) -> None:
        """Go back, and request the save that makes this final and deletes the later files."""
        run, trainer, factor = self._run, self._trainer, rollback.lr_factor
        name = ranking.best_of(self._rankers[0]) if rollback.to == 'best' else rollback.to
        # A validation may just have ranked the present state, whose file is yet to be written.
        if name != file_name(trainer.iteration) or Save not in run.requests.pending:
            self._target = _ranks.on_first(lambda: self._choose(name))
            if through_trainer:
                with run.in_phase(Phase.SERVING):
                    trainer.load_checkpoint()  # through the instance, so that an override is called
            else:
                self._load_target()
        if run.phase is not Phase.ENDED:
            self._saver.note_loaded(Cause.REGULAR)
        run.requests.add(Save(), is_agreed=True)
        with run.in_phase(Phase.CHECKPOINTING):
            if factor != 1:
                scale_rates(trainer.optimizer, factor)
            run.events.on_rollback(factor)
        if factor != 1:
            RateWatch(run, factor, [hook for hook, _ in run.events.table['on_rollback']])

    def _choose(self, name: str | None) -> str:
        self._checkpointer.wait()
        store = self._checkpointer.store
        if name == LATEST and self._run.phase is not Phase.ENDED:
            name = recovery.latest_regular(store)
        return recovery.intact_target(store, name, self._rankers)

    def _load_target(self) -> None:
        run, trainer = self._run, self._trainer
        path = self._checkpointer.folder / self._target
        checkpoint = meta_model.read_for_training(trainer, path)
        check_entries(checkpoint, path)
        run.stage.readback.clear()
        rankings = [list(ranker.ckpt_ranking) for ranker in self._rankers]
        with run.in_phase(Phase.CHECKPOINTING):
            saved = self._state.apply(checkpoint, self._device)
        self._state.resume_state = None
        run.state.load(resuming.parts(saved), Reason.ROLLBACK)
        self._checkpointer.abandon_later(self._target, self._rankers, rankings)
        trainer.train_timer.clear()
        trainer.model.create_snapshot = True
        output.forget_from(trainer.writer, trainer.iteration + 1, output.BACK_OFF)


def _checked_file(to: PathLike, folder: Path) -> str:
    """Return the path of the checkpoint `to` as seen from the checkpoint `folder`."""
    places = [folder / to, Path(to).expanduser()] if isinstance(to, (str, os.PathLike)) else []
    for path in (place.parent.resolve() / place.name for place in places):
        if path.is_file() and path.is_relative_to(folder.parent):
            try:
                header = files.peek(path)
            except (RuntimeError, OSError, EOFError):  # it is damaged; another will take its place
                header = {}
            if 'format_version' in header and header.keys().isdisjoint({'run', 'store'}):
                raise ValueError(
                    f'to={str(to)!r} was not saved between two updates, and may hold half an '
                    'update. Give a file ckpt_<iteration>.pth.'
                )
            return os.path.relpath(path, folder)
    names = sorted(path.name for path in folder.glob('ckpt_*.pth'))[:9]
    raise ValueError(
        f'to={to!r} is no checkpoint of this run. {suggestion(to, ["latest", "best", *names])}'
    )
