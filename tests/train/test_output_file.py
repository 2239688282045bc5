"""`predict(..., to=path)` writes each line once and in order, and goes on after a kill."""

import dataclasses
import json
import os
import signal
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import distributed, nn

import padertrainer as pt
from padertrainer import _ranks
from padertrainer.train import hooks
from padertrainer.train.evaluation import output_file
from padertrainer.train.evaluation.output_values import full_digest
from tests.helpers import MODES, Net, Unsized, examples, forked, make, on
from tests.ranks.launch import all_succeed, on_ranks

ITEMS = list(range(23))
LINES = [2 * x for x in ITEMS]


class Scale(pt.Model):
    """Multiplies each item by its weight. After `limit` batches it fails, or sends a signal."""

    def __init__(self, limit=None, number=None, factor=2.0, talks=False):
        super().__init__()
        self.factor = nn.Parameter(torch.full([3], factor))
        self._limit, self._number, self.talks, self.seen = limit, number, talks, []

    def forward(self, batch):
        if len(self.seen) == self._limit:
            if self._number:
                os.kill(os.getpid(), self._number)
                time.sleep(60)
            raise InterruptedError
        if self.talks and _ranks.world_size() > 1:
            distributed.all_reduce(torch.zeros(1))
        self.seen.append(batch.tolist())
        return list(batch * self.factor[0])

    def review(self, batch, output):
        raise AssertionError


class Echo(Net):
    def forward(self, example):
        return example


class OnDisk:
    def __init__(self, items):
        self.items, self.loads = items, 0

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        self.loads += 1
        return self.items[index]


def decode(folder, data, model=Scale, seed=0, checkpoint=None, **options):
    """Return the batches that the model has computed."""
    trainer = make(folder / 'run', model, seed=seed, **options)
    assert trainer.predict(data, to=folder / 'hyp.jsonl', checkpoint=checkpoint) is None
    return getattr(trainer.model, 'seen', None)


def fail_after(count, folder, data, **options):
    with pytest.raises(InterruptedError):
        decode(folder, data, Scale(count), **options)


def lines(folder):
    assert not list(folder.glob('.*'))
    return [json.loads(line) for line in (folder / 'hyp.jsonl').read_text('utf-8').splitlines()]


def batches(items=ITEMS):
    return list(torch.tensor(items).split(2))


@pytest.mark.parametrize(
    'options', [{'batch_size': 4}, {'lengths': ITEMS[::-1], 'max_padded_length': 50, 'workers': 1}]
)
def test_the_lines_are_in_the_order_of_the_dataset(tmp_path, options):
    seen = decode(tmp_path, pt.data.Loader(ITEMS, **options))
    assert sorted(sum(seen, [])) == ITEMS and lines(tmp_path) == LINES


def test_any_other_output_is_one_line(tmp_path):
    decode(tmp_path, pt.data.Loader([{'id': x} for x in ITEMS]), Echo)
    assert lines(tmp_path) == [{'id': x} for x in ITEMS]
    decode(tmp_path, pt.data.Loader(ITEMS, 2, shuffle=False), Echo)
    assert lines(tmp_path) == [x.tolist() for x in batches()]
    decode(tmp_path, pt.data.Loader(ITEMS, 2), Echo)
    assert lines(tmp_path) == [x.tolist() for x in batches()]
    decode(tmp_path, [], Echo)
    assert lines(tmp_path) == []


def test_values_become_json(tmp_path):
    @dataclasses.dataclass
    class Hypothesis:
        words: tuple
        path: Path

    text = 'Grüße 你好\n\u2028\udcff'
    values = [
        (Hypothesis(('a', text), Path('a/b')), {'words': ['a', text], 'path': 'a/b'}),
        ((np.int64(1), np.eye(1), torch.ones(1).bfloat16()), [1, [[1.0]], [1.0]]),
        ({'x': torch.tensor([-np.inf, np.nan, 1]), 'y': 'NaN'}, {'x': [None, None, 1], 'y': 'NaN'}),
        ({np.int64(7): {np.bool_(True): np.float32('nan')}}, {'7': {'true': None}}),
        (None, None),
    ]
    decode(tmp_path, [[], [value for value, _ in values]], Echo)
    assert lines(tmp_path) == [expected for _, expected in values]
    assert 'Grüße 你好'.encode() in (tmp_path / 'hyp.jsonl').read_bytes()


