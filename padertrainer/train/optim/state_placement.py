"""Moving an optimizer's state to its parameters' device, except what belongs on the host.

On loading, torch moves all state to the parameter's device. That includes counts that the optimizer
reads in every step, which would then make the host wait for the GPU.
"""

import weakref
from collections.abc import Callable, Iterable

import torch
from torch.optim import Optimizer

from padertrainer._nested import map_nested

_keys_on_host: 'weakref.WeakKeyDictionary[Optimizer, set[str] | None]' = weakref.WeakKeyDictionary()


def keys_on_host(optimizer: Optimizer) -> list[str] | None:
    """Return the keys of the state that stays on the host while the rest is on a GPU.

    Return None if the state has never been on a GPU, so that the keys are unknown.
    """
    keys = _keys_on_host.get(optimizer)
    for state in optimizer.state.values():
        entries = state.items() if isinstance(state, dict) else ()
        on_host = {key: value.is_cpu for key, value in entries if torch.is_tensor(value)}
        if not all(on_host.values()):
            keys = {*(keys or ()), *(key for key in on_host if on_host[key] and type(key) is str)}
    return None if keys is None else sorted(keys)


def keep_on_host(optimizer: Optimizer, keys: Iterable[str] | None) -> None:
    _keys_on_host[optimizer] = None if keys is None else set(keys)


def move(optimizer: Optimizer, place: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> None:
    """Replace each tensor, also within lists, by `place(tensor, parameter)`."""
    keep_on_host(optimizer, staying := keys_on_host(optimizer))
    for parameter, state in optimizer.state.items():

        def placed(leaf: object, parameter: torch.Tensor = parameter) -> object:
            return place(leaf, parameter) if isinstance(leaf, torch.Tensor) else leaf

        for key in list(state) if isinstance(state, dict) else ():
            if key != 'step' and key not in (staying or ()):
                state[key] = map_nested(placed, state[key])
    place_counts(optimizer)


def place_counts(optimizer: Optimizer) -> None:
    """Put step counts where the optimizer expects them. Fused kernels need them on the device."""
    staying = _keys_on_host.get(optimizer)
    for group in optimizer.param_groups:
        for parameter in group['params']:
            state = optimizer.state.get(parameter, {})
            for key in staying or ():
                if torch.is_tensor(state.get(key)):
                    state[key] = state[key].cpu()
            if not torch.is_tensor(step := state.get('step')):
                continue
            if 'fused' in group:
                is_there = group['fused'] or group.get('capturable')
                state['step'] = step.to(parameter.device, torch.float32) if is_there else step.cpu()
            elif staying is not None and 'step' not in staying:
                state['step'] = step.to(parameter.device)
