"""What the trainer is doing at the moment."""

import dataclasses
from collections.abc import Callable

from padertrainer.summary.readback import Readback
from padertrainer.train.compute.parallel import Single
from padertrainer.train.engine.events import Events
from padertrainer.train.hooks.roles import Collector


def never() -> bool:
    return False


@dataclasses.dataclass
class Scope:
    """Training, an evaluation within it and a step of that each have one; they nest like calls.

    The trainer's `stage` and `example_index`, and where `log` goes, follow from the innermost.
    """

    events: Events
    stage: str | None = None
    parallel: Single = dataclasses.field(default_factory=Single)
    readback: Readback = dataclasses.field(default_factory=Readback)
    #: In an evaluation, it gets the reviews and what is logged.
    collector: Collector | None = None
    #: Whether the model is in eval mode, with the random state set aside.
    is_evaluating: bool = False
    #: Whether the model already has the weights to evaluate: averaged ones, or a checkpoint's.
    has_chosen_weights: bool = False
    #: Whether a signal has arrived that ends this evaluation early.
    is_cut: Callable[[], bool] = never
    #: Whether an example is done again, so that what it logs has been counted.
    is_repeating: bool = False
    example_index: int | None = None
