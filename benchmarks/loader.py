"""pt.data.Loader: the time to resume, padding, planning, and items per second.

Padding is measured on the WAV files in --recordings, if given.
"""

import argparse
import statistics
import tempfile
import time
import wave
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset
from update import quietly
from workloads import MLP, as_model

import padertrainer as pt
from padertrainer.train.hooks import Hook


class Spectra(Dataset):
    """Half a second of noise at 16 kHz, made and transformed for each item."""

    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        signal = np.random.standard_normal(8192)
        spectrum = np.log1p(np.abs(np.fft.rfft(signal.reshape(-1, 128)))).mean(0)
        return spectrum[:64].astype(np.float32), index % 10


LOADERS = {
    'Loader': lambda data, workers: pt.data.Loader(data, 16, workers=workers),
    'DataLoader': lambda data, workers: DataLoader(data, 16, True, num_workers=workers),
}


class FirstUpdate(Hook):
    def post_optimize(self, trainer, summary):
        self.time = time.perf_counter()


def seconds_to_first_update(name, share, batches, repeats):
    def train(stop):
        optimizer = pt.optimizer.Adam()
        trainer = pt.Trainer(
            as_model(pt, MLP()), folder, optimizer, stop_trigger=(stop, 'iteration')
        )
        trainer.register_hook(first := FirstUpdate())
        start = time.perf_counter()
        trainer.train(LOADERS[name](Spectra(16 * batches), 1), resume='auto')
        return first.time - start

    stop = max(1, round(share * batches))
    with tempfile.TemporaryDirectory() as folder, quietly():
        train(stop)
        return statistics.median(train(stop + 1 + index) for index in range(repeats))


def padding(folder):
    lengths = []
    for path in sorted(Path(folder).rglob('*.wav')):
        with wave.open(str(path)) as file:
            lengths.append(1 + file.getnframes() // 80)
    lengths = np.array(lengths)
    loader = pt.data.Loader(lengths, lengths=lengths, max_padded_length=1500, collate_fn=list)
    padded = 0
    for epoch in range(5):
        loader.set_epoch(epoch)
        padded += sum(len(batch) * max(batch) for batch in loader)
    return 1 - 5 * lengths.sum() / padded


def seconds_to_plan(count):
    lengths = np.random.default_rng(0).integers(50, 1500, count).tolist()
    start = time.perf_counter()
    next(iter(pt.data.Loader(range(count), lengths=lengths, max_padded_length=20_000)))
    return time.perf_counter() - start


def relative_speed(workers, batches, rounds):
    def seconds(name):
        start = time.perf_counter()
        for _ in LOADERS[name](Spectra(16 * batches), workers):
            pass
        return time.perf_counter() - start

    turns = [list(LOADERS)[:: (-1) ** index] for index in range(rounds)]
    times = [{name: seconds(name) for name in turn} for turn in turns]
    return statistics.median(pair['DataLoader'] / pair['Loader'] for pair in times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--recordings', help='a folder of WAV files at 8 kHz')
    parser.add_argument('--batches', type=int, default=500, help='per epoch')
    parser.add_argument('--rounds', type=int, default=15)
    options = parser.parse_args()
    torch.set_num_threads(1)
    for name in LOADERS:
        early, late = (seconds_to_first_update(name, x, options.batches, 5) for x in (0.01, 0.9))
        print(f'{name}, first update of a resume at 90 % over 1 %: {late / early:.2f}')
    if options.recordings:
        print(f'Padding: {padding(options.recordings):.1%} of the frames')
    print(f'A million lengths, to the first batch: {seconds_to_plan(10**6):.2f} s')
    for workers in (0, 1, 2):
        speed = relative_speed(workers, options.batches // 5, options.rounds)
        print(f"Items per second with {workers} workers, over a DataLoader's: {speed:.2f}")


if __name__ == '__main__':
    main()
