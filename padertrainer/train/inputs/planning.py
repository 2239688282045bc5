"""How many updates a run will have, as far as its stop trigger tells."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from padertrainer import _random, _ranks
from padertrainer._types import Dataset, UserTrigger
from padertrainer.data.division import divided
from padertrainer.data.loader import Loader
from padertrainer.data.module import DataModule, check_iterable, length, prepare_once
from padertrainer.train.hooks import Phase, kinds, services_of
from padertrainer.train.internals import internals_of
from padertrainer.train.trigger import COUNTERS, AllTrigger, AnyTrigger, EndTrigger, Trigger

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer

_REMEDY = "Stop by (n, 'iteration'), or give the scheduler a number of your own."


def planned_updates(trainer: Trainer, data: Dataset) -> int:
    check_iterable('train_dataset', data)
    hooks = internals_of(trainer).stages.hooks()
    stops = [Trigger.new(trigger) for trigger in kinds.stop_triggers(hooks)]
    per_epoch = functools.cache(lambda: _updates_per_epoch(trainer, data))
    limit = update_limit(stops, per_epoch)
    if limit == math.inf:
        raise ValueError(
            f'The number of updates is unknown: stop_trigger={stops and stops[0]!r} sets no '
            f'limit in iterations or epochs. {_REMEDY}'
        )
    return int(limit)


def update_limit(stop_triggers: list[UserTrigger], per_epoch: Callable[[], int]) -> float:
    """Return the iteration by which the run stops, or infinity if no counter limits it."""
    return min((_limit(stop, per_epoch) for stop in stop_triggers), default=math.inf)


def _limit(trigger: UserTrigger, per_epoch: Callable[[], int]) -> float:
    if type(trigger) in (AnyTrigger, AllTrigger) and trigger.triggers:
        combine = min if type(trigger) is AnyTrigger else max
        return combine(_limit(part, per_epoch) for part in trigger.triggers)
    if type(trigger) is EndTrigger and trigger.unit in COUNTERS:
        return trigger.period * (per_epoch() if trigger.unit == 'epoch' else 1)
    return math.inf


def _updates_per_epoch(trainer: Trainer, data: Dataset) -> int:
    count = _length_of_module(trainer, data) if isinstance(data, DataModule) else _length(data)
    if not isinstance(data, Loader):  # an epoch ends when the first rank runs out
        count = -int(_ranks.maxima(-(count or 0))[0])
    if not count:
        raise ValueError(
            'The number of updates is unknown: the run stops by epochs, and train_dataset, '
            f'a {type(data).__name__}, is empty or has no length. {_REMEDY}'
        )
    return math.ceil(count / trainer.virtual_minibatch_size)


def _length(source: Dataset) -> int | None:
    return length(divided(source)[0])


def _length_of_module(trainer: Trainer, module: DataModule) -> int | None:
    if module.reload_every_n_epochs:
        raise ValueError(
            'The number of updates is unknown: the run stops by epochs, and with '
            f'reload_every_n_epochs their lengths may differ. {_REMEDY}'
        )
    with train_dataset_of(trainer, module) as source:
        return _length(source)


@contextlib.contextmanager
def train_dataset_of(trainer: Trainer, data: Dataset) -> Iterator[Dataset]:
    """Yield `data`, or the training data of a data module, which is set up for the block."""
    if not isinstance(data, DataModule):
        yield data
        return
    with _random.preserved():
        prepare_once(data)
        data.setup(trainer, 'train')
        try:
            yield data.train_dataset()
        finally:
            if services_of(trainer).phase is Phase.IDLE:  # during a run, the run calls `teardown`
                data.teardown(trainer, 'train')