def test_mistakes_are_named_at_the_first_batch(tmp_path):
    with pytest.raises(ValueError, match='a list of 1 for a batch of 4 items'):
        decode(tmp_path, pt.data.Loader(ITEMS[:8], 4, collate_fn=lambda x: x[:1]), Echo)
    with pytest.raises(TypeError, match='as JSON: it holds a value of type bytes'):
        decode(tmp_path, [{'audio': b''}], Echo)
    with pytest.raises(TypeError, match='to=True is not a path'):
        make(tmp_path).predict([], to=True)
    with pytest.raises(ValueError, match='no regular file'):
        make(tmp_path).predict([], to=tmp_path)
    assert not (tmp_path / 'hyp.jsonl').exists()


@pytest.mark.parametrize('number', [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_a_killed_job_goes_on_under_another_seed(tmp_path, number):
    data = pt.data.Loader(ITEMS, 2)
    assert forked(decode, tmp_path, data, Scale(5, number)) in (-number, 128 + number)
    assert not (tmp_path / 'hyp.jsonl').exists()
    assert len(decode(tmp_path, data, seed=1)) == 12 - 5
    assert lines(tmp_path) == LINES


@pytest.mark.parametrize(
    'damage', [lambda x: x[:-1], lambda x: x[:-6] + bytes(99), lambda x: x[:-30] + b'\xff' * 30]
)
def test_a_torn_record_is_computed_again(tmp_path, damage):
    data = pt.data.Loader(ITEMS, 2, shuffle=False)
    fail_after(5, tmp_path, data)
    [part] = tmp_path.glob('.*/*.part')
    part.write_bytes(damage(part.read_bytes()))
    fail_after(2, tmp_path, data)
    assert len(decode(tmp_path, data)) == 12 - 4 - 2 and lines(tmp_path) == LINES


@pytest.mark.parametrize(
    ('data', 'factor', 'reason'),
    [
        (pt.data.Loader(ITEMS, 2, shuffle=False), 3.0, 'weights'),
        (pt.data.Loader(ITEMS, 3, shuffle=False), 2.0, 'batches'),
        (pt.data.Loader([*ITEMS[:9], -1, *ITEMS[10:]], 2, shuffle=False), 2.0, 'data'),
        (pt.data.Loader(OnDisk(ITEMS[::-1]), 2, shuffle=False), 2.0, 'data'),
    ],
)
def test_other_work_is_not_reused(tmp_path, capsys, monkeypatch, data, factor, reason):
    monkeypatch.setattr(output_file, '_SECONDS_OF_CHECKING', 0)
    monkeypatch.setattr(output_file, '_FEWEST_CHECKED', 2)
    fail_after(11, tmp_path, pt.data.Loader(ITEMS, 2, shuffle=False))
    assert len(decode(tmp_path, data, Scale(factor=factor))) == len(data)
    assert lines(tmp_path) == [factor * x for x in data.dataset]
    assert f'are from other {reason}' in capsys.readouterr().out


def test_slow_data_is_compared_by_a_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(output_file, '_SECONDS_OF_CHECKING', 0)
    fail_after(20, tmp_path, pt.data.Loader(ITEMS, 1))
    decode(tmp_path, pt.data.Loader(dataset := OnDisk(ITEMS), 1))
    assert dataset.loads == 8 + 3 and lines(tmp_path) == LINES


@pytest.mark.parametrize('checkpoint', [None, 'latest'])
def test_the_weights_in_use_are_compared(tmp_path, checkpoint):
    """The model's own weights stay the same, and only the average or the checkpoint changes."""

    def computed(stop, limit=None):
        def count(*_):
            if len(seen) == limit:
                raise InterruptedError
            seen.append(1)

        seen, trainer = [], make(tmp_path / str(stop), stop=stop)
        trainer.register_hook([hooks.WeightAveragingHook(), on(on_evaluation_batch_start=count)])
        trainer.train(examples(4), resume='auto')
        trainer.model.load_state_dict(make(tmp_path).model.state_dict())
        try:
            trainer.predict(examples(5), to=tmp_path / 'hyp.jsonl', checkpoint=checkpoint)
        except InterruptedError:
            return None
        return len(seen)

    assert [computed(2, 3), computed(2), computed(2, 3), computed(3)] == [None, 2, None, 5]


@pytest.mark.parametrize(
    'kind', [list, iter, Unsized, lambda x: torch.utils.data.DataLoader(x, None)]
)
def test_other_data_skips_the_batches_that_are_the_same(tmp_path, kind):
    fail_after(10, tmp_path, kind(batches()))
    items = [0, 1, -2, *ITEMS[3:16]]
    assert decode(tmp_path, kind(batches(items))) == [[-2, 3]]
    assert lines(tmp_path) == [2 * x for x in items]


def test_data_that_changes_back_gets_its_own_lines(tmp_path):
    fail_after(3, tmp_path, batches())
    fail_after(2, tmp_path, batches(ITEMS[::-1]))
    assert len(decode(tmp_path, batches())) == 12 - 1 and lines(tmp_path) == LINES


def test_the_digest_sees_all_content_and_nothing_else():
    class Cut:
        def __init__(self, name):
            self.name = name

    x, word = torch.arange(6.0), 'ab'
    different = [x, x.view(2, 3), x.view(torch.int32), x[:0], Cut('a'), Cut('b'), np.eye(2), {1}]
    different += [torch.eye(2).to_sparse(), torch.eye(2).flip(0).to_sparse()]
    assert len(set(map(full_digest, different))) == len(different)
    one = {'a': x.view(1, 6)[:, 1], 'b': [word, word], 'c': Cut({0, 8})}
    other = {'c': Cut({8, 0}), 'b': [word, ''.join(['a', 'b'])], 'a': torch.ones(1)}
    assert full_digest(one) == full_digest(other)
    with pytest.warns(UserWarning, match='cannot pickle'):
        assert full_digest(function := lambda: 0) != full_digest(function)


def test_a_second_job_is_refused(tmp_path):
    def second():
        with pytest.raises(RuntimeError, match='Another job is writing'):
            decode(tmp_path, batches(), Scale(factor=3.0))

    def data():
        yield from batches()[:5]
        assert forked(second) == 0
        yield from batches()[5:]

    decode(tmp_path, data())
    assert lines(tmp_path) == LINES


@pytest.mark.parametrize('options', [{'keep_outputs': False}, {'to': 'hyp.jsonl'}])
def test_memory_does_not_grow(tmp_path, monkeypatch, options):
    def note(trainer, index):
        if index in (500, 999):
            sizes.append(tracemalloc.get_traced_memory()[0])

    monkeypatch.chdir(tmp_path)
    sizes, trainer = [], make(tmp_path, Echo)
    trainer.register_hook(on(on_evaluation_batch_start=note))
    tracemalloc.start()
    try:
        trainer.predict(range(1000), **options)
    finally:
        tracemalloc.stop()
    assert (sizes[1] - sizes[0]) / 500 < 20


@pytest.mark.parametrize('is_loader', [True, False])
@pytest.mark.parametrize('parallel', MODES)
def test_two_ranks_then_one_then_three(tmp_path, parallel, is_loader):
    """The model calls a collective, and in the end two of three ranks have nothing to do."""

    def run(limit=None, number=None):
        data = pt.data.Loader(ITEMS, 2) if is_loader else pt.data.shard(batches())
        model = Scale(limit, number, talks=True)
        return decode(tmp_path, data, model, seed=limit or 0, parallel=parallel)

    def killed(rank):
        return forked(run, 3, signal.SIGKILL)

    assert all(all_succeed(2, killed))
    assert forked(run, 5, signal.SIGKILL) == -signal.SIGKILL
    assert not (tmp_path / 'hyp.jsonl').exists()
    seen = all_succeed(3, lambda rank: run())
    assert len({tuple(batch) for own in seen for batch in own}) == 12 - 2 * 3 - 5
    assert lines(tmp_path) == LINES


def test_ctrl_c_on_one_rank_ends_the_other(tmp_path):
    def run(rank):
        with pytest.raises(_ranks.RankFailed):
            decode(tmp_path, pt.data.Loader(ITEMS, 2), Scale(2 if rank else None, signal.SIGINT))

    assert on_ranks(2, lambda rank: forked(run, rank)) == [0, 130]
    assert len(decode(tmp_path, pt.data.Loader(ITEMS, 2))) == 12 - 6 - 2
    assert lines(tmp_path) == LINES


def test_uneven_ranks_and_their_mistakes(tmp_path):
    def run(rank):
        decode(tmp_path, pt.data.shard(batches()[:5]), Scale(talks=True))
        assert _ranks.on_first(lambda: lines(tmp_path)) == LINES[:10]
        assert len(decode(tmp_path, batches())) == 6
        assert _ranks.on_first(lambda: lines(tmp_path)) == LINES
        with pytest.raises(ValueError, match='differs between the ranks'):
            decode(tmp_path / str(rank), batches())

    all_succeed(2, run)
