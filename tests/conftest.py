import os

import pytest
import torch
from hypothesis import HealthCheck, settings

os.environ['OMP_NUM_THREADS'] = os.environ['MKL_NUM_THREADS'] = '1'  # for child processes too
os.environ['MPLBACKEND'] = 'Agg'
torch.set_num_threads(1)
settings.register_profile(
    'seeded',
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile('seeded')


@pytest.fixture(autouse=True)
def device_choice(request, monkeypatch):
    """Tests that are not marked `cuda` run on the CPU, also where there is a GPU."""
    if 'cuda' in request.keywords:
        if not torch.cuda.is_available():
            pytest.skip('needs a GPU')
    elif torch.cuda.is_available():
        monkeypatch.setenv('CUDA_VISIBLE_DEVICES', '')
        monkeypatch.setattr(torch.cuda, 'is_available', lambda: False)
        monkeypatch.setattr(torch.cuda, 'device_count', lambda: 0)
