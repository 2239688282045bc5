"""Putting the model on its device, under the strategy that the trainer's `parallel` names."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from padertrainer import _ranks
from padertrainer._checks import one_of
from padertrainer._ranks import connection
from padertrainer.train.compute.precision import DTYPES
from padertrainer.train.distributed.ddp import DDP, Replicas
from padertrainer.train.distributed.fsdp import FSDP
from padertrainer.train.distributed.meta_model import refuse_if_sharded
from padertrainer.train.distributed.ranks import Ranks
from padertrainer.train.optimizer import by_name, outside_parameters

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


def place(trainer: Trainer, device: torch.device, trains: bool) -> Ranks:
    """Return the ranks, whose `release` undoes what they have done to the model."""
    has_peers = _ranks.world_size() > 1
    if has_peers:
        _ranks.connect()
        if trainer.parallel == 'fsdp' and any(
            p.is_cpu or p.is_meta for p in trainer.model.parameters()
        ):
            connection.require_cpu_backend("parallel='fsdp'")  # it shares the weights first
        elif trains and device.type == 'cpu':
            connection.require_cpu_backend("device='cpu'")
        connection.group('tensors')
    if has_peers and trainer.parallel == 'fsdp':  # the whole model may not fit on the device
        optimizers, dtype = by_name(trainer.optimizer).values(), DTYPES[trainer.precision]
        ranks: Ranks = FSDP(trainer.model, device, optimizers, dtype)
    else:
        refuse_if_sharded(trainer.model, f'parallel={trainer.parallel!r}')
        trainer.to(device)
        if has_peers and trains:
            ranks = DDP(trainer.model, outside_parameters(trainer.optimizer, trainer.model))
        else:
            ranks = Replicas(trainer.model) if has_peers else Ranks()
    trainer.device = device  # an override of `to` may not have set it
    return ranks
