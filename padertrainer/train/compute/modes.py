"""Evaluating without changing the model's train and eval modes or the random generators."""

import contextlib
from collections.abc import Iterator

import torch

from padertrainer import _random


@contextlib.contextmanager
def eval_mode(model: torch.nn.Module) -> Iterator[None]:
    """Put `model` in eval mode. Afterwards, restore each module's mode and the random state."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        with _random.preserved():
            model.eval()
            yield
    finally:
        # Call `train`, which a module may override, and do not just set the flag. Parents come
        # first, because `train` also sets the children.
        for module, training in modes:
            if module.training != training:
                module.train(training)
