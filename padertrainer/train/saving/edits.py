"""What you changed in the script takes effect, and all else goes on from the checkpoint.

Each load compares the settings of the checkpoint's script with those of the present one. So a
rollback to a file from before a change applies that change again.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

from padertrainer import _console
from padertrainer._checks import is_number
from padertrainer._types import Checkpoint, UserHook, UserValue
from padertrainer.checkpoint import migrations
from padertrainer.history.results import setting
from padertrainer.train.hooks import (
    AnnealingHook,
    LossWeightAnnealingHook,
    LRAnnealingHook,
    LRSchedulerHook,
)
from padertrainer.train.hooks.base import FROM_THE_START
from padertrainer.train.hooks.scheduler_groups import groups_of
from padertrainer.train.hooks.scheduler_settings import STEPS
from padertrainer.train.listeners import by_uid
from padertrainer.train.optim.optimizer_state import saved_groups
from padertrainer.train.optimizer import SCHEDULERS_KEYS, by_name, scale_group
from padertrainer.train.saving.script import (
    Group,
    Script,
    flat_groups,
    group_settings,
    optimizer_label,
)

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer

#: By the name of a setting, its old and its new value.
Changes = dict[str, tuple[UserValue, UserValue]]
_UNKNOWN: UserValue = object()
#: By a trigger's key: the Trainer's argument, and the class that a tuple becomes.
_TRIGGERS = {
    'the stop trigger': ('stop_trigger', 'EndTrigger'),
    'the saving trigger': ("checkpoint_trigger or a hook's trigger that saves", 'IntervalTrigger'),
    'the summary trigger': ('summary_trigger', 'IntervalTrigger'),
}


def _value(settings: Checkpoint, key: str) -> UserValue:
    return setting(settings, key, _UNKNOWN)


def compare(then: Checkpoint, now: Checkpoint) -> Changes:
    """A setting that only one side knows is a change only among the user's own."""
    changes = {}
    for key in {**then, **now}:
        pair = [_value(then, key), _value(now, key)]
        is_own = key.startswith(('hparams.', 'model.')) and then.get('has_own_settings')
        old, new = (None if x is _UNKNOWN and is_own else x for x in pair)
        is_known = old is not _UNKNOWN and new is not _UNKNOWN
        if is_known and old != new and repr(old) != repr(new) and not key.endswith('.groups'):
            changes[key] = (old, new)
    return changes


def announce(changes: Changes) -> None:
    for key, pair in changes.items():
        name, default_class = _TRIGGERS.get(key, (key, None))
        old, new = (x.replace(default_class, '') if default_class else repr(x) for x in pair)
        name = re.sub(r'factors_(\d+)$', rf'lr_lambdas[\1] at the steps {STEPS}', name)
        if key == 'hooks':
            _console.say(f'The hooks have changed. Removed: {old}. Added: {new}.')
        else:
            _console.say(f'{name} changed from {old} to {new}.')


