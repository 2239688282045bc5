"""Gives a CPU build of torch `cuda` devices with real values. It shows logic, never speed.

`SIMULATED_GPUS=2` in the environment turns it on in each process that imports `tests` before
torch. As on a card:

- Mixing devices raises, wherever torch's own table of operators says that CUDA checks them.
- Host waits obey `torch.cuda.set_sync_debug_mode`, and are listed in `runtime.waits`.
- A non-blocking copy to the host holds rubbish until its event or a wait.
- Each card has a generator of its own.
- `runtime.memory` counts device and pinned memory, and its `limit` causes an OutOfMemoryError.
- The backend 'nccl' enforces NCCL's rules, which nccl.py lists.
- Autocast follows torch's own table for CUDA, which a CPU build has too.
- Recurrent layers follow cuDNN's rules, which cudnn.py lists.

The kernels are the CPU's, and the only sparse layout is COO. There is no `torch.compile`, no CUDA
graph and no race between streams.
"""

import ctypes
import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

_SOURCE = Path(__file__).with_name('device.cpp')
_TORCH = '2.13.'  # device.cpp implements interfaces that change with each release
#: The loaded device.cpp, or None.
library = None


def _torch_folder():
    return Path(importlib.util.find_spec('torch').origin).parent


def obstacle():
    """Return why it cannot be built here, or None."""
    version = importlib.metadata.version('torch')
    if any(_torch_folder().glob('lib/*torch_cuda*')):
        return 'this is a CUDA build of torch'
    if not version.startswith(_TORCH):
        return f'it is written for torch {_TORCH}x, not {version}'
    if sys.platform != 'linux' or not shutil.which('g++'):
        return 'it needs Linux and the C++ compiler g++'
    return None


def build():
    """Return the path of the library, which is compiled once for each source and torch."""
    torch = _torch_folder()
    digest = hashlib.sha1(_SOURCE.read_bytes() + os.fsencode(torch)).hexdigest()[:12]
    path = _SOURCE.parent / '_build' / f'device_{digest}.so'
    if not path.exists():
        import fcntl

        path.parent.mkdir(exist_ok=True)
        with open(path.with_suffix('.lock'), 'w') as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # another process may be building it
            if not path.exists():
                _compile(torch, path)
    return path


def _compile(torch, path):
    partial = path.with_suffix('.partial')
    command = ['g++', '-std=c++20', '-O0', '-w', '-shared', '-fPIC', _SOURCE, '-o', partial]
    command += [f'-I{torch}/include', f'-L{torch}/lib', f'-Wl,-rpath,{torch}/lib']
    subprocess.run([*command, '-ltorch_cpu', '-lc10'], check=True)
    partial.replace(path)


def install(cards):
    """Make `cards` devices appear, at most four. Do nothing if there is an `obstacle`."""
    global library
    if library is not None or obstacle():
        return
    if 'torch' in sys.modules:
        raise RuntimeError('Import tests before torch, which looks for CUDA only once.')
    library = ctypes.CDLL(build())
    from tests.simulated_gpu import cudnn, nccl, operators, runtime

    runtime.replace_cuda(cards)
    operators.register(nccl, cudnn)
    nccl.install()
