"""Giving a model the weights of a checkpoint for the time of an evaluation."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import torch

from padertrainer._nested import map_nested
from padertrainer._types import Checkpoint, PathLike, UserHook
from padertrainer.checkpoint import encoding, files, formats, mean, slim
from padertrainer.checkpoint.ranking import link_of
from padertrainer.checkpoint.store import Store
from padertrainer.checkpoint.weights import get_weights, plain_key, set_weights
from padertrainer.train.core.events import Events
from padertrainer.train.hooks import Roles
from padertrainer.train.listeners import copy_of_state, has_changed


def locate(folder: Path, checkpoint: PathLike, roles: Roles) -> list[Path]:
    """Return the files whose mean the argument `checkpoint` stands for."""
    if checkpoint != 'average':
        return [_locate_one(folder, checkpoint, roles)]
    if ranked := mean.ranked_files(folder):
        return ranked
    raise ValueError(
        f"checkpoint='average' needs ranked files, and the run in {folder.parent} has none. "
        'Train with a validation hook, whose max_checkpoints is the number to average.'
    )


def _locate_one(folder: Path, checkpoint: PathLike, roles: Roles) -> Path:
    if checkpoint == 'latest':
        return Store(folder).newest()[0]
    if checkpoint == 'best':
        if not roles.validations:
            raise ValueError(
                "checkpoint='best' needs a validation hook, which says what is best. "
                'Register one, or give the path of a file.'
            )
        link = link_of(roles.validations[0])
        if (folder / link).is_file():
            return folder / link
        target = Store(folder).newest()[1].get('store', {}).get('links', {}).get(link)
        return folder / (target or link)  # the folder was copied without its links
    if (
        not isinstance(checkpoint, (str, os.PathLike))
        or not Path(checkpoint).expanduser().is_file()
    ):
        raise FileNotFoundError(
            f"checkpoint={checkpoint!r} is no file. Give 'best', 'latest', 'average' or a path."
        )
    return Path(checkpoint).expanduser()


@contextlib.contextmanager
def _unchanged(hook: UserHook) -> Iterator[None]:
    """After the block, `hook` has its attributes and the content of its `state_dict` back."""
    if isinstance(hook, torch.nn.Module):  # the weights are put back anyway
        yield
        return
    attributes = dict(getattr(hook, '__dict__', {}))
    state = copy_of_state(hook)
    try:
        yield
    finally:
        getattr(hook, '__dict__', {}).clear()
        getattr(hook, '__dict__', {}).update(attributes)
        if has_changed(hook, state):
            hook.load_state_dict(encoding.decode(state))


def _read(model: torch.nn.Module, path: Path, events: Events, bases: Checkpoint) -> Checkpoint:
    """Return the weights to evaluate. `on_load_checkpoint` may add those that the file lacks."""
    checkpoint = files.load(path)
    if not (isinstance(checkpoint, dict) and isinstance(checkpoint.get('model'), dict)):
        raise ValueError(f"{path} is no checkpoint of a run: the entry ['model'] is missing.")
    checkpoint = slim.filled(checkpoint, model, bases)
    entry = (
        events.roles.evaluation_entry if events.roles.evaluation_entry in checkpoint else 'model'
    )
    if get_weights(model).keys() <= set(map(plain_key, checkpoint[entry])):
        return encoding.decode(checkpoint[entry])
    checkpoint = formats.migrated(encoding.decode(checkpoint))
    with contextlib.ExitStack() as stack:
        for hook, _ in events.table['on_load_checkpoint']:
            stack.enter_context(_unchanged(hook))
        events.on_load_checkpoint(checkpoint)
    return {**checkpoint['model'], **checkpoint[entry]}


@contextlib.contextmanager
def weights_of(
    model: torch.nn.Module, paths: list[Path], events: Events, bases: Checkpoint
) -> Iterator[None]:
    """Within the block `model` has the weights from `paths` that a validation would use.

    `bases` are the first values of parameters that were frozen once.
    """
    own = map_nested(host_copy, get_weights(model))
    try:
        set_weights(model, mean.mean(_read(model, path, events, bases) for path in paths))
        yield
    finally:
        set_weights(model, own)


def host_copy(leaf: object) -> object:
    if not isinstance(leaf, torch.Tensor):
        return leaf
    return leaf.to('cpu', copy=True) if type(leaf) is torch.Tensor else leaf.clone()
