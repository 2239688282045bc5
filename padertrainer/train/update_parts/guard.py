"""Keeping NaN and infinity out of the weights.

On the CPU each value is checked at once. A GPU's values are read asynchronously, so their check
follows some updates later, but always before a summary, a validation or a save.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch

from padertrainer import _ranks, _tensors
from padertrainer._types import Example, Output, Review, Summary, UserOptimizer
from padertrainer.train.faults import dropped
from padertrainer.train.faults.buffers import BufferCopy
from padertrainer.train.faults.explain import Fault, raise_explained
from padertrainer.train.optim import fusing
from padertrainer.train.optimizer import Optimizer, unique_parameters

if TYPE_CHECKING:
    from padertrainer.train.run import Run
    from padertrainer.train.update import Update

_SMALLEST_SCALE = 2.0**-8  # an overflow below this loss scale has another cause than the scale
_CAUSES = ('out of memory', 'the loss is not finite', 'a buffer is not finite')


class Guard:
    """Judges each update, drops one that is not finite, and undoes what it did to the buffers.

    Up to `max_skipped_updates` are dropped in a row. The next raises an error, unless a hook
    rescues the run with a rollback.
    """

    def __init__(self, run: Run, update: Update) -> None:
        self._trainer, self._run, self._update = run.trainer, run, update
        self._precision, self._readback = run.state.precision, run.stage.readback
        self._limit = run.trainer.max_skipped_updates
        #: Whether updates can be dropped. The host must then wait for the device before each step.
        self._drops_bad_updates = self._limit > 0 or self._precision.scales
        self._dropped_in_a_row = 0
        self._is_refused = self._bad_loss = self._overflow = False
        #: Why the update is dropped, and the batches to keep.
        self._trace: tuple[str, list[Example]] = ('', [])
        self._buffers: BufferCopy | None = None
        #: Losses that are still on the device, each with its batch.
        self._unread: list[tuple[torch.Tensor, list[Example]]] = []
        self._halted: torch.Tensor | None = None
        self._halted_optimizers: list[torch.optim.Optimizer] = []
        self._ran_out = False
        if self._drops_bad_updates:
            run.progress.totals['skipped_updates'] = 0

    def state_dict(self) -> int:
        return self._dropped_in_a_row

    def load_state_dict(self, dropped_in_a_row: int) -> None:
        self._dropped_in_a_row = dropped_in_a_row

    def reset(self) -> None:
        """Forget what was wrong with the present weights. The total of dropped updates stays."""
        for optimizer in self._halted_optimizers:
            fusing.halt(optimizer, None)
        self._halted, self._halted_optimizers = None, []
        self._dropped_in_a_row, self._update.was_dropped = 0, False

    # Checking the loss and the norm

    def check_loss(self, loss: float | torch.Tensor, output: Output, review: Review) -> None:
        examples, evidence = self._update.examples[-1:], {'model_out': output, 'review': review}
        if not self._readback.is_async or (type(loss) is float and math.isfinite(loss)):
            self._judge_loss(float(loss), examples, evidence)
        elif self._drops_bad_updates:  # it is read together with the norm, in one wait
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

    def begin(self) -> None:
        self._is_refused = self._bad_loss = self._ran_out = self._overflow = False
        if self._drops_bad_updates:
            self._buffers = BufferCopy(self._trainer.model)

    def end(self) -> None:
        """Count the update if it was dropped, and undo what it has done to the buffers."""
        if self._buffers is None:
            return
        if self._update.was_dropped and not self._is_refused:  # it had nothing to learn from
            return
        unread, self._unread = self._unread, []  # a manual step reports its loss after its step
        for loss, examples in () if self._is_refused and self._limit else unread:
            self._check_later('loss', loss, examples)
        if self._is_refused:
            self._run.progress.add('skipped_updates', 1, self._trainer.iteration)
            self._dropped_in_a_row += not self._overflow
            self._buffers.restore()
            trace, self._trace = self._trace, ('', [])
            dropped.report(self._trainer.storage_dir, self._trainer.iteration, *trace)
        else:
            self._dropped_in_a_row = 0
        if self._precision.scales:
            self._precision.adapt(self._overflow)

    def release(self) -> None:
        self._buffers = None

    def admits_step(self, optimizer: UserOptimizer) -> bool:
        if not self._drops_bad_updates:  # `check_norm` raises instead
            return True
        return self.admits(_tensors.gradients(unique_parameters(optimizer)))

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
        if not self._run.is_rescued(iteration, fault.what):
            advice, runs_alone = self._update.weights.advice(), not self._run.ranks.needs_lockstep
            raise_explained(fault, trainer, advice, runs_alone)


def _cause(culprits: list[float]) -> str:
    for cause, culprit in zip(_CAUSES, culprits, strict=True):
        if culprit:
            return f'on rank {culprit - 1:.0f}, {cause}' if _ranks.world_size() > 1 else cause
    return 'a gradient is not finite'
