"""Fitting a torch scheduler to parameter groups that were added or removed after it was built."""

from collections.abc import Iterator

from padertrainer._types import Untyped

_PER_GROUP = ('lr_lambdas', 'min_lrs', 'base_momentums', 'max_momentums')


def groups_of(scheduler: Untyped) -> list[Untyped]:
    return getattr(getattr(scheduler, 'optimizer', None), 'param_groups', [])


def with_inner(scheduler: Untyped) -> Iterator[Untyped]:
    """Yield `scheduler` and those that it chains or keeps as attributes."""
    yield scheduler
    for value in getattr(scheduler, '__dict__', {}).values():
        for inner in value if isinstance(value, (list, tuple)) else [value]:
            if inner is not scheduler and hasattr(inner, 'step') and hasattr(inner, 'last_epoch'):
                yield from with_inner(inner)


def fit_to_groups(scheduler: Untyped) -> None:
    """Extend or shorten the scheduler's lists to match the optimizer's parameter groups.

    A new group follows the schedule of the last known group, starting from its own rate.
    """
    groups = groups_of(scheduler)
    for part in with_inner(scheduler) if groups else ():
        lists = {k: v for k, v in vars(part).items() if type(v) is list and v}
        known = len(lists.get('base_lrs', lists.get('min_lrs', groups)))
        for group in groups[known:]:
            _complete(group, groups[known - 1])
        for name, values in lists.items():
            new = groups[len(values) :]
            if name in _PER_GROUP:
                added = [values[-1]] * len(new)
            elif name in ('base_lrs', '_last_lr'):
                added = [g['lr'] if name == '_last_lr' else g['initial_lr'] for g in new]
            elif name == 'max_lrs':
                added = [
                    values[-1] * g['initial_lr'] / groups[known - 1]['initial_lr'] for g in new
                ]
            else:
                continue
            setattr(part, name, values[: len(groups)] + added)


def _complete(group: Untyped, model: Untyped) -> None:
    """Give a new `group` the entries that a scheduler has put in the older group `model`.

    Under a one-cycle schedule, the new group's own rate becomes its peak.
    """
    if 'initial_lr' not in group:
        ratio = group['lr'] / model['max_lr'] if model.get('max_lr') else None
        group['initial_lr'] = group['lr'] if ratio is None else model['initial_lr'] * ratio
        group.update({k: model[k] * ratio for k in ('max_lr', 'min_lr') if ratio is not None})
        group.update({k: model[k] for k in ('max_momentum', 'base_momentum') if k in model})
