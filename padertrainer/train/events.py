"""Calling the hooks: one table for all events."""

from __future__ import annotations

import inspect
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Concatenate, ParamSpec, TypeVar, cast

from padertrainer._types import Untyped, UserHook
from padertrainer.compat import hooks as foreign
from padertrainer.data.module import DataModule
from padertrainer.train.faults.stopping import is_stop
from padertrainer.train.hooks import Hook, Priority, kinds
from padertrainer.train.listeners import BRACKETS, EVENTS, HOOKS_ONLY, QUESTIONS
from padertrainer.train.requests import Requests

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer

P = ParamSpec('P')
T = TypeVar('T')
Method = Callable[..., Untyped]


def _method(owner: UserHook, event: str, is_hook: bool) -> Method | None:
    """Return what to call on `owner` for `event`, or None if it does not listen to it."""
    method = getattr(owner, event, None)
    function = getattr(method, '__func__', None)
    if not callable(method) or function in (getattr(Hook, event), getattr(DataModule, event, 0)):
        return None
    # A model may have a method called `setup` for its own purposes, with other arguments.
    if event in BRACKETS and not isinstance(owner, DataModule):
        try:
            inspect.signature(method).bind(None, None)
        except (TypeError, ValueError):
            return None
    is_for_hooks = event in (*HOOKS_ONLY, *QUESTIONS)
    return foreign.adapted(owner, event, method) if is_hook or not is_for_hooks else None


def _nothing(*args: object) -> None:
    pass


class Events:
    """`events.post_step(example, output, review)` calls that method of all listeners.

    The listeners are the `hooks`, and `others` such as the model, which get only the `on_...`
    events, `setup` and `teardown`. In a run, their StopTraining is added to `requests`.
    Nobody gets the events in `muted`.
    """

    def __init__(
        self,
        trainer: Trainer,
        hooks: Sequence[UserHook],
        others: Sequence[UserHook] = (),
        requests: Requests | None = None,
        muted: Sequence[str] = (),
    ) -> None:
        self._trainer, self._requests, self.hooks = trainer, requests, list(hooks)
        self._has_lost_a_log = False
        hook_ids = set(map(id, hooks))

        def priority(owner: UserHook) -> int:
            is_hook = id(owner) in hook_ids
            return getattr(owner, 'priority', Priority.DEFAULT) if is_hook else Priority.DEFAULT

        unique = {id(owner): owner for owner in (*hooks, *others)}.values()
        self.listeners = sorted(unique, key=lambda owner: -priority(owner))
        self.summary_hooks = kinds.summary_hooks(hooks)
        #: By event, each listener that has a method for it, with that method.
        self.table: dict[str, list[tuple[UserHook, Method]]] = {
            event: [(x, m) for x in self.listeners if (m := _method(x, event, id(x) in hook_ids))]
            for event in (*EVENTS, *QUESTIONS)
        }
        self.table.update({event: [] for event in muted})
        self.on_train_epoch_start = self.bind(Hook.on_train_epoch_start)
        self.on_train_batch_start = self.bind(Hook.on_train_batch_start)
        self.post_step = self.bind(Hook.post_step)
        self.on_before_backward = self.bind(Hook.on_before_backward)
        self.on_after_backward = self.bind(Hook.on_after_backward)
        self.on_train_batch_end = self.bind(Hook.on_train_batch_end)
        self.on_before_optimizer_step = self.bind(Hook.on_before_optimizer_step)
        self.on_before_zero_grad = self.bind(Hook.on_before_zero_grad)
        self.post_optimize = self.bind(Hook.post_optimize)
        self.on_train_epoch_end = self.bind(Hook.on_train_epoch_end)

        self.on_evaluation_start = self.bind(Hook.on_evaluation_start)
        self.on_evaluation_batch_start = self.bind(Hook.on_evaluation_batch_start)
        self.on_evaluation_batch_end = self.bind(Hook.on_evaluation_batch_end)
        self.on_evaluation_end = self.bind(Hook.on_evaluation_end)

        self.setup = self.bind(Hook.setup)
        self.on_train_start = self.bind(Hook.on_train_start)
        self.on_train_end = self.bind(Hook.on_train_end)
        self.on_summary = self.bind(Hook.on_summary)
        self.on_save_checkpoint = self.bind(Hook.on_save_checkpoint)
        self.on_checkpoint_saved = self.bind(Hook.on_checkpoint_saved)
        self.on_load_checkpoint = self.bind(Hook.on_load_checkpoint)
        self.on_rollback = self.bind(Hook.on_rollback)

    def bind(self, event: Callable[Concatenate[Hook, T, P], None]) -> Callable[P, None]:
        """Return the function that calls `event`, a method of Hook, on all its listeners."""
        trainer = self._trainer
        absorb = self._forgive_log if event.__name__ == 'on_summary' else self._absorb
        methods = [method for _, method in self.table[event.__name__]]

        def call(*args: object) -> None:
            for method in methods:
                try:
                    method(trainer, *args)
                except Exception as error:
                    absorb(error)

        return cast('Callable[P, None]', call if methods else _nothing)

    def call_users_code(self) -> bool:
        methods = [method for listeners in self.table.values() for _, method in listeners]
        return not all(str(getattr(x, '__module__', '')).startswith(__package__) for x in methods)

    def needing_floats(self, event: str) -> list[UserHook]:
        """Return the listeners of `event` that have not said that they accept tensors."""
        return [hook for hook, _ in self.table[event] if not kinds.accepts_tensors(hook)]

    def _absorb(self, error: Exception) -> None:
        if self._requests is None:
            raise error
        self._requests.absorb(error)

    def _forgive_log(self, error: Exception) -> None:
        """A logger's full disk or lost connection must not end the run."""
        if not isinstance(error, OSError):
            self._absorb(error)
        elif not self._has_lost_a_log:
            self._has_lost_a_log = True
            warnings.warn(f'A logger has failed: {error!r}. The run goes on.', stacklevel=2)

    def clean_up(
        self,
        failed: bool,
        event: Callable[Concatenate[Hook, T, P], None],
        *args: P.args,
        **_: P.kwargs,
    ) -> None:
        """Call each listener even if others fail. Raise the first error, unless `failed`."""
        first = None
        for _owner, method in self.table[event.__name__]:
            try:
                method(self._trainer, *args)
            except Exception as error:
                if is_stop(error):
                    continue
                if failed or first is not None:
                    print(f'A further error, in {event.__name__}:', file=sys.stderr)
                    traceback.print_exception(error, chain=False)
                else:
                    first = error
        if first is not None:
            raise first
