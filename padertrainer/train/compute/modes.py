"""Evaluating without a trace in the model's modes or the random generators."""

import contextlib
from collections.abc import Iterator

import torch

from padertrainer import _random


@contextlib.contextmanager
def eval_mode(model: torch.nn.Module) -> Iterator[None]:
    """Afterwards each module has its own mode back, and the random generators their state."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        with _random.preserved():
            model.eval()
            yield
    finally:
        for module, training in modes:  # parents first; `train` may do more than set the flag
            if module.training != training:
                module.train(training)
