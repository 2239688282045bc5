"""The maximum of a few numbers over the ranks, which they may need in each update.

gloo passes each message through another thread. While all cores are busy, that takes longer than
a small model's update. So ranks on one machine use Unix sockets, which open no port.
"""

import contextlib
import select
import socket
import struct
import tempfile
from collections.abc import Sequence
from time import perf_counter

import numpy as np
import torch
import torch.distributed as dist

from padertrainer import _connection, _torch
from padertrainer._types import Untyped

WIDTH = 8
_MESSAGE = struct.Struct(f'{WIDTH}d')
_SPIN_SECONDS = 0.0005


def _peers(group: Untyped) -> list[tuple[int, int]]:
    """In step k, each rank sends its maximum so far to the rank that is 2**k ahead of it."""
    rank, size = group.rank(), group.size()
    distances = [2**step for step in range((size - 1).bit_length())]
    return [((rank + x) % size, (rank - x) % size) for x in distances]


class OverGloo:
    """A rank must say that it is ready before its peer sends. Here it says so one call ahead."""

    def __init__(self, group: Untyped) -> None:
        self._group, self._peers = group, _peers(group)
        self._own = torch.zeros(WIDTH, dtype=torch.float64, device='cpu')
        self._values = self._own.numpy()
        self._inboxes = [[torch.zeros_like(self._own) for _ in self._peers] for _ in range(2)]
        self._turn = 0
        self._receiving = self._receive_ahead(0)

    def _receive(self, turn: int) -> list[Untyped]:
        pairs = zip(self._inboxes[turn], self._peers, strict=True)
        return [self._group.recv([inbox], source, turn) for inbox, (_, source) in pairs]

    def _receive_ahead(self, turn: int) -> list[Untyped]:
        # torch writes to freed memory if a receive starts under its profiler and ends after it.
        # So while the profiler runs, each call starts its own receives.
        return [] if _torch.is_profiling() else self._receive(turn)

    def __call__(self, numbers: Sequence[float]) -> list[float]:
        turn = self._turn
        receiving = self._receiving or self._receive(turn)
        # Ask for the next call's messages now. After this call, a peer may already have exited.
        self._turn = 1 - turn
        self._receiving = self._receive_ahead(self._turn)
        self._values[: len(numbers)] = numbers
        for (target, _), inbox, work in zip(
            self._peers, self._inboxes[turn], receiving, strict=True
        ):
            self._group.send([self._own], target, turn).wait()
            work.wait()
            np.maximum(self._values, inbox.numpy(), out=self._values)
        return self._values[: len(numbers)].tolist()


class OverSockets:
    """Has two sockets for each step. It raises the errors that gloo would, for the same causes."""

    def __init__(self, steps: list[tuple[socket.socket, socket.socket]]) -> None:
        self._steps, timeout = steps, _connection.timeout()
        for pair in steps:
            for one in pair:
                one.settimeout(timeout.total_seconds() if timeout else None)
                _connection.close_with_groups(one)

    def __call__(self, numbers: Sequence[float]) -> list[float]:
        values = [*numbers, *[0.0] * (WIDTH - len(numbers))]
        try:
            for outgoing, incoming in self._steps:
                outgoing.sendall(_MESSAGE.pack(*values), socket.MSG_NOSIGNAL)
                _spin_until_readable(incoming)
                theirs = _MESSAGE.unpack(incoming.recv(_MESSAGE.size))
                values = list(map(max, map(float, values), theirs))
        except TimeoutError as error:
            raise RuntimeError('Timed out waiting for another rank') from error
        except (OSError, struct.error) as error:
            raise RuntimeError('Connection closed by another rank') from error
        return values[: len(numbers)]


def _spin_until_readable(incoming: socket.socket) -> None:
    """A peer usually answers sooner than a sleeping core wakes up, so stay awake for a moment."""
    poller, end = select.poll(), perf_counter() + _SPIN_SECONDS
    poller.register(incoming, select.POLLIN)
    while not poller.poll(0) and perf_counter() < end:
        pass


def connect(group: Untyped) -> OverSockets | OverGloo:
    """Return the function that takes the maximum. All ranks must call it together."""
    peers = _peers(group)
    folders: list[str | None] = [None] * group.size()
    own, listeners, outgoing = None, [], []
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, AttributeError):  # not every system has such sockets
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            for step in range(len(peers)):
                listeners.append(stack.enter_context(_new_socket()))
                listeners[-1].bind(f'{folder}/{step}')
                listeners[-1].listen()
            own = folder
        dist.all_gather_object(folders, own, group)
        with contextlib.suppress(OSError):  # that rank is on another machine
            for step, (target, _) in enumerate(peers if all(folders) else ()):
                (one := stack.enter_context(_new_socket())).connect(f'{folders[target]}/{step}')
                outgoing.append(one)
        fewest = torch.tensor([len(outgoing)], device='cpu')
        dist.all_reduce(fewest, dist.ReduceOp.MIN, group)
        if fewest < len(peers):
            return OverGloo(group)
        pairs = zip(outgoing, listeners, strict=True)
        return OverSockets([(one.dup(), listener.accept()[0]) for one, listener in pairs])


def _new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
