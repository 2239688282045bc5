"""One call of `train`: its parts, its phase, and the order in which it ends."""

import contextlib
import signal
from collections.abc import Callable, Iterator

from padertrainer import _console
from padertrainer.train import trigger as triggers
from padertrainer.train.core.events import PreStep
from padertrainer.train.core.progress import Progress
from padertrainer.train.core.requests import Requests, Save, Stop
from padertrainer.train.core.stages import Stage
from padertrainer.train.core.state import Reason, State
from padertrainer.train.core.strategy import SingleDevice
from padertrainer.train.core.update import Update
from padertrainer.train.hooks.base import Hook
from padertrainer.train.hooks.services import Phase
from padertrainer.train.inputs.train_data import TrainData
from padertrainer.train.signals.handlers import Signals, interruption
from padertrainer.train.trainer_like import TrainerLike


class Run:
    """Owns the phase, and holds the parts that the loop drives.

    A feature changes what a run does by wrapping one of the calls that `__init__` lists:
    ``run.serve = functools.partial(wrapper, run.serve)``. The wrapper gets the inner call as its
    first argument, and may skip it, repeat it or do something around it. `Update` has such calls
    too. A feature that is off wraps nothing, and so costs nothing.
    """

    def __init__(self, trainer: TrainerLike) -> None:
        self.trainer = trainer
        self.phase = Phase.OPENING
        self.requests, self.state, self.progress = Requests(), State(), Progress(trainer)
        self.signals = Signals()
        self.strategy = SingleDevice()
        #: After a resume, go to the saved place in the data. Return whether that epoch goes on.
        self.seek: Callable[[], bool] = self._seek
        self.begin_epoch: Callable[[], None] = self._begin_epoch
        self.end_epoch: Callable[[], None] = self._end_epoch
        #: Each is called after each update, to look at what has happened in the background.
        self.polls: list[Callable[[], None]] = []
        #: Wait for all that is going on in the background.
        self.settle: Callable[[], None] = self._settle
        #: Called between updates, once the ranks agree on the requests. Return whether to go on.
        self.serve: Callable[[], bool] = self._serve
        #: Called last with the error that ends the run, or None.
        self.close: Callable[[BaseException | None], None] = self._close

    def equip(self, stage: Stage, data: TrainData, update: Update) -> None:
        """Add the parts that can only be built after `setup`, which may change the trainer."""
        self.stage, self.data, self.update = stage, data, update
        self.events, self.strategy, roles = stage.events, stage.strategy, stage.events.roles
        self.pre_step = pre_step = PreStep(self.trainer, self.events, self.requests)
        self._save_and_stop_triggers = [*roles.save_triggers, *roles.stop_triggers]
        add, resume, rollback = self.state.add, Reason.RESUME, Reason.ROLLBACK
        add('feed', data.state_dict, {resume: data.load_state_dict}, per_rank=True)
        add('totals', self.progress.state_dict, {resume: self.progress.load_state_dict})
        add('pre_step', pre_step.state_dict, dict.fromkeys(Reason, pre_step.load_state_dict))
        add('random', pre_step.random_state, {resume: pre_step.load_random_state}, per_rank=True)
        add('update', None, {rollback: lambda _: update.note_optimizers()})

    @contextlib.contextmanager
    def in_phase(self, phase: Phase) -> Iterator[None]:
        """Set the phase for the time of the block, unless the run has failed."""
        before = self.phase
        self.phase = before if before is Phase.FAILED else phase
        try:
            yield
        finally:
            self.phase = before

    # Around each update

    def _seek(self) -> bool:
        def note_replayed_example() -> None:
            for listener in self.events.roles.replay_listeners:
                listener()
            if not self.strategy.has_peers:
                self.signals.check()

        return self.data.seek(note_replayed_example)

    def _begin_epoch(self) -> None:
        self.data.announce_epoch()
        self.events.on_train_epoch_start()
        self.data.begin_epoch()

    def _end_epoch(self) -> None:
        self.data.end_epoch()
        self.count_epoch()

    def count_epoch(self) -> None:
        self.events.on_train_epoch_end()
        self.progress.count_epoch()

    def count_update(self) -> None:
        self.progress.count_update(self.update.counts)
        self.state.is_saved = False
        if not self.strategy.can_skip_sync:  # else the time and signals came with the gradients
            self.progress.clock.hold()
            if self.signals.received:
                self.poll_signal()

    def may_save(self) -> bool:
        """Return whether a save can happen before the next update, as far as that is known."""
        if self.requests.pending or self.strategy.peer_may_ask:
            return True
        iteration, epoch = self.trainer.iteration, self.trainer.epoch
        for trigger in self._save_and_stop_triggers:  # noqa: SIM110 (faster than any)
            if triggers.may_fire(trigger, iteration, epoch):
                return True
        return False

    def _settle(self) -> None:
        self.stage.readback.drain()

    def poll_signal(self) -> None:
        """Turn a signal that has arrived into a request to stop."""
        if self.signals.received:
            self.requests.add(Stop(self.signals.received))

    def _serve(self) -> bool:
        if not self.requests.pending:
            return True
        stops = Stop in self.requests.pending
        if stops and self.events.roles.saves_at_end and not self.state.is_saved:
            self.requests.add(Save(is_extra=True), is_agreed=True)
        self.requests.serve()
        return not stops

    # From the first event to the last

    def train(self, loop: Callable[[], None]) -> None:
        """Call `loop` and then the closing events. After a signal, raise once all is saved."""
        try:
            loop()
            self.phase = Phase.ENDED
            self.settle()
            self.poll_signal()
            self.serve_after_the_end()
            if not self.requests.signal:
                self.events.on_train_end()
                self.serve_after_the_end()
        except BaseException as error:
            self.phase = Phase.FAILED
            self.close(error)
            raise
        stop = None
        if number := self.requests.signal:
            _console.say(
                f'Stopped by {signal.Signals(number).name} at iteration {self.trainer.iteration}. '
                "Continue with resume='auto'."
            )
            stop = interruption(number)
        self.close(stop)
        self.serve_after_the_end()
        if stop is not None:
            raise stop

    def _close(self, error: BaseException | None) -> None:
        if error is not None:
            self.events.clean_up(True, Hook.on_exception, error)
        self.events.clean_up(error is not None, Hook.close)

    def serve_after_the_end(self) -> None:
        """Serve what a closing event has requested."""
        self.strategy.agree()
        self.requests.serve()
