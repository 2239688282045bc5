"""Carrying out what `padertrainer ask` requests of a running job."""

from __future__ import annotations

import math
from time import monotonic
from typing import TYPE_CHECKING

from padertrainer import _console, _ranks
from padertrainer._checks import is_number
from padertrainer._types import UserValue
from padertrainer.checkpoint.retention import FOR_GOOD, file_name
from padertrainer.history.mailbox import Mailbox
from padertrainer.train.hooks import ValidationHook
from padertrainer.train.optim.rate_watch import RateWatch
from padertrainer.train.optimizer import scale_rates, spelled_rates
from padertrainer.train.requests import Command, Rollback, Save, Stop
from padertrainer.train.signals.handlers import Interrupted

if TYPE_CHECKING:
    from padertrainer.train.run import Run

_SECONDS_BETWEEN_LOOKS = 0.5


class AskedRate:
    """Owns the product of all factors that were asked for. A rollback does not take them back."""

    def __init__(self, run: Run) -> None:
        self._trainer, self._run = run.trainer, run
        self._product = 1.0

    def multiply(self, factor: float) -> None:
        self._product *= factor
        self._run.recorder.add_event('rate', factor=factor)
        self._scale(factor)

    def _scale(self, factor: float) -> None:
        """A schedule scales its base rates in `on_rollback`. No other hook hears of a rollback."""
        scale_rates(self._trainer.optimizer, factor)
        table = self._run.events.table['on_rollback']
        schedules = [
            (hook, method) for hook, method in table if getattr(hook, 'sets_learning_rate', False)
        ]
        for _, on_rollback in schedules:
            on_rollback(self._trainer, factor)
        if factor != 1:
            informed = [hook for hook, _ in schedules]
            self._run.pre_step.rate_watch = RateWatch(self._trainer, factor, informed)

    def state_dict(self) -> float:
        return self._product

    def load_state_dict(self, product: float) -> None:
        self._product = product

    def roll_back(self, product: float) -> None:
        """`product` is that of the checkpoint, whose rates lack the later factors."""
        if self._product != product:
            self._scale(self._product / product)


class Answering:
    """Takes requests from rank 0's mailbox. Only a new rate changes what the run computes."""

    def __init__(self, run: Run) -> None:
        self._trainer, self._run = run.trainer, run
        self._mailbox = Mailbox(run.trainer.storage_dir) if _ranks.rank() == 0 else None
        self._name: str | None = None  # of the request that awaits its answer
        self._next_look = 0.0
        #: The command that is being carried out, whether that has worked, and what to answer.
        self._outcome: tuple[Command, bool, str] | None = None

    def close(self) -> None:
        if self._mailbox is not None:
            self._mailbox.close()

    def poll(self) -> None:
        if self._mailbox is None or monotonic() < self._next_look or self._name is not None:
            return
        self._next_look = monotonic() + _SECONDS_BETWEEN_LOOKS
        if taken := self._mailbox.take():
            name, request = taken
            if refusal := self._refusal(request):
                return self._mailbox.answer(name, False, refusal)
            self._name = name
            self._run.requests.add(Command(request['action'], request.get('factor') or 1.0))

    def _validators(self) -> list[ValidationHook]:
        return [x for x in self._run.events.hooks if isinstance(x, ValidationHook)]

    def _refusal(self, request: UserValue) -> str | None:
        action = request.get('action') if isinstance(request, dict) else None
        if action not in ('save', 'validate', 'stop', 'lr'):
            return f'It does not know the request {request!r}. Ask for save, validate, stop or lr.'
        if action == 'lr' and not (is_number(x := request.get('factor')) and 0 < x < math.inf):
            return f'The factor {x!r} is not valid. Give a number above 0.'
        if action == 'validate' and not self._validators():
            return 'It has no validation hook. Ask it to save, and evaluate that checkpoint.'
        return None

    def carry_out(self) -> None:
        """Do what a command asks for, up to requesting its save. `answer` follows that save."""
        run = self._run
        if (asked := run.requests.take(Command)) is None:
            return
        run.checkpoints.serve(only_rollback=True)  # the answer must be true of what goes on
        is_done, text = True, ''
        if asked.action == 'validate':
            is_done, text = self._validate()
        elif asked.action == 'lr':
            run.asked_rate.multiply(asked.factor)
        elif asked.action == 'stop':
            run.requests.add(Stop(), is_agreed=True)
            run.job.outcome = 'interrupted'
        is_saved_anyway = asked.action == 'stop' and run.checkpoints.saves_at_end()
        if asked.action != 'validate' and not is_saved_anyway:
            # This file must not steer the run, for example as the target of a rollback.
            keeper = FOR_GOOD if asked.action == 'save' else None
            run.requests.add(Save(is_extra=True, keeper=keeper), is_agreed=True)
        self._outcome = (asked, is_done, text)

    def answer(self) -> None:
        if self._outcome is None:
            return
        (asked, is_done, text), self._outcome = self._outcome, None
        self._run.checkpoints.writer.wait()
        text = text or self._describe(asked)
        _console.say(f'On request: {text}')
        if self._mailbox is not None and self._name is not None:
            self._mailbox.answer(self._name, is_done, text)
        self._name = None

    def _describe(self, asked: Command) -> str:
        saved = f'Saved {file_name(self._trainer.iteration)}'
        if asked.action == 'lr':
            rates = ', '.join(dict.fromkeys(spelled_rates(self._trainer.optimizer)))
            return f'{saved}, with the new learning rate {rates}.'
        return f'{saved}, and stopping.' if asked.action == 'stop' else f'{saved}.'

    def _validate(self) -> tuple[bool, str]:
        """Validate and log, but rank nothing and count towards no patience."""
        run, scores = self._run, []
        with run.final_validation.taken_back():
            for hook in self._validators():
                hook.is_provisional = True
                try:
                    score = run.validations.measure(hook, hook.name)[hook.metric]
                except Interrupted:
                    run.poll_signal()
                    break
                finally:
                    hook.is_provisional = False
                scores.append(f'{hook.summary_prefix} {hook.metric} {score:.6g}')
        run.requests.drop(Rollback)  # this score must cause none
        run.agree()
        if len(scores) < len(self._validators()):
            return False, 'The run was stopped during the validation.'
        return True, f'Iteration {self._trainer.iteration}: {", ".join(scores)}'
