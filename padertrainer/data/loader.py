"""A loader whose batches are a pure function of seed and epoch."""

import hashlib
import math
import random
import struct
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch.utils import data

from padertrainer import _console, _random, _ranks
from padertrainer._checks import flag, is_number, whole, whole_or_none
from padertrainer._types import Dataset, Example, UserValue
from padertrainer.data import loader_context
from padertrainer.data.batching import ByCount, ByLength, Plan
from padertrainer.data.module import length


class Loader:
    """Batches of `dataset` that resume exactly, at once, and on any number of ranks.

    The batches of an epoch depend only on the seed and the number given to `set_epoch`. That
    includes the random numbers which `dataset` and `collate_fn` draw from the global generators of
    Python, NumPy and torch: the Loader seeds these for each batch and restores them afterwards. An
    evaluation always gets epoch 0.

    Under torchrun, rank 0 gets the first batch, rank 1 the second, and so on. Training leaves out
    the last batches of an epoch if there are not enough for every rank. An evaluation gets each
    item exactly once.

    :param dataset: Anything with a length and integer indices.
    :param batch_size: Items per batch, or their upper limit with `max_padded_length`. Without
        `batch_size` and `lengths`, the Loader yields single items.
    :param seed: With None, the Loader uses torch's seed on rank 0 at the start of the run.
        Checkpoints keep that seed.
    :param collate_fn: Turns a list of items into a batch. The default is torch's.
    :param lengths: The length of each item. Items of similar length are then batched together.
    :param max_padded_length: The limit for a batch's number of items times its longest length.
    :param workers: Processes that load ahead. Their number does not change the batches.
    :param drop_last: Leave out the items that do not fill a batch of `batch_size`.
    """

    def __init__(
        self,
        dataset: Dataset,
        batch_size: int | None = None,
        *,
        shuffle: bool = True,
        seed: int | None = None,
        collate_fn: Callable[[list[UserValue]], Example] | None = None,
        lengths: Sequence[float] | np.ndarray | torch.Tensor | None = None,
        max_padded_length: float | None = None,
        workers: int = 0,
        drop_last: bool = False,
    ) -> None:
        total = _checked_length(dataset)
        size = whole_or_none('batch_size', batch_size, 1)
        self._shuffles, drop_last = flag('shuffle', shuffle), flag('drop_last', drop_last)
        _check_batching(size, collate_fn, lengths is not None, max_padded_length, drop_last)
        if drop_last and size is not None and total < size:
            raise ValueError(
                f'drop_last=True leaves no batch: the dataset has {total} items, fewer than '
                f'batch_size={size}. Lower batch_size, or leave out drop_last.'
            )
        self.dataset = dataset
        self._seed = whole_or_none('seed', seed)
        self.workers = whole('workers', workers)
        self._collate = None
        if size is not None or lengths is not None:
            self._collate = collate_fn or data.default_collate
        self._batching = ByCount(total, size or 1, drop_last)
        settings = repr((total, size, self._shuffles, self._seed, drop_last)).encode()
        if lengths is not None:
            values = _checked_lengths(lengths, total, max_padded_length)
            limit = None if max_padded_length is None else float(max_padded_length)
            self._batching = ByLength(values, limit, size or total, drop_last, self._shuffles)
            settings += repr(limit).encode() + values.tobytes()
        self._checksum = zlib.crc32(settings)
        self._total, self._epoch = total, 0
        self._has_reported = False

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of the next iteration, and call the dataset's `set_epoch` if it has one.

        The trainer calls this before each epoch. In a loop of your own, call it yourself.
        """
        self._epoch = whole('epoch', epoch)
        if hasattr(self.dataset, 'set_epoch'):
            self.dataset.set_epoch(self._epoch)

    def __len__(self) -> int:
        """The number of batches that this rank gets. It is the same in every epoch."""
        return len(self._share(0))

    def __iter__(self) -> Iterator[Example]:
        return self.starting_at(0)

    def checksum(self) -> int:
        """Return a number that changes with any argument that decides the batches."""
        return self._checksum

    def _share(self, first: int) -> range:
        """Return the numbers of this rank's batches, if rank 0 starts with batch `first`."""
        end, ranks = len(self._batching), _ranks.world_size()
        if not loader_context.current().is_evaluation:
            end -= (end - first) % ranks
        return range(first + _ranks.rank(), end, ranks)

    def starting_at(self, batch: int) -> Iterator[Example]:
        """Iterate over the epoch from batch number `batch`, without loading the earlier ones.

        The number counts the batches of all ranks.
        """
        if not loader_context.current().is_evaluation:
            self._report_remainder(batch)
        return self.load(self._share(batch))

    def _seed_and_epoch(self) -> tuple[int, int]:
        now = loader_context.current()
        seed = self._seed if self._seed is not None else now.seed
        if seed is None:  # Outside a trainer, the ranks have no common seed, so they all use 0.
            seed = torch.initial_seed() if _ranks.world_size() == 1 else 0
        return seed, 0 if now.is_evaluation else self._epoch

    def plan(self) -> Plan:
        """Return the indices of the items in each batch of the present epoch, for all ranks."""
        seed, epoch = self._seed_and_epoch()
        return self._batching.plan(np.random.default_rng([epoch, seed]) if self._shuffles else None)

    def load(self, numbers: Sequence[int]) -> Iterator[Example]:
        """Iterate over the batches of the present epoch that have these numbers in `plan`."""
        if len(self.dataset) != self._total:
            raise ValueError(
                f'The dataset had {self._total} items when its Loader was built, and now has '
                f'{len(self.dataset)}. Build a new Loader whenever the dataset changes, for '
                'example in the train_dataset() of a DataModule.'
            )
        seed, epoch = self._seed_and_epoch()
        batches = _Batches(self.dataset, self.plan(), self._collate, f'{seed} {epoch}')
        if not self.workers or not numbers:
            return batches.in_this_process(numbers)
        # Give the DataLoader its own generator, so that it does not draw from the global one.
        options = {'num_workers': self.workers, 'generator': torch.Generator()}
        loader = data.DataLoader(batches, None, sampler=numbers, collate_fn=_unchanged, **options)  # type: ignore[arg-type]
        return iter(loader)

    def _report_remainder(self, first: int) -> None:
        count, ranks = len(self._batching), _ranks.world_size()
        if 0 < count < ranks:
            raise ValueError(
                f'The Loader has {count} batches for {ranks} ranks, but each rank needs at least '
                'one. Make the batches smaller, or use fewer ranks.'
            )
        if (left_out := (count - first) % ranks) and not self._has_reported:
            self._has_reported = True
            _console.say(
                f"The Loader leaves out {left_out} of an epoch's {count} batches, so that all "
                f'{ranks} ranks get the same number.'
            )

    def has_own_seed(self) -> bool:
        """Return whether `seed` was given. If not, the Loader follows the seed of the run."""
        return self._seed is not None


