"""Train a classifier of spoken digits. Run it again to resume.

python egs/spoken_digits/train.py with recordings=FOLDER [epochs=40 trainer.optimizer.lr=1e-3]
torchrun --nproc-per-node 2 egs/spoken_digits/train.py with recordings=FOLDER
"""

import math
import sys

import data
import sacred
from model import DigitClassifier

import padertrainer as pt
from padertrainer.train.hooks import LRAnnealingHook

experiment = sacred.Experiment('spoken_digits', save_git_info=False)


@experiment.config
def defaults():
    recordings = None  # noqa: F841 (sacred reads these)
    seed = 0  # noqa: F841
    batch_size = 32  # noqa: F841
    epochs = 25
    trainer = {
        'model': {'factory': DigitClassifier},
        'storage_dir': 'runs/spoken_digits',
        'optimizer': {'factory': pt.optimizer.AdamW, 'lr': 3e-3, 'weight_decay': 0.05},
        'stop_trigger': (epochs, 'epoch'),
    }
    pt.Trainer.get_config(trainer)


@experiment.automain
def main(_config, recordings, seed, batch_size, epochs):
    if recordings is None:
        sys.exit('Name the folder of WAV files: train.py with recordings=FOLDER')
    pt.seed_everything(seed)
    trainer = pt.Trainer.from_config(_config['trainer'])
    per_rank = math.ceil(batch_size / trainer.world_size)
    train = data.batches(recordings, 'train', per_rank)
    validation = data.batches(recordings, 'validation')

    updates = epochs * len(train)
    warm_up_and_decay = [(0, 0.01), (updates // 10, 1), (updates, 0.01)]
    trainer.register_hook(LRAnnealingHook((1, 'iteration'), warm_up_and_decay, 'iteration'))
    trainer.register_validation_hook(validation, metric='accuracy', maximize=True)
    trainer.test_run(train, validation)
    pt.io.dump_config(_config, trainer.storage_dir / 'config.json')
    trainer.train(train, resume='auto')
