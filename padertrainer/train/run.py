"""One call of `train`: the loop, and the order in which a run opens and closes."""

from __future__ import annotations

import contextlib
import dataclasses
import signal
import warnings
from collections.abc import Iterator
from time import perf_counter
from typing import TYPE_CHECKING

import torch

from padertrainer import _console, _ranks, _streams
from padertrainer._types import Dataset, Untyped, UserHook
from padertrainer.data import loader_context, workers
from padertrainer.data.splits import Splits
from padertrainer.summary.output import SilentWriter, open_writer
from padertrainer.train import preflight, schedule_checks, units
from padertrainer.train import trigger as triggers
from padertrainer.train.changes import HookList
from padertrainer.train.compute import devices, recurrent
from padertrainer.train.compute.modes import TrainModes
from padertrainer.train.distributed.meta_model import materialize
from padertrainer.train.distributed.placement import place
from padertrainer.train.distributed.ranks import Ranks
from padertrainer.train.distributed.uneven_data import RankData
from padertrainer.train.evaluation.final_validation import FinalValidation
from padertrainer.train.evaluation.validations import Validations
from padertrainer.train.hand_over import HandOver
from padertrainer.train.history.answering import Answering, AskedRate
from padertrainer.train.history.job import Job
from padertrainer.train.history.recorder import Recorder
from padertrainer.train.hooks import Hook, Phase, SummaryHook, WatchdogHook, kinds
from padertrainer.train.inputs.train_data import TrainData
from padertrainer.train.internals import internals_of
from padertrainer.train.manual_update import update_class
from padertrainer.train.pre_step import PreStep
from padertrainer.train.progress import Progress
from padertrainer.train.requests import Failure, Pause, Requests, Rollback, Save, Stop
from padertrainer.train.saving.checkpoints import Checkpoints
from padertrainer.train.saving.edited_run import EditedRun
from padertrainer.train.signals.handlers import Interrupted, Signals, interruption
from padertrainer.train.update_parts.compiling import backward_without_autocast

if TYPE_CHECKING:
    from padertrainer.train.saving.other_runs import Branch
    from padertrainer.train.trainer import Trainer


