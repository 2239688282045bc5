"""The order of checkpoints by a score, and the links and files that follow from it."""

import math
from collections.abc import Collection, Iterable
from typing import Protocol

from padertrainer.checkpoint.retention import best_link


class Ranker(Protocol):
    """An object that ranks checkpoints, usually a validation hook. It may also have a `name`."""

    metric: str
    max_checkpoints: int | None
    #: `(file name, score)`, best first.
    ckpt_ranking: list[tuple[str, float]]


def cost(score: float, maximize: bool) -> tuple[bool, float]:
    """Return a key to sort scores by: lower is better, and NaN is worst."""
    return (True, 0.0) if math.isnan(score) else (False, -score if maximize else score)


def link_of(ranker: Ranker) -> str:
    return best_link(ranker.metric, getattr(ranker, 'name', None))


def best_of(ranker: Ranker) -> str | None:
    return ranker.ckpt_ranking[0][0] if ranker.ckpt_ranking else None


def links(rankers: Iterable[Ranker]) -> dict[str, str | None]:
    return {link_of(ranker): best_of(ranker) for ranker in rankers}


def trim(ranker: Ranker, current: str) -> None:
    """Cut the ranking to `max_checkpoints` entries, but keep the entry of the `current` file."""
    entries, size = ranker.ckpt_ranking, ranker.max_checkpoints
    if size is not None:
        entries[size:] = [entry for entry in entries[size:] if entry[0] == current]


def keep_only(ranker: Ranker, names: Collection[str]) -> None:
    ranker.ckpt_ranking[:] = [entry for entry in ranker.ckpt_ranking if entry[0] in names]
