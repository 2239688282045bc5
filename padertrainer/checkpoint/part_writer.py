"""Each rank writing its own part of a sharded checkpoint, through torch.distributed.checkpoint."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import distributed
from torch.distributed import checkpoint as dcp

from padertrainer import _ranks
from padertrainer._nested import map_nested
from padertrainer._ranks import connection
from padertrainer._types import Checkpoint, Untyped
from padertrainer.checkpoint import files, parts


class _Planner(dcp.DefaultSavePlanner):
    """Writes each host copy at the offsets of the shard that it was copied from."""

    def __init__(self, items: list[dcp.WriteItem]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._items = items

    def create_local_plan(self) -> dcp.SavePlan:
        self.plan = dcp.SavePlan(self._items)
        return self.plan

    def lookup_object(self, index: Untyped) -> torch.Tensor:
        return self.state_dict[index.fqn]


class PartWriter:
    """Writes the parts for one save of the file at `path`. All ranks must create one."""

    def __init__(self, path: Path) -> None:
        self._name = _ranks.from_first(parts.new_name(path.name))
        self._folder = path.parent / parts.FOLDER / self._name
        # Use a separate process group, because training uses the others during a background save.
        self._group = connection.group('saving')
        self._items: list[dcp.WriteItem] = []
        self._copies: dict[str, torch.Tensor] = {}
        self._keys: dict[int, str] = {}

    def add(self, sharded: Untyped, copy: torch.Tensor) -> torch.Tensor:
        """Note that `copy` holds this rank's part of `sharded`, and return an alias of it."""
        key, alias = str(len(self._copies)), copy.detach()
        self._items += sharded.__create_write_items__(key, sharded)
        self._copies[key], self._keys[id(alias)] = alias, key
        return alias

    def write(self, state: Checkpoint, check: Callable[[Checkpoint], None]) -> Checkpoint:
        """Write all ranks' parts to disk, and return `state` with markers for the shards."""
        self._together(lambda: check(state))
        writer = dcp.FileSystemWriter(self._folder, per_thread_copy_ahead=0)
        try:
            planner = _Planner(self._items)
            dcp.save(
                self._copies, storage_writer=writer, planner=planner, process_group=self._group
            )
        except dcp.CheckpointException as error:
            cause = next(iter(error.failures.values()))[0]
            raise OSError(
                f'Cannot write {self._folder}: {cause!r}. The earlier checkpoints are intact.'
            ) from error
        checksums = {name: x for own in self._together(self._checksums) for name, x in own.items()}
        return {
            **self._with_markers(state),
            'parts': {'folder': self._name, 'checksums': checksums},
        }

    def _checksums(self) -> dict[str, int]:
        rank = _ranks.rank()
        own = [*self._folder.glob(f'__{rank}_*'), *[self._folder / '.metadata'] * (rank == 0)]
        for folder in (self._folder, self._folder.parent):
            files.sync_folder(folder)
        return {path.name: parts.checksum(path) for path in own}

    def _together(self, work: Callable[[], Untyped]) -> list[Untyped]:
        """Return each rank's result of `work`, or raise the first error on all."""
        own: Untyped
        try:
            own = (work(), None)
        except Exception as error:
            own = (None, error)
        outcomes: list[Untyped] = [None] * _ranks.world_size()
        distributed.all_gather_object(outcomes, own, group=self._group)
        for _, failure in filter(lambda outcome: outcome[1], [own, *outcomes]):
            raise failure
        return [result for result, _ in outcomes]

    def _with_markers(self, state: Checkpoint) -> Checkpoint:
        keys = self._keys
        return map_nested(lambda x: {parts.MARKER: keys[id(x)]} if id(x) in keys else x, state)
