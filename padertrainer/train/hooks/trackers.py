"""Logging to Weights & Biases and to MLflow."""

from __future__ import annotations

import importlib
import importlib.util
import os
import re
import sys
import time
import uuid
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from padertrainer import _random, _secrets
from padertrainer._checks import plain
from padertrainer._types import Checkpoint, Example, Untyped, UserValue
from padertrainer.history.record import FOLDER
from padertrainer.train.hooks import tracker_calls
from padertrainer.train.hooks.base import Hook
from padertrainer.train.hooks.services import Phase, services_of
from padertrainer.train.hooks.tracker_points import Point, Points
from padertrainer.train.internals import internals_of

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer

#: The seconds between the tries at the end of a run, when no later summary will cause another.
_LAST_PAUSES = (1, 2, 4, 8)


class _Tracker(Hook):
    """The base class of hooks that log to an experiment tracking service.

    A resume continues the service's run, and sends what earlier jobs could not. Errors of the
    client do not end the training, and random numbers that the client draws do not change it.
    """

    #: The defaults of environment variables during our calls of the client.
    _ENVIRONMENT: ClassVar[dict[str, str]] = {}
    #: These two exist on rank 0, from `on_train_start` on.
    _points: Points
    _calls: tracker_calls.Calls

    def __init__(self, package: str) -> None:
        try:
            with _random.preserved():
                self._library: Untyped = importlib.import_module(package)
        except ImportError as error:
            name = type(self).__name__
            raise ImportError(f'{name} needs {package}: pip install {package}') from error
        #: The id of the service's run, once there is one.
        self.run_id: str | None = None
        self._rollbacks, self._loaded_iteration = 0, -1
        self._is_started = self._is_open = self._has_warned = self._goes_on = False
        self._next_try = 0.0

    def _given_id(self) -> str | None:
        """Return the id that the user has chosen for a new run."""
        raise NotImplementedError

    def _open(self, trainer: Trainer, settings: Checkpoint) -> str:
        """Open the service's run, and return a name for the place that the points go to."""
        raise NotImplementedError

    def _log(self, point: Point) -> None:
        raise NotImplementedError

    def _finish(self, failed: bool) -> None:
        raise NotImplementedError

    def _use_id(self, run_id: str) -> None:
        self.run_id = run_id
        self._points.name_run(run_id)

    def _try(self, action: Callable[[], None]) -> bool:
        start = time.monotonic()
        try:
            self._calls.make(action)
        except Exception as error:
            # Pause for a while after a failure. A request may hang for minutes, and this limits
            # that to a tenth of the run's time.
            self._next_try = start + 10 * (time.monotonic() - start)
            if not self._has_warned:
                self._has_warned = True
                warnings.warn(
                    f'{type(self).__name__} has failed: {_secrets.masked_text(repr(error))}. The '
                    'values are kept, and are sent with a later summary or by the next job.',
                    stacklevel=2,
                )
            return False
        return True

    def _try_for_the_last_time(self, action: Callable[[], None]) -> bool:
        for seconds in _LAST_PAUSES if self._is_open else ():
            if self._try(action):
                return True
            for _ in range(round(10 * seconds)):
                if self._calls.has_signal():
                    return False
                time.sleep(0.1)
        return self._try(action)

    def _send(self, trainer: Trainer) -> None:
        points = self._points
        if not self._is_open:
            points.aim_at(self._open(trainer, self._settings))
            self._is_open = True
        while points.unsent and self._calls.is_awaited:
            self._log(points.unsent[0])
            points.pop()

    def state_dict(self) -> Checkpoint:
        return {'run_id': self.run_id, 'rollbacks': self._rollbacks}

    def load_state_dict(self, state_dict: Checkpoint) -> None:
        if not self._is_started:  # a rollback must not change the id
            self.run_id = state_dict['run_id'] or self.run_id
        self._rollbacks = max(self._rollbacks, state_dict['rollbacks'])

    def set_last(self, iteration: int, epoch: int) -> None:
        self._loaded_iteration = iteration

    def setup(self, trainer: Trainer, stage: str) -> None:
        if stage == 'train':  # start a new run, unless a checkpoint brings an id
            self.reset_hook_state()
            self._is_open, self._loaded_iteration, self._next_try = False, -1, 0.0
            # Without a checkpoint, not even one of the start, the earlier jobs were another run.
            self._goes_on = any(trainer.checkpoint_dir.glob('ckpt_*.pth'))

    def reset_hook_state(self) -> None:
        self.run_id, self._rollbacks = None, 0

    def _start(self, trainer: Trainer) -> None:
        run = internals_of(trainer).run
        assert run is not None
        trackers = [hook for hook in run.events.hooks if isinstance(hook, _Tracker)]
        place = [hook for hook in trackers if hook._library is self._library].index(self)  # noqa: SLF001
        name = f'{self._library.__name__}{f"_{place + 1}" if place else ""}.jsonl'
        kept_up_to = self._loaded_iteration if self._goes_on else None
        self._points = Points(trainer.storage_dir / FOLDER / name, kept_up_to)
        given = self._given_id()
        if run_id := self.run_id or given or self._points.run_id:
            self._use_id(run_id)
        facts = services_of(trainer).provenance
        origin = {f'{kind}.{k}': x for kind in ('git', 'versions') for k, x in facts[kind].items()}
        self._settings = {**facts['settings'], **origin}
        signals, requests = run.signals, run.requests  # the latter has the other ranks' signals
        self._calls = tracker_calls.Calls(
            lambda: bool(signals.received or requests.signal),
            tracker_calls.SECONDS_FOR_CALLS / len(trackers),
            self._ENVIRONMENT,
        )
        self._is_started = True

    def _send_if_due(self, trainer: Trainer) -> None:
        # After a signal, the checkpoint comes first.
        if time.monotonic() >= self._next_try and not self._calls.has_signal():
            self._try(lambda: self._send(trainer))

    def on_train_start(self, trainer: Trainer) -> None:
        if trainer.rank == 0 and not self._is_started:
            self._start(trainer)
            self._send_if_due(trainer)

    def on_train_batch_start(self, trainer: Trainer, example: Example) -> None:
        if self._is_started:
            self._calls.settle()  # no call may run beside an update

    def on_rollback(self, trainer: Trainer, lr_factor: float) -> None:
        self._rollbacks += 1

    def on_summary(self, trainer: Trainer, prefix: str, summary: Mapping[str, UserValue]) -> None:
        if trainer.rank != 0 or services_of(trainer).phase is Phase.IDLE:
            return
        if not self._is_started:  # an earlier hook evaluates in its `on_train_start`
            self._start(trainer)
        values = {f'{prefix}/{key}': float(x) for key, x in summary['scalars'].items()}
        values.update({f'{prefix}_timings/{k}': float(x) for k, x in summary['timings'].items()})
        values.update(epoch=trainer.epoch, rollbacks=self._rollbacks)
        self._points.add(trainer.iteration, values)
        self._send_if_due(trainer)

    def teardown(self, trainer: Trainer, stage: str) -> None:
        if stage == 'train' and self._is_started:
            self._is_started = False
            self._close(trainer)

    def _close(self, trainer: Trainer) -> None:
        failed = services_of(trainer).phase is Phase.FAILED
        is_sent = not self._points.unsent
        is_sent = is_sent or self._try_for_the_last_time(lambda: self._send(trainer))
        if self._is_open:
            finish = self._try_for_the_last_time if is_sent else self._try
            finish(lambda: self._finish(failed))
        if not (is_sent or self._calls.has_signal()):
            warnings.warn(
                f'{type(self).__name__} could not send all summaries. To send them, start the '
                "script again with resume='auto' once the service is back.",
                stacklevel=2,
            )


