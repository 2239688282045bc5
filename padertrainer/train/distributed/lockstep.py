"""Keeping up with ranks whose model needs all of them in each forward and backward pass."""

import contextlib
from collections.abc import Callable, Iterator

import torch

from padertrainer import _ranks
from padertrainer._nested import leaves
from padertrainer._types import Example, Results, Review, Untyped, UserValue

END: Example = object()


def stand_in_for_loss(results: Results) -> UserValue:
    """Return a zero whose backward pass goes through the whole model, or 0 without any graph."""
    outputs = [x for _, x in leaves(results[2]) if torch.is_tensor(x) and x.requires_grad]
    return sum(x.reshape(-1)[:0].sum().abs() for x in outputs)


class _Padding(BaseException):
    """Leaves the step of a batch that a rank computes only to keep up with the others."""


@contextlib.contextmanager
def leaving_before_review(
    model: torch.nn.Module, needs_review: Callable[[], bool]
) -> Iterator[None]:
    """End the block, which may be the user's own step, where it would call `review`.

    `review` may update a metric, so it should not see a batch twice.
    """
    attributes: Untyped = vars(model)
    before, review = attributes.get('review'), getattr(model, 'review', None)

    def leave(*arguments: object) -> Review:
        if review is None or not needs_review():
            raise _Padding
        return review(*arguments)

    attributes['review'] = leave
    try:
        with contextlib.suppress(_Padding):
            yield
    finally:
        del attributes['review']
        attributes.update({} if before is None else {'review': before})


def padded(
    examples: Iterator[Example], is_interrupted: Callable[[], bool], repeats_own: bool
) -> Iterator[tuple[Example, bool]]:
    """Yield equally often on all ranks: a batch, and whether it is padding.

    A rank that has run out pads with the present batch of another, so that the shapes in their
    collectives agree. With `repeats_own`, it takes its own last batch if it has had one.
    """
    spare = END
    while True:
        example = next(examples, END)
        spare = example if repeats_own and example is not END else spare
        needs_one = example is END and spare is END
        busy, lacking, stop = _ranks.columns(example is not END, needs_one, is_interrupted())
        if not any(busy) or any(stop):
            return
        padding = spare
        if any(lacking):
            donor = busy.index(1)
            gift = _ranks.gather(example if _ranks.rank() == donor else None)[donor]
            padding = gift if needs_one else spare
        yield (padding, True) if example is END else (example, False)
