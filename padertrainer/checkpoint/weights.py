"""A model's weights under plain keys, however much of it is compiled."""

# ruff: noqa: SLF001 (torch keeps the versions of a module's layers in `_metadata`)

import collections
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from padertrainer._tensors import sharded_like
from padertrainer.checkpoint.live_parts import with_live_parts


def plain_key(key: str) -> str:
    return '.'.join(part for part in key.split('.') if part != '_orig_mod')


def _renamed(state: Mapping[str, Any], rename: Any) -> dict[str, Any]:
    result: Any = collections.OrderedDict((rename(key), value) for key, value in state.items())
    if hasattr(state, '_metadata'):
        result._metadata = {rename(key): value for key, value in state._metadata.items()}
    return result


def get_weights(module: torch.nn.Module) -> dict[str, Any]:
    weights = _renamed(module.state_dict(), plain_key)
    for key in [key for key, value in weights.items() if is_lazy(value)]:
        del weights[key]  # gets its values in the first forward pass
    return weights


def set_weights(module: torch.nn.Module, weights: Mapping[str, Any], strict: bool = True) -> Any:
    """Load `weights`. With `strict`, torch names the keys and shapes that do not fit."""
    current = module.state_dict()
    own = {plain_key(key): key for key in [*getattr(current, '_metadata', ()), *current]}
    weights = _renamed(weights, lambda key: own.get(plain_key(key), key))
    for key, value in current.items():
        if is_lazy(value):
            weights.setdefault(key, value)
        elif key in weights:
            weights[key] = sharded_like(with_live_parts(weights[key], value), value)
    return module.load_state_dict(weights, strict=strict)
