"""The strategy for `parallel='fsdp'`.

The loss is computed in `review`, so wrapping the model alone would miss a parameter that only
`review` uses. FSDP therefore wraps a module whose forward is the whole step.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import torch

from padertrainer._ranks import connection
from padertrainer._types import Device, Example, Results, Untyped, UserModel, UserValue
from padertrainer.train.compute.review import is_skipped
from padertrainer.train.distributed import fsdp_limits, lockstep
from padertrainer.train.distributed.meta_model import stays_sharded
from padertrainer.train.distributed.ranks import Compute, Step
from padertrainer.train.distributed.strategy import Distributed
from padertrainer.train.optimizer import Optimizer

if TYPE_CHECKING:
    from padertrainer.train.update import Update

T = TypeVar('T')


class _WholeStep(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, run: Callable[[], T]) -> T:
        return run()


def _through(wrapper: torch.nn.Module, step: Callable[[], Results]) -> Results:
    """Run `step` inside `wrapper`, which gets to see only the loss, the first of its results."""
    rest = []

    def run() -> UserValue:
        first, *others = step()
        rest.extend(others)
        return first

    return (wrapper(run), *rest)


def _with_a_graph(results: Results) -> Results:
    """Every backward pass needs all ranks, so a batch without a loss gets one of 0."""
    if not is_skipped(results[-1]) or getattr(results[0], 'requires_grad', False):
        return results
    return (lockstep.stand_in_for_loss(results), *results[1:])


class FSDP(Distributed):
    """Each rank holds a part of each parameter, and a block is gathered while it runs."""

    needs_lockstep = True
    _is_padding = False
    #: The model's own collectives among all ranks in the last evaluation step that was no padding.
    _in_last_step = 0

    def __init__(
        self,
        model: UserModel,
        device: torch.device,
        optimizers: Iterable[Optimizer],
        dtype: torch.dtype | None,
    ) -> None:
        from padertrainer.train.distributed.sharding import Sharding  # slow to import

        super().__init__(model)
        self._root: Untyped = _WholeStep(model)
        self._sharding = Sharding(self._root, device, optimizers, dtype, stays_sharded(model))
        self.share_buffers()

    @contextlib.contextmanager
    def _pass(self, is_forward: bool) -> Iterator[None]:
        with fsdp_limits.explaining_errors(), self._sharding.calls.one_pass(is_forward):
            yield

    def forward(self, compute: Compute, example: Example, is_last: bool) -> Results:
        self._root.set_requires_gradient_sync(is_last or self._sharding.always_reduces)
        with self._pass(is_forward=True):
            return _through(self._root, lambda: _with_a_graph(compute(example)))

    @contextlib.contextmanager
    def backward_pass(self, update: Update, loss: torch.Tensor, is_last: bool) -> Iterator[None]:
        with self._pass(is_forward=False):
            yield
        if is_last:
            self._reduce(update, after_backward=True)

    def evaluation_step(self, step: Step) -> Step:
        def forward(model: UserModel, example: Example, device: Device) -> Results:
            def whole_step() -> Results:
                results: Results = ()
                with self._sharding.calls.in_any_order(), self._padding():
                    results = step(model, example, device)
                return (None, *results)

            with fsdp_limits.explaining_errors():
                result = _through(self._root, whole_step)[1:]
            self._root.reshard()  # in training, the backward pass does this
            return result

        return forward

    @contextlib.contextmanager
    def _padding(self) -> Iterator[None]:
        """Padding goes on to `review` only if the model has collectives there."""
        count = partial(connection.foreign_collectives, among_all=True)
        before = count()
        if self._is_padding:
            goal = before + self._in_last_step
            with lockstep.leaving_before_review(self._model, lambda: count() < goal):
                yield
        else:
            yield
            self._in_last_step = count() - before

    def evaluation_examples(
        self,
        examples: Iterator[Example],
        step: Compute,
        is_interrupted: Callable[[], bool],
        on_all_ranks: bool,
    ) -> Iterator[Example]:
        """Every forward pass needs all ranks, so a rank that has run out repeats a batch.

        Once the model has called a collective, it takes another rank's batch, so that shapes agree.
        """
        for repeats_own in (True, False):
            for example, is_padding in lockstep.padded(examples, is_interrupted, repeats_own):
                self._is_padding = is_padding
                if is_padding:
                    step(example)
                    self._is_padding = False
                else:
                    yield example
                if repeats_own and self._in_last_step:
                    break
            else:
                return

    def average_gradients(
        self, numbers: Sequence[float], parameters: Sequence[torch.Tensor] | None = None
    ) -> Sequence[float]:
        return self._sharding.finish_gradients(numbers)

    def skip_backward(self, results: Results) -> None:
        if not torch.is_tensor(loss := results[0]):
            raise ValueError(
                "With parallel='fsdp', a batch that is left out still needs its forward pass, "
                'as all ranks take part in it. Run the model, and return its output.'
            )
        with self._sharding.without_gradients(), self._pass(is_forward=False):
            loss.backward()

    def release(self) -> None:
        self._sharding.undo()
