"""Keeping NaN and infinity out of the weights.

On the CPU each value is checked at once. A GPU's values are read asynchronously, so their check
follows some updates later, but always before a summary, a validation or a save.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING

import torch

from padertrainer import _ranks, _tensors
from padertrainer._types import Batches, Example, Output, Review, Summary, UserOptimizer, UserValue
from padertrainer.train.compute.precision import Precision
from padertrainer.train.core.requests import Request
from padertrainer.train.core.run import Run
from padertrainer.train.core.state import Reason
from padertrainer.train.faults import dropped
from padertrainer.train.faults.buffers import BufferCopy
from padertrainer.train.faults.explain import Fault, raise_explained
from padertrainer.train.optim import fusing
from padertrainer.train.optimizer import Optimizer, unique_parameters

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer

_SMALLEST_SCALE = 2.0**-8  # an overflow below this loss scale has another cause than the scale
_CAUSES = ('out of memory', 'the loss is not finite', 'a buffer is not finite')


class NonFiniteGuard:
    """Judges each update, drops one that is not finite, and undoes what it did to the buffers.

    Up to `max_skipped_updates` are dropped in a row. The next raises an error, unless a hook
    rescues the run with a rollback. `advice` returns what to add to that error.
    """

    def __init__(
        self, trainer: Trainer, run: Run, precision: Precision, advice: Callable[[], str]
    ) -> None:
        self._trainer, self._run, self._precision, self._advice = trainer, run, precision, advice
        self._update, self._readback = run.update, run.stage.readback
        self._limit = trainer.max_skipped_updates
        #: Whether updates can be dropped. The host must then wait for the device before each step.
        self.drops_bad_updates = self._limit > 0 or precision.scales
        self._dropped_in_a_row = 0
        self._is_refused = self._bad_loss = self._ran_out = self._overflow = False
        #: Why the update is dropped, and the examples to keep.
        self._trace: tuple[str, list[Example]] = ('', [])
        self._buffers: BufferCopy | None = None
        #: Losses that are still on the device, each with its batch.
        self._unread: list[tuple[torch.Tensor, list[Example]]] = []
        self._halted: torch.Tensor | None = None
        self._halted_optimizers: list[torch.optim.Optimizer] = []

        update, requests = run.update, run.requests
        loaders = {Reason.RESUME: self._load, Reason.ROLLBACK: self._reset}
        run.state.add('skipped', self._state, loaders)
        update.report = partial(self._report, update.report)
        run.close = partial(self._close, run.close)
        if self.drops_bad_updates:
            run.progress.totals['skipped_updates'] = 0
            update.step = partial(self._step, update.step)
            update.run = partial(self._run_update, update.run)
        if run.events.roles.rescuers and self._readback.is_async:
            requests.serve = partial(self._serve, requests.serve)

    def _state(self) -> tuple[int, int]:
        return self._run.progress.totals.get('skipped_updates', 0), self._dropped_in_a_row

    def _load(self, state: tuple[int, int] | None) -> None:
        total, self._dropped_in_a_row = state or (0, 0)
        if total:
            self._run.progress.totals['skipped_updates'] = total

    def _reset(self, _: object) -> None:
        """Forget what was wrong with the present weights. The total of dropped updates stays."""
        for optimizer in self._halted_optimizers:
            fusing.halt(optimizer, None)
        self._halted, self._halted_optimizers = None, []
        self._dropped_in_a_row, self._update.was_dropped = 0, False

    def _close(
        self, inner: Callable[[BaseException | None], None], error: BaseException | None
    ) -> None:
        try:
            inner(error)
        finally:
            self._reset(None)

    def _serve(self, inner: Callable[..., bool], *kinds: type[Request]) -> bool:
        """Read the GPU's values first: a NaN among them causes a rollback, not a failed save."""
        self._readback.drain()
        self._run.strategy.agree()
        return inner(*kinds)

    # Checking the loss and the norm

    def _report(
        self,
        inner: Callable[[UserValue, Example, Output, Review], None],
        loss: UserValue,
        example: Example,
        output: Output,
        review: Review,
    ) -> None:
        if loss is not None:
            value = review.get('scalars', review).get('loss', loss)
            if type(value) is float and math.isfinite(value):
                self._trainer.progress_metrics['loss'] = value
            else:
                self._check_loss(value, {'model_out': output, 'review': review})
        inner(loss, example, output, review)

    def _check_loss(self, loss: float | torch.Tensor, evidence: Review) -> None:
        examples = self._update.examples[-1:]
        if not self._readback.is_async:
            self._judge_loss(float(loss), examples, evidence)
        elif self.drops_bad_updates:  # it is read together with the norm, in one wait
            self._unread.append((torch.as_tensor(loss).clone(), examples))
        else:
            self._check_later('loss', loss, examples)

    def _judge_loss(self, loss: float, examples: list[Example], evidence: Review) -> None:
        if math.isfinite(loss):
            self._trainer.progress_metrics['loss'] = loss
        elif self._dropped_in_a_row < self._limit:
            self._bad_loss = True
        else:
            self._fail(Fault(f'loss ({loss})', examples, evidence=evidence))

    def check_norm(
        self, norm: torch.Tensor, summary: Summary, optimizers: Iterable[Optimizer]
    ) -> None:
        """Called by `Trainer.clip_grad` with the norm of each optimizer's gradients."""
        if self._readback.is_async:
            self._check_later('grad_norm', norm, self._update.examples)
            # Until the host has read the norm, fused optimizers skip their steps on the device.
            # The error state then holds the weights that caused the NaN.
            is_bad = torch.as_tensor(norm).isfinite().logical_not().float()
            self._halted = is_bad if self._halted is None else self._halted.maximum(is_bad)
            for optimizer in (one.optimizer for one in optimizers):
                fusing.halt(optimizer, self._halted)
                if optimizer not in self._halted_optimizers:
                    self._halted_optimizers.append(optimizer)
        elif not math.isfinite(norm):
            self._fail_on_gradients(float(norm), summary)

    def _check_later(self, name: str, value: float | torch.Tensor, examples: list[Example]) -> None:
        def receive(number: float, iteration: int = self._trainer.iteration) -> None:
            if not math.isfinite(number):
                self._fail(Fault(f'{name} ({number})', examples, iteration))
            if name == 'loss':
                self._trainer.progress_metrics['loss'] = number

        self._readback.put(value, receive)

    # Dropping an update

    def _run_update(self, inner: Callable[[Batches], None], batches: Batches) -> None:
        self._is_refused = self._bad_loss = self._ran_out = self._overflow = False
        self._buffers = buffers = BufferCopy(self._trainer.model)
        try:
            inner(batches)
        finally:
            self._buffers = None
        if self._update.was_dropped and not self._is_refused:  # it had nothing to learn from
            return
        unread, self._unread = self._unread, []  # a manual step reports its loss after its step
        for loss, examples in () if self._is_refused and self._limit else unread:
            self._check_later('loss', loss, examples)
        if self._is_refused:
            self._run.progress.add('skipped_updates', 1, self._trainer.iteration)
            self._dropped_in_a_row += not self._overflow
            buffers.restore()
            trace, self._trace = self._trace, ('', [])
            dropped.report(self._trainer.storage_dir, self._trainer.iteration, *trace)
        else:
            self._dropped_in_a_row = 0
        if self._precision.scales:
            self._precision.adapt(self._overflow)

    def _step(self, inner: Callable[[UserOptimizer], None], optimizer: UserOptimizer) -> None:
        if self.admits(_tensors.gradients(unique_parameters(optimizer))):
            inner(optimizer)
        else:
            self._update.drop(optimizer)

    def admits(self, gradients: list[torch.Tensor]) -> bool:
        """Decide, with all ranks, whether to step. Raises once too many updates were dropped."""
        assert self._buffers is not None
        unread, self._unread = self._unread, []
        norm, spoiled, *losses = _tensors.read(
            [_tensors.total_norm(gradients), self._buffers.any_spoiled(), *(x for x, _ in unread)]
        )
        for loss, (_, examples) in zip(losses, unread, strict=True):
            self._judge_loss(loss, examples, {})
        # For each of `_CAUSES`, 1 + the highest rank that has it, or 0.
        own = _ranks.rank() + 1
        bad_norm, *culprits = _ranks.maxima(
            not math.isfinite(norm), own * self._ran_out, own * self._bad_loss, own * bool(spoiled)
        )
        spoiled = any(culprits)
        if not (spoiled or bad_norm):
            return True
        trace = _cause(culprits), self._update.examples
        if not spoiled and self._precision.scales and self._precision.scale > _SMALLEST_SCALE:
            self._overflow = True
            trace = f'the fp16 gradients overflow at the loss scale {self._precision.scale:g}', []
        elif self._dropped_in_a_row >= self._limit:
            if bad_norm:
                self._fail_on_gradients(norm, {})
            else:
                self._fail(Fault('state of the buffers', self._update.examples))
        if not self._trace[1]:  # of a manual step's faults, the first that is no overflow counts
            self._trace = trace
        self._is_refused = self._update.was_dropped = True
        return False

    def drop_for_lack_of_memory(self) -> bool:
        """Have the current update dropped if the limit allows it, and return whether it does."""
        self._ran_out = self._dropped_in_a_row < self._limit
        return self._ran_out

    def _fail_on_gradients(self, norm: float, summary: Summary) -> None:
        self._fail(Fault.of_gradients(norm, self._trainer.model, summary, self._update.examples))

    def _fail(self, fault: Fault) -> None:
        trainer = self._trainer
        iteration = trainer.iteration if fault.iteration is None else fault.iteration
        rescuers = self._run.events.roles.rescuers
        if not any(rescue(trainer, iteration, fault.what) for rescue in rescuers):
            runs_alone = not self._run.strategy.needs_lockstep
            raise_explained(fault, trainer, self._precision, self._advice(), runs_alone)


def _cause(culprits: list[float]) -> str:
    for cause, culprit in zip(_CAUSES, culprits, strict=True):
        if culprit:
            return f'on rank {culprit - 1:.0f}, {cause}' if _ranks.world_size() > 1 else cause
    return 'a gradient is not finite'
