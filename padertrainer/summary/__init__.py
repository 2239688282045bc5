"""Helpers for reviews, and reading what a run has logged."""

from padertrainer.summary import model_info, tbx_utils, tfevents
from padertrainer.summary.model_info import num_parameters
from padertrainer.summary.tbx_utils import (
    audio,
    figure,
    figure_to_image,
    mask_to_image,
    review_dict,
    spectrogram_to_image,
    stft_to_image,
)

__all__ = [
    'audio',
    'figure',
    'figure_to_image',
    'mask_to_image',
    'model_info',
    'num_parameters',
    'review_dict',
    'spectrogram_to_image',
    'stft_to_image',
    'tbx_utils',
    'tfevents',
]
