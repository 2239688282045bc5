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
#: Those of all threads. A prefetching thread inherits no context, and gets the newest.
_open: list[LoaderContext] = []


def current() -> LoaderContext:
    return _current.get() or (_open[-1:] or [LoaderContext()])[0]


def is_foreign_thread() -> bool:
    """Whether a trainer is at work, but in another thread."""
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
    """Enter an evaluation; with the current seed, unless `seed` is given."""
    return entered(LoaderContext(current().seed if seed is None else seed, is_evaluation=True))
