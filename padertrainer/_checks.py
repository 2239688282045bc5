"""Argument checks whose errors name the argument, the value and the remedy."""

import difflib
import math
import numbers
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np


def suggestion(word: Any, choices: Iterable[Any], list_all: bool = True) -> str:
    """Return a sentence with the choice nearest to `word`, and one that lists them all."""
    names = [str(choice) for choice in choices]
    nearest = difflib.get_close_matches(str(word), names, n=1)
    guess = f'Did you mean {nearest[0]!r}? ' if nearest else ''
    return f'{guess}Choose from {names}.' if list_all else guess.strip()


def one_of(name: str, value: Any, choices: Collection[Any]) -> Any:
    if value not in choices:
        raise ValueError(f'{name}={value!r} is unknown. {suggestion(value, choices)}')
    return value


def flag(name: str, value: Any) -> bool:
    """Return `value` as a bool; 0, 1 and NumPy's booleans count as such."""
    if not isinstance(value, (numbers.Integral, np.bool_)) or value not in (0, 1):
        raise ValueError(f'{name}={value!r} is not valid. Give True or False.')
    return bool(value)


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def whole(name: str, value: Any, minimum: int = 0) -> int:
    """Return `value` as an int; `1e5` counts as one."""
    if not (is_number(value) and math.isfinite(value) and value == int(value) >= minimum):
        raise ValueError(f'{name}={value!r} is not valid. Give a whole number >= {minimum}.')
    return int(value)


def whole_or_none(name: str, value: Any, minimum: int = 0) -> int | None:
    return None if value is None else whole(name, value, minimum)
