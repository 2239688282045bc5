"""Folders for new runs, config files, and what runs have recorded."""

import os
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from padertrainer import _ranks
from padertrainer.checkpoint.files import write_bytes
from padertrainer.configurable import recursive_class_to_str, text
from padertrainer.history import results
from padertrainer.history.folder import RunFolder
from padertrainer.history.record import Record

__all__ = [
    'dump_config',
    'dumps_config',
    'get_new_storage_dir',
    'get_new_subdir',
    'load_config',
    'loads_config',
    'read_curves',
    'read_history',
    'read_results',
]


def get_new_subdir(
    basedir: str | os.PathLike[str],
    *,
    id_naming: str | Callable[[], Any] = 'index',
    mkdir: bool = True,
    prefix: str | None = None,
    suffix: str | None = None,
    consider_mpi: bool = False,
    dry_run: bool = False,
) -> Path:
    """Return an unused folder in `basedir`, named by 'index', 'time' or a function.

    Under torchrun all ranks must call it, and all get the folder that rank 0 picks.
    """
    options = {name: value for name, value in locals().items() if name != 'basedir'}
    from paderbox.io import new_subdir

    return _ranks.on_first(lambda: new_subdir.get_new_subdir(basedir, **options))


def get_new_storage_dir(
    experiment_name: str,
    *,
    id_naming: str | Callable[[], Any] = 'index',
    mkdir: bool = True,
    prefix: str | None = None,
    suffix: str | None = None,
    consider_mpi: bool = False,
    dry_run: bool = False,
) -> Path:
    """Return an unused folder in `$STORAGE_ROOT/<experiment_name>`; see `get_new_subdir`."""
    options = {name: value for name, value in locals().items() if name != 'experiment_name'}
    if not os.environ.get('STORAGE_ROOT'):
        raise KeyError('STORAGE_ROOT is not set. Export it as the folder that holds your runs.')
    return get_new_subdir(Path(os.environ['STORAGE_ROOT']) / experiment_name, **options)


def dumps_config(config: Any, format: str = '.yaml') -> str:
    """Return `config` as '.yaml' or '.json' text, with dotted paths for its factories."""
    config = recursive_class_to_str(config, sort=True)
    config.pop('__annotations__', None)  # from an annotated name in a sacred config scope
    return text.render(config, format)


def dump_config(config: Any, path: str | os.PathLike[str]) -> None:
    """Write `config` in the format that the suffix names; under torchrun on rank 0 only."""
    path = Path(path).expanduser()
    content = dumps_config(config, path.suffix).encode()
    if _ranks.rank() == 0:
        write_bytes(path, content)


def loads_config(content: str | bytes, format: str = '.yaml') -> Any:
    """Parse '.yaml' or '.json' text. Nothing that it names is imported or called."""
    return text.parse(content, format)


def load_config(path: str | os.PathLike[str]) -> Any:
    """Read a JSON or YAML file. Nothing that it names is imported or called."""
    return text.read(Path(path).expanduser())


def read_history(run: str | os.PathLike[str], *, abandoned: bool = False) -> dict[str, np.ndarray]:
    """Return arrays by name, with one entry for each update of the run in the folder `run`.

    Among them are 'iteration', 'loss', 'grad_norm' and 'lr'; :doc:`/reference/history` lists all.
    With `abandoned=True`, return instead the updates that rollbacks have abandoned.
    """
    return Record(run).columns(bool(abandoned))


def read_curves(run: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    """Return all scalars of a run as the arrays 'tag', 'iteration', 'epoch' and 'value'.

    Each point stands once, and those that a resume or a rollback has replaced are left out. 'epoch'
    is the number of epochs completed by then, or NaN where the folder cannot tell: in a padertorch
    run, and after the last update in the :doc:`record </reference/history>`.
    """
    folder = RunFolder(run)
    points = [(tag, *point) for tag, curve in folder.curves.points.items() for point in curve]
    iterations = np.array([point[1] for point in points], np.int64)
    epochs = np.array([folder.epochs.get(point[1], np.nan) for point in points], float)
    _warn_of_problems(folder)
    return {
        'tag': np.array([point[0] for point in points], str),
        'iteration': iterations,
        'epoch': epochs,
        'value': np.array([point[2] for point in points], float),
    }


def read_results(
    runs: Iterable[str | os.PathLike[str]] | str | os.PathLike[str],
) -> list[dict[str, Any]]:
    """Return one flat dict for each of the folders `runs`. No weights are loaded.

    It has 'run', 'state', 'iteration' and 'seed', the hparams by their names, the model's config as
    'model.<name>', 'validation/<scalar>' at the best checkpoint, and the 'test/<scalar>' that
    `Trainer.test` has stored for the run's present result. See :doc:`/howto/study`.
    """
    rows = []
    for run in [runs] if isinstance(runs, (str, os.PathLike)) else runs:
        rows.append(results.row(folder := RunFolder(run)))
        _warn_of_problems(folder)
    return rows


def _warn_of_problems(folder: RunFolder) -> None:
    for problem in folder.problems:
        warnings.warn(f'Reading only a part of {folder.name}: {problem}', stacklevel=3)
