"""Turning masks, spectra, signals and figures into entries of a review.

The image functions take `(frames, bins)`, or a batch of which they show the first item:
`(batch, frames, bins)` with `batch_first`, else `(frames, batch, bins)`. They return
`(channels, bins, frames)`; `color` names a matplotlib colour map, None is grey.
"""

import warnings
from typing import Any

import numpy as np

from padertrainer._checks import one_of
from padertrainer.utils import to_numpy

__all__ = [
    'audio',
    'figure',
    'figure_to_image',
    'mask_to_image',
    'review_dict',
    'spectrogram_to_image',
    'stft_to_image',
]


def _first_item(array: np.ndarray, batch_first: bool | None, ndim: int) -> np.ndarray:
    if array.ndim == ndim:
        return array
    if array.ndim != ndim + 1 or batch_first is None:
        raise ValueError(
            f'The shape {array.shape} does not fit. Give an array with {ndim} axes, or a batch '
            f'with {ndim + 1} axes and batch_first=True or False.'
        )
    return array.take(0, axis=0 if batch_first else 1)


def _picture(levels: np.ndarray, color: str | bool | None, origin: str) -> np.ndarray:
    """Paint `(frames, bins)` with values from 0 to 1."""
    pixels = (levels * 255).astype(np.uint8).T
    if one_of('origin', origin, ('lower', 'upper')) == 'lower':
        pixels = pixels[::-1]
    if color:
        try:
            from matplotlib import colormaps
        except ImportError:
            warnings.warn('Images are grey. Install matplotlib for colours.', stacklevel=3)
        else:
            return colormaps['viridis' if color is True else color](pixels).transpose(2, 0, 1)
    return pixels[None]


def mask_to_image(
    mask: Any, batch_first: bool = False, color: str | None = None, origin: str = 'lower'
) -> np.ndarray:
    """Return an image of `mask`. Values outside [0, 1] are clipped, with a warning."""
    mask = to_numpy(mask, detach=True)
    clipped = np.clip(mask, 0, 1)
    if outside := np.count_nonzero(clipped != mask):
        warnings.warn(f'mask_to_image clips {outside} values outside [0, 1].', stacklevel=2)
    return _picture(_first_item(clipped, batch_first, 2), color, origin)


def spectrogram_to_image(
    signal: Any,
    batch_first: bool = False,
    color: str | None = 'viridis',
    origin: str = 'lower',
    log: bool = True,
    visible_dB: float = 50,
) -> np.ndarray:
    """Return an image of a power spectrogram; with `log`, of its top `visible_dB` decibels."""
    power = to_numpy(signal, detach=True)
    levels = _first_item(power, batch_first, 2) / (np.abs(power).max() or 1)
    if log:
        bels = np.log10(levels.clip(min=10 ** (-visible_dB / 10)))
        levels = 1 + bels * (10 / visible_dB)
    return _picture(levels, color, origin)


def stft_to_image(
    signal: Any,
    batch_first: bool = False,
    color: str | None = 'viridis',
    origin: str = 'lower',
    visible_dB: float = 50,
) -> np.ndarray:
    """Return an image of a complex or magnitude STFT."""
    stft = to_numpy(signal, detach=True)
    power = np.square(stft.real) + np.square(stft.imag)
    return spectrogram_to_image(power, batch_first, color, origin, True, visible_dB)


def audio(
    signal: Any, sampling_rate: int = 16000, batch_first: bool = False, normalize: bool = True
) -> tuple[np.ndarray, int]:
    """Return an entry for `audios`; `normalize` scales the peak to 0.95."""
    samples = to_numpy(signal, detach=True)
    if samples.ndim == 2 and 1 in samples.shape:  # One channel, and not a batch of single samples.
        samples = samples.reshape(-1)
    samples = _first_item(samples, batch_first, 1)
    if np.iscomplexobj(samples):
        raise ValueError(f'signal has the dtype {samples.dtype}. Give a real time signal.')
    if normalize and samples.any():
        samples = samples / np.abs(samples).max() * 0.95
    return samples, sampling_rate


def figure(fig: Any = None, close: bool = True) -> Any:
    """Return `fig`, or pyplot's current figure, as an entry for `figures`."""
    from matplotlib import pyplot

    fig = pyplot.gcf() if fig is None else fig
    if not getattr(fig, 'axes', None):
        raise ValueError(f'fig={fig!r} has no axes. Give a matplotlib figure with a plot.')
    if close:
        pyplot.close(fig)
    return fig


def figure_to_image(fig: Any = None, close: bool = True) -> np.ndarray:
    """Render `fig`, or pyplot's current figure, as an entry for `images`."""
    from tensorboardX import utils

    return utils.figure_to_image(figure(fig, close), close=False)


def review_dict(
    *,
    loss: Any = None,
    losses: Any = None,
    scalars: Any = None,
    histograms: Any = None,
    audios: Any = None,
    images: Any = None,
    figures: Any = None,
    texts: Any = None,
) -> dict[str, Any]:
    """Return a review of the arguments that are given."""
    if (loss is None) == (losses is None):
        raise ValueError('review_dict needs either loss or losses.')
    return {kind: entries for kind, entries in locals().items() if entries is not None}
