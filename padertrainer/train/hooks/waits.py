"""Naming the hooks that make the host wait for a GPU in every update."""

from __future__ import annotations

import collections
import contextlib
import inspect
import traceback
import warnings
from typing import TYPE_CHECKING

import torch

from padertrainer import _console
from padertrainer._types import Summary, Untyped
from padertrainer.train.hooks.base import Hook
from padertrainer.train.hooks.services import services_of

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer

_WAIT = 'called a synchronizing CUDA operation'
_FIRST, _WATCHED = 3, 4  # skip three updates, which set things up, and watch four


class WaitFinder(Hook):
    """Prints the name of each hook that synchronises with the GPU in every update.

    For a few updates, torch is told to warn of each synchronisation. The hook that caused a warning
    is then found on the stack.
    """

    def __init__(self) -> None:
        self._updates, self._iteration = 0, -1
        self._watching = contextlib.ExitStack()
        #: For each hook's name and line of code, the updates in which that line has synchronised.
        self._found: dict[tuple[str, str], set[int]] = collections.defaultdict(set)

    def post_optimize(self, trainer: Trainer, summary: Summary) -> None:
        if trainer.iteration == self._iteration:  # a manual step applies several optimizers
            return
        self._updates, self._iteration = self._updates + 1, trainer.iteration
        if self._updates == _FIRST:
            # torch's sync debug mode is a prototype, and may be missing or fail.
            with contextlib.suppress(AttributeError, RuntimeError):
                if services_of(trainer).readback.is_async and not torch.cuda.get_sync_debug_mode():
                    self._watch(trainer)
        elif self._updates == _FIRST + _WATCHED:
            self.close(trainer)
            always = [key for key, updates in self._found.items() if len(updates) == _WATCHED]
            for name, line in dict(always).items():
                _console.say(
                    f'{name} makes the host wait for the device in every update, at {line}. That '
                    'slows training down. Avoid item() and float() there: keep the values as '
                    'tensors, or give them to trainer.log.'
                )

    def close(self, trainer: Trainer) -> None:
        self._watching.close()

    def _watch(self, trainer: Trainer) -> None:
        hooks = {id(hook) for hook in trainer.hooks if hook is not trainer.model}
        show = warnings.showwarning

        def note(message: Warning | str, *rest: Untyped, **options: Untyped) -> None:
            if not str(message).startswith(_WAIT):
                return show(message, *rest, **options)
            for frame, line in traceback.walk_stack(inspect.currentframe()):
                hook, module = frame.f_locals.get('self'), frame.f_globals.get('__name__', '')
                # Skip built-in hooks. They synchronise only to summarise, validate or save.
                if id(hook) in hooks and not module.startswith('padertrainer.'):
                    where = f'{frame.f_code.co_filename}:{line}'
                    self._found[type(hook).__name__, where].add(self._updates)
                    break

        def restore() -> None:
            if warnings.showwarning is note:
                warnings.showwarning = show

        # These two filters are never removed. Restoring the old list of filters would also remove
        # those that other code adds meanwhile.
        warnings.filterwarnings('always', _WAIT)
        warnings.filterwarnings('ignore', 'Synchronization debug mode is a prototype')
        warnings.showwarning = note
        self._watching.callback(restore)
        torch.cuda.set_sync_debug_mode('warn')
        self._watching.callback(torch.cuda.set_sync_debug_mode, 'default')
