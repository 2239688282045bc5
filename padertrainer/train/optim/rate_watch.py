"""Noticing a hook that undoes the lower learning rate of a rollback."""

import math
import warnings
from collections.abc import Iterable

from padertrainer._types import UserHook, UserOptimizer
from padertrainer.train.optimizer import param_groups


class RateWatch:
    """Judges the first change of the rates after they were multiplied by `factor`.

    The `informed` hooks listen to `on_rollback`, so they are trusted with any change.
    """

    def __init__(self, optimizer: UserOptimizer, factor: float, informed: Iterable[UserHook]):
        self._optimizer, self._factor = optimizer, factor
        self._informed = set(map(id, informed))
        self._rates = self._read()
        self.is_done = False

    def _read(self) -> list[float]:
        rates = [group['lr'] for group in param_groups(self._optimizer)]
        # Reading a rate from a GPU would make the host wait.
        return [float(rate) if getattr(rate, 'is_cpu', True) else 0.0 for rate in rates]

    def check(self, hook: UserHook) -> None:
        """Called after the `pre_step` of `hook`; with None, after any other code."""
        before, self._rates = self._rates, self._read()
        if before == self._rates:
            return
        self.is_done = True
        for low, now in zip(before, self._rates, strict=False):
            undone = low > 0 and now > 0 and math.log(now / low) / -math.log(self._factor) > 0.5
            if undone and id(hook) not in self._informed:
                who = 'A hook' if hook is None else type(hook).__name__
                warnings.warn(
                    f'{who} has put the learning rate back to {now:.3g}, after a rollback had set '
                    f'it to {low:.3g}. Give it on_rollback(trainer, lr_factor), and multiply its '
                    'base rate by lr_factor there.',
                    stacklevel=2,
                )
                return
