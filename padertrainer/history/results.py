"""A run as one flat row, and the groups of runs that differ only in their seed."""

import dataclasses
import json
import re
from collections.abc import Collection, Sequence

from padertrainer._event_files import tag_of
from padertrainer._nested import map_nested, with_tuples
from padertrainer._types import Checkpoint, UserValue
from padertrainer.history.folder import RunFolder

_HPARAMS = 'hparams.'
_RESERVED = ('run', 'state', 'iteration', 'runs')
#: Settings that say how a run is kept or executed, and so make no other experiment.
_NO_EXPERIMENT = re.compile(
    r'(.*[._])?seed|hparams\.(.*\.)?(run_name|run_id|resume)'
    r'|keep_last|save_frozen|sharded_checkpoints|parallel|compile|the (summary|saving) trigger'
    r'|(?!hparams\.|model\.)((.*\.)?fused|.*\.data)'
)


def _column(key: str) -> str:
    """An hparam goes by its own name, unless that is one of ours."""
    name = key.removeprefix(_HPARAMS)
    return key if name in _RESERVED or re.match('(validation|test)[^/]*/', name) else name


def current_tests(run: RunFolder) -> dict[str, Checkpoint]:
    """Return for each test set the one test that counts."""
    tests: dict[str, Checkpoint] = {}
    for test in run.tests:
        if test['is_current']:
            tests.setdefault(test['set'], test)
    return dict(sorted(tests.items()))


def scores_of(run: RunFolder) -> dict[str, float]:
    """Test scalars are spelled as the validation's are in the event files."""
    scores = dict(run.result['validation'])
    for name, test in current_tests(run).items():
        for key, value in test['scores'].items():
            tag = tag_of(f'{name}/{key}')
            scores[f'{name}/{key}' if tag in scores else tag] = value
    return scores


def seed_of(run: RunFolder) -> UserValue:
    settings = run.result['settings']
    # A resume goes on with the first seed, even if sacred has drawn another.
    earlier = [pair for x in run.result['changes'] if (pair := x['changes'].get('hparams.seed'))]
    given = earlier[0][0] if earlier else settings.get('hparams.seed')
    return settings.get('seed') if given is None else given


def row(run: RunFolder) -> Checkpoint:
    """Lists become tuples, because pandas cannot group by a list."""
    settings = {
        _column(key): with_tuples(value)
        for prefix in ('model.', _HPARAMS)
        for key, value in run.result['settings'].items()
        if key.startswith(prefix) and key != 'hparams.seed'
    }
    facts = {'run': run.name, 'state': run.state, 'iteration': run.result['iteration']}
    return {**facts, 'seed': seed_of(run), **settings, **scores_of(run)}


def experiment(run: RunFolder, settings: Checkpoint) -> Checkpoint:
    """Return those of `settings` that say which experiment `run` is."""
    own_paths = {name for job in run.jobs for name in job.get('own_paths', ())}
    return {
        k: x for k, x in settings.items() if not (_NO_EXPERIMENT.fullmatch(k) or k in own_paths)
    }


def setting(settings: Checkpoint, key: str, default: UserValue = None) -> UserValue:
    """Look up `key`. A parameter group without an entry has the value of the first group."""
    return settings.get(key, settings.get(re.sub(r'\.group_\d+\.', '.', key), default))


def _spelling(value: UserValue) -> str:
    """Return a text that is the same for equal settings, also for 0 and 0.0, and for NaN."""
    whole = map_nested(lambda x: int(x) if isinstance(x, float) and x.is_integer() else x, value)
    return json.dumps(whole, sort_keys=True)


@dataclasses.dataclass
class Group:
    """Runs that differ only in their seed, and their values in the columns of settings."""

    runs: list[RunFolder]
    settings: Checkpoint


def groups(runs: Sequence[RunFolder]) -> list[Group]:
    """Return the groups of the complete runs, in the order of their settings."""
    found: dict[str, Group] = {}
    for run in runs:
        if run.is_complete:
            settings = experiment(run, run.result['settings'])
            given = {key: value for key, value in settings.items() if value is not None}
            found.setdefault(_spelling(given), Group([], settings)).runs.append(run)
    columns = _columns([group.settings for group in found.values()])
    for group in found.values():
        group.settings = {
            name: with_tuples(setting(group.settings, key)) for name, key in columns.items()
        }
    return sorted(found.values(), key=lambda group: list(map(_order, group.settings.values())))


def _order(value: UserValue) -> tuple[bool, float | str]:
    return (False, value) if isinstance(value, (int, float)) else (True, str(value))


def _columns(rows: Collection[Checkpoint]) -> dict[str, str]:
    """Return by column name the settings that differ, the hparams first."""
    keys = dict.fromkeys(key for settings in rows for key in settings)
    values = {key: [_spelling(setting(settings, key)) for settings in rows] for key in keys}
    differing = [key for key in keys if len(set(values[key])) > 1]
    columns = {_column(key): key for key in differing if key.startswith(_HPARAMS)}
    # A script hands its hparams on, and 'optimizer.lr' would only repeat 'lr'.
    shown = [(key.rpartition('.')[2], values[key]) for key in columns.values()]
    for key in differing:
        if not key.startswith(_HPARAMS) and (key.rpartition('.')[2], values[key]) not in shown:
            columns[f'trainer.{key}' if key in columns else key] = key
    return columns
