"""Recurrent layers under cuDNN."""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def prepared(model: torch.nn.Module, precision: str) -> Iterator[None]:
    yield
