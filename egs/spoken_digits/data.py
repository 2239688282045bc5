"""Log-mel features of recordings named <digit>_<speaker>_<take>.wav, as in FSDD."""

import re
import sys
from pathlib import Path

import lazy_dataset
import numpy as np
import paderbox as pb
from paderbox.transform import STFT
from paderbox.transform.module_fbank import MelTransform

import padertrainer as pt

SAMPLE_RATE = 8000
stft = STFT(shift=80, size=256, window_length=200, window='hann')
log_mel = MelTransform(SAMPLE_RATE, 256, number_of_filters=40, eps=1e-4)


def recordings(folder, part):
    """Takes 0-4 are FSDD's test set. Takes 5-9 validate, and the rest train."""
    found = []
    for path in sorted(Path(folder).rglob('*.wav')):
        name = re.fullmatch(r'(\d)_.+_(\d+)', path.stem)
        if name and {0: 'test', 1: 'validation'}.get(int(name[2]) // 5, 'train') == part:
            found.append({'path': path, 'digit': int(name[1])})
    if not found:
        sys.exit(f'{folder} holds no <digit>_<speaker>_<take>.wav files for the {part} set.')
    return lazy_dataset.new(found)


def extract(example):
    signal = pb.io.load_audio(example['path'], expected_sample_rate=SAMPLE_RATE)
    features = log_mel(np.abs(stft(signal / (np.abs(signal).max() + 1e-8))) ** 2)
    return {'features': features, 'num_frames': len(features), 'digit': example['digit']}


def augment(example):
    """Change the tempo and the level, and blank out some bands."""
    frames = max(2, round(example['num_frames'] * np.random.uniform(0.8, 1.2)))
    features = example['features'][np.linspace(0, example['num_frames'] - 1, frames).astype(int)]
    features = features + np.random.normal(0, 0.5)
    start = np.random.randint(40)
    features[:, start : start + np.random.randint(7)] = features.mean()
    return {**example, 'features': features, 'num_frames': frames}


def collate(examples):
    batch = pt.data.utils.collate_fn(pt.data.Sorter('num_frames')(examples))
    padded = [pt.data.utils.pad_tensor(x, batch['num_frames'][0], 0) for x in batch['features']]
    return {
        'features': np.stack(padded).astype(np.float32),
        'num_frames': np.array(batch['num_frames']),
        'digit': np.array(batch['digit']),
    }


def batches(folder, part, batch_size=32):
    """Batches of similar length. Under torchrun the Loader splits them among the ranks."""
    examples = recordings(folder, part).map(extract).cache(lazy=False)
    lengths = [example['num_frames'] for example in examples]
    examples = examples.map(augment) if part == 'train' else examples
    return pt.data.Loader(examples, batch_size, lengths=lengths, collate_fn=collate)
