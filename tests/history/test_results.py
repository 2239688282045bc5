"""How runs have ended, their curves, and their scores."""

import argparse
import dataclasses
import json
import os
import shutil
import signal
import subprocess
import warnings

import numpy as np
import pandas
import pytest
import torch

import padertrainer as pt
from padertrainer import cli
from padertrainer.history import scores
from padertrainer.train import hooks
from tests.helpers import MODES, Net, Scored, curves, every, examples, forked, make, on, oracle
from tests.history.runs import GoBack, command, loader
from tests.ranks.launch import all_succeed, on_ranks


def result(folder):
    [row] = pt.io.read_results([folder])
    return row


def log(folder):
    return (folder / 'history/log.txt').read_text()


def at(iteration, action):
    return on(post_optimize=lambda trainer, _: trainer.iteration == iteration and action(trainer))


def scored(folder, values, stop, hook=(), **options):
    """It validates every second update, and its 'score' goes through `values`."""
    trainer = make(folder, lambda: Scored([*values, *[7] * 9]), stop=stop, summary_trigger=every(2))
    trainer.register_validation_hook(examples(1), 'score', trigger=every(2), **options)
    trainer.register_hook(hook)
    trainer.train(examples(3), resume='auto')
    return trainer


def test_each_job_keeps_its_state_command_and_lines(tmp_path, capsys, monkeypatch):
    states = []

    def job(word, stop, hook=()):
        monkeypatch.setattr('sys.orig_argv', ['train.py', word])
        trainer = make(tmp_path, stop=stop, checkpoint_trigger=every(1))
        trainer.register_hook(hook)
        forked(lambda: trainer.train(examples(3), resume='auto'))
        states.append(result(tmp_path)['state'])

    def warn_and_fail(trainer):
        warnings.simplefilter('always')
        warnings.warn('It is late.', stacklevel=1)
        raise OSError(f'{result(tmp_path)["state"]} at https://me:hunter2@host/\x1b[2J')

    def stop(trainer):
        raise hooks.StopTraining

    job('a', 9, at(1, lambda _: os.kill(os.getpid(), signal.SIGKILL)))
    job('b', 9, at(2, lambda _: os.kill(os.getpid(), signal.SIGTERM)))
    job('c', 9, at(3, lambda _: os.kill(os.getpid(), signal.SIGINT)))
    job('d', 9, at(5, warn_and_fail))
    assert cli.main(['status', str(tmp_path)]) == 0
    shown = capsys.readouterr().out
    assert 'OSError: running at https://me:***@host/\\x1b[2J' in shown
    assert 'train.py a\n  then: train.py b\n' in shown
    job('e', 9, at(6, stop))
    job('f', 9)
    assert states == ['killed', 'interrupted', 'interrupted', 'failed', 'stopped early', 'finished']
    [facts] = command(capsys, 'status', tmp_path)
    assert [job['state'] for job in facts['jobs']] == states and facts['error'] is None
    text = log(tmp_path)
    assert text.count('Started: train.py') == 6 and 'UserWarning: It is late.' in text
    assert 'in warn_and_fail' in text and 'hunter2' not in text and '\x1b' not in text


@pytest.mark.parametrize('failing', [0, 1])
def test_the_error_of_any_rank_is_kept(tmp_path, capsys, failing):
    def work(rank):
        trainer = make(tmp_path, stop=9)
        trainer.register_hook(at(2, lambda _: 1 / (rank - failing)))
        trainer.train(loader())

    assert all(isinstance(error, Exception) for error in on_ranks(2, work))
    [facts] = command(capsys, 'status', tmp_path)
    assert facts['state'] == 'failed' and len(facts['jobs']) == 1
    assert 'ZeroDivisionError' in facts['error']
    assert log(tmp_path).count('Rank 1: Traceback') == failing
    assert log(tmp_path).count('Traceback') == 1


