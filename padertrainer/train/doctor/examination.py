"""The trial runs of `test_run`, in their order, and the checklist."""

from __future__ import annotations

import contextlib
import copy
import itertools
import math
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch.nn.parameter import is_lazy

from padertrainer import _console, _random, _ranks, _tensors
from padertrainer._checks import listed, suggestion
from padertrainer._types import Dataset, Example, UserHook, UserValue
from padertrainer.base import Model
from padertrainer.data import loader_context
from padertrainer.data.division import divided, refuse_equal_starts
from padertrainer.data.module import DataModule, check_iterable, dataset_for, length
from padertrainer.data.splits import Splits
from padertrainer.data.subsets import replicate
from padertrainer.summary import metrics as metric_objects
from padertrainer.summary.model_info import num_parameters
from padertrainer.train import schedule_checks, units
from padertrainer.train.distributed.meta_model import materialize
from padertrainer.train.doctor import checks, data_checks
from padertrainer.train.doctor.snapshot import Snapshot
from padertrainer.train.doctor.trial import Recorder, Tracer, WithoutLength, peek, stand_in
from padertrainer.train.hooks import LRSchedulerHook, kinds
from padertrainer.train.hooks.release import graph_holders
from padertrainer.train.internals import internals_of
from padertrainer.train.manual_update import update_class
from padertrainer.train.optimizer import by_name, param_groups
from padertrainer.train.trigger import count_limit, parts, total_updates

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer

_MOST_BATCHES_FOR_A_METRIC = 100