class Run:
    """Owns the phase, the requests and the signals. `train` opens the run and calls `loop`.

    `own_hooks`, such as the progress bar, are added to the trainer's for this run only.
    """

    #: The events that no hook gets in this kind of run.
    muted_events: tuple[str, ...] = ()

    def __init__(
        self,
        trainer: Trainer,
        device: torch.device,
        own_hooks: list[UserHook],
        branch: Branch | None = None,
    ) -> None:
        self.trainer, self.device, self.own_hooks, self._branch = trainer, device, own_hooks, branch
        self.internals = internals_of(trainer)
        self.stages, self.state = self.internals.stages, self.internals.state
        self.phase = Phase.OPENING
        self.requests, self.signals, self.progress = Requests(), Signals(), Progress()
        self.ranks = Ranks()  # until the model is placed
        self.checkpoints, self.job = Checkpoints(self), Job(trainer)
        self.hand_over = HandOver(self)
        #: What is released when `train` returns.
        self.resources = contextlib.ExitStack()
        #: Whether `_build` has added the remaining parts.
        self.is_built = self._has_checked_schedules = False

    # The loop

    def loop(self) -> None:
        if self.data.is_at_failed_fetch:
            self.repeat_failed_fetch()
        while self.between_updates():
            self.phase = Phase.UPDATING
            try:
                self.advance()
            except Interrupted:  # a stop or a signal came before anything was trained
                self.poll_signal()
                self.phase = Phase.BOUNDARY
                self.agree()
                self.serve_requests()
                return

    def between_updates(self) -> bool:
        """This is the one point from which a run can be resumed. Return whether to go on."""
        self.phase = Phase.BOUNDARY
        self.checkpoints.serve_rollback()  # no hook may see ruined weights
        goes_on = self._call_hooks_and_serve(only_the_rest=False)
        while self.hand_over.serve():
            self.checkpoints.is_saved = self.checkpoints.has_regular_save()
            goes_on = self._call_hooks_and_serve(only_the_rest=True)
        self.pre_step.end()
        return goes_on

    def _call_hooks_and_serve(self, only_the_rest: bool) -> bool:
        try:
            self.pre_step.call_hooks(only_the_rest)
        except Interrupted:  # a stop or a signal has ended a validation, which a resume repeats
            self.requests.add(Save(is_extra=True))
            self.poll_signal()
        # Within an epoch, a save needs the random state from before the last fetch. That state was
        # not kept if the signal came after the fetch, so such a signal waits for one more update.
        if self.checkpoints.is_saved or Stop in self.requests.pending or not self.data.in_epoch:
            self.poll_signal()
        self.agree()
        self.save_and_raise_a_failure()
        return self.serve_requests()

    def advance(self) -> None:
        """Make one update, and begin or end an epoch where the data says so."""
        if self.data.must_seek and not self.seek():  # the resumed epoch has no batch left
            return self.count_epoch()
        start = perf_counter()
        if not self.data.in_epoch:
            self.begin_epoch()
        if not self._has_checked_schedules:  # only now has a data module built its dataset
            self._has_checked_schedules = True
            schedule_checks.check(self.trainer, self.data.updates_per_epoch())
        self.make_update()
        self.count_update()
        has_more = self.data.fetch(self.may_save())  # only a fetch shows that the epoch is over
        self.trainer.train_timer.timings['time_per_iteration'].append(perf_counter() - start)
        self.look_at_background()
        has_more = self.agree(has_more)
        self.data.is_at_failed_fetch = Failure in self.requests.pending
        self.save_and_raise_a_failure()
        if not has_more:
            self.end_epoch()

    def make_update(self) -> None:
        self.update.run(self.data.next_batches())

    def serve_requests(self) -> bool:
        """Carry out what the ranks have agreed on, and return whether to go on."""
        self.answering.carry_out()
        stops, failure = Stop in self.requests.pending or Pause in self.requests.pending, None
        if stops:
            if self.pre_step.has_reached_the_stop:
                self.job.outcome = 'finished'
            failure = self.final_validation.validate_if_needed()
            self.checkpoints.request_final_save()
        else:
            self.final_validation.take_back()
            self.checkpoints.request_timed_save()
        if self.requests.pending:
            self.checkpoints.serve()
        self.save_and_raise_a_failure()  # of the final validation, or of one that was asked for
        if failure is not None:  # only now, so that the final weights are saved all the same
            raise failure
        self.answering.answer()
        return not stops

    def save_and_raise_a_failure(self) -> None:
        """After an error in loading or in a validation, keep the updates that are finished."""
        if (failure := self.requests.take(Failure)) is None:
            return
        try:
            if Rollback not in self.requests.pending:  # else these weights are to be discarded
                self.phase = Phase.BOUNDARY
                self.checkpoints.request_final_save()
                self.checkpoints.serve()
                _ranks.on_first(self.checkpoints.writer.wait)
        finally:
            raise self.requests.error or _ranks.rank_failed(failure.text)

    def repeat_failed_fetch(self) -> None:
        """The run was saved before this fetch, which the hooks' `pre_step` must follow."""
        self.phase = Phase.UPDATING
        with contextlib.suppress(Interrupted):
            goes_on = self.seek()
            if self.pre_step.random.loaded and self.data.random_after_seek:
                self.pre_step.random.loaded = self.data.random_after_seek
            if not goes_on:
                self.count_epoch()

    # Around each update

    def seek(self) -> bool:
        """After a resume, go to the saved place in the data. Return whether that epoch goes on."""
        watchdogs = kinds.of_kind(self.events.hooks, WatchdogHook)

        def note_replayed_batch(_: object) -> None:
            for watchdog in watchdogs:
                watchdog.note_progress()
            if not self.ranks.has_peers:
                self.poll_signal()
                self.hand_over.serve()  # nothing has been trained since the checkpoint
                self.signals.check()

        # The validation data may share a generator with the training data.
        with self.validations.data_preserved(), self._data_may_stop():
            goes_on = self.data.seek(note_replayed_batch, self.edited.compare_loaders)
        self.recorder.note_resumed_data()
        return goes_on

    def begin_epoch(self) -> None:
        with self._data_may_stop():
            with self.data.drawing_alike():
                self.data.announce_epoch()
                self.events.on_train_epoch_start()
            self.data.begin_epoch()
        self.recorder.note_new_epoch()
        self.progress.epoch_has_a_step = False

    def end_epoch(self) -> None:
        if not self.progress.epoch_has_a_step:
            raise ValueError(
                f'No batch of epoch {self.trainer.epoch} counts: each review was None or '
                "had the weight 0. End review with `return {'loss': loss}`, and check the labels."
            )
        self.recorder.note_empty_batches()
        self.data.end_epoch()
        self.count_epoch()

    def count_epoch(self) -> None:
        self.events.on_train_epoch_end()
        self.trainer.epoch += 1

    def count_update(self) -> None:
        self.recorder.write_if_full()
        self.trainer.iteration += 1
        self.checkpoints.note_update()
        self.pre_step.note_update()
        self.progress.clock.hold()
        self.poll_signal()

    def may_save(self) -> bool:
        """Return whether a save can happen before the next update, as far as that is known."""
        if self.requests.pending or self.ranks.has_peers:  # another rank may have asked for one
            return True
        iteration, epoch = self.trainer.iteration, self.trainer.epoch
        may_fire = (triggers.may_fire(x, iteration, epoch) for x in self._save_and_stop_triggers)
        return any(may_fire) or self.checkpoints.is_overdue()

    def look_at_background(self) -> None:
        """Take what has arrived from the writer, the GPU and the mailbox. Nothing here waits."""
        self.checkpoints.poll()
        self.hook_list.warn_of_changes()
        # With a rollback pending, a NaN from the GPU belongs to weights that will be discarded.
        if Rollback not in self.requests.pending:
            self.stage.readback.poll()
        self.progress.log_totals(self.events.summary_hooks)
        self.answering.poll()

    def wait_for_background(self) -> None:
        """Called on all ranks before a validation or a save, which rely on values and files."""
        self.recorder.sync()
        self.stage.readback.drain()
        self.checkpoints.wait_and_check_folder()

    # Requests

    def agree(self, has_more: bool = True, loads: bool = False) -> bool:
        """Make the requests known to all ranks, and return whether all of them have more data."""
        return self.ranks.agree(self.requests, self.progress.clock, has_more, loads)

    def poll_signal(self) -> None:
        """Turn a signal that has arrived into a request to stop or to pause."""
        if self.signals.stop:
            self.requests.add(Stop(self.signals.stop))
        if self.signals.held:
            self.requests.add(Pause(self.signals.held[0]))

    def absorb_stop(self, error: Exception) -> None:
        """Turn a StopTraining from the model or the data into a request. Raise any other error.

        Other ranks would be waiting within the update, so with several ranks it is an error too.
        """
        if self.ranks.has_peers:
            raise error
        self.requests.absorb(error)

    @contextlib.contextmanager
    def _data_may_stop(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.absorb_stop(error)
            raise Interrupted from None

    def is_rescued(self, iteration: int, what: str) -> bool:
        """Return whether a hook takes care of a value that is not finite."""
        rescuers = self.events.table['on_not_finite']
        return any(rescue(self.trainer, iteration, what) for _, rescue in rescuers)

    @contextlib.contextmanager
    def in_phase(self, phase: Phase) -> Iterator[None]:
        """Set the phase for the time of the block, unless the run has failed."""
        before = self.phase
        self.phase = before if before is Phase.FAILED else phase
        try:
            yield
        finally:
            self.phase = before

    # Opening

    def train(self, dataset: Dataset, resume: bool | str, replay: bool) -> None:
        trainer, enter = self.trainer, self.resources.enter_context
        with self.resources:
            enter(_streams.forgiving())
            enter(units.using(self.state.totals))
            self.device = enter(devices.in_use(self.device))
            trainer.storage_dir = _ranks.from_first(trainer.storage_dir)
            enter(self._as_the_trainers_run())
            enter(self.signals)
            kept_workers = enter(workers.kept())
            resumes = self.checkpoints.claim_folder(resume, self._branch)
            enter(_ranks.ending_all_on_error())
            enter(self.job.recording())
            self.resources.callback(self._warn_of_late_requests)
            self.answering = enter(contextlib.closing(Answering(self)))
            sources = [dataset, *(x.iterator for x in kinds.validation_hooks(trainer.hooks))]
            self.events = self.stages.current.events  # until `setup` has had its say
            with (
                self.stages.open('train', sources, self.own_hooks, self.muted_events) as self.stage,
                self._failing_on_error(),
            ):
                self.events = self.stage.events
                kept_workers.keeps_forked = not self.events.call_users_code()
                kind = RankData if trainer.world_size > 1 else TrainData
                self.data = kind(dataset, trainer, self.signals, self.requests, replay)
                self.resources.callback(self.data.close)
                self.splits = Splits(sources)
                self.splits.check_ranks()
                self._train_after_setup(resumes)
            self.poll_signal()
            self._serve_after_the_end()  # what `teardown` has requested
        self.poll_signal()
        # A signal came after the last update. Raise all the same, so that the script ends.
        if self.requests.signal:
            raise self.hand_over.exit or interruption(self.requests.signal)

    def _train_after_setup(self, resumes: bool) -> None:
        trainer, state = self.trainer, self.state
        materialize(trainer)
        self.hook_list = HookList(trainer)
        self.checkpoints.forget_earlier_runs(resumes)
        state.read_script(self.hook_list.first, self.goes_on(resumes))
        schedule_checks.check_targets(trainer)
        self.progress.clock.hold(0.0)
        for hook in self.events.listeners:
            triggers.use_clock(getattr(hook, 'trigger', None), self.progress.clock)
        self.job.look_at_earlier_jobs()
        has_loaded = self.load(resumes)
        for hook in self.own_hooks if has_loaded else ():
            hook.set_last(trainer.iteration, trainer.epoch)
        seed = state.script.seed = state.agree_on_seed()
        state.script.of_the_data = self.data.settings
        self.modes = TrainModes(trainer.model, trainer.optimizer)
        with loader_context.entered(loader_context.LoaderContext(seed)), self._placed():
            self._build(seed)
            if has_loaded:
                self.checkpoints.load_parts()
            else:
                self.data.divide()
            self.edited.take_effect(has_loaded)
            self.job.begin()
            with self._writing(trainer.iteration + 1 if resumes else 0):
                self._loop_and_close()

    def goes_on(self, resumes: bool) -> bool:
        return resumes and not self.internals.is_trial

    def load(self, resumes: bool) -> bool:
        """Give the trainer the state to start from. Return whether that is a checkpoint's."""
        if resumes:
            self.checkpoints.resume(self._branch)
        elif self._branch is not None:
            self._branch.load(self)
            _ranks.on_first(self.checkpoints.writer.store.start_over)
        else:
            self.checkpoints.start_anew()
        return resumes or self._branch is not None

    def place(self) -> Ranks:
        return place(self.trainer, self.device, trains=True)

    def _build(self, seed: int) -> None:
        """Add the parts that need the placed model, and the trainer as `setup` has left it."""
        trainer, hooks = self.trainer, self.events.hooks
        self.checkpoints.writer.note_initial_weights(trainer.model)
        trainer.optimizer_zero_grad()
        trainer.train_timer.clear()
        trainer.validate_timer.clear()
        self._save_and_stop_triggers = [*kinds.save_triggers(hooks), *kinds.stop_triggers(hooks)]
        self.pre_step = PreStep(self)
        self.recorder = Recorder(self, seed)
        self.update = update_class(trainer.model)(self)
        self.resources.enter_context(
            backward_without_autocast(
                trainer.model, trainer.precision, trainer.compile is not False
            )
        )
        self.resources.enter_context(recurrent.prepared(trainer.model, trainer.precision))
        self.validations = Validations(self)
        self.resources.callback(self.validations.close)
        self.final_validation = FinalValidation(self)
        self.asked_rate = AskedRate(self)
        self.edited = EditedRun(self)
        self.is_built = True

    @contextlib.contextmanager
    def _as_the_trainers_run(self) -> Iterator[None]:
        self.internals.run, self.stages.requests = self, self.requests
        try:
            with self.state.in_a_run():
                yield
        finally:
            self.internals.run = self.stages.requests = None
            self.checkpoints.writer.free_buffers()

    @contextlib.contextmanager
    def _placed(self) -> Iterator[None]:
        readback = preflight.choose_readback(self.device, self.events)
        self.ranks = self.place()
        self.stage = dataclasses.replace(self.stage, ranks=self.ranks, readback=readback)
        with self.stages.within(self.stage):
            try:
                yield
            except (KeyboardInterrupt, SystemExit):
                if self.phase is Phase.ENDED:  # all ranks have agreed on this signal
                    self.ranks.release()
                raise
            self.ranks.release()

    def open_writer(self, first_step: int) -> Untyped:
        if self.trainer.rank != 0:
            return SilentWriter()
        return open_writer(self.trainer.writer_cls, self.trainer.storage_dir, first_step)

    @contextlib.contextmanager
    def _writing(self, first_step: int) -> Iterator[None]:
        writer = self.open_writer(first_step)
        before, self.trainer.writer = self.trainer.writer, writer
        try:
            yield
        finally:
            self.trainer.writer = before
            writer.close()

    # Closing

    def _loop_and_close(self) -> None:
        """After a signal, raise once all is saved."""
        try:
            self.events.on_train_start()
            self.checkpoints.note_started()
            self.loop()
            self.phase = Phase.ENDED
            self.wait_for_background()
            self.poll_signal()
            self._serve_after_the_end()
            if not self.requests.signal:
                self.events.on_train_end()
                self._serve_after_the_end()
        except BaseException as error:
            self.phase = Phase.FAILED
            self._close(error)
            raise
        stop = None
        if number := self.requests.signal:
            _console.say(
                f'Stopped by {signal.Signals(number).name} at iteration {self.trainer.iteration}. '
                "Continue with resume='auto'."
            )
            stop = self.hand_over.exit or interruption(number)
        self._close(stop)
        self._serve_after_the_end()
        if stop is not None:
            raise stop

    def _close(self, error: BaseException | None) -> None:
        self.recorder.close()
        if self.checkpoints.is_saved and (error or self.job.outcome == 'interrupted'):
            for hook in self.events.summary_hooks:  # the resumed run finishes their intervals
                if isinstance(hook, SummaryHook):
                    hook.set_last(self.trainer.iteration, self.trainer.epoch)
        try:
            if error is None:
                self.checkpoints.writer.wait()
            else:
                with contextlib.suppress(Exception):  # `error` came first, and is the one to raise
                    self.checkpoints.writer.wait()
                self.events.clean_up(True, Hook.on_exception, error)
            self.events.clean_up(error is not None, Hook.close)
        finally:
            self.update.guard.reset()

    def _serve_after_the_end(self) -> None:
        """Serve what a closing event has requested."""
        self.agree()
        self.checkpoints.serve()
        self.hand_over.serve()

    @contextlib.contextmanager
    def _failing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            if self.phase is not Phase.ENDED:
                self.phase = Phase.FAILED
            raise

    def _warn_of_late_requests(self) -> None:
        if self.phase is Phase.ENDED and self.requests.pending.keys() & {Save, Rollback}:
            warnings.warn(
                'A save or rollback was requested too late, when the run was already shutting '
                'down, and is not carried out. Ask for it in on_train_end, on_exception or close.',
                stacklevel=2,
            )
