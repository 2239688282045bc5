"""Noticing a hook that undoes the new learning rate of a rollback or a request."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING

from padertrainer._types import UserHook
from padertrainer.train.optimizer import param_groups

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer


class RateWatch:
    """Warns if a hook undoes the change of the learning rates that a rollback has made.

    `PreStep` calls it around each hook until the rates first change. Build it after the rates were
    multiplied by `factor`. The `informed` hooks were told the factor, so they may make any change.
    """

    def __init__(self, trainer: Trainer, factor: float, informed: Iterable[UserHook]) -> None:
        self._optimizer, self._factor = trainer.optimizer, factor
        self._informed = set(map(id, informed))
        self._rates = self._read()
        self.has_seen_a_change = False

    def _read(self) -> list[float]:
        rates = [group['lr'] for group in param_groups(self._optimizer)]
        # Reading a rate from a GPU would make the host wait.
        return [float(rate or 0) if getattr(rate, 'is_cpu', True) else 0.0 for rate in rates]

    def check(self, hook: UserHook) -> None:
        """Warn if the `pre_step` of `hook` has undone the factor. None stands for other code."""
        before, self._rates = self._rates, self._read()
        if before == self._rates:
            return
        self.has_seen_a_change = True
        for low, now in zip(before, self._rates, strict=False):
            undone = low > 0 and now > 0 and math.log(now / low) / -math.log(self._factor) > 0.5
            if undone and id(hook) not in self._informed:
                who = 'A hook' if hook is None else type(hook).__name__
                warnings.warn(
                    f'{who} has put the learning rate back to {now:.3g}, after a rollback or a '
                    f'request had set it to {low:.3g}. Give it on_rollback(trainer, lr_factor), '
                    'and multiply its base rate by lr_factor there. For requests, also set '
                    'sets_learning_rate = True in its class.',
                    stacklevel=2,
                )
                return
