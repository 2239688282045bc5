"""Giving a trainer's optimizers their parameters."""

import weakref
from collections.abc import Iterable, Mapping

import torch

from padertrainer._checks import suggestion
from padertrainer._types import UserOptimizer
from padertrainer.checkpoint.weights import plain_key
from padertrainer.train.optim import groups
from padertrainer.train.optimizer import (
    Optimizer,
    Wrapped,
    by_name,
    group_entries,
    parameters_of,
    wrap,
)

#: The torch optimizers whose parameters a trainer has chosen, and not the user. Another trainer
#: that gets one of these may choose its parameters again.
_bound: 'weakref.WeakSet[torch.optim.Optimizer]' = weakref.WeakSet()


def bind(optimizer: UserOptimizer, model: torch.nn.Module) -> UserOptimizer:
    """Return the Trainer's argument `optimizer` as wrappers that have their parameters."""
    if not isinstance(optimizer, Mapping):
        return _bind_one(None, optimizer, model)
    wrappers = {k: _bind_one(k, one, model) for k, one in optimizer.items() if one is not None}
    held = {parameter for wrapper in wrappers.values() for parameter in parameters_of(wrapper)}
    children = _children(model)
    for name in optimizer.keys() - wrappers.keys() - children.keys():
        raise ValueError(_no_child(name, model))
    for name, child in children.items():
        left = [k for k, p in child.named_parameters(name) if p.requires_grad and p not in held]
        if left and name not in optimizer:
            raise ValueError(
                f"optimizer has no entry for the model's child {name!r}, so nothing would train "
                f'{left[0]}. Give the child an optimizer, or None to leave it untrained.'
            )
    return wrappers


def _children(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    return dict(getattr(model, '_orig_mod', model).named_children())


def _no_child(name: str, model: torch.nn.Module) -> str:
    return (
        f'The key of optimizer={name!r} is unknown. {suggestion(name, _children(model))} '
        "Only an optimizer that has been given the model's parameters may have any name."
    )


def module_of(name: str | None, model: torch.nn.Module) -> torch.nn.Module | None:
    """Return the module that the optimizer `name` trains by default: a child, or the model."""
    return model if name is None else _children(model).get(name)


def holds_users_choice(wrapper: Optimizer) -> bool:
    """Whether the user has called `set_parameters`."""
    built = getattr(wrapper, 'optimizer', None)
    return not (built is None or isinstance(wrapper, Wrapped) or built in _bound)


def _bind_one(name: str | None, wrapper: UserOptimizer, model: torch.nn.Module) -> UserOptimizer:
    label = 'optimizer' if name is None else f'optimizer[{name!r}]'
    if isinstance(wrapper, torch.optim.Optimizer):
        wrapper = wrap(wrapper)
    if isinstance(wrapper, type) or not hasattr(wrapper, 'set_parameters'):
        raise TypeError(
            f'{label}={wrapper!r} is not an optimizer. Give an instance such as '
            'pt.optimizer.Adam(), a torch optimizer, or a dict of them.'
        )
    module, is_users = module_of(name, model), holds_users_choice(wrapper)
    given = parameters_of(wrapper) if is_users or isinstance(wrapper, Wrapped) else []
    own = set(model.parameters())
    if isinstance(wrapper, Wrapped) and (module is not None or not own.isdisjoint(given)):
        return wrapper
    if is_users and not own.isdisjoint(given):
        if group_entries(wrapper) and len(wrapper.optimizer.param_groups) == 1:
            _set_parameters(wrapper, given, name, model)
        return wrapper
    if module is None:
        raise ValueError(_no_child(str(name), model))
    _set_parameters(wrapper, module.parameters(), name, model)
    _bound.add(wrapper.optimizer)
    return wrapper


def _set_parameters(
    wrapper: Optimizer, parameters: Iterable[torch.Tensor], key: str | None, model: torch.nn.Module
) -> None:
    entries = group_entries(wrapper)
    if not entries:
        return wrapper.set_parameters(parameters)
    names: dict[torch.Tensor, set[str]] = {parameter: set() for parameter in parameters}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        # A pattern for a child's optimizer may omit the child's name, so add that spelling.
        if parameter in names:
            names[parameter] |= {plain_key(name), plain_key(name).removeprefix(f'{key}.')}
    built = groups.build(entries, {parameter: sorted(own) for parameter, own in names.items()})
    wrapper.set_parameters(list(built.values()))
    groups.check_settings(entries, wrapper.optimizer.defaults)
    for indices, group in built.items():
        chosen = {index: entries[index] for index in indices}
        groups.check_values(
            chosen, group['params'][0], wrapper.optimizer_cls, wrapper.optimizer_kwargs
        )


def follow_model(optimizer: UserOptimizer, model: torch.nn.Module) -> None:
    """Point the optimizers at a model that was assigned after the Trainer was built."""
    own = set(model.parameters())
    for name, wrapper in by_name(optimizer).items():
        if own.isdisjoint(parameters_of(wrapper)):
            module = module_of(name, model)
            if module is None or len(wrapper.optimizer.param_groups) > 1:
                raise ValueError(
                    "The optimizer holds none of trainer.model's parameters. "
                    'Build the optimizer and the Trainer for this model.'
                )
            hold_all(wrapper, module)


def hold_all(wrapper: Optimizer, module: torch.nn.Module) -> None:
    """Make the parameters of `module` the only group, in the torch optimizer that is there."""
    del wrapper.optimizer.param_groups[1:]
    wrapper.parameters = tuple(module.parameters())
    wrapper.optimizer.param_groups[0]['params'][:] = wrapper.parameters
    wrapper.optimizer.state.clear()
