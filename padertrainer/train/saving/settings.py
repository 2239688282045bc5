"""What the script has set up, so that a load can tell its changes from those of the run."""

from __future__ import annotations

import argparse
import dataclasses
import enum
import os
import types
from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch

from padertrainer import _console
from padertrainer._checks import plain
from padertrainer._types import Checkpoint, UserHook, UserOptimizer, UserValue
from padertrainer.checkpoint.weights import plain_key
from padertrainer.configurable import recursive_class_to_str
from padertrainer.train import trigger as triggers
from padertrainer.train.hooks import AnnealingHook, LRSchedulerHook, kinds
from padertrainer.train.listeners import by_uid
from padertrainer.train.optim import loaded_settings
from padertrainer.train.optimizer import by_name, group_entries

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer

_OPTIONS = (
    'virtual_minibatch_size', 'accumulation', 'precision', 'max_skipped_updates', 'keep_last',
    'compile', 'parallel', 'loss_weights', 'save_frozen', 'sharded_checkpoints',
)  # fmt: skip
#: By a trigger's key in a checkpoint: the Trainer's argument, and the class that a tuple becomes.
_TRIGGER_ARGUMENTS = {
    'the stop trigger': ('stop_trigger', 'EndTrigger'),
    'the saving trigger': ("checkpoint_trigger or a hook's trigger that saves", 'IntervalTrigger'),
}
# A resume reports the rates in a line of its own, and each process chooses its own kernel.
_NO_SETTINGS = {'params', 'lr', 'initial_lr', 'max_lr', 'min_lr', 'fused', 'foreach', 'param_names'}


