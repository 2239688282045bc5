"""Setting a model's train and eval modes for a run, and restoring them after an evaluation."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from padertrainer import _random
from padertrainer._types import UserOptimizer
from padertrainer.train.optimizer import unique_parameters


@contextlib.contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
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


class TrainModes:
    """Puts a model into train mode, without the parts that are in eval mode on purpose.

    A part that comes in eval mode, as from `from_pretrained`, trains while it is trainable.
    A frozen part keeps its mode, and so does a single layer, such as a norm with fixed statistics.
    """

    def __init__(self, model: nn.Module, optimizer: UserOptimizer) -> None:
        self._model, self._optimizer = model, optimizer
        if not model.training:
            model.train()
        self._parts = list(_in_eval_mode(model))
        self._parameters = [p for part in self._parts for p in part.parameters()]
        self._trainable = [False] * len(self._parameters)
        self.follow_trainable()

    def follow_trainable(self) -> None:
        """Called before each update, since a hook may freeze or unfreeze."""
        if (trainable := [p.requires_grad for p in self._parameters]) == self._trainable:
            return
        self._trainable = trainable
        trained = {p for p in unique_parameters(self._optimizer) if p.requires_grad}
        inside = {module for part in self._parts for module in part.modules()}
        others = [(x, x.training) for x in self._model.modules() if x not in inside]
        self._model.train()  # the model's override may keep a part in eval mode
        for part in self._parts:
            _leave_frozen(part, trained)
        for module, was_training in others:
            module.training = was_training


def _in_eval_mode(module: nn.Module) -> list[nn.Module]:
    """Return the outermost modules in eval mode that consist of several layers."""
    if not module.training:
        is_single = not list(module.children()) and not isinstance(module, nn.RNNBase)
        return [] if is_single else [module]
    return [part for child in module.children() for part in _in_eval_mode(child)]


def _leave_frozen(module: nn.Module, trained: set[torch.Tensor]) -> None:
    if trained.isdisjoint(module.parameters()):
        module.eval()
    # A module with peft's adapters trains as a whole, its frozen layers included.
    elif not any(hasattr(x, 'base_layer') for x in module.modules()):
        for child in module.children():
            if list(child.parameters()):
                _leave_frozen(child, trained)
