"""Outputs as JSON lines, and digests of the weights and batches that they come from."""

import argparse
import dataclasses
import functools
import hashlib
import inspect
import json
import math
import os
import pickle
import re
import types
import warnings
from collections.abc import Mapping

import numpy as np
import torch

from padertrainer import _tensors
from padertrainer._types import Output, UserValue

#: JSON allows these within a string, but `str.splitlines` would end the line there.
_LINE_BREAKS = re.compile('[\x85\u2028\u2029]')


def _plain(value: UserValue) -> UserValue:
    if isinstance(value, (torch.Tensor, np.ndarray, np.generic)):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise TypeError(f'it holds a value of type {type(value).__name__}')


def _strict(value: UserValue) -> UserValue:
    """Convert what `json` does not pass to `_plain`: NumPy's keys, and NaN and infinity to None."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, (str, int)):
        return value
    if isinstance(value, (list, tuple)):
        return [_strict(x) for x in value]
    if isinstance(value, dict):
        return {k.item() if isinstance(k, np.generic) else k: _strict(x) for k, x in value.items()}
    return _strict(_plain(value))


def _line(output: Output) -> str:
    try:
        return json.dumps(output, ensure_ascii=False, allow_nan=False, default=_plain) + '\n'
    except (TypeError, ValueError):
        return json.dumps(_strict(output), ensure_ascii=False) + '\n'


def json_lines(outputs: list[Output]) -> bytes:
    try:
        text = ''.join(map(_line, outputs))
    except (TypeError, RecursionError) as error:
        raise TypeError(
            f"predict cannot write the model's output as JSON: {error}. Return strings, numbers, "
            'tensors, arrays or paths, alone or in dicts, lists, tuples or dataclasses.'
        ) from None
    text = _LINE_BREAKS.sub(lambda match: f'\\u{ord(match[0]):04x}', text)
    return text.encode(errors='backslashreplace')  # a lone surrogate becomes JSON's escape


class _ByContent(pickle.Pickler):
    """Leaves out what differs between processes: devices, addresses, and the order of keys."""

    def persistent_id(self, value: UserValue) -> UserValue:
        if type(value) is dict:
            return 'dict', sorted(value.items(), key=lambda item: repr(item[0]))
        if isinstance(value, (set, frozenset)):
            return 'set', sorted(value, key=repr)
        if isinstance(value, type):  # pickle refuses a class that is defined in a function
            return value.__qualname__
        if not isinstance(value, torch.Tensor):
            return None
        tensor = _tensors.unsharded(value.detach()).cpu()
        if tensor.is_nested:
            return tensor.unbind()
        if tensor.layout is not torch.strided:
            tensor = tensor.to_sparse().coalesce()
            return tuple(tensor.shape), tensor.indices(), tensor.values()
        tensor = tensor.dequantize() if tensor.is_quantized else tensor
        flat = tensor.reshape(-1).clone(memory_format=torch.contiguous_format)
        content = hashlib.sha256(flat.view(torch.uint8).numpy().data).digest()
        return str(tensor.dtype), tuple(tensor.shape), content


def full_digest(value: UserValue) -> int:
    """Return a number above 0 that depends on all of `value`, also on objects of any class.

    If `value` cannot be pickled, the number is random, so that nothing is taken to be the same.
    """
    state = hashlib.sha256()
    pickler = _ByContent(types.SimpleNamespace(write=state.update), protocol=4)
    pickler.fast = True  # or the bytes would depend on which equal objects are identical
    try:
        pickler.dump(value)
    except Exception as error:
        reason = re.sub(' at 0x[0-9a-f]+', '', str(error))  # an equal text is shown only once
        warnings.warn(
            'predict cannot pickle a batch or the weights to compare them, so it would start anew '
            f'after a kill. Remove the object that raises this error: {reason}',
            stacklevel=2,
        )
        state.update(os.urandom(16))
    return int.from_bytes(state.digest()[:8], 'little') or 1


def _simple(value: UserValue, depth: int = 0) -> UserValue:
    """Return the numbers and strings in a setting, and None for anything else."""
    if isinstance(value, (int, float, str, type(None))):
        return value
    is_record = isinstance(value, (argparse.Namespace, types.SimpleNamespace))
    if is_record or dataclasses.is_dataclass(type(value)) or 'Config' in type(value).__name__:
        value = getattr(value, '__dict__', {})
    if depth < 4 and isinstance(value, Mapping):
        return {str(key): _simple(x, depth + 1) for key, x in value.items()}
    if depth < 4 and isinstance(value, (list, tuple)):
        return [_simple(x, depth + 1) for x in value]
    return None


def _function(step: UserValue, depth: int = 0) -> UserValue:
    """Return the code of a step, with its arguments and the variables that it uses."""
    if isinstance(step, functools.partial):
        return [_function(x, depth) for x in (step.func, *step.args, *step.keywords.values())]
    if inspect.ismethod(step):
        return _function(step.__func__, depth), _simple(getattr(step.__self__, '__dict__', None))
    if not inspect.isfunction(step) or depth > 1:
        is_object = callable(step) and not isinstance(step, (type, torch.nn.Module))
        return _simple(getattr(step, '__dict__', None) if is_object else step)
    code, used = step.__code__, inspect.getclosurevars(step)
    variables = {k: _function(x, depth + 1) for k, x in {**used.globals, **used.nonlocals}.items()}
    defaults = _simple([step.__defaults__, step.__kwdefaults__])
    return code.co_code, code.co_names, _simple(code.co_consts), defaults, variables


def settings_of(model: torch.nn.Module, step: UserValue) -> UserValue:
    """Return what decides the outputs besides the weights, such as the size of a beam."""
    ignored = ('training', 'create_snapshot')
    attributes = [
        {k: _simple(x) for k, x in vars(module).items() if k[0] != '_' and k not in ignored}
        for module in model.modules()
    ]
    return attributes, _function(step)
