"""From a trainer's state to the checkpoint store: snapshots, background writes and rankings."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from padertrainer import _ranks, _tensors
from padertrainer._types import Checkpoint, Device, UserOptimizer
from padertrainer.checkpoint import encoding, files, placement, ranking
from padertrainer.checkpoint.background import Job, Snapshots
from padertrainer.checkpoint.ranking import Ranker
from padertrainer.checkpoint.retention import iteration_of
from padertrainer.checkpoint.store import Store
from padertrainer.checkpoint.weights import get_weights
from padertrainer.train.faults.finite_state import StateCheck
from padertrainer.train.hooks import Roles
from padertrainer.train.optimizer import by_name

if TYPE_CHECKING:
    from padertrainer.checkpoint.part_writer import PartWriter

#: A model with fewer bytes of parameters and buffers is written at once: a copy would not pay.
BACKGROUND_BYTES = 8_000_000


@dataclasses.dataclass
class Retention:
    """Which files a run wants linked and kept. Outside a run nothing is deleted."""

    roles: Roles
    keep_last: int | None
    #: Further files to keep.
    held: Sequence[str] = ()

    def newest_to_keep(self) -> int | None:
        limits = [ranker.max_checkpoints for ranker in self.roles.validations]
        return 1 if self.keep_last is None and limits and None not in limits else self.keep_last

    def wanted(self, saving: str) -> set[str]:
        """Called before the file `saving` takes the hooks' state, which this may change."""
        for ranker in self.roles.validations:
            ranking.trim(ranker, saving)
        ranked = {name for ranker in self.roles.validations for name, _ in ranker.ckpt_ranking}
        return ranked.union(self.held, *(files_of(saving) for files_of in self.roles.kept_files))


