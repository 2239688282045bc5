"""lhotse, webdataset and other loaders with state resume exactly, and their mistakes are named."""

import copy
import os
import random
import signal
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import padertrainer as pt
from tests import sources
from tests.data.test_position import outcome
from tests.helpers import assert_equal, every, example, examples, forked, load, make, on, stop_at
from tests.ranks.launch import all_succeed
from tests.sources import Items, noisy

# The libraries are imported late, because they make each later fork slower.
pytestmark = pytest.mark.filterwarnings('ignore:You are using DynamicBucketingSampler')


@pytest.fixture(scope='module')
def corpus(tmp_path_factory):
    """18 items as a lhotse manifest, as Shar, and in six shards of webdataset."""
    import lhotse
    import soundfile
    import webdataset

    folder, cuts = tmp_path_factory.mktemp('corpus'), []
    with webdataset.ShardWriter(str(folder / '%d.tar'), maxcount=3, verbose=0) as writer:
        for index in range(18):
            writer.write({'__key__': str(index), 'cls': index})
            soundfile.write(folder / f'{index}.wav', np.full(80 + 8 * index, 0.25), 8000)
            cuts.append(lhotse.Recording.from_file(folder / f'{index}.wav').to_cut())
    lhotse.CutSet.from_cuts(cuts).to_file(folder / 'cuts.jsonl')
    (folder / 'shar').mkdir()
    lhotse.CutSet.from_cuts(cuts).to_shar(folder / 'shar', {'recording': 'wav'}, shard_size=3)
    return folder


def batch(ids):
    return example(sum(place * index for place, index in enumerate(ids, 1)))


class Audio:
    def __init__(self, transform=None):
        self.transform = transform

    def __getitem__(self, cuts):
        ids = [int(cut.recording_id) for cut in cuts]
        cuts = self.transform(cuts) if self.transform else cuts
        return noisy(batch(ids), sum(cut.load_audio().mean() for cut in cuts))


class SavesItsSampler(DataLoader):
    def state_dict(self):
        return self.sampler.state_dict()

    def load_state_dict(self, state):
        self.sampler.load_state_dict(state)


def lhotse_loader(corpus, name, workers=0, kind=DataLoader):
    import lhotse
    from lhotse import dataset

    cuts = lhotse.load_manifest_lazy(corpus / 'cuts.jsonl')
    if 'Shar' in name:
        options = {'shuffle_shards': True, 'split_for_dataloading': 'wrapped' in name}
        cuts = lhotse.CutSet.from_shar(in_dir=corpus / 'shar', **options)
    cuts = cuts.shuffle(random.Random(0)) if 'shuffled' in name else cuts
    if 'simple' in name:
        sampler = dataset.SimpleCutSampler(cuts.to_eager(), max_cuts=3, shuffle=True)
    else:
        options = {'seed': 'trng' if 'trng' in name else 0, 'num_buckets': 2, 'buffer_size': 9}
        sampler = dataset.DynamicBucketingSampler(cuts, max_cuts=3, shuffle=True, **options)
    if 'filtered' in name:
        sampler.filter(lambda cut: int(cut.recording_id) % 5)
    generator = None if 'unseeded' in name else random.Random(0)
    audio = Audio(dataset.PerturbVolume(0.9, randgen=generator) if 'volume' in name else None)
    if 'wrapped' in name:
        return kind(dataset.IterableDatasetWrapper(audio, sampler), None, num_workers=workers)
    return kind(audio, None, sampler=sampler, num_workers=workers)


def web_loader(corpus, name, workers=0, seed=0):
    import webdataset as wds

    urls = [str(corpus / f'{index}.tar') for index in range(6)]
    size = False if name == 'fixed' else 6
    data = wds.WebDataset(urls, shardshuffle=size, detshuffle=name == 'detshuffle', seed=seed)
    if name == 'detshuffle':
        data = data.compose(wds.detshuffle(9))
    elif name != 'fixed':
        data = data.shuffle(9, seed=None if name == 'unseeded' else 0)
    data = data.decode().map(lambda item: item['cls']).batched(3, collation_fn=batch)
    return wds.WebLoader(data, batch_size=None, num_workers=workers)


def assert_resumes(folder, source, workers=0):
    """Stop in the second epoch without notice, and without workers also at the first one's end."""
    assert outcome(folder / 'within', source, 10, 15, foreseen=False) == (True, '')
    if not workers:
        assert outcome(folder / 'between', source, (1, 'epoch'), 15) == (True, '')


@pytest.mark.parametrize(
    ('name', 'workers', 'kind'),
    [
        ('simple', 0, DataLoader),
        ('simple', 1, DataLoader),
        ('filtered, shuffled, volume', 0, DataLoader),
        ('Shar', 0, DataLoader),
        ('wrapped Shar', 0, DataLoader),
        ('wrapped Shar', 2, DataLoader),
        ('buckets', 1, sources.stateful_loader),
        ('filtered', 0, sources.stateful_loader),
        ('Shar', 0, sources.stateful_loader),
        ('buckets', 0, SavesItsSampler),
        ('buckets', 1, SavesItsSampler),
    ],
)
def test_lhotse_resumes_exactly(tmp_path, corpus, capsys, name, workers, kind):
    assert_resumes(tmp_path, lambda: lhotse_loader(corpus, name, workers, kind), workers)
    if name == 'buckets' and kind is sources.stateful_loader:
        assert 'batches again' not in capsys.readouterr().out


