"""Loading the optimizers' state, with the parameter groups that the run had at that time."""

from collections.abc import Mapping
from itertools import chain

import torch

from padertrainer import _console, _tensors
from padertrainer._types import Checkpoint, UserOptimizer, UserValue
from padertrainer.checkpoint import migrations
from padertrainer.checkpoint.live_parts import with_live_parts
from padertrainer.train.optim import binding
from padertrainer.train.optim.state_placement import keep_on_host
from padertrainer.train.optimizer import Optimizer, by_name, parameters_of
from padertrainer.train.saving.script import optimizer_label
from padertrainer.train.saving.trainable import parameters_by_name

#: For each optimizer, the parameter names in each group. A parameter outside the model is None.
Layouts = dict[str | None, list[list[str | None]]]


def layouts(optimizer: UserOptimizer, model: torch.nn.Module) -> Layouts:
    names = {parameter: name for name, parameter in parameters_by_name(model).items()}
    return {
        key: [[names.get(p) for p in group['params']] for group in wrapper.optimizer.param_groups]
        for key, wrapper in by_name(optimizer).items()
    }


def _by_optimizer(checkpoint: Mapping[str, UserValue]) -> dict[str | None, Checkpoint]:
    saved = checkpoint['optimizer']
    return {None: saved} if 'param_groups' in saved else saved


def saved_groups(checkpoint: Mapping[str, UserValue]) -> dict[str | None, list[Checkpoint]]:
    """Return the lists of parameter groups in `checkpoint`, by the name of their optimizer."""
    return {name: state['param_groups'] for name, state in _by_optimizer(checkpoint).items()}


def start_stage(
    optimizer: UserOptimizer,
    model: torch.nn.Module,
    checkpoint: Checkpoint | None,
    skipped: set[str],
) -> None:
    """Keep the script's groups. Give each parameter its state from `checkpoint`, or else none."""
    states, own_layouts = {}, layouts(optimizer, model)
    for name, wrapper in by_name(optimizer).items():
        states[name] = {**wrapper.optimizer.state_dict(), 'state': {}}
        if checkpoint is None:
            continue
        saved, own = _saved_states(checkpoint, optimizer)[name], own_layouts[name]
        # padertorch does not name the parameters, so they must be the script's.
        theirs = checkpoint.get('training', {}).get('groups', {}).get(name, own)
        if _sizes(theirs) != _saved_sizes(saved):
            raise ValueError(
                f"The optimizer's groups hold {_sizes(own)} parameters, the checkpoint's "
                f'{_saved_sizes(saved)}. Build it as the saved run did, or pass optimizer=False.'
            )
        own = [[None if key in skipped else key for key in group] for group in own]
        states[name] = _for_other_groups(wrapper, own, saved, theirs)
    for name, wrapper in by_name(optimizer).items():
        if checkpoint is not None or wrapper.optimizer.state:
            _load_one(wrapper, states[name])


def _saved_states(
    checkpoint: Mapping[str, UserValue], optimizer: UserOptimizer
) -> dict[str | None, Checkpoint]:
    """Return the optimizers' states by name. Raise if they belong to other optimizers."""
    saved, wrappers = _by_optimizer(checkpoint), by_name(optimizer)
    classes = (checkpoint.get('provenance') or {}).get('settings', {})
    if saved.keys() != wrappers.keys():
        raise ValueError(
            f'The checkpoint has the optimizers {list(saved)}, the trainer {list(wrappers)} '
            '(None is a single one). Use the same, or start in a new folder.'
        )
    for name, wrapper in wrappers.items():
        _check_class(name, wrapper, saved[name], classes.get(optimizer_label(name)))
    return saved


def load(
    optimizer: UserOptimizer,
    model: torch.nn.Module,
    checkpoint: Mapping[str, UserValue],
    is_same_script: bool,
) -> bool:
    """Load the optimizers' state. Return False if the script has other groups now."""
    has_saved_groups = True
    saved, own_layouts = _saved_states(checkpoint, optimizer), layouts(optimizer, model)
    record = checkpoint.get('training')  # padertorch's files have none
    for name, wrapper in by_name(optimizer).items():
        state, own = saved[name], own_layouts[name]
        if is_same_script and _drop_users_choice(
            wrapper, binding.module_of(name, model), state, record
        ):
            own = layouts(optimizer, model)[name]
        count = migrations.count_of_groups(record['script'], name) if record else 0
        theirs = record['groups'].get(name) if record else None
        if theirs is not None and theirs != own and _sizes(theirs) == _saved_sizes(state):
            shared = min(len(own), len(theirs))
            if is_same_script and count <= shared and own[:shared] == theirs[:shared]:
                _regroup(wrapper, model, theirs)
            elif not is_same_script:
                state, has_saved_groups = _for_other_groups(wrapper, own, state, theirs), False
                _console.say(
                    'The optimizer holds other parameters than in the checkpoint. Using the groups '
                    'and learning rates from your script. Parameters that were trained before keep '
                    'their optimizer state.'
                )
            elif _sizes(own) == _sizes(theirs) and _names(theirs) <= set(parameters_by_name(model)):
                # All saved names still exist, so the order has changed and no module was renamed.
                state = _reordered(own, state, theirs)
        keep_on_host(wrapper.optimizer, (record or {}).get('on_host', {}).get(name))
        _load_one(wrapper, state)
    return has_saved_groups


