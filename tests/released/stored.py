"""The runs in `stored_runs/`, which released commits have written, and the script that wrote them.

To add one, describe it in `RUNS` and call `python -m tests.released.stored`. That writes only
the folders that are missing. Never write an existing one again: it stands for users' files.

Each folder has the `checkpoints` of a stopped run, without links, and in `expected.pth` what the
same commit reached when it resumed them. Nothing draws random numbers after the start, because
dropout's masks differ between builds of torch.
"""

import dataclasses
import functools
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

import padertrainer as pt
from padertrainer.train import hooks
from tests.helpers import Net, every, examples, listing, make, on, rate, weights
from tests.released import source
from tests.released.setups import on_each_rank, unfreeze_at, with_frozen_layer

FOLDER = Path(__file__).with_name('stored_runs')
PAUSE, END = 7, 14


class Killed(Exception):
    pass


def final_validation(new):
    trainer = new(checkpoint_trigger=every(5))
    trainer.register_validation_hook(examples(2, 20))
    return trainer


def slim(new):
    trainer = new(model=with_frozen_layer, save_frozen=False)
    trainer.register_hook(unfreeze_at(PAUSE + 2))
    return trainer


def fp16(new):
    """Adam would magnify the rounding of small gradients, which differs between CPUs."""
    return new(optimizer=pt.optimizer.SGD(lr=0.01, momentum=0.5), precision='fp16')


def save_within_pre_step(new):
    """One scheduler has had its turn before the save, and the other has not."""

    def save(trainer):
        if trainer.iteration == PAUSE and f'ckpt_{PAUSE}.pth' not in listing(trainer.storage_dir):
            trainer.save_checkpoint()
            raise Killed

    def decay(factor):
        scheduler = torch.optim.lr_scheduler.ExponentialLR(trainer.optimizer.optimizer, factor)
        return hooks.LRSchedulerHook(scheduler, every(1))

    trainer = new(stop=END)
    trainer.register_hook([decay(0.9), on(pre_step=save), decay(0.8)])
    return trainer


@dataclasses.dataclass
class Run:
    #: Gets `make` with its arguments filled in, and returns the trainer.
    build: Callable
    commit: str = source.FORMAT_2
    ranks: int = 1
    parallel: str = 'ddp'


RUNS = {
    'two_ranks': Run(lambda new: new(virtual_minibatch_size=2), ranks=2),
    'sharded': Run(lambda new: new(sharded_checkpoints=True), ranks=2, parallel='fsdp'),
    'fp16': Run(fp16),
    'slim': Run(slim),
    'final_validation': Run(final_validation),
    'save_within_pre_step': Run(save_within_pre_step),
    'format_1_two_ranks': Run(lambda new: new(), source.FORMAT_1, ranks=2),
}


def train(run, folder, stop):
    """Return for each rank the examples that it got, and what it reached."""

    def one_rank():
        options = {'checkpoint_trigger': every(100), 'keep_last': 1, 'parallel': run.parallel}
        new = functools.partial(make, folder, model=lambda: Net(dropout=0), stop=stop, **options)
        trainer = run.build(new)
        seen = []
        trainer.register_hook(
            on(on_train_batch_start=lambda t, x: seen.append((t.iteration, t.epoch, x['id'])))
        )
        try:
            data = pt.data.shard(examples(10))
            trainer.train(data, resume='auto', progress_bar=False, device='cpu')
        except Killed:
            return None
        return {'examples': seen, 'rate': rate(trainer), 'weights': weights(trainer)}

    return on_each_rank(run.ranks, one_rank)


def go_on(run, checkpoints, folder):
    shutil.copytree(checkpoints, folder / 'checkpoints')
    return {'ranks': train(run, folder, END), 'files': listing(folder)}


def write(name):
    def links(folder, names):
        return [name for name in names if Path(folder, name).is_symlink()]

    run, target = RUNS[name], FOLDER / name
    with tempfile.TemporaryDirectory() as temporary:
        stopped, resumed = Path(temporary, 'stopped'), Path(temporary, 'resumed')
        train(run, stopped, PAUSE)
        shutil.copytree(stopped / 'checkpoints', target / 'checkpoints', ignore=links)
        torch.save(go_on(run, target / 'checkpoints', resumed), target / 'expected.pth')


def write_missing(commit):
    for name, run in RUNS.items():
        if run.commit == commit and not (FOLDER / name).exists():
            write(name)


if __name__ == '__main__':
    from tests.released import stored  # `call` needs the module's name, which is not '__main__'

    for commit in (source.FORMAT_1, source.FORMAT_2):
        with tempfile.TemporaryDirectory() as package:
            source.extract(commit, package)
            source.call(package, stored.write_missing, commit)
