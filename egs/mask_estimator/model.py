"""A BLSTM that estimates a time-frequency mask."""

import torch
from data import SAMPLE_RATE, stft
from torch import nn

import padertrainer as pt


class MaskEstimator(pt.Model):
    """The BLSTM sees whole spectra; small convolutions then sharpen its mask at the harmonics."""

    def __init__(self, bins=257, units=128, channels=16):
        super().__init__()
        self.blstm = nn.LSTM(bins, units, batch_first=True, bidirectional=True)
        self.coarse = nn.Linear(2 * units, 2 * bins)
        self.fine = nn.Sequential(
            nn.Conv2d(5, channels, (3, 5), padding='same'),
            nn.ReLU(),
            nn.Conv2d(channels, channels, 3, padding='same'),
            nn.ReLU(),
            nn.Conv2d(channels, 1, 1),
        )

    def forward(self, batch):
        noisy = batch['noisy']
        level = torch.log1p(noisy.abs() / 8) - 0.8
        coarse = self.coarse(self.blstm(level)[0]).unflatten(-1, (-1, 2))
        # The phase turns evenly from bin to bin within a harmonic, and at random in noise.
        turn = torch.view_as_real(noisy.sgn() * noisy.roll(1, -1).sgn().conj())
        features = torch.cat([level[..., None], turn, coarse], dim=-1).permute(0, 3, 1, 2)
        return torch.sigmoid(coarse[..., 0] + self.fine(features)[:, 0])

    def review(self, batch, mask):
        speech, estimate = batch['speech'], mask * batch['noisy']
        power, error = (
            torch.view_as_real(x).square().sum((1, 2, 3)) for x in (speech, estimate - speech)
        )
        review = {
            'loss': 10 * torch.log10(error / (power + 1e-8) + 1e-8).mean(),
            'weight': len(mask),
        }
        if self.create_snapshot:
            spectra = {'speech': speech[0], 'noisy': batch['noisy'][0], 'estimate': estimate[0]}
            spectra = pt.data.example_to_numpy(spectra, detach=True)
            review['images'] = {key: pt.summary.stft_to_image(x) for key, x in spectra.items()}
            review['images']['mask'] = pt.summary.mask_to_image(mask[0])
            review['audios'] = {
                f'{key}_audio': pt.summary.audio(stft.inverse(x), SAMPLE_RATE)
                for key, x in spectra.items()
            }
        return review
