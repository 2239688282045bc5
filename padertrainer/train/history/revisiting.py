"""Training again from a checkpoint up to one update, to look at that update's examples."""

from __future__ import annotations

import contextlib
import math
import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from padertrainer import _console, _ranks, _tensors
from padertrainer._nested import map_nested
from padertrainer._types import (
    Batches,
    Checkpoint,
    Dataset,
    Example,
    Output,
    Review,
    UserOptimizer,
    UserValue,
)
from padertrainer.checkpoint import encoding, files
from padertrainer.checkpoint.retention import iteration_of
from padertrainer.checkpoint.store import Store
from padertrainer.data.loader import Loader
from padertrainer.data.module import check_iterable
from padertrainer.data.position.digest import digest
from padertrainer.history.record import Record
from padertrainer.summary.output import SilentWriter
from padertrainer.train import hooks
from padertrainer.train.core.events import Events
from padertrainer.train.core.requests import Rollback, Stop
from padertrainer.train.core.run import Run
from padertrainer.train.faults.buffers import BufferCopy
from padertrainer.train.history.one_process import AllRanksInOne
from padertrainer.train.history.recorder import before_rollback
from padertrainer.train.listeners import by_uid
from padertrainer.train.optim.optimizer_state import saved_groups
from padertrainer.train.optimizer import unique_parameters
from padertrainer.train.saving.settings import set_trainable
from padertrainer.train.saving.trainer_state import TrainerState
from padertrainer.train.services import internals_of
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
    replay = _Replay(trainer, record, row)
    _console.say(
        f'Revisiting iteration {iteration} takes {len(replay.rows) - 1:,} updates, from '
        f'{replay.path.name}.'
    )
    data, services = as_in_the_run(data, record, row), internals_of(trainer)
    if (settings := services.state.settings) is not None and trainer.iteration >= 0:
        # What hooks have unfrozen in this trainer's last run must not pass for the script's choice.
        set_trainable(trainer.model, settings.state_dict()['built'])
    with tempfile.TemporaryDirectory() as folder, _in_folder(trainer, Path(folder)):
        with _console.silenced():
            services.train(data, [services.state.frozen], False, True, device, replay)
        if _ranks.rank() == 0:
            _compare(replay.rows, Record(folder).rows)
    trainer.iteration = int(iteration)
    by_rank = _ranks.gather(replay.results)
    return [own[index] for index in range(len(replay.results)) for own in by_rank]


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
    """Within the block, the trainer saves and logs nothing, and its hooks see `folder`."""
    own = internals_of(trainer).stages.hooks()
    changes = {
        'storage_dir': folder,
        'hooks': [hook for hook in own if not isinstance(hook, _LEFT_OUT)],
        'writer_cls': lambda _: SilentWriter(),
        'save_checkpoint': lambda *args, **kwargs: None,
        'virtual_minibatch_size': trainer.virtual_minibatch_size,
    }
    before = {name: vars(trainer)[name] for name in changes if name in vars(trainer)}
    vars(trainer).update(changes)
    try:
        yield
    finally:
        del vars(trainer)['save_checkpoint']
        vars(trainer).update(before)
        internals_of(trainer).state.resume_state = None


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


def _copy_of(leaf: UserValue) -> UserValue:
    if isinstance(leaf, torch.Tensor):
        return leaf.clone()
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