@pytest.mark.parametrize(('loader', 'name'), [(lhotse_loader, 'Shar'), (web_loader, 'detshuffle')])
def test_a_killed_run_equals_the_whole_one(tmp_path, corpus, capsys, loader, name):
    def train(folder, *hooks):
        trainer = make(tmp_path / folder, stop=12, checkpoint_trigger=every(4))
        trainer.register_hook(list(hooks))
        trainer.train(loader(corpus, name, workers=1), resume='auto')

    kill = on(post_step=lambda t, *_: t.iteration == 10 and os.killpg(0, signal.SIGKILL))
    assert forked(train, 'parts', kill) == -signal.SIGKILL
    train('parts')
    assert 'Resuming at iteration' in capsys.readouterr().out
    train('whole')
    assert_equal(load(tmp_path / 'parts')['model'], load(tmp_path / 'whole')['model'])


def test_webdataset_resumes_exactly_and_test_run_agrees(tmp_path, corpus, capsys):
    assert_resumes(tmp_path, lambda: web_loader(corpus, 'detshuffle'))
    make(tmp_path / 'test').test_run(web_loader(corpus, 'detshuffle'), examples(2))
    assert '[ ok ] a resume is exact' in capsys.readouterr().out


@pytest.mark.parametrize(
    ('loader', 'name'),
    [(lhotse_loader, 'trng'), (lhotse_loader, 'unseeded volume'), (web_loader, 'unseeded')],
)
def test_what_cannot_be_repeated_is_warned_of(tmp_path, corpus, loader, name):
    same, said = outcome(tmp_path, lambda: loader(corpus, name), (1, 'epoch'), 12)
    assert not same and said
    with pytest.warns(UserWarning, match='A resume would change the run'):
        make(tmp_path / 'test').test_run(loader(corpus, name), examples(2))


def test_another_seed_of_webdataset_is_named(tmp_path, corpus):
    seeds = iter([1, 1, 2])
    same, said = outcome(tmp_path, lambda: web_loader(corpus, 'detshuffle', 0, next(seeds)), 6, 12)
    assert not same and 'had the seeds [0, 1] and now has [0, 2]' in said


def test_a_lhotse_wrapper_that_is_cut_short_is_warned_of(tmp_path, corpus):
    def source():
        return pt.data.take(lhotse_loader(corpus, 'wrapped Shar'), 2)

    same, said = outcome(tmp_path, source, 2, 4)
    assert not same and '_sampler_iter has no place' in said


# State


class Noisy(Items):
    def __init__(self, name):
        super().__init__()
        self.name = name
        setattr(self, name, np.random.default_rng(0))

    def __getitem__(self, index):
        return noisy(example(index), getattr(self, self.name).random())


@pytest.mark.parametrize('hold', [pt.data.Loader, lambda items: DataLoader(items, None)])
@pytest.mark.parametrize(('cut', 'foreseen'), [(6, True), (8, False)])
def test_state_without_a_place_is_named(tmp_path, hold, cut, foreseen):
    names = iter(['rng', 'rng', 'generator'])
    same, said = outcome(tmp_path, lambda: hold(Noisy(next(names))), cut, 12, foreseen=foreseen)
    assert not same and 'dataset.dataset.rng has no place' in said


def test_validation_state_without_a_place_is_named(tmp_path):
    names = iter(['rng', 'rng', 'generator'])

    def validation():
        return pt.data.Loader(Noisy(next(names)))

    same, said = outcome(tmp_path, lambda: examples(6), 4, 8, validation=validation)
    assert not same and 'validation data: the saved state of dataset.dataset.rng' in said


def test_a_generator_that_each_epoch_creates_needs_no_place(tmp_path):
    class Seeded(Noisy):
        def set_epoch(self, epoch):
            self.rng = np.random.default_rng(epoch)

    def source():
        del (items := Seeded('rng')).rng
        return pt.data.Loader(items)

    assert outcome(tmp_path, source, 6, 12) == (True, '')


class Counting(DataLoader):
    """After a pass its state says "all read". Its dataset has no length."""

    passes = done = 0
    is_loaded = False

    def __iter__(self):
        if not self.is_loaded:
            self.passes, self.done = self.passes + 1, 0
        self.is_loaded = False
        for item in list(super().__iter__())[self.done :]:
            self.done += 1
            yield noisy(item, self.passes)

    def state_dict(self):
        return {'passes': self.passes, 'done': self.done if self.passes else 6}

    def load_state_dict(self, state):
        vars(self).update(state, is_loaded=True)


@pytest.mark.parametrize(('workers', 'cut'), [(0, 6), (0, 8), (1, 8)])
def test_a_data_loader_with_state_of_its_own(tmp_path, workers, cut):
    class ByName:
        def __getitem__(self, name):
            assert not workers or torch.utils.data.get_worker_info()
            return example(ord(name))

    def source():
        return Counting(ByName(), None, sampler=list('abcdef'), num_workers=workers)

    assert outcome(tmp_path, source, cut, 14) == (True, '')


