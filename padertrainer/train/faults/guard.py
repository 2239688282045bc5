"""Keeping NaN and infinity out of the weights.

On the CPU each value is checked at once. With a late readback the check follows some
updates later, but always before a summary, a validation or a save.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable

import torch

from padertrainer import _console, _ranks, _tensors
from padertrainer._types import Example, Output, Review, Summary, UserValue
from padertrainer.summary.readback import Readback
from padertrainer.train.compute.precision import Precision
from padertrainer.train.faults.buffers import BufferCopy
from padertrainer.train.optim import fusing
from padertrainer.train.optimizer import Optimizer

_SMALLEST_SCALE = 2.0**-8  # below it, an overflow is no matter of scaling


class NotFinite(RuntimeError):
    """A loss, a gradient or the state holds NaN or infinity."""


@dataclasses.dataclass
class Fault:
    """What was not finite, and what there is to find out why."""

    what: str
    examples: list[Example]
    #: Of the guilty update, if it was noticed only later.
    iteration: int | None = None
    #: Further entries for the error state.
    evidence: dict[str, UserValue] = dataclasses.field(default_factory=dict)


class Guard:
    """Judges each update, counts those that it drops, and undoes what they did to the buffers.

    Up to `limit` updates in a row are dropped. Then, or without a limit, it calls `fail`,
    which raises unless the run is going to roll back.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        limit: int,
        precision: Precision,
        readback: Readback,
        fail: Callable[[Fault], None],
        show_loss: Callable[[float], None],
    ) -> None:
        self._model, self._limit, self._precision = model, limit, precision
        self._readback, self._fail, self._show_loss = readback, fail, show_loss
        #: Whether updates can be dropped, which takes a decision on the host before each step.
        self.drops_bad_updates = limit > 0 or precision.scales
        self.skipped = self._skipped_in_a_row = 0
        #: Whether the current update, or else the last one, is dropped.
        self.dropped = False
        self._iteration = 0
        self._examples: list[Example] = []
        self._halted: torch.Tensor | None = None
        self._halted_optimizers: list[torch.optim.Optimizer] = []
        self._bad_loss = self._ran_out = self._overflow = False
        #: Losses that are still on the device, each with its example.
        self._unread: list[tuple[torch.Tensor, list[Example]]] = []
        self._buffers: BufferCopy | None = None

    def state_dict(self) -> tuple[int, int]:
        return self.skipped, self._skipped_in_a_row

    def load_state_dict(self, state: tuple[int, int]) -> None:
        self.skipped, self._skipped_in_a_row = state

    def reset(self) -> None:
        """Forget all that is held against the present weights. The total of drops stays."""
        for optimizer in self._halted_optimizers:
            fusing.halt(optimizer, None)
        self._halted, self._halted_optimizers = None, []
        self._skipped_in_a_row, self.dropped = 0, False

    def begin_update(self, iteration: int) -> None:
        self._iteration, self._examples = iteration, []
        self.dropped = False
        if self.drops_bad_updates:
            self._bad_loss = self._ran_out = self._overflow = False
            self._buffers = BufferCopy(self._model)

    def note_example(self, example: Example) -> None:
        self._examples.append(example)

    def check_loss(self, loss: float | torch.Tensor, model_out: Output, review: Review) -> None:
        if type(loss) is float and math.isfinite(loss):
            self._show_loss(loss)
        elif not self._readback.is_async:
            evidence = {'model_out': model_out, 'review': review}
            self._judge_loss(float(loss), self._examples[-1:], evidence)
        elif self.drops_bad_updates:  # it is read together with the norm
            self._unread.append((torch.as_tensor(loss).clone(), self._examples[-1:]))
        else:
            self._check_later('loss', loss, self._examples[-1:])

    def _judge_loss(self, loss: float, examples: list[Example], evidence: Review) -> None:
        if math.isfinite(loss):
            self._show_loss(loss)
        elif self._skipped_in_a_row < self._limit:
            self._bad_loss = True
        else:
            self._fail(Fault(f'loss ({loss})', examples, evidence=evidence))

    def check_norm(
        self, norm: torch.Tensor, summary: Summary, wrappers: Iterable[Optimizer]
    ) -> None:
        if self._readback.is_async:
            self._check_later('grad_norm', norm, self._examples)
            # Until the host finds out, fused optimizers stand still and keep the guilty weights.
            spoiled = torch.as_tensor(norm).isfinite().logical_not().float()
            self._halted = spoiled if self._halted is None else self._halted.maximum(spoiled)
            for optimizer in (wrapper.optimizer for wrapper in wrappers):
                fusing.halt(optimizer, self._halted)
                if optimizer not in self._halted_optimizers:
                    self._halted_optimizers.append(optimizer)
        elif not math.isfinite(norm):
            self._fail_on_gradients(float(norm), summary)

    def _check_later(self, name: str, value: float | torch.Tensor, examples: list[Example]) -> None:
        def receive(number: float, iteration: int = self._iteration) -> None:
            if not math.isfinite(number):
                self._fail(Fault(f'{name} ({number})', examples, iteration))
            if name == 'loss':
                self._show_loss(number)

        self._readback.put(value, receive)

    def admits(self, gradients: list[torch.Tensor]) -> bool:
        """Decide, with all ranks, whether to step. Fails once too many updates are dropped."""
        assert self._buffers is not None
        unread, self._unread = self._unread, []
        norm, spoiled, *losses = _tensors.read(
            [_tensors.total_norm(gradients), self._buffers.any_spoiled(), *(x for x, _ in unread)]
        )
        for loss, (_, examples) in zip(losses, unread, strict=True):
            self._judge_loss(loss, examples, {})
        spoiled, bad_norm, ran_out = _ranks.maxima(
            spoiled or self._bad_loss or self._ran_out, not math.isfinite(norm), self._ran_out
        )
        if not (spoiled or bad_norm):
            return True
        if ran_out and not self.dropped:
            _console.say(f'Iteration {self._iteration}: out of memory, so the update is dropped.')
        if not spoiled and self._precision.scales and self._precision.scale > _SMALLEST_SCALE:
            self._overflow = True
        elif self._skipped_in_a_row >= self._limit:
            if bad_norm:
                self._fail_on_gradients(norm, {})
            else:
                self._fail(Fault('state of the buffers', self._examples))
        self.dropped = True
        return False

    def note_out_of_memory(self) -> bool:
        """Return whether this update may be dropped for it, which it then will be."""
        self._ran_out = self._skipped_in_a_row < self._limit
        return self._ran_out

    def note_empty_update(self) -> None:
        """No example counts, so the update is neither made nor held against the run."""
        self.dropped, self._buffers = True, None

    def end_update(self) -> None:
        self._examples = []
        if self._buffers is None:
            return
        unread, self._unread = self._unread, []  # a manual step gives its loss after its step
        for loss, examples in () if self.dropped and self._limit else unread:
            self._check_later('loss', loss, examples)
        if self.dropped:
            self.skipped += 1
            self._skipped_in_a_row += not self._overflow
            self._buffers.restore()
        else:
            self._skipped_in_a_row = 0
        self._buffers = None
        if self._precision.scales:
            self._precision.adapt(self._overflow)

    def _fail_on_gradients(self, norm: float, summary: Summary) -> None:
        grad = {name: parameter.grad for name, parameter in self._model.named_parameters()}
        evidence = {'grad': grad, 'optimizer_summary': summary}
        self._fail(Fault(f'grad_norm ({norm})', self._examples, evidence=evidence))
