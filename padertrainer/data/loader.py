"""A loader whose batches are a pure function of seed and epoch."""

import copy
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch.utils import data

from padertrainer import _console, _random, _ranks
from padertrainer._checks import flag, whole, whole_or_none
from padertrainer._types import Dataset, Example, UserValue
from padertrainer.data import arguments, loader_context, loading, workers
from padertrainer.data.batching import ByCount, ByLength, ByPaddedLength, Plan
from padertrainer.data.loading import Batches, Loaded, Pass
from padertrainer.data.mixture import Mixture
from padertrainer.data.orders import Interleaving, Permutation, Source
from padertrainer.data.position import search
from padertrainer.data.tar_shards import TarShards

_Lengths = Sequence[float] | np.ndarray | torch.Tensor
#: `batch_size`, `max_padded_length` and `drop_last`: the arguments that a resume may change.
Sizes = tuple[int | None, float | None, bool]
#: The sizes with which an epoch was batched, each with the number of the first batch that has them.
SizeChanges = Sequence[tuple[int, Sizes]]


class Loader:
    """Batches of `dataset` that resume exactly, at once, and on any number of ranks.

    The batches of an epoch depend only on the seed and the number given to `set_epoch`. That
    includes the random numbers which `dataset` and `collate_fn` draw from the global generators of
    Python, NumPy and torch: the Loader seeds these for each batch and restores them afterwards. An
    evaluation always gets epoch 0.

    An item that is None, or raises lazy_dataset's `FilterException`, is left out of its batch. A
    batch without any item is skipped.

    Under torchrun, rank 0 gets the first batch, rank 1 the second, and so on. Training leaves out
    the last batches of an epoch if there are not enough for every rank. An evaluation gets each
    item exactly once, or one epoch of a mixture.

    :param dataset: Anything with a length and integer indices, or the result of :func:`mix`.
    :param batch_size: Items per batch, or their upper limit with `max_padded_length`. Without
        `batch_size` and `lengths`, the Loader yields single items.
    :param seed: With None, the Loader uses torch's seed on rank 0 at the start of the run.
        Checkpoints keep that seed. An evaluation then has one fixed seed.
    :param collate_fn: Turns a list of items into a batch. The default is torch's.
    :param lengths: The length of each item. Items of similar length are then batched together.
        If the dataset has `keys()`, a dict from these to lengths will do. For a mixture, give a
        dict with the lengths of each of its datasets.
    :param max_padded_length: The limit for a batch's number of items times its longest length.
    :param workers: Processes that load ahead. Their number does not change the batches.
    :param drop_last: Leave out the items that do not fill a batch of `batch_size`.
    :param max_bad_items: Leave out up to this many items whose loading raises an error, in each
        epoch and on each rank. The run's log names them.
    """

    def __init__(
        self,
        dataset: Dataset,
        batch_size: int | None = None,
        *,
        shuffle: bool = True,
        seed: int | None = None,
        collate_fn: Callable[[list[UserValue]], Example] | None = None,
        lengths: _Lengths | Mapping[str, _Lengths | float | Mapping[str, float]] | None = None,
        max_padded_length: float | None = None,
        workers: int = 0,
        drop_last: bool = False,
        max_bad_items: int = 0,
    ) -> None:
        is_mixture = isinstance(dataset, Mixture)
        total = len(dataset) if is_mixture else arguments.checked_length(dataset)
        size, limit = whole_or_none('batch_size', batch_size, 1), max_padded_length
        shuffle, drop_last = flag('shuffle', shuffle), flag('drop_last', drop_last)
        arguments.check_batching(size, collate_fn, lengths is not None, limit, drop_last)
        if drop_last and size is not None and total < size:
            raise ValueError(
                f'drop_last=True leaves no batch: the dataset has {total} items, fewer than '
                f'batch_size={size}. Lower batch_size, or leave out drop_last.'
            )
        self.dataset = dataset
        #: What the indices of `plan` refer to.
        self.items = data.ConcatDataset(dataset.datasets.values()) if is_mixture else dataset
        self.sizes: Sizes = (size, None if limit is None else float(limit), drop_last)
        self.workers = whole('workers', workers)
        self.max_bad_items = whole('max_bad_items', max_bad_items)
        self._seed = whole_or_none('seed', seed)
        self._collate = None
        if size is not None or lengths is not None:
            self._collate = collate_fn or data.default_collate
        self._lengths = None if lengths is None else _all_lengths(dataset, lengths, limit)
        self._order, self._layout = _order_of(dataset, shuffle)
        self._batching = self._batching_for(self.sizes)
        self._checksum = self.checksum_with(self.sizes)
        self._total, self._epoch = self._count_items(), 0
        self._reported_in: loader_context.LoaderContext | None = None
        self._described_in: loader_context.LoaderContext | None = None

    def _batching_for(self, sizes: Sizes) -> ByCount:
        (size, limit, drop_last), order = sizes, self._order
        if self._lengths is None:
            return ByCount(order, size or 1, drop_last)
        if limit is None:
            return ByLength(order, size or order.size, drop_last, self._lengths)
        return ByPaddedLength(order, size or order.size, self._lengths, limit)

    def _count_items(self) -> int:
        is_mixture = isinstance(self.dataset, Mixture)
        return sum(map(len, self.dataset.datasets.values() if is_mixture else [self.dataset]))

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of the next iteration, and call the dataset's `set_epoch` if it has one.

        The trainer calls this before each epoch. In a loop of your own, call it yourself.
        """
        self._epoch = whole('epoch', epoch)
        if hasattr(self.dataset, 'set_epoch'):
            self.dataset.set_epoch(self._epoch)

    def __len__(self) -> int:
        """The number of batches that this rank gets in an epoch."""
        return len(self._share(0, self._batching.count(*self.seed_and_epoch())))

    def __iter__(self) -> Iterator[Example]:
        return self.starting_at(0)

    def checksum(self) -> int:
        """Return a number that changes with any argument that decides the batches."""
        return self._checksum

    def checksum_with(self, sizes: Sizes) -> int:
        """Return the checksum that this Loader would have with other sizes."""
        (size, limit, drop_last), order = sizes, self._order
        settings = repr((order.size, size, order.shuffles, self._seed, drop_last)).encode()
        if self._lengths is not None:
            settings += repr(limit).encode() + self._lengths.tobytes()
        return zlib.crc32(settings + self._layout.encode())

    def with_sizes(self, sizes: Sizes) -> 'Loader':
        """Return a copy with other sizes, which shares the dataset."""
        twin = copy.copy(self)
        if sizes != self.sizes:
            batching, checksum = self._batching_for(sizes), self.checksum_with(sizes)
            vars(twin).update(sizes=sizes, _batching=batching, _checksum=checksum)
        return twin

    def settings(self) -> dict[str, UserValue]:
        """Return the arguments by which two runs are compared."""
        settings = dict(
            zip(('batch_size', 'max_padded_length', 'drop_last'), self.sizes, strict=True)
        )
        settings.update(items=self._order.size, shuffle=self._order.shuffles)
        if self._seed is not None:
            settings['seed'] = self._seed
        shares = self.dataset.per_epoch if isinstance(self.dataset, Mixture) else {}
        return {**settings, **{f'items.{name}': count for name, count in shares.items()}}

    @property
    def collate_fn(self) -> Callable[..., Example] | None:
        return self._collate

    def has_lengths(self) -> bool:
        return self._lengths is not None

    def _share(self, first: int, end: int) -> range:
        """Return the numbers of this rank's batches, if rank 0 starts with batch `first`."""
        ranks = _ranks.world_size()
        if not loader_context.current().is_evaluation:
            end -= (end - first) % ranks
        return range(first + _ranks.rank(), end, ranks)

    def starting_at(self, batch: int) -> Iterator[Example]:
        """Iterate over the epoch from batch number `batch`, without loading the earlier ones.

        The number counts the batches of all ranks.
        """
        return self.continuing(batch, ())

    def continuing(self, batch: int, changes: SizeChanges) -> Pass:
        """Like `starting_at`, for an epoch that may have begun with other sizes."""
        plan = self.plan(changes)
        if not loader_context.current().is_evaluation:
            self._report(batch, len(plan))
            if self._seed is None and self._order.shuffles:
                loader_context.note_unseeded(self)
        return self.load(self._share(batch, len(plan)), plan)

    def seed_and_epoch(self) -> tuple[int, int]:
        now = loader_context.current()
        seed = self._seed if self._seed is not None else now.seed
        if seed is None:  # Outside a trainer, the ranks have no common seed, so they all use 0.
            seed = torch.initial_seed() if _ranks.world_size() == 1 else 0
        return seed, 0 if now.is_evaluation else self._epoch

    def plan(self, changes: SizeChanges = ()) -> Plan:
        """Return the indices of the items in each batch of the present epoch, for all ranks."""
        seed, epoch = self.seed_and_epoch()
        if len(changes) <= 1:
            return self._batching.plan(seed, epoch)
        plan = self._batching_for(changes[0][1]).plan(seed, epoch)
        for first, sizes in changes[1:]:
            rng = np.random.default_rng([epoch, seed, first + 1])
            plan = self._batching_for(sizes).batch(plan.rest(first), rng)
            plan.first = first
        return plan

    def load(self, numbers: Sequence[int], plan: Plan | None = None) -> Pass:
        """Iterate over the batches of the present epoch that have these numbers in the plan."""
        if self._count_items() != self._total:
            raise ValueError(
                f'The dataset had {self._total} items when its Loader was built, and now has '
                f'{self._count_items()}. Build a new Loader whenever the dataset changes, for '
                'example in the train_dataset() of a DataModule.'
            )
        if isinstance(self.dataset, Mixture) and loader_context.current().is_evaluation:
            self.dataset.warn_unless_whole()
        seed, epoch = self.seed_and_epoch()
        limit = self.max_bad_items
        source = loading.Source(self.items, self._collate, forgives=limit > 0)
        batches = Batches(source, loading.Epoch(plan or self.plan(), f'{seed} {epoch}'))
        if not self.workers or not numbers:
            return Pass(_in_this_process(batches, numbers), limit)
        # A generator in a module's variable would go on in a worker that is kept.
        needs_new = any(map(_random.is_generator, search.reachable(self.items).values()))
        return Pass(workers.load(batches, numbers, self.workers, needs_new), limit)

    def _report(self, first: int, count: int) -> None:
        ranks, run = _ranks.world_size(), loader_context.current()
        is_new_run = run.seed is not None and run is not self._described_in
        if isinstance(self.dataset, Mixture) and is_new_run:
            self._described_in = run
            _console.say(self.dataset.describe())
        if 0 < count < ranks and not first:
            raise ValueError(
                f'The Loader has {count} batches for {ranks} ranks, but each rank needs at least '
                'one. Make the batches smaller, or use fewer ranks.'
            )
        if (left_out := (count - first) % ranks) and run is not self._reported_in:
            self._reported_in = run
            _console.say(
                f"The Loader leaves out {left_out} of an epoch's {count} batches, so that all "
                f'{ranks} ranks get the same number.'
            )

    def unshuffled(self) -> 'Loader':
        """Return a copy that keeps the dataset's order, unless it batches by length."""
        twin = copy.copy(self)
        vars(twin).update(_order=_order_of(self.dataset, False)[0], sizes=None)
        return twin.with_sizes(self.sizes)


