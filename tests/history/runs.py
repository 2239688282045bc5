"""Runs with dropout, batch statistics and augmentation, and a hook that notes their updates."""

import json

import numpy as np
import torch

import padertrainer as pt
from padertrainer import cli
from padertrainer.train import hooks
from tests.helpers import every, make, on, weights


class Noisy:
    """Item `poisoned` has a wrong label."""

    def __init__(self, count=40, poisoned=None):
        self.count, self.poisoned = count, poisoned

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        x = np.random.default_rng(range(self.count)[index]).normal(size=3).astype(np.float32)
        y = x.sum(keepdims=True) + 100 * (index == self.poisoned)
        return {'id': index, 'x': torch.tensor(x) + torch.randn(3) / 10, 'y': torch.tensor(y)}


def loader(count=40, size=4, poisoned=None, **options):
    return pt.data.Loader(Noisy(count, poisoned), size, **options)


class Witness(hooks.Hook):
    """`updates` has the iteration, the weights before, and the examples and losses of each."""

    def __init__(self):
        self.updates = []

    def on_train_batch_start(self, trainer, example):
        if not self.updates or 'lr' in self.updates[-1]:
            before = {'iteration': trainer.iteration, 'weights': weights(trainer)}
            self.updates.append({**before, 'examples': [], 'losses': []})
        self.updates[-1]['examples'].append(example)

    def post_step(self, trainer, example, output, review):
        self.updates[-1]['losses'].append(review['scalars']['loss'])

    def post_optimize(self, trainer, summary):
        scalars = summary['scalars']
        self.updates[-1].update(lr=scalars.get('lr/param_group_0'), norm=scalars.get('grad_norm'))


def scheduled(folder, stop=25, extra=(), gamma=0.9, **options):
    trainer = make(folder, stop=stop, **{'checkpoint_trigger': every(10), **options})
    scheduler = torch.optim.lr_scheduler.StepLR(trainer.optimizer.optimizer, 3, gamma)
    trainer.register_hook([hooks.LRSchedulerHook(scheduler, every(1)), *extra])
    return trainer


def witnessed(folder, data, extra=(), **options):
    witness = Witness()
    scheduled(folder, extra=[witness, *extra], **options).train(data, resume='auto')
    return witness.updates


class GoBack(hooks.Hook):
    """Makes each of the rollbacks `(at, to)` once, with half the rate."""

    def __init__(self, *rollbacks):
        self.left = list(rollbacks)

    def post_optimize(self, trainer, summary):
        if self.left and trainer.iteration == self.left[0][0]:
            trainer.roll_back(f'ckpt_{self.left.pop(0)[1]}.pth', 0.5)


def command(capsys, *arguments):
    capsys.readouterr()
    assert cli.main([*map(str, arguments), '--json']) == 0
    return json.loads(capsys.readouterr().out)


def contents(folder):
    return {x: (x.stat().st_mtime_ns, x.is_file() and x.read_bytes()) for x in folder.rglob('*')}


def unfreezing(folder, extra=(), stop=12):
    """The first layer becomes trainable at iteration 3, in a group of its own."""

    def unfreeze(trainer):
        if trainer.iteration == 3:
            group = {'params': list(model.first.requires_grad_().parameters()), 'lr': 0.003}
            trainer.optimizer.optimizer.add_param_group(group)

    trainer = make(folder, stop=stop, checkpoint_trigger=every(7))
    (model := trainer.model).first.requires_grad_(False)
    trainer.optimizer.set_parameters([x for x in model.parameters() if x.requires_grad])
    trainer.register_hook([on(pre_step=unfreeze), *extra])
    return trainer
