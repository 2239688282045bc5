"""The versions of the checkpoint format. Only this package knows the older ones.

`migrated` brings a checkpoint's layout up to date. The position in the data can be converted only
with the live dataset at hand, so `positions` does that when the run seeks it.

Format 2 gained entries without a new number. So a step looks at what an entry has, and not only
at the version.
"""

from collections.abc import Mapping

from padertrainer._types import Checkpoint, UserValue
from padertrainer.checkpoint.retention import UNLESS_ROTATED, Keepers, file_name

FORMAT_VERSION = 3


def check_version(checkpoint: object, name: object) -> None:
    version = checkpoint.get('format_version', 0) if isinstance(checkpoint, dict) else 0
    if not isinstance(version, int):
        raise ValueError(
            f"{name} is no checkpoint of a run: ['format_version'] is no whole number."
        )
    if version > FORMAT_VERSION:
        raise ValueError(
            f'{name} has format_version {version}, but this padertrainer reads up to '
            f'{FORMAT_VERSION}. Upgrade padertrainer.'
        )


def required_in_run(checkpoint: Checkpoint) -> Checkpoint:
    """Return the types of what the migration reads in the entry 'run', as `entries` checks them."""
    if checkpoint.get('format_version') not in (1, 2):
        return {}
    return {'hooks_to_come': int, 'create_snapshot': list, 'skipped': (tuple, list)}


def migrated(checkpoint: Checkpoint) -> Checkpoint:
    """Return a decoded checkpoint in the current format. padertorch's files stay as they are."""
    version = checkpoint.get('format_version', FORMAT_VERSION)
    if version == FORMAT_VERSION:
        return checkpoint
    checkpoint = {**checkpoint, 'format_version': FORMAT_VERSION}
    checkpoint['older_settings'] = _settings_before_3(checkpoint)
    checkpoint['hooks'] = {
        uid: {k: x for k, x in state.items() if k != '__script__'} if type(state) is dict else state
        for uid, state in checkpoint.get('hooks', {}).items()
    }
    if 'run' in checkpoint:
        run = _run_from_1_to_2(checkpoint['run']) if version == 1 else checkpoint['run']
        checkpoint['run'] = _run_from_2_to_3(run)
    return checkpoint


def migrated_before_rollback(entries: Checkpoint) -> Checkpoint:
    """Return a record's file `before_rollback_<n>.pth`. That of format 2 had no version."""
    entries = migrated({'format_version': 2, **entries})
    return {k: x for k, x in entries.items() if k != 'older_settings'}


def settings_in(checkpoint: Mapping[str, UserValue]) -> Checkpoint:
    """Return the settings of the checkpoint's script, as far as they are known."""
    if checkpoint.get('format_version', FORMAT_VERSION) < FORMAT_VERSION:
        return _settings_before_3(checkpoint)
    if 'older_settings' in checkpoint or 'provenance' not in checkpoint:
        return checkpoint.get('older_settings', {})
    unused = checkpoint.get('training', {}).get('script', {}).get('unused', {})
    return {**checkpoint['provenance']['settings'], **unused, 'has_own_settings': True}


def _settings_before_3(checkpoint: Mapping[str, UserValue]) -> Checkpoint:
    settings = dict(checkpoint.get('training', {}).get('script', {}).get('settings', {}))
    settings.update((checkpoint.get('provenance') or {}).get('settings', {}))
    constants = ('T_max', 'T_0', 'gamma', 'step_size', 'total_steps', 'total_iters', 'patience')
    for uid, state in checkpoint.get('hooks', {}).items():
        state = state if type(state) is dict else {}
        names = (
            constants
            if 'last_epoch' in state
            else ('metric', 'maximize') * ('ckpt_ranking' in state)
        )
        # A scheduler kept its saved settings, whatever the last script had.
        own = {
            **{key: state[key] for key in names if key in state},
            **(state.get('__script__') or {}),
        }
        settings.update({f'{uid}.{k}': tuple(x) if type(x) is list else x for k, x in own.items()})
    return settings


