"""Updates of a model with `split_example`, which go on in parts when memory runs out."""

from padertrainer import _random
from padertrainer._types import Example
from padertrainer.train.compute.parallel import Window
from padertrainer.train.engine.update import Update
from padertrainer.train.faults import memory
from padertrainer.train.faults.buffers import BufferCopy


class SplittingUpdate(Update):
    """A failed backward pass leaves half a gradient, so the whole update is done again."""

    def _accumulate(self, window: Window) -> bool:
        self._buffers = BufferCopy(self._steps.model)
        self._done: list[memory.Part] = []
        try:
            return super()._accumulate(window)
        finally:
            del self._buffers, self._done

    def _learn_from(self, example: Example, is_last: bool) -> None:
        waiting, was_split = [memory.Part(example)], False
        while waiting:
            part, random = waiting.pop(0), _random.get_state()
            error = self._attempt(part, is_last and not waiting)
            if error is None:
                self._done.append(part)
                continue
            parts = memory.split(self._steps.model, part)
            if not parts:
                return self._give_up(error, part.example, has_split=True)
            _random.set_state(random)  # it must not matter how far the attempt had got
            self._buffers.restore()
            self._steps.model.zero_grad()
            self.weights.reset()
            waiting, self._done = [*self._done, *parts, *waiting], []
            self.weights.tally.split += not was_split
            was_split = True