class Checkpointer:
    """Owns the store and the write in the background. Only rank 0 commits and deletes.

    `on_saved` is called with the path of each file, in the training thread, once it is durable.
    """

    def __init__(self, storage_dir: Path, on_saved: Callable[[Path], None]) -> None:
        self.folder = storage_dir / 'checkpoints'
        self._on_saved = on_saved
        self._job: tuple[Job, Path] | None = None
        self._snapshots = Snapshots()
        self._check: StateCheck | None = None
        self._is_large = self._is_on_device = False
        self._later_files_are_abandoned = False
        self._last_file: Path | None = None

    @functools.cached_property
    def store(self) -> Store:
        """It lists the folder when it is first needed, and so once the lock is held."""
        return Store(self.folder)

    def note_initial_weights(self, model: torch.nn.Module) -> StateCheck:
        tensors = [x for x in get_weights(model).values() if isinstance(x, torch.Tensor)]
        self._is_large = sum(x.numel() * x.element_size() for x in tensors) >= BACKGROUND_BYTES
        self._is_on_device = not all(x.is_cpu for x in tensors)
        self._check = StateCheck(model)
        return self._check

    # Saving

    def save(
        self,
        path: Path,
        compose: Callable[[], Checkpoint],
        model: torch.nn.Module,
        optimizer: UserOptimizer,
        in_store: bool,
        retention: Retention | None,
        background: bool,
        in_parts: bool,
    ) -> None:
        """Write what `compose` returns. Unless `in_store`, it is neither linked nor rotated.

        With `in_parts`, each rank writes what it holds of the sharded tensors.
        """
        self.wait()
        check = self._check or self.note_initial_weights(model)
        wanted = retention.wanted(path.name) if retention else set()
        background = background and self._is_large
        snapshots = self._snapshots if background or self._is_on_device else Snapshots()
        state = encoding.encode(compose())
        if self._is_on_device:
            placement.note(state)
        writer = None
        if in_parts:
            from padertrainer.checkpoint.part_writer import PartWriter  # slow to import

            writer = PartWriter(path)
        state = encoding.encode(state, functools.partial(_on_host, snapshots, background, writer))
        snapshots.finish()
        if in_store:
            abandons, self._later_files_are_abandoned = self._later_files_are_abandoned, False
        if _ranks.rank() != 0 and writer is None:
            return
        if in_store and _ranks.rank() == 0:
            links = ranking.links(retention.roles.validations) if retention else {}
            keep_last = retention.newest_to_keep() if retention else None
            state['store'] = self.store.plan(path.name, links, wanted, keep_last, abandons)
        if background:
            coming = _coming_state(optimizer)
            self._job = (Job(lambda: self._write(state, path, check, writer, coming)), path)
        else:
            self._write(state, path, check, writer, [])
            self._announce(path)

    def _announce(self, path: Path) -> None:
        if _ranks.rank() == 0:
            self._on_saved(path)

    def _write(
        self,
        state: Checkpoint,
        path: Path,
        check: StateCheck,
        writer: 'PartWriter | None',
        coming: list[torch.Tensor],
    ) -> None:
        if writer is None:
            check(state)
        else:
            state = writer.write(state, check)
        if _ranks.rank() != 0:
            return
        if 'store' in state:
            self.store.commit(state)
            self._last_file = path
        else:
            files.save(state, path)
        self._snapshots.reserve(coming)

    def poll(self) -> None:
        if self._job is not None and not self._job[0].is_alive():
            self.wait()

    def wait(self) -> None:
        """Return once the background write is done, and raise its error."""
        if self._job is not None:
            (job, path), self._job = self._job, None
            job.result()
            self._announce(path)

    def has_vanished(self) -> bool:
        """Whether the folder, or all in it, was deleted or moved since the last save."""
        if self._last_file is None or self._job is not None or self._last_file.exists():
            return False
        # padertorch's validation hook deletes files before the next save, but leaves the links.
        return not (self.folder.is_dir() and any(self.folder.iterdir()))

    def start_in_empty_folder(self, rankers: Sequence[Ranker]) -> None:
        self._last_file = None
        vars(self).pop('store', None)
        for ranker in rankers:
            ranking.keep_only(ranker, ())
        if _ranks.rank() == 0:
            warnings.warn(
                f'The checkpoints in {self.folder} are gone: the folder was moved or deleted. '
                'The present state is saved there anew, and the ranking starts again.',
                stacklevel=2,
            )

    def free_buffers(self) -> None:
        self._snapshots = Snapshots()

    # Loading

    def newest(self, map_location: Device) -> tuple[Path, Checkpoint]:
        if _ranks.world_size() == 1:
            return self.store.newest(map_location)
        path = _ranks.on_first(lambda: self.store.newest('meta')[0])  # so that all load the same
        return path, files.load(path, map_location)

    def existing(self, name: str | None) -> str:
        """Return `name` once all writes are done, or raise if there is no such file."""
        self.wait()
        if name is None or not (self.folder / name).is_file():
            raise FileNotFoundError(
                f'Cannot roll back: {self.folder} holds no {name or "ranked checkpoint"}. '
                'Ask only once it is saved, and keep it with keep_last or max_checkpoints.'
            )
        return name

    def abandon_later(self, iteration: int, rankers: Sequence[Ranker]) -> None:
        """After a rollback: the next save deletes the later files. Rank only what will be left."""
        self._later_files_are_abandoned, self._last_file = True, None
        names = _ranks.on_first(self.store.candidates)
        left = {name for name in names if (iteration_of(name) or 0) <= iteration}
        for ranker in rankers:
            ranking.keep_only(ranker, left)

    def recover(self, path: Path, checkpoint: Checkpoint, rankers: Sequence[Ranker]) -> None:
        """After loading `path` for a resume: finish its save, and rank only what is there."""

        def tidy() -> set[str]:
            self.store.recover(path, int(checkpoint['iteration']), checkpoint.get('store', {}))
            present = {file.name for file in self.folder.iterdir()}
            for ranker in rankers:
                self._check_best(ranker, path.name, present)
            return present

        present, self._last_file = _ranks.on_first(tidy), path
        for ranker in rankers:
            ranking.keep_only(ranker, present)
        _ranks.on_first(lambda: self.store.link(ranking.links(rankers)))

    def _check_best(self, ranker: Ranker, loaded: str, present: set[str]) -> None:
        """Take damaged files out of `present`, until the best of `ranker` is an intact one."""
        for name, _ in ranker.ckpt_ranking:
            if name == loaded or self.store.is_intact(name):
                return
            if self.store.restore_from_copy(name, ranking.link_of(ranker)):
                present.add(name)
                return
            present.discard(name)
            warnings.warn(
                f'The best checkpoint {name} is damaged or gone. The next takes its place.',
                stacklevel=2,
            )


def _coming_state(optimizer: UserOptimizer) -> list[torch.Tensor]:
    """Return a model of each tensor that a fresh optimizer will have added by the next save."""
    return [
        parameter
        for wrapper in by_name(optimizer).values()
        if not wrapper.optimizer.state
        for group in wrapper.optimizer.param_groups
        for parameter in group['params'] * (2 if 'betas' in group else bool(group.get('momentum')))
        if parameter.requires_grad and not _tensors.is_sharded(parameter)
    ]


def _on_host(
    snapshots: Snapshots, always_copy: bool, writer: 'PartWriter | None', tensor: torch.Tensor
) -> torch.Tensor | None:
    is_sharded = _tensors.is_sharded(tensor)
    own = _tensors.local(tensor) if is_sharded else tensor
    if is_sharded and writer is not None:
        return writer.add(
            tensor, snapshots.copy(own, own) if always_copy or not own.is_cpu else own
        )
    tensor = _tensors.unsharded(tensor)
    if _ranks.rank() != 0:
        return None
    # torch.save would write all the memory behind a view, such as a whole dataset.
    is_view = tensor.layout == torch.strided and tensor.untyped_storage().nbytes() > tensor.nbytes
    return snapshots.copy(tensor, own) if always_copy or is_view or not tensor.is_cpu else tensor
