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
from padertrainer._checks import listed
from padertrainer._types import Checkpoint
from padertrainer.checkpoint.weights import get_weights

WEIGHTS = ('model', 'averaged_model')
#: The entry in an export's metadata that holds the checksums.
IN_EXPORTS = 'padertrainer.frozen'
#: How much of the frozen parameters is stored all the same: a share of them, up to a size in bytes.
_STORED_SHARE, _MOST_STORED = 0.05, 2**23


class Checksum(str):
    """Stands in a state dict for a parameter that was left out."""


def _size(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def worth_leaving_out(frozen: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return the frozen parameters without those that may be random, and so must be stored.

    A pretrained model often gets new, random layers, which stay frozen under LoRA. They cannot be
    told from the others, but they are vectors or the last layers. peft also keeps the unused
    original of each new head that it trains.
    """
    stored = {id(x) for name, x in frozen.items() if '.original_module.' in name}
    last_first = list({id(x): x for x in frozen.values() if id(x) not in stored}.values())[::-1]
    room = min(_STORED_SHARE * sum(map(_size, last_first)), _MOST_STORED)
    for tensor in sorted(last_first, key=lambda x: x.ndim > 1):
        room -= _size(tensor)
        if room >= 0:
            stored.add(id(tensor))
    return {name: x for name, x in frozen.items() if id(x) not in stored}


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
        raise ValueError(
            'The checkpoint was saved with save_frozen=False on other base weights: '
            f'{listed(wrong, 5)} differ. Build the model from the same pretrained '
            'weights or seed, in the same dtype.'
        )
    return {name: values[name] for name in checksums}


def _completed(checkpoint: Checkpoint, values: Mapping[str, object]) -> Checkpoint:
    whole = copy.copy(checkpoint)  # A copy keeps the layers' versions in `_metadata`.
    for entry in (entry for entry in WEIGHTS if values and entry in whole):
        whole[entry] = copy.copy(whole[entry])
        whole[entry].update({name: x for name, x in values.items() if name not in whole[entry]})
    return whole


def filled(
    checkpoint: Checkpoint, model: torch.nn.Module, bases: Mapping[str, torch.Tensor]
) -> Checkpoint:
    """Return `checkpoint` with all the weights; see `base_values`."""
    return _completed(checkpoint, base_values(left_out(checkpoint), model, bases))


def with_checksums(checkpoint: Checkpoint) -> Checkpoint:
    """Return `checkpoint` with all the keys of the weights, and a Checksum for each absent one."""
    checksums = left_out(checkpoint) if 'format_version' in checkpoint else {}
    return _completed(checkpoint, {name: Checksum(x) for name, x in checksums.items()})
