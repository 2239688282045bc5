"""The singular vectors of spectral normalisation, for weights other than the live ones."""

from collections.abc import Iterator, Mapping

import torch

from padertrainer import _tensors
from padertrainer.checkpoint.weights import plain_key


def _layers(model: torch.nn.Module) -> Iterator[tuple[str, str, str, int]]:
    """Yield for each spectral norm the keys of its weight, u and v, and the output axis.

    torch has two implementations, a parametrization and a hook. Both are found.
    """
    for path, module in model.named_modules():
        prefix = plain_key(f'{path}.') if path else ''
        if type(module).__name__ == '_SpectralNorm' and hasattr(module, '_u'):
            owner = prefix.rstrip('.').rpartition('.')[0]
            yield f'{owner}.original', f'{prefix}_u', f'{prefix}_v', vars(module)['dim']
        for hook in module._forward_pre_hooks.values():  # noqa: SLF001 (torch cannot list them)
            if type(hook).__name__ == 'SpectralNorm':
                name = prefix + vars(hook)['name']
                yield f'{name}_orig', f'{name}_u', f'{name}_v', vars(hook)['dim']


def vectors_for(
    model: torch.nn.Module, weights: Mapping[str, torch.Tensor], live: Mapping[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """Return the vectors that give `weights` the norm 1, by power iteration from the live ones."""
    found = {}
    for key, left, right, axis in _layers(model):
        if key in weights and left in live:
            matrix = _tensors.unsharded(weights[key]).movedim(axis, 0).flatten(1)
            guess = live[left].to(matrix.dtype)
            found[left], found[right] = _tensors.singular_vectors(matrix, guess)
    return found
