"""What a trainer tells the Loaders in its data, however deeply they are wrapped."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator


@dataclasses.dataclass(frozen=True, eq=False)
class LoaderContext:
    #: The run's seed, which all ranks share and a resume restores. None outside a trainer.
    seed: int | None = None
    is_evaluation: bool = False


_current: contextvars.ContextVar[LoaderContext | None] = contextvars.ContextVar(
    'loader_context', default=None
)
#: The open contexts of all threads. A prefetching thread inherits no context variable, so it uses
#: the newest of these.
_open: list[LoaderContext] = []


def current() -> LoaderContext:
    return _current.get() or (_open[-1:] or [LoaderContext()])[0]


def is_foreign_thread() -> bool:
    """Return whether a trainer is running, but in another thread than the caller's."""
    return _current.get() is None and bool(_open)


@contextlib.contextmanager
def entered(context: LoaderContext) -> Iterator[None]:
    token = _current.set(context)
    _open.append(context)
    try:
        yield
    finally:
        _open.remove(context)
        _current.reset(token)


def evaluating(seed: int | None = None) -> contextlib.AbstractContextManager[None]:
    """Tell Loaders that an evaluation runs. Without `seed`, they keep the current seed."""
    return entered(LoaderContext(current().seed if seed is None else seed, is_evaluation=True))


#: The Loaders that have begun to shuffle by the run's seed, while `refusing_twins` watches.
_unseeded: list[set[int]] = []


def note_unseeded(loader: object) -> None:
    for found in _unseeded:
        found.add(id(loader))


@contextlib.contextmanager
def refusing_twins() -> Iterator[None]:
    """Raise if the block, which loads the first batch, begins several Loaders without a seed."""
    _unseeded.append(found := set[int]())
    try:
        yield
    finally:
        _unseeded.pop()
    if len(found) > 1:
        raise ValueError(
            'train_dataset reads several Loaders without a seed side by side. They would all '
            'shuffle alike, and pair the same items in every epoch. Give each another seed, as in '
            'Loader(..., seed=1). If their items belong together, give them the same seed.'
        )
