"""The size of a model."""

import dataclasses

import torch

__all__ = ['num_parameters']


@dataclasses.dataclass
class ModelParameterSize:
    total_count: int = 0
    trainable_count: int = 0
    total_bytes: int = 0
    trainable_bytes: int = 0


def num_parameters(module: torch.nn.Module) -> ModelParameterSize:
    """Count the parameters of `module` and their bytes, in total and those that train."""
    every = [p for p in module.parameters() if not torch.nn.parameter.is_lazy(p)]
    groups = (every, [p for p in every if p.requires_grad])
    counts = [sum(p.numel() for p in group) for group in groups]
    sizes = [sum(p.numel() * p.element_size() for p in group) for group in groups]
    return ModelParameterSize(*counts, *sizes)
