"""Tar shards beside webdataset, a resume late in an epoch, and the plan of a large mixture."""

import argparse
import functools
import os
import statistics
import tempfile
import time
import tracemalloc

import numpy as np
import torch
import webdataset
from loader import FirstUpdate
from torch.utils.data import DataLoader
from update import quietly
from workloads import MLP, as_model

import padertrainer as pt


def write(folder, items):
    """Each item has a second of 16-bit noise at 16 kHz, and a label."""
    rng, pattern = np.random.default_rng(0), f'{folder}/%04d.tar'
    with webdataset.ShardWriter(pattern, maxcount=max(items // 32, 1), verbose=0) as writer:
        for index in range(items):
            writer.write({'__key__': f'{index:07}', 'pcm': rng.bytes(32_000), 'cls': index % 10})
    return sorted(f'{folder}/{name}' for name in os.listdir(folder))


def decode(item):
    return np.frombuffer(item['pcm'], np.int16, 64) / np.float32(2**15), int(item['cls'])


def ours(paths, workers):
    return pt.data.Loader(pt.data.TarShards(paths, decode), 16, workers=workers)


def theirs(paths, workers):
    stream = webdataset.WebDataset(paths, shardshuffle=len(paths)).shuffle(1000).map(decode)
    return DataLoader(stream, 16, num_workers=workers)


def ratio(first, second, rounds):
    """Return the median of `first() / second()`, called in alternating order."""
    turns = [[first, second][:: (-1) ** index] for index in range(rounds)]
    results = [{function: function() for function in turn} for turn in turns]
    return statistics.median(result[first] / result[second] for result in results)


def items_per_second(loader):
    start = time.perf_counter()
    return sum(len(labels) for _, labels in loader) / (time.perf_counter() - start)


def resumer(paths, folder, share):
    """Train to `share` of an epoch. Return a function that times a resume's first update."""
    stop = max(round(share * len(ours(paths, 0))), 1)

    def resume():
        nonlocal stop
        model, optimizer = as_model(pt, MLP()), pt.optimizer.Adam()
        trainer = pt.Trainer(model, folder, optimizer, stop_trigger=(stop, 'iteration'))
        trainer.register_hook(first := FirstUpdate())
        start, stop = time.perf_counter(), stop + 1
        with quietly():
            trainer.train(ours(paths, 1), resume='auto')
        return first.time - start

    resume()
    return resume


def planners(count, by_length):
    """Return functions that fetch the first batch of epoch 1 of a mixture and of a plain Loader."""
    sizes = {'large': count * 8 // 10, 'medium': count * 19 // 100, 'small': count // 100}
    lengths = np.random.default_rng(0).integers(50, 1500, count)
    parts = dict(zip(sizes, np.split(lengths, np.cumsum([*sizes.values()])), strict=False))
    weights = {'large': 6, 'medium': 3, 'small': 1}
    mixture = pt.data.mix({name: range(size) for name, size in sizes.items()}, weights)

    def plan(dataset, lengths):
        options = {'lengths': lengths, 'max_padded_length': 20_000} if by_length else {}
        loader = pt.data.Loader(dataset, None if by_length else 32, **options)
        loader.set_epoch(1)
        next(iter(loader))

    return functools.partial(plan, mixture, parts), functools.partial(plan, range(count), lengths)


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def peak_bytes(function):
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--scale', type=float, default=1)
    parser.add_argument('--rounds', type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    compare = functools.partial(ratio, rounds=options.rounds)
    with tempfile.TemporaryDirectory() as folder:
        paths = write(folder, round(8000 * options.scale))
        os.environ['XDG_CACHE_HOME'] = f'{folder}/cache'
        for workers in (0, 2):
            loaders = ours(paths, workers), theirs(paths, workers)
            speed = compare(*(functools.partial(items_per_second, x) for x in loaders))
            print(f"Items per second with {workers} workers, over webdataset's: {speed:.2f}")
        late, early = (resumer(paths, f'{folder}/{share}', share) for share in (0.9, 0.01))
        print(f'First update of a resume at 90 % over 1 %: {compare(late, early):.2f}')
    for label, by_length in ('by count', False), ('by length', True):
        both = planners(round(10**7 * options.scale), by_length)
        duration = ratio(*(functools.partial(seconds, x) for x in both), 1 if by_length else 5)
        memory = peak_bytes(both[0]) / peak_bytes(both[1])
        print(
            f'Plan of a mixture over a plain one, {label}: time {duration:.2f}, memory {memory:.2f}'
        )


if __name__ == '__main__':
    main()
