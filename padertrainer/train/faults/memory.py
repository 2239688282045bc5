"""Running out of memory: freeing a failed attempt, splitting its batch, and saying what to do."""

import dataclasses
import gc
import traceback

import torch

from padertrainer._nested import leaves
from padertrainer._types import Example, UserModel

#: How often a part may be split again. The limit ends the splitting if `split_example` does not
#: make the parts smaller.
_MOST_SPLITS = 20
_SPLITTING = "define split_example(example) -> list in the model and pass accumulation='mean'"


@dataclasses.dataclass
class Part:
    example: Example
    depth: int = 0
    #: Whether hooks and summaries have seen the review of this part, or of a larger one that
    #: contains it.
    is_reported: bool = False


def release(error: BaseException) -> None:
    """Free the tensors that the frames of `error` hold. Its traceback can still be printed."""
    cause: BaseException | None = error
    while cause is not None:
        traceback.clear_frames(cause.__traceback__)
        cause = cause.__context__
    if torch.cuda.is_initialized():
        gc.collect()  # the user's code may hold them in cycles
        torch.cuda.empty_cache()


def can_split(model: UserModel, accumulation: str) -> bool:
    return hasattr(model, 'split_example') and accumulation == 'mean'


def split(model: UserModel, part: Part) -> list[Part]:
    """Return the parts of `part`; none if it cannot be split any further."""
    parts = model.split_example(part.example) if part.depth < _MOST_SPLITS else []
    if not isinstance(parts, list):
        raise TypeError(
            f'split_example returned a {type(parts).__name__}. Return a list of batches, '
            'or [example] if it cannot be split.'
        )
    return [Part(x, part.depth + 1, part.is_reported) for x in parts] if len(parts) > 1 else []


def explained(error: Exception, example: Example, remedy: str) -> Exception:
    found = [(path, x) for path, x in leaves(example, 'example') if getattr(x, 'ndim', 0)]
    shapes = ', '.join(f'{path} {tuple(x.shape)}' for path, x in found[:8]) or 'no arrays'
    more = f' and {len(found) - 8} more' if len(found) > 8 else ''
    kind = MemoryError if isinstance(error, MemoryError) else torch.OutOfMemoryError
    return kind(f'{error}\nThe batch holds {shapes}{more}. {remedy}')


def limit_reached(limit: int) -> str:
    earlier = 'The update before it was' if limit == 1 else f'The {limit} updates before it were'
    return f'{earlier} dropped too, which is the limit (max_skipped_updates={limit}).'


def remedy(has_split: bool, limit: int | None) -> str:
    """Return the advice for running out of memory.

    `limit` is `max_skipped_updates`, or None in an evaluation.
    """
    splitting = f'To have it split, {_SPLITTING}.'
    if has_split:
        splitting = 'split_example cannot split it any further.'
    if limit is None:
        return splitting
    if limit:
        return f'{splitting} {limit_reached(limit)}'
    return f'{splitting} To drop such updates, pass max_skipped_updates to the Trainer.'
