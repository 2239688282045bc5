"""Training through `torch.compile`."""

from collections.abc import Mapping

import torch

from padertrainer._types import Example, Results, UserValue
from padertrainer.train.core.run import Run


def compile_model(run: Run, options: bool | Mapping[str, UserValue]) -> None:
    """`options` is the Trainer's argument `compile`."""
    if options is False:
        return
    update, model = run.update, run.trainer.model
    arguments = {} if options is True else options
    update.model = torch.compile(model, **arguments)
    if arguments.get('mode') not in ('reduce-overhead', 'max-autotune'):
        return
    inner_forward, inner_backward = update.forward, update.backward

    def forward(example: Example, reduces: bool) -> Results | None:
        torch.compiler.cudagraph_mark_step_begin()
        return inner_forward(example, reduces)

    def backward(loss: torch.Tensor, reduces: bool) -> None:
        inner_backward(loss, reduces)
        if run.trainer.virtual_minibatch_size > 1:
            # The gradients lie in the CUDA graph's memory, which the next batch overwrites.
            for parameter in model.parameters():
                if parameter.grad is not None:
                    parameter.grad = parameter.grad.clone()

    update.forward, update.backward = forward, backward
