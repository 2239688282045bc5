"""One update: from the examples of a window to changed weights."""

import contextlib
from collections.abc import Iterator, Mapping
from time import perf_counter
from typing import Protocol

import torch

from padertrainer import _ranks, _tensors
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
from padertrainer.train.compute.timer import ContextTimerDict
from padertrainer.train.engine.feed import Feed
from padertrainer.train.engine.requests import Requests
from padertrainer.train.engine.scope import Scope
from padertrainer.train.faults.error_state import Dumpable
from padertrainer.train.faults.guard import Guard
from padertrainer.train.faults.statistics import RunningStatistics
from padertrainer.train.faults.stopping import StopTraining, is_stop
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


class Update:
    """Calls the trainer's steps and the events between them, and weights the examples.

    StopTraining from the forward pass gives that example back to the feed, and the examples
    before it make a short update. If there are none, it is raised again with nothing changed.
    """

    def __init__(
        self,
        steps: Steps,
        scope: Scope,
        precision: Precision,
        guard: Guard,
        feed: Feed,
        requests: Requests,
    ) -> None:
        self._steps, self._scope, self._precision = steps, scope, precision
        self._events, self._parallel = scope.events, scope.parallel
        self._guard, self._feed, self._requests = guard, feed, requests
        self._takes_mean = steps.accumulation == 'mean'
        step, device = precision.wrap(steps.train_step, steps.device), steps.device
        self._forward = self._parallel.training(lambda model, x: step(model, x, device))
        self._backward = steps.backward
        self._statistics = RunningStatistics(steps.model) or None
        self._must_announce_zero_grad = False
        self.note_optimizers()
        #: What the current example's gradient is multiplied by, and the sum is divided by.
        self.weight: float | torch.Tensor = 1.0
        self.divisor: float | torch.Tensor = 1.0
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
        try:
            total_weight = self._accumulate(window)
            if total_weight is not None:
                with self._steps.train_timer['time_per_optimize']:
                    if self._takes_mean:
                        self.divisor = self._parallel.mean(total_weight)
                    self._parallel.reduce_gradients()
                    self._optimize(self._steps.optimizer)
        except Exception as error:  # from an override of `backward` or of the optimizer's steps
            self._absorb_stop(error)
            self._steps.model.zero_grad()
            total_weight = 0.0
        if total_weight is None:
            raise StopTraining
        for parameter in self._untrained:
            parameter.grad = None
        self._guard.end_update()
        self._parallel.share_buffers()

    def _accumulate(self, window: Window) -> float | torch.Tensor | None:
        """Add up the gradients. Return the examples' weight; None if not one was complete."""
        events, statistics = self._events, self._statistics
        total_weight: float | torch.Tensor | None = None
        for index, example, is_last in self._parallel.mark_last(window):
            self._begin_example(index, example)
            try:
                loss, example, output, review = self._forward(example, is_last)
            except Exception as error:
                self._absorb_stop(error)
                self._give_back(example)
                break
            if statistics is not None:
                statistics.forget()
            self._report(loss, example, output, review)
            if self._takes_mean:
                self.weight = review.get('weight', 1.0)
            total_weight = self.weight if total_weight is None else total_weight + self.weight
            del output, review
            self.backward(loss)
            del loss
            events.on_train_batch_end(example)
        return total_weight

    def _begin_example(self, index: int, example: Example) -> None:
        self._scope.example_index = index
        self._guard.note_example(example)
        self._events.on_train_batch_start(example)
        if self._statistics is not None:
            self._statistics.remember()

    def _absorb_stop(self, error: Exception) -> None:
        """Other ranks are waiting within this update, so there a StopTraining is an error too."""
        if not is_stop(error) or _ranks.world_size() > 1:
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
        if not getattr(loss, 'requires_grad', False):
            raise ValueError(
                f'The loss {loss!r} has no graph, so no parameter can learn from it. '
                'Look for detach(), item(), NumPy or no_grad() on its way.'
            )
        self._events.on_before_backward(loss)
        start = perf_counter()
        if self._takes_mean or self._precision.scales:
            # On the gradient, so that hooks and an overridden `backward` see the true loss.
            factor = self.weight * self._precision.scale
            loss = loss.clone() if loss.is_leaf else loss
            with loss.register_hook(lambda gradient: gradient * factor):
                self._backward(loss)
        else:
            self._backward(loss)
        self._parallel.after_backward()
        self._steps.train_timer.timings['time_per_backward'].append(perf_counter() - start)
        self._events.on_after_backward()

    def _optimize(self, optimizer: UserOptimizer) -> None:
        guard = self._guard
        admitted = True
        if self._takes_mean or guard.drops_bad_updates:
            wrappers = by_name(optimizer).values()
            unique = {p: None for wrapper in wrappers for p in parameters_of(wrapper)}
            gradients = _tensors.gradients(unique)
            if self._takes_mean or self._precision.scales:
                _tensors.scale_(gradients, 1 / (self.divisor * self._precision.scale))
            admitted = not guard.drops_bad_updates or guard.admits(gradients)
        if admitted:
            self._events.on_before_optimizer_step()
            self._must_announce_zero_grad = True
            summary = self._step()
            self._must_announce_zero_grad = False
        else:
            for wrapper in by_name(optimizer).values():
                wrapper.zero_grad()
            summary = {'scalars': {}, 'histograms': {}}
        self._events.post_optimize(summary)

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
