"""How a step reaches the model: directly, compiled, replicated on all ranks or through FSDP2.

The loss is computed in `review`, so wrapping the model alone would miss a parameter that
only `review` uses. FSDP holds a module whose forward is the whole step.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import torch

from padertrainer import _ranks, _tensors, _torch
from padertrainer._checks import one_of
from padertrainer._nested import leaves
from padertrainer._types import Dataset, Example, Untyped, UserModel, UserValue
from padertrainer.train.compute.exchange import Exchange
from padertrainer.train.compute.review import is_skipped
from padertrainer.train.optimizer import Optimizer

T = TypeVar('T')
#: What a step returns. In training the loss comes first.
Results = tuple[UserValue, ...]
#: Takes the model to call and an example.
Step = Callable[[UserModel, Example], Results]
#: The examples of one update, each with its index in the epoch.
Window = Iterable[tuple[int, Example]]
_END = object()
#: What `exchange` can sum.
MOST_NUMBERS = 9


def checked_mode(parallel: str) -> str:
    one_of('parallel', parallel, ('ddp', 'fsdp'))
    # Older FSDP hangs when the ranks use different parameters in an update.
    if parallel == 'fsdp' and _ranks.world_size() > 1 and torch.__version__ < '2.13':
        raise ValueError(
            f"parallel='fsdp' needs torch 2.13 or newer, not {torch.__version__}. "
            "Upgrade torch, or pass parallel='ddp'."
        )
    return parallel


class Single:
    """One process. The other modes override what differs.

    `compile` is the Trainer's option; `accumulates` says whether an update has several examples.
    """

    #: Whether a rank can leave an evaluation, or a forward or backward pass, without the others.
    may_leave_alone = True

    def __init__(
        self,
        model: UserModel = None,
        compile: bool | Mapping[str, UserValue] = False,
        accumulates: bool = False,
    ) -> None:
        self._model, self._accumulates = model, accumulates
        self._compile = {} if compile is True else None if compile is False else compile
        self._uses_graphs = (self._compile or {}).get('mode') in ('reduce-overhead', 'max-autotune')

    def training(self, step: Step) -> Callable[[Example, bool], Results]:
        """Return the function of an example, and of whether it is its window's last."""
        model = self._model
        if self._compile is not None:
            model = torch.compile(model, **self._compile)

        def forward(example: Example, is_last: bool) -> Results:
            if self._uses_graphs:
                torch.compiler.cudagraph_mark_step_begin()
            return step(model, example)

        return forward

    def evaluation(self, step: Callable[[Example], Results]) -> Callable[[Example], Results]:
        return step

    def pad(self, evaluate: Callable[[Example], Results], example: Example) -> None:
        """Called with the result of `evaluation`, for each example that does not count."""

    def mark_last(self, window: Window) -> Iterable[tuple[int, Example, bool]]:
        """Add to each example whether gradients are exchanged after it."""
        if type(window) is list:
            return [(index, example, True) for index, example in window]
        return ((index, example, True) for index, example in window)  # each is fetched in its turn

    def in_step(
        self, dataset: Dataset, is_cut: Callable[[], bool]
    ) -> Iterator[tuple[Example, bool]]:
        """Yield each example to evaluate, and whether it counts.

        Where no rank may leave alone, all stop once `is_cut()` on one of them.
        """
        for example in dataset:
            yield example, True

    def after_backward(self) -> None:
        if self._uses_graphs and self._accumulates:
            for parameter in self._model.parameters():
                if parameter.grad is not None:  # the next replay overwrites the graph's memory
                    parameter.grad = parameter.grad.clone()

    def expect_backward(self, is_last: bool) -> None:
        """Called before each backward pass, and with False if one has failed."""

    def note_manual_backward(self) -> None:
        """Called in its place in a manual step."""

    def leave_out(self, loss: UserValue) -> None:
        """Called in place of the backward pass of an example with nothing to learn from."""

    def exchange(
        self, numbers: Sequence[float], parameters: Sequence[torch.Tensor] | None = None
    ) -> Sequence[float]:
        """Average the gradients of `parameters` (None: all), and return the sums of `numbers`."""
        return numbers

    def share_buffers(self, may_have_changed: bool = True) -> None:
        """Give all ranks the buffers of rank 0. Unless `may_have_changed` since `exchange`, that
        has shown whether there is any need."""

    def check_agreement(self) -> None:
        """Called before a save: warn if the ranks' copies of the weights differ."""

    def release(self) -> None:
        """Leave the model as a plain one."""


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


def _broadcast(tensors: Iterable[torch.Tensor]) -> None:
    """One message for each device, whatever the dtypes. The widest come first, for alignment."""
    by_device: dict[torch.device, list[torch.Tensor]] = {}
    for tensor in sorted(tensors, key=lambda tensor: -tensor.itemsize):
        by_device.setdefault(tensor.device, []).append(tensor.data)
    for group in by_device.values():
        joined = torch.cat([tensor.reshape(-1).contiguous().view(torch.uint8) for tensor in group])
        with _ranks.talking():
            torch.distributed.broadcast(joined, 0)
        if _ranks.rank() != 0:
            for tensor, part in zip(group, joined.split([x.nbytes for x in group]), strict=True):
                tensor.copy_(part.view(tensor.dtype).view_as(tensor))


