"""A batch that runs out of memory is split, or its update is dropped, or the error is explained."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING

import torch

from padertrainer import _console, _random, _torch
from padertrainer._types import (
    Batches,
    Checkpoint,
    Device,
    Example,
    Output,
    Results,
    Review,
    UserModel,
    UserValue,
)
from padertrainer.train.core.run import Run
from padertrainer.train.core.stages import Stage
from padertrainer.train.core.strategy import Step
from padertrainer.train.faults import memory
from padertrainer.train.faults.buffers import BufferCopy
from padertrainer.train.wrappers.non_finite import NonFiniteGuard

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer

Learn = Callable[[Example, bool], None]
_IN_LOCKSTEP = (
    "It can be neither split nor dropped, because the other ranks wait for it in the model's "
    "collectives, or in those of parallel='fsdp'. Make it smaller."
)


def handle_lack_of_memory(trainer: Trainer, run: Run, guard: NonFiniteGuard) -> None:
    run.update.add_count('split_examples')
    run.progress.add_total('split_examples', 'an example has run out of memory and is split')
    splits = memory.can_split(trainer.model, trainer.accumulation)
    if splits and run.strategy.needs_lockstep:
        _console.say("With parallel='fsdp', split_example is not used.")
    (_Splitting if splits and not run.strategy.needs_lockstep else _Dropping)(trainer, run, guard)


class _Dropping:
    has_split = False

    def __init__(self, trainer: Trainer, run: Run, guard: NonFiniteGuard) -> None:
        self._trainer, self._run, self._update, self._guard = trainer, run, run.update, guard
        run.update.learn = partial(self._learn, run.update.learn)

    def _learn(self, inner: Learn, example: Example, reduces: bool) -> None:
        try:
            inner(example, reduces)
        except Exception as error:
            if not _torch.is_out_of_memory(error):
                raise
            self._release(error)
            self._give_up(error, example)

    def _release(self, error: Exception) -> None:
        if self._run.strategy.has_reduced:  # the other ranks have gone on with these gradients
            raise error
        memory.release(error)

    def _give_up(self, error: Exception, example: Example) -> None:
        """Have the update dropped, or raise."""
        trainer, strategy = self._trainer, self._run.strategy
        is_manual = hasattr(trainer.model, 'manual_step')
        if strategy.needs_lockstep:
            remedy = _IN_LOCKSTEP
        # In a manual step the other ranks would be waiting in `apply_gradients`.
        elif not (is_manual and strategy.has_peers) and self._guard.drop_for_lack_of_memory():
            self._update.counts['batches'] += 1  # so that the update is dropped, and not empty
            self._update.counts['weight'] += 1
            return trainer.model.zero_grad()
        elif is_manual:
            remedy = 'Make it smaller. In one process, max_skipped_updates drops such updates.'
        else:
            remedy = memory.remedy(self.has_split, trainer.max_skipped_updates)
        raise memory.explained(error, example, remedy) from error


class _Splitting(_Dropping):
    """Goes on with the parts of a batch, as if it had been split from the start.

    A failed forward pass leaves the gradients as they were. A failed backward pass spoils them,
    so the parts that were done are computed once more. From then on the update keeps a copy of its
    gradients on the host, and so no part is computed more than twice.
    """

    has_split = True

    def __init__(self, trainer: Trainer, run: Run, guard: NonFiniteGuard) -> None:
        super().__init__(trainer, run, guard)
        self._forget()
        update = run.update
        update.accumulate = partial(self._accumulate, update.accumulate)
        update.forward = partial(self._forward, update.forward)
        update.report = partial(self._report, update.report)

    def _forget(self) -> None:
        self._part = memory.Part(None)
        self._has_begun_backward = False
        #: The finished parts, each with the random state and the buffers that it started from.
        self._done: list[tuple[memory.Part, Checkpoint]] = []
        self._first_buffers: BufferCopy | None = None
        self._gradients: dict[torch.Tensor, torch.Tensor] | None = None

    def _accumulate(self, inner: Callable[[Batches], None], batches: Batches) -> None:
        try:
            inner(batches)
        finally:
            self._forget()

    def _forward(
        self, inner: Callable[[Example, bool], Results | None], example: Example, reduces: bool
    ) -> Results | None:
        self._run.stage.is_repeating = self._part.is_reported
        try:
            results = inner(example, reduces)
        finally:
            self._run.stage.is_repeating = False
        self._part.is_reported |= results is None
        return results

    def _report(
        self,
        inner: Callable[[UserValue, Example, Output, Review], None],
        loss: UserValue,
        example: Example,
        output: Output,
        review: Review,
    ) -> None:
        was_reported, self._part.is_reported = self._part.is_reported, True
        if not was_reported:
            inner(loss, example, output, review)
        self._has_begun_backward = True

    def _attempt(self, inner: Learn, part: memory.Part, reduces: bool) -> Exception | None:
        self._part, self._has_begun_backward = part, False
        try:
            inner(part.example, reduces)
        except Exception as error:
            if not _torch.is_out_of_memory(error):
                raise
            self._release(error)
            return error
        return None

    def _learn(self, inner: Learn, example: Example, reduces: bool) -> None:
        update, model = self._update, self._trainer.model
        waiting = [memory.Part(example)]
        while waiting:
            part = waiting.pop(0)
            random, buffers, counts = _random.get_state(), BufferCopy(model), update.counts.copy()
            self._first_buffers = self._first_buffers or buffers
            error = self._attempt(inner, part, reduces and not waiting)
            if error is None:
                self._done.append((part, random))
                if self._gradients is not None:
                    self._gradients = _gradients_on_host(model)
                continue
            parts = [] if self._run.strategy.needs_lockstep else memory.split(model, part)
            if not parts or (self._has_begun_backward and not self._repair_gradients(inner)):
                return self._give_up(error, part.example)
            _random.set_state(random)
            buffers.restore()
            update.counts = counts
            update.counts['split_examples'] += part.depth == 0
            waiting[:0] = parts

    def _repair_gradients(self, inner: Learn) -> bool:
        """Bring back the gradients of the finished parts. Return False if memory runs out again."""
        model = self._trainer.model
        model.zero_grad()
        if self._gradients is not None:
            for parameter, gradient in self._gradients.items():
                parameter.grad = gradient.to(parameter.device, copy=True)
            return True
        assert self._first_buffers is not None
        self._first_buffers.restore()
        for part, random in self._done:
            _random.set_state(random)
            if self._attempt(inner, part, False) is not None:
                return False
        self._gradients = _gradients_on_host(model)
        return True


def _gradients_on_host(model: torch.nn.Module) -> dict[torch.Tensor, torch.Tensor]:
    return {p: p.grad.to('cpu', copy=True) for p in model.parameters() if p.grad is not None}


def split_in_evaluation(
    trainer: Trainer, stage: Stage, inner: Step
) -> Callable[[UserModel, Example, Device], Iterable[Results]]:
    """Return a function that gives the results of `inner` for a batch, or for each of its parts."""
    may_split = stage.name != 'predict'
    splits = may_split and memory.can_split(trainer.model, trainer.accumulation)

    def evaluate(
        model: UserModel, example: Example, device: Device, depth: int = 0
    ) -> Iterable[Results]:
        try:
            return (inner(model, example, device),)
        except Exception as error:
            if not _torch.is_out_of_memory(error):
                raise
            memory.release(error)
            if stage.strategy.needs_lockstep:
                raise memory.explained(error, example, _IN_LOCKSTEP) from error
            parts = memory.split(trainer.model, memory.Part(example, depth)) if splits else []
            if not parts:
                remedy = 'Make it smaller: predict splits no example.'
                remedy = memory.remedy(splits, None) if may_split else remedy
                raise memory.explained(error, example, remedy) from error
        again = torch.no_grad()(evaluate)  # the parts are computed later, one at a time
        return (x for part in parts for x in again(model, part.example, device, part.depth))

    return evaluate
