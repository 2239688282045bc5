"""The `pre_step` round, and repeating it after a load without anything happening twice."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

from padertrainer import _random
from padertrainer._types import Checkpoint, UserHook
from padertrainer.train import trigger as triggers
from padertrainer.train.engine.events import Events, Method
from padertrainer.train.engine.requests import Requests
from padertrainer.train.listeners import by_uid
from padertrainer.train.optim.rate_watch import RateWatch
from padertrainer.train.signals.handlers import Interrupted

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer


class Round:
    """Calls `pre_step` on all hooks. A checkpoint can be saved after any of them, and says which.

    A resumed run starts the round again. The hooks that had their turn before the save find
    their triggers silent, and the random numbers that they draw are taken back.
    """

    def __init__(
        self, trainer: Trainer, events: Events, requests: Requests, roll_back: Callable[[], object]
    ) -> None:
        self._trainer, self._requests, self._roll_back = trainer, requests, roll_back
        self._calls = events.table['pre_step']
        # The stop is decided anew, so that a finished run stays finished or can be extended.
        stops = set(map(id, events.roles.stop_triggers))
        self._uids = {
            id(hook): uid
            for uid, hook in by_uid(events.listeners).items()
            if id(getattr(hook, 'trigger', None)) not in stops
        }
        self._order = list(by_uid(hook for hook, _ in self._calls))
        self._hooks_to_come = self._turns_to_come = 0
        self._had_their_turn: Collection[str] = ()
        #: Of a resumed run: the random state when it was saved, and the hooks to come then.
        self._saved_point: tuple[Checkpoint, int] | None = None
        self._rate_watch: RateWatch | None = None

    def call_hooks(self) -> None:
        """Raises Interrupted if a signal has ended a validation."""
        trainer, requests = self._trainer, self._requests
        self._hooks_to_come = len(self._calls)
        self._turns_to_come = 0
        for hook, method in self._calls:
            try:
                if self._had_their_turn or self._saved_point or self._rate_watch:
                    self._call_after_a_load(hook, method)
                else:
                    self._hooks_to_come -= 1
                    method(trainer)
            except Interrupted:
                self._turns_to_come = 1  # the resume starts this hook's work again
                raise
            except Exception as error:
                requests.absorb(error)
            if requests.rollback:
                self._roll_back()
        if self._saved_point:
            self._continue_random()

    def _call_after_a_load(self, hook: UserHook, method: Method) -> None:
        self._continue_random()
        self._hooks_to_come -= 1
        if self._rate_watch:
            self._rate_watch.check(None)
        token = triggers.repeating.set(self._uids.get(id(hook)) in self._had_their_turn)
        try:
            method(self._trainer)
        finally:
            triggers.repeating.reset(token)
        if self._rate_watch:
            self._rate_watch.check(hook)

    def _continue_random(self) -> None:
        """At the point of the save, take back what the hooks before it have drawn again."""
        if self._saved_point and self._hooks_to_come <= self._saved_point[1]:
            _random.set_state(self._saved_point[0])
            self._saved_point = None

    def end(self) -> None:
        """Called when the next update is about to begin."""
        self._had_their_turn = ()
        if self._rate_watch and self._rate_watch.is_done:
            self._rate_watch = None

    def watch_rates(self, watch: RateWatch) -> None:
        self._rate_watch = watch

    def random_state(self) -> Checkpoint:
        """Return the state of the generators from which the run goes on."""
        return self._saved_point[0] if self._saved_point else _random.get_state()

    def state_dict(self) -> Checkpoint:
        to_come = self._hooks_to_come + self._turns_to_come
        called = self._called(self._hooks_to_come)
        to_come = self._saved_point[1] if self._saved_point else to_come
        return {
            'hooks_to_come': to_come,
            'next_hook': self._order[-to_come] if 0 < to_come <= len(self._order) else None,
            'called': sorted({*called, *self._had_their_turn}),
        }

    def _called(self, hooks_to_come: int) -> list[str]:
        calls = self._calls[: max(len(self._calls) - hooks_to_come, 0)]
        return [self._uids[id(hook)] for hook, _ in calls if id(hook) in self._uids]

    def load_state_dict(self, state: Checkpoint, random: Checkpoint | None = None) -> None:
        """`random` is None for a rollback, after which the random numbers move on."""
        self._had_their_turn = state.get('called') or self._called(state['hooks_to_come'])
        if random is not None:
            to_come = state['hooks_to_come']
            if state.get('next_hook') in self._order:  # the script may have other hooks now
                to_come = len(self._order) - self._order.index(state['next_hook'])
            self._saved_point = (random, to_come)