class WandbHook(_Tracker):
    """Logs the settings and each summary's scalars to Weights & Biases, from rank 0.

    `options`, such as `project`, go to `wandb.init`. If the script has already started a W&B run,
    that run is used. A resume continues the same run. Offline, each job first logs the values of
    the earlier jobs again. Charts use `iteration` as their axis, because W&B's own step cannot go
    back; the scalar `rollbacks` tells the values before a rollback from those after it. If logging
    fails, the hook warns once, and a later summary or the next job sends the values.
    """

    # At the process's exit, wandb would wait for the service to take its own error reports.
    _ENVIRONMENT: ClassVar = {'WANDB_ERROR_REPORTING': 'false'}

    def __init__(self, **options: UserValue) -> None:
        super().__init__('wandb')
        self._options = {key: plain(value) for key, value in options.items()}
        self._run: Untyped = None
        self._is_ours = False

    def _given_id(self) -> str | None:
        return self._options.get('id') or os.environ.get('WANDB_RUN_ID')

    def _init_options(self, folder: Path) -> Checkpoint:
        options = {'name': folder.name, 'dir': str(folder), 'resume': 'allow', **self._options}
        config = options.get('config')
        if isinstance(config := getattr(config, '__dict__', config), dict):
            options['config'] = _secrets.masked(dict(config))
        if _secrets.masked_command(sys.argv) != sys.argv:  # wandb's metadata holds the arguments
            settings, private = options.get('settings') or {}, {'x_disable_meta': True}
            if isinstance(settings, dict):
                options['settings'] = settings | private
            else:
                options['settings'] = settings.model_copy(update=private)
        return {**options, 'id': self.run_id}

    def _open(self, trainer: Trainer, settings: Checkpoint) -> str:
        if self._library.run is None:
            self._use_id(self.run_id or uuid.uuid4().hex[:12])
            self._run = self._library.init(**self._init_options(trainer.storage_dir))
            self._is_ours = True
        elif self._library.run is not self._run:
            self._run, self._is_ours = self._library.run, False
        self._use_id(self._run.id)
        own = self._options.get('config') if self._is_ours else dict(self._run.config)
        given = own if isinstance(own, Mapping) else getattr(own, '__dict__', ())
        settings = {key: value for key, value in settings.items() if key not in given}
        self._run.config.update(settings, allow_val_change=True)
        self._run.define_metric('*', step_metric='iteration')
        # Offline, wandb ignores `resume` and begins an empty log, which must get all points.
        is_local = self._run.offline or self._run.disabled
        return uuid.uuid5(uuid.NAMESPACE_URL, self._run.dir).hex if is_local else self._run.id

    def _log(self, point: Point) -> None:
        self._run.log({**point.values, 'iteration': point.iteration})

    def _finish(self, failed: bool) -> None:
        """`log` only queues a point, so none has surely arrived before the run is finished."""
        is_ours, self._is_ours = self._is_ours, False
        if is_ours:
            self._is_open = False  # wandb finishes a run only once, so do not try again
            self._run.finish(exit_code=int(failed))
            self._points.mark_as_sent()
        elif self._is_open and not self._calls.has_signal():  # the script will wait for its run
            self._points.mark_as_sent()

    def _close(self, trainer: Trainer) -> None:
        points, is_the_scripts = self._points, self._is_open and not self._is_ours

        def tear_down() -> None:
            # This takes the place of wandb's own exit handler, which outwaits any outage.
            self._library.teardown(exit_code=1)
            if is_the_scripts:
                points.mark_as_sent()

        try:
            super()._close(trainer)
        finally:
            if self._calls.has_signal():
                tracker_calls.briefly_at_exit(tear_down)