def count_of_groups(script: Checkpoint, optimizer: str | None) -> int:
    """Return the number of parameter groups that the saved script had given an optimizer."""
    if 'group_counts' in script:
        return script['group_counts'].get(optimizer, 0)
    return len(script['groups'].get(optimizer, ()))


def keepers_in(checkpoint: Mapping[str, UserValue]) -> Keepers:
    """Return who keeps which files. Before format 3, only the hooks' states tell that."""
    plan = checkpoint.get('store', {})
    if 'keepers' in plan:
        return {keeper: list(names) for keeper, names in plan['keepers'].items()}
    states = {uid: x for uid, x in checkpoint.get('hooks', {}).items() if isinstance(x, dict)}
    kept = {uid: [name for name, _ in x.get('ckpt_ranking', ())] for uid, x in states.items()}
    if not any(kept.values()):  # the run has kept all its files
        own = file_name(int(checkpoint['iteration']))
        kept[UNLESS_ROTATED] = [own, plan.get('regular') or own]
    for uid, state in states.items():
        if 'Milestone' in uid:
            kept[uid] += map(file_name, state.get('iterations', ()))
        elif 'Rollback' in uid:
            kept[uid] += map(file_name, state.get('saved', ()))
        kept[uid] += state.get('best_of_others', ())
    return kept


def _run_from_1_to_2(run: Checkpoint) -> Checkpoint:
    # Format 1 saved only the counters at which each part of a trigger was last called.
    triggers = {uid: {'lasts': value} for uid, value in run['triggers'].items()}
    return {**run, 'triggers': triggers, 'ranks': list(map(_with_old_paths, run['ranks']))}


def _with_old_paths(own: Checkpoint) -> Checkpoint:
    """Flag the state of one rank's data, whose keys `positions` has to convert."""
    feed = {**own['feed'], 'cursor': {**own['feed']['cursor'], 'format_1': True}}
    validation = {uid: {**state, 'format_1': True} for uid, state in own['validation'].items()}
    return {**own, 'feed': feed, 'validation': validation}


def _run_from_2_to_3(old: Checkpoint) -> Checkpoint:
    # Evaluations followed the run's seed and generators, and a stored run goes on like that.
    run = {'other_triggers': {}, 'seed': None, 'evaluation_seed': None, **old}
    # Format 3 averages gradients in one way only, so such a run goes on with other last bits.
    run.pop('rounds_as_ddp', None)
    run.pop('gathers_in_16_bits', None)
    run['pre_step'] = {
        'hooks_to_come': run.pop('hooks_to_come'),
        'next_hook': run.pop('next_hook', None),
        'called': run.pop('called', []),
    }
    tally = {'totals': {}, 'epoch_counts': True, **run.get('tally', {})}
    dropped, run['dropped_in_a_row'] = run.pop('skipped')
    totals = {**tally['totals'], **({'skipped_updates': dropped} if dropped else {})}
    run['tally'] = {**tally, 'totals': totals}
    # Rank 0 kept these two among the shared parts, and early files have none for the other ranks.
    of_rank_0 = {name: run.pop(name, None) for name in ('provisional', 'create_snapshot')}
    run['ranks'] = [_rank_from_2_to_3({**of_rank_0, **own}) for own in run['ranks']]
    return run


def _rank_from_2_to_3(own: Checkpoint) -> Checkpoint:
    """The trainer neither divided the data, nor weighted a validation's batches by their size."""
    summaries = [{'create_snapshot': flag} for flag in own.pop('create_snapshot') or ()]
    validation = {uid: {**x, 'is_unweighted': True} for uid, x in own['validation'].items()}
    feed = {**own['feed'], 'divides': False}
    return {**own, 'summaries': summaries, 'validation': validation, 'feed': feed}
