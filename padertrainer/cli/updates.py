"""`padertrainer spikes` and `padertrainer diff`, which read the record of a run's updates."""

from pathlib import Path

import numpy as np

from padertrainer._types import Checkpoint
from padertrainer.cli.printing import print_json, print_table, say
from padertrainer.history import spikes
from padertrainer.history.folder import RunFolder
from padertrainer.history.record import Record

_CAUSES = {
    'data': 'Their data differs first',
    'rate': 'Their learning rate differs first',
    'loss': 'Their loss differs first, with the same place in the data and the same rate',
}


def show_spikes(run: Path, count: int, as_json: bool) -> None:
    record = Record(run)
    found = spikes.worst(record, count)
    if as_json:
        print_json(found)
    elif not found:
        say(f'No update stands out among the {len(record.rows):,} of {run}.')
    else:
        keys = ['iteration', 'loss', 'usual_loss', 'grad_norm', 'lr', 'score']
        rows = [[*(spike[key] for key in keys), _note(spike)] for spike in found]
        print_table([[*map(str.upper, keys), ''], *rows])


def _note(spike: Checkpoint) -> str:
    notes = ['dropped'] * spike['dropped']
    return ', '.join(notes + [f'abandoned={spike["abandoned"]}'] * bool(spike['abandoned']))


def _settings(run: Path) -> Checkpoint:
    return (RunFolder(run).provenance or {}).get('settings', {})


def _in_common(first: Record, second: Record) -> list[np.ndarray]:
    """Return the valid rows of both runs whose iteration the other run has too."""
    both = [x.rows[~mask] if (mask := x.abandoned()).any() else x.rows for x in (first, second)]
    masks = [np.isin(x['iteration'], y['iteration']) for x, y in (both, both[::-1])]
    return [rows if mask.all() else rows[mask] for rows, mask in zip(both, masks, strict=True)]


def _differences(a: np.ndarray, b: np.ndarray) -> dict[str, np.ndarray]:
    def differs(name: str) -> np.ndarray:
        return (a[name] != b[name]) & ~(np.isnan(a[name]) & np.isnan(b[name]))

    data = differs('data_checksum') & (a['data_checksum'] > 0) & (b['data_checksum'] > 0)
    data |= differs('position') | differs('data_epoch')
    data |= a['batches'] * a['ranks'] != b['batches'] * b['ranks']
    return {'data': data, 'rate': differs('lr'), 'loss': differs('loss')}


def compare(first: Path, second: Path) -> Checkpoint:
    a, b = _in_common(Record(first), Record(second))
    places = {cause: int(x.argmax()) for cause, x in _differences(a, b).items() if x.any()}
    cause = min(places, key=places.__getitem__, default=None)
    ours, theirs = _settings(first), _settings(second)
    pairs = {key: [ours.get(key), theirs.get(key)] for key in {**ours, **theirs}}
    column = 'lr' if cause == 'rate' else 'loss'
    return {
        'first_difference': cause and int(a['iteration'][places[cause]]),
        'cause': cause,
        'values': cause and {column: [rows[column][places[cause]].item() for rows in (a, b)]},
        'compared': a['iteration'][[0, -1]].tolist() if len(a) else None,
        'settings': {key: pair for key, pair in pairs.items() if repr(pair[0]) != repr(pair[1])},
    }


def show_diff(first: Path, second: Path, as_json: bool) -> None:
    result = compare(first, second)
    if as_json:
        return print_json(result)
    if cause := result['cause']:
        [(name, (a, b))] = result['values'].items()
        print(f'The runs part at iteration {result["first_difference"]}. {_CAUSES[cause]}.')
        print(f'There the {name} is {a!r} and {b!r}.')
    elif result['compared']:
        print(
            'The runs agree in the iterations that both have, {} to {}.'.format(*result['compared'])
        )
    else:
        print('The runs have no iteration in common.')
    if rows := [[key, *map(str, pair)] for key, pair in result['settings'].items()]:
        print()
        print_table([['SETTING', str(first), str(second)], *rows])
