"""`padertrainer status`: one row for each run."""

import itertools
import re
import shlex
from collections.abc import Iterator, Sequence
from typing import Any

from padertrainer._event_files import tag_of
from padertrainer.checkpoint.encoding import decode
from padertrainer.cli.chosen import chosen
from padertrainer.cli.printing import print_json, print_table, say, spelled
from padertrainer.history.folder import RunFolder
from padertrainer.history.jobs import LOG
from padertrainer.history.record import FOLDER
from padertrainer.history.results import setting
from padertrainer.train import units

_JOB = ('command', 'started', 'state', 'iteration', 'error')


def describe(run: RunFolder) -> dict[str, Any]:
    saved = run.checkpoint.get('optimizer', {})
    optimizers = [saved] if 'param_groups' in saved else saved.values()
    rates = [group.get('lr') for one in optimizers for group in one['param_groups']]
    timing = run.curves.last('training_timings/time_per_iteration')
    if run.iteration != run.checkpoint.get('iteration'):
        curves = run.curves.points.items()
        rates = [x[-1][1] for tag, x in curves if tag.startswith('training/lr/') and x]
    former = sorted(run.path.glob('checkpoints/ckpt_former_best_*.pth'))
    return {
        'run': run.name,
        'state': run.state,
        'error': run.jobs[-1]['error'] if run.state == 'failed' else None,
        'iteration': run.iteration,
        'epoch': run.checkpoint.get('epoch'),
        'latest': run.latest,
        'best': run.rankings(),
        'former_best': {link.name: link.resolve().name for link in former},
        'tests': run.tests,
        'learning_rates': [float(decode(rate)) for rate in rates if rate is not None],
        'updates_per_second': 1 / timing[1] if timing and timing[1] else None,
        'counts': run.counts(),
        'progress': _progress(run, run.iteration),
        'back_offs': run.curves.back_offs,
        'changes': run.changes,
        'jobs': [{key: job[key] for key in _JOB} for job in run.jobs],
        'provenance': run.provenance,
        'problems': run.problems,
    }


def _progress(run: RunFolder, iteration: int | None) -> dict[str, Any] | None:
    """Return how far the run has got in the unit of its stop trigger, and the time left."""
    trigger = run.checkpoint.get('provenance', {}).get('settings', {}).get('the stop trigger')
    limits = re.findall(r"EndTrigger\(([\d.e+-]+), '(counts/.+?|iteration|epoch)'\)", str(trigger))
    if not limits:
        return None
    limit, unit = min(limits, key=lambda pair: not units.is_count(pair[1]))
    name, epoch = unit.removeprefix(units.PREFIX), run.checkpoint['epoch']
    _, seconds = run.curves.last('training_timings/time_per_iteration') or (0, 0)
    if units.is_count(unit):
        done = run.counts().get(name, 0)
        _, rate = run.curves.last(tag_of(f'training_timings/{name}_per_second')) or (0, 0)
    else:
        done = (iteration or 0) if unit == 'iteration' else epoch
        per_update = 1 if unit == 'iteration' else epoch / max(run.checkpoint['iteration'], 1)
        rate = per_update / seconds if seconds else 0
    left = max(float(limit) - done, 0) / rate if rate else None
    left = 0.0 if run.is_complete else left
    return {'unit': unit, 'done': done, 'limit': float(limit), 'seconds_left': left}


def _describe_progress(unit: str, done: float, limit: float, seconds_left: float | None) -> str:
    name = unit.removeprefix(units.PREFIX) if units.is_count(unit) else f'{unit}s'
    left = f', about {units.duration(seconds_left)} of training left' if seconds_left else ''
    return f'{units.spelled(done)} of {units.spelled(limit)} {name}{left}'


def _rows(facts: dict[str, Any]) -> list[list[Any]]:
    rates = ', '.join(dict.fromkeys(map(spelled, facts['learning_rates']))) or None
    left = [facts['run'], facts['state'], facts['iteration'], facts['epoch'], rates]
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


def show(described: Sequence[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        print_json(described)
    elif described:
        header = 'RUN STATE ITERATION EPOCH LR UPDATES/S METRIC BEST SCORE LATEST SCORE'
        print_table([header.split(), *(row for facts in described for row in _rows(facts))])
        for facts in described:
            for remark in _remarks(facts):
                say(f'{facts["run"]}: {remark}')
        for facts in described:
            _show_origin(facts)
        _show_settings(
            {x['run']: x['provenance']['settings'] for x in described if x['provenance']}
        )


def _remarks(facts: dict[str, Any]) -> Iterator[str]:
    if error := facts['error']:
        yield f'{error.splitlines()[0]} (the traceback is in {FOLDER}/{LOG})'
    if (now := facts['progress']) and (now['seconds_left'] or units.is_count(now['unit'])):
        yield _describe_progress(**now)
    if facts['back_offs']:
        yield f'rollbacks and back-offs to iteration {", ".join(map(str, facts["back_offs"]))}'
    for event in facts['changes']:
        for key, (old, new) in event['changes'].items():
            yield f'at iteration {event["iteration"]}, {key} changed from {old} to {new}'
    for name in facts['former_best']:
        yield f'{name} is the best of an earlier ranking'
    for test in facts['tests']:
        if test['is_current']:
            scores = ', '.join(f'{key} {spelled(x)}' for key, x in test['scores'].items())
            yield f'{test["set"]} of {test["checkpoint"]}: {scores}'
    current = {test['set'] for test in facts['tests'] if test['is_current']}
    for name in sorted({test['set'] for test in facts['tests']} - current):
        yield f"{name} has scores only of weights that are not the run's present result"


def _show_origin(facts: dict[str, Any]) -> None:
    """Print each job's command, unless it repeats the one before, and the newest versions."""
    provenance = facts['provenance']
    jobs = facts['jobs'] or [provenance] * bool(provenance)
    commands = [shlex.join(x) for x, _ in itertools.groupby(job['command'] for job in jobs)]
    if commands:
        print()
        say(f'{facts["run"]}: {commands[0]}')
    for command in commands[1:]:
        say(f'  then: {command}')
    if provenance:
        commit = str(provenance['git'].get('commit') or 'none')[:12]
        changed = ', changed' if provenance['git'].get('changed') else ''
        versions = ', '.join(f'{key} {value}' for key, value in provenance['versions'].items())
        say(f'  commit {commit}{changed}; {versions}')
        if 'origin' in provenance:
            say(f'  It is {provenance["origin"]}.')


def _show_settings(runs: dict[str, dict[str, Any]]) -> None:
    """Print what one run's script has chosen, or the settings in which several runs differ."""
    keys = dict.fromkeys(key for own in runs.values() for key in chosen(own))
    rows = [[key, *(str(setting(own, key, '-')) for own in runs.values())] for key in keys]
    if rows := [row for row in rows if len(runs) == 1 or len(set(row[1:])) > 1]:
        print()
        print_table([['SETTING', *runs], *rows])
