"""Going back to the best checkpoint with a lower learning rate."""

from typing import Any

from padertrainer import _console
from padertrainer._checks import is_number, whole, whole_or_none
from padertrainer.checkpoint import files
from padertrainer.checkpoint.retention import LATEST
from padertrainer.train.hooks.base import active_run
from padertrainer.train.hooks.validation import ValidationHook
from padertrainer.train.optimizer import param_groups


class BackOffValidationHook(ValidationHook):
    """A ValidationHook that backs off up to `n_back_off` times.

    After more than `back_off_patience` validations without a new best, the weights,
    optimizer, counters and hooks return to the best checkpoint, the later ones are deleted,
    and all learning rates and their schedules are multiplied by `lr_update_factor`.
    The data and the random generators move on. `options` are ValidationHook's.
    """

    def __init__(
        self,
        trigger: Any,
        iterator: Any,
        metric: str = 'loss',
        maximize: bool = False,
        max_checkpoints: int | None = 1,
        early_stopping_patience: int | None = None,
        n_back_off: int = 0,
        lr_update_factor: float = 1 / 10,
        back_off_patience: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(
            trigger, iterator, metric, maximize, max_checkpoints, early_stopping_patience, **options
        )
        self.n_back_off = self.remaining_back_offs = whole('n_back_off', n_back_off)
        self.lr_update_factor = lr_update_factor
        self.back_off_patience = whole_or_none('back_off_patience', back_off_patience)
        self._best_of_others: list[str] = []  # when this hook's best was saved
        if not n_back_off:
            return
        if not (is_number(lr_update_factor) and 0 < lr_update_factor < 1):
            raise ValueError(
                f'lr_update_factor={lr_update_factor!r} is not valid. Give a number in (0, 1).'
            )
        if back_off_patience is None:
            raise ValueError(f'n_back_off={n_back_off} needs a back_off_patience. Give one.')
        same_metric = self.early_stopping_metric is None and early_stopping_patience is not None
        if same_metric and early_stopping_patience < back_off_patience:  # type: ignore[operator]
            raise ValueError(
                f'early_stopping_patience={early_stopping_patience} would stop the run before '
                f'it backs off. Give at least back_off_patience={back_off_patience}.'
            )

    def state_dict(self) -> dict[str, Any]:
        counts = {'remaining_back_offs': self.remaining_back_offs, 'n_back_off': self.n_back_off}
        return {**super().state_dict(), **counts, 'best_of_others': self._best_of_others}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._best_of_others = state_dict.get('best_of_others', [])
        granted = self.n_back_off - state_dict.get('n_back_off', self.n_back_off)
        remaining = state_dict['remaining_back_offs'] + granted
        self.remaining_back_offs = min(max(remaining, 0), self.n_back_off)

    def _before_save(self, name: str, links: dict[str, str | None]) -> None:
        super()._before_save(name, links)
        if not self.remaining_back_offs:
            self._best_of_others = []
        elif links[self._link] == name:
            self._best_of_others = [best for best in links.values() if best not in (None, name)]

    def run_validation(self, trainer: Any) -> None:
        super().run_validation(trainer)
        if self.remaining_back_offs > 0 and self.n_degradations > (self.back_off_patience or 0):
            self._back_off(trainer)

    def _back_off(self, trainer: Any) -> None:
        best, remaining = self.ckpt_ranking[0][0], self.remaining_back_offs
        if best != trainer.default_checkpoint_path().name:  # else better, but within min_delta
            if (run := active_run(trainer)) is not None:
                run.saver.target = best
            else:
                files.link(trainer.checkpoint_dir / LATEST, best)
            trainer.load_checkpoint()
        self.remaining_back_offs = remaining - 1
        self._ranked.count = self._stopping.count = 0
        for group in param_groups(trainer.optimizer):
            for key in ('lr', 'initial_lr', 'max_lr', 'min_lr'):  # schedulers keep the last three
                if key in group:
                    group[key] = group[key] * self.lr_update_factor
        for hook in getattr(trainer, 'hooks', ()):
            if hasattr(hook, '_lower_base'):
                hook._lower_base(self.lr_update_factor)
        rate = float(param_groups(trainer.optimizer)[0]['lr'])
        _console.say(f'Backing off to {best}; the learning rate is now {rate:.3g}.')
