"""Piecewise linear schedules for learning rates, loss weights and model attributes."""

from __future__ import annotations

import bisect
import copy
import operator
from collections.abc import Iterable
from typing import TYPE_CHECKING

from padertrainer._checks import is_number, one_of
from padertrainer._types import Checkpoint, UserHook, UserTrigger, UserValue
from padertrainer.train import units
from padertrainer.train.hooks.base import TriggeredHook, to_run_from_the_start
from padertrainer.train.hooks.kinds import is_a
from padertrainer.train.optimizer import by_name, param_groups
from padertrainer.train.trigger import COUNTERS, IntervalTrigger, describe, parse_unit

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer


class AnnealingHook(TriggeredHook):
    """On `trigger`, sets a value to its initial one times a piecewise linear factor.

    The factor runs from (0, 1) through `breakpoints`, pairs of (counter in `unit`, factor),
    and is constant after the last. Two breakpoints at one counter make a step.
    Subclasses define `get_value` and `set_value`.
    """

    def __init__(
        self, trigger: UserTrigger, breakpoints: Iterable[UserValue], unit: str, name: UserValue
    ) -> None:
        super().__init__(trigger)
        points = list(breakpoints)
        if not points or not all(
            hasattr(point, '__len__') and len(point) == 2 and all(map(is_number, point))
            for point in points
        ):
            raise ValueError(
                f'breakpoints={breakpoints!r} is not valid. '
                'Give (counter, factor) pairs, such as [(0, 0), (100, 1)].'
            )
        self.breakpoints = sorted(points, key=operator.itemgetter(0))
        self.unit = parse_unit(unit, COUNTERS)
        self.name = name
        #: The initial value, which the factor multiplies.
        self.scale: UserValue = None
        self._position: float | None = None  # the counter at which the value was last set

    def get_value(self, trainer: Trainer) -> UserValue:
        """Return the present value. It is read once, to find the initial value."""
        raise NotImplementedError

    def set_value(self, trainer: Trainer, value: UserValue) -> None:
        """Set the annealed value. Called whenever the trigger fires, and after a load."""
        raise NotImplementedError

    def schedule_settings(self) -> Checkpoint:
        """Return the settings by which two runs are compared."""
        return {
            'trigger': describe(self.trigger),
            'breakpoints': self.breakpoints,
            'unit': self.unit,
        }

    def _factor(self, counter: float) -> float:
        passed = bisect.bisect_right(self.breakpoints, counter, key=operator.itemgetter(0))
        start, low = self.breakpoints[passed - 1] if passed else (0, 1.0)
        if passed == len(self.breakpoints):
            return low
        end, high = self.breakpoints[passed]
        return low + (high - low) / (end - start) * (counter - start)

    def _note_base(self, trainer: Trainer) -> None:
        if self.scale is None:
            self.scale = copy.deepcopy(self.get_value(trainer))

    def _apply(self, trainer: Trainer, counter: float) -> None:
        self._note_base(trainer)
        self._position = counter
        self.set_value(trainer, self._factor(counter) * self.scale)

    def _counter(self, trainer: Trainer) -> float:
        return getattr(trainer, self.unit) if self.unit in COUNTERS else units.total(self.unit)

    def pre_step(self, trainer: Trainer) -> None:
        counter = self._counter(trainer)  # each time, so that a wrong name shows at once
        if self._fires(trainer):
            self._apply(trainer, counter)

    def on_load_checkpoint(self, trainer: Trainer, checkpoint: Checkpoint) -> None:
        # Note the script's value now, in case the checkpoint has no initial value.
        self._note_base(trainer)

    def state_dict(self) -> Checkpoint:
        return {'scale': self.scale, 'position': self._position}

    def load_state_dict(self, state_dict: Checkpoint) -> None:
        self.scale, self._position = state_dict['scale'], state_dict['position']

    def restore_hook_state(self, trainer: Trainer, state: UserValue) -> None:
        base, parent = self.scale, to_run_from_the_start(state)
        state = state if parent is None else None
        super().restore_hook_state(trainer, state)
        if parent and parent.get('position') is not None:
            self._apply(trainer, parent['position'])
        elif state is None:
            counter, trigger = max(self._counter(trainer), 0), self.trigger
            if type(trigger) is IntervalTrigger and trigger.unit == self.unit in COUNTERS:
                counter -= counter % trigger.period  # where it would last have fired
            self._apply(trainer, counter)
        elif self._position is not None:
            self._set_again(trainer, self._factor(self._position) * self.scale)
        elif base is not None:  # the checkpoint is from before the trigger first fired
            self._set_again(trainer, copy.deepcopy(base))

    def _set_again(self, trainer: Trainer, value: UserValue) -> None:
        """Set the value after a load: no checkpoint has it, and the trigger has already fired."""
        self.set_value(trainer, value)


