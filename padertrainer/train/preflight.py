"""Before a run: checking that the model and the options fit together."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch.nn.parameter import is_lazy

from padertrainer import _console, _ranks
from padertrainer.summary.readback import AsyncReadback, Readback
from padertrainer.train.compute import devices
from padertrainer.train.events import Events
from padertrainer.train.manual_update import update_class
from padertrainer.train.optimizer import outside_parameters

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer


def check_setup(trainer: Trainer) -> None:
    model = trainer.model
    update_class(model).check_setup(trainer)
    if hint := _ranks.hint_at_srun():
        _console.say(hint)
    outside = outside_parameters(trainer.optimizer, model)
    if outside and trainer.world_size > 1 and trainer.parallel == 'fsdp':
        raise ValueError(
            "The optimizer holds a parameter that is not the model's, and parallel='fsdp' cannot "
            "share its gradient. Make it an attribute of the model, or pass parallel='ddp'."
        )
    if trainer.world_size > 1 and any(map(is_lazy, model.parameters())):
        raise ValueError(
            'Lazy layers need their shapes before the ranks can share their weights. Call the '
            'model once on a batch before train.'
        )


def choose_readback(device: torch.device, events: Events) -> Readback:
    """Read a GPU's values asynchronously, unless a hook's `post_step` needs them as floats."""
    if not devices.reads_asynchronously(device):
        return Readback()
    if hooks := events.needing_floats('post_step'):
        _console.say(
            f'{", ".join(type(hook).__name__ for hook in hooks)} makes the host wait for '
            'the device in every update, because its post_step gets the losses as floats. If '
            'tensors will do, set accepts_tensors = True in its class.'
        )
        return Readback()
    return AsyncReadback()
