"""Carrying out what `padertrainer ask` requests of a running job."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

from padertrainer import _console
from padertrainer._checks import is_number
from padertrainer._types import UserValue
from padertrainer.checkpoint.retention import file_name
from padertrainer.history.mailbox import Mailbox
from padertrainer.train.core.requests import Request, Rollback, Save, Stop
from padertrainer.train.core.run import Run
from padertrainer.train.core.state import Reason
from padertrainer.train.evaluation.final_validation import FinalValidation
from padertrainer.train.history.recorder import Recorder
from padertrainer.train.hooks import ValidationHook, services_of
from padertrainer.train.listeners import roles_of
from padertrainer.train.optim.rate_watch import RateWatch
from padertrainer.train.optimizer import param_groups, scale_rates
from padertrainer.train.saving.saver import Saver
from padertrainer.train.signals.handlers import Interrupted

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer

_SECONDS_BETWEEN_LOOKS = 0.5


class AskedRate:
    """Owns the product of all factors that were asked for. A rollback does not take them back."""

    def __init__(self, trainer: Trainer, run: Run, recorder: Recorder) -> None:
        self._trainer, self._run, self._recorder = trainer, run, recorder
        self._product = 1.0
        loaders = {Reason.RESUME: self._resume, Reason.ROLLBACK: self._roll_back}
        anew = {Reason.BRANCH: lambda _: None}  # its rates are its script's
        run.state.add('asked_rate', lambda: self._product, {**loaders, **anew})

    def multiply(self, factor: float) -> None:
        self._product *= factor
        self._recorder.add_event('rate', factor=factor)
        self._scale(factor)

    def _scale(self, factor: float) -> None:
        """A schedule scales its base rates in `on_rollback`. No other hook hears of a rollback."""
        scale_rates(self._trainer.optimizer, factor)
        table = self._run.events.table['on_rollback']
        schedules = [(hook, method) for hook, method in table if roles_of([hook]).schedules]
        for _, on_rollback in schedules:
            on_rollback(self._trainer, factor)
        if factor != 1:
            RateWatch(self._run, factor, [hook for hook, _ in schedules])

    def _resume(self, product: float | None) -> None:
        self._product = product or 1.0

    def _roll_back(self, product: float | None) -> None:
        if self._product != (product or 1.0):
            self._scale(self._product / (product or 1.0))


@dataclasses.dataclass(frozen=True)
class _Asked(Request):
    """It has no handler, as `Answering` serves it after all `pre_step` calls."""

    order = 15
    action: str
    factor: float

    def merged(self, other: _Asked) -> _Asked:
        return self  # rank 0 takes one request at a time


class Answering:
    """Rank 0 has the `mailbox`. Only a new rate changes what the run computes afterwards."""

    def __init__(
        self,
        trainer: Trainer,
        run: Run,
        mailbox: Mailbox | None,
        saver: Saver,
        rate: AskedRate,
        final: FinalValidation,
    ) -> None:
        self._trainer, self._run, self._mailbox = trainer, run, mailbox
        self._saver, self._rate, self._final = saver, rate, final
        self._name: str | None = None  # of the request that awaits its answer
        self._next_look = 0.0
        if mailbox is not None:
            run.polls.append(partial(self._poll, mailbox))
        run.serve = partial(self._serve, run.serve)

    def _poll(self, mailbox: Mailbox) -> None:
        if monotonic() < self._next_look or self._name is not None:
            return
        self._next_look = monotonic() + _SECONDS_BETWEEN_LOOKS
        if taken := mailbox.take():
            name, request = taken
            if refusal := self._refusal(request):
                return mailbox.answer(name, False, refusal)
            self._name = name
            self._run.requests.add(_Asked(request['action'], request.get('factor') or 1.0))

    def _validators(self) -> list[ValidationHook]:
        return [x for x in self._run.events.roles.validations if isinstance(x, ValidationHook)]

    def _refusal(self, request: UserValue) -> str | None:
        action = request.get('action') if isinstance(request, dict) else None
        if action not in ('save', 'validate', 'stop', 'lr'):
            return f'It does not know the request {request!r}. Ask for save, validate, stop or lr.'
        if action == 'lr' and not (is_number(x := request.get('factor')) and 0 < x < math.inf):
            return f'The factor {x!r} is not valid. Give a number above 0.'
        if action == 'validate' and not self._validators():
            return 'It has no validation hook. Ask it to save, and evaluate that checkpoint.'
        return None

    def _serve(self, inner: Callable[[], bool]) -> bool:
        requests = self._run.requests
        if not requests.pending or (asked := requests.get(_Asked)) is None:
            return inner()
        requests.drop(_Asked)
        requests.serve(Rollback)  # the answer must be true of the state that the run goes on with
        is_done, text = True, ''
        if asked.action == 'validate':
            is_done, text = self._validate()
        elif asked.action == 'lr':
            self._rate.multiply(asked.factor)
        elif asked.action == 'stop':
            requests.add(Stop(), is_agreed=True)
        is_saved_anyway = asked.action == 'stop' and self._run.events.roles.saves_at_end
        if asked.action != 'validate' and not is_saved_anyway:
            # This file must not steer the run, for example as the target of a rollback.
            requests.add(Save(is_extra=True), is_agreed=True)
        goes_on = inner()
        self._saver.checkpointer.wait()
        text = text or self._describe(asked)
        _console.say(f'On request: {text}')
        if self._mailbox is not None and self._name is not None:
            self._mailbox.answer(self._name, is_done, text)
        self._name = None
        return goes_on

    def _describe(self, asked: _Asked) -> str:
        saved = f'Saved {file_name(self._trainer.iteration)}'
        if asked.action == 'lr':
            groups = param_groups(self._trainer.optimizer)
            rates = ', '.join(dict.fromkeys(f'{float(group["lr"]):.6g}' for group in groups))
            return f'{saved}, with the new learning rate {rates}.'
        return f'{saved}, and stopping.' if asked.action == 'stop' else f'{saved}.'

    def _validate(self) -> tuple[bool, str]:
        """Validate and log, but rank nothing and count towards no patience."""
        run, scores = self._run, []
        with self._final.taken_back():
            for hook in self._validators():
                hook.is_provisional = True
                try:
                    score = services_of(self._trainer).measure(hook, hook.name)[hook.metric]
                except Interrupted:
                    run.poll_signal()
                    break
                finally:
                    hook.is_provisional = False
                scores.append(f'{hook.summary_prefix} {hook.metric} {score:.6g}')
        run.requests.drop(Rollback)  # this score must cause none
        run.strategy.agree()
        if len(scores) < len(self._validators()):
            return False, 'The run was stopped during the validation.'
        return True, f'Iteration {self._trainer.iteration}: {", ".join(scores)}'
