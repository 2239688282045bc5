"""The Trainer: what users call, and the steps that they override."""

import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from time import perf_counter
from typing import IO, Any

import torch

from padertrainer import _ranks
from padertrainer._checks import one_of, whole, whole_or_none
from padertrainer.checkpoint.retention import file_name
from padertrainer.configurable import Configurable
from padertrainer.data.module import DataModule, dataset_for
from padertrainer.train import runtime_tests
from padertrainer.train.compute import devices
from padertrainer.train.compute.parallel import Single, checked_mode
from padertrainer.train.compute.precision import DTYPES, Precision
from padertrainer.train.compute.timer import ContextTimerDict
from padertrainer.train.engine import dispatch, evaluation, launch, measuring, saving, state
from padertrainer.train.engine.steps import Steps
from padertrainer.train.faults import error_state
from padertrainer.train.hooks import (
    BackOffValidationHook,
    CheckpointHook,
    StopTrainingHook,
    SummaryHook,
)
from padertrainer.train.optimizer import Adam, bind, by_name

__all__ = ['ContextTimerDict', 'Trainer']

_Path = str | os.PathLike[str]


class Trainer(Steps, Configurable):
    """Trains `model` and keeps its summaries and checkpoints in `storage_dir`.

    The constructor writes nothing. `iteration` counts updates; it and `epoch` are -1
    before training.

    :param optimizer: A wrapper from :mod:`padertrainer.train.optimizer` or a torch optimizer;
        or a dict from the names of the model's children to these, or to None.
    :param loss_weights: A weight for each of the review's `losses`.
    :param virtual_minibatch_size: The number of examples per update.
    :param keep_last: Keep this many newest checkpoints besides the ranked ones. None keeps
        all without a validation hook, else the latest.
    :param max_skipped_updates: Drop up to this many updates in a row that are not finite.
    :param accumulation: 'sum' adds the gradients of an update's examples; 'mean' takes
        their mean, weighted by the reviews' `weight`.
    :param precision: 'fp32', 'bf16' or 'fp16'.
    :param compile: True, or a dict of arguments for :func:`torch.compile`.
    :param parallel: 'ddp' or 'fsdp'; matters only under torchrun.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        storage_dir: _Path,
        optimizer: Any,
        loss_weights: dict[str, float] | None = None,
        summary_trigger: Any = (1, 'epoch'),
        checkpoint_trigger: Any = (1, 'epoch'),
        stop_trigger: Any = (1, 'epoch'),
        virtual_minibatch_size: int = 1,
        *,
        keep_last: int | None = None,
        max_skipped_updates: int = 0,
        accumulation: str = 'sum',
        precision: str = 'fp32',
        compile: bool | dict[str, Any] = False,
        parallel: str = 'ddp',
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f'model={model!r} is no torch module. Give an instance of a pt.Model.')
        if not isinstance(storage_dir, (str, os.PathLike)):
            raise TypeError(f'storage_dir={storage_dir!r} is no path. Give the folder of the run.')
        if not isinstance(compile, (bool, Mapping)):
            raise TypeError(f"compile={compile!r} is not valid. Give True or {{'mode': ...}}.")
        if loss_weights is not None and (
            not isinstance(loss_weights, Mapping) or str in map(type, loss_weights.values())
        ):
            raise TypeError(f'loss_weights={loss_weights!r} is not valid. Give a dict of numbers.')
        self.model: Any = model
        self.storage_dir = Path(storage_dir).expanduser().resolve()
        self.loss_weights = loss_weights
        self.virtual_minibatch_size = whole('virtual_minibatch_size', virtual_minibatch_size, 1)
        self.keep_last = whole_or_none('keep_last', keep_last, 1)
        self.max_skipped_updates = whole('max_skipped_updates', max_skipped_updates)
        self.accumulation = one_of('accumulation', accumulation, ('sum', 'mean'))
        self.precision = precision
        self.compile = compile
        self.parallel = checked_mode(parallel)
        self.hooks: list[Any] = [
            _hook_for('summary_trigger', SummaryHook, summary_trigger),
            _hook_for('checkpoint_trigger', CheckpointHook, checkpoint_trigger),
            _hook_for('stop_trigger', StopTrainingHook, stop_trigger),
        ]
        self.optimizer = bind(optimizer, model)

        self.iteration = self.epoch = -1
        self.device: Any = None
        self.writer: Any = None
        self.writer_cls: Any = _writer
        self.train_timer, self.validate_timer = ContextTimerDict(), ContextTimerDict()
        #: 'train', 'validation', 'test', 'predict' or None.
        self.stage: str | None = None
        #: The index of the current example in this epoch or evaluation.
        self.example_index: int | None = None
        #: What the progress bar shows. Hooks may write to it.
        self.progress_metrics: dict[str, Any] = {}

        self._summary_trigger = summary_trigger
        self._checkpoint_trigger = checkpoint_trigger
        self._stop_trigger = stop_trigger
        self._configured: Any = None  # the model whose `configure_hooks` was called
        self._position: Any = None  # the 'run' entry of the last checkpoint saved or loaded
        self._validated_at: float | None = None
        self._idle()

    def _idle(self) -> None:
        """Set what a run or an evaluation replaces while it lasts."""
        self._run: Any = None
        self._events: Any = None
        self._collector: Any = None
        self._parallel = Single(self)
        self._averages, self._may_cut = True, False

    @classmethod
    def finalize_dogmatic_config(cls, config: Any) -> None:
        """The optimizer is Adam, unless the config has a factory or a dict of optimizers."""
        given = config.get('optimizer', {})
        if isinstance(given, Mapping) and not any(isinstance(x, Mapping) for x in given.values()):
            config['optimizer'] = {'factory': Adam}

    @property
    def precision(self) -> str:
        return self._precision.name

    @precision.setter
    def precision(self, name: str) -> None:
        self._precision = Precision(one_of('precision', name, tuple(DTYPES)))

    @property
    def rank(self) -> int:
        """The number of this process under torchrun, else 0."""
        return _ranks.rank()

    @property
    def world_size(self) -> int:
        """The number of processes under torchrun, else 1."""
        return _ranks.world_size()

    # Hooks

    def register_hook(self, hook: Any) -> None:
        """Append a hook, or a list or tuple of hooks, to `self.hooks`."""
        for one in hook if isinstance(hook, (list, tuple)) else [hook]:
            if isinstance(one, (list, tuple)):
                self.register_hook(one)
                continue
            dispatch.check_hook(one)
            launch.check_validations([*self.hooks, one])
            self.hooks.append(one)

    def register_validation_hook(
        self,
        validation_iterator: Any,
        metric: str = 'loss',
        maximize: bool = False,
        max_checkpoints: int | None = 1,
        n_back_off: int = 0,
        lr_update_factor: float = 1 / 10,
        back_off_patience: int | None = None,
        early_stopping_patience: int | None = None,
        *,
        trigger: Any = None,
        name: str | None = None,
        min_delta: float = 0.0,
        early_stopping_metric: str | None = None,
        early_stopping_maximize: bool = False,
    ) -> None:
        """Register a :class:`~padertrainer.train.hooks.BackOffValidationHook`.

        Without a `trigger` it validates on the checkpoint trigger.
        """
        options = {k: v for k, v in locals().items() if k not in ('self', 'validation_iterator')}
        options['trigger'] = self._checkpoint_trigger if trigger is None else trigger
        self.register_hook(BackOffValidationHook(iterator=validation_iterator, **options))

    def _all_hooks(self) -> list[Any]:
        if self._configured is not self.model:
            self._configured = self.model
            dispatch.warn_of_near_misses(self.model)
            self.register_hook(getattr(self.model, 'configure_hooks', list)() or [])
        return self.hooks

    def log(self, name: str, value: Any, *, progress: bool = False) -> None:
        """Add a scalar to the current summary; with `progress`, show it in the bar too."""
        if self.stage is None:
            raise RuntimeError(f'log({name!r}) needs a summary. Call it in a hook or the model.')
        hooks = [self._collector] if self._collector else []  # `predict` and `validate` have none
        for hook in self._run.summaries if self.stage == 'train' and self._run else hooks:
            hook.update_summary({'scalars': {name: value}})
        if progress:
            self._show({name: value})

    def _show(self, metrics: Mapping[str, Any]) -> None:
        if self._reads_now:
            numbers = {k: v.item() if torch.is_tensor(v) else v for k, v in metrics.items()}
            self.progress_metrics.update(numbers)
        else:
            self._run.late.put(dict(metrics), self.progress_metrics.update)

    # Running

    def train(
        self,
        train_dataset: Any,
        *,
        progress_bar: bool = True,
        track_emissions: bool = False,
        resume: bool | str = False,
        device: Any = None,
    ) -> None:
        """Train until a hook stops the run, and save the final state.

        `resume=True` continues from the newest intact checkpoint, 'auto' does if there is one,
        and False refuses a folder that holds any beyond iteration 0. `device=None` is the
        device of an earlier `to`, else a GPU if there is one. After SIGTERM, SIGUSR1 or SIGXCPU
        the run is saved and TrainingInterrupted raised; after Ctrl-C, KeyboardInterrupt.
        """
        launch.train(self, train_dataset, progress_bar, track_emissions, resume, device)

    def test_run(
        self,
        train_iterator: Any,
        validation_iterator: Any,
        device: Any = None,
        *,
        test_with_known_iterator_length: bool = False,
        temporary_directory: _Path | None = None,
        deterministic_atol: float = 1e-5,
        deterministic_rtol: float = 1e-5,
        loss_atol: float = 1e-6,
        loss_rtol: float = 1e-6,
        virtual_minibatch_size: int | None = None,
    ) -> None:
        """Look for bugs in seconds; see :func:`padertrainer.train.runtime_tests.test_run`."""
        options = {name: value for name, value in locals().items() if name != 'self'}
        runtime_tests.test_run(self, **options)

    def validate(self, validation_iterator: Any) -> Iterator[tuple[Any, Any, Any]]:
        """Lazily yield `(example, model_output, review)`, computed in eval mode.

        Once the generator ends or is closed, modes and random state are as before.
        """
        start, timings = perf_counter(), self.validate_timer.timings
        if self._validated_at is not None:
            timings['non_validation_time'].append(start - self._validated_at)
        own_stage = self.stage is None and isinstance(validation_iterator, DataModule)
        with (
            dispatch.stage(self, 'validation', [validation_iterator])
            if own_stage
            else dispatch.listening(self)
        ):
            dataset = dataset_for('validation', validation_iterator)
            yield from measuring.results(self, dataset, self.validation_step)
        self._validated_at = perf_counter()
        timings['validation_time'].append(self._validated_at - start)

    def evaluate(
        self, dataset: Any, *, checkpoint: Any = None, name: str | None = None, device: Any = None
    ) -> dict[str, float]:
        """Return the scalars of a validation on `dataset`, over all ranks. No file is written.

        `checkpoint` is 'best', 'latest' or a path; the trainer's own weights are back afterwards.
        """
        return evaluation.evaluate(self, 'validation', dataset, checkpoint, name, device)

    def test(
        self, dataset: Any, *, checkpoint: Any = None, name: str | None = None, device: Any = None
    ) -> dict[str, float]:
        """Like `evaluate`, in the stage 'test'."""
        return evaluation.evaluate(self, 'test', dataset, checkpoint, name, device)

    def predict(
        self, dataset: Any, *, checkpoint: Any = None, device: Any = None, keep_outputs: bool = True
    ) -> list[Any]:
        """Return the model's outputs, on the CPU, for this rank's examples; `review` is not called.

        Without `keep_outputs` only `on_evaluation_batch_end` sees them.
        """
        return evaluation.predict(self, dataset, checkpoint, device, keep_outputs)

    # Checkpoints

    @property
    def checkpoint_dir(self) -> Path:
        """The folder of the checkpoints. Asking for it waits for a write in the background."""
        if self._run is not None:
            self._run.saver.wait()
        return self.storage_dir / 'checkpoints'

    def default_checkpoint_path(self) -> Path:
        return self.checkpoint_dir / file_name(self.iteration)

    def state_dict(self) -> dict[str, Any]:
        """Return the model's, optimizer's and hooks' state and the counters, not copied."""
        return state.get_state(self)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load what `state_dict` returned, and tell the hooks that the counters jumped."""
        state.set_state(self, state_dict)

    def save_checkpoint(self, checkpoint_path: _Path | None = None) -> None:
        """Write a checkpoint and return once it is durable.

        A run resumes only between updates. So within an update, and under torchrun, a save
        to the default path is put off until the end of the next `pre_step` round.
        """
        path = Path(checkpoint_path or self.default_checkpoint_path()).expanduser()
        path = path.parent.resolve() / path.name
        if self._run is None:
            saving.save_outside_run(self, path)
        else:  # an override may want to see the file
            self._run.write(path, may_lag=type(self).save_checkpoint is Trainer.save_checkpoint)

    def load_checkpoint(self, map_location: Any = 'cpu') -> None:
        """Load the newest intact checkpoint; within a run, go back to the latest one."""
        saving.load_newest(self, map_location)

    def log_error_state(
        self, data_dict: Mapping[str, Any], folder: str = 'log', file: IO[str] = sys.stdout
    ) -> str:
        """Write each entry to `<folder>/error_state_<key>.pth`, and return the files' pattern.

        An object that cannot be pickled becomes its repr, with a line in `file`.
        """
        stream = sys.stdout if file is _FIRST_STDOUT else file
        return error_state.write_error_state(data_dict, self.storage_dir / folder, stream)

    # Devices

    def to(self, device: Any) -> None:
        """Move the model and the optimizer's state; None does nothing."""
        if device is not None:
            self.device = devices.resolve(device)
            self.model.to(self.device)
            for optimizer in by_name(self.optimizer).values():
                optimizer.to(self.device)

    def cpu(self) -> None:
        self.to('cpu')

    def cuda(self, device: int | None = None) -> None:
        self.to('cuda' if device is None else device)


_FIRST_STDOUT = sys.stdout  # stands for the current one, which sacred and pytest replace


def _writer(logdir: str) -> Any:
    from padertrainer.summary.writer import Writer  # tensorboardX is slow to import

    return Writer(logdir)


def _hook_for(argument: str, kind: Any, trigger: Any) -> Any:
    try:
        if trigger is None:
            raise ValueError("Give (period, unit), such as (1, 'epoch').")
        return kind(trigger)
    except ValueError as error:
        raise ValueError(f'{argument}={trigger!r} is not valid: {error}') from None
