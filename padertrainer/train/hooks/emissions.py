"""Energy and CO2 estimates from codecarbon."""

from __future__ import annotations

import csv
import os
from pathlib import Path
from typing import TYPE_CHECKING

from padertrainer._types import Untyped, UserTrigger
from padertrainer.train.hooks.base import Priority, TriggeredHook

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer

_FIELDS = ('emissions', 'cpu_energy', 'gpu_energy', 'ram_energy', 'energy_consumed')


class EmissionsTrackerHook(TriggeredHook):
    """Logs kg of CO2 and kWh since the start under `prefix`, and writes `emissions.csv`.

    It uses codecarbon's offline mode on rank 0's machine. Name the country in the
    variable CODECARBON_COUNTRY_ISO_CODE, such as DEU; without it the world's mean is used.
    """

    def __init__(
        self,
        trigger: UserTrigger,
        prefix: str = 'x_emissions',
        storage_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__(trigger)
        try:
            from codecarbon import OfflineEmissionsTracker
        except ImportError as error:
            raise ImportError(
                'Tracking emissions needs codecarbon: pip install codecarbon'
            ) from error
        self._tracker_cls = OfflineEmissionsTracker
        self.prefix = prefix
        self.storage_dir = storage_dir
        self.tracker: Untyped = None
        self._written_at = -1

    @property
    def priority(self) -> int:
        return Priority.SUMMARY

    def pre_step(self, trainer: Trainer) -> None:
        fires = self.trigger(trainer.iteration, trainer.epoch)
        if self.tracker is not None:
            if fires:
                self.tracker.flush()
                self._write(trainer)
        elif getattr(trainer, 'rank', 0) == 0:
            folder = Path(self.storage_dir or trainer.storage_dir)
            folder.mkdir(parents=True, exist_ok=True)
            self.tracker = self._tracker_cls(
                output_dir=str(folder), on_csv_write='update', log_level='critical',
                allow_multiple_runs=True,
            )  # fmt: skip
            self.tracker.start()
            self._written_at = trainer.iteration

    def _write(self, trainer: Trainer) -> None:
        with open(Path(self.storage_dir or trainer.storage_dir) / 'emissions.csv') as file:
            row = list(csv.DictReader(file))[-1]
        if trainer.iteration != self._written_at:
            for field in _FIELDS:
                trainer.writer.add_scalar(
                    f'{self.prefix}/{field}', float(row[field]), trainer.iteration
                )
        self._written_at = trainer.iteration

    def close(self, trainer: Trainer) -> None:
        if self.tracker is not None:
            self.tracker.stop()
            self._write(trainer)
            self.tracker = None
