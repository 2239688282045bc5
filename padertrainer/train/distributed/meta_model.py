"""Giving memory and values to a model that was built on the meta device.

Under FSDP, each rank gets only its rows of each parameter. Such a model *stays sharded*: between
the trainer's calls it is a plain module on the CPU, whose parameters are DTensors.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import platform
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from padertrainer import _random, _ranks, _tensors
from padertrainer._checks import listed
from padertrainer._ranks import connection
from padertrainer._types import Checkpoint, Device, Untyped
from padertrainer.checkpoint import files, parts
from padertrainer.train.distributed import tied_weights
from padertrainer.train.optim import fusing, state_placement
from padertrainer.train.optimizer import Optimizer, by_name, replace_parameters

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer

_M_MMAP_THRESHOLD = -3  # from malloc.h
_staying_sharded: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def is_on_meta(model: nn.Module) -> bool:
    return any(x.is_meta and not is_lazy(x) for x in (*model.parameters(), *model.buffers()))


def stays_sharded(model: nn.Module) -> bool:
    return model in _staying_sharded and any(map(_tensors.is_sharded, model.parameters()))


def refuse_if_sharded(model: nn.Module, what: str) -> None:
    if stays_sharded(model):
        raise ValueError(
            f'{what} needs a whole model, but this one was built on the meta device and stays '
            "sharded. Use train, evaluate, test or predict with parallel='fsdp', or load a "
            'checkpoint into a model that was built on the CPU.'
        )


def mesh(device_type: str) -> Untyped:
    """Return all ranks as a mesh. It has our own group, so the model's collectives stand out."""
    from torch.distributed.device_mesh import DeviceMesh

    return DeviceMesh.from_group(connection.group('tensors'), device_type)


def joiner(model: nn.Module, without: str = '') -> parts.Join:
    """Return how to read a sharded checkpoint for `model`, which may skip the entry `without`."""
    if not stays_sharded(model):
        return parts.joined
    return functools.partial(parts.joined, mesh=mesh('cpu'), without=without)


def read_for_training(trainer: Trainer, path: Path, map_location: Device = 'cpu') -> Checkpoint:
    """Read the checkpoint that `trainer` is about to load."""
    if stays_sharded(trainer.model):  # there may be no room for two states of an optimizer
        for wrapper in by_name(trainer.optimizer).values():
            wrapper.optimizer.state.clear()
            fusing.forget(wrapper.optimizer)
    return files.load(path, map_location, join=joiner(trainer.model))


def like(old: Tensor, values: Tensor) -> Tensor:
    """Return `values` as a parameter with the flags and attributes of `old`, if that is one."""
    if not isinstance(old, nn.Parameter):
        return values
    new = nn.Parameter(values, old.requires_grad)
    vars(new).update({k: x for k, x in vars(old).items() if k != '_is_param'})
    return new


def replace(model: nn.Module, replacements: Mapping[Tensor, Tensor]) -> None:
    """Swap tensors in all modules that hold them, so that tied weights stay tied."""
    from padertrainer.train.distributed.initial_values import own_tensors

    for module in model.modules():
        for name, old in list(own_tensors(module)):
            if old in replacements:
                setattr(module, name, replacements[old])


def materialize(trainer: Trainer) -> None:
    """Give the model's meta tensors their first values, on the CPU. All ranks must call it.

    This advances the random generators, as building the model on the CPU would have.
    """
    model = trainer.model
    if not is_on_meta(model):
        return
    shards = trainer.parallel == 'fsdp' and _ranks.world_size() > 1
    if shards and not torch.cuda.is_available():
        _return_freed_memory()
    before = dict(model.named_parameters())
    generators = _drawing_as_the_first_rank() if shards else contextlib.nullcontext()
    with generators, torch.no_grad(), torch.device('cpu'):
        _fill(model, shards)
    replacements = {before[name]: new for name, new in model.named_parameters()}
    for wrapper in by_name(trainer.optimizer).values():
        replace_parameters(wrapper, replacements)
        _fill_state(wrapper)
    if shards:
        _staying_sharded.add(model)


