import os
import random
import signal
import sys
import threading
import time

import pytest
import torch

import padertrainer as pt
from padertrainer.history import jobs
from padertrainer.train import hooks
from padertrainer.train.saving import writer
from tests import sources
from tests.helpers import (
    assert_equal,
    every,
    examples,
    forked,
    listing,
    load,
    make,
    on,
    python,
    script,
)
from tests.ranks.launch import all_succeed, on_ranks


@pytest.fixture(autouse=True)
def ctrl_c_raises():
    """A shell script's background job starts with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def train(folder, hook=(), seed=0, workers=0):
    trainer = make(folder, stop=7, seed=seed, virtual_minibatch_size=2, checkpoint_trigger=every(4))
    trainer.model.dropout.p = 0.5
    trainer.register_validation_hook(
        sources.loader(sources.private_noise(), num_workers=workers), max_checkpoints=None
    )
    trainer.register_hook(
        [hook, hooks.ModelAttributeAnnealingHook(every(1), [(9, 0.5)], 'iteration', 'norm.eps')]
    )
    trainer.train(sources.loader(num_workers=workers), resume='auto')


def sender(event, iteration, number=signal.SIGTERM, send=os.kill, times=1):
    def once(trainer, *args):
        if trainer.iteration == iteration and not sent:
            sent.append(True)
            for _ in range(times):
                send(os.getpid(), number)
                time.sleep(0.3 if send is os.killpg else 0)

    sent = []
    return on(**{event: once})


def assert_resumes_as_the_reference(tmp_path, **options):
    train(tmp_path / 'run', seed=load(tmp_path / 'run')['iteration'], **options)
    train(tmp_path / 'reference', **options)
    ours, expected = load(tmp_path / 'run'), load(tmp_path / 'reference')
    assert_equal(ours['model'], expected['model'])
    assert ours['hooks'] == expected['hooks']


@pytest.mark.parametrize(
    ('event', 'iteration', 'saved', 'ranked'),
    [
        ('on_before_backward', 1, 2, 1),
        ('on_train_batch_end', 4, 5, 2),
        ('on_evaluation_batch_end', 4, 4, 1),
        ('on_evaluation_batch_end', 0, 0, 0),
        ('on_save_checkpoint', 4, 4, 2),
        ('pre_step', 1, 2, 1),
    ],
)
def test_sigterm_saves_promptly_and_resumes_exactly(tmp_path, event, iteration, saved, ranked):
    assert forked(train, tmp_path / 'run', sender(event, iteration)) == 128 + signal.SIGTERM
    checkpoint = load(tmp_path / 'run')
    assert checkpoint['iteration'] == saved
    assert len(checkpoint['hooks']['BackOffValidationHook']['ckpt_ranking']) == ranked
    assert_resumes_as_the_reference(tmp_path)


@pytest.mark.parametrize('number', [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
@pytest.mark.parametrize(('event', 'iteration'), [('post_step', 0), ('on_evaluation_batch_end', 4)])
def test_a_signal_to_the_process_group_with_workers(tmp_path, number, event, iteration):
    hook = sender(event, iteration, number, os.killpg)
    assert forked(train, tmp_path / 'run', hook, 0, 2) == 128 + number
    assert_resumes_as_the_reference(tmp_path, workers=2)


@pytest.mark.parametrize(
    ('number', 'error'),
    [
        (signal.SIGXCPU, pt.TrainingInterrupted),
        (signal.SIGUSR2, pt.TrainingInterrupted),
        (signal.SIGINT, KeyboardInterrupt),
    ],
)
def test_handlers_are_restored(tmp_path, number, error):
    def check():
        before = [signal.getsignal(n) for n in signal.valid_signals()]
        with pytest.raises(error):
            train(tmp_path, sender('post_step', 1, number))
        assert before == [signal.getsignal(n) for n in signal.valid_signals()]

    assert forked(check) == 0
    assert load(tmp_path)['iteration'] == 2


def test_a_second_ctrl_c_leaves_at_once(tmp_path):
    assert forked(train, tmp_path, sender('post_step', 1, signal.SIGINT, times=2)) == 130
    assert load(tmp_path)['iteration'] == 0


def test_an_ignored_signal_stays_ignored(tmp_path):
    def check():
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)
        train(tmp_path, sender('post_step', 1, signal.SIGUSR2, os.killpg), workers=1)

    assert forked(check) == 0
    assert load(tmp_path)['iteration'] == 7


def drawing():
    """Hooks before and after the validation, of which each call changes the dropout."""
    return [on(priority, pre_step=lambda t: torch.rand(1)) for priority in (1000, -1000)]


def assert_ends_alike(tmp_path):
    ours, expected = load(tmp_path / 'run'), load(tmp_path / 'reference')
    assert_equal(ours['model'], expected['model'])
    assert ours['hooks'] == expected['hooks']
    assert [job['state'] for job in jobs.read(tmp_path / 'run')] == ['finished']


@pytest.mark.parametrize(
    ('event', 'iteration', 'saved'),
    [
        ('post_step', 1, 2),
        ('pre_step', 1, 2),
        ('on_evaluation_batch_end', 0, 0),
        ('on_evaluation_batch_end', 4, 4),
        ('post_step', 6, 7),
        ('on_evaluation_batch_end', 7, 7),
        ('on_train_end', 7, 7),
        ('teardown', 7, 7),
    ],
)
def test_a_handler_that_returns_finds_the_file_and_changes_nothing(
    tmp_path, monkeypatch, event, iteration, saved
):
    def handler(number, frame):
        seen.append((number, load(tmp_path / 'run')['iteration'], random.random(), torch.rand(1)))

    def check():
        signal.signal(signal.SIGUSR1, handler)
        hook = sender(event, iteration, signal.SIGUSR1)
        train(tmp_path / 'run', [*drawing(), hook, on(on_train_end=ends.append)])
        assert [x[:2] for x in seen] == [(signal.SIGUSR1, saved)] and len(ends) == 1
        assert signal.getsignal(signal.SIGUSR1) is handler

    seen, ends = [], []
    monkeypatch.setattr(writer, 'BACKGROUND_BYTES', 0)
    assert forked(check) == 0
    train(tmp_path / 'reference', drawing())
    assert_ends_alike(tmp_path)
    assert listing(tmp_path / 'run') == sorted(
        {*listing(tmp_path / 'reference'), f'ckpt_{saved}.pth'}
    )


@pytest.mark.parametrize('number', [signal.SIGUSR2, signal.SIGTERM])
def test_workers_outlive_the_signal_and_never_run_the_handler(tmp_path, number):
    def check():
        signal.signal(number, lambda *_: (tmp_path / f'handler_{os.getpid()}').touch())
        train(tmp_path / 'run', sender('post_step', 0, number, os.killpg), workers=2)
        assert [x.name for x in tmp_path.glob('handler_*')] == [f'handler_{os.getpid()}']

    assert forked(check) == 0
    train(tmp_path / 'reference', workers=2)
    assert_ends_alike(tmp_path)


def test_a_handler_is_called_during_the_replay_of_a_resume(tmp_path):
    class Data:
        def __iter__(self):
            for item in examples(9):
                if item['id'] == 1 and trainer.iteration == 4:
                    os.kill(os.getpid(), signal.SIGUSR2)
                yield item

    seen, before = [], signal.signal(signal.SIGUSR2, lambda *_: seen.append(trainer.iteration))
    try:
        for folder, stop in (('run', 4), ('run', 6), ('reference', 6)):
            (trainer := make(tmp_path / folder, stop=stop)).train(Data(), resume='auto')
    finally:
        signal.signal(signal.SIGUSR2, before)
    assert set(seen) == {4}
    assert_equal(load(tmp_path / 'run')['model'], load(tmp_path / 'reference')['model'])


@pytest.mark.parametrize('leave', [sys.exit, os._exit])
def test_a_handler_that_leaves_loses_nothing(tmp_path, leave):
    def check():
        signal.signal(signal.SIGUSR2, lambda *_: leave(7))
        train(tmp_path / 'run', sender('on_evaluation_batch_end', 4, signal.SIGUSR2))

    assert forked(check) == 7
    assert [(x['state'], x['iteration']) for x in jobs.read(tmp_path / 'run')] == [
        ('interrupted', 4)
    ]
    assert_resumes_as_the_reference(tmp_path)


def train_on_a_rank(folder, hook=()):
    trainer = make(folder, stop=6, checkpoint_trigger=every(4))
    trainer.register_validation_hook(pt.data.Loader(examples(4)))
    trainer.register_hook([*drawing(), hook])
    trainer.train(pt.data.Loader(examples(20)))


def test_a_handler_that_returns_on_one_rank(tmp_path):
    def run(rank):
        seen = []
        signal.signal(signal.SIGUSR2, lambda *_: seen.append(load(tmp_path / 'run')['iteration']))
        hook = sender('on_evaluation_batch_end', 4, signal.SIGUSR2) if rank else ()
        train_on_a_rank(tmp_path / 'run', hook)
        train_on_a_rank(tmp_path / 'reference')
        return seen

    assert all_succeed(2, run) == [[], [4]]
    assert_ends_alike(tmp_path)


@pytest.mark.parametrize(('leaver', 'ends_at_once'), [(0, False), (0, True), (1, True)])
def test_a_handler_that_leaves_on_one_rank_interrupts_all(tmp_path, leaver, ends_at_once):
    def run(rank):
        if ends_at_once and rank == leaver and (child := os.fork()):
            return SystemExit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        leave = os._exit if ends_at_once else sys.exit
        signal.signal(signal.SIGUSR2, lambda *_: rank == leaver and leave(7))
        return train_on_a_rank(tmp_path, sender('post_step', 1, signal.SIGUSR2))

    expected = [(pt.TrainingInterrupted, 128 + signal.SIGUSR2)] * 2
    expected[leaver] = (SystemExit, 7)
    assert [(type(x), x.args[0]) for x in on_ranks(2, run)] == expected
    assert jobs.read(tmp_path)[-1]['state'] == 'interrupted' and load(tmp_path)['iteration'] == 2


def test_training_in_a_thread(tmp_path):
    thread = threading.Thread(target=make(tmp_path).train, args=(examples(4),))
    thread.start()
    thread.join()
    assert 'ckpt_4.pth' in listing(tmp_path)


def test_the_code_after_train_does_not_run_and_the_process_ends(tmp_path):
    path = script(
        tmp_path / 'train.py',
        f"""
        import os
        from tests.train.test_signals import *
        os.setpgid(0, 0)
        trainer = make({str(tmp_path)!r}, stop=99)
        trainer.register_hook(sender('post_step', 1, send=os.killpg))
        data = sources.loader(num_workers=2, persistent_workers=True)
        trainer.train(data)
        print('evaluating')
        """,
    )
    result = python(path, status=143)
    assert 'evaluating' not in result.stdout and 'Traceback' not in result.stderr


def test_a_signal_within_a_hooks_own_evaluation_is_saved(tmp_path):
    evaluates = on(on_train_epoch_end=lambda t: t.evaluate(examples(2)))
    assert forked(train, tmp_path, [evaluates, sender('on_evaluation_batch_end', 3)]) == 143
    assert load(tmp_path)['iteration'] == 3
