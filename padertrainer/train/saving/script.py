"""What the script has set up, as flat settings that a checkpoint keeps. `edits` compares them."""

from __future__ import annotations

import argparse
import contextlib
import copy
import dataclasses
import enum
import os
import types
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import torch

from padertrainer import _secrets
from padertrainer._checks import is_number, plain
from padertrainer._types import Checkpoint, Untyped, UserHook, UserValue
from padertrainer.configurable import recursive_class_to_str
from padertrainer.train import trigger as triggers
from padertrainer.train.hooks import (
    AnnealingHook,
    LossWeightAnnealingHook,
    LRAnnealingHook,
    LRSchedulerHook,
    ValidationHook,
    WeightAveragingHook,
    kinds,
)
from padertrainer.train.hooks.scheduler import overwrites_the_rate
from padertrainer.train.hooks.scheduler_groups import groups_of
from padertrainer.train.listeners import by_uid
from padertrainer.train.optimizer import SCHEDULERS_KEYS, by_name, group_entries
from padertrainer.train.saving.trainable import Trainable

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer

_OPTIONS = (
    'virtual_minibatch_size', 'accumulation', 'precision', 'max_skipped_updates', 'keep_last',
    'compile', 'parallel', 'loss_weights', 'save_frozen', 'sharded_checkpoints',
)  # fmt: skip
_OF_A_VALIDATION = (
    'metric', 'maximize', 'max_checkpoints', 'min_delta', 'early_stopping_patience',
    'early_stopping_metric', 'n_back_off', 'back_off_patience', 'lr_update_factor',
)  # fmt: skip
# Each process chooses its own kernel.
_NO_SETTINGS = {'params', 'fused', 'foreach', 'param_names', *SCHEDULERS_KEYS}


def _plain(value: UserValue) -> UserValue:
    """Return a setting in a form that compares alike after JSON, YAML or a checkpoint."""
    value = plain(value)
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return tuple(map(_plain, value))
    if getattr(value, 'shape', None) == ():
        return value.item()
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, (os.PathLike, torch.dtype, torch.device)):
        return str(value)
    is_simple = isinstance(value, (int, float, str, type(None)))
    return value if is_simple else getattr(value, '__name__', type(value).__name__)


