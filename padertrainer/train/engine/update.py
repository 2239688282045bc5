"""One update: from the examples of a window to changed weights."""

import contextlib
from collections.abc import Iterator, Mapping
from time import perf_counter
from typing import Protocol

import torch

from padertrainer import _ranks, _tensors, _torch
from padertrainer._types import (
    Device,
    Example,
    Output,
    Review,
    Summary,
    UserModel,
    UserOptimizer,
    UserValue,
)
from padertrainer.train.compute.parallel import Results, Window
from padertrainer.train.compute.precision import Precision
from padertrainer.train.compute.review import is_skipped
from padertrainer.train.compute.timer import ContextTimerDict
from padertrainer.train.distributed.agreement import Agreement
from padertrainer.train.engine.requests import Requests
from padertrainer.train.engine.scope import Scope
from padertrainer.train.engine.weights import Weights
from padertrainer.train.faults import memory
from padertrainer.train.faults.error_state import Dumpable
from padertrainer.train.faults.guard import Guard
from padertrainer.train.faults.statistics import RunningStatistics
from padertrainer.train.faults.stopping import StopTraining, is_stop
from padertrainer.train.inputs.train_data import TrainData
from padertrainer.train.optimizer import by_name, parameters_of


class Steps(Dumpable, Protocol):
    """The part of a trainer that an update uses: its options, and the methods to override."""

    loss_weights: dict[str, float] | None
    accumulation: str
    max_skipped_updates: int
    train_timer: ContextTimerDict
    progress_metrics: dict[str, UserValue]

    @property
    def optimizer(self) -> UserOptimizer: ...

    @property
    def device(self) -> Device: ...

    def train_step(self, model: UserModel, example: Example, device: Device) -> Results: ...

    def backward(self, loss: torch.Tensor) -> None: ...

    def clip_grad(self, summary: Summary) -> Summary: ...

    def optimizer_step(self) -> Summary: ...


class _Stopped(Exception):
    """The forward pass has raised StopTraining."""