def test_a_new_run_that_fails_in_its_setup_says_so(tmp_path):
    trainer = make(tmp_path)
    trainer.register_hook(on(setup=lambda *_: open(tmp_path / 'no corpus')))  # noqa: SIM115
    with pytest.raises(FileNotFoundError):
        trainer.train(examples(2))
    assert result(tmp_path)['state'] == 'failed' and 'no corpus' in log(tmp_path)
    make(tmp_path).train(examples(2))
    assert result(tmp_path)['state'] == 'finished'


def test_a_copy_by_hard_links_leaves_the_originals_results(tmp_path):
    first, copy = tmp_path / 'first', tmp_path / 'copy'
    scored(first, [3, 2, 1], 4).test(examples(1), checkpoint='best')
    before = log(first), result(first)
    subprocess.run(['cp', '-al', first, copy], check=True)
    scored(copy, [], 4).test(examples(1, 5), checkpoint='best')
    scored(copy, [0], 6)
    assert (log(first), result(first)) == before and log(copy).startswith(before[0])


def test_a_job_whose_folder_was_moved_records_its_end(tmp_path):
    trainer = make(tmp_path / 'run')
    trainer.register_hook(at(1, lambda _: (tmp_path / 'run').rename(tmp_path / 'moved')))
    with pytest.warns(UserWarning):
        trainer.train(examples(9))
    assert result(tmp_path / 'run')['state'] == 'finished'


@dataclasses.dataclass
class Options:
    width: int = 3
    sizes: tuple = (1, 2)
    state: str = 'Texas'


@pytest.mark.parametrize('kind', [dict, argparse.Namespace, Options])
def test_a_row_has_the_hparams_and_the_scores_at_the_best_checkpoint(tmp_path, kind):
    hparams = kind(width=3, sizes=[1, 2], state='Texas')
    trainer = make(tmp_path, lambda: Scored([3, 9, 0.1, 8, 2, 7]), seed=5, hparams=hparams)
    trainer.register_validation_hook(examples(1), 'score', trigger=every(2))
    trainer.register_validation_hook(examples(1, 5), 'score', trigger=every(2), name='far')
    trainer.train(examples(3))
    logged = {tag: dict(points) for tag, points in curves(tmp_path).items()}
    expected = {
        'run': str(tmp_path),
        'state': 'finished',
        'iteration': 4,
        'seed': 5,
        'width': 3,
        'sizes': (1, 2),
        'hparams.state': 'Texas',
        'validation/loss': logged['validation/loss'][2],
        'validation/score': 0.1,
        'validation_far/loss': logged['validation_far/loss'][2],
        'validation_far/score': 8,
    }
    assert result(tmp_path) == expected
    path = tmp_path / 'history/jobs.json'
    content = json.loads(path.read_text())
    del content['jobs'][-1]['result']
    path.write_text(json.dumps(content))
    assert result(tmp_path) == expected
    path.write_text('{"jobs": [1]}')
    assert result(tmp_path) == {**expected, 'state': 'unknown'}


def test_a_complete_run_is_read_without_its_checkpoints_and_events(tmp_path, monkeypatch):
    tested = scored(tmp_path, [3, 1, 2], 4).test(examples(1), checkpoint='best')
    monkeypatch.setattr(torch, 'load', None)
    next(tmp_path.glob('events*')).unlink()
    row = result(tmp_path)
    assert row['test/loss'] == tested['loss'] and 'validation/loss' in row
    shutil.rmtree(tmp_path / 'checkpoints')
    assert result(tmp_path) == row


