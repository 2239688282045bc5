"""A stand-in for the user's trainer, and the hook that watches it."""

from __future__ import annotations

import copy
import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING

import torch

from padertrainer import _random, _ranks, _tensors
from padertrainer._nested import leaves
from padertrainer._types import Dataset, Example, Output, Review, Summary, UserHook, UserValue
from padertrainer.data.position import probes
from padertrainer.data.position.history import History
from padertrainer.data.position.kinds import Declared, kind_of
from padertrainer.train import hooks, units
from padertrainer.train.compute.timer import ContextTimerDict
from padertrainer.train.doctor.snapshot import fingerprint
from padertrainer.train.hooks.release import graph_holders
from padertrainer.train.internals import internals_of

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer


def peek(source: Dataset, count: int) -> list[Example]:
    """Return the first `count` batches, and leave `source` unchanged unless it is an iterator."""
    declared = copy.deepcopy(source.state_dict()) if type(kind_of(source)) is Declared else None
    examples = probes.tried(History(source), source, lambda x: list(itertools.islice(x, count)))
    if declared is not None:
        source.load_state_dict(declared)
    return examples


class WithoutLength:
    def __init__(self, examples: list[Example]) -> None:
        self.examples = examples

    def __iter__(self) -> Iterator[UserValue]:
        return iter(self.examples)


def lasting_folder(trial: Trainer) -> Path:
    """Return a folder for the error state that outlives the test, and unhook the model for it."""
    for hook in trial.hooks:
        if isinstance(hook, Tracer):
            hook.teardown(trial, 'train')
    return Path(tempfile.mkdtemp(prefix='padertrainer_test_run_'))


def stand_in(
    trainer: Trainer, folder: Path, batches_per_update: int, own_hooks: list[UserHook]
) -> Trainer:
    """Return a copy of `trainer` for a trial run. It shares the model and the optimizer.

    Whatever else a run changes is the copy's own.
    """
    trial = copy.copy(trainer)
    trial.storage_dir, trial.virtual_minibatch_size = folder, batches_per_update
    trial.iteration = trial.epoch = -1
    trial.keep_last = None
    trial.compile = False  # compiling would take minutes
    trial.loss_weights = copy.copy(trainer.loss_weights)
    trial.progress_metrics = {}
    trial.train_timer, trial.validate_timer = ContextTimerDict(), ContextTimerDict()
    trial.precision = trainer.precision  # the setter gives the copy its own loss scale
    internals_of(trial).stages.skip_model_hooks()
    internals_of(trial).is_trial = True
    every_epoch = (1, 'epoch')
    trial.hooks = [
        hooks.SummaryHook(every_epoch),
        hooks.CheckpointHook(every_epoch),
        hooks.StopTrainingHook(every_epoch),
        *own_hooks,
        *(hook for hook in trainer.hooks if hook is trainer.model),
    ]
    return trial


class Recorder(hooks.Hook):
    """Notes what the checks need. With `stop_at` it ends the run at that iteration."""

    def __init__(self) -> None:
        self.stop_at: int | None = None
        self.states: dict[int, dict[str, int]] = {}
        self.gradients: dict[str, bool] = {}  # by parameter name, whether any gradient was nonzero
        self.dropped = False
        self.drawn: set[str] = set()  # the global generators that an update draws from
        self.graph_holders: list[str] = []
        self.losses: list[list[float]] = []
        self.metrics: dict[str, float] = {}
        self.seconds = 0.0
        self.counts: dict[str, float] = {}

    def pre_step(self, trainer: Trainer) -> None:
        self.counts = dict(units.present())
        self.states[trainer.iteration] = fingerprint(trainer.model)
        if trainer.iteration > 0:
            self.graph_holders = self.graph_holders or graph_holders(trainer)
        if trainer.iteration == self.stop_at:
            raise hooks.StopTraining
        self._random = _random.get_state()
        self._start = perf_counter()

    def on_before_optimizer_step(self, trainer: Trainer) -> None:
        named = trainer.model.named_parameters()
        for name, gradient in ((name, p.grad) for name, p in named if p.grad is not None):
            nonzero = _ranks.anyone(bool(_tensors.local(gradient).any()))
            self.gradients[name] = nonzero or self.gradients.get(name, False)

    def post_optimize(self, trainer: Trainer, summary: Summary) -> None:
        self.dropped |= hooks.services_of(trainer).update_was_dropped
        if torch.device(trainer.device or 'cpu').type == 'cuda':
            torch.cuda.synchronize(trainer.device)
        self.seconds = perf_counter() - self._start
        self.drawn |= _random.changed_since(self._random)

    def on_evaluation_start(self, trainer: Trainer, name: str | None) -> None:
        self.losses.append([])

    def on_evaluation_batch_end(
        self, trainer: Trainer, example: Example, output: Output, review: Review
    ) -> None:
        self.losses[-1].append(review['scalars'].get('loss'))

    def on_evaluation_end(
        self, trainer: Trainer, name: str | None, metrics: dict[str, float]
    ) -> None:
        self.metrics = metrics


class Tracer(hooks.Hook):
    """Records what each module returns in an evaluation, and the model's outputs and reviews."""

    def __init__(self) -> None:
        self.inner: list[tuple[str, UserValue]] = []
        self.results: list[tuple[str, UserValue]] = []
        self._handles: list[torch.utils.hooks.RemovableHandle] = []

    def on_evaluation_start(self, trainer: Trainer, name: str | None) -> None:
        for path, module in trainer.model.named_modules():
            label = f'module {path!r} ({type(module).__name__})' if path else "the model's forward"
            if not isinstance(module, torch.jit.ScriptModule):
                self._handles.append(
                    module.register_forward_hook(lambda _, __, y, label=label: self._note(label, y))
                )

    def _note(self, label: str, output: Output) -> None:
        for _, leaf in leaves(output):
            if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided:
                self.inner.append((label, leaf.flatten()[:1000].to('cpu', copy=True)))

    def on_evaluation_batch_end(
        self, trainer: Trainer, example: Example, output: Output, review: Review
    ) -> None:
        for path, leaf in [*leaves(output, 'output'), *leaves(review, 'review')]:
            if isinstance(leaf, torch.Tensor):
                leaf = _tensors.local(leaf).to('cpu', copy=True)
            self.results.append((path, leaf))

    def teardown(self, trainer: Trainer, stage: str) -> None:
        for handle in self._handles:
            handle.remove()
