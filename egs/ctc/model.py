"""A convolutional recogniser of digit strings, trained with CTC."""

import itertools

import torch
from data import RATE
from paderbox.transform.module_fbank import MelTransform
from torch import nn

import padertrainer as pt

BLANK, BANDS, HOP, STRIDE = 10, 40, 80, 4


def word_errors(reference, hypothesis):
    """Return the number of substitutions, insertions and deletions."""
    row = list(range(len(hypothesis) + 1))
    for word in reference:
        above, row = row, [row[0] + 1]
        for index, other in enumerate(hypothesis):
            row.append(min(above[index] + (word != other), above[index + 1] + 1, row[-1] + 1))
    return row[-1]


def layer(inputs, outputs, **options):
    convolution = nn.Conv1d(inputs, outputs, 5, **options)
    return nn.Sequential(convolution, nn.BatchNorm1d(outputs), nn.ReLU(), nn.Dropout(0.1))


class Recogniser(pt.Model):
    def __init__(self, width=128):
        super().__init__()
        filters = torch.tensor(MelTransform(RATE, 256, BANDS).fbanks, dtype=torch.float32)
        self.register_buffer('filters', filters.T, persistent=False)
        self.register_buffer('window', torch.hann_window(200), persistent=False)
        halving = {'stride': 2, 'padding': 2}
        self.front = nn.Sequential(layer(BANDS, width, **halving), layer(width, width, **halving))
        self.blocks = nn.ModuleList(layer(width, width, padding='same') for _ in range(4))
        self.output = nn.Conv1d(width, BLANK + 1, 1)

    def features(self, audio):
        spectrum = torch.stft(audio, 256, HOP, 200, self.window, return_complex=True)
        features = (self.filters @ spectrum.abs().square() + 1e-3).log()
        if self.training:  # change the level, and blank out some bands
            size, bands = (len(audio), 1, 1), torch.arange(BANDS, device=audio.device)[:, None]
            level, start, count = torch.rand(3, *size, device=audio.device)
            keep = (bands < start * BANDS) | (bands > start * BANDS + 7 * count)
            features = (features + 2 * level - 1) * keep
        return features / 4

    def forward(self, batch):
        x = self.front(self.features(batch['audio']))
        for block in self.blocks:
            x = x + block(x)
        frames = [samples // (HOP * STRIDE) + 1 for samples in batch['samples']]
        return self.output(x).log_softmax(1).permute(2, 0, 1), frames

    def transcribe(self, batch):
        """Return a list, so that `predict` writes one line for each string."""
        lines = zip(batch['id'], batch['text'], self.decode(*self(batch)), strict=True)
        return [{'id': name, 'reference': text, 'hypothesis': x} for name, text, x in lines]

    def decode(self, scores, frames):
        paths = [path[:n] for path, n in zip(scores.argmax(-1).T.tolist(), frames, strict=True)]
        return [''.join(str(x) for x, _ in itertools.groupby(path) if x != BLANK) for path in paths]

    def review(self, batch, output):
        (scores, frames), texts = output, batch['text']
        digits = torch.tensor(
            [int(digit) for text in texts for digit in text], device=scores.device
        )
        loss = nn.functional.ctc_loss(
            scores, digits, frames, list(map(len, texts)), BLANK, reduction='sum'
        )
        errors = sum(map(word_errors, texts, self.decode(scores, frames)))
        return {
            'loss': loss / len(digits),
            'weight': len(digits),
            'counts': {'hours': sum(batch['samples']) / RATE / 3600},
            'ratios': {'wer': (errors, len(digits))},
        }
