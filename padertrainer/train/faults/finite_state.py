"""Keeping NaN and infinity out of the checkpoints.

A finite loss and norm can still leave infinite weights or statistics, so the state itself
is checked before it is written.
"""

from collections.abc import Mapping

import torch

from padertrainer import _tensors
from padertrainer._nested import leaves
from padertrainer._types import Checkpoint
from padertrainer.checkpoint.weights import get_weights


class NotFinite(RuntimeError):
    """A loss, a gradient or the state holds NaN or infinity."""


def _not_finite(weights: Mapping[str, torch.Tensor]) -> dict[str, bool]:
    """Return the keys of the weights that are not finite, and whether each holds a NaN."""
    return {
        key: bool(_tensors.local(value).isnan().any())
        for key, value in weights.items()
        if not _tensors.is_finite(value)
    }


class StateCheck:
    """Checks a state before it is saved.

    Values that are infinite in `model` from the start, such as an attention mask, are allowed.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        parameters = {key for key, _ in model.named_parameters(remove_duplicate=False)}
        #: For each weight that is not finite from the start, whether it may contain NaN too. A
        #: parameter never may.
        self._initially_infinite = {
            key: has_nan and key not in parameters
            for key, has_nan in _not_finite(get_weights(model)).items()
        }

    def __call__(self, state: Checkpoint) -> None:
        """Raise if `state` is not fit to be saved."""
        allowed = self._initially_infinite
        optimizer = leaves(state['optimizer'], 'optimizer')
        bad = [path for path, value in optimizer if not _tensors.is_finite(value)]
        for part in ('model', 'averaged_model'):
            for key, has_nan in _not_finite(state.get(part, {})).items():
                if key not in allowed or has_nan > allowed[key]:
                    bad.insert(0, f'{part}[{key!r}]')
        if bad:
            raise NotFinite(
                f'At iteration {state["iteration"]}, {", ".join(bad[:3])} is not finite, so no '
                'checkpoint is saved. The earlier ones are intact: resume with a lower learning '
                'rate.'
            )
