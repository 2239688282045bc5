"""Collecting the reviews of an interval in one summary."""

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from padertrainer._checks import suggestion
from padertrainer._nested import detach
from padertrainer.checkpoint.encoding import storable
from padertrainer.summary import metrics, reductions

LAST_VALUE = ('audios', 'images', 'texts', 'figures', 'snapshots')
KINDS = ('scalars', 'histograms', 'buffers', *LAST_VALUE)
_OTHER_KEYS = ('weight', 'progress', 'counts', 'ratios')
_KEYS = frozenset((*KINDS, *_OTHER_KEYS))
_NUMBERS = ('scalars', 'histograms', 'weights')
_LISTS = (*_NUMBERS, 'buffers')
#: The trainer adds this entry to the review of an evaluated batch whose size it knows.
ITEMS = 'items in the batch'
_HISTOGRAM_SIZE = 1_000_000
_LONGEST_UNFOLDED = 30_000


def empty() -> dict[str, Any]:
    lists: dict[str, Any] = {
        kind: defaultdict(list) for kind in ('scalars', 'histograms', 'buffers')
    }
    return {**lists, **{kind: {} for kind in (*LAST_VALUE, 'timings')}}


def packed(summary: Any) -> dict[str, Any]:
    """Return what a checkpoint can hold of an unfinished summary. Arrays save much faster."""

    def pack(kind: str, value: Any) -> Any:
        is_numbers = kind in _NUMBERS and type(value) is list and set(map(type, value)) == {float}
        return np.array(value) if is_numbers else copy.copy(value) if kind in _LISTS else value

    entries = {kind: {k: pack(kind, x) for k, x in summary[kind].items()} for kind in summary}
    entries.pop(metrics.KIND, None)
    return {kind: {k: x for k, x in own.items() if storable(x)} for kind, own in entries.items()}


def unpacked(saved: Mapping[str, Any]) -> dict[str, Any]:
    summary = empty()
    for kind, entries in saved.items():
        for key, value in entries.items():
            is_packed = kind in _NUMBERS and isinstance(value, np.ndarray)
            value = value.tolist() if is_packed else copy.copy(value) if kind in _LISTS else value
            summary.setdefault(kind, {})[key] = value
    return summary


def check_keys(review: Mapping[str, Any]) -> None:
    if not _KEYS.issuperset(review):
        key = next(key for key in review if key not in _KEYS)
        raise ValueError(
            f'The review has the unknown key {key!r}. Put your own values under "scalars". '
            + suggestion(key, ('loss', 'losses', *KINDS, *_OTHER_KEYS))
        )


def flat(value: Any, key: str) -> list[Any]:
    """Return every element of `value` as a Python number, in order."""
    if isinstance(value, (Tensor, np.ndarray, np.generic)):
        return value.reshape(-1).tolist() if value.ndim else [value.item()]
    if isinstance(value, (int, float, str, complex)):  # Users pass labels as strings.
        return [value]
    if type(value) is list and set(map(type, value)) <= {float}:  # Fast path for a list of floats.
        return list(value)
    if isinstance(value, Sequence):
        return [number for item in value for number in flat(item, key)]
    raise ValueError(
        f'The review gives a {type(value).__name__} for {key!r}. '
        'Give a number, a tensor, an array or a list of these.'
    )


