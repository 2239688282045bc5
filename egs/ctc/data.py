"""Strings of spoken digits, joined from recordings named <digit>_<speaker>_<take>.wav."""

import io
import itertools
import json
import re
import sys
from pathlib import Path

import numpy as np
import paderbox as pb
import soundfile
import torch

import padertrainer as pt

RATE = 8000


def recordings(folder, part):
    """Takes 0-4 are FSDD's test set. Takes 5-9 validate, and the rest train."""
    found = []
    for path in sorted(Path(folder).rglob('*.wav')):
        name = re.fullmatch(r'(\d)_(.+)_(\d+)', path.stem)
        if name and {0: 'test', 1: 'validation'}.get(int(name[3]) // 5, 'train') == part:
            audio = pb.io.load_audio(path, expected_sample_rate=RATE, dtype=np.float32)
            audio = audio / (np.abs(audio).max() + 1e-8)
            found.append({'id': path.stem, 'speaker': name[2], 'text': name[1], 'audio': audio})
    if not found:
        sys.exit(f'{folder} holds no <digit>_<speaker>_<take>.wav files for the {part} set.')
    return found


def strings(folder, part):
    """Join one to five recordings of a speaker. For training, each is used in four strings."""
    rng, singles, joined = np.random.default_rng(0), recordings(folder, part), []
    speakers = sorted({single['speaker'] for single in singles})
    for speaker, _ in itertools.product(speakers, range(4 if part == 'train' else 1)):
        left = list(rng.permutation([x for x in singles if x['speaker'] == speaker]))
        while left:
            words = [left.pop() for _ in range(min(rng.integers(1, 6), len(left)))]
            pieces = [np.pad(word['audio'], rng.integers(100, 600, 2)) for word in words]
            joined.append(
                {
                    'id': f'{len(joined)}-' + '+'.join(word['id'] for word in words),
                    'text': ''.join(word['text'] for word in words),
                    'audio': np.concatenate(pieces),
                }
            )
    return joined


def collate(items):
    audio = [torch.from_numpy(item['audio']) for item in items]
    return {
        'id': [item['id'] for item in items],
        'text': [item['text'] for item in items],
        'audio': torch.nn.utils.rnn.pad_sequence(audio, batch_first=True),
        'samples': [len(signal) for signal in audio],
    }


def seconds_of(items):
    return [len(item['audio']) / RATE for item in items]


def decode(item):
    audio, _ = soundfile.read(io.BytesIO(item['flac']), dtype='float32')
    return {'id': item['__key__'], 'text': item['txt'].decode(), 'audio': audio}


def from_shards(folder, part):
    """Return a dataset and its seconds. Training mixes the short and the long strings by weight."""
    if part != 'train':
        seconds = json.loads((folder / part / 'seconds.json').read_text())
        return pt.data.TarShards(folder / part, decode), seconds
    weights, datasets, seconds = {'short': 1, 'long': 2}, {}, {}
    for name in weights:
        datasets[name], seconds[name] = from_shards(folder, name)
    return pt.data.mix(datasets, weights), seconds


def loader(folder, part, limit=30):
    """Batches of up to `limit` seconds, from WAV files or from the shards of `write_shards.py`."""
    if (folder / 'test' / 'seconds.json').exists():
        items, seconds = from_shards(folder, part)
    else:
        items = strings(folder, part)
        seconds = seconds_of(items)
    return pt.data.Loader(items, lengths=seconds, max_padded_length=limit, collate_fn=collate)
