"""Which parameters are trainable: by the script's choice, or because the run has changed that."""

import torch

from padertrainer import _console
from padertrainer._checks import listed
from padertrainer._types import Checkpoint
from padertrainer.checkpoint.weights import plain_key


def parameters_by_name(model: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    return {plain_key(name): parameter for name, parameter in model.named_parameters()}


def trainable(model: torch.nn.Module) -> list[str]:
    return [name for name, p in parameters_by_name(model).items() if p.requires_grad]


def set_trainable(model: torch.nn.Module, names: list[str]) -> None:
    wanted = set(names)
    for name, parameter in parameters_by_name(model).items():
        parameter.requires_grad_(name in wanted)


class Trainable:
    """In the methods, `record` is the entry 'training' of a checkpoint."""

    def __init__(self, model: torch.nn.Module) -> None:
        #: The names of the trainable parameters now, and after `on_train_start`.
        self.built = self.started = trainable(model)
        self.resumed: Checkpoint | None = None

    def is_like(self, record: Checkpoint) -> bool:
        return set(self.built) == set(record['script']['built'])

    def note_started(self, model: torch.nn.Module) -> None:
        """Called after `on_train_start`. What is trainable by then is the script's choice."""
        record, self.started = self.resumed, trainable(model)
        if record is None:
            return
        now, saved = set(self.started), set(record['trainable'])
        if now == saved:  # this may be the trainer of the saved run, with that run's changes
            self.started = record['script']['started']
            if set(self.built) == saved:
                self.built = record['script']['built']
        elif not self.restore(model, record):
            _console.say(
                'Your script starts with other trainable parameters than the saved run did. '
                f'Using the new choice. Now trainable: {_listed(now - saved)}. Now frozen: '
                f'{_listed(saved - now)}.'
            )

    def restore(self, model: torch.nn.Module, record: Checkpoint) -> bool:
        """Restore what was trainable, unless the script now starts otherwise. Say if it did."""
        if set(self.started) != set(record['script']['started']):
            return False
        set_trainable(model, record['trainable'])
        return True


def _listed(names: set[str]) -> str:
    return listed(sorted(names), 3) or 'none'
