"""Train a mask estimator that removes white noise. Run it again to resume."""

import argparse

import data
from model import MaskEstimator

import padertrainer as pt


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        'recordings', nargs='?', help='a folder of WAV files; else synthetic signals'
    )
    parser.add_argument('--storage-dir', default='runs/mask_estimator')
    parser.add_argument('--epochs', type=int, default=12)
    parser.add_argument('--precision', choices=['fp32', 'bf16', 'fp16'], default='fp32')
    options = parser.parse_args()

    pt.seed_everything(0)
    train = data.training_batches(options.recordings)
    validation = data.validation_batches(options.recordings)
    config = pt.Trainer.get_config(
        {
            'model': {'factory': MaskEstimator},
            'storage_dir': options.storage_dir,
            'optimizer': {'lr': 2e-3, 'gradient_clipping': 5},
            'stop_trigger': (options.epochs, 'epoch'),
            'precision': options.precision,
        }
    )
    trainer = pt.Trainer.from_config(config)
    trainer.register_validation_hook(
        validation,
        n_back_off=2,
        lr_update_factor=0.3,
        back_off_patience=0,
        early_stopping_patience=1,
    )
    trainer.test_run(train, validation)
    pt.io.dump_config({'trainer': config}, trainer.storage_dir / 'config.json')
    trainer.train(train, resume='auto')


if __name__ == '__main__':
    main()
