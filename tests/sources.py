"""Training data of every kind that must resume exactly. Each pass holds 6 examples."""

import random

import lazy_dataset
import numpy as np
import torch
from torch.utils import data

import padertrainer as pt
from tests.helpers import example, examples

SIZE = 6


def noisy(item, noise):
    return {**item, 'x': item['x'] + np.float32(noise)}


def augment(item):
    return noisy(item, random.random() + np.random.rand() + torch.rand(1).item())


class Items(data.Dataset):
    def __init__(self, transform=dict, size=SIZE):
        self.transform, self.size, self.reads = transform, size, []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.reads.append(index)
        return self.transform(example(int(index)))


def stateful_loader(*args, **options):
    from torchdata.stateful_dataloader import StatefulDataLoader  # `make gpu` runs without it

    return StatefulDataLoader(*args, **options)


def hub_dataset(**columns):
    import datasets  # here, as it makes each later fork slower

    return datasets.Dataset.from_dict(columns)


def loader(transform=augment, kind=data.DataLoader, **options):
    options.setdefault('shuffle', 'sampler' not in options)
    return kind(Items(transform), batch_size=None, **options)


def private_noise():
    rng = np.random.default_rng(5)
    return lambda item: noisy(item, rng.random())


class InPlaceSampler(data.Sampler):
    def __init__(self):
        self.order, self.epoch = list(range(SIZE)), 0

    def __iter__(self):
        self.epoch += 1
        random.shuffle(self.order)
        return iter(self.order[self.epoch % SIZE :] + self.order[: self.epoch % SIZE])


class Stateful:
    def __init__(self, size=SIZE):
        self.size, self.next, self.reads = size, 0, []

    def __iter__(self):
        while self.next < self.size:
            self.next += 1
            self.reads.append(self.next - 1)
            yield augment(example(self.next - 1))
        self.next = 0

    def state_dict(self):
        return {'next': self.next}

    def load_state_dict(self, state):
        self.next = state['next']


class StatefulAtItsEnd(Stateful):
    """After a pass its state says "all read", and only a load keeps it from starting over."""

    loaded = False

    def __iter__(self):
        self.next, self.loaded = self.next * self.loaded, False
        for index in range(self.next, self.size):
            self.next = index + 1
            yield augment(example(index))

    def load_state_dict(self, state):
        self.next, self.loaded = state['next'], True


def endless():
    while True:
        yield from loader(dict)


def pipeline(rng=None):
    return lazy_dataset.new(examples(SIZE)).shuffle(reshuffle=True, rng=rng)


def first(batch):
    return batch[0]


class CountingSampler(data.Sampler):
    def __init__(self):
        self.n = 0

    def __iter__(self):
        self.n += 1
        return iter(np.random.default_rng(self.n).permutation(SIZE).tolist())


class StatefulSampler(InPlaceSampler):
    def state_dict(self):
        return {'order': self.order, 'epoch': self.epoch}

    def load_state_dict(self, state):
        vars(self).update(state)


RNG = np.random.default_rng()


def draw():
    return RNG.random()


def with_a_global_generator():
    RNG.bit_generator.state = np.random.default_rng(0).bit_generator.state  # as at import
    return loader(lambda item: noisy(item, draw()))


class Reshuffled(data.IterableDataset):
    epoch_number = 0

    def set_epoch(self, epoch):
        self.epoch_number = epoch

    def __iter__(self):
        order = np.random.default_rng(self.epoch_number).permutation(SIZE)
        return (augment(example(int(index))) for index in order)


def own_loader(transform=augment, **options):
    return pt.data.Loader(Items(transform), **options)


SOURCES = {
    'Loader': own_loader,
    'Loader with workers': lambda: own_loader(workers=2),
    'Loader with private noise': lambda: own_loader(private_noise()),
    'Loader by length': lambda: pt.data.Loader(
        Items(augment, 16), lengths=range(40, 56), max_padded_length=150, collate_fn=first
    ),
    'wrapped Loader': lambda: pt.data.take(pt.data.Loader(Items(augment, 9)), SIZE),
    'set_epoch': Reshuffled,
    'set_epoch in a loader': lambda: data.DataLoader(Reshuffled(), batch_size=None),
    'list': lambda: examples(SIZE),
    'loader': loader,
    'private generator': lambda: loader(generator=torch.Generator().manual_seed(3)),
    'private noise': lambda: loader(private_noise()),
    'weighted sampler': lambda: loader(sampler=data.WeightedRandomSampler(range(1, 7), SIZE)),
    'distributed sampler': lambda: loader(sampler=data.DistributedSampler(Items(), 1, 0)),
    'own sampler': lambda: loader(dict, sampler=InPlaceSampler()),
    'workers': lambda: loader(num_workers=2),
    'reshuffle': lambda: pipeline().map(augment),
    'batch': lambda: pipeline(np.random.RandomState(1)).map(augment).batch(2).map(first),
    'prefetch': lambda: pipeline().map(dict).prefetch(2, 4),
    'prefetch with private noise': lambda: pipeline().map(private_noise()).prefetch(1, 2),
    'buffer': lambda: lazy_dataset.new(examples(SIZE)).shuffle(reshuffle=True, buffer_size=3),
    'concatenated': lambda: pipeline().concatenate(pipeline()).filter(lambda x: x['id'] % 2),
    'stateful': Stateful,
    'stateful loader': lambda: loader(kind=stateful_loader),
    'stateful loader with workers': lambda: loader(kind=stateful_loader, num_workers=2),
    'stateful at its end': StatefulAtItsEnd,
    'stateful loader, batches': lambda: stateful_loader(
        Items(size=17), 3, shuffle=True, num_workers=1, collate_fn=first
    ),
    'frozen': lambda: pt.data.take(loader(), 6, freeze=True),
    'endless': endless,
    'counting sampler': lambda: loader(sampler=CountingSampler()),
    'stateful sampler': lambda: loader(dict, sampler=StatefulSampler()),
    'global generator': with_a_global_generator,
}
