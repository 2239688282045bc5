"""How much each example of an update counts, over all ranks."""

from collections.abc import Sequence

import torch

from padertrainer import _ranks
from padertrainer._types import Device
from padertrainer.summary import accumulate
from padertrainer.train.distributed.agreement import Agreement
from padertrainer.train.engine.scope import Scope
from padertrainer.train.faults.tally import LATE_ZERO, Tally

_LARGEST_EXACT = 2**24  # of the whole numbers in float32


class Weights:
    """Adds up one update's weights, and sends them with its gradients. Owns the tally.

    A weight on the device stays there, and is checked late.
    """

    def __init__(
        self, takes_mean: bool, device: Device, scope: Scope, agreement: Agreement
    ) -> None:
        self.takes_mean, self._device = takes_mean, device
        self._scope, self._agreement, self._ranks = scope, agreement, _ranks.world_size()
        self.tally = Tally()
        #: What the current example's gradient is multiplied by, and the sum is divided by.
        self.factor: float | torch.Tensor = 1.0
        self.divisor: float | torch.Tensor = 1.0
        self.reset()

    def reset(self) -> None:
        """Called when an update begins, or begins again."""
        self._counted, self._total = 0, 0.0
        self._late: list[torch.Tensor] = []
        self._sums: Sequence[float] | None = None

    @property
    def is_exchanged(self) -> bool:
        return self._sums is not None

    def add(self, weight: float | torch.Tensor) -> None:
        self._counted += 1
        if not isinstance(weight, torch.Tensor):
            self.factor = weight if self.takes_mean else 1.0
            self._total += self.factor
            return
        self.tally.has_late_weights = True
        self.factor = weight if self.takes_mean else (weight != 0).float()
        self._late.append(self.factor)

    def exchange(self, after_backward: bool) -> bool:
        """Average the gradients. Return whether any rank does so right after a backward pass."""
        own = (self._counted, self._total, len(self._late), *self.tally.take())
        if self._ranks == 1:
            self._sums = own
            return after_backward
        parallel = self._scope.parallel
        rounds = bool(self._total % 1) or self._total * self._ranks > _LARGEST_EXACT
        numbers = (*own, rounds, after_backward, *self._agreement.news())
        *sums, any_rounds, any_after_backward, wanting_a_word, seconds = parallel.exchange(numbers)
        if any_rounds:
            sums[1:2] = _ranks.sums(self._total)
        self._sums = sums
        self._agreement.hear(wanting_a_word or not parallel.may_leave_alone, seconds)
        return bool(any_after_backward)

    def conclude(self, iteration: int) -> bool:
        """Called after `exchange`: set the divisor, and return whether any example counts."""
        assert self._sums is not None
        counted, total, late, skipped, split = self._sums
        if skipped or split:
            self.tally.add(iteration, skipped, split)
        if counted:
            self.tally.epoch_counts = True
            weight = self._with_late(total, iteration) if late else total
            if self.takes_mean:
                self.divisor = weight / self._ranks + (weight == 0)
        return bool(counted)

    def _with_late(self, total: float, iteration: int) -> torch.Tensor:
        def check(numbers: list[float]) -> None:
            weight, zeros = numbers
            if zeros:
                self.tally.add(iteration, zeros, 0)
                self.log_totals()
            if weight == 0:
                raise ValueError(
                    f'The update at iteration {iteration} has stepped although no example '
                    f'counts. {LATE_ZERO} No checkpoint holds it.'
                )

        own = torch.stack(self._late) if self._late else torch.zeros(0, device=self._device)
        late = torch.stack([own.float().sum(), (own == 0).float().sum()])
        if self._ranks > 1:
            torch.distributed.all_reduce(late)
        late[0] += total
        self._scope.readback.put(late, check)
        return late[0]

    def log_totals(self, **others: int) -> None:
        for key, total in {**self.tally.totals, **others}.items():
            for collector in self._scope.events.roles.summaries:
                accumulate.set_total(collector.summary, key, None if _ranks.rank() else total)
