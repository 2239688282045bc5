"""What `trainer.backward` and `trainer.optimizer` mean while a model's `manual_step` runs.

Users override `backward` for the usual update, where the events and the loss scale lie outside
it, so an override need not call `super`. A manual step calls `trainer.backward` itself, and that
call must pass through the update first. Likewise, an override of `optimizer_step` may step all of
`self.optimizer`, and must see only the optimizer that `apply_gradients(name)` has chosen.
"""

import contextlib
from collections.abc import Callable, Iterator

import torch

from padertrainer._types import Untyped, UserOptimizer
from padertrainer.train.hooks.services import services_of

Backward = Callable[[torch.Tensor], None]


class Routing:
    """Each attribute that is not None takes the place of the trainer's of the same name."""

    def __init__(self) -> None:
        self.backward: Backward | None = None
        self.optimizer: UserOptimizer = None

    @contextlib.contextmanager
    def to(
        self, backward: Backward | None = None, optimizer: UserOptimizer = None
    ) -> Iterator[None]:
        """Route within the block. Without arguments, the trainer shows its own attributes."""
        before = self.backward, self.optimizer
        self.backward, self.optimizer = backward, optimizer
        try:
            yield
        finally:
            self.backward, self.optimizer = before


def route_backward(trainer_class: Untyped) -> None:
    """Called before a run with a manual step, so that other runs do not pay for the lookup."""
    if not isinstance(vars(trainer_class).get('backward'), _RoutedBackward):
        trainer_class.backward = _RoutedBackward(trainer_class)


class _RoutedBackward:
    """A descriptor that gives the routed `backward` if there is one, and else the user's."""

    def __init__(self, owner: type) -> None:
        self._owner, self._method = owner, vars(owner).get('backward')

    def __get__(self, trainer: Untyped, kind: type | None = None) -> Untyped:
        outermost = next((x for x in type(trainer).__mro__ if 'backward' in vars(x)), None)
        if outermost is self._owner:  # else it was reached through `super` or the class
            routing = getattr(services_of(trainer), 'routing', None)
            if routing is not None and routing.backward is not None:
                return routing.backward
            if 'backward' in vars(trainer):
                return vars(trainer)['backward']
        if self._method is not None:
            binds = hasattr(self._method, '__get__')  # a mock or another callable object does not
            return self._method.__get__(trainer, kind) if binds else self._method
        inherited: Untyped = super(self._owner, kind if trainer is None else trainer)
        return inherited.backward

    def __set__(self, trainer: object, backward: Backward) -> None:
        vars(trainer)['backward'] = backward

    def __delete__(self, trainer: object) -> None:
        del vars(trainer)['backward']
