"""What a checkpoint holds under 'run', and starting a run from it or from nothing."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING

from padertrainer import _console, _random, _ranks
from padertrainer._types import Checkpoint, UserOptimizer
from padertrainer.checkpoint.encoding import decode, encode
from padertrainer.data import loader_context
from padertrainer.data.position.cursor import suits_any_ranks
from padertrainer.data.position.validation_data import ValidationData
from padertrainer.train import trigger as triggers
from padertrainer.train.engine import state
from padertrainer.train.listeners import by_uid
from padertrainer.train.optimizer import param_groups

if TYPE_CHECKING:
    from padertrainer.train.engine.run import Run


def _held_out(run: Run) -> dict[str, ValidationData]:
    return {uid: run.held_out(hook) for uid, hook in by_uid(run.events.roles.validations).items()}


def position(run: Run) -> Checkpoint:
    """Return all that the next update depends on, besides the trainer's `state_dict`."""
    own: Checkpoint = {
        'random': run.round.random_state(),
        'device': str(run.device),
        'feed': run.feed.state_dict(),
        'validation': {uid: data.state_dict() for uid, data in _held_out(run).items()},
    }
    if _ranks.rank() != 0:
        own['provisional'] = run.final_validation.state_dict()
    ranks = [own]
    if _ranks.world_size() > 1:  # without the memory behind views, and without a device
        ranks = decode(_ranks.to_first(encode(own, lambda tensor: tensor.to('cpu', copy=True))))
    return {
        'iteration': run.trainer.iteration,
        'seed': run.engine.seed,
        'ranks': ranks,
        **run.round.state_dict(),
        'triggers': state.get_triggers(run.trainer.hooks),
        'create_snapshot': [summary.create_snapshot for summary in run.events.roles.summaries],
        'skipped': run.guard.state_dict(),
        'rounds_as_ddp': run.rounds_as_ddp,
        'tally': run.update.weights.tally.state_dict(),
        'provisional': run.final_validation.state_dict(),
    }


def start_anew(run: Run) -> None:
    trainer = run.trainer
    run.keeper.start_over()
    run.engine.note_position(None)
    if trainer.iteration >= 0:  # this trainer has run before
        for hook in trainer.hooks:
            triggers.set_last(getattr(hook, 'trigger', None), -1, -1)
        for restart in run.events.roles.restarts:
            restart()
    trainer.iteration = trainer.epoch = 0


def resume(run: Run) -> None:
    trainer = run.trainer
    asked = _rates(trainer.optimizer)
    run.engine.note_position(None)
    trainer.load_checkpoint()
    rates = _rates(trainer.optimizer)
    _console.say(
        f'Resuming at iteration {trainer.iteration}, epoch {trainer.epoch}, with the saved '
        f'learning rate {rates}' + ('.' if rates == asked else f' (a new run starts at {asked}).')
    )
    run.keeper.note_resumed()
    for hook in run.own_hooks:
        hook.set_last(trainer.iteration, trainer.epoch)


def continue_position(run: Run) -> None:
    """After `resume`: take the data, the generators and the round to where they were."""
    saved, trainer = run.engine.position or {}, run.trainer
    ranks = saved.get('ranks', ())
    if len(ranks) == trainer.world_size:
        _continue(run, saved, ranks[trainer.rank])
    elif ranks and suits_any_ranks(ranks[0]['feed']['cursor']):
        _console.say(
            f'The checkpoint is from {len(ranks)} ranks, not {trainer.world_size}. The data goes '
            "on at the same batch; the model's random numbers start from the script's seed."
        )
        validation = {uid: x for uid, x in ranks[0]['validation'].items() if 'dealt' in x}
        _continue(run, saved, {**ranks[0], 'random': None, 'validation': validation})
    else:
        _start_epoch_again(run, saved)


def _continue(run: Run, saved: Checkpoint, own: Checkpoint) -> None:
    trainer, device = run.trainer, str(run.device)
    then = own.get('device', device)
    if then != device and then.startswith(run.device.type):  # another card of the same kind
        own = _random.for_other_device(own, then, device)
    run.feed.load_state_dict(own['feed'])
    for uid, data in _held_out(run).items():
        with loader_context.evaluating():
            data.load_state_dict(own['validation'].get(uid, {}))
    summaries = run.events.roles.summaries
    for summary, create_snapshot in zip(summaries, saved['create_snapshot'], strict=False):
        trainer.model.create_snapshot = summary.create_snapshot = create_snapshot
    run.round.load_state_dict(saved, own['random'])
    before, now = set(saved['triggers']), set(by_uid(trainer.hooks))
    if before != now:
        _console.say(
            f'The hooks differ: added {sorted(now - before)}, gone {sorted(before - now)}.'
        )


def _start_epoch_again(run: Run, saved: Checkpoint) -> None:
    trainer = run.trainer
    run.feed.load_state_dict({'cursor': {'passes': max(trainer.epoch, 0)}})
    origin, remedy = 'holds no position in the data', ''
    if saved:
        run.round.load_state_dict(saved)
        origin = f'is from {len(saved["ranks"])} ranks, not {trainer.world_size}'
        remedy = ' A pt.data.Loader would go on at the same batch.'
    if trainer.iteration > 0 and trainer.rank == 0:
        warnings.warn(
            f'The checkpoint {origin}. Weights, optimizer and counters go on, but the data '
            f'position is dropped: epoch {trainer.epoch} starts again.{remedy}',
            stacklevel=2,
        )
    if trainer.iteration < 0:  # saved before any training
        trainer.iteration = trainer.epoch = 0


def _rates(optimizer: UserOptimizer) -> str:
    return ', '.join(f'{float(group["lr"]):.6g}' for group in param_groups(optimizer))
