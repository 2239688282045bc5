"""Telling a run that has diverged from one that is noisy."""

import math
import statistics

from padertrainer._types import Checkpoint

_SHORTEST_HISTORY = 20
_CALM = 10  # this many ordinary updates in a row end a stretch of high values
_UPDATES_PER_LIMIT = 5


class Series:
    """The history of one watched value, such as the loss, and its current stretch of high values.

    A value is high if it exceeds the median of the history by more than `tolerance` robust standard
    deviations, and by more than `least`. With `least=None`, which is for a loss, that minimum is
    derived from the size of the loss and from how far it has fallen.
    """

    def __init__(self, window: int, patience: int, tolerance: float, least: float | None) -> None:
        self._window, self._patience = window, patience
        self._tolerance, self._least = tolerance, least
        self.load_state_dict(
            {'history': [], 'trouble': [], 'start': None, 'levels': (0.0, math.inf)}
        )

    def state_dict(self) -> Checkpoint:
        return {
            'history': list(self._history),
            'trouble': list(self._trouble),
            'start': self._start,
            'levels': (self.usual, self._limit),
        }

    def load_state_dict(self, state: Checkpoint) -> None:
        self._history: list[float] = list(state['history'])
        #: The (iteration, value) pairs since the first high value. Empty while all is well.
        self._trouble: list[tuple[int, float]] = list(state['trouble'])
        self._start: float | None = state['start']
        self.usual, self._limit = state['levels']

    @property
    def onset(self) -> int | None:
        return self._trouble[0][0] if self._trouble else None

    def recent(self) -> float:
        return statistics.median(value for _, value in self._trouble[-self._patience :])

    def add(self, iteration: int, value: float) -> bool:
        """Add a value. Return whether the values have stayed high and are not falling back."""
        if value <= self._limit and not self._trouble:
            self._learn(iteration, [value])
            return False
        self._trouble.append((iteration, value))
        values = [value for _, value in self._trouble]
        is_calm = len(values) > _CALM and max(values[-_CALM:]) <= self._limit
        if not is_calm and len(values) >= self._patience and self.recent() > self._limit:
            half = max(self._patience // 2, 1)
            earlier, later = values[-2 * half : -half] or values, values[-half:]
            excess = statistics.median(later) - self.usual
            return excess > 0.7 * (statistics.median(earlier) - self.usual) and (
                statistics.median(later) > self._limit
            )
        # The stretch ends if the values are ordinary again, or if it has lasted so long that
        # high values count as usual.
        if is_calm or len(values) >= 4 * self._patience:
            self._trouble = []
            self._learn(iteration, values[-_CALM:] if is_calm else values)
        return False

    def _learn(self, iteration: int, values: list[float]) -> None:
        self._history = [*self._history, *values][-self._window :]
        if len(self._history) < min(_SHORTEST_HISTORY, self._window):
            return
        if iteration % _UPDATES_PER_LIMIT and len(values) == 1 and self._limit < math.inf:
            return
        self.usual = usual = statistics.median(self._history)
        # Estimate the noise from the differences between neighbours, so that a fast descent does
        # not count as noise.
        steps = [abs(b - a) for a, b in zip(self._history, self._history[1:], strict=False)]
        spread = 1.05 * statistics.median(steps or [0.0])
        self._start = usual if self._start is None else self._start
        least = self._least or self._least_rise(abs(usual), self._start - usual, spread)
        self._limit = usual + max(self._tolerance * spread, least)

    def _least_rise(self, size: float, fallen: float, spread: float) -> float:
        if fallen > 2 * self._tolerance * spread:
            return max(0.2 * fallen, min(0.25 * size, fallen))
        # Allow a larger rise for a loss that has not fallen. It may be an adversarial loss, which
        # rises in a healthy run.
        return max(0.1 * size, 0.2 * fallen, min(0.5 * size, 50 * spread), 1e-12)
