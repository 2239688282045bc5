"""Loading the batches of one recorded update."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from padertrainer import _random
from padertrainer._tensors import host_copy
from padertrainer._types import Dataset, Example
from padertrainer.checkpoint import encoding
from padertrainer.checkpoint.weights import get_weights
from padertrainer.data import loader_context
from padertrainer.data.loader import Loader
from padertrainer.data.module import DataModule, check_iterable
from padertrainer.history.record import Record
from padertrainer.train.history import revisiting
from padertrainer.train.inputs.planning import train_dataset_of
from padertrainer.train.internals import internals_of
from padertrainer.train.saving.trainable import set_trainable, trainable

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer


def examples_at(
    trainer: Trainer, data: Dataset, iteration: int, abandoned: int, device: torch.device
) -> list[Example]:
    check_iterable('train_dataset', data)
    record = Record(trainer.storage_dir)
    row = record.find(iteration, abandoned)
    events = record.events_before(row, 'data')
    facts = events[-1]['loader'] if events else None
    is_rebuilt = isinstance(data, DataModule) and data.reload_every_n_epochs
    if facts and facts['is_pure'] and not is_rebuilt:
        with train_dataset_of(trainer, data) as source:
            batches = _from_loader(revisiting.as_in_the_run(source, record, row), record, row)
        if batches is not None:
            return batches
    with _state_preserved(trainer):
        return [
            x['example'] for x in revisiting.revisit(trainer, data, iteration, abandoned, device)
        ]


def _from_loader(loader: Dataset, record: Record, number: int) -> list[Example] | None:
    """Return None if the record cannot tell, since a rank has skipped a batch without items."""
    row, facts = record.rows[number], record.events_before(number, 'data')[-1]['loader']
    if not isinstance(loader, Loader) or loader.checksum() != facts['checksum']:
        raise ValueError(
            f'train_dataset, a {type(loader).__name__}, is not the Loader that the run had at '
            f'iteration {row["iteration"]}. Build it with the same items and arguments.'
        )
    first, count = int(row['position']), int(row['batches']) * int(row['ranks'])
    loader.workers = 0  # of this copy; starting workers would take longer than the loading
    with loader_context.entered(loader_context.LoaderContext(record.seed)):
        loader.set_epoch(int(row['data_epoch']))
        plan = loader.plan([(start, tuple(sizes)) for start, sizes in facts['sizes']])
        loaded = loader.load(range(first, len(plan)), plan)
        batches = list(itertools.islice(loaded, count))
    if row['ranks'] > 1 and (loaded.empty_batches or _has_skipped(record, number)):
        return None
    return batches


def _has_skipped(record: Record, number: int) -> bool:
    epoch = record.rows[number]['data_epoch']
    return any(x['data_epoch'] == epoch for x in record.events if x['kind'] == 'empty batch')


@contextlib.contextmanager
def _state_preserved(trainer: Trainer) -> Iterator[None]:
    state, own = encoding.encode(trainer.state_dict(), host_copy), internals_of(trainer).state
    kept, names = (
        (own.resume_state, own.seed, own.origin, own.is_revisited),
        trainable(trainer.model),
    )
    try:
        with _random.preserved():
            yield
    finally:
        set_trainable(trainer.model, names)
        state = encoding.decode(state)
        for key, value in get_weights(trainer.model).items():
            state['model'].setdefault(key, value)  # a lazy layer had no weights before
        trainer.load_state_dict(state)
        own.resume_state, own.seed, own.origin, own.is_revisited = kept
