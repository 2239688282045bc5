"""How a step reaches the model: directly, compiled, through DDP or through FSDP2.

The loss is computed in `review`, so wrapping the model alone would miss a parameter that
only `review` uses. The wrappers hold a module whose forward is the whole step.
"""

import contextlib
import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from padertrainer import _ranks, _tensors
from padertrainer._checks import one_of
from padertrainer.train.engine.measuring import assigned
from padertrainer.train.optimizer import by_name

_Step = Callable[[Any, Any, Any], Any]  # (model, example, device)
_END: Any = object()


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
    """One process. The other modes override what differs."""

    #: Whether a rank can leave an evaluation without the others.
    may_leave_alone = True

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._uses_graphs = False

    def _training_model(self) -> Any:
        trainer, options = self._trainer, self._trainer.compile
        if options is False:
            return trainer.model
        options = {} if options is True else options
        self._uses_graphs = options.get('mode') in ('reduce-overhead', 'max-autotune')
        return torch.compile(trainer.model, **options)

    def training(self, step: _Step) -> Callable[[Any, bool], Any]:
        """Return the function of an example, and of whether it is its window's last."""
        model, device = self._training_model(), self._trainer.device

        def forward(example: Any, is_last: bool) -> Any:
            if self._uses_graphs:
                torch.compiler.cudagraph_mark_step_begin()
            return step(model, example, device)

        return forward

    def evaluation(self, step: _Step) -> Callable[[Any], Any]:
        return lambda example: step(self._trainer.model, example, self._trainer.device)

    def mark_last(self, window: Any) -> Iterable[tuple[int, Any, bool]]:
        return ((index, example, True) for index, example in window)

    def in_step(self, dataset: Any) -> Iterator[tuple[Any, bool]]:
        """Yield each example to evaluate, and whether it counts."""
        return ((example, True) for example in dataset)

    def after_backward(self) -> None:
        if self._uses_graphs and self._trainer.virtual_minibatch_size > 1:
            for parameter in self._trainer.model.parameters():
                if parameter.grad is not None:  # the next replay overwrites the graph's memory
                    parameter.grad = parameter.grad.clone()

    def mean(self, weight: Any) -> Any:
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

    def forward(self, run: Callable[[], Any]) -> Any:
        return run()


def _through(wrapper: Any, step: Callable[[], Any]) -> Any:
    """Run `step` inside `wrapper`, which gets to see only the loss, the first of its results."""
    rest = []

    def run() -> Any:
        first, *others = step()
        rest.extend(others)
        return first

    return (wrapper(run), *rest)


def _broadcast(tensors: Iterable[torch.Tensor]) -> None:
    by_type: dict[Any, list[torch.Tensor]] = {}
    for tensor in tensors:
        by_type.setdefault((tensor.dtype, tensor.device), []).append(tensor.data)
    for group in by_type.values():
        joined = torch.cat([tensor.reshape(-1) for tensor in group])
        torch.distributed.broadcast(joined, 0)
        for tensor, part in zip(group, joined.split([t.numel() for t in group]), strict=True):
            tensor.copy_(part.view_as(tensor))


class _Distributed(Single):
    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        self._buffers = [
            (module, name)
            for module in trainer.model.modules()
            for name in module._buffers
            if name not in module._non_persistent_buffers_set
        ]

    def mark_last(self, window: Any) -> Iterable[tuple[int, Any, bool]]:
        return [(index, example, index == window[-1][0]) for index, example in window]

    def mean(self, weight: Any) -> Any:
        if isinstance(weight, torch.Tensor):
            weight = weight.item()
        weights = _ranks.columns(weight)[0]
        return sum(weights) / len(weights) or 1.0

    def share_buffers(self) -> None:
        # Not caches, whose size may differ between ranks, nor expanded constants.
        buffers = [module._buffers[name] for module, name in self._buffers]
        _broadcast(x for x in buffers if x is not None and (0 not in x.stride() or x.numel() < 2))


class Replicated(_Distributed):
    """Each rank holds the whole model."""

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        self._parameters = list(trainer.model.parameters())
        self._trainable: list[bool] = []
        self._wrapper: Any = None
        self._warned = False
        self.share_buffers()
        self._wrap()

    def _wrap(self) -> None:
        """DDP exchanges what was trainable when it was built, so unfreezing needs a new one."""
        trainable = [parameter.requires_grad for parameter in self._parameters]
        if trainable == self._trainable:
            return
        self.release()
        ddp: Any = torch.nn.parallel.DistributedDataParallel
        names = inspect.signature(ddp).parameters
        buffers = 'forward_sync_buffers' if 'forward_sync_buffers' in names else 'broadcast_buffers'
        whole = _WholeStep(self._trainer.model)
        ddp._set_params_and_buffers_to_ignore_for_model(whole, list(dict(whole.named_buffers())))
        # Looking for unused parameters also keeps the buckets, and so the rounding, fixed.
        options = {'find_unused_parameters': True, 'gradient_as_bucket_view': True, buffers: False}
        self._wrapper, self._trainable = ddp(whole, **options), trainable

    def training(self, step: _Step) -> Callable[[Any, bool], Any]:
        inner = super().training(step)

        def forward(example: Any, is_last: bool) -> Any:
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
            self._wrapper._remove_autograd_hooks()


class Sharded(_Distributed):
    """Each rank holds a part of each parameter, and a block is gathered while it runs."""

    may_leave_alone = False

    def __init__(self, trainer: Any) -> None:
        from padertrainer.train.compute.sharding import Sharding

        super().__init__(trainer)
        self._root: Any = _WholeStep(trainer.model)
        self._sharding = Sharding(self._root, trainer.device, by_name(trainer.optimizer).values())
        self.share_buffers()

    def training(self, step: _Step) -> Callable[[Any, bool], Any]:
        inner = super().training(step)

        def forward(example: Any, is_last: bool) -> Any:
            self._root.set_requires_gradient_sync(is_last)
            return _through(self._root, lambda: inner(example, is_last))

        return forward

    def evaluation(self, step: _Step) -> Callable[[Any], Any]:
        inner = super().evaluation(step)

        def forward(example: Any) -> Any:
            result = _through(self._root, lambda: (None, *inner(example)))[1:]
            self._root.reshard()  # no backward pass follows that would
            return result

        return forward

    def in_step(self, dataset: Any) -> Iterator[tuple[Any, bool]]:
        """Every forward pass needs all ranks, so one that has run out repeats an example."""
        examples, spare, run = iter(dataset), _END, self._trainer._run
        while True:
            example = next(examples, _END)
            signalled = self._trainer._may_cut and run.signals.received
            spare = spare if example is _END else example
            busy, lacking, stop = _ranks.columns(example is not _END, spare is _END, signalled)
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


@contextlib.contextmanager
def placed(trainer: Any, device: torch.device, training: bool) -> Iterator[None]:
    """Put the model on `device` in the trainer's parallel mode, for the time of the block."""
    has_peers = _ranks.world_size() > 1
    if has_peers:
        _ranks.connect()
        if device.type == 'cuda':
            torch.cuda.set_device(device)
    if has_peers and trainer.parallel == 'fsdp':
        trainer.device = device  # the whole model may not fit there
        mode: Single = Sharded(trainer)
    else:
        trainer.to(device)
        trainer.device = device  # also under a `to` that does nothing
        mode = Replicated(trainer) if has_peers and training else Single(trainer)
    with assigned(trainer, _parallel=mode):
        try:
            yield
        except (KeyboardInterrupt, SystemExit):
            if trainer._run is not None and not trainer._run.failed:  # agreed by all ranks
                mode.release()
            raise
        mode.release()
