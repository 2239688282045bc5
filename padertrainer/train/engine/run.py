"""One call of `train`: it builds the parts, runs the loop and ends in order."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from padertrainer import _console, _ranks
from padertrainer._types import Dataset, UserHook
from padertrainer.checkpoint.lock import is_locked_here, locked
from padertrainer.data import loader_context
from padertrainer.data.position.validation_data import HasData, ValidationData
from padertrainer.summary.output import SilentWriter, open_writer
from padertrainer.summary.readback import AsyncReadback, Readback
from padertrainer.train import preflight
from padertrainer.train import trigger as triggers
from padertrainer.train.compute import devices
from padertrainer.train.distributed.agreement import Agreement
from padertrainer.train.engine import resuming
from padertrainer.train.engine.events import Events
from padertrainer.train.engine.keeper import Keeper
from padertrainer.train.engine.loop import loop
from padertrainer.train.engine.manual import ManualUpdate
from padertrainer.train.engine.requests import Requests
from padertrainer.train.engine.round import Round
from padertrainer.train.engine.splitting import SplittingUpdate
from padertrainer.train.engine.update import Update
from padertrainer.train.evaluation.final_validation import FinalValidation
from padertrainer.train.faults.guard import Guard
from padertrainer.train.faults.memory import can_split
from padertrainer.train.hooks import Hook, Phase
from padertrainer.train.inputs.train_data import TrainData
from padertrainer.train.listeners import roles_of, warn_of_rival_schedules
from padertrainer.train.saving import settings
from padertrainer.train.saving.run_folder import claim_folder
from padertrainer.train.signals.handlers import Signals, interruption

if TYPE_CHECKING:
    from padertrainer.train.engine.core import Engine


class Run:
    """Owns the phase, the requests, the clock, and the parts that the loop drives.

    The parts declared here exist from the end of `setup` on, which may still change the trainer.
    """

    events: Events
    feed: TrainData
    agreement: Agreement
    round: Round
    guard: Guard
    update: Update

    def __init__(
        self,
        engine: Engine,
        data: Dataset,
        own_hooks: list[UserHook],
        replay: bool,
        device: torch.device,
    ) -> None:
        self.engine, self.trainer, self.device = engine, engine.trainer, device
        self.phase = Phase.OPENING
        self.clock = triggers.Clock()
        self.requests = Requests(self.clock)
        self.signals = Signals()
        self.keeper = Keeper(self)
        self.final_validation = FinalValidation(self)
        self.readback = Readback()
        #: Hooks that were added for this run alone, such as the progress bar.
        self.own_hooks = own_hooks
        #: Whether the run began in format 1; see `DDP`.
        self.rounds_as_ddp = False
        self._data, self._replays = data, replay
        self._held_out: dict[int, ValidationData] = {}
        self._resources = contextlib.ExitStack()
        self._has_peers = _ranks.world_size() > 1
        self._foretelling: list[triggers.Trigger] = []

    @contextlib.contextmanager
    def in_phase(self, phase: Phase) -> Iterator[None]:
        before, self.phase = self.phase, phase
        try:
            yield
        finally:
            self.phase = before

    def held_out(self, hook: HasData) -> ValidationData:
        return self._held_out.setdefault(id(hook), ValidationData(hook))

    # From start to end

    def execute(self, resume: bool | str) -> None:
        trainer, engine = self.trainer, self.engine
        with self._resources as outer:
            outer.enter_context(self.signals)
            folder = trainer.storage_dir
            resumes = _ranks.on_first(lambda: claim_folder(folder, resume, outer))
            outer.enter_context(_ranks.ending_all_on_error())
            outer.callback(self._let_go)
            sources = [self._data, *(h.iterator for h in roles_of(trainer.hooks).validations)]
            with contextlib.ExitStack() as inner:
                scope = inner.enter_context(engine.stage('train', sources, self.own_hooks))
                inner.enter_context(self._failing_on_error())
                self._build(scope.events)
                outer.callback(self.feed.close)
                (resuming.resume if resumes else resuming.start_anew)(self)
                inner.enter_context(
                    loader_context.entered(loader_context.LoaderContext(engine.agree_on_seed()))
                )
                if resumes:
                    resuming.continue_position(self)
                    self.rounds_as_ddp = (engine.position or {}).get('rounds_as_ddp', False)
                preflight.set_train_mode(trainer.model)
                inner.enter_context(engine.placed(self.device, self._readback(), training=True))
                self._build_update(resumes)
                inner.enter_context(self._writing(trainer.iteration + 1 if resumes else 0))
                self._train()
            self.poll_signal()
            self.keeper.serve_after_the_end()
        self.poll_signal()
        if self.requests.signal:  # it came after the last round, and the script must not go on
            raise interruption(self.requests.signal)

    def _let_go(self) -> None:
        """The parts refer to each other, so what they hold would wait for the garbage collector."""
        self._data = None
        self._held_out.clear()
        self.keeper.close()

    def lock_folder_again(self) -> None:
        """The lock has gone with a folder that was moved or deleted."""
        if not is_locked_here(self.trainer.storage_dir):
            self._resources.enter_context(locked(self.trainer.storage_dir))

    @contextlib.contextmanager
    def _failing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            if self.phase is not Phase.ENDED:
                self.phase = Phase.FAILED
            raise

    def _build(self, events: Events) -> None:
        self.events = events
        self.feed = TrainData(self._data, self.trainer, self.requests, self.signals)
        self.agreement = Agreement(self.requests, self.feed, self.signals, self.clock, events)
        self._setup = settings.RunSettings(self.trainer, events.roles)
        self.engine.note_script(self._setup)
        warn_of_rival_schedules(events.roles, self.trainer)
        self.round = Round(self.trainer, events, self.requests, self.keeper.roll_back_if_agreed)
        self._foretelling = [*events.roles.save_triggers, *events.roles.stop_triggers]
        self.clock.hold(0.0)
        for hook in events.listeners:
            for part in triggers.parts(getattr(hook, 'trigger', None)):
                if isinstance(part, triggers.IntervalTrigger):
                    part.use_clock(self.clock)

    def _readback(self) -> Readback:
        if not devices.reads_asynchronously(self.device):
            return self.readback
        if impatient := self.events.needing_floats('post_step'):
            _console.say(
                f'{", ".join(type(hook).__name__ for hook in impatient)} makes the host wait for '
                'the device in every update, as post_step is promised floats. If it can take '
                'tensors, add the hook to roles.accept_tensors in its register_roles.'
            )
        else:
            self.readback = AsyncReadback()
        return self.readback

    def _build_update(self, resumes: bool) -> None:
        trainer, engine = self.trainer, self.engine
        self.keeper.note_initial_weights()
        trainer.optimizer_zero_grad()
        trainer.train_timer.clear()
        trainer.validate_timer.clear()
        self.guard = engine.new_guard(self.readback)
        splits = can_split(trainer.model, trainer.accumulation)
        if splits and not engine.scope.parallel.may_leave_alone:
            _console.say("With parallel='fsdp', split_example is not used.")
            splits = False
        kind = ManualUpdate if hasattr(trainer.model, 'manual_step') else Update
        parts = (self.guard, self.feed, self.requests, self.agreement)
        self.update = (SplittingUpdate if splits else kind)(
            trainer, engine.scope, engine.precision, *parts
        )
        if resumes and engine.position:
            self.guard.load_state_dict(engine.position['skipped'])
            if 'tally' in engine.position:
                self.update.weights.tally.load_state_dict(engine.position['tally'])
        engine.note_run_built()

    @contextlib.contextmanager
    def _writing(self, first_step: int) -> Iterator[None]:
        trainer = self.trainer
        writer = SilentWriter()
        if trainer.rank == 0:
            writer = open_writer(trainer.writer_cls, trainer.storage_dir, first_step)
        before, trainer.writer = trainer.writer, writer
        try:
            yield
        finally:
            trainer.writer = before
            writer.close()

    def _train(self) -> None:
        """Run the loop between its opening and closing events."""
        try:
            self.events.on_train_start()
            self._setup.note_started(self.trainer.model)
            loop(self)
            self.phase = Phase.ENDED
            self.settle()
            self.poll_signal()
            self.keeper.serve_after_the_end()
            if not self.requests.signal:
                self.events.on_train_end()
                self.keeper.serve_after_the_end()
        except BaseException as error:
            self.phase = Phase.FAILED
            with contextlib.suppress(Exception):  # the first error is the one to raise
                self.keeper.wait()
            self._close(error)
            raise
        stop = None
        if number := self.requests.signal:
            name = signal.Signals(number).name
            _console.say(f"{name} at iteration {self.trainer.iteration}. Go on with resume='auto'.")
            stop = interruption(number)
        self._close(stop)
        self.keeper.serve_after_the_end()
        if stop is not None:
            raise stop

    def _close(self, error: BaseException | None) -> None:
        try:
            if error is not None:
                self.events.clean_up(True, Hook.on_exception, error)
            self.events.clean_up(error is not None, Hook.close)
        finally:
            self.guard.reset()

    # Around each update

    def seek(self) -> bool:
        """See `TrainData.seek`. The validation data may share objects with it, and must not move."""
        with contextlib.ExitStack() as stack:
            for hook in self.events.roles.validations:
                stack.enter_context(self.held_out(hook).rewound())
            return self.feed.seek(self._replays, self._note_replayed)

    def _note_replayed(self) -> None:
        for listener in self.events.roles.replay_listeners:
            listener()
        if not self._has_peers:
            self.signals.check()

    def poll_signal(self) -> None:
        """Turn a signal that has arrived into a request."""
        self.requests.signal = self.requests.signal or self.signals.received

    def count_update(self) -> None:
        self.keeper.note_update()
        if self.agreement.is_quiet:  # the time is rank 0's, and a signal waits for the next update
            return
        self.clock.hold()
        if self.signals.received:
            self.poll_signal()

    def may_save(self) -> bool:
        """Whether the coming round can save, as far as that can be foreseen."""
        asked = self.requests
        if asked.is_pending or (self._has_peers and not self.agreement.is_quiet):
            return True
        iteration, epoch = self.trainer.iteration, self.trainer.epoch
        for trigger in self._foretelling:  # noqa: SIM110 (faster than any)
            if triggers.may_fire(trigger, iteration, epoch):
                return True
        return False

    def report_update(self, seconds: float) -> None:
        self.trainer.train_timer.timings['time_per_iteration'].append(seconds)
        if self.readback.is_async and not self.requests.rollback:  # which drops a late NaN
            self.readback.poll()
        self.keeper.poll(self.clock.read())
        if self.guard.drops_bad_updates:
            self.update.weights.log_totals(skipped_updates=self.guard.skipped)
        elif self.update.weights.tally.totals:
            self.update.weights.log_totals()
        self.feed.watch(seconds)

    def settle(self) -> None:
        """Wait for the values that are read late, and for a checkpoint that is being written."""
        self.readback.drain()
        self.keeper.wait()
        self.keeper.check_folder()
