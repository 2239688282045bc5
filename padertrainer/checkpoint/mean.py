"""The mean of the weights of several checkpoints. It needs no model."""

import copy
import re
from collections.abc import Iterable, Mapping

import torch

from padertrainer import _tensors
from padertrainer._types import Checkpoint, Untyped

#: For each of torch's two spectral norms: a pattern for the key of the left singular vector, and
#: the keys of the matching weight and right singular vector.
_SPECTRAL = ((r'(.*)_u', r'\1_orig', r'\1_v'), (r'(.*)\.(\d+)\._u', r'\1.original', r'\1.\2._v'))


def mean(states: Iterable[Checkpoint]) -> Checkpoint:
    """Return the mean of the floating-point tensors. Other values come from the first state."""
    others = iter(states)
    first, count = next(others), 1
    sums: dict[str, torch.Tensor] = {}
    for state in others:
        for key, value in first.items():
            if _tensors.can_be_infinite(value) and not value.is_sparse:
                other: Untyped = state.get(key, value)
                value = value if _tensors.is_sharded(value) else value.cpu()
                other = _tensors.placed_like(other, value)
                if key not in sums and not torch.equal(other, value):
                    sums[key] = count * value.to(torch.promote_types(value.dtype, torch.float64))
                if key in sums:
                    sums[key] += other
        count += 1
    result = copy.copy(first)  # A copy keeps the layers' versions in `_metadata`.
    result.update({key: (total / count).to(first[key].dtype) for key, total in sums.items()})
    for key in sums:
        for pattern, weight, right in _SPECTRAL:
            match = re.fullmatch(pattern, key)
            if match and {match.expand(weight), match.expand(right)} <= first.keys():
                result.update(
                    _fitted(first, result, match.expand(weight), key, match.expand(right))
                )
    return result


def _fitted(
    first: Checkpoint, averaged: Checkpoint, weight: str, left: str, right: str
) -> Mapping[str, torch.Tensor]:
    """Return the singular vectors of a spectral norm for the averaged weight.

    The mean of the saved vectors does not fit that weight, so power iteration finds new ones.
    """
    u, v = first[left].float(), first[right].float()

    def matrix(state: Checkpoint, dim: int) -> torch.Tensor:
        return _tensors.unsharded(state[weight]).float().movedim(dim, 0).flatten(1)

    dims = [dim for dim, size in enumerate(first[weight].shape) if size == len(u)]
    values = matrix(averaged, max(dims, key=lambda dim: u @ matrix(first, dim) @ v))
    u, v = _tensors.singular_vectors(values, u)
    return {left: u.to(first[left].dtype), right: v.to(first[right].dtype)}
