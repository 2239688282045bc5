"""Handing a reduced summary to a writer."""

import inspect
import itertools
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

from padertrainer._event_files import tag_of
from padertrainer.utils import to_numpy

_DEFAULT_SAMPLE_RATE = 16000


class SilentWriter:
    """A writer that ignores every call. All ranks except rank 0 use it."""

    def __getattr__(self, name: str) -> Any:
        return lambda *args, **kwargs: None


def open_writer(writer_cls: Any, folder: Path, first_step: int) -> Any:
    """Start an event file that replaces what earlier ones hold from `first_step` on."""
    options = {}
    if {'purge_step', 'filename_suffix'} <= inspect.signature(writer_cls).parameters.keys():
        options = {'purge_step': first_step, 'filename_suffix': f'.{time.time_ns()}'}
    writer = writer_cls(str(folder), **options)
    forget_from(writer, first_step, 'start')
    return writer


def forget_from(writer: Any, step: int, reason: str) -> None:
    if hasattr(type(writer), 'forget_from'):
        writer.forget_from(step, reason)


def write_summary(writer: Any, summary: Any, prefix: str, step: int) -> None:
    kinds: dict[str, str] = {}
    for kind in ('scalars', 'histograms', 'audios', 'images', 'texts', 'figures'):
        for key in summary[kind]:
            if kinds.setdefault(key, kind) != kind:
                raise ValueError(
                    f'The tag {prefix}/{key} is used for {kinds[key]} and for {kind}, '
                    'which TensorBoard cannot tell apart. Rename one of them.'
                )
    for key, value in summary['timings'].items():
        writer.add_scalar(f'{prefix}_timings/{key}', value, step)
    tags = _distinct([f'{prefix}/{key}' for key in kinds])
    for tag, (key, kind) in zip(tags, kinds.items(), strict=True):
        value = summary[kind][key]
        try:
            _write(writer, kind, tag, value, step)
        except (AssertionError, TypeError, ValueError, AttributeError) as error:
            if kind == 'audios' and isinstance(value, (tuple, list)) and value:
                value = value[0]
            shape = tuple(getattr(value, 'shape', ()))
            raise ValueError(
                f'Cannot write {kind}[{key!r}], a {type(value).__name__} of shape {shape}: {error}'
            ) from error


def _distinct(tags: list[str]) -> list[str]:
    """Return `tags`, with a number appended to those that would collide in the event file.

    tensorboardX replaces each special character by '_', so different tags can become equal.
    """
    written = list(map(tag_of, tags))
    if len(set(written)) == len(tags):
        return tags
    owners: dict[str, str] = {}
    result = list(tags)
    # Sort by name, and put tags without special characters first. Each tag then gets the same
    # number in every summary, and so stays on one curve.
    for index in sorted(range(len(tags)), key=lambda i: (tags[i] != written[i], tags[i])):
        if owners.setdefault(written[index], tags[index]) != tags[index] or (
            tags.index(tags[index]) != index
        ):
            numbered = (f'{written[index]}_{number}' for number in itertools.count(2))
            result[index] = next(x for x in numbered if x not in written and x not in result)
            warnings.warn(
                f'The tags {owners[written[index]]!r} and {tags[index]!r} are the same once '
                f'written to TensorBoard, so the second becomes {result[index]!r}. Use only '
                'letters, digits and the characters -_./ in keys.',
                stacklevel=2,
            )
    return result


def _array(value: Any) -> Any:
    return to_numpy(value, detach=True) if isinstance(value, torch.Tensor) else value


def _channels_last(signal: np.ndarray) -> np.ndarray:
    """Return `signal` as writers take it: `(samples,)` or `(samples, channels)`."""
    if signal.ndim > 2:
        signal = np.atleast_1d(signal.squeeze())
    if signal.ndim == 2 and signal.shape[0] <= 2 < signal.shape[1]:
        signal = signal.T
    if signal.ndim > 2 or (signal.ndim == 2 and signal.shape[1] > 2):
        raise ValueError('Give one signal with one or two channels, and not a batch.')
    return signal


def _write(writer: Any, kind: str, tag: str, value: Any, step: int) -> None:
    if kind == 'scalars':
        writer.add_scalar(tag, value, step)
    elif kind == 'histograms':
        values = np.asarray(_array(value), dtype=float)
        usable = np.abs(values) < 9e19  # TensorBoard's outermost bin ends here.
        if not usable.all():
            warnings.warn(f'The histogram {tag} omits values that are not finite.', stacklevel=2)
        if usable.any():
            writer.add_histogram(tag, values[usable], step)
    elif kind == 'audios':
        pair = isinstance(value, (tuple, list))
        signal, rate = value if pair else (value, _DEFAULT_SAMPLE_RATE)
        signal = _array(signal)
        signal = signal.astype(np.float32) if signal.dtype == np.float16 else signal
        writer.add_audio(tag, _channels_last(signal), step, sample_rate=rate)
    elif kind == 'images':
        writer.add_image(tag, _array(value), step)
    elif kind == 'texts':
        writer.add_text(tag, value, step)
    else:
        writer.add_figure(tag, value, step)
