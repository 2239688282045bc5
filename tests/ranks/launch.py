"""Real gloo ranks on loopback, forked so that each need not import torch again."""

import os
import pickle
import signal
import socket
import tempfile
import time
import traceback
from pathlib import Path

import torch._dynamo  # noqa: F401
import torch.distributed.fsdp  # noqa: F401


def free_port():
    with socket.socket() as probe:
        probe.bind(('127.0.0.1', 0))
        return probe.getsockname()[1]


def on_ranks(size, function, timeout=90):
    """Return what `function(rank)` returns or raises on each rank; fail if one hangs.

    A rank that has failed stays alive, as it would under a script that catches the error.
    """
    port, pids = free_port(), []
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, str(rank)) for rank in range(size)]
        for rank, path in enumerate(paths):
            pids.append(os.fork())
            if pids[-1] == 0:
                try:
                    _be_rank(rank, size, port, function, path)
                    time.sleep(timeout)
                finally:
                    os._exit(0)
        deadline = time.monotonic() + timeout
        while not all(path.exists() for path in paths) and time.monotonic() < deadline:
            time.sleep(0.02)
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        codes = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]
        missing = {rank: codes[rank] for rank, path in enumerate(paths) if not path.exists()}
        assert not missing, f'ranks without a result, and their exit codes (-9: hung): {missing}'
        return [pickle.loads(path.read_bytes()) for path in paths]


def _be_rank(rank, size, port, function, path):
    numbers = {'RANK': rank, 'LOCAL_RANK': rank, 'WORLD_SIZE': size, 'MASTER_PORT': port}
    os.environ.update({key: str(value) for key, value in numbers.items()})
    os.environ.update(MASTER_ADDR='127.0.0.1', GLOO_SOCKET_IFNAME='lo')
    try:
        result = function(rank)
    except BaseException as error:
        traceback.print_exc()
        result = error
    path.with_suffix('.tmp').write_bytes(pickle.dumps(result))
    path.with_suffix('.tmp').rename(path)


def all_succeed(size, function):
    results = on_ranks(size, function)
    assert not any(isinstance(result, BaseException) for result in results), results
    return results
