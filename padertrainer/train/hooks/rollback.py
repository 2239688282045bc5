"""Going back by itself when a run has diverged."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING

import torch

from padertrainer import _console, _ranks
from padertrainer._checks import positive, whole
from padertrainer._types import Checkpoint, Summary, UserTrigger, UserValue
from padertrainer.checkpoint.retention import file_name
from padertrainer.train.hooks.base import Hook, Priority
from padertrainer.train.hooks.divergence import Series
from padertrainer.train.hooks.kinds import save_triggers
from padertrainer.train.hooks.services import Phase, services_of
from padertrainer.train.trigger import may_fire, repeating

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer

#: Values from a GPU are judged this many updates later, when they have reached the host. The delay
#: is fixed, so that the run does not depend on timing.
_LAG = 24
_UPDATES_PER_COLLECTIVE = 8


class RollbackHook(Hook):
    """Rolls back when the loss or the gradient norm stays far above its history, or is not finite.

    The run returns to the newest checkpoint that a trigger saved before the values began to rise;
    this hook keeps that file from being deleted. The learning rates are multiplied by `lr_factor`,
    and training continues with the data that follows. If the run diverges again after
    `max_rollbacks` rollbacks, a RuntimeError lists them all. The hook logs `rollbacks`.

    :param window: The number of ordinary updates that make the history.
    :param patience: The number of updates for which a value must stay high. The hook waits longer
        while the value is falling back.
    :param tolerance: A value is high if it is this many robust standard deviations above the
        median. The gradient norm must also be ten times its median. The loss must also have risen
        by a fifth of what it had fallen, and by a share of its size that is at most a half.
    """

    def __init__(
        self,
        max_rollbacks: int = 3,
        lr_factor: float = 1.0,
        *,
        window: int = 100,
        patience: int = 40,
        tolerance: float = 5.0,
    ) -> None:
        lr_factor, tolerance = positive('lr_factor', lr_factor), positive('tolerance', tolerance)
        self.max_rollbacks, self.lr_factor = whole('max_rollbacks', max_rollbacks), lr_factor
        self._settings = (whole('window', window, 2), whole('patience', patience, 2), tolerance)
        self._loads_a_regular_save = False
        self._save_triggers: list[UserTrigger] = []
        self.reset_hook_state()

    def reset_hook_state(self) -> None:
        #: One line for each rollback so far.
        self.history: list[str] = []
        self.forget_usual_values()
        #: For each iteration that is not judged yet: the sum of its losses, their number, and the
        #: squared gradient norm.
        self._values: dict[int, list[float]] = {}
        #: The first iteration that is not judged yet, and the first whose values are still on the
        #: GPU.
        self._judged = self._arrived = 0
        #: The iterations of the checkpoints that a rollback may go to.
        self._saved: list[int] = []
        #: The current iteration if a trigger may save at it, else None.
        self._foreseen: int | None = None
        self._cause: str | None = None

    def forget_usual_values(self) -> None:
        self._series = {
            'loss': Series(*self._settings, None),
            'gradient norm': Series(*self._settings, math.log(10)),  # watched as a logarithm
        }

    @property
    def priority(self) -> int:
        # Run early, so that ruined weights are not summarised, validated or saved.
        return Priority.SUMMARY + 50

    def on_train_start(self, trainer: Trainer) -> None:
        self._save_triggers = save_triggers(trainer.hooks)

    def kept_files(self, trainer: Trainer, name: str) -> list[str]:
        return list(map(file_name, self._saved))

    def _note_regular_save(self, iteration: int) -> None:
        if iteration == self._foreseen:  # a trigger has caused this save
            self._saved = sorted({*self._saved, iteration})

    def on_save_checkpoint(self, trainer: Trainer, checkpoint: Checkpoint) -> None:
        if _is_regular(checkpoint):
            self._note_regular_save(trainer.iteration)

    def on_load_checkpoint(self, trainer: Trainer, checkpoint: Checkpoint) -> None:
        self._loads_a_regular_save = _is_regular(checkpoint)

    def state_dict(self) -> Checkpoint:
        series = {name: one.state_dict() for name, one in self._series.items()}
        values = {iteration: list(row) for iteration, row in self._values.items()}
        notes = {'judged': self._judged, 'saved': list(self._saved), 'history': list(self.history)}
        return {'series': series, 'values': values, 'foreseen': self._foreseen, **notes}

    def load_state_dict(self, state_dict: Checkpoint) -> None:
        for name, one in self._series.items():
            one.load_state_dict(state_dict['series'][name])
        self._values = {iteration: list(row) for iteration, row in state_dict['values'].items()}
        self._judged, self._saved = state_dict['judged'], list(state_dict['saved'])
        self._foreseen = state_dict.get('foreseen')
        self.history = max(self.history, list(state_dict['history']), key=len)

    def set_last(self, iteration: int, epoch: int) -> None:
        """Start from the loaded iteration. The checkpoint may have no state for this hook."""
        self._judged = self._arrived = iteration
        self._values, self._saved = {}, [iteration]

    # Watching

    def _note_loss(self, iteration: int, loss: float) -> None:
        row = self._values.setdefault(iteration, [0.0, 0.0, 0.0])
        if math.isfinite(loss):
            row[0], row[1] = row[0] + loss, row[1] + 1

    def _note_step(self, iteration: int, was_dropped: bool, norms: list[float]) -> None:
        row = self._values.setdefault(iteration, [0.0, 0.0, 0.0])
        row[2] += math.nan if was_dropped else sum(norm * norm for norm in norms)
        self._arrived = iteration + 1

    def on_before_backward(self, trainer: Trainer, loss: torch.Tensor) -> None:
        note = functools.partial(self._note_loss, trainer.iteration)
        services_of(trainer).readback.put(loss.detach().reshape(()), note)

    def post_optimize(self, trainer: Trainer, summary: Summary) -> None:
        scalars = (summary or {}).get('scalars', {})
        norms = [value for key, value in scalars.items() if key.endswith('grad_norm')]
        services = services_of(trainer)
        note = functools.partial(self._note_step, trainer.iteration, services.update_was_dropped)
        services.readback.put(norms, note)
        trainer.log('rollbacks', len(self.history))

    def pre_step(self, trainer: Trainer) -> None:
        services, now = services_of(trainer), trainer.iteration
        end = now - _LAG * services.readback.is_async
        if end > self._judged and (trainer.world_size == 1 or now % _UPDATES_PER_COLLECTIVE == 0):
            if self._arrived < end:
                services.readback.drain()
            self._judge(trainer, end)
            if trainer.world_size > 1 and services.serve_rollback():
                return
        may_save = any(may_fire(x, now, trainer.epoch) for x in self._save_triggers)
        # Keep `_foreseen` when a resume repeats this call. The triggers have already fired then, so
        # `may_save` is False.
        self._foreseen = now if may_save or (repeating.get() and self._foreseen == now) else None
        oldest = self._target(self._judged)
        self._saved = [iteration for iteration in self._saved if iteration >= (oldest or 0)]

    def _judge(self, trainer: Trainer, end: int) -> None:
        iterations, self._judged = range(self._judged, end), end
        rows = [self._values.pop(iteration, [0.0] * 3) for iteration in iterations]
        sums = iter(_ranks.sums(*(number for row in rows for number in row)))
        for iteration, total, count, square in zip(iterations, sums, sums, sums, strict=True):
            if not math.isfinite(square) or self._cause is not None:  # the update was dropped
                continue
            values = {'loss': total / count} if count else {}
            if square > 0:  # an override of `optimizer_step` may report none
                values['gradient norm'] = math.log(square / trainer.world_size) / 2
            for name, value in values.items():
                series, shown = self._series[name], float if name == 'loss' else math.exp
                if series.add(iteration, value) and self._cause is None:
                    levels = f'{shown(series.recent()):.3g}, not {shown(series.usual):.3g}'
                    self._go_back(trainer, iteration, f'the {name} stays at {levels}')

    # Going back

    def _target(self, iteration: int) -> int | None:
        """Return the iteration to roll back to: the last save before the first high value.

        A save at that value's own iteration is too late, as the update before it did the harm.
        """
        onset = min([iteration, *(x.onset for x in self._series.values() if x.onset is not None)])
        return max((x for x in self._saved if x < onset), default=min(self._saved, default=None))

    def on_not_finite(self, trainer: Trainer, iteration: int, what: str) -> bool:
        if self._cause is None and services_of(trainer).phase is not Phase.ENDED and self._saved:
            self._go_back(trainer, iteration, f'the {what} is not finite')
        return self._cause is not None

    def _go_back(self, trainer: Trainer, iteration: int, cause: str) -> None:
        cause = f'At iteration {iteration} {cause}.'
        if len(self.history) >= self.max_rollbacks:
            raise RuntimeError(
                '\n'.join(
                    [
                        f'The run has diverged after max_rollbacks={self.max_rollbacks}.',
                        *self.history,
                        cause,
                    ]
                )
                + '\nLook at the data there, lower the learning rate, or pass an lr_factor below 1.'
            )
        target = self._target(iteration)
        self._cause = cause
        name = 'latest' if target is None else file_name(target)
        services_of(trainer).request_rollback(name, self.lr_factor)

    def on_rollback(self, trainer: Trainer, lr_factor: float) -> None:
        causes, self._cause = _ranks.gather(self._cause), None
        self._saved = [trainer.iteration]  # earlier files may have been deleted
        if cause := next(filter(None, causes), None):
            self.history.append(f'{cause} Rolled back to iteration {trainer.iteration}.')
            _console.say(self.history[-1])

    def restore_hook_state(self, trainer: Trainer, state: UserValue) -> None:
        if services_of(trainer).phase in (Phase.IDLE, Phase.OPENING):
            self.reset_hook_state()
        elif state is None:
            history, cause = self.history, self._cause
            self.reset_hook_state()
            self.history, self._cause = history, cause
        super().restore_hook_state(trainer, state)
        # A checkpoint does not list itself in `_saved`, so add it now.
        if self._loads_a_regular_save:
            self._note_regular_save(trainer.iteration)


def _is_regular(checkpoint: Checkpoint) -> bool:
    """Return False for a save that a stop or a signal has caused, which must not be a target."""
    return bool(checkpoint.get('run', {}).get('is_regular'))
