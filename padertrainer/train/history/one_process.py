"""Repeating in one process the updates that several ranks have made."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch

from padertrainer import _random, _tensors
from padertrainer._types import Batches, Checkpoint, Example, UserOptimizer
from padertrainer.train.core.run import Run
from padertrainer.train.faults.buffers import BufferCopy
from padertrainer.train.optimizer import unique_parameters

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer


class AllRanksInOne:
    """Accumulates the batches of all ranks, and computes each with its own rank's generators."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._random: list[Checkpoint] = []

    def take_over(self, checkpoint: Checkpoint, trainer: Trainer, device: torch.device) -> None:
        """Keep each rank's random state, and make `checkpoint` that of one process."""
        parts = checkpoint['run']['ranks']
        cursor = parts[0]['feed']['cursor']
        if 'dealt' not in cursor.get('mark', cursor) or hasattr(trainer.model, 'manual_step'):
            raise ValueError(
                f'The run had {self._ranks} ranks. One process can stand in for them only with a '
                'pt.data.Loader, and without manual_step. Start this script with torchrun.'
            )
        for part in (parts * self._ranks)[: self._ranks]:
            then = part.get('device', str(device))
            self._random.append(_random.for_other_device(part['random'], then, str(device)))
        del parts[1:]
        self._takes_sum = trainer.accumulation == 'sum'

    def plug_in(self, run: Run, next_row: Callable[[], np.void]) -> None:
        self._model, update = run.trainer.model, run.update
        accumulate = update.accumulate
        update.accumulate = lambda batches: accumulate(self._in_turn(batches))
        if self._takes_sum:
            update.step = partial(self._step, update.step)
        # The ranks have left out the last batches of an epoch, unless there was one for each.
        vars(run.strategy)['all_have_more'] = lambda more: more and next_row()['position'] > 0

    def _in_turn(self, batches: Batches) -> Iterator[tuple[int, Example, bool]]:
        for index, batch in enumerate(batches):
            if (rank := index % self._ranks) == 0:
                yield batch
                continue
            buffers = BufferCopy(self._model)  # only rank 0's buffers count
            with _random.preserved():
                _random.set_state(self._random[rank])
                yield batch
                self._random[rank] = _random.get_state()
            buffers.restore()

    def _step(self, inner: Callable[[UserOptimizer], None], optimizer: UserOptimizer) -> None:
        _tensors.scale_(_tensors.gradients(unique_parameters(optimizer)), 1 / self._ranks)
        inner(optimizer)
