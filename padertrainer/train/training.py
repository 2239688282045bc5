"""Putting one call of `train` together, from the core and the features that the trainer uses."""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import torch

from padertrainer import _ranks
from padertrainer._types import Dataset, UserHook
from padertrainer.checkpoint.lock import is_locked_here, locked
from padertrainer.data import loader_context
from padertrainer.history.mailbox import Mailbox
from padertrainer.summary.output import SilentWriter, open_writer
from padertrainer.train import preflight
from padertrainer.train import trigger as triggers
from padertrainer.train.changes import FixedHooks
from padertrainer.train.core.events import reraise
from padertrainer.train.core.loop import loop
from padertrainer.train.core.requests import Rollback, Save, Stop
from padertrainer.train.core.run import Run
from padertrainer.train.core.stages import Stage, Stages
from padertrainer.train.core.state import Reason
from padertrainer.train.core.update import Update
from padertrainer.train.distributed.meta_model import materialize
from padertrainer.train.distributed.placement import Rounding, place
from padertrainer.train.distributed.strategy import Distributed
from padertrainer.train.distributed.uneven_data import RankData
from padertrainer.train.evaluation.evaluator import Evaluator
from padertrainer.train.evaluation.final_validation import FinalValidation
from padertrainer.train.evaluation.validations import Validations
from padertrainer.train.history.answering import Answering, AskedRate
from padertrainer.train.history.recorder import Recorder
from padertrainer.train.hooks import Phase
from padertrainer.train.inputs.train_data import TrainData
from padertrainer.train.listeners import roles_of
from padertrainer.train.saving import starting
from padertrainer.train.saving.restorer import Restorer
from padertrainer.train.saving.run_folder import claim_folder
from padertrainer.train.saving.saver import Saver
from padertrainer.train.saving.settings import RunSettings
from padertrainer.train.saving.trainer_state import TrainerState
from padertrainer.train.signals.handlers import interruption
from padertrainer.train.wrappers import logging
from padertrainer.train.wrappers.compiling import backward_without_autocast, compile_model
from padertrainer.train.wrappers.counting import Counting
from padertrainer.train.wrappers.empty_batches import EmptyBatches
from padertrainer.train.wrappers.long_epochs import LongEpochs
from padertrainer.train.wrappers.loss_weighting import LossWeighting
from padertrainer.train.wrappers.manual_step import ManualUpdate
from padertrainer.train.wrappers.non_finite import NonFiniteGuard
from padertrainer.train.wrappers.out_of_memory import handle_lack_of_memory
from padertrainer.train.wrappers.routing import Routing
from padertrainer.train.wrappers.running_statistics import RunningStatistics
from padertrainer.train.wrappers.stops import Stops

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer


@dataclasses.dataclass
class Features:
    """Those features of a run that the trainer's methods and the hooks' services talk to."""

    update: Update
    guard: NonFiniteGuard
    weighting: LossWeighting
    validations: Validations
    rate: AskedRate


