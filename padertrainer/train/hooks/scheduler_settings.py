"""The settings of a torch scheduler, whose state does not tell them from its progress."""

import contextlib
import functools
import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Mapping

import torch
from torch.optim.lr_scheduler import OneCycleLR

from padertrainer._types import Untyped, UserValue

#: Values by their path within a scheduler, such as '_schedulers[1].T_max'.
Settings = dict[str, UserValue]

# Which of these a state has tells the class of a torch scheduler.
_TELLING = {
    'gamma', 'step_size', 'milestones', '_milestones', 'T_max', 'T_0', 'total_steps', 'total_iters',
    'start_factor', 'end_factor', 'factor', 'patience', 'power', 'lr_lambdas',
}  # fmt: skip
# No run changes these, so the saved state itself shows what its script had.
_CONSTANT = _TELLING | {
    'T_mult', 'mode', 'threshold', 'threshold_mode', 'cooldown', 'eps', 'default_min_lr',
    'total_size', 'step_ratio', 'scale_mode', 'cycle_momentum', 'end_step', '_anneal_func_type',
}  # fmt: skip
_NO_SETTINGS = {
    'last_epoch', '_step_count', '_last_lr', '_is_initial', '_get_lr_called_within_step', 'T_i',
    'T_cur', 'best', 'mode_worse', 'num_bad_epochs', 'cooldown_counter', '_scale_fn_ref',
    'start_lr', 'end_lr', 'start_momentum', 'end_momentum', 'verbose', 'base_lrs',
}  # fmt: skip
STEPS = (0, 1, 3, 10, 30, 100, 1000, 10_000, 100_000)
_DEEPEST = 8  # objects may refer to each other


def kind_of(state: UserValue) -> UserValue:
    """Return what is equal for the states of schedulers that have the same classes."""
    if not isinstance(state, Mapping):
        return None
    return _TELLING & state.keys(), [kind_of(inner) for inner in state.get('_schedulers', ())]


def settings_of(scheduler: Untyped) -> Settings:
    return {path.lstrip('.'): value for path, value in _walk(scheduler, '', 0)}


def _walk(value: UserValue, path: str, depth: int) -> Iterator[tuple[str, UserValue]]:
    if depth > _DEEPEST or isinstance(value, (torch.optim.Optimizer, torch.nn.Module, type)):
        return
    value = sorted(value.elements()) if isinstance(value, Counter) else _plain(value)
    items = list(map(_plain, value)) if isinstance(value, (list, tuple)) else None
    if all(isinstance(x, (int, float, str, type(None))) for x in items or [value]) or items == []:
        yield path, value if items is None else items
    elif items:
        for index, item in enumerate(items):
            yield from _walk(item, f'{path}[{index}]', depth + 1)
    else:
        for key, item in _parts(value).items():
            if key not in _NO_SETTINGS:
                yield from _walk(item, f'{path}.{key}', depth + 1)


def _plain(value: UserValue) -> UserValue:
    value = value.tolist() if hasattr(value, 'shape') and hasattr(value, 'tolist') else value
    return 'nan' if isinstance(value, float) and value != value else value


def _parts(value: UserValue) -> Mapping[str, UserValue]:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, functools.partial):  # transformers' schedules are such
        return {'function': getattr(value.func, '__name__', None), 'keywords': value.keywords}
    if hasattr(value, '__name__') or not (callable(value) or hasattr(value, 'step')):
        return {}
    parts = {'class': type(value).__name__, **getattr(value, '__dict__', {})}
    for index, function in enumerate(parts.get('lr_lambdas', ())):
        if inspect.isfunction(function):  # only its values tell that it has been edited
            parts[f'factors_{index}'] = [_factor(function, step) for step in STEPS]
    if isinstance(value, OneCycleLR):  # it keeps its rates in the optimizer's groups
        groups = value.optimizer.param_groups
        parts.update({key: [group.get(key) for group in groups] for key in ('max_lr', 'min_lr')})
    return parts


def _factor(function: Callable[[int], float], step: int) -> float | None:
    with contextlib.suppress(Exception):  # it may be a table that ends earlier
        return float(f'{function(step):.6g}')
    return None


def _name(path: str) -> str:
    return path.rpartition('.')[2]


def _among(settings: Settings, names: set[str]) -> Settings:
    return {path: value for path, value in settings.items() if _name(path) in names}


def asked_for(built: Settings, scheduler: Untyped) -> Settings:
    """Return `built`, with what the script has assigned to the scheduler since."""
    return {**built, **_among(settings_of(scheduler), _CONSTANT)}


def constants_of(scheduler: Untyped) -> Settings:
    return {k: x for k, x in getattr(scheduler, '__dict__', {}).items() if k in _CONSTANT}
