"""Refusing uses of parameters that FSDP would compute wrongly, or fail on in obscure words."""

import contextlib
import re
from collections.abc import Iterator, Mapping

import torch
from torch import nn

from padertrainer import _tensors, _torch

_SHARDED = re.compile('mixed torch.Tensor and DTensor')
_FREED = re.compile('out of bounds for storage of size 0|its data is not allocated yet')


def refuse_sparse_gradients(root: nn.Module) -> None:
    for name, module in root.named_modules():
        is_table = isinstance(module, (nn.Embedding, nn.EmbeddingBag))
        if is_table and module.sparse and module.weight.requires_grad:
            raise ValueError(
                f"{name.removeprefix('model.')} has sparse=True, but parallel='fsdp' takes only "
                "dense gradients. Pass sparse=False, or parallel='ddp'."
            )


@contextlib.contextmanager
def explaining_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if _SHARDED.search(str(error)):
            raise RuntimeError(
                f"{error}\nWith parallel='fsdp', a block's parameters are whole only while the "
                'block is called. Call block(x) and not block.forward(x), and use its parameters '
                'nowhere else. For an L2 penalty, give the optimizer weight_decay.'
            ) from error
        if _FREED.search(str(error)):
            raise RuntimeError(
                f"{error}\nWith parallel='fsdp', the backward pass gathers a block when it reaches "
                "the block's output. So return all that the loss needs, as tensors in tuples, "
                'lists, dicts or dataclasses, and do not change that output in place.'
            ) from error
        raise


class LostWrites:
    """Refuses a `forward` that changes a gathered parameter, as FSDP discards that copy.

    The values are compared after the first call in training, which finds writes through `.data`
    too. Later they are compared only if torch has counted a write, so that a GPU need not wait.
    """

    def __init__(self, module: nn.Module, prefix: str, shards: Mapping[str, torch.Tensor]) -> None:
        self._prefix, self._shards, self._is_first = prefix, shards, True
        self._gathered: list[tuple[str, torch.Tensor, int]] = []
        module.register_forward_pre_hook(torch.compiler.disable(self._before))
        module.register_forward_hook(torch.compiler.disable(self._after), prepend=True)

    def _before(self, module: nn.Module, inputs: object) -> None:
        trains = module.training and torch.is_grad_enabled()
        self._gathered = [
            (name, parameter, _torch.version(parameter))
            for name, parameter in module.named_parameters(self._prefix)
            if trains and parameter.ndim and not _tensors.is_sharded(parameter)
        ]

    def _after(self, module: nn.Module, inputs: object, output: object) -> None:
        for name, parameter, version in self._gathered:
            if self._is_first or _torch.version(parameter) != version:
                now = _tensors.own_rows(parameter.detach())
                before = _tensors.local(self._shards[name]).to(now.dtype)
                if not torch.equal(*(x.flatten().view(torch.uint8) for x in (now, before))):
                    raise RuntimeError(
                        f'The model changes its parameter {name.removeprefix("model.")} in forward '
                        "or review, as an Embedding with max_norm does. With parallel='fsdp' that "
                        "change would be lost. Make the tensor a buffer, change it in a hook's "
                        "post_optimize, or pass parallel='ddp'."
                    )
        self._is_first &= not self._gathered
