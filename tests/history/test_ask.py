import concurrent.futures
import json
import os
import signal
import time

import pytest

from padertrainer import cli
from padertrainer.history import mailbox
from padertrainer.io import read_history
from padertrainer.train import hooks
from padertrainer.train.history import answering
from tests.helpers import (
    MODES,
    assert_equal,
    curves,
    every,
    forked,
    listing,
    make,
    on,
    weights,
)
from tests.history.runs import GoBack, command, loader, scheduled, witnessed
from tests.history.test_revisit import check
from tests.ranks.launch import all_succeed


@pytest.fixture(autouse=True)
def looks_often(monkeypatch):
    monkeypatch.setattr(answering, '_SECONDS_BETWEEN_LOOKS', 0)


class Asker(hooks.Hook):
    """Runs each command in a thread, so that the job finds it after the update of its key."""

    def __init__(self, commands):
        self.commands, self.results = dict(commands), []

    def on_train_batch_start(self, trainer, example):
        if trainer.rank == 0 and (words := self.commands.pop(trainer.iteration, None)):
            pool = concurrent.futures.ThreadPoolExecutor(1)
            self.results.append(
                pool.submit(cli.main, ['ask', str(trainer.storage_dir), *words.split()])
            )
            while not list(trainer.storage_dir.glob('requests/job-*/[!.]*.json')):
                time.sleep(0.005)

    def statuses(self):
        return [result.result(20) for result in self.results]


def validated(folder, asker, stop=25):
    trainer = scheduled(folder, stop, [asker])
    trainer.register_validation_hook(loader(8), early_stopping_patience=2, trigger=every(10))
    return trainer


def test_save_validate_and_stop_do_not_change_the_run(tmp_path, capsys):
    (whole := validated(tmp_path / 'whole', Asker({}))).train(loader())
    folder, asker = tmp_path / 'asked', Asker({2: 'validate', 11: 'save', 14: 'stop'})
    seen = on(on_train_batch_start=lambda t, _: t.iteration == 13 and files.extend(listing(folder)))
    (trainer := validated(folder, asker)).register_hook(seen)
    files = []
    trainer.train(loader())
    assert asker.statuses() == [0, 0, 0] and trainer.iteration == 15
    assert {'ckpt_10.pth', 'ckpt_12.pth'} < set(files) and not (folder / 'requests').exists()
    printed = capsys.readouterr().out
    assert (
        '\nIteration 3: validation loss' in printed and '\nSaved ckpt_15.pth, and stop' in printed
    )
    assert 3 in dict(curves(folder)['validation/loss'])
    (trainer := validated(folder, Asker({}))).train(loader(), resume=True)
    assert_equal(weights(trainer), weights(whole))
    assert listing(folder) == ['ckpt_12.pth', *listing(tmp_path / 'whole')]


def test_a_new_rate_scales_the_schedule_and_is_repeated(tmp_path):
    rates = [x['lr'] for x in witnessed(tmp_path / 'plain', loader())]
    folder, asker = tmp_path / 'asked', Asker({12: 'lr 0.25'})
    updates = witnessed(folder, loader(), [asker], stop=16)
    updates += witnessed(folder, loader(), stop=25)
    assert asker.statuses() == [0]
    assert read_history(folder)['lr'].tolist() == rates[:13] + [x / 4 for x in rates[13:]]
    for name in ('ckpt_13.pth', 'ckpt_16.pth'):
        (folder / 'checkpoints' / name).unlink()
    check(folder, loader, updates[17])


def test_a_rollback_keeps_the_asked_rate_and_an_annealing_follows_it(tmp_path):
    trainer = make(tmp_path, stop=9, checkpoint_trigger=every(4))
    annealing = hooks.LRAnnealingHook(every(1), [(9, 1)], 'iteration')
    trainer.register_hook([annealing, asker := Asker({5: 'lr 0.25'}), GoBack((7, 4))])
    trainer.train(loader())
    assert asker.statuses() == [0]
    assert read_history(tmp_path)['lr'].tolist() == [0.01] * 4 + [0.01 / 8] * 5