def _drop_users_choice(
    wrapper: Optimizer, module: torch.nn.Module | None, state: Checkpoint, record: Checkpoint | None
) -> bool:
    """Put all parameters into one group if the saved run did, and return whether that happened.

    padertorch trains all parameters in one group, whatever `set_parameters` had been given.
    """
    if module is None or not binding.holds_users_choice(wrapper):
        return False
    every, groups = list(map(id, module.parameters())), wrapper.optimizer.param_groups
    differs = len(groups) > 1 or len(groups[0]['params']) != len(every)
    is_reordered = record is None and list(map(id, groups[0]['params'])) != every
    if _saved_sizes(state) != [len(every)] or not (differs or is_reordered):
        return False
    _console.say(
        'The saved run has all parameters in one group, so the resumed run does too. What you '
        'gave to set_parameters applies only to a run in a new folder.'
    )
    binding.hold_all(wrapper, module)
    return True


def _sizes(layout: list[list[str | None]]) -> list[int]:
    return list(map(len, layout))


def _names(layout: list[list[str | None]]) -> set[str | None]:
    return {name for group in layout for name in group}


def _reordered(
    own: list[list[str | None]], state: Checkpoint, theirs: list[list[str | None]]
) -> Checkpoint:
    """Return `state` in the script's order of parameters, because torch matches by position."""
    groups = []
    for index, (now, then, group) in enumerate(
        zip(own, theirs, state['param_groups'], strict=True)
    ):
        if new := sorted(map(str, set(now) - set(then))):
            raise ValueError(
                f"The optimizer's group {index} now holds {new[0]}, unlike the checkpoint's. "
                'Build it as the saved run did, or start in a new folder.'
            )
        places = dict(zip(then, group['params'], strict=True))
        groups.append({**group, 'params': [places[name] for name in now]})
    return {**state, 'param_groups': groups}


def _saved_sizes(state: Checkpoint) -> list[int]:
    return [len(group['params']) for group in state['param_groups']]


def _check_class(
    name: str | None, wrapper: Optimizer, state: Checkpoint, saved_class: str | None
) -> None:
    own, theirs = wrapper.optimizer.param_groups[0], state['param_groups'][0]
    own_class = type(wrapper.optimizer).__name__
    # padertorch does not name the class, and two libraries may use one name. Then settings tell.
    telling = {'betas', 'momentum', 'rho', 'alpha'} | (set() if saved_class else {'amsgrad'})
    if saved_class not in (None, own_class):
        other = f'is {saved_class}'
    elif telling & own.keys() != telling & theirs.keys():
        other = 'is Adam or AdamW and ' if 'amsgrad' in theirs else ''
        other += f'has the settings {sorted(theirs)}'
    else:
        return
    label = 'optimizer' if name is None else f'optimizer {name!r}'
    raise ValueError(
        f'The {label} is now {own_class}, unlike the one in the checkpoint, which {other}. Use the '
        'optimizer of the saved run, or load the weights with model.load_checkpoint(path) and '
        'train in a new folder.'
    )


def _regroup(wrapper: Optimizer, model: torch.nn.Module, layout: list[list[str | None]]) -> None:
    """Remove the groups that were added after the checkpoint, and add those that are missing."""
    groups, parameters = wrapper.optimizer.param_groups, parameters_by_name(model)
    del groups[len(layout) :]
    for names in layout[len(groups) :]:
        if all(name in parameters for name in names):
            wrapper.optimizer.add_param_group({'params': [parameters[str(n)] for n in names]})
    wrapper.parameters = tuple(parameters_of(wrapper))


def _for_other_groups(
    wrapper: Optimizer,
    own: list[list[str | None]],
    state: Checkpoint,
    theirs: list[list[str | None]],
) -> Checkpoint:
    """Return the script's own groups, with the saved state of each parameter that has one."""
    indices = [index for group in state['param_groups'] for index in group['params']]
    by_parameter = dict(zip(chain(*theirs), map(state['state'].get, indices), strict=True))
    entries = {i: by_parameter.get(name) for i, name in enumerate(chain(*own)) if name}
    fresh = wrapper.optimizer.state_dict()
    return {**fresh, 'state': {index: entry for index, entry in entries.items() if entry}}


def _load_one(wrapper: Optimizer, state: Checkpoint) -> None:
    own = wrapper.optimizer.param_groups
    sizes = [len(group['params']) for group in own]
    if sizes != _saved_sizes(state):
        raise ValueError(
            f"The optimizer's groups hold {sizes} parameters, the checkpoint's "
            f'{_saved_sizes(state)}. Build it as the saved run did, or start in a new folder.'
        )
    groups = with_live_parts(state['param_groups'], own)
    wrapper.load_state_dict({**state, 'param_groups': groups})
    for old, group in zip(own, wrapper.optimizer.param_groups, strict=True):
        for key in old.keys() - group.keys():  # Keep keys that a newly added scheduler has set.
            group[key] = old[key]
    for parameter, entries in wrapper.optimizer.state.items():
        for key, value in entries.items():
            entries[key] = _tensors.sharded_like(value, parameter)
