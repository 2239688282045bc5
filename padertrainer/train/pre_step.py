"""The `pre_step` calls between two updates, which a resume repeats."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

from padertrainer import _random
from padertrainer._types import Checkpoint, UserHook
from padertrainer.train import trigger as triggers
from padertrainer.train.hooks import StopTrainingHook, kinds
from padertrainer.train.listeners import by_uid
from padertrainer.train.signals.handlers import Interrupted

if TYPE_CHECKING:
    from padertrainer.train.optim.rate_watch import RateWatch
    from padertrainer.train.run import Run


class RandomState:
    """The global generators. A loaded state waits in `loaded` until `restore` is called."""

    loaded: Checkpoint | None = None

    def restore(self) -> None:
        if self.loaded is not None:
            _random.set_state(self.loaded)
            self.loaded = None

    def state_dict(self) -> Checkpoint:
        return self.loaded or _random.get_state()

    def load_state_dict(self, state: Checkpoint) -> None:
        self.loaded = state


class PreStep:
    """Calls `pre_step` on all hooks. A checkpoint can be saved after any of them.

    A resumed run calls all of them again, because hooks without state set values there. The hooks
    that had been called before the save then find that their triggers do not fire, and the random
    numbers that they draw are taken back.
    """

    def __init__(self, run: Run) -> None:
        self._run, self._calls = run, run.events.table['pre_step']
        # Stop triggers are asked again, so that a finished run stays finished or can be extended.
        self._uids = {
            id(hook): uid
            for uid, hook in by_uid(run.events.listeners).items()
            if not kinds.is_a(hook, StopTrainingHook)
        }
        self._order = list(by_uid(hook for hook, _ in self._calls))
        self._hooks_to_come, self.was_interrupted = 0, False
        #: The uids of the hooks that had been called when the loaded checkpoint was saved.
        self._called_before_save: Collection[str] = ()
        #: The number of hooks that were still to come at that save.
        self._saved_to_come = 0
        #: The hook whose `pre_step` is being called.
        self.caller: UserHook = None
        self.random = RandomState()
        self.has_reached_the_stop = False
        #: After the rates were multiplied, this looks for a hook that puts them back.
        self.rate_watch: RateWatch | None = None

    def call_hooks(self, only_the_rest: bool = False) -> None:
        """Raises Interrupted if a signal has ended a validation.

        With `only_the_rest`, go on at the hook that was interrupted, if any.
        """
        run, calls = self._run, self._calls
        if only_the_rest:
            self._called_before_save = self.state_dict()['called']
            calls = calls[len(calls) - self._hooks_to_come - self.was_interrupted :]
        self._hooks_to_come, self.was_interrupted = len(calls), False
        for hook, pre_step in calls:
            if self._hooks_to_come <= self._saved_to_come:  # this is the point of the save
                self.random.restore()
            self._hooks_to_come -= 1
            if watch := self.rate_watch:
                watch.check(None)
            token = triggers.repeating.set(self._uids.get(id(hook)) in self._called_before_save)
            try:
                self.caller = hook
                pre_step(run.trainer)
            except Interrupted:
                self.was_interrupted = True
                raise
            except Exception as error:
                run.requests.absorb(error)
                self.has_reached_the_stop |= kinds.is_a(hook, StopTrainingHook)
            finally:
                self.caller = None
                triggers.repeating.reset(token)
            if watch and watch is self.rate_watch:  # else this hook has caused another rollback
                watch.check(hook)
            run.checkpoints.serve_rollback()
        self.random.restore()

    def end(self) -> None:
        """Called when the next update is about to begin."""
        self._called_before_save = ()
        if self.rate_watch and self.rate_watch.has_seen_a_change:
            self.rate_watch = None

    def note_update(self) -> None:
        self._hooks_to_come = len(self._calls)

    def state_dict(self) -> Checkpoint:
        # An interrupted hook starts its work again, so it counts as still to come.
        to_come = self._hooks_to_come + self.was_interrupted
        to_come = self._saved_to_come if self.random.loaded else to_come
        return {
            'hooks_to_come': to_come,
            'next_hook': self._order[-to_come] if 0 < to_come <= len(self._order) else None,
            'called': sorted({*self._called(self._hooks_to_come), *self._called_before_save}),
        }

    def _called(self, hooks_to_come: int) -> list[str]:
        calls = self._calls[: max(len(self._calls) - hooks_to_come, 0)]
        return [self._uids[id(hook)] for hook, _ in calls if id(hook) in self._uids]

    def load_state_dict(self, state: Checkpoint) -> None:
        self._called_before_save = state['called'] or self._called(state['hooks_to_come'])
        if self.random.loaded is None:  # a rollback must not move the point of a pending resume
            self._saved_to_come = state['hooks_to_come']
            if state['next_hook'] in self._order:  # the script may have other hooks now
                self._saved_to_come = len(self._order) - self._order.index(state['next_hook'])
