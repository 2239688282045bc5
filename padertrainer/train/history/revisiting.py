"""Training again from a checkpoint up to one update, to look at that update's batches."""

from __future__ import annotations

import contextlib
import math
import re
import tempfile
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from padertrainer import _console, _ranks, _tensors
from padertrainer._nested import map_nested, with_tuples
from padertrainer._types import (
    Batches,
    Checkpoint,
    Dataset,
    Example,
    Output,
    PathLike,
    Review,
    Summary,
    Untyped,
    UserOptimizer,
    UserValue,
)
from padertrainer.checkpoint import encoding, files, migrations
from padertrainer.checkpoint.retention import iteration_of
from padertrainer.checkpoint.store import Store
from padertrainer.data.loader import Loader
from padertrainer.data.module import check_iterable
from padertrainer.data.position.digest import digest
from padertrainer.history.record import Record
from padertrainer.summary.output import SilentWriter
from padertrainer.train import hooks
from padertrainer.train.distributed.ranks import Ranks
from padertrainer.train.faults.buffers import BufferCopy
from padertrainer.train.history.one_process import AllRanksInOne
from padertrainer.train.history.recorder import before_rollback
from padertrainer.train.internals import internals_of
from padertrainer.train.listeners import by_uid
from padertrainer.train.optim.optimizer_state import saved_groups
from padertrainer.train.optimizer import unique_parameters
from padertrainer.train.requests import Rollback, Save, Stop
from padertrainer.train.run import Run
from padertrainer.train.saving.checkpoints import Checkpoints
from padertrainer.train.saving.edits import compare
from padertrainer.train.saving.trainable import set_trainable
from padertrainer.train.signals.handlers import Interrupted

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer

#: These write outside the run's folder, or watch the job. They do not change what it computes.
_LEFT_OUT = (
    hooks.WandbHook, hooks.MLflowHook, hooks.JsonlLoggerHook, hooks.EmissionsTrackerHook,
    hooks.ProfilerHook, hooks.WatchdogHook, hooks.ProgressBarHook,
)  # fmt: skip
_TOLERANCE = 1e-4


def revisit(
    trainer: Trainer, data: Dataset, iteration: int, abandoned: int, device: torch.device
) -> list[Checkpoint]:
    check_iterable('train_dataset', data)
    record = Record(trainer.storage_dir)
    row = record.find(iteration, abandoned)
    replay = _Revisit(trainer, device, record, row)
    _console.say(
        f'Revisiting iteration {iteration} takes {len(replay.rows) - 1:,} updates, from '
        f'{replay.path.name}.'
    )
    if trainer.iteration >= 0:
        # What hooks have unfrozen in this trainer's last run must not pass for the script's choice.
        set_trainable(trainer.model, replay.state.script.trainable.built)
    with tempfile.TemporaryDirectory() as folder, _in_folder(trainer, Path(folder)):
        with _console.silenced():
            replay.train(as_in_the_run(data, record, row), resume=False, replay=True)
        if _ranks.rank() == 0:
            _compare(replay.rows, Record(folder).rows)
    trainer.iteration = int(iteration)
    by_rank = _ranks.gather(replay.inspector.results)
    return [own[index] for index in range(len(by_rank[0])) for own in by_rank]


def as_in_the_run(data: Dataset, record: Record, row: int) -> Dataset:
    """Return a Loader with the sizes that the run had at `row`, and any other data as it is."""
    events = record.events_before(row, 'data')
    if isinstance(data, Loader) and events and (facts := events[-1]['loader']):
        sizes = tuple(facts['sizes'][-1][1])
        if data.checksum_with(sizes) == facts['checksum']:
            return data.with_sizes(sizes)
    return data


@contextlib.contextmanager
def _in_folder(trainer: Trainer, folder: Path) -> Iterator[None]:
    """Within the block, the hooks see `folder`, and those that write elsewhere are off."""
    own = internals_of(trainer).stages.hooks()
    before = trainer.storage_dir, trainer.hooks, trainer.virtual_minibatch_size
    trainer.storage_dir, trainer.hooks = folder, [x for x in own if not isinstance(x, _LEFT_OUT)]
    try:
        yield
    finally:
        trainer.storage_dir, trainer.hooks, trainer.virtual_minibatch_size = before
        internals_of(trainer).state.resume_state = None
        internals_of(trainer).state.is_revisited = True


