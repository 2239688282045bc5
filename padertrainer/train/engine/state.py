"""What a trainer's `state_dict` holds, and loading it with clear words for each misfit."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from padertrainer import _tensors
from padertrainer._types import Checkpoint, UserHook, UserOptimizer, UserValue
from padertrainer.checkpoint import formats
from padertrainer.checkpoint.weights import get_weights, set_weights
from padertrainer.compat.hooks import warn_of_lost_schedules
from padertrainer.configurable import recursive_class_to_str
from padertrainer.train import trigger as triggers
from padertrainer.train.engine.listeners import by_uid
from padertrainer.train.hooks import Phase
from padertrainer.train.optimizer import by_name, report_settings

if TYPE_CHECKING:
    from padertrainer.train.engine.core import Engine

# Schedulers and the choice of a kernel change these in a run, so they say nothing of the script.
_NO_SETTINGS = {'lr', 'initial_lr', 'max_lr', 'min_lr', 'momentum', 'fused', 'foreach'}


def _hook_states(engine: Engine) -> dict[str, tuple[UserHook, UserValue]]:
    model = engine.trainer.model  # it may be a hook too, but its state is the weights
    hooks = [hook for hook in engine.hooks() if hook is not model and hasattr(hook, 'state_dict')]
    states = {id(hook): hook.state_dict() for hook in hooks}
    stateful = by_uid(hook for hook in hooks if states[id(hook)] is not None)
    return {uid: (hook, states[id(hook)]) for uid, hook in stateful.items()}


def get_state(engine: Engine) -> Checkpoint:
    trainer = engine.trainer
    optimizers = {name: one.state_dict() for name, one in by_name(trainer.optimizer).items()}
    state = {
        'format_version': formats.FORMAT_VERSION,
        'model': get_weights(trainer.model),
        'optimizer': optimizers.get(None, optimizers),
        'iteration': trainer.iteration,
        'epoch': trainer.epoch,
        'hooks': {uid: state for uid, (_, state) in _hook_states(engine).items()},
    }
    config = getattr(trainer.model, 'config', None)
    if isinstance(config, Mapping) and 'factory' in config:
        state['config'] = recursive_class_to_str(config)
    if engine.precision.scales:
        state['loss_scale'] = engine.precision.state_dict()
    return state


def set_state(engine: Engine, state: Mapping[str, UserValue]) -> None:
    trainer = engine.trainer
    formats.check_version(state, 'The state')
    try:
        set_weights(trainer.model, state['model'])
    except RuntimeError as error:
        raise RuntimeError(
            f'The model differs from the one in the checkpoint. {error}\nUse the earlier model; '
            'or start in a new folder, from model.load_checkpoint(path, strict=False).'
        ) from error
    _set_optimizers(trainer.optimizer, state['optimizer'])
    trainer.iteration, trainer.epoch = int(state['iteration']), int(state['epoch'])
    if engine.precision.scales and 'loss_scale' in state:
        engine.precision.load_state_dict(state['loss_scale'])
    _set_hooks(engine, state.get('hooks', {}), complete='format_version' in state)


def _set_optimizers(optimizer: UserOptimizer, saved: Mapping[str | None, UserValue]) -> None:
    optimizers = by_name(optimizer)
    saved = {None: saved} if 'param_groups' in saved else saved
    if saved.keys() != optimizers.keys():
        raise ValueError(
            f'The checkpoint has the optimizers {list(saved)}, the trainer {list(optimizers)} '
            '(None is a single one). Use the same, or start in a new folder.'
        )
    for name, wrapper in optimizers.items():
        own, theirs = wrapper.optimizer.param_groups, saved[name]['param_groups']
        for setting in ('betas', 'momentum', 'rho', 'alpha'):  # they tell the kinds apart
            if (setting in own[0]) != (setting in theirs[0]):
                raise ValueError(
                    f'The optimizer is now {type(wrapper.optimizer).__name__}, unlike the one in '
                    f'the checkpoint, with {sorted(theirs[0])}. Use that, or a new folder.'
                )
        sizes = [[len(group['params']) for group in groups] for groups in (own, theirs)]
        if sizes[0] != sizes[1]:
            raise ValueError(
                f"The optimizer's groups hold {sizes[0]} parameters, the checkpoint's {sizes[1]}. "
                'Add any group that a hook added in the run before you call train.'
            )
        settings = {key: own[0][key] for key in own[0].keys() - _NO_SETTINGS}
        report_settings('optimizer', settings, theirs[0])
        wrapper.load_state_dict(saved[name])
        for old, group in zip(own, wrapper.optimizer.param_groups, strict=True):
            for key in old.keys() - group.keys():  # from a scheduler that is new in this run
                group[key] = old[key]
        for parameter, entries in wrapper.optimizer.state.items():
            for key, value in entries.items():
                entries[key] = _tensors.sharded_like(value, parameter)


def _set_hooks(engine: Engine, saved: Checkpoint, complete: bool) -> None:
    trainer = engine.trainer
    stateful = {uid: hook for uid, (hook, _) in _hook_states(engine).items()}
    new = [uid for uid in stateful if uid not in saved]
    hooks = [hook for hook in engine.hooks() if hook is not trainer.model]
    for uid, hook in by_uid(hooks).items():  # a fresh hook may have no state yet
        if uid in saved and uid not in stateful and all(hook is not h for h in stateful.values()):
            stateful[uid] = hook
    states = {id(hook): saved.get(uid) for uid, hook in stateful.items()}
    for hook in engine.hooks():
        state = states.get(id(hook))
        if hasattr(hook, 'restore_hook_state'):
            hook.restore_hook_state(trainer, state)
            continue
        if hasattr(hook, 'set_last'):
            hook.set_last(trainer.iteration, trainer.epoch)
        if state is not None:
            hook.load_state_dict(state)
    if engine.phase not in (Phase.IDLE, Phase.OPENING):
        return  # a rollback: any difference was reported at the start
    warn_of_lost_schedules(hooks)
    if gone := [uid for uid in saved if uid not in stateful]:
        warnings.warn(
            f'The checkpoint holds state of the hooks {gone}, which are not registered now. '
            'It is dropped; register them to keep it.',
            stacklevel=2,
        )
    if new and complete:
        warnings.warn(f'The hooks {new} are not in the checkpoint and start anew.', stacklevel=2)


def get_triggers(hooks: Iterable[UserHook]) -> Checkpoint:
    keyed = by_uid(hooks).items()
    return {uid: triggers.get_state(getattr(hook, 'trigger', None)) for uid, hook in keyed}


def set_triggers(hooks: Iterable[UserHook], saved: Checkpoint) -> None:
    for uid, hook in by_uid(hooks).items():
        if uid in saved:
            triggers.set_state(getattr(hook, 'trigger', None), saved[uid])
