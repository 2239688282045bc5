"""Updates of a model with `manual_step`, which calls `backward` and `apply_gradients` itself."""

from __future__ import annotations

import copy
import inspect
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from padertrainer import _ranks, _tensors
from padertrainer._checks import one_of
from padertrainer._types import Batches, Checkpoint, Example, Results, Summary, UserModel, UserValue
from padertrainer.data.batch import moved_for
from padertrainer.train.compute.review import split_review
from padertrainer.train.faults.error_state import reraise
from padertrainer.train.faults.finite_state import NotFinite
from padertrainer.train.faults.stopping import is_stop
from padertrainer.train.optimizer import by_name, unique_parameters, with_rates
from padertrainer.train.routing import RoutedBackward
from padertrainer.train.update import Update
from padertrainer.train.update_parts.leaks import Leaks

if TYPE_CHECKING:
    from padertrainer.train.run import Run
    from padertrainer.train.trainer import Trainer


def update_class(model: UserModel) -> type[Update]:
    return ManualUpdate if hasattr(model, 'manual_step') else Update


class ManualUpdate(Update):
    """Its `compute` is the model's `manual_step`, from which `backward` and `step` are called."""

    learns_from_review = False

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._routing = run.internals.routing
        self._leaks = Leaks(self.trainer.optimizer)
        self._update_has_stepped = self._batch_has_stepped = self._has_warned = False
        #: With `max_skipped_updates`, the weights and the optimizers' state before the update.
        self._weights_before: dict[torch.Tensor, torch.Tensor] = {}
        self._states_before: list[Checkpoint] = []

    @staticmethod
    def check_setup(trainer: Trainer) -> None:
        for given, what in (
            (trainer.world_size > 1 and trainer.parallel == 'fsdp', "parallel='fsdp'"),
            (trainer.accumulation == 'mean', "accumulation='mean'"),
            (trainer.compile is not False, 'compile (compile its submodules instead)'),
        ):
            if given:
                raise ValueError(
                    f'A model with manual_step cannot train with {what}. Leave that option out.'
                )
        is_routed = isinstance(inspect.getattr_static(type(trainer), 'backward'), RoutedBackward)
        if trainer.precision == 'fp16' and not is_routed:
            raise ValueError(
                f'{type(trainer).__name__}.backward was replaced on the class, so the backward '
                "passes of manual_step would miss the loss scale of precision='fp16'. Override it "
                'in a subclass, or assign it to the trainer.'
            )

    def begin(self, batches: Batches) -> None:
        super().begin(batches)
        self._run.progress.epoch_has_a_step = True  # the model decides when to step
        if self.trainer.max_skipped_updates:  # a NaN may show only after a step
            self._copy_weights_and_optimizers()

    def release(self) -> None:
        super().release()
        self._weights_before, self._states_before = {}, []

    def learn(self, example: Example, is_last: bool) -> None:
        results = self.forward(example, is_last)
        self.totals.add_batch(results[-1])
        self.report(*results)

    def compute(self, example: Example) -> Results:
        trainer, model = self.trainer, self.trainer.model
        self._batch_has_stepped, known = False, {'example': example}
        try:
            # No cast weights are cached, because the model steps within this block.
            with self.precision.autocast(trainer.device, cache=False):
                example = known['example'] = moved_for(model, example, trainer.device)
                with self._routing.to(self):
                    review = known['review'] = model.manual_step(trainer, example)
            reads = not self.stage.readback.is_async
            review = {} if review is None else review
            loss, review = split_review(review, trainer.loss_weights, reads, needs_loss=False)
        except NotFinite:
            raise
        except Exception as error:
            if is_stop(error):
                model.zero_grad()
            reraise(trainer, error, known)
        return loss, example, None, review

    def give_back_last_batch(self) -> None:
        if not self._batch_has_stepped:  # else it has changed weights, and counts as done
            super().give_back_last_batch()

    def try_out(self, batches: Batches) -> None:
        self._copy_weights_and_optimizers()
        self.accumulate(batches)
        self._undo_steps()

    def conclude(self) -> None:
        model = self.trainer.model
        has_stepped, self._update_has_stepped = self._update_has_stepped, False
        if not (has_stepped or self._has_warned) and _tensors.gradients(model.parameters()):
            self._has_warned = True
            warnings.warn(
                'manual_step computed gradients but applied none, and they are dropped after '
                'each iteration. To accumulate over batches, set virtual_minibatch_size.',
                stacklevel=2,
            )
        self._leaks.judge()
        model.zero_grad()
        self.counts = self.ranks.sum_counts(self.counts, self.totals.names())
        if self.trainer.max_skipped_updates and (self.was_dropped or not self.guard.admits([])):
            self._undo_steps()

    def _copy_weights_and_optimizers(self) -> None:
        optimizer = self.trainer.optimizer
        self._weights_before = {p: p.detach().clone() for p in unique_parameters(optimizer)}
        self._states_before = copy.deepcopy([x.state_dict() for x in by_name(optimizer).values()])

    def _undo_steps(self) -> None:
        optimizers = by_name(self.trainer.optimizer).values()
        for optimizer, state in zip(optimizers, self._states_before, strict=True):
            optimizer.load_state_dict(state)
        for parameter, values in self._weights_before.items():
            parameter.data.copy_(values)

    # What the model calls

    def backward_for_model(self, loss: torch.Tensor) -> None:
        """This is what `trainer.backward` means within `manual_step`; see `routing`."""
        with self._routing.to(), self.precision.suspended(self.trainer.device):
            self.ranks.note_trainable()
            self.backward(loss, is_last=False)

    def call_backward(self, loss: torch.Tensor) -> None:
        with self._leaks.backward_pass():
            self.trainer.backward(loss)

    def apply_gradients(self, name: str | None, closure: Callable[[], UserValue] | None) -> None:
        chosen = self.trainer.optimizer
        if name is not None:
            chosen = {name: by_name(chosen)[one_of('name', name, by_name(chosen))]}
        self._batch_has_stepped = self._update_has_stepped = True
        self.chosen = chosen
        try:
            with self._routing.to():
                if closure is not None:
                    return self._step_with_closure(closure)
                self.ranks.average_gradients([], unique_parameters(chosen))
                with self.precision.suspended(self.trainer.device):
                    self.step(chosen)
        finally:
            self.chosen = None
            self._leaks.note_step(by_name(chosen))

    def call_optimizer_step(self) -> Summary:
        with self._routing.to(optimizer=self.chosen):
            return self.trainer.optimizer_step()

    def announce_zero_grad(self) -> None:
        with self._routing.to():  # hooks see all optimizers
            super().announce_zero_grad()

    def _step_with_closure(self, closure: Callable[[], UserValue]) -> None:
        optimizers = list(by_name(self.chosen).values())
        if len(optimizers) != 1 or self.trainer.max_skipped_updates or self.precision.scales:
            raise ValueError(
                'A closure needs one optimizer, chosen by name, and works neither with '
                "precision='fp16' nor with max_skipped_updates."
            )
        summaries: list[Summary] = []

        def evaluate() -> UserValue:
            optimizers[0].zero_grad()
            with self._routing.to(self, self.chosen):
                loss = closure()
            if self.ranks.has_peers:  # a line search must decide alike on all ranks
                own = torch.as_tensor(0.0 if loss is None else loss).detach()
                (total,) = self.ranks.average_gradients(
                    [float(own)], unique_parameters(self.chosen)
                )
                loss = own.new_tensor(total / _ranks.world_size())
            if not summaries:
                self.events.on_before_optimizer_step()
            with self._routing.to(optimizer=self.chosen):
                summaries.append(with_rates(self.trainer.clip_grad({}), self.chosen))
            return loss

        optimizers[0].step(evaluate)
        self.events.on_before_zero_grad()
        optimizers[0].zero_grad()
        self.row.add_step(summaries[0])
        self.events.post_optimize(summaries[0])
