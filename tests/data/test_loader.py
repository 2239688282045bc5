import concurrent.futures
import multiprocessing
import random

import lazy_dataset
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, TensorDataset

import padertrainer as pt
from padertrainer.data import Loader
from tests import sources
from tests.helpers import (
    MODES,
    Net,
    assert_equal,
    every,
    examples,
    load,
    make,
    on,
    python,
    script,
    stop_at,
    weights,
)
from tests.ranks.launch import all_succeed


def draws():
    return [random.random(), np.random.rand(), torch.rand(1).item()]


class Drawing:
    def __len__(self):
        return 11

    def __getitem__(self, index):
        return [index, *draws()]


def collate(items):
    return [*items, draws()]


def epoch_of(loader, epoch):
    loader.set_epoch(epoch)
    return list(loader)


def test_batches_and_draws_depend_on_seed_and_epoch_alone():
    def batches(seed=1, epoch=2, workers=0):
        return epoch_of(Loader(Drawing(), 3, seed=seed, collate_fn=collate, workers=workers), epoch)

    pt.seed_everything(0)
    expected, after = batches(), draws()
    assert batches(workers=1) == batches(workers=4) == batches() == expected
    assert batches(seed=2) != expected != batches(epoch=3) != batches(seed=3, epoch=1)
    numbers = [x for batch in expected for item in batch for x in item[-3:]]
    assert len(set(numbers)) == len(numbers) and not multiprocessing.active_children()
    pt.seed_everything(0)
    batches(workers=1)
    assert draws() == after
    pt.seed_everything(0)
    assert draws() == after


def test_any_start_method(tmp_path):
    source = """
        import multiprocessing, random, numpy, torch, padertrainer as pt
        class Drawing(list):
            def __getitem__(self, index):
                return index, random.random(), numpy.random.rand(), torch.rand(1).item()
        if __name__ == '__main__':
            expected = list(pt.data.Loader(Drawing(range(5)), seed=0))
            for method in ('spawn', 'forkserver'):
                multiprocessing.set_start_method(method, force=True)
                assert list(pt.data.Loader(Drawing(range(5)), seed=0, workers=1)) == expected
    """
    python(script(tmp_path / 'load.py', source))


@pytest.mark.parametrize(
    'dataset',
    [
        lambda: [{'i': i} for i in range(7)],
        lambda: sources.hub_dataset(i=range(7)),
        lambda: lazy_dataset.new({str(i): i for i in range(7)}).map(lambda i: {'i': i}),
        lambda: torch.utils.data.Subset([{'i': i} for i in range(9)], range(7)),
    ],
)
def test_kinds_of_datasets(dataset):
    assert list(Loader(dataset(), shuffle=False)) == [{'i': i} for i in range(7)]
    loader = Loader(dataset(), 3)
    assert sorted(torch.cat([batch['i'] for batch in loader]).tolist()) == list(range(7))
    assert (len(loader), [len(x['i']) for x in Loader(dataset(), 3, drop_last=True)]) == (3, [3, 3])


@settings(max_examples=150)
@given(
    st.lists(st.integers(0, 50) | st.floats(0, 50), min_size=1, max_size=80),
    st.integers(50, 400),
    st.none() | st.integers(1, 9),
    st.booleans(),
)
def test_batches_by_length_keep_their_limits(lengths, limit, size, shuffle):
    options = {'lengths': lengths, 'max_padded_length': limit, 'collate_fn': list}
    loader = Loader(range(len(lengths)), size, shuffle=shuffle, seed=0, **options)
    for epoch in range(4):
        batches = epoch_of(loader, epoch)
        assert sorted(sum(batches, [])) == list(range(len(lengths))) and len(batches) == len(loader)
        for batch in batches:
            assert 0 < len(batch) <= (size or 80)
            assert len(batch) * max(lengths[index] for index in batch) <= limit


@pytest.mark.parametrize('options', [{'max_padded_length': 1500}, {'batch_size': 16}])
def test_batches_by_length_vary_and_pad_little(options):
    lengths = np.random.default_rng(0).lognormal(4, 0.4, 2000)
    loader = Loader(range(2000), lengths=lengths, collate_fn=list, seed=0, **options)
    first, second = epoch_of(loader, 0), epoch_of(loader, 1)
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) < len(first) / 10
    longest = [lengths[batch].max() for batch in first]
    assert np.dot(longest, list(map(len, first))) < 1.1 * lengths.sum()
    assert abs(np.corrcoef(longest, range(len(first)))[0, 1]) < 0.3


