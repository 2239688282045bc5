"""Branches, second stages and milestones."""

import shutil

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler

import padertrainer as pt
from padertrainer import cli
from padertrainer.io import read_history
from padertrainer.train import hooks
from tests.helpers import MODES, Net, assert_equal, every, examples, listing, load, make, weights
from tests.history.runs import GoBack, command, contents, loader, scheduled, unfreezing
from tests.ranks.launch import all_succeed


def cooling(folder, kind, stop=25, seed=0, **options):
    """The rate is constant up to iteration 12, and falls afterwards."""
    trainer = make(folder, stop=stop, seed=seed, checkpoint_trigger=every(6), **options)
    trainer.register_validation_hook(examples(2), max_checkpoints=None)
    trainer.register_hook(hooks.WeightAveragingHook(0.9))
    if kind == 'annealing':
        trainer.register_hook(hooks.LRAnnealingHook(every(1), [(12, 1), (25, 0)], 'iteration'))
    elif kind == 'scheduler':
        scheduler = lr_scheduler.MultiStepLR(trainer.optimizer.optimizer, [13, 20])
        trainer.register_hook(hooks.LRSchedulerHook(scheduler, every(1)))
    return trainer


@pytest.mark.parametrize('kind', ['annealing', 'scheduler'])
def test_a_cooldown_branch_equals_a_run_with_that_schedule(tmp_path, kind, capsys):
    parent, branch = tmp_path / 'parent', tmp_path / 'branch'
    cooling(parent, None).train(loader())
    (whole := cooling(tmp_path / 'whole', kind)).train(loader())
    before, start = contents(parent), parent / 'checkpoints/ckpt_12.pth'
    cooling(branch, kind, 15, seed=3).train(loader(), resume='auto', branch_from=start)
    assert contents(parent) == before
    assert 'changed from' not in ''.join(capsys.readouterr())  # its script differs on purpose
    assert command(capsys, 'diff', parent, branch)['first_difference'] == 13
    shutil.rmtree(parent)
    (trainer := cooling(branch, kind, seed=4)).train(loader(), resume='auto', branch_from=start)
    assert_equal(weights(trainer), weights(whole))
    assert_equal(load(branch)['averaged_model'], load(tmp_path / 'whole')['averaged_model'])
    ranking = load(branch)['hooks']['BackOffValidationHook']['ckpt_ranking']
    assert {name for name, _ in ranking} == {'ckpt_18.pth', 'ckpt_24.pth', 'ckpt_25.pth'}
    assert read_history(branch)['iteration'].tolist() == list(range(12, 25))
    assert cli.main(['status', str(branch)]) == 0
    assert f'It is a branch of {start} at iteration 12.' in capsys.readouterr().out


@pytest.mark.parametrize(
    'schedule',
    [
        lambda optimizer: None,
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, 30),
        lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 30),
        lambda optimizer: lr_scheduler.StepLR(optimizer, 2, 0.5),
        lambda optimizer: [(0, 0), (40, 1)],
    ],
)
def test_the_scripts_rates_hold_whatever_the_parent_had(tmp_path, schedule):
    def run(name, **options):
        trainer = make(
            tmp_path / name, optimizer=pt.optimizer.Adam(lr=0.03, weight_decay=0.1), stop=19
        )
        if isinstance(made := schedule(trainer.optimizer.optimizer), list):
            trainer.register_hook(hooks.LRAnnealingHook(every(4), made, 'iteration'))
        elif made:
            trainer.register_hook(hooks.LRSchedulerHook(made, every(2)))
        trainer.train(loader(), **options)
        group = trainer.optimizer.optimizer.param_groups[0]
        return (
            read_history(tmp_path / name)['lr'][-6:].tolist(),
            group['betas'],
            group['weight_decay'],
        )

    parent = scheduled(tmp_path / 'parent', 13, [GoBack((11, 10))])
    parent.register_validation_hook(examples(2))
    parent.train(loader())
    assert run('branch', branch_from=tmp_path / 'parent') == run('whole')


@pytest.mark.parametrize('parallel', MODES)
def test_a_branch_on_two_ranks(tmp_path, parallel):
    def work(rank):
        options = {'parallel': parallel, 'sharded_checkpoints': True}
        (parent := scheduled(tmp_path / 'parent', 14, **options)).train(loader())
        branch = scheduled(tmp_path / 'branch', 14, seed=2, **options)
        branch.train(loader(), branch_from=tmp_path / 'parent/checkpoints/ckpt_10.pth')
        assert_equal(weights(branch), weights(parent))

    all_succeed(2, work)


def test_mistakes_with_a_branch(tmp_path):
    torch.save(Net().state_dict(), tmp_path / 'weights.pth')
    with pytest.raises(ValueError, match=r'no checkpoint of a run.*init_from'):
        make(tmp_path / 'a').train(loader(), branch_from=tmp_path / 'weights.pth')
    with pytest.raises(FileNotFoundError, match='There is no checkpoint'):
        make(tmp_path / 'a').train(loader(), branch_from=tmp_path / 'typo.pth')
    (trainer := make(tmp_path / 'a')).train(loader())
    with pytest.raises(FileExistsError, match='already holds checkpoints'):
        make(tmp_path / 'a').train(loader(), branch_from=tmp_path / 'weights.pth')
    trainer.storage_dir = tmp_path / 'b'
    with pytest.raises(ValueError, match='Build a new Trainer'):
        trainer.train(loader(), branch_from=tmp_path / 'a')


