"""One update: from the examples of a window to changed weights."""

import contextlib
import copy
import warnings
from collections.abc import Callable, Iterable, Iterator
from time import perf_counter
from typing import Any

from padertrainer import _tensors
from padertrainer._checks import one_of
from padertrainer.train.compute.review import split_review
from padertrainer.train.faults.error_state import reraise
from padertrainer.train.faults.guard import Guard, NotFinite
from padertrainer.train.optimizer import by_name, parameters_of


class Update:
    def __init__(self, trainer: Any, guard: Guard) -> None:
        self._trainer = trainer
        self._events = trainer._events
        self._precision = trainer._precision
        self._parallel = trainer._parallel
        self._guard = guard
        self._means = trainer.accumulation == 'mean'
        self._forward = self._parallel.training(
            self._precision.wrap(trainer.train_step, trainer.device)
        )
        self._backward = trainer.backward
        self._zero_grad_is_news = False
        trained = {p for one in by_name(trainer.optimizer).values() for p in parameters_of(one)}
        self._untrained = [p for p in trainer.model.parameters() if p not in trained]
        #: What the current example's gradient is multiplied by, and the sum is divided by.
        self.weight: Any = 1.0
        self.divisor: Any = 1.0

    def __call__(self, window: Iterable[tuple[int, Any]]) -> None:
        trainer, events, guard = self._trainer, self._events, self._guard
        guard.begin_update()
        total_weight = 0.0
        for index, example, is_last in self._parallel.mark_last(window):
            trainer.example_index = index
            guard.examples.append(example)
            events.on_train_batch_start(example)
            loss, example, output, review = self._forward(example, is_last)
            self._report(loss, example, output, review)
            if self._means:
                self.weight = review.get('weight', 1.0)
                total_weight = total_weight + self.weight
            del output, review
            self.backward(loss)
            del loss
            events.on_train_batch_end(example)
        with trainer.train_timer['time_per_optimize']:
            if self._means:
                self.divisor = self._parallel.mean(total_weight)
            self._parallel.reduce_gradients()
            self._optimize(trainer.optimizer_step, trainer.optimizer)
        for parameter in self._untrained:
            parameter.grad = None
        guard.end_update()
        self._parallel.share_buffers()

    def _report(self, loss: Any, example: Any, output: Any, review: Any) -> None:
        if loss is not None:
            self._guard.check_loss(review.get('scalars', review).get('loss', loss), output, review)
        if 'progress' in review:
            self._trainer._show(review['progress'])
        self._events.post_step(example, output, review)

    def backward(self, loss: Any) -> None:
        if not getattr(loss, 'requires_grad', False):
            raise ValueError(
                f'The loss {loss!r} has no graph, so no parameter can learn from it. '
                'Look for detach(), item(), NumPy or no_grad() on its way.'
            )
        self._events.on_before_backward(loss)
        start = perf_counter()
        if self._means or self._precision.scales:
            # On the gradient, so that hooks and an overridden `backward` see the true loss.
            factor = self.weight * self._precision.scale
            loss = loss.clone() if loss.is_leaf else loss
            with loss.register_hook(lambda gradient: gradient * factor):
                self._backward(loss)
        else:
            self._backward(loss)
        self._parallel.after_backward()
        self._trainer.train_timer.timings['time_per_backward'].append(perf_counter() - start)
        self._events.on_after_backward()

    def _optimize(self, step: Callable[[], Any], optimizer: Any) -> None:
        guard = self._guard
        admitted = True
        if self._means or guard.screens:
            wrappers = by_name(optimizer).values()
            unique = {p: None for wrapper in wrappers for p in parameters_of(wrapper)}
            gradients = _tensors.gradients(unique)
            if self._means or self._precision.scales:
                _tensors.scale_(gradients, 1 / (self.divisor * self._precision.scale))
            admitted = not guard.screens or guard.admits(gradients)
        if admitted:
            self._events.on_before_optimizer_step()
            self._zero_grad_is_news = True
            summary = step()
            self._zero_grad_is_news = False
        else:
            for wrapper in by_name(optimizer).values():
                wrapper.zero_grad()
            summary = {'scalars': {}, 'histograms': {}}
        self._events.post_optimize(summary)

    def before_zero_grad(self) -> None:
        """Fire the event once per step, from whichever Trainer method gets there first."""
        if self._zero_grad_is_news:
            self._zero_grad_is_news = False
            self._events.on_before_zero_grad()


