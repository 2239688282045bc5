"""Provenance, the trackers with their real clients, and the profiler."""

import http.server
import json
import os
import random
import signal
import subprocess
import sys
import threading

import pytest
import torch

import padertrainer as pt
from padertrainer import cli
from padertrainer.train import hooks
from padertrainer.train.hooks import tracker_calls, trackers
from padertrainer.train.saving import provenance
from tests import warm
from tests.helpers import (
    ROOT,
    Net,
    assert_equal,
    curves,
    every,
    examples,
    load,
    make,
    on,
    script,
    weights,
)


def test_provenance(tmp_path, monkeypatch, capsys):
    def git(*arguments):
        command = ['git', '-c', 'user.name=test', '-c', 'user.email=test@example.com', *arguments]
        return subprocess.check_output(command, cwd=tmp_path, text=True).strip()

    def train(name, lr):
        provenance._code.cache_clear()
        make(tmp_path / name, optimizer=pt.optimizer.Adam(lr=lr)).train(examples(2))
        provenance._code.cache_clear()
        return load(tmp_path / name)['provenance']

    (script := tmp_path / 'train.py').write_text('')
    monkeypatch.setattr(sys.modules['__main__'], '__file__', str(script), raising=False)
    monkeypatch.setattr(sys, 'orig_argv', ['python', 'train.py', 'a b\x1b'])
    monkeypatch.setenv('TOKEN', 'secret of the environment')
    assert train('none', 0.1)['git'] == {'commit': None, 'changed': None}
    git('init', '-q'), git('add', 'train.py'), git('commit', '-qm', 'Start')
    first = train('a', 0.1)
    script.write_text('pass')
    assert first['git'] == {'commit': git('rev-parse', 'HEAD'), 'changed': False}
    assert train('b', 0.2)['git']['changed'] and first['versions']['torch'] == torch.__version__
    assert b'secret of' not in (tmp_path / 'a/checkpoints/ckpt_latest.pth').read_bytes()
    assert len(os.listdir(tmp_path / 'a')) == 3  # checkpoints, history and one event file
    capsys.readouterr()
    cli.main(['status', str(tmp_path / 'a')])
    shown = capsys.readouterr().out
    assert (
        "train.py 'a b\\x1b'" in shown and 'optimizer.lr' in shown and 'accumulation' not in shown
    )
    cli.main(['status', str(tmp_path / 'a'), str(tmp_path / 'b')])
    shown = capsys.readouterr().out
    assert shown.splitlines()[-1].split() == ['optimizer.lr', '0.1', '0.2']
    assert 'accumulation' not in shown and ', changed' in shown


class Configured(Net):
    def __init__(self, width=5):
        super().__init__(width=width)


def interrupted(folder, build):
    """Train with a rollback from 4 to 2 and a resume at 5. Return the last hook and the weights."""
    asked = []

    def go_back(trainer, summary):
        trainer.log('odd [key]/..', 1)
        if trainer.iteration == 3 and not asked:
            asked.append(trainer.roll_back())

    for stop in (5, 6):
        trainer = make(folder, stop=stop, summary_trigger=every(1), checkpoint_trigger=every(2))
        trainer.register_hook([hook := build(), on(post_optimize=go_back)])
        trainer.train(examples(20), resume='auto')
    return hook, weights(trainer)


@pytest.fixture
def mlflow(monkeypatch):
    monkeypatch.setenv('MLFLOW_DISABLE_TELEMETRY', 'true')
    for name in ('MLFLOW_TRACKING_URI', 'MLFLOW_ALLOW_FILE_STORE', 'MLFLOW_RUN_ID'):
        monkeypatch.delenv(name, raising=False)
    return pytest.importorskip('mlflow')


