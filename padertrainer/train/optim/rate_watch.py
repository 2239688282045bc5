"""Noticing a hook that undoes the new learning rate of a rollback or a request."""

import math
import warnings
from collections.abc import Callable, Iterable

from padertrainer._types import UserHook
from padertrainer.train.core.run import Run
from padertrainer.train.optimizer import param_groups


class RateWatch:
    """Warns if a hook undoes the change of the learning rates that a rollback has made.

    It wraps the `pre_step` calls until the rates first change, and checks that change. Build it
    after the rates were multiplied by `factor`. The `informed` hooks were told the factor, so they
    may make any change.
    """

    def __init__(self, run: Run, factor: float, informed: Iterable[UserHook]) -> None:
        self._optimizer, self._factor, self._pre_step = run.trainer.optimizer, factor, run.pre_step
        self._informed = set(map(id, informed))
        self._trainer, self._rates = run.trainer, self._read()
        #: The iteration after the one in which the rates first changed, or 0.
        self._ends_at = 0
        run.pre_step.wrapper = self._watch

    def _watch(self, call: Callable[[], None], hook: UserHook) -> None:
        if self._ends_at and self._trainer.iteration >= self._ends_at:
            self._pre_step.wrapper = None
            return call()
        self._check(None)
        call()
        if self._pre_step.wrapper == self._watch:  # else this hook has caused another rollback
            self._check(hook)

    def _read(self) -> list[float]:
        rates = [group['lr'] for group in param_groups(self._optimizer)]
        # Reading a rate from a GPU would make the host wait.
        return [float(rate) if getattr(rate, 'is_cpu', True) else 0.0 for rate in rates]

    def _check(self, hook: UserHook) -> None:
        """Warn if the `pre_step` of `hook` has undone the factor. None stands for other code."""
        before, self._rates = self._rates, self._read()
        if before == self._rates:
            return
        self._ends_at = self._ends_at or self._trainer.iteration + 1
        for low, now in zip(before, self._rates, strict=False):
            undone = low > 0 and now > 0 and math.log(now / low) / -math.log(self._factor) > 0.5
            if undone and id(hook) not in self._informed:
                who = 'A hook' if hook is None else type(hook).__name__
                warnings.warn(
                    f'{who} has put the learning rate back to {now:.3g}, after a rollback or a '
                    f'request had set it to {low:.3g}. Give it on_rollback(trainer, lr_factor), '
                    'and multiply its base rate by lr_factor there. For requests, also add it to '
                    'roles.schedules.',
                    stacklevel=2,
                )
                return