def _is_shareable(tensor: torch.Tensor | None) -> bool:
    """An expanded constant cannot be written to."""
    if tensor is None or not tensor.numel():
        return False
    return 0 not in tensor.stride() or tensor.numel() == 1


class _Distributed(Single):
    def __init__(
        self, model: UserModel, compile: bool | Mapping[str, UserValue], accumulates: bool
    ) -> None:
        super().__init__(model, compile, accumulates)
        # Not caches, whose size may differ between ranks.
        self._buffer_names = [
            (module, name)
            for module in model.modules()
            for name in _torch.persistent_buffer_names(module)
        ]

    def mark_last(self, window: Window) -> Iterable[tuple[int, Example, bool]]:
        examples = list(window)
        return [(index, example, index == examples[-1][0]) for index, example in examples]

    def _buffers(self) -> list[torch.Tensor]:
        buffers = [_torch.own_buffers(module)[name] for module, name in self._buffer_names]
        return [buffer for buffer in buffers if buffer is not None and _is_shareable(buffer)]

    def share_buffers(self, may_have_changed: bool = True) -> None:
        _broadcast(self._buffers())


class Replicated(_Distributed):
    """Each rank holds the whole model, and takes part in one `Exchange` of gradients per step.

    `rounds_as_ddp` is for runs of format 1. From three ranks on, a bucket's size decides the order
    of its sums.
    """

    def __init__(
        self,
        model: UserModel,
        compile: bool | Mapping[str, UserValue],
        accumulates: bool,
        rounds_as_ddp: bool,
    ) -> None:
        super().__init__(model, compile, accumulates)
        self._rides = not rounds_as_ddp or _ranks.world_size() == 2
        self._ever_trainable: set[torch.Tensor] = set()
        self._parameters = list(model.parameters())
        self._sparse = {m.weight for m in model.modules() if getattr(m, 'sparse', None) is True}
        #: By the ids of the trainable parameters; a manual step has one for each optimizer.
        self._exchanges: dict[tuple[int, ...], Exchange] = {}
        self._under_way: Exchange | None = None
        #: Copies of the buffers as they were last shared, while they seem to be constants.
        self._shared: list[torch.Tensor] | None = None
        self._warned = False
        shapes = [(tuple(x.shape), x.dtype) for x in (*self._parameters, *self._buffers())]
        if _ranks.anyone(shapes != _ranks.from_first(shapes)):
            raise ValueError(
                "The ranks' models differ in their parameters or buffers. Build the same on all."
            )
        for parameter in filter(_is_shareable, self._parameters):  # one by one, to spare memory
            _broadcast([parameter])
        self.share_buffers()
        if all(buffer.is_cpu for buffer in self._buffers()):  # on a GPU, comparing is a wait
            self._shared = [buffer.clone() for buffer in self._buffers()]

    def _exchange_for(self, parameters: Sequence[torch.Tensor] | None) -> Exchange:
        if parameters is None:
            trainable = [p for p in self._parameters if p.requires_grad]
        else:  # a manual step may have frozen some since its backward pass
            trainable = [p for p in parameters if p in self._ever_trainable]
        key = tuple(map(id, trainable))
        if key not in self._exchanges:
            if parameters is None or len(self._exchanges) > 8:  # something was frozen or unfrozen
                self.release()
            self._exchanges[key] = Exchange(trainable, self._sparse, MOST_NUMBERS + 1, self._rides)
        return self._exchanges[key]

    def note_manual_backward(self) -> None:
        self._ever_trainable.update(p for p in self._parameters if p.requires_grad)

    def expect_backward(self, is_last: bool) -> None:
        if is_last:
            self._under_way = self._under_way or self._exchange_for(None)
            self._under_way.expect_last_backward()
        elif self._under_way is not None:
            self._under_way.expect_nothing()

    def exchange(
        self, numbers: Sequence[float], parameters: Sequence[torch.Tensor] | None = None
    ) -> Sequence[float]:
        if parameters is not None:
            self.note_manual_backward()
        exchange, self._under_way = self._under_way or self._exchange_for(parameters), None
        buffers, shared = self._buffers(), self._shared
        differ = (
            shared is None
            or len(shared) != len(buffers)
            or not all(map(torch.equal, shared, buffers))
        )
        differ, *sums = exchange.finish([differ, *numbers, *[0] * (MOST_NUMBERS - len(numbers))])  # type: ignore[assignment]
        if differ:
            self._shared = None
        return sums[: len(numbers)]

    def share_buffers(self, may_have_changed: bool = True) -> None:
        if self._buffer_names and (may_have_changed or self._shared is None):
            super().share_buffers()

    def check_agreement(self) -> None:
        checksum = _tensors.total_norm([p.detach() for p in self._parameters]).item()
        highest, lowest = _ranks.maxima(checksum, -checksum)
        if highest + lowest > 1e-6 * highest and not self._warned:
            self._warned = True
            warnings.warn(
                "The ranks' weights have drifted apart, and rank 0's are saved. Look for a "
                'second backward pass, or a hook that changes weights or gradients per rank.',
                stacklevel=2,
            )

    def release(self) -> None:
        while self._exchanges:
            self._exchanges.popitem()[1].close()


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


class Sharded(_Distributed):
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
        from padertrainer.train.compute.sharding import Sharding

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
