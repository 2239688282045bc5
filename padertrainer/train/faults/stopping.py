"""Ending a run from a hook, the model or the data."""

from padertrainer.compat import objects


class StopTraining(Exception):
    """Raise it in a hook to end the run.

    The current update is finished, all hooks get one more `pre_step`, and the final state is saved.
    In one process, the model or the data may raise it too. The update is then made with the
    batches that are complete.
    """


def is_stop(error: BaseException) -> bool:
    return isinstance(error, StopTraining) or objects.is_stop(error)