@pytest.mark.any_device
@pytest.mark.parametrize('optimizer', [False, True])
def test_a_second_stage(tmp_path, optimizer):
    def stage(name, stop):
        model = Net()
        model.first.requires_grad_(False)
        trainer = make(tmp_path / name, model, pt.optimizer.Adam(lr=0.002), stop)
        trainer.init_from(tmp_path / 'first/checkpoints/ckpt_latest.pth', optimizer)
        return trainer

    (first := scheduled(tmp_path / 'first', 7)).train(loader())
    assert_equal(weights(whole := stage('whole', 5)), weights(first))
    whole.train(loader(), resume='auto')
    assert whole.optimizer.optimizer.state[whole.model.last.bias]['step'] == 5 + 7 * optimizer
    history = read_history(tmp_path / 'whole')
    assert history['iteration'].tolist() == list(range(5)) and set(history['lr']) == {0.002}
    for stop in (2, 3, 5):
        (trainer := stage('parts', stop)).train(loader(), resume='auto')
        if stop == 3:
            shutil.rmtree(tmp_path / 'first')
    assert_equal(weights(trainer), weights(whole))
    assert 'a second stage of' in load(tmp_path / 'parts')['provenance']['origin']


def test_a_stage_from_bare_weights(tmp_path):
    torch.save(saved := Net().state_dict(), tmp_path / 'weights.pth')
    trainer = make(tmp_path / 'run', seed=1)
    with pytest.raises(ValueError, match='optimizer=True needs the checkpoint of a run'):
        trainer.init_from(tmp_path / 'weights.pth', optimizer=True)
    trainer.init_from(tmp_path / 'weights.pth')
    assert_equal(weights(trainer), dict(saved))
    with pytest.raises(FileNotFoundError):
        trainer.init_from(tmp_path / 'typo.pth')


def test_milestones_outlive_rotation_and_resumes(tmp_path):
    for stop in (9, 16, 25):
        trainer = scheduled(tmp_path, stop, [hooks.MilestoneHook(every(8))], keep_last=1)
        trainer.train(loader(), resume='auto')
    iterations = {int(name[5:-4]) for name in listing(tmp_path) if name[5].isdigit()}
    assert iterations == {0, 8, 16, 24, 25}
    assert np.array_equal(read_history(tmp_path)['iteration'], range(25))


def test_the_new_run_needs_a_folder_of_its_own(tmp_path):
    make(parent := tmp_path / 'parent').train(loader())
    before = contents(parent)
    for start in (parent, parent / 'checkpoints/ckpt_latest.pth'):
        with pytest.raises(FileExistsError, match=r'branch_from=.* own storage_dir'):
            make(parent, stop=8).train(loader(), resume='auto', branch_from=start)
        with pytest.raises(FileExistsError, match=r'checkpoint=.* own storage_dir'):
            make(parent, stop=8).init_from(start)
    assert contents(parent) == before

    make(other := tmp_path / 'other', stop=1).train(loader())
    with pytest.raises(ValueError, match='branch_from'):
        make(other, stop=2).train(loader(), resume='auto', branch_from=parent)
    (trainer := make(other, stop=3)).init_from(parent)
    with pytest.raises(ValueError, match='init_from'):
        trainer.train(loader(), resume='auto')


@pytest.mark.parametrize(
    'schedules',
    [
        lambda optimizer: [lr_scheduler.StepLR(optimizer, 2, 0.5)],
        lambda optimizer: [lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (step + 1))],
        lambda optimizer: [lr_scheduler.StepLR(optimizer, n, 0.5) for n in (2, 3)],
        lambda optimizer: [hooks.LRAnnealingHook(every(1), [(20, 0)], 'iteration')],
        lambda optimizer: [hooks.LRAnnealingHook((1, 'epoch'), [(20, 0)], 'iteration')],
    ],
    ids=['relative', 'absolute', 'two', 'annealing', 'other_unit'],
)
def test_with_the_same_schedules_and_an_added_group_a_branch_equals_its_parent(tmp_path, schedules):
    def run(name, **options):
        trainer = unfreezing(tmp_path / name, stop=9)
        for x in schedules(trainer.optimizer.optimizer):
            trainer.register_hook(
                x if isinstance(x, hooks.Hook) else hooks.LRSchedulerHook(x, every(1))
            )
        trainer.train(loader(20), **options)
        return weights(trainer)

    parent = run('parent')
    assert_equal(run('branch', branch_from=tmp_path / 'parent/checkpoints/ckpt_7.pth'), parent)


def test_a_stage_with_a_model_from_the_meta_device(tmp_path):
    (first := make(tmp_path / 'first')).train(loader())
    with torch.device('meta'):
        model = Net()
    (trainer := make(tmp_path / 'second', model)).init_from(tmp_path / 'first', optimizer=True)
    assert_equal(weights(trainer), weights(first))
    assert trainer.optimizer.optimizer.state[model.last.bias]['step'] == 4