@pytest.mark.parametrize(
    ('dataset', 'options', 'message'),
    [
        (iter([1]), {}, 'needs a length and integer indices'),
        (DataLoader([1]), {}, 'DataLoader goes to the trainer'),
        (lazy_dataset.new([1]).shuffle(reshuffle=True), {}, 'Leave out its stages that shuffle'),
        ({'train': [1]}, {}, r"keys such as \['train'\]"),
        ([], {}, 'is empty'),
        ([1], {'batch_size': 0}, 'batch_size=0'),
        ([1], {'workers': -1}, 'workers=-1'),
        ([1], {'seed': 'a'}, "seed='a'"),
        ([1], {'shuffle': 'no'}, "shuffle='no'"),
        ([1], {'collate_fn': list}, 'Add batch_size'),
        ([1], {'drop_last': True}, 'drop_last=True needs'),
        ([1], {'max_padded_length': 5}, 'needs lengths'),
        ([1], {'lengths': [1]}, 'Add max_padded_length'),
        ([1], {'lengths': len, 'batch_size': 1}, 'a number for each of the 1 items'),
        ([1], {'lengths': [1, 2], 'batch_size': 1}, r'shape \(2,\)'),
        ([1, 2], {'lengths': [1, np.nan], 'batch_size': 1}, r'lengths\[1\] is nan'),
        ([1, 2], {'lengths': [1, 9], 'max_padded_length': 5}, 'Item 1 has the length 9, above'),
    ],
)
def test_bad_arguments(dataset, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Loader(dataset, **options)


def test_it_follows_the_runs_seed_also_when_built_anew(tmp_path):
    class Data(pt.DataModule):
        reload_every_n_epochs = 1
        train_dataset = staticmethod(sources.own_loader)

    for name, stop, seed in (('a', 15, 0), ('b', 4, 0), ('b', 15, 1), ('c', 15, 1)):
        trainer, ids = make(tmp_path / name, stop=stop, seed=seed), []
        trainer.register_hook(on(post_step=lambda t, x, *_: ids.append(x['id'])))
        trainer.train(Data(), resume='auto')
        if name == 'a':
            expected = ids
    assert_equal(load(tmp_path / 'a')['model'], load(tmp_path / 'b')['model'])
    assert ids != expected and expected[:6] != expected[6:12]


def test_as_validation_data_it_is_always_the_same_even_if_it_also_trains(tmp_path):
    seen = []
    for stop, seed in ((8, 0), (14, 1)):
        trainer, loader = make(tmp_path, stop=stop, seed=seed), sources.own_loader()
        trainer.register_validation_hook(loader)
        note = lambda t, x: seen[-1].append(x['x'].tobytes())  # noqa: E731
        trainer.register_hook(
            on(on_evaluation_start=lambda *_: seen.append([]), on_evaluation_batch_start=note)
        )
        trainer.train(loader, resume='auto')
    trainer.evaluate(loader)
    assert len(seen) >= 4 and all(batches == seen[0] for batches in seen)


@pytest.mark.parametrize('foreseen', [False, True])
def test_a_resume_loads_nothing_before_its_place(tmp_path, foreseen):
    trainer = make(tmp_path, stop=90 if foreseen else 99)
    trainer.register_hook(stop_at(90))
    trainer.train(Loader(sources.Items(size=100)))
    items = sources.Items(size=100)
    make(tmp_path, stop=92).train(Loader(items), resume=True)
    assert len(items.reads) == 3


def test_other_arguments_are_noticed_at_an_epochs_end(tmp_path, capsys):
    make(tmp_path, stop=6).train(sources.own_loader(seed=1))
    make(tmp_path, stop=8).train(sources.own_loader(seed=2), resume=True)
    assert 'Loader.seed changed from 1 to 2.' in capsys.readouterr().out


@pytest.mark.parametrize('stop', [3, 8])
def test_a_generator_of_the_dataset_in_workers_is_replayed(tmp_path, capsys, stop):
    for name, until in (('a', 11), ('b', stop), ('b', 11)):
        loader = sources.own_loader(sources.private_noise(), workers=1)
        make(tmp_path / name, stop=until).train(loader, resume='auto')
    assert_equal(load(tmp_path / 'a')['model'], load(tmp_path / 'b')['model'])
    assert 'batches again' in capsys.readouterr().out


def test_behind_a_thread_it_follows_the_run_and_warns(tmp_path):
    class Threaded:
        def __iter__(self):
            with concurrent.futures.ThreadPoolExecutor(1) as pool:
                return iter(pool.submit(list, loader).result())

    trainer, loader, ids = make(tmp_path), Loader(examples(9)), []
    trainer.register_hook(on(on_evaluation_batch_start=lambda t, x: ids.append(x['id'])))
    loader.set_epoch(5)
    trainer.evaluate(loader)
    with pytest.warns(UserWarning, match='runs in a prefetching thread'):
        trainer.evaluate(Threaded())
    assert ids[:9] == ids[9:]


def leg(folder, ranks, stop, size, window=1):
    """Train on until `stop`, and return the ids of each rank, and the weights."""

    def train(rank):
        ids, options = [], {'accumulation': 'mean', 'virtual_minibatch_size': window}
        model = lambda: Net(0, norm=False)  # noqa: E731
        trainer = make(folder, model, pt.optimizer.SGD(lr=0.1), stop, seed=7 * rank, **options)
        trainer.register_hook(on(post_step=lambda t, x, *_: ids.append((t.epoch, x['id']))))
        trainer.register_validation_hook(Loader(examples(3)))
        trainer.train(Loader(sources.Items(sources.augment, size)), resume='auto')
        return ids, weights(trainer)

    results = [train(0)] if ranks == 1 else all_succeed(ranks, train)
    dealt = [x for turn in zip(*(ids for ids, _ in results), strict=True) for x in turn]
    return dealt, results[0][1]


def test_other_numbers_of_ranks_go_on_at_the_same_batch_with_the_same_weights(tmp_path):
    expected, final = leg(tmp_path / 'one', 1, 7, 18, window=6)
    legs = [
        leg(tmp_path / 'many', n, stop, 18, 6 // n) for n, stop in ((2, 1), (3, 3), (1, 5), (2, 7))
    ]
    assert sum((ids for ids, _ in legs), []) == expected
    torch.testing.assert_close(legs[-1][1], final)


def test_what_does_not_fill_the_last_round_is_left_out_and_reported(tmp_path, capfd):
    order = leg(tmp_path / 'one', 1, 14, 7)[0]
    ids = leg(tmp_path / 'many', 1, 2, 7)[0] + leg(tmp_path / 'many', 2, 5, 7)[0]
    assert ids == order[:6] + order[7:9]
    assert capfd.readouterr().out.count("leaves out 1 of an epoch's 7 batches") == 1
    # One batch is left for three ranks, so the epoch is over.
    ids = leg(tmp_path / 'end', 1, 6, 7)[0] + leg(tmp_path / 'end', 3, 7, 7)[0]
    assert ids == order[:6] + order[7:10]


@pytest.mark.parametrize('mode', MODES)
def test_an_evaluation_on_ranks_sees_each_item_once(tmp_path, mode):
    def evaluate(rank):
        trainer, ids = make(tmp_path, seed=rank, parallel=mode), []
        trainer.register_hook(on(on_evaluation_batch_start=lambda t, x: ids.append(x['id'])))
        trainer.evaluate(pt.data.take(Loader(examples(5)), 9))
        with pytest.raises(ValueError, match='1 batches for 2 ranks'):
            iter(Loader(TensorDataset(torch.ones(2)), 2))
        return ids

    assert sorted(sum(all_succeed(2, evaluate), [])) == list(range(5))


def test_the_resume_on_the_same_ranks_is_exact(tmp_path):
    def train(rank):
        for name, stop, seed in (('a', 8, 0), ('b', 2, 0), ('b', 3, 5), ('b', 8, 9)):
            trainer = make(tmp_path / name, stop=stop, seed=seed, checkpoint_trigger=every(4))
            trainer.train(pt.data.shard(sources.own_loader()), resume='auto')

    all_succeed(2, train)
    assert_equal(load(tmp_path / 'a')['model'], load(tmp_path / 'b')['model'])
