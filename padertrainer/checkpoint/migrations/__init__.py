"""The versions of the checkpoint format. Only this package knows the older ones.

`migrated` brings a checkpoint's layout up to date. The position in the data can be converted only
with the live dataset at hand, so `positions` does that when the run seeks it.

Format 2 gained entries without a new number. So a step looks at what an entry has, and not only
at the version.
"""

from padertrainer._types import Checkpoint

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
    if 'run' in checkpoint:
        run = _run_from_1_to_2(checkpoint['run']) if version == 1 else checkpoint['run']
        checkpoint['run'] = _run_from_2_to_3(run)
    return checkpoint


def migrated_before_rollback(entries: Checkpoint) -> Checkpoint:
    """Return a record's file `before_rollback_<n>.pth`. That of format 2 had no version."""
    return migrated({'format_version': 2, **entries})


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
    run = {'other_triggers': {}, 'seed': None, **old}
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
    run['ranks'] = [{**of_rank_0, **own} for own in run['ranks']]
    return run
