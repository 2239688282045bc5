"""Keeping the processes that load data alive through a signal to the whole job.

Schedulers and terminals signal every process, but the last update still needs its batches. A
worker that gets a signal therefore looks for a file by which the training process announces that
it is stopping, and ignores the signal if the file appears. This is done with handlers and not with
a signal mask, because a program that the worker starts would inherit the mask and could not be
terminated.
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
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FrameType
from typing import TypeVar

from torch.utils.data._utils import signal_handling

_NAMES = ('SIGTERM', 'SIGUSR1', 'SIGUSR2', 'SIGXCPU', 'SIGINT')
SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
DEFAULTS = (signal.SIG_DFL, signal.default_int_handler)
#: Holds the training process's id, for spawned workers, which inherit only the environment.
_VARIABLE = 'PADERTRAINER_TRAINING_PROCESS'
#: How long a worker waits for the announcement. The training process notices a signal only between
#: two native calls, which can be long. The short wait is for SIGTERM, with which pools end their
#: workers, and for Ctrl-C, after which the user is waiting.
_SECONDS_TO_NOTICE, _SECONDS_IF_AWAITED = 30.0, 0.3


F = TypeVar('F', bound=Callable[..., object])
_loading_code: set[CodeType] = set()


def loads_data(function: F) -> F:
    """Decorate a function, so that the processes which are started within it count as workers."""
    _loading_code.add(function.__code__)
    return function


def is_started_by_the_data(frames: list[FrameType]) -> bool:
    """Return whether the stack of a new process shows that it is a worker of the data.

    A hook's process must not count, because a handler cannot end one that is stuck in native code.
    """
    modules = [frame.f_globals.get('__name__', '') for frame in frames]
    # lazy_dataset starts its pools from threads of its own.
    is_loading = any(module.startswith('lazy_dataset') for module in modules)
    is_loading = is_loading or any(frame.f_code in _loading_code for frame in frames)
    return is_loading and any(module.endswith('.popen_fork') for module in modules)


def _notice(pid: int) -> Path:
    in_memory = os.access('/dev/shm', os.W_OK)  # a busy disk can take seconds to create a file
    return Path('/dev/shm' if in_memory else tempfile.gettempdir(), f'.padertrainer_{pid}_stops')


#: The class behind `Process.terminate`, also in the fork of multiprocessing that pathos uses.
_POPEN_MODULES = ('multiprocessing.popen_fork', 'multiprocess.popen_fork')
_terminators: dict[type, object] = {}


def announce_stop() -> None:
    """Make workers ignore signals from now on. A pool must then kill its workers to end them."""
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
    _withdraw_notice()  # a killed process with the same id may have left its file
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


def is_ours_to_take(number: int) -> bool:
    """Return False for an ignored signal, a handler in C, and a script's own handler of Ctrl-C."""
    handler = signal.getsignal(number)
    return is_default(handler) or (callable(handler) and number != signal.SIGINT)


def become_worker(trainer_pid: int, of_torch: bool = False) -> None:
    """Called in a new process. Torch expects its workers to end without an error on SIGTERM."""
    survivor = Survivor(trainer_pid, leaves_quietly=of_torch)
    for number in SIGNALS:
        if is_ours_to_take(number):  # a launcher's handler would requeue once for each worker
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
