"""The Trainer: what users call, and the steps that they override."""

import contextlib
import inspect
import math
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import IO

import torch

from padertrainer import _ranks
from padertrainer._checks import (
    flag,
    is_flag,
    one_of,
    plain,
    warn_of_half_a_pair,
    whole,
    whole_or_none,
)
from padertrainer._types import (
    Checkpoint,
    Dataset,
    Device,
    Example,
    Output,
    PathLike,
    Review,
    Summary,
    Untyped,
    UserHook,
    UserModel,
    UserOptimizer,
    UserTrigger,
    UserValue,
)
from padertrainer.checkpoint.lock import locked
from padertrainer.checkpoint.retention import file_name
from padertrainer.checkpoint.store import Store
from padertrainer.configurable import Configurable
from padertrainer.data.batch import moved_for
from padertrainer.data.module import DataModule, check_iterable
from padertrainer.summary import reductions
from padertrainer.train import changes, hooks, listeners, preflight, runtime_tests
from padertrainer.train.compute import devices
from padertrainer.train.compute.precision import DTYPES, Precision
from padertrainer.train.compute.review import split_review
from padertrainer.train.compute.timer import ContextTimerDict
from padertrainer.train.distributed.meta_model import is_on_meta, materialize, stays_sharded
from padertrainer.train.distributed.placement import checked_parallel
from padertrainer.train.doctor.trial import lasting_folder
from padertrainer.train.evaluation import stored_scores
from padertrainer.train.evaluation.evaluator import Evaluator
from padertrainer.train.faults import error_state
from padertrainer.train.faults.explain import Fault, raise_explained
from padertrainer.train.foreign_names import refusing_foreign_arguments
from padertrainer.train.history import examples, revisiting
from padertrainer.train.hooks import kinds
from padertrainer.train.hooks.switching import OptimizerModes, with_modes
from padertrainer.train.hooks.waits import WaitFinder
from padertrainer.train.inputs import planning
from padertrainer.train.internals import Internals
from padertrainer.train.manual_update import ManualUpdate, update_class
from padertrainer.train.optim.binding import bind, follow_model
from padertrainer.train.optimizer import Adam, by_name, replace_parameters, with_rates
from padertrainer.train.routing import RoutedBackward, Routing
from padertrainer.train.run import Run
from padertrainer.train.saving.other_runs import Branch, start_stage
from padertrainer.train.saving.script import hparams_of
from padertrainer.train.saving.trainer_state import TrainerState
from padertrainer.train.saving.writer import Writer
from padertrainer.train.stages import Stages

__all__ = ['ContextTimerDict', 'Trainer']