def _in_this_process(batches: Batches, numbers: Sequence[int]) -> Iterator[Loaded]:
    if loader_context.is_foreign_thread():
        warnings.warn(
            'A Loader without workers runs in a prefetching thread. It seeds the global '
            'random generators while the model draws from them, so the run cannot be '
            'repeated. Remove the thread, and load ahead with Loader(..., workers=n).',
            stacklevel=2,
        )
    for number in numbers:
        yield _random.call_without_trace(batches.__getitem__, number)


def _order_of(dataset: Dataset, shuffles: bool) -> tuple[Permutation, str]:
    """Return what decides the order of the items, and a text that changes with its arguments."""
    if isinstance(dataset, Mixture):
        parts = [(name, x, dataset.per_epoch[name]) for name, x in dataset.datasets.items()]
    elif isinstance(dataset, TarShards):
        parts = [('', dataset, len(dataset))]
    else:
        return Permutation(len(dataset), shuffles), ''
    sources = [
        Source(
            name, len(x), count, *((x.bounds, x.open_shards) if isinstance(x, TarShards) else ())
        )
        for name, x, count in parts
    ]
    checksums = [x.checksums() for _, x, _ in parts if isinstance(x, TarShards)]
    return Interleaving(sources, shuffles), repr(([tuple(x) for x in sources], checksums))


def _all_lengths(dataset: Dataset, lengths: UserValue, limit: float | None) -> np.ndarray:
    if not isinstance(dataset, Mixture):
        return arguments.checked_lengths(lengths, dataset, limit)
    arguments.check_names('lengths', lengths, dataset.datasets)
    return np.concatenate(
        [
            arguments.checked_lengths(lengths[name], source, limit, f'lengths[{name!r}]')
            for name, source in dataset.datasets.items()
        ]
    )
