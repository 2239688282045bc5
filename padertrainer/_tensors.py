"""Operations on many tensors at once. They also work for FSDP's sharded tensors."""

import cmath
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, float32
from torch.linalg import vector_norm
from torch.nn.functional import normalize

from padertrainer import _torch


def is_sharded(tensor: Any) -> bool:
    return type(tensor) is not Tensor and hasattr(tensor, 'full_tensor')


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)


def local(tensor: Any) -> Tensor:
    """Return the values that this rank holds, sharing their memory."""
    if is_sharded(tensor):
        return tensor.detach().to_local()
    if tensor.layout is torch.strided:
        return tensor
    return (tensor.coalesce() if tensor.is_sparse else tensor).values()


def unsharded(tensor: Any) -> Tensor:
    """Return the whole tensor. For a sharded one, all ranks must call this."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def host_copy(value: Any) -> Any:
    """Return a tensor's values in new memory on the CPU, and any other value as it is.

    The copy has no graph, and leaves out the rest of the memory behind a view.
    """
    if not isinstance(value, Tensor):
        return value
    return value.detach().clone() if is_sharded(value) else value.detach().to('cpu', copy=True)


def own_span(length: int) -> slice:
    """Return which of a tensor's `length` rows this rank holds under FSDP."""
    rank, each = torch.distributed.get_rank(), -(-length // torch.distributed.get_world_size())
    return slice(min(rank * each, length), min((rank + 1) * each, length))


def own_rows(tensor: Tensor) -> Tensor:
    return tensor[own_span(len(tensor))]


def from_rows(rows: Tensor, shape: torch.Size, mesh: Any) -> Tensor:
    """Return the sharded tensor of which this rank holds `rows`, on the device of `mesh`."""
    from torch.distributed.tensor import DTensor, Shard

    stride = torch.empty(shape, device='meta').stride()
    return DTensor.from_local(rows, mesh, [Shard(0)], shape=shape, stride=stride)


def sharded_like(value: Any, model: Any) -> Any:
    """Return this rank's part of `value` if `model` is sharded, on the same device."""
    if not is_sharded(model) or getattr(value, 'shape', None) != model.shape:
        return value
    if is_sharded(value):
        is_there = value.device_mesh.device_type == model.device_mesh.device_type
        return value if is_there else from_rows(local(value), value.shape, model.device_mesh)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, model.device_mesh, model.placements, src_data_rank=None)


def placed_like(value: Tensor, model: Tensor) -> Tensor:
    """Return `value` on the device of the tensor `model`, and sharded in the same way."""
    if is_sharded(model):
        return sharded_like(value, model)
    return unsharded(value).to(model.device)


def gradients(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [grad for parameter in parameters if (grad := parameter.grad) is not None]


def scale_(tensors: Sequence[Tensor], factor: Any) -> None:
    for tensor in tensors:
        if tensor.is_sparse:
            tensor.mul_(factor)
    groups: dict[Any, list[Tensor]] = {}
    for tensor in tensors:
        if not tensor.is_sparse:
            groups.setdefault(tensor.device, []).append(local(tensor))
    for device, group in groups.items():
        _torch.foreach_mul_(group, factor.to(device) if torch.is_tensor(factor) else factor)


def norms(tensors: Sequence[Tensor], p: float = 2.0, dtype: torch.dtype | None = None) -> Tensor:
    """Return the p-norm of each tensor, as one vector."""
    if not tensors:
        return torch.zeros(1)
    parts = [local(tensor) for tensor in tensors]
    parts = [part if part.numel() else part.new_zeros(1) for part in parts]
    if dtype is not None:
        parts = [part.abs() if part.is_complex() else part for part in parts]
    device = parts[0].device
    result = torch.stack([norm.to(device) for norm in _torch.foreach_norm(parts, p, dtype=dtype)])
    split = [index for index, tensor in enumerate(tensors) if is_sharded(tensor)]
    if split:
        from torch.distributed import ReduceOp, all_reduce

        power, operation = (1.0, ReduceOp.MAX) if p == math.inf else (p, ReduceOp.SUM)
        shares = torch.stack([result[index] for index in split]) ** power
        all_reduce(shares, operation)
        for index, share in zip(split, shares ** (1 / power), strict=True):
            result[index] = share
    return result


def total_norm(tensors: list[Tensor]) -> Tensor:
    """Return the 2-norm of all elements, in one pass over them."""
    halves = all(t.dtype in (torch.float16, torch.bfloat16) for t in tensors)
    return vector_norm(norms(tensors, dtype=float32 if halves else None))


def read(numbers: Sequence[Tensor]) -> list[float]:
    """Return the values of tensors with one element each, with one wait for their device."""
    far = [number.reshape(()).float() for number in numbers if not number.is_cpu]
    values = iter(torch.stack([x.to(far[0].device) for x in far]).tolist() if far else ())
    return [number.item() if number.is_cpu else next(values) for number in numbers]


def can_be_infinite(value: Any) -> bool:
    is_tensor = isinstance(value, Tensor) and not value.is_meta
    return is_tensor and (value.is_floating_point() or value.is_complex())


def is_finite(value: Any) -> bool:
    """Whether a tensor is free of NaN and infinity; True for anything else."""
    if not can_be_infinite(value):
        return True
    values = local(value.detach())
    values = values.bfloat16() if values.itemsize == 1 else values  # float8 has no arithmetic
    # Check the sum first, because it needs no extra memory. A sum of huge finite values can
    # overflow, so check each element if the sum is not finite.
    return cmath.isfinite(values.sum().item()) or bool(values.isfinite().all())


def singular_vectors(matrix: Tensor, left: Tensor) -> tuple[Tensor, Tensor]:
    """Return the first left and right singular vector, by power iteration from the guess `left`."""
    for _ in range(30):
        right = normalize(matrix.T @ left, dim=0)
        left = normalize(matrix @ right, dim=0)
    return left, right
