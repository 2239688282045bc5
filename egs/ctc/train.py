"""Recognise strings of spoken digits with CTC. Run it again to resume, or under torchrun."""

import argparse
from pathlib import Path

import data
from model import Recogniser

import padertrainer as pt
from padertrainer.train.hooks import LRAnnealingHook, MilestoneHook

HOURS = 'counts/hours'


def build(storage_dir, hours, validation):
    pt.seed_everything(0)
    trainer = pt.Trainer(
        Recogniser(),
        storage_dir,
        pt.optimizer.AdamW(lr=3e-3, weight_decay=0.05, gradient_clipping=5),
        stop_trigger=(hours, HOURS),
        checkpoint_trigger=(hours / 10, HOURS),
        summary_trigger=(hours / 50, HOURS),
        accumulation='mean',
    )
    warm_up_and_decay = [(0, 0.01), (hours / 10, 1), (hours, 0.01)]
    trainer.register_hook(LRAnnealingHook((1, 'iteration'), warm_up_and_decay, HOURS))
    trainer.register_hook(MilestoneHook((hours / 5, HOURS)))
    trainer.register_validation_hook(validation, metric='wer')
    return trainer


def make_parser(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument('recordings', type=Path, help='the folder of WAV files, or of shards')
    parser.add_argument('--storage-dir', type=Path, default='runs/ctc')
    parser.add_argument('--hours', type=float, default=15, help='of audio to train on')
    return parser


def main():
    options = make_parser(__doc__).parse_args()
    train, validation, test = (
        data.loader(options.recordings, part) for part in ('train', 'validation', 'test')
    )
    trainer = build(options.storage_dir, options.hours, validation)
    trainer.test_run(train, validation)
    trainer.train(train, resume='auto')
    scores = trainer.test(test, checkpoint='best')
    transcripts = options.storage_dir / 'test.jsonl'
    trainer.predict(test, checkpoint='best', to=transcripts, step=Recogniser.transcribe)
    if trainer.rank == 0:
        print(f'Word error rate on the test takes: {scores["wer"]:.1%}. See {transcripts}.')


if __name__ == '__main__':
    main()
