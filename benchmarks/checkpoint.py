"""How long training stands still for a large checkpoint, beside `torch.save` plus fsync.

The pause is the time of the whole `pre_step` round, from the second checkpoint on. Each
write has ended before the next checkpoint is due, as in any sensible run.
"""

import argparse
import os
import statistics
import tempfile
import time

import torch
from update import quietly
from workloads import Wide, as_model

import padertrainer as pt
from padertrainer.train.hooks import Hook


class Stopwatch(Hook):
    """Times the rounds that save, and just before each a plain save of the same state."""

    priority = -1

    def __init__(self, period):
        self.period, self.pauses, self.plain = period, [], []

    def post_optimize(self, trainer, summary):
        if trainer.device.type == 'cuda':  # or the pause would include the update
            torch.cuda.synchronize()
        self.start = time.perf_counter()

    def pre_step(self, trainer):
        if trainer.iteration and trainer.iteration % self.period == 0:
            self.pauses.append(time.perf_counter() - self.start)
        if trainer.iteration % self.period == self.period - 1:
            path = trainer.checkpoint_dir / 'plain.pth'
            start = time.perf_counter()
            with open(path, 'wb') as file:
                torch.save(trainer.state_dict(), file)
                file.flush()
                os.fsync(file.fileno())
            self.plain.append(time.perf_counter() - start)
            self.size = path.stat().st_size
            path.unlink()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--megabytes', type=float, default=500)
    parser.add_argument('--saves', type=int, default=7)
    parser.add_argument('--buffers', action='store_true', help='the bulk is a buffer')
    parser.add_argument('--device', default='cpu')
    options = parser.parse_args(arguments)
    torch.set_num_threads(1)
    net, period = Wide(1 if options.buffers else options.megabytes / 3), 10
    if options.buffers:  # such as a memory bank or a codebook
        net.register_buffer('bank', torch.rand(round(options.megabytes * 1e6 / 4)))
    watch = Stopwatch(period)
    with tempfile.TemporaryDirectory() as folder, quietly():
        trainer = pt.Trainer(
            as_model(pt, net),
            folder,
            pt.optimizer.Adam(),
            checkpoint_trigger=(period, 'iteration'),
            stop_trigger=(period * options.saves, 'iteration'),
            keep_last=1,
        )
        trainer.register_hook(watch)
        trainer.train([net.batch()] * 10**4, device=options.device)
    ratios = [pause / plain for pause, plain in zip(watch.pauses, watch.plain, strict=True)]
    print(
        f'{watch.size / 1e6:.0f} MB; torch.save plus fsync: {statistics.median(watch.plain):.3f} s'
    )
    print(f'pause: {statistics.median(watch.pauses):.3f} s')
    print(f'ratio: median {statistics.median(ratios):.2f}, worst {max(ratios):.2f}')


if __name__ == '__main__':
    main()
