"""What a trainer's `state_dict` holds, and loading it with clear words for each misfit."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from padertrainer._types import Checkpoint, UserHook, UserValue
from padertrainer.checkpoint import formats
from padertrainer.checkpoint.live_parts import without_live_parts
from padertrainer.checkpoint.weights import get_weights, set_weights
from padertrainer.compat.hooks import warn_of_lost_schedules
from padertrainer.configurable import recursive_class_to_str
from padertrainer.train import trigger as triggers
from padertrainer.train.hooks import Phase
from padertrainer.train.listeners import by_uid
from padertrainer.train.optim import optimizer_state
from padertrainer.train.optim.state_placement import keys_on_host
from padertrainer.train.optimizer import by_name
from padertrainer.train.saving import settings

if TYPE_CHECKING:
    from padertrainer.train.engine.core import Engine


def _hook_states(engine: Engine) -> dict[str, tuple[UserHook, UserValue]]:
    model = engine.trainer.model  # it may be a hook too, but its state is the weights
    hooks = [hook for hook in engine.hooks() if hook is not model and hasattr(hook, 'state_dict')]
    states = {id(hook): hook.state_dict() for hook in hooks}
    stateful = by_uid(hook for hook in hooks if states[id(hook)] is not None)
    return {uid: (hook, states[id(hook)]) for uid, hook in stateful.items()}


def get_state(engine: Engine) -> Checkpoint:
    trainer = engine.trainer
    optimizers = {name: one.state_dict() for name, one in by_name(trainer.optimizer).items()}
    for one in optimizers.values():
        if 'param_groups' in one:
            one['param_groups'] = without_live_parts(one['param_groups'], 'param_groups')
    state = {
        'format_version': formats.FORMAT_VERSION,
        'model': without_live_parts(get_weights(trainer.model), 'model'),
        'optimizer': optimizers.get(None, optimizers),
        'iteration': trainer.iteration,
        'epoch': trainer.epoch,
        'hooks': {uid: state for uid, (_, state) in _hook_states(engine).items()},
    }
    state['training'] = {
        'script': (engine.script or settings.RunSettings(trainer, engine.roles)).state_dict(),
        'trainable': settings.trainable(trainer.model),
        'groups': optimizer_state.layouts(trainer.optimizer, trainer.model),
        'on_host': {
            name: keys_on_host(one.optimizer) for name, one in by_name(trainer.optimizer).items()
        },
    }
    state['provenance'] = engine.provenance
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
    record, resumes = state.get('training'), engine.phase in (Phase.IDLE, Phase.OPENING)
    is_same_script = record is None or _note_record(engine, record, resumes)
    optimizer_state.load(
        trainer.optimizer, trainer.model, state['optimizer'], record, is_same_script, resumes
    )
    if is_same_script and engine.script is not None and engine.phase is Phase.OPENING:
        engine.script.note_saved_optimizers(trainer, state.get('provenance'))
    trainer.iteration, trainer.epoch = int(state['iteration']), int(state['epoch'])
    if engine.precision.scales and 'loss_scale' in state:
        engine.precision.load_state_dict(state['loss_scale'])
    _set_hooks(engine, state.get('hooks', {}), complete='format_version' in state)


def _note_record(engine: Engine, record: Checkpoint, resumes: bool) -> bool:
    """See to the trainable parameters. Return False if the script has changed them."""
    setup, model = engine.script, engine.trainer.model
    if setup is None or engine.phase is Phase.IDLE:  # outside a run, the model is the user's
        return True
    if resumes:
        setup.note_resumed(record)
    else:
        setup.restore_trainable(model, record)
    layouts = optimizer_state.layouts(engine.trainer.optimizer, model)
    return setup.is_like(record) or layouts == record['groups']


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
