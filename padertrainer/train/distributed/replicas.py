"""Ranks that each hold the whole model, which may call collectives of its own."""

from collections.abc import Callable, Iterator

from padertrainer import _ranks
from padertrainer._ranks import connection
from padertrainer._types import Device, Example, Results, UserModel
from padertrainer.train.distributed import lockstep
from padertrainer.train.distributed.ranks import Compute, Step
from padertrainer.train.distributed.strategy import Distributed


class Replicas(Distributed):
    """The strategy for an evaluation. `DDP` adds what training needs.

    Each rank goes at its own pace, until the model is seen to call a collective.
    """

    #: The collectives among all ranks in the last evaluation step, or None before the first.
    _in_last_step: int | None = None

    def evaluation_step(self, step: Step) -> Step:
        def counting(model: UserModel, example: Example, device: Device) -> Results:
            before = connection.foreign_collectives(among_all=True)
            try:
                return step(model, example, device)
            finally:
                self._in_last_step = connection.foreign_collectives(among_all=True) - before
                self.needs_lockstep |= self._in_last_step > 0

        return counting

    def evaluation_examples(
        self,
        examples: Iterator[Example],
        step: Compute,
        is_interrupted: Callable[[], bool],
        on_all_ranks: bool,
    ) -> Iterator[Example]:
        self._in_last_step = None
        # A rank without any batch cannot see the collectives, and must know of them beforehand.
        if not (on_all_ranks and _ranks.anyone(self.needs_lockstep)):
            for example in examples:
                yield example
                del example
                if self._in_last_step:
                    break
            else:
                return
        self.needs_lockstep = True
        for example, is_padding, _ in lockstep.padded(examples, is_interrupted, repeats_own=False):
            if not is_padding:
                yield example
            elif self._in_last_step != 0:
                self._pad(step, example)

    def _pad(self, step: Compute, example: Example) -> None:
        expected = self._in_last_step
        goal = connection.foreign_collectives(among_all=True) + (expected or 0)

        def needs_review() -> bool:
            return connection.foreign_collectives(among_all=True) < goal

        with lockstep.leaving_before_review(self._model, needs_review):
            step(example)
        self._in_last_step = expected
