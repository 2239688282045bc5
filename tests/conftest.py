import os
import shutil
import signal
import tempfile

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests import simulated_gpu

pytest_plugins = ['tests.speed']
IS_SIMULATED = simulated_gpu.library is not None
os.environ['OMP_NUM_THREADS'] = os.environ['MKL_NUM_THREADS'] = '1'  # for child processes too
os.environ['MPLBACKEND'] = 'Agg'
# Inductor would take longer to probe the CPU and to precompile headers than to build the kernels.
os.environ.setdefault('TORCHINDUCTOR_VEC_ISA_OK', '0')
os.environ.setdefault('TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS', '0')
torch.set_num_threads(1)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
settings.register_profile(
    'seeded',
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile('seeded')


def pytest_configure():
    """Temporary files stay in memory, unless TMPDIR is set: each checkpoint waits for the disk."""
    memory = '/dev/shm'
    if 'TMPDIR' in os.environ or not os.access(memory, os.W_OK):
        return
    if shutil.disk_usage(memory).free > 4e9 and not os.statvfs(memory).f_flag & os.ST_NOEXEC:
        os.environ['TMPDIR'] = tempfile.tempdir = memory


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    """Keeps the indices of tar shards out of the user's cache."""
    monkeypatch.setenv('XDG_CACHE_HOME', str(tmp_path / 'cache'))
    return tmp_path / 'cache'


@pytest.fixture(autouse=True)
def device_choice(request, monkeypatch):
    """Tests marked `cuda` or `any_device` get the last card, if there is one; others the CPU."""
    needs_a_card = request.node.get_closest_marker('cuda')
    if needs_a_card and not torch.cuda.is_available():
        reason = simulated_gpu.obstacle() or 'make test-simulated turns it on'
        pytest.skip(f'needs a GPU, and there is no simulated one: {reason}')
    if needs_a_card and torch.cuda.device_count() < needs_a_card.kwargs.get('cards', 1):
        pytest.skip('needs two GPUs')
    if needs_a_card and needs_a_card.kwargs.get('simulated', IS_SIMULATED) != IS_SIMULATED:
        pytest.skip('needs a real GPU' if IS_SIMULATED else "needs the simulated GPU's counters")
    if not torch.cuda.is_available():
        return
    if needs_a_card or request.node.get_closest_marker('any_device'):
        torch.cuda.set_device(torch.cuda.device_count() - 1)
    else:
        monkeypatch.setenv('CUDA_VISIBLE_DEVICES', '')
        monkeypatch.delenv('SIMULATED_GPUS', raising=False)
        monkeypatch.setattr(torch.cuda, 'is_available', lambda: False)
        monkeypatch.setattr(torch.cuda, 'device_count', lambda: 0)


@pytest.fixture
def card():
    """The simulated GPU's `waits` and `memory`."""
    from tests.simulated_gpu import runtime

    yield runtime
    runtime.memory.limit = 0
