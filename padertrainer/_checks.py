"""Argument checks whose errors name the argument, the value and the remedy."""

import difflib
import math
import numbers
import re
import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

_RISING = re.compile(
    'accuracy|precision|recall|bleu|rouge|meteor|chrf|pesq|stoi|ssim|auroc|auprc|reward|correlation'
    '|spearman|pearson|exact_match|f_?score|(?<![a-z])(acc|f1|auc|m?ap|m?iou|dice|mcc|uar|mos|'
    'dnsmos|r2|top_?[0-9]+|(si|p|seg|ci)?s[dnia]ri?)(?![a-z])'
)
_FALLING = re.compile(
    'loss|err|neg|inacc|dist|(?<![a-z])([wcpedtf]er|r?mse|mae|nll|ppl|ce|dcf|l[12])(?![a-z])'
)


def suggestion(word: Any, choices: Iterable[Any], list_all: bool = True) -> str:
    """Return a sentence with the choice nearest to `word`, and one that lists them all."""
    names = [str(choice) for choice in choices]
    nearest = difflib.get_close_matches(str(word), names, n=1)
    guess = f'Did you mean {nearest[0]!r}? ' if nearest else ''
    return f'{guess}Choose from {names}.' if list_all else guess.strip()


def listed(names: Iterable[object], most: int) -> str:
    """Return the first `most` names for a message, and the number of the others."""
    texts = list(map(str, names))
    return ', '.join(texts[:most]) + (f' and {len(texts) - most} more' if len(texts) > most else '')


def plain(value: Any) -> Any:
    """Return Hydra's lists and dicts as Python's, with their interpolations resolved."""
    if not type(value).__module__.startswith('omegaconf.'):
        return value
    if isinstance(value, Mapping):
        return {key: plain(value[key]) for key in value}
    return [plain(item) for item in value] if isinstance(value, Iterable) else value


def one_of(name: str, value: Any, choices: Collection[Any]) -> Any:
    if value not in choices:
        raise ValueError(f'{name}={value!r} is unknown. {suggestion(value, choices)}')
    return value


def is_flag(value: Any) -> bool:
    return isinstance(value, (numbers.Real, np.bool_)) and value in (0, 1)


def flag(name: str, value: Any, choices: str = '') -> bool:
    """Return `value` as a bool; 0, 1 and NumPy's booleans count as such."""
    if not is_flag(value):
        quotes = ', without quotes' if isinstance(value, str) else ''
        raise ValueError(f'{name}={value!r} is not valid. Give {choices}True or False{quotes}.')
    return bool(value)


def direction(name: str, value: Any, metric: str | None) -> bool:
    """Return whether to maximize. Left out, it is False, unless `metric` usually rises."""
    words = re.sub('(?<=[a-z])(?=[A-Z])', '_', metric or '').lower()
    if value is None and _RISING.search(words) and not _FALLING.search(words):
        raise ValueError(
            f'{metric!r} sounds like a score that should rise, but {name} is left out, which keeps '
            f'the lowest. Pass {name}=True to keep the highest, or {name}=False if lower is better.'
        )
    if isinstance(value, str) and value.lower() in ('max', 'true'):  # as padertorch takes them
        return True
    return value is not None and flag(name, value)


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def whole(name: str, value: Any, minimum: int = 0) -> int:
    """Return `value` as an int; `1e5` counts as one."""
    if not (is_number(value) and math.isfinite(value) and value == int(value) >= minimum):
        raise ValueError(f'{name}={value!r} is not valid. Give a whole number >= {minimum}.')
    return int(value)


def whole_or_none(name: str, value: Any, minimum: int = 0) -> int | None:
    return None if value is None else whole(name, value, minimum)


def positive(name: str, value: Any) -> Any:
    if not (is_number(value) and 0 < value < math.inf):
        raise ValueError(f'{name}={value!r} is not valid. Give a number above 0.')
    return value


def warn_of_half_a_pair(owner: Any, base: type, *loaders: str) -> None:
    """Warn if `owner` defines only one of `state_dict` and `load_state_dict`.

    Methods inherited from `base` do not count. `loaders` names other methods that can load state.
    """

    def has(name: str) -> bool:
        method = getattr(owner, name, None)
        is_inherited = getattr(method, '__func__', method) is getattr(base, name, None)
        return callable(method) and not is_inherited

    saves, loads = has('state_dict'), has('load_state_dict')
    if saves != loads and not (saves and any(map(has, loaders))):
        present, absent = ('state_dict', 'load_state_dict')[:: 1 if saves else -1]
        warnings.warn(
            f'{type(owner).__name__} defines {present} but not {absent}, so a resume cannot bring '
            f'its state back. Define {absent} too.',
            stacklevel=4,
        )
