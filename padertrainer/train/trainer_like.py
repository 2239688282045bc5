"""What the core uses of a Trainer. With this type, the core need not import the Trainer."""

from typing import Protocol

import torch

from padertrainer._types import (
    Device,
    Example,
    Results,
    Summary,
    UserHook,
    UserModel,
    UserOptimizer,
    UserValue,
)
from padertrainer.train.compute.timer import ContextTimerDict


class TrainerLike(Protocol):
    model: UserModel
    hooks: list[UserHook]
    device: Device
    iteration: int
    epoch: int
    virtual_minibatch_size: int
    train_timer: ContextTimerDict
    progress_metrics: dict[str, UserValue]

    @property
    def optimizer(self) -> UserOptimizer: ...

    def register_hook(self, hook: UserHook) -> None: ...

    def train_step(self, model: UserModel, example: Example, device: Device) -> Results: ...

    def backward(self, loss: torch.Tensor) -> None: ...

    def optimizer_step(self) -> Summary: ...
