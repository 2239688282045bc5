"""State that torch would pickle, but that a checkpoint cannot hold without running code.

Such a value is saved as a marker. On loading, the marker is replaced by the value from the object
that the script has built. If the value has `state_dict` and `load_state_dict`, as a scheduler
within a scheduler does, its state is saved and restored.
"""

import copy
import warnings
from typing import Any

import torch

from padertrainer.checkpoint.encoding import storable

_MARKER = '__from_the_script__'


def without_live_parts(value: Any, path: str) -> Any:
    """Return `value`, or a copy of it in which markers stand for what cannot be stored."""
    if isinstance(value, torch.Tensor) or storable(value):
        return value
    if isinstance(value, dict):
        result = copy.copy(value)  # A copy keeps the layers' versions in `_metadata`.
        result.update({k: without_live_parts(x, f'{path}[{k!r}]') for k, x in value.items()})
        return result
    if type(value) in (list, tuple):
        return type(value)(without_live_parts(x, f'{path}[{i}]') for i, x in enumerate(value))
    is_saved_elsewhere = isinstance(value, (torch.optim.Optimizer, torch.nn.Module))
    if (
        hasattr(value, 'state_dict')
        and hasattr(value, 'load_state_dict')
        and not is_saved_elsewhere
    ):
        return {_MARKER: without_live_parts(value.state_dict(), path)}
    if not (is_saved_elsewhere or callable(value)):
        warnings.warn(
            f'Checkpoints cannot hold {path}, a {type(value).__qualname__}, so a resume uses the '
            'value that the script builds. If it changes during training, store it as tensors, '
            'numbers or strings.',
            stacklevel=2,
        )
    return {_MARKER: None}


def with_live_parts(saved: Any, live: Any) -> Any:
    """Return `saved` with its markers filled from `live`, the present state of the same object."""
    if isinstance(saved, dict) and _MARKER in saved:
        if saved[_MARKER] is not None and hasattr(live, 'load_state_dict'):
            live.load_state_dict(with_live_parts(saved[_MARKER], live.state_dict()))
        return live
    if isinstance(saved, dict):
        own = live if isinstance(live, dict) else {}
        result = copy.copy(saved)
        for key, x in saved.items():  # `update` would add to a Counter, which MultiStepLR has
            result[key] = with_live_parts(x, own.get(key))
        return result
    if type(saved) in (list, tuple):
        parts = dict(enumerate(live)) if isinstance(live, (list, tuple)) else {}
        return type(saved)(with_live_parts(x, parts.get(i)) for i, x in enumerate(saved))
    return saved
