"""Finding bugs before the long job."""

from __future__ import annotations

import contextlib
import os
import tempfile
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from padertrainer import _console, _random, _ranks
from padertrainer._checks import whole
from padertrainer._types import Dataset, Device, PathLike, UserValue
from padertrainer.configurable import Configurable
from padertrainer.train.compute import devices
from padertrainer.train.optim.binding import follow_model

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer

__all__ = ['test_run', 'test_run_from_config']


def test_run(
    trainer: Trainer,
    train_iterator: Dataset,
    validation_iterator: Dataset,
    device: Device = None,
    test_with_known_iterator_length: bool = False,
    temporary_directory: str | os.PathLike[str] | None = None,
    *,
    deterministic_atol: float = 1e-5,
    deterministic_rtol: float = 1e-5,
    loss_atol: float = 1e-6,
    loss_rtol: float = 1e-6,
    virtual_minibatch_size: int | None = None,
) -> None:
    """Train twice for two updates, once with a resume, and print a checklist.

    Bugs that surely break training raise an AssertionError: a malformed review, a failing
    `modify_summary`, a missing metric, validation that is not deterministic, or a loss that does
    not change. Findings that may be intended, such as a parameter without a gradient, are warnings.

    Registered hooks are not called. Afterwards the trainer, the model, the data and the random
    state are as they were before.
    """
    from padertrainer.train.doctor.examination import Examination

    batches_per_update = trainer.virtual_minibatch_size
    if virtual_minibatch_size is not None:
        batches_per_update = whole('virtual_minibatch_size', virtual_minibatch_size, 1)
    device = devices.resolve(trainer.device if device is None else device)
    follow_model(trainer.optimizer, trainer.model)
    with (
        devices.in_use(device) as device,
        _folders(trainer, temporary_directory) as folders,
        _ranks.ending_all_on_error(),
    ):
        doctor = Examination(
            trainer, device, batches_per_update, folders, test_with_known_iterator_length
        )
        try:
            with _random.preserved(), _console.silenced(), _as_assertion():
                doctor.examine(
                    train_iterator,
                    validation_iterator,
                    (deterministic_rtol, deterministic_atol),
                    (loss_rtol, loss_atol),
                )
        finally:
            doctor.report()


def test_run_from_config(
    trainer_config: UserValue,
    train_iterator: Dataset,
    validation_iterator: Dataset,
    test_with_known_iterator_length: bool = False,
) -> None:
    """Build a trainer from its config, in a temporary folder, and do a `test_run`."""
    with tempfile.TemporaryDirectory() as folder, _random.preserved():
        trainer: UserValue = Configurable.from_config({**trainer_config, 'storage_dir': folder})
        test_run(
            trainer, train_iterator, validation_iterator, None, test_with_known_iterator_length
        )


# Keep pytest from collecting these functions in every test module that imports them.
test_run.__test__ = test_run_from_config.__test__ = False  # type: ignore[attr-defined]


@contextlib.contextmanager
def _folders(trainer: Trainer, given: PathLike | None) -> Iterator[tuple[Path, Path]]:
    parent, trainer.storage_dir = None, _ranks.from_first(trainer.storage_dir)
    if trainer.world_size > 1:  # use a folder beside the run's, which all machines can see
        parent = next(folder for folder in trainer.storage_dir.parents if folder.exists())
    with contextlib.ExitStack() as stack:

        def create() -> tuple[Path, Path]:
            name = stack.enter_context(tempfile.TemporaryDirectory(prefix='.test_run', dir=parent))
            first = Path(name, 'whole') if given is None else Path(given).expanduser()
            if first.exists() and any(first.iterdir()):
                raise ValueError(f'temporary_directory={given} holds files. Give an empty folder.')
            return first.resolve(), Path(name, 'resumed').resolve()

        yield _ranks.on_first(create)
        _ranks.barrier()  # wait until no rank reads from the folder any more


@contextlib.contextmanager
def _as_assertion() -> Iterator[None]:
    """Turn the trainer's ValueErrors and any error in `modify_summary` into AssertionErrors."""
    try:
        yield
    except Exception as error:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        if any(frame.f_code.co_name == 'modify_summary' for frame in frames):
            raise AssertionError(
                f'modify_summary failed with {error!r}. It is called for training and for '
                'validation, so let it check which keys are there.'
            ) from error
        is_ours = frames[-1].f_globals.get('__name__', '').startswith('padertrainer.')
        if is_ours and isinstance(error, ValueError):
            raise AssertionError(str(error)) from error
        raise
