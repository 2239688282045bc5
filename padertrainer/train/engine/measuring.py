"""The one loop over examples that validation, `evaluate`, `test` and `predict` share."""

import contextlib
from collections.abc import Callable, Generator, Iterator
from time import perf_counter
from typing import Any

import torch

from padertrainer import _console, _random, _ranks
from padertrainer.data.module import length
from padertrainer.summary.accumulate import take_means
from padertrainer.train.engine.signals import CutShort


@contextlib.contextmanager
def assigned(owner: Any, **values: Any) -> Iterator[None]:
    """Set attributes for the time of the block."""
    before = {name: getattr(owner, name, None) for name in values}
    for name, value in values.items():
        setattr(owner, name, value)
    try:
        yield
    finally:
        for name, value in before.items():
            setattr(owner, name, value)


@contextlib.contextmanager
def eval_mode(model: torch.nn.Module) -> Iterator[None]:
    """Afterwards each module has its own mode back, and the random generators their state."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        with _random.preserved():
            model.eval()
            yield
    finally:
        for module, training in modes:  # parents first; `train` may do more than set the flag
            if module.training != training:
                module.train(training)


def results(trainer: Any, dataset: Any, step: Callable[..., Any]) -> Generator[Any]:
    """Yield `step(model, example, device)` for each example, computed in eval mode."""
    events, timer, parallel = trainer._events, trainer.validate_timer, trainer._parallel
    step = parallel.evaluation(trainer._precision.wrap(step, trainer.device))
    stage = trainer.stage if trainer.stage in ('test', 'predict') else 'validation'
    with eval_mode(trainer.model), averaged(trainer), assigned(trainer, example_index=0):
        start = perf_counter()
        for index, (example, counts) in enumerate(parallel.in_step(dataset)):
            timer.timings['time_per_data_loading'].append(perf_counter() - start)
            # Never across the yield, where the caller may leave.
            with torch.no_grad(), assigned(trainer, stage=stage):
                if counts:
                    trainer.example_index = index
                    events.on_evaluation_batch_start(example)
                result = step(example)
                if counts:
                    events.on_evaluation_batch_end(*result)
            timer.timings['time_per_iteration'].append(perf_counter() - start)
            if counts:
                yield result
            del example, result
            start = perf_counter()


@contextlib.contextmanager
def averaged(trainer: Any) -> Iterator[None]:
    """Within the block, the model has the weights that a WeightAveragingHook has averaged."""
    with contextlib.ExitStack() as stack:
        for hook in trainer.hooks if vars(trainer).get('_averages') else ():
            if hasattr(hook, '_averaged_weights'):
                stack.enter_context(hook._averaged_weights(trainer))
                stack.enter_context(assigned(trainer, _averages=False))
        yield


def with_bar(trainer: Any, results: Iterator[Any], dataset: Any) -> Any:
    run = vars(trainer).get('_run')
    return _console.bar(
        results, show=run is None or run.shows_progress, total=length(dataset), leave=False,
        desc=getattr(trainer, 'stage', None), delay=0.5,
    )  # fmt: skip


def measure(
    trainer: Any, collector: Any, dataset: Any, name: str | None, write: Callable[[Any], None]
) -> dict[str, float]:
    """Collect the reviews of `dataset` in a SummaryHook, and return the reduced scalars.

    A signal ends a hook's validation with CutShort; the resume repeats it.
    """
    run: Any = vars(trainer).get('_run')
    events = vars(trainer).get('_events')
    stage = 'test' if getattr(trainer, 'stage', None) == 'test' else 'validation'
    model = trainer.model
    collector.reset_summary()
    may_cut = run is not None and collector in trainer.hooks and run.hooks_to_come is not None
    with (
        assigned(trainer, stage=stage, _collector=collector, _may_cut=may_cut),
        assigned(model, create_snapshot=True),
        eval_mode(model),
        averaged(trainer),
    ):
        if events is not None:
            events.on_evaluation_start(name)
        reviews = iter(trainer.validate(dataset))
        for *_, review in with_bar(trainer, reviews, dataset):
            model.create_snapshot = False
            collector.update_summary(review)
            if may_cut and run.signals.received and trainer._parallel.may_leave_alone:
                break
        if hasattr(reviews, 'close'):
            reviews.close()
        if may_cut and _ranks.anyone(bool(run.signals.received)):
            trainer.validate_timer.clear()
            raise CutShort
        with torch.no_grad():
            collector.finalize_summary(trainer)
        metrics = {key: float(value) for key, value in collector.summary['scalars'].items()}
        if run is not None and run.has_peers:  # modify_summary may round or draw differently
            metrics = _ranks.gather(metrics)[0]
        write(trainer)
        if events is not None:
            events.on_evaluation_end(name, dict(metrics))
        logged_since = bool(collector.summary['scalars'])
        if _ranks.anyone(logged_since):
            late = take_means(collector.summary, weighted=False)['scalars']
            metrics.update(_ranks.gather({key: float(value) for key, value in late.items()})[0])
            write(trainer)
    return metrics
