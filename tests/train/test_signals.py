import os
import signal
import threading
import time

import pytest

import padertrainer as pt
from padertrainer.train import hooks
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
    train(tmp_path / 'run', seed=1, **options)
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
    [(signal.SIGXCPU, pt.TrainingInterrupted), (signal.SIGINT, KeyboardInterrupt)],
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


def test_a_users_handler_is_respected(tmp_path):
    def check():
        calls = []
        signal.signal(signal.SIGUSR1, lambda *_: calls.append(1))
        train(tmp_path, sender('post_step', 1, signal.SIGUSR1))
        assert calls == [1]

    assert forked(check) == 0
    assert load(tmp_path)['iteration'] == 7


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
