"""Logging to Weights & Biases and to MLflow."""

from __future__ import annotations

import collections
import importlib
import importlib.util
import os
import re
import time
import uuid
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from padertrainer import _random
from padertrainer._checks import plain
from padertrainer._types import Checkpoint, Untyped, UserValue
from padertrainer.train.hooks.base import Hook
from padertrainer.train.hooks.services import Phase, services_of

if TYPE_CHECKING:
    from padertrainer.train.trainer import Trainer

_MOST_UNSENT = 10_000


class _Tracker(Hook):
    """The base class of hooks that log to an experiment tracking service.

    A resume continues the service's run. Errors of the client do not end the training, and random
    numbers that the client draws do not change it.
    """

    def __init__(self, package: str) -> None:
        try:
            with _random.preserved():
                self._library: Untyped = importlib.import_module(package)
        except ImportError as error:
            name = type(self).__name__
            raise ImportError(f'{name} needs {package}: pip install {package}') from error
        #: The id of the service's run, once there is one.
        self.run_id: str | None = None
        self._rollbacks = 0
        self._is_open = self._has_warned = False
        self._unsent: collections.deque[tuple[int, dict[str, float]]]
        self._unsent = collections.deque(maxlen=_MOST_UNSENT)
        self._next_try = 0.0

    def _open(self, trainer: Trainer, settings: Checkpoint) -> None:
        raise NotImplementedError

    def _log(self, iteration: int, values: dict[str, float]) -> None:
        raise NotImplementedError

    def _finish(self, failed: bool) -> None:
        raise NotImplementedError

    def _try(self, action: Callable[[], None]) -> None:
        start = time.monotonic()
        try:
            with _random.preserved():
                action()
        except Exception as error:
            # Pause for a while after a failure. A client may retry for minutes, and this limits
            # that to a tenth of the run's time.
            self._next_try = start + 10 * (time.monotonic() - start)
            if not self._has_warned:
                self._has_warned = True
                warnings.warn(
                    f'{type(self).__name__} has failed: {error!r}. The run goes on, and it tries '
                    'again with later summaries.',
                    stacklevel=2,
                )

    def _send(self, trainer: Trainer) -> None:
        if not self._is_open:
            facts = services_of(trainer).provenance
            origin = {
                f'{kind}.{k}': x for kind in ('git', 'versions') for k, x in facts[kind].items()
            }
            self._open(trainer, {**facts['settings'], **origin})
            self._is_open = True
        while self._unsent:
            self._log(*self._unsent[0])
            self._unsent.popleft()

    def state_dict(self) -> Checkpoint:
        return {'run_id': self.run_id, 'rollbacks': self._rollbacks}

    def load_state_dict(self, state_dict: Checkpoint) -> None:
        if not self._is_open:  # a rollback must not change the open run's id
            self.run_id = state_dict['run_id'] or self.run_id
        self._rollbacks = max(self._rollbacks, state_dict['rollbacks'])

    def setup(self, trainer: Trainer, stage: str) -> None:
        if stage == 'train':  # start a new run, unless a checkpoint brings an id
            self.reset_hook_state()

    def reset_hook_state(self) -> None:
        self.run_id, self._rollbacks = None, 0

    def on_train_start(self, trainer: Trainer) -> None:
        if trainer.rank == 0:
            self._try(lambda: self._send(trainer))

    def on_rollback(self, trainer: Trainer, lr_factor: float) -> None:
        self._rollbacks += 1

    def on_summary(self, trainer: Trainer, prefix: str, summary: Mapping[str, UserValue]) -> None:
        if trainer.rank != 0 or services_of(trainer).phase is Phase.IDLE:
            return
        values = {f'{prefix}/{key}': float(x) for key, x in summary['scalars'].items()}
        values.update({f'{prefix}_timings/{k}': float(x) for k, x in summary['timings'].items()})
        values.update(epoch=trainer.epoch, rollbacks=self._rollbacks)
        self._unsent.append((trainer.iteration, values))
        if time.monotonic() >= self._next_try:
            self._try(lambda: self._send(trainer))

    def teardown(self, trainer: Trainer, stage: str) -> None:
        if stage == 'train' and self._unsent:
            self._try(lambda: self._send(trainer))
        if stage == 'train' and self._is_open:
            self._is_open = False
            self._try(lambda: self._finish(services_of(trainer).phase is Phase.FAILED))


