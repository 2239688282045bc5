"""Printing what run folders hold, which is text from anywhere and may contain secrets."""

import json
import math
import sys
from collections.abc import Sequence

from padertrainer import _secrets
from padertrainer._nested import map_nested
from padertrainer._secrets import printable
from padertrainer._types import UserValue


def say(line: str) -> None:
    print(printable(line))


def note(line: str) -> None:
    print(f'padertrainer: {printable(line)}', file=sys.stderr)


def print_json(facts: UserValue) -> None:
    finite = map_nested(
        lambda x: None if isinstance(x, float) and not math.isfinite(x) else x, facts
    )
    print(json.dumps(_secrets.masked(finite), indent=2))


def spelled(value: UserValue) -> str:
    return '-' if value is None else f'{value:.4g}' if isinstance(value, float) else str(value)


def print_table(rows: Sequence[Sequence[UserValue]]) -> None:
    cells = [[printable(spelled(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print('  '.join(map(str.ljust, row, widths)).rstrip())
