"""From a model's review to the loss and what is logged."""

import math
from collections.abc import Mapping

import torch

from padertrainer._checks import is_number
from padertrainer._types import Review, UserValue
from padertrainer.summary.accumulate import check_keys


def split_review(
    review: UserValue, loss_weights: Mapping[str, float] | None, read: bool, needs_loss: bool = True
) -> tuple[UserValue, Review]:
    """Return the loss, and a copy of `review` in which the loss has moved to `scalars`.

    With `read=False` the logged losses stay tensors, so that the host does not wait for a GPU.
    """
    if review is None:
        return None, {'weight': 0, 'scalars': {}}
    if type(review) is not dict and not isinstance(review, Mapping):
        raise ValueError(
            f"The review is a {type(review).__name__}. Return a dict such as {{'loss': loss}}."
        )
    rest = dict(review)
    loss, losses = rest.pop('loss', None), rest.pop('losses', None)
    if rest:
        _check_entries(rest, read)
    scalars = rest['scalars'] = dict(rest.get('scalars', ()))
    if losses is not None:
        if loss is not None:
            raise ValueError("The review has both 'loss' and 'losses'. Give one of them.")
        if not isinstance(losses, Mapping):
            raise ValueError(f"review['losses'] is {losses!r}. Give a dict of named losses.")
        if loss_weights is None and (len(losses) == 1 or not needs_loss):
            loss_weights = dict.fromkeys(losses, 1.0)
        for key, value in losses.items():
            if loss_weights is None or key not in loss_weights:
                raise ValueError(
                    f'loss_weights={loss_weights!r} has no entry for the loss {key!r}. '
                    f'Give the Trainer a weight for each of {list(losses)}.'
                )
            weight = loss_weights[key]
            scalars[key] = _logged(value, key, read)
            scalars[f'{key}_loss_weight'] = weight
            if weight != 0:
                term = value if weight == 1 else weight * value
                loss = term if loss is None else loss + term
        if loss is None and losses:  # a schedule may start all weights at 0
            loss = next(iter(losses.values())) * 0
    if loss is not None:
        scalars['loss'] = _logged(loss, 'loss', read)
    elif needs_loss and not is_skipped(rest):
        raise ValueError(f"The review has no loss, only {list(review)}. Add 'loss' or 'losses'.")
    return loss, rest


def is_skipped(review: Review | None) -> bool:
    """Return whether the batch is left out, because its review is None or has the weight 0.

    A weight that is a tensor on a GPU is not read here, and gives False.
    """
    weight = 0 if review is None else review.get('weight')
    return weight is not None and not isinstance(weight, torch.Tensor) and weight == 0


def _check_entries(review: Review, read: bool) -> None:
    check_keys(review)
    for kind, entries in review.items():
        if kind != 'weight' and type(entries) is not dict and not isinstance(entries, Mapping):
            raise ValueError(f'review[{kind!r}] is a {type(entries).__name__}. Give a dict.')
    if 'counts' in review:
        review['counts'] = {name: _count(name, x) for name, x in review['counts'].items()}
    for name, pair in review.get('ratios', {}).items():
        if not (isinstance(pair, (tuple, list)) and len(pair) == 2):
            raise ValueError(
                f"review['ratios'][{name!r}] is {pair!r}. Give a pair such as (errors, words)."
            )
    weight = review.get('weight', 1)
    if isinstance(weight, torch.Tensor) and weight.numel() == 1:
        if not (read or weight.is_cpu):
            review['weight'] = weight.detach().reshape(())
            return
        weight = review['weight'] = weight.item()
    if not (is_number(weight) and 0 <= weight < math.inf):
        raise ValueError(
            f"review['weight'] is {weight!r}. Give the number of items that the loss is a mean of."
        )


def _count(name: object, value: UserValue) -> float:
    """Return a Python number, and an int if it is whole, so that its total stays exact."""
    number = value.item() if math.prod(getattr(value, 'shape', [0])) == 1 else value
    if not (isinstance(name, str) and name and is_number(number) and 0 <= number < math.inf):
        raise ValueError(
            f"review['counts'] has {name!r}: {value!r}. Give a name and one number >= 0, such as "
            "{'tokens': 512}."
        )
    return int(number) if number % 1 == 0 else float(number)


def _logged(loss: UserValue, key: str, read: bool) -> float | torch.Tensor:
    if isinstance(loss, torch.Tensor):
        if loss.numel() != 1:
            raise ValueError(
                f'The loss {key!r} has the shape {tuple(loss.shape)}. '
                'Reduce it to one number with mean() or sum().'
            )
        return float(loss.item()) if read else loss.detach().reshape(())
    if not is_number(loss):
        raise ValueError(f'The loss {key!r} is {loss!r}. Give a tensor with one element.')
    return float(loss)