def test_a_hook_that_undoes_the_rate_is_named(tmp_path):
    def set_rate(trainer):
        trainer.optimizer.optimizer.param_groups[0]['lr'] = 0.01

    with pytest.warns(UserWarning, match='On has put the learning rate back'):
        scheduled(tmp_path, 5, [asker := Asker({1: 'lr 0.1'}), on(pre_step=set_rate)], 1).train(
            loader()
        )
    assert asker.statuses() == [0]


@pytest.mark.parametrize('parallel', MODES)
def test_on_two_ranks(tmp_path, parallel):
    def work(rank):
        answering._SECONDS_BETWEEN_LOOKS = 0
        asker = Asker({1: 'lr 0.5', 5: 'validate', 11: 'save', 15: 'stop'})
        trainer = scheduled(tmp_path, 99, [asker], 1, parallel=parallel)
        trainer.register_validation_hook(loader(12), max_checkpoints=None)
        trainer.train(loader(400))
        assert trainer.iteration in (16, 17) and asker.statuses() == [0] * 4 * (rank == 0)
        assert trainer.optimizer.optimizer.param_groups[0]['lr'] == 0.005

    all_succeed(2, work)


def test_refusals(tmp_path, capsys):
    for words, message in [
        ('save', 'No job is running'),
        ('lr', 'needs a FACTOR'),
        ('lr nan', 'but got nan'),
        ('stop 2', 'takes no FACTOR'),
    ]:
        assert cli.main(['ask', str(tmp_path), *words.split()]) == 1
        assert message in capsys.readouterr().err

    def send(trainer, example):
        [job] = (tmp_path / 'requests').glob('job-*')
        if trainer.iteration in (3, 4):
            content = ['{"action": "lr", "factor": "2"}', '[' * 5000][trainer.iteration - 3]
            (job / f'{trainer.iteration}.json').write_text(content)

    asker = Asker({1: 'validate'})
    scheduled(tmp_path, 6, [asker, on(on_train_batch_start=send)], 1).train(loader())
    assert asker.statuses() == [1] and 'refuses: It has no validation' in capsys.readouterr().err
    answers = [json.loads(x.read_text())['done'] for x in tmp_path.glob('requests/*.json')]
    assert answers == [False, False] and set(read_history(tmp_path)['lr']) == {0.01}


def test_a_request_to_a_killed_job_never_reaches_the_next(tmp_path):
    def die_with_a_request(trainer, example):
        [job] = (tmp_path / 'requests').glob('job-*')
        (job / '1.json').write_text('{"action": "stop"}')
        os.kill(os.getpid(), signal.SIGKILL)

    trainer = scheduled(tmp_path, 5, [on(on_train_batch_start=die_with_a_request)])
    assert forked(trainer.train, loader()) == -signal.SIGKILL
    with pytest.raises(RuntimeError, match='No job is running'):
        mailbox.ask(tmp_path, {'action': 'stop'})
    (trainer := scheduled(tmp_path, 5)).train(loader(), resume='auto')
    assert trainer.iteration == 5


def test_a_job_that_fails_meanwhile(tmp_path, capsys):
    asker = Asker({2: 'save'})
    failing = on(post_optimize=lambda trainer, _: 1 / (trainer.iteration - 2))
    with pytest.raises(ZeroDivisionError):
        scheduled(tmp_path, 5, [asker, failing]).train(loader())
    assert asker.statuses() == [1] and 'ended without answering' in capsys.readouterr().err


def test_a_validation_on_request_is_no_back_off_and_a_stop_is_no_end(tmp_path, capsys):
    validated(tmp_path, asker := Asker({9: 'validate', 12: 'stop'})).train(loader())
    assert asker.statuses() == [0, 0]
    [facts] = command(capsys, 'status', tmp_path)
    assert (facts['back_offs'], facts['state']) == ([], 'interrupted')


@pytest.mark.filterwarnings('ignore:The (record|checkpoints)')
def test_a_job_is_reached_under_its_own_path_after_a_move(tmp_path):
    run, moved = tmp_path / 'run', tmp_path / 'moved'

    def act(trainer, summary):
        if trainer.iteration == 1:
            run.rename(moved)
        if trainer.iteration == 12:
            with pytest.raises(RuntimeError, match='was moved here'):
                mailbox.ask(moved, {'action': 'save'})

    trainer = scheduled(run, extra=[on(post_optimize=act), asker := Asker({14: 'stop'})])
    trainer.train(loader())
    assert asker.statuses() == [0] and trainer.iteration == 15
