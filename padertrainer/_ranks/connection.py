"""Joining the other ranks, and leaving them without ever hanging after an error."""

# ruff: noqa: SLF001 (torch has no public access to its groups' timeouts, stores and counters)

import atexit
import contextlib
import datetime
import signal
import sys
import threading
import time
import uuid

import torch
import torch.distributed as dist

from padertrainer._types import Untyped

_UNUSED_TAG = 7777
_SECONDS_FOR_TEARDOWN, _SECONDS_FOR_EXIT = 2, 20
#: Our groups by their purpose, and the default group that they belong to.
_groups: dict[str, Untyped] = {}
_world: Untyped = None
_has_failed = False
_teardown: threading.Thread | None = None


def is_started() -> bool:
    return dist.is_available() and dist.is_initialized()


def group(purpose: str = 'decisions') -> Untyped:
    """Return our group for `purpose`. All ranks must make the first call together.

    'tensors' has the backends of the default group, and the others use gloo. The default group
    itself is left to the model, so that its collectives are never taken for ours.
    """
    global _world
    if not is_started():
        _start()
    if _world is not dist.group.WORLD:
        _world = dist.group.WORLD
        _groups.clear()
    if purpose not in _groups:
        backend = None if purpose == 'tensors' else 'gloo'
        _groups[purpose] = dist.new_group(backend=backend, timeout=timeout())
    return _groups[purpose]


def require_cpu_backend(setting: str) -> None:
    """Refuse a script's own process group if it takes no CPU tensors, which `setting` needs."""
    if torch.device('cpu') not in group('tensors')._device_types:
        raise ValueError(
            f'{setting} sends CPU tensors, but the script has started the process group with the '
            f"backend {dist.get_backend()!r} alone. Give init_process_group 'cpu:gloo,cuda:nccl', "
            'or leave that call to the trainer.'
        )


def _all_groups() -> dict[Untyped, Untyped]:
    return dist.distributed_c10d._world.pg_map


def store_of(group: Untyped) -> Untyped:
    return _all_groups()[group][1]


def is_open(group: Untyped) -> bool:
    return group in _all_groups()


def foreign_collectives(among_all: bool = False) -> int:
    """Return how many collectives this process has begun in groups that are not ours.

    With `among_all`, groups that hold only some of the ranks do not count.
    """
    ours, count = list(_groups.values()), 0
    for other in list(_all_groups()):
        if other not in ours and not (among_all and other.size() < _world.size()):
            backends = {other._get_backend(device) for device in other._device_types}
            for backend in backends:
                with contextlib.suppress(RuntimeError):  # a backend of a third party may not count
                    count += backend._get_sequence_number_for_group()
    return count


def timeout() -> datetime.timedelta | None:
    """Return the timeout of the default process group, which the script may have set."""
    world: Untyped = dist.group.WORLD
    for kind in ('cpu', 'cuda'):
        with contextlib.suppress(RuntimeError, AttributeError):
            return world._get_backend(torch.device(kind)).options._timeout
    return None


def _start() -> None:
    global _has_failed
    store, rank, size = next(dist.rendezvous('env://'))
    store = dist.PrefixStore('padertrainer', store)
    store = dist.PrefixStore(_name_of_this_attempt(store, rank, size), store)
    has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
    backend = 'cpu:gloo,cuda:nccl' if has_nccl else 'gloo'
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    _has_failed = False
    atexit.unregister(_leave)
    atexit.register(_leave)


def _name_of_this_attempt(store: Untyped, rank: int, size: int) -> str:
    """Return a new name that all ranks of this start share, to prefix their keys in the store.

    torchrun keeps its store across a restart, including the addresses of the dead ranks. Its
    restart count cannot serve as the name, because each agent counts separately. So each rank posts
    a random key, and rank 0 stores the name under that key.
    """
    own = uuid.uuid4().hex
    if rank:
        store.set(f'question/{rank}', own)
        name = store.get(f'answer/{own}').decode()
        store.set(f'{name}/heard/{rank}', '')
        return name
    deadline, waiting = time.monotonic() + store.timeout.total_seconds(), list(range(1, size))
    while waiting := [other for other in waiting if not store.check([f'{own}/heard/{other}'])]:
        if time.monotonic() > deadline:
            raise TimeoutError(
                f'The ranks {waiting} have not joined within {store.timeout}. Check their logs, '
                'and that all nodes use the same MASTER_ADDR and MASTER_PORT.'
            )
        for other in waiting:
            # The key may be left from a dead rank, so answer again until the rank confirms.
            if store.check([f'question/{other}']):
                store.set(f'answer/{store.get(f"question/{other}").decode()}', own)
        time.sleep(0.01)
    return own


def _destroy() -> None:
    if is_started():
        # Give gloo's threads time to free their last tensors, for which they need the GIL. torch
        # 2.6 and 2.7 hold the GIL while they wait for these threads, and would hang.
        time.sleep(0.1)
        dist.destroy_process_group()


def note_failure() -> None:
    """Note that this rank has failed, so that its exit does not wait for the other ranks."""
    global _has_failed
    _has_failed = True


def disconnect() -> None:
    """Make each collective with this rank fail, here and on the other ranks."""
    # gloo has no abort, but a receive that times out closes all connections of its group.
    for one in [one for one in _all_groups() if one.size() > 1]:
        for step in range(1, one.size()):  # a receive from a dead rank closes nothing
            with contextlib.suppress(RuntimeError, ValueError):
                peer = dist.get_global_rank(one, (one.rank() + step) % one.size())
                work: Untyped = dist.irecv(torch.empty(1, device='cpu'), peer, one, _UNUSED_TAG)
                work.wait(datetime.timedelta(milliseconds=1))


def abandon() -> None:
    """After an error, wake every rank that waits for this one, even if this process lives on."""
    global _teardown
    note_failure()
    if not is_started() or (_teardown is not None and _teardown.is_alive()):
        return
    disconnect()
    # Destroy the process group, so that a script which catches the error can start a new one. Do it
    # in a thread, because NCCL's teardown can deadlock.
    _teardown = threading.Thread(target=_destroy, name='teardown', daemon=True)
    _teardown.start()
    _teardown.join(_SECONDS_FOR_TEARDOWN)
    atexit.unregister(_leave)
    atexit.register(_leave)


def _leave() -> None:
    # Python sets `sys.last_value` after an uncaught exception.
    if not (_has_failed or hasattr(sys, 'last_value')):
        return _destroy()
    abandon()
    if _teardown is not None and _teardown.is_alive() and hasattr(signal, 'alarm'):
        # The teardown is stuck, and a destructor may wait for it. Let an alarm end the process.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_SECONDS_FOR_EXIT)
