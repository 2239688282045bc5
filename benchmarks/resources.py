"""Import time, peak memory, and what happens when a run is ten times as long.

Every measurement is a process of its own, and each is set beside its baseline.
"""

import argparse
import compileall
import importlib.util
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time


def child(kind, workload, folder, updates=0, per_epoch=10**6, save_every=None):
    """Train in this process, and return the seconds per update and the peak in MB."""
    import torch
    from workloads import MLP, Wide, as_model

    torch.set_num_threads(1)
    torch.manual_seed(0)
    net = MLP() if workload == 'mlp' else Wide(workload)
    batch, stamps = net.batch(), []
    if kind == 'hand':
        optimizer = torch.optim.Adam(net.parameters())
        for _ in range(updates):
            net.loss(net(batch[0]), batch[1]).backward()
            torch.nn.utils.clip_grad_norm_(net.parameters(), 1e10)
            optimizer.step()
            optimizer.zero_grad()
    else:
        import padertrainer as pt

        class Clock(pt.train.hooks.Hook):
            def pre_step(self, trainer):
                if trainer.iteration in (updates // 10, updates):
                    stamps.append(time.perf_counter())

        trainer = pt.Trainer(
            as_model(pt, net),
            folder,
            pt.optimizer.Adam(),
            None,
            (100, 'iteration'),
            (save_every or updates, 'iteration'),
            (updates, 'iteration'),
        )
        trainer.register_hook(Clock())
        trainer.train([batch] * min(per_epoch, 10**5), resume='auto', device='cpu')
    seconds = (stamps[1] - stamps[0]) / (0.9 * updates) if len(stamps) == 2 else None
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def run(kind, workload, folder=None, **options):
    with tempfile.TemporaryDirectory() as fresh:
        task = json.dumps(
            {'kind': kind, 'workload': workload, 'folder': folder or fresh, **options}
        )
        output = subprocess.check_output([sys.executable, __file__, '--child', task], text=True)
    return json.loads(output.splitlines()[-1])


def import_time(rounds):
    # As pip does for both. A checkout has no bytecode where Python may not write any.
    compileall.compile_dir(
        importlib.util.find_spec('padertrainer').submodule_search_locations[0], quiet=1
    )
    code = (
        'from time import perf_counter as t; a = t(); import torch; b = t(); '
        'import padertrainer; print((t() - a) / (b - a))'
    )
    ratios = [float(subprocess.check_output([sys.executable, '-c', code])) for _ in range(rounds)]
    print(f'import padertrainer / import torch: {statistics.median(ratios):.3f}')


def memory(megabytes):
    for workload, state in (('mlp', 0), (megabytes, 3 * megabytes)):
        hand = run('hand', workload, updates=12)[1]
        with tempfile.TemporaryDirectory() as folder:
            for name, updates in (('fresh', 12), ('resumed', 24)):
                peak = run('ours', workload, folder, updates=updates, save_every=4)[1]
                print(
                    f'peak memory, {name}, {workload}: {peak:.0f} MB; by hand {hand:.0f} MB; '
                    f'ratio {(peak - state) / hand:.3f} without one copy of the state ({state} MB)'
                )


def scaling(rounds, scale):
    cases = {
        'updates': (2000, {}),
        'epochs': (2000, {'per_epoch': 4}),
        'kept checkpoints': (1000, {'save_every': 10}),
    }
    for name, (updates, options) in cases.items():
        pairs = [
            [
                run('ours', 'mlp', updates=round(factor * updates * scale), **options)
                for factor in (1, 10)
            ]
            for _ in range(rounds)
        ]
        seconds, peak = (statistics.median(b[i] / a[i] for a, b in pairs) for i in (0, 1))
        print(f'ten times the {name}: time per update {seconds:.2f}, peak memory {peak:.3f}')


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--rounds', type=int, default=3)
    parser.add_argument('--scale', type=float, default=1, help='times the usual sizes')
    parser.add_argument('--child', type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        return print(json.dumps(child(**options.child)))
    import_time(3 * options.rounds)
    memory(round(160 * options.scale))
    scaling(options.rounds, options.scale)


if __name__ == '__main__':
    main()
