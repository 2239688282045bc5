"""Any other source resumes exactly, or says so."""

import concurrent.futures
import itertools
import random
import time
import types
import warnings

import lazy_dataset
import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import padertrainer as pt
from tests import sources
from tests.helpers import Net, assert_equal, every, example, examples, load, make, on, stop_at
from tests.ranks.launch import all_succeed
from tests.sources import Items, noisy
from tests.train.test_resume import assert_same_run


def hub_stream(shuffled, augmented=False):
    stream = sources.hub_dataset(id=range(12)).to_iterable_dataset(num_shards=4)
    stream = stream.shuffle(seed=0, buffer_size=6) if shuffled else stream
    make_example = sources.augment if augmented else dict
    return stream.map(lambda row: make_example(example(row['id']))).with_format('torch')


def first_of_two(rows):
    return rows[0]


HOLDERS = {
    'bare': lambda stream: stream.batch(2).map(lambda rows: {k: v[0] for k, v in rows.items()}),
    **{
        f'{kind.__name__}, {workers} workers': lambda stream, kind=kind, workers=workers: kind(
            stream, 2, num_workers=workers, collate_fn=first_of_two
        )
        for kind in (DataLoader, StatefulDataLoader)
        for workers in (0, 2)
    },
}


@pytest.mark.parametrize('holder', HOLDERS)
@pytest.mark.parametrize('shuffled', [False, True])
def test_hugging_face_streams(holder, shuffled):
    log = assert_same_run(
        [2, 6, 9, 12], source=lambda: HOLDERS[holder](hub_stream(shuffled)), stop=18
    )
    ids = [entry[1] for entry in log if entry[0] == 'example']
    assert len(ids) == 18 and (not shuffled or ids[:6] != ids[6:12] != ids[12:])


def test_a_stream_that_is_augmented_in_the_workers_of_a_stateful_loader():
    holder = HOLDERS['StatefulDataLoader, 2 workers']
    assert_same_run([3], source=lambda: holder(hub_stream(False, augmented=True)), stop=8)


def test_an_unshuffled_stream_needs_no_replay_and_can_be_used_again(tmp_path, capsys):
    for stop in (5, 7):
        stream = hub_stream(shuffled=False)
        make(tmp_path, stop=stop).train(stream, resume='auto')
    assert 'batches again' not in capsys.readouterr().out and len(list(stream)) == 12


def test_the_outermost_set_epoch_is_called_once_before_each_pass(tmp_path):
    class Counts(IterableDataset):
        def __init__(self, name, inner=()):
            self.name, self.inner = name, inner

        def set_epoch(self, epoch):
            calls.append((self.name, epoch))

        def __iter__(self):
            return iter(examples(2))

    calls, held_out = [], Counts('validation')
    loader = DataLoader(Counts('outer', Counts('inner')), None, collate_fn=lambda x: held_out and x)
    make(tmp_path, stop=6).train(pt.data.take(loader, 2))
    assert calls == [('outer', epoch) for epoch in range(3)]


def outcome(tmp_path, source, cut, end, model=Net, foreseen=True, validation=None):
    """Return whether a run in two parts equals the whole one, and what the resume has warned of."""
    for name, stop in (('whole', end), ('parts', cut), ('parts', end)):
        trainer = make(tmp_path / name, model, stop=stop if foreseen else end)
        trainer.register_hook([] if foreseen else stop_at(stop))
        if validation:
            trainer.register_validation_hook(validation(), trigger=every(2), max_checkpoints=None)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter('always')
            trainer.train(source(), resume='auto')
    whole, parts = load(tmp_path / 'whole'), load(tmp_path / 'parts')
    same = all(torch.equal(value, parts['model'][key]) for key, value in whole['model'].items())
    said = [str(warning.message) for warning in caught if 'not exact' in str(warning.message)]
    return same and whole['hooks'] == parts['hooks'], ' '.join(said)


RNG = None
utils = types.ModuleType('utils')


