"""The processes that load a Loader's batches.

Each pass finds the dataset as the main process has it, so a hook's change reaches the workers, and
what a worker changes in its copy lasts for that pass only. Starting workers takes a tenth of a
second with fork and seconds with spawn, so a run keeps them where that rule allows it.
"""

# ruff: noqa: SLF001 (torch has no public way to end a DataLoader's workers)
import contextlib
import contextvars
import hashlib
import inspect
import io
import itertools
import multiprocessing
import pickle
import types
from collections.abc import Iterator, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import NamedTuple

import numpy as np
import torch
from torch.utils import data

from padertrainer._types import Dataset, Untyped, UserValue
from padertrainer.data.loading import Batches, Loaded, Source
from padertrainer.data.position.search import is_users_module, names_in
from padertrainer.data.transport import Pickled

#: Comparing a larger dataset would take longer than a fork.
_MOST_COMPARED_BYTES = 1_000_000


def _loader(dataset: Dataset, tasks: Untyped, count: int, **options: Untyped) -> data.DataLoader:
    # With a generator of its own, the DataLoader does not draw from the global one.
    options.update(num_workers=count, collate_fn=Pickled, generator=torch.Generator())
    return data.DataLoader(dataset, None, sampler=tasks, **options)


class _SmallBuffer(io.BytesIO):
    def write(self, content: UserValue) -> int:
        if self.tell() + memoryview(content).nbytes > _MOST_COMPARED_BYTES:
            raise OverflowError
        return super().write(content)


class _SmallPickler(pickle.Pickler):
    """Pickles the user's classes and functions with the variables that they use, to compare."""

    def reducer_override(self, value: UserValue) -> UserValue:
        size = value.untyped_storage().nbytes() if torch.is_tensor(value) else 0
        if max(size, value.nbytes if isinstance(value, np.ndarray) else 0) > _MOST_COMPARED_BYTES:
            raise OverflowError  # before it is copied
        if isinstance(value, (staticmethod, classmethod, property)):
            return str, (), (value.fget if isinstance(value, property) else value.__func__,)
        if isinstance(value, (type, types.FunctionType)) and is_users_module(value.__module__):
            return str, (value.__qualname__,), _variables(value)
        return NotImplemented


def _variables(owner: type | types.FunctionType) -> list[UserValue]:
    if isinstance(owner, type):
        own = [x for name, x in vars(owner).items() if inspect.isfunction(x) or name[:2] != '__']
        return [owner.__bases__, *(x for x in own if type(x).__module__ != '_abc')]
    names = names_in(owner.__code__)
    used = [cell.cell_contents for cell in owner.__closure__ or ()]
    used += [owner.__globals__[name] for name in names if name in owner.__globals__]
    for module in [x for x in used if inspect.ismodule(x) and is_users_module(x.__name__)]:
        used += [vars(module)[name] for name in names if name in vars(module)]
    return [owner.__defaults__, *(x for x in used if not inspect.ismodule(x))]


def _checksum(source: Source | None) -> bytes | None:
    """Return None for a dataset that is large or cannot be pickled."""
    try:
        _SmallPickler(buffer := _SmallBuffer()).dump(source)
    except Exception:
        return None
    return hashlib.sha256(buffer.getvalue()).digest()


class _Receiver(data.Dataset):
    """A worker's first task in a pass brings the epoch, and the dataset unless it is inherited."""

    def __init__(self, inherited: Source | None) -> None:
        self._inherited: UserValue = inherited
        self._batches: Batches | None = None

    def __getitem__(self, task: tuple[int | None, bytes | None]) -> Loaded | bytes | None:
        number, news = task
        if news is not None:
            self._batches = None  # so that there are never two datasets in memory
            source, epoch = pickle.loads(news)
            self._batches = Batches(source or self._inherited, epoch)
        if number is None:
            return _checksum(self._inherited)
        assert self._batches is not None
        return self._batches[number]


class _Team(NamedTuple):
    loader: data.DataLoader
    #: Forked workers have inherited this dataset, with this checksum. Spawned ones take any.
    dataset: Dataset = None
    checksum: bytes | None = None


class Workers:
    """The workers of a run: those that wait for their next pass, and all that were started."""

    def __init__(self) -> None:
        self.idle: list[_Team] = []
        self.started: list[Untyped] = []
        #: A user's hook may change what no checksum shows, such as the environment.
        self.keeps_forked = False

    def end(self, iterator: Untyped) -> None:
        iterator._shutdown_workers()
        self.started[:] = [x for x in self.started if x is not iterator]

    def take(self, count: int, dataset: Dataset, checksum: bytes | None) -> data.DataLoader | None:
        for team in self.idle:
            if team.loader.num_workers == count and team.dataset is dataset:
                self.idle[:] = [x for x in self.idle if x is not team]
                if team.checksum == checksum:
                    return team.loader
                self.end(team.loader._iterator)
                break
        return None


_of_the_run: contextvars.ContextVar[Workers | None] = contextvars.ContextVar('kept', default=None)


@contextlib.contextmanager
def kept() -> Iterator[Workers]:
    """Within the block, workers serve one pass after another. None outlives it."""
    token = _of_the_run.set(workers := Workers())
    try:
        yield workers
    finally:
        _of_the_run.reset(token)
        for iterator in list(workers.started):
            workers.end(iterator)


def forks() -> bool:
    method = multiprocessing.get_start_method(True) or multiprocessing.get_all_start_methods()[0]
    return method == 'fork'


def load(batches: Batches, numbers: Sequence[int], count: int, needs_new: bool) -> Iterator[Loaded]:
    """Yield `batches[n]` for each number, from `count` workers."""
    workers, inherits, dataset, checksum = _of_the_run.get(), forks(), None, None
    tasks: list[tuple[int | None, bytes | None]] = []
    if workers is not None and not needs_new:
        if inherits and workers.keeps_forked:
            dataset, checksum = batches.source.dataset, _checksum(batches.source)
        if checksum or not inherits:
            news = (None if inherits else batches.source, batches.epoch)
            # A lock or a shared value can be pickled only for a process that is about to start.
            with contextlib.suppress(RuntimeError):
                tasks = [  # torch hands out the tasks in turn
                    (number, bytes(ForkingPickler.dumps(news)) if place < count else None)
                    for place, number in enumerate(numbers)
                ]
    if workers is None or not tasks:
        return _pass(iter(_loader(batches, numbers, count)), len(numbers), workers or Workers())
    loader = workers.take(count, dataset, checksum)
    if loader is None:
        receiver = _Receiver(batches.source if inherits else None)
        loader = _loader(receiver, [], count, persistent_workers=True)
    # At the end, each forked worker tells whether it has changed its copy.
    loader.sampler[:] = tasks + [(None, None)] * count * inherits  # type: ignore[index]
    return _pass(iter(loader), len(numbers), workers, _Team(loader, dataset, checksum))


def _pass(
    iterator: Untyped, length: int, workers: Workers, team: _Team | None = None
) -> Iterator[Loaded]:
    def batches() -> Iterator[Loaded]:
        is_unchanged = False
        try:
            yield from itertools.islice(iterator, length)
            is_unchanged = team is not None and all(x == team.checksum for x in iterator)
        finally:
            if team is not None and is_unchanged:
                workers.idle.append(team)
            else:
                workers.end(iterator)

    if iterator not in workers.started:
        workers.started.append(iterator)
    return batches()
