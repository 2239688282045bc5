"""Which parameters have never been trainable, and so can be left out of a checkpoint."""

from __future__ import annotations

import copy
import warnings
from typing import TYPE_CHECKING

import torch
from torch.nn.parameter import is_lazy

from padertrainer import _tensors
from padertrainer._types import Checkpoint
from padertrainer.checkpoint import slim
from padertrainer.checkpoint.weights import plain_key
from padertrainer.train.hooks import Hook

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer


def _parameters(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    named = model.named_parameters(remove_duplicate=False)
    return {plain_key(name): p for name, p in named if not is_lazy(p)}


class Frozen(Hook):
    """Owns their checksums, and the base values of those that have been trained since.

    With `save_frozen=False` it also listens to the run, to copy a value before its first step.
    """

    def __init__(self) -> None:
        self.bases: dict[str, torch.Tensor] = {}
        self._checksums: dict[str, str] | None = None
        self._norms: dict[str, float] = {}  # when each checksum was last found right
        self._watched: list[torch.Tensor] = []

    @property
    def priority(self) -> int:
        return -1  # what other hooks freeze at the start is the script's choice

    def _known(self, model: torch.nn.Module) -> dict[str, str]:
        if self._checksums is None:
            frozen = {name: p for name, p in _parameters(model).items() if not p.requires_grad}
            self._checksums = {name: slim.checksum(p) for name, p in frozen.items()}
        return self._checksums

    def on_train_start(self, trainer: Trainer) -> None:
        parameters = _parameters(trainer.model)
        self._watched = [parameters[k] for k in self._known(trainer.model) if k in parameters]

    def on_rollback(self, trainer: Trainer, lr_factor: float) -> None:
        self.on_train_start(trainer)

    def on_before_optimizer_step(self, trainer: Trainer) -> None:
        if any([p.requires_grad or p.grad is not None for p in self._watched]):
            self._keep_bases(trainer.model)
            self.on_train_start(trainer)

    def _keep_bases(self, model: torch.nn.Module) -> None:
        checksums = self._known(model)
        for name, p in _parameters(model).items():
            if name in checksums and (p.requires_grad or p.grad is not None):
                self.bases[name] = _tensors.unsharded(p.detach()).to('cpu', copy=True)
                del checksums[name]

    def _forget_changed(self, model: torch.nn.Module) -> list[str]:
        """A frozen parameter may change all the same, as a teacher's does. Its norm shows that."""
        checksums = self._known(model)
        watched = {k: p.detach() for k, p in _parameters(model).items() if k in checksums}
        floats = {name: p for name, p in watched.items() if _tensors.can_be_infinite(p)}
        norms = dict(zip(floats, _tensors.norms(list(floats.values())).tolist(), strict=False))
        suspects = [k for k in watched if k not in norms or norms[k] != self._norms.get(k)]
        changed = [name for name in suspects if slim.checksum(watched[name]) != checksums[name]]
        self._checksums = {name: checksums[name] for name in watched if name not in changed}
        self._norms = norms
        return changed

    def leave_out(self, checkpoint: Checkpoint, model: torch.nn.Module) -> None:
        self._keep_bases(model)
        if changed := self._forget_changed(model):
            warnings.warn(
                f'{", ".join(changed[:3])} changed although it is frozen, and is saved from now '
                'on. Earlier checkpoints of this run lack it, and this trainer cannot load them. '
                'Make such values buffers, or pass save_frozen=True.',
                stacklevel=2,
            )
        checksums = {k: x for k, x in self._known(model).items() if k in checkpoint['model']}
        for entry in checkpoint.keys() & slim.WEIGHTS:
            checkpoint[entry] = copy.copy(checkpoint[entry])
            for name in checksums:
                checkpoint[entry].pop(name, None)
        checkpoint['frozen'] = {'checksums': checksums, 'bases': dict(self.bases)}

    def load(self, checkpoint: Checkpoint, model: torch.nn.Module, is_slim: bool) -> Checkpoint:
        """Return `checkpoint` with all the weights, and go on from its knowledge."""
        whole = slim.filled(checkpoint, model, self.bases)
        if 'frozen' in checkpoint:
            self._checksums = dict(slim.left_out(checkpoint))
            self.bases = dict(checkpoint['frozen']['bases'])
        elif is_slim:  # leave out from now on what the script provides
            saved = checkpoint['model']
            known = {k: x for k, x in self._known(model).items() if k in saved}
            self._checksums = {k: x for k, x in known.items() if slim.checksum(saved[k]) == x}
        return whole
