"""Updates of a model with `manual_step`, which calls `backward` and `apply_gradients` itself."""

import contextlib
import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch

from padertrainer import _ranks, _tensors
from padertrainer._checks import one_of
from padertrainer._types import Example, Review, Summary, UserOptimizer, UserValue
from padertrainer.data.batch import example_to_device
from padertrainer.train.compute.parallel import Window
from padertrainer.train.compute.review import split_review
from padertrainer.train.engine.update import Update
from padertrainer.train.faults import memory
from padertrainer.train.faults.error_state import reraise
from padertrainer.train.faults.guard import NotFinite
from padertrainer.train.faults.stopping import StopTraining
from padertrainer.train.optimizer import by_name, parameters_of, with_rates

T = TypeVar('T')


class ManualUpdate(Update):
    """StopTraining from `manual_step` gives the example back, unless it has changed weights."""

    _chosen: UserOptimizer = None  # during `apply_gradients`
    _applications = 0
    _has_warned = False

    def __call__(self, window: Window, iteration: int) -> None:
        steps, guard = self._steps, self._guard
        guard.begin_update(iteration)
        self._applications = completed = 0
        undo = self._undoing() if steps.max_skipped_updates else None
        step = self._precision.wrap(self._manual_step, steps.device, cache=False)
        for index, example in window:
            self._begin_example(index, example)
            if self._statistics is not None:
                self._statistics.remember()
            applications = self._applications
            try:
                loss, example, review = step(example)
            except torch.OutOfMemoryError as error:
                memory.release(error)
                # The other ranks would be waiting in `apply_gradients`.
                if self._has_peers or not guard.note_out_of_memory():
                    remedy = 'In one process, max_skipped_updates drops such updates.'
                    raise memory.explained(error, example, remedy) from error
                steps.model.zero_grad()
                completed += 1
                continue
            except Exception as error:
                self._absorb_stop(error)
                if self._applications == applications:
                    self._give_back(example)
                steps.model.zero_grad()
                break
            finally:
                if self._statistics is not None:
                    self._statistics.forget()
            completed += 1
            self._report(loss, example, None, review)
            del loss, review
            self._events.on_train_batch_end(example)
        if not (completed or self._applications):
            raise StopTraining
        self._drop_gradients()
        if undo is not None and (guard.dropped or not guard.admits([])):
            undo()
        guard.end_update()
        self.weights.tally.epoch_counts = True
        self._parallel.share_buffers()

    def _manual_step(self, example: Example) -> tuple[UserValue, Example, Review]:
        steps, model = self._steps, self._steps.model
        known = {'example': example}
        try:
            move = getattr(model, 'example_to_device', example_to_device)
            example = known['example'] = move(example, steps.device)
            with self._routing(True):
                review = known['review'] = model.manual_step(steps, example)
            reads = not self._scope.readback.is_async
            review = {} if review is None else review
            loss, review = split_review(review, steps.loss_weights, reads, needs_loss=False)
        except NotFinite:
            raise
        except Exception as error:
            reraise(steps, error, known)
        return loss, example, review

    @contextlib.contextmanager
    def _routing(self, routes: bool) -> Iterator[None]:
        """It is on while the model's own code runs, and off for the hooks that this sets off."""
        before, self.routes_backward = self.routes_backward, routes
        try:
            yield
        finally:
            self.routes_backward = before

    def backward(self, loss: torch.Tensor) -> None:
        with (
            self._routing(False),
            self.all_optimizers(),
            self._precision.suspended(self._steps.device),
        ):
            super().backward(loss)

    def _drop_gradients(self) -> None:
        model = self._steps.model
        if not (self._applications or self._has_warned) and _tensors.gradients(model.parameters()):
            self._has_warned = True
            warnings.warn(
                'manual_step computed gradients but applied none, and they are dropped after '
                'each iteration. To accumulate over examples, set virtual_minibatch_size.',
                stacklevel=2,
            )
        model.zero_grad()

    def _undoing(self) -> Callable[[], None]:
        """A manual step may have changed the weights by the time that its fault shows."""
        wrappers = list(by_name(self._steps.optimizer).values())
        states = copy.deepcopy([wrapper.state_dict() for wrapper in wrappers])
        weights = [(p, p.detach().clone()) for wrapper in wrappers for p in parameters_of(wrapper)]

        def undo() -> None:
            for wrapper, state in zip(wrappers, states, strict=True):
                wrapper.load_state_dict(state)
            for parameter, values in weights:
                parameter.data.copy_(values)

        return undo

    @property
    def applied_optimizer(self) -> UserOptimizer:
        return self._chosen or self._steps.optimizer

    def apply_gradients(self, name: str | None, closure: Callable[[], UserValue] | None) -> None:
        chosen = self._steps.optimizer
        if name is not None:
            chosen = {name: by_name(chosen)[one_of('name', name, by_name(chosen))]}
        self._applications += 1
        self._chosen = chosen
        try:
            with self._routing(False):
                if closure is not None:
                    self._step_with_closure(closure)
                else:
                    self._average_gradients()
                    with self._precision.suspended(self._steps.device):
                        self._optimize(chosen)
        finally:
            self._chosen = None

    def _average_gradients(self, *numbers: float) -> Sequence[float]:
        if not self._has_peers:
            return numbers
        wrappers = by_name(self._chosen).values()
        unique = {p: None for wrapper in wrappers for p in parameters_of(wrapper)}
        return self._parallel.exchange(numbers, list(unique))

    def _narrowed(self, step: Callable[[], T]) -> T:
        """Call an overridable step, to which `trainer.optimizer` is only the chosen one."""
        before, self.narrowed_optimizer = self.narrowed_optimizer, self._chosen
        try:
            return step()
        finally:
            self.narrowed_optimizer = before

    def _step(self) -> Summary:
        return self._narrowed(self._steps.optimizer_step)

    def _step_with_closure(self, closure: Callable[[], UserValue]) -> None:
        wrappers = list(by_name(self._chosen).values())
        if len(wrappers) != 1 or self._guard.drops_bad_updates:
            raise ValueError(
                'A closure needs one optimizer, chosen by name, and works neither with '
                "precision='fp16' nor with max_skipped_updates."
            )
        summaries: list[Summary] = []

        def evaluate() -> UserValue:
            wrappers[0].zero_grad()
            with self._routing(True):
                loss = self._narrowed(closure)
            if self._has_peers:  # a line search must decide alike on all ranks
                own = torch.as_tensor(0.0 if loss is None else loss).detach()
                loss = own.new_tensor(self._average_gradients(float(own))[0] / _ranks.world_size())
            if not summaries:
                self._events.on_before_optimizer_step()
            summary = self._narrowed(lambda: self._steps.clip_grad({}))
            summaries.append(with_rates(summary, self._chosen))
            return loss

        wrappers[0].step(evaluate)
        self._events.on_before_zero_grad()
        wrappers[0].zero_grad()
        self._events.post_optimize(summaries[0])