class MLflowHook(_Tracker):
    """Logs the settings and each summary's scalars to MLflow, from rank 0.

    The run is created in `experiment`, at `tracking_uri`. None means MLflow's default, or the
    folder `mlruns` if that default is a database whose packages are not installed. If the variable
    `MLFLOW_RUN_ID` is set, a new training logs to that run. A resume continues the same run.
    Settings that have changed are then logged as tags, because MLflow's parameters cannot change.
    After a rollback the steps repeat, and the later value at a step wins. If the run ends before it
    has caught up, its highest steps keep the values from before the rollback. If logging fails, the
    hook warns once, and a later summary or the next job sends the values.
    """

    _ENVIRONMENT: ClassVar = {
        'MLFLOW_ALLOW_FILE_STORE': 'true',  # recent versions open a folder only with it
        'MLFLOW_HTTP_REQUEST_MAX_RETRIES': '0',  # they would hold up the training for minutes
        'MLFLOW_DISABLE_TELEMETRY': 'true',  # its thread draws from Python's global generator
    }

    def __init__(
        self,
        experiment: str = 'Default',
        tracking_uri: str | None = None,
        run_name: str | None = None,
    ) -> None:
        super().__init__('mlflow')
        self._experiment, self._uri, self._run_name = experiment, tracking_uri, run_name
        self._client: Untyped = None
        self._refused: set[str] = set()

    def _given_id(self) -> str | None:
        # MLflow removes the variable too, so that the script's next training gets its own run.
        return os.environ.pop('MLFLOW_RUN_ID', None)

    def _connect(self) -> Untyped:
        uri = self._uri and str(self._uri)
        has_database = all(map(importlib.util.find_spec, ('sqlalchemy', 'alembic')))
        if not (uri or has_database or self._library.is_tracking_uri_set()):
            uri = Path('mlruns').resolve().as_uri()
        return self._library.MlflowClient(uri)

    def _open(self, trainer: Trainer, settings: Checkpoint) -> str:
        client = self._client = self._connect()
        if self.run_id is None:
            found = client.get_experiment_by_name(self._experiment)
            where = found.experiment_id if found else client.create_experiment(self._experiment)
            name = self._run_name or trainer.storage_dir.name
            self._use_id(client.create_run(where, run_name=name).info.run_id)
        known, entities = client.get_run(self.run_id).data.params, self._library.entities
        texts = {_key(key): str(value)[:500] for key, value in settings.items()}
        self._log_batch(
            params=[entities.Param(key, x) for key, x in texts.items() if key not in known],
            tags=[entities.RunTag(key, x) for key, x in texts.items() if known.get(key, x) != x],
        )
        client.update_run(self.run_id, status='RUNNING')
        return str(self.run_id)

    def _log_batch(self, **entries: list[Untyped]) -> None:
        self._client.log_batch(self.run_id, **entries, synchronous=True)

    def _send(self, trainer: Trainer) -> None:
        try:
            super()._send(trainer)
        finally:
            self._points.mark_as_sent()

    def _log(self, point: Point) -> None:
        when, metric = round(point.time * 1000), self._library.entities.Metric
        metrics = [metric(_key(key), x, when, point.iteration) for key, x in point.values.items()]
        metrics = [one for one in metrics if one.key not in self._refused]
        try:
            return self._log_batch(metrics=metrics)
        except Exception as error:
            if not _is_refusal(error):
                raise
        # The last name is ours. If it is refused too, the run is at fault, as a deleted one is.
        self._log_batch(metrics=metrics[-1:])
        for one in metrics[:-1]:
            try:
                self._log_batch(metrics=[one])
            except Exception as error:
                if not _is_refusal(error):
                    raise
                self._refused.add(one.key)
                said = _secrets.masked_text(repr(error))
                warnings.warn(f'MLflow refuses {one.key}: {said}. Rename it.', stacklevel=2)

    def _finish(self, failed: bool) -> None:
        self._client.set_terminated(self.run_id, 'FAILED' if failed else 'FINISHED')


def _is_refusal(error: Exception) -> bool:
    """Tell a fault of the request from an outage."""
    # A store in a folder cannot hold both 'acc' and 'acc/top5', and calls that an internal error.
    is_in_the_way = re.search('File exists|(Is|Not) a directory', str(error))
    return bool(is_in_the_way) or getattr(error, 'error_code', '') == 'INVALID_PARAMETER_VALUE'


def _key(text: str) -> str:
    """Return `text` as a key for MLflow, which refuses most symbols and parts such as '..'."""
    parts = re.sub(r'[^\w./ -]', '_', text)[:250].split('/')
    return '/'.join(part if part.strip('.') else '_' for part in parts)
