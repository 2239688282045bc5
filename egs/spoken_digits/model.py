"""A convolutional classifier for utterances of any length."""

import torch
from torch import nn

import padertrainer as pt


class DigitClassifier(pt.Model):
    def __init__(self, bands=40, channels=96, dilations=(1, 2, 3, 4), dropout=0.2):
        super().__init__()
        sizes = [bands] + [channels] * (len(dilations) - 1)
        self.convolutions = nn.ModuleList(
            nn.Conv1d(size, channels, 5, padding='same', dilation=dilation)
            for size, dilation in zip(sizes, dilations, strict=True)
        )
        self.norms = nn.ModuleList(nn.BatchNorm1d(channels) for _ in dilations)
        self.output = nn.Sequential(nn.Dropout(dropout), nn.Linear(2 * channels, 10))

    def forward(self, batch):
        x, lengths = batch['features'].transpose(1, 2) / 4, batch['num_frames'][:, None]
        valid = (torch.arange(x.shape[-1], device=x.device) < lengths)[:, None]
        for convolution, norm in zip(self.convolutions, self.norms, strict=True):
            # Zero the padded frames, so that padding does not change the result.
            x = norm(convolution(x)).relu() * valid
        return self.output(torch.cat([x.sum(-1) / lengths, x.amax(-1)], dim=1))

    def review(self, batch, logits):
        return {
            'loss': nn.functional.cross_entropy(logits, batch['digit'], label_smoothing=0.1),
            'weight': len(logits),
            'buffers': {'pairs': 10 * batch['digit'] + logits.argmax(-1)},
        }

    def modify_summary(self, summary):
        if pairs := summary['buffers'].pop('pairs', None):
            confusion = torch.cat(pairs).bincount(minlength=100).view(10, 10).cpu()
            summary['scalars']['accuracy'] = confusion.trace() / confusion.sum()
            # Each row is a spoken digit. The square root makes single mistakes visible.
            shares = (confusion / confusion.sum(1, keepdim=True).clamp(min=1)).sqrt()
            summary['images']['confusion'] = torch.kron(shares, torch.ones(16, 16))[None]
        return super().modify_summary(summary)
