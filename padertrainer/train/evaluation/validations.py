"""The validations that hooks make during a run, and the state of their data."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from padertrainer import _ranks
from padertrainer._types import Checkpoint, UserHook
from padertrainer.checkpoint.ranking import best_of, link_of
from padertrainer.data import loader_context
from padertrainer.data.fingerprint import differ, fingerprint
from padertrainer.data.position.validation_data import HasData, ValidationData
from padertrainer.train.faults.stopping import is_stop
from padertrainer.train.hooks import Phase, ValidationHook, kinds
from padertrainer.train.listeners import by_uid
from padertrainer.train.signals.handlers import Interrupted
from padertrainer.train.trigger import repeating

if TYPE_CHECKING:
    from padertrainer.train.run import Run


class _Leave:
    """Says when to leave a validation, so that the run is saved and a resume repeats it."""

    def __init__(self, run: Run) -> None:
        self._run = run

    def is_due(self) -> bool:
        return bool(self._run.signals.received) or self._run.requests.error is not None

    def takes(self, error: Exception) -> bool:
        """After a signal, the error may be that of a worker which the signal has ended."""
        run = self._run
        has_unsaved = run.trainer.iteration > 0 and not run.checkpoints.is_saved
        if not self.is_due() and has_unsaved and not is_stop(error):
            run.requests.fail(error)
        return self.is_due()


class Validations:
    def __init__(self, run: Run) -> None:
        self._trainer, self._run, self._evaluator = run.trainer, run, run.internals.evaluator
        self._hooks = by_uid(kinds.validation_hooks(run.events.hooks))
        self._data: dict[int, ValidationData] = {}
        #: The uids of the stored rankings whose scores gave each batch the same weight.
        self._unweighted = {uid for uid, hook in self._hooks.items() if hook.ckpt_ranking}

    def _data_of(self, hook: HasData) -> ValidationData:
        return self._data.setdefault(id(hook), ValidationData(hook, self._run.data.divides))

    def fingerprints(self) -> Checkpoint:
        with loader_context.evaluating(0):
            sources = {uid: self._data_of(hook).whole for uid, hook in self._hooks.items()}
            first, *others = _ranks.gather({uid: fingerprint(x) for uid, x in sources.items()})
        for uid, own in first.items():
            if own is not None:  # a part that the script has cut changes with the number of ranks
                own['is_a_part'] = any(differ(own, other[uid]) for other in others)
        return first

    def state_dict(self) -> Checkpoint:
        return {
            uid: {**self._data_of(hook).state_dict(), 'is_unweighted': uid in self._unweighted}
            for uid, hook in self._hooks.items()
        }

    def load_state_dict(self, state: Checkpoint) -> None:
        self._unweighted = {uid for uid, own in state.items() if own.get('is_unweighted')}
        for uid, hook in self._hooks.items():
            try:
                with loader_context.evaluating(self._run.state.evaluation_seed):
                    self._data_of(hook).load_state_dict(state.get(uid, {}))
            except Exception as error:  # it reads some batches, to check the data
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
        write = partial(hook.dump_summary, trainer)
        token = repeating.set(False)  # triggers within a validation have not been asked before
        try:
            with data.rewound(after=Interrupted):
                try:
                    leave = _Leave(run) if may_leave else None
                    result = self._evaluator.measure(
                        hook, data.dataset, name, write, data.is_stream, leave
                    )
                except Exception as error:
                    if not may_leave:
                        raise
                    run.absorb_stop(error)
                    raise Interrupted from None
        finally:
            repeating.reset(token)
        self._drop_unweighted_scores(hook)
        return result

    def _drop_unweighted_scores(self, hook: UserHook) -> None:
        uid = next((uid for uid in self._unweighted if self._hooks.get(uid) is hook), None)
        if uid is not None and isinstance(hook, ValidationHook):
            if len(set().union(*_ranks.gather(self._evaluator.batch_sizes))) > 1:
                self._run.checkpoints.writer.keep_former_best(link_of(hook), best_of(hook))
                hook.forget_scores()
            if not hook.is_provisional:  # else the ranking may be taken back
                self._unweighted.remove(uid)

    def close(self) -> None:
        """Let the loaders' workers go now, and not when the garbage collector finds the run."""
        self._data.clear()
