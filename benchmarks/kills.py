"""SIGKILL a job that validates and saves at every update, at random instants.

A kill counts as lost if the best or the latest checkpoint does not load afterwards.
Each killed padertrainer job is also resumed and compared with an undisturbed one.
"""

import argparse
import multiprocessing
import random
import tempfile
import time
from pathlib import Path

import padertorch
import torch
import torch._dynamo  # noqa: F401 (once here, not in every job)
from update import quietly
from workloads import MLP, as_model

import padertrainer as pt

LINKS = ('ckpt_latest.pth', 'ckpt_best_loss.pth')


def train(library, folder, stop, resume=False):
    torch.manual_seed(0)
    net, every = MLP(), (1, 'iteration')
    data = [net.batch() for _ in range(7)]
    optimizer = library.optimizer.Adam(lr=0.01)
    trainer = library.Trainer(
        as_model(library, net), folder, optimizer, None, every, every, (stop, 'iteration')
    )
    trainer.register_validation_hook(data[:1])
    with quietly():
        trainer.train(data, device='cpu', progress_bar=False, resume=resume)
    return net[0].weight


def kill_once(library, folder, delay):
    """Return the iteration of the latest checkpoint, or None if the run is lost."""
    job = multiprocessing.get_context('fork').Process(target=train, args=(library, folder, 10**6))
    job.start()
    while job.is_alive() and not all((folder / 'checkpoints' / name).exists() for name in LINKS):
        time.sleep(0.001)
    time.sleep(delay)
    assert job.is_alive(), 'the job failed by itself'
    job.kill()
    job.join()
    try:
        return [torch.load(folder / 'checkpoints' / x, weights_only=False) for x in LINKS][0][
            'iteration'
        ]
    except Exception:
        return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--kills', type=int, default=200)
    kills = parser.parse_args().kills
    torch.set_num_threads(1)
    rng, lost, changed, expected = random.Random(0), {pt: 0, padertorch: 0}, 0, {}
    for _ in range(kills):
        delay = rng.uniform(0, 0.15)
        for library in lost:
            with tempfile.TemporaryDirectory() as folder:
                iteration = kill_once(library, Path(folder, 'killed'), delay)
                lost[library] += iteration is None
                if library is pt and iteration is not None:
                    stop = iteration + 3
                    if stop not in expected:
                        expected[stop] = train(pt, Path(folder, 'whole'), stop)
                    resumed = train(pt, Path(folder, 'killed'), stop, resume=True)
                    changed += not torch.equal(resumed, expected[stop])
    for library, count in lost.items():
        print(f'{library.__name__}: {count} of {kills} kills lost a checkpoint')
    print(f'padertrainer: {changed} of {kills} resumes differ from the undisturbed run')


if __name__ == '__main__':
    main()
