"""Validating, ranking the checkpoints and stopping early."""

import bisect
import dataclasses
import math
import warnings
from collections.abc import Collection, Iterable
from typing import Any

from padertrainer import _console, _random
from padertrainer._checks import is_number, suggestion, whole_or_none
from padertrainer.checkpoint.retention import best_link
from padertrainer.data.module import check_iterable, dataset_for
from padertrainer.data.position.history import History
from padertrainer.train.engine.measuring import measure
from padertrainer.train.engine.signals import CutShort
from padertrainer.train.faults.stopping import StopTraining
from padertrainer.train.hooks.base import Hook, Priority, active_run
from padertrainer.train.hooks.summary import SummaryHook


def _cost(score: float, maximize: bool) -> tuple[bool, float]:
    """Lower is better, and NaN is worst."""
    return (True, 0.0) if math.isnan(score) else (False, -score if maximize else score)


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
            _cost(score + margin, self.maximize) < _cost(self.best, self.maximize)
        ):
            self.best, self.count = score, 0
        else:
            self.count += 1


class ValidationHook(SummaryHook):
    """Validates on `trigger`, has a checkpoint saved and ranks it by `metric`.

    The `max_checkpoints` best are kept (None: all); on a tie the older wins, and NaN ranks
    last. Training stops after more than `early_stopping_patience` validations in a row
    in which `early_stopping_metric` (None: `metric`) did not improve by over `min_delta`.
    With a `name`, tags start with `validation_<name>/`.
    """

    def __init__(
        self,
        trigger: Any,
        iterator: Any,
        metric: str = 'loss',
        maximize: bool = False,
        max_checkpoints: int | None = 1,
        early_stopping_patience: int | None = None,
        *,
        name: str | None = None,
        min_delta: float = 0.0,
        early_stopping_metric: str | None = None,
        early_stopping_maximize: bool = False,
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
        self.maximize = maximize
        self.max_checkpoints = whole_or_none('max_checkpoints', max_checkpoints, 1)
        self.early_stopping_patience = whole_or_none(
            'early_stopping_patience', early_stopping_patience
        )
        self.early_stopping_metric = early_stopping_metric
        self.early_stopping_maximize = early_stopping_maximize
        self.min_delta = min_delta
        self._dataset: Any = None
        self._forget_scores()

    def _forget_scores(self) -> None:
        #: `(file name, score)`, best first.
        self.ckpt_ranking: list[tuple[str, float]] = []
        self.last_validation = -1
        self._due = False  # stays set if a signal cuts a validation short
        self._ranked = self._stopping = _Patience(self.maximize, self.min_delta)
        if self.early_stopping_metric is not None:
            self._ranked = _Patience(self.maximize, 0.0)
            self._stopping = _Patience(self.early_stopping_maximize, self.min_delta)

    @property
    def priority(self) -> int:
        return Priority.VALIDATION

    @property
    def n_degradations(self) -> int:
        """The number of validations since `metric` last improved."""
        return self._ranked.count

    @n_degradations.setter
    def n_degradations(self, count: int) -> None:
        self._ranked.count = count

    @property
    def _link(self) -> str:
        return best_link(self.metric, self.name)

    def state_dict(self) -> dict[str, Any]:
        return {
            'ckpt_ranking': list(self.ckpt_ranking),
            'n_degradations': self.n_degradations,
            'metric': self.metric,
            'maximize': self.maximize,
            'best': self._ranked.best,
            'early_stopping': (
                self.early_stopping_metric,
                self._stopping.best,
                self._stopping.count,
            ),
            'last_validation': self.last_validation,
            'due': self._due,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._forget_scores()
        saved = (state_dict.get('metric', self.metric), state_dict.get('maximize', self.maximize))
        if saved != (self.metric, self.maximize):
            warnings.warn(
                f'The checkpoints were ranked by (metric, maximize)={saved}, and now are by '
                f'{(self.metric, self.maximize)}. The ranking starts anew.',
                stacklevel=2,
            )
            self._due = True
            return
        ranking = [(name, float(score)) for name, score in state_dict['ckpt_ranking']]
        self.ckpt_ranking = sorted(ranking, key=self._rank)  # padertorch puts NaN first
        metric, best, count = state_dict.get('early_stopping', (None, None, 0))
        if metric == self.early_stopping_metric:
            self._stopping.best, self._stopping.count = best, count
        self._ranked.best = state_dict.get('best', self.ckpt_ranking[0][1] if ranking else None)
        self.n_degradations = state_dict['n_degradations']
        self.last_validation = state_dict.get('last_validation', -1)
        self._due = state_dict.get('due', False)

    def _rank(self, entry: tuple[str, float]) -> tuple[bool, float]:
        return _cost(entry[1], self.maximize)

    def _keep_ranked(self, existing: Collection[str]) -> None:
        self.ckpt_ranking = [entry for entry in self.ckpt_ranking if entry[0] in existing]

    def _trim(self, current: str) -> None:
        """Drop what is beyond `max_checkpoints`, but for the `current` file, which stays anyway."""
        if (size := self.max_checkpoints) is not None:
            self.ckpt_ranking[size:] = [e for e in self.ckpt_ranking[size:] if e[0] == current]

    def _before_save(self, name: str, links: dict[str, str | None]) -> None:
        """Called before the file `name` is saved, with the best files of all hooks."""
        self._trim(name)

    def _history(self) -> History:
        """Return the dataset with its state; a data module is asked for it once per run."""
        if self._dataset is None or self._dataset[0] is not self.iterator:
            with _random.preserved():
                self._dataset = (self.iterator, History(dataset_for('validation', self.iterator)))
        return self._dataset[1]

    def pre_step(self, trainer: Any) -> None:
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

    def run_validation(self, trainer: Any) -> None:
        """Validate, log and rank. The checkpoint is saved later in the same round."""
        run = active_run(trainer)
        if run is not None:
            run.settle()
        self._due = True
        history = self._history()
        before = history.capture()
        try:
            metrics = measure(trainer, self, history.source, self.name, self.dump_summary)
        except CutShort:
            history.rewind(before)
            raise
        self._due = False
        score = self._score('metric', self.metric, metrics)
        watched = score
        if self.early_stopping_metric is not None:
            watched = self._score('early_stopping_metric', self.early_stopping_metric, metrics)
            self._ranked.update(score)
        self._stopping.update(watched)
        if math.isnan(score):
            warnings.warn(
                f'{self.summary_prefix}/{self.metric} is NaN at iteration {trainer.iteration}. '
                'That checkpoint ranks last.',
                stacklevel=2,
            )
        name = trainer.default_checkpoint_path().name
        self.ckpt_ranking = [entry for entry in self.ckpt_ranking if entry[0] != name]
        bisect.insort_right(self.ckpt_ranking, (name, score), key=self._rank)
        self._trim(name)
        self.last_validation = trainer.iteration
        best = ' (best)' if self.ckpt_ranking[0][0] == name else ''
        _console.say(
            f'Iteration {trainer.iteration}, epoch {trainer.epoch}: '
            f'{self.summary_prefix} {self.metric} {score:.6g}{best}'
        )
        if run is not None:
            run.saver.wanted = True

    def _score(self, argument: str, metric: str, metrics: dict[str, float]) -> float:
        if metric not in metrics:
            raise ValueError(
                f"{argument}={metric!r} is not among the validation's scalars. "
                f"Add it to review['scalars']. {suggestion(metric, metrics)}"
            )
        return metrics[metric]

    def finalize_summary(self, trainer: Any) -> None:
        self._reduce(trainer, trainer.validate_timer)

    def _check(self, summary: Any) -> None:
        if not summary['scalars']:
            raise ValueError(
                f'The {self.summary_prefix} dataset, a {type(self.iterator).__name__}, is empty. '
                'Check its paths and filters; a generator is used up after one pass.'
            )

    # Training reviews are not for this summary, and each validation is written when it ends.
    post_step = Hook.post_step
    post_optimize = Hook.post_optimize
    close = Hook.close


def validation_hooks(hooks: Iterable[Any]) -> list[ValidationHook]:
    return [hook for hook in hooks if isinstance(hook, ValidationHook)]