class InHelper(Items):
    def __getitem__(self, index):
        return self.augment(example(index))

    def augment(self, item):
        return noisy(item, RNG.random())


class InComprehension(Items):
    def __getitem__(self, index):
        return [noisy(example(i), sum(RNG.random() for _ in 'a')) for i in [index]][0]


class InModule(Items):
    def __getitem__(self, index):
        return noisy(example(index), utils.rng.random())


class InClass(Items):
    def __getitem__(self, index):
        return noisy(example(index), self.rng.random())


@pytest.mark.parametrize('kind', [InHelper, InComprehension, InModule, InClass, 'corpora'])
def test_generators_are_found_in_odd_places(tmp_path, kind):
    def source():
        global RNG
        RNG, utils.rng, InClass.rng = map(np.random.default_rng, range(3))  # as in a new process
        corpora = [Items(sources.private_noise(), 1) for _ in range(size)]
        return DataLoader(ConcatDataset(corpora) if kind == 'corpora' else kind(), batch_size=None)

    size = 40 if kind == 'corpora' else 6
    assert outcome(tmp_path, source, size, size + 40) == (True, '')


def hidden_noise():
    counter = itertools.count()
    return sources.loader(lambda item: noisy(item, next(counter) / 100))


@pytest.mark.parametrize(('cut', 'foreseen'), [(6, True), (8, True), (8, False)])
@pytest.mark.parametrize(
    'source', [hidden_noise, lambda: pt.data.take(itertools.cycle(examples(7)), 6)]
)
def test_state_that_is_not_found_is_noticed(tmp_path, source, cut, foreseen):
    same, said = outcome(tmp_path, source, cut, 14, foreseen=foreseen)
    assert not same and 'pt.data.Loader' in said


def test_a_count_of_passes_that_shows_only_late_is_noticed(tmp_path):
    class Growing:
        def __init__(self):
            self.n = 0

        def __iter__(self):
            self.n += 1
            return iter(examples(4 + 2 * self.n))

    same, said = outcome(tmp_path, Growing, 6, 14)
    assert not same and 'state that was not found' in said


class AttributeDict(dict):
    __getattr__ = dict.__getitem__


class SlottedOptions:
    __slots__ = ('values',)

    def __init__(self, **values):
        self.values = values

    def __getattr__(self, name):
        return self.values[name]


@pytest.mark.parametrize('options', [AttributeDict, SlottedOptions])
@pytest.mark.parametrize('cut', [6, 8])
def test_an_iterable_may_hold_objects_whose_getattr_raises_key_error(tmp_path, options, cut):
    class Shuffled:
        def __init__(self):
            self.options, self.rng = options(size=6), random.Random(0)

        def __iter__(self):
            return iter(self.rng.sample(examples(6), self.options.size))

    assert outcome(tmp_path, Shuffled, cut, 14) == (True, '')


def test_a_hooks_own_set_epoch_holds_and_another_signature_is_left_alone(tmp_path):
    class Own(sources.Reshuffled):
        def __iter__(self):
            seen.append(self.epoch_number)
            return super().__iter__()

    class Other(sources.Reshuffled):
        def set_epoch(self, epoch, total):
            raise AssertionError

    trainer, data, seen = make(tmp_path / 'a', stop=7), Own(), []
    trainer.register_hook(on(on_train_epoch_start=lambda t: data.set_epoch(t.epoch + 100)))
    trainer.train(data)
    make(tmp_path / 'b').train(Other())
    assert seen == [100, 101]


def test_also_in_the_validation_data(tmp_path):
    same, said = outcome(tmp_path, lambda: examples(6), 4, 8, validation=hidden_noise)
    assert not same and 'not exact for the validation data' in said