def _compare(recorded: np.ndarray, now: np.ndarray) -> None:
    then = recorded[: len(now)]
    losses = np.isclose(now['loss'], then['loss'], rtol=_TOLERANCE, atol=1e-8, equal_nan=True)
    rates = np.isclose(now['lr'], then['lr'], rtol=_TOLERANCE, atol=1e-12, equal_nan=True)
    rates[-1:] = True  # the last update makes no step
    if not (is_close := losses & rates).all():
        first = int(is_close.argmin())
        name, label = ('lr', 'learning rate') if losses[first] else ('loss', 'loss')
        warnings.warn(
            f'The revisit does not match the record: the {label} at iteration '
            f'{now["iteration"][first]} is {now[name][first]:.6g}, and was '
            f'{then[name][first]:.6g}. Use the script, the data and the kind of device that the '
            'run had.',
            stacklevel=4,
        )


def _start_for(run: Path, record: Record, row: int) -> tuple[Path, Path | None, int]:
    """Return the nearest checkpoint with no rollback between it and `row`, and its iteration.

    If a later rollback has gone to that checkpoint and saved it anew, the second path is the file
    with what it had before.
    """
    store, target = Store(run / 'checkpoints'), int(record.rows['iteration'][row])
    rollbacks = [(n, x) for n, x in enumerate(record.events) if x['kind'] == 'rollback']
    passed = len(record.events_before(row, 'rollback'))
    iterations = {x for x in map(iteration_of, store.candidates()) if x is not None and x <= target}
    for iteration in sorted(iterations, reverse=True):
        path, earlier = store.folder / f'ckpt_{iteration}.pth', None
        for number, event in reversed(rollbacks[passed:]):
            if event['iteration'] <= iteration:
                earlier = record.folder / before_rollback(number)
        goes_below = any(x['iteration'] < iteration for _, x in rollbacks[passed:])
        if goes_below or not (earlier or path).exists() or not store.is_intact(path.name):
            continue
        events = files.peek(earlier or path).get('run', {}).get('record', {}).get('events', [])
        if sum(event['kind'] == 'rollback' for event in events) == passed:
            return path, earlier, iteration
    first = rollbacks[passed - 1][1]['iteration'] if passed else int(record.rows['iteration'][0])
    raise FileNotFoundError(
        f'Revisiting iteration {target} needs a checkpoint from iteration {first} to {target}, and '
        f'{store.folder} no longer has one. A MilestoneHook keeps checkpoints for this. With a '
        'Loader, examples_at needs none.'
    )


#: The settings that steer no update. The record has the number of batches and ranks of each.
_HARMLESS = re.compile(
    r'the \w+ trigger|hooks|ranks|virtual_minibatch_size|keep_last|save_frozen|sharded_checkpoints'
    r'|compile|parallel|hparams\..*|.*ValidationHook.*'
)


def _changes_updates(setting: str) -> bool:
    return not _HARMLESS.fullmatch(setting)


def _copy_of(leaf: UserValue) -> UserValue:
    if isinstance(leaf, torch.Tensor):
        return leaf.clone()
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


class _NoFiles(Checkpoints):
    """The run made no rollback among the updates to repeat, and nothing is saved."""

    def save(self, path: Path, may_lag: bool) -> None:
        pass

    def request_checked_rollback(self, to: PathLike, lr_factor: float) -> None:
        pass

    def _serve_save(self, request: Save) -> None:
        pass

    def _roll_back(self, rollback: Rollback, through_trainer: bool = True) -> None:
        pass


