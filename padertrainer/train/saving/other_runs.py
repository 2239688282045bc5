"""Starting from the checkpoint of another run: as a branch of it, or as a second stage."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from padertrainer import _console, _ranks
from padertrainer._types import Checkpoint, PathLike
from padertrainer.checkpoint import encoding, migrations, weight_files
from padertrainer.checkpoint.loading import as_evaluated, load_into
from padertrainer.checkpoint.store import Store
from padertrainer.train.distributed import meta_model
from padertrainer.train.hooks import AnnealingHook, LRSchedulerHook, MilestoneHook, kinds
from padertrainer.train.listeners import by_uid
from padertrainer.train.optim import optimizer_state
from padertrainer.train.optimizer import spelled_rates
from padertrainer.train.requests import Save
from padertrainer.train.saving.trainer_state import Reason, TrainerState

if TYPE_CHECKING:
    from padertrainer.train.run import Run
    from padertrainer.train.trainer import Trainer


def _check_path(argument: str, path: object, trainer: Trainer) -> None:
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f'{argument}={path!r} is no path. Give a checkpoint file.')
    given, own = Path(path).expanduser().resolve(), Path(trainer.storage_dir, 'checkpoints')
    # A resume would ignore the argument, and train that run further with the new script.
    if own.is_dir() and own.resolve() in (given.parent, (given / own.name).resolve()):
        raise FileExistsError(
            f"{argument}={str(path)!r} belongs to the run in this trainer's own storage_dir. Give "
            'the new run a new storage_dir. To go on with that run, only pass resume=True.'
        )


def _is_whole(content: Checkpoint) -> bool:
    return {'model', 'optimizer', 'iteration', 'epoch'} <= content.keys()


def _resolved(path: Path) -> Path:
    """Follow a link to its neighbour. One in Hugging Face's cache has its shards beside it."""
    target = path.resolve()
    return target if target.parent == path.parent.resolve() else path.parent.resolve() / path.name


def refuse_another_origin(
    given: tuple[str, str] | None, state: TrainerState, trainer: Trainer
) -> None:
    """`given` is the script's `init_from` or `branch_from`, and `state` has loaded the run's."""
    if given is None or (state.origin and not state.origin_argument):  # an older run cannot tell
        return
    name, saved = state.origin_argument or (None, '')
    then, now = Path(saved).resolve(), Path(given[1]).resolve()
    has_moved = not then.exists() and (then.suffix != '.pth' or then.name == now.name)
    is_same = then == now or str(now) in str(state.origin) or has_moved
    if name != given[0] or not is_same:
        began = f'is {state.origin}' if state.origin else 'began without it'
        raise ValueError(
            f'{given[0]} names {given[1]}, but the run in {trainer.storage_dir} {began}, and has '
            f'reached iteration {trainer.iteration}. To start from that checkpoint, choose a new '
            f'storage_dir. To go on with this run, leave {given[0]} out.'
        )


