"""The user's own units of progress: the totals of the reviews' `counts`."""

import collections
from collections.abc import Callable
from functools import partial

from padertrainer import _console, _ranks
from padertrainer._types import Batches, Example, Results, Review
from padertrainer.train.compute.review import is_skipped
from padertrainer.train.core.run import Run
from padertrainer.train.core.strategy import Counts
from padertrainer.train.units import PREFIX, Totals


class Counting:
    """Adds each update's counts to `totals`. They reach the other ranks with the gradients.

    A manual step has exchanged its gradients before it returns its review, so it sends them apart.
    """

    def __init__(self, run: Run, totals: Totals, is_manual: bool) -> None:
        self._run, self._update, self._totals = run, run.update, totals
        self._is_manual = is_manual
        self._is_first = True
        self._first_iteration: int | None = None
        run.update.forward = partial(self._forward, run.update.forward)

    def add_up_updates(self) -> None:
        """Call it after all other counts were added, as the ranks send the last ones exactly."""
        for name in self._totals:
            self._update.add_count(PREFIX + name)
        self._update.run = partial(self._run_update, self._update.run)

    def _forward(
        self, inner: Callable[[Example, bool], Results | None], example: Example, reduces: bool
    ) -> Results | None:
        results = inner(example, reduces)
        if results is not None and (review := results[-1]) and len(review) > 1:
            self._note(review)
        return results

    def _note(self, review: Review) -> None:
        stage, counts = self._run.stage, self._update.counts
        if not is_skipped(review):
            for name, count in review.get('counts', {}).items():
                counts[PREFIX + name] = counts.get(PREFIX + name, 0) + count
        elif 'ratios' in review and not (stage.is_repeating or self._is_manual):
            # Only in a manual step do hooks get a review with the weight 0.
            for collector in stage.events.roles.summaries:
                stage.readback.put_review({'ratios': review['ratios']}, collector.update_summary)

    def _run_update(self, inner: Callable[[Batches], None], batches: Batches) -> None:
        inner(batches)
        update = self._update
        if self._totals or self._is_first or len(update.counts) > len(update.count_names):
            self._add({key: x for key, x in update.counts.items() if key.startswith(PREFIX)})

    def _add(self, counts: Counts) -> None:
        totals, trainer = self._totals, self._run.trainer
        if self._first_iteration is None:
            self._first_iteration = trainer.iteration
        if self._is_manual and self._run.strategy.has_peers:
            counts = self._of_all_ranks(counts)
        for key, count in counts.items():
            name = key.removeprefix(PREFIX)
            if name not in totals:
                if self._is_first and self._first_iteration > 0:
                    _console.say(f'The checkpoint has no total of {name}, so it starts at 0 here.')
                self._update.add_count(key)
            totals[name] = totals.get(name, 0) + count
            trainer.train_timer.timings[key].append(count)
        if self._is_first and not self._update.was_dropped:
            self._is_first, totals.has_all_names = False, True

    def _of_all_ranks(self, own: Counts) -> Counts:
        if not (self._totals or self._is_first):  # the other ranks do not expect a message
            raise ValueError(
                f'manual_step counts {list(own)} only now. On several ranks, give its review the '
                "'counts' from the first update on."
            )
        sums: Counts = collections.defaultdict(int)
        for counts in _ranks.gather(own):
            for key, count in counts.items():
                sums[key] += count
        return sums
