"""Measure the SI-SDR gain of a trained mask estimator on the test set, in white noise at 0 dB."""

import argparse

import data
import numpy as np
import torch
from model import MaskEstimator

import padertrainer as pt


def si_sdr(estimate, reference):
    target = reference * (estimate @ reference) / (reference @ reference)
    return 10 * np.log10(np.sum(target**2) / np.sum((estimate - target) ** 2))


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        'recordings', nargs='?', help='a folder of WAV files; else synthetic signals'
    )
    parser.add_argument('--storage-dir', default='runs/mask_estimator')
    parser.add_argument('--part', choices=['test', 'validation'], default='test')
    options = parser.parse_args()

    model = MaskEstimator.from_storage_dir(options.storage_dir).eval()
    gains = []
    for example in data.fixed_mixtures(options.recordings, options.part):
        batch = pt.data.example_to_device(data.collate([example]))
        estimate = data.stft.inverse((model(batch) * batch['noisy'])[0].numpy())
        speech = example['speech']
        gains.append(si_sdr(estimate[: len(speech)], speech) - si_sdr(example['noisy'], speech))
    print(f'SI-SDR gain on {len(gains)} {options.part} signals: {np.mean(gains):.2f} dB')


if __name__ == '__main__':
    main()
