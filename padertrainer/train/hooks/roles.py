"""What hooks tell the trainer about themselves, besides listening to events."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, NamedTuple, Protocol

from padertrainer._types import Checkpoint, Review, Summary, UserHook, UserTrigger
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
    """Describes a hook or scheduler that changes a value, such as a learning rate, over time."""

    name: str
    #: Returns a key for each value that the schedule sets: the id of a parameter group, or a
    #: string.
    targets: Callable[[Trainer], set[int | str]]
    #: True if the schedule computes the value from an initial value that it stores. False if it
    #: scales the present value, and so keeps the changes of other schedules.
    overwrites: bool


@dataclasses.dataclass(kw_only=True)
class Roles:
    """What hooks do besides listening to events. Each hook fills it in `register_roles`.

    The trainer looks here, and not at a hook's class, to find out which hook validates, saves or
    stops. So a hook of your own can take any of these roles.
    """

    #: Hooks that receive what `trainer.log` is given in training. They need SummaryHook's methods.
    summaries: list[Collector] = dataclasses.field(default_factory=list)
    #: Hooks that rank checkpoints. Like ValidationHook, they need `iterator`, `metric`,
    #: `max_checkpoints` and `ckpt_ranking`. The trainer keeps their ranked files, links the best,
    #: and saves the state of their data. The first of them defines the checkpoint 'best'.
    validations: list[Validator] = dataclasses.field(default_factory=list)
    #: Functions that are called before each save with the new file's name, and return the names of
    #: the files that must not be deleted.
    kept_files: list[Callable[[str], Iterable[str]]] = dataclasses.field(default_factory=list)
    #: Triggers on which a hook saves. The run prepares for a save when one is about to fire. A save
    #: at another time resumes exactly too, but the checkpoint then contains the next example.
    save_triggers: list[UserTrigger] = dataclasses.field(default_factory=list)
    #: Triggers that end the run. The run prepares for a save as with `save_triggers`. A resumed run
    #: asks them again, so a finished run stays finished unless its limit was raised.
    stop_triggers: list[UserTrigger] = dataclasses.field(default_factory=list)
    #: Whether a checkpoint is saved when the run ends.
    saves_at_end: bool = False
    #: Whether a hook shows a progress bar, so that `train` adds none.
    shows_progress: bool = False
    #: The number of hooks that may back off. More than one is an error.
    hooks_that_back_off: int = 0
    #: Hooks whose `post_step` and `on_evaluation_batch_end` accept a review with tensors in place
    #: of floats. If all hooks do, values are read from a GPU asynchronously, which is faster.
    accept_tensors: list[UserHook] = dataclasses.field(default_factory=list)
    #: Functions that return a context manager within which the model has the weights to evaluate,
    #: such as averaged ones.
    evaluation_weights: list[Callable[[Trainer], AbstractContextManager[None]]] = dataclasses.field(
        default_factory=list
    )
    #: The key under which a checkpoint has the weights to evaluate.
    evaluation_entry: str = 'model'
    #: Scalars that the first validation hook must produce. `test_run` checks that it does.
    needed_metrics: list[str] = dataclasses.field(default_factory=list)
    #: Functions that are called with the trainer, the hook and its scores after a validation that
    #: fires no `on_evaluation_end`, as those of padertorch's hooks do not.
    score_listeners: list[Callable[[Trainer, UserHook, Mapping[str, float]], None]] = (
        dataclasses.field(default_factory=list)
    )
    #: Functions that validate the final weights when the run ends between two validations. If the
    #: run is extended later, the hooks get back the state that they had before this call.
    final_validations: list[Callable[[Trainer], None]] = dataclasses.field(default_factory=list)
    #: The schedules. If two set the same value and one `overwrites` it, `train` warns.
    schedules: list[Schedule] = dataclasses.field(default_factory=list)
    #: Functions that are called when a value is not finite and the run would fail, with the
    #: trainer, the iteration and the value's name. One that requests a rollback returns True, and
    #: the run then rolls back instead of failing.
    rescuers: list[Callable[[Trainer, int, str], bool]] = dataclasses.field(default_factory=list)
    #: Functions that are called for each example that a resume loads and discards, in order to get
    #: back to where the run stopped.
    replay_listeners: list[Callable[[], None]] = dataclasses.field(default_factory=list)
    #: Hooks that leave the buffers alone, and request a stop, save or rollback only in a `pre_step`
    #: in which the ranks communicate anyway, as they do for a summary or validation. For any other
    #: user's hook, the ranks need an extra collective in each update.
    alike_on_all_ranks: list[UserHook] = dataclasses.field(default_factory=list)
    #: Functions that are called when the hook is registered, to warn if it does not fit the
    #: trainer.
    checks: list[Callable[[Trainer], None]] = dataclasses.field(default_factory=list)
    #: Functions that are called when a trainer that has run before starts again at iteration 0.
    restarts: list[Callable[[], None]] = dataclasses.field(default_factory=list)


#: A branch gives a built-in schedule a dict with only this key, in place of a state to load.
IN_PARENT = '__parent__'


def state_in_parent(state: object) -> Checkpoint | None:
    """Return what a schedule may take over from a branch's parent, and None at other loads."""
    return state.get(IN_PARENT) if isinstance(state, dict) else None
