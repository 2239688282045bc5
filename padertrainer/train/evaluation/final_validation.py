"""Validating the final weights, in a way that a later extension of the run can take back."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

import torch
from torch.nn.parameter import is_lazy

from padertrainer import _ranks
from padertrainer._checks import is_number
from padertrainer._types import Checkpoint, UserHook
from padertrainer.checkpoint.encoding import decode, encode
from padertrainer.checkpoint.retention import file_name
from padertrainer.data.position.digest import digest
from padertrainer.train.engine.events import Events
from padertrainer.train.faults.stopping import is_stop
from padertrainer.train.listeners import by_uid
from padertrainer.train.optimizer import param_groups
from padertrainer.train.signals.handlers import Interrupted

if TYPE_CHECKING:
    from padertrainer.train.engine.run import Run
    from padertrainer.train.trainer import Trainer

_EVENTS = (
    'on_evaluation_start', 'on_evaluation_batch_start', 'on_evaluation_batch_end',
    'on_evaluation_end', 'on_summary',
)  # fmt: skip


class FinalValidation:
    """Owns the notes on what the run would be like without it. The final checkpoint holds them."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.load_from(None)

    def load_from(self, position: Checkpoint | None) -> None:
        ranks = (position or {}).get('ranks', ())
        own = ranks[_ranks.rank()] if len(ranks) == _ranks.world_size() else {}
        notes = own.get('provisional', (position or {}).get('provisional')) or {}
        self.is_in_effect = bool(notes)
        #: By uid, the earlier state of the hooks that the validation has changed.
        self._earlier: Checkpoint = notes.get('hooks', {})
        #: The earlier values of the buffers and the optimizer groups' numbers that it has changed.
        self._values: Checkpoint = notes.get('values', {})
        #: The files that these states name, which must outlive the new ranking.
        self.kept_files: list[str] = notes.get('files', [])
        #: The final file, if only the end of the run has caused it.
        self._extra_file: str | None = notes.get('extra_file')

    def state_dict(self) -> Checkpoint | None:
        notes = {'hooks': self._earlier, 'files': self.kept_files, 'extra_file': self._extra_file}
        return {**notes, 'values': self._values} if self.is_in_effect else None

    def run(self) -> None:
        """Called once the ranks have agreed to stop. In one process, an error costs no save."""
        run = self._run
        run.keeper.roll_back_if_agreed()
        roles = run.events.roles
        validated = {getattr(hook, 'last_validation', None) for hook in roles.validations}
        if not roles.final_validations or validated == {run.trainer.iteration}:
            return
        name = file_name(run.trainer.iteration)
        is_extra = not (run.keeper.is_saved or run.requests.save)
        kept, before = run.keeper.retention().wanted(name), _states(run.events)
        values = encode(_values(run.trainer), torch.clone)
        failure = self._validate()
        run.requests.forget_rollback()  # the score counts for no back-off, a user's included
        now = encode(_values(run.trainer))
        self._values = {
            k: x for k, x in values.items() if digest(x) != digest(now.get(k))
        } | self._values
        after = _states(run.events)
        changed = {uid: x for uid, x in before.items() if digest(x) != digest(after.get(uid))}
        if changed and not self.is_in_effect:  # else a signal had cut an earlier attempt short
            self.is_in_effect = True
            self.kept_files, self._extra_file = sorted(kept), name if is_extra else None
        self._earlier = changed | self._earlier
        run.requests.agree()
        if failure is not None:
            run.keeper.serve(final=True)
            raise failure

    def _validate(self) -> Exception | None:
        run = self._run
        with contextlib.ExitStack() as stack:
            for hook in run.events.roles.validations:
                stack.enter_context(run.held_out(hook).rewound())
            for validate in run.events.roles.final_validations:
                try:
                    validate(run.trainer)
                except Interrupted:
                    run.poll_signal()
                    break
                except Exception as error:
                    if not is_stop(error) and run.trainer.world_size == 1:
                        return error
                    run.requests.absorb(error)  # the other ranks would not come to a save
        return None

    def take_back(self) -> None:
        """The run goes on, as one that had never stopped here."""
        for uid, hook in _witnesses(self._run.events).items():
            if uid in self._earlier:
                hook.load_state_dict(decode(self._earlier[uid]))
        trainer = self._run.trainer
        for name, buffer in trainer.model.named_buffers():
            if name in self._values:
                buffer.data = self._values[name].to(buffer.device)
        for index, group in enumerate(param_groups(trainer.optimizer)):
            group.update(decode(self._values.get(f'group {index}', {})))
        if self._extra_file is not None:
            self._run.keeper.discard_with_next_save(self._extra_file)
        self.load_from(None)


def _witnesses(events: Events) -> dict[str, UserHook]:
    """Return the hooks with a state pair that see a validation."""
    seeing = {id(hook) for event in _EVENTS for hook, _ in events.table[event]}
    seeing |= set(map(id, events.roles.validations))
    return {
        uid: hook
        for uid, hook in by_uid(events.listeners).items()
        if id(hook) in seeing
        and hasattr(hook, 'state_dict')
        and hasattr(hook, 'load_state_dict')
        and not isinstance(hook, torch.nn.Module)
    }


def _values(trainer: Trainer) -> Checkpoint:
    """Return what a hook or the model is likely to adjust after a validation."""
    values: Checkpoint = {k: x for k, x in trainer.model.named_buffers() if not is_lazy(x)}
    for index, group in enumerate(param_groups(trainer.optimizer)):
        values[f'group {index}'] = {k: x for k, x in group.items() if is_number(x)}
    return values


def _states(events: Events) -> Checkpoint:
    states = {uid: hook.state_dict() for uid, hook in _witnesses(events).items()}
    return encode({uid: x for uid, x in states.items() if x is not None}, torch.clone)
