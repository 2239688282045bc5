"""Which tensors of a checkpoint were on the training device, so that a load puts them back.

A file holds all tensors on the host. Weights and the optimizers' state are not listed: they
follow the parameters, and a second copy of them may not fit on the device.
"""

import copy
import re

import torch

from padertrainer._nested import leaves
from padertrainer._tensors import is_sharded
from padertrainer._types import Checkpoint, Device, UserValue

_FOLLOWS_PARAMETERS = re.compile(
    r"\['(model|averaged_model|training_weights)'\](?!.*_extra_state')|\['optimizer'\](?!.*\['param_groups'\])"
)


def note(encoded: Checkpoint) -> None:
    """Add the entry 'on_device', before the tensors are copied to the host."""
    encoded['on_device'] = [
        path
        for path, leaf in leaves(encoded)
        if isinstance(leaf, torch.Tensor) and not (leaf.is_cpu or is_sharded(leaf))
        if not _FOLLOWS_PARAMETERS.match(path)
    ]


def restored(encoded: Checkpoint, device: Device) -> Checkpoint:
    """Return `encoded` with the listed tensors on `device`."""
    listed = set(encoded.get('on_device', ()))

    def walk(value: UserValue, path: str) -> UserValue:
        if isinstance(value, dict):
            result = copy.copy(value)  # A copy keeps the layers' versions in `_metadata`.
            result.update({key: walk(item, f'{path}[{key!r}]') for key, item in value.items()})
            return result
        if type(value) in (list, tuple):
            return type(value)(walk(item, f'{path}[{i}]') for i, item in enumerate(value))
        return value.to(device) if path in listed and torch.is_tensor(value) else value

    return walk(encoded, '') if listed and device is not None else encoded
