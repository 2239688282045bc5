"""Telling of a dropped update, and keeping its batches."""

import io
import sys
from pathlib import Path

from padertrainer import _console, _random, _ranks, _streams, _tensors
from padertrainer._nested import map_nested
from padertrainer._types import Example
from padertrainer.train.faults import error_state

_MOST_FILES = 10


def report(storage_dir: Path, iteration: int, cause: str, examples: list[Example]) -> None:
    """Print a line, and save this rank's `examples` if it has any. The ranks do not communicate."""
    line = f'Iteration {iteration}: {cause}, so the update is dropped.'
    path = storage_dir / error_state.log_folder() / f'dropped_update_{iteration}.pth'
    try:
        if examples and _save(examples, path):
            others = ", and in the other ranks' folders" if _ranks.world_size() > 1 else ''
            line += f' Its batches are in {path}{others}.'
    except Exception as error:  # the file is only an aid, and must not end the run
        with _streams.forgiving():
            print(f'Cannot keep the dropped batches in {path}: {error!r}', file=sys.stderr)
    _console.say(line)


def _save(examples: list[Example], path: Path) -> bool:
    # Count the files, so that the limit holds over all resumes.
    if len(set(path.parent.glob('dropped_update_*.pth')) - {path}) >= _MOST_FILES:
        return False
    with _random.preserved():  # pickling calls the user's code
        error_state.save(map_nested(_tensors.host_copy, examples), path, io.StringIO())
    return True


def limit_reached(limit: int) -> str:
    earlier = 'The update before it was' if limit == 1 else f'The {limit} updates before it were'
    return f'{earlier} dropped too, which is the limit (max_skipped_updates={limit}).'
