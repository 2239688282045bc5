"""One update: from its batches to changed weights."""

from collections.abc import Callable
from time import perf_counter

import torch

from padertrainer._types import (
    Batches,
    Example,
    Output,
    Results,
    Review,
    Summary,
    UserOptimizer,
    UserValue,
)
from padertrainer.train.compute.precision import Precision
from padertrainer.train.core.stages import Stage
from padertrainer.train.core.strategy import Counts
from padertrainer.train.optimizer import by_name, parameters_of
from padertrainer.train.trainer_like import TrainerLike


class Update:
    """Calls the trainer's steps, and the events between them.

    Features wrap the calls that `__init__` lists, as `Run` describes. They nest like this::

        run
          accumulate
            learn       for each batch: forward, report, backward
          step
    """

    def __init__(self, trainer: TrainerLike, stage: Stage, precision: Precision) -> None:
        self._trainer, self._stage, self._events = trainer, stage, stage.events
        self._must_announce_zero_grad = False
        self._zero_counts: Counts = {'batches': 0}
        self.count_names = self._zero_counts.keys()
        self.note_optimizers()
        #: What `train_step` is given. It may be a compiled form of the trainer's model.
        self.model = trainer.model
        #: Numbers by name. They are this rank's until `step`, and then the sums over all ranks.
        self.counts = self._zero_counts
        #: The batches that the current update has begun.
        self.examples: list[Example] = []
        #: Whether the current update, or else the last one, has left the weights as they were.
        self.was_dropped = False

        self.run: Callable[[Batches], None] = self._run
        self.accumulate: Callable[[Batches], None] = self._accumulate
        #: The flag of `learn`, `forward` and `backward` is the third entry of a batch.
        self.learn: Callable[[Example, bool], None] = self._learn
        #: A wrapper returns None to leave the batch out.
        self.forward: Callable[[Example, bool], Results | None] = precision.wrap(
            self._forward, trainer.device
        )
        self.report: Callable[[UserValue, Example, Output, Review], None] = self._report
        self.backward: Callable[[torch.Tensor, bool], None] = self._backward
        self.step: Callable[[UserOptimizer], None] = self._step

    def add_count(self, name: str) -> None:
        """Have `counts[name]` start at 0 in each update. All ranks must add the same names.

        `counts` may also get other names, but those cost the ranks a further message.
        """
        self._zero_counts[name] = 0

    def note_optimizers(self) -> None:
        """Find the parameters whose gradients no optimizer clears. A rollback can change them."""
        optimizers = by_name(self._trainer.optimizer).values()
        trained = {parameter for one in optimizers for parameter in parameters_of(one)}
        self._untrained = [p for p in self._trainer.model.parameters() if p not in trained]

    def _run(self, batches: Batches) -> None:
        self.counts, self.was_dropped = self._zero_counts.copy(), False
        try:
            self.accumulate(batches)
            self._conclude()
        finally:
            self.examples = []

    def _conclude(self) -> None:
        start = perf_counter()
        self.counts = self._stage.strategy.reduce(self.counts)
        self.step(self._trainer.optimizer)
        self._trainer.train_timer.timings['time_per_optimize'].append(perf_counter() - start)
        for parameter in self._untrained:
            parameter.grad = None

    def _accumulate(self, batches: Batches) -> None:
        for self._stage.example_index, example, reduces in batches:
            self.examples.append(example)
            self._events.on_train_batch_start(example)
            self.learn(example, reduces)
            self._events.on_train_batch_end(example)

    def _learn(self, example: Example, reduces: bool) -> None:
        results = self.forward(example, reduces)
        if results is None:
            return
        self.counts['batches'] += 1
        self.report(*results)
        loss = results[0]
        del results  # the backward pass needs the memory of the output and the review
        self._learn_from_loss(loss, reduces)

    def _forward(self, example: Example, reduces: bool) -> Results | None:
        return self._trainer.train_step(self.model, example, self._trainer.device)

    def _report(self, loss: UserValue, example: Example, output: Output, review: Review) -> None:
        if 'progress' in review:
            show = self._trainer.progress_metrics.update
            self._stage.readback.put(dict(review['progress']), show)
        self._events.post_step(example, output, review)

    def _learn_from_loss(self, loss: torch.Tensor, reduces: bool) -> None:
        if not getattr(loss, 'requires_grad', False):
            raise ValueError(
                f'The loss {loss!r} has no graph, so no parameter can learn from it. '
                'Look for detach(), item(), NumPy or no_grad() on its way.'
            )
        self._events.on_before_backward(loss)
        self.backward(loss, reduces)
        self._events.on_after_backward()

    def _backward(self, loss: torch.Tensor, reduces: bool) -> None:
        start = perf_counter()
        self._trainer.backward(loss)
        self._trainer.train_timer.timings['time_per_backward'].append(perf_counter() - start)

    def _step(self, optimizer: UserOptimizer) -> None:
        self._events.on_before_optimizer_step()
        self._must_announce_zero_grad = True
        summary = self._optimizer_step()
        self._must_announce_zero_grad = False
        self._events.post_optimize(summary)

    def _optimizer_step(self) -> Summary:
        return self._trainer.optimizer_step()

    def announce_zero_grad(self) -> None:
        """Fire `on_before_zero_grad` once per step, whichever of its methods a user overrides."""
        if self._must_announce_zero_grad:
            self._must_announce_zero_grad = False
            self._events.on_before_zero_grad()

    def drop(self, optimizer: UserOptimizer) -> None:
        """A wrapper of `step` calls this in place of the inner call to discard the gradients."""
        self.was_dropped = True
        for one in by_name(optimizer).values():
            one.zero_grad()
        self._events.post_optimize({'scalars': {}, 'histograms': {}})
