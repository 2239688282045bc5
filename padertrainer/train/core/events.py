"""Calling the hooks: one table for all events, and the `pre_step` calls that a resume repeats."""

import inspect
import sys
import traceback
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Concatenate, ParamSpec, TypeVar, cast

from padertrainer import _random
from padertrainer._types import Checkpoint, UserHook
from padertrainer.compat import hooks as foreign
from padertrainer.data.module import DataModule
from padertrainer.train import trigger as triggers
from padertrainer.train.core.requests import Requests, Rollback
from padertrainer.train.faults.stopping import is_stop
from padertrainer.train.hooks.base import Hook, Priority
from padertrainer.train.listeners import BRACKETS, EVENTS, HOOKS_ONLY, by_uid, roles_of
from padertrainer.train.signals.handlers import Interrupted
from padertrainer.train.trainer_like import TrainerLike

P = ParamSpec('P')
T = TypeVar('T')
Method = Callable[..., None]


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
    return foreign.adapted(owner, event, method) if is_hook or event not in HOOKS_ONLY else None


def _nothing(*args: object) -> None:
    pass


def reraise(error: Exception) -> None:
    raise error


class Events:
    """`events.post_step(example, output, review)` calls that method of all listeners.

    The listeners are the `hooks`, and `others` such as the model, which get only the `on_...`
    events, `setup` and `teardown`. Their errors go to `absorb`, which in a run turns a
    StopTraining into a request. An event that nobody listens to calls an empty function.
    """

    def __init__(
        self,
        trainer: TrainerLike,
        hooks: Sequence[UserHook],
        others: Sequence[UserHook] = (),
        absorb: Callable[[Exception], None] = reraise,
    ) -> None:
        self._trainer, self._absorb = trainer, absorb
        self._has_lost_a_log = False
        hook_ids = set(map(id, hooks))

        def priority(owner: UserHook) -> int:
            is_hook = id(owner) in hook_ids
            return getattr(owner, 'priority', Priority.DEFAULT) if is_hook else Priority.DEFAULT

        unique = {id(owner): owner for owner in (*hooks, *others)}.values()
        self.listeners = sorted(unique, key=lambda owner: -priority(owner))
        self.roles = roles_of(hooks)
        #: By event, each listener that has a method for it, with that method.
        self.table: dict[str, list[tuple[UserHook, Method]]] = {
            event: [(x, m) for x in self.listeners if (m := _method(x, event, id(x) in hook_ids))]
            for event in EVENTS
        }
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

    def needing_floats(self, event: str) -> list[UserHook]:
        """Return the listeners of `event` that have not said that they accept tensors."""
        accepting = set(map(id, self.roles.accept_tensors))
        return [hook for hook, _ in self.table[event] if id(hook) not in accepting]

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


class PreStep:
    """Calls `pre_step` on all hooks. A checkpoint can be saved after any of them.

    A resumed run calls all of them again, because hooks without state set values there. The hooks
    that had been called before the save then find that their triggers do not fire, and the random
    numbers that they draw are taken back.
    """

    def __init__(self, trainer: TrainerLike, events: Events, requests: Requests) -> None:
        self._trainer, self._requests = trainer, requests
        self._calls = events.table['pre_step']
        # Stop triggers are asked again, so that a finished run stays finished or can be extended.
        stops = set(map(id, events.roles.stop_triggers))
        self._uids = {
            id(hook): uid
            for uid, hook in by_uid(events.listeners).items()
            if id(getattr(hook, 'trigger', None)) not in stops
        }
        self._order = list(by_uid(hook for hook, _ in self._calls))
        self._hooks_to_come, self.was_interrupted = 0, False
        #: The uids of the hooks that had been called when the loaded checkpoint was saved.
        self._called_before_save: Collection[str] = ()
        #: The number of hooks that were still to come at that save, and the random state then.
        self._saved_to_come = 0
        self._saved_random: Checkpoint | None = None
        #: While it is set, this is called as `wrapper(call, hook)` in place of each hook's call.
        self.wrapper: Callable[[Callable[[], None], UserHook], None] | None = None

    def call_hooks(self) -> None:
        """Raises Interrupted if a signal has ended a validation."""
        trainer, requests = self._trainer, self._requests
        self._hooks_to_come, self.was_interrupted = len(self._calls), False
        for hook, method in self._calls:
            try:
                if self._called_before_save or self._saved_random or self.wrapper:
                    self._call_after_a_load(hook, method)
                else:
                    self._hooks_to_come -= 1
                    method(trainer)
            except Interrupted:
                self.was_interrupted = True
                raise
            except Exception as error:
                requests.absorb(error)
            if requests.pending:
                requests.serve_agreed(Rollback)
        if self._saved_random:
            self._restore_random()

    def _call_after_a_load(self, hook: UserHook, method: Method) -> None:
        self._restore_random()
        self._hooks_to_come -= 1
        token = triggers.repeating.set(self._uids.get(id(hook)) in self._called_before_save)
        try:
            if self.wrapper is None:
                method(self._trainer)
            else:
                self.wrapper(lambda: method(self._trainer), hook)
        finally:
            triggers.repeating.reset(token)

    def _restore_random(self) -> None:
        """On reaching the point of the save, take back what the hooks before it have drawn."""
        if self._saved_random and self._hooks_to_come <= self._saved_to_come:
            _random.set_state(self._saved_random)
            self._saved_random = None

    def end(self) -> None:
        """Called when the next update is about to begin."""
        self._called_before_save = ()

    def state_dict(self) -> Checkpoint:
        # An interrupted hook starts its work again, so it counts as still to come.
        to_come = self._hooks_to_come + self.was_interrupted
        to_come = self._saved_to_come if self._saved_random else to_come
        return {
            'hooks_to_come': to_come,
            'next_hook': self._order[-to_come] if 0 < to_come <= len(self._order) else None,
            'called': sorted({*self._called(self._hooks_to_come), *self._called_before_save}),
        }

    def _called(self, hooks_to_come: int) -> list[str]:
        calls = self._calls[: max(len(self._calls) - hooks_to_come, 0)]
        return [self._uids[id(hook)] for hook, _ in calls if id(hook) in self._uids]

    def load_state_dict(self, state: Checkpoint | None) -> None:
        if state is None:
            return
        self._called_before_save = state.get('called') or self._called(state['hooks_to_come'])
        if self._saved_random is None:  # a rollback must not move the point of a pending resume
            self._saved_to_come = state['hooks_to_come']
            if state.get('next_hook') in self._order:  # the script may have other hooks now
                self._saved_to_come = len(self._order) - self._order.index(state['next_hook'])

    def random_state(self) -> Checkpoint:
        """Return the state of the generators from which the run goes on."""
        return self._saved_random or _random.get_state()

    def load_random_state(self, state: Checkpoint | None) -> None:
        self._saved_random = state