class Update:
    """Calls the trainer's steps and the events between them.

    StopTraining from the forward pass gives that example back to the feed, and the examples
    before it make a short update. If there are none, it is raised again with nothing changed.
    """

    def __init__(
        self,
        steps: Steps,
        scope: Scope,
        precision: Precision,
        guard: Guard,
        feed: TrainData,
        requests: Requests,
        agreement: Agreement,
    ) -> None:
        self._steps, self._scope, self._precision = steps, scope, precision
        self._events, self._parallel = scope.events, scope.parallel
        self._guard, self._feed, self._requests = guard, feed, requests
        self._agreement, self._has_peers = agreement, _ranks.world_size() > 1
        self.weights = Weights(steps.accumulation == 'mean', steps.device, scope, agreement)
        step, device = precision.wrap(steps.train_step, steps.device), steps.device
        self._forward = self._parallel.training(lambda model, x: step(model, x, device))
        self._backward = steps.backward
        is_overridden = not getattr(self._backward, '__module__', '').startswith('padertrainer.')
        self._exchanges_in_override = (
            is_overridden and self._has_peers and self._parallel.may_leave_alone
        )
        self._statistics = RunningStatistics(steps.model) or None
        self._must_announce_zero_grad = False
        self.note_optimizers()
        #: While an overridable step runs under `apply_gradients(name)`, the optimizer it sees.
        self.narrowed_optimizer: UserOptimizer = None
        #: Whether `trainer.backward` is now to be taken for a call of `self.backward`.
        self.routes_backward = False

    def note_optimizers(self) -> None:
        """Find the parameters whose gradients no optimizer drops. A rollback can change them."""
        steps = self._steps
        trained = {p for one in by_name(steps.optimizer).values() for p in parameters_of(one)}
        self._untrained = [p for p in steps.model.parameters() if p not in trained]

    def __call__(self, window: Window, iteration: int) -> None:
        self._guard.begin_update(iteration)
        self.weights.reset()
        is_made = True
        try:
            is_made = self._accumulate(window) or self._has_peers
            if is_made:
                with self._steps.train_timer['time_per_optimize']:
                    self._conclude(iteration)
        except Exception as error:  # from an override of `backward` or of the optimizer's steps
            self._absorb_stop(error)
            self._steps.model.zero_grad()
        if not is_made:
            raise StopTraining
        for parameter in self._untrained:
            parameter.grad = None
        self._guard.end_update()
        self._parallel.share_buffers(not self._agreement.is_quiet)

    def _accumulate(self, window: Window) -> bool:
        """Add up the gradients. Return whether any example was complete."""
        any_is_complete = False
        for index, example, is_last in self._parallel.mark_last(window):
            self._begin_example(index, example)
            try:
                self._learn_from(example, is_last)
            except _Stopped:
                self._give_back(example)
                break
            any_is_complete = True
            self._events.on_train_batch_end(example)
        return any_is_complete

    def _learn_from(self, example: Example, is_last: bool) -> None:
        if (error := self._attempt(memory.Part(example), is_last)) is not None:
            self._give_up(error, example, has_split=False)

    def _attempt(self, part: memory.Part, is_last: bool) -> Exception | None:
        """Add the gradient of `part`. Return the error if memory runs out, with all of it freed."""
        if self._statistics is not None:
            self._statistics.remember()
        self._scope.is_repeating = part.is_reported
        try:
            loss, example, output, review = self._forward(part.example, is_last)
        except torch.OutOfMemoryError as error:
            memory.release(error)
            return error
        except Exception as error:
            self._absorb_stop(error)
            raise _Stopped from None
        finally:
            self._scope.is_repeating = False
        was_reported, part.is_reported = part.is_reported, True
        if is_skipped(review):
            self._leave_out(loss, was_reported)
            return None
        if self._statistics is not None:
            self._statistics.forget()
        self.weights.add(review.get('weight', 1.0))
        if not was_reported:
            self._report(loss, example, output, review)
        del example, output, review
        self._announce_backward(loss)
        try:
            if is_last and self._exchanges_in_override:
                self._exchange_after_backward_of(loss)
            else:
                self._parallel.expect_backward(is_last)
            self._compute_gradients(loss)
        except torch.OutOfMemoryError as error:
            if self.weights.is_exchanged:  # the other ranks have gone on
                raise
            del loss
            self._parallel.expect_backward(False)
            memory.release(error)
            return error
        if is_last and self._has_peers and not self.weights.is_exchanged:
            self.weights.exchange(after_backward=True)
        self._events.on_after_backward()
        return None

    def _exchange_after_backward_of(self, loss: torch.Tensor) -> None:
        """What an override of `backward` does after `loss.backward()`, it does to the mean."""
        parameters = list(self._steps.model.parameters())

        def stamps() -> list[tuple[int, int]]:
            return [(id(x), _torch.version(x)) for x in _tensors.gradients(parameters)]

        def exchange() -> None:
            if not self.weights.is_exchanged and stamps() != before:  # not after `autograd.grad`
                self.weights.exchange(after_backward=True)

        before = stamps()
        loss.register_hook(lambda _: _torch.call_after_backward(exchange))

    def _leave_out(self, loss: UserValue, was_reported: bool) -> None:
        self.weights.tally.skipped += not was_reported
        if self._statistics is not None:
            self._statistics.restore()
        self._parallel.leave_out(loss)

    def _give_up(self, error: Exception, example: Example, has_split: bool) -> None:
        """Have the update dropped for want of memory, or raise."""
        if not self._parallel.may_leave_alone:
            remedy = "With parallel='fsdp' it can be neither split nor dropped. Make it smaller."
        elif self._guard.note_out_of_memory():
            self.weights.add(1)  # the update is dropped, not empty
            return self._steps.model.zero_grad()
        else:
            remedy = memory.remedy(has_split, self._steps.max_skipped_updates)
        raise memory.explained(error, example, remedy) from error

    def _conclude(self, iteration: int) -> None:
        weights = self.weights
        if not weights.is_exchanged and weights.exchange(after_backward=False):
            self._events.on_after_backward()  # as on the other ranks: it may change the mean
        if weights.conclude(iteration):
            self._optimize(self._steps.optimizer)
        else:
            self._guard.note_empty_update()
            self._stand_still(self._steps.optimizer)

    def _begin_example(self, index: int, example: Example) -> None:
        self._scope.example_index = index
        self._guard.note_example(example)
        self._events.on_train_batch_start(example)

    def _absorb_stop(self, error: Exception) -> None:
        """Other ranks are waiting within this update, so there a StopTraining is an error too."""
        if not is_stop(error) or self._has_peers:
            raise error
        self._requests.stop = True

    def _give_back(self, example: Example) -> None:
        self._feed.put_back(example)
        if self._statistics is not None:
            self._statistics.restore()

    def _report(self, loss: UserValue, example: Example, output: Output, review: Review) -> None:
        if loss is not None:
            self._guard.check_loss(review.get('scalars', review).get('loss', loss), output, review)
        if 'progress' in review:
            self._show(review['progress'])
        self._events.post_step(example, output, review)

    def _show(self, metrics: Mapping[str, UserValue]) -> None:
        self._scope.readback.put(dict(metrics), self._steps.progress_metrics.update)

    def backward(self, loss: torch.Tensor) -> None:
        self._announce_backward(loss)
        self._parallel.note_manual_backward()
        self._compute_gradients(loss)
        self._events.on_after_backward()

    def _announce_backward(self, loss: torch.Tensor) -> None:
        if not getattr(loss, 'requires_grad', False):
            raise ValueError(
                f'The loss {loss!r} has no graph, so no parameter can learn from it. '
                'Look for detach(), item(), NumPy or no_grad() on its way.'
            )
        self._events.on_before_backward(loss)

    def _compute_gradients(self, loss: torch.Tensor) -> None:
        start = perf_counter()
        if self.weights.takes_mean or self._precision.scales or self.weights.tally.has_late_weights:
            # On the gradient, so that hooks and an overridden `backward` see the true loss.
            factor = self.weights.factor * self._precision.scale
            loss = loss.clone() if loss.is_leaf else loss
            with loss.register_hook(lambda gradient: gradient * factor):
                self._backward(loss)
        else:
            self._backward(loss)
        self._parallel.after_backward()
        self._steps.train_timer.timings['time_per_backward'].append(perf_counter() - start)

    def _optimize(self, optimizer: UserOptimizer) -> None:
        guard = self._guard
        admitted = True
        if self.weights.takes_mean or guard.drops_bad_updates:
            wrappers = by_name(optimizer).values()
            unique = {p: None for wrapper in wrappers for p in parameters_of(wrapper)}
            gradients = _tensors.gradients(unique)
            if self.weights.takes_mean or self._precision.scales:
                _tensors.scale_(gradients, 1 / (self.weights.divisor * self._precision.scale))
            admitted = not guard.drops_bad_updates or guard.admits(gradients)
        if admitted:
            self._events.on_before_optimizer_step()
            self._must_announce_zero_grad = True
            summary = self._step()
            self._must_announce_zero_grad = False
            self._events.post_optimize(summary)
        else:
            self._stand_still(optimizer)

    def _stand_still(self, optimizer: UserOptimizer) -> None:
        for wrapper in by_name(optimizer).values():
            wrapper.zero_grad()
        self._events.post_optimize({'scalars': {}, 'histograms': {}})

    def _step(self) -> Summary:
        return self._steps.optimizer_step()

    def announce_zero_grad(self) -> None:
        """Fire the event once per step, from whichever Trainer method gets there first."""
        if self._must_announce_zero_grad:
            self._must_announce_zero_grad = False
            narrowed, self.narrowed_optimizer = self.narrowed_optimizer, None
            self._events.on_before_zero_grad()
            self.narrowed_optimizer = narrowed

    @property
    def applied_optimizer(self) -> UserOptimizer:
        return self._steps.optimizer

    @contextlib.contextmanager
    def all_optimizers(self) -> Iterator[None]:
        narrowed, self.narrowed_optimizer = self.narrowed_optimizer, None
        try:
            yield
        finally:
            self.narrowed_optimizer = narrowed
