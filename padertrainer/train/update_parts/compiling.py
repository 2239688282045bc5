"""Training through `torch.compile`."""

import contextlib
import warnings
from collections.abc import Mapping

import torch

from padertrainer import _ranks
from padertrainer._types import UserModel, UserValue


def backward_without_autocast(
    model: torch.nn.Module, precision: str, compiles: bool
) -> contextlib.AbstractContextManager[object]:
    """Return the context for a run in which compiled code computes the gradients of eager code.

    torch compiles the backward pass during the forward pass, and assumes that both run under the
    same autocast. `Trainer.backward` runs without, in a manual step too. The context also covers
    whatever the user has compiled.
    """
    if precision == 'fp32' and not compiles:
        return contextlib.nullcontext()
    from torch._functorch import config  # torch documents this setting under its private name

    setting = getattr(config, 'backward_pass_autocast', None)
    if setting == 'same_as_forward':  # any other value is the user's choice
        return config.patch(backward_pass_autocast='off')
    is_affected = setting is None and precision != 'fp32' and _ranks.rank() == 0
    if is_affected and (compiles or any(map(_is_compiled, model.modules()))):
        warnings.warn(
            f'This torch compiles the backward pass under autocast. With precision={precision!r}, '
            'a part of the model that turns autocast off still gets its gradients in '
            f'{precision}. If the model has such a part, update torch from {torch.__version__}, '
            'or decorate that part with torch.compiler.disable.',
            stacklevel=2,
        )
    return contextlib.nullcontext()


def _is_compiled(module: torch.nn.Module) -> bool:
    """Recognise the results of `torch.compile(module)` and of `module.compile()`."""
    return hasattr(module, '_orig_mod') or vars(module).get('_compiled_call_impl') is not None


class Compiled:
    """Has in `model` what `train_step` is given. `options` is the Trainer's argument `compile`."""

    def __init__(self, model: torch.nn.Module, options: bool | Mapping[str, UserValue]) -> None:
        self._eager, self._has_cuda_graphs = model, False
        self.model: UserModel = model
        if options is not False:
            arguments = {} if options is True else options
            self.model = torch.compile(model, **arguments)
            self._has_cuda_graphs = _uses_cuda_graphs(arguments)

    def begin_pass(self) -> None:
        if not self._has_cuda_graphs:
            return
        # The gradients of an earlier batch, or of an earlier part of a split batch, lie in the CUDA
        # graph's memory, which this pass overwrites.
        for parameter in self._eager.parameters():
            if parameter.grad is not None:
                parameter.grad = parameter.grad.clone()
        torch.compiler.cudagraph_mark_step_begin()


def _uses_cuda_graphs(arguments: Mapping[str, UserValue]) -> bool:
    from torch._inductor import config  # TORCHINDUCTOR_CUDAGRAPHS=1 sets the default there

    return (
        arguments.get('mode') in ('reduce-overhead', 'max-autotune')
        or arguments.get('backend') == 'cudagraphs'
        or (arguments.get('options') or {}).get('triton.cudagraphs', config.triton.cudagraphs)
    )
