"""Copying a state, so that it can be written while training goes on."""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch


def _form(tensor: torch.Tensor) -> Any:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.is_cuda


def _buffer_like(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_cuda:
        with contextlib.suppress(RuntimeError):  # Pinned memory can run out.
            return torch.empty_like(tensor, device='cpu', pin_memory=True)
    return torch.empty_like(tensor, device='cpu')


class Snapshots:
    """Copies tensors to the host, into the buffers of the previous snapshot.

    Reused memory makes the copy several times faster than new memory does. From a GPU, the
    copies hold their values only after `finish`.
    """

    def __init__(self) -> None:
        self._spare: dict[Any, list[torch.Tensor]] = {}
        self._copies: dict[Any, torch.Tensor] = {}
        self._originals: list[torch.Tensor] = []

    def copy(self, tensor: torch.Tensor, original: torch.Tensor) -> torch.Tensor:
        """Return a copy of `tensor` on the host.

        `original` is `tensor` itself, or this rank's shard if `tensor` was gathered. Only
        `original` is kept alive until `finish`, so that the gathered tensor can be freed.
        """
        if tensor.layout != torch.strided or tensor.is_quantized:
            return tensor.to('cpu', copy=True)
        form = _form(tensor)
        # Tied weights have the same identity, and so share one copy.
        identity = (tensor.device, original.data_ptr(), form)
        if identity not in self._copies:
            spare = self._spare.get(form)
            buffer = spare.pop() if spare else _buffer_like(tensor)
            self._copies[identity] = buffer.copy_(tensor, non_blocking=tensor.is_cuda)
            # Keep the original alive, or another tensor could get its address and so its identity.
            self._originals.append(original)
        return self._copies[identity]

    def reserve(self, models: Iterable[torch.Tensor]) -> None:
        """Prepare one more buffer like each of `models`, for the next snapshot."""
        for model in models:
            self._spare.setdefault(_form(model), []).append(_buffer_like(model).zero_())

    def finish(self) -> None:
        """End a snapshot. Its buffers are overwritten by the next one."""
        for device in {device for device, *_ in self._copies if device.type == 'cuda'}:
            torch.cuda.current_stream(device).synchronize()
        self._spare = {}
        for identity, buffer in self._copies.items():
            self._spare.setdefault(identity[-1], []).append(buffer)
        self._copies, self._originals = {}, []
