"""Slim checkpoints, which hold a checksum in place of each parameter that was never trainable.

Their entry 'frozen' holds 'checksums' by parameter name. Its 'bases' are the initial values of
parameters that earlier files left out, but that have been trained since. A complete checkpoint that
follows slim ones keeps their checksums under 'earlier'.
"""

import copy
import zlib
from collections.abc import Mapping

import torch

from padertrainer import _tensors
from padertrainer._types import Checkpoint
from padertrainer.checkpoint.weights import get_weights

WEIGHTS = ('model', 'averaged_model')


def checksum(tensor: torch.Tensor) -> str:
    """Return the dtype, shape and CRC as a string. For a sharded tensor, all ranks must call it."""
    values = _tensors.local(_tensors.unsharded(tensor.detach())).cpu().contiguous()
    content = values.reshape(-1).view(torch.uint8).numpy().data
    return f'{tensor.dtype}{list(tensor.shape)} {zlib.crc32(content):08x}'


def left_out(checkpoint: Checkpoint) -> dict[str, str]:
    return checkpoint.get('frozen', {}).get('checksums', {})


def base_values(
    checksums: Mapping[str, str], model: torch.nn.Module, bases: Mapping[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """Return the value that each checksum stands for, from `bases` or else from `model`."""
    values = {**get_weights(model), **bases} if checksums else {}
    wrong = [k for k, x in checksums.items() if k not in values or checksum(values[k]) != x]
    if wrong:
        more = f' and {len(wrong) - 5} more' if len(wrong) > 5 else ''
        raise ValueError(
            'The checkpoint was saved with save_frozen=False on other base weights: '
            f'{", ".join(wrong[:5])}{more} differ. Build the model from the same pretrained '
            'weights or seed, in the same dtype.'
        )
    return {name: values[name] for name in checksums}


def filled(
    checkpoint: Checkpoint, model: torch.nn.Module, bases: Mapping[str, torch.Tensor]
) -> Checkpoint:
    """Return `checkpoint` with all the weights; see `base_values`."""
    values = base_values(left_out(checkpoint), model, bases)
    whole = dict(checkpoint)
    for entry in (entry for entry in WEIGHTS if values and entry in whole):
        whole[entry] = copy.copy(whole[entry])  # A copy keeps the layers' versions in `_metadata`.
        whole[entry].update({name: x for name, x in values.items() if name not in whole[entry]})
    return whole
