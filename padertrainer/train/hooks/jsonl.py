"""The scalars of each summary as a line of JSON."""

from __future__ import annotations

import contextlib
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from padertrainer._types import UserValue
from padertrainer.checkpoint.files import write_whole
from padertrainer.train.hooks.base import Hook

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer


class JsonlLoggerHook(Hook):
    """Appends one line per summary to `path`, by default `metrics.jsonl` in the storage folder.

    Each line has `iteration`, `epoch`, `prefix`, `scalars` and `timings`. NaN is written as null.
    After a resume or a rollback, the lines of later iterations are removed.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self.path = None if path is None else Path(path).expanduser()
        self._valid_up_to: int | None = None

    def _file(self, trainer: Trainer) -> Path:
        return self.path or trainer.storage_dir / 'metrics.jsonl'

    def set_last(self, iteration: int, epoch: int) -> None:
        self._valid_up_to = iteration

    def on_train_start(self, trainer: Trainer) -> None:
        # On a fresh start, remove the lines that a failed earlier start has left.
        if self._valid_up_to is None and self.path is None:
            self._valid_up_to = -1
        self.pre_step(trainer)

    def pre_step(self, trainer: Trainer) -> None:
        last, self._valid_up_to = self._valid_up_to, None
        if last is None or trainer.rank != 0 or not self._file(trainer).is_file():
            return
        # Ignore a write error here. Appending the next line fails too, and reports it.
        with contextlib.suppress(OSError):
            lines = self._file(trainer).read_bytes().splitlines(keepends=True)
            kept = [line for line in lines if line.endswith(b'\n') and _iteration(line) <= last]
            if kept != lines:
                write_whole(self._file(trainer), lambda file: file.writelines(kept))

    def on_summary(self, trainer: Trainer, prefix: str, summary: Mapping[str, UserValue]) -> None:
        if trainer.rank == 0:
            line = {'iteration': trainer.iteration, 'epoch': trainer.epoch, 'prefix': prefix}
            for kind in ('scalars', 'timings'):
                items = summary[kind].items()
                line[kind] = {str(k): float(v) if math.isfinite(v) else None for k, v in items}
            self._file(trainer).parent.mkdir(parents=True, exist_ok=True)
            with open(self._file(trainer), 'a') as file:
                file.write(json.dumps(line) + '\n')


def _iteration(line: bytes) -> int:
    try:
        return json.loads(line)['iteration']
    except (ValueError, KeyError, TypeError):  # keep lines that this hook did not write
        return -1
