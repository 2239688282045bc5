"""The digits recipe with poisoned batches, with and without a RollbackHook.

Ten batches in a row, at a random place in epochs 2 to 5, have pixels a million times too large
and wrong labels. The recipe's back-off is left out, as it is a remedy too. Accuracies are on the
held-out digits: of the best checkpoint, as the recipe reports it, and of the last weights.
"""

import argparse
import multiprocessing
import random
import statistics
import sys
import tempfile
from pathlib import Path

import torch
from update import quietly

import padertrainer as pt

sys.path.insert(0, str(Path(__file__).parents[1] / 'egs/digits'))
import train as recipe  # noqa: E402


class Poisoned:
    def __init__(self, batches, places):
        self.batches, self.places, self.count = batches, places, 0

    def __iter__(self):
        for images, labels in self.batches:
            self.count += 1
            yield (
                (images * 1e6, (labels + 1) % 10) if self.count in self.places else (images, labels)
            )


def run(seed, is_poisoned, has_hook, epochs):
    """Return the best and the last weights' accuracy in percent, and the number of rollbacks."""
    torch.set_num_threads(1)
    pt.seed_everything(seed)
    train, validation, test = recipe.loaders()
    first = random.Random(seed).randrange(2 * len(train), 6 * len(train))
    hook = pt.train.hooks.RollbackHook()
    with tempfile.TemporaryDirectory() as folder, quietly():
        optimizer = pt.optimizer.Adam(lr=3e-3)
        trainer = pt.Trainer(recipe.Classifier(), folder, optimizer, stop_trigger=(epochs, 'epoch'))
        trainer.register_validation_hook(validation, early_stopping_patience=6)
        trainer.register_hook([hook] * has_hook)
        trainer.train(Poisoned(train, range(first, first + 10 * is_poisoned)))
        scores = [100 * trainer.test(test, checkpoint=x)['accuracy'] for x in ('best', None)]
    return *scores, len(hook.history)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--seeds', type=int, default=20)
    parser.add_argument('--epochs', type=int, default=30)
    options = parser.parse_args()
    kinds = {'clean': (False, True), 'poisoned': (True, False), 'healed': (True, True)}
    with multiprocessing.get_context('fork').Pool() as pool:
        results = {
            name: pool.starmap(run, [(x, *kind, options.epochs) for x in range(options.seeds)], 1)
            for name, kind in kinds.items()
        }
    for name, rows in results.items():
        best, last, rollbacks = zip(*rows, strict=True)
        gaps = [clean[0] - own for clean, own in zip(results['clean'], best, strict=True)]
        print(
            f'{name:9} best {statistics.mean(best):.1f} %, last {statistics.mean(last):.1f} %, '
            f'{sum(rollbacks)} rollbacks; within one point of the clean run: '
            f'{sum(abs(gap) <= 1 for gap in gaps)} of {len(gaps)} '
            f'({sum(gap > 1 for gap in gaps)} below, {sum(gap < -1 for gap in gaps)} above)'
        )


if __name__ == '__main__':
    main()