class WandbHook(_Tracker):
    """Logs the settings and each summary's scalars to Weights & Biases, from rank 0.

    `options`, such as `project`, go to `wandb.init`. If the script has already started a W&B run,
    that run is used. A resume continues the same run. Charts use `iteration` as their axis, because
    W&B's own step cannot go back; the scalar `rollbacks` tells the values before a rollback from
    those after it. If logging fails, the hook warns once and sends the values with a later summary.
    """

    def __init__(self, **options: UserValue) -> None:
        super().__init__('wandb')
        self._options = {key: plain(value) for key, value in options.items()}
        self._run: Untyped = None
        self._is_ours = False

    def _open(self, trainer: Trainer, settings: Checkpoint) -> None:
        self._run = self._library.run
        if self._run is None:
            self.run_id = self.run_id or self._options.get('id') or uuid.uuid4().hex[:12]
            folder = trainer.storage_dir
            options = {'name': folder.name, 'dir': str(folder), 'resume': 'allow', **self._options}
            self._run, self._is_ours = self._library.init(**{**options, 'id': self.run_id}), True
        self.run_id = self._run.id
        own = self._options.get('config') if self._is_ours else dict(self._run.config)
        given = own if isinstance(own, Mapping) else getattr(own, '__dict__', ())
        settings = {key: value for key, value in settings.items() if key not in given}
        self._run.config.update(settings, allow_val_change=True)
        self._run.define_metric('*', step_metric='iteration')

    def _log(self, iteration: int, values: dict[str, float]) -> None:
        self._run.log({**values, 'iteration': iteration})

    def _finish(self, failed: bool) -> None:
        is_ours, self._is_ours = self._is_ours, False
        if is_ours:
            self._run.finish(exit_code=int(failed))


class MLflowHook(_Tracker):
    """Logs the settings and each summary's scalars to MLflow, from rank 0.

    The run is created in `experiment`, at `tracking_uri`. None means MLflow's default, or the
    folder `mlruns` if that default is a database whose packages are not installed. A resume
    continues the same run. Settings that have changed are then logged as tags, because MLflow's
    parameters cannot change. After a rollback the steps repeat, and the later value at a step wins.
    If the run ends before it has caught up, its highest steps keep the values from before the
    rollback. If logging fails, the hook warns once and sends the values with a later summary.
    """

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

    def _connect(self) -> Untyped:
        uri = self._uri and str(self._uri)
        has_database = all(map(importlib.util.find_spec, ('sqlalchemy', 'alembic')))
        if not (uri or has_database or self._library.is_tracking_uri_set()):
            uri = Path('mlruns').resolve().as_uri()
        # Recent versions open a folder only with this variable. A value of the user's stays.
        variable = 'MLFLOW_ALLOW_FILE_STORE'
        was_set = variable in os.environ
        os.environ.setdefault(variable, 'true')
        try:
            return self._library.MlflowClient(uri)
        finally:
            if not was_set:
                del os.environ[variable]

    def _open(self, trainer: Trainer, settings: Checkpoint) -> None:
        client = self._client = self._connect()
        if self.run_id is None:
            found = client.get_experiment_by_name(self._experiment)
            where = found.experiment_id if found else client.create_experiment(self._experiment)
            name = self._run_name or trainer.storage_dir.name
            self.run_id = client.create_run(where, run_name=name).info.run_id
        known, entities = client.get_run(self.run_id).data.params, self._library.entities
        texts = {_key(key): str(value)[:500] for key, value in settings.items()}
        client.log_batch(
            self.run_id,
            params=[entities.Param(key, x) for key, x in texts.items() if key not in known],
            tags=[entities.RunTag(key, x) for key, x in texts.items() if known.get(key, x) != x],
        )
        client.update_run(self.run_id, status='RUNNING')

    def _log(self, iteration: int, values: dict[str, float]) -> None:
        now, metric = round(time.time() * 1000), self._library.entities.Metric
        metrics = [metric(_key(key), value, now, iteration) for key, value in values.items()]
        metrics = [one for one in metrics if one.key not in self._refused]
        try:
            self._client.log_batch(self.run_id, metrics=metrics)
        except Exception:
            # Try a single metric. If that raises too, the service is at fault and not a name.
            self._client.log_batch(self.run_id, metrics=metrics[-1:])
            for one in metrics[:-1]:
                try:
                    self._client.log_batch(self.run_id, metrics=[one])
                except Exception as error:
                    self._refused.add(one.key)
                    warnings.warn(f'MLflow refuses {one.key}: {error!r}. Rename it.', stacklevel=2)

    def _finish(self, failed: bool) -> None:
        self._client.set_terminated(self.run_id, 'FAILED' if failed else 'FINISHED')


def _key(text: str) -> str:
    """Return `text` as a key for MLflow, which refuses most symbols and parts such as '..'."""
    parts = re.sub(r'[^\w./ -]', '_', text)[:250].split('/')
    return '/'.join(part if part.strip('.') else '_' for part in parts)