class _Revisit(Run):
    """Resumes in another folder, repeats the recorded updates, and takes the last one apart."""

    muted_events = ('on_summary', 'on_train_end')

    def __init__(self, trainer: Trainer, device: torch.device, record: Record, row: int) -> None:
        self.inspector = _Inspector()
        super().__init__(trainer, device, [internals_of(trainer).state.frozen, self.inspector])
        self.checkpoints = _NoFiles(self)
        self._record, self._row = record, row
        find = partial(_start_for, trainer.storage_dir, record, row)
        self.path, self._earlier, self._first = _ranks.on_first(find)
        self._target = int(record.rows['iteration'][row])
        # A copy, as a resume of the run may cut the file meanwhile.
        self.rows = record.rows[max(row - (self._target - self._first), 0) : row + 1].copy()
        if self.rows['iteration'].tolist() != list(range(self._first, self._target + 1)):
            raise ValueError(
                f'The record in {record.folder} lacks some of the updates from {self._first} to '
                f'{self._target}, so they cannot be repeated.'
            )
        ranks = sorted(set(self.rows['ranks'].tolist()))
        if ranks != [trainer.world_size] and (trainer.world_size > 1 or len(ranks) > 1):
            raise ValueError(
                f'The updates from {self._first} to {self._target} were made on {ranks} ranks, and '
                f'this job has {trainer.world_size}. Use as many ranks as the run had.'
            )
        self._in_one = AllRanksInOne(trainer, ranks[0]) if ranks[0] > trainer.world_size else None
        self._asked_rates: list[Checkpoint] = []

    def goes_on(self, resumes: bool) -> bool:
        return True

    def _follow_changes(self, checkpoint: Checkpoint, events: list[Checkpoint]) -> None:
        """Give the script the settings that were in force, which an edit may have changed since."""
        script, settings = self.state.script, migrations.settings_in(checkpoint)
        changes = [x for x in events if x['kind'] == 'change']
        for event in (x for x in changes if x['row'] <= self._row):
            names = list(filter(_changes_updates, event['changes']))
            if names and event['iteration'] > self._first:
                raise ValueError(
                    f'The script has changed {", ".join(names)} at iteration {event["iteration"]}, '
                    f'and the nearest checkpoint is from before that, so iteration {self._target} '
                    'cannot be revisited. A MilestoneHook keeps more checkpoints.'
                )
            settings.update({key: with_tuples(new) for key, (_, new) in event['changes'].items()})
        later = {key for x in changes if x['row'] > self._row for key in x['changes']}
        for key, (old, _) in compare(settings, script.settings).items():
            if key in later and _changes_updates(key) and not key.startswith('optimizer'):
                raise ValueError(
                    f'At iteration {self._target} the run had {key}={old!r}, which the script has '
                    'changed since. Revisit with that value.'
                )
        script.settings.update({k: x for k, x in settings.items() if k.startswith('optimizer')})

    def load(self, resumes: bool) -> bool:
        checkpoint = self.state.decode(files.load(self.path), self.device)
        if self._earlier is not None:
            earlier = migrations.migrated_before_rollback(
                encoding.decode(files.load(self._earlier))
            )
            for name, groups in earlier.pop('groups').items():
                saved_groups(checkpoint)[name][:] = groups
            checkpoint.update(earlier)
        uids = by_uid(self.state.hooks())
        checkpoint['hooks'] = {k: x for k, x in checkpoint.get('hooks', {}).items() if k in uids}
        known = len(checkpoint.get('run', {}).pop('record', {}).get('events', ()))
        later = self._record.events[known:]
        self._asked_rates = [x for x in later if x['kind'] == 'rate' and x['row'] <= self._row]
        self._follow_changes(checkpoint, later)
        if self._in_one is not None:
            self._in_one.take_over(checkpoint, self.device)
        self.state.resume_state = self.state.load(checkpoint)
        return True

    def place(self) -> Ranks:
        ranks = super().place()
        return self._in_one or ranks

    def open_writer(self, first_step: int) -> Untyped:
        return SilentWriter()

    def is_rescued(self, iteration: int, what: str) -> bool:
        return True  # a NaN is a result like any other

    def _next_row(self) -> np.void:
        return self.rows[self.trainer.iteration - self._first]

    def agree(self, has_more: bool = True, loads: bool = False) -> bool:
        # The ranks have left out the last batches of an epoch, unless there was one for each.
        if self._in_one is not None and self._next_row()['position'] == 0:
            return False
        return super().agree(has_more, loads)

    def serve_requests(self) -> bool:
        """Only a signal ends a revisit early. The script may stop earlier than the run did."""
        if self.requests.signal:
            return False
        self.requests.drop(Stop)
        self.final_validation.take_back()
        self.checkpoints.serve()
        while self._asked_rates and self._asked_rates[0]['iteration'] <= self.trainer.iteration:
            self.asked_rate.multiply(self._asked_rates.pop(0)['factor'])
        if self.trainer.world_size == 1:
            row = self._next_row()
            self.trainer.virtual_minibatch_size = int(row['batches']) * int(row['ranks'])
        return True

    def make_update(self) -> None:
        batches = self.data.next_batches()
        batches = self._in_one.in_turn(batches) if self._in_one else batches
        if self.trainer.iteration < self._target:
            return self.update.run(batches)
        self._take_apart(batches)
        raise Interrupted

    def _take_apart(self, batches: Batches) -> None:
        model, update = self.trainer.model, self.update
        buffers, self.inspector.is_on = BufferCopy(model), True
        sends = _is_sharded(model)  # FSDP needs its last pass, and DDP would mix the ranks' batches
        update.begin(batches)
        update.try_out((index, example, is_last and sends) for index, example, is_last in batches)
        update.row.end(was_dropped=True)
        update.release()
        model.zero_grad()
        buffers.restore()


