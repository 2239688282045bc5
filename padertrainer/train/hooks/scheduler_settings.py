"""Finding the settings in which a script's scheduler differs from that of the saved run.

A scheduler's state does not tell its settings from its progress. So a checkpoint also holds what
the scheduler was like when the script had built it, and a resume compares the two scripts.
"""

import functools
import reprlib
from collections import Counter
from collections.abc import Iterator, Mapping

import torch
from torch.optim.lr_scheduler import OneCycleLR

from padertrainer import _console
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
# A rollback or a new parameter group changes these, and 'base_lrs' with them.
_RATES = {'eta_min', 'max_lrs', 'min_lrs', 'max_lr', 'min_lr', 'base_momentums', 'max_momentums'}
_NO_SETTINGS = {
    'last_epoch', '_step_count', '_last_lr', '_is_initial', '_get_lr_called_within_step', 'T_i',
    'T_cur', 'best', 'mode_worse', 'num_bad_epochs', 'cooldown_counter', '_scale_fn_ref',
    'start_lr', 'end_lr', 'start_momentum', 'end_momentum', 'verbose',
}  # fmt: skip
#: The arguments from which torch computes an attribute of another name.
_ARGUMENTS = {
    'end_step': 'total_steps, pct_start and three_phase',
    '_anneal_func_type': 'anneal_strategy',
    'min_lr': 'final_div_factor',
    'total_size': 'step_size_up and step_size_down',
    'step_ratio': 'step_size_up and step_size_down',
}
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
    if isinstance(value, OneCycleLR):  # it keeps its rates in the optimizer's groups
        groups = value.optimizer.param_groups
        parts.update({key: [group.get(key) for group in groups] for key in ('max_lr', 'min_lr')})
    return parts


def _name(path: str) -> str:
    return path.rpartition('.')[2]


def _among(settings: Settings, names: set[str]) -> Settings:
    return {path: value for path, value in settings.items() if _name(path) in names}


def asked_for(built: Settings, scheduler: Untyped) -> Settings:
    """Return `built`, with what the script has assigned to the scheduler since."""
    return {**built, **_among(settings_of(scheduler), _CONSTANT)}


def report(asked: Settings, then: Settings | None, loaded: Settings) -> Settings:
    """Print what the script has changed, and return what the next resume should get as `then`.

    `then` is from the saved run's script, or None if the checkpoint does not have that.
    """
    if then is None:
        has_same_rates = _among(asked, {'base_lrs'}) == _among(loaded, {'base_lrs'})
        then = _among(loaded, _CONSTANT | _RATES if has_same_rates else _CONSTANT)
    changed = [path for path, value in asked.items() if then.get(path, value) != value]
    ignored = [path for path in changed if loaded.get(path, asked[path]) != asked[path]]
    for path in changed:
        if _name(path) in ('class', 'function') or '.keywords.' in path:  # no state holds these
            _console.say(
                f"The scheduler's {_label(path)} changed from {then[path]!r} to {asked[path]!r}. "
                'Using the new value.'
            )
    if ignored:
        changes = '; '.join(_describe(path, loaded[path], asked[path]) for path in ignored)
        _console.say(
            f'The scheduler keeps its saved settings: {changes}. To use your values, give its '
            "LRSchedulerHook a name that it has not had before, as in hook.name = 'second'. Your "
            'scheduler is then stepped forward to where the run is.'
        )
    return {**asked, **{path: then[path] for path in ignored}}


def _label(path: str) -> str:
    return '.'.join(part.lstrip('_') for part in path.split('.') if part != 'keywords')


def _describe(path: str, saved: UserValue, asked: UserValue) -> str:
    origin = f', from {_ARGUMENTS[_name(path)]}' if _name(path) in _ARGUMENTS else ''
    show = reprlib.Repr()
    show.maxlist = 20
    return f'{_label(path)}={show.repr(saved)} (your script has {show.repr(asked)}{origin})'
