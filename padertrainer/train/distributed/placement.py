"""Putting the model on its device, under the strategy that the trainer's `parallel` names."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import torch

from padertrainer import _connection, _ranks
from padertrainer._checks import one_of
from padertrainer._types import Checkpoint
from padertrainer.train.compute.precision import DTYPES
from padertrainer.train.core.strategy import SingleDevice
from padertrainer.train.distributed.ddp import DDP
from padertrainer.train.distributed.fsdp import FSDP
from padertrainer.train.distributed.meta_model import refuse_if_sharded
from padertrainer.train.distributed.replicas import Replicas
from padertrainer.train.optimizer import by_name

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer


def checked_parallel(parallel: str) -> str:
    one_of('parallel', parallel, ('ddp', 'fsdp'))
    # In older versions FSDP hangs when the ranks use different parameters in an update.
    if parallel == 'fsdp' and _ranks.world_size() > 1 and torch.__version__ < '2.13':
        raise ValueError(
            f"parallel='fsdp' needs torch 2.13 or newer, not {torch.__version__}. "
            "Upgrade torch, or pass parallel='ddp'."
        )
    return parallel


class Rounding(NamedTuple):
    """The choices that change how gradients are rounded. A run keeps those that it began with."""

    #: Whether DDP's buckets are those of format 1.
    rounds_as_ddp: bool = False
    #: Whether FSDP gathers in bf16 or fp16, and so averages after each batch of an update.
    gathers_in_16_bits: bool = True

    @classmethod
    def of(cls, saved: Checkpoint | None) -> Rounding:
        return cls(*(saved.get(name, False) for name in cls._fields)) if saved else cls()


def place(
    trainer: Trainer,
    device: torch.device,
    trains: bool,
    rounding: Rounding = Rounding(),  # noqa: B008 (immutable)
) -> SingleDevice:
    """Return the strategy, whose `release` undoes what it has done to the model."""
    has_peers = _ranks.world_size() > 1
    if has_peers:
        _ranks.connect()
        if trainer.parallel == 'fsdp' and any(
            p.is_cpu or p.is_meta for p in trainer.model.parameters()
        ):
            _connection.require_cpu_backend("parallel='fsdp'")  # it shares the weights first
        elif trains and device.type == 'cpu':
            _connection.require_cpu_backend("device='cpu'")
        _connection.group('tensors')
    if has_peers and trainer.parallel == 'fsdp':  # the whole model may not fit on the device
        optimizers, dtype = by_name(trainer.optimizer).values(), DTYPES[trainer.precision]
        strategy: SingleDevice = FSDP(
            trainer.model, device, optimizers, dtype if rounding.gathers_in_16_bits else None
        )
    else:
        refuse_if_sharded(trainer.model, f'parallel={trainer.parallel!r}')
        trainer.to(device)
        strategy = SingleDevice()
        if has_peers:
            strategy = (
                DDP(trainer.model, rounding.rounds_as_ddp) if trains else Replicas(trainer.model)
            )
    trainer.device = device  # an override of `to` may not have set it
    return strategy
