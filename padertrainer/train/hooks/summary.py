"""Collecting reviews and writing them to TensorBoard."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch

from padertrainer import _random, _ranks
from padertrainer._nested import map_nested
from padertrainer._tensors import host_copy
from padertrainer._types import Checkpoint, Example, Output, Review, Summary, UserTrigger, UserValue
from padertrainer.base import Model
from padertrainer.compat.objects import takes_plain_means
from padertrainer.summary import accumulate, metrics
from padertrainer.summary.output import write_summary
from padertrainer.train import units
from padertrainer.train.compute.timer import ContextTimerDict, reduce_timings
from padertrainer.train.faults import error_state
from padertrainer.train.hooks.base import Hook, Priority, TriggeredHook
from padertrainer.train.hooks.services import Phase, services_of

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer

#: An interval without any review has only these scalars, which `modify_summary` would not expect.
_TOTALS_OF_SKIPPED = {'skipped_updates', 'skipped_examples'}


class SummaryHook(TriggeredHook):
    """Collects the reviews of an interval and writes them under `summary_prefix`."""

    _has_lost_a_summary = False
    # To save memory, long lists of scalars are replaced by their means. That is done only if no
    # user's code can see the lists.
    _may_fold = _was_looked_at = False

    def __init__(self, trigger: UserTrigger, summary_prefix: str = 'training') -> None:
        super().__init__(trigger)
        self.summary_prefix = summary_prefix
        self._written_at = 0
        self._written_keys: set[str] | None = None
        self.reset_summary()

    @property
    def priority(self) -> int:
        return Priority.SUMMARY

    @property
    def summary(self) -> Summary:
        """What has been collected in this interval."""
        self._was_looked_at = True
        return self._summary

    @summary.setter
    def summary(self, summary: Summary) -> None:
        self._summary = summary

    def reset_hook_state(self) -> None:
        self.set_last(-1, -1)

    @staticmethod
    def empty_summary_dict() -> Summary:
        return accumulate.empty()

    def reset_summary(self) -> None:
        """Start a new interval."""
        metrics.reset(getattr(self, '_summary', {}))
        self.summary = self.empty_summary_dict()
        self.create_snapshot = True

    def update_summary(self, review: Mapping[str, UserValue]) -> None:
        """Add a review whose loss has moved to its `scalars`."""
        accumulate.add(self._summary, review, self._may_fold and not self._was_looked_at)

    def unwritten(self, model: torch.nn.Module) -> Checkpoint:
        """Return the present interval for a checkpoint. A rollback does not load it."""
        written = (self._written_at, list(self._written_keys or ()) or None)
        return {
            'summary': accumulate.packed(self._summary),
            'written': written,
            'metrics': metrics.saved(self._summary, model),
        }

    def go_on_with(self, unwritten: Checkpoint, model: torch.nn.Module) -> None:
        self.summary = accumulate.unpacked(unwritten['summary'])
        metrics.load(self._summary, model, unwritten['metrics'])
        self._written_at, keys = unwritten['written']
        self._written_keys = None if keys is None else set(keys)

    def metrics_set_aside(self) -> contextlib.AbstractContextManager[None]:
        return metrics.set_aside(self._summary)

    def compute_timings(self, timer: ContextTimerDict) -> dict[str, float]:
        return reduce_timings(timer)

    def finalize_summary(self, trainer: Trainer) -> None:
        """Gather the ranks' summaries and let the model reduce them."""
        services_of(trainer).readback.drain()
        with _random.preserved():  # the summary interval must not change the training
            self._reduce(trainer, trainer.train_timer)
        for name, total in units.present().items():
            self._summary['scalars'][units.PREFIX + name] = float(total)  # NumPy has no huge int
        device = torch.device(getattr(trainer, 'device', None) or 'cpu')
        if device.type == 'cuda':
            peak = torch.cuda.max_memory_allocated(device)
            self._summary['timings']['peak_memory_gb'] = peak / 1e9

    def _reduce(self, trainer: Trainer, timer: ContextTimerDict) -> None:
        phase = services_of(trainer).phase
        alone = _ranks.world_size() == 1 or phase is Phase.FAILED
        metrics.compute(self._summary, trainer.model, alone)
        parts = [self._summary] if alone else _ranks.gather(map_nested(host_copy, self._summary))
        summary = accumulate.close(parts)
        summary['timings'].update(self.compute_timings(timer))
        self._check(summary)
        try:
            modify = getattr(trainer.model, 'modify_summary', None)
            if takes_plain_means(modify):  # padertorch's would ignore the batches' weights
                modify = None
            if summary['scalars'].keys() & _TOTALS_OF_SKIPPED and not self._has_review(summary):
                modify = None
            result = modify(summary) if modify else accumulate.take_means(summary, weighted=True)
        except Exception:
            if phase is not Phase.IDLE:
                print(f'modify_summary failed. {error_state.dump(trainer, summary=summary)}')
            raise
        if not isinstance(result, Mapping):
            raise ValueError(f'modify_summary returned {result!r}. End it with `return summary`.')
        for kind in ('buffers', 'snapshots'):
            if left := [key for key, value in result[kind].items() if not _is_empty_list(value)]:
                raise ValueError(
                    f'summary[{kind!r}] still holds {left}, which cannot be logged as it is. Pop '
                    "these entries in the model's modify_summary, and put the results under a "
                    "key such as 'scalars' or 'images'."
                )
        self.summary = accumulate.take_means(result, weighted=False)

    def _has_review(self, summary: Summary) -> bool:
        """Return False if every update of the interval was dropped or had nothing to learn from."""
        return any(key == 'loss' or key.startswith('lr/') for key in summary['scalars'])

    def _check(self, summary: Summary) -> None:
        """Called with the gathered summary, before the model sees it."""

    def dump_summary(self, trainer: Trainer) -> None:
        """Write the finalized summary and start a new interval."""
        try:
            write_summary(trainer.writer, self._summary, self.summary_prefix, trainer.iteration)
        except OSError as error:  # from the user's own `writer_cls`
            if not self._has_lost_a_summary:
                self._has_lost_a_summary = True
                warnings.warn(
                    f'Summaries are lost, because the writer failed: {error!r}. The run goes on.',
                    stacklevel=2,
                )
        self._written_at, self._written_keys = trainer.iteration, set(self._summary['scalars'])
        services_of(trainer).fire(Hook.on_summary, self.summary_prefix, self._summary)
        self.reset_summary()

    def pre_step(self, trainer: Trainer) -> None:
        if self._fires(trainer) and trainer.iteration != 0:
            # An override of `finalize_summary` may read the summary before it calls super, so
            # collect the values from the GPU first.
            services_of(trainer).readback.drain()
            self.finalize_summary(trainer)
            self.dump_summary(trainer)
        if self.create_snapshot:
            trainer.model.create_snapshot = True
            modify = getattr(type(trainer.model), 'modify_summary', Model.modify_summary)
            is_assigned = 'modify_summary' in vars(trainer.model)
            takes_means = modify is Model.modify_summary and not is_assigned
            self._may_fold = takes_means and type(self) is SummaryHook

    def post_step(
        self, trainer: Trainer, example: Example, model_output: Output, review: Review
    ) -> None:
        services = services_of(trainer)
        receiver = self.update_summary if services.phase is Phase.IDLE else self._add_if_finite
        services.readback.put_review(review, receiver)
        if self.create_snapshot:
            trainer.model.create_snapshot = self.create_snapshot = False

    def _add_if_finite(self, review: Review) -> None:
        # Leave out a review whose loss is not finite, because its update is dropped.
        loss = review.get('scalars', review).get('loss')
        if type(loss) is not float or math.isfinite(loss):
            self.update_summary(review)

    def post_optimize(self, trainer: Trainer, summary: Summary) -> None:
        if summary:
            services_of(trainer).readback.put_review(summary, self.update_summary)

    def close(self, trainer: Trainer) -> None:
        services = services_of(trainer)
        failed = services.phase is Phase.FAILED
        if failed and (_ranks.world_size() > 1 or services.readback.is_async):
            return self.reset_summary()  # the other ranks or the device may not answer
        services.readback.drain()
        if services.phase is Phase.IDLE or trainer.iteration != self._written_at:
            self.finalize_summary(trainer)
            return self.dump_summary(trainer)
        # A summary was already written at this iteration. Write only the scalars that were logged
        # since and that it lacks, so that no tag has two values at one iteration.
        scalars, known = accumulate.close([self._summary])['scalars'], self._written_keys
        self.reset_summary()
        if known is not None and not failed and scalars.keys() - known:
            self._summary['scalars'].update({k: v for k, v in scalars.items() if k not in known})
            accumulate.take_means(self._summary, weighted=False)
            self.dump_summary(trainer)

    def set_last(self, iteration: int, epoch: int) -> None:
        super().set_last(iteration, epoch)
        self._written_at, self._written_keys = max(iteration, 0), None
        self.reset_summary()


def _is_empty_list(value: UserValue) -> bool:
    return isinstance(value, list) and not value
