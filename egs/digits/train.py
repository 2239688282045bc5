"""Classify scikit-learn's 8 x 8 handwritten digits (Alpaydin and Kaynak, UCI repository).

    python egs/digits/train.py [storage_dir]

Run it again, and it resumes or reports the finished run.
"""

import sys

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import padertrainer as pt


class Classifier(pt.Model):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(1, 32, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(32, 32, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Dropout(0.4),
            nn.Linear(32 * 4 * 4, 10),
        )

    def forward(self, batch):
        return self.net(batch[0])

    def review(self, batch, logits):
        labels = batch[1]
        return {
            'loss': nn.functional.cross_entropy(logits, labels),
            'scalars': {'accuracy': (logits.argmax(-1) == labels).float().mean()},
            'weight': len(labels),
        }


def loaders():
    images, labels = load_digits(return_X_y=True)
    images = torch.tensor(images / 16, dtype=torch.float32).view(-1, 1, 8, 8)
    digits = TensorDataset(images, torch.tensor(labels))
    rest, test = train_test_split(digits, test_size=360, stratify=labels, random_state=0)
    train, validation = train_test_split(rest, test_size=200, random_state=0)
    return DataLoader(train, 32, shuffle=True), DataLoader(validation, 128), DataLoader(test, 128)


def main(storage_dir='runs/digits'):
    pt.seed_everything(0)
    train, validation, test = loaders()
    trainer = pt.Trainer(
        Classifier(), storage_dir, pt.optimizer.Adam(lr=3e-3), stop_trigger=(30, 'epoch')
    )
    trainer.register_validation_hook(
        validation, n_back_off=1, back_off_patience=4, early_stopping_patience=6
    )
    trainer.test_run(train, validation)
    trainer.train(train, resume='auto')
    accuracy = trainer.test(test, checkpoint='best')['accuracy']
    print(f'The best checkpoint gets {accuracy:.1%} of the held-out digits right.')
    print(f'The run is in {trainer.storage_dir}; delete that folder to start over.')


if __name__ == '__main__':
    main(*sys.argv[1:])