def _is_sharded(model: torch.nn.Module) -> bool:
    return any(map(_tensors.is_sharded, model.parameters()))


class _Inspector(hooks.Hook):
    """Once it `is_on`, it notes the loss and the gradient norm that each batch causes by itself."""

    accepts_tensors = True

    def __init__(self) -> None:
        self.is_on = False
        self.results: list[Checkpoint] = []

    @property
    def priority(self) -> int:
        return hooks.Priority.SUMMARY + 1000  # before another hook changes batch or gradients

    def on_train_batch_start(self, trainer: Trainer, example: Example) -> None:
        self._losses: list[tuple[float, float]] = []
        self._norms: list[float] = []
        if self.is_on:
            self._copy, self._checksum = map_nested(_copy_of, example), digest(example)

    def post_step(self, trainer: Trainer, example: Example, output: Output, review: Review) -> None:
        if self.is_on and (loss := review.get('scalars', review).get('loss')) is not None:
            self._losses.append((float(loss), float(review.get('weight', 1))))

    def on_before_optimizer_step(self, trainer: Trainer) -> None:
        if self.is_on:  # a manual step applies its gradients, which are unscaled by now
            self._norms.append(_norm(hooks.services_of(trainer).applied_optimizer))

    def post_optimize(self, trainer: Trainer, summary: Summary) -> None:
        if self.is_on and hooks.services_of(trainer).update_was_dropped:
            self._norms.append(math.nan)

    def on_train_batch_end(self, trainer: Trainer, example: Example) -> None:
        if not self.is_on:
            return
        if _is_sharded(trainer.model):  # FSDP has only the mean over the ranks
            self._norms.append(math.nan)
        elif not self._norms:
            factor = float(hooks.services_of(trainer).gradient_weights[0])
            factor *= internals_of(trainer).state.precision.scale
            self._norms.append(_norm(trainer.optimizer) / (factor or 1))
            trainer.model.zero_grad()
        if digest(example) != self._checksum:  # the model has changed it in place
            example = self._copy
        weight = sum(weight for _, weight in self._losses)  # a split batch has several losses
        loss = sum(x * own for x, own in self._losses) / weight if weight else math.nan
        self.results.append(
            {'example': example, 'loss': loss, 'grad_norm': math.hypot(*self._norms)}
        )


def _norm(optimizer: UserOptimizer) -> float:
    return float(_tensors.total_norm(_tensors.gradients(unique_parameters(optimizer))))
