"""Training data on several ranks, whose shares may differ in length or be the same by mistake."""

import warnings

from torch.utils import data

from padertrainer import _console, _random, _ranks
from padertrainer._types import Batches, Checkpoint, Dataset
from padertrainer.data.loader import Loader
from padertrainer.data.module import length
from padertrainer.data.position import probes
from padertrainer.data.position.cursor import END
from padertrainer.data.position.digest import digest
from padertrainer.train.inputs.train_data import TrainData
from padertrainer.train.signals.workers import loads_data


def _keeps_its_length(source: Dataset) -> bool:
    """The length of any other source may be an estimate, so the ranks ask each other."""
    if type(source) is not data.DataLoader:
        return type(source) in (list, tuple, Loader)
    batches = source.batch_sampler
    sampler = batches.sampler if type(batches) is data.BatchSampler else batches
    sampler = source.sampler if sampler is None else sampler
    is_stream = isinstance(source.dataset, data.IterableDataset)
    return not is_stream and type(sampler).__module__.startswith('torch.')


class RankData(TrainData):
    """Gives all ranks the same number of batches. An epoch ends when the first rank runs out."""

    #: The number of batches in this rank's epoch, or 0 if that cannot be relied on.
    _sure_length = 0
    _left_out = 0
    _all_are_sure = _has_reported = _ranks_share_a_seed = False

    @loads_data
    def begin_epoch(self) -> None:
        self._renew_dataset()
        random = digest(_random.get_state()) if self.cursor.passes == 0 else None
        self._begin_pass()
        self._note_length()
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
        """Return a list, which has the same length on all ranks unless a source fails."""
        size = self._trainer.virtual_minibatch_size
        is_promised, self._all_are_sure = self._all_are_sure, False
        has_any = self.cursor.pending is not END and not self._source_has_stopped
        batches = list(super().next_batches()) if has_any else []
        if is_promised and len(batches) < size:
            self._warn_of_missing_batches()
        if not is_promised and size > 1:
            common = -int(_ranks.maxima(-len(batches))[0])
            self._left_out += len(batches) - common
            del batches[common:]
        return [(index, example, index == batches[-1][0]) for index, example, _ in batches]

    def is_sure_of_more(self) -> bool:
        """Return whether the data's length promises the next update's batches, and one more."""
        return self.cursor.position + self._trainer.virtual_minibatch_size < self._sure_length

    def note_all_are_sure(self) -> None:
        self._all_are_sure = True

    def _note_length(self) -> None:
        source = self.cursor.source
        self._sure_length = (length(source) or 0) if _keeps_its_length(source) else 0

    def _note_resumed(self, saved: Checkpoint) -> None:
        if 'from_ranks' in saved:  # All ranks have loaded one state, and may now read alike.
            self._compare_ranks(random=_ranks.rank())
        size = _ranks.world_size()
        dealt, among = saved.get('mark', {}).get('dealt', (0, size))
        # If this epoch began on another number of ranks or with another batch size, `len(source)`
        # does not tell how many batches this rank has left.
        has_same_ranks = among == size and dealt <= (self.cursor.position + 1) * size
        planned = self.cursor.planned()
        if has_same_ranks and not (planned and len(planned.changes) > 1):
            self._note_length()

    def _warn_of_missing_batches(self) -> None:
        """The other ranks have relied on the length, and are in this update already."""
        self._sure_length = 0
        warnings.warn(
            'train_dataset has stopped before its length was reached, so the update at iteration '
            f'{self._trainer.iteration} lacks examples of rank {_ranks.rank()}, and a resume from '
            'here is not exact. Raise StopTraining in a hook, and not in the data.',
            stacklevel=2,
        )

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
        self._all_are_sure = False
