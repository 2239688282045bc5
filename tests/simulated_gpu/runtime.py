"""What stands in for `torch.cuda`: cards, streams, events, generators and the counters."""

import collections
import contextlib
import ctypes
import sys
import types
import warnings

import torch
from torch import cuda

from tests.simulated_gpu import library

_MODES = ['default', 'warn', 'error']


class _Memory(ctypes.Structure):
    """Bytes on all cards now and at most, and their limit; what was ever pinned."""

    _fields_ = [
        (name, ctypes.c_int64)
        for name in ['live', 'peak', 'limit', 'pinned_bytes', 'pinned_blocks']
    ]


library.get_counters.restype = ctypes.POINTER(_Memory)
memory = library.get_counters().contents
#: For each wait of the host: what it waited for, and the line that caused it.
waits = []
_debug = types.SimpleNamespace(mode=0)
_copies = types.SimpleNamespace(started=0, on_their_way=collections.deque())


def wait(what):
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get('__name__', '').startswith(('torch', __package__)):
        frame = frame.f_back
    waits.append((what, f'{frame.f_code.co_filename}:{frame.f_lineno}'))
    if _debug.mode == 2:
        raise RuntimeError('called a synchronizing CUDA operation')
    if _debug.mode == 1:
        warnings.warn('called a synchronizing CUDA operation', stacklevel=2)
    _arrive(_copies.started)


def copy_later(target, values):
    _copies.started += 1
    _copies.on_their_way.append((_copies.started, target, values.clone()))
    target.detach().fill_(77)


def _arrive(count):
    while _copies.on_their_way and _copies.on_their_way[0][0] <= count:
        _, target, values = _copies.on_their_way.popleft()
        target.detach().copy_(values)


class Event:
    """It has happened when it is asked for the third time."""

    def __init__(self, *args, **kwargs):
        self.record()

    def record(self, stream=None):
        self._position, self._asked = _copies.started, 0

    def wait(self, stream=None):
        pass

    def synchronize(self):
        wait('event')

    def query(self):
        self._asked += 1
        if self._asked > 2:
            _arrive(self._position)
        return self._asked > 2 or not _copies.on_their_way


class Stream(contextlib.nullcontext):
    def __init__(self, *args, **kwargs):
        super().__init__()

    def record_event(self, event=None):
        return Event()

    def wait_event(self, event):
        pass

    def wait_stream(self, stream):
        pass

    def synchronize(self):
        wait('stream')


class Generator(torch.Generator):
    #: On a card, each `set_state` also reseeds the dropout of cuDNN's recurrent layers.
    times_set = 0

    def set_state(self, state):
        self.times_set += 1
        return super().set_state(state)


def _exchange_device(index):
    before = library.get_device()
    if index >= 0:
        library.set_device(index)
    return before


def _set_device(device):
    cuda.init()
    index = device if isinstance(device, int) else torch.device(device).index
    _exchange_device(-1 if index is None else index)


def _set_debug_mode(mode):
    _debug.mode = _MODES.index(mode) if isinstance(mode, str) else mode


def replace_cuda(cards):
    def initialise():
        if not cuda._initialized:
            cuda._initialized = True
            cuda.default_generators = tuple(Generator() for _ in range(cards))
            for call, _ in filter(None, cuda._lazy_seed_tracker.get_calls()):
                call()

    replacements = {
        'is_available': lambda: True,
        'device_count': lambda: cards,
        '_lazy_init': initialise,
        'current_device': lambda: initialise() or library.get_device(),
        'set_device': _set_device,
        '_exchange_device': _exchange_device,
        '_maybe_exchange_device': _exchange_device,
        'synchronize': lambda device=None: wait('synchronize'),
        'set_sync_debug_mode': _set_debug_mode,
        'get_sync_debug_mode': lambda: _debug.mode,
        'is_current_stream_capturing': lambda: False,
        'is_bf16_supported': lambda *args, **kwargs: True,
        'get_device_capability': lambda device=None: (8, 0),
        'get_device_name': lambda device=None: 'simulated GPU',
        'memory_allocated': lambda device=None: memory.live,
        'max_memory_allocated': lambda device=None: memory.peak,
        'reset_peak_memory_stats': lambda device=None: setattr(memory, 'peak', memory.live),
        'empty_cache': lambda: None,
        'Event': Event,
        **dict.fromkeys(['Stream', 'stream', 'current_stream', 'default_stream'], Stream),
    }
    for name, value in replacements.items():
        setattr(cuda, name, value)
        if hasattr(cuda.random, name):
            setattr(cuda.random, name, value)
    torch.accelerator.current_stream = lambda *_: types.SimpleNamespace(is_capturing=lambda: False)