class LossWeightAnnealingHook(AnnealingHook):
    """Anneals `trainer.loss_weights[name]`."""

    def get_value(self, trainer: Trainer) -> UserValue:
        weights = trainer.loss_weights or {}
        return weights[one_of('name', self.name, weights)]

    def set_value(self, trainer: Trainer, value: UserValue) -> None:
        assert trainer.loss_weights is not None  # `get_value` has found the name there
        trainer.loss_weights[self.name] = value


class ModelAttributeAnnealingHook(AnnealingHook):
    """Anneals the model's attribute `name`, which may be dotted."""

    def get_value(self, trainer: Trainer) -> UserValue:
        return operator.attrgetter(self.name)(trainer.model)

    def set_value(self, trainer: Trainer, value: UserValue) -> None:
        path, _, attribute = self.name.rpartition('.')
        setattr(
            operator.attrgetter(path)(trainer.model) if path else trainer.model, attribute, value
        )


class LRAnnealingHook(AnnealingHook):
    """Anneals all learning rates, or with `name` those of that optimizer.

    Each parameter group is annealed relative to its own initial rate.
    """

    sets_learning_rate = True

    def __init__(
        self,
        trigger: UserTrigger,
        breakpoints: Iterable[UserValue],
        unit: str,
        name: str | None = None,
    ) -> None:
        super().__init__(trigger, breakpoints, unit, name)
        if any(factor < 0 for _, factor in self.breakpoints):
            raise ValueError(
                f'breakpoints={self.breakpoints!r} would make the learning rate negative. '
                'Give factors >= 0.'
            )
        self._ratios: list[float] = []  # each group's initial rate, divided by `scale`

    def _groups(self, trainer: Trainer) -> list[dict[str, UserValue]]:
        if self.name is None:
            return param_groups(trainer.optimizer)
        optimizers = by_name(trainer.optimizer)
        return param_groups(optimizers[one_of('name', self.name, optimizers)])

    def get_value(self, trainer: Trainer) -> UserValue:
        return max(group['lr'] for group in self._groups(trainer))

    def _note_base(self, trainer: Trainer) -> None:
        if self.scale is None:
            self._ratios = []
        super()._note_base(trainer)
        new = self._groups(trainer)[len(self._ratios) :]  # a hook may have added groups
        self._ratios = self._ratios + [
            float(g['lr'] / self.scale) if self.scale else 1.0 for g in new
        ]

    def set_value(self, trainer: Trainer, value: UserValue) -> None:
        for index, group in enumerate(self._groups(trainer)):
            group['lr'] = value * (self._ratios[index] if index < len(self._ratios) else 1.0)

    def state_dict(self) -> Checkpoint:
        return {**super().state_dict(), 'ratios': self._ratios}

    def load_state_dict(self, state_dict: Checkpoint) -> None:
        super().load_state_dict(state_dict)
        self._ratios = state_dict['ratios']

    def restore_hook_state(self, trainer: Trainer, state: UserValue) -> None:
        if (saved := to_run_from_the_start(state)) is not None:
            # The script's groups have their first rates again. Those that a hook has added do not.
            rates = [float(x['lr']) for x in self._groups(trainer) if id(x) in saved['groups']]
            self.scale = max(rates)
            self._ratios = [rate / self.scale if self.scale else 1.0 for rate in rates]
            self._ratios += saved.get('ratios', [])[len(rates) :]
        super().restore_hook_state(trainer, state)

    def _set_again(self, trainer: Trainer, value: UserValue) -> None:
        """Do nothing, because loading the optimizer has restored the rates."""

    def on_rollback(self, trainer: Trainer, lr_factor: float) -> None:
        if self.scale is not None:
            self.scale = self.scale * lr_factor

    def multiply_rates(self, trainer: Trainer, factors: dict[int, float]) -> None:
        """`factors` has, by a group's id, what the group's rates were multiplied by."""
        own = [factors.get(id(group), 1.0) for group in self._groups(trainer)]
        if self.scale is not None and own[0]:
            self.scale = self.scale * own[0]
            self._ratios = [x * (f / own[0]) for x, f in zip(self._ratios, own, strict=False)]
        else:
            self._ratios = [x * f for x, f in zip(self._ratios, own, strict=False)]


def targets_of(hook: UserHook, trainer: Trainer) -> set[int | str]:
    """Return a key for each value that an annealing hook sets: a group's id, or a string."""
    if not is_a(hook, LRAnnealingHook):
        return {f'{type(hook).set_value.__qualname__} {hook.name}'} if hook.name else set()
    chosen = {
        key: one for key, one in by_name(trainer.optimizer).items() if hook.name in (None, key)
    }
    return set(map(id, param_groups(chosen)))
