"""The trainer and its parts."""

from padertrainer.train import hooks, optimizer, runtime_tests, trainer, trigger

__all__ = ['hooks', 'optimizer', 'runtime_tests', 'trainer', 'trigger']
