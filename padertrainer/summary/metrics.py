"""Scalars that are objects with `compute()` and `reset()`, such as those of torchmetrics."""

import contextlib
import copy
from collections.abc import Iterator, Mapping

import numpy as np
import torch

from padertrainer import _ranks
from padertrainer._nested import leaves, map_nested
from padertrainer._types import Checkpoint, Summary, UserValue
from padertrainer.checkpoint.encoding import storable

#: The entry of a summary that has them by key, until they are computed.
KIND = 'metric objects'
_VALUES = (int, float, torch.Tensor, np.ndarray, np.generic, type(None))


def is_metric(value: object) -> bool:
    return callable(getattr(value, 'compute', None)) and callable(getattr(value, 'reset', None))


def _parts(metric: UserValue) -> list[UserValue]:
    return list(metric.modules()) if isinstance(metric, torch.nn.Module) else [metric]


def _state(metric: UserValue) -> list[Checkpoint]:
    """Return a copy of what it has gathered. A network within it is left out."""
    if not isinstance(metric, torch.nn.Module):
        return [copy.deepcopy(dict(vars(metric)))]
    return [
        {
            name: map_nested(lambda x: x.clone() if torch.is_tensor(x) else copy.copy(x), value)
            for name, value in vars(part).items()
            if name not in ('_parameters', '_modules', 'training') and 'hook' not in name
            if all(isinstance(leaf, _VALUES) for _, leaf in leaves(value))
        }
        for part in _parts(metric)
    ]


def _set_state(metric: UserValue, state: list[Checkpoint]) -> None:
    for part, attributes in zip(_parts(metric), state, strict=False):
        vars(part).update(attributes)


@contextlib.contextmanager
def set_aside(summary: Summary) -> Iterator[None]:
    """Within the block, the objects of this summary lack what they have gathered."""
    found = {id(x): x for x in summary.get(KIND, {}).values()}
    states = [(metric, _state(metric)) for metric in found.values()]
    for metric, _ in states:
        metric.reset()
    try:
        yield
    finally:
        for metric, state in states:
            _set_state(metric, state)


@contextlib.contextmanager
def emptied(model: torch.nn.Module) -> Iterator[None]:
    """Within the block, the model's objects lack what they have gathered anywhere else.

    One that the block leaves filled stays so, because the script computes it itself.
    """
    found = {id(x): x for x in in_model(model).values() if hasattr(x, 'update') and x is not model}
    before = {key: _state(metric) for key, metric in found.items()}
    for metric in found.values():
        metric.reset()
    empty = {key: repr(_state(metric)) for key, metric in found.items()}
    try:
        yield
    finally:
        for key, metric in found.items():
            if repr(_state(metric)) == empty[key]:
                _set_state(metric, before[key])


def reset(summary: Summary) -> None:
    for metric in summary.get(KIND, {}).values():
        metric.reset()


def in_model(model: torch.nn.Module) -> dict[str, UserValue]:
    found = {}
    for path, module in model.named_modules():
        own = {path: module, **{f'{path}.{name}': x for name, x in vars(module).items()}}
        found.update({key: x for key, x in own.items() if is_metric(x)})
    return found


def _paths(summary: Summary, model: torch.nn.Module) -> dict[str, str | None]:
    paths = {id(x): path for path, x in in_model(model).items()} if KIND in summary else {}
    return {key: paths.get(id(metric)) for key, metric in summary.get(KIND, {}).items()}


def compute(summary: Summary, model: torch.nn.Module, alone: bool) -> None:
    """Turn the objects into scalars, and reset them. Unless `alone`, all ranks must call it.

    torchmetrics joins the ranks' states in `compute`, so a rank without a batch calls it too.
    """
    paths = _paths(summary, model)
    found, results = summary.pop(KIND, {}), dict[int, UserValue]()
    for own in [] if alone else _ranks.gather(paths):
        for key in own.keys() - found.keys():
            if hasattr(metric := in_model(model).get(str(own[key])), 'sync'):
                found[key] = metric
    for key, metric in sorted(found.items(), key=lambda entry: str(entry[0])):
        if id(metric) not in results:
            results[id(metric)] = metric.compute()
        result = results[id(metric)]
        summary['scalars'].update(_scalars(key, result))
    reset({KIND: found})


def _scalars(key: str, result: UserValue) -> dict[str, list[float]]:
    """Each of several values, such as one for each class, gets a key of its own."""
    if not isinstance(result, Mapping):
        values = torch.as_tensor(result, dtype=torch.float64, device='cpu').reshape(-1).tolist()
        if len(values) == 1:
            return {key: values}
        result = dict(enumerate(values))
    return {k: x for name, one in result.items() for k, x in _scalars(f'{key}/{name}', one).items()}


def saved(summary: Summary, model: torch.nn.Module) -> Checkpoint:
    """Return by key the place in the model and the state of each object that has such a place."""
    return {
        key: (
            path,
            [{k: x for k, x in own.items() if storable(x)} for own in _state(summary[KIND][key])],
        )
        for key, path in _paths(summary, model).items()
        if path is not None
    }


def load(summary: Summary, model: torch.nn.Module, states: Checkpoint) -> None:
    found = in_model(model) if states else {}
    for key, (path, state) in states.items():
        if path in found:
            _set_state(found[path], state)
            summary.setdefault(KIND, {})[key] = found[path]