def test_the_scores_of_a_best_checkpoint_that_a_rollback_has_abandoned(tmp_path, capsys):
    seen, model = [], lambda: Scored([5, 1, 3])
    trainer = make(tmp_path, model, stop=6, checkpoint_trigger=every(2), keep_last=2)
    trainer.register_validation_hook(examples(1), 'score', trigger=every(4), validate_at_end=False)
    trainer.register_hook(on(on_evaluation_end=lambda trainer, name, scalars: seen.append(scalars)))
    trainer.register_hook(GoBack((4, 2)))
    trainer.train(examples(3))
    assert 'abandoned' in command(capsys, 'status', tmp_path)[0]['best'][0]['checkpoint']
    assert seen[1]['loss'] != seen[2]['loss']
    assert result(tmp_path)['validation/loss'] == pytest.approx(seen[1]['loss'])


def test_scores_count_only_while_their_weights_are_the_result(tmp_path, capsys):
    def current():
        return {key: x for key, x in result(tmp_path).items() if key.endswith('/loss')}

    def test(checkpoint, name=None):
        return trainer.test(examples(2, 7), checkpoint=checkpoint, name=name)['loss']

    trainer = scored(tmp_path, [4, 3, 1, 2], 6, max_checkpoints=3)
    test(tmp_path / 'checkpoints/ckpt_2.pth')
    assert 'test/loss' not in current()
    assert test(None) == current()['test/loss']
    assert test('average:2') == current()['test/loss']
    best = test(tmp_path / 'checkpoints/ckpt_4.pth')
    assert test('latest') != best == current()['test/loss']
    averaged, _ = test('average:2', 'mean'), test('latest', 'last')
    assert current().keys() >= {'test_mean/loss', 'test_last/loss'}

    scored(tmp_path, [5], 8, max_checkpoints=3)
    assert (current()['test/loss'], current()['test_mean/loss']) == (best, averaged)
    assert 'test_last/loss' not in current()
    scored(tmp_path, [0], 10, max_checkpoints=3)
    assert list(current()) == ['validation/loss']
    capsys.readouterr()
    assert cli.main(['status', str(tmp_path)]) == 0
    assert "test has scores only of weights that are not the run's" in capsys.readouterr().out


def test_a_folder_that_is_trained_anew_inherits_no_scores(tmp_path):
    for seed in (0, 1):
        (trainer := make(tmp_path, seed=seed)).train(examples(4))
        assert 'test/loss' not in result(tmp_path)
        trainer.test(examples(1))
        assert 'test/loss' in result(tmp_path)
        shutil.rmtree(tmp_path / 'checkpoints')


def test_other_weights_store_nothing(tmp_path, capsys):
    run, other = tmp_path / 'run', tmp_path / 'other'
    make(other, seed=1).train(examples(4))
    (trainer := make(run)).test(examples(1))
    assert not run.exists()
    trainer.train(examples(4))
    trainer.test(examples(1), checkpoint=other / 'checkpoints/ckpt_4.pth')
    trainer.test(examples(1), checkpoint=other)
    trainer.model.norm.running_mean += 1
    trainer.test(examples(1))
    assert 'scores are not stored' in capsys.readouterr().out
    assert not list(tmp_path.glob('*/history/scores'))
    assert trainer.test(examples(1), checkpoint=run)['loss'] == result(run)['test/loss']


def test_a_folder_that_takes_no_scores_is_no_error(tmp_path, capsys):
    (trainer := make(tmp_path)).train(examples(4))
    (tmp_path / 'history/scores').touch()  # root may write to a read-only folder
    assert trainer.test(examples(1)) == trainer.evaluate(examples(1))
    assert 'scores are not stored' in capsys.readouterr().out


def test_averaged_and_frozen_weights_are_recognised(tmp_path):
    def model():
        net = Net(width=600)
        net.first.requires_grad_(False)
        return net

    trainer = make(tmp_path, model, save_frozen=False)
    trainer.register_hook(hooks.WeightAveragingHook(decay=0.5))
    trainer.train(examples(4))
    raw = pt.Trainer(trainer.model, tmp_path, pt.optimizer.Adam()).test(examples(1))
    assert 'test/loss' not in result(tmp_path)
    assert raw['loss'] != trainer.test(examples(1))['loss'] == result(tmp_path)['test/loss']


