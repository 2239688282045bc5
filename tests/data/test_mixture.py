import collections
import sys
import warnings
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import padertrainer as pt
from padertrainer.data import Loader, mix, orders
from tests.data.test_loader import epoch_of
from tests.helpers import assert_equal, examples, make, on, weights


def named(**sizes):
    return {name: [(name, index) for index in range(size)] for name, size in sizes.items()}


def flat(batches):
    return [item for batch in batches for item in batch]


@settings(max_examples=40)
@given(
    sizes=st.tuples(*[st.integers(1, 60)] * 3),
    shares=st.tuples(st.floats(0.1, 1), st.floats(0.1, 1), st.sampled_from([0, 0.3, 2])),
    size=st.integers(40, 150),
    shuffle=st.booleans(),
)
def test_shares_hold_throughout_and_no_item_repeats_early(sizes, shares, size, shuffle):
    sources, shares = named(**dict(zip('abc', sizes, strict=True))), np.array(shares) / sum(shares)
    mixture = mix(sources, dict(zip('abc', shares, strict=True)), size)
    loader = Loader(mixture, 7, collate_fn=list, shuffle=shuffle, seed=0)
    epochs = [flat(epoch_of(loader, epoch)) for epoch in range(4)]
    assert {len(epoch) for epoch in epochs} == {size} == {len(mixture)}
    for (name, source), share in zip(sources.items(), shares, strict=True):
        seen_so_far = np.cumsum([item[0] == name for item in epochs[1]])
        assert abs(seen_so_far[-1] - share * size) < 1
        assert np.abs(seen_so_far - share * np.arange(1, size + 1)).max() < 4
        own = [item for item in flat(epochs) if item[0] == name]
        for start in range(0, len(own), len(source)):
            one_pass = own[start : start + len(source)]
            assert len(set(one_pass)) == len(one_pass)


