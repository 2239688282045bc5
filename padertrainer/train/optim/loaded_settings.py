"""Telling a new run that a loaded state has replaced the settings of its optimizer."""

import contextlib
import weakref
from collections.abc import Iterator

import torch

from padertrainer import _console
from padertrainer._types import Checkpoint, Untyped, UserValue

#: By a group's index and a key: the script's value, and the one that was loaded in its place.
_Replaced = dict[tuple[int, str], tuple[UserValue, UserValue]]
_replaced: 'weakref.WeakKeyDictionary[torch.optim.Optimizer, _Replaced]' = (
    weakref.WeakKeyDictionary()
)
_KERNELS = ('fused', 'foreach')


def watch(optimizer: Untyped) -> None:
    with contextlib.suppress(AttributeError):  # it may only resemble a torch optimizer
        optimizer.register_load_state_dict_pre_hook(_note)


def forget(optimizer: torch.optim.Optimizer) -> None:
    """Call it after a resume or a rollback, whose loads are no part of the script."""
    _replaced.pop(optimizer, None)


def _settings(groups: list[Checkpoint]) -> Iterator[tuple[tuple[int, str], UserValue]]:
    for index, group in enumerate(groups):
        # A scheduler that is built later starts from 'initial_lr', or else from 'lr'.
        for key, value in {**group, 'initial_lr': group.get('initial_lr', group.get('lr'))}.items():
            if key == 'betas' and isinstance(value, (list, tuple)):
                yield (index, key), tuple(value)
            elif key not in _KERNELS and (
                isinstance(value, (int, float)) or getattr(value, 'shape', None) == ()
            ):
                yield (index, key), value.clone() if torch.is_tensor(value) else value


def _note(optimizer: torch.optim.Optimizer, state: Checkpoint) -> None:
    own, notes = dict(_settings(optimizer.param_groups)), _replaced.setdefault(optimizer, {})
    for place, value in _settings(state.get('param_groups', [])):
        if place in own:
            asked, loaded = notes.get(place, (own[place], own[place]))
            # Keep the script's value over several loads, unless the script has set another since.
            is_untouched = torch.is_tensor(loaded) or loaded == own[place]
            notes[place] = asked if is_untouched else own[place], value


def report(name: str | None, optimizer: torch.optim.Optimizer) -> None:
    """Print the loaded settings that are still in force, and differ from the script's."""
    groups, changes = optimizer.param_groups, {}
    now = dict(_settings(groups))
    for (index, key), (asked, loaded) in _replaced.get(optimizer, {}).items():
        holds = asked != loaded and now.get((index, key)) == loaded and key in groups[index]
        if holds and not (key == 'initial_lr' and (index, 'lr') in changes):
            where = f' in group {index}' if len(groups) > 1 else ''
            changes[index, key] = f'{key}={loaded}{where} (your script has {asked})'
    if changes:
        own = 'trainer.optimizer' if name is None else f'trainer.optimizer[{name!r}]'
        _console.say(
            f"A loaded state has replaced the optimizer's settings: {'; '.join(changes.values())}. "
            f'To use your values, set them in {own}.optimizer.param_groups after the load.'
        )
