"""The validations that hooks make during a run, and the state of their data."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from padertrainer._types import Checkpoint, UserHook
from padertrainer.data import loader_context
from padertrainer.data.position.validation_data import HasData, ValidationData
from padertrainer.train.hooks import Phase, kinds
from padertrainer.train.listeners import by_uid
from padertrainer.train.signals.handlers import Interrupted
from padertrainer.train.trigger import repeating

if TYPE_CHECKING:
    from padertrainer.train.run import Run


class Validations:
    def __init__(self, run: Run) -> None:
        self._trainer, self._run, self._evaluator = run.trainer, run, run.internals.evaluator
        self._hooks = by_uid(kinds.validation_hooks(run.events.hooks))
        self._data: dict[int, ValidationData] = {}

    def _data_of(self, hook: HasData) -> ValidationData:
        return self._data.setdefault(id(hook), ValidationData(hook))

    def state_dict(self) -> Checkpoint:
        return {uid: self._data_of(hook).state_dict() for uid, hook in self._hooks.items()}

    def load_state_dict(self, state: Checkpoint) -> None:
        for uid, hook in self._hooks.items():
            try:
                with loader_context.evaluating():
                    self._data_of(hook).load_state_dict(state.get(uid, {}))
            except Exception as error:  # it reads some examples, to check the data
                self._run.requests.absorb(error)

    @contextlib.contextmanager
    def data_preserved(self) -> Iterator[None]:
        """After the block, all validation data is in the state that it had before."""
        with contextlib.ExitStack() as stack:
            for hook in self._hooks.values():
                stack.enter_context(self._data_of(hook).rewound())
            yield

    def measure(self, hook: UserHook, name: str | None) -> dict[str, float]:
        """Validate for `hook`.

        In `pre_step`, a signal or a StopTraining from the model or the data raises Interrupted. A
        resume then repeats the validation.
        """
        run, trainer, data = self._run, self._trainer, self._data_of(hook)
        run.wait_for_background()
        may_leave = run.phase is Phase.BOUNDARY and hook in trainer.hooks
        is_interrupted = (lambda: bool(run.signals.received)) if may_leave else None
        write = partial(hook.dump_summary, trainer)
        token = repeating.set(False)  # triggers within a validation have not been asked before
        try:
            with data.rewound(after=Interrupted):
                try:
                    return self._evaluator.measure(hook, data.dataset, name, write, is_interrupted)
                except Exception as error:
                    if not may_leave:
                        raise
                    run.absorb_stop(error)
                    raise Interrupted from None
        finally:
            repeating.reset(token)

    def close(self) -> None:
        """Let the loaders' workers go now, and not when the garbage collector finds the run."""
        self._data.clear()
