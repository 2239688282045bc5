"""Optimizers with `train()` and `eval()`, such as the schedule-free ones."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from padertrainer import _tensors
from padertrainer._types import Checkpoint, UserOptimizer, UserValue
from padertrainer.checkpoint.live_parts import without_live_parts
from padertrainer.checkpoint.weights import plain_key
from padertrainer.train.hooks.base import Hook, Priority
from padertrainer.train.optimizer import Optimizer, by_name, parameters_of

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer


def with_modes(optimizer: UserOptimizer) -> dict[str | None, Optimizer]:
    return {
        name: wrapper
        for name, wrapper in by_name(optimizer).items()
        if all(callable(getattr(wrapper.optimizer, mode, None)) for mode in ('train', 'eval'))
    }


class OptimizerModes(Hook):
    """Keeps such optimizers in train mode during a run, and in eval mode to evaluate and save.

    Switching to eval mode computes other weights, and switching back has rounding errors. So the
    training weights are copied before the switch, and restored exactly after it.
    """

    def __init__(self) -> None:
        self._is_running = self._is_training = False
        self._kept: dict[str, torch.Tensor] = {}

    @property
    def priority(self) -> int:
        return Priority.SUMMARY + 100  # switch before other hooks see the weights

    def _parameters(self, trainer: Trainer, tied: bool = False) -> dict[str, torch.Tensor]:
        wrappers = with_modes(trainer.optimizer).values()
        held = {p for one in wrappers for p in parameters_of(one) if one.optimizer.state.get(p)}
        named = trainer.model.named_parameters(remove_duplicate=not tied)
        return {plain_key(name): p.detach() for name, p in named if p in held}

    def _trains(self, trainer: Trainer) -> bool:
        """Return whether the optimizers are in train mode.

        The script may switch them too, which most such optimizers show in `train_mode`.
        """
        optimizers = [wrapper.optimizer for wrapper in with_modes(trainer.optimizer).values()]
        modes = [
            x.param_groups[0].get('train_mode', getattr(x, 'train_mode', True)) for x in optimizers
        ]
        return self._is_training and all(modes)

    def _eval(self, trainer: Trainer) -> None:
        if self._trains(trainer):
            self._kept = {name: p.clone() for name, p in self._parameters(trainer).items()}
            self._is_training = False
            for wrapper in with_modes(trainer.optimizer).values():
                wrapper.optimizer.eval()

    def _train(self, trainer: Trainer) -> None:
        for wrapper in with_modes(trainer.optimizer).values():
            wrapper.optimizer.train()
        for name, parameter in self._parameters(trainer).items():
            if name in self._kept:
                parameter.copy_(_tensors.sharded_like(self._kept[name], parameter))
        self._kept, self._is_training = {}, True

    @contextlib.contextmanager
    def evaluation_weights(self, trainer: Trainer) -> Iterator[None]:
        was_training = self._trains(trainer)
        self._eval(trainer)
        try:
            yield
        finally:
            if was_training:
                self._train(trainer)

    def setup(self, trainer: Trainer, stage: str) -> None:
        if stage == 'train':  # the user may have changed the weights since the last run
            self._kept = {}

    def on_train_start(self, trainer: Trainer) -> None:
        self._is_running = True
        self._train(trainer)

    def close(self, trainer: Trainer) -> None:
        self._is_running = False
        self._eval(trainer)

    def teardown(self, trainer: Trainer, stage: str) -> None:
        if stage == 'train':  # drop FSDP's shards, which cannot be gathered after the run
            self._kept = {k: x for k, x in self._kept.items() if not _tensors.is_sharded(x)}

    def on_save_checkpoint(self, trainer: Trainer, checkpoint: Checkpoint) -> None:
        with self.evaluation_weights(trainer):
            checkpoint['training_weights'] = self._kept
            for name, parameter in self._parameters(trainer, tied=True).items():
                if name in checkpoint['model']:
                    checkpoint['model'][name] = parameter.clone()
            for key, wrapper in with_modes(trainer.optimizer).items():
                saved = checkpoint['optimizer'] if key is None else checkpoint['optimizer'][key]
                groups = wrapper.state_dict()['param_groups']
                saved['param_groups'] = without_live_parts(groups, 'param_groups')

    def on_load_checkpoint(self, trainer: Trainer, checkpoint: Checkpoint) -> None:
        self._kept = checkpoint.get('training_weights', {})

    def restore_hook_state(self, trainer: Trainer, state: UserValue) -> None:
        self._is_training = False
        if self._is_running:
            self._train(trainer)
