"""One update: from its batches to changed weights."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from padertrainer._types import (
    Batches,
    Counts,
    Example,
    Output,
    Results,
    Review,
    Summary,
    UserOptimizer,
    UserValue,
)
from padertrainer.train.compute.review import is_skipped
from padertrainer.train.faults.finite_state import NotFinite
from padertrainer.train.optimizer import by_name, unique_parameters
from padertrainer.train.signals.handlers import Interrupted
from padertrainer.train.update_parts.compiling import Compiled
from padertrainer.train.update_parts.guard import Guard
from padertrainer.train.update_parts.memory import memory_for
from padertrainer.train.update_parts.statistics import RunningStatistics
from padertrainer.train.update_parts.totals import Totals
from padertrainer.train.update_parts.weights import BatchWeights

if TYPE_CHECKING:
    from padertrainer.train.run import Run
    from padertrainer.train.trainer import Trainer


class _StoppedInForward(Exception):
    """The model has raised StopTraining."""


class Update:
    """Calls the trainer's steps, and the hooks' events between them. Read on from `run`.

    `is_last` is True for an update's last batch, whose backward pass sends the gradients to the
    other ranks.
    """

    #: Whether the loss comes from the model's `review`, and one step follows on all batches.
    learns_from_review = True

    def __init__(self, run: Run) -> None:
        self._run, self.trainer, self.precision = run, run.trainer, run.state.precision
        self.stage, self.events, self.ranks = run.stage, run.events, run.ranks
        self.row = run.recorder.rows
        self.compiled = Compiled(self.trainer.model, self.trainer.compile)
        self.statistics = RunningStatistics(self.trainer.model)
        self.weights = BatchWeights(run, self)
        self.guard = Guard(run, self)
        self.memory = memory_for(self)
        self.totals: Totals = Totals(run, self)
        #: Numbers by name. They are this rank's until `conclude`, and then the sums over all ranks.
        self.counts: Counts = self.totals.zeros()
        #: The batches that the current update has begun.
        self.examples: list[Example] = []
        #: Whether the current update, or else the last one, has left the weights as they were.
        self.was_dropped = False
        #: The optimizers that are stepping, if these are not all of the trainer's.
        self.chosen: UserOptimizer = None
        self._must_announce_zero_grad = False
        self.note_optimizers()

    @staticmethod
    def check_setup(trainer: Trainer) -> None:
        """Raise if the trainer's model and options do not allow this kind of update."""
        steps = (trainer.step, trainer.train_step)
        is_overridden = any(not step.__module__.startswith('padertrainer.') for step in steps)
        if not (hasattr(trainer.model, 'review') or is_overridden):
            raise TypeError(
                f'The model, a {type(trainer.model).__name__}, has no review method. '
                'Derive it from pt.Model and define review(inputs, outputs).'
            )

    def note_optimizers(self) -> None:
        """Find the parameters whose gradients no optimizer clears. A rollback can change them."""
        trained = set(unique_parameters(self.trainer.optimizer))
        self._untrained = [p for p in self.trainer.model.parameters() if p not in trained]

    def run(self, batches: Batches) -> None:
        self.begin(batches)
        try:
            try:
                self.accumulate(batches)
                self.conclude()
            except Exception as error:  # an override of `backward` or of a step may stop the run
                self._run.absorb_stop(error)
                self.trainer.model.zero_grad()
            self.guard.end()
        except NotFinite:  # this is the update that the user will look for in the record
            self.row.end(was_dropped=True)
            raise
        finally:
            self.release()
        self.row.end(self.was_dropped)
        self.totals.add_update()
        self.ranks.end_update()

    def begin(self, batches: Batches) -> None:
        self.counts, self.was_dropped = self.totals.zeros(), False
        self._run.modes.follow_trainable()
        self.row.begin(batches)
        self.guard.begin()
        self.ranks.begin_update()

    def release(self) -> None:
        """Let go of the batches, and of the copies with which the update could be undone."""
        self.examples = []
        self.statistics.release()
        self.weights.release()
        self.guard.release()
        self.memory.release()

    # The batches

    def accumulate(self, batches: Batches) -> None:
        for self.stage.example_index, example, is_last in batches:
            self.examples.append(example)
            self.events.on_train_batch_start(example)
            self.weights.begin_batch()
            try:
                self.memory.learn(example, is_last)  # calls `learn`, more often if it splits
            except _StoppedInForward:
                return self.give_back_last_batch()
            self.weights.end_batch()
            self.events.on_train_batch_end(example)

    def learn(self, example: Example, is_last: bool) -> None:
        """Add the gradients of a batch, or of one part of a batch that was split."""
        results = self.forward(example, is_last)
        self.weights.add(results[-1])
        self.totals.add_batch(results[-1])
        if is_skipped(results[-1]):
            return self.skip(results)
        self.counts['batches'] += 1
        self.report(*results)
        loss = results[0]
        del results  # the backward pass needs the memory of the output and the review
        self.memory.begin_backward()
        self.backward(loss, is_last)

    def forward(self, example: Example, is_last: bool) -> Results:
        self.statistics.copy()
        self.stage.is_repeating = self.memory.is_reported
        try:
            return self.ranks.forward(self.compute, example, is_last)
        except Exception as error:
            self._run.absorb_stop(error)
            raise _StoppedInForward from None
        finally:
            self.stage.is_repeating = False

    def compute(self, example: Example) -> Results:
        self.compiled.begin_pass()
        with self.precision.autocast(self.trainer.device):
            return self.trainer.train_step(self.compiled.model, example, self.trainer.device)

    def skip(self, results: Results) -> None:
        """Leave out a batch whose review is None or has the weight 0."""
        self.counts['skipped_examples'] += 1
        if 'ratios' in (results[-1] or ()) and not self.memory.is_reported:
            self.stage.log({'ratios': results[-1]['ratios']})  # no `post_step` gets this review
        self.ranks.skip_backward(results)
        self.statistics.restore()
        self.memory.is_reported = True

    def report(self, loss: UserValue, example: Example, output: Output, review: Review) -> None:
        if self.memory.is_reported:  # a repeated part must not count twice
            return
        self.memory.is_reported = True
        if loss is not None:
            value = review.get('scalars', review).get('loss', loss)
            self.row.add_loss(value, review.get('weight', 1.0))
            self.guard.check_loss(value, output, review)
        if 'progress' in review:
            self.stage.readback.put(dict(review['progress']), self.trainer.progress_metrics.update)
        self.events.post_step(example, output, review)

    def backward(self, loss: torch.Tensor, is_last: bool) -> None:
        if not getattr(loss, 'requires_grad', False):
            raise ValueError(
                f'The loss {loss!r} has no graph, so no parameter can learn from it. '
                'Look for detach(), item(), NumPy or no_grad() on its way.'
            )
        self.events.on_before_backward(loss)
        with (
            self.weights.on_gradient_of(loss) as loss,
            self.ranks.backward_pass(self, loss, is_last),
            self.trainer.train_timer['time_per_backward'],
        ):
            self.call_backward(loss)
        self.events.on_after_backward()

    def call_backward(self, loss: torch.Tensor) -> None:
        self.trainer.backward(loss)  # users override it

    def give_back_last_batch(self) -> None:
        """A resume starts with the batch that stopped the run. Earlier ones make a short update."""
        self._run.data.put_back(self.examples[-1])
        self.statistics.restore()
        if len(self.examples) == 1:
            raise Interrupted from None

    def try_out(self, batches: Batches) -> None:
        """Compute the gradients of `batches`, and leave the weights as they are."""
        self.accumulate(batches)

    # The step

    def conclude(self) -> None:
        optimizer = self.trainer.optimizer
        with self.trainer.train_timer['time_per_optimize']:
            self.counts = self.ranks.reduce(self)
            if self.counts['batches'] or self.counts['out_of_memory']:
                self.step(optimizer)
            else:
                self.drop(optimizer)
        for parameter in self._untrained:
            parameter.grad = None

    def step(self, optimizer: UserOptimizer) -> None:
        self._run.progress.epoch_has_a_step = True
        self.weights.divide_gradients(optimizer)
        if not self.guard.admits_step(optimizer):
            return self.drop(optimizer)
        self.events.on_before_optimizer_step()
        self._must_announce_zero_grad = True
        summary = self.call_optimizer_step()
        self._must_announce_zero_grad = False
        self.row.add_step(summary)
        self.events.post_optimize(summary)

    def call_optimizer_step(self) -> Summary:
        return self.trainer.optimizer_step()  # clips, steps and zeroes; users override it

    def announce_zero_grad(self) -> None:
        """Fire `on_before_zero_grad` once per step, whichever of its methods a user overrides."""
        if self._must_announce_zero_grad:
            self._must_announce_zero_grad = False
            self.events.on_before_zero_grad()

    def drop(self, optimizer: UserOptimizer) -> None:
        self.was_dropped = True
        for one in by_name(optimizer).values():
            one.zero_grad()
        self.row.add_step({})
        self.events.post_optimize({'scalars': {}, 'histograms': {}})
