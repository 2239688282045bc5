"""What hooks, signals and other ranks want from the run at its next resumable point."""

import dataclasses
import math
import os
import warnings
from pathlib import Path

from padertrainer import _ranks
from padertrainer._checks import is_number, suggestion
from padertrainer._types import PathLike
from padertrainer.checkpoint import files
from padertrainer.checkpoint.retention import LATEST, iteration_of
from padertrainer.train.faults.stopping import is_stop
from padertrainer.train.trigger import Clock


@dataclasses.dataclass(frozen=True)
class Rollback:
    #: 'best', or the path of a file as seen from the checkpoint folder.
    to: str = LATEST
    lr_factor: float = 1.0

    def reach(self) -> tuple[int, int, float]:
        """Of several requests the least wins: the earliest file, then best, then latest."""
        order = {'best': 1, LATEST: 2}.get(self.to, 0)
        return order, iteration_of(self.to) or 0, self.lr_factor


def checked_rollback(to: PathLike, lr_factor: float, run_folder: Path, ranks: bool) -> Rollback:
    """Return the request for the arguments of `roll_back`; `ranks` says whether any hook does."""
    if not (is_number(lr_factor) and 0 < lr_factor < math.inf):
        raise ValueError(f'lr_factor={lr_factor!r} is not valid. Give a number above 0.')
    if to == 'best' and not ranks:
        raise ValueError("to='best' needs a validation hook, which says what is best.")
    if to in ('latest', 'best'):
        return Rollback(LATEST if to == 'latest' else 'best', lr_factor)
    folder = run_folder / 'checkpoints'
    places = [folder / to, Path(to).expanduser()] if isinstance(to, (str, os.PathLike)) else []
    for path in (place.parent.resolve() / place.name for place in places):
        if path.is_file() and path.is_relative_to(run_folder):
            header = files.peek(path)
            if 'format_version' in header and header.keys().isdisjoint({'run', 'store'}):
                raise ValueError(
                    f'to={str(to)!r} was not saved at a resumable point, and may hold half an '
                    'update. Give a file ckpt_<iteration>.pth.'
                )
            return Rollback(os.path.relpath(path, folder), lr_factor)
    names = sorted(path.name for path in folder.glob('ckpt_*.pth'))[:9]
    raise ValueError(
        f'to={to!r} is no checkpoint of this run. {suggestion(to, ["latest", "best", *names])}'
    )


class Requests:
    """Anybody may add a request at any time. `agree` makes it known to all ranks."""

    def __init__(self, clock: Clock) -> None:
        self.stop = False
        self.save = False
        #: The number of the signal that ends the run, or 0.
        self.signal = 0
        self.rollback: Rollback | None = None
        self._agreed_rollback: Rollback | None = None
        #: Paths of the user's own that this rank was told to save to since the ranks last agreed.
        self._own_paths: list[str] = []
        self._clock = clock
        self._has_peers = _ranks.world_size() > 1

    @property
    def is_pending(self) -> bool:
        return bool(self.stop or self.save or self.signal or self.rollback or self._own_paths)

    def absorb(self, error: Exception) -> None:
        """Turn a StopTraining into a request; raise any other error again."""
        if not is_stop(error):
            raise error
        self.stop = True

    def roll_back(self, rollback: Rollback) -> None:
        self.rollback = min(filter(None, (self.rollback, rollback)), key=Rollback.reach)

    def take_rollback(self) -> Rollback | None:
        """Return the rollback that all ranks know of, which is then no longer requested."""
        rollback = self._agreed_rollback if self._has_peers else self.rollback
        if rollback is self.rollback:
            self.rollback = None
        self._agreed_rollback = None
        return rollback

    def forget_rollback(self) -> None:
        self.rollback = self._agreed_rollback = None

    def note_own_path(self, path: str) -> None:
        if self._has_peers:
            self._own_paths.append(path)

    def agree(self, has_more: bool = True, loads: bool = False) -> bool:
        """Share the requests and rank 0's time. Return whether all ranks have more data.

        All ranks must call it at the same place. `loads` marks the call of `load_checkpoint`.
        """
        if not self._has_peers:
            return has_more
        rare = self.rollback is not None or bool(self._own_paths)
        ended, loading, not_loading, stop, save, signal, others, seconds = _ranks.maxima(
            not has_more, loads, not loads, self.stop, self.save, self.signal, rare,
            self._clock.read() * (_ranks.rank() == 0),
        )  # fmt: skip
        if loading and not_loading:
            raise RuntimeError(
                'load_checkpoint acts at once here, so all ranks must call it. '
                'To go back from one rank, call trainer.roll_back().'
            )
        self.stop, self.save, self.signal = bool(stop), bool(save), int(signal)
        self._clock.hold(seconds)
        if others:
            self._share_rare_requests()
        return not ended

    def _share_rare_requests(self) -> None:
        rollbacks, paths = zip(*_ranks.gather((self.rollback, self._own_paths)), strict=True)
        self.rollback = min(filter(None, rollbacks), key=Rollback.reach, default=None)
        self._agreed_rollback = self.rollback
        unwritten, self._own_paths = [p for p in self._own_paths if p not in paths[0]], []
        for path in unwritten:
            warnings.warn(
                f'{path} was not saved: only rank 0 writes, and save_checkpoint was called with '
                f'this path on rank {_ranks.rank()} but not there. Call it on all ranks.',
                stacklevel=2,
            )
