"""Which process this is under torchrun, and how the processes agree.

These functions communicate over a separate gloo group, so they never wait for a GPU. Every function
also works in a single process.
"""

import contextlib
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from padertrainer._ranks import connection
from padertrainer._ranks.deadlock import Notes

T = TypeVar('T')
_collectives = 0
_is_communicating = False
#: How gloo and NCCL report that a peer has gone.
_LOST_PEER = re.compile(
    'Connection (closed|reset)|Broken pipe|Socket (unexpectedly )?closed|pair closure'
    '|remote process exited|ncclRemoteError'
)


class RankFailed(RuntimeError):
    """Another rank has failed, so this rank cannot continue."""


class TimedOut(RuntimeError):
    """Another rank did not reach a collective operation within the timeout."""


def _from_launcher(name: str, default: int) -> int:
    launched = all(key in os.environ for key in ('RANK', 'WORLD_SIZE', 'MASTER_ADDR'))
    return int(os.environ.get(name, default)) if launched else default


def rank() -> int:
    return dist.get_rank() if connection.is_started() else _from_launcher('RANK', 0)


def world_size() -> int:
    return dist.get_world_size() if connection.is_started() else _from_launcher('WORLD_SIZE', 1)


def local_rank() -> int:
    """Return this rank's number on its machine, or the global rank if no launcher tells it."""
    if world_size() == 1:
        return _from_launcher('LOCAL_RANK', 0)
    # A task that starts several ranks itself passes its own SLURM_LOCALID on to all of them.
    is_a_task = os.environ.get('SLURM_PROCID') == str(rank())
    of_slurm = os.environ.get('SLURM_LOCALID') if is_a_task else None
    return int(os.environ.get('LOCAL_RANK') or of_slurm or rank())


def hint_at_srun() -> str:
    """Return what to say if SLURM has started several tasks that know nothing of each other."""
    tasks = os.environ.get('SLURM_STEP_NUM_TASKS', '1')
    if tasks == '1' or world_size() > 1:
        return ''
    return (
        f'srun has started {tasks} tasks without torchrun, so each trains alone. To train one '
        'model, start one task per node, and have it call torchrun.'
    )


class _Link:
    """Our gloo group, and the notes that the ranks leave for each other in its store."""

    def __init__(self, group: Any) -> None:
        self.group, self.notes = group, Notes(connection.store_of(group))
        self.notes.watch(self._look, connection.disconnect)

    def _look(self) -> tuple[int, bool, int] | None:
        if not connection.is_open(self.group):
            return None
        return _collectives, _is_communicating, connection.foreign_collectives(among_all=True)


_link: _Link | None = None


def connect() -> _Link:
    """Join the other ranks, unless that is done. All ranks must make the first call together."""
    global _link
    group = connection.group()
    if _link is None or _link.group is not group:
        _link = _Link(group)
    return _link


@contextlib.contextmanager
def communicating() -> Iterator[Any]:
    """Yield the gloo group. In the block, a slow or lost peer raises TimedOut or RankFailed."""
    global _collectives, _is_communicating
    link = connect()
    _collectives, _is_communicating = _collectives + 1, True
    try:
        yield link.group
    except RuntimeError as error:
        if link.notes.deadlock:
            raise RuntimeError(link.notes.deadlock) from None
        if re.search('timed out', str(error), re.IGNORECASE):
            raise TimedOut(
                f'Rank {rank()} has waited {connection.timeout()} for another rank, which is '
                'slow or stuck. Register a WatchdogHook to see where. To allow more time, call '
                'torch.distributed.init_process_group(timeout=...) at the start of the script.'
            ) from error
        if _LOST_PEER.search(str(error)):
            raise rank_failed(link.notes.failure()) from error
        raise
    finally:
        _is_communicating = False


def rank_failed(cause: str) -> RankFailed:
    cause = cause or 'The cause is in the traceback or the log of that rank.'
    return RankFailed(f'Rank {rank()} stops because another rank has failed. {cause}')


def gather(value: T) -> list[T]:
    """Return every rank's `value`, in the order of the ranks."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    with communicating() as group:
        dist.all_gather_object(values, value, group=group)
    return values


def columns(*numbers: float) -> Sequence[Sequence[float]]:
    """Return, for each of `numbers`, its values on all ranks. Much faster than `gather`."""
    size = world_size()
    if size == 1:
        return [[number] for number in numbers]
    mine = torch.tensor(numbers, dtype=torch.float64)
    rows = [torch.empty_like(mine) for _ in range(size)]
    with communicating() as group:
        dist.all_gather(rows, mine, group=group)
    return torch.stack(rows, dim=1).tolist()


def _reduced(numbers: Sequence[float], operation: str) -> list[float]:
    if world_size() == 1:
        return list(numbers)
    values = torch.tensor(numbers, dtype=torch.float64, device='cpu')
    with communicating() as group:
        dist.all_reduce(values, getattr(dist.ReduceOp, operation), group=group)
    return values.tolist()


def sums(*numbers: float) -> list[float]:
    """Return each number's sum over the ranks. With many ranks, this is cheaper than `columns`."""
    return _reduced(numbers, 'SUM')


def maxima(*numbers: float) -> list[float]:
    return _reduced(numbers, 'MAX')


def anyone(flag: bool) -> bool:
    return bool(maxima(flag)[0])


def barrier() -> None:
    anyone(False)


def to_first(value: T) -> list[T]:
    """Return every rank's `value` on rank 0, and only their own on the others."""
    if world_size() == 1:
        return [value]
    values: list[Any] | None = [None] * world_size() if rank() == 0 else None
    with communicating() as group:
        dist.gather_object(value, values, 0, group=group)
    return values or [value]


def from_first(value: T) -> T:
    box = [value]
    if world_size() > 1:
        with communicating() as group:
            dist.broadcast_object_list(box, 0, group=group)
    return box[0]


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
    result, shared_failure = from_first((result, failure))
    if shared_failure is not None:
        raise failure or shared_failure
    return result  # type: ignore[return-value]


@contextlib.contextmanager
def ending_all_on_error() -> Iterator[None]:
    """After an error on this rank, wake the others, which would wait for it for ever."""
    try:
        yield
    except Exception as error:
        if world_size() == 1:
            raise
        cause = ''
        if _link is not None and not isinstance(error, RankFailed):
            if _link.notes.deadlock or _LOST_PEER.search(str(error)):  # in the model's collective
                cause = _link.notes.failure()
            if not cause:
                _link.notes.post_failure(f'{type(error).__name__}: {str(error)[:1000]}')
        if not (cause or isinstance(error, RankFailed)):
            # Print the traceback now, because torchrun may kill this process before Python does.
            print(f'Rank {rank()} failed:\n{traceback.format_exc()}', file=sys.stderr)
        connection.abandon()
        if cause:
            raise rank_failed(cause) from error
        raise
    except BaseException:
        connection.note_failure()
        raise
