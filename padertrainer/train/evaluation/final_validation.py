"""Validating the final weights, in a way that a later extension of the run can take back."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch.nn.parameter import is_lazy

from padertrainer._checks import is_number
from padertrainer._types import Checkpoint, UserHook
from padertrainer.checkpoint.encoding import decode, encode
from padertrainer.checkpoint.retention import file_name
from padertrainer.data.position.digest import digest
from padertrainer.train.faults.stopping import is_stop
from padertrainer.train.hooks import ValidationHook, kinds
from padertrainer.train.listeners import by_uid, copy_of_state, has_changed
from padertrainer.train.optimizer import param_groups
from padertrainer.train.requests import Rollback, Save, Stop
from padertrainer.train.signals.handlers import Interrupted

if TYPE_CHECKING:
    from padertrainer.train.run import Run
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

    def __init__(self, run: Run) -> None:
        self._trainer, self._run, self._validations = run.trainer, run, run.validations
        self._hooks = kinds.validation_hooks(run.events.hooks)
        self._final = [
            x for x in self._hooks if isinstance(x, ValidationHook) and x.validate_at_end
        ]
        #: 'hooks' has by uid the earlier state of the hooks that the validation has changed, and
        #: 'values' the earlier buffers and numbers of optimizer groups. 'files' are those that the
        #: earlier rankings name. 'extra_file' is the final file, if only the stop has caused it.
        self._notes: Checkpoint = {}

    def state_dict(self) -> Checkpoint | None:
        return self._notes or None

    def load_state_dict(self, notes: Checkpoint | None) -> None:
        self._notes = notes or {}

    def roll_back(self, notes: Checkpoint | None) -> None:
        self.load_state_dict(notes)
        if Stop not in self._run.requests.pending:  # else the run ends here, with this validation
            self.take_back()

    def forget(self, uid: str) -> None:
        """This hook ranks anew, so an extension must not bring its earlier ranking back."""
        self._notes.get('hooks', {}).pop(uid, None)

    def held_files(self) -> list[str]:
        """Return the files that the rankings would name again if the run were extended."""
        return self._notes.get('files', [])

    def validate_if_needed(self) -> Exception | None:
        """Called when the run stops. An error is returned, so that the caller can save first."""
        run, trainer = self._run, self._trainer
        # A validation that was interrupted is still due, and a resume makes it as a regular one.
        if run.requests.signal or run.pre_step.was_interrupted:
            return None
        run.checkpoints.serve_rollback()
        validated = {getattr(hook, 'last_validation', None) for hook in self._hooks}
        if not self._final or validated == {trainer.iteration}:
            return None
        name, asked = file_name(trainer.iteration), run.requests.pending.get(Save)
        is_extra = not (asked or run.checkpoints.has_regular_save())
        kept = set().union(*run.checkpoints.keepers(name).values())
        before = self._snapshot()

        failure = self._validate()
        run.requests.drop(Rollback)  # this score must cause no back-off, nor a user's rollback
        if run.requests.drop(Save):
            run.requests.add(asked or Save(is_extra=True))
        run.agree()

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
            for hook in self._final:
                try:
                    hook.validate_final_weights(self._trainer)
                except Interrupted:
                    run.poll_signal()
                    break
                except Exception as error:
                    if not (is_stop(error) or run.ranks.has_peers):
                        return error
                    run.requests.absorb(error)  # raise now: other ranks would not come to a save
        return None

    def take_back(self) -> None:
        """Called when the run goes on, which it may do after a final validation."""
        if not self._notes:
            return
        notes, self._notes = self._notes, {}
        self._restore(notes.get('hooks', {}), notes.get('values', {}))
        if notes.get('extra_file'):
            self._run.checkpoints.writer.store.discard_with_next_save(notes['extra_file'])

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
        seeing |= set(map(id, self._hooks))
        return {uid: hook for uid, hook in by_uid(events.listeners).items() if id(hook) in seeing}


def _values(trainer: Trainer) -> Checkpoint:
    """Return what a hook or the model is likely to adjust after a validation."""
    values: Checkpoint = {k: x for k, x in trainer.model.named_buffers() if not is_lazy(x)}
    for index, group in enumerate(param_groups(trainer.optimizer)):
        values[f'group {index}'] = {k: x for k, x in group.items() if is_number(x)}
    return values
