"""Validating, ranking the checkpoints and stopping early."""

from __future__ import annotations

import bisect
import dataclasses
import math
import warnings
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from padertrainer import _console
from padertrainer._checks import direction, flag, is_number, suggestion, whole_or_none
from padertrainer._types import Checkpoint, Dataset, Summary, UserTrigger
from padertrainer.checkpoint import ranking
from padertrainer.data.module import check_iterable
from padertrainer.train.faults.stopping import StopTraining
from padertrainer.train.hooks.base import Hook, Priority
from padertrainer.train.hooks.services import services_of
from padertrainer.train.hooks.summary import SummaryHook

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer


@dataclasses.dataclass
class _Patience:
    """Counts the validations since a score last improved by more than `min_delta`."""

    maximize: bool
    min_delta: float
    best: float | None = None
    count: int = 0

    def update(self, score: float) -> None:
        margin = -self.min_delta if self.maximize else self.min_delta
        if self.best is None or (
            ranking.cost(score + margin, self.maximize) < ranking.cost(self.best, self.maximize)
        ):
            self.best, self.count = score, 0
        else:
            self.count += 1


class ValidationHook(SummaryHook):
    """Validates on `trigger`, has a checkpoint saved and ranks it by `metric`.

    The `max_checkpoints` best are kept (None: all); on a tie the older wins, and NaN ranks
    last. Training stops after more than `early_stopping_patience` validations in a row
    in which `early_stopping_metric` (None: `metric`) did not improve by over `min_delta`.
    Without `maximize`, lower is better, and a name such as 'accuracy' is refused.
    With a `name`, tags start with `validation_<name>/`.

    With `validate_at_end`, a run that stops between two validations also validates and ranks its
    final weights. That validation does not count towards any patience, and it is undone if the run
    is extended later.
    """

    #: True during the validation of the final weights.
    is_provisional = False
    follows_checkpoint_trigger = False

    def __init__(
        self,
        trigger: UserTrigger,
        iterator: Dataset,
        metric: str = 'loss',
        maximize: bool | None = None,
        max_checkpoints: int | None = 1,
        early_stopping_patience: int | None = None,
        *,
        name: str | None = None,
        min_delta: float = 0.0,
        early_stopping_metric: str | None = None,
        early_stopping_maximize: bool | None = None,
        validate_at_end: bool = True,
    ) -> None:
        super().__init__(trigger, 'validation' if name is None else f'validation_{name}')
        check_iterable('validation_iterator', iterator)
        if not isinstance(metric, str):
            raise TypeError(f"metric={metric!r} is not valid. Give a scalar's key, such as 'loss'.")
        if not (is_number(min_delta) and min_delta >= 0):
            raise ValueError(f'min_delta={min_delta!r} is not valid. Give a number >= 0.')
        self.iterator = iterator
        self.name = name
        self.metric = metric
        self.maximize = direction('maximize', maximize, metric)
        self.max_checkpoints = whole_or_none('max_checkpoints', max_checkpoints, 1)
        self.early_stopping_patience = whole_or_none(
            'early_stopping_patience', early_stopping_patience
        )
        self.early_stopping_metric = early_stopping_metric
        self.early_stopping_maximize = direction(
            'early_stopping_maximize', early_stopping_maximize, early_stopping_metric
        )
        self.validate_at_end = flag('validate_at_end', validate_at_end)
        self.min_delta = min_delta
        self.forget_scores()

    def forget_scores(self) -> None:
        #: `(file name, score)`, best first.
        self.ckpt_ranking: list[tuple[str, float]] = []
        self.last_validation = -1
        self._due = False  # stays True after an interrupted validation, so a resume repeats it
        self._ranked = self._stopping = _Patience(self.maximize, self.min_delta)
        if self.early_stopping_metric is not None:
            self._ranked = _Patience(self.maximize, 0.0)
            self._stopping = _Patience(self.early_stopping_maximize, self.min_delta)

    @property
    def priority(self) -> int:
        return Priority.VALIDATION

    def validate_final_weights(self, trainer: Trainer) -> None:
        if self.last_validation == trainer.iteration:
            return
        if isinstance(self.iterator, Iterator) and self.last_validation >= 0:
            warnings.warn(
                f'The final weights are not validated: the {self.summary_prefix} data is a '
                f'{type(self.iterator).__name__}, which can be read only once. Give a list.',
                stacklevel=2,
            )
        else:
            due, self.is_provisional = self._due, True
            try:
                self.run_validation(trainer)
            finally:
                self._due, self.is_provisional = due, False

    def rank_anew(self) -> None:
        """Forget the scores, which no longer compare, and validate the present weights."""
        self.forget_scores()
        self._due = True

    def reset_hook_state(self) -> None:
        super().reset_hook_state()
        self.forget_scores()

    @property
    def n_degradations(self) -> int:
        """The number of validations since `metric` last improved."""
        return self._ranked.count

    @n_degradations.setter
    def n_degradations(self, count: int) -> None:
        self._ranked.count = count

    def state_dict(self) -> Checkpoint:
        return {
            'ckpt_ranking': list(self.ckpt_ranking),
            'n_degradations': self.n_degradations,
            'metric': self.metric,
            'maximize': self.maximize,
            'max_checkpoints': self.max_checkpoints,
            'best': self._ranked.best,
            'early_stopping': (
                self.early_stopping_metric,
                self._stopping.best,
                self._stopping.count,
            ),
            'last_validation': self.last_validation,
            'due': self._due,
        }

    def load_state_dict(self, state_dict: Checkpoint) -> None:
        self.forget_scores()
        entries = [(name, float(score)) for name, score in state_dict['ckpt_ranking']]
        maximize = state_dict.get('maximize', self.maximize)  # if it differs, the run ranks anew
        # padertorch puts NaN first.
        self.ckpt_ranking = sorted(entries, key=lambda entry: ranking.cost(entry[1], maximize))
        metric, best, count = state_dict.get('early_stopping', (None, None, 0))
        if metric == self.early_stopping_metric:
            self._stopping.best, self._stopping.count = best, count
        self._ranked.best = state_dict.get('best', self.ckpt_ranking[0][1] if entries else None)
        self.n_degradations = state_dict['n_degradations']
        self.last_validation = state_dict.get('last_validation', -1)
        self._due = state_dict.get('due', False)

    def _rank(self, entry: tuple[str, float]) -> tuple[bool, float]:
        return ranking.cost(entry[1], self.maximize)

    def pre_step(self, trainer: Trainer) -> None:
        if self._fires(trainer) or self._due:
            self.run_validation(trainer)
        patience = self.early_stopping_patience
        if patience is not None and self._stopping.count > patience:
            metric = self.early_stopping_metric or self.metric
            _console.say(
                f'Stopping early after {trainer.iteration} updates: '
                f'{metric} has not improved in {self._stopping.count} validations.'
            )
            raise StopTraining

    def run_validation(self, trainer: Trainer) -> None:
        """Validate, log and rank. The checkpoint is saved later, before the next update."""
        services = services_of(trainer)
        self._due = True
        metrics = services.measure(self, self.name)
        self._due = False
        score = score_of('metric', self.metric, metrics)
        if not self.is_provisional:
            self._count(score, metrics)
        if math.isnan(score):
            warnings.warn(
                f'{self.summary_prefix}/{self.metric} is NaN at iteration {trainer.iteration}. '
                'That checkpoint ranks last. Check the validation items, and how the model '
                f'computes {self.metric!r}.',
                stacklevel=2,
            )
        name = trainer.default_checkpoint_path().name
        self.ckpt_ranking = [entry for entry in self.ckpt_ranking if entry[0] != name]
        bisect.insort_right(self.ckpt_ranking, (name, score), key=self._rank)
        ranking.trim(self, name)
        self.last_validation = trainer.iteration
        best = ' (best)' if self.ckpt_ranking[0][0] == name else ''
        _console.say(
            f'Iteration {trainer.iteration}, epoch {trainer.epoch}: '
            f'{self.summary_prefix} {self.metric} {score:.6g}{best}'
        )
        services.request_save()

    def _count(self, score: float, metrics: Mapping[str, float]) -> None:
        watched = score
        if self.early_stopping_metric is not None:
            watched = score_of('early_stopping_metric', self.early_stopping_metric, metrics)
            self._ranked.update(score)
        self._stopping.update(watched)

    def finalize_summary(self, trainer: Trainer) -> None:
        self._reduce(trainer, trainer.validate_timer)

    def _check(self, summary: Summary) -> None:
        if not summary['scalars']:
            raise ValueError(
                f'The {self.summary_prefix} dataset, a {type(self.iterator).__name__}, is empty. '
                'Check its paths and filters; a generator can be read only once. A batch '
                'whose review is None, or has the weight 0, does not count.'
            )

    # Turn off SummaryHook's training events. This summary collects only validation reviews, and is
    # written at the end of each validation.
    post_step = Hook.post_step
    post_optimize = Hook.post_optimize
    close = Hook.close


def score_of(argument: str, metric: str, metrics: Mapping[str, float]) -> float:
    if metric not in metrics:
        raise ValueError(
            f"{argument}={metric!r} is not among the validation's scalars. "
            f"Add it to review['scalars']. {suggestion(metric, metrics)}"
        )
    return metrics[metric]
