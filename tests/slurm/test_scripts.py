"""The batch scripts of the manual on a real one-node SLURM. `make test-slurm` turns it on."""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from padertrainer.history import jobs
from tests.helpers import ROOT, assert_equal, load, script
from tests.slurm.test_submitit import submit_script
from tests.test_docs import blocks

pytestmark = [
    pytest.mark.skipif('TEST_SLURM' not in os.environ, reason='make test-slurm runs it'),
    pytest.mark.timeout(900),
]
CLUSTER = Path(__file__).with_name('cluster')
SINGLE, TORCHRUN = [x for x in blocks(ROOT / 'docs/howto/slurm.rst', 'bash') if '#SBATCH' in x]
TRAIN = """
import os, time
from tests.helpers import *

start = int(os.environ.get('SLURM_RESTART_COUNT', 0))

def pace(trainer, example):
    Path(f'started_{start}').touch()
    if Path('stall').exists() and trainer.rank == 0:
        time.sleep(1000)
    time.sleep(0.3 * Path('slow').exists())

trainer = make('run', stop=600, seed=start, checkpoint_trigger=every(1000))
trainer.register_hook([on(on_train_batch_start=pace), hooks.WatchdogHook(8, exit=True)])
trainer.train(pt.data.Loader(examples(30)), resume='auto')
"""


def slurm(*command, **options):
    return subprocess.check_output([CLUSTER, *map(str, command)], text=True, **options).strip()


def until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.5)


@pytest.fixture(scope='module', autouse=True)
def cluster():
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv('SLURM_RUN', folder)
        patch.setenv('PATH', f'{Path(sys.executable).parent}:{os.environ["PATH"]}')
        patch.setenv('PYTHONPATH', str(ROOT))
        patch.setenv('GLOO_SOCKET_IFNAME', 'lo')
        subprocess.run([CLUSTER, 'start'], check=True)
        try:
            until(lambda: slurm('sinfo', '-h', '-o', '%t') == 'idle')
            yield
        finally:
            slurm('scancel', '--partition=all')
            until(lambda: not slurm('squeue', '-h'))
            slurm('stop')


class Job:
    """The script is the manual's. The command line only fits it to this machine and to a test."""

    def __init__(self, folder, text, *options):
        self.folder = folder
        folder.mkdir(exist_ok=True)
        script(folder / 'train.py', TRAIN)
        script(folder / 'job.sh', text)
        options = ['--nodes=1', '--gpus-per-node=0', '--output=log', *options]
        self.id = slurm('sbatch', '--parsable', *options, 'job.sh', cwd=folder)

    def state(self):
        state = re.search(r'JobState=(\w+)', slurm('scontrol', 'show', 'job', self.id))[1]
        if state == 'PENDING':  # a requeued job would wait for two minutes
            subprocess.run([CLUSTER, 'scontrol', 'update', f'job={self.id}', 'starttime=now'])
        return state

    def has_started(self, count):
        return self.state() and (self.folder / f'started_{count}').exists()

    def end(self):
        until(lambda: self.state() in ('COMPLETED', 'FAILED', 'CANCELLED', 'TIMEOUT'))
        return self.state()

    def log(self):
        return (self.folder / 'log').read_text()


@pytest.fixture(params=['single', 'torchrun'])
def text(request, monkeypatch):
    monkeypatch.setenv('GPUS', '2')
    return {'single': SINGLE, 'torchrun': TORCHRUN}[request.param]


def test_through_a_time_limit_a_requeue_and_a_scancel(tmp_path, text):
    whole = Job(tmp_path / 'whole', text)
    assert whole.end() == 'COMPLETED', whole.log()
    (folder := tmp_path / 'cut').mkdir()
    (folder / 'slow').touch()
    job = Job(folder, text)
    until(lambda: job.has_started(0))
    slurm('scontrol', 'update', f'job={job.id}', 'timelimit=3')  # the signal is then soon due
    until(lambda: job.has_started(1))
    at_the_limit = load(folder / 'run')['iteration']
    slurm('scancel', job.id)
    assert job.end() == 'CANCELLED', job.log()
    until(lambda: not slurm('squeue', '-h'))
    assert 0 < at_the_limit < load(folder / 'run')['iteration'] < 600, job.log()
    (folder / 'slow').unlink()
    assert Job(folder, text).end() == 'COMPLETED'
    assert_equal(load(folder / 'run')['model'], load(tmp_path / 'whole/run')['model'])


class Submitted(Job):
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir(exist_ok=True)
        script(folder / 'train.py', TRAIN)
        script(folder / 'submit.py', submit_script() + 'print(job.job_id)')
        self.id = slurm(sys.executable, 'submit.py', cwd=folder)

    def log(self):
        return ''.join(path.read_text() for path in self.folder.glob('logs/*_log.*'))


def test_submitit_through_a_time_limit(tmp_path):
    whole = Submitted(tmp_path / 'whole')
    assert whole.end() == 'COMPLETED', whole.log()
    (folder := tmp_path / 'cut').mkdir()
    (folder / 'slow').touch()
    job = Submitted(folder)
    until(lambda: job.has_started(0))
    slurm('scontrol', 'update', f'job={job.id}', 'timelimit=2')  # the signal is then soon due
    until(lambda: 'Restarts=1' in slurm('scontrol', 'show', 'job', job.id))
    slurm('scontrol', 'update', f'job={job.id}', 'timelimit=60')
    until(lambda: job.has_started(1))
    (folder / 'slow').unlink()
    assert job.end() == 'COMPLETED', job.log()
    first, second = jobs.read(folder / 'run')
    assert (first['state'], second['state']) == ('interrupted', 'finished')
    assert f'Resuming at iteration {first["iteration"]},' in job.log() and first['iteration'] > 0
    assert 'RankFailed' not in job.log()
    assert_equal(load(folder / 'run')['model'], load(tmp_path / 'whole/run')['model'])


def test_a_stall_is_requeued_a_bounded_number_of_times(tmp_path, text, monkeypatch):
    monkeypatch.setenv('TRIES', '2')
    (tmp_path / 'stall').touch()
    job = Job(tmp_path, text)
    until(lambda: job.has_started(1))
    assert job.end() == 'FAILED' and not job.has_started(2)
    assert 'Rank 0 has finished no batch for 8 s' in job.log()


def test_two_tasks_without_torchrun_are_told_the_cause(tmp_path):
    (tmp_path / 'slow').touch()
    job = Job(tmp_path, '#!/bin/bash\nsrun -K -n 2 python train.py', '--ntasks=2')
    job.end()
    assert re.search('in use by another job.*2 tasks without torchrun', job.log())
