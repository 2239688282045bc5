"""Keeping the processes that load data alive through a signal to the whole job.

Schedulers and terminals signal every process, but the last update still needs its examples. A
worker that gets a signal therefore looks whether the training process is stopping too, which it
says by a file, and then lets the signal pass. Handlers are used, not a mask: a program that
the worker starts would inherit that, and could not be terminated.
"""

# ruff: noqa: SLF001 (neither torch nor the fork server has a public hook for a worker's start)

import contextlib
import multiprocessing
import multiprocessing.forkserver
import multiprocessing.popen_fork
import os
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

from torch.utils.data._utils import signal_handling

_NAMES = ('SIGTERM', 'SIGUSR1', 'SIGXCPU', 'SIGINT')
SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
DEFAULTS = (signal.SIG_DFL, signal.default_int_handler)
#: The training process, for workers that are started afresh and so inherit nothing else.
_VARIABLE = 'PADERTRAINER_TRAINING_PROCESS'
#: The training process notices a signal only between two native calls, which can be long. But
#: pools end their workers with SIGTERM, and a user who presses Ctrl-C is waiting.
_SECONDS_TO_NOTICE, _SECONDS_IF_AWAITED = 30.0, 0.3


def _notice(pid: int) -> Path:
    in_memory = os.access('/dev/shm', os.W_OK)  # a busy disk can take seconds to create a file
    return Path('/dev/shm' if in_memory else tempfile.gettempdir(), f'.padertrainer_{pid}_stops')


#: The class behind `Process.terminate`, also in the fork of multiprocessing that pathos uses.
_POPEN_MODULES = ('multiprocessing.popen_fork', 'multiprocess.popen_fork')
_terminators: dict[type, object] = {}


def announce_stop() -> None:
    """From now on workers let signals pass, so a pool that ends its own must kill them."""
    with contextlib.suppress(OSError):
        _notice(os.getpid()).touch(exist_ok=False)
    for name in _POPEN_MODULES:
        if name in sys.modules and (popen := sys.modules[name].Popen) not in _terminators:
            _terminators[popen], popen.terminate = popen.terminate, popen.kill


@contextlib.contextmanager
def protected() -> Iterator[None]:
    """Workers that `multiprocessing` starts within the block outlive an announced stop."""
    preloaded = multiprocessing.forkserver._forkserver._preload_modules  # type: ignore[attr-defined]
    if __name__ not in preloaded:  # torch's workers leave when their fork server dies
        multiprocessing.set_forkserver_preload([*preloaded, __name__])
    _withdraw_notice()  # of a killed process with the same number
    os.environ[_VARIABLE] = str(os.getpid())
    try:
        yield
    finally:
        os.environ.pop(_VARIABLE, None)
        _withdraw_notice()


def _withdraw_notice() -> None:
    with contextlib.suppress(OSError):
        _notice(os.getpid()).unlink()
    while _terminators:
        popen, terminate = _terminators.popitem()
        popen.terminate = terminate  # type: ignore[attr-defined]


class Survivor:
    """The signal handler of a worker. Unless the run is stopping, a signal has its usual effect."""

    def __init__(self, trainer_pid: int, leaves_quietly: bool) -> None:
        self._notice, self._leaves_quietly = _notice(trainer_pid), leaves_quietly

    def __call__(self, number: int, frame: FrameType | None) -> None:
        is_awaited = number in (signal.SIGTERM, signal.SIGINT)
        # Counted in naps, so that time in which the machine stands still does not count.
        for _ in range(round(100 * (_SECONDS_IF_AWAITED if is_awaited else _SECONDS_TO_NOTICE))):
            time.sleep(0.01)
            if self._notice.exists():
                return
        if number == signal.SIGINT:
            raise KeyboardInterrupt
        if number == signal.SIGTERM and self._leaves_quietly:
            os._exit(0)
        signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)


def is_default(handler: object) -> bool:
    return handler in DEFAULTS or isinstance(handler, Survivor)


def become_worker(trainer_pid: int, of_torch: bool = False) -> None:
    """Called in a new process. Torch expects its workers to end without an error on SIGTERM."""
    survivor = Survivor(trainer_pid, leaves_quietly=of_torch)
    for number in SIGNALS:
        if is_default(signal.getsignal(number)):
            signal.signal(number, survivor)


def _set_up_torchs_worker() -> None:
    """Every DataLoader's worker calls this, also one that was started before `train`."""
    _torchs_own_set_up()
    if (parent := multiprocessing.parent_process()) is not None and parent.pid is not None:
        become_worker(parent.pid, of_torch=True)


_torchs_own_set_up = signal_handling._set_worker_signal_handlers
signal_handling._set_worker_signal_handlers = _set_up_torchs_worker

if os.environ.get(_VARIABLE) == str(os.getppid()) and 'from multiprocessing' in str(sys.orig_argv):
    with contextlib.suppress(ValueError):  # imported in another thread than the main one
        become_worker(os.getppid())
