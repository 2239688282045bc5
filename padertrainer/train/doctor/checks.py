"""The checks of `test_run`. Each returns a message with cause and remedy, or None if all is ok."""

from __future__ import annotations

import itertools
import math
import numbers
from typing import TYPE_CHECKING

import numpy as np
import torch

from padertrainer._checks import listed
from padertrainer._types import UserValue
from padertrainer.train.doctor.snapshot import walk
from padertrainer.train.doctor.trial import Recorder, Tracer
from padertrainer.train.optimizer import by_name, param_groups, unique_parameters
from padertrainer.utils import to_numpy

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer

Tolerance = tuple[float, float]  # relative, absolute


def hidden_modules(trainer: Trainer) -> str | None:
    known = {*unique_parameters(trainer.optimizer), *trainer.model.parameters()}
    hidden: list[str] = []
    for path, value in walk(trainer.model, 'model'):
        own = value.parameters() if isinstance(value, torch.nn.Module) else [value]
        if not path.startswith(tuple(f'{outer}.' for outer in hidden)) and any(
            torch.is_tensor(p) and p.is_leaf and p.requires_grad and p not in known for p in own
        ):
            hidden.append(path)
    return (
        f'{listed(hidden, 4)} is kept where torch does not look, so it is never trained or saved. '
        'Use nn.ModuleList, nn.ModuleDict, nn.ParameterList or nn.Parameter.'
    ) if hidden else None  # fmt: skip


def _trainable(trainer: Trainer) -> dict[str, UserValue]:
    """Return the trainable parameters by name, except those of children with the optimizer None."""
    names = by_name(trainer.optimizer)
    idle = [] if None in names else [n for n, _ in trainer.model.named_children() if n not in names]
    return {
        name: parameter
        for name, parameter in trainer.model.named_parameters()
        if parameter.requires_grad and name.split('.')[0] not in idle
    }


def without_optimizer(trainer: Trainer) -> str | None:
    optimized = set(unique_parameters(trainer.optimizer))
    names = [name for name, p in _trainable(trainer).items() if p not in optimized]
    return (
        f'The parameter {listed(names, 4)} is in no optimizer. Create it before the Trainer and '
        'give it an optimizer, or freeze it with requires_grad_(False).'
    ) if names else None  # fmt: skip


def without_gradient(trainer: Trainer, run: Recorder, starts_at_zero: bool) -> str | None:
    trainable = _trainable(trainer)
    names = [name for name in trainable if name not in run.gradients]
    # Report an all-zero gradient only for a matrix, because a bias before a norm layer always has
    # one. Report none if a layer starts at zero, which blocks the gradients of others at first.
    matrices = [name for name, parameter in trainable.items() if parameter.ndim > 1]
    if not names and not starts_at_zero and any(run.gradients.values()):
        names = [name for name in matrices if not run.gradients[name]]
    return (
        f'The parameter {listed(names, 4)} gets no gradient. Use it in the loss, without detach() '
        'or round(); or remove it, or freeze it with requires_grad_(False).'
    ) if names else None  # fmt: skip


def kept_graph(holders: list[str]) -> str | None:
    return (
        f'{listed(holders, 4)} keeps a tensor with a graph after its update, and all '
        'the memory behind it. Store tensor.detach() or tensor.item().'
    ) if holders else None  # fmt: skip


def _close(a: UserValue, b: UserValue, tolerance: Tolerance) -> bool:
    if not isinstance(a, (torch.Tensor, np.ndarray, np.generic, numbers.Number, str)):
        return True  # such as a figure
    a, b = to_numpy(a), to_numpy(b)
    if a.shape != b.shape or a.dtype.kind not in 'fc':
        return a.dtype.hasobject or np.array_equal(a, b)
    return np.allclose(a, b, *tolerance, equal_nan=True)


def not_deterministic(a: Tracer, b: Tracer, values: Tolerance, loss: Tolerance) -> str | None:
    for (path, x), (_, y) in itertools.zip_longest(a.results, b.results, fillvalue=('review', 0)):
        if path.startswith("review['texts']"):  # a sampled text changes no score
            continue
        if not _close(x, y, loss if path == "review['scalars']['loss']" else values):
            pairs = zip(a.inner, b.inner, strict=False)
            origin = next(
                (label for (label, u), (_, v) in pairs if not _close(u, v, values)), 'review'
            )
            return (
                f'Validation is not deterministic: {path} differs between two validations of the '
                f'same batches, first in {origin}. Draw random numbers and change state only if '
                'self.training, as in F.dropout(x, p, self.training); or raise '
                'deterministic_atol and loss_atol.'
            )
    return None


def constant_loss(trainer: Trainer, run: Recorder) -> str | None:
    before, after = (run.losses[0], run.losses[-1]) if run.losses else ([], [])
    if None in before:  # a manual model need not have a loss
        before = after = []
    if not all(map(math.isfinite, before + after)):
        return f'The validation loss is not finite: {before}, then {after}. Check the batches.'
    # Check the gradients as well as the loss. BatchNorm can change the loss while nothing is
    # learnt, and rounding can hide a small step.
    rates = [group['lr'] for group in param_groups(trainer.optimizer)]
    rate = max(float(x or 0) for x in rates)
    learns = (rate > 0 or None in rates) and any(run.gradients.values())
    must_show = bool(before) and rate >= 1e-4 and trainer.precision == 'fp32'
    if learns and not (must_show and before == after):
        return None
    return (
        'The loss did not change through two updates: the gradient is zero, or the loss does '
        'not depend on the parameters. Look for detach(), argmax or a learning rate of 0.'
    )


def changed(a: dict[str, int], b: dict[str, int]) -> list[str]:
    paths = [path for path in {**a, **b} if a.get(path) != b.get(path)]
    return list(dict.fromkeys(path.split('[')[0] for path in paths))


def inexact_resume(
    whole: Recorder, stopped: Recorder, resumed: Recorder, model: torch.nn.Module
) -> str | None:
    weights = {f'model.{key}' for key in model.state_dict()}
    last = max(whole.states)
    same_end = weights.isdisjoint(changed(whole.states[last], resumed.states[last]))
    if same_end and str(whole.losses[-1:]) == str(resumed.losses[-1:]):
        return None
    if lost := changed(stopped.states[1], resumed.states[1]):
        return (
            f'A resume would change the run: {listed(lost, 4)} is not in the checkpoint. Make it a '
            'persistent buffer, or save it with get_extra_state() and set_extra_state().'
        )
    return (
        'A resume would change the run, through state outside the model and the optimizer. '
        'Look for global variables, class attributes and generators without a seed.'
    )