class ManualUpdate(Update):
    """The model's `manual_step` calls `trainer.backward` and `trainer.apply_gradients`."""

    def __init__(self, trainer: Any, guard: Guard) -> None:
        super().__init__(trainer, guard)
        self._forward = self._precision.wrap(self._manual_step, trainer.device, cache=False)
        self._applied = self._warned = False

    def _manual_step(self, example: Any) -> tuple[Any, Any, Any]:
        trainer = self._trainer
        known = {'example': example}
        try:
            example = known['example'] = trainer._example_to_device(
                trainer.model, example, trainer.device
            )
            review = known['review'] = trainer.model.manual_step(trainer, example)
            review = {} if review is None else review
            loss, review = split_review(review, trainer.loss_weights, trainer._reads_now, False)
        except NotFinite:
            raise
        except Exception as error:
            reraise(trainer, error, known)
        return loss, example, review

    @contextlib.contextmanager
    def _own_backward(self) -> Iterator[None]:
        """Route `trainer.backward` through here, so that an override gets events and scale."""

        def backward(loss: Any) -> None:
            with self._precision.suspended(self._trainer.device):
                self.backward(loss)

        self._trainer.backward = backward
        try:
            yield
        finally:
            del self._trainer.backward

    def __call__(self, window: Iterable[tuple[int, Any]]) -> None:
        trainer, guard = self._trainer, self._guard
        guard.begin_update()
        self._applied = False
        undo = self._undoing() if trainer.max_skipped_updates else None
        for index, example in window:
            trainer.example_index = index
            guard.examples.append(example)
            self._events.on_train_batch_start(example)
            with self._own_backward():
                loss, example, review = self._forward(example)
            self._report(loss, example, None, review)
            del loss, review
            self._events.on_train_batch_end(example)
        if not (self._applied or self._warned) and _tensors.gradients(trainer.model.parameters()):
            self._warned = True
            warnings.warn(
                'manual_step computed gradients but applied none, and they are dropped after '
                'each iteration. To accumulate over examples, set virtual_minibatch_size.',
                stacklevel=2,
            )
        trainer.model.zero_grad()
        if undo is not None and (guard.dropped or not guard.admits([])):
            undo()
        guard.end_update()

    def _undoing(self) -> Callable[[], None]:
        """A manual step may have changed the weights by the time that its fault shows."""
        wrappers = list(by_name(self._trainer.optimizer).values())
        states = copy.deepcopy([wrapper.state_dict() for wrapper in wrappers])
        weights = [(p, p.detach().clone()) for wrapper in wrappers for p in parameters_of(wrapper)]

        def undo() -> None:
            for wrapper, state in zip(wrappers, states, strict=True):
                wrapper.load_state_dict(state)
            for parameter, values in weights:
                parameter.data.copy_(values)

        return undo

    def apply_gradients(self, name: str | None, closure: Callable[[], Any] | None) -> None:
        trainer = self._trainer
        chosen = trainer.optimizer
        if name is not None:
            chosen = {name: by_name(chosen)[one_of('name', name, by_name(chosen))]}
        self._applied = True
        # The Trainer's own methods, and their overrides, then see only the chosen optimizer.
        every, trainer.optimizer = trainer.optimizer, chosen
        try:
            if closure is not None:
                self._step_with_closure(closure)
            else:
                with self._precision.suspended(trainer.device):
                    self._optimize(trainer.optimizer_step, chosen)
        finally:
            trainer.optimizer = every

    def _step_with_closure(self, closure: Callable[[], Any]) -> None:
        trainer = self._trainer
        wrappers = list(by_name(trainer.optimizer).values())
        if len(wrappers) != 1 or self._guard.screens:
            raise ValueError(
                'A closure needs one optimizer, chosen by name, and works neither with '
                "precision='fp16' nor with max_skipped_updates."
            )
        summaries: list[Any] = []

        def evaluate() -> Any:
            wrappers[0].zero_grad()
            loss = closure()
            if not summaries:
                self._events.on_before_optimizer_step()
            summaries.append(trainer._with_rates(trainer.clip_grad({})))
            return loss

        wrappers[0].step(evaluate)
        self._events.on_before_zero_grad()
        wrappers[0].zero_grad()
        self._events.post_optimize(summaries[0])
