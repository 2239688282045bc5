"""What the script has set up, so that a load can tell its changes from those of the run."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch

from padertrainer import _console
from padertrainer._types import Checkpoint, UserValue
from padertrainer.checkpoint.weights import plain_key
from padertrainer.train import trigger as triggers
from padertrainer.train.hooks import Roles
from padertrainer.train.optimizer import by_name

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer

_OPTIONS = (
    'virtual_minibatch_size', 'accumulation', 'precision', 'max_skipped_updates', 'keep_last',
    'compile', 'parallel', 'loss_weights',
)  # fmt: skip
# The rates have a line of their own, and the kernel is this process's choice.
_NO_SETTINGS = {'params', 'lr', 'initial_lr', 'max_lr', 'min_lr', 'fused', 'foreach', 'param_names'}


def parameters_by_name(model: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    return {plain_key(name): parameter for name, parameter in model.named_parameters()}


def trainable(model: torch.nn.Module) -> list[str]:
    return [name for name, p in parameters_by_name(model).items() if p.requires_grad]


def _plain(value: UserValue) -> UserValue:
    """Return a setting in a form that compares alike after JSON, YAML or a checkpoint."""
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return tuple(map(_plain, value))
    if getattr(value, 'shape', None) == ():
        return value.item()
    return value if isinstance(value, (int, float, str, type(None))) else type(value).__name__


def group_settings(groups: list[Checkpoint]) -> list[Checkpoint]:
    return [{k: _plain(v) for k, v in g.items() if k not in _NO_SETTINGS} for g in groups]


def describe(trainer: Trainer, roles: Roles) -> Checkpoint:
    """Called before a run loads or changes anything."""
    settings = {name: _plain(getattr(trainer, name)) for name in _OPTIONS}
    for label, given in (('stop', roles.stop_triggers), ('saving', roles.save_triggers)):
        if all(map(triggers.is_built_in, given)):  # the repr of a function holds an address
            settings[f'the {label} trigger'] = ', '.join(dict.fromkeys(map(repr, given)))
    groups = {}
    for name, wrapper in by_name(trainer.optimizer).items():
        for key in ('gradient_clipping', 'fused'):
            settings[key if name is None else f'{name}.{key}'] = _plain(getattr(wrapper, key, None))
        groups[name] = group_settings(wrapper.optimizer.param_groups)
    return {'settings': settings, 'groups': groups, 'trainable': trainable(trainer.model)}


def report_settings(now: Checkpoint, then: Checkpoint) -> None:
    changes = [
        f'{key}={value!r}, not {then["settings"][key]!r}'
        for key, value in now['settings'].items()
        if then['settings'].get(key, value) != value
    ]
    if changes:
        _console.say(f"The script's settings hold, and not the saved ones: {'; '.join(changes)}.")


def restore_trainable(model: torch.nn.Module, now: Checkpoint, saved: Checkpoint) -> bool:
    """Make trainable what was, and return True; unless the script now starts with other ones."""
    if set(now['trainable']) != set(saved['script']['trainable']):
        return False
    wanted = set(saved['trainable'])
    for name, parameter in parameters_by_name(model).items():
        parameter.requires_grad_(name in wanted)
    return True


def report_trainable(now: Checkpoint, saved: Checkpoint) -> None:
    def listed(names: set[str]) -> str:
        shown = sorted(names)[:3]
        return ', '.join(shown) + (f' and {len(names) - 3} more' * (len(names) > 3)) or 'none'

    ours, theirs = set(now['trainable']), set(saved['trainable'])
    _console.say(
        'The script starts with other trainable parameters than it did, and its choice holds. '
        f'Now trainable: {listed(ours - theirs)}. Now frozen: {listed(theirs - ours)}.'
    )