def parameters_by_name(model: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    return {plain_key(name): parameter for name, parameter in model.named_parameters()}


def trainable(model: torch.nn.Module) -> list[str]:
    return [name for name, p in parameters_by_name(model).items() if p.requires_grad]


def set_trainable(model: torch.nn.Module, names: list[str]) -> None:
    wanted = set(names)
    for name, parameter in parameters_by_name(model).items():
        parameter.requires_grad_(name in wanted)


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


def group_settings(groups: list[Checkpoint]) -> list[Checkpoint]:
    return [{k: _plain(v) for k, v in g.items() if k not in _NO_SETTINGS} for g in groups]


def optimizer_label(name: str | None) -> str:
    """Return the key under which a checkpoint's provenance has this optimizer's class."""
    return 'optimizer' if name is None else f'optimizer.{name}'


def _optimizer_settings(optimizer: UserOptimizer) -> Checkpoint:
    """Return each optimizer's class, its first group's settings, and how other groups differ."""
    result = {}
    for name, wrapper in by_name(optimizer).items():
        label, own = optimizer_label(name), wrapper.optimizer
        groups = [
            {'lr': _plain(group.get('initial_lr', group.get('lr'))), **settings}
            for group, settings in zip(
                own.param_groups, group_settings(own.param_groups), strict=True
            )
        ]
        result[label] = type(own).__name__
        result.update({f'{label}.{key}': value for key, value in groups[0].items()})
        for index, group in enumerate(groups):
            changes = {key: value for key, value in group.items() if value != groups[0].get(key)}
            result.update({f'{label}.group_{index}.{key}': x for key, x in changes.items()})
        if entries := group_entries(wrapper):
            result[f'{label}.groups'] = str(entries)
    return result


def _schedule_settings(hooks: list[UserHook]) -> Checkpoint:
    schedules = [x for x in hooks if isinstance(x, (LRSchedulerHook, AnnealingHook))]
    return {
        f'{uid}.{key}': _plain(value)
        for uid, hook in by_uid(schedules).items()
        for key, value in hook.schedule_settings().items()
    }


class RunSettings:
    """The script's settings, noted before a run loads or changes anything.

    In the methods, `record` is the entry 'training' of a checkpoint.
    """

    def __init__(self, trainer: Trainer, hooks: list[UserHook]) -> None:
        settings = {name: _plain(getattr(trainer, name)) for name in _OPTIONS}
        by_label = {'stop': kinds.stop_triggers(hooks), 'saving': kinds.save_triggers(hooks)}
        for label, given in by_label.items():
            if all(map(triggers.is_built_in, given)):  # the repr of a function holds an address
                settings[f'the {label} trigger'] = ', '.join(dict.fromkeys(map(repr, given)))
        self._settings, self._groups = settings, {}
        for name, wrapper in by_name(trainer.optimizer).items():
            for key in ('gradient_clipping', 'fused'):
                value = _plain(getattr(wrapper, key, None))
                settings[key if name is None else f'{name}.{key}'] = value
            self._groups[name] = group_settings(wrapper.optimizer.param_groups)
        #: These include the optimizers' settings, whose saved values win on a resume.
        self.all_settings = {**settings, 'ranks': trainer.world_size}
        self.all_settings.update(_optimizer_settings(trainer.optimizer))
        periods = [getattr(hook, 'trigger', None) for hook in kinds.summary_hooks(hooks)]
        if all(map(triggers.is_built_in, periods)):
            self.all_settings['the summary trigger'] = ', '.join(map(repr, periods))
        self.all_settings.update(_schedule_settings(hooks))
        self.all_settings.update({**_model_settings(trainer.model), **hparams_of(trainer)})
        #: These are known only in a run.
        self.seed: int | None = None
        self.of_the_data: Checkpoint = {}
        #: The names of the trainable parameters now, and after `on_train_start`.
        self._built = self._started = trainable(trainer.model)
        self._resumed: Checkpoint | None = None
        self._optimizers = by_name(trainer.optimizer)

    def describe(self) -> Checkpoint:
        seed = {} if self.seed is None else {'seed': self.seed}
        return {**self.all_settings, **seed, **self.of_the_data}

    def state_dict(self) -> Checkpoint:
        names = {'built': self._built, 'started': self._started}
        return {'settings': self._settings, 'groups': self._groups, **names}

    def is_like(self, record: Checkpoint) -> bool:
        return set(self._built) == set(record['script']['built'])

    def note_resumed(self, record: Checkpoint, reports: bool) -> None:
        self._resumed, then = record, record['script']['settings']
        for key, value in self._settings.items():
            if reports and then.get(key, value) != value:
                _console.say(_describe_change(key, then[key], value))

    def note_saved_optimizers(self, trainer: Trainer, saved: Checkpoint | None) -> None:
        """Record the loaded optimizers' settings, which win over the script's.

        `saved` is the checkpoint's provenance. padertorch's files have none.
        """
        for wrapper in self._optimizers.values():
            loaded_settings.forget(wrapper.optimizer)
        if saved is None:
            self.all_settings.update(_optimizer_settings(trainer.optimizer))
        then = saved['settings'] if saved else {}
        self.all_settings.update({k: x for k, x in then.items() if k.startswith('optimizer')})

    def note_started(self, model: torch.nn.Module) -> None:
        """Called after `on_train_start`. What is trainable by then is the script's choice."""
        record, self._started = self._resumed, trainable(model)
        if record is None:
            for name, wrapper in self._optimizers.items():
                loaded_settings.report(name, wrapper.optimizer)
            return
        now, saved = set(self._started), set(record['trainable'])
        if now == saved:  # this may be the trainer of the saved run, with that run's changes
            self._started = record['script']['started']
            if set(self._built) == saved:
                self._built = record['script']['built']
        elif self.restore_trainable(model, record):
            _console.say(
                'Restoring requires_grad as it was at the checkpoint. '
                f'Trainable again: {_listed(saved - now)}. Frozen again: {_listed(now - saved)}.'
            )
        else:
            _console.say(
                'Your script starts with other trainable parameters than the saved run did. '
                f'Using the new choice. Now trainable: {_listed(now - saved)}. Now frozen: '
                f'{_listed(saved - now)}.'
            )

    def restore_trainable(self, model: torch.nn.Module, record: Checkpoint) -> bool:
        """Restore what was trainable, unless the script now starts otherwise. Say if it did."""
        if set(self._started) != set(record['script']['started']):
            return False
        set_trainable(model, record['trainable'])
        return True


def _describe_change(key: str, old: UserValue, new: UserValue) -> str:
    """Return the line that reports a changed setting, spelled as a script would give it."""
    if key in _TRIGGER_ARGUMENTS:
        key, default_class = _TRIGGER_ARGUMENTS[key]
        old, new = (text.replace(default_class, '') for text in (old, new))
    else:
        old, new = repr(old), repr(new)
    return f'{key} changed from {old} to {new}. Using the new value.'


def _listed(names: set[str]) -> str:
    more = f' and {len(names) - 3} more' if len(names) > 3 else ''
    return ', '.join(sorted(names)[:3]) + more or 'none'
