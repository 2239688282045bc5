"""What `trainer.backward` and `trainer.optimizer` mean while a model's `manual_step` runs.

Users override `backward` for the usual update, where the events and the loss scale lie outside
it, so an override need not call `super`. A manual step calls `trainer.backward` itself, and that
call must pass through the update first. Likewise, an override of `optimizer_step` may step all of
`self.optimizer`, and must see only the optimizer that `apply_gradients(name)` has chosen.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import torch

from padertrainer._types import Untyped, UserOptimizer
from padertrainer.train.internals import internals_of

if TYPE_CHECKING:
    from padertrainer.train.manual_update import ManualUpdate
    from padertrainer.train.trainer import Trainer


class Routing:
    #: The update that gets the calls of `trainer.backward`, while the model's own code runs.
    update: ManualUpdate | None = None
    #: What `trainer.optimizer` returns in place of all optimizers.
    optimizer: UserOptimizer = None

    @contextlib.contextmanager
    def to(
        self, update: ManualUpdate | None = None, optimizer: UserOptimizer = None
    ) -> Iterator[None]:
        """Route within the block. Without arguments, the trainer shows its own attributes."""
        before = self.update, self.optimizer
        self.update, self.optimizer = update, optimizer
        try:
            yield
        finally:
            self.update, self.optimizer = before


class RoutedBackward:
    """The method `backward` of Trainer, and of each subclass that overrides it."""

    def __init__(self, method: Untyped) -> None:
        self._method = method

    def __get__(self, trainer: Trainer | None, kind: type) -> Callable[[torch.Tensor], None]:
        if trainer is not None:
            if update := internals_of(trainer).routing.update:
                return update.backward_for_model
            # A function that was assigned to the instance wins, but not in a call of `super`.
            if 'backward' in vars(trainer) and inspect.getattr_static(kind, 'backward') is self:
                return vars(trainer)['backward']
        return self._method.__get__(trainer, kind)

    def __set__(self, trainer: Trainer, backward: Callable[[torch.Tensor], None]) -> None:
        vars(trainer)['backward'] = backward

    def __delete__(self, trainer: Trainer) -> None:
        del vars(trainer)['backward']
