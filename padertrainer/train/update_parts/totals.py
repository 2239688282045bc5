"""What an update counts, and adding that to the totals of the run."""

from __future__ import annotations

from typing import TYPE_CHECKING

from padertrainer import _console
from padertrainer._types import Counts, Review
from padertrainer.train.compute.review import is_skipped
from padertrainer.train.units import PREFIX

if TYPE_CHECKING:
    from padertrainer.train.run import Run
    from padertrainer.train.update import Update

_OWN_COUNTS = (
    'batches', 'weight', 'weights_on_device', 'skipped_examples', 'split_examples', 'out_of_memory',
)  # fmt: skip
_UPDATES_WITHOUT_A_COUNT = 50


class Totals:
    """Besides the trainer's own counts, an update has the reviews' `counts`, as 'counts/<name>'."""

    def __init__(self, run: Run, update: Update) -> None:
        self._trainer, self._progress, self._update = run.trainer, run.progress, update
        self._totals = run.state.totals
        self._first_iteration: int | None = None
        #: The checkpoint's totals that each update had added to, and none of this job has yet.
        self._loaded = self._totals.keys() - self._totals.sporadic

    def names(self) -> list[str]:
        """Return the names of the counts that all ranks know of."""
        return [*_OWN_COUNTS, *(PREFIX + name for name in self._totals)]

    def zeros(self) -> Counts:
        return dict.fromkeys(self.names(), 0)

    def add_batch(self, review: Review | None) -> None:
        if review is not None and not is_skipped(review):
            counts = self._update.counts
            for name, count in review.get('counts', {}).items():
                counts[PREFIX + name] = counts.get(PREFIX + name, 0) + count

    def add_update(self) -> None:
        """Called once the counts are the sums over all ranks."""
        totals, trainer, counts = self._totals, self._trainer, self._update.counts
        if self._first_iteration is None:
            self._first_iteration = trainer.iteration
        for name in ('split_examples', 'skipped_examples'):
            if counts[name]:
                self._progress.add(name, counts[name], trainer.iteration)
        counted = {
            key.removeprefix(PREFIX): counts[key] for key in list(counts)[len(_OWN_COUNTS) :]
        }
        if self._loaded and not self._update.was_dropped:
            self._forget_stale(counted)
        for name, count in counted.items():
            if name not in totals and not totals.has_all_names and self._first_iteration > 0:
                _console.say(f'The checkpoint has no total of {name}, so it starts at 0 here.')
            totals[name] = totals.get(name, 0) + count
            trainer.train_timer.timings[PREFIX + name].append(float(count))
            if not (count or self._update.was_dropped or name in self._loaded):
                totals.sporadic.add(name)
        totals.has_all_names |= not self._update.was_dropped

    def _forget_stale(self, counted: Counts) -> None:
        """Drop the total of a count that the edited script has renamed or no longer gives."""
        assert self._first_iteration is not None
        updates = self._trainer.iteration - self._first_iteration
        if updates > 0:
            self._totals.sporadic |= {name for name in self._loaded if counted.get(name)}
        self._loaded = {name for name in self._loaded if not counted.get(name)}
        is_renamed = updates == 0 and bool(counted.keys() - self._totals.keys())
        if is_renamed or updates >= _UPDATES_WITHOUT_A_COUNT:
            while self._loaded:
                name = self._loaded.pop()
                del self._totals[name], counted[name]
