"""A trace of a few updates, by torch.profiler."""

from __future__ import annotations

import contextlib
import warnings
from typing import TYPE_CHECKING

import torch

from padertrainer import _console
from padertrainer._checks import whole
from padertrainer._types import Example, Summary, Untyped
from padertrainer.train.hooks.base import Hook, Priority

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer


class ProfilerHook(Hook):
    """Profiles `updates` updates from iteration `start` on, and prints the top entries.

    Each rank writes `profile/trace_<iteration>_rank_<n>.json` in the storage folder, which
    Perfetto opens. Its phases are labelled `loading`, `hooks`, `forward`, `backward`, `optimizer`.
    """

    def __init__(self, start: int = 10, updates: int = 5) -> None:
        self.start, self.updates = whole('start', start), whole('updates', updates, 1)
        self._profile: Untyped = None
        self._phase = contextlib.ExitStack()
        self._began_at = 0
        self._is_done = False

    @property
    def priority(self) -> int:
        return Priority.SUMMARY + 200  # run first, so that a phase includes the other hooks' work

    def _begin(self, phase: str) -> None:
        if self._profile is not None:
            self._phase.close()
            self._phase.enter_context(torch.profiler.record_function(phase))

    def on_train_start(self, trainer: Trainer) -> None:
        self._is_done = False

    def pre_step(self, trainer: Trainer) -> None:
        if not self.start <= trainer.iteration < self.start + self.updates:
            self.close(trainer)
        elif self._profile is None and not self._is_done:
            self._profile, self._began_at = torch.profiler.profile(), trainer.iteration
            with warnings.catch_warnings():
                # That warning is about profiling in several cycles, and there is only one here.
                warnings.filterwarnings('ignore', '.*Profiler clears events')
                self._profile.start()
        self._begin('hooks')

    def on_train_epoch_start(self, trainer: Trainer) -> None:
        self._begin('loading')

    def on_train_batch_start(self, trainer: Trainer, example: Example) -> None:
        self._begin('forward')

    def on_before_backward(self, trainer: Trainer, loss: torch.Tensor) -> None:
        self._begin('backward')

    def on_train_batch_end(self, trainer: Trainer, example: Example) -> None:
        self._begin('loading')

    def on_before_optimizer_step(self, trainer: Trainer) -> None:
        self._begin('optimizer')

    def post_optimize(self, trainer: Trainer, summary: Summary) -> None:
        self._begin('forward' if hasattr(trainer.model, 'manual_step') else 'loading')

    def close(self, trainer: Trainer) -> None:
        profile, self._profile = self._profile, None
        if profile is None:
            return
        self._is_done = True
        self._phase.close()
        profile.stop()
        path = trainer.storage_dir / f'profile/trace_{self._began_at}_rank_{trainer.rank}.json'
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            profile.export_chrome_trace(str(path))
        except (OSError, RuntimeError) as error:
            warnings.warn(
                f'The trace is lost, because {path} could not be written: {error!r}. The run goes '
                'on.',
                stacklevel=2,
            )
        place = 'cpu' if torch.device(trainer.device or 'cpu').type == 'cpu' else 'device'
        table = profile.key_averages().table(sort_by=f'{place}_time_total', row_limit=15)
        _console.say(f'{table}The trace is in {path}.')
