"""Validating the final weights, in a way that a later extension of the run can take back."""

import dataclasses
from collections.abc import Callable

import torch

from padertrainer._types import Checkpoint, UserHook
from padertrainer.checkpoint.encoding import decode, encode
from padertrainer.data.position.digest import digest
from padertrainer.train.engine.events import Events
from padertrainer.train.engine.listeners import by_uid

_EVENTS = (
    'on_evaluation_start', 'on_evaluation_batch_start', 'on_evaluation_batch_end',
    'on_evaluation_end', 'on_summary',
)  # fmt: skip


@dataclasses.dataclass
class Provisional:
    """What the run would be like without its last validation. The final checkpoint holds it."""

    #: By uid, the earlier state of the hooks that the validation has changed.
    hooks: Checkpoint
    #: The files that these states name, which must outlive the new ranking.
    files: list[str]
    #: The final file, if only the end of the run has caused it.
    extra_file: str | None

    def take_back(self, events: Events) -> None:
        for uid, hook in _witnesses(events).items():
            if uid in self.hooks:
                hook.load_state_dict(decode(self.hooks[uid]))


def _witnesses(events: Events) -> dict[str, UserHook]:
    """Return the hooks with a state pair that see a validation."""
    seeing = {id(hook) for event in _EVENTS for hook, _ in events.table[event]}
    seeing |= set(map(id, events.roles.validations))
    return {
        uid: hook
        for uid, hook in by_uid(events.listeners).items()
        if id(hook) in seeing
        and hasattr(hook, 'load_state_dict')
        and not isinstance(hook, torch.nn.Module)
    }


def _states(events: Events) -> Checkpoint:
    states = {uid: hook.state_dict() for uid, hook in _witnesses(events).items()}
    return encode({uid: x for uid, x in states.items() if x is not None}, torch.clone)


def changed_by(validate: Callable[[], None], events: Events) -> Checkpoint:
    """Call `validate`, and return the earlier state of each hook that it has changed."""
    before = _states(events)
    validate()
    after = _states(events)
    return {uid: state for uid, state in before.items() if digest(state) != digest(after.get(uid))}
