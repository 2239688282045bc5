"""Going back to the best checkpoint with a lower learning rate."""

from __future__ import annotations

from typing import TYPE_CHECKING

from padertrainer import _console
from padertrainer._checks import is_number, whole, whole_or_none
from padertrainer._types import Checkpoint, Dataset, UserTrigger, UserValue
from padertrainer.checkpoint import ranking
from padertrainer.checkpoint.retention import file_name
from padertrainer.train.hooks.kinds import validation_hooks
from padertrainer.train.hooks.services import services_of
from padertrainer.train.hooks.validation import ValidationHook
from padertrainer.train.optimizer import param_groups

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer


class BackOffValidationHook(ValidationHook):
    """A ValidationHook that backs off up to `n_back_off` times.

    After more than `back_off_patience` validations without a new best, the weights,
    optimizer, counters and hooks return to the best checkpoint, the later ones are deleted,
    and all learning rates and their schedules are multiplied by `lr_update_factor`.
    The data and the random generators do not go back. `options` are passed to ValidationHook.
    """

    def __init__(
        self,
        trigger: UserTrigger,
        iterator: Dataset,
        metric: str = 'loss',
        maximize: bool | None = None,
        max_checkpoints: int | None = 1,
        early_stopping_patience: int | None = None,
        n_back_off: int = 0,
        lr_update_factor: float = 1 / 10,
        back_off_patience: int | None = None,
        **options: UserValue,
    ) -> None:
        super().__init__(
            trigger, iterator, metric, maximize, max_checkpoints, early_stopping_patience, **options
        )
        self.n_back_off = self.remaining_back_offs = whole('n_back_off', n_back_off)
        self.lr_update_factor = lr_update_factor
        self.back_off_patience = whole_or_none('back_off_patience', back_off_patience)
        #: The best files of the other validation hooks, when this hook's best file was saved.
        self._best_of_others: list[str] = []
        # During a back-off, the number of back-offs that will remain after it.
        self._under_way: int | None = None
        if not n_back_off:
            return
        if not (is_number(lr_update_factor) and 0 < lr_update_factor < 1):
            raise ValueError(
                f'lr_update_factor={lr_update_factor!r} is not valid. Give a number in (0, 1).'
            )
        if back_off_patience is None:
            raise ValueError(
                f'n_back_off={n_back_off} needs a back_off_patience. Give the number of '
                'validations without a new best to wait for.'
            )
        same_metric = self.early_stopping_metric is None and early_stopping_patience is not None
        if same_metric and early_stopping_patience < back_off_patience:  # type: ignore[operator]
            raise ValueError(
                f'early_stopping_patience={early_stopping_patience} would stop the run before '
                f'it backs off. Give at least back_off_patience={back_off_patience}.'
            )

    def state_dict(self) -> Checkpoint:
        counts = {'remaining_back_offs': self.remaining_back_offs, 'n_back_off': self.n_back_off}
        return {**super().state_dict(), **counts, 'best_of_others': self._best_of_others}

    def load_state_dict(self, state_dict: Checkpoint) -> None:
        super().load_state_dict(state_dict)
        self._best_of_others = state_dict.get('best_of_others', [])
        granted = self.n_back_off - state_dict.get('n_back_off', self.n_back_off)
        remaining = state_dict['remaining_back_offs'] + granted
        self.remaining_back_offs = min(max(remaining, 0), self.n_back_off)

    def reset_hook_state(self) -> None:
        super().reset_hook_state()
        self.remaining_back_offs = self.n_back_off

    def kept_files(self, trainer: Trainer, name: str) -> list[str]:
        """Return the other validation hooks' best files from the time of this hook's best.

        A back-off restores all rankings of that time, so these files must not be deleted.
        """
        if not self.remaining_back_offs:
            self._best_of_others = []
        elif ranking.best_of(self) == name:
            bests = map(ranking.best_of, validation_hooks(trainer.hooks))
            self._best_of_others = [best for best in bests if best and best != name]
        return self._best_of_others

    def run_validation(self, trainer: Trainer) -> None:
        super().run_validation(trainer)
        may_back_off = self.remaining_back_offs > 0 and not self.is_provisional
        if may_back_off and self.n_degradations > (self.back_off_patience or 0):
            best = self.ckpt_ranking[0][0]
            self._under_way = self.remaining_back_offs - 1
            if services_of(trainer).roll_back_now(best, self.lr_update_factor):
                self._count_back_off(trainer)

    def on_rollback(self, trainer: Trainer, lr_factor: float) -> None:
        self._count_back_off(trainer)

    def _count_back_off(self, trainer: Trainer) -> None:
        """Count the back-off after its rollback, which has reset this hook's counters too."""
        if self._under_way is not None:
            self.remaining_back_offs, self._under_way = self._under_way, None
            self._ranked.count = self._stopping.count = 0
            best = file_name(trainer.iteration)
            rate = float(param_groups(trainer.optimizer)[0]['lr'] or 0)
            _console.say(f'Backing off to {best}; the learning rate is now {rate:.3g}.')
