"""Scalars that are no means: ratios of two sums, and what is logged as a sum, maximum or last."""

import math
from collections.abc import Callable, Sequence

from padertrainer._types import Summary

Numbers = Sequence[float]
#: By the kind of a scalar, how to join what is known of it so far with later numbers.
_JOIN: dict[str, Callable[[Numbers, Numbers], Numbers]] = {
    'ratio': lambda old, new: [a + b for a, b in zip(old or (0, 0), new, strict=True)],
    'sum': lambda old, new: [sum((*old, *new))],
    'max': lambda old, new: [max((*old, *new), key=lambda x: (math.isnan(x), x))],
    'last': lambda old, new: new[-1:],
}
CHOICES = ('mean', 'sum', 'max', 'last')


def add(summary: Summary, key: str, kind: str, numbers: Numbers) -> None:
    if numbers:
        known, old = summary.setdefault('reductions', {}).get(key, (kind, ()))
        if known != kind:
            raise _in_two_ways(key, known, kind)
        summary['reductions'][key] = (kind, _JOIN[kind](old, numbers))


def resolve(summaries: Sequence[Summary]) -> None:
    """Make scalars of them in the first of the ranks' `summaries`. 'last' is the lowest rank's."""
    joined: Summary = {}
    for part in reversed(summaries):
        for key, (kind, numbers) in part.pop('reductions', {}).items():
            add(joined, key, kind, numbers)
    for key, (kind, numbers) in joined.get('reductions', {}).items():
        if summaries[0]['scalars'].get(key):
            raise _in_two_ways(key, 'mean', kind)
        if kind == 'ratio':
            numbers = [numbers[0] / numbers[1] if numbers[1] else math.nan]
        summaries[0]['scalars'][key] = list(numbers)


def _in_two_ways(key: str, one: str, other: str) -> ValueError:
    return ValueError(f'The scalar {key!r} is given as a {one} and as a {other}. Use two names.')
