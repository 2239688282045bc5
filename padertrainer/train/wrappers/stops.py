"""StopTraining that the model, the data or an overridden step raises within an update.

It works only in one process. Other ranks would be waiting within that update, so with several
ranks it ends the run as any error does.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from padertrainer._types import Batches, Example, Results
from padertrainer.train.core.run import Run
from padertrainer.train.signals.handlers import Interrupted
from padertrainer.train.wrappers.running_statistics import RunningStatistics

T = TypeVar('T')


class _StoppedInForward(Exception):
    pass


class Stops:
    """A batch whose forward pass stops is given back to the data, and a resume starts with it.

    The batches before it make a short update. If there are none, nothing has changed.
    `has_stepped` returns whether the forward pass has changed weights, as a manual step can.
    Its batch then counts as done.
    """

    def __init__(
        self, run: Run, statistics: RunningStatistics, has_stepped: Callable[[], bool]
    ) -> None:
        self._run, self._statistics, self._has_stepped = run, statistics, has_stepped
        update = run.update
        update.forward = partial(self._forward, update.forward)
        update.accumulate = partial(self._accumulate, update.accumulate)
        update.run = partial(self._update, update.run)
        run.seek = partial(self._load, run.seek)
        run.begin_epoch = partial(self._load, run.begin_epoch)

    def _load(self, inner: Callable[[], T]) -> T:
        try:
            return inner()
        except Exception as error:
            self._run.requests.absorb(error)
            raise Interrupted from None

    def _forward(
        self, inner: Callable[[Example, bool], Results | None], example: Example, reduces: bool
    ) -> Results | None:
        try:
            return inner(example, reduces)
        except Exception as error:
            self._run.requests.absorb(error)
            raise _StoppedInForward from None

    def _accumulate(self, inner: Callable[[Batches], None], batches: Batches) -> None:
        try:
            inner(batches)
        except _StoppedInForward:
            if self._has_stepped():
                return
            *complete, stopped = self._run.update.examples
            self._run.data.put_back(stopped)
            self._statistics.restore()
            if not complete:
                raise Interrupted from None

    def _update(self, inner: Callable[[Batches], None], batches: Batches) -> None:
        try:
            inner(batches)
        except Exception as error:  # from an override of `backward` or of the optimizer's steps
            self._run.requests.absorb(error)
            self._run.trainer.model.zero_grad()
