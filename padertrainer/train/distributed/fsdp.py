"""The mode 'fsdp'.

The loss is computed in `review`, so wrapping the model alone would miss a parameter that
only `review` uses. FSDP holds a module whose forward is the whole step.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import torch

from padertrainer import _ranks
from padertrainer._nested import leaves
from padertrainer._types import Dataset, Example, Untyped, UserModel, UserValue
from padertrainer.train.compute.parallel import Distributed, Results, Step
from padertrainer.train.compute.review import is_skipped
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
    """Leaves the step of an example that only keeps a rank in step."""


def _refuse_padding(*arguments: object) -> None:
    raise _Padding


def _with_a_graph(results: Results) -> Results:
    """Every backward pass needs all ranks, so an example without a loss gets one of 0."""
    if not is_skipped(results[-1]) or getattr(results[0], 'requires_grad', False):
        return results
    outputs = [x for _, x in leaves(results[2]) if torch.is_tensor(x) and x.requires_grad]
    return (sum(x.reshape(-1)[:0].sum().abs() for x in outputs), *results[1:])


class Sharded(Distributed):
    """Each rank holds a part of each parameter, and a block is gathered while it runs."""

    may_leave_alone = False

    def __init__(
        self,
        model: UserModel,
        compile: bool | Mapping[str, UserValue],
        accumulates: bool,
        device: torch.device,
        optimizers: Iterable[Optimizer],
    ) -> None:
        from padertrainer.train.distributed.sharding import Sharding

        super().__init__(model, compile, accumulates)
        self._root: Untyped = _WholeStep(model)
        self._sharding = Sharding(self._root, device, optimizers)
        self.share_buffers()

    def training(self, step: Step) -> Callable[[Example, bool], Results]:
        inner = super().training(step)

        def forward(example: Example, is_last: bool) -> Results:
            self._sharding.announces_blocks = False  # an evaluation may have been left early
            self._root.set_requires_gradient_sync(is_last)
            return _through(self._root, lambda: _with_a_graph(inner(example, is_last)))

        return forward

    def evaluation(self, step: Callable[[Example], Results]) -> Callable[[Example], Results]:
        def forward(example: Example) -> Results:
            def whole_step() -> Results:
                results: Results = ()
                with contextlib.suppress(_Padding):
                    results = step(example)
                self._sharding.follow_the_others()
                return (None, *results)

            result = _through(self._root, whole_step)[1:]
            self._root.reshard()  # no backward pass follows that would
            return result

        return forward

    def pad(self, evaluate: Callable[[Example], Results], example: Example) -> None:
        """The step may be the user's own, so it runs, but only up to `review`."""
        attributes: Untyped = vars(self._model)
        before, attributes['review'] = attributes.get('review'), _refuse_padding
        try:
            evaluate(example)
        finally:
            del attributes['review']
            attributes.update({} if before is None else {'review': before})

    def in_step(
        self, dataset: Dataset, is_cut: Callable[[], bool]
    ) -> Iterator[tuple[Example, bool]]:
        """Every forward pass needs all ranks, so one that has run out repeats an example."""
        examples, spare = iter(dataset), _END
        while True:
            example = next(examples, _END)
            spare = spare if example is _END else example
            busy, lacking, stop = _ranks.columns(example is not _END, spare is _END, is_cut())
            self._sharding.announces_blocks = False
            if not any(busy) or any(stop):
                return
            self._sharding.announces_blocks = not all(busy)
            if any(lacking):
                donor = busy.index(1)
                gift = _ranks.gather(example if _ranks.rank() == donor else None)[donor]
                spare = gift if spare is _END else spare
            yield spare, example is not _END

    def exchange(
        self, numbers: Sequence[float], parameters: Sequence[torch.Tensor] | None = None
    ) -> Sequence[float]:
        return self._sharding.finish_gradients(numbers)

    def leave_out(self, loss: UserValue) -> None:
        if not torch.is_tensor(loss):
            raise ValueError(
                "With parallel='fsdp', an example that is left out still needs its forward pass, "
                'as all ranks take part in it. Run the model, and return its output.'
            )
        with self._sharding.without_gradients():
            loss.backward()

    def release(self) -> None:
        self._sharding.undo()