@pytest.mark.parametrize('parallel', MODES)
def test_scores_on_two_ranks(tmp_path, parallel):
    def work(rank):
        trainer = make(tmp_path, parallel=parallel, sharded_checkpoints=parallel == 'fsdp')
        trainer.register_validation_hook(loader(8))
        trainer.train(loader(16))
        present = trainer.test(loader(8), name='now')['loss']
        best = trainer.test(loader(8), checkpoint='best')['loss']
        return present, best, result(tmp_path)

    for present, best, row in all_succeed(2, work):
        assert (row['test_now/loss'], row['test/loss'], row['state']) == (present, best, 'finished')


def test_a_fingerprint_covers_weights_far_from_the_files_end(tmp_path):
    for value in (0, 1):
        state = {str(index): torch.ones(999) * (index or value) for index in range(99)}
        with open(tmp_path / f'{value}.pth', 'wb') as file:
            torch.save(state, file)
    assert scores.fingerprint(tmp_path / '0.pth') != scores.fingerprint(tmp_path / '1.pth')


@pytest.mark.parametrize('data', [lambda: examples(3), lambda: loader(12)])
def test_each_point_stands_once_with_its_epoch(tmp_path, data):
    def job(*extra):
        trainer = make(tmp_path, stop=14, summary_trigger=every(1), checkpoint_trigger=every(4))
        trainer.register_hook([on(on_summary=note), *extra])
        trainer.train(data(), resume='auto')

    def note(trainer, prefix, summary):
        with open(tmp_path / 'seen', 'a') as file:
            print(trainer.iteration, trainer.epoch, summary['scalars']['loss'], file=file)

    kill = at(10, lambda _: os.kill(os.getpid(), signal.SIGKILL))
    assert forked(job, GoBack((6, 4)), kill) == -signal.SIGKILL
    job()
    seen = np.loadtxt(tmp_path / 'seen')
    expected = list({row[0]: row for row in seen}.values())
    frame = pandas.DataFrame(pt.io.read_curves(tmp_path))
    assert len(seen) > 14 == len(expected) and not frame.duplicated(['tag', 'iteration']).any()
    loss = frame[frame.tag == 'training/loss']
    np.testing.assert_allclose(loss[['iteration', 'epoch', 'value']], expected, rtol=1e-6)
    assert set(frame.tag) == set(curves(tmp_path))


def test_a_folder_of_padertorch(tmp_path):
    with oracle() as padertorch:
        model, optimizer = Scored([3, 1, 2]), padertorch.optimizer.SGD()
        trainer = padertorch.Trainer(model, tmp_path, optimizer, stop_trigger=every(4))
        trainer.register_validation_hook(examples(1), 'score')
        trainer.train(examples(2), device='cpu', progress_bar=False)
    frame = pandas.DataFrame(pt.io.read_curves(tmp_path)).set_index('tag')
    np.testing.assert_equal(
        frame.loc['validation/score'].to_numpy(), [[0, 0, 3], [2, np.nan, 1], [4, 2, 2]]
    )
    assert result(tmp_path) == {
        'run': str(tmp_path),
        'state': 'unknown',
        'iteration': 4,
        'seed': None,
        'validation/score': 1,
        'validation/loss': frame.loc['validation/loss'].value.iloc[1],
    }


def test_a_choice_is_not_trusted_if_another_job_saves_during_the_test(tmp_path):
    def train_on(*_):
        assert forked(lambda: make(tmp_path, stop=6).train(examples(4), resume=True)) == 0

    make(tmp_path).train(examples(4))
    (trainer := make(tmp_path)).register_hook(on(on_evaluation_end=train_on))
    trainer.test(examples(1), checkpoint='latest')
    assert result(tmp_path)['iteration'] == 6 and 'test/loss' not in result(tmp_path)
    make(tmp_path).test(examples(1), checkpoint='latest')
    assert 'test/loss' in result(tmp_path)
