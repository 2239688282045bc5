"""Checking whether a resume would continue with the right examples."""

import dataclasses
from collections.abc import Iterator

from padertrainer._types import Dataset
from padertrainer.data.position import probes
from padertrainer.data.position.cursor import REMEDY
from padertrainer.data.position.kinds import Declared, kind_of
from padertrainer.data.position.validation_data import doubt


@dataclasses.dataclass
class DataReport:
    """What the checks for an exact resume have found in one dataset."""

    name: str
    #: Why a resume is not exact, whatever the model does.
    cause: str | None = None
    #: The global random generators whose draws the dataset keeps for later. A resume is not exact
    #: if the model draws from them too.
    remembered: set[str] = dataclasses.field(default_factory=set)
    is_checked: bool = True

    def finding(self, drawn_by_model: set[str]) -> str | None:
        cause = self.cause or (probes.REMEMBERED if self.remembered & drawn_by_model else None)
        return cause and f'A resume would change the run, through {self.name}: {cause}. {REMEDY}'


def examine(name: str, source: Dataset, trains: bool) -> DataReport:
    """Check `source`, and restore its state afterwards as far as a checkpoint could."""
    if isinstance(source, Iterator):
        return DataReport(name, is_checked=type(kind_of(source)) is Declared)
    kind = kind_of(source)
    report = DataReport(name, doubt(kind, trains))
    if trains and report.cause is None and kind.is_guessed and kind.replays:
        drawn = probes.draws(kind.history, source)[0]
        report.remembered = drawn if drawn and probes.remembers_draws(kind.history) else set()
    return report
