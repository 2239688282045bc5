"""The strategy for `parallel='fsdp'`.

The loss is computed in `review`, so wrapping the model alone would miss a parameter that only
`review` uses. FSDP therefore wraps a module whose forward is the whole step.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TypeVar

import torch

from padertrainer import _ranks
from padertrainer._nested import leaves
from padertrainer._types import Device, Example, Results, Untyped, UserModel, UserValue
from padertrainer.train.compute.review import is_skipped
from padertrainer.train.core.run import Run
from padertrainer.train.core.strategy import Evaluate, Step
from padertrainer.train.distributed.strategy import Distributed
from padertrainer.train.optimizer import Optimizer

T = TypeVar('T')
_END = object()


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


class _Padding(BaseException):
    """Leaves the step of an example that a rank computes only to keep up with the others."""


def _refuse_padding(*arguments: object) -> None:
    raise _Padding


def _with_a_graph(results: Results) -> Results:
    """Every backward pass needs all ranks, so an example without a loss gets one of 0."""
    if not is_skipped(results[-1]) or getattr(results[0], 'requires_grad', False):
        return results
    outputs = [x for _, x in leaves(results[2]) if torch.is_tensor(x) and x.requires_grad]
    return (sum(x.reshape(-1)[:0].sum().abs() for x in outputs), *results[1:])


class FSDP(Distributed):
    """Each rank holds a part of each parameter, and a block is gathered while it runs."""

    needs_lockstep = True

    def __init__(
        self, model: UserModel, device: torch.device, optimizers: Iterable[Optimizer]
    ) -> None:
        from padertrainer.train.distributed.sharding import Sharding  # slow to import

        super().__init__(model)
        self._root: Untyped = _WholeStep(model)
        self._sharding = Sharding(self._root, device, optimizers)
        self.share_buffers()

    def join(self, run: Run) -> None:
        super().join(run)
        run.update.forward = partial(self._forward, run.update.forward)

    def _forward(self, inner: Untyped, example: Example, reduces: bool) -> Results:
        self._sharding.announces_blocks = False  # an evaluation may have been left early
        self._root.set_requires_gradient_sync(reduces)
        return _through(self._root, lambda: _with_a_graph(inner(example, reduces)))

    def evaluation_step(self, step: Step) -> Step:
        def forward(model: UserModel, example: Example, device: Device) -> Results:
            def whole_step() -> Results:
                results: Results = ()
                with contextlib.suppress(_Padding):
                    results = step(model, example, device)
                self._sharding.follow_the_others()
                return (None, *results)

            result = _through(self._root, whole_step)[1:]
            self._root.reshard()  # in training, the backward pass does this
            return result

        return forward

    def _pad(self, evaluate: Evaluate, example: Example) -> None:
        """Run the step, which may be the user's own, but leave it before `review`."""
        attributes: Untyped = vars(self._model)
        before, attributes['review'] = attributes.get('review'), _refuse_padding
        try:
            evaluate(example)
        finally:
            del attributes['review']
            attributes.update({} if before is None else {'review': before})

    def evaluation_examples(
        self, examples: Iterator[Example], step: Evaluate, is_interrupted: Callable[[], bool]
    ) -> Iterator[Example]:
        """Every forward pass needs all ranks, so a rank that has run out repeats an example."""
        spare = _END
        while True:
            example = next(examples, _END)
            spare = spare if example is _END else example
            facts = (example is not _END, spare is _END, is_interrupted())
            busy, lacking, stop = _ranks.columns(*facts)
            self._sharding.announces_blocks = False
            if not any(busy) or any(stop):
                return
            self._sharding.announces_blocks = not all(busy)
            if any(lacking):
                donor = busy.index(1)
                gift = _ranks.gather(example if _ranks.rank() == donor else None)[donor]
                spare = gift if spare is _END else spare
            if example is _END:
                self._pad(step, spare)
            else:
                yield example

    def average_gradients(self, numbers: Sequence[float]) -> Sequence[float]:
        return self._sharding.finish_gradients(numbers)

    def skip_backward(self, loss: UserValue) -> None:
        if not torch.is_tensor(loss):
            raise ValueError(
                "With parallel='fsdp', an example that is left out still needs its forward pass, "
                'as all ranks take part in it. Run the model, and return its output.'
            )
        with self._sharding.without_gradients():
            loss.backward()

    def release(self) -> None:
        self._sharding.undo()
