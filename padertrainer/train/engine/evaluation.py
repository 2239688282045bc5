"""`evaluate`, `test` and `predict`: choosing the weights, and leaving the trainer as it was."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from padertrainer import _ranks
from padertrainer._nested import map_nested
from padertrainer.checkpoint import encoding, files
from padertrainer.checkpoint.retention import best_link
from padertrainer.checkpoint.store import Store
from padertrainer.checkpoint.weights import get_weights, set_weights
from padertrainer.data.module import check_iterable, dataset_for
from padertrainer.train.compute import devices, parallel
from padertrainer.train.compute.timer import ContextTimerDict
from padertrainer.train.engine import measuring
from padertrainer.train.engine.dispatch import stage as in_stage
from padertrainer.train.hooks import ValidationHook, WeightAveragingHook
from padertrainer.train.hooks.base import is_a


def _locate(trainer: Any, checkpoint: Any) -> Path:
    folder = trainer.checkpoint_dir
    if checkpoint == 'latest':
        return Store(folder).newest()[0]
    if checkpoint == 'best':
        hook = next((hook for hook in trainer.hooks if is_a(hook, 'ValidationHook')), None)
        if hook is None:
            raise ValueError(
                "checkpoint='best' needs a validation hook, which says what is best. "
                'Register one, or give the path of a file.'
            )
        link = best_link(hook.metric, getattr(hook, 'name', None))
        if (folder / link).is_file():
            return folder / link
        target = Store(folder).newest()[1].get('store', {}).get('links', {}).get(link)
        return folder / (target or link)  # the folder was copied without its links
    if (
        not isinstance(checkpoint, (str, os.PathLike))
        or not Path(checkpoint).expanduser().is_file()
    ):
        raise FileNotFoundError(
            f"checkpoint={checkpoint!r} is no file. Give 'best', 'latest' or a checkpoint's path."
        )
    return Path(checkpoint).expanduser()


@contextlib.contextmanager
def _weights_of(trainer: Any, path: Path | None) -> Iterator[None]:
    if path is None:
        yield
        return
    checkpoint = files.load(path)
    averages = any(isinstance(hook, WeightAveragingHook) for hook in trainer.hooks)
    key = 'averaged_model' if averages and 'averaged_model' in checkpoint else 'model'
    weights = encoding.decode(checkpoint[key])
    del checkpoint
    own = map_nested(_copy, get_weights(trainer.model))
    try:
        set_weights(trainer.model, weights)
        with measuring.assigned(trainer, _averages=False):
            yield
    finally:
        set_weights(trainer.model, own)


def _copy(leaf: Any) -> Any:
    if not isinstance(leaf, torch.Tensor):
        return leaf
    return leaf.to('cpu', copy=True) if type(leaf) is torch.Tensor else leaf.clone()


@contextlib.contextmanager
def _prepared(trainer: Any, stage: str, data: Any, checkpoint: Any, device: Any) -> Iterator[Any]:
    check_iterable('dataset', data)
    path = None if checkpoint is None else _ranks.on_first(lambda: _locate(trainer, checkpoint))
    with contextlib.ExitStack() as stack:
        in_place = trainer._run is not None  # called by a hook
        if not in_place:
            device = devices.resolve(trainer.device if device is None else device)
            stack.enter_context(_ranks.ending_all_on_error())
        stack.enter_context(in_stage(trainer, stage, [data]))
        stack.enter_context(_weights_of(trainer, path))
        if not in_place:
            stack.enter_context(parallel.placed(trainer, device, training=False))
        stack.enter_context(measuring.assigned(trainer, validate_timer=ContextTimerDict()))
        yield dataset_for(stage, data)


def evaluate(
    trainer: Any, stage: str, data: Any, checkpoint: Any, name: str | None, device: Any
) -> dict[str, float]:
    with _prepared(trainer, stage, data, checkpoint, device) as dataset:
        collector = ValidationHook(None, dataset)
        prefix = collector.summary_prefix = stage if name is None else f'{stage}_{name}'

        def announce(trainer: Any) -> None:
            trainer._events.on_summary(prefix, collector.summary)
            collector.reset_summary()

        return measuring.measure(trainer, collector, dataset, name, announce)


def predict(trainer: Any, data: Any, checkpoint: Any, device: Any, keep_outputs: bool) -> list[Any]:
    def step(model: Any, example: Any, device: Any) -> tuple[Any, Any, None]:
        example = trainer._example_to_device(model, example, device)
        return example, model(example), None

    outputs = []
    with (
        _prepared(trainer, 'predict', data, checkpoint, device) as dataset,
        measuring.averaged(trainer),
    ):
        trainer._events.on_evaluation_start(None)
        with contextlib.closing(measuring.results(trainer, dataset, step)) as results:
            for _, output, _ in measuring.with_bar(trainer, results, dataset):
                if keep_outputs:
                    outputs.append(
                        output if trainer.device.type == 'cpu' else map_nested(_copy, output)
                    )
        trainer._events.on_evaluation_end(None, {})
    return outputs
