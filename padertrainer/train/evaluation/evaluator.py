"""The one loop over examples that validation, `evaluate`, `test` and `predict` share."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING

import torch

from padertrainer import _console, _random, _ranks, _torch
from padertrainer._nested import map_nested
from padertrainer._types import Checkpoint, Dataset, Device, Example, Output, PathLike, UserModel
from padertrainer.data import loader_context
from padertrainer.data.module import DataModule, check_iterable, dataset_for, length
from padertrainer.summary.accumulate import take_means
from padertrainer.summary.readback import AsyncReadback, Readback
from padertrainer.train.compute import devices
from padertrainer.train.compute.modes import eval_mode
from padertrainer.train.compute.parallel import Results
from padertrainer.train.compute.review import is_skipped
from padertrainer.train.compute.timer import set_aside
from padertrainer.train.engine.scope import Scope, never
from padertrainer.train.evaluation import checkpoint_weights
from padertrainer.train.faults import memory
from padertrainer.train.hooks import Phase
from padertrainer.train.hooks.roles import Collector, Measurer
from padertrainer.train.listeners import roles_of
from padertrainer.train.signals.handlers import Interrupted
from padertrainer.train.trigger import repeating

if TYPE_CHECKING:
    from padertrainer.train.engine.core import Engine

#: Takes the model, an example and the device; returns the example, the output and the review.
_Step = Callable[[UserModel, Example, Device], Results]


class Evaluator:
    """Evaluates without a trace in the training: modes, weights and random state come back."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._trainer = engine, engine.trainer
        self._validated_at: float | None = None

    @contextlib.contextmanager
    def _evaluating(self, outer: Scope) -> Iterator[Scope]:
        """Enter a scope within `outer`, in eval mode and with the weights to evaluate."""
        stage = outer.stage if outer.stage in ('test', 'predict') else 'validation'
        scope = dataclasses.replace(outer, stage=stage, readback=Readback())
        scope.is_evaluating = scope.has_chosen_weights = True
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._engine.within(scope))
            stack.enter_context(loader_context.evaluating(self._engine.seed))
            stack.enter_context(eval_mode(self._trainer.model))
            for weights in (
                () if outer.has_chosen_weights else outer.events.roles.evaluation_weights
            ):
                stack.enter_context(weights(self._trainer))
            yield scope

    def _steps(self, dataset: Dataset, step: _Step, scope: Scope) -> Iterator[Results]:
        """Yield the results. Each `next` must be called in a scope of `_evaluating`."""
        trainer, engine, events = self._trainer, self._engine, scope.events
        step = engine.precision.wrap(step, trainer.device)
        model, device, timings = trainer.model, trainer.device, trainer.validate_timer.timings
        compute = scope.parallel.evaluation(lambda example: step(model, example, device))
        splits = scope.parallel.may_leave_alone and engine.scope.stage != 'predict'
        splits = splits and memory.can_split(model, trainer.accumulation)
        index, start = -1, perf_counter()
        for example, counts in scope.parallel.in_step(dataset, scope.is_cut):
            if not counts:
                with (
                    torch.no_grad(),
                    engine.within(dataclasses.replace(engine.scope, collector=None)),
                ):
                    scope.parallel.pad(compute, example)
                continue
            timings['time_per_data_loading'].append(perf_counter() - start)
            index += 1
            parts, is_announced = [memory.Part(example)], False
            while parts:
                grad_was_enabled = _torch.swap_grad_mode(False)
                try:
                    engine.note_example(index)
                    if not is_announced:
                        is_announced = True
                        events.on_evaluation_batch_start(example)
                    try:
                        result = compute(parts[0].example)
                    except torch.OutOfMemoryError as error:
                        parts[:1] = self._split(error, parts[0], splits)
                        continue
                    del parts[0]
                    events.on_evaluation_batch_end(*result)
                finally:
                    _torch.swap_grad_mode(grad_was_enabled)
                timings['time_per_iteration'].append(perf_counter() - start)
                yield result
                del result
                start = perf_counter()
            del example

    def _split(self, error: Exception, part: memory.Part, splits: bool) -> list[memory.Part]:
        memory.release(error)
        if parts := splits and memory.split(self._trainer.model, part):
            return parts
        remedy = memory.remedy(splits, None)
        if self._engine.scope.stage == 'predict' or not self._engine.scope.parallel.may_leave_alone:
            remedy = "Make it smaller: predict and parallel='fsdp' split none."
        raise memory.explained(error, part.example, remedy) from error

    def _lazily(self, steps: Iterator[Results], own: Scope) -> Iterator[Results]:
        """Yield from `steps` and hold nothing in between, as the caller may do anything there."""
        random: Checkpoint = {}  # where this evaluation's own draws have got to
        while True:
            outer = self._engine.open_scope
            if outer is not None and outer.is_evaluating:
                result = next(steps, None)
            else:
                with self._evaluating(outer or own):
                    _random.set_state(random)
                    result = next(steps, None)
                    random = _random.get_state()
            if result is None:
                return
            yield result
            del result

    def validate(self, data: Dataset) -> Generator[Results]:
        engine, trainer = self._engine, self._trainer
        start = perf_counter()
        if self._validated_at is not None:
            trainer.validate_timer.timings['non_validation_time'].append(start - self._validated_at)
        sets_up = engine.open_scope is None and isinstance(data, DataModule)
        scope, failed = engine.open_stage('validation', [data]) if sets_up else engine.scope, True
        try:
            with engine.within(scope):
                dataset = dataset_for('validation', data)
            steps = self._steps(dataset, trainer.validation_step, scope)
            yield from self._lazily(steps, scope)
            failed = False
        finally:
            if sets_up:
                engine.close_stage(scope, failed)
        self._validated_at = perf_counter()
        trainer.validate_timer.timings['validation_time'].append(self._validated_at - start)

    def _with_bar(self, results: Iterator[Results], dataset: Dataset) -> Iterable[Results]:
        engine = self._engine
        bar = _console.bar(
            results, show=engine.run is None or engine.roles.shows_progress, total=length(dataset),
            leave=False, desc=engine.scope.stage, delay=0.5,
        )  # fmt: skip
        return results if bar.disable else bar

    def measure_for(self, hook: Measurer, name: str | None) -> dict[str, float]:
        """Validate for a hook. In the round, a signal raises Interrupted, and a resume repeats it."""
        run, trainer = self._engine.built_run, self._trainer
        if run is None:
            dataset = dataset_for('validation', hook.iterator)
            return self._measure(hook, dataset, name, lambda: hook.dump_summary(trainer))
        run.settle()
        data = run.held_out(hook)
        may_cut = run.phase is Phase.BOUNDARY and hook in trainer.hooks
        is_cut = (lambda: bool(run.signals.received)) if may_cut else None
        token = repeating.set(False)  # a validation that a resume makes up for is no repetition
        try:
            with data.rewound(after=Interrupted):
                return self._measure(
                    hook, data.dataset, name, lambda: hook.dump_summary(trainer), is_cut
                )
        finally:
            repeating.reset(token)

    def _may_read_late(self, collector: Collector, scope: Scope) -> bool:
        """Whoever gets to see the reviews is promised floats, unless it accepts tensors."""
        trainer = self._trainer
        steps = (trainer.validate, trainer.validation_step)
        return (
            devices.reads_asynchronously(torch.device(trainer.device or 'cpu'))
            and all(getattr(x, '__module__', '').startswith('padertrainer.') for x in steps)
            and bool(roles_of([collector]).accept_tensors)
            and not scope.events.needing_floats('on_evaluation_batch_end')
        )

    def _measure(
        self,
        collector: Collector,
        dataset: Dataset,
        name: str | None,
        write: Callable[[], None],
        is_cut: Callable[[], bool] | None = None,
    ) -> dict[str, float]:
        """Collect the reviews of `dataset`, `write` their summary and return its scalars."""
        trainer, model = self._trainer, self._trainer.model
        collector.reset_summary()

        def leaves_early() -> bool:
            return is_cut is not None and is_cut() and scope.parallel.may_leave_alone

        with self._evaluating(self._engine.scope) as scope, _snapshot_of_the_first(model):
            scope.collector, scope.is_cut = collector, is_cut or never
            scope.events.on_evaluation_start(name)
            if self._may_read_late(collector, scope):
                scope.readback = AsyncReadback()
            reviews = iter(trainer.validate(dataset))
            try:
                for result in self._with_bar(reviews, dataset):
                    if model.create_snapshot and not is_skipped(result[-1]):
                        model.create_snapshot = False
                    scope.readback.put_review(result[-1], collector.update_summary)
                    scope.readback.poll()
                    if leaves_early():
                        break
            except Exception:
                if not leaves_early():
                    raise  # else the signal has ended a worker, and the resume validates again
            if hasattr(reviews, 'close'):
                reviews.close()
            if is_cut and _ranks.anyone(is_cut()):
                trainer.validate_timer.clear()
                raise Interrupted
            scope.readback.drain()
            scope.readback = Readback()
            with torch.no_grad():
                collector.finalize_summary(trainer)
            metrics = {key: float(value) for key, value in collector.summary['scalars'].items()}
            if self._engine.run is not None:  # `modify_summary` may round or draw differently
                metrics = _ranks.from_first(metrics)
            write()
            scope.events.on_evaluation_end(name, dict(metrics))
            if _ranks.anyone(bool(collector.summary['scalars'])):  # logged in that event
                late = take_means(collector.summary, weighted=False)['scalars']
                metrics.update(_ranks.from_first({key: float(x) for key, x in late.items()}))
                write()
        return metrics

    @contextlib.contextmanager
    def _prepared(
        self, stage: str, data: Dataset, checkpoint: PathLike | None, device: Device
    ) -> Iterator[Dataset]:
        engine, trainer = self._engine, self._trainer
        check_iterable('dataset', data)
        paths: list[Path] = []
        if checkpoint is not None:
            roles = engine.roles
            paths = _ranks.on_first(
                lambda: checkpoint_weights.locate(trainer.checkpoint_dir, checkpoint, roles)
            )
        with contextlib.ExitStack() as stack:
            is_placed = engine.run is not None  # called by a hook
            if not is_placed:
                target = devices.resolve(trainer.device if device is None else device)
                stack.enter_context(_ranks.ending_all_on_error())
                target = stack.enter_context(devices.in_use(target))
                engine.agree_on_seed()
            scope = stack.enter_context(engine.stage(stage, [data]))
            if paths:
                bases = engine.frozen.bases
                stack.enter_context(
                    checkpoint_weights.weights_of(trainer.model, paths, scope.events, bases)
                )
                scope.has_chosen_weights = True
            if not is_placed:
                stack.enter_context(engine.placed(target))
            stack.enter_context(set_aside(trainer.validate_timer))
            yield dataset_for(stage, data)

    def evaluate(
        self,
        stage: str,
        data: Dataset,
        collector: Collector,
        checkpoint: PathLike | None,
        name: str | None,
        device: Device,
    ) -> dict[str, float]:
        def announce() -> None:
            prefix = stage if name is None else f'{stage}_{name}'
            self._engine.events().on_summary(prefix, collector.summary)
            collector.reset_summary()

        with self._prepared(stage, data, checkpoint, device) as dataset:
            return self._measure(collector, dataset, name, announce)

    def predict(
        self, data: Dataset, step: _Step, checkpoint: PathLike | None, device: Device, keep: bool
    ) -> list[Output]:
        outputs = []
        with (
            self._prepared('predict', data, checkpoint, device) as dataset,
            self._evaluating(self._engine.scope) as scope,
        ):
            scope.events.on_evaluation_start(None)
            on_host = torch.device(self._trainer.device or 'cpu').type == 'cpu'
            for _, output, _ in self._with_bar(self._steps(dataset, step, scope), dataset):
                if keep:
                    outputs.append(
                        output if on_host else map_nested(checkpoint_weights.host_copy, output)
                    )
            scope.events.on_evaluation_end(None, {})
        return outputs


@contextlib.contextmanager
def _snapshot_of_the_first(model: UserModel) -> Iterator[None]:
    """The training's next example may be due for a snapshot of its own."""
    before, model.create_snapshot = getattr(model, 'create_snapshot', None), True
    try:
        yield
    finally:
        model.create_snapshot = before