class _Batches(data.Dataset):
    """The batches of one epoch, by their number. Loading one seeds the global generators."""

    def __init__(
        self, dataset: Dataset, plan: Plan, collate: Callable[..., Example] | None, key: str
    ) -> None:
        self._dataset, self._plan, self._collate, self._key = dataset, plan, collate, key

    def __getitem__(self, number: int) -> Example:
        # Python and NumPy use one algorithm, so equal seeds would give them equal numbers.
        digest = hashlib.blake2b(f'{self._key} {number}'.encode(), digest_size=24).digest()
        for_python, for_torch, *for_numpy = struct.unpack('<QQII', digest)
        random.seed(for_python)
        np.random.seed(for_numpy)
        torch.default_generator.manual_seed(for_torch)
        indices, dataset = self._plan[number], self._dataset
        try:
            if self._collate is None:
                return dataset[indices[0]]
            if fetch_all := getattr(dataset, '__getitems__', None):
                return self._collate(fetch_all(indices))
            return self._collate([dataset[index] for index in indices])
        except StopIteration as error:
            # A StopIteration from the dataset would silently end the epoch.
            raise RuntimeError(
                f'Loading the items {indices} raised StopIteration. Look for a next() on an '
                'exhausted iterator in the dataset or in collate_fn.'
            ) from error

    def in_this_process(self, numbers: Sequence[int]) -> Iterator[Example]:
        if loader_context.is_foreign_thread():
            warnings.warn(
                'A Loader without workers runs in a prefetching thread. It seeds the global '
                'random generators while the model draws from them, so the run cannot be '
                'repeated. Remove the thread, and load ahead with Loader(..., workers=n).',
                stacklevel=2,
            )
        for number in numbers:
            yield _random.call_without_trace(self.__getitem__, number)


