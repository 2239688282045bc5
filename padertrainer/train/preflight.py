"""Before a run: checking that model and options fit together, and setting the model's mode."""

from __future__ import annotations

import itertools
import warnings
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch.nn.parameter import is_lazy

from padertrainer import _console, _ranks
from padertrainer._types import UserHook
from padertrainer.summary.readback import AsyncReadback, Readback
from padertrainer.train.compute import devices
from padertrainer.train.events import Events
from padertrainer.train.hooks import AnnealingHook, LRSchedulerHook, kinds
from padertrainer.train.hooks.annealing import targets_of
from padertrainer.train.hooks.scheduler import groups_of, overwrites_the_rate
from padertrainer.train.manual_update import update_class

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer

EVAL_MODE_ADVICE = (
    'In that mode dropout and activation checkpointing are off, and norm layers keep their '
    'statistics. from_pretrained returns models in eval mode. To train a module as usual, call '
    'its train().'
)


def check_setup(trainer: Trainer) -> None:
    model = trainer.model
    update_class(model).check_setup(trainer)
    if hint := _ranks.hint_at_srun():
        _console.say(hint)
    if trainer.world_size > 1 and any(map(is_lazy, model.parameters())):
        raise ValueError(
            'Lazy layers need their shapes before the ranks can share their weights. Call the '
            'model once on an example before train.'
        )


class _Schedule(NamedTuple):
    name: str
    #: A key for each value that it sets: the id of a parameter group, or a string.
    targets: set[int | str]
    #: Whether it computes the value from an initial one, and so undoes the changes of others.
    overwrites: bool


def _schedule_of(hook: UserHook, trainer: Trainer) -> _Schedule:
    if not kinds.is_a(hook, LRSchedulerHook):
        return _Schedule(hook.uid, targets_of(hook, trainer), overwrites=True)
    scheduler = hook.lr_scheduler
    groups: set[int | str] = set(map(id, groups_of(scheduler)))
    return _Schedule(type(scheduler).__name__, groups, overwrites_the_rate(scheduler))


def warn_of_rival_schedules(trainer: Trainer) -> None:
    hooks = kinds.of_kind(trainer.hooks, LRSchedulerHook, AnnealingHook)
    for first, second in itertools.combinations([_schedule_of(x, trainer) for x in hooks], 2):
        overwrites = first.overwrites or second.overwrites
        if overwrites and first.targets & second.targets:
            winner = second if second.overwrites else first
            warnings.warn(
                f'{first.name} and {second.name} set the same value, and {winner.name} computes '
                "it from its initial value, which undoes the other's changes. Use one schedule, "
                'or torch schedulers that scale the present rate, such as LinearLR for a warm-up.',
                stacklevel=2,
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


def set_train_mode(model: torch.nn.Module) -> None:
    if not model.training:
        model.train()
    elif names := modules_in_eval_mode(model):
        _console.say(f'These modules stay in eval mode: {names}. {EVAL_MODE_ADVICE}')


def modules_in_eval_mode(model: torch.nn.Module) -> str:
    """Name the outermost modules that are in eval mode while the model is in train mode."""
    found: list[str] = []
    for name, module in model.named_modules() if model.training else ():
        if not module.training and not name.startswith(tuple(f'{outer}.' for outer in found)):
            found.append(name)
    return ', '.join(found)
