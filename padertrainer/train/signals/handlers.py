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
    """While entered, notes the first signal in `received`. A user's own handler stays in place."""

    _active: 'Signals | None' = None

    def __init__(self) -> None:
        self.received = 0
        self._previous: dict[int, Untyped] = {}
        self._interrupts = 0
        self._protection = contextlib.ExitStack()

    def __enter__(self) -> 'Signals':
        if threading.current_thread() is threading.main_thread() and Signals._active is None:
            self._protection.enter_context(workers.protected())
            for number in workers.SIGNALS:
                if workers.is_default(signal.getsignal(number)):
                    self._previous[number] = signal.signal(number, self._note)
            Signals._active = self
        return self

    def __exit__(self, *error: object) -> None:
        self.restore_handlers()
        self._protection.close()
        if Signals._active is self:
            Signals._active = None

    def restore_handlers(self) -> None:
        for number, handler in self._previous.items():
            if signal.getsignal(number) == self._note:
                signal.signal(number, handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.received = self.received or number
        workers.announce_stop()
        if number == signal.SIGINT:
            self._interrupts += 1
            if self._interrupts > 1:
                raise KeyboardInterrupt
            with contextlib.suppress(OSError):  # Ctrl-C has also ended the reader of a pipe
                os.write(2, b'\nSaving after this update. Press Ctrl-C again to leave at once.\n')

    def check(self) -> None:
        if self.received:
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