class _Replay:
    """Resumes in another folder, repeats the recorded updates, and takes the last one apart."""

    def __init__(self, trainer: Trainer, record: Record, row: int) -> None:
        self._trainer, self._record, self._row = trainer, record, row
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
        self._in_one = AllRanksInOne(ranks[0]) if ranks[0] > trainer.world_size else None
        self._factors: list[Checkpoint] = []
        self._losses: list[tuple[UserValue, UserValue]] = []
        self._norms: list[UserValue] = []
        self.results: list[Checkpoint] = []

    def load(self, run: Run, state: TrainerState, events: Events, device: torch.device) -> None:
        def edit(checkpoint: Checkpoint) -> None:
            if self._earlier is not None:
                earlier = encoding.decode(files.load(self._earlier))
                for name, groups in earlier.pop('groups').items():
                    saved_groups(checkpoint)[name][:] = groups
                checkpoint.update(earlier)
            uids, saved = by_uid(state.hooks()), checkpoint.get('run', {})
            checkpoint['hooks'] = {
                k: x for k, x in checkpoint.get('hooks', {}).items() if k in uids
            }
            known = len(saved.pop('record', {}).get('events', ()))
            later = self._record.events[known:]
            self._factors = [x for x in later if x['kind'] == 'rate' and x['row'] <= self._row]
            if self._in_one is not None:
                self._in_one.take_over(checkpoint, self._trainer, device)

        state.resume_state = state.apply(files.load(self.path), device, edit)

    def plug_in(self, run: Run) -> None:
        self._run, events = run, run.events
        events.table['on_summary'] = []
        events.on_summary, events.on_train_end = lambda *_: None, lambda: None
        # The run made no rollback among these updates, and a NaN is a result like any other.
        run.requests.handle(Rollback, lambda _: None)
        events.roles.rescuers.insert(0, lambda *_: True)
        run.serve = partial(self._serve, run.serve)
        run.pre_step.end = partial(self._end_pre_step, run.pre_step.end)  # type: ignore[method-assign]
        run.update.run = partial(self._update, run.update.run)
        if self._in_one is not None:
            self._in_one.plug_in(run, lambda: self.rows[self._trainer.iteration - self._first])

    def _serve(self, inner: Callable[[], bool]) -> bool:
        if not self._run.requests.signal:  # the script may stop earlier than the run did
            self._run.requests.drop(Stop)
        return inner()

    def _end_pre_step(self, inner: Callable[[], None]) -> None:
        trainer, features = self._trainer, internals_of(self._trainer).features
        assert features is not None
        for event in self._factors:
            if event['iteration'] == trainer.iteration:
                features.rate.multiply(event['factor'])
        if trainer.world_size == 1:
            row = self.rows[trainer.iteration - self._first]
            trainer.virtual_minibatch_size = int(row['batches']) * int(row['ranks'])
        inner()

    # The last update

    def _update(self, inner: Callable[[Batches], None], batches: Batches) -> None:
        if self._trainer.iteration < self._target:
            return inner(batches)
        update, model = self._run.update, self._trainer.model
        is_manual = hasattr(model, 'manual_step')  # its forward pass steps by itself
        weights = [(p, p.detach().clone()) for p in model.parameters() if is_manual]
        buffers = BufferCopy(model)
        update.report = partial(self._report, update.report)
        update.learn = partial(self._learn, update.learn)
        update.step = partial(self._step, update.step) if is_manual else update.drop
        inner(batches)
        buffers.restore()
        for parameter, values in weights:
            parameter.data.copy_(values)
        raise Interrupted

    def _report(
        self,
        inner: Callable[[UserValue, Example, Output, Review], None],
        loss: UserValue,
        example: Example,
        output: Output,
        review: Review,
    ) -> None:
        if loss is not None:
            self._losses.append((torch.as_tensor(loss).item(), float(review.get('weight', 1))))
        inner(loss, example, output, review)

    def _note_norm(self, optimizer: UserOptimizer) -> None:
        services = internals_of(self._trainer)
        parameters = unique_parameters(optimizer)
        if any(map(_tensors.is_sharded, parameters)):  # FSDP has only the mean over the ranks
            return self._norms.append(math.nan)
        norm = _tensors.total_norm(_tensors.gradients(parameters))
        factor = float(services.gradient_weights[0]) * services.state.precision.scale
        self._norms.append(float(norm) / (factor or 1))

    def _step(self, inner: Callable[[UserOptimizer], None], optimizer: UserOptimizer) -> None:
        self._note_norm(optimizer)
        inner(optimizer)

    def _learn(
        self, inner: Callable[[Example, bool], None], example: Example, reduces: bool
    ) -> None:
        self._losses, self._norms = [], []
        is_sharded = any(map(_tensors.is_sharded, self._trainer.model.parameters()))
        before, checksum = map_nested(_copy_of, example), digest(example)
        inner(example, reduces and is_sharded)
        if digest(example) != checksum:  # the model has changed it in place
            example = before
        if not hasattr(self._trainer.model, 'manual_step'):
            self._note_norm(self._trainer.optimizer)
            if not is_sharded:
                self._trainer.model.zero_grad()
        weight = sum(weight for _, weight in self._losses)  # a split example has several losses
        loss = sum(x * own for x, own in self._losses) / weight if weight else math.nan
        self.results.append(
            {'example': example, 'loss': loss, 'grad_norm': math.hypot(*self._norms)}
        )
