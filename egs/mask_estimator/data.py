"""Clean signals, mixed with white noise on the fly."""

import re
import sys
from pathlib import Path

import lazy_dataset
import numpy as np
import paderbox as pb
from paderbox.transform import STFT

import padertrainer as pt

SAMPLE_RATE = 8000
stft = STFT(shift=128, size=512, window='hann')


def _part_of(path, index):
    """FSDD's takes 0-4 are its test set. Other folders give every tenth file to each."""
    take = re.fullmatch(r'\d_[a-z]+_(\d+)', path.stem)
    place = int(take[1]) // 5 if take else index % 10
    return {0: 'test', 1: 'validation'}.get(place, 'train')


def _load(path):
    signal, rate = pb.io.load_audio(path, return_sample_rate=True)
    signal = np.atleast_2d(signal)[0]
    if rate == SAMPLE_RATE:
        return signal
    from scipy.signal import resample_poly

    return resample_poly(signal, SAMPLE_RATE, rate)


def _synthesise(seed):
    """A vowel-like sound: harmonics of a gliding pitch under a smooth envelope."""
    rng = np.random.default_rng(seed)
    size = rng.integers(2400, 5600)
    phase = 2 * np.pi * np.cumsum(np.linspace(*rng.uniform(90, 250, 2), size)) / SAMPLE_RATE
    harmonics = [rng.random() / k * np.sin(k * phase) for k in range(1, 13)]
    return np.sum(harmonics, axis=0) * np.hanning(size)


def clean_signals(folder, part):
    if folder is None:
        print(f'No folder of recordings was given: the {part} signals are synthetic, not speech.')
        seeds = {'test': range(50), 'validation': range(50, 100), 'train': range(100, 500)}[part]
        return lazy_dataset.new([_synthesise(seed) for seed in seeds])
    paths = sorted(path for path in Path(folder).rglob('*') if path.suffix.lower() == '.wav')
    chosen = [path for index, path in enumerate(paths) if _part_of(path, index) == part]
    if not chosen:
        sys.exit(f'{folder} holds {len(paths)} WAV files, and none for the {part} set.')
    return lazy_dataset.new([_load(path) for path in chosen])


def mix(speech, snr, rng):
    speech = speech / (speech.std() + 1e-8)
    noise = rng.standard_normal(len(speech))
    noisy = speech + noise / noise.std() * 10 ** (-snr / 20)
    # Normalise the level, so that the model cannot infer the SNR from the input's scale.
    level = noisy.std()
    return {'speech': speech / level, 'noisy': noisy / level, 'num_samples': len(speech)}


def collate(examples):
    """Return the STFTs as (batch, frames, bins), padded with zeros."""
    size = max(example['num_samples'] for example in examples)
    return {
        key: stft(np.stack([np.pad(x[key], (0, size - len(x[key]))) for x in examples])).astype(
            np.complex64
        )
        for key in ('speech', 'noisy')
    }


def mix_anew(speech):
    return mix(speech, np.random.uniform(-3, 3), np.random)


def training_batches(folder):
    """The Loader seeds NumPy for each batch, so the noise is new in each epoch, yet resumable."""
    signals = clean_signals(folder, 'train')
    lengths = [len(speech) for speech in signals]
    return pt.data.Loader(signals.map(mix_anew), 8, lengths=lengths, collate_fn=collate)


def fixed_mixtures(folder, part):
    """At 0 dB, with the same noise every time."""
    rng = np.random.default_rng(0)
    return lazy_dataset.new([mix(speech, 0, rng) for speech in clean_signals(folder, part)])


def validation_batches(folder):
    mixtures = fixed_mixtures(folder, 'validation')
    lengths = [example['num_samples'] for example in mixtures]
    return pt.data.Loader(mixtures, 8, shuffle=False, lengths=lengths, collate_fn=collate)