def _flat(prefix: str, value: UserValue) -> Checkpoint:
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        value = vars(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if not isinstance(value := plain(value), Mapping):
        return {prefix: _plain(value)}
    return {k: x for key, item in value.items() for k, x in _flat(f'{prefix}.{key}', item).items()}


def hparams_of(trainer: Trainer) -> Checkpoint:
    given = getattr(trainer, 'hparams', None)
    if 'hparams' in (flat := {} if given is None else _flat('hparams', given)):
        raise TypeError(
            f'hparams, a {type(given).__name__}, has no names. Give a dict, an argparse.Namespace '
            'or a dataclass.'
        )
    return flat


def _model_settings(model: torch.nn.Module) -> Checkpoint:
    config = getattr(model, 'config', None)
    is_ours = isinstance(config, Mapping) and 'factory' in config
    return _flat('model', recursive_class_to_str(config)) if is_ours else {}


def optimizer_label(name: str | None) -> str:
    """Return the key under which the settings have this optimizer's class."""
    return 'optimizer' if name is None else f'optimizer.{name}'


def group_settings(group: Checkpoint) -> Checkpoint:
    """'lr' is the rate that a schedule starts from."""
    settings = {k: _plain(x) for k, x in group.items() if k not in _NO_SETTINGS}
    return {**settings, 'lr': _plain(group.get('initial_lr', group.get('lr')))}


def flat_groups(label: str, groups: list[Checkpoint]) -> Checkpoint:
    """Return the first group's settings, and those in which the other groups differ."""
    result = {f'{label}.{key}': value for key, value in groups[0].items()}
    for index, group in enumerate(groups):
        changes = {key: value for key, value in group.items() if value != groups[0].get(key)}
        result.update({f'{label}.group_{index}.{key}': x for key, x in changes.items()})
    return result


class Group(NamedTuple):
    """A parameter group as the script has given it."""

    settings: Checkpoint
    #: Its rates before any scheduler has stepped.
    start: Checkpoint


class _Left(NamedTuple):
    """What a script had given, and what a run or a load has left in its place."""

    given: UserValue
    left: UserValue


# In a notebook, the next run finds these objects as the last run has left them. Only what differs
# from that has been changed by the script.
_groups_left: weakref.WeakKeyDictionary[Untyped, _Left] = weakref.WeakKeyDictionary()
_loss_weights_left: list[tuple[object, _Left]] = []


def _rates(group: Checkpoint) -> Checkpoint:
    return {key: copy.copy(group[key]) for key in ('lr', *SCHEDULERS_KEYS) if key in group}


def _unless_left(now: Checkpoint, given: Checkpoint, left: Checkpoint) -> Checkpoint:
    return {key: given.get(key, x) if x == left.get(key) else x for key, x in now.items()}


def _used_group(group: Checkpoint, given: Group, left: Group, hooks: list[UserHook]) -> Group:
    own = [x for x in hooks if any(group is other for other in groups_of(x.lr_scheduler))]
    new = [hook.lr_scheduler for hook in own if not hook.has_run]
    settings, start = group_settings(group), given.start
    now, then = settings['lr'], left.settings['lr']
    if now == then and not new:  # a rate that was assigned under a scheduler
        now, then = _plain(group.get('lr')), _plain(left.start.get('lr'))
    settings = _unless_left(settings, given.settings, left.settings)
    if is_number(now) and is_number(given.settings['lr']):
        is_same = now == then
        settings['lr'] = (
            given.settings['lr'] * (1 if is_same else now / then) if is_same or then else now
        )
    if new:
        start = _rates(group)
        if 'initial_lr' in start and not overwrites_the_rate(new[0]):  # it has scaled a used rate
            factor = getattr(new[0], 'start_factor', getattr(new[0], 'factor', 1))
            start['lr'] = start['initial_lr'] * factor
    return Group(settings, start if own else {'lr': settings['lr']})


def _hook_settings(trainer: Trainer, hooks: list[UserHook]) -> Checkpoint:
    result = {}
    for uid, hook in by_uid(hooks).items():
        own = hook.schedule_settings() if isinstance(hook, (LRSchedulerHook, AnnealingHook)) else {}
        if kinds.is_a(hook, ValidationHook):
            own = {key: getattr(hook, key) for key in _OF_A_VALIDATION if hasattr(hook, key)}
        if isinstance(hook, WeightAveragingHook):
            own = {'decay': hook.decay}
        has_own_value = not isinstance(hook, (LRAnnealingHook, LossWeightAnnealingHook))
        if isinstance(hook, AnnealingHook) and has_own_value:
            with contextlib.suppress(Exception):  # the value may not exist yet
                own['initial'] = hook.get_value(trainer) if hook.scale is None else hook.scale
        result.update({f'{uid}.{key}': _plain(value) for key, value in own.items()})
    return result


def _trigger_settings(hooks: list[UserHook]) -> Checkpoint:
    summaries = [getattr(hook, 'trigger', None) for hook in kinds.summary_hooks(hooks)]
    given = {'stop': kinds.stop_triggers(hooks), 'saving': kinds.save_triggers(hooks)}
    return {
        f'the {label} trigger': ', '.join(dict.fromkeys(map(triggers.describe, own)))
        for label, own in {**given, 'summary': summaries}.items()
    }


class Script:
    """The script's settings, read before a run loads or changes anything."""

    def __init__(self, trainer: Trainer, hooks: list[UserHook], goes_on: bool = True) -> None:
        self._trainer = trainer
        self.trainable = Trainable(trainer.model)
        #: The saved values that hold in place of the script's, as their checkpoint knew no script.
        self.inherited: Checkpoint = {}
        #: These are known only in a run: the seed, the Loader's settings, and by uid the
        #: fingerprint of each validation's data.
        self.seed: int | None = None
        self.of_the_data: Checkpoint = {}
        self.validation_data: Checkpoint = {}
        self.read(hooks, goes_on)

    def read(self, hooks: list[UserHook], goes_on: bool = True) -> None:
        """If the run `goes_on`, what an earlier run has changed is not taken for a setting."""
        trainer, schedulers = self._trainer, [x for x in hooks if isinstance(x, LRSchedulerHook)]
        settings = {name: _plain(getattr(trainer, name)) for name in _OPTIONS}
        for weights, (given, left) in _loss_weights_left if goes_on else ():
            if weights is trainer.loss_weights and weights:
                settings['loss_weights'] = _unless_left(settings['loss_weights'], given, left)
        settings.update(_trigger_settings(hooks), ranks=trainer.world_size)
        self.groups: dict[str | None, list[Group]] = {}
        for name, wrapper in by_name(trainer.optimizer).items():
            label, live = optimizer_label(name), wrapper.optimizer.param_groups
            groups = [Group(group_settings(group), _rates(group)) for group in live]
            if goes_on and (known := _groups_left.get(wrapper.optimizer)):
                groups = [_used_group(*x, schedulers) for x in zip(live, *known, strict=False)]
            self.groups[name], settings[label] = groups, type(wrapper.optimizer).__name__
            settings.update(flat_groups(label, [group.settings for group in groups]))
            if entries := group_entries(wrapper):
                settings[f'{label}.groups'] = str(entries)
            for key in ('gradient_clipping', 'fused'):
                value = _plain(getattr(wrapper, key, None))
                settings[key if name is None else f'{name}.{key}'] = value
        settings.update(_hook_settings(trainer, hooks))
        settings.update({**_model_settings(trainer.model), **hparams_of(trainer)})
        self.settings: Checkpoint = _secrets.masked(settings)

    def note_what_is_left(self) -> None:
        """Called after a run, and after a load outside one."""
        for name, wrapper in by_name(self._trainer.optimizer).items():
            left = [Group(group_settings(x), _rates(x)) for x in wrapper.optimizer.param_groups]
            _groups_left[wrapper.optimizer] = _Left(self.groups.get(name, left), left)
        weights = self._trainer.loss_weights
        _loss_weights_left[:] = [
            (weights, _Left(self.settings['loss_weights'] or {}, _plain(weights)))
        ]

    def in_force(self) -> Checkpoint:
        seed = {} if self.seed is None else {'seed': self.seed}
        return {**self.settings, **self.inherited, **seed, **self.of_the_data}

    def state_dict(self) -> Checkpoint:
        return {
            'unused': {key: self.settings.get(key) for key in self.inherited},
            'group_counts': {name: len(groups) for name, groups in self.groups.items()},
            'validation_data': self.validation_data,
            'built': self.trainable.built,
            'started': self.trainable.started,
        }