class Examination:
    def __init__(
        self,
        trainer: Trainer,
        device: torch.device,
        batches_per_update: int,
        folders: tuple[Path, Path],
        sized: bool,
    ) -> None:
        self.trainer, self.device, self.batches_per_update = trainer, device, batches_per_update
        self.folders = folders
        self._sized = sized
        self.findings: list[tuple[str, str | None, bool]] = []
        self.facts: list[str] = []
        self.epoch_length: int | None = None
        self._any_metric = 'loss'
        self._data_reports: list[data_checks.DataReport] = []
        # Start fp16 at a low loss scale, because two updates are too few for the usual scale to
        # adapt.
        self._scale = 16.0

    def wrap(self, examples: list[Example]) -> Dataset:
        """Return copies, because a model may change its batches in place."""
        return replicate(_copied(examples) if self._sized else WithoutLength(_copied(examples)))

    def judge(self, title: str, finding: str | None, fatal: bool = False) -> None:
        self.findings.append((title, finding, fatal))
        if finding and fatal:
            raise AssertionError(finding)

    def report(self) -> None:
        marks = [('FAIL' if fatal else 'warn') if bad else 'ok' for _, bad, fatal in self.findings]
        lines = [
            f'  [{m:^4}] {title}' for m, (title, _, _) in zip(marks, self.findings, strict=True)
        ]
        _console.say('\n'.join(['test_run:', *lines, *(f'  {fact}' for fact in self.facts)]))
        for _, finding, fatal in self.findings:
            if finding and not fatal and self.trainer.rank == 0:
                warnings.warn(finding, stacklevel=4)

    def _trial(self, folder: int, *own_hooks: UserHook) -> Trainer:
        return stand_in(
            self.trainer, self.folders[folder], self.batches_per_update, list(own_hooks)
        )

    @contextlib.contextmanager
    def _opened(self, name: str, stage: str, data: Dataset) -> Iterator[UserValue]:
        check_iterable(name, data)
        with contextlib.ExitStack() as stack:
            if isinstance(data, DataModule):
                stack.enter_context(internals_of(self._trial(1)).stages.open('train', [data]))
                if (state := copy.deepcopy(data.state_dict())) is not None:
                    stack.callback(data.load_state_dict, state)
            if stage == 'validation':
                stack.enter_context(loader_context.evaluating(0))
            source, is_stream = divided(dataset_for(stage, data), stage == 'validation')
            if is_stream and not isinstance(source, Iterator):
                refuse_equal_starts(next(iter(peek(source, 1)), None), source)
            yield source

    def _load(self, train: Dataset, validation: Dataset) -> tuple[list[Example], list[Example]]:
        count = 2 * self.batches_per_update
        with self._opened('train_iterator', 'train', train) as source:
            self.epoch_length = length(source)
            # Examine first, because a resume meets a source that has not been read yet.
            self._data_reports = [data_checks.examine('train_iterator', source, trains=True)]
            if not isinstance(source, Iterator):
                with loader_context.refusing_twins():
                    peek(source, 1)
            examples = peek(source, count)
        if not examples:
            raise ValueError('train_iterator is empty. Check its paths and filters.')
        held_out = []
        has_review = getattr(type(self.trainer.model), 'review', None) is not Model.review
        if has_review or update_class(self.trainer.model).learns_from_review:
            with self._opened('validation_iterator', 'validation', validation) as source:
                held_out = peek(source, 2)
                if held_out and not isinstance(source, Iterator):
                    report = data_checks.examine('validation_iterator', source, trains=False)
                    self._data_reports.append(report)
            if not any(_ranks.gather(len(held_out))):
                raise ValueError('validation_iterator is empty. Check its paths and filters.')
        return list(itertools.islice(itertools.cycle(examples), count)), held_out

    def examine(
        self, train: Dataset, validation: Dataset, values: checks.Tolerance, loss: checks.Tolerance
    ) -> None:
        trainer = self.trainer
        examples, held_out = self._load(train, validation)
        Splits([train, validation]).check_ranks()
        schedule_checks.check_targets(trainer)
        per_epoch = math.ceil((self.epoch_length or 0) / trainer.virtual_minibatch_size)
        schedule_checks.check(trainer, per_epoch or None)
        validates = any(_ranks.gather(len(held_out)))
        # a forward pass gives lazy layers their shapes
        if any(map(is_lazy, trainer.model.parameters())):
            self._trial(1).predict(replicate(examples[:1]), device=self.device)
        snapshot = Snapshot(
            trainer.model, [x.optimizer for x in by_name(trainer.optimizer).values()]
        )

        def run(folder: int, stop_at: int | None = None, resume: bool = False) -> Recorder:
            snapshot.restore()
            # use the initial rate, as a warm-up may start at 0
            for group in param_groups(trainer.optimizer):
                group['lr'] = group.get('initial_lr', group['lr'])
            recorder = Recorder()
            recorder.stop_at = stop_at
            trial = self._trial(folder, recorder)
            if (precision := internals_of(trial).state.precision).scales:
                precision.load_state_dict({'scale': self._scale, 'good_updates': 0})
            if validates:
                options: dict[str, UserValue] = {
                    'metric': self._any_metric,
                    'max_checkpoints': None,
                    'validate_at_end': False,
                    'trigger': (1, 'epoch'),
                }
                trial.register_validation_hook(self.wrap(held_out), **options)
            data = self.wrap(examples)
            trial.train(data, progress_bar=False, resume=resume, device=self.device)
            return recorder

        try:
            self.judge('modules are registered', checks.hidden_modules(trainer))
            self.judge('parameters have an optimizer', checks.without_optimizer(trainer))
            if validates:
                self._check_validation(held_out, values, loss)
            if leftovers := graph_holders(self._trial(1)):  # an old graph may break backward
                self.judge('the model starts without a graph', checks.kept_graph(leftovers))
            materialize(trainer)
            matrices = (_tensors.local(p) for p in trainer.model.parameters() if p.ndim > 1)
            zero = not all(_ranks.maxima(*(bool(matrix.any()) for matrix in matrices), True))
            whole_run = run(0)
            while whole_run.dropped and trainer.precision == 'fp16' and self._scale > 2**-6:
                self._scale /= 32
                _ranks.on_first(lambda: shutil.rmtree(self.folders[0]))
                whole_run = run(0)
            self.judge('review and modify_summary work', None)
            self.judge(
                'parameters get gradients', checks.without_gradient(trainer, whole_run, zero)
            )
            holders = [path for path in whole_run.graph_holders if path not in leftovers]
            self.judge('graphs are released', checks.kept_graph(holders))
            self.judge('the loss changes', checks.constant_loss(trainer, whole_run), fatal=True)
            if used := _count_units(trainer.hooks):
                lacking = [x for x in used if x.removeprefix(units.PREFIX) not in whole_run.counts]
                finding = units.not_counted(lacking[0], list(whole_run.counts)) if lacking else None
                self.judge('the units are counted', finding, fatal=True)
            if validates:
                self.judge('the metrics exist', self._missing_metric(whole_run.metrics), True)
            self._check_resume(whole_run, run(1, stop_at=1), run(1, resume=True))
            self._note_facts(whole_run.seconds, whole_run.counts)
        finally:
            snapshot.restore()

    def _check_validation(
        self, held_out: list[Example], values: checks.Tolerance, loss: checks.Tolerance
    ) -> None:
        tracers = (Tracer(), Tracer())
        for seed, tracer in enumerate(tracers):
            _random.seed_everything(seed)
            metrics = self._trial(1, tracer).evaluate(self.wrap(held_out), device=self.device)
        self._any_metric = 'loss' if 'loss' in metrics else next(iter(metrics))
        finding = checks.not_deterministic(*tracers, values, loss)
        self.judge('validation is deterministic', finding, fatal=True)

    def _missing_metric(self, metrics: dict[str, float]) -> str | None:
        own = self.trainer.hooks
        validations = kinds.validation_hooks(own)
        wanted = [
            (hook, key)
            for hook in validations
            for key in (hook.metric, getattr(hook, 'early_stopping_metric', None))
        ]
        schedulers = [x for x in own if isinstance(x, LRSchedulerHook) and x.steps_on_scores]
        wanted += [(hook, x.metric) for x in schedulers for hook in validations[:1]]
        for hook, key in wanted:
            if key is None or key in metrics:
                continue
            # Try the hook's own data, which may produce scalars that the two test batches did not.
            with self._opened('validation_iterator', 'validation', hook.iterator) as source:
                examples = peek(source, _MOST_BATCHES_FOR_A_METRIC)
            given = self._trial(1).evaluate(replicate(examples), device=self.device)
            if key not in given:
                return (
                    f'The validation metric {key!r} is not in the review. Add it to '
                    f"review['scalars']. {suggestion(key, given)}"
                )
        return None

    def _check_resume(self, whole: Recorder, stopped: Recorder, resumed: Recorder) -> None:
        in_data = next(filter(None, (x.finding(whole.drawn) for x in self._data_reports)), None)
        repeats = self.device.type == 'cpu' or not checks.changed(
            whole.states[1], stopped.states[1]
        )
        if not (repeats or in_data):
            self.facts.append(
                f'The resume was not compared: on {self.device}, the same update gives different '
                "results each time. Pass device='cpu' to check it."
            )
            return
        in_model = repeats and checks.inexact_resume(whole, stopped, resumed, self.trainer.model)
        finding = in_model or in_data
        if finding or self._data_reports[0].is_checked:
            self.judge('a resume is exact', finding)
        else:
            self.judge('the model resumes exactly', None)
            self.facts.append(
                'Not checked for a resume: train_iterator, which can be read only once. '
                'A pt.data.Loader needs no check.'
            )
        of_metrics = tuple(f'model.{path}.' for path in metric_objects.in_model(self.trainer.model))
        lost = checks.changed(stopped.states[1], resumed.states[1])
        if not finding and (lost := [x for x in lost if not x.startswith(of_metrics)]):
            self.facts.append(
                f'Not in the checkpoint, but without effect so far: {listed(lost, 4)}'
            )
        if not self.trainer.save_frozen:
            self.facts.append(
                'Not checked for a resume: that the script builds the same frozen weights again, '
                'which save_frozen=False leaves out. Load them from a file, or set a seed first.'
            )
        own = [type(hook) for hook in self.trainer.hooks if hook is not self.trainer.model]
        if names := [kind.__name__ for kind in own if not kind.__module__.startswith('pader')]:
            self.facts.append(f'Not run, so not checked: {listed(names, 4)}')

    def _note_facts(self, seconds: float, counts: dict[str, float]) -> None:
        trainer = self.trainer
        size = num_parameters(trainer.model)
        saved = _ranks.on_first(
            lambda: (self.folders[0] / 'checkpoints/ckpt_latest.pth').stat().st_size
        )
        seconds *= trainer.virtual_minibatch_size / self.batches_per_update
        self.facts.append(
            f'{size.total_count:,} parameters ({size.trainable_count:,} trainable), '
            f'{1000 * seconds:.3g} ms per update, {saved / 1e6:.3g} MB per checkpoint'
        )
        per_epoch = math.ceil((self.epoch_length or 0) / trainer.virtual_minibatch_size)
        stops = kinds.stop_triggers(trainer.hooks)
        updates, limit = (
            stops and total_updates(stops[0], per_epoch),
            stops and count_limit(stops[0]),
        )
        amount = ''
        if limit and (per_update := counts[name := limit[1].removeprefix(units.PREFIX)] / 2):
            per_update *= trainer.virtual_minibatch_size / self.batches_per_update
            updates = math.ceil(limit[0] / per_update)
            amount = f'{units.spelled(limit[0])} {name} in about '
        if updates:
            self.facts.append(
                f'The whole run: {amount}{updates:,} updates, about '
                f'{units.duration(updates * seconds)} without loading and validation'
            )


def _count_units(hooks: list[UserHook]) -> list[str]:
    owners = [*hooks, *(part for hook in hooks for part in parts(getattr(hook, 'trigger', None)))]
    return [x.unit for x in owners if units.is_count(getattr(x, 'unit', None))]


def _copied(examples: list[Example]) -> list[Example]:
    try:
        return copy.deepcopy(examples)
    except Exception:  # a batch cannot be copied if it has an open file, for instance
        return examples
