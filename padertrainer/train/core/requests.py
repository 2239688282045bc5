"""One queue for all that hooks, signals and other ranks ask of a run."""

import dataclasses
import enum
from collections.abc import Callable
from typing import ClassVar, TypeVar, cast

from padertrainer._types import Untyped
from padertrainer.checkpoint.retention import LATEST, iteration_of
from padertrainer.train.faults.stopping import is_stop
from padertrainer.train.hooks.services import Phase

R = TypeVar('R', bound='Request')


@dataclasses.dataclass(frozen=True)
class Request:
    """A feature adds a subclass, and gives its handler to `Requests.handle`."""

    #: Requests are served in ascending order.
    order: ClassVar[int]

    def merged(self: R, other: R) -> R:
        """Return the one request that stands for two of the same kind."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Rollback(Request):
    order = 10
    #: 'best', or the path of a file as seen from the checkpoint folder.
    to: str = LATEST
    lr_factor: float = 1.0

    def merged(self, other: 'Rollback') -> 'Rollback':
        """The earliest file wins, then 'best', then the latest file."""

        def key(x: Rollback) -> tuple[int, int, float]:
            return {'best': 1, LATEST: 2}.get(x.to, 0), iteration_of(x.to) or 0, x.lr_factor

        return min(self, other, key=key)


@dataclasses.dataclass(frozen=True)
class Save(Request):
    order = 20
    #: Whether only a stop or a signal causes it, so that an uninterrupted run would lack it.
    is_extra: bool = False

    def merged(self, other: 'Save') -> 'Save':
        return Save(self.is_extra and other.is_extra)


@dataclasses.dataclass(frozen=True)
class Stop(Request):
    """It has no handler and stays in the queue, as the loop itself ends on it."""

    order = 30
    #: The number of the signal that has caused it, or 0.
    signal: int = 0

    def merged(self, other: 'Stop') -> 'Stop':
        return Stop(max(self.signal, other.signal))


class When(enum.Enum):
    NOW = enum.auto()
    #: At once in one process. With several ranks later, because the others may not have asked.
    NOW_IF_ALONE = enum.auto()
    LATER = enum.auto()
    REFUSE = enum.auto()


#: When `trainer.save_checkpoint()` and `trainer.load_checkpoint()` act, by the phase of the run.
SAVING = {
    Phase.OPENING: When.LATER,
    Phase.BOUNDARY: When.NOW_IF_ALONE,
    Phase.UPDATING: When.LATER,
    Phase.SERVING: When.NOW,
    Phase.CHECKPOINTING: When.LATER,
    Phase.ENDED: When.NOW_IF_ALONE,
    Phase.FAILED: When.REFUSE,
}
LOADING = {phase: When.NOW for phase in SAVING} | {
    Phase.UPDATING: When.LATER,
    Phase.CHECKPOINTING: When.LATER,
}


class Requests:
    """Anybody may add a request at any time. It is served between two updates.

    With several ranks, a request is served only once all ranks know of it. The strategy sees to
    that with `need_agreement` and `accept`.
    """

    def __init__(self) -> None:
        self.pending: dict[type[Request], Request] = {}
        self._agreed = self.pending  # in one process, all are
        self._handlers: dict[type[Request], Callable[[Untyped], None]] = {}
        #: Serve the agreed requests of the given kinds, by default of all. It can be wrapped.
        self.serve: Callable[..., bool] = self.serve_agreed

    def handle(self, kind: type[R], handler: Callable[[R], None]) -> None:
        self._handlers[kind] = handler

    def add(self, request: Request, is_agreed: bool = False) -> None:
        """Queue `request`. Pass `is_agreed` where all ranks make this call together."""
        for queue in (self.pending, self._agreed) if is_agreed else (self.pending,):
            earlier = queue.get(type(request))
            queue[type(request)] = request if earlier is None else earlier.merged(request)

    def get(self, kind: type[R]) -> R | None:
        return cast('R | None', self.pending.get(kind))

    def drop(self, kind: type[Request]) -> bool:
        """Take a request out of the queue, and return whether there was one."""
        was_pending = kind in self.pending
        self.pending.pop(kind, None)
        self._agreed.pop(kind, None)
        return was_pending

    @property
    def signal(self) -> int:
        return (self.get(Stop) or Stop()).signal

    def absorb(self, error: Exception) -> None:
        """Turn a StopTraining into a request, and raise any other error again."""
        if not is_stop(error):
            raise error
        self.add(Stop())

    def need_agreement(self) -> None:
        self._agreed = {}

    def accept(self, requests: list[Request]) -> None:
        """Add the requests of all ranks, which are now known to each of them."""
        for request in requests:
            self.add(request, is_agreed=True)

    def serve_agreed(self, *kinds: type[Request]) -> bool:
        """Call the handlers in order, and return whether any was called."""
        has_served = False
        for kind in kinds or sorted(self._handlers, key=lambda kind: kind.order):
            if (request := self._agreed.pop(kind, None)) is not None:
                if self.pending.get(kind) == request:  # else this rank has asked for more since
                    del self.pending[kind]
                self._handlers[kind](request)
                has_served = True
        return has_served
