"""Repeating in one process the updates that several ranks have made."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from padertrainer import _random, _tensors
from padertrainer._types import Batches, Checkpoint, Counts, Example
from padertrainer.train.distributed.ranks import Ranks
from padertrainer.train.faults.buffers import BufferCopy
from padertrainer.train.manual_update import update_class
from padertrainer.train.optimizer import unique_parameters

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer
    from padertrainer.train.update import Update


class AllRanksInOne(Ranks):
    """Accumulates the batches of all ranks, and computes each with its own rank's generators."""

    def __init__(self, trainer: Trainer, ranks: int) -> None:
        self._trainer, self._ranks = trainer, ranks
        self._random: list[Checkpoint] = []

    def take_over(self, checkpoint: Checkpoint, device: torch.device) -> None:
        """Keep each rank's random state, and make `checkpoint` that of one process."""
        parts = checkpoint['run']['ranks']
        cursor = parts[0]['feed']['cursor']
        steps_once = update_class(self._trainer.model).learns_from_review
        if 'dealt' not in cursor.get('mark', cursor) or not steps_once:
            raise ValueError(
                f'The run had {self._ranks} ranks. One process can stand in for them only with a '
                'pt.data.Loader, and without manual_step. Start this script with torchrun.'
            )
        for part in (parts * self._ranks)[: self._ranks]:
            then = part.get('device', str(device))
            self._random.append(_random.for_other_device(part['random'], then, str(device)))
        del parts[1:]

    def in_turn(self, batches: Batches) -> Iterator[tuple[int, Example, bool]]:
        for index, batch in enumerate(batches):
            if (rank := index % self._ranks) == 0:
                yield batch
                continue
            buffers = BufferCopy(self._trainer.model)  # only rank 0's buffers count
            with _random.preserved():
                _random.set_state(self._random[rank])
                yield batch
                self._random[rank] = _random.get_state()
            buffers.restore()

    def reduce(self, update: Update) -> Counts:
        if self._trainer.accumulation == 'sum':  # the ranks took the mean of their sums
            gradients = _tensors.gradients(unique_parameters(self._trainer.optimizer))
            _tensors.scale_(gradients, 1 / self._ranks)
        return update.counts
