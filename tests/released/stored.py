"""The runs in `stored_runs/`, which released commits have written, and the script that wrote them.

To add one, describe it in `RUNS` and call `python -m tests.released.stored`. That writes only
the folders that are missing. Never write an existing one again: it stands for users' files.

Each folder has the `checkpoints` and `history` of a stopped run, without links, and in
`expected.pth` what the same commit reached when it resumed them. The models draw no random numbers
after the start, because dropout's masks differ between builds of torch.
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


class Counting(Net):
    def review(self, example, output):
        counts = {'frames': 3 + int(example['id']), 'hours': 0.1}
        return {**super().review(example, output), 'counts': counts}


def counts(new):
    trainer = new(model=lambda: Counting(dropout=0))
    decay = torch.optim.lr_scheduler.ExponentialLR(trainer.optimizer.optimizer, 0.9)
    trainer.register_hook(hooks.LRSchedulerHook(decay, (20, 'counts/frames')))
    return trainer


def milestones(new):
    trainer = new(checkpoint_trigger=every(3))
    trainer.register_hook(hooks.MilestoneHook(every(3)))
    return trainer


class RollsBackOnce(hooks.Hook):
    has_asked = False

    def post_optimize(self, trainer, summary):
        if trainer.iteration == 5 and not self.has_asked:
            self.has_asked = True
            trainer.roll_back('ckpt_3.pth', 0.5)


def rollback(new):
    trainer = milestones(new)
    trainer.register_hook(RollsBackOnce())
    return trainer


def loader():
    return pt.data.Loader(examples(10), shuffle=True)


def mixture():
    datasets = {'small': examples(3), 'large': examples(9, 3)}
    return pt.data.Loader(pt.data.mix(datasets, {'small': 1, 'large': 2}), shuffle=True)


@dataclasses.dataclass
class Run:
    #: Gets `make` with its arguments filled in, and returns the trainer.
    build: Callable
    commit: str = source.FORMAT_2
    ranks: int = 1
    parallel: str = 'ddp'
    data: Callable = lambda: pt.data.shard(examples(10))
    #: Whether the run is a branch of one that has made three updates.
    is_branch: bool = False


RUNS = {
    'two_ranks': Run(lambda new: new(virtual_minibatch_size=2), ranks=2),
    'sharded': Run(lambda new: new(sharded_checkpoints=True), ranks=2, parallel='fsdp'),
    'fp16': Run(fp16),
    'slim': Run(slim),
    'final_validation': Run(final_validation),
    'save_within_pre_step': Run(save_within_pre_step),
    'format_1_two_ranks': Run(lambda new: new(), source.FORMAT_1, ranks=2),
}
for ranks, suffix in ((1, ''), (2, '_on_two_ranks')):
    released = functools.partial(Run, commit=source.WITH_RECORD, ranks=ranks, data=loader)
    RUNS |= {
        f'counts{suffix}': released(counts),
        f'mixture{suffix}': released(lambda new: new(), data=mixture),
        f'branch{suffix}': released(lambda new: new(), is_branch=True),
        f'milestones{suffix}': released(milestones),
        f'record{suffix}': released(rollback),
    }


def build(run, folder, stop):
    options = {'checkpoint_trigger': every(100), 'keep_last': 1, 'parallel': run.parallel}
    return run.build(
        functools.partial(make, folder, model=lambda: Net(dropout=0), stop=stop, **options)
    )


def train(run, folder, stop, **options):
    """Return for each rank the examples that it got, and what it reached."""

    def one_rank():
        trainer = build(run, folder, stop)
        seen = []
        trainer.register_hook(
            on(on_train_batch_start=lambda t, x: seen.append((t.iteration, t.epoch, x['id'])))
        )
        try:
            trainer.train(run.data(), resume='auto', progress_bar=False, device='cpu', **options)
        except Killed:
            return None
        reached = {'rate': rate(trainer), 'weights': weights(trainer)}
        return {'examples': seen, **reached, 'counts': dict(getattr(trainer, 'counts', {}))}

    return on_each_rank(run.ranks, one_rank)


def copy_run(origin, target):
    def left_out(folder, names):
        kept = ('checkpoints', 'history') if Path(folder) == origin else names
        return [name for name in names if name not in kept or Path(folder, name).is_symlink()]

    shutil.copytree(origin, target, ignore=left_out, dirs_exist_ok=True)


def go_on(name, folder):
    copy_run(FOLDER / name, folder)
    return {'ranks': train(RUNS[name], folder, END), 'files': listing(folder)}


def write(name):
    run = RUNS[name]
    with tempfile.TemporaryDirectory() as temporary:
        parent, stopped, resumed = (Path(temporary, x) for x in ('parent', 'stopped', 'resumed'))
        if run.is_branch:
            train(run, parent, 3)
        train(run, stopped, PAUSE, **({'branch_from': parent} if run.is_branch else {}))
        copy_run(stopped, FOLDER / name)
        torch.save(go_on(name, resumed), FOLDER / name / 'expected.pth')


def write_missing(commit):
    for name, run in RUNS.items():
        if run.commit == commit and not (FOLDER / name).exists():
            write(name)


if __name__ == '__main__':
    from tests.released import stored  # `call` needs the module's name, which is not '__main__'

    for commit in (source.FORMAT_1, source.FORMAT_2, source.WITH_RECORD):
        with tempfile.TemporaryDirectory() as package:
            source.extract(commit, package)
            source.call(package, stored.write_missing, commit)
