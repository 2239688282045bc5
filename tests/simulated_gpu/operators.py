"""Running the simulated device's operators on the CPU, in the same memory."""

import functools
import itertools
import warnings
from pathlib import Path

import torch
import torchgen

from tests.simulated_gpu import batch_norm, runtime

CPU = torch.device('cpu')
_TABLE = Path(torchgen.__path__[0], 'packaged/ATen/native/native_functions.yaml').read_text()
#: Operators that leave the check of devices to their kernels, which accept a number on the host.
_UNCHECKED = {x.split('(')[0] for x in _TABLE.split('- func: ') if 'device_check: NoCheck' in x}
#: Operators whose result, or its size, the host must know.
_WAITING = {'_local_scalar_dense', 'nonzero', 'masked_select', 'equal', '_unique2', 'bincount'}
#: Operators that only handle the indices and values of a sparse tensor, on whatever device.
_SPARSE_PARTS = (
    '_sparse_coo_tensor_with_dims', '_sparse_coo_tensor_with_dims_and_tensors', '_indices',
    '_values', 'indices', 'values', '_nnz', 'sparse_dim', 'dense_dim', 'is_coalesced',
    '_coalesced_', 'empty.memory_format', 'empty_like', 'clone', 'copy_', 'copy_sparse_to_sparse_',
    'zero_', 'sparse_resize_', 'sparse_resize_and_clear_', 'resize_as_sparse_',
)  # fmt: skip
_libraries = []  # their kernels last only as long as they do


def alias(tensor, device):
    """Return the same memory, seen from `device`."""
    if tensor.is_sparse:
        return _from_parts(tensor, lambda part: alias(part, device))
    return torch.ops.simulated_gpu.alias.default(tensor, device)


def _from_parts(sparse, function):
    parts = function(sparse._indices()), function(sparse._values())
    options = {'is_coalesced': sparse.is_coalesced(), 'check_invariants': False}
    return torch.sparse_coo_tensor(*parts, sparse.shape, **options)


def each(function, value):
    if isinstance(value, (list, tuple)):
        return type(value)([each(function, item) for item in value])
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
            return pairs.setdefault(id(tensor), (tensor, alias(tensor, CPU)))[1]
        if not (is_lenient and (tensor.ndim == 0 or 'index' in name)):
            devices.add(tensor.device)
        return tensor

    args, kwargs = each(to_host, args), {k: each(to_host, x) for k, x in kwargs.items()}
    if len(devices) > 1:
        found = sorted(map(str, devices))
        raise RuntimeError(f'Expected all tensors to be on the same device, but {name} got {found}')
    if name in _WAITING:
        runtime.wait(name)
    device = devices.pop() if devices else torch.device('cuda', torch.cuda.current_device())
    if kwargs.get('device') is not None:
        kwargs['device'] = CPU
    if any(isinstance(args[i], (int, float)) for i in tensors if i < len(args)):
        operator = operator.overloadpacket  # torch has unwrapped a number; find its overload
    if draws:
        result = with_generator_of(device, lambda: operator(*args, **kwargs))
    else:
        result = operator(*args, **kwargs)
    given = {id(host): tensor for tensor, host in pairs.values()}
    for tensor, host in pairs.values():
        if tensor.is_sparse:
            if _layout(tensor._values()) != _layout(host._values()):
                tensor.copy_(_to(tensor.device, host))
        elif _layout(tensor) != _layout(host):  # the operator has resized it
            tensor.set_(alias(host, tensor.device))
    return each(lambda host: given[id(host)] if id(host) in given else _to(device, host), result)


def _layout(tensor):
    return tensor.shape, tensor.stride(), tensor.data_ptr()


def _to(device, host):
    if host.is_sparse:
        return _from_parts(host, functools.partial(_to, device))
    tensor = torch.empty_strided(host.shape, host.stride(), dtype=host.dtype, device=device)
    alias(tensor, CPU).copy_(host)
    return tensor


def with_generator_of(device, function):
    generator, before = torch.cuda.default_generators[device.index], torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        return function()
    finally:
        torch.Generator.set_state(generator, torch.get_rng_state())
        torch.set_rng_state(before)


def _copy(target, source, non_blocking=False):
    there, here = (alias(x, CPU) if x.is_cuda else x for x in (target, source))
    if target.is_cpu and non_blocking and target.is_pinned():
        runtime.copy_later(there, here)
        return target
    if target.is_cuda != source.is_cuda and (target.is_cpu or not non_blocking):
        runtime.wait(f'copy to {target.device.type}')
    there.copy_(here)
    return target


def _softmax(operator, x, dim, half_to_float):
    """Under autocast, CUDA's kernel reads fp16 and writes float32. The CPU's cannot."""
    return _run(operator, x.float() if half_to_float else x, dim, False)


def _softmax_backward(operator, gradient, output, dim, dtype):
    return _run(operator, gradient, output, dim, output.dtype).to(dtype)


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


def register(collectives, cudnn):
    _libraries.extend(
        torch.library.Library(x, 'IMPL') for x in ('_', 'aten', 'c10d', 'simulated_gpu')
    )
    fallback, aten, c10d, own = _libraries
    for key in ('Conjugate', 'Negative'):  # or torch would copy a lazily conjugated tensor first
        own.impl('alias', torch.library.fallthrough_kernel, key)
    fallback.fallback(_run, 'CUDA')
    aten.impl('copy_', _copy, 'CUDA')
    aten.impl('record_stream', lambda *_: None, 'CUDA')
    for name in ('_local_scalar_dense', 'native_layer_norm', 'native_group_norm'):
        # These have generic kernels, which would take the fallback's place.
        aten.impl(name, functools.partial(_run, getattr(torch.ops.aten, name).default), 'CUDA')
    for name in ('_softmax', '_log_softmax'):
        for full, kernel in ((name, _softmax), (f'{name}_backward_data', _softmax_backward)):
            aten.impl(
                full, functools.partial(kernel, getattr(torch.ops.aten, full).default), 'CUDA'
            )
    for name, kernel in batch_norm.KERNELS.items():
        aten.impl(name, kernel, 'CUDA')
    cudnn.register(aten)
    fallback.fallback(_run, 'SparseCUDA')
    for name in _SPARSE_PARTS:
        packet, _, overload = name.partition('.')
        operator = getattr(getattr(torch.ops.aten, packet), overload or 'default')
        kernel = functools.partial(operator._op_dk, torch.DispatchKey.SparseCPU)
        aten.impl(name, kernel, 'SparseCUDA')
    with warnings.catch_warnings():
        warnings.simplefilter('ignore')  # that a kernel is replaced
        for name, key in itertools.product(collectives.OPERATORS, ('CUDA', 'SparseCUDA')):
            operator = getattr(torch.ops.c10d, name).default
            c10d.impl(name, functools.partial(collectives.run, operator), key)
    _replace_storage_methods()
