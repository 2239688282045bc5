import os
import re
import subprocess

import pytest
from torch.distributed.launcher import LaunchConfig

from tests import warm
from tests.helpers import MODES, ROOT, assert_equal, load, script
from tests.ranks.launch import free_port

SCRIPT = """
import os, signal, sys
from tests.helpers import *
from tests import sources

folder, mode, fate = sys.argv[1:]
attempt = int(os.environ['TORCHELASTIC_RESTART_COUNT'])

def strike(trainer, *args):
    if (trainer.rank, trainer.iteration, attempt) == (1, 5, 0):
        if fate == 'killed':
            os.kill(os.getpid(), signal.SIGKILL)
        if fate == 'fails':
            raise KeyError('the real cause')

seed = 10 * attempt + int(os.environ['RANK'])
trainer = make(folder, stop=8, seed=seed, parallel=mode, checkpoint_trigger=every(2))
trainer.register_validation_hook(pt.data.shard(examples(3)))
trainer.register_hook(on(post_step=strike))
trainer.train(pt.data.shard(sources.pipeline().map(sources.augment)), resume='auto')
"""


def torchrun(*agents):
    """Start one agent per list of arguments, and return their statuses and their output."""
    environment = {**os.environ, 'PYTHONPATH': str(ROOT), 'GLOO_SOCKET_IFNAME': 'lo'}
    environment['PYTHON_EXEC'] = warm.executable()  # for the ranks
    command = [warm.executable(), '-m', 'torch.distributed.run', '--master-addr=127.0.0.1']
    command += [f'--master-port={free_port()}', '--local-addr=127.0.0.1']
    options = {'stdout': subprocess.PIPE, 'stderr': subprocess.STDOUT, 'text': True}
    processes = [
        subprocess.Popen([*command, *map(str, x)], env=environment, **options) for x in agents
    ]
    try:
        output = ''.join(process.communicate(timeout=200)[0] for process in processes)
    finally:
        for process in processes:
            process.terminate()
    return [process.returncode for process in processes], output


@pytest.mark.parametrize('mode', MODES)
def test_a_restarted_job_ends_as_an_undisturbed_one_on_two_nodes(tmp_path, mode):
    path = script(tmp_path / 'train.py', SCRIPT)
    statuses, output = torchrun(
        *(
            ['--nnodes=2', f'--node-rank={node}', path, tmp_path / 'a', mode, 'fine']
            for node in (0, 1)
        )
    )
    assert statuses == [0, 0], output
    statuses, output = torchrun(
        ['--nproc-per-node=2', '--max-restarts=1', path, tmp_path / 'b', mode, 'killed']
    )
    assert statuses == [0] and 'Resuming at iteration 4' in output, output
    assert_equal(load(tmp_path / 'a')['model'], load(tmp_path / 'b')['model'])


def test_a_failing_rank_ends_the_job_with_its_traceback(tmp_path):
    path = script(tmp_path / 'train.py', SCRIPT)
    statuses, output = torchrun(['--nproc-per-node=2', path, tmp_path / 'a', 'ddp', 'fails'])
    assert statuses == [1] and "KeyError: 'the real cause'" in output


@pytest.mark.cuda(cards=2, simulated=False)
@pytest.mark.parametrize('mode', MODES)
def test_two_gpus(tmp_path, mode):
    path = script(tmp_path / 'train.py', SCRIPT)
    statuses, output = torchrun(
        ['--nproc-per-node=2', '--max-restarts=1', path, tmp_path, mode, 'killed']
    )
    assert statuses == [0] and load(tmp_path)['iteration'] == 8, output


BUSY = """
import os, signal, sys, time
from tests.helpers import *

folder = Path(sys.argv[1])
is_first = not (folder / 'killed').exists()
(folder / f'start_{os.getpid()}').touch()

def strike(trainer, example):
    if is_first and trainer.iteration == 3:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if trainer.rank == 1:
            (folder / 'killed').touch()
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(600)  # as under NCCL, which does not notice a dead peer

trainer = make(folder / 'run', stop=6, checkpoint_trigger=every(2))
trainer.register_hook(on(on_train_batch_start=strike))
trainer.train(pt.data.shard(examples(20)), resume='auto')
"""


def test_agents_that_count_their_restarts_differently_need_one(tmp_path):
    agent = ['--nnodes=2', '--max-restarts=3', '--rdzv-backend=c10d', '--rdzv-id=1']
    agent += [f'--rdzv-endpoint=127.0.0.1:{free_port()}', script(tmp_path / 'a.py', BUSY), tmp_path]
    statuses, output = torchrun(agent, agent)
    assert statuses == [0, 0] and len(list(tmp_path.glob('start_*'))) == 4, output


@pytest.mark.skipif(not hasattr(LaunchConfig, 'shutdown_timeout'), reason='torch has no such limit')
def test_the_slurm_script_gives_the_save_the_time_that_it_reserves(monkeypatch):
    page = (ROOT / 'docs/howto/slurm.rst').read_text()
    reserved, before_torchrun = re.search(r'B:USR1@(\d+)(.*?)torchrun', page, re.DOTALL).groups()
    for name, value in re.findall(r'export (\w+)=(\S+)', before_torchrun):
        monkeypatch.setenv(name, value)
    assert 0.8 * int(reserved) < LaunchConfig(1, 1, 1).shutdown_timeout < int(reserved)
