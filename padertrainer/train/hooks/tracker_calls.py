"""Calling a tracker's client so that it neither changes the training nor holds up an exit."""

import atexit
import contextlib
import contextvars
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping

from padertrainer import _random

#: After a signal, how long all trackers' calls may take together, and then the process's exit.
SECONDS_FOR_CALLS, SECONDS_AT_EXIT = 6.0, 2.5


class Calls:
    """Makes one call at a time, in a daemon thread that the training thread waits for.

    Nothing trains meanwhile, so the random numbers that the client draws can be taken back. Once
    `has_signal()` is true, the waits take `seconds` in all. During a call, the variables of
    `environment` are set, unless the user has set them.
    """

    def __init__(
        self, has_signal: Callable[[], bool], seconds: float, environment: Mapping[str, str]
    ) -> None:
        self.has_signal, self._environment = has_signal, environment
        self._seconds = self._seconds_left = seconds
        self._thread: threading.Thread | None = None
        #: False once the caller has left. A call with many requests should then make no more.
        self.is_awaited = False

    def make(self, function: Callable[[], None]) -> None:
        """Raise what `function` raises, or TimeoutError if the time after a signal is up."""
        errors: list[BaseException] = []

        def call() -> None:
            try:
                function()
            except BaseException as error:
                errors.append(error)

        if self.settle() and self._seconds_left > 0:
            with _random.preserved(), _defaults(self._environment):
                context, self.is_awaited = contextvars.copy_context(), True
                self._thread = threading.Thread(target=context.run, args=(call,), daemon=True)
                try:
                    self._thread.start()
                    has_ended = self._wait()
                finally:
                    self.is_awaited = False
            if errors:
                raise errors[0]
            if has_ended:
                return
        raise TimeoutError('The service has not answered in the seconds after the signal.')

    def settle(self) -> bool:
        """Wait for a call that was left after a signal. Return whether none is under way."""
        if not self.has_signal():  # its own handler has returned, and the run goes on
            self._seconds_left = self._seconds
        if self._thread is None:
            return True
        with _random.preserved():
            return self._wait()

    def _wait(self) -> bool:
        while self._thread is not None and self._thread.is_alive():
            if self._seconds_left <= 0:
                return False
            start = time.monotonic()
            self._thread.join(0.05)
            self._seconds_left -= (time.monotonic() - start) * self.has_signal()
        self._thread = None
        return True


@contextlib.contextmanager
def _defaults(environment: Mapping[str, str]) -> Iterator[None]:
    added = {name: value for name, value in environment.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


def briefly_at_exit(function: Callable[[], None]) -> None:
    """Call `function` before the exit handlers that exist now, and wait only briefly for it."""
    is_exiting = threading.Event()

    def call() -> None:
        is_exiting.wait()
        with contextlib.suppress(Exception, SystemExit):
            function()

    def wait() -> None:
        is_exiting.set()
        thread.join(SECONDS_AT_EXIT)

    thread = threading.Thread(target=call, daemon=True)
    thread.start()  # Python 3.12 starts no thread during the exit
    atexit.register(wait)
