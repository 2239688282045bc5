"""How a step reaches the model: directly, compiled, through DDP or through FSDP2.

The loss is computed in `review`, so wrapping the model alone would miss a parameter that
only `review` uses. The wrappers hold a module whose forward is the whole step.
"""

import contextlib
import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeVar

import torch

from padertrainer import _ranks, _tensors, _torch
from padertrainer._checks import one_of
from padertrainer._types import Dataset, Example, Untyped, UserModel, UserValue
from padertrainer.train.optimizer import Optimizer

T = TypeVar('T')
#: What a step returns. In training the loss comes first.
Results = tuple[UserValue, ...]
#: Takes the model to call and an example.
Step = Callable[[UserModel, Example], Results]
#: The examples of one update, each with its index in the epoch.
Window = Iterable[tuple[int, Example]]
_END = object()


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

    #: Whether a rank can leave an evaluation without the others.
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

    def mean(self, weight: float | torch.Tensor) -> float | torch.Tensor:
        """Return the ranks' mean `weight`, or 1 where that is 0."""
        if isinstance(weight, torch.Tensor):
            return weight + (weight == 0)
        return weight or 1.0

    def reduce_gradients(self) -> None:
        """Average what the wrapper has not."""

    def share_buffers(self) -> None:
        """Give all ranks the buffers of rank 0."""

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
    by_type: dict[tuple[torch.dtype, torch.device], list[torch.Tensor]] = {}
    for tensor in tensors:
        by_type.setdefault((tensor.dtype, tensor.device), []).append(tensor.data)
    for group in by_type.values():
        joined = torch.cat([tensor.reshape(-1) for tensor in group])
        torch.distributed.broadcast(joined, 0)
        for tensor, part in zip(group, joined.split([t.numel() for t in group]), strict=True):
            tensor.copy_(part.view_as(tensor))


class _Distributed(Single):
    def __init__(
        self, model: UserModel, compile: bool | Mapping[str, UserValue], accumulates: bool
    ) -> None:
        super().__init__(model, compile, accumulates)
        self._buffers = [
            (module, name)
            for module in model.modules()
            for name in _torch.persistent_buffer_names(module)
        ]

    def mark_last(self, window: Window) -> Iterable[tuple[int, Example, bool]]:
        examples = list(window)
        return [(index, example, index == examples[-1][0]) for index, example in examples]

    def mean(self, weight: float | torch.Tensor) -> float:
        if isinstance(weight, torch.Tensor):
            weight = weight.item()
        weights = _ranks.columns(weight)[0]
        return sum(weights) / len(weights) or 1.0

    def share_buffers(self) -> None:
        # Not caches, whose size may differ between ranks, nor expanded constants.
        buffers = [_torch.own_buffers(module)[name] for module, name in self._buffers]
        _broadcast(x for x in buffers if x is not None and (0 not in x.stride() or x.numel() < 2))


class Replicated(_Distributed):
    """Each rank holds the whole model."""

    def __init__(
        self, model: UserModel, compile: bool | Mapping[str, UserValue], accumulates: bool
    ) -> None:
        super().__init__(model, compile, accumulates)
        self._parameters = list(model.parameters())
        self._trainable: list[bool] = []
        self._wrapper: Untyped = None
        self._warned = False
        self.share_buffers()
        self._wrap()

    def _wrap(self) -> None:
        """DDP exchanges what was trainable when it was built, so unfreezing needs a new one."""
        trainable = [parameter.requires_grad for parameter in self._parameters]
        if trainable == self._trainable:
            return
        self.release()
        ddp: Untyped = torch.nn.parallel.DistributedDataParallel
        names = inspect.signature(ddp).parameters
        buffers = 'forward_sync_buffers' if 'forward_sync_buffers' in names else 'broadcast_buffers'
        whole = _WholeStep(self._model)
        # `share_buffers` sees to the buffers. DDP has no public way to leave them alone.
        ignore = ddp._set_params_and_buffers_to_ignore_for_model  # noqa: SLF001
        ignore(whole, list(dict(whole.named_buffers())))
        # Looking for unused parameters also keeps the buckets, and so the rounding, fixed.
        options = {'find_unused_parameters': True, 'gradient_as_bucket_view': True, buffers: False}
        self._wrapper, self._trainable = ddp(whole, **options), trainable

    def training(self, step: Step) -> Callable[[Example, bool], Results]:
        inner = super().training(step)

        def forward(example: Example, is_last: bool) -> Results:
            self._wrap()
            with contextlib.nullcontext() if is_last else self._wrapper.no_sync():
                return _through(self._wrapper, lambda: inner(example, is_last))

        return forward

    def check_agreement(self) -> None:
        checksum = _tensors.total_norm([p.detach() for p in self._parameters]).item()
        values = _ranks.columns(checksum)[0]
        if max(values) - min(values) > 1e-6 * max(values) and not self._warned:
            self._warned = True
            warnings.warn(
                "The ranks' weights have drifted apart, and rank 0's are saved. Look for a "
                'second backward pass, or a hook that changes weights or gradients per rank.',
                stacklevel=2,
            )

    def release(self) -> None:
        if self._wrapper is not None:
            self._wrapper._remove_autograd_hooks()  # noqa: SLF001 (DDP has no public undo)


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
            self._root.set_requires_gradient_sync(is_last)
            return _through(self._root, lambda: inner(example, is_last))

        return forward

    def evaluation(self, step: Callable[[Example], Results]) -> Callable[[Example], Results]:
        def forward(example: Example) -> Results:
            result = _through(self._root, lambda: (None, *step(example)))[1:]
            self._root.reshard()  # no backward pass follows that would
            return result

        return forward

    def in_step(
        self, dataset: Dataset, is_cut: Callable[[], bool]
    ) -> Iterator[tuple[Example, bool]]:
        """Every forward pass needs all ranks, so one that has run out repeats an example."""
        examples, spare = iter(dataset), _END
        while True:
            example = next(examples, _END)
            spare = spare if example is _END else example
            busy, lacking, stop = _ranks.columns(example is not _END, spare is _END, is_cut())
            if not any(busy) or any(stop):
                return
            if any(lacking):
                donor = busy.index(1)
                gift = _ranks.gather(example if _ranks.rank() == donor else None)[donor]
                spare = gift if spare is _END else spare
            yield spare, example is not _END

    def reduce_gradients(self) -> None:
        self._sharding.finish_gradients()

    def release(self) -> None:
        self._sharding.undo()