def add(summary: Any, review: Mapping[str, Any], folds: bool = False) -> None:
    """Add the values of `review` to `summary`, detached from any graph.

    With `folds`, a long list of scalars is replaced by its weighted mean, to save memory. Use it
    only if `modify_summary` needs nothing but that mean.
    """
    if (items := review.get(ITEMS)) is not None:
        review = {kind: entries for kind, entries in review.items() if kind != ITEMS}
    if not _KEYS.issuperset(review):
        if review.keys() != {'reduced'}:  # which `trainer.log` gives
            check_keys(review)
        for key, (kind, value) in review['reduced'].items():
            reductions.add(summary, key, kind, flat(value, key))
    if 'ratios' in review:
        for key, pair in review['ratios'].items():
            reductions.add(summary, key, 'ratio', [sum(flat(part, key)) for part in pair])
    weight = review.get('weight')
    # A batch with the weight 0 is left out of the rest of the summary.
    if weight is not None and weight == 0:
        return
    for kind, entries in review.items():
        if kind == 'scalars' or kind == 'histograms':
            lists = summary[kind]
            for key, value in entries.items():
                if type(value) is not float and kind == 'scalars' and metrics.is_metric(value):
                    summary.setdefault(metrics.KIND, {})[key] = value
                    continue
                values = lists[key]
                if type(value) is float:
                    values.append(value)
                    # The usual case: no weight to record, and too few values to fold.
                    if weight is None and not items and len(values) <= _LONGEST_UNFOLDED:
                        continue
                    count = 1
                elif type(value) is Tensor and not value.ndim:
                    values.append(value.item())
                    count = 1
                else:
                    values += (new := flat(value, key))
                    count = len(new)
                if kind == 'histograms':
                    # Trim rarely, because it is slow. `close` cuts to the exact size.
                    if len(values) > 2 * _HISTOGRAM_SIZE:
                        del values[:-_HISTOGRAM_SIZE]
                    continue
                # One number is the batch's mean. Several are those of its items or frames.
                own = items if weight is None and count == 1 else weight
                if own is not None and count:
                    weights = _weights(summary, key, len(values) - count)
                    weights += [float(own) / count] * count
                if folds and len(values) > _LONGEST_UNFOLDED:
                    _fold(summary, key)
        elif kind == 'buffers':
            for key, value in entries.items():
                summary[kind][key].append(detach(value))
        elif kind in LAST_VALUE:
            for key, value in entries.items():
                if kind == 'texts' and not isinstance(value, str):
                    raise ValueError(f"review['texts'][{key!r}] is {value!r}. Give a str.")
                summary[kind][key] = detach(value)


def _fold(summary: Any, key: str) -> None:
    """Replace the values of a scalar by their mean, with the sum of their weights as its weight."""
    values = summary['scalars'][key]
    weights = _weights(summary, key, len(values))
    if (total := sum(weights)) > 0 and not isinstance(values[0], str):
        values[:], weights[:] = [np.average(values, weights=weights).item()], [total]


def set_total(summary: Any, key: str, total: int | None) -> None:
    """Make `total` the only value of a scalar, so that it is logged as is. None logs nothing."""
    summary['scalars'][key] = [] if total is None else [total]


def _weights(summary: Any, key: str, size: int) -> list[float]:
    """Return the weights of `key`, filled up to `size`: a value without one weighs 1."""
    weights = summary.setdefault('weights', {}).setdefault(key, [])
    weights += [1.0] * (size - len(weights))
    return weights


def close(summaries: Sequence[Any]) -> Any:
    """Join the ranks' summaries in the first one, ready for `modify_summary`."""
    summary = summaries[0]
    if any('weights' in part for part in summaries):
        for part in summaries:
            for key, values in part['scalars'].items():
                _weights(part, key, len(values))
    for part in summaries[1:]:
        for kind in ('scalars', 'histograms', 'buffers', 'weights'):
            for key, values in part.get(kind, {}).items():
                summary.setdefault(kind, {}).setdefault(key, []).extend(values)
        for kind in LAST_VALUE:
            for key, value in part[kind].items():
                summary[kind].setdefault(key, value)
    for values in summary['histograms'].values():
        del values[:-_HISTOGRAM_SIZE]
    reductions.resolve(summaries)
    return summary


def take_means(summary: Any, weighted: bool) -> Any:
    """Replace each list of scalars by its mean."""
    scalars = summary['scalars']
    for key, values in list(scalars.items()):
        if isinstance(values, (float, np.floating)):
            continue
        values = flat(values, key)
        if not values:  # Reading a missing key of the defaultdict has left an empty list.
            del scalars[key]
            continue
        weights = summary.get('weights', {}).get(key, ()) if weighted else ()
        try:
            usable = len(weights) == len(values) and sum(weights) > 0
            scalars[key] = np.average(values, weights=weights) if usable else np.mean(values)
        except TypeError as error:
            raise ValueError(
                f'The scalar {key!r} holds {values[0]!r}, which has no mean. '
                'Give numbers, or take it out in modify_summary.'
            ) from error
    return summary
