"""Runs that released commits have written go on as they did under those commits."""

import pytest
import torch

from padertrainer.history.record import Record
from tests.helpers import MODES
from tests.released.stored import END, FOLDER, PAUSE, RUNS, build, go_on


@pytest.mark.parametrize('name', RUNS)
def test_a_stored_run_resumes(tmp_path, name):
    if RUNS[name].parallel not in MODES:
        pytest.skip('FSDP needs torch 2.13')
    expected = torch.load(FOLDER / name / 'expected.pth')
    result = go_on(name, tmp_path)
    for ours, theirs in zip(result['ranks'], expected['ranks'], strict=True):
        assert ours['examples'][0][0] == PAUSE
        assert ours['examples'] == theirs['examples']
        assert ours['counts'] == theirs.get('counts', {})
        assert ours['rate'] == pytest.approx(theirs['rate'])
        torch.testing.assert_close(ours['weights'], theirs['weights'], rtol=1e-3, atol=1e-4)
    assert result['files'] == expected['files']


@pytest.mark.parametrize('name', ['record', 'record_on_two_ranks'])
def test_a_stored_record_goes_on_and_its_updates_can_be_revisited(tmp_path, name):
    stored, run = Record(FOLDER / name).rows, RUNS[name]
    go_on(name, tmp_path)
    rows = Record(tmp_path).rows
    assert rows[: len(stored)].tobytes() == stored.tobytes()
    assert rows['iteration'].tolist() == [*range(6), *range(3, END)]
    for iteration, abandoned, row in ((5, 1, 5), (5, 0, 8), (10, 0, 13)):
        found = build(run, tmp_path, END).revisit(run.data(), iteration, abandoned=abandoned)
        mean = sum(x['loss'] for x in found) / run.ranks
        assert mean == pytest.approx(rows['loss'][row], rel=1e-4)
