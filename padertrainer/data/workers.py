"""The processes that load a Loader's batches.

Each pass gives its workers a new copy of the dataset, so a hook's change reaches them, and what a
worker changes in its copy lasts for that pass only. Forking is the cheapest way to such a copy. A
spawned worker takes seconds to start, so a run keeps those, and sends them the pickled dataset.
"""

# ruff: noqa: SLF001 (torch has no public way to end a DataLoader's workers)
import contextlib
import contextvars
import multiprocessing
import pickle
from collections.abc import Iterator, Sequence
from multiprocessing.reduction import ForkingPickler

import torch
from torch.utils import data

from padertrainer._types import Dataset, Untyped, UserValue

#: The batch's number, and for a worker's first batch in a pass the pickled dataset.
_Task = tuple[int, bytes | None]


def _unchanged(batch: UserValue) -> UserValue:
    return batch


def _loader(dataset: Dataset, tasks: Untyped, count: int, **options: Untyped) -> data.DataLoader:
    # With a generator of its own, the DataLoader does not draw from the global one.
    options.update(num_workers=count, collate_fn=_unchanged, generator=torch.Generator())
    return data.DataLoader(dataset, None, sampler=tasks, **options)


class _Receiver(data.Dataset):
    def __getitem__(self, task: _Task) -> UserValue:
        number, pickled = task
        if pickled is not None:
            self._dataset = None  # so that there are never two in memory
            self._dataset = pickle.loads(pickled)
        assert self._dataset is not None
        return self._dataset[number]


class _Workers:
    """The spawned workers that wait for their next pass, and all that were started."""

    def __init__(self) -> None:
        self.idle: list[data.DataLoader] = []
        self.started: list[Untyped] = []


_of_the_run: contextvars.ContextVar[_Workers | None] = contextvars.ContextVar('kept', default=None)


@contextlib.contextmanager
def kept() -> Iterator[None]:
    """Within the block, spawned workers serve one pass after another. None outlives it."""
    token = _of_the_run.set(workers := _Workers())
    try:
        yield
    finally:
        _of_the_run.reset(token)
        for iterator in workers.started:
            iterator._shutdown_workers()


def load(
    dataset: Dataset, numbers: Sequence[int], count: int, needs_new: bool = False
) -> Iterator[UserValue]:
    """Yield `dataset[n]` for each number, from `count` workers."""
    workers, tasks = _of_the_run.get(), None
    method = multiprocessing.get_start_method(True) or multiprocessing.get_all_start_methods()[0]
    if workers is not None and method != 'fork' and not needs_new:
        # A lock or a shared value can be pickled only for a process that is about to start.
        with contextlib.suppress(RuntimeError):
            tasks = [  # torch hands out the tasks in turn
                (number, bytes(ForkingPickler.dumps(dataset)) if place < count else None)
                for place, number in enumerate(numbers)
            ]
    if workers is None or tasks is None:
        return _until_done(iter(_loader(dataset, numbers, count)), workers)
    loader = next((x for x in workers.idle if x.num_workers == count), None)
    if loader is None:
        loader = _loader(_Receiver(), [], count, persistent_workers=True)
    else:
        workers.idle.remove(loader)
    loader.sampler[:] = tasks  # type: ignore[index]
    return _until_done(iter(loader), workers, loader)


def _until_done(
    iterator: Untyped, workers: _Workers | None, loader: data.DataLoader | None = None
) -> Iterator[UserValue]:
    def batches() -> Iterator[UserValue]:
        is_whole = False
        try:
            yield from iterator
            is_whole = True
        finally:
            if workers and loader is not None and is_whole:
                workers.idle.append(loader)
            else:
                iterator._shutdown_workers()
                if workers:
                    workers.started.remove(iterator)

    if workers and iterator not in workers.started:
        workers.started.append(iterator)
    return batches()
