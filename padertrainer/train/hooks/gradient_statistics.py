"""How much the gradients of single updates scatter around their mean."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from padertrainer import _tensors, _torch
from padertrainer._checks import whole
from padertrainer._types import Checkpoint, Example, UserModel, UserTrigger
from padertrainer.data.batch import moved_for
from padertrainer.train.faults.buffers import without_trace
from padertrainer.train.hooks.base import TriggeredHook
from padertrainer.train.hooks.diagnostics import BEFORE_SUMMARY, applied_gradients, widest
from padertrainer.train.hooks.services import services_of

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer


class GradientStatisticsHook(TriggeredHook):
    """Logs statistics of the gradient g of each update, before clipping.

    Per update: `grad/norm(batch)` = ‖g‖. Per interval: `grad/norm` = ‖mean g‖ and
    `grad/reg` = mean ‖g‖² - ‖mean g‖².

    For training with label noise, give `clean_loss(model, example)`, which returns the loss without
    the noise. Then g is the gradient of that loss, and the hook adds `grad/noisy_norm(batch)` and
    `grad/tr_G` = `batch_size` * (mean ‖g_noisy‖² - mean ‖g‖²). The extra forward and backward pass
    uses the same dropout masks as the real one, and changes neither the random state nor the
    buffers.
    """

    def __init__(
        self,
        trigger: UserTrigger = (1, 'epoch'),
        clean_loss: Callable[[UserModel, Example], torch.Tensor] | None = None,
        batch_size: int | None = None,
    ) -> None:
        super().__init__(trigger)
        self.clean_loss = clean_loss
        self.batch_size = 1 if clean_loss is None else whole('batch_size', batch_size, 1)
        self._clean: list[torch.Tensor] = []
        self._of_the_batch: list[torch.Tensor] = []
        self._batch_counts = False
        self._update_squares: list[torch.Tensor] = []
        self._reset()

    def _reset(self) -> None:
        self._count = 0
        self._sums: dict[str, torch.Tensor] = {}
        self._squares: float | torch.Tensor = 0.0
        self._noisy_squares: float | torch.Tensor = 0.0

    @property
    def priority(self) -> int:
        return BEFORE_SUMMARY

    def _trainable(self, trainer: Trainer) -> dict[str, torch.Tensor]:
        return {name: p for name, p in trainer.model.named_parameters() if p.requires_grad}

    def on_train_start(self, trainer: Trainer) -> None:
        parameters = self._trainable(trainer)
        manual = hasattr(trainer.model, 'manual_step')
        if self.clean_loss and (manual or any(map(_tensors.is_sharded, parameters.values()))):
            raise ValueError(
                "clean_loss works neither with manual_step nor with parallel='fsdp'. Leave it out."
            )

    def on_train_batch_start(self, trainer: Trainer, example: Example) -> None:
        if self.clean_loss is None:
            return
        model, parameters = trainer.model, list(self._trainable(trainer).values())
        with without_trace(model):
            moved = moved_for(model, example, trainer.device)
            loss = services_of(trainer).autocast(self.clean_loss)(model, moved)
            gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
        self._of_the_batch = [
            g.to(torch.promote_types(g.dtype, widest(parameters))) for g in gradients
        ]

    def on_before_backward(self, trainer: Trainer, loss: torch.Tensor) -> None:
        self._batch_counts = True

    def on_train_batch_end(self, trainer: Trainer, example: Example) -> None:
        # Weight the clean gradient here and not earlier: if the batch was split, its total weight
        # is known only now.
        if self._of_the_batch and self._batch_counts:
            weight, _ = services_of(trainer).gradient_weights
            weighted = _torch.foreach_mul(self._of_the_batch, weight)
            self._clean = list(
                _torch.foreach_add(self._clean, weighted) if self._clean else weighted
            )
        self._of_the_batch, self._batch_counts = [], False

    def on_before_optimizer_step(self, trainer: Trainer) -> None:
        named = applied_gradients(trainer)
        if self.clean_loss is not None:
            trainable = self._trainable(trainer).values()
            dtype = widest(list(trainable))
            self._clean = self._clean or [
                torch.zeros_like(p, dtype=torch.promote_types(p.dtype, dtype)) for p in trainable
            ]
            noisy = _norm(list(named.values()))
            trainer.log('grad/noisy_norm(batch)', noisy)
            self._noisy_squares = self._noisy_squares + noisy**2
            if trainer.world_size > 1:
                # NCCL takes only dense, contiguous tensors.
                self._clean = [gradient.to_dense().contiguous() for gradient in self._clean]
                for gradient in self._clean:
                    torch.distributed.all_reduce(gradient)
            _, divisor = services_of(trainer).gradient_weights
            _torch.foreach_div_(self._clean, trainer.world_size * divisor)
            clean = dict(zip(self._trainable(trainer), self._clean, strict=True))
            named = {name: clean[name] for name in named}
        gradients = [g.to_dense() if g.is_sparse else g for g in named.values()]
        if not gradients:
            return
        self._update_squares.append(_norm(gradients) ** 2)
        for name, gradient in zip(named, gradients, strict=True):
            if name not in self._sums:
                dtype = torch.promote_types(gradient.dtype, widest(gradients))
                self._sums[name] = torch.zeros_like(gradient, dtype=dtype)
            # A sum that was loaded from a checkpoint must be moved to its gradient's device.
            elif type(self._sums[name]) is not type(gradient) or not gradient.is_cpu:
                self._sums[name] = _tensors.placed_like(self._sums[name], gradient)
        _torch.foreach_add_(
            [_tensors.local(self._sums[name]) for name in named],
            list(map(_tensors.local, gradients)),
        )

    def pre_step(self, trainer: Trainer) -> None:
        if trainer.iteration == 0:  # the hook may come from another run
            self._reset()
        if self._update_squares:  # one per optimizer that a manual step has applied
            square = torch.stack(self._update_squares).sum()
            trainer.log('grad/norm(batch)', square.sqrt())
            self._count, self._squares = self._count + 1, self._squares + square
        self._clean, self._update_squares = [], []
        if self._fires(trainer) and self._count:
            norm = _norm(list(self._sums.values())) / self._count
            mean_square = self._squares / self._count
            trainer.log('grad/norm', norm)
            trainer.log('grad/reg', mean_square - norm**2)
            if self.clean_loss is not None:
                excess = self._noisy_squares / self._count - mean_square
                trainer.log('grad/tr_G', self.batch_size * excess)
            self._reset()

    def state_dict(self) -> Checkpoint:
        squares = (float(self._squares), float(self._noisy_squares))
        return {'count': self._count, 'sums': self._sums, 'squares': squares}

    def load_state_dict(self, state_dict: Checkpoint) -> None:
        self._count = state_dict['count']
        self._sums = {name: total.clone() for name, total in state_dict['sums'].items()}
        self._squares, self._noisy_squares = state_dict['squares']


def _norm(tensors: list[torch.Tensor]) -> torch.Tensor:
    return torch.linalg.vector_norm(_tensors.norms(tensors, dtype=widest(tensors)))
