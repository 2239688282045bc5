"""What hooks do for a run, besides answering its events."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, NamedTuple, Protocol

from padertrainer._types import Review, Summary, UserHook, UserTrigger
from padertrainer.checkpoint.ranking import Ranker
from padertrainer.data.position.validation_data import HasData

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer


class Collector(Protocol):
    """Collects reviews, as a SummaryHook does."""

    summary: Summary
    create_snapshot: bool

    def update_summary(self, review: Review) -> None: ...

    def finalize_summary(self, trainer: Trainer) -> None: ...

    def dump_summary(self, trainer: Trainer) -> None: ...

    def reset_summary(self) -> None: ...


class Measurer(Collector, HasData, Protocol):
    """Collects the reviews of the dataset in its `iterator`."""


class Validator(Ranker, HasData, Protocol):
    """Ranks checkpoints by a score on the dataset in its `iterator`."""


class Schedule(NamedTuple):
    """Something that sets a value in the course of a run."""

    name: str
    #: Returns a key for each value that it sets: the id of a parameter group, or a text.
    targets: Callable[[Trainer], set[int | str]]
    #: Whether it sets the value from a base of its own, and not from the present value.
    overwrites: bool


@dataclasses.dataclass(kw_only=True)
class Roles:
    """Hooks add themselves here in `register_roles`. It is all that the trainer knows of them."""

    #: They get what `trainer.log` is given in training, and have SummaryHook's methods.
    summaries: list[Collector] = dataclasses.field(default_factory=list)
    #: They have `iterator`, `metric`, `max_checkpoints` and `ckpt_ranking`, as ValidationHook does.
    #: The trainer links and keeps their files, and saves their data's state. The first one says
    #: what 'best' means.
    validations: list[Validator] = dataclasses.field(default_factory=list)
    #: Each is called with the name of the file about to be saved, and returns files to keep.
    kept_files: list[Callable[[str], Iterable[str]]] = dataclasses.field(default_factory=list)
    #: The run prepares for a save whenever one of them is about to fire. An unforeseen save is
    #: exact too, but stores the next example.
    save_triggers: list[UserTrigger] = dataclasses.field(default_factory=list)
    #: The same, for triggers that end the run. A resumed run asks them again.
    stop_triggers: list[UserTrigger] = dataclasses.field(default_factory=list)
    #: Whether the final state is saved.
    saves_at_end: bool = False
    #: Whether a hook shows a progress bar, so that `train` adds none.
    shows_progress: bool = False
    #: More than one is an error.
    hooks_that_back_off: int = 0
    #: Hooks whose `post_step` and `on_evaluation_batch_end` accept a review with tensors for
    #: floats. If all do, a GPU's values are read late, and the host need not wait for them.
    accept_tensors: list[UserHook] = dataclasses.field(default_factory=list)
    #: Each returns a context in which the model has the weights to evaluate.
    evaluation_weights: list[Callable[[Trainer], AbstractContextManager[None]]] = dataclasses.field(
        default_factory=list
    )
    #: The entry of a checkpoint that holds these weights.
    evaluation_entry: str = 'model'
    #: Scalars that the first validation must give. `test_run` checks that it does.
    needed_metrics: list[str] = dataclasses.field(default_factory=list)
    #: Called with the hook and its scores after a validation that fires no `on_evaluation_end`.
    score_listeners: list[Callable[[Trainer, UserHook, Mapping[str, float]], None]] = (
        dataclasses.field(default_factory=list)
    )
    #: Called when the run ends between two validations. If it is extended later, the state of all
    #: hooks is as before that call.
    final_validations: list[Callable[[Trainer], None]] = dataclasses.field(default_factory=list)
    #: Each has `name`, `targets(trainer)` and `overwrites`. Two rivals draw a warning.
    schedules: list[Schedule] = dataclasses.field(default_factory=list)
    #: Called with the iteration and the name of a value that is not finite, before the run would
    #: fail. One that has asked for a rollback returns True, and the run goes on until that.
    rescuers: list[Callable[[Trainer, int, str], bool]] = dataclasses.field(default_factory=list)
    #: Called for each example that a resume loads only to find its position.
    replay_listeners: list[Callable[[], None]] = dataclasses.field(default_factory=list)
    #: Hooks that ask for a stop, a save or a rollback only in a round in which the ranks talk
    #: anyway, and leave the buffers alone. Any other costs ranks a collective in each update.
    alike_on_all_ranks: list[UserHook] = dataclasses.field(default_factory=list)
    #: Called when the hook is registered, to warn if it does not fit the trainer.
    checks: list[Callable[[Trainer], None]] = dataclasses.field(default_factory=list)
    #: Called when a trainer that has run before starts again from iteration 0.
    restarts: list[Callable[[], None]] = dataclasses.field(default_factory=list)
