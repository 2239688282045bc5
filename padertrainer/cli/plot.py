"""`padertrainer plot`: one panel for each metric, one colour for each run."""

import itertools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from padertrainer._checks import one_of, suggestion
from padertrainer.cli.folder import RunFolder, printable, tag_of

_MOST_PANELS = 9
_TRAINING = {'linewidth': 1, 'alpha': 0.5}
_BEST = {'marker': '*', 'markersize': 14, 'markeredgecolor': 'black', 'linestyle': '', 'zorder': 5}
_BACK_OFF = {'linestyle': '--', 'linewidth': 1}
_SPIKE = {'marker': 'v', 'markersize': 7, 'linestyle': '', 'clip_on': False}
_ABANDONED = {'linestyle': ':', 'linewidth': 1.2}


def _metrics(runs: Sequence[RunFolder], asked: Sequence[str] | None) -> list[str]:
    tags = [tag.partition('/') for run in runs for tag, points in run.curves.items() if points]
    known = {key: None for prefix, _, key in tags if not prefix.endswith('_timings')}
    if not known:
        raise ValueError('There is nothing to plot yet: no run has written a summary.')
    if asked:
        return [one_of('--metrics', key, known) for key in asked]
    own = [
        k
        for k in known
        if not k.startswith(('lr/', 'counts/')) and not k.endswith(('grad_norm', '_weight'))
    ]
    validated = {key for prefix, _, key in tags if prefix.startswith('validation')}
    ranked = [best['metric'] for run in runs for best in run.rankings()]
    chosen = [
        key
        for key in ['loss', *ranked, *own]
        if key in known and (key in validated or not validated)
    ]
    return list(dict.fromkeys(chosen or known))[:_MOST_PANELS]


def _scale(run: RunFolder, x: str) -> Callable[[Any], Any]:
    """Return the function from iterations to the unit `x`. It is linear between two summaries."""
    if x == 'iteration':
        return lambda iterations: iterations
    known = [
        tag.removeprefix('training/') for tag in run.curves if tag.startswith('training/counts/')
    ]
    if tag_of(x) not in known:
        raise ValueError(
            f'{run.name} has not logged --x {x}. {suggestion(x, ["iteration", *known])}'
        )
    steps, totals = zip((0, 0.0), *run.curves[tag_of(f'training/{x}')], strict=True)
    # Go on at the mean rate, for a validation after the last summary.
    return lambda iterations: np.interp(
        iterations, [*steps, 1e6 * steps[-1]], [*totals, 1e6 * totals[-1]]
    )


def _line(points: list[tuple[int, float]], scale: Callable[[Any], Any]) -> tuple[Any, Any]:
    return scale([step for step, _ in points]), [value for _, value in points]


def _panel(
    axis: Any, runs: Sequence[RunFolder], metric: str, styles: dict[str, Any], x: str
) -> None:
    values = []
    for index, run in enumerate(runs):
        color, scale = f'C{index}', _scale(run, x)
        for tag, points in run.curves.items():
            prefix, _, key = tag.partition('/')
            if key != metric or not points or prefix.endswith('_timings'):
                continue
            markers = itertools.islice(itertools.cycle('osD^v'), len(styles), None)
            style = styles.setdefault(prefix, {'marker': next(markers), 'markersize': 3})
            axis.plot(
                *_line(points, scale),
                color=color,
                **{'marker': '.' * (len(points) == 1), **style},
            )
            values += [value for _, value in points if math.isfinite(value)]
            for stretch in run.abandoned.get(tag, ()) if prefix != 'training' else ():
                axis.plot(*_line(stretch, scale), color=color, **_ABANDONED)
        for iteration in run.back_offs:
            axis.axvline(scale(iteration), color=color, **_BACK_OFF)
        if metric == 'loss' and run.spikes:  # at the top, since a summary's mean hides their height
            places = scale(run.spikes)
            at_the_top = axis.get_xaxis_transform()
            axis.plot(places, np.ones(len(places)), color=color, transform=at_the_top, **_SPIKE)
        for best in run.rankings():
            value = dict(run.curves.get(f'{best["validation"]}/{metric}', ())).get(
                best['iteration']
            )
            if value is not None:
                axis.plot(scale(best['iteration']), value, color=color, **_BEST)
    if values and min(values) > 0 and max(values) > 30 * min(values):
        axis.set_yscale('log')
    axis.set(title=printable(metric), xlabel=printable(x.removeprefix('counts/')))
    axis.grid(alpha=0.25)


def draw(
    runs: Sequence[RunFolder], asked: Sequence[str] | None, output: Path, x: str = 'iteration'
) -> None:
    try:
        from matplotlib import rc_context
        from matplotlib.figure import Figure
        from matplotlib.lines import Line2D
    except ImportError as error:
        raise ImportError('plot needs matplotlib: pip install matplotlib') from error
    metrics = _metrics(runs, asked)
    columns = min(len(metrics), 3)
    rows = math.ceil(len(metrics) / columns)
    with rc_context({'text.parse_math': False, 'axes.formatter.use_mathtext': False}):
        figure = Figure((max(7, 4.8 * columns), 3.6 * rows + 0.8), layout='constrained')
        styles: dict[str, Any] = {'training': _TRAINING}
        for place, metric in enumerate(metrics, 1):
            axis = figure.add_subplot(rows, columns, place)
            _panel(axis, runs, metric, styles, x)
            # The default labels of a log axis are formulas, whose parsing is switched off here.
            if axis.get_yscale() == 'log':
                axis.yaxis.set_major_formatter('{x:g}')
                axis.yaxis.set_minor_formatter('')
        if any(run.rankings() for run in runs):
            styles['best checkpoint'] = _BEST
        if any(run.back_offs for run in runs):
            styles.update({'rollback or back-off to here': _BACK_OFF, 'abandoned': _ABANDONED})
        if 'loss' in metrics and any(run.spikes for run in runs):
            styles['spike'] = _SPIKE
        handles = [Line2D([], [], color=f'C{index}', linewidth=4) for index in range(len(runs))]
        handles += [Line2D([], [], color='grey', **style) for style in styles.values()]
        labels = [f' {printable(label)}' for label in [*(run.name for run in runs), *styles]]
        figure.legend(handles, labels, loc='outside lower center', ncols=columns + 2, frameon=False)
        figure.savefig(output, dpi=120)
