"""A batch that runs out of memory is split, or its update is dropped, or the error is explained."""

from __future__ import annotations

import dataclasses
import gc
import traceback
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import torch

from padertrainer import _console, _random, _tensors, _torch
from padertrainer._checks import listed
from padertrainer._nested import leaves
from padertrainer._types import Checkpoint, Device, Example, Results, UserModel
from padertrainer.train.faults import dropped
from padertrainer.train.faults.buffers import BufferCopy

if TYPE_CHECKING:
    from padertrainer.train.distributed.ranks import Step
    from padertrainer.train.stages import Stage
    from padertrainer.train.trainer import Trainer
    from padertrainer.train.update import Update

#: How often a part may be split again. The limit ends the splitting if `split_example` does not
#: make the parts smaller.
_MOST_SPLITS = 20
_SPLITTING = "define split_example(example) -> list in the model and pass accumulation='mean'"
_IN_LOCKSTEP = (
    "It can be neither split nor dropped, because the other ranks wait for it in the model's "
    "collectives, or in those of parallel='fsdp'. Make it smaller."
)


@dataclasses.dataclass
class _Part:
    example: Example
    depth: int = 0
    #: Whether hooks and summaries have seen the review of this part, or of a larger one that
    #: contains it.
    is_reported: bool = False


def memory_for(update: Update) -> Memory:
    splits = _can_split(update.trainer.model, update.trainer.accumulation)
    if splits and update.ranks.needs_lockstep:
        _console.say("With parallel='fsdp', split_example is not used.")
    return (_Splitting if splits and not update.ranks.needs_lockstep else Memory)(update)


class Memory:
    """Calls `Update.learn`. If memory runs out, it has the update dropped, or says what to do."""

    def __init__(self, update: Update) -> None:
        self._update, self._trainer = update, update.trainer
        #: Whether hooks and summaries have seen the review of what is being computed.
        self.is_reported = False
        self.release()

    def learn(self, example: Example, is_last: bool) -> None:
        if error := self._attempt(_Part(example), is_last):
            self._give_up(error, example)

    def begin_backward(self) -> None:
        self._has_begun_backward = True

    def release(self) -> None:
        """Called after each update."""

    def _attempt(self, part: _Part, is_last: bool) -> Exception | None:
        """Learn from `part`. Return the error if memory has run out."""
        self.is_reported, self._has_begun_backward = part.is_reported, False
        try:
            self._update.learn(part.example, is_last)
        except Exception as error:
            # Once the gradients are averaged, the other ranks have gone on with them.
            if not _torch.is_out_of_memory(error) or self._update.ranks.has_reduced:
                raise
            _free_tensors(error)
            return error
        finally:
            part.is_reported = self.is_reported
        return None

    def _give_up(self, error: Exception, example: Example) -> None:
        """Have the update dropped, or raise."""
        trainer, update, ranks = self._trainer, self._update, self._update.ranks
        # Without one step at the end, the other ranks may be waiting in `apply_gradients`.
        may_drop = update.learns_from_review or not ranks.has_peers
        if ranks.needs_lockstep:
            remedy = _IN_LOCKSTEP
        elif may_drop and update.guard.drop_for_lack_of_memory():
            update.counts['out_of_memory'] += 1
            return trainer.model.zero_grad()
        elif update.learns_from_review:
            remedy = _remedy(isinstance(self, _Splitting), trainer.max_skipped_updates)
        else:
            remedy = 'Make it smaller. In one process, max_skipped_updates drops such updates.'
        raise _explained(error, example, remedy) from error