@contextlib.contextmanager
def _drawing_as_the_first_rank() -> Iterator[None]:
    """The ranks must draw the same numbers, to keep different rows of them.

    A generator that differed from rank 0's gets its own state back, so that it still differs.
    """
    own = _random.get_state()
    _random.set_state(_ranks.from_first(own))
    different = _random.changed_since(own)
    try:
        yield
    finally:
        _random.set_state({name: own[name] for name in different})


def _return_freed_memory() -> None:
    """Have glibc give each freed allocation of 1 MiB or more back to the system.

    It would keep those of up to 32 MiB. The holes that gathered blocks then leave between the
    shards take more memory than the shards do.
    """
    if platform.libc_ver()[0] == 'glibc' and 'MALLOC_MMAP_THRESHOLD_' not in os.environ:
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**20)


def _fill(model: nn.Module, shards: bool) -> None:
    from padertrainer.train.distributed import initial_values as values  # slow to import

    tensors = dict.fromkeys(x for _, x in values.named_tensors(model) if not is_lazy(x))
    given = {x: x.clone() for x in tensors if not x.is_meta}
    blank: dict[Tensor, Tensor] = {}
    large = []
    for old in (x for x in tensors if x.is_meta):
        blank[old] = new = like(old, torch.empty(old.shape, dtype=old.dtype))
        if shards and isinstance(old, nn.Parameter) and old.numel() >= values.SMALLEST_SPLIT:
            large.append(new)
            new.untyped_storage().resize_(0)
        else:
            values.mark_as_unset(new)
    places = [(module, dict(values.own_tensors(module))) for module in model.modules()]
    replace(model, blank)
    try:
        parameters = dict(model.named_parameters(remove_duplicate=False))
        mode, created = values.OneAtATime(large), tied_weights.created_in(model)
        with mode if large else contextlib.nullcontext():
            for module, initialize in values.initializers(model, set(blank.values())):
                with tied_weights.untied(module, created):
                    initialize()
        _check_same_parameters(model, parameters)
        for tensor, kept in given.items():
            if _tensors.is_dense(tensor) and not torch.equal(tensor, kept):
                tensor.copy_(kept)
        if shards:
            cpus = mesh('cpu')
            replace(model, {
                p: like(p, _tensors.from_rows(mode.take_rows(p), p.shape, cpus))
                for p in model.parameters() if p.ndim
            })  # fmt: skip
        unset = [
            name
            for name, x in values.named_tensors(model)
            if x not in given and not is_lazy(x)
            if x.is_meta or values.is_unset(_tensors.local(x), isinstance(x, nn.Parameter))
        ]
        _check_all_set(list(dict.fromkeys(sum(_ranks.gather(unset), []))) if shards else unset)
    except BaseException:  # or the next call would take the model for a complete one
        for module, own in places:
            for name, tensor in own.items():
                setattr(module, name, tensor)
        raise


def _check_same_parameters(model: nn.Module, before: Mapping[str, Tensor]) -> None:
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if parameter is not before.get(name):
            raise ValueError(
                f'Initializing the model has replaced its parameter {name}, which the optimizer '
                'already holds. Create and tie parameters in __init__, and fill them in place.'
            )


def _check_all_set(unset: list[str]) -> None:
    if unset:
        raise ValueError(
            'The model was built on the meta device, and nothing gives values to '
            f"{listed(unset, 10)}. Set them in the model's init_weights(). Without that "
            "method, set them in their module's reset_parameters()."
        )


def _fill_state(wrapper: Optimizer) -> None:
    """Most optimizers create their state in the first step, but Adagrad does when it is built."""
    optimizer = wrapper.optimizer
    for parameter, state in list(optimizer.state.items()):
        if not any(isinstance(x, Tensor) and x.is_meta for x in state.values()):
            continue
        if isinstance(optimizer, torch.optim.Adagrad):
            first = optimizer.defaults['initial_accumulator_value']
            state.update(step=torch.tensor(0.0), sum=torch.full_like(parameter, first))
        else:
            del optimizer.state[parameter]
    state_placement.move(optimizer, _tensors.placed_like)
