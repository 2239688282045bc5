"""No finished work is lost, and a file is deleted only by whatever has kept it."""

import os
import signal
import time

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import padertrainer as pt
from padertrainer.train import hooks
from padertrainer.train.saving import checkpoints
from tests.helpers import (
    Net,
    Scored,
    assert_equal,
    curves,
    every,
    example,
    examples,
    forked,
    listing,
    load,
    make,
    on,
    weights,
)
from tests.ranks.launch import all_succeed, on_ranks


def numbers(folder):
    return sorted(int(x[5:-4]) for x in listing(folder) if x[5:-4].isdigit())


def minutes_an_update(monkeypatch, trainer, minutes):
    real = time.monotonic
    monkeypatch.setattr(
        time, 'monotonic', lambda: real() + 60 * minutes * max(trainer.iteration, 0)
    )


@pytest.mark.parametrize('validates', [False, True])
def test_timed_saves_replace_each_other_and_change_nothing(tmp_path, monkeypatch, validates):
    def train(name, minutes):
        trainer, seen = make(tmp_path / name, stop=(2, 'epoch')), {}
        if validates:
            trainer.register_validation_hook(examples(2))
        trainer.register_hook(
            on(on_train_batch_start=lambda t, _: seen.update({t.iteration: numbers(t.storage_dir)}))
        )
        with monkeypatch.context() as patch:
            minutes_an_update(patch, trainer, minutes)
            trainer.train(examples(10))
        return weights(trainer), seen

    (fast, _), (slow, seen) = train('fast', 0), train('slow', 4)
    assert [seen[i] for i in (3, 4, 7, 8)] == [[0], [0, 4], [0, 4], [0, 8]]
    assert_equal(fast, slow)
    assert listing(tmp_path / 'fast') == listing(tmp_path / 'slow')
    assert curves(tmp_path / 'fast')['training/loss'] == curves(tmp_path / 'slow')['training/loss']


def test_slow_saves_come_more_rarely(tmp_path, monkeypatch):
    trainer, saved, pause = make(tmp_path, stop=12), [], iter(range(0, 10**6, 18))
    trainer.register_hook(on(on_checkpoint_saved=lambda t, _: saved.append(t.iteration)))
    monkeypatch.setattr(checkpoints, 'perf_counter', lambda: next(pause))  # 1 % of half an hour
    minutes_an_update(monkeypatch, trainer, 7)
    trainer.train(examples(20))
    assert saved == [0, 5, 10, 12]


def test_ranks_make_a_timed_save_together(tmp_path, monkeypatch):
    def train(rank):
        trainer, saved = make(tmp_path, stop=5), []
        trainer.register_hook(on(on_save_checkpoint=lambda t, _: saved.append(t.iteration)))
        minutes_an_update(monkeypatch, trainer, 8 if rank == 0 else 0)
        trainer.train(examples(20))
        return saved

    assert all_succeed(2, train) == [[0, 2, 4, 5]] * 2


class Files:
    def __init__(self, broken=None, augments=False):
        self.broken, self.augments = broken, augments

    def __len__(self):
        return 10

    def __getitem__(self, index):
        noise = torch.rand(()).item() + np.random.rand() if self.augments else 0
        if index == self.broken:
            raise OSError('the disk is gone')
        return {**example(index), 'x': example(index)['x'] + np.float32(noise)}


SOURCES = {
    'Loader': lambda broken: pt.data.Loader(Files(broken, True), shuffle=False),
    'workers': lambda broken: pt.data.Loader(Files(broken, True), shuffle=False, workers=1),
    'DataLoader': lambda broken: DataLoader(Files(broken), None),
    'augmenting DataLoader': lambda broken: DataLoader(Files(broken, True), None),
}


def with_a_drawing_hook(folder):
    trainer = make(folder, stop=(2, 'epoch'), summary_trigger=every(4))
    trainer.register_hook(on(pre_step=lambda t: t.model.last.bias.data.add_(torch.rand(()) / 99)))
    return trainer


@pytest.mark.parametrize('source', SOURCES)
def test_an_error_in_loading_costs_no_update(tmp_path, source):
    whole = with_a_drawing_hook(tmp_path / 'whole')
    whole.train(SOURCES[source](None))
    with pytest.raises(OSError, match='the disk is gone'):
        with_a_drawing_hook(tmp_path / 'parts').train(SOURCES[source](7))
    assert numbers(tmp_path / 'parts') == [0, 7]
    resumed = with_a_drawing_hook(tmp_path / 'parts')
    resumed.train(SOURCES[source](None), resume=True)
    assert_equal(weights(resumed), weights(whole))
    assert (
        curves(tmp_path / 'parts')['training/loss'] == curves(tmp_path / 'whole')['training/loss']
    )


def test_half_an_update_is_never_saved(tmp_path):
    with pytest.raises(OSError):
        make(tmp_path, virtual_minibatch_size=2, stop=9).train(SOURCES['Loader'](7))
    assert numbers(tmp_path) == [0]


