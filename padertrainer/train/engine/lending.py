"""Lending a model the weights of a checkpoint, for the time of an evaluation."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import torch

from padertrainer._nested import map_nested
from padertrainer._types import PathLike
from padertrainer.checkpoint import encoding, files
from padertrainer.checkpoint.ranking import link_of
from padertrainer.checkpoint.store import Store
from padertrainer.checkpoint.weights import get_weights, set_weights
from padertrainer.train.hooks import Roles


def locate(folder: Path, checkpoint: PathLike, roles: Roles) -> Path:
    """Return the file that the argument `checkpoint` stands for."""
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
            f"checkpoint={checkpoint!r} is no file. Give 'best', 'latest' or a checkpoint's path."
        )
    return Path(checkpoint).expanduser()


@contextlib.contextmanager
def weights_of(model: torch.nn.Module, path: Path, entry: str) -> Iterator[None]:
    """Within the block `model` has the weights under `entry`, or else those under 'model'."""
    checkpoint = files.load(path)
    weights = encoding.decode(checkpoint[entry if entry in checkpoint else 'model'])
    del checkpoint
    own = map_nested(host_copy, get_weights(model))
    try:
        set_weights(model, weights)
        yield
    finally:
        set_weights(model, own)


def host_copy(leaf: object) -> object:
    if not isinstance(leaf, torch.Tensor):
        return leaf
    return leaf.to('cpu', copy=True) if type(leaf) is torch.Tensor else leaf.clone()
