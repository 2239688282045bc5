"""Several datasets, mixed by weight."""

import math
import warnings
from collections.abc import Mapping
from fractions import Fraction
from typing import NoReturn

from padertrainer._checks import is_number, whole_or_none
from padertrainer._types import Dataset
from padertrainer.data.arguments import check_names, checked_length


class Mixture:
    """What `mix` returns. A Loader decides its order, so it has no indices of its own."""

    def __init__(self, datasets: dict[str, Dataset], per_epoch: dict[str, int]) -> None:
        self.datasets, self.per_epoch = datasets, per_epoch

    def __len__(self) -> int:
        return sum(self.per_epoch.values())

    def __iter__(self) -> NoReturn:
        raise TypeError('A mixture cannot be iterated by itself. Give it to a pt.data.Loader.')

    def set_epoch(self, epoch: int) -> None:
        for dataset in self.datasets.values():
            if hasattr(dataset, 'set_epoch'):
                dataset.set_epoch(epoch)

    def describe(self) -> str:
        shares = [
            f'{name} {count / len(self.datasets[name]):.3g} times ({count:,} items)'
            for name, count in self.per_epoch.items()
        ]
        return f'An epoch of the mixture sees {", ".join(shares)}.'

    def warn_unless_whole(self) -> None:
        """Called in an evaluation, of which a user expects that it sees each item once."""
        if any(count not in (0, len(self.datasets[x])) for x, count in self.per_epoch.items()):
            warnings.warn(
                f'This evaluation repeats or leaves out items. {self.describe()} To see each item '
                'once, evaluate each dataset by itself, or join them in a ConcatDataset.',
                stacklevel=1,
            )


def mix(
    datasets: Mapping[str, Dataset], weights: Mapping[str, float], size: int | None = None
) -> Mixture:
    """Mix datasets by weight, for a :class:`Loader`. The items pass unchanged.

    Each epoch has the weights' shares to within one item, spread evenly over the epoch. An epoch
    continues each dataset where the last one has left it, so all items of a dataset come before any
    of them repeats.

    :param datasets: By name, anything with a length and integer indices.
    :param weights: By the same names, numbers >= 0. Only their proportions matter.
    :param size: The items in an epoch. By default as many as all datasets have together.
    """
    if not isinstance(datasets, Mapping) or not datasets:
        raise TypeError(
            f'datasets, a {type(datasets).__name__}, names no datasets. Give a dict such as '
            "{'read': first, 'phone': second}."
        )
    if bad := [name for name in datasets if not isinstance(name, str)]:
        raise TypeError(f'datasets has the key {bad[0]!r}. Give each dataset a string as its name.')
    check_names('weights', weights, datasets)
    names = sorted(datasets)  # so that the order in which a script lists them changes nothing
    total = sum(checked_length(datasets[name], f'datasets[{name!r}]') for name in names)
    for name, weight in weights.items():
        if not (is_number(weight) and 0 <= weight < math.inf):
            raise ValueError(f'weights[{name!r}]={weight!r} is not valid. Give a number >= 0.')
    if not any(weights.values()):
        raise ValueError(f'weights={dict(weights)} are all 0. Give at least one above 0.')
    size = whole_or_none('size', size, 1) or total
    per_epoch = _apportion({name: Fraction(float(weights[name])) for name in names}, size)
    return Mixture({name: datasets[name] for name in names}, per_epoch)


def _apportion(weights: dict[str, Fraction], size: int) -> dict[str, int]:
    """Round the shares down. The rest goes to those without an item, then by largest remainder."""
    scale = size / sum(weights.values(), Fraction())
    shares = {name: weight * scale for name, weight in weights.items()}
    counts = {name: math.floor(share) for name, share in shares.items()}
    queue = sorted(shares, key=lambda name: (not 0 < shares[name] < 1, counts[name] - shares[name]))
    for name in queue[: size - sum(counts.values())]:
        counts[name] += 1
    if unseen := [name for name in weights if weights[name] and not counts[name]]:
        raise ValueError(
            f'An epoch of size={size} has no room for an item of {unseen}. Raise size or their '
            'weights, or give them the weight 0.'
        )
    return counts
