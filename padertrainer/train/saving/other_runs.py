"""Starting from the checkpoint of another run: as a branch of it, or as a second stage."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from padertrainer import _console, _ranks
from padertrainer._types import Checkpoint, PathLike
from padertrainer.checkpoint import encoding, migrations, weight_files
from padertrainer.checkpoint.loading import load_into
from padertrainer.checkpoint.store import Store
from padertrainer.train.distributed import meta_model
from padertrainer.train.hooks import AnnealingHook, LRSchedulerHook, ValidationHook, kinds
from padertrainer.train.hooks.schedules import IN_PARENT
from padertrainer.train.listeners import by_uid
from padertrainer.train.optim import optimizer_state
from padertrainer.train.optimizer import by_name, param_groups
from padertrainer.train.requests import Save
from padertrainer.train.saving.settings import group_settings, optimizer_label
from padertrainer.train.saving.trainer_state import Reason, TrainerState

if TYPE_CHECKING:
    from padertrainer.train.run import Run
    from padertrainer.train.trainer import Trainer

#: The entries of a parameter group that a scheduler may set.
_SCHEDULED = {
    'lr', 'initial_lr', 'max_lr', 'min_lr', 'betas', 'momentum', 'base_momentum', 'max_momentum',
}  # fmt: skip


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


def _settings_in(checkpoint: Checkpoint) -> Checkpoint:
    return (checkpoint.get('provenance') or {}).get('settings', {})


class Branch:
    """Loads the parent's checkpoint as a resume would, after taking out what must start anew."""

    def __init__(self, trainer: Trainer, checkpoint: PathLike) -> None:
        _check_path('branch_from', checkpoint, trainer)
        self._trainer, self._given = trainer, Path(checkpoint).expanduser()

    def _locate(self) -> Path:
        if (folder := self._given / 'checkpoints').is_dir():
            return Store(folder).newest('meta')[0].resolve()
        return weight_files.file_at(self._given).resolve()

    def load(self, run: Run) -> None:
        trainer, state, path = self._trainer, run.state, _ranks.on_first(self._locate)
        if trainer.iteration >= 0:
            raise ValueError(
                'branch_from needs the rates and schedules that your script starts with, but this '
                'trainer has already trained or loaded a state. Build a new Trainer for the branch.'
            )
        content = meta_model.read_for_training(trainer, path) if path.suffix == '.pth' else {}
        if not _is_whole(content):
            raise ValueError(
                f'branch_from={str(self._given)!r} is no checkpoint of a run. To start from its '
                'weights at iteration 0, call trainer.init_from with it.'
            )
        state.reason = Reason.BRANCH
        checkpoint = state.decode(content, run.device)
        self._edit(checkpoint, run)
        state.resume_state = state.load(checkpoint)
        state.origin = f'a branch of {path} at iteration {trainer.iteration}'
        rates = ', '.join(f'{float(x["lr"]):.6g}' for x in param_groups(trainer.optimizer))
        _console.say(f'Starting {state.origin}, with the learning rate {rates}.')
        run.requests.add(Save(), is_agreed=True)  # so that the branch no longer needs its parent

    def _edit(self, checkpoint: Checkpoint, run: Run) -> None:
        state = run.state
        self._use_own_settings(checkpoint)
        # A hook keeps its state, unless it ranks, logs to a service or follows a schedule.
        hooks = by_uid(state.hooks())
        anew = [hook for hook, _ in run.events.table['reset_hook_state']]
        anew += [x for x in hooks.values() if getattr(x, 'sets_learning_rate', False)]
        anew += kinds.of_kind(hooks.values(), AnnealingHook, LRSchedulerHook, ValidationHook)
        kept = {uid for uid, hook in hooks.items() if id(hook) not in map(id, anew)}

        def of_kept(by_hook: Checkpoint) -> Checkpoint:
            return {uid: x for uid, x in by_hook.items() if uid in kept}

        then, now = _settings_in(checkpoint), state.provenance()['settings']
        states, fires_alike = checkpoint.get('hooks', {}), set()
        checkpoint['hooks'] = of_kept(states)
        for uid, hook in hooks.items():
            if isinstance(hook, AnnealingHook) and isinstance(states.get(uid), dict):
                # Only the parent knows at which count a trigger in another unit has last fired.
                if all(now.get(x) == then.get(x) for x in (f'{uid}.trigger', f'{uid}.unit')):
                    fires_alike.add(uid)
                position = states[uid].get('position') if uid in fires_alike else None
                checkpoint['hooks'][uid] = {IN_PARENT: {**states[uid], 'position': position}}
            elif isinstance(hook, LRSchedulerHook):
                checkpoint['hooks'][uid] = {IN_PARENT: {}}
        if saved := checkpoint.get('run'):
            saved.pop('asked_rate', None)  # its rates are its script's
            saved.pop('record', None)
            triggers = saved['triggers']
            saved['triggers'] = {k: x for k, x in triggers.items() if k in kept | fires_alike}
            # Undo the parent's final validation, but not by bringing back its rates or its files.
            for part in saved['ranks']:
                if notes := part['provisional']:
                    values = {
                        k: x for k, x in notes['values'].items() if not k.startswith('group ')
                    }
                    part['provisional'] = {'hooks': of_kept(notes['hooks']), 'values': values}

    def _use_own_settings(self, checkpoint: Checkpoint) -> None:
        """Put the script's settings into the saved groups. Some optimizers keep state there too."""
        saved, then = optimizer_state.saved_groups(checkpoint), _settings_in(checkpoint)
        for name, wrapper in by_name(self._trainer.optimizer).items():
            own, label = wrapper.optimizer.param_groups, optimizer_label(name)
            for index, (ours, theirs) in enumerate(zip(own, saved.get(name, ()), strict=False)):
                asked, now = group_settings([ours, theirs])
                settings = set()
                for key in asked.keys() & now.keys():
                    first = then.get(f'{label}.{key}', now[key])
                    first = then.get(f'{label}.group_{index}.{key}', first)
                    # A value that both scripts give alike and that the run has changed is state.
                    if not asked[key] == first != now[key]:
                        settings.add(key)
                for key in _SCHEDULED - ours.keys():
                    theirs.pop(key, None)
                theirs.update({key: ours[key] for key in settings | (_SCHEDULED & ours.keys())})


def start_stage(
    trainer: Trainer, state: TrainerState, checkpoint: PathLike, with_optimizer: bool
) -> None:
    _check_path('checkpoint', checkpoint, trainer)
    is_under_way = Store(trainer.storage_dir / 'checkpoints').holds_progress()
    if is_under_way and not Path(checkpoint).expanduser().exists():
        return  # the stage will resume, so it no longer needs the file
    path = weight_files.file_at(checkpoint).resolve()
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
    optimizer_state.start_stage(trainer.optimizer, trainer.model, whole)
    load_into(trainer.model, content, path)
    state.origin = f'a second stage of {path}'
