"""Giving a model the weights of a checkpoint for the time of an evaluation."""

import contextlib
import functools
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from padertrainer._nested import map_nested
from padertrainer._tensors import host_copy
from padertrainer._types import Checkpoint, PathLike, UserHook
from padertrainer.checkpoint import choosing, encoding, mean, migrations, slim, weight_files
from padertrainer.checkpoint.loading import load_into
from padertrainer.checkpoint.ranking import link_of
from padertrainer.checkpoint.store import Store
from padertrainer.checkpoint.weights import get_weights, plain_key, set_weights
from padertrainer.train.distributed.meta_model import joiner
from padertrainer.train.events import Events
from padertrainer.train.hooks import kinds
from padertrainer.train.listeners import copy_of_state, has_changed


def locate(folder: Path, checkpoint: PathLike, hooks: list[UserHook]) -> list[Path]:
    """Return the files whose mean the argument `checkpoint` stands for."""
    if checkpoint == 'best' and (validations := kinds.validation_hooks(hooks)):
        if (link := folder / link_of(validations[0])).is_file():
            return [link]
        plan = Store(folder).newest('meta')[1].get('store', {})  # it was copied without its links
        return [folder / (plan.get('links', {}).get(link.name) or link.name)]
    if choosing.is_choice(checkpoint):
        return choosing.choose(folder, str(checkpoint))
    if not (isinstance(checkpoint, (str, os.PathLike)) and Path(checkpoint).expanduser().exists()):
        raise FileNotFoundError(
            f"checkpoint={checkpoint!r} is no file. Give 'best', 'latest', 'average' or a path."
        )
    return [weight_files.file_at(checkpoint)]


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


def _validated(
    model: torch.nn.Module, checkpoint: Checkpoint, events: Events, bases: Checkpoint
) -> Checkpoint:
    """Return the weights to evaluate. `on_load_checkpoint` may add those that the file lacks."""
    checkpoint = slim.filled(checkpoint, model, bases)
    entry = 'averaged_model' if 'averaged_model' in checkpoint else 'model'
    if get_weights(model).keys() <= set(map(plain_key, checkpoint[entry])):
        return encoding.decode(checkpoint[entry])
    checkpoint = migrations.migrated(encoding.decode(checkpoint))
    with contextlib.ExitStack() as stack:
        for hook, _ in events.table['on_load_checkpoint']:
            stack.enter_context(_unchanged(hook))
        events.on_load_checkpoint(checkpoint)
    return {**checkpoint['model'], **checkpoint[entry]}


def _read(
    model: torch.nn.Module, paths: list[Path], events: Events, bases: Checkpoint
) -> tuple[Checkpoint, Checkpoint]:
    """Return the model's weights, and by their number the parameters outside the model."""
    read = functools.partial(weight_files.read, join=joiner(model, without='optimizer'))
    first, outside = read(paths[0]), list[Checkpoint]()
    if not weight_files.is_of_a_run(first):
        return first, {}

    def weights_in(content: Checkpoint) -> Checkpoint:
        outside.append({str(i): x for i, x in enumerate(content.get('outside_parameters', ()))})
        return _validated(model, content, events, bases)

    weights = mean.mean(map(weights_in, itertools.chain([first], map(read, paths[1:]))))
    return {'format_version': migrations.FORMAT_VERSION, 'model': weights}, mean.mean(outside)


@contextlib.contextmanager
def weights_of(
    model: torch.nn.Module,
    outside: list[torch.Tensor],
    paths: list[Path],
    events: Events,
    bases: Checkpoint,
) -> Iterator[None]:
    """Within the block `model` has the weights from `paths` that a validation would use.

    So have the parameters `outside` it. `bases` are the first values of those that were frozen.
    """

    def set_outside(values: Iterable[torch.Tensor]) -> None:
        for parameter, value in zip(outside, values, strict=False):
            parameter.data.copy_(value)

    own, own_outside = map_nested(host_copy, (get_weights(model), outside))
    try:
        content, saved_outside = _read(model, paths, events, bases)
        load_into(model, content, paths[0])
        set_outside(saved_outside.values())
        del content
        yield
    finally:
        set_weights(model, own)
        set_outside(own_outside)
