"""Before a run: checking that model and options fit together, and setting the model's mode."""

from __future__ import annotations

import itertools
import warnings
from typing import TYPE_CHECKING

import torch
from torch.nn.parameter import is_lazy

from padertrainer import _console, _ranks
from padertrainer.train.hooks import Roles

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer

EVAL_MODE_ADVICE = (
    'In that mode dropout and activation checkpointing are off, and norm layers keep their '
    'statistics. from_pretrained returns models in eval mode. To train a module as usual, call '
    'its train().'
)


def check_setup(trainer: Trainer) -> None:
    model = trainer.model
    if hasattr(model, 'manual_step'):
        for given, what in (
            (trainer.world_size > 1 and trainer.parallel == 'fsdp', "parallel='fsdp'"),
            (trainer.accumulation == 'mean', "accumulation='mean'"),
            (trainer.compile is not False, 'compile (compile its submodules instead)'),
        ):
            if given:
                raise ValueError(
                    f'A model with manual_step cannot train with {what}. Leave that option out.'
                )
    elif not hasattr(model, 'review') and all(
        step.__module__.startswith('padertrainer.') for step in (trainer.step, trainer.train_step)
    ):
        raise TypeError(
            f'The model, a {type(model).__name__}, has no review method. '
            'Derive it from pt.Model and define review(inputs, outputs).'
        )
    if hint := _ranks.hint_at_srun():
        _console.say(hint)
    if trainer.world_size > 1 and any(map(is_lazy, model.parameters())):
        raise ValueError(
            'Lazy layers need their shapes before the ranks can share their weights. Call the '
            'model once on an example before train.'
        )


def warn_of_rival_schedules(roles: Roles, trainer: Trainer) -> None:
    for first, second in itertools.combinations(roles.schedules, 2):
        overwrites = first.overwrites or second.overwrites
        if overwrites and first.targets(trainer) & second.targets(trainer):
            winner = second if second.overwrites else first
            warnings.warn(
                f'{first.name} and {second.name} set the same value, and {winner.name} computes '
                "it from its initial value, which undoes the other's changes. Use one schedule, "
                'or torch schedulers that scale the present rate, such as LinearLR for a warm-up.',
                stacklevel=2,
            )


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
