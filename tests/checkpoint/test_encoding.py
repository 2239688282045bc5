import collections
import dataclasses
import datetime
import enum
import io
import os
from pathlib import Path

import numpy as np
import pytest
import torch

from padertrainer.checkpoint import files
from padertrainer.checkpoint.encoding import TAG, decode, encode

Point = collections.namedtuple('Point', 'x y')
Colour = enum.Enum('Colour', 'RED')


@dataclasses.dataclass
class Record:
    value: object


@pytest.mark.parametrize(
    'value',
    [
        np.arange(4, dtype=np.uint32)[::-1], np.array(['a', 'bc']), np.float32(1.5),
        np.empty((0, 2)), Path('a/b'), b'', b'\xff', 2**127, 2**3000, {1, 2}, range(3), 1j,
        collections.deque([1], 3), collections.defaultdict(list, a=[1]), collections.Counter('aa'),
        {(1, 2): Path('x')}, datetime.datetime(2020, 1, 1), Point(1, Path('p')), Colour.RED,
        Record([np.ones(1)]),
    ],
    ids=lambda value: type(value).__name__,
)  # fmt: skip
def test_round_trip_through_weights_only(value):
    file = io.BytesIO()
    torch.save(encode({'state': value}), file)
    file.seek(0)
    assert repr(decode(torch.load(file))['state']) == repr(value)


def test_what_cannot_be_held_is_named():
    with pytest.raises(TypeError, match=r"state\['hooks'\]\[0\], a function"):
        encode({'hooks': [lambda: 0]})


def test_loading_runs_no_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / 'ran'),)

    torch.save({'model': Payload()}, tmp_path / 'a.pth')
    with pytest.raises(ValueError, match='could run code'):
        files.load(tmp_path / 'a.pth')
    assert not (tmp_path / 'ran').exists()
    with pytest.raises(ValueError, match='Import that class'):
        decode({TAG: 'object', 'value': (('subprocess', 'Popen'), {})})