@pytest.mark.parametrize('kind', [sources.Stateful, sources.StatefulAtItsEnd])
def test_validation_data_with_a_state_pair(tmp_path, kind):
    class Shifting(kind):
        passes = 0

        def __iter__(self):
            for item in super().__iter__():
                self.passes += item['id'] == 0
                yield noisy(item, self.passes)

        def state_dict(self):
            return {**super().state_dict(), 'passes': self.passes}

        def load_state_dict(self, state):
            super().load_state_dict(state)
            self.passes = state['passes']

    assert outcome(tmp_path, lambda: examples(6), 4, 8, validation=Shifting) == (True, '')


def test_the_insides_of_declared_state_are_left_alone(tmp_path):
    class Declares(Items):
        def __init__(self):
            super().__init__()
            self.rng = np.random.default_rng()

        state_dict, load_state_dict = lambda self: {}, lambda self, state: None

    make(tmp_path, stop=6).train(DataLoader(Declares(), batch_size=None))
    assert list(load(tmp_path)['run']['ranks'][0]['feed']['cursor']['history']) == [
        'source.dataset'
    ]


class Buffered:
    def __init__(self, pops=False):
        self.pops = pops

    def __iter__(self):
        buffer = list(range(5000))
        for index in itertools.count(5000):
            place = int(torch.randint(5000, ()))
            yield example(buffer[place])
            if self.pops:
                buffer.append(buffer.pop(place) and index)
            else:
                buffer[place] = index


@pytest.mark.parametrize('foreseen', [False, True])
@pytest.mark.parametrize('source', [Buffered, lambda: Buffered(True), lambda: iter(Buffered())])
def test_a_shuffle_buffer_on_the_models_generator(tmp_path, source, foreseen):
    assert 'not exact' in outcome(tmp_path / 'a', source, 20, 24, foreseen=foreseen)[1]
    assert outcome(tmp_path / 'b', source, 20, 24, lambda: Net(0), foreseen) == (True, '')


def test_an_endless_chain_of_loaders_draws_no_warning(tmp_path):
    assert outcome(tmp_path, sources.endless, 60, 70) == (True, '')


def mixed(_):
    time.sleep(0.002)
    return {**example(0), 'draws': (np.random.rand(), random.random())}


class Pooled:
    def __iter__(self):
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            yield from pool.map(mixed, range(100))


def prefetched():
    return lazy_dataset.new(list(range(100))).map(mixed).prefetch(2, 16)


@pytest.mark.parametrize('source', [prefetched, Pooled])
def test_no_generator_is_rewound_under_running_threads(tmp_path, source):
    class Slow(Net):
        def modify_summary(self, summary):
            time.sleep(0.02)
            return super().modify_summary(summary)

    seen = []
    for stop in (30, 100):
        trainer = make(tmp_path, Slow, stop=stop, summary_trigger=every(7))
        trainer.register_validation_hook(examples(1), trigger=every(10))
        trainer.register_hook(on(post_step=lambda t, x, *_: seen.append(x['draws'])))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter('always')
            seen.clear()
            trainer.train(source(), resume='auto')
        assert all(len(set(numbers)) == len(seen) for numbers in zip(*seen, strict=True))
    assert 'prefetching threads' in ' '.join(str(w.message) for w in caught) or source is Pooled
    assert any('not exact' in str(warning.message) for warning in caught)


def test_validation_still_changes_nothing_under_threads_that_draw_nothing(tmp_path):
    class Draws(Net):
        def forward(self, example):
            return super().forward(example) + np.random.rand()

    for name in 'ab':
        trainer = make(tmp_path / name, Draws, stop=9)
        if name == 'a':
            trainer.register_validation_hook(examples(1), trigger=every(2))
        trainer.train(sources.SOURCES['prefetch']())
    torch.testing.assert_close(*(load(tmp_path / name)['model'] for name in 'ab'), rtol=0, atol=0)