def test_an_error_in_loading_on_one_rank_saves_on_all(tmp_path):
    def train(name, broken):
        trainer = make(tmp_path / name, stop=(2, 'epoch'))
        trainer.train(SOURCES['augmenting DataLoader'](broken), resume='auto')
        return weights(trainer)

    first, second = on_ranks(2, lambda _: train('parts', 7))
    assert isinstance(second, OSError) and 'Rank 1 has raised OSError' in str(first)
    assert numbers(tmp_path / 'parts') == [0, 3]
    assert_equal(*all_succeed(2, lambda _: [train(x, None) for x in ('parts', 'whole')])[0])


def test_an_error_in_a_validation_costs_no_update(tmp_path):
    def train(name, fails):
        trainer, held_out = make(tmp_path / name, stop=(2, 'epoch')), Files()
        trainer.register_validation_hook(pt.data.Loader(held_out))
        trainer.register_hook(on(post_optimize=lambda *_: setattr(held_out, 'broken', fails)))
        trainer.train(examples(5), resume='auto')
        return weights(trainer), curves(tmp_path / name)['validation/loss']

    with pytest.raises(OSError):
        train('parts', 3)
    assert load(tmp_path / 'parts')['iteration'] == 5
    assert_equal(train('parts', None), train('whole', None))


@pytest.mark.parametrize('number', [signal.SIGKILL, signal.SIGTERM])
def test_an_interrupted_run_logs_the_points_of_the_whole_one(tmp_path, number):
    import torchmetrics

    class Counts(Net):
        def __init__(self):
            super().__init__()
            self.largest = torchmetrics.MaxMetric()

        def review(self, example, output):
            self.largest.update(-example['id'])
            return {**super().review(example, output), 'scalars': {'largest': self.largest}}

    def train(name, at=None):
        trainer = make(
            tmp_path / name, Counts, stop=13, summary_trigger=every(10), checkpoint_trigger=every(4)
        )
        trainer.register_hook(on(post_step=lambda t, *_: t.log('items', 4, reduce='sum')))
        trainer.register_hook(
            on(post_optimize=lambda t, _: t.iteration == at and os.kill(os.getpid(), number))
        )
        trainer.train(examples(30), resume='auto')
        return {k: x for k, x in curves(tmp_path / name).items() if '_timings' not in k}

    assert forked(train, 'parts', 8) != 0
    assert train('parts') == (whole := train('whole'))
    assert whole['training/items'] == [(10, 40), (13, 12)]
    assert whole['training/largest'] == [(10, 0), (13, -10)]


def test_an_extended_run_counts_nothing_twice(tmp_path):
    for stop in (4, 12):
        trainer = make(tmp_path, stop=stop, summary_trigger=every(10), checkpoint_trigger=every(4))
        trainer.register_hook(on(post_step=lambda t, *_: t.log('batches', 1, reduce='sum')))
        trainer.train(examples(30), resume='auto')
    assert curves(tmp_path)['training/batches'] == [(4, 4), (10, 6), (12, 2)]


def job(folder, stop, *more, scores=None, **options):
    trainer = make(
        folder, lambda: Scored(scores or []), stop=stop, checkpoint_trigger=every(2), **options
    )
    if scores:
        trainer.register_validation_hook(examples(1), metric='score')
    trainer.register_hook(list(more))
    trainer.train(examples(30), resume='auto')
    return numbers(folder)


def test_an_added_validation_deletes_no_earlier_file(tmp_path):
    assert job(tmp_path, 4) == [0, 2, 4]
    assert job(tmp_path, 10, scores=[1, 2, 3]) == [0, 2, 4, 6, 10]
    assert job(tmp_path, 12, scores=[4], keep_last=1) == [6, 12]


def test_the_files_of_a_hook_outlast_it(tmp_path):
    milestones = lambda: hooks.MilestoneHook(every(4))  # noqa: E731
    assert job(tmp_path, 6, milestones(), keep_last=1) == [0, 4, 6]
    assert job(tmp_path, 10, keep_last=1) == [0, 4, 10]
    assert job(tmp_path, 14, milestones(), keep_last=1) == [0, 4, 12, 14]


def test_the_best_file_outlasts_its_validation(tmp_path):
    assert job(tmp_path, 6, scores=[5, 1, 3, 3]) == [2, 6]
    (tmp_path / 'checkpoints/ckpt_best_score.pth').unlink()
    assert job(tmp_path, 10, keep_last=1) == [2, 10]


@pytest.mark.parametrize('event', ['pre_step', 'post_optimize'])
@pytest.mark.parametrize(('keep_last', 'expected'), [(None, [0, 4, 8]), (1, [0, 8])])
def test_a_save_that_a_hook_has_asked_for_stays(tmp_path, event, keep_last, expected):
    at = 4 if event == 'pre_step' else 3
    saver = on(**{event: lambda t, *_: t.iteration == at and t.save_checkpoint()})
    assert job(tmp_path, 8, saver, scores=[1, 2, 3, 4, 5], keep_last=keep_last) == expected


def test_a_copy_by_hard_links_leaves_the_original_alone(tmp_path):
    def content(folder):
        return {str(x): x.read_bytes() for x in folder.rglob('*') if x.is_file()}

    job(tmp_path / 'a', 4)
    before = content(tmp_path / 'a')
    assert os.system(f'cp -al {tmp_path}/a {tmp_path}/b') == 0
    job(tmp_path / 'b', 8)
    assert content(tmp_path / 'a') == before
