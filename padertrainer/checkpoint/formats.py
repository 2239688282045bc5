"""The versions of the checkpoint format, and the way from each to the next."""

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
            # Format 1 knew of a trigger only the counters at which its parts were last asked.
            lasts = checkpoint['run']['triggers']
            triggers = {uid: {'lasts': value} for uid, value in lasts.items()}
            ranks = [_with_old_paths(own) for own in checkpoint['run']['ranks']]
            checkpoint['run'] = {**checkpoint['run'], 'triggers': triggers, 'ranks': ranks}
            checkpoint['run']['rounds_as_ddp'] = True  # torch's wrapper has trained it
    return checkpoint


def _with_old_paths(own: Checkpoint) -> Checkpoint:
    """The state inside a source is keyed by paths, which only the search of format 1 finds."""
    feed = {**own['feed'], 'cursor': {**own['feed']['cursor'], 'format_1': True}}
    validation = {uid: {**state, 'format_1': True} for uid, state in own['validation'].items()}
    return {**own, 'feed': feed, 'validation': validation}
