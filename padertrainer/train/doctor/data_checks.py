"""Checking whether a resume would continue with the right batches."""

import contextlib
import copy
import dataclasses
import itertools
import warnings
from collections.abc import Iterator

from padertrainer import _random
from padertrainer._types import Dataset
from padertrainer.checkpoint.encoding import decode, encode
from padertrainer.data.position import probes
from padertrainer.data.position.cursor import END, REMEDY, Cursor
from padertrainer.data.position.digest import digest
from padertrainer.data.position.kinds import Declared, Replayed, kind_of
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
    if trains and report.cause is None:
        report.cause = _rehearse(kind)
    return report


def _rehearse(kind: Replayed) -> str | None:
    """Save the position after one batch, and resume there. Return what went wrong, or None."""
    before = kind.state_between_passes()
    with probes.borrowed(kind.history, kind.source) as source, contextlib.ExitStack() as stack:
        stack.callback(kind.load_between_passes, before)
        said = stack.enter_context(warnings.catch_warnings(record=True))
        warnings.simplefilter('always')
        whole, resumed = Cursor(source), Cursor(source)
        stack.callback(whole.finish)
        stack.callback(resumed.finish)
        try:
            whole.begin()
        except ValueError:  # The source is empty, or fails. Its first real use will report that.
            return None
        whole.take()
        whole.fetch(save_rng=True)
        try:
            saved, random = decode(encode(copy.deepcopy(whole.state_dict()))), _random.get_state()
            expected = _rest(whole)
            resumed.load_state_dict(saved, tick=lambda _: None)
            _random.set_state(random)
            is_same = _rest(resumed) == expected
        except Exception as error:
            return f'a trial resume failed with {error!r}'
    if not is_same or any(str(x.message).startswith('The resume is not exact') for x in said):
        return 'a trial resume went on with other batches'
    return None


def _rest(cursor: Cursor) -> list[int]:
    examples = itertools.takewhile(lambda x: x is not END, (cursor.take() for _ in range(3)))
    digests = [digest(example) for example in examples]
    cursor.finish()
    return digests
