"""Telling the user of triggers that count epochs, in a run that may never finish an epoch."""

from __future__ import annotations

import math
import warnings
from typing import TYPE_CHECKING, NamedTuple

from padertrainer import _console, _ranks
from padertrainer._types import UserHook, UserTrigger
from padertrainer.train import trigger as triggers
from padertrainer.train.hooks import kinds
from padertrainer.train.inputs.planning import update_limit

if TYPE_CHECKING:
    from padertrainer.train.run import Run

#: A run with fewer updates is a trial, which loses little.
_UPDATES_FOR_A_LINE = 100
_UPDATES_FOR_A_WARNING = 1000
_SECONDS_FOR_A_WARNING = 3600
_REMEDY = "Give a trigger such as (1000, 'iteration') or (30, 'minute')."


class Notice(NamedTuple):
    text: str
    #: Whether it is certain that a long run saves nothing on its way.
    is_warning: bool


def _count_epochs(given: list[UserTrigger]) -> bool:
    parts = [part for trigger in given for part in triggers.parts(trigger)]
    return bool(parts) and all(
        type(part) is triggers.IntervalTrigger and part.unit == 'epoch' for part in parts
    )


def _waiting_for_epochs(hooks: list[UserHook]) -> list[str]:
    purposes = {
        'checkpoints': kinds.save_triggers(hooks),
        'summaries': [getattr(hook, 'trigger', None) for hook in kinds.summary_hooks(hooks)],
        'validations': [getattr(hook, 'trigger', None) for hook in kinds.validation_hooks(hooks)],
    }
    return [name for name, given in purposes.items() if _count_epochs(given)]


def notice(hooks: list[UserHook], per_epoch: int | None, iteration: int = 0) -> Notice | None:
    """Return what to say to a run in its first epoch. `per_epoch` is None without a length."""
    # A run that stops by epochs expects them to end, so an unknown length gives it the limit 0.
    limit = update_limit(kinds.stop_triggers(hooks), lambda: per_epoch or 0)
    waiting, left = _waiting_for_epochs(hooks), limit - iteration
    if not waiting or left < _UPDATES_FOR_A_LINE or (per_epoch and limit >= per_epoch):
        return None
    cause = 'train_dataset has no length. If it is endless, there are none'
    if per_epoch:
        cause = f'the run stops after {limit:,} of the {per_epoch:,} updates of an epoch. So there '
        cause += 'are none'
    return Notice(
        f'The triggers for {" and ".join(waiting)} count epochs, but {cause} between the start '
        f'and the end of the run. {_REMEDY}',
        bool(per_epoch) and 'checkpoints' in waiting and left >= _UPDATES_FOR_A_WARNING,
    )


class LongEpochs:
    """Gives the `notice` after the first update, by when a data module has built its dataset.

    If it cannot be known whether the epoch will end, the warning comes after an hour in it.
    """

    def __init__(self, run: Run) -> None:
        self._run, self._is_first = run, True
        self._is_on = _ranks.rank() == 0 and bool(_waiting_for_epochs(run.events.hooks))

    def poll(self) -> None:
        self._is_on = self._is_on and self._run.trainer.epoch == 0 and self._watch()

    def _watch(self) -> bool:
        """Say what is due, and return whether to go on watching."""
        run, hooks = self._run, self._run.events.hooks
        if self._is_first:
            self._is_first, per_epoch = False, run.data.updates_per_epoch()
            found = notice(hooks, per_epoch, run.trainer.iteration - 1)
            if found and found.is_warning:
                warnings.warn(found.text, stacklevel=2)
            elif found:
                _console.say(found.text)
            is_known = per_epoch and update_limit(kinds.stop_triggers(hooks), lambda: 1) < math.inf
            return not is_known and _count_epochs(kinds.save_triggers(hooks))
        if run.progress.clock.read() < _SECONDS_FOR_A_WARNING:
            return True
        warnings.warn(
            'The triggers for checkpoints count epochs, but the first epoch has not ended after '
            f'an hour. A crash would lose all of that work. {_REMEDY}',
            stacklevel=2,
        )
        return False
