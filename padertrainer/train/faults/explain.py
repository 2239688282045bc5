"""Finding where a NaN comes from, by running the batches of an update again."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn

import numpy as np
import torch

from padertrainer._nested import leaves
from padertrainer._tensors import is_finite, is_sharded
from padertrainer._types import Example, Review, Summary, UserModel, UserValue
from padertrainer.data.batch import moved_for
from padertrainer.train.compute.review import split_review
from padertrainer.train.faults import dropped, error_state
from padertrainer.train.faults.buffers import without_trace
from padertrainer.train.faults.finite_state import NotFinite
from padertrainer.train.internals import internals_of

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer


@dataclasses.dataclass
class Fault:
    """What was not finite, and the material to find out why."""

    what: str
    examples: list[Example]
    #: The iteration of the faulty update, if the fault was noticed only after it.
    iteration: int | None = None
    #: Further entries for the error state.
    evidence: dict[str, UserValue] = dataclasses.field(default_factory=dict)

    @classmethod
    def of_gradients(
        cls, norm: float, model: UserModel, summary: Summary, examples: list[Example]
    ) -> Fault:
        grad = {name: parameter.grad for name, parameter in model.named_parameters()}
        evidence = {'grad': grad, 'optimizer_summary': summary}
        return cls(f'grad_norm ({norm})', examples, evidence=evidence)


def raise_explained(
    fault: Fault, trainer: Trainer, advice: str = '', runs_alone: bool = True
) -> NoReturn:
    """Search for the cause of `fault`, save the error state, and raise an error that names both.

    Without `runs_alone` the model needs the other ranks, and is not run again.
    """
    example, finding = _diagnose(fault, trainer, runs_alone)
    remedy = 'To drop such updates, pass max_skipped_updates to the Trainer.'
    if limit := trainer.max_skipped_updates:
        remedy = dropped.limit_reached(limit)
    saved = error_state.dump(trainer, example=example, **fault.evidence)
    iteration = trainer.iteration if fault.iteration is None else fault.iteration
    raise NotFinite(
        f'The {fault.what} is not finite in the update at iteration {iteration}. '
        f'{" ".join(filter(None, (finding, remedy, advice)))}\n{saved}'
    )


def _first_bad(value: object, name: str) -> str | None:
    """Return the expression for the first array or tensor in `value` that is not finite."""
    for path, leaf in leaves(value, name):
        if isinstance(leaf, (np.ndarray, np.generic, float)):
            if np.asarray(leaf).dtype.kind in 'fc' and not np.isfinite(leaf).all():
                return path
        elif not is_finite(leaf):
            return path
    return None


def _diagnose(fault: Fault, trainer: Trainer, runs_alone: bool) -> tuple[Example, str]:
    """Return the batch to blame, and what is known about the cause."""
    parameters = list(trainer.model.parameters())
    moved_on = fault.iteration is not None and not all(map(is_finite, parameters))
    # The batches can be run again only if the weights are still those of the faulty update, and if
    # the model runs without the other ranks and without a manual step.
    can_rerun = runs_alone and not (
        moved_on or hasattr(trainer.model, 'manual_step') or any(map(is_sharded, parameters))
    )
    example, finding = _explain(fault.examples or [None], trainer, can_rerun)
    return example, finding + (' The saved weights are from a later update.' if moved_on else '')


def _explain(examples: Sequence[Example], trainer: Trainer, can_rerun: bool) -> tuple[Example, str]:
    inputs = [(example, path) for example in examples if (path := _first_bad(example, 'example'))]
    # Name an infinite input, but keep searching: it may be a harmless mask, or unused.
    note = f'The input {inputs[0][1]} is not finite.' if inputs else 'The inputs are finite.'
    suspect = inputs[0][0] if inputs else examples[-1]
    if not can_rerun:
        return suspect, note
    for name, parameter in trainer.model.named_parameters():
        if not is_finite(parameter):
            return suspect, f'{note} The parameter {name!r} is not finite.'
    for example in examples:
        try:
            with without_trace(trainer.model):
                finding = _trace(example, trainer)
        except Exception as error:
            return example, f'{note} Running the batch again failed: {error!r}.'
        if finding:
            return example, f'{note} {finding}'
    return suspect, (
        f'{note} Computing the update again gave finite values, so the fault depends on random '
        'numbers or on state that the model keeps.'
    )


def _trace(example: Example, trainer: Trainer) -> str | None:
    model = trainer.model
    names = {
        module: f'module {name!r} ({type(module).__name__})' if name else "the model's forward"
        for name, module in model.named_modules()
        if not isinstance(module, torch.jit.ScriptModule)  # such a module takes no hooks
    }
    findings: list[str] = []
    owners: dict[torch.autograd.graph.Node, str] = {}  # the module that made each node
    # the modules being run, each with the number of findings before it
    running: list[tuple[str, int]] = []

    def claim(value: object, owner: str) -> None:
        nodes = [leaf.grad_fn for _, leaf in leaves(value) if isinstance(leaf, torch.Tensor)]
        while nodes:
            node = nodes.pop()
            if node is not None and node not in owners:
                owners[node] = owner
                nodes += [previous for previous, _ in node.next_functions]

    def before(module: torch.nn.Module, inputs: object) -> None:
        caller = running[-1][0] if running else 'review'
        claim(inputs, caller)
        running.append((names[module], len(findings)))
        has_nan = any(torch.is_tensor(x) and x.isnan().any() for _, x in leaves(inputs))
        if has_nan and len(running) > 1:  # look only for NaN, as infinity may be a mask
            findings.append(f'The first NaN arises in {caller}, before {names[module]}.')

    def after(module: torch.nn.Module, inputs: object, output: object) -> None:
        name, earlier = running.pop()
        claim(output, name)
        if _first_bad(output, 'x'):
            findings.append(f'The first output that is not finite is that of {name}.')
        else:  # the output is finite, so forget the findings inside this module
            del findings[earlier:]

    def step() -> tuple[torch.Tensor, Review]:
        moved = moved_for(model, example, trainer.device)
        return split_review(model.review(moved, model(moved)), trainer.loss_weights, True)

    with contextlib.ExitStack() as stack:
        for module in names:
            stack.enter_context(module.register_forward_pre_hook(before))
            stack.enter_context(module.register_forward_hook(after))
        loss, review = internals_of(trainer).state.precision.wrap(step, trainer.device)()
    if not is_finite(loss):
        parts = [key for key, value in review['scalars'].items() if _first_bad(value, 'x')]
        in_review = f"The model's output is finite; the fault is in review, in {parts[0]!r}."
        return findings[0] if findings else in_review
    findings.clear()  # the loss is finite, so infinite outputs were harmless masks
    claim(loss, 'review')
    for node, owner in owners.items():
        sentence = f'The first gradient that is not finite comes from {node.name()} in {owner}.'
        node.register_hook(
            lambda grads, _, text=sentence: (
                findings.append(text) if _first_bad(grads, 'x') else None
            )
        )
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    torch.autograd.grad(loss, trainable, allow_unused=True)
    return findings[0] if findings else None
