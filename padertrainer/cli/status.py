"""`padertrainer status`: one row for each run."""

import json
import math
import re
import shlex
from collections.abc import Sequence
from typing import Any

from padertrainer._nested import map_nested
from padertrainer._types import UserValue
from padertrainer.checkpoint.encoding import decode
from padertrainer.cli.folder import RunFolder, printable, tag_of
from padertrainer.train import units

_STATES = {True: 'running', False: 'not running', None: 'maybe running'}


def describe(run: RunFolder) -> dict[str, Any]:
    saved = run.checkpoint.get('optimizer', {})
    optimizers = [saved] if 'param_groups' in saved else saved.values()
    rates = [group['lr'] for one in optimizers for group in one['param_groups'] if 'lr' in group]
    timing = run.last('training_timings/time_per_iteration')
    iteration, running = run.checkpoint.get('iteration'), run.is_running()
    # The last summary may be newer than the last checkpoint.
    if timing and timing[0] > (iteration or 0):
        iteration = timing[0]
        rates = [x[-1][1] for tag, x in run.curves.items() if tag.startswith('training/lr/') and x]
    facts = {
        'run': run.name,
        'running': running,
        'iteration': iteration,
        'epoch': run.checkpoint.get('epoch'),
        'latest': run.latest,
        'best': run.rankings(),
        'learning_rates': [float(decode(rate)) for rate in rates],
        'updates_per_second': 1 / timing[1] if timing and timing[1] else None,
        'counts': run.counts(),
        'progress': _progress(run, iteration),
        'back_offs': run.back_offs,
        'provenance': run.checkpoint.get('provenance'),
        'problems': run.problems,
    }
    return without_nan(facts)


def without_nan(facts: UserValue) -> UserValue:
    return map_nested(lambda x: None if isinstance(x, float) and not math.isfinite(x) else x, facts)


def _progress(run: RunFolder, iteration: int | None) -> dict[str, Any] | None:
    """Return how far the run has got in the unit of its stop trigger, and the time left."""
    trigger = run.checkpoint.get('provenance', {}).get('settings', {}).get('the stop trigger')
    limits = re.findall(r"EndTrigger\(([\d.e+-]+), '(counts/.+?|iteration|epoch)'\)", str(trigger))
    if not limits:
        return None
    limit, unit = min(limits, key=lambda pair: not units.is_count(pair[1]))
    name, epoch = unit.removeprefix(units.PREFIX), run.checkpoint['epoch']
    _, seconds = run.last('training_timings/time_per_iteration') or (0, 0)
    if units.is_count(unit):
        done = run.counts().get(name, 0)
        _, rate = run.last(tag_of(f'training_timings/{name}_per_second')) or (0, 0)
    else:
        done = (iteration or 0) if unit == 'iteration' else epoch
        per_update = 1 if unit == 'iteration' else epoch / max(run.checkpoint['iteration'], 1)
        rate = per_update / seconds if seconds else 0
    left = max(float(limit) - done, 0) / rate if rate else None
    return {'unit': unit, 'done': done, 'limit': float(limit), 'seconds_left': left}


def _describe_progress(unit: str, done: float, limit: float, seconds_left: float | None) -> str:
    name = unit.removeprefix(units.PREFIX) if units.is_count(unit) else f'{unit}s'
    left = f', about {units.duration(seconds_left)} of training left' if seconds_left else ''
    return f'{units.spelled(done)} of {units.spelled(limit)} {name}{left}'


def _text(value: Any) -> str:
    return '-' if value is None else f'{value:.4g}' if isinstance(value, float) else str(value)


def _rows(facts: dict[str, Any]) -> list[list[Any]]:
    rates = ', '.join(dict.fromkeys(map(_text, facts['learning_rates']))) or None
    left = [facts['run'], _STATES[facts['running']], facts['iteration'], facts['epoch'], rates]
    left.append(facts['updates_per_second'])
    rows = []
    for best in facts['best']:
        metric = f'{best["validation"]}/{best["metric"]}'.removeprefix('validation/')
        rows.append(
            [
                *left,
                metric,
                best['checkpoint'],
                best['score'],
                facts['latest'],
                best['latest_score'],
            ]
        )
        left = [''] * len(left)
    return rows or [[*left, None, None, None, facts['latest'], None]]


def show(runs: Sequence[RunFolder], as_json: bool) -> None:
    described = [describe(run) for run in runs]
    if as_json:
        print(json.dumps(described, indent=2))
    elif runs:
        header = 'RUN STATE ITERATION EPOCH LR UPDATES/S METRIC BEST SCORE LATEST SCORE'
        print_table([header.split(), *(row for facts in described for row in _rows(facts))])
        for facts in described:
            if (now := facts['progress']) and (now['seconds_left'] or units.is_count(now['unit'])):
                print(printable(f'{facts["run"]}: {_describe_progress(**now)}'))
        for facts in filter(lambda facts: facts['back_offs'], described):
            targets = ', '.join(map(str, facts['back_offs']))
            print(printable(f'{facts["run"]}: rollbacks and back-offs to iteration {targets}'))
        _show_provenance({x['run']: x['provenance'] for x in described if x['provenance']})


def print_table(rows: list[list[Any]]) -> None:
    cells = [[printable(_text(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print('  '.join(map(str.ljust, row, widths)).rstrip())


def _show_provenance(runs: dict[str, Any]) -> None:
    """Print each run's command and versions, and the settings: all, or those that differ."""
    for name, facts in runs.items():
        commit = str(facts['git'].get('commit') or 'none')[:12]
        changed = ', changed' if facts['git'].get('changed') else ''
        versions = ', '.join(f'{key} {value}' for key, value in facts['versions'].items())
        print('\n' + printable(f'{name}: {shlex.join(facts["command"])}'))
        print(printable(f'  commit {commit}{changed}; {versions}'))
        if 'origin' in facts:
            print(printable(f'  It is {facts["origin"]}.'))
    settings = [facts['settings'] for facts in runs.values()]
    keys = dict.fromkeys(key for own in settings for key in own)
    rows = [[key, *(str(own.get(key, '-')) for own in settings)] for key in keys]
    if rows := [row for row in rows if len(runs) == 1 or len(set(row[1:])) > 1]:
        print()
        print_table([['SETTING', *runs], *rows])
