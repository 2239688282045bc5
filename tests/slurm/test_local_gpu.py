"""Which GPU a rank takes when the script has started the process group itself."""

from unittest import mock

import pytest
import torch
from torch.testing._internal.distributed.fake_pg import FakeStore

from padertrainer import _ranks
from padertrainer.train.compute import devices


@pytest.mark.parametrize(
    ('variables', 'current', 'local_rank', 'gpu'),
    [
        ({'SLURM_PROCID': '6', 'SLURM_LOCALID': '3'}, 0, 3, 3),
        ({'SLURM_PROCID': '6', 'SLURM_LOCALID': '0'}, 0, 0, 0),
        ({'SLURM_PROCID': '6', 'SLURM_LOCALID': '3'}, 1, 3, 1),
        ({'SLURM_PROCID': '6', 'SLURM_LOCALID': '0', 'LOCAL_RANK': '1'}, 0, 1, 1),
        ({'SLURM_PROCID': '1', 'SLURM_LOCALID': '0'}, 0, 6, 2),  # one task has spawned four ranks
    ],
)
def test_rank_6_of_8_with_four_gpus(monkeypatch, variables, current, local_rank, gpu):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    cuda = {'device_count': lambda: 4, 'current_device': lambda: current}
    torch.distributed.init_process_group('fake', store=FakeStore(), rank=6, world_size=8)
    try:
        with mock.patch.multiple(torch.cuda, **cuda):
            assert (_ranks.local_rank(), devices.resolve('cuda').index) == (local_rank, gpu)
    finally:
        torch.distributed.destroy_process_group()
