"""`padertrainer plot`: one panel for each metric, one colour for each run or group of seeds."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from padertrainer._checks import one_of, suggestion
from padertrainer._event_files import tag_of
from padertrainer._secrets import printable
from padertrainer.cli.printing import note
from padertrainer.history import results, spikes
from padertrainer.history.folder import RunFolder

_MOST_PANELS = 30
#: The vertical axis is fitted to what comes after this share of a validation and a training curve.
_SETTLED, _SETTLED_IN_TRAINING = 0.2, 0.5
#: Merely hard batches of healthy runs reach a spike's score of about 15, and get no mark.
_MARKED_SCORE = 25
_TRAINING = {'linewidth': 1, 'alpha': 0.5}
_DASHES = ('-', '-.', (0, (6, 1.5, 1, 1.5, 1, 1.5)), (0, (9, 2)))
_BEST = {'marker': '*', 'markersize': 14, 'markeredgecolor': 'black', 'linestyle': '', 'zorder': 5}
_BACK_OFF = {'linestyle': '--', 'linewidth': 1}
_SPIKE = {'marker': 'v', 'markersize': 7, 'linestyle': '', 'clip_on': False}
_ABANDONED = {'linestyle': ':', 'linewidth': 1.2}
Scale = Callable[[Any], Any]
Line = tuple[np.ndarray, np.ndarray]


@dataclasses.dataclass
class _Series:
    """What gets one colour: a run, or the runs that differ only in their seed."""

    label: str
    runs: list[RunFolder]
    color: Any = None


def _all_series(runs: Sequence[RunFolder]) -> list[_Series]:
    from matplotlib import colormaps

    series = []
    for group in results.groups(runs):
        settings = [f'{key}={value}' for key, value in group.settings.items()]
        count = len(group.runs)
        label = ', '.join([*settings, f'{count} runs']) if count > 1 else group.runs[0].name
        series.append(_Series(label, group.runs))
    for run in runs:
        if not run.is_complete:
            series.append(_Series(run.name + f' ({run.state})' * (run.state != 'unknown'), [run]))
    for index, one in enumerate(series):
        one.color = f'C{index}' if len(series) <= 10 else colormaps['turbo'](index / len(series))
    return series


def _tags(runs: Sequence[RunFolder]) -> list[tuple[str, str]]:
    """Return the set, such as 'validation', and the metric of each curve."""
    tags = {tag: None for run in runs for tag, points in run.curves.points.items() if points}
    parts = [tag.partition('/') for tag in tags]
    return [(prefix, key) for prefix, _, key in parts if key and not prefix.endswith('_timings')]


def _metrics(runs: Sequence[RunFolder], asked: Sequence[str] | None) -> list[str]:
    tags = _tags(runs)
    known = {key: None for _, key in tags}
    if not known:
        raise ValueError('There is nothing to plot yet: no run has written a summary.')
    if asked:
        # A tag of `table`, such as 'validation/loss', stands for its metric.
        whole = {f'{prefix}/{key}': key for prefix, key in tags}
        keys = [key if key in known else whole.get(key, key) for key in map(tag_of, asked)]
        return [one_of('--metrics', key, known) for key in dict.fromkeys(keys)]
    validated = [key for prefix, key in tags if prefix.startswith('validation')]
    own = [
        k
        for k in known
        if not k.startswith(('lr/', 'counts/')) and not k.endswith(('grad_norm', '_weight'))
    ]
    ranked = [tag_of(best['metric']) for run in runs for best in run.rankings()]
    chosen = validated or own or list(known)
    chosen = list(dict.fromkeys(key for key in ['loss', *ranked, *chosen] if key in chosen))
    if left_out := chosen[_MOST_PANELS:]:
        note(f'There is no room for {", ".join(left_out)}. Choose the panels with --metrics.')
    return chosen[:_MOST_PANELS]


def _scale(run: RunFolder, x: str) -> Scale:
    """Return the function from iterations to the unit `x`. It is linear between known points."""
    if x == 'iteration' or not any(run.curves.points.values()):
        return lambda iterations: iterations
    curves = run.curves.points
    known = [tag.removeprefix('training/') for tag in curves if tag.startswith('training/counts/')]
    if x == 'epoch':
        starts = {epoch: step for step, epoch in sorted(run.epochs.items(), reverse=True)}
        points = sorted((step, float(epoch)) for epoch, step in starts.items() if epoch > 0)
        if not points:
            raise ValueError(f'{run.name} has not completed an epoch. Leave out --x epoch.')
    elif not (points := curves.get(tag_of(f'training/{x}'), []) if tag_of(x) in known else []):
        hint = suggestion(x, ['iteration', 'epoch', *known])
        raise ValueError(f'{run.name} has not logged --x {x}. {hint}')
    steps, totals = zip((0, 0.0), *points, strict=True)
    # Go on at the mean rate after the last point.
    return lambda iterations: np.interp(
        iterations, [*steps, 1e6 * steps[-1]], [*totals, 1e6 * totals[-1]]
    )


def _line(points: list[tuple[int, float]], scale: Scale) -> Line:
    return np.array(scale([step for step, _ in points])), np.array([value for _, value in points])


def _mean_with_band(axis: Any, lines: list[Line], style: dict[str, Any]) -> None:
    """Average where all runs have got to. Beyond that, each run goes on as a thin line."""
    start, end = max(x[0] for x, _ in lines), min(x[-1] for x, _ in lines)
    places = np.unique(np.concatenate([x[(start <= x) & (x <= end)] for x, _ in lines]))
    with np.errstate(all='ignore'):
        values = np.array([np.interp(places, x, y) for x, y in lines])
        mean, spread = values.mean(0), values.std(0, ddof=1)
    color, alpha = style['color'], style.get('alpha', 1)
    axis.plot(places, mean, **style)
    axis.fill_between(places, mean - spread, mean + spread, color=color, alpha=0.2 * alpha, lw=0)
    for x, y in lines:
        if x[-1] > end:
            axis.plot(x[x >= end], y[x >= end], **{**style, 'linewidth': 0.6, 'marker': ''})


def _worst_updates(run: RunFolder) -> list[int]:
    found = spikes.worst(run.record, 10) if run.record else []
    return [spike['iteration'] for spike in found if spike['score'] >= _MARKED_SCORE]


def _marks(axis: Any, run: RunFolder, metric: str, scale: Scale, color: Any) -> dict[str, Any]:
    """Mark what has happened to a single run, and return the styles by their labels."""
    used: dict[str, Any] = {}
    for curves in run.curves.abandoned:
        for tag, points in curves.items():
            if tag.startswith('validation') and tag.partition('/')[2] == metric:
                axis.plot(*_line(points, scale), color=color, **_ABANDONED)
                used['abandoned'] = _ABANDONED
    for iteration in run.curves.back_offs:
        axis.axvline(scale(iteration), color=color, **_BACK_OFF)
        used['rollback or back-off to here'] = _BACK_OFF
    if metric == 'loss' and (worst := _worst_updates(run)):
        at_the_top = axis.get_xaxis_transform()  # since a summary's mean hides their height
        axis.plot(scale(worst), np.ones(len(worst)), color=color, transform=at_the_top, **_SPIKE)
        used['spike'] = _SPIKE
    for best in run.rankings():
        curve = dict(run.curves.points.get(tag_of(f'{best["validation"]}/{metric}'), ()))
        if (value := curve.get(best['iteration'])) is not None:
            axis.plot(scale(best['iteration']), value, color=color, **_BEST)
            used['best checkpoint'] = _BEST
    return used


def _settled(line: Line, share: float) -> np.ndarray:
    """Return the values after the first descent or ascent. An early best is among them."""
    x, y = line
    turn = y.argmin() if y[0] > y[:2].min() else y.argmax()
    return y[x >= min(share * x[-1], x[turn])]


def _fit_axis(axis: Any, lines: list[tuple[Line, float]]) -> None:
    """Let the first descent leave the panel if it would flatten all that follows."""
    values = np.concatenate([y for (_, y), _ in lines])
    later = np.concatenate([_settled(*pair) for pair in lines])
    values, later = values[np.isfinite(values)], later[np.isfinite(later)]
    is_cut = len(later) > len(lines) and 0 < 1.5 * np.ptp(later) < np.ptp(values)
    shown = later if is_cut else values
    if len(shown) and shown.min() > 0 and shown.max() > 30 * shown.min():
        axis.set_yscale('log')
        # The default labels of a log axis are formulas, whose parsing is switched off here.
        axis.yaxis.set_major_formatter('{x:g}')
        axis.yaxis.set_minor_formatter('')
        if is_cut:
            axis.set_ylim(shown.min() / 1.5, shown.max() * 1.5)
    elif is_cut:
        margin = 0.12 * np.ptp(shown)
        axis.set_ylim(shown.min() - margin, shown.max() + margin)


def _panel(
    axis: Any, series: list[_Series], metric: str, styles: dict[str, Any], x: str
) -> dict[str, Any]:
    drawn, marks = [], {}
    for one in series:
        scales = {run: _scale(run, x) for run in one.runs}
        for prefix, style in styles.items():
            curves = {run: run.curves.points.get(f'{prefix}/{metric}') for run in one.runs}
            lines = [_line(points, scales[run]) for run, points in curves.items() if points]
            longest = max((len(places) for places, _ in lines), default=0)
            style = {'color': one.color, 'marker': '.' * (longest == 1), **style}
            style['markevery'] = max(longest // 25, 1)
            if len(lines) > 1:
                _mean_with_band(axis, lines, style)
            elif lines:
                axis.plot(*lines[0], **style)
            share = _SETTLED_IN_TRAINING if prefix == 'training' else _SETTLED
            drawn += [(line, share) for line in lines]
        if len(one.runs) == 1:
            marks.update(_marks(axis, one.runs[0], metric, scales[one.runs[0]], one.color))
    _fit_axis(axis, drawn)
    axis.set(title=printable(metric), xlabel=printable(x.removeprefix('counts/')))
    axis.grid(alpha=0.25)
    return marks


def _styles(runs: Sequence[RunFolder], has_colors: bool) -> dict[str, Any]:
    """Return a style for each set. Colours tell them apart unless the runs need those."""
    styles: dict[str, Any] = {'training': _TRAINING}
    prefixes = [x for x in dict.fromkeys(prefix for prefix, _ in _tags(runs)) if x != 'training']
    looks = zip(prefixes, itertools.cycle('soD^P'), itertools.cycle(_DASHES))
    for index, (prefix, marker, dashes) in enumerate(looks):
        styles[prefix] = {'marker': marker, 'markersize': 3, 'linestyle': dashes}
        if has_colors and len(prefixes) > 1:
            styles[prefix].update(color=f'C{index + 1}', linestyle='-')
    return styles


def draw(
    runs: Sequence[RunFolder], asked: Sequence[str] | None, output: Path, x: str = 'iteration'
) -> None:
    try:
        from matplotlib import rc_context
        from matplotlib.figure import Figure
        from matplotlib.lines import Line2D
        from matplotlib.patches import Patch
    except ImportError as error:
        raise ImportError('plot needs matplotlib: pip install matplotlib') from error
    metrics, series = _metrics(runs, asked), _all_series(runs)
    styles, marks = _styles(runs, has_colors=len(series) == 1), {}
    columns = min(len(metrics), 3)
    rows, width = math.ceil(len(metrics) / columns), max(7, 4.8 * columns)
    with rc_context({'text.parse_math': False, 'axes.formatter.use_mathtext': False}):
        figure = Figure(layout='constrained')
        for place, metric in enumerate(metrics, 1):
            axis = figure.add_subplot(rows, columns, place)
            marks.update(_panel(axis, series, metric, styles, x))
        entries: list[tuple[str, Any]] = [
            (one.label, Line2D([], [], color=one.color, linewidth=4)) for one in series
        ]
        for label, style in [*styles.items(), *marks.items()]:
            entries.append((label, Line2D([], [], **{'color': 'grey', **style})))
        if any(len(one.runs) > 1 for one in series):
            entries.append(('mean ± standard deviation', Patch(color='grey', alpha=0.2, lw=0)))
        labels = [f' {printable(label)}' for label, _ in entries]
        # In inches, a character of the legend is about 0.08 wide, and a line 0.22 high.
        widest = 0.08 * max(map(len, labels)) + 0.8
        ncols = max(int(width // widest), 1)
        height = 3.6 * rows + 0.3 + 0.22 * math.ceil(len(labels) / ncols)
        figure.set_size_inches(max(width, widest), height)
        handles = [handle for _, handle in entries]
        figure.legend(handles, labels, loc='outside lower center', ncols=ncols, frameon=False)
        figure.savefig(output, dpi=120)
