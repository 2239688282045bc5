"""The size of the record of updates, and the time of `spikes` and `diff` on a long one."""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
from update import quietly

from padertrainer import cli
from padertrainer.history import record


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
    parser.add_argument('--updates', type=int, default=10**7)
    options = parser.parse_args()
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
