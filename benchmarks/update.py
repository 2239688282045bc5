"""Time per update, beside a hand-written loop, a floor and other trainers.

All contenders run in turn, round after round, on one thread. The clock sits in the data:
it runs from the end of a warm-up to the end of the pass, so that nobody's start-up, first
checkpoint or last checkpoint counts. Ratios are medians of the ratios within each round.
"""

import argparse
import contextlib
import gc
import io
import json
import logging
import random
import statistics
import tempfile
import time
import warnings

import contenders
import torch
from workloads import WORKLOADS


class TimedData:
    def __init__(self, net, updates, device='cpu'):
        self.batches = [net.batch() for _ in range(16)]
        self.updates, self.warm_up, self.device = updates, max(5, updates // 10), device

    def __len__(self):
        return self.warm_up + self.updates + 2  # some trainers fetch ahead

    def _now(self):
        if self.device == 'cuda':
            torch.cuda.synchronize()
        return time.perf_counter()

    def __iter__(self):
        for index in range(len(self)):
            if index == self.warm_up:
                start = self._now()
            if index == self.warm_up + self.updates:
                self.seconds = (self._now() - start) / self.updates
            yield self.batches[index % 16]


@contextlib.contextmanager
def quietly():
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter('ignore')
        logging.disable(logging.WARNING)
        yield


def measure(contender, workload, updates, device):
    torch.manual_seed(0)
    net = workload()
    data = TimedData(net, updates, device)
    gc.collect()
    with tempfile.TemporaryDirectory() as folder, quietly():
        contender(net, data, device, folder)
    return data.seconds


def ratio(times, base):
    return statistics.median(a / b for a, b in zip(times, base, strict=True))


def compare(chosen, workload, rounds, scale=1, device='cpu'):
    """Return for each contender its time per update, and that over the two baselines'."""
    updates, order = max(2, round(workload.updates * scale)), random.Random(0)
    times = {contender: [] for contender in chosen}
    for _ in range(rounds):
        for contender in order.sample(list(chosen), len(chosen)):
            times[contender].append(measure(chosen[contender], workload, updates, device))
    return {
        contender: {
            'microseconds': 1e6 * statistics.median(seconds),
            'to_hand': ratio(seconds, times['hand-written']),
            'to_floor': ratio(seconds, times['floor']),
        }
        for contender, seconds in times.items()
    }


def table(title, rows):
    lines = ['{:26} {:10.0f} {:8.2f} {:8.2f}'.format(x, *row.values()) for x, row in rows.items()]
    return '\n'.join([f'\n{title:26} {"µs/update":>10} {"/ hand":>8} {"/ floor":>8}', *lines])


def chart(results, path):
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(1, len(results), figsize=(9, 3.4), sharey=True, squeeze=False)
    for axis, (workload, rows) in zip(axes[0], results.items(), strict=True):
        colors = ['#c8501e' if name.startswith('padertrainer') else '#8c98a4' for name in rows]
        bars = axis.barh(list(rows), [row['to_hand'] for row in rows.values()], color=colors)
        axis.bar_label(bars, fmt='%.2f', padding=2, fontsize=8)
        axis.set(title=workload, xlabel='time / hand-written loop')
        axis.margins(x=0.15)
        axis.spines[['top', 'right']].set_visible(False)
    axes[0][0].invert_yaxis()
    figure.tight_layout()
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--workloads', nargs='+', choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument('--rounds', type=int, default=9)
    parser.add_argument('--scale', type=float, default=1, help='times the usual number of updates')
    parser.add_argument('--peers', action='store_true', help='needs benchmarks/requirements.txt')
    parser.add_argument('--chart', help='an image file to write')
    parser.add_argument('--json', action='store_true')
    options = parser.parse_args()
    torch.set_num_threads(1)
    chosen, results = contenders.choose(options.peers), {}
    for name in options.workloads:
        results[name] = compare(chosen, WORKLOADS[name], options.rounds, options.scale)
        if not options.json:
            print(table(name, results[name]), flush=True)
    if options.json:
        print(json.dumps(results))
    if options.chart:
        chart(results, options.chart)


if __name__ == '__main__':
    main()
