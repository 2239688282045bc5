"""Keeping the scores of `trainer.test` in the run's folder."""

from __future__ import annotations

from typing import TYPE_CHECKING

from padertrainer._types import PathLike

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer


def store(
    trainer: Trainer, checkpoint: PathLike | None, name: str | None, scores: dict[str, float]
) -> None:
    """Called on all ranks, once the model has its own weights back."""
