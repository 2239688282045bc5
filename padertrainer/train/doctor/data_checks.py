"""Whether a real resume would find its way back into the data."""

import dataclasses
from collections.abc import Iterator

from padertrainer._types import Dataset
from padertrainer.data.position import probes
from padertrainer.data.position.cursor import REMEDY
from padertrainer.data.position.kinds import Declared, kind_of
from padertrainer.data.position.validation_data import doubt


@dataclasses.dataclass
class DataReport:
    """What the probes of a resume find in one source."""

    name: str
    #: Why a resume is not exact, whatever the model does.
    cause: str | None = None
    #: The global generators whose draws the source remembers. The model must not use them.
    remembered: set[str] = dataclasses.field(default_factory=set)
    is_checked: bool = True

    def finding(self, drawn_by_model: set[str]) -> str | None:
        cause = self.cause or (probes.REMEMBERED if self.remembered & drawn_by_model else None)
        return cause and f'A resume would change the run, through {self.name}: {cause}. {REMEDY}'


def examine(name: str, source: Dataset, trains: bool) -> DataReport:
    """`source` is afterwards as it was, but for state that no checkpoint would hold."""
    if isinstance(source, Iterator):
        return DataReport(name, is_checked=type(kind_of(source)) is Declared)
    kind = kind_of(source)
    report = DataReport(name, doubt(kind, trains))
    if trains and report.cause is None and kind.is_guessed and kind.replays:
        drawn = probes.draws(kind.history, source)[0]
        report.remembered = drawn if drawn and probes.remembers_draws(kind.history) else set()
    return report
