"""Turning the signals of schedulers and terminals into an orderly stop."""

import contextlib
import inspect
import os
import signal
import threading
import traceback
from types import FrameType

from padertrainer._types import Untyped
from padertrainer.train.signals import workers


class TrainingInterrupted(SystemExit):
    """Raised by `train` after a signal, once the checkpoint is safe.

    Uncaught, it ends the process with the status 128 + the signal's number.
    """

    def __init__(self, signal_number: int = signal.SIGTERM) -> None:
        super().__init__(128 + signal_number)

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return type(self), (self.args[0] - 128,)


class Interrupted(BaseException):
    """Leaves work that a stopping run does not need, such as a validation or a replay."""


def interruption(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else TrainingInterrupted(number)


class Signals:
    """While entered, notes signals. A script's own handler is put off until `call_handlers`."""

    _active: 'Signals | None' = None

    def __init__(self) -> None:
        #: The first signal that ends the run, or 0.
        self.stop = 0
        #: The signals whose own handlers have yet to be called.
        self.held: list[int] = []
        self._previous: dict[int, Untyped] = {}
        self._interrupts = 0
        self._protection = contextlib.ExitStack()

    @property
    def received(self) -> int:
        """A signal that the run must be saved for, or 0."""
        return self.stop or next(iter(self.held), 0)

    def __enter__(self) -> 'Signals':
        if threading.current_thread() is threading.main_thread() and Signals._active is None:
            self._protection.enter_context(workers.protected())
            for number in workers.SIGNALS:
                self._take(number)
            Signals._active = self
        return self

    def _take(self, number: int) -> None:
        if workers.is_ours_to_take(number) and signal.getsignal(number) != self._note:
            self._previous[number] = signal.getsignal(number)  # first, as `_note` reads it
            signal.signal(number, self._note)

    def __exit__(self, *error: object) -> None:
        self.restore_handlers()
        self._protection.close()
        if Signals._active is self:
            Signals._active = None
        while self.held:  # they came too late for the run, or it has failed
            self._call_next_handler()

    def call_handlers(self) -> None:
        while self.held:
            self._take(self._call_next_handler())  # the handler may have installed another

    def _call_next_handler(self) -> int:
        number = self.held.pop(0)
        if callable(handler := self._previous[number]):
            handler(number, inspect.currentframe())
        return number

    def restore_handlers(self) -> None:
        for number, handler in self._previous.items():
            if signal.getsignal(number) == self._note:
                signal.signal(number, handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if workers.is_default(self._previous[number]):
            self.stop = self.stop or number
        elif number not in self.held:
            self.held.append(number)
        workers.announce_stop()
        if number == signal.SIGINT:
            self._interrupts += 1
            if self._interrupts > 1:
                raise KeyboardInterrupt
            with contextlib.suppress(OSError):  # Ctrl-C has also ended the reader of a pipe
                os.write(2, b'\nSaving after this update. Press Ctrl-C again to leave at once.\n')

    def check(self) -> None:
        if self.stop:
            raise Interrupted

    @classmethod
    def after_fork(cls) -> None:
        """Give a child process its usual handlers back, or a worker's if the data started it."""
        active, cls._active = cls._active, None
        if active is not None:
            active.restore_handlers()
            frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
            if workers.is_started_by_the_data(frames):
                workers.become_worker(os.getppid())


if hasattr(os, 'register_at_fork'):
    os.register_at_fork(after_in_child=Signals.after_fork)