class Training:
    """Builds a `Run`, plugs the features into it, and releases all at the end."""

    def __init__(
        self,
        trainer: Trainer,
        stages: Stages,
        state: TrainerState,
        evaluator: Evaluator,
        routing: Routing,
        device: torch.device,
    ) -> None:
        self._trainer, self._stages, self._state = trainer, stages, state
        self._evaluator, self._routing, self._device = evaluator, routing, device
        self._resources = contextlib.ExitStack()
        self.run = run = Run(trainer)
        self.saver = Saver(trainer, run, stages, state, self._lock_folder_again)
        self.restorer = Restorer(trainer, run, stages, state, self.saver, device)
        #: None until `setup` is over and a checkpoint is loaded.
        self.features: Features | None = None

    def _lock_folder_again(self) -> None:
        if not is_locked_here(self._trainer.storage_dir):
            self._resources.enter_context(locked(self._trainer.storage_dir))

    def execute(
        self,
        data: Dataset,
        own_hooks: list[UserHook],
        resume: bool | str,
        replay: bool,
        start: starting.Start | None,
    ) -> None:
        """Run the training. `own_hooks`, such as the progress bar, are added for this run only."""
        trainer, run = self._trainer, self.run
        with self._resources as resources:
            resources.enter_context(run.signals)
            resumes = _ranks.on_first(lambda: claim_folder(trainer.storage_dir, resume, resources))
            resources.enter_context(_ranks.ending_all_on_error())
            resources.callback(self._release)
            self._mailbox = Mailbox(trainer.storage_dir) if _ranks.rank() == 0 else None
            if self._mailbox is not None:
                resources.callback(self._mailbox.close)
            self._stages.absorb, self._state.reason = run.requests.absorb, Reason.RESUME
            sources = [data, *(hook.iterator for hook in roles_of(trainer.hooks).validations)]
            with self._stages.open('train', sources, own_hooks) as stage, self._failing_on_error():
                kind = RankData if trainer.world_size > 1 else TrainData
                train_data = kind(data, trainer, run.signals, self._request_stop, replay)
                resources.callback(train_data.close)
                self._train(stage, train_data, own_hooks, resumes, start)
            run.poll_signal()
            run.serve_after_the_end()  # what `teardown` has requested
        run.poll_signal()
        # A signal came after the last update. Raise all the same, so that the script ends.
        if run.requests.signal:
            raise interruption(run.requests.signal)

    def _request_stop(self, signal: int) -> None:
        self.run.requests.add(Stop(signal))

    def _train(
        self,
        stage: Stage,
        data: TrainData,
        own_hooks: list[UserHook],
        resumes: bool,
        start: starting.Start | None,
    ) -> None:
        trainer, run, state, events = self._trainer, self.run, self._state, stage.events
        materialize(trainer)
        settings = state.settings = RunSettings(trainer, events.roles)
        state.hooks = FixedHooks(run)
        preflight.warn_of_rival_schedules(events.roles, trainer)
        run.progress.clock.hold(0.0)
        for hook in events.listeners:
            triggers.use_clock(getattr(hook, 'trigger', None), run.progress.clock)
        if resumes:
            starting.load_newest(trainer, run, state, start)
        elif start is not None:
            start.load(run, state, events, self._device)
        else:
            starting.start_anew(trainer, state, self.saver, events)
        has_loaded = resumes or start is not None
        for hook in own_hooks if has_loaded else ():
            hook.set_last(trainer.iteration, trainer.epoch)
        seed = state.agree_on_seed()
        settings.of_the_run = lambda: {'seed': seed, **data.settings}
        rounding = Rounding.of(state.resume_state)
        for name in rounding._fields:
            run.state.add(name, partial(getattr, rounding, name), {})
        preflight.set_train_mode(trainer.model)

        def start_and_loop() -> None:
            events.on_train_start()
            starting.load_triggers_again(run, state)
            settings.note_started(trainer.model)
            state.reason = Reason.ROLLBACK
            loop(run)

        with (
            loader_context.entered(loader_context.LoaderContext(seed)),
            self._placed(stage, rounding) as stage,
        ):
            self.features = self._plug_in_features(stage, data, seed)
            starting.add_parts(run, state, self._device)
            if has_loaded:
                starting.load_parts(run, state, self._device)
            if start is not None and not resumes:
                start.plug_in(run)
            with self._writing(trainer.iteration + 1 if resumes else 0):
                run.train(start_and_loop)

    def _plug_in_features(self, stage: Stage, data: TrainData, seed: int) -> Features:
        """The order matters: each feature wraps those before it."""
        trainer, run, precision = self._trainer, self.run, self._state.precision
        self.saver.checkpointer.note_initial_weights(trainer.model)
        trainer.optimizer_zero_grad()
        trainer.train_timer.clear()
        trainer.validate_timer.clear()
        manual = None
        if hasattr(trainer.model, 'manual_step'):
            manual = ManualUpdate(trainer, stage, precision, self._routing)
        run.equip(stage, data, manual or Update(trainer, stage, precision))

        compile_model(run, trainer.compile)
        self._resources.enter_context(
            backward_without_autocast(trainer.model, precision.name, trainer.compile is not False)
        )
        statistics = RunningStatistics(run.update, trainer.model)
        if isinstance(run.strategy, Distributed):
            run.strategy.join(run)
        else:
            Stops(run, statistics, lambda: manual is not None and manual.batch_has_stepped)
        guard = NonFiniteGuard(trainer, run, precision, lambda: weighting.advice())
        recorder = Recorder(trainer, run, seed)
        weighting = LossWeighting(run, trainer.accumulation == 'mean', precision, manual is None)
        counting = Counting(run, self._state.totals, is_manual=manual is not None)
        if manual is None:
            EmptyBatches(run, statistics)
        elif trainer.max_skipped_updates:
            manual.undo_dropped_updates(guard.admits)
        handle_lack_of_memory(trainer, run, guard)
        weighting.add_up_parts()
        counting.add_up_updates()
        if isinstance(run.strategy, Distributed):
            run.strategy.share_buffers_after_updates()
        logging.collect_after_updates(run)
        validations = Validations(trainer, run, self._evaluator)
        self._resources.callback(validations.close)
        final = FinalValidation(trainer, run, validations, self.saver)
        LongEpochs(run)
        rate = AskedRate(trainer, run, recorder)
        Answering(trainer, run, self._mailbox, self.saver, rate, final)
        return Features(run.update, guard, weighting, validations, rate)

    @contextlib.contextmanager
    def _placed(self, outer: Stage, rounding: Rounding) -> Iterator[Stage]:
        readback = logging.choose_readback(self._device, outer.events)
        strategy = place(self._trainer, self._device, True, rounding)
        stage = dataclasses.replace(outer, strategy=strategy, readback=readback)
        with self._stages.within(stage):
            try:
                yield stage
            except (KeyboardInterrupt, SystemExit):
                if self.run.phase is Phase.ENDED:  # all ranks have agreed on this signal
                    strategy.release()
                raise
            strategy.release()

    @contextlib.contextmanager
    def _writing(self, first_step: int) -> Iterator[None]:
        trainer, writer = self._trainer, SilentWriter()
        if trainer.rank == 0:
            writer = open_writer(trainer.writer_cls, trainer.storage_dir, first_step)
        before, trainer.writer = trainer.writer, writer
        try:
            yield
        finally:
            trainer.writer = before
            writer.close()

    @contextlib.contextmanager
    def _failing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            if self.run.phase is not Phase.ENDED:
                self.run.phase = Phase.FAILED
            raise

    def _release(self) -> None:
        stages, state, run = self._stages, self._state, self.run
        stages.absorb, state.reason, state.hooks = reraise, None, stages.hooks
        self.saver.checkpointer.free_buffers()
        if run.phase is Phase.ENDED and run.requests.pending.keys() & {Save, Rollback}:
            warnings.warn(
                'A save or rollback was requested too late, when the run was already shutting '
                'down, and is not carried out. Ask for it in on_train_end, on_exception or close.',
                stacklevel=2,
            )
