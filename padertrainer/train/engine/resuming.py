"""What a checkpoint holds under 'run', and starting a run from it or from nothing."""

import warnings
from collections.abc import Callable
from typing import Any

from padertrainer import _console, _random, _ranks
from padertrainer.checkpoint.encoding import decode, encode
from padertrainer.data.module import DataModule
from padertrainer.train import trigger as triggers
from padertrainer.train.engine import state
from padertrainer.train.hooks import (
    BackOffValidationHook,
    SummaryHook,
    TriggeredHook,
    ValidationHook,
)
from padertrainer.train.hooks.validation import validation_hooks
from padertrainer.train.optimizer import param_groups


def _validations(trainer: Any) -> dict[str, Any]:
    return state.by_uid(validation_hooks(trainer.hooks))


def _validation_data(hook: Any) -> dict[str, Any]:
    module = hook.iterator if isinstance(hook.iterator, DataModule) else None
    return {'history': hook._history().capture(), 'module': module and module.state_dict()}


def position(run: Any) -> dict[str, Any]:
    """Return all that the next update depends on, besides the trainer's `state_dict`."""
    trainer = run.trainer
    own = {
        'random': run.repeated[0] if run.repeated else _random.get_state(),
        'feed': run.feed.state_dict(),
        'validation': {uid: _validation_data(h) for uid, h in _validations(trainer).items()},
    }
    if run.has_peers:  # without the memory behind views, and without a device
        own = encode(own, lambda tensor: tensor.to('cpu', copy=True))
    return {
        'iteration': trainer.iteration,
        'ranks': decode(_ranks.gather(own)) if run.has_peers else [own],
        'hooks_to_come': run.repeated[1] if run.repeated else run.hooks_to_come,
        'triggers': state.get_triggers(trainer.hooks),
        'create_snapshot': [hook.create_snapshot for hook in run.summaries],
        'skipped': (run.guard.skipped, run.guard.skipped_in_a_row),
    }


def last_position(trainer: Any) -> dict[str, Any] | None:
    """Return the position that was last saved or loaded, if the trainer is still there."""
    position = trainer._position
    return position if position and position['iteration'] == trainer.iteration else None


def continue_random(run: Any) -> None:
    """In the repeated round: where it was saved, undo what the hooks before drew again."""
    random, hooks_to_come = run.repeated
    if run.hooks_to_come <= hooks_to_come:
        _random.set_state(random)
        run.repeated = None


def seek(run: Any, tick: Callable[[], None]) -> None:
    """Take the training data to its position. It may share objects with the validation data."""
    histories = [hook._history() for hook in validation_hooks(run.trainer.hooks)]
    states = [history.capture() for history in histories]
    run.feed.seek(tick)
    for history, saved in zip(histories, states, strict=True):
        history.rewind(saved)


def start_anew(run: Any) -> None:
    trainer = run.trainer
    _ranks.on_first(run.saver.store.start_over)
    trainer._position = None
    if trainer.iteration >= 0:  # this trainer has run before
        for hook in trainer.hooks:
            triggers.set_last(getattr(hook, 'trigger', None), -1, -1)
            if isinstance(hook, SummaryHook):
                hook.set_last(-1, -1)
            if isinstance(hook, ValidationHook):
                hook._forget_scores()
            if isinstance(hook, BackOffValidationHook):
                hook.remaining_back_offs = hook.n_back_off
    trainer.iteration = trainer.epoch = 0


def resume(run: Any) -> None:
    trainer = run.trainer
    asked = _rates(trainer)
    trainer._position = None
    trainer.load_checkpoint()
    rates = _rates(trainer)
    _console.say(
        f'Resuming at iteration {trainer.iteration}, epoch {trainer.epoch}, with the saved '
        f'learning rate {rates}' + ('.' if rates == asked else f' (a new run starts at {asked}).')
    )
    run.is_saved = True
    saved = trainer._position or {}
    for hook in run.events.owners:
        if isinstance(hook, TriggeredHook) and hook not in trainer.hooks:
            hook.set_last(trainer.iteration, trainer.epoch)  # added for this run alone
    if len(saved.get('ranks', ())) != trainer.world_size:
        run.feed.load_state_dict({'cursor': {'passes': max(trainer.epoch, 0)}})
        origin = 'holds no position in the data'
        if saved:
            origin = f'is from {len(saved["ranks"])} ranks, not {trainer.world_size}'
        if trainer.iteration > 0 and trainer.rank == 0:
            warnings.warn(
                f'The checkpoint {origin}. Weights, optimizer and counters go on, but the data '
                f'position is dropped: epoch {trainer.epoch} starts again.',
                stacklevel=2,
            )
        if trainer.iteration < 0:  # saved before any training
            trainer.iteration = trainer.epoch = 0
        return
    own = saved['ranks'][trainer.rank]
    run.feed.load_state_dict(own['feed'])
    for uid, hook in _validations(trainer).items():
        data = own['validation'].get(uid, {})
        if data.get('module') is not None and isinstance(hook.iterator, DataModule):
            hook.iterator.load_state_dict(data['module'])
        hook._history().rewind(data.get('history', {}))
    for hook, create_snapshot in zip(run.summaries, saved['create_snapshot'], strict=False):
        trainer.model.create_snapshot = hook.create_snapshot = create_snapshot
    run.guard.skipped, run.guard.skipped_in_a_row = saved['skipped']
    run.repeated = (own['random'], saved['hooks_to_come'])
    before, now = set(saved['triggers']), set(state.by_uid(trainer.hooks))
    if before != now:
        _console.say(
            f'The hooks differ: added {sorted(now - before)}, gone {sorted(before - now)}.'
        )


def _rates(trainer: Any) -> str:
    return ', '.join(f'{float(group["lr"]):.6g}' for group in param_groups(trainer.optimizer))
