"""Leaving out a batch whose review is None or has the weight 0."""

from collections.abc import Callable
from functools import partial

from padertrainer._types import Example, Results, UserOptimizer
from padertrainer.train.compute.review import is_skipped
from padertrainer.train.core.run import Run
from padertrainer.train.core.state import Reason
from padertrainer.train.wrappers.running_statistics import RunningStatistics


class EmptyBatches:
    """An update in which no batch of any rank counts makes no step. A whole epoch is an error."""

    def __init__(self, run: Run, statistics: RunningStatistics) -> None:
        self._run, self._update, self._statistics = run, run.update, statistics
        self._epoch_counts = True
        update = run.update
        update.add_count('skipped_examples')
        notice = 'an example with nothing to learn from is left out'
        run.progress.add_total('skipped_examples', notice)
        run.state.add('epoch_counts', lambda: self._epoch_counts, {Reason.RESUME: self._load})
        update.forward = partial(self._forward, update.forward)
        update.step = partial(self._step, update.step)
        run.begin_epoch = partial(self._begin_epoch, run.begin_epoch)
        run.end_epoch = partial(self._end_epoch, run.end_epoch)

    def _load(self, epoch_counts: bool | None) -> None:
        self._epoch_counts = epoch_counts is not False

    def _forward(
        self, inner: Callable[[Example, bool], Results | None], example: Example, reduces: bool
    ) -> Results | None:
        results = inner(example, reduces)
        if results is None or not is_skipped(results[-1]):
            return results
        self._update.counts['skipped_examples'] += 1
        self._run.strategy.skip_backward(results)
        self._statistics.restore()
        return None

    def _step(self, inner: Callable[[UserOptimizer], None], optimizer: UserOptimizer) -> None:
        if self._update.counts['batches']:
            self._epoch_counts = True
            inner(optimizer)
        else:
            self._update.drop(optimizer)

    def _begin_epoch(self, inner: Callable[[], None]) -> None:
        inner()
        self._epoch_counts = False

    def _end_epoch(self, inner: Callable[[], None]) -> None:
        if not self._epoch_counts:
            raise ValueError(
                f'No example of epoch {self._run.trainer.epoch} counts: each review was None or '
                "had the weight 0. End review with `return {'loss': loss}`, and check the labels."
            )
        inner()
