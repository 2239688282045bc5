"""Running the simulated device's operators and collectives on the CPU, in the same memory."""

import functools
import warnings
from pathlib import Path

import torch
import torchgen
from torch import distributed

from tests.simulated_gpu import runtime

_CPU = torch.device('cpu')
_TABLE = Path(torchgen.__path__[0], 'packaged/ATen/native/native_functions.yaml').read_text()
#: Operators that leave the check of devices to their kernels, which accept a number on the host.
_UNCHECKED = {x.split('(')[0] for x in _TABLE.split('- func: ') if 'device_check: NoCheck' in x}
#: Operators whose result, or its size, the host must know.
_WAITING = {'_local_scalar_dense', 'nonzero', 'masked_select', 'equal', '_unique2', 'bincount'}
_COLLECTIVES = (
    'allreduce_', 'broadcast_', 'allgather_', '_allgather_base_', '_reduce_scatter_base_',
    'allgather_into_tensor_coalesced_', 'reduce_scatter_tensor_coalesced_',
)  # fmt: skip
_alias = torch.ops.simulated_gpu.alias.default
_libraries = []  # their kernels last only as long as they do


def _each(function, value):
    if isinstance(value, (list, tuple)):
        return type(value)([_each(function, item) for item in value])
    return function(value) if isinstance(value, torch.Tensor) else value


@functools.cache
def _describe(operator):
    """Return its name, whether it draws random numbers, and which arguments are tensors."""
    tensors = [i for i, spec in enumerate(operator._schema.arguments) if str(spec.type) == 'Tensor']
    return (
        operator.name().split('::')[1],
        torch.Tag.nondeterministic_seeded in operator.tags,
        tensors,
    )


def _run(operator, *args, **kwargs):
    (name, draws, tensors), pairs, devices = _describe(operator), {}, set()
    is_lenient = name in _UNCHECKED or name.startswith(('index', '_index')) or 'out' in kwargs

    def to_host(tensor):
        if tensor.is_cuda:
            devices.add(tensor.device)
            return pairs.setdefault(id(tensor), (tensor, _alias(tensor, _CPU)))[1]
        if not (is_lenient and (tensor.ndim == 0 or 'index' in name)):
            devices.add(tensor.device)
        return tensor

    args, kwargs = _each(to_host, args), {k: _each(to_host, x) for k, x in kwargs.items()}
    if len(devices) > 1:
        found = sorted(map(str, devices))
        raise RuntimeError(f'Expected all tensors to be on the same device, but {name} got {found}')
    if name in _WAITING:
        runtime.wait(name)
    device = devices.pop() if devices else torch.device('cuda', torch.cuda.current_device())
    if kwargs.get('device') is not None:
        kwargs['device'] = _CPU
    if any(isinstance(args[i], (int, float)) for i in tensors if i < len(args)):
        operator = operator.overloadpacket  # torch has unwrapped a number; find its overload
    if draws:
        result = _with_generator_of(device, lambda: operator(*args, **kwargs))
    else:
        result = operator(*args, **kwargs)
    given = {id(host): tensor for tensor, host in pairs.values()}
    for tensor, host in pairs.values():
        if _layout(tensor) != _layout(host):  # the operator has resized it
            tensor.set_(_alias(host, tensor.device))
    return _each(lambda host: given[id(host)] if id(host) in given else _to(device, host), result)


def _layout(tensor):
    return tensor.shape, tensor.stride(), tensor.data_ptr()


def _to(device, host):
    tensor = torch.empty_strided(host.shape, host.stride(), dtype=host.dtype, device=device)
    _alias(tensor, _CPU).copy_(host)
    return tensor


def _with_generator_of(device, function):
    generator, before = torch.cuda.default_generators[device.index], torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        return function()
    finally:
        torch.Generator.set_state(generator, torch.get_rng_state())
        torch.set_rng_state(before)


def _copy(target, source, non_blocking=False):
    there, here = (_alias(x, _CPU) if x.is_cuda else x for x in (target, source))
    if target.is_cpu and non_blocking and target.is_pinned():
        runtime.copy_later(there, here)
        return target
    if target.is_cuda != source.is_cuda and (target.is_cpu or not non_blocking):
        runtime.wait(f'copy to {target.device.type}')
    there.copy_(here)
    return target


def _collective(operator, *args):
    pairs = {}
    result = operator(*_each(lambda x: pairs.setdefault(id(x), (x, _alias(x, _CPU)))[1], args))
    work = result[-1] if isinstance(result, tuple) else result
    distributed.distributed_c10d.Work.unbox(work).wait()
    given = {id(host): tensor for tensor, host in pairs.values()}
    return _each(lambda host: given.get(id(host), host), result)


def _replace_storage_methods():
    """A CPU build refuses these for CUDA. FSDP frees by resizing; deepcopy and load copy."""
    kind = torch.UntypedStorage
    resize, clone = kind.resize_, kind.clone

    def copy_to(storage, *, device, non_blocking=False):
        whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        return whole.to(device, copy=True).untyped_storage()

    kind.resize_ = lambda x, size: x if x.is_cuda else resize(x, size)
    kind.clone = lambda x: copy_to(x, device=x.device) if x.is_cuda else clone(x)
    kind.to = copy_to


def register():
    fallback, aten, c10d = (torch.library.Library(name, 'IMPL') for name in ('_', 'aten', 'c10d'))
    _libraries.extend([fallback, aten, c10d])
    fallback.fallback(_run, 'CUDA')
    aten.impl('copy_', _copy, 'CUDA')
    aten.impl('record_stream', lambda *_: None, 'CUDA')
    for name in ('_local_scalar_dense', 'native_layer_norm', 'native_group_norm'):
        # These have generic kernels, which would take the fallback's place.
        aten.impl(name, functools.partial(_run, getattr(torch.ops.aten, name).default), 'CUDA')
    with warnings.catch_warnings():
        warnings.simplefilter('ignore')  # that a kernel is replaced
        for name in _COLLECTIVES:
            operator = getattr(torch.ops.c10d, name).default
            c10d.impl(name, functools.partial(_collective, operator), 'CUDA')
    start = distributed.init_process_group
    distributed.init_process_group = lambda backend=None, *args, **kwargs: start(
        backend and backend.replace('nccl', 'gloo'), *args, **kwargs
    )
    distributed.Logger.set_runtime_stats_and_log = lambda self: None  # DDP's timer needs CUDA
    _replace_storage_methods()
