"""All that needs a real card, in one report: the GPU tests, updates, two ranks, a checkpoint.

On the simulated GPU it runs small versions to prove itself, and its figures mean nothing.
"""

import argparse
import contextlib
import functools
import importlib.util
import io
import platform
import re
import subprocess
import sys
import time
import traceback
from pathlib import Path

import checkpoint
import contenders
import ranks
import torch
import update
import workloads

import padertrainer as pt

MARKED = r'mark\.(cuda|any_device)'
GRAPHS = 'padertrainer, CUDA graphs'
#: The workload (None: each), the contender, the baseline and the highest ratio that meets the aim.
TARGETS = [
    (None, 'padertrainer', 'to_hand', 1.0),
    ('transformer in bf16', 'padertrainer', 'to_floor', 1.05),
]
#: The highest ratio to a hand-written DDP loop that meets the aim, in each case of ranks.py.
RANKS_TARGET = 1.10


class SmallTransformer(workloads.Transformer):
    precision = 'bf16'

    def __init__(self):
        super().__init__(width=64, depth=1, shape=(1, 4))


def tests(selection):
    root = Path(__file__).parents[1]
    # The other files import libraries that need not be here.
    files = [x for x in root.glob('tests/**/test_*.py') if re.search(MARKED, x.read_text())]
    command = [sys.executable, '-m', 'pytest', '-q', '--tb=short', '--timeout=120', *selection]
    result = subprocess.run([*command, *sorted(files)], capture_output=True, text=True, cwd=root)
    return result.stdout + result.stderr, result.returncode == 0


def updates(name, workload, is_simulated):
    chosen = {k: x for k, x in contenders.choose(peers=False).items() if k != 'padertorch'}
    if importlib.util.find_spec('lightning'):
        chosen['lightning'] = contenders.lightning
    if name == 'mlp' and not is_simulated:
        compile = {'mode': 'reduce-overhead'}
        chosen[GRAPHS] = functools.partial(contenders.padertrainer, compile=compile)
    rounds, scale = (1, 0) if is_simulated else (5, 0.5 if name == 'mlp' else 2)
    rows = update.compare(chosen, workload, rounds, scale, 'cuda')
    lines = [update.table(name, rows)]
    for where, contender, baseline, limit in TARGETS:
        if where in (None, name) and contender in rows and not is_simulated:
            lines.append(verdict(f'{contender}, {baseline}', rows[contender][baseline], limit))
    return '\n'.join(lines), True


def verdict(name, value, limit):
    return f'{name} {value:.3f}, target {limit}: {"met" if value <= limit else "MISSED"}'


def two_ranks(is_simulated):
    if torch.cuda.device_count() < 2:
        return '\nTwo ranks: left out, as they need two cards.', True
    command = [sys.executable, '-m', 'torch.distributed.run', '--nproc-per-node=2']
    command += ['--rdzv-backend=c10d', '--rdzv-endpoint=127.0.0.1:0', '--local-addr=127.0.0.1']
    command += ['-m', 'tests.simulated_gpu'] * is_simulated
    workload = 'mlp' if is_simulated else 'transformer'
    command += [ranks.__file__, '--device=cuda', f'--workloads={workload}']
    command += ['--rounds=1', '--scale=0'] if is_simulated else ['--rounds=5']
    result = subprocess.run(command, capture_output=True, text=True)
    ratios = dict(re.findall(r'^\w+, (.+): by hand .* ratio (\S+)$', result.stdout, re.MULTILINE))
    if result.returncode or ratios.keys() != ranks.CASES.keys():
        return f'\nTwo ranks\n{result.stdout}{result.stderr}', False
    verdicts = [verdict(case, float(x), RANKS_TARGET) for case, x in ratios.items()]
    lines = ['\nTwo ranks', result.stdout.strip(), *([] if is_simulated else verdicts)]
    return '\n'.join(lines), True


def pause(is_simulated):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        size = ['--megabytes=1', '--saves=2'] if is_simulated else []
        checkpoint.main(['--device=cuda', *size])
    return f'\nCheckpoint\n{output.getvalue()}', True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--report', type=Path, default='gpu_report.txt')
    parser.add_argument('--tests', default='cuda or any_device', help='an expression for pytest -m')
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit(f'torch {torch.__version__} finds no GPU.')
    torch.set_num_threads(1)
    card, start = torch.cuda.get_device_name(), time.monotonic()
    is_simulated = torch.version.cuda is None and torch.version.hip is None
    nets = {'mlp': workloads.MLP, 'transformer in bf16': SmallTransformer}
    if not is_simulated:
        nets.update({'transformer in bf16': workloads.LargeTransformer, 'blstm': workloads.BLSTM})
    parts = [
        functools.partial(tests, ['-m', options.tests]),
        *(functools.partial(updates, name, net, is_simulated) for name, net in nets.items()),
        functools.partial(two_ranks, is_simulated),
        functools.partial(pause, is_simulated),
    ]
    with options.report.open('w', buffering=1) as report:

        def say(text):
            print(text, flush=True)
            print(text, file=report)

        say(
            f'{torch.cuda.device_count()} x {card}; CUDA {torch.version.cuda}, cuDNN '
            f'{torch.backends.cudnn.version()}, torch {torch.__version__}, Python '
            f'{platform.python_version()}, padertrainer {pt.__version__}\n'
            + 'The times below say nothing about a card.\n'
            * is_simulated
        )
        failures = 0
        for part in parts:
            try:
                text, passed = part()
            except Exception:  # time on a card is short, so the other parts still run
                text, passed = traceback.format_exc(), False
            say(text)
            failures += not passed
        say(f'{failures} of {len(parts)} parts failed, in {time.monotonic() - start:.0f} s.')
    sys.exit(bool(failures))


if __name__ == '__main__':
    main()