class _Splitting(Memory):
    """Goes on with the parts of a batch, as if it had been split from the start.

    A failed forward pass leaves the gradients as they were. A failed backward pass spoils them,
    so the parts that were done are computed once more. From then on the update keeps a copy of its
    gradients on the host, and so no part is computed more than twice.
    """

    def release(self) -> None:
        #: The finished parts, each with the random state and the buffers that it started from.
        self._done: list[tuple[_Part, Checkpoint]] = []
        self._first_buffers: BufferCopy | None = None
        self._gradients: dict[torch.Tensor, torch.Tensor] | None = None

    def learn(self, example: Example, is_last: bool) -> None:
        update, model = self._update, self._trainer.model
        waiting = [_Part(example)]
        while waiting:
            part = waiting.pop(0)
            random, buffers, counts = _random.get_state(), BufferCopy(model), update.counts.copy()
            self._first_buffers = self._first_buffers or buffers
            error = self._attempt(part, is_last and not waiting)
            if error is None:
                self._done.append((part, random))
                if self._gradients is not None:
                    self._gradients = _gradients_on_host(model)
                continue
            parts = [] if update.ranks.needs_lockstep else _split(model, part)
            if not parts or (self._has_begun_backward and not self._repair_gradients()):
                return self._give_up(error, part.example)
            _random.set_state(random)
            buffers.restore()
            update.counts = counts
            update.counts['split_examples'] += part.depth == 0
            waiting[:0] = parts

    def _repair_gradients(self) -> bool:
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
            if self._attempt(part, False) is not None:
                return False
        self._gradients = _gradients_on_host(model)
        return True


def _gradients_on_host(model: torch.nn.Module) -> dict[torch.Tensor, torch.Tensor]:
    return {p: _tensors.host_copy(p.grad) for p in model.parameters() if p.grad is not None}


def split_in_evaluation(
    trainer: Trainer, stage: Stage, inner: Step
) -> Callable[[UserModel, Example, Device], Iterable[Results]]:
    """Return a function that gives the results of `inner` for a batch, or for each of its parts."""
    may_split = stage.name != 'predict'
    splits = may_split and _can_split(trainer.model, trainer.accumulation)

    def evaluate(
        model: UserModel, example: Example, device: Device, depth: int = 0
    ) -> Iterable[Results]:
        try:
            return (inner(model, example, device),)
        except Exception as error:
            if not _torch.is_out_of_memory(error):
                raise
            _free_tensors(error)
            if stage.ranks.needs_lockstep:
                raise _explained(error, example, _IN_LOCKSTEP) from error
            parts = _split(trainer.model, _Part(example, depth)) if splits else []
            if not parts:
                remedy = 'Make it smaller: predict splits no batch.'
                remedy = _remedy(splits, None) if may_split else remedy
                raise _explained(error, example, remedy) from error
        again = torch.no_grad()(evaluate)  # the parts are computed later, one at a time
        return (x for part in parts for x in again(model, part.example, device, part.depth))

    return evaluate


def _free_tensors(error: BaseException) -> None:
    """Free the tensors that the frames of `error` hold. Its traceback can still be printed."""
    cause: BaseException | None = error
    while cause is not None:
        traceback.clear_frames(cause.__traceback__)
        cause = cause.__context__
    if torch.cuda.is_initialized():
        gc.collect()  # the user's code may hold them in cycles
        torch.cuda.empty_cache()


def _can_split(model: UserModel, accumulation: str) -> bool:
    return hasattr(model, 'split_example') and accumulation == 'mean'


def _split(model: UserModel, part: _Part) -> list[_Part]:
    """Return the parts of `part`; none if it cannot be split any further."""
    parts = model.split_example(part.example) if part.depth < _MOST_SPLITS else []
    if not isinstance(parts, list):
        raise TypeError(
            f'split_example returned a {type(parts).__name__}. Return a list of batches, '
            'or [example] if it cannot be split.'
        )
    return [_Part(x, part.depth + 1, part.is_reported) for x in parts] if len(parts) > 1 else []


def _explained(error: Exception, example: Example, remedy: str) -> Exception:
    found = [(path, x) for path, x in leaves(example, 'example') if getattr(x, 'ndim', 0)]
    shapes = listed((f'{path} {tuple(x.shape)}' for path, x in found), 8) or 'no arrays'
    kind = MemoryError if isinstance(error, MemoryError) else torch.OutOfMemoryError
    return kind(f'{error}\nThe batch holds {shapes}. {remedy}')


def _remedy(has_split: bool, limit: int | None) -> str:
    """Return the advice for running out of memory.

    `limit` is `max_skipped_updates`, or None in an evaluation.
    """
    splitting = f'To have it split, {_SPLITTING}.'
    if has_split:
        splitting = 'split_example cannot split it any further.'
    if limit is None:
        return splitting
    if limit:
        return f'{splitting} {dropped.limit_reached(limit)}'
    return f'{splitting} To drop such updates, pass max_skipped_updates to the Trainer.'
