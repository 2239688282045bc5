"""Which process this is under torchrun, and how the processes agree.

Decisions travel over a gloo group of their own, so they never wait for a GPU.
Every function also works in a single process.
"""

import atexit
import contextlib
import datetime
import itertools
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar('T')
_UNUSED_TAG = 7777
_connections = itertools.count()
_side_group: Any = None


class RankFailed(RuntimeError):
    """This rank is sound, but cannot go on without another."""


def _started() -> bool:
    return dist.is_available() and dist.is_initialized()


def _from_launcher(name: str, default: int) -> int:
    launched = all(key in os.environ for key in ('RANK', 'WORLD_SIZE', 'MASTER_ADDR'))
    return int(os.environ.get(name, default)) if launched else default


def rank() -> int:
    return dist.get_rank() if _started() else _from_launcher('RANK', 0)


def world_size() -> int:
    return dist.get_world_size() if _started() else _from_launcher('WORLD_SIZE', 1)


def local_rank() -> int:
    return _from_launcher('LOCAL_RANK', rank())


def connect() -> Any:
    """Join the other ranks, unless the script has done so, and return the gloo group."""
    global _side_group
    if not _started():
        store, index, size = next(dist.rendezvous('env://'))
        # torchrun keeps its store over a restart, with the addresses of the dead ranks in it.
        attempt = os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')
        backend = 'cpu:gloo,cuda:nccl' if torch.cuda.is_available() else 'gloo'
        store = dist.PrefixStore(f'attempt{attempt}.{next(_connections)}', store)
        dist.init_process_group(backend, store=store, rank=index, world_size=size)
        atexit.register(disconnect)
        _side_group = None
    if _side_group is None:
        _side_group = dist.new_group(backend='gloo')
    return _side_group


def disconnect() -> None:
    global _side_group
    if _started():
        # gloo's threads need the GIL to free their last tensors. Older torch (2.6, 2.7) holds
        # it while it waits for them to end, and hangs unless they have had their turn.
        time.sleep(0.1)
        dist.destroy_process_group()
    _side_group = None


def _abandon() -> None:
    """After an error, wake every rank that waits for this one, even if this process lives on."""
    # gloo has no abort, but a receive that times out closes all connections of its group.
    for group in (_side_group, dist.group.WORLD) if _started() else ():
        with contextlib.suppress(RuntimeError, ValueError):
            peer = (rank() + 1) % world_size()
            work: Any = dist.irecv(torch.empty(1), peer, group=group, tag=_UNUSED_TAG)
            work.wait(datetime.timedelta(milliseconds=1))
    disconnect()


@contextlib.contextmanager
def _talking() -> Iterator[Any]:
    group = connect()
    try:
        yield group
    except RuntimeError as error:
        raise RankFailed(
            f'Rank {rank()} stops because another rank has failed. See that traceback.'
        ) from error


def gather(value: T) -> list[T]:
    """Return every rank's `value`, in the order of the ranks."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    with _talking() as group:
        dist.all_gather_object(values, value, group=group)
    return values


def columns(*numbers: float) -> Sequence[Sequence[float]]:
    """Return, for each of `numbers`, its values on all ranks. Much faster than `gather`."""
    size = world_size()
    if size == 1:
        return [[number] for number in numbers]
    mine = torch.tensor(numbers, dtype=torch.float64)
    rows = [torch.empty_like(mine) for _ in range(size)]
    with _talking() as group:
        dist.all_gather(rows, mine, group=group)
    return torch.stack(rows, dim=1).tolist()


def anyone(flag: bool) -> bool:
    return any(columns(flag)[0])


def on_first(function: Callable[[], T]) -> T:
    """Call `function` on rank 0 alone; every rank gets its result or its error."""
    if world_size() == 1:
        return function()
    result, failure = None, None
    if rank() == 0:
        try:
            result = function()
        except Exception as error:
            failure = error
    result, shared_failure = gather((result, failure))[0]
    if shared_failure is not None:
        raise failure or shared_failure
    return result  # type: ignore[return-value]


@contextlib.contextmanager
def ending_all_on_error() -> Iterator[None]:
    """After an error on this rank, wake the others, which would wait for it for ever."""
    try:
        yield
    except Exception as error:
        if world_size() > 1:
            if not isinstance(error, RankFailed):
                # Now, as torchrun may end this process before Python has printed it.
                print(f'Rank {rank()} failed:\n{traceback.format_exc()}', file=sys.stderr)
            _abandon()
        raise