@pytest.mark.filterwarnings('ignore::FutureWarning')
def test_mlflow(tmp_path, mlflow, monkeypatch):
    uri = (tmp_path / 'store').as_uri()
    hook, result = interrupted(tmp_path / 'a', lambda: hooks.MLflowHook('trial', uri))
    assert_equal(result, interrupted(tmp_path / 'b', on)[1])
    monkeypatch.setenv('MLFLOW_ALLOW_FILE_STORE', 'true')
    client = mlflow.MlflowClient(uri)
    (run,) = client.search_runs([client.get_experiment_by_name('trial').experiment_id])
    assert run.info.status == 'FINISHED' and run.data.params['optimizer.lr'] == '0.01'
    assert '6' in run.data.tags['the stop trigger'] and run.data.metrics['rollbacks'] == 1
    history = sorted(
        client.get_metric_history(hook.run_id, 'training/loss'), key=lambda x: x.timestamp
    )
    expected = dict(curves(tmp_path / 'a')['training/loss'])
    assert {x.step: x.value for x in history} == pytest.approx(expected)


@pytest.mark.filterwarnings('ignore::FutureWarning')
def test_mlflow_logs_locally_by_default(tmp_path, mlflow, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer = make(tmp_path / 'a', stop=2, summary_trigger=every(1))
    trainer.register_hook(hook := hooks.MLflowHook())
    trainer.train(examples(2))
    assert 'MLFLOW_ALLOW_FILE_STORE' not in os.environ
    monkeypatch.setenv('MLFLOW_ALLOW_FILE_STORE', 'true')  # for reading, as the manual says
    history = mlflow.MlflowClient().get_metric_history(hook.run_id, 'training/loss')
    assert [metric.step for metric in history] == [1, 2]


@pytest.mark.filterwarnings('ignore::FutureWarning')
def test_a_failing_service_warns_once_and_gets_all_later(tmp_path, mlflow):
    (store := tmp_path / 'blocked/store').parent.write_text('a file where a folder must be')
    hook = hooks.MLflowHook('trial', store.as_uri())
    trainer = make(tmp_path / 'a', summary_trigger=every(1))
    trainer.register_hook([hook, on(on_train_end=lambda t: store.parent.unlink())])
    with pytest.warns(UserWarning, match='MLflowHook has failed') as said:
        trainer.train(examples(9))
    assert sum('has failed' in str(warning.message) for warning in said) == 1
    history = mlflow.MlflowClient(store.as_uri()).get_metric_history(hook.run_id, 'training/loss')
    assert [metric.step for metric in history] == [1, 2, 3, 4]


class Service(http.server.ThreadingHTTPServer):
    """MLflow's REST interface. `fault(metrics)` may return a status and an error code."""

    def __init__(self):
        super().__init__(('127.0.0.1', 0), Request)
        self.fault, self.is_released = lambda metrics: None, threading.Event()
        self.metrics, self.params, self.created, self.faults = [], {}, 0, 0

    def steps(self, key='training/loss'):
        return [int(x.get('step', 0)) for _, x in self.metrics if x['key'] == key]

    def trainer(self, folder, *others, **options):
        trainer = make(folder, summary_trigger=every(1), **options)
        uri = f'http://127.0.0.1:{self.server_port}'
        trainer.register_hook([hooks.MLflowHook(tracking_uri=uri), *others])
        return trainer


class Request(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        service = self.server
        body = json.loads(self.rfile.read(int(self.headers.get('Content-Length', 0))) or '{}')
        if fault := service.fault(body.get('metrics', [])):
            service.faults += 1
            status, answer = fault[0], {'error_code': fault[1], 'message': 'no'}
        else:
            service.created += self.path.endswith('runs/create')
            service.metrics += [(body['run_id'], x) for x in body.get('metrics', [])]
            service.params.update({x['key']: x['value'] for x in body.get('params', [])})
            run = {'info': {'run_id': f'run{service.created}'}}
            status, answer = 200, {'experiment': {'experiment_id': '1'}, 'run': run}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_POST, log_message = do_GET, lambda *_: None


@pytest.fixture
def service(mlflow, monkeypatch):
    monkeypatch.setenv('NO_PROXY', '127.0.0.1')
    monkeypatch.setattr(trackers, '_LAST_PAUSES', (0, 0))
    with Service() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.is_released.set()
        server.shutdown()


DOWN = (503, 'TEMPORARILY_UNAVAILABLE')


@pytest.mark.parametrize('fault', [DOWN, (429, 'REQUEST_LIMIT_EXCEEDED'), (500, 'INTERNAL_ERROR')])
def test_a_busy_service_loses_no_metric(tmp_path, service, fault):
    def is_busy(metrics):
        has_the_last = any(x['key'] == 'training/loss' and int(x['step']) == 4 for x in metrics)
        return has_the_last and service.faults < 2 and fault

    service.fault = is_busy
    with pytest.warns(UserWarning, match='has failed'):
        service.trainer(tmp_path).train(examples(9))
    assert service.steps() == [1, 2, 3, 4] and service.faults == 2
    assert 'MLFLOW_HTTP_REQUEST_MAX_RETRIES' not in os.environ


def test_only_a_refused_name_is_dropped(tmp_path, service):
    refusal = (400, 'INVALID_PARAMETER_VALUE')
    service.fault = lambda metrics: any(x['key'] == 'training/odd' for x in metrics) and refusal
    with pytest.warns(UserWarning, match='MLflow refuses training/odd'):
        service.trainer(tmp_path, on(post_optimize=lambda t, _: t.log('odd', 1))).train(examples(9))
    assert service.steps() == [1, 2, 3, 4] and service.faults == 2


def test_the_next_job_sends_what_is_left_up_to_its_checkpoint(tmp_path, service):
    def crash(trainer, _):
        if trainer.iteration == 5:
            raise MemoryError

    service.fault = lambda metrics: any(int(x['step']) > 2 for x in metrics) and DOWN
    first = service.trainer(tmp_path, on(post_optimize=crash), stop=7, checkpoint_trigger=every(4))
    with pytest.warns(UserWarning, match='has failed|could not send'), pytest.raises(MemoryError):
        first.train(examples(9))
    assert service.steps() == [1, 2]
    with open(tmp_path / 'history/mlflow.jsonl', 'a') as file:
        file.write('["point", 9')
    service.fault = lambda metrics: None
    for _ in range(2):
        service.trainer(tmp_path, stop=7, checkpoint_trigger=every(4)).train(
            examples(9), resume=True
        )
    assert service.steps() == [1, 2, 3, 4, 5, 6, 7] and service.created == 1


def hang_and_signal(service, number, then=lambda: None):
    def hang(metrics):
        if any(int(x['step']) == 2 for x in metrics) and not service.is_released.is_set():
            os.kill(os.getpid(), number)
            service.is_released.wait()
            then()
            return DOWN

    service.fault = hang


def test_a_signal_ends_a_call_that_hangs(tmp_path, service, monkeypatch):
    monkeypatch.setattr(tracker_calls, 'SECONDS_FOR_CALLS', 0.1)
    hang_and_signal(service, signal.SIGUSR1)
    with pytest.warns(UserWarning, match='has failed'), pytest.raises(pt.TrainingInterrupted):
        service.trainer(tmp_path).train(examples(9))
    assert load(tmp_path)['iteration'] == 3 and service.steps() == [1]
    service.is_released.set()
    service.trainer(tmp_path).train(examples(9), resume=True)
    assert service.steps() == [1, 2, 3, 4]


def test_a_call_that_was_left_ends_before_the_next_update():
    signals, may_end, ended = [1], threading.Event(), []
    calls = tracker_calls.Calls(lambda: bool(signals), 0.01, {})
    with pytest.raises(TimeoutError):
        calls.make(lambda: (may_end.wait(), ended.append(random.random())))
    signals.clear()
    state = random.getstate()
    threading.Timer(0.3, may_end.set).start()
    assert calls.settle() and ended and random.getstate() == state


def test_a_new_start_keeps_the_run_only_if_the_folder_holds_its_start(tmp_path, service):
    def crash(trainer, _):
        raise MemoryError

    with pytest.raises(MemoryError):
        service.trainer(tmp_path, on(post_optimize=crash)).train(examples(9))
    service.trainer(tmp_path).train(examples(9))
    assert service.created == 1
    (tmp_path / 'checkpoints').rename(tmp_path / 'old')
    service.trainer(tmp_path).train(examples(9))
    assert service.created == 2 and service.steps() == [1, 2, 3, 4] * 2


def test_mlflow_takes_the_given_run_and_the_hparams(tmp_path, service, monkeypatch):
    monkeypatch.setenv('MLFLOW_RUN_ID', 'given')
    hparams = {'width': 6, 'password': 'sesame', **{f'n{i}': i for i in range(150)}}
    model = Configured.from_config(Configured.get_config())
    service.trainer(tmp_path / 'a', hparams=hparams, model=model).train(examples(9))
    assert {run for run, _ in service.metrics} == {'given'} and service.created == 0
    names = ('hparams.width', 'hparams.password', 'hparams.n149', 'model.width')
    assert [service.params[name] for name in names] == ['6', '***', '149', '5']
    service.trainer(tmp_path / 'b').train(examples(9))
    assert service.created == 1


def wandb_rows(path):
    """Read a log of the offline mode: a header, then records in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, position, record = path.read_bytes(), 7, b''
    while position + 7 <= len(content):
        size, kind = (
            int.from_bytes(content[position + 4 : position + 6], 'little'),
            content[position + 6],
        )
        record += content[position + 7 : position + 7 + size]
        position += 7 + size
        position += -position % 2**15 if -position % 2**15 < 7 else 0
        if kind in (1, 4):  # a whole record, or its last part
            items, record = Record.FromString(record).history.item, b''
            yield {x.key or x.nested_key[0]: json.loads(x.value_json) for x in items}


@pytest.fixture
def wandb(tmp_path, monkeypatch):
    settings = {'MODE': 'offline', 'ERROR_REPORTING': 'false', 'SILENT': 'true', 'CONSOLE': 'off'}
    settings.update(dict.fromkeys(['CACHE_DIR', 'CONFIG_DIR', 'DATA_DIR'], str(tmp_path)))
    for name, value in settings.items():
        monkeypatch.setenv(f'WANDB_{name}', value)
    yield (library := pytest.importorskip('wandb'))
    library.teardown()


def last_log(folder):
    (log,) = folder.glob('wandb/latest-run/*.wandb')
    return log


def test_wandb(tmp_path, wandb):
    hook, result = interrupted(tmp_path / 'a', lambda: hooks.WandbHook(project='trial'))
    wandb.teardown()
    assert_equal(result, interrupted(tmp_path / 'b', on)[1])
    logs = sorted(tmp_path.glob('a/wandb/offline-run-*/*.wandb'))
    assert [log.name for log in logs] == [f'run-{hook.run_id}.wandb'] * 2
    assert b'optimizer.lr' in logs[0].read_bytes()
    rows = [row for row in wandb_rows(last_log(tmp_path / 'a')) if 'training/loss' in row]
    expected = dict(curves(tmp_path / 'a')['training/loss'])
    assert {x['iteration']: x['training/loss'] for x in rows} == pytest.approx(expected)
    assert [row['rollbacks'] for row in rows] == [0, 0, 0, 1, 1, 1, 1]


def test_the_scripts_own_wandb_run_gets_each_point_once(tmp_path, wandb):
    run = wandb.init(dir=tmp_path)
    for stop in (2, 4):
        trainer = make(tmp_path / 'a', stop=stop, summary_trigger=every(1))
        trainer.register_hook(hooks.WandbHook())
        trainer.train(examples(9), resume='auto')
    run.finish(), wandb.teardown()
    assert [x['iteration'] for x in wandb_rows(last_log(tmp_path)) if x] == [1, 2, 3, 4]


@pytest.mark.parametrize(('option', 'is_kept'), [('--title', True), ('--password', False)])
def test_wandb_gets_the_hparams_and_no_secret(tmp_path, wandb, monkeypatch, option, is_kept):
    monkeypatch.setattr(sys, 'argv', ['train.py', option, 'sesame'])
    model = Configured.from_config(Configured.get_config())
    trainer = make(tmp_path, model, hparams={'width': 6, 'api_key': 'sesame'})
    settings = wandb.Settings(x_disable_stats=True)
    trainer.register_hook(hooks.WandbHook(config={'secret': 'sesame'}, settings=settings))
    trainer.train(examples(9))
    wandb.teardown()
    files = [x for x in (tmp_path / 'wandb').rglob('*') if x.is_file()]
    assert any(b'sesame' in file.read_bytes() for file in files) == is_kept
    assert all(x in last_log(tmp_path).read_bytes() for x in (b'hparams.width', b'model.width'))


def test_a_stalled_wandb_does_not_hold_up_the_exit(tmp_path, wandb):
    """Its helper process is suspended, so that it answers no more than in an outage."""
    source = """
        import signal, wandb
        from tests.helpers import *
        from padertrainer.train.hooks import tracker_calls
        tracker_calls.SECONDS_FOR_CALLS = tracker_calls.SECONDS_AT_EXIT = 0.2
        def stall(trainer, _):
            if trainer.iteration == 1:
                pid = wandb.setup()._connection._proc._process.pid
                Path('pid').write_text(str(pid))
                os.kill(pid, signal.SIGSTOP), os.kill(os.getpid(), signal.SIGUSR1)
        trainer = make('run', summary_trigger=every(1))
        trainer.register_hook([hooks.WandbHook(), on(post_optimize=stall)])
        trainer.train(examples(9))
    """
    command = [warm.executable(), script(tmp_path / 'train.py', source)]
    environment = {**os.environ, 'PYTHONPATH': str(ROOT)}
    try:
        assert subprocess.run(command, cwd=tmp_path, env=environment, timeout=200).returncode == 138
    finally:
        os.kill(int((tmp_path / 'pid').read_text()), signal.SIGKILL)
    trainer = make(tmp_path / 'run', summary_trigger=every(1))
    trainer.register_hook(hooks.WandbHook())
    trainer.train(examples(9), resume=True)
    wandb.teardown()
    assert [x['iteration'] for x in wandb_rows(last_log(tmp_path / 'run')) if x] == [1, 2, 3, 4]


def test_the_profiler_labels_the_phases_and_changes_nothing(tmp_path, capsys):
    plain = make(tmp_path / 'a', stop=6)
    plain.train(examples(4))
    trainer = make(tmp_path / 'b', stop=6)
    trainer.register_hook(hooks.ProfilerHook(start=2, updates=3))
    trainer.train(examples(4))
    assert_equal(weights(trainer), weights(plain))
    trace = json.loads((tmp_path / 'b/profile/trace_2_rank_0.json').read_text())
    names = [event['name'] for event in trace['traceEvents']]
    assert [names.count(x) for x in ('hooks', 'forward', 'backward', 'optimizer')] == [3] * 4
    assert 'loading' in names and 'backward' in capsys.readouterr().out


def test_the_provenance_has_the_settings_that_hold(tmp_path):
    for stop, lr in ((2, 0.01), (4, 0.5)):
        make(tmp_path, optimizer=pt.optimizer.Adam(lr=lr), stop=stop).train(
            examples(2), resume='auto'
        )
    assert load(tmp_path)['provenance']['settings']['optimizer.lr'] == 0.5


@pytest.mark.filterwarnings('ignore::FutureWarning')
def test_a_key_that_mlflow_refuses_blocks_no_other(tmp_path, mlflow):
    uri = (tmp_path / 'store').as_uri()
    trainer = make(tmp_path / 'a', summary_trigger=every(1))
    log = on(post_optimize=lambda t, _: [t.log(key, 1) for key in ('acc', 'acc/top5')])
    trainer.register_hook([hook := hooks.MLflowHook('trial', uri), log])
    with pytest.warns(UserWarning, match='MLflow refuses training/acc'):
        trainer.train(examples(9))
    history = mlflow.MlflowClient(uri).get_metric_history(hook.run_id, 'training/loss')
    assert {metric.step for metric in history} == {1, 2, 3, 4}
