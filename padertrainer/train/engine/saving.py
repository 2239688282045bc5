"""Between a trainer and its checkpoint store: what is saved, kept and rolled back."""

import contextlib
import functools
import warnings
from pathlib import Path
from typing import Any

import torch

from padertrainer import _ranks, _tensors
from padertrainer.checkpoint import encoding, files
from padertrainer.checkpoint.background import Job, Snapshots
from padertrainer.checkpoint.lock import locked
from padertrainer.checkpoint.retention import LATEST
from padertrainer.checkpoint.store import Store
from padertrainer.checkpoint.weights import get_weights
from padertrainer.summary import output
from padertrainer.summary.model_info import num_parameters
from padertrainer.train.engine import dispatch, resuming, state
from padertrainer.train.faults import guard
from padertrainer.train.hooks import ValidationHook
from padertrainer.train.hooks.base import is_a
from padertrainer.train.hooks.validation import validation_hooks
from padertrainer.train.optimizer import by_name

#: Parameters below this size are written at once: a thread and a copy would not pay.
BACKGROUND_BYTES = 8_000_000


def apply_checkpoint(trainer: Any, checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Load an encoded checkpoint into `trainer`, and return its 'run' entry."""
    checkpoint = encoding.decode(checkpoint)
    trainer._events.on_load_checkpoint(checkpoint)
    trainer.load_state_dict(checkpoint)
    run = checkpoint.get('run', {})
    state.set_triggers(trainer.hooks, run.get('triggers', {}))
    return run


def load_newest(trainer: Any, map_location: Any) -> None:
    run = trainer._run
    if run is not None and run.started:
        return run.saver.roll_back()
    store = Store(trainer.checkpoint_dir) if run is None else run.saver.store
    if run is None or not run.has_peers:
        path, checkpoint = store.newest(map_location)
    else:  # rank 0 chooses, so that all load the same
        path = _ranks.on_first(lambda: store.newest('meta')[0])
        checkpoint = files.load(path, map_location)
    with dispatch.listening(trainer):
        trainer._position = apply_checkpoint(trainer, checkpoint)
    if run is not None:
        run.saver.recover(path, checkpoint.get('store', {}))


def save_outside_run(trainer: Any, path: Path) -> None:
    saver = Saver(trainer)
    saver.start()
    in_store = path.parent == saver.store.folder
    lock = (
        locked(trainer.storage_dir) if in_store and trainer.rank == 0 else contextlib.nullcontext()
    )
    with dispatch.listening(trainer), lock:
        saver.save(path, resuming.last_position(trainer), in_store)


class Saver:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.store = Store(trainer.checkpoint_dir)
        #: Set to have a checkpoint saved in this `pre_step` round.
        self.wanted = False
        #: What `load_checkpoint` loads within a run.
        self.target = LATEST
        self.job: Job | None = None
        self._job_path = Path()
        self._rolled_back = False
        self._snapshots = Snapshots()
        self._masks: dict[str, bool] = {}
        self._is_large = False

    def start(self) -> None:
        """Look at the weights that the run starts with."""
        model = self._trainer.model
        parameters = {key for key, _ in model.named_parameters(remove_duplicate=False)}
        masks = guard.masks(get_weights(model)).items()
        self._masks = {key: has_nan and key not in parameters for key, has_nan in masks}
        self._is_large = num_parameters(model).total_bytes >= BACKGROUND_BYTES

    def _rankers(self) -> list[ValidationHook]:
        return validation_hooks(self._trainer.hooks)

    def _links(self) -> dict[str, str | None]:
        return {h._link: h.ckpt_ranking[0][0] if h.ckpt_ranking else None for h in self._rankers()}

    def _wanted(self) -> set[str]:
        """Return the files that a hook ranks, or would rank again after a back-off."""
        hooks = [hook for hook in self._trainer.hooks if is_a(hook, 'ValidationHook')]
        ranked = {name for hook in hooks for name, _ in hook.ckpt_ranking}
        return ranked.union(*(getattr(hook, '_best_of_others', ()) for hook in hooks))

    def _plan(self, name: str) -> dict[str, Any]:
        if self._trainer._run is None:  # only a run links the best and deletes
            return self.store.plan(name, {}, (), None, False)
        keep_last = self._trainer.keep_last
        limits = [hook.max_checkpoints for hook in self._rankers()]
        if keep_last is None and limits and None not in limits:
            keep_last = 1
        return self.store.plan(name, self._links(), self._wanted(), keep_last, self._rolled_back)

    def save(self, path: Path, run: Any, in_store: bool, background: bool = False) -> None:
        """Write the trainer's state, with `run` for an exact resume, to `path`.

        Unless `in_store` it is the user's own file, which is neither linked nor rotated.
        """
        self.wait()
        trainer = self._trainer
        for hook in self._rankers() if in_store and trainer._run is not None else ():
            hook._before_save(path.name, self._links())
        checkpoint = trainer.state_dict()
        if run is not None:
            checkpoint['run'] = run
        trainer._events.on_save_checkpoint(checkpoint)
        background = background and self._is_large
        snapshots = self._snapshots if background else Snapshots()
        checkpoint = encoding.encode(checkpoint, functools.partial(_on_host, snapshots, background))
        snapshots.finish()
        if _ranks.rank() == 0:
            if in_store:
                checkpoint['store'] = self._plan(path.name)
            expected = _coming_state(trainer) if background else []
            write = functools.partial(self._write, checkpoint, path, expected)
            if background:
                self.job, self._job_path = Job(write), path
            else:
                write()
                trainer._events.on_checkpoint_saved(path)
        if in_store:
            self.wanted = self._rolled_back = False

    def _write(self, checkpoint: dict[str, Any], path: Path, expected: list[Any]) -> None:
        guard.check_state(checkpoint, self._masks)
        if 'store' in checkpoint:
            self.store.commit(checkpoint)
        else:
            files.save(checkpoint, path)
        self._snapshots.reserve(expected)

    def poll(self) -> None:
        if self.job is not None and not self.job.is_alive():
            self.wait()

    def wait(self) -> None:
        """Return once the background write is done, and raise its error."""
        if self.job is not None:
            job, self.job = self.job, None
            job.result()
            self._trainer._events.on_checkpoint_saved(self._job_path)

    def roll_back(self) -> None:
        """Go back to `target`. The next save commits this, and deletes the later files."""
        trainer = self._trainer
        _ranks.on_first(self.wait)
        ranked = self._wanted()
        name, self.target = self.target, LATEST
        apply_checkpoint(trainer, files.load(self.store.folder / name))
        for hook in self._rankers():
            hook._keep_ranked(ranked | {name})
        trainer.train_timer.clear()
        trainer.model.create_snapshot = True
        output.forget_from(trainer.writer, trainer.iteration + 1, output.BACK_OFF)
        self.wanted = self._rolled_back = True

    def recover(self, path: Path, plan: dict[str, Any]) -> None:
        """After loading `path` for a resume: finish its save, and rank only what is there."""

        def tidy() -> set[str]:
            self.store.recover(path, self._trainer.iteration, plan)
            present = {file.name for file in self.store.folder.iterdir()}
            for hook in self._rankers():
                for name, _ in hook.ckpt_ranking:
                    if name == path.name or self.store.is_intact(name):
                        break
                    if self.store.restore_from_copy(name, hook._link):
                        present.add(name)
                        break
                    present.discard(name)
                    warnings.warn(
                        f'The best checkpoint {name} is damaged or gone. The next takes its place.',
                        stacklevel=2,
                    )
            return present

        present = _ranks.on_first(tidy)
        for hook in self._rankers():
            hook._keep_ranked(present)
        _ranks.on_first(lambda: self.store.link(self._links()))


def _coming_state(trainer: Any) -> list[torch.Tensor]:
    """Return a model of each tensor that a fresh optimizer will have added by the next save."""
    return [
        parameter
        for wrapper in by_name(trainer.optimizer).values()
        if not wrapper.optimizer.state
        for group in wrapper.optimizer.param_groups
        for parameter in group['params'] * (2 if 'betas' in group else bool(group.get('momentum')))
        if parameter.requires_grad and not _tensors.is_sharded(parameter)
    ]


def _on_host(snapshots: Snapshots, always_copy: bool, tensor: torch.Tensor) -> Any:
    tensor = _tensors.unsharded(tensor)
    if _ranks.rank() != 0:
        return None
    # torch.save would write all the memory behind a view, such as a whole dataset.
    is_view = tensor.layout == torch.strided and tensor.untyped_storage().nbytes() > tensor.nbytes
    return snapshots.copy(tensor) if always_copy or is_view or not tensor.is_cpu else tensor
