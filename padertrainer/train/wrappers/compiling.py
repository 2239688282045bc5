"""Training through `torch.compile`."""

import contextlib
import warnings
from collections.abc import Mapping

import torch

from padertrainer import _ranks
from padertrainer._types import Example, Results, UserValue
from padertrainer.train.core.run import Run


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


def compile_model(run: Run, options: bool | Mapping[str, UserValue]) -> None:
    """`options` is the Trainer's argument `compile`."""
    if options is False:
        return
    update, model = run.update, run.trainer.model
    arguments = {} if options is True else options
    update.model = torch.compile(model, **arguments)
    if not _uses_cuda_graphs(arguments):
        return
    inner = update.forward

    def forward(example: Example, reduces: bool) -> Results | None:
        # The gradients of an earlier batch, or of an earlier part of a split batch, lie in the CUDA
        # graph's memory, which this pass overwrites.
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter.grad = parameter.grad.clone()
        torch.compiler.cudagraph_mark_step_begin()
        return inner(example, reduces)

    update.forward = forward


def _uses_cuda_graphs(arguments: Mapping[str, UserValue]) -> bool:
    from torch._inductor import config  # TORCHINDUCTOR_CUDAGRAPHS=1 sets the default there

    return (
        arguments.get('mode') in ('reduce-overhead', 'max-autotune')
        or arguments.get('backend') == 'cudagraphs'
        or (arguments.get('options') or {}).get('triton.cudagraphs', config.triton.cudagraphs)
    )
