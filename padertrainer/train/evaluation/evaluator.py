"""The one loop over batches that validation, `evaluate`, `test` and `predict` share."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Generator, Iterable, Iterator
from time import perf_counter
from typing import TYPE_CHECKING, Protocol

import torch

from padertrainer import _console, _random, _ranks
from padertrainer._nested import map_nested
from padertrainer._tensors import host_copy
from padertrainer._types import (
    Checkpoint,
    Dataset,
    Device,
    Example,
    Output,
    PathLike,
    Results,
    UserModel,
)
from padertrainer.data import loader_context, workers
from padertrainer.data.batch import moved_for
from padertrainer.data.division import divided, refuse_equal_starts
from padertrainer.data.module import DataModule, check_iterable, dataset_for, length
from padertrainer.data.sizes import Sized
from padertrainer.summary import metrics as metric_objects
from padertrainer.summary import reductions
from padertrainer.summary.accumulate import ITEMS, take_means
from padertrainer.summary.output import SilentWriter
from padertrainer.summary.readback import AsyncReadback, Readback
from padertrainer.train.compute import devices, recurrent
from padertrainer.train.compute.modes import eval_mode
from padertrainer.train.compute.review import is_skipped
from padertrainer.train.compute.timer import set_aside
from padertrainer.train.distributed import meta_model
from padertrainer.train.distributed.placement import place
from padertrainer.train.distributed.ranks import Step
from padertrainer.train.evaluation import checkpoint_weights, output_file, output_order
from padertrainer.train.hooks import ProgressBarHook, SummaryHook, kinds
from padertrainer.train.internals import internals_of
from padertrainer.train.optimizer import outside_parameters
from padertrainer.train.saving.trainer_state import TrainerState
from padertrainer.train.signals.handlers import Interrupted
from padertrainer.train.signals.workers import loads_data
from padertrainer.train.stages import Stage, Stages
from padertrainer.train.update_parts.memory import split_in_evaluation

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer


_END: Example = object()


class Leave(Protocol):
    def is_due(self) -> bool: ...
    def takes(self, error: Exception) -> bool: ...


@loads_data
def _examples_of(dataset: Dataset, stage: Stage) -> Iterator[Example]:
    batches, first = Sized(dataset), _END
    try:
        first = next(batches, _END)
    finally:
        if stage.reads_a_stream:
            refuse_equal_starts(None if first is _END else first, dataset)
    stage.left_out = batches.left_out
    while first is not _END:
        stage.items = batches.items
        yield first
        first = None  # it must not live on during the next fetch
        first, stage.left_out = next(batches, _END), batches.left_out
    stage.items = None


class Evaluator:
    """Evaluates without changing the training: modes, weights and random state come back."""

    def __init__(self, trainer: Trainer, stages: Stages, state: TrainerState) -> None:
        self._trainer, self._stages, self._state = trainer, stages, state
        self._validated_at: float | None = None
        #: The sizes by which the last `measure` has weighted reviews that had no weight.
        self.batch_sizes: set[int] = set()

    @property
    def _is_in_a_run(self) -> bool:
        return self._state.reason is not None

    @contextlib.contextmanager
    def _evaluating(self, outer: Stage) -> Iterator[Stage]:
        """Enter a stage within `outer`, in eval mode and with the weights to evaluate."""
        name = outer.name if outer.name in ('test', 'predict') else 'validation'
        stage = dataclasses.replace(outer, name=name, readback=Readback())
        stage.is_evaluating = stage.has_chosen_weights = True
        stage.items, stage.reads_a_stream = None, False
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._stages.within(stage))
            seed = self._state.evaluation_seed
            stack.enter_context(
                loader_context.evaluating(self._state.seed if seed is None else seed)
            )
            stack.enter_context(eval_mode(self._trainer.model))
            for hook in outer.events.summary_hooks:  # one metric object may serve training too
                if isinstance(hook, SummaryHook):
                    stack.enter_context(hook.metrics_set_aside())
            if not outer.has_chosen_weights:
                for _, weights in outer.events.table['evaluation_weights']:
                    stack.enter_context(weights(self._trainer))
            yield stage

    def _results(self, dataset: Dataset, step: Step, on_all: bool = False) -> Iterator[Results]:
        """Yield the results. Each `next` must be called in a stage of `_evaluating`."""
        trainer, stages, stage = self._trainer, self._stages, self._stages.current
        model, device, timings = trainer.model, trainer.device, trainer.validate_timer.timings
        step = self._state.precision.wrap(step, device)
        compute = stage.ranks.evaluation_step(step)

        def keep_up(example: Example) -> Results:
            with torch.no_grad(), stages.within(dataclasses.replace(stage, collector=None)):
                return compute(model, example, device)

        evaluate = split_in_evaluation(trainer, stage, compute)
        examples = iter(dataset) if type(dataset) is list else _examples_of(dataset, stage)
        examples = stage.ranks.evaluation_examples(
            examples, keep_up, stage.is_interrupted, on_all or stage.collector is not None
        )
        loading_times, total_times = timings['time_per_data_loading'], timings['time_per_iteration']
        index, start = -1, perf_counter()
        for example in examples:
            loading_times.append(perf_counter() - start)
            index += 1  # noqa: SIM113 (`enumerate` would keep the last batch alive)
            (stages.innermost or stage).example_index = index
            with torch.no_grad():
                stage.events.on_evaluation_batch_start(example)
                by_part = evaluate(model, example, device)
            for results in by_part:
                with torch.no_grad():
                    stage.events.on_evaluation_batch_end(*results)
                total_times.append(perf_counter() - start)
                yield results
                del results
                start = perf_counter()
            del example, by_part

    def _lazily(self, results: Iterator[Results], own: Stage) -> Iterator[Results]:
        """Yield from `results`, and leave eval mode in between, while the caller goes on."""
        random: Checkpoint = {}  # how far this evaluation's own random numbers have got
        while True:
            outer = self._stages.innermost
            if outer is not None and outer.is_evaluating:
                result = next(results, None)
            else:
                with self._evaluating(outer or own):
                    _random.set_state(random)
                    result = next(results, None)
                    random = _random.get_state()
            if result is None:
                return
            yield result
            del result

    def validate(self, data: Dataset) -> Generator[Results]:
        stages, timings = self._stages, self._trainer.validate_timer.timings
        start = perf_counter()
        if self._validated_at is not None:
            timings['non_validation_time'].append(start - self._validated_at)
        with contextlib.ExitStack() as stack:
            stage, model = stages.current, self._trainer.model
            if stages.innermost is None:
                if isinstance(data, DataModule):
                    stage = stack.enter_context(stages.set_up('validation', [data]))
                meta_model.materialize(self._trainer)
                meta_model.refuse_if_sharded(model, 'validate outside a run')
                stack.enter_context(recurrent.prepared(model, self._trainer.precision))
            with stages.within(stage):
                dataset = dataset_for('validation', data)
            results = self._results(dataset, self._trainer.validation_step)
            # `measure` stays in eval mode until it has all results.
            yield from results if stage.collector else self._lazily(results, stage)
        self._validated_at = perf_counter()
        timings['validation_time'].append(self._validated_at - start)

    def _with_bar(self, results: Iterator[Results], dataset: Dataset) -> Iterable[Results]:
        run = internals_of(self._trainer).run
        bar = _console.bar(
            results, show=run is None or bool(kinds.of_kind(run.events.hooks, ProgressBarHook)),
            total=length(dataset), leave=False, desc=self._stages.current.name, delay=0.5,
        )  # fmt: skip
        return results if bar.disable else bar

    def _may_read_asynchronously(self, collector: SummaryHook, stage: Stage) -> bool:
        """Whoever gets to see the reviews is promised floats, unless it accepts tensors."""
        trainer = self._trainer
        steps = (trainer.validate, trainer.validation_step)
        return (
            devices.reads_asynchronously(torch.device(trainer.device or 'cpu'))
            and all(getattr(x, '__module__', '').startswith('padertrainer.') for x in steps)
            and kinds.accepts_tensors(collector)
            and not stage.events.needing_floats('on_evaluation_batch_end')
        )

    def measure(
        self,
        collector: SummaryHook,
        dataset: Dataset,
        name: str | None,
        write: Callable[[], None],
        is_stream: bool = False,
        leave: Leave | None = None,
    ) -> dict[str, float]:
        """Collect the reviews of `dataset`, `write` their summary and return its scalars.

        Raises Interrupted, on all ranks, if `leave` is due on one.
        """
        trainer = self._trainer
        with (
            self._evaluating(self._stages.current) as stage,
            _snapshot_of_the_first(trainer.model),
            metric_objects.emptied(trainer.model),
        ):
            collector.reset_summary()
            stage.collector, stage.is_interrupted = collector, leave.is_due if leave else bool
            stage.reads_a_stream, seed = is_stream, self._state.evaluation_seed
            # A score must not follow the script's seed. `test_run` looks for what is random in it.
            if seed is not None and not internals_of(trainer).is_trial:
                _random.set_state(_random.seeded_state(seed))
            stage.events.on_evaluation_start(name)
            if self._may_read_asynchronously(collector, stage):
                stage.readback = AsyncReadback()
            self._collect(collector, dataset, stage, leave)
            is_left, left_out = _ranks.sums(stage.is_interrupted(), stage.left_out)
            if is_left:
                trainer.validate_timer.clear()
                collector.reset_summary()
                raise Interrupted
            if left_out:
                _console.say(f'The {stage.name} has left out {left_out:.0f} items.')
            stage.readback.drain()
            stage.readback = Readback()
            with torch.no_grad():
                collector.finalize_summary(trainer)
            metrics = {key: float(value) for key, value in collector.summary['scalars'].items()}
            if self._is_in_a_run:  # `modify_summary` may round or draw differently on each rank
                metrics = _ranks.from_first(metrics)
            write()
            stage.events.on_evaluation_end(name, dict(metrics))
            reductions.resolve([collector.summary])
            if _ranks.anyone(bool(collector.summary['scalars'])):  # a hook has logged in that event
                logged = take_means(collector.summary, weighted=False)['scalars']
                metrics.update(_ranks.from_first({key: float(x) for key, x in logged.items()}))
                write()
        return metrics

    def _collect(
        self, collector: SummaryHook, dataset: Dataset, stage: Stage, leave: Leave | None
    ) -> None:
        readback, model, add = stage.readback, self._trainer.model, collector.update_summary
        all_results, self.batch_sizes = iter(self._trainer.validate(dataset)), set()
        stage.left_out = 0
        try:
            for results in self._with_bar(all_results, dataset):
                review = stage.weighted(results[-1])
                if ITEMS in review:
                    self.batch_sizes.add(review[ITEMS])
                if model.create_snapshot and not is_skipped(review):
                    model.create_snapshot = False
                readback.put_review(review, add)
                readback.poll()
                if leave and leave.is_due() and not stage.ranks.needs_lockstep:
                    break
        except Exception as error:
            if stage.ranks.needs_lockstep or not (leave and leave.takes(error)):
                raise
        stage.items = None
        if hasattr(all_results, 'close'):
            all_results.close()

    @contextlib.contextmanager
    def _prepared(
        self,
        name: str,
        data: Dataset,
        checkpoint: PathLike | None,
        device: Device,
        in_turn: bool = False,
    ) -> Iterator[tuple[Dataset, bool]]:
        """Open the stage, with the checkpoint's weights. Outside a run, also place the model.

        Yield what `divided` returns.
        """
        trainer, stages = self._trainer, self._stages
        check_iterable('dataset', data)
        paths = []
        if not self._is_in_a_run:
            trainer.storage_dir = _ranks.from_first(trainer.storage_dir)
        if checkpoint is not None:
            hooks = self._state.hooks()
            paths = _ranks.on_first(
                lambda: checkpoint_weights.locate(trainer.checkpoint_dir, checkpoint, hooks)
            )
        with contextlib.ExitStack() as stack:
            if not self._is_in_a_run:
                target = devices.resolve(trainer.device if device is None else device)
                stack.enter_context(_ranks.ending_all_on_error())
                stack.enter_context(workers.kept())
                stack.enter_context(_with_a_writer(trainer))
                target = stack.enter_context(devices.in_use(target))
                self._state.agree_on_seed()
            stage = stack.enter_context(stages.open(name, [data]))
            meta_model.materialize(trainer)
            if paths:
                outside = outside_parameters(trainer.optimizer, trainer.model)
                arguments = (trainer.model, outside, paths, stage.events, self._state.frozen.bases)
                stack.enter_context(checkpoint_weights.weights_of(*arguments))
                stage.has_chosen_weights = True
            if not self._is_in_a_run:
                ranks = place(trainer, target, trains=False)
                stack.enter_context(stages.within(dataclasses.replace(stage, ranks=ranks)))
                stack.enter_context(recurrent.prepared(trainer.model, trainer.precision))
            with set_aside(trainer.validate_timer):
                source = dataset_for(name, data)
                source = output_order.unshuffled(source) if name == 'predict' else source
                yield divided(source, evaluates=True, in_turn=in_turn)
            if not self._is_in_a_run:  # not after an error, as the other ranks may not answer
                ranks.release()

    def evaluate(
        self,
        stage: str,
        data: Dataset,
        collector: SummaryHook,
        checkpoint: PathLike | None,
        name: str | None,
        device: Device,
    ) -> dict[str, float]:
        def announce() -> None:
            prefix = stage if name is None else f'{stage}_{name}'
            self._stages.current.events.on_summary(prefix, collector.summary)
            collector.reset_summary()

        with self._prepared(stage, data, checkpoint, device) as (dataset, is_stream):
            return self.measure(collector, dataset, name, announce, is_stream)

    def predict(
        self,
        data: Dataset,
        function: Callable[[UserModel, Example], Output] | None,
        checkpoint: PathLike | None,
        device: Device,
        keep: bool,
        to: PathLike | None,
    ) -> list[Output] | None:
        def step(model: UserModel, example: Example, device: Device) -> Results:
            example = moved_for(model, example, device)
            return example, function(model, example) if function else model(example), None

        def compute(examples: Dataset, sized: Dataset) -> Iterator[Output]:
            for _, output, _ in self._with_bar(self._results(examples, step, bool(target)), sized):
                yield output
                if target or not keep:  # the timings would grow with each batch
                    for seconds in self._trainer.validate_timer.timings.values():
                        seconds.clear()

        outputs = []
        target = None if to is None else output_file.checked_target(to)
        with (
            self._prepared('predict', data, checkpoint, device, bool(to)) as (dataset, is_stream),
            self._evaluating(self._stages.current) as stage,
        ):
            stage.events.on_evaluation_start(None)
            on_host = torch.device(self._trainer.device or 'cpu').type == 'cpu'
            if target:
                settings = self._trainer.model, function, self._trainer.precision
                output_file.write(target, dataset, is_stream, settings, stage.ranks, compute)
            else:
                stage.reads_a_stream, order = is_stream, output_order.Order(dataset, keep)
                for output in compute(order.batches(), dataset):
                    order.add(output if on_host or not keep else map_nested(host_copy, output))
                outputs = order.outputs()
            stage.events.on_evaluation_end(None, {})
        return None if target else outputs


@contextlib.contextmanager
def _snapshot_of_the_first(model: UserModel) -> Iterator[None]:
    """Set `create_snapshot`, and put it back, as the training may be due for a snapshot too."""
    before, model.create_snapshot = getattr(model, 'create_snapshot', None), True
    try:
        yield
    finally:
        model.create_snapshot = before


@contextlib.contextmanager
def _with_a_writer(trainer: Trainer) -> Iterator[None]:
    """A hook that writes in each validation must not fail in an evaluation, which has no log."""
    before, trainer.writer = trainer.writer, trainer.writer or SilentWriter()
    try:
        yield
    finally:
        trainer.writer = before
