"""The present package does what the released one does, bit for bit, on the same machine."""

import fcntl
import os
import pickle
import shutil

import pytest

from tests.helpers import MODES, curves, load
from tests.released import setups, source
from tests.released.setups import SETUPS, WAYS, files, final_file, on_each_rank, plain, train

pytestmark = pytest.mark.parametrize('name', SETUPS)


@pytest.fixture(scope='module')
def released_runs(tmp_path_factory):
    """The first of pytest's workers to need the runs makes them for all."""
    package, base = tmp_path_factory.mktemp('package'), tmp_path_factory.getbasetemp()
    runs = (base.parent if 'PYTEST_XDIST_WORKER' in os.environ else base) / 'released_runs'
    try:
        source.extract(source.FORMAT_2, package)
    except source.Unavailable as error:
        pytest.skip(f'needs the released code, but {error}')
    with open(runs.with_suffix('.lock'), 'w') as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not runs.with_suffix('.done').exists():
            shutil.rmtree(runs, ignore_errors=True)  # what a failed attempt has left
            runs.mkdir()
            source.call(package, setups.run_all, runs)
            runs.with_suffix('.done').touch()
    return runs


@pytest.fixture
def released(released_runs, name):
    """The folder of this setup's runs, and what each rank saw in the whole run."""
    if SETUPS[name].parallel not in MODES:
        pytest.skip('FSDP needs torch 2.13')
    folder = released_runs / name
    return folder, pickle.loads((folder / 'results.pickle').read_bytes())


def scalars(folder):
    return {tag: plain(points) for tag, points in curves(folder).items() if '_timings/' not in tag}


def alike(ours, theirs, setup):
    """Compare results of `plain`, which has turned each float into its repr."""
    if ours == theirs or not setup.tolerance:
        return ours == theirs
    if isinstance(theirs, dict):
        return ours.keys() == theirs.keys() and all(alike(ours[k], theirs[k], setup) for k in ours)
    if isinstance(theirs, (list, tuple)):
        return len(ours) == len(theirs) and all(map(alike, ours, theirs, [setup] * len(ours)))
    limit = setup.tolerance
    return isinstance(theirs, str) and float(ours) == pytest.approx(float(theirs), limit, limit)


def updates(events):
    """The events of updates. Those of summaries, saves and validations differ after a stop."""
    names = ('on_train_batch_start', 'on_before_optimizer_step', 'post_optimize', 'on_rollback')
    return [event for event in events if event[0] in names]


def test_a_whole_run(tmp_path, released, name):
    setup, (folder, expected) = SETUPS[name], released
    logged = scalars(folder / 'whole')
    assert setup.shows in [*logged, *(event[0] for event in expected[0]['events'])]
    assert (expected[0]['counters'][0] < setup.limits[-1]) == setup.ends_early

    results = on_each_rank(setup.ranks, lambda: train(setup, tmp_path, setup.limits))
    for rank, (ours, theirs) in enumerate(zip(results, expected, strict=True)):
        for key in theirs:
            assert alike(ours[key], theirs[key], setup), f'{key} of rank {rank}'
    assert alike(final_file(tmp_path), final_file(folder / 'whole'), setup)
    assert alike(scalars(tmp_path), logged, setup)
    assert files(tmp_path) == files(folder / 'whole')


def test_a_run_that_the_released_code_stopped_goes_on_as_if_whole(released, name):
    def resume():
        # With another seed, a run that started again would end elsewhere.
        return [train(setup, folder / way, setup.limits[-1:], seed=1) for way in WAYS]

    setup, (folder, expected) = SETUPS[name], released
    assert [load(folder / way)['iteration'] for way in WAYS] == [setup.pause] * len(WAYS)
    results = on_each_rank(setup.ranks, resume)
    for rank, (by_way, theirs) in enumerate(zip(results, expected, strict=True)):
        whole = updates(theirs['events'])
        first = next((i for i, event in enumerate(whole) if event[1] == setup.pause), 0)
        for way, ours in zip(WAYS, by_way, strict=True):
            assert updates(ours['events']) == whole[first:], f'rank {rank} after the {way}'
            for key in ('counters', 'weights', 'rates'):
                assert alike(ours[key], theirs[key], setup), f'{key} of rank {rank} after {way}'
    for way in WAYS:
        assert alike(final_file(folder / way), final_file(folder / 'whole'), setup), way
