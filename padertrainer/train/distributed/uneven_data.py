"""Training data on several ranks, whose shares may differ in length or be the same by mistake."""

import warnings

from padertrainer import _console, _random, _ranks
from padertrainer._types import Batches, Checkpoint
from padertrainer.data.loader import Loader
from padertrainer.data.module import length
from padertrainer.data.position import probes
from padertrainer.data.position.cursor import END
from padertrainer.data.position.digest import digest
from padertrainer.train.inputs.train_data import TrainData
from padertrainer.train.signals.workers import loads_data


class RankData(TrainData):
    """Gives all ranks the same number of batches. An epoch ends when the first rank runs out."""

    _left_out = 0
    _has_reported = _ranks_share_a_seed = False

    @loads_data
    def begin_epoch(self) -> None:
        self._renew_dataset()
        random = digest(_random.get_state()) if self.cursor.passes == 0 else None
        self._begin_pass()
        if random is not None:
            self._compare_ranks(random)

    def _compare_ranks(self, random: int) -> None:
        """Warn if the ranks start on the same example, or would augment theirs alike."""
        source = self.cursor.source
        examples, states = zip(*_ranks.gather((digest(self.cursor.pending), random)), strict=True)
        if _ranks.rank() != 0 or isinstance(source, Loader):
            return
        if len(set(examples)) == 1:
            warnings.warn(
                'All ranks start on the same example: the data is not sharded. Give each its '
                'part with pt.data.Loader, pt.data.shard or a DistributedSampler.',
                stacklevel=2,
            )
        elif len(set(states)) == 1:
            reseeds = getattr(source, 'worker_init_fn', None) or getattr(source, 'generator', None)
            self._ranks_share_a_seed = True
            if not reseeds and probes.workers_draw(self.cursor.history)[0]:
                self._warn_of_equal_draws()

    def _warn_of_equal_draws(self) -> None:
        self._ranks_share_a_seed = False
        warnings.warn(
            'All ranks have the same seed, so they draw the same random numbers to augment their '
            'data. Use pt.data.Loader, or call pt.seed_everything(seed + trainer.rank).',
            stacklevel=2,
        )

    def _fetch(self, keeps_rng: bool) -> None:
        super()._fetch(keeps_rng)
        if self._ranks_share_a_seed and self.cursor.drawn:
            self._warn_of_equal_draws()

    def next_batches(self) -> Batches:
        """Return a list, which has the same length on all ranks."""
        size = self._trainer.virtual_minibatch_size
        has_any = self.cursor.pending is not END and not self._source_has_stopped
        batches = list(super().next_batches()) if has_any else []
        if size > 1:
            common = -int(_ranks.maxima(-len(batches))[0])
            self._left_out += len(batches) - common
            del batches[common:]
        return [(index, example, index == batches[-1][0]) for index, example, _ in batches]

    def _note_resumed(self, saved: Checkpoint) -> None:
        if 'from_ranks' in saved:  # All ranks have loaded one state, and may now read alike.
            self._compare_ranks(random=_ranks.rank())

    @loads_data
    def end_epoch(self) -> None:
        count, self._left_out = self._left_out, 0
        # Reading to the end leaves a source with state where a whole epoch would. The limit is
        # for an endless source.
        limit = count + (length(self.cursor.source) or 1000)
        while count < limit and self.cursor.take() is not END:
            count += 1
        counts = [int(count) for count in _ranks.columns(count)[0]]
        if any(counts) and not self._has_reported:
            self._has_reported = True
            _console.say(
                f'An epoch ends when the first rank runs out of data. Epoch {self._trainer.epoch} '
                f'left out {sum(counts)} examples, by rank {counts}.'
            )
        super().end_epoch()
