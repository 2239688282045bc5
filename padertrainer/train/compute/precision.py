"""Autocast, and the loss scale that keeps fp16 gradients from vanishing."""

import contextlib
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from padertrainer._types import Checkpoint, Device
from padertrainer.train.compute import float32_operators

P = ParamSpec('P')
T = TypeVar('T')
DTYPES = {'fp32': None, 'bf16': torch.bfloat16, 'fp16': torch.float16}
_FIRST_SCALE = 2.0**16
_GROWTH_INTERVAL = 2000


class Precision:
    """The trainer's `precision`: its autocast, and for fp16 the loss scale.

    The scale is a Python number, so one scale serves any number of optimizers.
    """

    def __init__(self, name: str) -> None:
        self.name, self.dtype = name, DTYPES[name]
        self.scales = name == 'fp16'
        self.scale = _FIRST_SCALE if self.scales else 1.0
        self._good_updates = 0

    def autocast(
        self, device: Device, cache: bool = True
    ) -> contextlib.AbstractContextManager[object]:
        if self.dtype is None:
            return contextlib.nullcontext()
        if (kind := _kind(device)) == 'cuda':
            float32_operators.register()
        return torch.autocast(kind, self.dtype, cache_enabled=cache)

    def wrap(self, function: Callable[P, T], device: Device) -> Callable[P, T]:
        """Return `function` under autocast. Cast weights are cached for one call at most."""

        def with_autocast(*args: P.args, **kwargs: P.kwargs) -> T:
            with self.autocast(device):
                return function(*args, **kwargs)

        return function if self.dtype is None else with_autocast

    def suspended(self, device: Device) -> contextlib.AbstractContextManager[object]:
        if self.dtype is None:
            return contextlib.nullcontext()
        return torch.autocast(_kind(device), enabled=False)

    def adapt(self, overflow: bool) -> None:
        """Called after each update. Halve the scale on overflow; double it after many without."""
        self._good_updates = 0 if overflow else self._good_updates + 1
        if overflow:
            self.scale /= 2
        elif self._good_updates == _GROWTH_INTERVAL:
            self.scale, self._good_updates = min(2 * self.scale, 2.0**32), 0

    def state_dict(self) -> Checkpoint:
        return {'scale': self.scale, 'good_updates': self._good_updates}

    def load_state_dict(self, state: Checkpoint) -> None:
        self.scale, self._good_updates = state['scale'], state['good_updates']


def _kind(device: Device) -> str:
    return 'cpu' if device is None else torch.device(device).type
