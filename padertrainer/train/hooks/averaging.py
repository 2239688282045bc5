"""Evaluating with an average of the weights."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from padertrainer import _tensors, _torch
from padertrainer._checks import is_number
from padertrainer._types import Checkpoint, UserTrigger
from padertrainer.checkpoint.live_parts import without_live_parts
from padertrainer.checkpoint.weights import get_weights, plain_key
from padertrainer.train.hooks import spectral
from padertrainer.train.hooks.base import TriggeredHook
from padertrainer.train.hooks.diagnostics import BEFORE_SUMMARY
from padertrainer.train.hooks.services import services_of

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer


class WeightAveragingHook(TriggeredHook):
    """Keeps an exponential moving average of the weights, or with `decay=None` the plain mean.

    The average is updated whenever `trigger` fires after an update, and starts with the weights of
    the first such time. Every evaluation uses the average, and checkpoints contain it under
    `averaged_model`. Buffers named `running_...`, such as BatchNorm's statistics, are averaged too.
    The vectors of `spectral_norm` are computed anew for the averaged weights. Other buffers keep
    their current values.
    """

    def __init__(
        self, decay: float | None = 0.999, trigger: UserTrigger = (1, 'iteration')
    ) -> None:
        super().__init__(trigger)
        if decay is not None and not (is_number(decay) and 0 <= decay < 1):
            raise ValueError(f'decay={decay!r} is not valid. Give a number in [0, 1), or None.')
        self.decay = decay
        self._average: dict[str, torch.Tensor] = {}
        self._count = 0

    @property
    def priority(self) -> int:
        return BEFORE_SUMMARY  # update the average before a summary or a validation

    def _weights(self, trainer: Trainer) -> dict[str, torch.Tensor]:
        """Return the model's tensors to average, and move their averages to the same devices."""
        model = trainer.model
        buffers = {plain_key(key) for key, _ in model.named_buffers(remove_duplicate=False)}
        weights = {
            key: value
            for key, value in get_weights(model).items()
            if torch.is_tensor(value) and value.is_floating_point()
            if key not in buffers or key.rpartition('.')[2].startswith('running_')
        }
        self._average = {
            key: _tensors.placed_like(average, weights[key])
            for key, average in self._average.items()
            if key in weights
        }
        return weights

    def _to_evaluate(self, trainer: Trainer) -> dict[str, torch.Tensor]:
        """Return the averages, and the buffers that must be computed anew to fit them."""
        self._weights(trainer)
        fitted = spectral.vectors_for(trainer.model, self._average, get_weights(trainer.model))
        return {**self._average, **fitted}

    def pre_step(self, trainer: Trainer) -> None:
        fires = self._fires(trainer)
        if trainer.iteration == 0:  # the hook may come from another run
            self._average, self._count = {}, 0
        if not fires or trainer.iteration == 0 or services_of(trainer).update_was_dropped:
            return
        weights = self._weights(trainer)
        self._count += 1
        if self._count == 1:
            self._average = {
                key: _wide_copy(value)
                for key, value in weights.items()
                if _tensors.is_finite(_tensors.unsharded(value))  # skip masks that contain infinity
            }
            return
        averages = [_tensors.local(average) for average in self._average.values()]
        news = [_tensors.local(weights[key]).to(old.dtype) for key, old in self._average.items()]
        share = 1 / self._count if self.decay is None else 1 - self.decay
        _torch.foreach_lerp_(averages, news, share)

    @contextlib.contextmanager
    def evaluation_weights(self, trainer: Trainer) -> Iterator[None]:
        weights, averages = get_weights(trainer.model), self._to_evaluate(trainer)
        own = {key: weights[key].clone() for key in averages}
        try:
            for key, average in averages.items():
                weights[key].copy_(average)
            yield
        finally:
            for key, value in own.items():
                weights[key].copy_(value)

    def on_save_checkpoint(self, trainer: Trainer, checkpoint: Checkpoint) -> None:
        checkpoint['averaged_model'] = {
            **without_live_parts(get_weights(trainer.model), 'model'),
            **self._to_evaluate(trainer),
        }

    def on_load_checkpoint(self, trainer: Trainer, checkpoint: Checkpoint) -> None:
        self._count = 0
        self._average = dict(checkpoint.get('averaged_model', {}))

    def state_dict(self) -> Checkpoint:
        return {'count': self._count, 'keys': list(self._average)}

    def load_state_dict(self, state_dict: Checkpoint) -> None:
        keys = [key for key in state_dict['keys'] if key in self._average]
        # Copy each average, because tied weights share their memory in a checkpoint.
        self._average = {key: _wide_copy(self._average[key]) for key in keys}
        self._count = state_dict['count'] if keys else 0


def _wide_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32), copy=True)
