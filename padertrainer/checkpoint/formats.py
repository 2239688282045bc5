"""The versions of the checkpoint format, and the migration of older ones."""

from padertrainer._types import Checkpoint

FORMAT_VERSION = 2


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


def migrated(checkpoint: Checkpoint) -> Checkpoint:
    """Return a decoded checkpoint in the current format. padertorch's files stay as they are."""
    if checkpoint.get('format_version') == 1:
        checkpoint = {**checkpoint, 'format_version': 2}
        if 'run' in checkpoint:
            # Format 1 saved only the counters at which each part of a trigger was last called.
            lasts = checkpoint['run']['triggers']
            triggers = {uid: {'lasts': value} for uid, value in lasts.items()}
            ranks = [_with_old_paths(own) for own in checkpoint['run']['ranks']]
            checkpoint['run'] = {**checkpoint['run'], 'triggers': triggers, 'ranks': ranks}
            # Format 1 runs used torch's DistributedDataParallel. Keep its floating-point rounding.
            checkpoint['run']['rounds_as_ddp'] = True
    return checkpoint


def _with_old_paths(own: Checkpoint) -> Checkpoint:
    """Flag one rank's data state as format 1.

    That state is keyed by the paths that `search.reachable_in_format_1` finds in the dataset.
    """
    feed = {**own['feed'], 'cursor': {**own['feed']['cursor'], 'format_1': True}}
    validation = {uid: {**state, 'format_1': True} for uid, state in own['validation'].items()}
    return {**own, 'feed': feed, 'validation': validation}
