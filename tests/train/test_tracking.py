"""Provenance, the trackers with their real clients, and the profiler."""

import json
import os
import subprocess
import sys

import pytest
import torch

import padertrainer as pt
from padertrainer import cli
from padertrainer.train import hooks
from padertrainer.train.saving import provenance
from tests.helpers import assert_equal, curves, every, examples, load, make, on, weights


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
    for name in ('MLFLOW_TRACKING_URI', 'MLFLOW_ALLOW_FILE_STORE'):
        monkeypatch.delenv(name, raising=False)
    return pytest.importorskip('mlflow')


@pytest.mark.filterwarnings('ignore::FutureWarning')
def test_mlflow(tmp_path, mlflow):
    uri = (tmp_path / 'store').as_uri()
    hook, result = interrupted(tmp_path / 'a', lambda: hooks.MLflowHook('trial', uri))
    assert_equal(result, interrupted(tmp_path / 'b', on)[1])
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


def test_wandb(tmp_path, monkeypatch):
    settings = {'MODE': 'offline', 'ERROR_REPORTING': 'false', 'SILENT': 'true', 'CONSOLE': 'off'}
    settings.update(dict.fromkeys(['CACHE_DIR', 'CONFIG_DIR', 'DATA_DIR'], str(tmp_path)))
    for name, value in settings.items():
        monkeypatch.setenv(f'WANDB_{name}', value)
    wandb = pytest.importorskip('wandb')
    try:
        hook, result = interrupted(tmp_path / 'a', lambda: hooks.WandbHook(project='trial'))
    finally:
        wandb.teardown()
    assert_equal(result, interrupted(tmp_path / 'b', on)[1])
    logs = sorted(tmp_path.glob('a/wandb/offline-run-*/*.wandb'))
    assert [log.name for log in logs] == [f'run-{hook.run_id}.wandb'] * 2
    assert b'optimizer.lr' in logs[0].read_bytes()
    rows = [row for log in logs for row in wandb_rows(log) if 'training/loss' in row]
    expected = dict(curves(tmp_path / 'a')['training/loss'])
    assert {x['iteration']: x['training/loss'] for x in rows} == pytest.approx(expected)
    assert [row['rollbacks'] for row in rows] == [0, 0, 0, 1, 1, 1, 1]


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
    assert load(tmp_path)['provenance']['settings']['optimizer.lr'] == 0.01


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
