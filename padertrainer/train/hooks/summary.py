"""Collecting reviews and writing them to TensorBoard."""

import functools
import math
from collections.abc import Mapping
from typing import Any

from padertrainer import _random, _ranks
from padertrainer._nested import map_nested
from padertrainer.summary import accumulate
from padertrainer.summary.late import LateReader
from padertrainer.summary.output import write_summary
from padertrainer.train.compute.timer import reduce_timings
from padertrainer.train.faults import error_state
from padertrainer.train.hooks.base import Priority, TriggeredHook, active_run

_NUMBERS = ('scalars', 'histograms', 'weight')


class SummaryHook(TriggeredHook):
    """Collects the reviews of an interval and writes them under `summary_prefix`."""

    _late: LateReader | None = None  # set by a run that reads its device late

    def __init__(self, trigger: Any, summary_prefix: str = 'training') -> None:
        super().__init__(trigger)
        self.summary_prefix = summary_prefix
        self._written_at = 0
        self._written_keys: set[str] | None = None
        self.reset_summary()

    @property
    def priority(self) -> int:
        return Priority.SUMMARY

    @staticmethod
    def empty_summary_dict() -> dict[str, Any]:
        return accumulate.empty()

    def reset_summary(self) -> None:
        """Start a new interval."""
        self.summary = self.empty_summary_dict()
        self.create_snapshot = True

    def update_summary(self, review: Mapping[str, Any]) -> None:
        """Add a review whose loss has moved to its `scalars`."""
        accumulate.check_keys(review)
        if self._late is not None:
            numbers = {kind: review[kind] for kind in _NUMBERS if kind in review}
            self._late.put(numbers, functools.partial(accumulate.add, self.summary))
            rest = {kind: review[kind] for kind in review if kind not in _NUMBERS}
            review = map_nested(self._late.keep, rest)
        accumulate.add(self.summary, review)

    def compute_timings(self, timer: Any) -> dict[str, Any]:
        return reduce_timings(timer)

    def finalize_summary(self, trainer: Any) -> None:
        """Gather the ranks' summaries and let the model reduce them."""
        if self._late is not None:
            self._late.drain()
        with _random.preserved():  # the summary interval must not change the training
            self._reduce(trainer, trainer.train_timer)

    def _reduce(self, trainer: Any, timer: Any) -> None:
        run = active_run(trainer)
        alone = _ranks.world_size() == 1 or (run is not None and run.failed)
        parts = [self.summary] if alone else _ranks.gather(map_nested(_on_host, self.summary))
        summary = accumulate.close(parts)
        summary['timings'].update(self.compute_timings(timer))
        self._check(summary)
        try:
            modify = getattr(trainer.model, 'modify_summary', None)
            if 'skipped_updates' in summary['scalars'] and not self._has_review(summary):
                modify = None
            result = modify(summary) if modify else accumulate.take_means(summary, weighted=True)
        except Exception:
            if hasattr(trainer, 'log_error_state') and run is not None:
                print(f'modify_summary failed. {error_state.dump(trainer, summary=summary)}')
            raise
        if not isinstance(result, Mapping):
            raise ValueError(f'modify_summary returned {result!r}. End it with `return summary`.')
        for kind in ('buffers', 'snapshots'):
            if left := [key for key, value in result[kind].items() if not _is_empty_list(value)]:
                raise ValueError(
                    f"summary[{kind!r}] still holds {left}. Pop them in the model's "
                    'modify_summary, and put what shall be logged under another kind.'
                )
        self.summary = accumulate.take_means(result, weighted=False)

    def _has_review(self, summary: Any) -> bool:
        """False if the updates of the whole interval were dropped for their losses."""
        return any(key == 'loss' or key.startswith('lr/') for key in summary['scalars'])

    def _check(self, summary: Any) -> None:
        """Called with the gathered summary, before the model sees it."""

    def dump_summary(self, trainer: Any) -> None:
        """Write the finalized summary and start a new interval."""
        write_summary(trainer.writer, self.summary, self.summary_prefix, trainer.iteration)
        self._written_at, self._written_keys = trainer.iteration, set(self.summary['scalars'])
        if (run := active_run(trainer)) is not None:
            run.events.on_summary(self.summary_prefix, self.summary)
        self.reset_summary()

    def pre_step(self, trainer: Any) -> None:
        if self._fires(trainer) and trainer.iteration != 0:
            self.finalize_summary(trainer)
            self.dump_summary(trainer)
        if self.create_snapshot:
            trainer.model.create_snapshot = True

    def post_step(self, trainer: Any, example: Any, model_output: Any, review: Any) -> None:
        loss = review.get('scalars', review).get('loss')  # if not finite, its update is dropped
        if type(loss) is not float or math.isfinite(loss) or active_run(trainer) is None:
            self.update_summary(review)
        if self.create_snapshot:
            trainer.model.create_snapshot = self.create_snapshot = False

    def post_optimize(self, trainer: Any, summary: Any) -> None:
        if summary:
            self.update_summary(summary)

    def close(self, trainer: Any) -> None:
        run = active_run(trainer)
        if run is not None and run.failed and (run.has_peers or self._late is not None):
            return self.reset_summary()  # the other ranks or the device may not answer
        if run is None or trainer.iteration != self._written_at:
            self.finalize_summary(trainer)
            return self.dump_summary(trainer)
        # This step has its summary. Add only what was logged since, under new tags.
        if self._late is not None:
            self._late.drain()
        scalars, known = self.summary['scalars'], self._written_keys
        self.reset_summary()
        if known is not None and not run.failed and scalars.keys() - known:
            self.summary['scalars'].update({k: v for k, v in scalars.items() if k not in known})
            accumulate.take_means(self.summary, weighted=False)
            self.dump_summary(trainer)

    def set_last(self, iteration: int, epoch: int) -> None:
        super().set_last(iteration, epoch)
        self._written_at, self._written_keys = max(iteration, 0), None
        self.reset_summary()


def _on_host(leaf: Any) -> Any:
    return leaf.to('cpu', copy=True) if hasattr(leaf, 'untyped_storage') else leaf


def _is_empty_list(value: Any) -> bool:
    return isinstance(value, list) and not value
