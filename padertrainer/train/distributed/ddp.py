"""The strategies for `parallel='ddp'`, under which each rank holds the whole model."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import torch

from padertrainer import _ranks, _tensors, _torch
from padertrainer._ranks import connection
from padertrainer._types import Device, Example, Results, UserModel
from padertrainer.train.distributed import lockstep
from padertrainer.train.distributed.ranks import Compute, Step
from padertrainer.train.distributed.reducer import Reducer
from padertrainer.train.distributed.strategy import Distributed, broadcast, is_shareable

if TYPE_CHECKING:
    from padertrainer.train.update import Update


class Replicas(Distributed):
    """The strategy for an evaluation. `DDP` adds what training needs.

    Each rank goes at its own pace, until the model is seen to call a collective.
    """

    #: The collectives among all ranks in the last evaluation step, or None before the first.
    _in_last_step: int | None = None

    def evaluation_step(self, step: Step) -> Step:
        def counting(model: UserModel, example: Example, device: Device) -> Results:
            before = connection.foreign_collectives(among_all=True)
            try:
                return step(model, example, device)
            finally:
                self._in_last_step = connection.foreign_collectives(among_all=True) - before
                self.needs_lockstep |= self._in_last_step > 0

        return counting

    def evaluation_examples(
        self,
        examples: Iterator[Example],
        step: Compute,
        is_interrupted: Callable[[], bool],
        on_all_ranks: bool,
    ) -> Iterator[Example]:
        self._in_last_step = None
        # A rank without any batch cannot see the collectives, and must know of them beforehand.
        if not (on_all_ranks and _ranks.anyone(self.needs_lockstep)):
            for example in examples:
                yield example
                del example
                if self._in_last_step:
                    break
            else:
                return
        self.needs_lockstep = True
        for example, is_padding in lockstep.padded(examples, is_interrupted, repeats_own=False):
            if not is_padding:
                yield example
            elif self._in_last_step != 0:
                self._pad(step, example)

    def _pad(self, step: Compute, example: Example) -> None:
        expected = self._in_last_step
        goal = connection.foreign_collectives(among_all=True) + (expected or 0)

        def needs_review() -> bool:
            return connection.foreign_collectives(among_all=True) < goal

        with lockstep.leaving_before_review(self._model, needs_review):
            step(example)
        self._in_last_step = expected


class DDP(Replicas):
    """The strategy for training. A `Reducer` averages the gradients."""

    def __init__(self, model: UserModel, outside: list[torch.Tensor]) -> None:
        super().__init__(model)
        self._ever_trainable: set[torch.Tensor] = set()
        self._parameters = [*model.parameters(), *outside]
        self._sparse = {m.weight for m in model.modules() if getattr(m, 'sparse', None) is True}
        #: By the parameters' ids; a manual step has one for each optimizer.
        self._reducers: dict[tuple[int, ...], Reducer] = {}
        self._under_way: Reducer | None = None
        self._warned = False
        #: The model's own collectives in the last forward pass.
        self._in_forward = 0
        #: The values of `_in_forward` after which a backward pass has called none, and whether any
        #: backward pass has called one. Only in the former case may this rank act alone.
        self._harmless: set[int] = set()
        self._has_any_in_backward = False
        for name, parameter in model.named_parameters():
            if parameter.requires_grad and not _tensors.is_dense(parameter):
                raise ValueError(
                    f'The parameter {name} has the layout {parameter.layout}, and several ranks '
                    'can train only dense ones. Make it dense, or freeze it.'
                )
        shapes = [(tuple(x.shape), x.dtype) for x in (*self._parameters, *self._buffers())]
        if _ranks.anyone(shapes != _ranks.from_first(shapes)):
            raise ValueError(
                "The ranks' models differ in their parameters or buffers. Build the same on all."
            )
        for parameter in filter(is_shareable, self._parameters):  # one by one, to spare memory
            broadcast([parameter])
        for tensor in (*self._parameters, *self._all_buffers()):
            if tensor.layout is not torch.strided:
                tensor.copy_(_ranks.from_first(tensor.cpu()).to(tensor.device))
        self.share_buffers()

    def forward(self, compute: Compute, example: Example, is_last: bool) -> Results:
        before = connection.foreign_collectives()
        try:
            return compute(example)
        finally:
            self._in_forward = connection.foreign_collectives() - before
            self.needs_lockstep |= self._in_forward > 0

    def _backward_is_local(self) -> bool:
        """Return whether the coming backward pass is known to call no collective."""
        return self._in_forward in self._harmless and not self._has_any_in_backward

    def _note_backward(self, collectives_before: int) -> None:
        if connection.foreign_collectives() != collectives_before:
            self._has_any_in_backward = self.needs_lockstep = True

    def skip_backward(self, results: Results) -> None:
        """Take part in the collectives of the other ranks' backward passes, if they may have any.

        Their losses then depend on this rank's batch, so the gradients that arrive are kept.
        """
        if self._backward_is_local():
            return
        loss = results[0]
        if not (getattr(loss, 'requires_grad', False) and _tensors.is_finite(loss)):
            loss = lockstep.stand_in_for_loss(results)
        if not torch.is_tensor(loss):
            return
        earlier, before = [p.grad for p in self._parameters], connection.foreign_collectives()
        for parameter in self._parameters:
            parameter.grad = None
        try:
            loss.backward(torch.zeros_like(loss))
        finally:
            self._note_backward(before)
            for parameter, gradient in zip(self._parameters, earlier, strict=True):
                if not self._has_any_in_backward or parameter.grad is None:
                    parameter.grad = gradient
                elif gradient is not None:
                    parameter.grad = parameter.grad + gradient

    def _reducer_for(self, parameters: Sequence[torch.Tensor] | None) -> Reducer:
        if parameters is None:
            trainable = [p for p in self._parameters if p.requires_grad]
        else:  # a manual step may have frozen some since its backward pass
            trainable = [p for p in parameters if p in self._ever_trainable]
        key = tuple(map(id, trainable))
        if key not in self._reducers:
            if parameters is None or len(self._reducers) > 8:  # something was frozen or unfrozen
                self.release()
            self._reducers[key] = Reducer(trainable, self._sparse)
        return self._reducers[key]

    def note_trainable(self) -> None:
        self._ever_trainable.update(p for p in self._parameters if p.requires_grad)

    @contextlib.contextmanager
    def backward_pass(self, update: Update, loss: torch.Tensor, is_last: bool) -> Iterator[None]:
        module = getattr(update.trainer.backward, '__module__', '')
        if is_last and not module.startswith('padertrainer.'):
            self._reduce_after_backward_of(update, loss)
        elif is_last:
            self._under_way = self._under_way or self._reducer_for(None)
            # A bucket that left early could cross the model's collectives on some ranks only.
            self._under_way.expect_last_backward(overlaps=self._backward_is_local())
        before = connection.foreign_collectives()
        try:
            yield
            if is_last and not self.has_reduced:
                self._reduce(update, after_backward=True)
            self._harmless.add(self._in_forward)
        finally:
            self._note_backward(before)
            if self._under_way is not None:  # the pass has failed
                self._under_way.expect_nothing()

    def _reduce_after_backward_of(self, update: Update, loss: torch.Tensor) -> None:
        """Reduce within `loss.backward()`, so that the rest of an override sees mean gradients."""

        def versions() -> list[tuple[int, int]]:
            return [(id(x), _torch.version(x)) for x in _tensors.gradients(self._parameters)]

        def reduce() -> None:
            if not self.has_reduced and versions() != before:  # not after `autograd.grad`
                self._reduce(update, after_backward=True)

        before = versions()
        loss.register_hook(lambda _: _torch.call_after_backward(reduce))

    def average_gradients(
        self, numbers: Sequence[float], parameters: Sequence[torch.Tensor] | None = None
    ) -> Sequence[float]:
        """A manual step gives the `parameters` of the optimizer that it applies."""
        if parameters is not None:
            self.note_trainable()
        reducer, self._under_way = self._under_way or self._reducer_for(parameters), None
        return reducer.finish(numbers)

    def check_weights(self) -> None:
        checksum = _tensors.total_norm(
            [p.detach() for p in self._parameters if _has_a_norm(p)]
        ).item()
        highest, lowest = _ranks.maxima(checksum, -checksum)
        if highest + lowest > 1e-6 * highest and not self._warned:
            self._warned = True
            warnings.warn(
                "The ranks' weights have drifted apart, and rank 0's are saved. Look for a "
                'second backward pass, or a hook that changes weights or gradients per rank.',
                stacklevel=2,
            )

    def release(self) -> None:
        while self._reducers:
            self._reducers.popitem()[1].close()


def _has_a_norm(parameter: torch.Tensor) -> bool:
    """Quantised weights are integers or 8-bit floats, for which torch has no norm."""
    return _tensors.can_be_infinite(parameter) and parameter.itemsize > 1
