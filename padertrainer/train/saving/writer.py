"""From a trainer's state to the checkpoint store: snapshots, background writes and rankings."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from padertrainer import _console, _ranks, _tensors
from padertrainer._types import Checkpoint, Device, UserOptimizer
from padertrainer.checkpoint import encoding, files, placement, ranking, recovery
from padertrainer.checkpoint.background import Snapshots
from padertrainer.checkpoint.ranking import Ranker
from padertrainer.checkpoint.retention import Cause
from padertrainer.checkpoint.store import Retention, Store
from padertrainer.checkpoint.weights import get_weights
from padertrainer.train.distributed import meta_model
from padertrainer.train.faults.finite_state import StateCheck
from padertrainer.train.optimizer import by_name

if TYPE_CHECKING:
    from padertrainer.checkpoint.part_writer import PartWriter
    from padertrainer.train.trainer import Trainer

#: A model with fewer bytes of parameters and buffers is written at once: a copy would not pay.
BACKGROUND_BYTES = 8_000_000


class Writer:
    """Owns the store and the write in the background. Only rank 0 commits and deletes.

    `on_saved` is called with the path of each file, in the training thread, once it is durable.
    """

    def __init__(
        self, trainer: Trainer, on_saved: Callable[[Path], None] = lambda path: None
    ) -> None:
        self._trainer, self._on_saved = trainer, on_saved
        self._job: tuple[Future[None], Path] | None = None
        self._snapshots = Snapshots()
        self._check: StateCheck | None = None
        self._is_large = self._is_on_device = False
        self._later_files_are_abandoned = False
        self._last_file: Path | None = None
        #: Whether the folder was moved or deleted while the last file was being written.
        self.has_lost_a_write = False

    @property
    def folder(self) -> Path:
        return self._trainer.storage_dir / 'checkpoints'

    @functools.cached_property
    def store(self) -> Store:
        """The store is built on first use, so that it lists the folder once the lock is held."""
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
        in_store: bool,
        retention: Retention | None,
        background: bool,
    ) -> None:
        """Write what `compose` returns. Unless `in_store`, it is neither linked nor rotated."""
        self.wait()
        meta_model.materialize(self._trainer)
        model, optimizer = self._trainer.model, self._trainer.optimizer
        in_parts = in_store and self._trainer.sharded_checkpoints
        in_parts = in_parts and any(map(_tensors.is_sharded, model.parameters()))
        check = self._check or self.note_initial_weights(model)
        # Once the main thread has ended, Python takes no more work for an executor.
        background = background and self._is_large and threading.main_thread().is_alive()
        if in_parts and not self._is_on_device and meta_model.stays_sharded(model):
            background = False  # the copy would double the memory that the model trains in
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
            state['store'] = self.store.plan(path.name, retention or Retention(), abandons)
        in_run = retention is not None  # only a run can save again if the folder vanishes
        if background:
            executor = ThreadPoolExecutor(1, 'checkpoint writer')
            arguments = (state, path, check, writer, _coming_state(optimizer), in_run)
            self._job = (executor.submit(self._write, *arguments), path)
            executor.shutdown(wait=False)  # its thread ends with the write
        else:
            self._write(state, path, check, writer, [], in_run)
            self._announce(path)

    def _announce(self, path: Path) -> None:
        if _ranks.rank() == 0 and not self.has_lost_a_write:
            self._on_saved(path)

    @contextlib.contextmanager
    def _watching_the_folder(self) -> Iterator[None]:
        """If the folder is moved or deleted during the block, note that and ignore the error."""
        try:
            descriptor = os.open(self.folder, os.O_RDONLY)
        except OSError:  # the first save creates it
            self.has_lost_a_write |= self._last_file is not None and not self.folder.exists()
            yield
            return
        try:
            yield
        except OSError:
            if _is_at(descriptor, self.folder):
                raise
        finally:
            self.has_lost_a_write |= not _is_at(descriptor, self.folder)
            os.close(descriptor)

    def _write(
        self,
        state: Checkpoint,
        path: Path,
        check: StateCheck,
        writer: PartWriter | None,
        coming: list[torch.Tensor],
        is_watched: bool,
    ) -> None:
        if writer is None:
            check(state)
        if writer is None and 'store' not in state:
            return files.save(state, path)
        with self._watching_the_folder() if is_watched else contextlib.nullcontext():
            state = state if writer is None else writer.write(state, check)
            if _ranks.rank() == 0:
                self.store.commit(state)
                self._last_file = path
                self._snapshots.reserve(coming)

    def poll(self) -> None:
        if self._job is not None and self._job[0].done():
            self.wait()

    def wait(self) -> None:
        """Return once the background write is done, and raise its error."""
        if self._job is not None:
            (job, path), self._job = self._job, None
            job.result()
            self._announce(path)

    def has_vanished(self) -> bool:
        """Whether the folder, or all in it, was deleted or moved since the last save."""
        if self._job is not None:
            return False
        if self.has_lost_a_write or self._last_file is None or self._last_file.exists():
            return self.has_lost_a_write
        # padertorch's validation hook deletes files before the next save, but leaves the links.
        return not (self.folder.is_dir() and any(self.folder.iterdir()))

    def start_in_empty_folder(self, rankers: Sequence[Ranker]) -> None:
        self._last_file, self.has_lost_a_write = None, False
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
        return path, meta_model.read_for_training(self._trainer, path, map_location)

    def abandon_later(
        self, target: str, rankers: Sequence[Ranker], before: list[list[recovery.Entry]]
    ) -> None:
        """After a rollback, have the next save delete the later files, and mend the rankings.

        `target` is the file that was loaded, and `before` are the rankings from before that.
        """
        self._later_files_are_abandoned, self._last_file = True, None
        loaded = [ranker.ckpt_ranking for ranker in rankers]
        arguments = (target, self._trainer.iteration, loaded, before)
        rankings = _ranks.on_first(lambda: recovery.rankings_after_rollback(self.store, *arguments))
        for ranker, entries in zip(rankers, rankings, strict=True):
            ranker.ckpt_ranking[:] = entries

    def recover(self, path: Path, checkpoint: Checkpoint, rankers: Sequence[Ranker]) -> Cause:
        """After loading `path` for a resume, finish its save and return why it was saved."""

        def tidy() -> tuple[Cause, set[str]]:
            cause = self.store.recover(path, checkpoint)
            return cause, recovery.files_after_resume(self.store, path.name, rankers)

        (cause, present), self._last_file = _ranks.on_first(tidy), path
        for ranker in rankers:
            ranking.keep_only(ranker, present)
        _ranks.on_first(lambda: self.store.link(ranking.links(rankers)))
        return cause

    def keep_former_best(self, link: str, name: str | None) -> None:
        """Before a ranking starts anew, give its best file a link that no save changes."""
        if name and _ranks.rank() == 0 and (self.folder / name).is_file():
            former = f'ckpt_former_{link[len("ckpt_") : -len(".pth")]}_{name[len("ckpt_") :]}'
            # The run may write that name again: at this iteration, or after a rollback.
            files.duplicate(self.folder / name, self.folder / former)
            _console.say(f'The ranking starts anew. Its best checkpoint stays as {former}.')


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except OSError:
        return False


def _coming_state(optimizer: UserOptimizer) -> list[torch.Tensor]:
    """Return a tensor like each that a fresh optimizer will have added by the next save."""
    return [
        parameter
        for wrapper in by_name(optimizer).values()
        if not wrapper.optimizer.state
        for group in wrapper.optimizer.param_groups
        for parameter in group['params'] * (2 if 'betas' in group else bool(group.get('momentum')))
        if parameter.requires_grad and not _tensors.is_sharded(parameter)
    ]


def _on_host(
    snapshots: Snapshots, always_copy: bool, writer: PartWriter | None, tensor: torch.Tensor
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
