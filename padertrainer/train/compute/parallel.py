"""How a step reaches the model in one process, and what the modes for several ranks share."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import torch

from padertrainer import _ranks, _torch
from padertrainer._checks import one_of
from padertrainer._types import Dataset, Example, UserModel, UserValue

#: What a step returns. In training the loss comes first.
Results = tuple[UserValue, ...]
#: Takes the model to call and an example.
Step = Callable[[UserModel, Example], Results]
#: The examples of one update, each with its index in the epoch.
Window = Iterable[tuple[int, Example]]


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


def broadcast(tensors: Iterable[torch.Tensor]) -> None:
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


def is_shareable(tensor: torch.Tensor | None) -> bool:
    """An expanded constant cannot be written to."""
    if tensor is None or not tensor.numel():
        return False
    return 0 not in tensor.stride() or tensor.numel() == 1


class Distributed(Single):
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
        return [buffer for buffer in buffers if buffer is not None and is_shareable(buffer)]

    def share_buffers(self, may_have_changed: bool = True) -> None:
        broadcast(self._buffers())
