"""Our parsers give a result or a one-line error for any input, within a cap on time and memory.

A longer search: python -m tests.test_fuzz FIRST_SEED LAST_SEED
"""

import collections
import copy
import datetime
import random
import resource
import signal
import struct
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboardX.record_writer import masked_crc32c

from padertrainer.checkpoint.encoding import TAG, decode, encode
from padertrainer.configurable import text
from padertrainer.summary.tfevents import load_events_as_dict
from padertrainer.summary.writer import Writer
from tests.checkpoint.test_encoding import Colour, Point, Record
from tests.helpers import forked

SECONDS, BYTES = 10, 2**30
CONFIGS = {
    '.yaml': b'a: &x {b: [1, 2e-3, "c"], ? d : !!float 1}\ne:\n  <<: *x\n  f: |\n    g\n  h: 0x1\n',
    '.json': b'{"a": {"b": [1, 2e-3, "c\\u00e4\\n"], "d": null}, "e": [[], {}, true]}',
}
PIECES = [
    *(bytes([x]) for x in b'1:[{"\' \n\\-_.e,#\t\xff\x00'), b'1:', b'*x ', b'&x ', b'<<: ', b'? ',
    b'!!int ', b'!!binary ', b'!!set ', b'!!omap ', b'!!timestamp ', b'!!bool ', b'\\u', b'---\n',
]  # fmt: skip


def mutated(content, rng):
    for _ in range(rng.randint(1, 4)):
        start = rng.randrange(len(content) + 1)
        piece = rng.choice([*PIECES, rng.randbytes(2), content[start // 2 : start], b''])
        repeats = rng.choice([1] * 12 + [3, 100, 200_000 // (len(piece) or 1)])
        content = content[:start] + piece * repeats + content[start + rng.randrange(3) :]
    return content


def config_text(rng, folder):
    suffix = rng.choice(list(CONFIGS))
    return lambda: text.parse(mutated(CONFIGS[suffix], rng), suffix)


STATE = [
    np.arange(4), np.array(['a', 'bc']), Path('a'), b'', 2**3000, {1}, range(3), Point(1, 2),
    collections.deque([1], 3), collections.defaultdict(list, a=[1]), collections.Counter('aa'),
    {(1, 2): 3}, datetime.datetime(2020, 1, 1), datetime.timedelta(1), Colour.RED, Record(1),
    random.Random(0), np.random.default_rng(0),
]  # fmt: skip
ODD = [
    None, -1, 10**18, float('nan'), '', 'a\nb', 'O', 'U999999999', '(999999,999999)f8', [], (), {},
    torch.ones(3), (10**9, 10**9), ('os', 'system'), {TAG: 'range', 'value': (0, 10**18, 1)},
    {TAG: 'set'}, 'set', 'deque', 'other array', 'Counter', 'namedtuple',
]  # fmt: skip


def replaced(value, rng):
    """Return `value` with something odd at one place in it."""
    if rng.random() < 0.2 or not (isinstance(value, (dict, list, tuple)) and value):
        return copy.deepcopy(rng.choice(ODD))
    if isinstance(value, dict):
        key = rng.choice(list(value))
        return {**value, key: replaced(value[key], rng)}
    index = rng.randrange(len(value))
    return type(value)([*value[:index], replaced(value[index], rng), *value[index + 1 :]])


def encoding(rng, folder):
    content = encode(rng.choice(STATE))
    for _ in range(rng.randint(1, 3)):
        content = replaced(content, rng)
    return lambda: decode(content)


def events(rng, folder):
    if not list(folder.glob('events*')):
        with Writer(str(folder)) as writer:
            writer.add_scalar('a', 1, 1), writer.add_text('b', 'c', 2)
            writer.add_histogram('d', np.arange(3), 3)
    content = next(folder.glob('events*')).read_bytes()
    header = struct.pack('<Q', rng.choice([0, 30, 2**33, 2**64 - 1]))
    forged = header + struct.pack('<I', masked_crc32c(header)) + content[12:]
    (folder / 'mutated').write_bytes(rng.choice([mutated(content, rng)] * 3 + [forged]))
    return lambda: list(load_events_as_dict(folder / 'mutated'))


class TooSlow(BaseException):
    pass


def too_slow(*args):
    raise TooSlow


def search(parser, seeds):
    """Call it in a process of its own. Fails unless there are both results and errors."""
    used = int(Path('/proc/self/statm').read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + BYTES, used + BYTES))
    signal.signal(signal.SIGPROF, too_slow)
    warnings.simplefilter('ignore')
    outcomes = set()
    with tempfile.TemporaryDirectory() as folder:
        for seed in seeds:
            parse = parser(random.Random(seed), Path(folder))
            signal.setitimer(signal.ITIMER_PROF, SECONDS)
            try:
                _one_line_or_result(parse, outcomes)
            except BaseException as error:
                raise AssertionError(f'{parser.__name__}, seed {seed}') from error
    assert outcomes == {'result', 'error'}


def _one_line_or_result(parse, outcomes):
    try:
        parse()
        outcomes.add('result')
    except ValueError as error:
        assert '\n' not in str(error) and 'MemoryError' not in str(error)
        outcomes.add('error')


PARSERS = [config_text, encoding, events]


@pytest.mark.parametrize('parser', PARSERS)
def test_any_input(parser):
    assert forked(search, parser, range(400)) == 0


@pytest.mark.parametrize('run', ['1', '1.', '1_', '1:', '.', ' ', '\\\\', 'e'])
def test_long_runs_in_a_config(run):
    def parser(rng, folder):
        suffix = rng.choice(list(CONFIGS))
        return lambda: text.parse(rng.choice(['{"a": %sx}' % (run * 400_000), '[1]', '[']), suffix)

    assert forked(search, parser, range(12)) == 0


if __name__ == '__main__':
    seeds = range(int(sys.argv[1]), int(sys.argv[2]) + 1)
    sys.exit(any([forked(search, parser, seeds) for parser in PARSERS]))
