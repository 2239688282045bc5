"""Noticing a run that stands still."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import mmap
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from padertrainer._checks import flag, positive
from padertrainer._types import Example, Output, UserValue
from padertrainer.train.hooks.base import Hook, Priority
from padertrainer.train.hooks.services import Phase, services_of

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer

#: Two real-time signals. The number of the second becomes the exit status.
_SHOW_STACKS, _EXIT = 61, 62


class WatchdogHook(Hook):
    """Reports when no batch has been finished for `seconds`, from `setup` to `teardown`.

    Each rank then prints once what it is doing, and the stacks of all its threads. Batches that
    are validated, or loaded again for a resume, count as progress. With `exit=True`, the process
    then ends with the status 62, without saving. A second process keeps the time, so the hook also
    works while native code holds Python's global lock. It needs Linux.
    """

    accepts_tensors = True

    def __init__(self, seconds: float = 600, exit: bool = False) -> None:
        if sys.platform != 'linux':
            raise RuntimeError('WatchdogHook needs Linux. Leave it out here.')
        self.seconds, self.exit = positive('seconds', seconds), flag('exit', exit)
        self._progress = memoryview(bytearray(8)).cast('Q')
        self._running = contextlib.ExitStack()

    @property
    def priority(self) -> int:
        return Priority.SUMMARY + 200  # start first, as the other hooks' `setup` may stall too

    def note_progress(self) -> None:
        self._progress[0] += 1

    def on_train_batch_end(self, trainer: Trainer, example: Example) -> None:
        self.note_progress()

    def on_evaluation_batch_end(
        self, trainer: Trainer, example: Example, model_output: Output, review: UserValue
    ) -> None:
        self.note_progress()

    def _owns(self, trainer: Trainer, stage: str) -> bool:
        return stage == 'train' or services_of(trainer).phase is Phase.IDLE

    def setup(self, trainer: Trainer, stage: str) -> None:
        # a hook evaluates during a run, which is already watched
        if not self._owns(trainer, stage):
            return
        self._running.close()
        stack = self._running
        counter, stacks = (stack.enter_context(tempfile.TemporaryFile('a+b')) for _ in range(2))  # noqa: SIM115
        counter.truncate(8)
        self._progress = memoryview(mmap.mmap(counter.fileno(), 8)).cast('Q')
        stack.callback(setattr, self, '_progress', memoryview(bytearray(8)).cast('Q'))
        faulthandler.register(_SHOW_STACKS, stacks, all_threads=True)
        stack.callback(faulthandler.unregister, _SHOW_STACKS)
        # Make C's `_exit` the signal handler. It works while Python is stuck, and its argument, the
        # signal's number, becomes the exit status.
        libc = ctypes.CDLL(None)
        libc.signal(_EXIT, libc['_exit'])
        files = (counter.fileno(), stacks.fileno())
        arguments = (
            os.getpid(),
            trainer.rank,
            self.seconds,
            *files,
            _SHOW_STACKS,
            _EXIT * self.exit,
        )
        script = Path(__file__).with_name('watchdog_process.py')
        watcher = subprocess.Popen(
            [sys.executable, '-I', '-S', script, *map(str, arguments)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=files,
        )
        stack.callback(watcher.wait)
        stack.callback(watcher.kill)

    def teardown(self, trainer: Trainer, stage: str) -> None:
        if self._owns(trainer, stage):
            self._running.close()
