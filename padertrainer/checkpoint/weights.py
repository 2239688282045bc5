"""Getting and setting a model's weights, under keys that `torch.compile` does not change."""

# ruff: noqa: SLF001 (torch has no public access to layer versions, or to the steps of loading)

import collections
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn.modules.module import _IncompatibleKeys
from torch.nn.parameter import is_lazy

from padertrainer._tensors import sharded_like
from padertrainer.checkpoint.live_parts import with_live_parts

#: torch's `load_state_dict` reads all of a module's keys once per child. It is used up to this
#: number of children, and `_load_in_linear_time` above it.
_MOST_CHILDREN = 64
_TORCHS_LOAD = torch.nn.Module.load_state_dict


def plain_key(key: str) -> str:
    return '.'.join(part for part in key.split('.') if part != '_orig_mod')


def renamed(state: Mapping[str, Any], rename: Callable[[str], str]) -> dict[str, Any]:
    result: Any = collections.OrderedDict((rename(key), value) for key, value in state.items())
    if hasattr(state, '_metadata'):
        result._metadata = {rename(key): value for key, value in state._metadata.items()}
    return result


def get_weights(module: torch.nn.Module) -> dict[str, Any]:
    weights = renamed(module.state_dict(), plain_key)
    for key in [key for key, value in weights.items() if is_lazy(value)]:
        del weights[key]  # A lazy parameter has no values before the first forward pass.
    return weights


def _is_meta(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_meta


def set_weights(
    module: torch.nn.Module, weights: Mapping[str, Any], strict: bool = True
) -> _IncompatibleKeys:
    """Load `weights`. With `strict`, raise an error that names missing and unexpected keys."""
    current = module.state_dict()
    own = {plain_key(key): key for key in [*getattr(current, '_metadata', ()), *current]}
    weights = renamed(weights, lambda key: own.get(plain_key(key), key))
    for key, value in current.items():
        if is_lazy(value):
            weights.setdefault(key, value)
        elif key in weights and _is_meta(value) and not _is_meta(weights[key]):
            raise ValueError(
                f'{key} is on the meta device, and has no memory to load into. Build the model '
                'on the CPU, or load the weights with trainer.init_from.'
            )
        elif key in weights:
            weights[key] = sharded_like(with_live_parts(weights[key], value), value)
    is_overridden = getattr(module.load_state_dict, '__func__', None) is not _TORCHS_LOAD
    if is_overridden or all(len(part._modules) <= _MOST_CHILDREN for part in module.modules()):
        return module.load_state_dict(weights, strict=strict)
    return _load_in_linear_time(module, weights, strict)


def _load_in_linear_time(
    model: torch.nn.Module, weights: dict[str, Any], strict: bool
) -> _IncompatibleKeys:
    """Do what `model.load_state_dict` does, but sort each module's keys by child only once."""
    versions = getattr(weights, '_metadata', {})
    keys = _IncompatibleKeys([], [])
    errors: list[str] = []

    def load(module: torch.nn.Module, state: dict[str, Any], prefix: str) -> None:
        # This call runs the module's hooks, which may rename the keys of its children in `state`.
        module._load_from_state_dict(
            state, prefix, versions.get(prefix[:-1], {}), True, *keys, errors
        )
        by_child = collections.defaultdict(list)
        for key in state:
            by_child[key[len(prefix) :].partition('.')[0]].append(key)
        for name, child in module._modules.items():
            if child is not None:
                inner, candidates = f'{prefix}{name}.', by_child[name.partition('.')[0]]
                load(child, {key: state[key] for key in candidates if key.startswith(inner)}, inner)
        for hook in module._load_state_dict_post_hooks.values():
            hook(module, keys)

    load(model, weights, '')
    for label, names in (('Unexpected', keys.unexpected_keys), ('Missing', keys.missing_keys)):
        if strict and names:
            quoted = ', '.join(f'"{name}"' for name in names)
            errors.insert(0, f'{label} key(s) in state_dict: {quoted}. ')
    if errors:
        heading = f'Error(s) in loading state_dict for {type(model).__name__}:'
        raise RuntimeError('\n\t'.join([heading, *errors]))
    return keys