class Trainer(Configurable):
    """Trains `model` and keeps its summaries and checkpoints in `storage_dir`.

    The constructor writes nothing. `iteration` counts updates; it and `epoch` are -1
    before training.

    :param optimizer: A wrapper from :mod:`padertrainer.train.optimizer` or a torch optimizer;
        or a dict from the names of the model's children to these, or to None for a child that is
        not trained. An optimizer that already has parameters of the model keeps them, and may have
        any key in the dict.
    :param loss_weights: A weight for each of the review's `losses`.
    :param summary_trigger: When to write the training summary, such as `(100, 'iteration')`.
    :param checkpoint_trigger: When to save a checkpoint, and by default when to validate.
    :param stop_trigger: When to end the run. It is a total, and includes what was trained before
        a resume.
    :param virtual_minibatch_size: The number of batches per update.
    :param keep_last: Keep this many of the newest checkpoints, besides those that a validation hook
        keeps. None keeps all if there is no validation hook, and else only the latest.
    :param max_skipped_updates: Drop up to this many updates in a row that are not finite or run out
        of memory. The next one raises an error.
    :param accumulation: 'sum' adds the gradients of an update's batches; 'mean' takes
        their mean, weighted by the reviews' `weight`.
    :param precision: 'fp32', 'bf16' or 'fp16'.
    :param compile: True, or a dict of arguments for :func:`torch.compile`.
    :param parallel: 'ddp' or 'fsdp'; matters only under torchrun.
    :param save_frozen: If False, parameters that have never been trainable are left out of the
        checkpoints. Loading takes them from the script's model, and compares a checksum.
    :param sharded_checkpoints: Under FSDP, each rank writes its own part of a checkpoint.
    :param hparams: Your script's own settings, as a mapping, an `argparse.Namespace` or a
        dataclass. They are saved, and shown by the commands and the trackers.
    """

    @refusing_foreign_arguments
    def __init__(
        self,
        model: torch.nn.Module,
        storage_dir: PathLike,
        optimizer: UserOptimizer,
        loss_weights: dict[str, float] | None = None,
        summary_trigger: UserTrigger = (1, 'epoch'),
        checkpoint_trigger: UserTrigger = (1, 'epoch'),
        stop_trigger: UserTrigger = (1, 'epoch'),
        virtual_minibatch_size: int = 1,
        *,
        keep_last: int | None = None,
        max_skipped_updates: int = 0,
        accumulation: str = 'sum',
        precision: str = 'fp32',
        compile: bool | dict[str, UserValue] = False,
        parallel: str = 'ddp',
        save_frozen: bool = True,
        sharded_checkpoints: bool = False,
        hparams: UserValue = None,
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f'model={model!r} is no torch module. Give an instance of a pt.Model.')
        if not isinstance(storage_dir, (str, os.PathLike)):
            raise TypeError(f'storage_dir={storage_dir!r} is no path. Give the folder of the run.')
        if re.match(r'[A-Za-z][A-Za-z0-9+.-]+:/', str(storage_dir)):
            raise ValueError(
                f'storage_dir={str(storage_dir)!r} is a URL, but a run needs a file system. '
                'Mount the bucket and give that path, or copy the folder there afterwards.'
            )
        compile = bool(compile) if is_flag(compile) else plain(compile)
        loss_weights = plain(loss_weights)
        if not isinstance(compile, (bool, Mapping)):
            raise TypeError(f"compile={compile!r} is not valid. Give True or {{'mode': ...}}.")
        if loss_weights is not None and (
            not isinstance(loss_weights, Mapping) or str in map(type, loss_weights.values())
        ):
            raise TypeError(f'loss_weights={loss_weights!r} is not valid. Give a dict of numbers.')
        self.model: UserModel = model
        self.storage_dir = Path(storage_dir).expanduser().resolve()
        self.loss_weights = loss_weights
        self.virtual_minibatch_size = whole('virtual_minibatch_size', virtual_minibatch_size, 1)
        self.keep_last = whole_or_none('keep_last', keep_last, 1)
        self.max_skipped_updates = whole('max_skipped_updates', max_skipped_updates)
        self.accumulation = one_of('accumulation', accumulation, ('sum', 'mean'))
        self.__internals = _internals_for(self, one_of('precision', precision, tuple(DTYPES)))
        self.compile = compile
        self.parallel = checked_parallel(parallel)
        self.save_frozen = flag('save_frozen', save_frozen)
        self.sharded_checkpoints = flag('sharded_checkpoints', sharded_checkpoints)
        self.hparams = hparams
        hparams_of(self)  # refuses what cannot be saved
        self.hooks: list[UserHook] = [
            changes.hook_for('summary_trigger', hooks.SummaryHook, summary_trigger),
            changes.hook_for('checkpoint_trigger', hooks.CheckpointHook, checkpoint_trigger),
            changes.hook_for('stop_trigger', hooks.StopTrainingHook, stop_trigger),
        ]
        self.optimizer = bind(optimizer, model)
        self._add_hook_for_optimizer_modes()

        self.iteration = self.epoch = -1
        self.device: Device = None
        self.writer: Untyped = None
        self.writer_cls: Untyped = _writer
        self.train_timer, self.validate_timer = ContextTimerDict(), ContextTimerDict()
        #: What the progress bar shows. Hooks may write to it.
        self.progress_metrics: dict[str, UserValue] = {}

        self._summary_trigger = summary_trigger
        self._checkpoint_trigger = checkpoint_trigger
        self._stop_trigger = stop_trigger

    def __copy__(self) -> 'Trainer':
        """A shallow copy shares the model, optimizers and hooks, but not the current run."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        own, copy = self.__internals, _internals_for(twin, self.precision)
        copy.state.precision.load_state_dict(own.state.precision.state_dict())
        copy.state.resume_state, twin.__internals = own.state.resume_state, copy  # noqa: SLF001
        if own.stages.has_model_hooks():
            copy.stages.skip_model_hooks()
        return twin

    def __init_subclass__(cls, **options: UserValue) -> None:
        super().__init_subclass__(**options)
        if not isinstance(method := inspect.getattr_static(cls, 'backward'), RoutedBackward):
            cls.backward = RoutedBackward(method)  # type: ignore[method-assign]

    @classmethod
    def finalize_dogmatic_config(cls, config: MutableMapping[str, UserValue]) -> None:
        """Make Adam the default optimizer of a config, unless it gives a dict of optimizers."""
        given = config.get('optimizer', {})
        if isinstance(given, Mapping) and not any(isinstance(x, Mapping) for x in given.values()):
            config['optimizer'] = {'factory': Adam}

    @property
    def optimizer(self) -> UserOptimizer:
        """The optimizer's wrapper, or a dict of wrappers.

        During `apply_gradients(name)`, `optimizer_step` and `clip_grad` see a dict with only the
        optimizer `name`.
        """
        return self.__internals.routing.optimizer or self.__optimizer

    @optimizer.setter
    def optimizer(self, optimizer: UserOptimizer) -> None:
        self.__optimizer = optimizer

    @property
    def precision(self) -> str:
        """'fp32', 'bf16' or 'fp16'. It can be set until a run has begun."""
        return self.__internals.state.precision.name

    @precision.setter
    def precision(self, name: str) -> None:
        changes.check(self, 'precision', name)
        if self.__internals.run is None or name != self.precision:  # else keep the loss scale
            self.__internals.state.precision = Precision(one_of('precision', name, tuple(DTYPES)))

    summary_trigger = changes.TriggerOption(hooks.SummaryHook)
    checkpoint_trigger = changes.TriggerOption(hooks.CheckpointHook)
    stop_trigger = changes.TriggerOption(hooks.StopTrainingHook)

    @property
    def stage(self) -> str | None:
        """'train', 'validation', 'test', 'predict' or None."""
        stage = self.__internals.stages.innermost
        return (stage and stage.name) or vars(self).get('stage')

    @stage.setter
    def stage(self, stage: str | None) -> None:
        vars(self)['stage'] = stage  # returned only while the trainer is in no stage

    @property
    def example_index(self) -> int | None:
        """The index of the current batch in this epoch or evaluation."""
        stage = self.__internals.stages.innermost
        return None if stage is None else stage.example_index

    @property
    def counts(self) -> Mapping[str, float]:
        """The totals of the training reviews' `counts` over all ranks, by name.

        They grow after each update, are saved, and go back with a rollback.
        """
        return vars(self).get('counts', MappingProxyType(self.__internals.state.totals))

    @counts.setter
    def counts(self, value: UserValue) -> None:
        vars(self)['counts'] = value  # a subclass's own attribute, which the trainer never reads

    @property
    def rank(self) -> int:
        """The number of this process under torchrun, else 0."""
        return _ranks.rank()

    @property
    def world_size(self) -> int:
        """The number of processes under torchrun, else 1."""
        return _ranks.world_size()

    # Hooks

    def register_hook(self, hook: UserHook) -> None:
        """Append a hook, or a list or tuple of hooks, to `self.hooks`.

        Call it before `train`, or in a hook's `setup`. A hook that is added later is not called in
        that run, and a warning says so.
        """
        hook = plain(hook)
        for one in hook if isinstance(hook, (list, tuple)) else [hook]:
            if isinstance(one, (list, tuple)):
                self.register_hook(one)
                continue
            listeners.check_hook(one)
            listeners.check_validation_hooks([*self.hooks, one])
            self.hooks.append(one)

    def _add_hook_for_optimizer_modes(self) -> None:
        if with_modes(self.optimizer) and OptimizerModes not in map(type, self.hooks):
            self.hooks.append(OptimizerModes())

    def register_validation_hook(
        self,
        validation_iterator: Dataset,
        metric: str = 'loss',
        maximize: bool | None = None,
        max_checkpoints: int | None = 1,
        n_back_off: int = 0,
        lr_update_factor: float = 1 / 10,
        back_off_patience: int | None = None,
        early_stopping_patience: int | None = None,
        *,
        trigger: UserTrigger = None,
        name: str | None = None,
        min_delta: float = 0.0,
        early_stopping_metric: str | None = None,
        early_stopping_maximize: bool | None = None,
        validate_at_end: bool = True,
    ) -> None:
        """Register a :class:`~padertrainer.train.hooks.BackOffValidationHook`.

        Without a `trigger` it validates on the checkpoint trigger.
        """
        options = {k: v for k, v in locals().items() if k not in ('self', 'validation_iterator')}
        options['trigger'] = self._checkpoint_trigger if trigger is None else trigger
        hook = hooks.BackOffValidationHook(iterator=validation_iterator, **options)
        hook.follows_checkpoint_trigger = trigger is None
        self.register_hook(hook)

    def log(
        self, name: str, value: UserValue, *, progress: bool = False, reduce: str = 'mean'
    ) -> None:
        """Add a scalar to the current summary. With `progress=True`, show it in the bar too.

        Call it from a hook or the model, during training or an evaluation. The summary shows the
        mean of the values that all ranks have logged in its interval, or with `reduce` their 'sum',
        their 'max' or the 'last'.
        """
        if self.stage is None:
            raise RuntimeError(
                f'log({name!r}) needs a summary to add to, and there is none outside training and '
                'evaluation. Call it in a hook or the model.'
            )
        stage = self.__internals.stages.current
        is_mean = one_of('reduce', reduce, reductions.CHOICES) == 'mean'
        stage.log({'scalars': {name: value}} if is_mean else {'reduced': {name: (reduce, value)}})
        if progress:
            stage.readback.put({name: value}, self.progress_metrics.update)

    # Running

    def planned_updates(self, train_dataset: Dataset) -> int:
        """Return the number of updates that the stop trigger allows on this many ranks.

        Use it to size a learning-rate schedule. If the trigger also has a time limit, only its
        limit in iterations or epochs counts. If the number cannot be known, a ValueError says why.
        All ranks must call it.
        """
        return planning.planned_updates(self, train_dataset)

    def train(
        self,
        train_dataset: Dataset,
        *,
        progress_bar: bool = True,
        track_emissions: bool = False,
        resume: bool | str = False,
        device: Device = None,
        replay: bool = True,
        branch_from: PathLike | None = None,
    ) -> None:
        """Train until a hook stops the run, and save the final state.

        `resume=True` continues from the newest intact checkpoint. 'auto' does so if there is one,
        and else starts anew. False raises an error if the folder has a checkpoint beyond
        iteration 0.

        `device=None` is the device of an earlier call of `to`, else a CUDA GPU if there is one.

        After SIGTERM, SIGUSR1, SIGUSR2 or SIGXCPU, the run is saved and TrainingInterrupted is
        raised. After Ctrl-C, it is saved and KeyboardInterrupt is raised.

        To resume in mid-epoch, some datasets must be read again up to the batch at which the run
        stopped. With `replay=False`, that epoch starts again instead, with a warning.

        With `branch_from`, a folder without checkpoints starts from that checkpoint of another run,
        as a resume would. But your script's rates and schedules hold, as if they had run from
        iteration 0, and the rankings start anew. The other run is not changed.
        """
        check_iterable('train_dataset', train_dataset)
        warn_of_half_a_pair(train_dataset, DataModule)
        if not (isinstance(resume, str) and resume == 'auto'):
            resume = flag('resume', resume, "'auto', or ")
        target = self.__prepare('train', device)
        own_hooks: list[UserHook] = []
        if track_emissions:
            own_hooks.append(hooks.EmissionsTrackerHook(self._summary_trigger))
        if progress_bar and not kinds.of_kind(self.hooks, hooks.ProgressBarHook):
            stops = [*kinds.stop_triggers(self.hooks), self._stop_trigger]
            own_hooks.append(hooks.ProgressBarHook(stops[0]))
        if resume or branch_from is not None or not self.save_frozen:
            own_hooks.append(self.__internals.state.frozen)
        if target.type == 'cuda':
            own_hooks.append(WaitFinder())
        branch = None if branch_from is None else Branch(self, branch_from)
        Run(self, target, own_hooks, branch).train(train_dataset, resume, flag('replay', replay))

    def __prepare(self, method: str, device: Device) -> torch.device:
        target = devices.resolve(self.device if device is None else device)
        self.__refuse_in_a_run(method)
        preflight.check_setup(self)
        follow_model(self.optimizer, self.model)
        self._add_hook_for_optimizer_modes()
        for hook in self.__internals.stages.hooks():  # a script may have edited the list
            listeners.refuse_roles(hook)
        listeners.check_validation_hooks(self.hooks)
        return target

    def __refuse_in_a_run(self, method: str) -> None:
        if self.__internals.run is not None:
            raise RuntimeError(
                f'{method} was called while this trainer is training. Call it after the run has '
                'ended, or use another Trainer.'
            )

    def init_from(
        self,
        checkpoint: PathLike,
        optimizer: bool = False,
        *,
        strict: bool = True,
        ignore: Iterable[str] = (),
    ) -> None:
        """Load the weights with which a second stage begins at iteration 0. Call it before `train`.

        `checkpoint`, `strict` and `ignore` are as in `Module.load_checkpoint`. With
        `optimizer=True`, it must be a run's checkpoint, and each parameter also gets its optimizer
        state, such as Adam's moments. The rates are always your script's. If `train` then resumes
        this stage, the stage's own checkpoint wins.
        """
        self.__refuse_in_a_run('init_from')
        follow_model(self.optimizer, self.model)
        start_stage(
            self, self.__internals.state, checkpoint, flag('optimizer', optimizer), strict, ignore
        )

    def examples_at(
        self, train_dataset: Dataset, iteration: int, *, abandoned: int = 0
    ) -> list[Example]:
        """Return the batches of one update of the run in `storage_dir`, from all of its ranks.

        They are as the dataset gave them, with their augmentation. With a Loader that takes no
        time. Other data may need a `revisit`, after which the trainer gets its own state back.

        `abandoned=1` chooses the update of this iteration that a rollback has abandoned, and
        `abandoned=2` the second such update.
        """
        device = self.__prepare('examples_at', None)
        return examples.examples_at(self, train_dataset, iteration, abandoned, device)

    def revisit(
        self, train_dataset: Dataset, iteration: int, *, abandoned: int = 0, device: Device = None
    ) -> list[dict[str, UserValue]]:
        """Train from the nearest earlier checkpoint up to one update, and look at its batches.

        Return a dict for each batch of all ranks, with the 'example', and with the 'loss' and the
        'grad_norm' that it causes by itself. The model then has the weights from just before that
        update. `abandoned` is as in `examples_at`.

        Your hooks are called as in the run, but nothing is saved or logged. A warning tells if the
        losses differ from those that the run has recorded.
        """
        target = self.__prepare('revisit', device)
        return revisiting.revisit(self, train_dataset, iteration, abandoned, target)

    def test_run(
        self,
        train_iterator: Dataset,
        validation_iterator: Dataset,
        device: Device = None,
        *,
        test_with_known_iterator_length: bool = False,
        temporary_directory: PathLike | None = None,
        deterministic_atol: float = 1e-5,
        deterministic_rtol: float = 1e-5,
        loss_atol: float = 1e-6,
        loss_rtol: float = 1e-6,
        virtual_minibatch_size: int | None = None,
    ) -> None:
        """Look for bugs in seconds; see :func:`padertrainer.train.runtime_tests.test_run`."""
        options = {name: value for name, value in locals().items() if name != 'self'}
        runtime_tests.test_run(self, **options)

    def validate(self, validation_iterator: Dataset) -> Iterator[tuple[Example, Output, Review]]:
        """Lazily yield `(example, model_output, review)`, computed in eval mode.

        While your code runs between two batches, the model's mode, its weights and the random
        state are as they were before the call.
        """
        return self.__internals.evaluator.validate(validation_iterator)

    def evaluate(
        self,
        dataset: Dataset,
        *,
        checkpoint: PathLike | None = None,
        name: str | None = None,
        device: Device = None,
    ) -> dict[str, float]:
        """Return the scalars of a validation on `dataset`, over all ranks. No file is written.

        `checkpoint` chooses the weights: 'best', 'latest', 'average' (the mean of the checkpoints
        that the first validation hook has ranked), 'average:3' (of the best three) or a path that
        `Module.load_checkpoint` takes. The model gets its own weights back afterwards. With None,
        the present weights are used.
        """
        return self._evaluate('validation', dataset, checkpoint, name, device)

    def test(
        self,
        dataset: Dataset,
        *,
        checkpoint: PathLike | None = None,
        name: str | None = None,
        device: Device = None,
    ) -> dict[str, float]:
        """Like `evaluate`, but hooks and data modules see the stage 'test'.

        Scores of one of the run's checkpoints are stored in its folder, for `pt.io.read_results`
        and `padertrainer table`.
        """
        test = partial(self._evaluate, 'test', dataset, checkpoint, name, device)
        return stored_scores.test_and_store(self, checkpoint, name, test)

    def _evaluate(
        self,
        stage: str,
        data: Dataset,
        checkpoint: PathLike | None,
        name: str | None,
        device: Device,
    ) -> dict[str, float]:
        check_iterable('dataset', data)
        collector = hooks.ValidationHook(None, data, name=name)
        return self.__internals.evaluator.evaluate(stage, data, collector, checkpoint, name, device)

    def predict(
        self,
        dataset: Dataset,
        *,
        checkpoint: PathLike | None = None,
        device: Device = None,
        keep_outputs: bool = True,
        to: PathLike | None = None,
        step: Callable[[UserModel, Example], Output] | None = None,
    ) -> list[Output] | None:
        """Return the model's outputs, on the CPU, for this rank's batches; `review` is not called.

        They come in the dataset's order, also from a Loader that shuffles. If it batches by length,
        the model must return a list with one entry for each item, and these are put in order.

        `step(model, batch)` is called in place of `forward`, for example to decode.

        With `keep_outputs=False` the list is empty, and only the hooks' `on_evaluation_batch_end`
        gets the outputs.

        With `to`, the outputs of all ranks go to that file as JSON lines, and None is returned. A
        list is one line for each item, and any other output is one line. The file appears when it
        is complete. After a kill, the same call goes on where it was, unless the weights, the
        model's settings, the step or the data have changed.
        """
        if step is not None and not callable(step):
            raise TypeError(f'step={step!r} is not callable. Give a function of model and batch.')
        keep = flag('keep_outputs', keep_outputs)
        return self.__internals.evaluator.predict(dataset, step, checkpoint, device, keep, to)

    # The steps. The loop calls them through the instance. Autocast, the averaging over ranks and
    # the loss scale are applied around them, so an override gets these too.

    def step(
        self, model: UserModel, example: Example, timer: ContextTimerDict, device: Device
    ) -> tuple[UserValue, Example, Output, Review]:
        """Compute one batch, and return `(loss, example, model_output, review)`.

        On an error, the batch and the results so far are saved with `log_error_state`.
        """
        output = review = _MISSING
        try:
            with timer['time_per_to_device']:
                example = moved_for(model, example, device)
            with timer['time_per_forward']:
                output = model(example)
            with timer['time_per_review']:
                review = model.review(example, output)
                loss, review = self._review_to_loss_and_summary(review)
        except Exception as error:
            known = {'example': example, 'model_out': output, 'review': review}
            error_state.reraise(self, error, {k: x for k, x in known.items() if x is not _MISSING})
        return loss, example, output, review

    def _review_to_loss_and_summary(self, review: UserValue) -> tuple[UserValue, Review]:
        stage = self.__internals.stages.innermost
        reads = stage is None or not stage.readback.is_async
        needs_loss = self.stage == 'train' or update_class(self.model).learns_from_review
        return split_review(review, self.loss_weights, reads, needs_loss)

    def train_step(
        self, model: UserModel, example: Example, device: Device
    ) -> tuple[UserValue, Example, Output, Review]:
        """Called for each training batch; returns what `step` does."""
        return self.step(model, example, self.train_timer, device)

    def validation_step(
        self, model: UserModel, example: Example, device: Device
    ) -> tuple[Example, Output, Review]:
        """Called for each validation or test batch; returns `(example, model_output, review)`."""
        return self.step(model, example, self.validate_timer, device)[1:]

    @RoutedBackward
    def backward(self, loss: torch.Tensor) -> None:
        """Called for each training batch with its unscaled loss, or by a `manual_step`."""
        loss.backward()

    def optimizer_step(self) -> Summary:
        """Called once per update: clip, step and zero the gradients; returns what to log."""
        optimizer = self.optimizer
        summary = with_rates(self.clip_grad({}), optimizer)
        for wrapper in by_name(optimizer).values():
            wrapper.step()
        if update := self.__internals.update:
            update.announce_zero_grad()
        self.optimizer_zero_grad()
        return summary

    def clip_grad(self, summary: Summary) -> Summary:
        """Clip the gradients, add their norms to `summary`, and return it.

        A norm that is not finite raises an error; on a GPU, that may happen some updates later.
        """
        scalars = summary.setdefault('scalars', {})
        histograms = summary.setdefault('histograms', {})
        update, wrappers = self.__internals.update, by_name(self.optimizer)
        for name, wrapper in wrappers.items():
            key = 'grad_norm' if name is None else f'{name}_grad_norm'
            scalars[key] = histograms[f'{key}_'] = norm = wrapper.clip_grad()
            if update is not None:
                update.guard.check_norm(norm, summary, wrappers.values())
            elif not math.isfinite(norm):
                fault = Fault.of_gradients(float(norm), self.model, summary, [])
                raise_explained(fault, self)
        return summary

    def optimizer_zero_grad(self) -> None:
        """Drop the gradients of all optimizers."""
        if update := self.__internals.update:
            update.announce_zero_grad()
        for wrapper in by_name(self.optimizer).values():
            wrapper.zero_grad()

    def apply_gradients(
        self, name: str | None = None, closure: Callable[[], UserValue] | None = None
    ) -> None:
        """In `manual_step`: clip, step and zero the optimizer `name`, or all of them.

        A `closure` computes the loss, calls `backward` and returns the loss, as LBFGS needs it.
        """
        update = self.__internals.update
        if not isinstance(update, ManualUpdate):
            raise RuntimeError("Call apply_gradients in a model's manual_step(trainer, example).")
        update.apply_gradients(name, closure)

    # Checkpoints

    @property
    def checkpoint_dir(self) -> Path:
        """The folder of the checkpoints. Reading it waits until a background save is finished."""
        if run := self.__internals.run:
            run.checkpoints.writer.wait()
        return self.storage_dir / 'checkpoints'

    def default_checkpoint_path(self) -> Path:
        """Return `checkpoint_dir / 'ckpt_<iteration>.pth'`."""
        return self.checkpoint_dir / file_name(self.iteration)

    def state_dict(self) -> Checkpoint:
        """Return the state of model, optimizer and hooks, and the counters. Nothing is copied."""
        with self.__internals.routing.to():
            return self.__internals.state.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, UserValue]) -> None:
        """Load what `state_dict` returned, and call the hooks' `set_last` with the counters."""
        self.__internals.state.load_state_dict(state_dict)

    def save_checkpoint(self, checkpoint_path: PathLike | None = None) -> None:
        """Write a checkpoint, and return once it is completely on disk.

        A run can be resumed only between two updates. So a call during an update, without a path,
        only requests a save, which happens after the hooks' next `pre_step`.
        :doc:`/reference/saving` lists all cases.
        """
        path = Path(checkpoint_path or self.default_checkpoint_path()).expanduser()
        # Never write in the background under an override, which expects the file after this call.
        may_lag = type(self).save_checkpoint is Trainer.save_checkpoint
        path, internals = path.parent.resolve() / path.name, self.__internals
        with internals.routing.to():
            if internals.run is not None:
                return internals.run.checkpoints.save(path, may_lag)
            compose = partial(internals.state.compose, internals.state.present_resume_state())
            with internals.stages.within(internals.stages.current) as stage:
                writer = Writer(self, stage.events.on_checkpoint_saved)
                in_store = path.parent == writer.folder
                if in_store and internals.state.is_revisited:
                    raise RuntimeError(
                        f'revisit has left the state of iteration {self.iteration} here, and '
                        'saving it among the checkpoints would rewind the run. Give '
                        'save_checkpoint a path outside that folder.'
                    )
                locks = in_store and self.rank == 0
                with locked(self.storage_dir) if locks else contextlib.nullcontext():
                    writer.save(path, compose, in_store, None, False)

    def load_checkpoint(self, map_location: Untyped = 'cpu') -> None:
        """Load the newest intact checkpoint; within a run, roll back to the latest one.

        If it is called during an update, the rollback happens once that update is done.
        """
        if isinstance(map_location, (str, os.PathLike)) and not re.fullmatch(
            r'[a-z]+(:\d+)?(?<!best)(?<!latest)', str(map_location)
        ):
            raise TypeError(
                f'map_location={map_location!r} is no device. This method takes no path. Call '
                'model.load_checkpoint(path) for the weights, or in a run trainer.roll_back(path).'
            )
        state, run = self.__internals.state, self.__internals.run
        if run is not None:
            return run.checkpoints.load(map_location)
        materialize(self)
        # Only a model that stays sharded needs all ranks to read a file.
        source = Writer(self) if stays_sharded(self.model) else Store(self.checkpoint_dir)
        state.resume_state = state.load(state.decode(source.newest(map_location)[1], self.device))

    def roll_back(self, to: PathLike = 'latest', lr_factor: float = 1.0) -> None:
        """Ask the run to go back to `to`: 'latest', 'best' or one of its checkpoint files.

        Call it from any event, on any rank. Before the next update, the weights, optimizer,
        counters and hooks return to that checkpoint, all learning rates are multiplied by
        `lr_factor`, and `on_rollback` is called. That state is saved, and the later checkpoints are
        deleted. The data and the random generators do not go back.

        'latest' ignores a checkpoint that was saved only because of a signal or a stop, so that an
        interrupted run goes back as far as an uninterrupted one. If the file is damaged, the
        closest intact one is used, with a warning.
        """
        if self.__internals.run is None:
            raise RuntimeError('roll_back needs a run. Call it in a hook, or use load_checkpoint.')
        self.__internals.run.checkpoints.request_checked_rollback(to, lr_factor)

    def log_error_state(
        self, data_dict: Mapping[str, UserValue], folder: str = 'log', file: IO[str] = sys.stdout
    ) -> str:
        """Write each entry to `<folder>/error_state_<key>.pth`, and return the files' pattern.

        An object that cannot be pickled is saved as its repr, and a line printed to `file` says so.
        """
        stream = sys.stdout if file is _FIRST_STDOUT else file
        root = lasting_folder(self) if self.__internals.is_trial else self.storage_dir
        return error_state.write_error_state(data_dict, root / folder, stream)

    # Devices

    def to(self, device: Device) -> None:
        """Move the model and the optimizer's state; None does nothing."""
        if device is not None:
            self.device = devices.resolve(device)
            if is_on_meta(self.model) or stays_sharded(self.model):
                return  # the next run or evaluation puts it there
            before = dict(self.model.named_parameters())
            self.model.to(self.device)  # under some settings of torch, it makes new parameters
            after = dict(self.model.named_parameters())
            new = {old: after[key] for key, old in before.items() if after.get(key, old) is not old}
            for optimizer in by_name(self.optimizer).values():
                if new:
                    replace_parameters(optimizer, new)
                optimizer.to(self.device)

    def cpu(self) -> None:
        """Move the model and the optimizer's state to the CPU."""
        self.to('cpu')

    def cuda(self, device: int | None = None) -> None:
        """Move the model and the optimizer's state to the GPU `device`."""
        self.to('cuda' if device is None else device)


changes.fix_options(Trainer)
_MISSING: Untyped = object()
# As a default argument it means the current stdout, which sacred and pytest replace.
_FIRST_STDOUT = sys.stdout


def __getattr__(name: str) -> Untyped:
    """Forward the names of hooks, which padertorch's scripts also import from this module."""
    if name in hooks.__all__:
        return getattr(hooks, name)
    raise AttributeError(f'module {__name__!r} has no attribute {name!r}')


def _internals_for(trainer: Trainer, precision: str) -> Internals:
    stages = Stages(trainer)
    state = TrainerState(trainer, stages, precision)
    return Internals(stages, state, Evaluator(trainer, stages, state), Routing())


def _writer(logdir: str) -> Untyped:
    from padertrainer.summary import writer  # tensorboardX is slow to import

    return writer.Writer(logdir)
