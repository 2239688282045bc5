"""Ending a run from a hook, the model or the data."""

from padertrainer.compat import objects


class StopTraining(Exception):
    """Raise it in a hook to end the run, once the update and one `pre_step` round are done.

    From the model or the data it ends the update early, with the examples that are complete.
    """


def is_stop(error: BaseException) -> bool:
    return isinstance(error, StopTraining) or objects.is_stop(error)
