"""Before a run: checking the set-up, claiming the folder and setting the model's mode."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch.nn.parameter import is_lazy

from padertrainer import _console, _ranks
from padertrainer.checkpoint.lock import locked
from padertrainer.checkpoint.store import Store
from padertrainer.summary.tfevents import event_files, read_events

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer

EVAL_MODE_ADVICE = (
    'There dropout and activation checkpointing are off, and norm layers keep their statistics. '
    'from_pretrained returns that mode; to train a module as usual, call its train().'
)


def check_setup(trainer: Trainer) -> None:
    model = trainer.model
    if hasattr(model, 'manual_step'):
        for given, what in (
            (trainer.world_size > 1 and trainer.parallel == 'fsdp', "parallel='fsdp'"),
            (trainer.accumulation == 'mean', "accumulation='mean'"),
            (trainer.compile is not False, 'compile (compile its submodules instead)'),
        ):
            if given:
                raise ValueError(f'A model with manual_step cannot train with {what}.')
    elif not hasattr(model, 'review') and all(
        step.__module__.startswith('padertrainer.') for step in (trainer.step, trainer.train_step)
    ):
        raise TypeError(
            f'The model, a {type(model).__name__}, has no review method. '
            'Derive it from pt.Model and define review(inputs, outputs).'
        )
    if hint := _ranks.hint_at_srun():
        _console.say(hint)
    if trainer.world_size > 1 and any(map(is_lazy, model.parameters())):
        raise ValueError(
            'Lazy layers need their shapes before ranks share them. Call the model once.'
        )


def claim_folder(folder: Path, resume: bool | str, stack: contextlib.ExitStack) -> bool:
    """Lock the folder, and return whether the run resumes. A refusal changes nothing."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f'storage_dir={folder} is a file. Give a folder.')
    if folder.exists() or resume is not True:
        stack.enter_context(locked(folder))
    store = Store(folder / 'checkpoints')
    if resume is False and store.holds_progress():
        raise FileExistsError(
            f'storage_dir={folder} already holds checkpoints. '
            "Pass resume=True or 'auto' to go on, or choose a new folder."
        )
    if resume is True and not store.candidates() and not _died_in_first_save(store):
        store.newest()  # raises, with the remedy
    return bool(resume and store.candidates())


def _died_in_first_save(store: Store) -> bool:
    """Then `resume=trainer.checkpoint_dir.exists()` must be able to start the run."""
    files = event_files(store.folder.parent) if store.folder.is_dir() else []
    return bool(files) and not any(event.step for file in files for event in read_events(file))


def set_train_mode(model: torch.nn.Module) -> None:
    if not model.training:
        model.train()
    elif names := modules_in_eval_mode(model):
        _console.say(f'These modules stay in eval mode: {names}. {EVAL_MODE_ADVICE}')


def modules_in_eval_mode(model: torch.nn.Module) -> str:
    """Return the names of the outermost ones. A whole model in eval mode is switched instead."""
    found: list[str] = []
    for name, module in model.named_modules() if model.training else ():
        if not module.training and not name.startswith(tuple(f'{outer}.' for outer in found)):
            found.append(name)
    return ', '.join(found)
