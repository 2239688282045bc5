import ctypes
import re
import time

import pytest

import padertrainer as pt
from padertrainer.train import hooks
from tests.helpers import Net, Unsized, examples, forked, make, on
from tests.ranks.launch import all_succeed


def reports(capfd):
    return re.findall(
        r'Rank (\d) has finished no batch for 1 s, and is in: (.*?)\.', capfd.readouterr().err
    )


def test_it_names_each_stall_once(tmp_path, capfd):
    def stall(*_):
        """Until it is reported, however slow the machine."""
        for _ in range(300):
            time.sleep(0.1)
            if found := reports(capfd):
                return seen.extend(activity for _, activity in found)

    class Stalls(Net):
        def forward(self, example):
            output = super().forward(example)
            if example['id'] in (1, 9):
                stall()
            if example['id'] == 2:
                output.register_hook(stall)
            return output

    def source():
        yield from examples(3)
        stall()
        yield from examples(2, 3)

    trainer, seen = make(tmp_path, Stalls), []
    validation = hooks.ValidationHook(lambda iteration, epoch: iteration == 4, examples(1, 9))
    trainer.register_hook([hooks.WatchdogHook(1), validation])
    trainer.register_hook(on(on_save_checkpoint=lambda t, _: t.iteration and stall()))
    trainer.train(source())
    assert seen == [
        'forward',
        'backward',
        'loading data',
        'validation',
        'saving or loading a checkpoint',
    ]


def test_validated_and_replayed_examples_are_progress(tmp_path, capfd):
    class Slow(Unsized):
        def __iter__(self):
            for example in self.items:
                time.sleep(delay)
                yield example

    for stop, delay in ((60, 0), (61, 0.05)):  # noqa: B007
        trainer = make(tmp_path, stop=stop)
        trainer.register_hook(hooks.WatchdogHook(2.5))
        trainer.register_validation_hook(Slow(examples(60)))
        trainer.train(Slow(examples(70)), resume='auto')
    assert 'finished no batch' not in capfd.readouterr().err


def test_it_ends_a_process_whose_native_code_holds_the_lock(tmp_path, capfd):
    def deadlock(trainer, example):
        libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
        libc.pthread_mutex_lock(mutex), libc.pthread_mutex_lock(mutex)

    def train():
        trainer = make(tmp_path)
        trainer.register_hook([hooks.WatchdogHook(1, exit=True), on(on_train_batch_end=deadlock)])
        trainer.train(examples(2))

    assert forked(train) == 62
    assert 'in deadlock' in capfd.readouterr().err


def test_each_rank_reports(tmp_path, capfd):
    def train(rank):
        trainer = make(tmp_path)
        pause = on(pre_step=lambda t: rank and t.iteration == 2 and time.sleep(4))
        trainer.register_hook([hooks.WatchdogHook(1), pause])
        trainer.train(pt.data.shard(examples(20)))

    all_succeed(2, train)
    assert {('0', 'a collective'), ('1', 'a hook')} <= set(reports(capfd))


def test_bad_arguments():
    with pytest.raises(ValueError, match='seconds=0'):
        hooks.WatchdogHook(0)
    with pytest.raises(ValueError, match='lr_factor=0'):
        hooks.RollbackHook(lr_factor=0)
