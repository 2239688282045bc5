"""A script for one process is right on several ranks."""

import itertools
import random

import lazy_dataset
import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, SubsetRandomSampler

import padertrainer as pt
from tests.helpers import Net, Unsized, assert_equal, example, examples, listing, make, on, weights
from tests.ranks.launch import all_succeed, on_ranks

ITEMS = examples(8)


class Augmented:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return {**example(index), 'noise': np.random.rand() + random.random()}


class Shuffles(pt.DataModule):
    reload_every_n_epochs = 1

    def train_dataset(self):
        return pt.data.shard(random.sample(ITEMS, 8))


class ShuffledStream:
    def __iter__(self):
        return iter(random.sample(ITEMS, 8))


def seeded(rank):
    return torch.Generator().manual_seed(rank)


class OwnShuffledPart:
    def __init__(self, rank):
        self.rank = rank

    def __iter__(self):
        return iter(random.sample(ITEMS, 8)[self.rank :: 2])


class Crops:
    """Every value is random, and comes from a generator of its own."""

    def __init__(self, indices):
        self.indices, self.rng = indices, np.random.default_rng(0)

    def __len__(self):
        return len(self.indices)

    def __getitem__(self, index):
        return self.indices[index] + self.rng.random()


def joined():
    items = lazy_dataset.new(ITEMS)
    return items[:4].shuffle(reshuffle=True).concatenate(items[4:].shuffle(reshuffle=True))


SOURCES = {
    'joined pipelines': lambda rank: joined(),
    'stream that shuffles and cuts': OwnShuffledPart,
    'random values by hand': lambda rank: DataLoader(
        Crops(range(rank, 8, 2)), collate_fn=lambda x: example(int(x[0]))
    ),
    'list': lambda rank: ITEMS,
    'dataset': lambda rank: Augmented(),
    'DataLoader': lambda rank: DataLoader(Augmented(), None, shuffle=True),
    'workers': lambda rank: DataLoader(Augmented(), None, shuffle=True, num_workers=1),
    'own generators': lambda rank: DataLoader(ITEMS, None, shuffle=True, generator=seeded(rank)),
    'sampler': lambda rank: DataLoader(examples(20), None, sampler=SubsetRandomSampler(range(8))),
    'lazy_dataset': lambda rank: (
        lazy_dataset.new(list(range(8))).map(example).shuffle(reshuffle=True)
    ),
    'by hand': lambda rank: ITEMS[rank::2],
    'stream by hand': lambda rank: Unsized(ITEMS[rank::2]),
    'shard': lambda rank: DataLoader(pt.data.shard(Augmented()), None),
    'DistributedSampler': lambda rank: DataLoader(
        ITEMS, None, sampler=DistributedSampler(ITEMS, 2, rank)
    ),
    'module that shuffles': lambda rank: Shuffles(),
    'stream that shuffles': lambda rank: pt.data.shard(ShuffledStream()),
}


def train(folder, data, stop=8):
    trainer, seen = make(folder, stop=stop), []
    trainer.register_hook(on(on_train_batch_start=lambda _, x: seen.append(int(x['id']))))
    trainer.train(data, resume='auto')
    return seen, weights(trainer)


def test_each_epoch_has_each_item_once_and_a_resume_is_exact(tmp_path):
    def run(rank):
        seen = {}
        for name, source in SOURCES.items():
            seen[name], whole = train(tmp_path / name, source(rank))
            train(tmp_path / f'{name} in parts', source(rank), 6)
            assert_equal(train(tmp_path / f'{name} in parts', source(rank))[1], whole)
        return seen

    first, second = all_succeed(2, run)
    for name, epoch in itertools.product(SOURCES, (slice(4), slice(4, 8))):
        assert sorted(first[name][epoch] + second[name][epoch]) == list(range(8)), name
    assert first['DataLoader'][:4] != first['DataLoader'][4:]


def test_what_is_not_divided_again(tmp_path):
    def run(rank):
        sources = [pt.data.replicate(ITEMS), pt.data.shard([ITEMS[0]] * 8), ITEMS]
        planned = [make(tmp_path, stop=(1, 'epoch')).planned_updates(x) for x in sources]
        return planned, train(tmp_path, pt.data.replicate(Unsized(ITEMS)))[0]

    assert all_succeed(2, run) == [([8, 4, 4], list(range(8)))] * 2


