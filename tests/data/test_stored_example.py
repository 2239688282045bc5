"""After an unexpected save, the pending example comes back with its values and its types."""

import collections
import dataclasses
import io
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from padertrainer.checkpoint.encoding import decode, encode
from padertrainer.checkpoint.migrations import positions
from padertrainer.data.position.cursor import END, Cursor
from padertrainer.data.position.stored_example import can_store
from tests.helpers import Net, Unsized, assert_equal, examples, make, stop_at, weights

SIZE = 4
Pair = collections.namedtuple('Pair', 'x y')


class Batch(dict):
    def __getattr__(self, name):
        if name not in self:
            raise AttributeError(name)
        return self[name]


class RaisesKeyError(dict):
    __getattr__ = dict.__getitem__


class Mirrored(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Row(list):
    pass


class Fixed(tuple):
    pass


class Image(torch.Tensor):
    pass


@dataclasses.dataclass
class Record:
    x: object


def batch_encoding(x):
    return pytest.importorskip('transformers').BatchEncoding({'x': torch.tensor(x)})


#: Older checkpoints have stored these examples in other types.
DEGRADED = {
    'dict subclass': lambda x: Mirrored(x=x),
    'nested': lambda x: [Pair(Record(np.float64(x)), {'a': Mirrored(x=np.int64(1e6 * x))})],
    'float64': lambda x: {'x': np.float64(x)},
}
WRAPPERS = {
    **DEGRADED,
    'plain': lambda x: {'x': x},
    'items as attributes': lambda x: Batch(x=x),
    'list subclass': lambda x: Row([x]),
    'tuple subclass': lambda x: Fixed([x]),
    'tensor subclass': lambda x: torch.tensor(x).as_subclass(Image),
    'masked array': lambda x: np.ma.array([x, x], mask=[0, 1]),
    'BatchEncoding': batch_encoding,
}


class Noisy:
    def __init__(self, wrap):
        self.wrap = wrap

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return self.wrap(index + torch.rand(1).item())


class Stateful:
    def __init__(self, wrap):
        self.wrap, self.count, self.index = wrap, 0, 0

    def __iter__(self):
        while self.index < SIZE:
            self.index, self.count = self.index + 1, self.count + 1
            yield self.wrap(self.count + torch.rand(1).item())
        self.index = 0

    def state_dict(self):
        return {'count': self.count, 'index': self.index}

    def load_state_dict(self, state):
        vars(self).update(state)


SOURCES = {
    'list': lambda wrap: [wrap(index + 0.5) for index in range(SIZE)],
    'iterable': lambda wrap: Unsized([wrap(index + 0.5) for index in range(SIZE)]),
    'loader': lambda wrap: DataLoader(Noisy(wrap), None, shuffle=True, collate_fn=lambda x: x),
    'stateful': Stateful,
}


def shown(example):
    return type(example), repr(example), repr(getattr(example, '__dict__', None))


def rest(cursor):
    return [shown(cursor.take()) for _ in range(SIZE - cursor.position)], cursor.take() is END


def at(source, passes, position):
    cursor = Cursor(source)
    cursor.begin()
    for _ in range(passes):
        rest(cursor)
        cursor.finish()
        cursor.begin()
    for _ in range(position):
        cursor.take()
        cursor.fetch()
    return cursor


def resumed(source, state):
    file = io.BytesIO()
    torch.save(encode(state), file)
    file.seek(0)
    cursor = Cursor(source)
    with warnings.catch_warnings():
        warnings.simplefilter('error')
        saved = positions.upgraded(decode(torch.load(file)), cursor)
        positions.load_cursor(cursor, saved, lambda _: None, ends_pass=False)
    return cursor


def assert_same_rest(cursor, other):
    with torch.random.fork_rng([]):
        expected = rest(cursor)
    assert rest(other) == expected


@pytest.mark.parametrize('wrapper', WRAPPERS)
@pytest.mark.parametrize('source', SOURCES)
def test_the_pending_example_comes_back_exactly(source, wrapper):
    def build():
        return SOURCES[source](WRAPPERS[wrapper])

    for passes in range(2):
        for position in range(SIZE):
            cursor = at(build(), passes, position)
            first = resumed(build(), cursor.state_dict())
            assert_same_rest(cursor, resumed(build(), first.state_dict()))


@pytest.mark.parametrize('wrapper', DEGRADED)
@pytest.mark.parametrize('source', SOURCES)
@pytest.mark.parametrize('position', range(SIZE))
def test_an_example_in_an_older_checkpoint_gets_its_types_back(
    source, wrapper, position, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr('padertrainer.data.position.cursor.can_store', lambda _: True)
        patch.setattr(Cursor, '_draws_any', lambda _: False)
        cursor = at(SOURCES[source](DEGRADED[wrapper]), 0, position)
        state = cursor.state_dict()
    del state['must_refetch']
    assert 'example' in state
    assert_same_rest(cursor, resumed(SOURCES[source](DEGRADED[wrapper]), state))


def test_a_later_example_of_another_type_is_fetched_again():
    data = [{'x': 0}, {'x': 1}, RaisesKeyError(x=2), {'x': 3}]
    assert resumed(data, at(data, 0, 2).state_dict()).pending is data[2]


def test_what_a_checkpoint_can_store():
    assert can_store({'a': [torch.ones(1), np.ones(2), np.float32(1)], 'b': Pair('x', Record(1))})
    assert not can_store(torch.ones(1, requires_grad=True))
    assert not can_store({np.int64(1): 0})
    assert not can_store({np.int64(1)})
    assert not can_store(np.array([np.float64(1), None]))


def test_a_stopped_run_resumes_with_examples_of_a_dict_subclass(tmp_path):
    class ByAttribute(Net):
        def forward(self, example):
            return super().forward({'x': example.x})

    data = [Batch(x) for x in examples(6)]
    whole = make(tmp_path / 'a', ByAttribute)
    whole.train(data)
    stopped = make(tmp_path / 'b', ByAttribute)
    stopped.register_hook(stop_at(2))
    stopped.train(data)
    again = make(tmp_path / 'b', ByAttribute)
    again.train(data, resume=True)
    assert_equal(weights(again), weights(whole))
