"""What a trainer tells the Loaders in its data, however deeply they are wrapped."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator


@dataclasses.dataclass(frozen=True)
class Occasion:
    #: The run's seed, which all ranks share and a resume restores. None outside a trainer.
    seed: int | None = None
    is_evaluation: bool = False


_current = contextvars.ContextVar('occasion', default=Occasion())  # noqa: B039 (it is frozen)


def current() -> Occasion:
    return _current.get()


@contextlib.contextmanager
def entered(occasion: Occasion) -> Iterator[None]:
    token = _current.set(occasion)
    try:
        yield
    finally:
        _current.reset(token)


def evaluating(seed: int | None = None) -> contextlib.AbstractContextManager[None]:
    """Enter an evaluation; with the current seed, unless `seed` is given."""
    return entered(Occasion(current().seed if seed is None else seed, is_evaluation=True))