def _unchanged(batch: Example) -> Example:
    return batch


def _checked_length(dataset: Dataset) -> int:
    name = type(dataset).__name__
    if getattr(dataset, 'indexable', True) is False:
        raise TypeError(
            f'dataset, a lazy_dataset {name}, has no indices. Leave out its stages that shuffle, '
            'filter lazily, batch by length or prefetch. The Loader shuffles, batches and loads '
            'ahead itself.'
        )
    total = None if isinstance(dataset, (str, bytes, data.IterableDataset)) else length(dataset)
    if total is None or not hasattr(dataset, '__getitem__'):
        raise TypeError(
            f'dataset, a {name}, needs a length and integer indices. Give a list or a map-style '
            'Dataset. A stream or a DataLoader goes to the trainer directly, without a Loader.'
        )
    if isinstance(dataset, dict) and 0 not in dataset:
        raise TypeError(
            f'dataset, a {name}, has keys such as {list(dataset)[:3]}, not indices. Give one of '
            'its values, or list(dataset.values()).'
        )
    if not total:
        raise ValueError(f'dataset, a {name}, is empty. Check its paths and filters.')
    return total


def _check_batching(
    size: int | None, collate_fn: object, has_lengths: bool, limit: float | None, drop_last: bool
) -> None:
    if collate_fn is not None and not callable(collate_fn):
        raise TypeError(f'collate_fn={collate_fn!r} is not callable. Give a function of a list.')
    if limit is not None and not (is_number(limit) and 0 < limit < math.inf):
        raise ValueError(f'max_padded_length={limit!r} is not valid. Give a number above 0.')
    if limit is not None and not has_lengths:
        raise ValueError(f'max_padded_length={limit!r} needs lengths. Give one for each item.')
    if has_lengths and limit is None and size is None:
        raise ValueError(
            'lengths is given, but nothing limits the size of a batch. Add max_padded_length or '
            'batch_size.'
        )
    if collate_fn is not None and size is None and not has_lengths:
        raise ValueError('collate_fn is given, but the Loader yields single items. Add batch_size.')
    if drop_last and (size is None or limit is not None):
        raise ValueError(
            'drop_last=True needs batches of one size. Give batch_size without max_padded_length.'
        )


def _checked_lengths(lengths: UserValue, total: int, limit: float | None) -> np.ndarray:
    remedy = f'Give a number for each of the {total} items, such as [len(x) for x in dataset].'
    try:
        is_array = isinstance(lengths, (np.ndarray, torch.Tensor))
        values = np.array(lengths.tolist() if is_array else list(lengths), dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(f'lengths, a {type(lengths).__name__}, is not valid. {remedy}') from error
    if values.shape != (total,):
        raise ValueError(f'lengths has the shape {values.shape}. {remedy}')
    if len(bad := np.flatnonzero(~np.isfinite(values) | (values < 0))):
        raise ValueError(f'lengths[{bad[0]}] is {values[bad[0]]:g}. Give numbers >= 0.')
    if limit is not None and len(long := np.flatnonzero(values > limit)):
        worst = int(values.argmax())
        raise ValueError(
            f'Item {worst} has the length {values[worst]:.10g}, above max_padded_length={limit!r} '
            f'(items above it: {len(long)}). Raise the limit, or cut or remove such items.'
        )
    return values
