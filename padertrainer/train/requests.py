"""One queue for all that hooks, signals and other ranks ask of a run."""

import dataclasses
import enum
import warnings
from typing import TypeVar, cast

from padertrainer import _ranks
from padertrainer._types import Untyped
from padertrainer.checkpoint.retention import FOR_GOOD, LATEST, iteration_of
from padertrainer.train.faults.stopping import is_stop
from padertrainer.train.hooks.services import Phase


@dataclasses.dataclass(frozen=True)
class Rollback:
    #: 'best', or the path of a file as seen from the checkpoint folder.
    to: str = LATEST
    lr_factor: float = 1.0

    def merged(self, other: 'Rollback') -> 'Rollback':
        """The earliest file wins, then 'best', then the latest file."""

        def key(x: Rollback) -> tuple[int, int, float]:
            return {'best': 1, LATEST: 2}.get(x.to, 0), iteration_of(x.to) or 0, x.lr_factor

        return min(self, other, key=key)


@dataclasses.dataclass(frozen=True)
class Save:
    #: Whether only a stop or a signal causes it, so that an uninterrupted run would lack it.
    is_extra: bool = False

    #: Who keeps the file, if a user or a user's hook has asked for it; see `retention.Keepers`.
    keeper: str | None = None
    is_timed: bool = False

    def merged(self, other: 'Save') -> 'Save':
        keeper = FOR_GOOD if other.keeper == FOR_GOOD else self.keeper or other.keeper
        return Save(self.is_extra and other.is_extra, keeper, self.is_timed and other.is_timed)


@dataclasses.dataclass(frozen=True)
class Failure:
    """An error that has left the training's state whole, so the run is saved before it ends."""

    text: str

    def merged(self, other: 'Failure') -> 'Failure':
        return self


@dataclasses.dataclass(frozen=True)
class Stop:
    """The run is to end. This request is never taken out, as the loop ends on finding it."""

    #: The number of the signal that has caused it, or 0.
    signal: int = 0

    def merged(self, other: 'Stop') -> 'Stop':
        return Stop(max(self.signal, other.signal))


@dataclasses.dataclass(frozen=True)
class Pause:
    """A signal has come that has a handler of its own. The run saves as for a stop."""

    signal: int

    def merged(self, other: 'Pause') -> 'Pause':
        return Pause(max(self.signal, other.signal))


@dataclasses.dataclass(frozen=True)
class Command:
    """What `padertrainer ask` has sent."""

    action: str
    factor: float

    def merged(self, other: 'Command') -> 'Command':
        return self  # rank 0 takes one command at a time


@dataclasses.dataclass(frozen=True)
class OwnPaths:
    """The paths that the ranks have given to `save_checkpoint`. Only rank 0 writes."""

    by_rank: frozenset[tuple[int, str]]

    def merged(self, other: 'OwnPaths') -> 'OwnPaths':
        return OwnPaths(self.by_rank | other.by_rank)

    def warn_of_unsaved(self) -> None:
        for rank, path in self.by_rank:
            if rank == _ranks.rank() and (0, path) not in self.by_rank:
                warnings.warn(
                    f'{path} was not saved: only rank 0 writes, and save_checkpoint was called '
                    f'with this path on rank {rank} but not there. Call it on all ranks.',
                    stacklevel=2,
                )


#: `merged` returns the one request that stands for two of the same kind.
Request = Rollback | Save | Failure | Stop | Pause | Command | OwnPaths
R = TypeVar('R', bound=Request)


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

    With several ranks, a request is served only once `Ranks.agree` has made it known to all.
    """

    def __init__(self) -> None:
        self.pending: dict[type, Request] = {}
        self._agreed = self.pending if _ranks.world_size() == 1 else {}
        #: This rank's own error, if it is the cause of a `Failure`.
        self.error: Exception | None = None

    def fail(self, error: Exception) -> None:
        self.error = error
        self.add(Failure(f'Rank {_ranks.rank()} has raised {type(error).__name__}: {error}'))

    def add(self, request: Request, is_agreed: bool = False) -> None:
        """Queue `request`. Pass `is_agreed` where all ranks make this call together."""
        for queue in (self.pending, self._agreed) if is_agreed else (self.pending,):
            earlier: Untyped = queue.get(type(request))
            queue[type(request)] = request if earlier is None else earlier.merged(request)

    def take(self, kind: type[R]) -> R | None:
        """Return the request of this kind that all ranks have agreed on, and unqueue it."""
        request = self._agreed.pop(kind, None)
        if request and self.pending.get(kind) == request:  # else this rank has asked for more since
            del self.pending[kind]
        return cast('R | None', request)

    def drop(self, kind: type[Request]) -> bool:
        """Take a request out of the queue, and return whether there was one."""
        was_pending = kind in self.pending
        self.pending.pop(kind, None)
        self._agreed.pop(kind, None)
        return was_pending

    @property
    def signal(self) -> int:
        stop, pause = self.pending.get(Stop, Stop()), self.pending.get(Pause, Pause(0))
        return cast('Stop', stop).signal or cast('Pause', pause).signal

    def absorb(self, error: Exception) -> None:
        """Turn a StopTraining into a request, and raise any other error again."""
        if not is_stop(error):
            raise error
        self.add(Stop())