def test_a_large_sorted_source_is_sampled_from_all_over_and_wholly():
    count = 200_003
    loader = Loader(mix({'a': range(count), 'b': [-1]}, {'a': 9, 'b': 1}, 100_000), 1000, seed=1)
    items = []
    for epoch in range(5):
        loader.set_epoch(epoch)
        items += [index for batch in loader.plan() for index in batch if index < count]
    first, second = np.array(items[:count]), np.array(items[count : 2 * count])
    assert np.array_equal(np.sort(first), np.arange(count))
    assert np.array_equal(np.sort(second), np.arange(count))
    for kinds in (first[:4000] % 4, first[:4000] * 4 // count):
        assert np.bincount(kinds).min() > 850
    assert 200 < len(set(first[:10_000]) & set(second[:10_000])) < 1000  # 500 by chance


def test_the_order_follows_seed_and_names_but_not_the_listing_or_the_workers():
    def items(sources, **options):
        return list(Loader(mix(sources, {'a': 1, 'b': 1}), 4, collate_fn=list, **options))

    expected = items(named(a=20, b=20), seed=1)
    assert items(named(b=20, a=20), seed=1, workers=1) == expected != items(named(a=20, b=20))
    a, b = ([index for own, index in flat(expected) if own == name] for name in 'ab')
    assert a != b


def test_batches_by_length_keep_their_limit_their_number_and_the_passes():
    sources, rng = named(long=300, short=50), np.random.default_rng(0)
    lengths = {'long': rng.uniform(5, 20, 300), 'short': rng.uniform(1, 4, 50)}
    mixture = mix(sources, {'long': 1, 'short': 1}, 200)
    loader = Loader(mixture, lengths=lengths, max_padded_length=60, collate_fn=list, seed=0)
    epochs = [epoch_of(loader, epoch) for epoch in range(6)]
    assert {len(epoch) for epoch in epochs} == {len(loader)}
    padded = [len(x) * max(lengths[name][index] for name, index in x) for x in flat(epochs)]
    seen = flat(flat(epochs))
    assert max(padded) <= 60 and sum(padded) < 1.15 * sum(lengths[x][i] for x, i in seen)
    assert {(x[0], n) for x, n in collections.Counter(seen).items()} == {('long', 2), ('short', 12)}


@pytest.mark.parametrize('sizes', [{'batch_size': 8}, {'max_padded_length': 80}])
@pytest.mark.parametrize('shuffle', [True, False])
def test_copies_are_swapped_between_the_batches_that_would_hold_them(monkeypatch, sizes, shuffle):
    lengths = np.random.default_rng(0).uniform(5, 15, 350)
    mixture = mix({'a': range(300), 'b': range(300, 350)}, {'a': 6, 'b': 5}, 550)
    by_name = {'a': lengths[:300], 'b': lengths[300:]}
    loader = Loader(mixture, lengths=by_name, collate_fn=list, shuffle=shuffle, seed=0, **sizes)
    batches = list(loader)
    monkeypatch.setattr(loader._order, 'repeats', False)
    sorted_only = list(loader)
    assert sum(len(x) - len(set(x)) for x in sorted_only) > 50
    assert sorted(flat(batches)) == sorted(flat(sorted_only))
    for batch, unswapped in zip(batches, sorted_only, strict=True):
        assert len(set(batch)) == len(batch) == len(unswapped)
        assert batch == unswapped or len(set(unswapped)) < len(unswapped)
    padded = [len(x) * lengths[x].max() for x in batches]
    assert max(padded) <= sizes.get('max_padded_length', 120)
    assert sum(padded) < 1.1 * lengths[flat(batches)].sum()


def test_copies_that_no_batch_can_take_stay():
    loader = Loader(mix({'a': [0, 1]}, {'a': 1}, 40), 4, lengths={'a': [1, 2]}, collate_fn=list)
    batches = list(loader)
    assert sorted(flat(batches)) == [0] * 20 + [1] * 20 and {len(set(x)) for x in batches} == {2}


def sharded_sources(count):
    return [orders.Source(f's{n}', 400, 300 + n, range(0, 401, 20), 4) for n in range(count)]


@pytest.mark.parametrize(('shuffles', 'expected'), [(True, 97971277), (False, 60285323)])
def test_the_order_is_that_of_stored_runs(shuffles, expected):
    sources = [*sharded_sources(5), orders.Source('x', 7, 0), orders.Source('y', 70_000, 69_000)]
    items, edges = orders.Interleaving(sources, shuffles).draw(1, 2, np.random.default_rng(3))
    assert zlib.crc32(repr((items.tolist(), edges)).encode()) == expected


def test_the_calls_for_a_mixture_grow_in_proportion_to_its_sources():
    def calls(function, count):
        events, earlier = [], sys.getprofile()
        sys.setprofile(lambda *_: events.append(None))
        try:
            function(count)
        finally:
            sys.setprofile(earlier)
        return len(events)

    def mixing(count):
        mix({f's{n}': range(50) for n in range(count)}, {f's{n}': 1 + n / 7 for n in range(count)})

    def planning(count):
        orders.Interleaving(sharded_sources(count), True).draw(0, 1, np.random.default_rng(0))

    for function in (mixing, planning):
        function(1)
        assert calls(function, 80) < 12 * calls(function, 10)


def test_a_run_describes_its_mixture_once_and_resumes_exactly(tmp_path, capsys):
    def run(folder, stop):
        mixture = mix({'read': examples(8), 'phone': examples(2, 8)}, {'read': 3, 'phone': 2})
        trainer = make(folder, stop=stop)
        trainer.train(Loader(mixture), resume='auto')
        return weights(trainer)

    whole = run(tmp_path / 'whole', 25)
    line = 'An epoch of the mixture sees phone 2 times (4 items), read 0.75 times (6 items).'
    assert capsys.readouterr().out.count(line) == 1
    for stop in (3, 10, 17):
        run(tmp_path / 'parts', stop)
    assert_equal(run(tmp_path / 'parts', 25), whole)


@pytest.mark.parametrize('to', [None, 'hyp.jsonl'])
def test_an_evaluation_that_repeats_or_leaves_out_items_draws_a_warning(tmp_path, to):
    def run(weight):
        loader = Loader(mix({'a': examples(4), 'b': examples(2, 4)}, {'a': weight, 'b': 1}), seed=0)
        trainer = make(tmp_path)
        trainer.register_hook(on(on_evaluation_batch_start=lambda _, x: seen.append(x['id'])))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter('always')
            trainer.predict(loader, to=tmp_path / to) if to else trainer.evaluate(loader)
        return [str(warning.message) for warning in caught]

    seen = []
    assert run(2) == [] and sorted(seen) == list(range(6))
    [message] = run(1)
    assert 'leaves out items. An epoch of the mixture sees a 0.75 times' in message


def test_other_weights_on_resume_are_named(tmp_path, capsys):
    def run(stop, weight):
        mixture = mix({'a': examples(8), 'b': examples(2, 8)}, {'a': 1, 'b': weight})
        make(tmp_path, stop=stop).train(Loader(mixture), resume='auto')

    run(3, 1)
    run(4, 4)
    assert 'Loader.items.b changed from 5 to 8.' in capsys.readouterr().out


@pytest.mark.parametrize(
    ('call', 'message'),
    [
        (lambda: mix([[1], [2]], [1, 1]), 'datasets, a list, names no datasets'),
        (lambda: mix({1: [1]}, {1: 1}), 'has the key 1'),
        (lambda: mix({'a': [1]}, {'b': 1}), r"weights has the keys \['b'\].*\['a'\]"),
        (lambda: mix({'a': []}, {'a': 1}), r"datasets\['a'\], a list, is empty"),
        (lambda: mix({'a': iter([1])}, {'a': 1}), 'needs a length'),
        (lambda: mix({'a': [1]}, {'a': -1}), r"weights\['a'\]=-1"),
        (lambda: mix({'a': [1]}, {'a': 0}), 'are all 0'),
        (lambda: mix({'a': [1]}, {'a': 1}, 0), 'size=0'),
        (lambda: mix({'a': [1], 'b': [1]}, {'a': 1, 'b': 1}, 1), r"no room .* \['b'\]"),
        (lambda: list(mix({'a': [1]}, {'a': 1})), 'Give it to a pt.data.Loader'),
        (lambda: Loader(mix({'a': [1]}, {'a': 1}), 1, lengths=[1]), 'lengths is no dict'),
        (lambda: Loader(mix({'a': [1]}, {'a': 1}), 1, lengths={'a': []}), r"lengths\['a'\] has"),
        (lambda: pt.data.Loader([1, 2], 1, lengths={'x': 1, 'y': 2}), 'lengths, a dict, is not'),
    ],
)
def test_mistakes(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_lengths_in_a_dict_are_read_by_index():
    loader = Loader(['a', 'b', 'c'], 1, lengths={2: 1, 0: 5, 1: 9}, shuffle=False)
    assert flat(loader) == ['c', 'a', 'b']


def test_lengths_by_the_keys_of_a_lazy_dataset():
    lazy_dataset = pytest.importorskip('lazy_dataset')
    data = lazy_dataset.new({'x': 'a', 'y': 'b', 'z': 'c'}).map(str.upper)
    lengths = {'z': 1, 'unused': 7, 'x': 5, 'y': 9}
    assert flat(Loader(data, 1, lengths=lengths, shuffle=False)) == ['C', 'A', 'B']
    for dataset, table, message in [
        (data, collections.defaultdict(int, x=1, z=1), r"lacks 1 of the dataset's 3 .*\['y'\]"),
        (data, {**lengths, 'y': -1}, r"lengths\['y'\] is -1"),
        (data, lengths, "Item 'y' has the length 9"),
        (lazy_dataset.new([1, 2]), lengths, r'has no keys\(\)'),
        (data.tile(2), lengths, r'has no keys\(\)'),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            Loader(dataset, lengths=table, max_padded_length=8)