@pytest.mark.parametrize('fault', ['failed with KeyError', 'went on with other batches'])
def test_test_run_rehearses_the_resume_of_the_data(tmp_path, fault):
    class Faulty(sources.Stateful):
        def load_state_dict(self, state):
            self.next = state['position'] if state['next'] and 'KeyError' in fault else 0

    with pytest.warns(UserWarning, match=f'train_iterator: a trial resume {fault}'):
        make(tmp_path).test_run(Faulty(), examples(2))


def test_test_run_does_not_vouch_for_frozen_weights(tmp_path, capsys):
    make(tmp_path, save_frozen=False).test_run(examples(2), examples(2))
    assert 'Not checked for a resume: that the script builds' in capsys.readouterr().out


class Endless:
    def __init__(self, rank, state):
        self.rank, self.state = rank, state

    def __iter__(self):
        while True:
            self.state['step'] += 1
            yield example(10 * self.state['step'] + self.rank)

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_an_endless_stream_on_another_number_of_ranks(tmp_path):
    def train(rank, stop):
        results = []
        for name, state in (('alike', {'step': 0}), ('own', {'step': 0, 'rank': rank})):
            trainer, seen = make(tmp_path / name, stop=stop), []
            trainer.register_hook(on(post_step=lambda t, x, *_: seen.append(x['id'])))
            said = warnings_of(trainer, Endless(rank, copy.copy(state)))
            results.append((seen, 'starts again' in said))
        return results

    train(0, 2)
    assert all_succeed(2, lambda rank: train(rank, 4)) == [
        [([30, 40], False), ([10, 20], True)],
        [([31, 41], False), ([11, 21], False)],
    ]
    assert train(0, 6) == [([50, 60], False), ([10, 20], True)]


def test_a_stream_that_refuses_another_number_of_ranks_starts_again(tmp_path):
    class Checking(Endless):
        def load_state_dict(self, state):
            assert state['ranks'] == self.state['ranks']
            self.state = state

    all_succeed(2, lambda r: make(tmp_path, stop=2).train(Checking(r, {'step': 0, 'ranks': 2})))
    stream = Checking(0, {'step': 0, 'ranks': 1})
    with pytest.warns(UserWarning, match='from 2 ranks, not 1.*starts again'):
        make(tmp_path, stop=3).train(stream, resume=True)
    assert stream.state == {'step': 2, 'ranks': 1}


# Shuffling


def warnings_of(trainer, source):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter('always')
        trainer.train(source, resume='auto')
    return ' '.join(str(warning.message) for warning in caught)


class CountsItsEpochs(IterableDataset):
    def __init__(self, shuffle=True, transform=dict):
        self.shuffle, self.transform, self.epoch = shuffle, transform, 0

    def __iter__(self):
        order = list(range(12))
        if self.shuffle:
            random.Random(self.epoch).shuffle(order)
        yield from map(self.transform, map(example, order))
        self.epoch += 1


class OneSeed:
    def __init__(self):
        self.shuffle = True

    def order(self):
        return np.random.default_rng(0).permutation(12)

    def __iter__(self):
        return ({**example(index), 'id': 0} for index in self.order())


ORDERS = {
    'in a worker': (True, lambda _: DataLoader(CountsItsEpochs(), None, num_workers=1)),
    'augmented': (
        True,
        lambda _: DataLoader(CountsItsEpochs(True, sources.augment), None, num_workers=1),
    ),
    'one seed': (True, lambda _: OneSeed()),
    'detshuffle in a worker': (True, lambda corpus: web_loader(corpus, 'detshuffle', 1)),
    'seeded webdataset': (True, lambda corpus: web_loader(corpus, 'seeded')),
    'detshuffle': (False, lambda corpus: web_loader(corpus, 'detshuffle')),
    'fixed webdataset': (False, lambda corpus: web_loader(corpus, 'fixed')),
    'without workers': (False, lambda _: CountsItsEpochs()),
    'shuffle=False': (False, lambda _: CountsItsEpochs(shuffle=False)),
    'list': (False, lambda _: examples(6)),
    'DataLoader': (False, lambda _: sources.loader(dict, shuffle=False)),
    'frozen': (False, lambda _: pt.data.take(CountsItsEpochs(), 6, freeze=True)),
}


@pytest.mark.parametrize('name', ORDERS)
def test_only_an_order_that_repeats_by_mistake_draws_a_warning(tmp_path, corpus, name):
    is_mistake, source = ORDERS[name]
    said = warnings_of(make(tmp_path, stop=(4, 'epoch')), source(corpus))
    assert said.count('came in the same order') == is_mistake


def test_a_repeated_order_is_noticed_across_resumes(tmp_path):
    said = []
    for stop in (7, 20, 40):
        trainer = make(tmp_path, stop=50)
        trainer.register_hook(stop_at(stop))
        said.append('same order' in warnings_of(trainer, OneSeed()))
    assert said == [False, False, True]
