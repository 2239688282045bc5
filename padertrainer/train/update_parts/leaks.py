"""Keeping one optimizer's loss out of the step of another, as a GAN needs it."""

import contextlib
import dataclasses
import warnings
from collections.abc import Collection, Iterator

import torch

from padertrainer import _torch
from padertrainer._types import UserOptimizer
from padertrainer.train.optimizer import by_name, parameters_of

_Name = str | None
_Gradients = list[torch.Tensor | None]


@dataclasses.dataclass
class _Shared:
    """What an optimizer has from backward passes that have reached others too."""

    others: set[_Name]
    #: Its gradients before the first of these passes.
    before: _Gradients
    #: The one of the others that has stepped since, and whether a later pass has reached both.
    used_by: list[_Name] = dataclasses.field(default_factory=list)
    is_mixed: bool = False


class Leaks:
    """Drops the gradients that the loss of one optimizer has left in another.

    They are dropped when a backward pass reaches the other alone, after the first has stepped.
    """

    def __init__(self, optimizer: UserOptimizer) -> None:
        self._optimizers = by_name(optimizer) if len(by_name(optimizer)) > 1 else {}
        self._shared: dict[_Name, _Shared] = {}
        #: The gradients' versions after the last pass. If they differ, the script has changed them.
        self._versions: dict[_Name, list[tuple[int, int]]] = {}
        self._suspects: dict[_Name, _Name] = {}
        self._has_warned = False

    def _gradients(self, name: _Name) -> _Gradients:
        return [parameter.grad for parameter in parameters_of(self._optimizers[name])]

    def _versions_of(self, name: _Name) -> list[tuple[int, int]]:
        return [(id(x), _torch.version(x)) for x in self._gradients(name) if x is not None]

    def _add(self, name: _Name, gradients: _Gradients) -> None:
        for p, earlier in zip(parameters_of(self._optimizers[name]), gradients, strict=True):
            if earlier is not None:
                p.grad = earlier if p.grad is None else earlier + p.grad

    @contextlib.contextmanager
    def backward_pass(self) -> Iterator[None]:
        """The pass starts without gradients, so that its own can be told from the earlier ones."""
        self.judge()
        earlier = {name: self._gradients(name) for name in self._optimizers}
        for name in [x for x in self._shared if self._versions[x] != self._versions_of(x)]:
            del self._shared[name]
        for wrapper in self._optimizers.values():
            for parameter in parameters_of(wrapper):
                parameter.grad = None
        try:
            yield
        finally:
            reached = {name for name in earlier if self._versions_of(name)}
            for name in reached:
                earlier[name] = self._worth_keeping(name, earlier[name], reached - {name})
            added: set[int] = set()  # optimizers may share a parameter
            for name, gradients in earlier.items():
                self._add(name, [None if id(x) in added else x for x in gradients])
                added.update(map(id, gradients))
            self._versions = {name: self._versions_of(name) for name in self._shared}

    def _worth_keeping(self, name: _Name, earlier: _Gradients, others: set[_Name]) -> _Gradients:
        if not others:
            shared = self._shared.pop(name, None)
            return shared.before if shared and shared.used_by else earlier
        shared = self._shared.setdefault(name, _Shared(set(), earlier))
        shared.others |= others
        shared.is_mixed = bool(shared.used_by)
        return earlier

    def note_step(self, names: Collection[_Name]) -> None:
        self._suspects = {b: a for b, a in self._suspects.items() if a not in names}
        for name, shared in list(self._shared.items()):
            if name not in names:
                shared.used_by = shared.used_by or list(shared.others.intersection(names))
                continue
            if shared.is_mixed and shared.used_by[0] in self._shared.keys() - set(names):
                self._suspects[name] = shared.used_by[0]
        self._shared = {name: x for name, x in self._shared.items() if name not in names}

    def judge(self) -> None:
        """Warn of a step with left-over gradients. Call it once all steps on a pass are made.

        If each pass reaches both, dropping would be wrong for a loss that one accumulates longer.
        """
        suspects, self._suspects = self._suspects, {}
        for name, other in suspects.items() if not self._has_warned else ():
            self._has_warned = True
            warnings.warn(
                f'manual_step has stepped {name!r} with gradients that were left over from the '
                f'loss of {other!r}, since both losses reach both. Detach what a loss is not meant '
                f'to train, or call trainer.optimizer[{name!r}].zero_grad() before its pass.',
                stacklevel=2,
            )
