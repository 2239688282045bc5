"""Training data on several ranks: each gets its share, its own seeds and as many batches."""

import contextlib
import warnings
from collections.abc import Iterator

import numpy as np
import torch

from padertrainer import _console, _random, _ranks
from padertrainer._types import Batches, Checkpoint, Dataset
from padertrainer.data import division, subsets
from padertrainer.data.loader import Loader
from padertrainer.data.module import length
from padertrainer.data.position import probes
from padertrainer.data.position.cursor import END, Cursor
from padertrainer.data.position.digest import digest
from padertrainer.train.inputs.train_data import TrainData
from padertrainer.train.signals.workers import loads_data


class RankData(TrainData):
    """The training data of one rank among several. An epoch ends when the first rank runs out."""

    _left_out = 0
    _has_reported = _is_stream = _must_watch_draws = False
    #: Whether the trainer has given the ranks seeds of their own. None until it has looked.
    _has_seeded: bool | None = None

    def divide(self) -> None:
        if self._module is None:
            self.cursor = Cursor(self._own_part(self.cursor.source))

    def _own_part(self, source: Dataset) -> Dataset:
        if self.divides:
            source, self._is_stream = division.divided(source)
        return source

    def state_dict(self) -> Checkpoint:
        return {**super().state_dict(), 'divides': self.divides, 'has_seeded': self._has_seeded}

    def load_state_dict(self, state: Checkpoint) -> None:
        super().load_state_dict(state)
        self.divides, self._has_seeded = state.get('divides', True), state.get('has_seeded')

    # Random numbers

    def _seed_ranks(self) -> None:
        """Seed the generators anew that are in the same state on all ranks. Rank 0's stay."""
        if self._has_seeded is not None or not self.divides:
            return
        trainer, device, state = self._trainer, str(self._trainer.device), _random.get_state()
        # A draw may decide which layers run, which step is made, or what a stream is cut from.
        needs_equal = trainer.parallel == 'fsdp' or hasattr(trainer.model, 'manual_step')
        is_a_stream = self._is_stream or subsets.shards_a_stream(self.cursor.source)
        needs_equal = _ranks.anyone(needs_equal or is_a_stream)
        own = [digest(state.get(name)) for name in (*_random.ON_HOST, device)]
        *on_host, on_device = (len(set(column)) == 1 for column in _ranks.columns(*own))
        self._has_seeded = any(on_host) and not needs_equal
        self._must_watch_draws = all(on_host) and needs_equal
        seeds = np.random.SeedSequence([*own, _ranks.rank()]).generate_state(4).tolist()
        for name, is_equal, seed in zip(_random.ON_HOST, on_host, seeds, strict=False):
            if is_equal and self._has_seeded and _ranks.rank():
                _random.set_state({name: _random.seeded_state(seed)[name]})
        if on_device and device.startswith('cuda') and _ranks.rank():
            torch.cuda.default_generators[torch.device(device).index].manual_seed(seeds[-1])

    @contextlib.contextmanager
    def drawing_alike(self) -> Iterator[None]:
        """A script that has seeded all ranks alike may shuffle here, and then shard."""
        if not self._has_seeded:
            yield
            return
        first = _ranks.from_first(
            {k: x for k, x in _random.get_state().items() if k in _random.ON_HOST}
        )
        with _random.preserved() if _ranks.rank() else contextlib.nullcontext():
            _random.set_state(first)
            yield

    def _warn_of_equal_draws(self) -> None:
        self._must_watch_draws = False
        if _ranks.rank() == 0:
            warnings.warn(
                'All ranks draw the same random numbers to augment their data. They keep one seed, '
                'as FSDP, a manual step or a stream may rely on equal draws. Use '
                'pt.data.Loader, or call pt.seed_everything(seed + trainer.rank).',
                stacklevel=2,
            )

    def _fetch(self, keeps_rng: bool) -> None:
        super()._fetch(keeps_rng)
        if self._must_watch_draws and self.cursor.drawn:
            self._warn_of_equal_draws()

    # Batches

    @loads_data
    def begin_epoch(self) -> None:
        self._renew_dataset()
        self._seed_ranks()
        self._begin_pass()
        source = self.cursor.source
        if self.cursor.passes > 1 or isinstance(source, Loader):
            return
        if self._is_stream:
            division.refuse_equal_starts(self.cursor.pending, source)
        reseeds = getattr(source, 'worker_init_fn', None) or getattr(source, 'generator', None)
        if self._must_watch_draws and not reseeds and probes.workers_draw(self.cursor.history)[0]:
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
        self._seed_ranks()
        if 'from_ranks' in saved and self._is_stream:  # all have loaded one state
            division.refuse_equal_starts(self.cursor.pending, self.cursor.source)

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
                f'left out {sum(counts)} batches, by rank {counts}.'
            )
        super().end_epoch()
