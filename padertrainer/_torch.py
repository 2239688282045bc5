"""What several modules need of torch's private names and messages. It holds from 2.6 on."""

# ruff: noqa: SLF001

import re
from collections.abc import Callable

import torch
from torch import Tensor, autograd

# One kernel for a whole list of tensors. torch's own optimizers are built on these.
foreach_add = torch._foreach_add
foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
foreach_div_ = torch._foreach_div_
foreach_lerp_ = torch._foreach_lerp_
foreach_mul = torch._foreach_mul
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm
fused_adam_ = torch._fused_adam_
fused_adamw_ = torch._fused_adamw_

_OUT_OF_MEMORY = re.compile(
    'out of memory'  # MPS, the CUDA and HIP runtimes, and TorchScript, which loses the class
    "|DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc"
    '|_ALLOC(ATION)?_FAILED'  # cuBLAS, cuDNN, cuFFT, cuSOLVER and cuSPARSE
    '|Invalid buffer size: '  # MPS, for one tensor that is too large
)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an allocation has failed, on any device or on the host."""
    if isinstance(error, (torch.OutOfMemoryError, MemoryError)):
        return True
    # The message of another library's error, or of ours, may only quote such a failure.
    may_be_torchs = type(error).__module__.partition('.')[0] in ('builtins', 'torch')
    is_candidate = may_be_torchs and isinstance(error, RuntimeError)
    return is_candidate and _OUT_OF_MEMORY.search(str(error)) is not None


def is_profiling() -> bool:
    """Return whether torch's profiler is running, for this thread or for all threads."""
    return autograd._profiler_enabled() or autograd.profiler._is_profiler_enabled


def persistent_buffer_names(module: torch.nn.Module) -> list[str]:
    return [name for name in module._buffers if name not in module._non_persistent_buffers_set]


def version(tensor: Tensor) -> int:
    """Return a counter that increases with each in-place operation on `tensor`."""
    return tensor._version


def call_after_backward(function: Callable[[], None]) -> None:
    """From within a backward pass: call `function` at its end, before it returns."""
    autograd.Variable._execution_engine.queue_callback(function)


def note_step(optimizer: object) -> None:
    """Record that `optimizer` has stepped, so that its scheduler does not warn of the order."""
    optimizer._opt_called = True  # type: ignore[attr-defined]
