"""Measure the accuracy of a trained classifier on the test takes."""

import argparse

import data
import numpy as np
import torch
from model import DigitClassifier

import padertrainer as pt


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('recordings', help='the folder of WAV files')
    parser.add_argument('--storage-dir', default='runs/spoken_digits')
    options = parser.parse_args()

    model = DigitClassifier.from_storage_dir(
        options.storage_dir, checkpoint_name='ckpt_best_accuracy.pth'
    ).eval()
    confusion = np.zeros((10, 10), int)
    for batch in data.batches(options.recordings, 'test'):
        guesses = model(pt.data.example_to_device(batch)).argmax(-1).numpy()
        np.add.at(confusion, (batch['digit'], guesses), 1)
    print(f'Spoken (rows) and recognised (columns):\n{confusion}')
    print(f'Accuracy on {confusion.sum()} test takes: {confusion.trace() / confusion.sum():.1%}')


if __name__ == '__main__':
    main()