class Edits:
    """Call `apply_to_groups` once the optimizers are loaded, and the others around the hooks' load.

    A branch takes all its rates and schedules from the script.
    """

    def __init__(
        self,
        trainer: Trainer,
        script: Script,
        hooks: list[UserHook],
        checkpoint: Mapping[str, UserValue],
        is_branch: bool,
    ) -> None:
        self._trainer, self._script, self._is_branch = trainer, script, is_branch
        self._hooks, self._checkpoint = by_uid(hooks), checkpoint
        self._states = dict(checkpoint.get('hooks', {}))
        self._then = migrations.settings_in(checkpoint)
        self.changes = compare(self._then, script.settings)
        self._schedules = {uid: x for uid, x in self._hooks.items() if _schedules_the_rate(x)}
        saved = {uid for uid, state in self._states.items() if _is_of_a_schedule(state)}
        knows_script = any(key.startswith('optimizer') for key in self._then)
        self._reschedules = is_branch or any(map(self._has_changed, self._schedules))
        # A rate of 0 tells nothing of the schedule's progress.
        self._reschedules |= any(k.endswith('.lr') and x[0] == 0 for k, x in self.changes.items())
        if knows_script and (
            self._schedules.keys() - self._states.keys() or saved - self._hooks.keys()
        ):
            self._reschedules = True
        #: By a group's id, what its rates are multiplied by once the hooks are loaded.
        self._factors: dict[int, float] = {}

    def _has_changed(self, uid: str, *keys: str) -> bool:
        starts = tuple(f'{uid}.{key}' for key in keys or [''])
        return any(key.startswith(starts) for key in self.changes)

    # The optimizers

    def apply_to_groups(self, has_saved_groups: bool) -> None:
        """Without `has_saved_groups`, the script has other groups, whose settings are its own."""
        script = self._script
        self._reschedules |= not has_saved_groups
        saved = (self._checkpoint.get('provenance') or {}).get('settings', {})
        unused = self._checkpoint.get('training', {}).get('script', {}).get('unused', ())
        script.inherited = {k: saved[k] for k in unused if k in saved and k not in self.changes}
        for name, wrapper in by_name(self._trainer.optimizer).items():
            label, groups = optimizer_label(name), wrapper.optimizer.param_groups
            for index, (group, given) in enumerate(zip(groups, script.groups[name], strict=False)):
                loaded = saved_groups(self._checkpoint)[name][index] if has_saved_groups else None
                self._edit(group, given, f'{label}.group_{index}.', loaded)
            if f'{label}.lr' not in self._then:
                used = flat_groups(label, list(map(group_settings, groups)))
                script.inherited.update({k: x for k, x in used.items() if k in script.settings})
        if self._is_branch or not has_saved_groups:
            script.inherited = {}

    def _edit(self, group: Checkpoint, given: Group, prefix: str, saved: Checkpoint | None) -> None:
        for key in given.settings.keys() - {'lr'}:
            old, new = _value(self._then, prefix + key), _value(self._script.settings, prefix + key)
            is_cycled = (
                self._reschedules
                and key in ('betas', 'momentum')
                and 'max_momentum' in {*group, *given.start}
            )
            is_changed = self._is_branch if old is _UNKNOWN else old != new
            is_plain = not isinstance(new, str) or isinstance(group.get(key), str)
            if (is_changed or is_cycled) and new is not _UNKNOWN and is_plain:
                group[key] = new
        old, new = _value(self._then, f'{prefix}lr'), _value(self._script.settings, f'{prefix}lr')
        if not is_number(new):  # such as Adafactor's None
            return
        if self._reschedules:
            # The base rate has been multiplied by the back-offs and asks, and by nothing else.
            base = self._base_rate(group, saved or {})
            wanted = new if self._is_branch or saved is None or old == 0 else base
            if wanted is base and old is not _UNKNOWN:
                wanted = base * new / old
            for key in SCHEDULERS_KEYS:
                group.pop(key, None)
            group.update(copy.deepcopy(given.start))
            start = float(group['initial_lr' if 'initial_lr' in group else 'lr'])
            self._factors[id(group)] = wanted / start if start else 1.0
        elif old is not _UNKNOWN and old != new:
            self._factors[id(group)] = new / old

    def _base_rate(self, group: Checkpoint, saved: Checkpoint) -> float:
        if 'initial_lr' in saved:
            return float(group['initial_lr'])
        for uid, state in self._states.items():
            if _is_of_a_schedule(state) and state.get('scale') is not None:
                name = uid.partition('(')[2].rpartition(')')[0]
                wrappers = by_name(self._trainer.optimizer).items()
                own = [g for k, x in wrappers if name in ('', k) for g in x.optimizer.param_groups]
                for other, ratio in zip(own, state['ratios'], strict=False):
                    if other is group:
                        return float(state['scale'] * ratio)
        return float(group['lr'])

    # The hooks

    def hook_states(self) -> Checkpoint:
        """Return the states to load. A changed schedule gets one that runs it from the start."""
        states, run = dict(self._states), self._checkpoint.get('run') or {}
        for uid, hook in self._hooks.items():
            state = states[uid] if isinstance(states.get(uid), dict) else {}
            fires_alike = bool(state) and not self._has_changed(uid, 'trigger', 'unit')
            if isinstance(hook, LRSchedulerHook) and hook.steps_on_scores and not self._is_branch:
                counted = [x for x in self._states.values() if _is_of_a_plateau(x)]
                if len(counted) == 1 and not _is_of_a_plateau(state):  # its uid has shifted
                    states[uid] = hook.with_counts_of(counted[0])
                elif state and self._has_changed(uid):
                    is_comparable = not self._has_changed(uid, 'class', 'mode', 'metric')
                    states[uid] = hook.with_counts_of(state if is_comparable else {})
            elif self._reschedules and isinstance(hook, LRSchedulerHook):
                states[uid] = {
                    FROM_THE_START: {'steps': state.get('last_epoch') if fires_alike else None}
                }
                _forget_trigger(run, uid)
            elif isinstance(hook, AnnealingHook) and self._anneals_anew(uid, hook):
                position = state.get('position') if fires_alike else None
                states[uid] = {
                    FROM_THE_START: {**state, 'position': position, 'groups': self._factors}
                }
                if not fires_alike:
                    _forget_trigger(run, uid)
        return states

    def _anneals_anew(self, uid: str, hook: AnnealingHook) -> bool:
        if isinstance(hook, LRAnnealingHook):
            return self._reschedules
        if isinstance(hook, LossWeightAnnealingHook) and 'loss_weights' in self.changes:
            hook.scale = (self._script.settings['loss_weights'] or {}).get(hook.name)
            return True
        return self._is_branch or self._has_changed(uid)

    def multiply_rates(self) -> None:
        """Called last, since a schedule that is loaded or run from the start sets the rates."""
        trainer, factors = self._trainer, {k: x for k, x in self._factors.items() if x != 1}
        if factors or self._reschedules:  # taking a final validation back must not undo this
            for part in (self._checkpoint.get('run') or {}).get('ranks', ()):
                values = (part['provisional'] or {}).get('values', {})
                for key in [key for key in values if key.startswith('group ')]:
                    del values[key]
        if not factors:
            return
        for wrapper in by_name(trainer.optimizer).values():
            for group in wrapper.optimizer.param_groups:
                scale_group(group, factors.get(id(group), 1.0))
        for uid, hook in self._hooks.items():
            if isinstance(hook, LRSchedulerHook) and self._reschedules:
                own = [factors.get(id(group), 1.0) for group in groups_of(hook.lr_scheduler)]
                hook.on_rollback(trainer, own[0] if own else 1.0)
            elif isinstance(hook, (LRSchedulerHook, LRAnnealingHook)):
                hook.multiply_rates(trainer, factors)
            elif getattr(hook, 'sets_learning_rate', False) and uid in self._states:
                changed = [x for key, x in self.changes.items() if key.endswith('.lr') and x[0]]
                if changed:  # it has loaded the old script's base rate
                    hook.on_rollback(trainer, changed[0][1] / changed[0][0])


def _forget_trigger(run: Checkpoint, uid: str) -> None:
    if uid in run.get('triggers', ()):  # the key stays, as it tells that the run had this hook
        run['triggers'][uid] = FROM_THE_START


def _schedules_the_rate(hook: UserHook) -> bool:
    is_scheduler = isinstance(hook, LRSchedulerHook) and not hook.steps_on_scores
    return is_scheduler or isinstance(hook, LRAnnealingHook)


def _is_of_a_schedule(state: UserValue) -> bool:
    keys = state.keys() if isinstance(state, dict) else set()
    return {'scale', 'ratios'} <= keys or (
        {'last_epoch', '_last_lr'} <= keys and 'best' not in keys
    )


def _is_of_a_plateau(state: UserValue) -> bool:
    return isinstance(state, dict) and {'num_bad_epochs', 'best'} <= state.keys()
