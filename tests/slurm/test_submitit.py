"""The manual's script for submitit, with its local executor."""

import os

import pytest

import padertrainer as pt
from padertrainer.history import jobs
from tests import warm
from tests.helpers import ROOT, assert_equal, examples, load, make, python, script
from tests.ranks.launch import all_succeed
from tests.test_docs import blocks

TRAIN = """
import signal, sys
from tests.helpers import *

def preempt(trainer, _):
    if trainer.iteration == 2:
        os.kill(os.getpid(), signal.SIGUSR2)

trainer = make(sys.argv[1], stop=6)
trainer.register_hook(on(post_optimize=preempt))
trainer.train(pt.data.Loader(examples(30)), resume='auto', device='cpu')
"""


def submit_script():
    """Return the manual's script, for two tasks on one node without GPUs."""
    (source,) = blocks(ROOT / 'docs/howto/slurm.rst', 'python3')
    size = 'nodes=2, tasks_per_node=4, gpus_per_node=4'
    assert size in source
    return source.replace(size, 'nodes=1, tasks_per_node=2')


def test_two_tasks_save_requeue_and_finish(tmp_path):
    def train_in_one_go(rank):
        make(tmp_path / 'whole', stop=6).train(pt.data.Loader(examples(30)), device='cpu')

    pytest.importorskip('submitit')
    script(tmp_path / 'train.py', TRAIN)
    options = f"'logs', cluster='local', local_python={warm.executable()!r}"
    script(tmp_path / 'submit.py', submit_script().replace("'logs'", options) + 'job.results()')
    variables = {'PYTHONPATH': str(ROOT), 'GLOO_SOCKET_IFNAME': 'lo'}
    python('submit.py', 'run', cwd=tmp_path, env={**os.environ, **variables}, fresh=True)
    states = [(job['state'], job['iteration']) for job in jobs.read(tmp_path / 'run')]
    assert states == [('interrupted', 3), ('finished', 6)]
    assert not any('Traceback' in log.read_text() for log in tmp_path.glob('logs/*_log.*'))
    all_succeed(2, train_in_one_go)
    assert_equal(load(tmp_path / 'run')['model'], load(tmp_path / 'whole')['model'])