def test_a_stream_that_starts_alike_is_refused(tmp_path):
    for error in on_ranks(2, lambda _: train(tmp_path, Unsized(ITEMS))):
        assert 'pt.data.shard(dataset)' in str(error) and 'pt.data.replicate' in str(error)


AMBIGUOUS = {
    'start on the same batch': lambda rank: ShuffledStream(),
    'divides its dataset itself': lambda rank: pt.data.Loader(ITEMS[rank::2]),
    'in the list, but in different orders': lambda rank: ITEMS[rank:] + ITEMS[:rank],
    'in the DataLoader, but in different orders': lambda rank: DataLoader(
        ITEMS, batch_sampler=[[(x + rank) % 8] for x in range(8)]
    ),
}


@pytest.mark.parametrize('message', AMBIGUOUS)
def test_data_that_would_be_repeated_or_halved_is_refused(tmp_path, message):
    for error in on_ranks(2, lambda rank: train(tmp_path, AMBIGUOUS[message](rank))):
        assert message in str(error)


def test_a_file_of_predictions_has_each_item_once_and_in_order(tmp_path):
    def run(rank):
        numbers, files = list(range(7)), []
        sampler = DistributedSampler(numbers, 2, rank, shuffle=False)
        for source in (
            lazy_dataset.new(numbers).filter(lambda x: x >= 0).batch(2),
            DataLoader(numbers, 2, sampler=sampler),
            DataLoader(numbers, batch_sampler=BatchSampler(sampler, 2, False)),
        ):
            path = tmp_path / f'{len(files)}.jsonl'
            make(tmp_path).predict(source, to=path, step=lambda _, x: list(map(int, x)))
            files.append(path.read_text().split())
        return files

    assert all_succeed(2, run)[0] == [list('0123456')] * 3


def test_two_ranks_give_what_one_process_gives_with_accumulation(tmp_path):
    def run(name, **options):
        trainer = make(tmp_path / name, lambda: Net(0, False), stop=(3, 'epoch'), **options)
        trainer.register_validation_hook(examples(3, 50))
        trainer.test_run(ITEMS, examples(3, 50))
        trainer.train(ITEMS)
        return weights(trainer), trainer.hooks[-1].ckpt_ranking[0][1]

    alone = run('alone', virtual_minibatch_size=2, accumulation='mean')
    torch.testing.assert_close(
        all_succeed(2, lambda _: run('ranks'))[0], alone, rtol=1e-5, atol=1e-6
    )


class Branches(Net):
    def manual_step(self, trainer, example):
        if torch.rand(()) < 0.5:
            trainer.backward(self.review(example, self(example))['loss'])
            trainer.apply_gradients()


@pytest.mark.parametrize('model', [Net, Branches])
def test_ranks_draw_their_own_numbers_unless_the_model_may_branch_on_them(tmp_path, model):
    def run(rank):
        trainer, drawn = make(tmp_path, model), []
        note = lambda *_: drawn.append((torch.rand(()).item(), np.random.rand(), random.random()))  # noqa: E731
        trainer.register_hook(on(on_train_batch_end=note))
        trainer.train(ITEMS)
        return np.array(drawn)

    assert set(np.equal(*all_succeed(2, run)).flat) == {model is Branches}


def test_all_ranks_use_the_folder_of_rank_0(tmp_path):
    def run(rank):
        (trainer := make(tmp_path / f'12-00-5{rank}')).train(ITEMS)
        return trainer.storage_dir, trainer.evaluate(ITEMS, checkpoint='latest')

    first, second = all_succeed(2, run)
    assert first == second and list(tmp_path.iterdir()) == [first[0]] and listing(first[0])


def test_a_run_says_what_it_leaves_out_even_after_test_run(tmp_path):
    def run(rank):
        trainer, data = make(tmp_path, stop=(2, 'epoch')), pt.data.Loader(examples(7))
        trainer.test_run(data, ITEMS)
        trainer.train(data)

    all_succeed(2, run)
    assert (tmp_path / 'history/log.txt').read_text().count('The Loader leaves out 1 of') == 1
