"""Validating the final weights, in a way that a later extension of the run can take back."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch.nn.parameter import is_lazy

from padertrainer._checks import is_number
from padertrainer._types import Checkpoint, UserHook
from padertrainer.checkpoint.encoding import decode, encode
from padertrainer.checkpoint.retention import file_name
from padertrainer.data.position.digest import digest
from padertrainer.train.core.requests import Rollback, Save, Stop
from padertrainer.train.core.run import Run
from padertrainer.train.core.state import Reason
from padertrainer.train.evaluation.validations import Validations
from padertrainer.train.faults.stopping import is_stop
from padertrainer.train.listeners import by_uid, copy_of_state, has_changed
from padertrainer.train.optimizer import param_groups
from padertrainer.train.saving.saver import Saver
from padertrainer.train.signals.handlers import Interrupted

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer

_EVENTS = (
    'on_evaluation_start', 'on_evaluation_batch_start', 'on_evaluation_batch_end',
    'on_evaluation_end', 'on_summary',
)  # fmt: skip


class FinalValidation:
    """Validates when a run stops between two validations, and notes what that has changed.

    The final checkpoint holds these notes. If the run is extended, they are used to go on as a run
    that had never stopped there.
    """

    def __init__(self, trainer: Trainer, run: Run, validations: Validations, saver: Saver) -> None:
        self._trainer, self._run, self._validations, self._saver = trainer, run, validations, saver
        #: 'hooks' has by uid the earlier state of the hooks that the validation has changed, and
        #: 'values' the earlier buffers and numbers of optimizer groups. 'files' are those that the
        #: earlier rankings name. 'extra_file' is the final file, if only the stop has caused it.
        self._notes: Checkpoint = {}
        loaders = {Reason.RESUME: self._load, Reason.ROLLBACK: self._load_and_take_back}
        run.state.add('provisional', lambda: self._notes or None, loaders, per_rank=True)
        run.serve = partial(self._serve, run.serve)
        saver.held_files = lambda: self._notes.get('files', [])

    def _load(self, notes: Checkpoint | None) -> None:
        self._notes = notes or {}

    def _load_and_take_back(self, notes: Checkpoint | None) -> None:
        self._load(notes)
        if Stop not in self._run.requests.pending:  # else the run ends here, with this validation
            self._take_back()

    def _serve(self, inner: Callable[[], bool]) -> bool:
        requests = self._run.requests
        if Stop not in requests.pending:
            if self._notes:
                self._take_back()
            return inner()
        # A validation that was interrupted is still due, and a resume makes it as a regular one.
        is_interrupted = requests.signal or self._run.pre_step.was_interrupted
        failure = None if is_interrupted else self._validate_if_needed()
        goes_on = inner()
        if failure is not None:  # only now, so that the final weights are saved all the same
            raise failure
        return goes_on

    def _validate_if_needed(self) -> Exception | None:
        run, trainer = self._run, self._trainer
        run.requests.serve_agreed(Rollback)
        roles = run.events.roles
        validated = {getattr(hook, 'last_validation', None) for hook in roles.validations}
        if not roles.final_validations or validated == {trainer.iteration}:
            return None
        name, was_asked = file_name(trainer.iteration), Save in run.requests.pending
        is_extra = not (was_asked or self._saver.has_regular_save())
        kept = self._saver.retention().wanted(name)
        before = self._snapshot()

        failure = self._validate()
        run.requests.drop(Rollback)  # this score must cause no back-off, nor a user's rollback
        if not was_asked and run.requests.drop(Save):
            run.requests.add(Save(is_extra=True))
        run.strategy.agree()

        states, values = self._changed_since(*before)
        # Notes exist already if a signal has ended an earlier attempt. Theirs are the older values.
        notes = {'files': sorted(kept), 'extra_file': name if is_extra else None, **self._notes}
        if states or self._notes:
            hooks, values = states | notes.get('hooks', {}), values | notes.get('values', {})
            self._notes = {**notes, 'hooks': hooks, 'values': values}
        return failure

    def _snapshot(self) -> tuple[Checkpoint, Checkpoint]:
        states = {uid: copy_of_state(hook) for uid, hook in self._affected_hooks().items()}
        return states, encode(_values(self._trainer), torch.clone)

    def _changed_since(
        self, states: Checkpoint, values: Checkpoint
    ) -> tuple[Checkpoint, Checkpoint]:
        hooks, now = self._affected_hooks(), encode(_values(self._trainer))
        states = {uid: x for uid, x in states.items() if has_changed(hooks[uid], x)}
        return states, {key: x for key, x in values.items() if digest(x) != digest(now.get(key))}

    @contextlib.contextmanager
    def taken_back(self) -> Iterator[None]:
        """The block's validations leave no trace in the hooks, the data or the model."""
        before = self._snapshot()
        try:
            with self._validations.data_preserved():
                yield
        finally:
            self._restore(*self._changed_since(*before))

    def _validate(self) -> Exception | None:
        run = self._run
        with self._validations.data_preserved():
            for validate in run.events.roles.final_validations:
                try:
                    validate(self._trainer)
                except Interrupted:
                    run.poll_signal()
                    break
                except Exception as error:
                    if not (is_stop(error) or run.strategy.has_peers):
                        return error
                    run.requests.absorb(error)  # raise now: other ranks would not come to a save
        return None

    def _take_back(self) -> None:
        notes, self._notes = self._notes, {}
        self._restore(notes.get('hooks', {}), notes.get('values', {}))
        if notes.get('extra_file'):
            self._saver.checkpointer.store.discard_with_next_save(notes['extra_file'])

    def _restore(self, states: Checkpoint, values: Checkpoint) -> None:
        trainer = self._trainer
        for uid, hook in self._affected_hooks().items():
            if uid in states:
                hook.load_state_dict(decode(states[uid]))
        for name, buffer in trainer.model.named_buffers():
            if name in values:
                buffer.data = values[name].to(buffer.device)
        for index, group in enumerate(param_groups(trainer.optimizer)):
            group.update(decode(values.get(f'group {index}', {})))

    def _affected_hooks(self) -> dict[str, UserHook]:
        """Return by uid the hooks that see a validation."""
        events = self._run.events
        seeing = {id(hook) for event in _EVENTS for hook, _ in events.table[event]}
        seeing |= set(map(id, events.roles.validations))
        return {uid: hook for uid, hook in by_uid(events.listeners).items() if id(hook) in seeing}


def _values(trainer: Trainer) -> Checkpoint:
    """Return what a hook or the model is likely to adjust after a validation."""
    values: Checkpoint = {k: x for k, x in trainer.model.named_buffers() if not is_lazy(x)}
    for index, group in enumerate(param_groups(trainer.optimizer)):
        values[f'group {index}'] = {k: x for k, x in group.items() if is_number(x)}
    return values
