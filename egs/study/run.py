"""Compare three widths of the spoken-digit classifier, with two seeds each.

Start it again after any interruption: it trains only what is unfinished.
"""

import argparse
import sys
from pathlib import Path

import padertrainer as pt
from padertrainer import cli
from padertrainer.train.hooks import LRAnnealingHook

sys.path.insert(0, str(Path(__file__).parents[1] / 'spoken_digits'))
import data  # noqa: E402
from model import DigitClassifier  # noqa: E402


def train_and_test(folder, recordings, channels, seed, epochs):
    pt.seed_everything(seed)
    batches = {part: data.batches(recordings, part) for part in ('train', 'validation', 'test')}
    trainer = pt.Trainer(
        DigitClassifier(channels=channels),
        folder,
        pt.optimizer.AdamW(lr=3e-3, weight_decay=0.05),
        stop_trigger=(epochs, 'epoch'),
        hparams={'channels': channels},
    )
    updates = trainer.planned_updates(batches['train'])
    warm_up_and_decay = [(0, 0.01), (max(updates // 10, 1), 1), (updates, 0.01)]
    trainer.register_hook(LRAnnealingHook((1, 'iteration'), warm_up_and_decay, 'iteration'))
    trainer.register_validation_hook(batches['validation'], metric='accuracy', maximize=True)
    trainer.train(batches['train'], resume='auto')  # it returns at once if the run has finished
    trainer.test(batches['test'], checkpoint='best')


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('recordings', help='the folder of WAV files')
    parser.add_argument('--storage-dir', type=Path, default='runs/study')
    parser.add_argument('--channels', type=int, nargs='+', default=[12, 24, 48])
    parser.add_argument('--seeds', type=int, nargs='+', default=[0, 1])
    parser.add_argument('--epochs', type=int, default=12)
    options = parser.parse_args()

    runs = []
    for channels in options.channels:
        for seed in options.seeds:
            runs.append(str(options.storage_dir / f'channels_{channels}_seed_{seed}'))
            print(f'\n{runs[-1]}')
            train_and_test(runs[-1], options.recordings, channels, seed, options.epochs)

    print()
    table = ['table', *runs, '--metrics', 'validation/accuracy', 'test/accuracy']
    figure = ['plot', *runs, '--x', 'epoch', '-o', str(options.storage_dir / 'curves.png')]
    return cli.main(table) or cli.main(figure)


if __name__ == '__main__':
    sys.exit(main())
