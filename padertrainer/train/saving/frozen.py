"""Which parameters have never been trainable, and so can be left out of a checkpoint."""

from __future__ import annotations

import copy
import itertools
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch.nn.parameter import is_lazy

from padertrainer import _ranks, _tensors
from padertrainer._types import Checkpoint
from padertrainer.checkpoint import slim
from padertrainer.checkpoint.weights import plain_key
from padertrainer.train.hooks import Hook

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer


def _parameters(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    named = model.named_parameters(remove_duplicate=False)
    return {plain_key(name): p for name, p in named if not is_lazy(p)}


def _sums_of_bits(tensors: list[torch.Tensor]) -> list[int]:
    """Return numbers that show a change of the tensors, without copying these to the host."""
    sums = []
    for tensor in tensors:
        content = _tensors.local(tensor).contiguous().reshape(-1).view(torch.uint8)
        if content.numel() and content.numel() % 4 == content.storage_offset() % 4 == 0:
            content = content.view(torch.int32)
        sums.append(content.sum(dtype=torch.int32))
    return torch.stack([x.to(sums[0].device) for x in sums]).tolist() if sums else []


class Frozen(Hook):
    """Owns the checksums of frozen parameters, and the first values of those that were unfrozen.

    A run that has or may have slim checkpoints gets this hook. It copies a parameter that has been
    unfrozen before the optimizer changes it, because earlier checkpoints need that value.
    """

    def __init__(self) -> None:
        self.bases: dict[str, torch.Tensor] = {}
        self._checksums: dict[str, str] | None = None
        self._sums: dict[str, int] = {}  # from when each checksum was last found to be right
        self._watched: list[torch.Tensor] = []

    @property
    def priority(self) -> int:
        return -1  # last, so that it sees what other hooks freeze in `on_train_start`

    def _known(self, model: torch.nn.Module) -> dict[str, str]:
        if self._checksums is None:
            frozen = {name: p for name, p in _parameters(model).items() if not p.requires_grad}
            frozen = slim.worth_leaving_out(frozen)
            self._checksums = {name: slim.checksum(p) for name, p in frozen.items()}
        return self._checksums

    def on_train_start(self, trainer: Trainer) -> None:
        if trainer.save_frozen and self._checksums is None:
            return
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
                self.bases[name] = _tensors.host_copy(_tensors.unsharded(p))
                del checksums[name]

    def _forget_changed(self, model: torch.nn.Module) -> list[str]:
        """Drop and name the frozen parameters that have changed, as an EMA teacher's do."""
        checksums = self._known(model)
        watched = {k: p.detach() for k, p in _parameters(model).items() if k in checksums}
        sums = dict(zip(watched, _sums_of_bits(list(watched.values())), strict=True))
        doubts: Sequence[float] = [sums[name] != self._sums.get(name) for name in watched]
        if any(map(_tensors.is_sharded, watched.values())):  # all ranks must take the checksum
            doubts = _ranks.maxima(*doubts)
        suspects = itertools.compress(watched, doubts)
        changed = [name for name in suspects if slim.checksum(watched[name]) != checksums[name]]
        self._checksums = {name: checksums[name] for name in watched if name not in changed}
        self._sums = sums
        return changed

    def add_to(self, checkpoint: Checkpoint, model: torch.nn.Module, is_slim: bool) -> None:
        """Leave out the frozen parameters if `is_slim`, and add the entry 'frozen' if needed."""
        if not is_slim:
            if self._checksums is not None:
                earlier = {'earlier': dict(self._checksums), 'bases': dict(self.bases)}
                checkpoint['frozen'] = {'checksums': {}, **earlier}
            return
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
        """Return `checkpoint` with all weights, and take over its checksums and first values."""
        whole = slim.filled(checkpoint, model, self.bases)
        if 'frozen' in checkpoint:
            self._checksums = {
                **slim.left_out(checkpoint),
                **checkpoint['frozen'].get('earlier', {}),
            }
            self.bases = dict(checkpoint['frozen']['bases'])
        elif is_slim:  # leave out from now on what the script provides
            saved = checkpoint['model']
            known = {k: x for k, x in self._known(model).items() if k in saved}
            self._checksums = {k: x for k, x in known.items() if slim.checksum(saved[k]) == x}
        return whole
