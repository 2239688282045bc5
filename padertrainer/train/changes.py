"""Assigning a trainer's options, which is refused once it would take effect only in part."""

import copy
import warnings
from collections.abc import Callable

from padertrainer._types import Untyped, UserHook, UserTrigger
from padertrainer.train.hooks import Hook, Phase, TriggeredHook, ValidationHook, kinds
from padertrainer.train.internals import ATTRIBUTE

#: A run reads these attributes once, after `setup` and after loading its checkpoint. The same is
#: true of `precision`, which is a property and calls `check` itself.
_FIXED = (
    'model', 'accumulation', 'max_skipped_updates', 'compile', 'parallel', 'save_frozen',
    'storage_dir',
)  # fmt: skip


def check(trainer: Untyped, name: str, value: object) -> None:
    """Raise if the attribute `name` may not be set to `value` now."""
    run = getattr(vars(trainer).get(ATTRIBUTE), 'run', None)
    if run is None or run.phase in (Phase.ENDED, Phase.FAILED) or value == getattr(trainer, name):
        return
    if name != 'storage_dir' and not (run.is_built or run.state.hooks_of_the_run):
        return
    shown = f'a {type(value).__name__}' if name == 'model' else repr(value)
    where = 'before train' if name == 'storage_dir' else "before train, or in a hook's setup"
    raise RuntimeError(
        f'trainer.{name} cannot be set to {shown} during a run, which has already been built for '
        f'its present value. Set it {where}. To change it later, stop the run and resume.'
    )


def fix_options(trainer_class: type) -> None:
    for name in _FIXED:
        setattr(trainer_class, name, _Checked(name))


class _Checked:
    """An option that cannot be changed during a run."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, trainer: object, kind: type | None = None) -> object:
        if trainer is None:
            return self
        if self._name not in vars(trainer):
            raise AttributeError(self._name)
        return vars(trainer)[self._name]

    def __set__(self, trainer: object, value: object) -> None:
        check(trainer, self._name, value)
        vars(trainer)[self._name] = value

    def __delete__(self, trainer: object) -> None:
        self.__get__(trainer)
        del vars(trainer)[self._name]


def hook_for(argument: str, kind: Callable[[UserTrigger], Hook], trigger: UserTrigger) -> UserHook:
    try:
        if trigger is None:
            raise ValueError("Give (period, unit), such as (1, 'epoch').")
        return kind(trigger)
    except ValueError as error:
        raise ValueError(f'{argument}={trigger!r} is not valid: {error}') from None


class TriggerOption:
    """One of the Trainer's triggers. Assigning it between two runs gives it to its hook."""

    def __init__(self, kind: type[TriggeredHook]) -> None:
        self._kind = kind

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, trainer: object, kind: type | None = None) -> UserTrigger:
        return self if trainer is None else getattr(trainer, f'_{self._name}')

    def __set__(self, trainer: Untyped, trigger: UserTrigger) -> None:
        if 'hooks' in vars(trainer):  # a subclass may assign it before it calls the constructor
            check(trainer, self._name, trigger)
            new = hook_for(self._name, self._kind, trigger)
            of_kind = kinds.of_kind(trainer.hooks, self._kind)
            own = [x for x in of_kind if not kinds.is_a(x, ValidationHook)]
            followers = [x for x in trainer.hooks if getattr(x, f'follows_{self._name}', False)]
            for hook in (*own[:1], *followers):
                hook.trigger = copy.deepcopy(new.trigger)
            trainer.hooks += [new] * (not own)
        setattr(trainer, f'_{self._name}', trigger)


class HookList:
    """A run calls and saves the hooks that it began with, and warns if the list changes.

    It is no error, since padertorch's scripts edit `trainer.hooks` freely.
    """

    def __init__(self, trainer: Untyped) -> None:
        self._trainer = trainer
        self.first: list[UserHook] = list(trainer.hooks)
        self._last_seen = self.first

    def warn_of_changes(self) -> None:
        if self._trainer.hooks == self._last_seen:
            return
        before, now = self._last_seen, list(self._trainer.hooks)
        self._last_seen = now
        for verb, hooks, others in (('added to', now, before), ('removed from', before, now)):
            if names := [type(x).__name__ for x in hooks if id(x) not in map(id, others)]:
                warnings.warn(
                    f'{", ".join(names)} was {verb} trainer.hooks during the run. That has no '
                    'effect on this run or its checkpoints. Register hooks before train, or in '
                    "a hook's setup.",
                    stacklevel=2,
                )
