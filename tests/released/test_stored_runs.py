"""Runs that released commits have written go on as they did under those commits."""

import pytest
import torch

from tests.helpers import MODES
from tests.released.stored import FOLDER, PAUSE, RUNS, go_on


@pytest.mark.parametrize('name', RUNS)
def test_a_stored_run_resumes(tmp_path, name):
    if RUNS[name].parallel not in MODES:
        pytest.skip('FSDP needs torch 2.13')
    expected = torch.load(FOLDER / name / 'expected.pth')
    result = go_on(RUNS[name], FOLDER / name / 'checkpoints', tmp_path)
    for ours, theirs in zip(result['ranks'], expected['ranks'], strict=True):
        assert ours['examples'][0][0] == PAUSE
        assert ours['examples'] == theirs['examples']
        assert ours['rate'] == pytest.approx(theirs['rate'])
        torch.testing.assert_close(ours['weights'], theirs['weights'], rtol=1e-3, atol=1e-4)
    assert result['files'] == expected['files']
