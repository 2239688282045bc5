"""Giving a tied weight of a meta model the values of the module that created it.

After `head.weight = table.weight`, both modules look alike. So a hook of torch's notes the
assignment, on the module whose own parameter it replaces.
"""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

_REPLACED = '_replaced_meta_parameters'  # an attribute, so that a copy of the module has it too


def _note(module: nn.Module, name: str, new: nn.Parameter | None) -> None:
    if new is not None and new.is_meta:
        old = dict(module.named_parameters(recurse=False, remove_duplicate=False)).get(name)
        if old is not None and old.is_meta and old is not new:
            vars(module)[_REPLACED] = (*vars(module).get(_REPLACED, ()), name)


nn.modules.module.register_module_parameter_registration_hook(_note)


def _places(root: nn.Module, replaced: bool) -> Iterator[tuple[nn.Module, str, nn.Parameter]]:
    for module in root.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            if (name in vars(module).get(_REPLACED, ())) == replaced:
                yield module, name, parameter


def created_in(root: nn.Module) -> set[nn.Parameter]:
    return {parameter for _, _, parameter in _places(root, replaced=False)}


@contextlib.contextmanager
def untied(part: nn.Module, created_in_model: set[nn.Parameter]) -> Iterator[None]:
    """Within the block, `part` has stand-ins for the parameters that it has taken from outside.

    It then draws the random numbers that its constructor did, and leaves the tied weights alone.
    """
    own = created_in(part)
    taken = [
        x for x in _places(part, replaced=True) if x[2] in created_in_model and x[2] not in own
    ]
    for module, name, parameter in taken:
        setattr(module, name, nn.Parameter(torch.zeros(parameter.shape, dtype=parameter.dtype)))
    try:
        yield
    finally:
        for module, name, parameter in taken:
            setattr(module, name, parameter)
