"""Turning the signals of schedulers and terminals into an orderly stop."""

import inspect
import mmap
import os
import signal
import threading
import time
import traceback
from types import FrameType

from padertrainer._types import Untyped

_NAMES = ('SIGTERM', 'SIGUSR1', 'SIGXCPU', 'SIGINT')
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
_DEFAULTS = (signal.SIG_DFL, signal.default_int_handler)


class TrainingInterrupted(SystemExit):
    """Raised by `train` after a signal, once the checkpoint is safe.

    Uncaught, it ends the process with the status 128 + the signal's number.
    """

    def __init__(self, signal_number: int = signal.SIGTERM) -> None:
        super().__init__(128 + signal_number)

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return type(self), (self.args[0] - 128,)


class CutShort(BaseException):
    """Leaves a validation or a replay, whose result a stopping run does not need."""


def interruption(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else TrainingInterrupted(number)


class Signals:
    """While entered, notes the first signal in `received`. A user's own handler stays in place."""

    _active: 'Signals | None' = None

    def __init__(self) -> None:
        self.received = 0
        self._previous: dict[int, Untyped] = {}
        self._interrupts = 0
        self._stopping = mmap.mmap(-1, 1)  # forked workers see it too

    def __enter__(self) -> 'Signals':
        if threading.current_thread() is threading.main_thread() and Signals._active is None:
            for number in _SIGNALS:
                if signal.getsignal(number) in _DEFAULTS:
                    self._previous[number] = signal.signal(number, self._note)
            Signals._active = self
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._previous.items():
            if signal.getsignal(number) == self._note:
                signal.signal(number, handler)
        self._stopping[0] = 0
        if Signals._active is self:
            Signals._active = None

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.received = self.received or number
        self._stopping[0] = 1
        if number == signal.SIGINT:
            self._interrupts += 1
            if self._interrupts > 1:
                raise KeyboardInterrupt
            os.write(2, b'\nSaving after this update. Press Ctrl-C again to leave at once.\n')

    def check(self) -> None:
        if self.received:
            raise CutShort

    def _outlive_signals(self, parent: int) -> None:
        """In a loader's worker: leave only when the training process asks for it."""
        while True:
            sender = signal.sigwaitinfo(self._previous).si_pid
            time.sleep(0.1)  # a signal to the whole group is noted by then
            if os.getppid() != parent or (sender == parent and not self._stopping[0]):
                os._exit(0)

    @classmethod
    def after_fork(cls) -> None:
        """Schedulers signal every process of a job, but the update still needs its examples."""
        active, cls._active = cls._active, None
        if active is not None:
            active.hand_over_to_child()

    def hand_over_to_child(self) -> None:
        frames = traceback.walk_stack(inspect.currentframe())
        is_worker = any('dataloader' in frame.f_globals.get('__name__', '') for frame, _ in frames)
        if self._previous and is_worker and hasattr(signal, 'sigwaitinfo'):
            signal.pthread_sigmask(signal.SIG_BLOCK, self._previous)
            threading.Thread(target=self._outlive_signals, args=[os.getppid()], daemon=True).start()
        for number, handler in self._previous.items():
            signal.signal(number, handler)


if hasattr(os, 'register_at_fork'):
    os.register_at_fork(after_in_child=Signals.after_fork)
