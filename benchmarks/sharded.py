"""Sharded checkpoints on two ranks: SIGKILLs of one rank, and each rank's memory for a save.

The killed job validates and saves at every update, in the background. A kill counts as lost if the
best or the latest checkpoint does not load afterwards. Each job is then resumed, and compared with
an undisturbed one. It needs Linux.
"""

import argparse
import ctypes
import multiprocessing
import os
import random
import re
import socket
import tempfile
import time
from pathlib import Path

import torch
import torch._dynamo  # noqa: F401 (once here, not in every rank)
import torch.distributed.checkpoint  # noqa: F401
import torch.distributed.fsdp  # noqa: F401
from update import quietly
from workloads import Wide, as_model

import padertrainer as pt
from padertrainer.checkpoint import files

LINKS = ('ckpt_latest.pth', 'ckpt_best_loss.pth')


def build(folder, megabytes, stop, period=1):
    torch.manual_seed(0)
    net = Wide(megabytes)
    trainer = pt.Trainer(
        as_model(pt, net),
        folder,
        pt.optimizer.Adam(lr=1e-4),
        checkpoint_trigger=(period, 'iteration'),
        stop_trigger=(stop, 'iteration'),
        parallel='fsdp',
        sharded_checkpoints=True,
    )
    return trainer, pt.data.Loader([net.batch() for _ in range(8)])


def train(folder, stop):
    trainer, data = build(folder, 8.1, stop)
    trainer.register_validation_hook(pt.data.take(data, 1))
    trainer.train(data, resume='auto')


def resident(field):
    return 1024 * int(re.search(rf'{field}:\s*(\d+)', Path('/proc/self/status').read_text())[1])


class Memory(pt.train.hooks.Hook):
    """The peak from the start of the first save to the end of its write, over what was before."""

    priority = 0

    def on_save_checkpoint(self, trainer, checkpoint):
        if not hasattr(self, 'before'):
            ctypes.CDLL(None).malloc_trim(0)  # or the save would hide in memory that was freed
            Path('/proc/self/clear_refs').write_text('5')  # resets the peak
            self.before = resident('VmRSS')

    def pre_step(self, trainer):
        if hasattr(self, 'before') and not hasattr(self, 'ratio'):
            assert trainer.checkpoint_dir.exists() or trainer.rank  # asking waits for the write
            own = 3 * sum(p.to_local().nbytes for p in trainer.model.parameters())
            self.ratio = (resident('VmHWM') - self.before) / own
            os.write(
                1, f'rank {trainer.rank}: {self.ratio:.2f} of its {own / 1e6:.0f} MB\n'.encode()
            )


def memory(folder, megabytes):
    trainer, data = build(folder, megabytes, 3)
    trainer.hooks[1] = pt.train.hooks.CheckpointHook(lambda iteration, epoch: iteration == 3)
    trainer.register_hook(Memory())
    trainer.train(data)


def be_rank(rank, port, function, arguments, is_doomed):
    numbers = {'RANK': rank, 'LOCAL_RANK': rank, 'WORLD_SIZE': 2, 'MASTER_PORT': port}
    os.environ.update({key: str(x) for key, x in numbers.items()}, MASTER_ADDR='127.0.0.1')
    if is_doomed:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    with quietly():
        function(*arguments)


def start(function, *arguments, is_doomed=False):
    with socket.socket() as probe:
        probe.bind(('127.0.0.1', 0))
        port = probe.getsockname()[1]
    process = multiprocessing.get_context('fork').Process
    ranks = [
        process(target=be_rank, args=(x, port, function, arguments, is_doomed)) for x in (0, 1)
    ]
    for rank in ranks:
        rank.start()
    return ranks


def finish(ranks, timeout=120):
    for rank in ranks:
        rank.join(timeout)
        assert rank.exitcode is not None, 'a rank hangs'
    return [rank.exitcode for rank in ranks]


def final_weights(folder, stop):
    assert finish(start(train, folder, stop)) == [0, 0]
    return files.load(folder / 'checkpoints' / LINKS[0])['model']


def kill_once(folder, rng):
    """Return the iteration of the latest checkpoint, or None if the run is lost."""
    ranks = start(train, folder, 10**6, is_doomed=True)
    while ranks[0].is_alive() and not all((folder / 'checkpoints' / x).exists() for x in LINKS):
        time.sleep(0.001)
    time.sleep(rng.uniform(0, 1.2))
    assert all(rank.is_alive() for rank in ranks), 'the job failed by itself'
    rng.choice(ranks).kill()
    finish(ranks)
    try:
        return [files.load(folder / 'checkpoints' / name) for name in LINKS][0]['iteration']
    except Exception:
        return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--kills', type=int, default=50)
    parser.add_argument('--megabytes', type=float, default=200, help='of weights, for the memory')
    options = parser.parse_args()
    torch.set_num_threads(1)
    rng, lost, changed, strays, expected = random.Random(0), 0, 0, 0, {}
    with tempfile.TemporaryDirectory() as root:
        print('Extra memory for a save:', flush=True)
        assert finish(start(memory, Path(root, 'memory'), options.megabytes)) == [0, 0]
        for _ in range(options.kills):
            with tempfile.TemporaryDirectory() as name:
                iteration = kill_once(folder := Path(name), rng)
                lost += iteration is None
                if iteration is not None:
                    if (stop := iteration + 3) not in expected:
                        expected[stop] = final_weights(Path(root, str(stop)), stop)
                    weights = final_weights(folder, stop)
                    changed += not all(
                        torch.equal(x, expected[stop][k]) for k, x in weights.items()
                    )
                    kept = len(list(folder.glob('checkpoints/ckpt_[0-9]*')))
                    strays += len(list(folder.glob('checkpoints/parts/*'))) - kept
    print(f'{options.kills} kills: {lost} lost, {changed} resumes differ, {strays} stray parts')


if __name__ == '__main__':
    main()
