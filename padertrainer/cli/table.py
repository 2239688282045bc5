"""`padertrainer table`: the scores of a study, as means over its seeds."""

import collections
import csv
import math
import re
import sys
from collections.abc import Sequence

import numpy as np

from padertrainer._checks import suggestion
from padertrainer._event_files import tag_of
from padertrainer._secrets import printable
from padertrainer._types import UserValue
from padertrainer.cli.printing import note, print_table
from padertrainer.history import results
from padertrainer.history.folder import RunFolder
from padertrainer.history.results import Group

FORMATS = ('text', 'csv', 'markdown', 'latex')
#: The mean and the sample standard deviation. One run has no deviation.
Cell = tuple[float | None, float | None]
_IN_LATEX = {
    **{c: f'\\{c}' for c in '&%$#_{}'},
    # At the start of a row, [ and * would be taken as arguments of the \\ before.
    **{c: f'{{{c}}}' for c in '[]*'},
    '\\': r'\textbackslash{}',
    '~': r'\textasciitilde{}',
    '^': r'\textasciicircum{}',
    '<': r'\textless{}',
    '>': r'\textgreater{}',
    '|': r'\textbar{}',
}


def show(runs: Sequence[RunFolder], asked: Sequence[str] | None, form: str) -> None:
    for run in runs:
        if not run.is_complete:
            note(f'{run.name} is left out, because its state is {run.state!r}.')
    if not (groups := results.groups(runs)):
        raise ValueError('No run has finished or stopped early. `padertrainer status` shows why.')
    scores = {run: results.scores_of(run) for group in groups for run in group.runs}
    tags = _tags(list(dict.fromkeys(tag for own in scores.values() for tag in own)), asked)
    for group in groups:
        _note_doubts(group)
    _note_mixed_checkpoints(list(scores), tags)
    columns = {tag: [_cell(group, tag, scores) for group in groups] for tag in tags}
    if form == 'csv':
        return _print_csv(groups, columns)
    escape = {'markdown': _in_markdown, 'latex': _in_latex}.get(form, printable)
    texts = [
        _spelled(cells, r' $\pm$ ' if form == 'latex' else ' ± ') for cells in columns.values()
    ]
    rows = [list(map(escape, [*groups[0].settings, 'runs', *tags]))]
    for group, *cells in zip(groups, *texts, strict=True):
        settings = ['-' if value is None else str(value) for value in group.settings.values()]
        rows.append([*map(escape, settings), str(len(group.runs)), *cells])
    left, right = len(groups[0].settings), len(tags) + 1
    if form == 'text':
        print_table(rows)
    elif form == 'markdown':
        for row in [rows[0], ['---'] * left + ['---:'] * right, *rows[1:]]:
            print(f'| {" | ".join(row)} |')
    else:
        header, *lines = (' & '.join(row) + r' \\' for row in rows)
        begin, rule = rf'\begin{{tabular}}{{{"l" * left}{"r" * right}}}', r'\hline'
        print(begin, rule, header, rule, *lines, rule, r'\end{tabular}', sep='\n')


def _tags(known: list[str], asked: Sequence[str] | None) -> list[str]:
    """A scalar's bare name, such as 'loss', stands for that scalar of all sets."""
    tags = []
    for name in asked or ():
        found = [tag for tag in known if tag in (name, tag_of(name))]
        found = found or [tag for tag in known if tag.partition('/')[2] == tag_of(name)]
        if not found:
            raise ValueError(f'No complete run has --metrics {name}. {suggestion(name, known)}')
        tags += found
    return list(dict.fromkeys(tags)) or sorted(known, key=lambda tag: tag.startswith('test'))


def _note_doubts(group: Group) -> None:
    by_seed = collections.defaultdict(list)
    for run in group.runs:
        seeds = [x for key, x in run.result['settings'].items() if key.endswith('seed')]
        by_seed[repr(seeds)].append(run.name)
        changed = {key: None for event in run.result['changes'] for key in event['changes']}
        changed.pop('the stop trigger', None)  # an extended run is like one that was long at once
        if changed := results.experiment(run, changed):
            note(f'{run.name} has changed {", ".join(changed)} on the way. Its last values count.')
    for names in by_seed.values():
        if len(names) > 1:
            note(
                f'{" and ".join(names)} have the same settings and seed, and are averaged. '
                'If they differ in something else, give that to the Trainer in hparams.'
            )


def _note_mixed_checkpoints(runs: Sequence[RunFolder], tags: Sequence[str]) -> None:
    """A file that is both the best and the latest fits either choice."""
    for test_set in dict.fromkeys(tag.partition('/')[0] for tag in tags):
        named: dict[str, str] = {}
        for run in runs:
            test = results.current_tests(run).get(test_set)
            if test and (
                test['checkpoint'] != 'best' or run.result['best'] != run.result['latest']
            ):
                named.setdefault(test['checkpoint'], run.name)
        if len(named) > 1:
            listed = ', '.join(f'{choice!r} in {name}' for choice, name in named.items())
            note(f'The scores of {test_set} come from different checkpoints: {listed}.')


def _cell(group: Group, tag: str, scores: dict[RunFolder, dict[str, float]]) -> Cell:
    """A mean is over all runs of the row or is not given, so that the column 'runs' is true."""
    if lacking := [run.name for run in group.runs if tag not in scores[run]]:
        remedy = ' Test the present result with trainer.test.' * tag.startswith('test')
        note(f'A cell is empty, because {tag} is missing in {", ".join(lacking)}.{remedy}')
        return None, None
    values = np.array([scores[run][tag] for run in group.runs], float)
    with np.errstate(all='ignore'):
        return float(values.mean()), float(values.std(ddof=1)) if len(values) > 1 else None


def _spelled(cells: Sequence[Cell], sign: str) -> list[str]:
    """Give a column one number of decimals, with four digits for its smallest mean."""
    sizes = [abs(mean) for mean, _ in cells if mean and math.isfinite(mean)] or [1]
    is_plain = min(sizes) >= 1e-4 and max(sizes) < 1e7
    form = f'.{max(3 - math.floor(math.log10(min(sizes))), 0)}f' if is_plain else '.3e'
    return [sign.join(format(x, form) for x in cell if x is not None) or '-' for cell in cells]


def _print_csv(groups: Sequence[Group], columns: dict[str, list[Cell]]) -> None:
    def as_text(value: UserValue) -> UserValue:
        if value is None or isinstance(value, (int, float)):
            return value
        text = printable(str(value))
        return f"'{text}" if re.match(r'\s*[=+@-]', text) else text  # or it would be a formula

    writer = csv.writer(sys.stdout, lineterminator='\n')
    names = [name for tag in columns for name in (tag, f'{tag}_std')]
    writer.writerow(map(as_text, [*groups[0].settings, 'runs', *names]))
    for group, *cells in zip(groups, *columns.values(), strict=True):
        numbers = [number for cell in cells for number in cell]
        writer.writerow([*map(as_text, group.settings.values()), len(group.runs), *numbers])


def _in_markdown(text: str) -> str:
    return re.sub(r'[\\|*`<>\[\]$~&]|(?<![^\W_])_|_(?![^\W_])', r'\\\g<0>', printable(text))


def _in_latex(text: str) -> str:
    return ''.join(_IN_LATEX.get(c, c) for c in printable(text))