class Branch:
    """Loads the parent's checkpoint as a resume would, after taking out what must start anew."""

    def __init__(self, trainer: Trainer, checkpoint: PathLike) -> None:
        _check_path('branch_from', checkpoint, trainer)
        self._trainer, self.given = trainer, Path(checkpoint).expanduser()
        self.argument = ('branch_from', str(self.given.absolute()))

    def _locate(self) -> Path:
        if (folder := self.given / 'checkpoints').is_dir():
            return Store(folder).newest('meta')[0].resolve()
        return _resolved(weight_files.file_at(self.given))

    def load(self, run: Run) -> None:
        trainer, state, path = self._trainer, run.state, _ranks.on_first(self._locate)
        if trainer.iteration >= 0:
            raise ValueError(
                'branch_from needs the rates and schedules that your script starts with, but this '
                'trainer has already trained or loaded a state. Build a new Trainer for the branch.'
            )
        content = weight_files.read(path, join=meta_model.joiner(trainer.model))
        if not _is_whole(content):
            raise ValueError(
                f'branch_from={str(self.given)!r} is no checkpoint of a run. To start from its '
                'weights at iteration 0, call trainer.init_from with it.'
            )
        state.reason = Reason.BRANCH
        checkpoint = state.decode(content, run.device)
        self._edit(checkpoint, run)
        state.resume_state = state.load(checkpoint)
        state.origin = f'a branch of {path} at iteration {trainer.iteration}'
        state.origin_argument = self.argument
        for hook in kinds.of_kind(state.hooks(), MilestoneHook):  # as after a rollback
            hook.on_rollback(trainer, 1.0)
        rates = ', '.join(spelled_rates(trainer.optimizer))
        _console.say(f'Starting {state.origin}, with the learning rate {rates}.')
        run.requests.add(Save(), is_agreed=True)  # so that the branch no longer needs its parent

    def _edit(self, checkpoint: Checkpoint, run: Run) -> None:
        """A hook keeps its state, unless it ranks, logs to a service or sets the rate by itself."""
        hooks = by_uid(run.state.hooks())
        anew = [hook for hook, _ in run.events.table['reset_hook_state']]
        anew += [x for x in hooks.values() if getattr(x, 'sets_learning_rate', False)]
        anew += kinds.validation_hooks(hooks.values())
        kept = {uid for uid, hook in hooks.items() if id(hook) not in map(id, anew)}
        # `Edits` runs these from the start, and needs to know where the parent's had got to.
        kept |= {k for k, x in hooks.items() if isinstance(x, (AnnealingHook, LRSchedulerHook))}

        def of_kept(by_hook: Checkpoint) -> Checkpoint:
            return {uid: x for uid, x in by_hook.items() if uid in kept}

        checkpoint['hooks'] = of_kept(checkpoint.get('hooks', {}))
        if saved := checkpoint.get('run'):
            for part in ('asked_rate', 'record'):
                saved.pop(part, None)
            saved['triggers'] = of_kept(saved['triggers'])
            for part in saved['ranks']:
                part['validation'] = {
                    k: {**x, 'is_unweighted': False} for k, x in part['validation'].items()
                }
                if notes := part['provisional']:  # undo the final validation, but not its files
                    part['provisional'] = {
                        'hooks': of_kept(notes['hooks']),
                        'values': notes['values'],
                    }


def start_stage(
    trainer: Trainer,
    state: TrainerState,
    checkpoint: PathLike,
    with_optimizer: bool,
    strict: bool,
    ignore: Iterable[str],
) -> None:
    _check_path('checkpoint', checkpoint, trainer)
    is_under_way = Store(trainer.storage_dir / 'checkpoints').holds_progress()
    if is_under_way and not Path(checkpoint).expanduser().exists():
        return  # the stage will resume, so it no longer needs the file
    path = _resolved(weight_files.file_at(checkpoint))
    meta_model.materialize(trainer)
    join = meta_model.joiner(trainer.model, without='' if with_optimizer else 'optimizer')
    content, whole = weight_files.read(path, join=join), None
    if with_optimizer:
        if not _is_whole(content):
            raise ValueError(
                f'optimizer=True needs the checkpoint of a run, and {path} has no optimizer state '
                'of one. Give a file ckpt_<iteration>.pth, or leave out optimizer=True.'
            )
        whole = migrations.migrated(encoding.decode(content))
    content = content if with_optimizer else as_evaluated(content)
    skipped = load_into(trainer.model, content, path, strict=strict, ignore=ignore)
    optimizer_state.start_stage(trainer.optimizer, trainer.model, whole, skipped)
    if is_under_way:
        _console.say('This run has trained since, so a resume goes on from its own checkpoint.')
    state.origin = f'a second stage of {path}'
    state.origin_argument = ('init_from', str(Path(checkpoint).expanduser().absolute()))
