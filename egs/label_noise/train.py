"""Gradient statistics of SGD on scikit-learn's digits, with and without label noise.

    python egs/label_noise/train.py [storage_dir] [epochs]

Each batch gets fresh wrong labels. With clean labels the gradients vanish as the network
fits; with noise they keep scattering, by the amount that `grad/tr_G` measures.
"""

import json
import sys
from pathlib import Path

import torch
from matplotlib import pyplot
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import padertrainer as pt
from padertrainer.train import hooks

BATCH_SIZE = 32
PANELS = {
    'grad/norm': 'norm of the mean gradient',
    'grad/reg': 'scatter of the batch gradients',
    'grad/tr_G': 'scatter added by the noise',
    'weight/norm': 'norm of the weights',
}


class Classifier(pt.Model):
    def __init__(self, noise):
        super().__init__()
        self.noise = noise
        self.net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    def forward(self, batch):
        return self.net(batch[0])

    def review(self, batch, logits):
        labels = batch[1]
        if self.training:
            wrong = torch.rand(len(labels), device=labels.device) < self.noise
            labels = torch.where(wrong, torch.randint_like(labels, 10), labels)
        return {'loss': cross_entropy(logits, labels)}


def clean_loss(model, batch):
    return cross_entropy(model(batch), batch[1])


def train(folder, noise, epochs):
    pt.seed_everything(0)
    images, labels = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels))
    trainer = pt.Trainer(
        Classifier(noise),
        folder,
        pt.optimizer.SGD(lr=0.2),
        stop_trigger=(epochs, 'epoch'),
        keep_last=1,
    )
    statistics = hooks.GradientStatisticsHook(
        clean_loss=clean_loss if noise else None, batch_size=BATCH_SIZE
    )
    trainer.register_hook([statistics, hooks.WeightNormHook(), hooks.JsonlLoggerHook()])
    trainer.train(DataLoader(digits, BATCH_SIZE, shuffle=True, drop_last=True), resume='auto')
    return [json.loads(line) for line in (folder / 'metrics.jsonl').read_text().splitlines()]


def main(storage_dir='runs/label_noise', epochs=60):
    figure, axes = pyplot.subplots(1, 4, figsize=(13, 3), layout='constrained')
    for noise, color in ((0.0, 'C0'), (0.2, 'C1')):
        lines = train(Path(storage_dir, f'noise_{noise}'), noise, int(epochs))
        for axis, (key, title) in zip(axes, PANELS.items(), strict=True):
            points = [(x['epoch'], x['scalars'][key]) for x in lines if key in x['scalars']]
            if points:
                axis.plot(*zip(*points, strict=True), color, label=f'{noise:.0%} random labels')
            logarithmic = key in ('grad/norm', 'grad/reg')
            axis.set(
                title=f'{title}\n{key}', xlabel='epoch', yscale='log' if logarithmic else 'linear'
            )
    axes[0].legend()
    path = Path(storage_dir, 'statistics.png')
    figure.savefig(path, dpi=100)
    print(f'Wrote {path}.')


if __name__ == '__main__':
    main(*sys.argv[1:])