@pytest.mark.parametrize('replay', [True, False])
def test_a_replay_says_its_cost_first_and_can_be_declined(tmp_path, capsys, replay):
    def loud(item):
        print('load')
        return {**sources.augment(item), 'size': 1 + item['id'] % 3}

    def source():
        stages = lazy_dataset.new(examples(20)).shuffle(reshuffle=True).map(loud).prefetch(2, 2)
        return stages.batch_dynamic_time_series_bucket(2, 'size', 0.1).map(sources.first).cycle()

    make(tmp_path, stop=50).train(source())
    capsys.readouterr()
    trainer = make(tmp_path, stop=51)
    with pytest.warns(UserWarning, match='not exact' if replay else 'replay=False, epoch 0 starts'):
        trainer.train(source(), resume=True, replay=replay)
    before, message, after = capsys.readouterr().out.partition('must load 50 batches again')
    assert before.count('load\n') < 25 and trainer.iteration == 51
    assert bool(message) == replay == ('replay=False' in after) == (after.count('load') > 90)


def test_replay_false_changes_nothing_where_none_is_needed(tmp_path):
    for name, stop in (('a', 9), ('b', 4), ('b', 9)):
        make(tmp_path / name, stop=stop).train(sources.loader(), resume='auto', replay=False)
    torch.testing.assert_close(*(load(tmp_path / name)['model'] for name in 'ab'), rtol=0, atol=0)


@pytest.mark.parametrize(
    ('source', 'validation', 'cause'),
    [
        (prefetched, None, 'train_iterator: prefetching threads'),
        (Pooled, None, 'train_iterator: prefetching threads'),
        (hidden_noise, None, 'train_iterator: .*state that was not found'),
        (lambda: sources.loader(num_workers=1, persistent_workers=True), None, 'persistent'),
        (Buffered, None, 'remembers what it drew'),
        (lambda: examples(2), hidden_noise, 'validation_iterator: .*state that was not found'),
    ],
)
def test_test_run_names_what_a_real_resume_would_lose(tmp_path, capsys, source, validation, cause):
    with pytest.warns(UserWarning, match=f'A resume would change the run.*{cause}.*data.Loader'):
        make(tmp_path).test_run(source(), validation() if validation else examples(2))
    assert '[warn] a resume is exact' in capsys.readouterr().out


@pytest.mark.parametrize('name', ['Loader', 'workers', 'set_epoch', 'prefetch', 'endless'])
def test_test_run_promises_only_what_it_has_checked(tmp_path, capsys, name):
    make(tmp_path).test_run(sources.SOURCES[name](), sources.own_loader())
    output = capsys.readouterr().out
    assert ('[ ok ] a resume is exact' in output) == (name != 'endless')
    assert ('Not checked for a resume' in output) == (name == 'endless')


class ManualNet(Net):
    def manual_step(self, trainer, example):
        trainer.backward(self.review(example, self(example))['loss'])
        trainer.apply_gradients()


@pytest.mark.parametrize('workers', [0, 1])
def test_ranks_that_must_draw_alike_are_told_once_that_they_augment_alike(tmp_path, workers):
    def train(rank):
        counts = []
        for name, transform, seed in (
            ('a', sources.augment, 0),
            ('b', sources.augment, rank),
            ('c', dict, 0),
        ):
            loader = DataLoader(pt.data.shard(Items(transform)), None, num_workers=workers)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter('always')
                make(tmp_path / name, ManualNet, stop=7, seed=seed).train(loader)
            counts.append(sum('seed + trainer.rank' in str(w.message) for w in caught))
        return counts

    assert all_succeed(2, train) == [[1, 0, 0], [0, 0, 0]]


def test_a_list_that_shuffles_itself_is_iterated_once_per_epoch(tmp_path):
    class Shuffling(list):
        def __iter__(self):
            passes.append(self)
            return iter(random.sample(self[:], len(self)))

    passes = []
    make(tmp_path / 'whole', stop=13).train(Shuffling(examples(5)))
    assert len(passes) == 3
    for stop in (7, 13):
        make(tmp_path / 'parts', stop=stop).train(Shuffling(examples(5)), resume='auto')
    assert_equal(load(tmp_path / 'parts')['model'], load(tmp_path / 'whole')['model'])
