"""Noticing that a manual step applies gradients which another optimizer's loss has left behind."""

import contextlib
import warnings
from collections.abc import Collection, Iterator
from functools import partial

import torch

from padertrainer import _tensors, _torch
from padertrainer._types import UserOptimizer
from padertrainer.train.optimizer import by_name, parameters_of
from padertrainer.train.stages import Stage

_Name = str | None


class LeakWatch:
    """Warns once of this order of calls, for two optimizers A and B:

    A backward pass reaches both, and only A steps. A later pass adds to B's gradients, and only B
    steps. If both step after the later pass, they share a loss that B accumulates for longer.
    """

    def __init__(self, optimizer: UserOptimizer, stage: Stage) -> None:
        self._optimizers, self._stage = by_name(optimizer), stage
        self._is_on = len(self._optimizers) > 1
        #: The optimizers that the last pass has reached.
        self._reached: set[_Name] = set()
        #: The pairs that one pass has reached, and of which neither has stepped since.
        self._pairs: set[tuple[_Name, _Name]] = set()
        #: By B: A, and the norm of B's gradients before each later pass that has added to them.
        self._left: dict[_Name, tuple[_Name, list[torch.Tensor]]] = {}
        #: The entries of `_left` whose B has stepped since the last pass.
        self._applied: dict[_Name, tuple[_Name, list[torch.Tensor]]] = {}

    def _gradients(self, name: _Name) -> list[torch.Tensor]:
        return _tensors.gradients(parameters_of(self._optimizers[name]))

    def _versions(self, name: _Name) -> list[tuple[int, int]]:
        return [(id(x), _torch.version(x)) for x in self._gradients(name)]

    def _forget(self, names: Collection[_Name]) -> None:
        self._pairs = {(a, b) for a, b in self._pairs if a not in names and b not in names}
        self._left = {name: entry for name, entry in self._left.items() if name not in names}

    @contextlib.contextmanager
    def backward_pass(self) -> Iterator[None]:
        self.judge()
        if not self._is_on:
            yield
            return
        before = {name: self._versions(name) for name in self._optimizers}
        self._forget([name for name, versions in before.items() if not versions])
        with torch.no_grad():  # only the values tell whether gradients were zeroed in place
            norms = {name: _tensors.total_norm(self._gradients(name)) for name in self._left}
        yield
        self._reached = {name for name in before if self._versions(name) != before[name]}
        self._pairs |= {(a, b) for a in self._reached for b in self._reached if a != b}
        for name in self._reached & norms.keys():
            self._left[name][1].append(norms[name])

    def note_step(self, names: Collection[_Name]) -> None:
        self._applied.update({name: self._left[name] for name in names if name in self._left})
        sharing = self._reached.intersection(names)
        self._applied = {b: (a, x) for b, (a, x) in self._applied.items() if x and a not in sharing}
        self._left.update({b: (a, []) for a, b in self._pairs if a in names})
        self._forget(names)

    def judge(self) -> None:
        """Call it when no further optimizer will step on the last pass."""
        while self._applied:
            name, (other, norms) = self._applied.popitem()
            self._stage.readback.put(torch.stack(norms), partial(self._warn, name, other))

    def _warn(self, name: _Name, other: _Name, norms: list[float]) -> None:
        if self._is_on and all(norms):
            self._is_on = False
            warnings.warn(
                f'manual_step has stepped {name!r} with gradients that were left over from the '
                f'loss of {other!r}. After apply_gradients({other!r}), drop them with '
                f"trainer.optimizer[{name!r}].zero_grad(). If you want both losses' gradients, "
                'do both backward passes before the first apply_gradients.',
                stacklevel=2,
            )
