"""Which device a run uses."""

import contextlib
import os
import platform
import warnings
from collections.abc import Iterator

import torch

from padertrainer import _console, _random, _ranks
from padertrainer._checks import plain
from padertrainer._types import Device
from padertrainer.data.batch import CPU


def resolve(device: Device | list[Device] | tuple[Device, ...]) -> torch.device:
    """Return a device that exists. None is this rank's CUDA GPU, or else the CPU."""
    device = plain(device)
    if isinstance(device, (list, tuple)):
        if len(device) != 1:
            raise ValueError(
                f'device={device!r}: several devices need one process each. Leave device out '
                f'and start the script with: torchrun --nproc-per-node {len(device)} train.py'
            )
        device = device[0]
    if device is None:
        device = 'cuda' if torch.cuda.is_available() else 'cpu'
    try:
        result = torch.device('cuda', device) if type(device) is int else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"device={device!r} is unknown. Give 'cpu', 'cuda' or 0.") from error
    if result.type in ('cpu', 'meta'):
        return CPU if result.type == 'cpu' else torch.device('meta')
    backend = getattr(torch, result.type, None)
    count = backend.device_count() if hasattr(backend, 'device_count') else 0  # type: ignore[union-attr]
    index = result.index
    if index is None:
        index = torch.cuda.current_device() if result.type == 'cuda' and count else 0
        # With one visible GPU, the launcher has already given each rank its own. If the current
        # GPU is not the first, the script has.
        if _ranks.world_size() > 1 and count > 1 and index == 0:
            index = _ranks.local_rank()
            if 'LOCAL_RANK' not in os.environ:  # it may be the global rank
                index %= count
    if index >= count:
        raise RuntimeError(
            f'device={device!r} is not available: torch finds {count} {result.type} devices '
            "here. Check the installation and the job's resources, or pass device='cpu'."
        )
    return torch.device(result.type, index)


@contextlib.contextmanager
def in_use(device: torch.device) -> Iterator[torch.device]:
    """Make `device` the current device and yield it. All ranks must call it.

    If all ranks of a machine were given the same GPU, each uses that of its local rank instead.
    """
    backend = getattr(torch, device.type, None)
    with contextlib.ExitStack() as stack:
        if device.index is not None and backend is not None and hasattr(backend, 'set_device'):
            # Leave the device current after the block, because the process group is bound to it.
            if _ranks.world_size() > 1:
                device = _own_card(device, backend.device_count())
                backend.set_device(device)
            elif hasattr(backend, 'device'):
                stack.enter_context(backend.device(device))
        stack.enter_context(_random.including(device))
        yield device


def _own_card(device: torch.device, count: int) -> torch.device:
    """Return the GPU of the local rank if all ranks here were given the same one, else `device`.

    A script for one GPU says `device=0`, which under torchrun would put all ranks on that GPU.
    """
    cards = (platform.node(), os.environ.get('CUDA_VISIBLE_DEVICES'))
    here = [x for where, x in _ranks.gather((cards, device.index)) if where == cards]
    if len(set(here)) == 1 and 1 < len(here) <= count:
        _console.say(f'All ranks were given {device}. Each takes the GPU of its local rank.')
        return torch.device(device.type, _ranks.local_rank() % count)
    if here.count(device.index) > 1:
        warnings.warn(
            f'Several ranks share the device {device}, which NCCL refuses. Leave device out, and '
            'start at most one rank for each GPU.',
            stacklevel=2,
        )
    return device


def reads_asynchronously(where: torch.device | torch.Tensor) -> bool:
    """Return whether `where` is an accelerator, so that reading at once makes the host wait."""
    return where.type != 'cpu' if isinstance(where, torch.device) else not where.is_cpu
