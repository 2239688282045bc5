"""Letting `manual_step` call `trainer.backward`, however the user has overridden it.

An override is written for the usual update, where events and loss scaling lie outside it, so it
need not call `super`. In a manual step the call comes from the model, and must pass through the
update first. A descriptor does that without changing the trainer.
"""

from collections.abc import Callable

import torch

from padertrainer._types import Untyped
from padertrainer.train.engine.core import engine_of

Backward = Callable[[torch.Tensor], None]


def route_backward(trainer_class: Untyped) -> None:
    trainer_class.backward = _RoutedBackward(trainer_class)


class _RoutedBackward:
    """Gives the update's `backward` to a manual step, and to all others what they have defined."""

    def __init__(self, owner: type) -> None:
        self._owner, self._method = owner, vars(owner).get('backward')

    def __get__(self, trainer: Untyped, kind: type | None = None) -> Untyped:
        is_outermost = type(trainer) is self._owner  # else it was reached through `super`
        if is_outermost:
            run = engine_of(trainer).built_run
            if run is not None and run.update.routes_backward:
                return run.update.backward
            if 'backward' in vars(trainer):
                return vars(trainer)['backward']
        if self._method is not None:
            return self._method.__get__(trainer, kind)
        inherited: Untyped = super(self._owner, kind if trainer is None else trainer)
        return inherited.backward

    def __set__(self, trainer: object, backward: Backward) -> None:
        vars(trainer)['backward'] = backward

    def __delete__(self, trainer: object) -> None:
        del vars(trainer)['backward']
