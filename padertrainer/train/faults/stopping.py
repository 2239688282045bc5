"""Ending a run from a hook."""

import sys


class StopTraining(Exception):
    """Raise it in a hook to end the run, once the update and one `pre_step` round are done."""


def is_stop(error: BaseException) -> bool:
    foreign = getattr(sys.modules.get('padertorch.train.hooks'), 'StopTraining', StopTraining)
    return isinstance(error, (StopTraining, foreign))
