"""Driving a torch learning-rate scheduler."""

import warnings
from collections.abc import Iterator
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from padertrainer.train.hooks.base import TriggeredHook, active_run
from padertrainer.train.hooks.validation import validation_hooks
from padertrainer.train.optimizer import report_settings

# Of torch's schedulers; they also tell the kinds apart.
_SETTINGS = (
    'gamma', 'step_size', 'milestones', '_milestones', 'T_max', 'T_0', 'total_steps', 'total_iters',
    'start_factor', 'end_factor', 'factor', 'patience', 'power', 'lr_lambdas',
)  # fmt: skip


class LRSchedulerHook(TriggeredHook):
    """Steps `lr_scheduler` on `trigger`, but not at iteration 0.

    A ReduceLROnPlateau steps instead once per validation of the first validation hook,
    with its scalar `metric`.
    """

    _steps = 0
    _has_state = False  # while a state is about to be loaded

    def __init__(
        self, lr_scheduler: Any, trigger: Any = (1, 'epoch'), metric: str = 'loss'
    ) -> None:
        super().__init__(trigger)
        if not callable(getattr(lr_scheduler, 'step', None)):
            raise TypeError(
                f'lr_scheduler={lr_scheduler!r} is not a scheduler. '
                'Build one from torch.optim.lr_scheduler on trainer.optimizer.optimizer.'
            )
        self.lr_scheduler = lr_scheduler
        self.metric = metric

    @property
    def _on_plateau(self) -> bool:
        return isinstance(self.lr_scheduler, ReduceLROnPlateau)

    def _step(self) -> None:
        optimizer = getattr(self.lr_scheduler, 'optimizer', None)
        if optimizer is not None:  # a dropped or restored update counts, so torch need not warn
            optimizer._opt_called = True
        self.lr_scheduler.step()
        self._steps += 1

    def pre_step(self, trainer: Any) -> None:
        if self._fires(trainer) and trainer.iteration > 0 and not self._on_plateau:
            self._step()

    def on_train_start(self, trainer: Any) -> None:
        if self._on_plateau and not validation_hooks(trainer.hooks):
            raise ValueError('ReduceLROnPlateau needs scores. Call register_validation_hook.')

    def on_evaluation_end(self, trainer: Any, name: str | None, metrics: dict[str, float]) -> None:
        if self._on_plateau and active_run(trainer) is not None:
            hook = validation_hooks(trainer.hooks)[0]
            if hook is trainer._collector:
                self.lr_scheduler.step(hook._score('metric', self.metric, metrics))

    def state_dict(self) -> Any:
        save = getattr(self.lr_scheduler, 'state_dict', None)
        return None if save is None else save()

    def load_state_dict(self, state_dict: Any) -> None:
        self.lr_scheduler.load_state_dict(state_dict)

    def _restore_state(self, trainer: Any, state: Any) -> None:
        own = self.state_dict()
        if (
            state is not None
            and own is not None
            and _settings(own).keys() != _settings(state).keys()
        ):
            warnings.warn(
                f'The scheduler is now a {type(self.lr_scheduler).__name__}, unlike the one in '
                'the checkpoint. It is moved forward to the counters, from its own settings.',
                stacklevel=2,
            )
            state = None
        self._has_state = state is not None
        self.set_last(trainer.iteration, trainer.epoch)
        self._has_state = False
        if state is not None:
            if not getattr(active_run(trainer), 'started', False):
                report_settings('scheduler', _settings(own or {}), state)
            self.load_state_dict(state)

    def set_last(self, iteration: int, epoch: int) -> None:
        """Move a scheduler that has no saved state forward to the counters."""
        super().set_last(iteration, epoch)
        counter = {'iteration': iteration, 'epoch': epoch}.get(getattr(self.trigger, 'unit', ''))
        if self._on_plateau or self._has_state or iteration <= 0:
            return
        if counter is None:
            warnings.warn(
                f'The scheduler starts anew: its steps under {self.trigger} are unknown.',
                stacklevel=2,
            )
            return
        steps = counter // self.trigger.period - getattr(
            self.lr_scheduler, 'last_epoch', self._steps
        )
        if steps > 0 and hasattr(self.lr_scheduler, 'get_last_lr'):
            # Most schedulers work from the current rate, which a checkpoint has just replaced.
            groups = self.lr_scheduler.optimizer.param_groups
            for group, rate in zip(groups, self.lr_scheduler.get_last_lr(), strict=True):
                group['lr'] = rate
                group.setdefault('initial_lr', rate)
        for _ in range(steps):
            self._step()

    def _lower_base(self, factor: float) -> None:
        for scheduler in _with_inner(self.lr_scheduler):
            for name in ('base_lrs', 'max_lrs', '_last_lr'):
                if hasattr(scheduler, name):
                    setattr(scheduler, name, [rate * factor for rate in getattr(scheduler, name)])
            if hasattr(scheduler, 'eta_min'):
                scheduler.eta_min *= factor


def _settings(state: dict[str, Any]) -> dict[str, Any]:
    return {key: state[key] for key in _SETTINGS if key in state}


def _with_inner(scheduler: Any) -> Iterator[Any]:
    yield scheduler
    for inner in getattr(scheduler, '_schedulers', ()):
        yield from _with_inner(inner)
