"""What a trainer's `state_dict` holds, and loading it with clear words for each misfit."""

import collections
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from padertrainer import _tensors
from padertrainer.checkpoint import files
from padertrainer.checkpoint.weights import get_weights, set_weights
from padertrainer.configurable import recursive_class_to_str
from padertrainer.train import trigger as triggers
from padertrainer.train.optimizer import by_name, report_settings

_FORGETFUL = ('padertorch.train.hooks.LRAnnealingHook', 'padertorch.train.hooks.LRSchedulerHook')
_NO_SETTINGS = {'lr', 'initial_lr', 'max_lr', 'min_lr', 'momentum', 'fused', 'foreach'}  # they move


def by_uid(hooks: Iterable[Any]) -> dict[str, Any]:
    """Key hooks by their uid; a second one with the same is `<uid>#2`."""
    seen: collections.Counter[str] = collections.Counter()
    keyed = {}
    for hook in hooks:
        uid = getattr(hook, 'uid', type(hook).__qualname__)
        seen[uid] += 1
        keyed[uid if seen[uid] == 1 else f'{uid}#{seen[uid]}'] = hook
    return keyed


def _hook_states(trainer: Any) -> dict[str, tuple[Any, Any]]:
    hooks = [h for h in trainer._all_hooks() if h is not trainer.model and hasattr(h, 'state_dict')]
    states = {id(hook): hook.state_dict() for hook in hooks}
    stateful = by_uid(hook for hook in hooks if states[id(hook)] is not None)
    return {uid: (hook, states[id(hook)]) for uid, hook in stateful.items()}


def get_state(trainer: Any) -> dict[str, Any]:
    optimizers = {name: one.state_dict() for name, one in by_name(trainer.optimizer).items()}
    state = {
        'format_version': files.FORMAT_VERSION,
        'model': get_weights(trainer.model),
        'optimizer': optimizers.get(None, optimizers),
        'iteration': trainer.iteration,
        'epoch': trainer.epoch,
        'hooks': {uid: state for uid, (_, state) in _hook_states(trainer).items()},
    }
    config = getattr(trainer.model, 'config', None)
    if isinstance(config, Mapping) and 'factory' in config:
        state['config'] = recursive_class_to_str(config)
    if trainer._precision.scales:
        state['loss_scale'] = trainer._precision.state_dict()
    return state


def set_state(trainer: Any, state: Mapping[str, Any]) -> None:
    files.check_version(state, 'The state')
    try:
        set_weights(trainer.model, state['model'])
    except RuntimeError as error:
        raise RuntimeError(
            f'The model differs from the one in the checkpoint. {error}\nUse the earlier model; '
            'or start in a new folder, from model.load_checkpoint(path, strict=False).'
        ) from error
    _set_optimizers(trainer, state['optimizer'])
    trainer.iteration, trainer.epoch = int(state['iteration']), int(state['epoch'])
    if trainer._precision.scales and 'loss_scale' in state:
        trainer._precision.load_state_dict(state['loss_scale'])
    _set_hooks(trainer, state.get('hooks', {}), complete='format_version' in state)


def _set_optimizers(trainer: Any, saved: Mapping[Any, Any]) -> None:
    optimizers = by_name(trainer.optimizer)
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


def _set_hooks(trainer: Any, saved: Mapping[str, Any], complete: bool) -> None:
    stateful = {uid: hook for uid, (hook, _) in _hook_states(trainer).items()}
    new = [uid for uid in stateful if uid not in saved]
    hooks = [hook for hook in trainer._all_hooks() if hook is not trainer.model]
    for uid, hook in by_uid(hooks).items():  # a fresh hook may have no state yet
        if uid in saved and uid not in stateful and all(hook is not h for h in stateful.values()):
            stateful[uid] = hook
    states = {id(hook): saved.get(uid) for uid, hook in stateful.items()}
    for hook in trainer._all_hooks():
        state = states.get(id(hook))
        if hasattr(hook, '_restore_state'):
            hook._restore_state(trainer, state)
            continue
        if hasattr(hook, 'set_last'):
            hook.set_last(trainer.iteration, trainer.epoch)
        if state is not None:
            hook.load_state_dict(state)
    if trainer._run is not None and trainer._run.started:
        return  # a back-off: any difference was reported at the start
    for hook in hooks:
        if any(f'{kind.__module__}.{kind.__name__}' in _FORGETFUL for kind in type(hook).__mro__):
            warnings.warn(
                f"padertorch's {type(hook).__name__} saves no state, so its schedule changes on "
                'this resume. Import the hook from padertrainer.train.hooks.',
                stacklevel=2,
            )
    if gone := [uid for uid in saved if uid not in stateful]:
        warnings.warn(
            f'The checkpoint holds state of the hooks {gone}, which are not registered now. '
            'It is dropped; register them to keep it.',
            stacklevel=2,
        )
    if new and complete:
        warnings.warn(f'The hooks {new} are not in the checkpoint and start anew.', stacklevel=2)


def _simple_triggers(hook: Any) -> list[Any]:
    return [
        part for part in triggers.parts(getattr(hook, 'trigger', None)) if hasattr(part, 'last')
    ]


def get_triggers(hooks: Iterable[Any]) -> dict[str, list[Any]]:
    """Return where each hook's trigger was last asked, which may be before the current round."""
    return {uid: [part.last for part in _simple_triggers(h)] for uid, h in by_uid(hooks).items()}


def set_triggers(hooks: Iterable[Any], saved: Mapping[str, list[Any]]) -> None:
    for uid, hook in by_uid(hooks).items():
        parts = _simple_triggers(hook)
        if len(parts) == len(saved.get(uid, ())):
            for part, last in zip(parts, saved.get(uid, ()), strict=True):
                part.last = last
