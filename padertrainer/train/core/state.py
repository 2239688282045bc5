"""The named parts that a run needs to go on exactly, besides the trainer's `state_dict`."""

import enum
from collections.abc import Callable, Mapping
from typing import NamedTuple

from padertrainer._types import Checkpoint, UserValue


class Reason(enum.Enum):
    """Why a checkpoint is loaded."""

    #: To go on where a run has stopped.
    RESUME = enum.auto()
    #: To go back within a run. The data and the random generators move on.
    ROLLBACK = enum.auto()
    #: To start another run from it, whose script may differ on purpose.
    BRANCH = enum.auto()


class _Part(NamedTuple):
    save: Callable[[], UserValue] | None
    loaders: Mapping[Reason, Callable[[UserValue], None]]
    per_rank: bool


class State:
    """Each owner of state registers it here once. Saving and loading then need not know it."""

    def __init__(self) -> None:
        self._parts: dict[str, _Part] = {}
        #: Whether a checkpoint of the present iteration exists.
        self.is_saved = False

    def add(
        self,
        name: str,
        save: Callable[[], UserValue] | None,
        loaders: Mapping[Reason, Callable[[UserValue], None]],
        per_rank: bool = False,
    ) -> None:
        """Register a part. It is loaded only for the reasons in `loaders`.

        A branch uses the loader for a resume, unless it has one of its own. A loader gets what
        `save` returned, or None if the checkpoint has no entry `name`. A part that saves nothing
        can use that to hear of a load.
        """
        if Reason.RESUME in loaders:
            loaders = {Reason.BRANCH: loaders[Reason.RESUME], **loaders}
        self._parts[name] = _Part(save, loaders, per_rank)

    def collect(self, per_rank: bool) -> Checkpoint:
        """Return by name the state of the parts that differ between ranks, or of the others."""
        return {
            name: part.save()
            for name, part in self._parts.items()
            if part.save is not None and part.per_rank == per_rank
        }

    def load(self, entries: Checkpoint, reason: Reason) -> None:
        """Load the parts in the order in which they were added."""
        for name, part in self._parts.items():
            if reason in part.loaders:
                part.loaders[reason](entries.get(name))
