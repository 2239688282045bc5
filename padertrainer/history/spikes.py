"""Finding the updates whose loss or gradient norm stands out from the updates before."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from padertrainer._types import Checkpoint
from padertrainer.history.record import Record

#: An update is compared with this many earlier ones. To save time, the window moves in steps.
_WINDOW, _STEP = 32, 8
#: A spike rises by at least this many usual changes from one update to the next.
_THRESHOLD = 5
_CHUNK = 2**15


def worst(record: Record, count: int) -> list[Checkpoint]:
    """Return up to `count` spikes, the worst first. Values that are not finite are the worst."""
    rows = record.rows
    if len(rows) == 0:
        return []
    losses, norms = rows['loss'].astype(np.float32), rows['grad_norm'].astype(np.float32)
    (scores, usual), (of_norms, _) = _scores(losses), _scores(norms)
    scores = np.maximum(scores, of_norms)
    scores[(rows['has_loss'] & ~np.isfinite(losses)) | np.isinf(norms)] = np.inf
    # The row of a dropped update has no norm. With fp16 such updates are usual, so they come last.
    dropped = rows['dropped'] & rows['has_loss']
    scores[dropped] = np.maximum(scores[dropped], _THRESHOLD)
    found = np.flatnonzero(scores >= _THRESHOLD)
    found = found[np.argsort(-scores[found], kind='stable')[:count]]
    abandoned = np.flatnonzero(record.abandoned())
    iterations = rows['iteration'][abandoned]
    return [
        {
            **{name: rows[name][row].item() for name in ('iteration', 'loss', 'grad_norm', 'lr')},
            'usual_loss': usual[row // _STEP].item(),
            'score': scores[row].item(),
            'dropped': rows['dropped'][row].item(),
            'abandoned': int(row in abandoned)
            * int((abandoned[iterations == rows['iteration'][row]] <= row).sum()),
        }
        for row in found
    ]


def _scores(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return how far each value lies above the earlier ones, and their median for each step."""
    is_finite = np.isfinite(values)
    if not is_finite.all():  # repeat the last finite value, or else the first
        last = np.maximum.accumulate(np.where(is_finite, np.arange(len(values)), 0))
        values = np.nan_to_num(values[np.maximum(last, is_finite.argmax())])
    levels = _medians(values)
    levels[0] = max(levels[0], values[0])  # a loss may fall steeply at first
    changes = _medians(np.abs(np.diff(values, append=values[max(len(values) - 2, 0)])))
    # In a very quiet stretch, a small rise must not outrank a large one elsewhere.
    changes = np.maximum(changes, max(np.median(changes), 1e-3 * abs(np.median(levels)), 1e-12))
    # The first updates have no settled past, so there a value must at least double.
    first = slice(_WINDOW // _STEP)
    changes[first] = np.maximum(changes[first], np.abs(levels[first]) / _THRESHOLD)
    with np.errstate(over='ignore'):
        rises = values - np.repeat(levels, _STEP)[: len(values)]
        return rises / np.repeat(changes, _STEP)[: len(values)], levels


def _medians(values: np.ndarray) -> np.ndarray:
    """Return the median of the window before each step. The first values serve as their own."""
    padded = np.pad(values, (_WINDOW, 0), 'reflect')[:-1]
    windows = sliding_window_view(padded, _WINDOW)[::_STEP]
    chunks = (windows[start : start + _CHUNK] for start in range(0, len(windows), _CHUNK))
    return np.concatenate([np.sort(chunk)[:, _WINDOW // 2] for chunk in chunks])
