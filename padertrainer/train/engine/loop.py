"""The training loop."""

import contextlib
import signal
from pathlib import Path
from time import perf_counter
from typing import Any

from padertrainer import _console, _ranks
from padertrainer.summary.late import LateReader
from padertrainer.train import trigger as triggers
from padertrainer.train.compute import devices
from padertrainer.train.engine import resuming
from padertrainer.train.engine.feed import Feed
from padertrainer.train.engine.saving import Saver
from padertrainer.train.engine.signals import CutShort, Signals, interruption
from padertrainer.train.engine.update import ManualUpdate, Update
from padertrainer.train.faults.guard import Guard
from padertrainer.train.faults.stopping import is_stop
from padertrainer.train.hooks import (
    CheckpointHook,
    ProgressBarHook,
    StopTrainingHook,
    SummaryHook,
    ValidationHook,
)
from padertrainer.train.hooks.base import is_a
from padertrainer.train.optimizer import by_name


class Run:
    """One call of `train`. It can be saved and resumed at one point: in the `pre_step` round."""

    def __init__(self, trainer: Any, data: Any, signals: Signals) -> None:
        self.trainer = trainer
        self.events = trainer._events
        self.signals = signals
        self.feed = Feed(trainer, data)
        self.saver = Saver(trainer)
        self.guard = Guard(trainer)
        self.clock = triggers.Clock()
        self.clock.held = 0.0
        self.late: LateReader | None = None
        self.has_peers = _ranks.world_size() > 1
        self.started = self.failed = False
        #: Inside a round, the number of hooks still to come; else None.
        self.hooks_to_come: int | None = None
        #: For the first round of a resumed run: the random state and `hooks_to_come` when saved.
        self.repeated: tuple[Any, int] | None = None
        self.is_saved = False
        self._signal = 0
        self._all_ranks_save = self._finished = False
        self._save_asked = False  # maybe on this rank alone

        hooks = self.events.owners
        self.summaries = [
            h for h in hooks if is_a(h, 'SummaryHook') and not is_a(h, 'ValidationHook')
        ]
        self.shows_progress = any(isinstance(hook, ProgressBarHook) for hook in hooks)
        self._saves = any(is_a(hook, 'CheckpointHook') for hook in hooks)
        savers = (CheckpointHook, StopTrainingHook, ValidationHook)
        self._saving_triggers = [hook.trigger for hook in hooks if isinstance(hook, savers)]
        for hook in hooks:
            for part in triggers.parts(getattr(hook, 'trigger', None)):
                if isinstance(part, triggers.IntervalTrigger):
                    part._clock = self.clock

    def loop(self) -> None:
        trainer, events, feed = self.trainer, self.events, self.feed
        while self._round():
            if feed.must_seek:
                resuming.seek(self, self._tick)
            start = perf_counter()
            if not feed.in_epoch:
                events.on_train_epoch_start()
                feed.begin_epoch()
            self.update(feed.window())
            trainer.iteration += 1
            self.is_saved = False
            self.clock.held = self.clock.elapsed()
            self._signal = self.signals.received
            has_more = feed.fetch(mark=self._may_save())
            self._after_update(perf_counter() - start)
            if not self._agree(has_more):
                feed.end_epoch()
                events.on_train_epoch_end()
                trainer.epoch += 1

    def _round(self) -> bool:
        """Call `pre_step` on all hooks, save if need be, and return whether to go on."""
        events, methods = self.events, self.events.table['pre_step']
        self.hooks_to_come = len(methods)
        try:
            for method in methods:
                if self.repeated is not None:
                    resuming.continue_random(self)
                self.hooks_to_come -= 1
                try:
                    method(self.trainer)
                except Exception as error:
                    events.absorb(error)
            if self.repeated is not None:
                resuming.continue_random(self)
        except CutShort:  # the resume starts this hook again
            self.hooks_to_come += 1
            self.saver.wanted = True
            self._signal = self.signals.received
        if self.is_saved or not self.feed.in_epoch:  # else a signal waits for the next mark
            self._signal = self.signals.received or self._signal
        self._agree(True)
        leaves = events.stop or self._signal
        if self.saver.wanted or (leaves and self._saves and not self.is_saved):
            self.save()
        self.hooks_to_come = None
        return not leaves

    def _may_save(self) -> bool:
        """Whether the coming round can save, as far as that can be foreseen."""
        if self.has_peers or self._signal or self.events.stop or self._save_asked:
            return True
        iteration, epoch = self.trainer.iteration, self.trainer.epoch
        for trigger in self._saving_triggers:  # noqa: SIM110 (faster than any)
            if triggers.may_fire(trigger, iteration, epoch):
                return True
        return False

    def _agree(self, has_more: bool) -> bool:
        """Share with all ranks what only one may know. Return whether all have more data."""
        wanted, self._save_asked = self.saver.wanted or self._save_asked, False
        if not self.has_peers:
            self.saver.wanted = wanted
            return has_more
        more, stop, number, wishes, seconds = _ranks.columns(
            has_more, self.events.stop, self._signal, wanted, self.clock.read()
        )
        self.events.stop, self.saver.wanted = any(stop), any(wishes)
        self._signal, self.clock.held = int(max(number)), seconds[0]
        return all(more)

    def _tick(self) -> None:
        if not self.has_peers:
            self.signals.check()

    def _after_update(self, seconds: float) -> None:
        self.trainer.train_timer.timings['time_per_iteration'].append(seconds)
        if self.late is not None:
            self.late.poll()
        if self.saver.job is not None:
            self.saver.poll()
        if self.guard.screens:  # a count, not a mean
            for hook in self.summaries:
                hook.summary['scalars']['skipped_updates'] = [self.guard.skipped] * (
                    self.trainer.rank == 0
                )
        self.feed.watch(seconds)

    def settle(self) -> None:
        """Wait for the values that are read late, and for a checkpoint that is being written."""
        if self.late is not None:
            self.late.drain()
        self.saver.wait()

    def save(self) -> None:
        """Have the trainer save, on all ranks at once."""
        self._all_ranks_save = True
        try:
            self.trainer.save_checkpoint()
        finally:
            self._all_ranks_save = False
        self.saver.wanted, self.is_saved = False, True

    def write(self, path: Path, may_lag: bool) -> None:
        """Do what `save_checkpoint` asks for, or put it off until the run can be resumed."""
        trainer = self.trainer
        resumable = self.hooks_to_come is not None and trainer.stage == 'train'
        at_once = self._all_ranks_save or (resumable and not self.has_peers)
        is_default = path == trainer.default_checkpoint_path()
        if at_once:
            self.settle()
            trainer._parallel.check_agreement()
            trainer._position = resuming.position(self)
            self.saver.save(path, trainer._position, is_default, may_lag and self._all_ranks_save)
        elif not is_default:
            self.saver.save(path, None, in_store=False)
        elif not self._finished:
            self._save_asked = True
        elif not self.has_peers:
            self.saver.save(path, resuming.last_position(trainer), in_store=True)

    def _start(self) -> None:
        trainer = self.trainer
        if devices.reads_late(trainer.device) and self._can_read_late():
            self.late = self.guard.late = LateReader()
        for hook in self.summaries:
            hook._late = self.late
        for wrapper in by_name(trainer.optimizer).values():
            wrapper._may_wait = self.late is None
        manual = hasattr(trainer.model, 'manual_step')
        self.update = (ManualUpdate if manual else Update)(trainer, self.guard)
        self.started = True

    def _can_read_late(self) -> bool:
        """A user's `post_step` is promised floats, and dropping an update needs its norm."""
        owners = [getattr(method, '__self__', method) for method in self.events.table['post_step']]
        return not self.guard.screens and all(type(owner) is SummaryHook for owner in owners)

    def execute(self) -> None:
        """Run the loop between its opening and closing events."""
        events = self.events
        try:
            self._start()
            events.on_train_start()
            try:
                self.loop()
            except CutShort:  # while replaying: the checkpoint is still the one just loaded
                self._signal = self.signals.received
            except Exception as error:
                if self.has_peers or not is_stop(error):
                    raise
                self._stop_within_update()
            self._finished = True
            self.settle()
            self._signal = self._signal or self.signals.received
            self._agree(True)  # no rank goes on before the files are there
            if not self._signal:
                events.on_train_end()
        except BaseException as error:
            self.failed = True
            with contextlib.suppress(Exception):  # the first error is the one to raise
                self.saver.wait()
            self._close(error)
            raise
        if self._signal:
            name = signal.Signals(self._signal).name
            _console.say(f"{name} at iteration {self.trainer.iteration}. Go on with resume='auto'.")
            stop = interruption(self._signal)
            self._close(stop)
            raise stop
        self._close(None)

    def _stop_within_update(self) -> None:
        """The model or the data raised StopTraining: keep the weights of the last whole update."""
        self.trainer.model.zero_grad()
        if self._saves and not self.is_saved:
            self.settle()
            self.saver.save(self.trainer.default_checkpoint_path(), None, in_store=True)

    def _close(self, error: BaseException | None) -> None:
        self.hooks_to_come = None
        try:
            if error is not None:
                self.events.call_all('on_exception', error, failed=True)
            self.events.call_all('close', failed=error is not None)
        finally:
            for hook in self.summaries:
                hook._late = None
            for wrapper in by_name(self.trainer.optimizer).values():
                wrapper._may_wait, wrapper._halted = True, None
