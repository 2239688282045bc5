"""The cost of the record of updates, and the time of `spikes` and `diff` on a long one."""

import argparse
import contextlib
import json
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import contenders
import numpy as np
import torch
from update import measure, quietly
from workloads import MLP

from padertrainer import cli
from padertrainer.history import record
from padertrainer.train import training


def cost(rounds):
    """Return the time per update of the MLP with the record, over that without."""
    ours, ratios = contenders.choose(False)['padertrainer'], []
    for index in range(rounds):
        seconds = {}
        for records in (True, False)[:: (-1) ** index]:
            with contextlib.nullcontext() if records else mock.patch.object(training, 'Recorder'):
                seconds[records] = measure(ours, MLP, MLP.updates, 'cpu')
        ratios.append(seconds[True] / seconds[False])
    return statistics.median(ratios)


def write(run, updates):
    rows, rng = np.zeros(updates, record.ROW), np.random.default_rng(0)
    rows['iteration'], rows['ranks'], rows['has_loss'] = np.arange(updates), 1, True
    rows['loss'], rows['grad_norm'] = rng.lognormal(0, 0.3, (2, updates))
    (run / record.FOLDER).mkdir(parents=True)
    rows.tofile(run / record.FOLDER / record.ROWS)
    index = {'format_version': record.VERSION, 'seed': 0, 'events': []}
    (run / record.FOLDER / record.INDEX).write_text(json.dumps(index))
    return str(run)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--rounds', type=int, default=60)
    parser.add_argument('--updates', type=int, default=10**7)
    options = parser.parse_args()
    torch.set_num_threads(1)
    print(f'Time per update of the MLP, over that without a record: {cost(options.rounds):.3f}')
    print(f'Bytes per update: {record.ROW.itemsize}')
    with tempfile.TemporaryDirectory() as folder:
        first, second = (write(Path(folder, name), options.updates) for name in 'ab')
        for command in ['spikes', first], ['diff', first, second]:
            start = time.perf_counter()
            with quietly():
                assert cli.main(command) == 0
            print(
                f'{command[0]} on {options.updates:,} updates: {time.perf_counter() - start:.1f} s'
            )


if __name__ == '__main__':
    main()
