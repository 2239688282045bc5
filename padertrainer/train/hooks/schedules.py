"""What the hooks that change a value over time have in common."""

from padertrainer._types import Checkpoint

#: A schedule that the script has changed gets a dict with only this key in place of its state.
FROM_THE_START = '__from_the_start__'


def to_run_from_the_start(state: object) -> Checkpoint | None:
    """Return what such a schedule may take over from the saved run, and None at other loads."""
    return state.get(FROM_THE_START) if isinstance(state, dict) else None
