"""Choosing torch's fused optimizer kernels only where they are right.

The fused kernels treat parameter, gradient and state as flat memory. With a strided view, or a
gradient or state in another layout, they silently update the wrong elements.
"""

# ruff: noqa: SLF001 (torch has no public way to the hooks on a step)

import dataclasses
import weakref

import torch
from torch import Tensor, float32, strided
from torch.nn import Parameter
from torch.optim import SGD, Adam, AdamW
from torch.optim.optimizer import (
    Optimizer,
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
)

from padertrainer import _torch
from padertrainer._tensors import is_sharded
from padertrainer._types import Untyped
from padertrainer.train.optim import state_placement

FUSABLE = (Adam, AdamW, SGD)
_Group = dict[str, Untyped]
_FULL = (float32, torch.float64)
_HALF = (torch.float16, torch.bfloat16)


def _is_dense(tensor: Tensor) -> bool:
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.permute(order).is_contiguous()


def _same_layout(a: Tensor, b: Tensor) -> bool:
    return b.layout is strided and (
        a.stride() == b.stride() or (a.is_contiguous() and b.is_contiguous())
    )


@dataclasses.dataclass
class _Notes:
    """What is known about one torch optimizer."""

    #: For each parameter's id, the strides with which it was found fit for the fused kernel.
    checked: dict[int, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    #: A tensor on the device. While it is 1, the fused kernel changes nothing.
    halted: Tensor | None = None


_notes: 'weakref.WeakKeyDictionary[Optimizer, _Notes]' = weakref.WeakKeyDictionary()


def _notes_on(optimizer: Optimizer) -> _Notes:
    return _notes.get(optimizer) or _notes.setdefault(optimizer, _Notes())


def forget(optimizer: Optimizer) -> None:
    """Have the layouts checked again. Call it after replacing parameters or their state."""
    _notes_on(optimizer).checked.clear()


def halt(optimizer: Optimizer, flag: Tensor | None) -> None:
    """Make fused steps do nothing while `flag`, which stays on the device, is 1."""
    _notes_on(optimizer).halted = flag


def prepare(optimizer: Optimizer, wish: bool | None) -> None:
    """Set the `fused` flags of a new optimizer from its parameters; it has no gradients yet."""
    for group in optimizer.param_groups:
        if wish is not False and not group['foreach']:
            group['fused'] = _allowed(optimizer, group, group['params']) or None


def choose(optimizer: Untyped, wish: bool | None, has_gradients: bool) -> None:
    """Set each group's `fused` flag for the coming step.

    `wish` is the user's argument `fused`. If it is True and the kernel does not fit, this raises.
    """
    notes, all_fused = _notes_on(optimizer), True
    for group in optimizer.param_groups:
        fused = wish is not False and has_gradients and _is_right(optimizer, group, notes, wish)
        all_fused = all_fused and fused
        if fused != bool(group['fused']):
            group['fused'] = fused or None  # None, unlike False, lets torch choose foreach
            state_placement.place_counts(optimizer)
    optimizer.found_inf = notes.halted if all_fused else None


def _is_right(optimizer: Optimizer, group: _Group, notes: _Notes, wish: bool | None) -> bool:
    active = []
    unchanged = True
    for parameter in group['params']:
        grad = parameter.grad
        if grad is not None:
            active.append(parameter)
            strides = notes.checked.get(id(parameter))
            if grad.layout is not strided or not (strides == parameter.stride() == grad.stride()):
                unchanged = False
    if unchanged:
        return True
    remember = True
    if type(optimizer) is SGD and group['momentum']:
        # The fused kernel creates the momentum buffers of all parameters or of none, so it cannot
        # be used while only some have one.
        started = {'momentum_buffer' in optimizer.state.get(p, ()) for p in active}
        if len(started) > 1:
            return False
        remember = started == {True}
    right = _allowed(optimizer, group, active) and all(_same_layout(p, p.grad) for p in active)
    if wish and not right:
        raise ValueError(
            'fused=True would give wrong updates here: it needs dense real parameters (for '
            'SGD in full precision) and gradients in the same layout. Pass fused=None.'
        )
    if right and remember:
        notes.checked.update({id(p): p.stride() for p in active})
    return right


def _allowed(optimizer: Optimizer, group: _Group, parameters: list[Tensor]) -> bool:
    if group['foreach'] is not None or group['differentiable']:
        return False
    is_sgd = type(optimizer) is SGD
    dtypes = _FULL if is_sgd else _FULL + _HALF
    for parameter in parameters:
        shardable = is_sharded(parameter) and not is_sgd
        if type(parameter) is not Parameter and not shardable:
            return False
        if parameter.dtype not in dtypes or parameter.device.type not in ('cpu', 'cuda'):
            return False
        if parameter.layout is not strided or not _is_dense(parameter):
            return False
        for value in optimizer.state.get(parameter, {}).values():
            if torch.is_tensor(value) and value.ndim and not _same_layout(parameter, value):
                return False
    return True


def _is_watched(optimizer: Optimizer) -> bool:
    """Return whether a hook, a profiler or a wrapper needs `optimizer.step` to be called.

    The wrapper that torch's schedulers put around `step` does not count.
    """
    own_step = vars(optimizer).get('step')
    return bool(
        (own_step is not None and getattr(own_step, '_wrapped_by_lr_sched', None) is not True)
        or optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or _torch.is_profiling()
    )


def step_adam_directly(optimizer: Untyped) -> bool:
    """Call the fused Adam kernel directly and return True, or do nothing and return False.

    It steps only if an earlier `choose` has found all parameters fit for the kernel. For a small
    model, the Python code in `optimizer.step` takes several times as long as the kernel.
    """
    if type(optimizer) is SGD or _is_watched(optimizer):
        return False
    notes, work = _notes_on(optimizer), []
    for group in optimizer.param_groups:
        arguments = _kernel_arguments(optimizer, group, notes.checked)
        if arguments is None:
            return False
        work.append((group, arguments))
    halted = notes.halted
    with torch.no_grad():
        for group, arguments in work:
            _torch.foreach_add_(arguments[-1], 1)
            decoupled = group.get('decoupled_weight_decay', type(optimizer) is AdamW)
            (_torch.fused_adamw_ if decoupled else _torch.fused_adam_)(
                *arguments,
                lr=group['lr'],
                beta1=group['betas'][0],
                beta2=group['betas'][1],
                weight_decay=group['weight_decay'],
                eps=group['eps'],
                amsgrad=False,
                maximize=group['maximize'],
                found_inf=None if halted is None else halted.to(arguments[0][0].device),
            )
    _torch.note_step(optimizer)
    return True


def _kernel_arguments(
    optimizer: Optimizer, group: _Group, checked: dict[int, tuple[int, ...]]
) -> Untyped:
    """Return the lists of tensors for the kernel, or None if the group needs torch's own step."""
    beta1, beta2 = group['betas']
    is_plain = type(group['lr']) is type(beta1) is type(beta2) is float
    has_tensor = not is_plain and any(map(torch.is_tensor, (group['lr'], beta1, beta2)))
    if has_tensor or group['amsgrad'] or not group['fused']:
        return None
    active, gradients, means, squares, steps = [], [], [], [], []
    kinds, states = set(), optimizer.state
    for parameter in group['params']:
        gradient = parameter.grad
        if gradient is not None:
            state = states.get(parameter)
            if not state or type(parameter) is not Parameter:
                return None
            if (
                gradient.layout is not strided
                or not checked.get(id(parameter)) == parameter.stride() == gradient.stride()
            ):
                return None
            kinds.add((parameter.dtype, parameter.is_cpu or parameter.device))
            active.append(parameter)
            gradients.append(gradient)
            means.append(state['exp_avg'])
            squares.append(state['exp_avg_sq'])
            steps.append(state['step'])
    return (active, gradients, means, squares, [], steps) if len(kinds) == 1 else None
