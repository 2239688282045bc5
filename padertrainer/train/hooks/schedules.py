"""What the hooks that change a value over time have in common."""

from padertrainer._types import Checkpoint

#: A branch gives a built-in schedule a dict with only this key, in place of a state to load.
IN_PARENT = '__parent__'


def state_in_parent(state: object) -> Checkpoint | None:
    """Return what a schedule may take over from a branch's parent, and None at other loads."""
    return state.get(IN_PARENT) if isinstance(state, dict) else None
