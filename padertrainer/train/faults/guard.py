"""Keeping NaN and infinity out of the weights and the checkpoints.

On the CPU each value is checked at once. With a late reader the check follows some
updates later, but always before a summary, a validation or a save.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any, NoReturn

import torch

from padertrainer import _ranks, _tensors
from padertrainer._nested import leaves
from padertrainer.summary.late import LateReader
from padertrainer.train.faults import error_state
from padertrainer.train.faults.explain import explain
from padertrainer.train.optimizer import by_name

_SMALLEST_SCALE = 2.0**-8  # below it, an overflow is no matter of scaling


class NotFinite(RuntimeError):
    """A loss, a gradient or the state holds NaN or infinity."""


class Guard:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.late: LateReader | None = None
        self._precision = trainer._precision
        #: Whether updates can be dropped, which takes a decision before each step.
        self.screens = trainer.max_skipped_updates > 0 or self._precision.scales
        self.examples: list[Any] = []
        self.skipped = self.skipped_in_a_row = 0
        self.dropped = False
        self._halted: torch.Tensor | None = None
        self._bad_loss = self._overflow = False
        self._buffers: list[tuple[Any, str, torch.Tensor]] = []

    def begin_update(self) -> None:
        self.examples = []
        if self.screens:
            self.dropped = self._bad_loss = self._overflow = False
            self._buffers = [
                (module, name, buffer.detach().clone())
                for module in self._trainer.model.modules()
                for name, buffer in module.named_buffers(recurse=False)
            ]

    def check_loss(self, loss: Any, model_out: Any, review: Mapping[str, Any]) -> None:
        if type(loss) is float and math.isfinite(loss):
            self._trainer.progress_metrics['loss'] = loss
        elif self.late is not None:
            self._read_late('loss', loss, self.examples[-1:])
        elif math.isfinite(loss):
            self._trainer.progress_metrics['loss'] = float(loss)
        elif self.skipped_in_a_row < self._trainer.max_skipped_updates:
            self._bad_loss = True
        else:
            self._fail(f'loss ({loss})', self.examples[-1:], model_out=model_out, review=review)

    def check_norm(self, norm: Any, summary: Mapping[str, Any]) -> None:
        if self.late is not None:
            self._read_late('grad_norm', norm, self.examples)
            # Until the host finds out, fused optimizers stand still and keep the guilty weights.
            spoiled = torch.as_tensor(norm).isfinite().logical_not().float()
            self._halted = spoiled if self._halted is None else self._halted.maximum(spoiled)
            for wrapper in by_name(self._trainer.optimizer).values():
                wrapper._halted = self._halted
        elif not math.isfinite(norm):
            self._fail_on_gradients(float(norm), summary)

    def _read_late(self, name: str, value: Any, examples: list[Any]) -> None:
        def receive(number: float, iteration: int = self._trainer.iteration) -> None:
            if not math.isfinite(number):
                self._fail(f'{name} ({number})', examples, iteration)
            if name == 'loss':
                self._trainer.progress_metrics['loss'] = number

        assert self.late is not None
        self.late.put(value, receive)

    def admits(self, gradients: list[torch.Tensor]) -> bool:
        """Decide, with all ranks, whether to step. Raises once too many updates are dropped."""
        norm = _tensors.total_norm(gradients).item()
        spoiled = self._bad_loss or not all(
            _tensors.is_finite(getattr(module, name)) or not _tensors.is_finite(before)
            for module, name, before in self._buffers
        )
        spoiled, bad_norm = map(any, _ranks.columns(spoiled, not math.isfinite(norm)))
        if not (spoiled or bad_norm):
            return True
        if not spoiled and self._precision.scales and self._precision.scale > _SMALLEST_SCALE:
            self._overflow = True
        elif self.skipped_in_a_row >= self._trainer.max_skipped_updates:
            if bad_norm:
                self._fail_on_gradients(norm, {})
            self._fail('state of the buffers', self.examples)
        self.dropped = True
        return False

    def end_update(self) -> None:
        self.examples = []
        if not self.screens:
            return
        if self.dropped:
            self.skipped += 1
            self.skipped_in_a_row += not self._overflow
            for module, name, before in self._buffers:
                buffer = getattr(module, name).data
                if buffer.shape == before.shape:
                    buffer.copy_(before)
                else:
                    setattr(module, name, before)
        else:
            self.skipped_in_a_row = 0
        self._buffers = []
        if self._precision.scales:
            self._precision.adapt(self._overflow)

    def _fail_on_gradients(self, norm: float, summary: Mapping[str, Any]) -> NoReturn:
        grad = {name: p.grad for name, p in self._trainer.model.named_parameters()}
        self._fail(f'grad_norm ({norm})', self.examples, grad=grad, optimizer_summary=summary)

    def _fail(
        self, what: str, examples: list[Any], iteration: int | None = None, **data: Any
    ) -> NoReturn:
        trainer = self._trainer
        # A rerun needs the weights of that update, in this process alone.
        parameters = list(trainer.model.parameters())
        moved_on = iteration is not None and not all(map(_tensors.is_finite, parameters))
        can_rerun = not (
            moved_on
            or hasattr(trainer.model, 'manual_step')
            or any(map(_tensors.is_sharded, parameters))
        )
        rerun = functools.partial(self._precision.wrap, device=trainer.device)
        example, finding = explain(trainer, examples or [None], rerun if can_rerun else None)
        if moved_on:
            finding += ' The saved weights are from a later update.'
        iteration = trainer.iteration if iteration is None else iteration
        remedy = 'To drop such updates, pass max_skipped_updates to the Trainer.'
        if trainer.max_skipped_updates:
            remedy = f'It follows max_skipped_updates={trainer.max_skipped_updates} dropped ones.'
        raise NotFinite(
            f'The {what} is not finite in the update at iteration {iteration}. {finding} {remedy}\n'
            + error_state.dump(trainer, example=example, **data)
        )


def masks(weights: Mapping[str, Any]) -> dict[str, bool]:
    """Return the weights that are not finite by design, and whether NaN is part of it."""
    return {
        key: bool(_tensors.local(value).isnan().any())
        for key, value in weights.items()
        if not _tensors.is_finite(value)
    }


def check_state(state: Mapping[str, Any], allowed: Mapping[str, bool]) -> None:
    """Raise if `state` is not fit to be saved; `allowed` comes from `masks` at the start."""
    optimizer = leaves(state['optimizer'], 'optimizer')
    bad = [path for path, value in optimizer if not _tensors.is_finite(value)]
    for part in ('model', 'averaged_model'):
        for key, has_nan in masks(state.get(part, {})).items():
            if key not in allowed or has_nan > allowed[key]:
                bad.insert(0, f'{part}[{key!r}]')
    if bad:
        raise NotFinite(
            f'At iteration {state["iteration"]}, {", ".join(bad[:3])} is not finite, so no '
            'checkpoint is saved. The earlier ones are intact: resume with a lower learning rate.'
        )
