"""Updates of a model with `manual_step`, which calls `backward` and `apply_gradients` itself."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch

from padertrainer import _ranks, _tensors
from padertrainer._checks import one_of
from padertrainer._types import Batches, Example, Results, Summary, UserOptimizer, UserValue
from padertrainer.data.batch import example_to_device
from padertrainer.train.compute.precision import Precision
from padertrainer.train.compute.review import split_review
from padertrainer.train.core.stages import Stage
from padertrainer.train.core.update import Update
from padertrainer.train.distributed.ddp import DDP
from padertrainer.train.faults.error_state import reraise
from padertrainer.train.faults.finite_state import NotFinite
from padertrainer.train.faults.stopping import is_stop
from padertrainer.train.optimizer import by_name, unique_parameters, with_rates
from padertrainer.train.wrappers.leaks import LeakWatch
from padertrainer.train.wrappers.routing import Routing, route_backward

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer


class ManualUpdate(Update):
    """Its `forward` is the model's `manual_step`, from which `backward` and `step` are called."""

    _trainer: Trainer

    def __init__(
        self, trainer: Trainer, stage: Stage, precision: Precision, routing: Routing
    ) -> None:
        super().__init__(trainer, stage, precision)
        self._precision, self._routing = precision, routing
        route_backward(type(trainer))
        self._ddp = stage.strategy if isinstance(stage.strategy, DDP) else None
        self.forward = precision.wrap(self._forward, trainer.device, cache=False)
        self._update_has_stepped = self._has_warned = False
        self._leaks = LeakWatch(trainer.optimizer, stage)
        #: Whether `manual_step` has called `apply_gradients` for the current batch.
        self.batch_has_stepped = False
        #: The optimizers that `apply_gradients` is stepping, or None.
        self.chosen: UserOptimizer = None
        #: Called at the end of each update; see `undo_dropped_updates`.
        self._finish: Callable[[], None] = lambda: None

    def _learn(self, example: Example, reduces: bool) -> None:
        results = self.forward(example, False)
        assert results is not None
        self.report(*results)

    def _forward(self, example: Example, reduces: bool) -> Results:
        trainer, model = self._trainer, self._trainer.model
        self.batch_has_stepped, known = False, {'example': example}
        try:
            move = getattr(model, 'example_to_device', example_to_device)
            example = known['example'] = move(example, trainer.device)
            with self._routing.to(self._routed_backward):
                review = known['review'] = model.manual_step(trainer, example)
            reads = not self._stage.readback.is_async
            review = {} if review is None else review
            loss, review = split_review(review, trainer.loss_weights, reads, needs_loss=False)
        except NotFinite:
            raise
        except Exception as error:
            if is_stop(error):
                model.zero_grad()
            reraise(trainer, error, known)
        return loss, example, None, review

    def _routed_backward(self, loss: torch.Tensor) -> None:
        with self._routing.to(), self._precision.suspended(self._trainer.device):
            if self._ddp is not None:
                self._ddp.note_trainable()
            with self._leaks.backward_pass():
                self._learn_from_loss(loss, False)

    def _conclude(self) -> None:
        model = self._trainer.model
        has_stepped, self._update_has_stepped = self._update_has_stepped, False
        if not (has_stepped or self._has_warned) and _tensors.gradients(model.parameters()):
            self._has_warned = True
            warnings.warn(
                'manual_step computed gradients but applied none, and they are dropped after '
                'each iteration. To accumulate over examples, set virtual_minibatch_size.',
                stacklevel=2,
            )
        self._leaks.judge()
        model.zero_grad()
        self._finish()

    def undo_dropped_updates(self, admits: Callable[[list[torch.Tensor]], bool]) -> None:
        """Copy weights and optimizers before each update, as a NaN may show only after a step."""

        def run(inner: Callable[[Batches], None], batches: Batches) -> None:
            optimizers = list(by_name(self._trainer.optimizer).values())
            states = copy.deepcopy([one.state_dict() for one in optimizers])
            weights = [(p, p.detach().clone()) for p in unique_parameters(self._trainer.optimizer)]

            def undo_if_dropped() -> None:
                if self.was_dropped or not admits([]):
                    for optimizer, state in zip(optimizers, states, strict=True):
                        optimizer.load_state_dict(state)
                    for parameter, values in weights:
                        parameter.data.copy_(values)

            before, self._finish = self._finish, undo_if_dropped
            try:
                inner(batches)
            finally:
                self._finish = before

        self.run = partial(run, self.run)

    def apply_gradients(self, name: str | None, closure: Callable[[], UserValue] | None) -> None:
        chosen = self._trainer.optimizer
        if name is not None:
            chosen = {name: by_name(chosen)[one_of('name', name, by_name(chosen))]}
        self.batch_has_stepped = self._update_has_stepped = True
        self.chosen = chosen
        try:
            with self._routing.to():
                if closure is not None:
                    return self._step_with_closure(closure)
                self._average_gradients()
                with self._precision.suspended(self._trainer.device):
                    self.step(chosen)
        finally:
            self.chosen = None
            self._leaks.note_step(by_name(chosen))

    def _average_gradients(self, *numbers: float) -> Sequence[float]:
        """Average the chosen optimizers' gradients over the ranks, and sum `numbers`."""
        if self._ddp is None:
            return numbers
        return self._ddp.average_gradients(numbers, unique_parameters(self.chosen))

    def _optimizer_step(self) -> Summary:
        with self._routing.to(optimizer=self.chosen):
            return self._trainer.optimizer_step()

    def announce_zero_grad(self) -> None:
        with self._routing.to():  # hooks see all optimizers
            super().announce_zero_grad()

    def _step_with_closure(self, closure: Callable[[], UserValue]) -> None:
        optimizers = list(by_name(self.chosen).values())
        if len(optimizers) != 1 or self._trainer.max_skipped_updates or self._precision.scales:
            raise ValueError(
                'A closure needs one optimizer, chosen by name, and works neither with '
                "precision='fp16' nor with max_skipped_updates."
            )
        summaries: list[Summary] = []

        def evaluate() -> UserValue:
            optimizers[0].zero_grad()
            with self._routing.to(self._routed_backward, self.chosen):
                loss = closure()
            if self._ddp is not None:  # a line search must decide alike on all ranks
                own = torch.as_tensor(0.0 if loss is None else loss).detach()
                loss = own.new_tensor(self._average_gradients(float(own))[0] / _ranks.world_size())
            if not summaries:
                self._events.on_before_optimizer_step()
            with self._routing.to(optimizer=self.chosen):
                summaries.append(with_rates(self._trainer.clip_grad({}), self.chosen))
            return loss

        optimizers[0].step(evaluate)
        self._events.on_before_zero_grad()
        optimizers[0].zero_grad()
        self._events.post_optimize(summaries[0])
