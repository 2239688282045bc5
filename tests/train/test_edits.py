"""What you changed in the script takes effect, and all else goes on from the checkpoint."""

import contextlib
import math
import os

import lazy_dataset
import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler as schedulers
from torch.utils.data import DataLoader

import padertrainer as pt
from padertrainer.history.record import Record
from padertrainer.train import hooks
from tests.helpers import (
    Net,
    Scored,
    assert_equal,
    every,
    examples,
    link,
    listing,
    load,
    make,
    on,
    oracle,
    rate,
    weights,
)
from tests.ranks.launch import all_succeed


def stepped(build):
    return lambda x: hooks.LRSchedulerHook(build(x), every(1))


def cosine(length):
    return stepped(lambda x: schedulers.CosineAnnealingLR(x, length))


def annealing(end):
    return lambda _: hooks.LRAnnealingHook(every(1), [(end, 0.1)], 'iteration')


def build(folder, stop, schedule=None, halves_at=(), **settings):
    """It halves the rate, by a rollback, after the batches in `halves_at`."""
    optimizer = pt.optimizer.AdamW(**{'lr': 0.01, **settings})
    trainer = make(folder, optimizer=optimizer, stop=stop, checkpoint_trigger=every(2))
    trainer.register_hook([schedule(optimizer.optimizer)] if schedule else [])
    trainer.register_hook(
        on(on_train_batch_end=lambda t, x: x['id'] in halves_at and t.roll_back('latest', 0.5))
    )
    return trainer


def job(*arguments, **options):
    (trainer := build(*arguments, **options)).train(examples(40), resume='auto')
    return trainer


def rates(folder):
    return pt.io.read_history(folder)['lr']


SCHEDULES = {
    'none': (None, None),
    'cosine': (cosine(8), cosine(16)),
    'annealing': (annealing(6), annealing(12)),
    'lambda': tuple(
        stepped(lambda x, n=n: schedulers.LambdaLR(x, lambda i: (i + 1) / n)) for n in (20, 30)
    ),
    'one cycle': tuple(
        stepped(lambda x, n=n: schedulers.OneCycleLR(x, 0.1, total_steps=n)) for n in (14, 20)
    ),
    'added': (None, cosine(16)),
    'removed': (cosine(8), None),
    'another kind': (annealing(6), stepped(lambda x: schedulers.StepLR(x, 3, 0.5))),
}


@pytest.mark.parametrize('name', SCHEDULES)
@pytest.mark.parametrize('lr', [0.01, 0.002])
def test_a_new_schedule_runs_as_if_from_the_start_times_the_back_offs(tmp_path, name, lr):
    old, new = SCHEDULES[name]
    job(tmp_path / 'edited', 6, old, halves_at=[2])
    job(tmp_path / 'edited', 9, new, lr=lr)
    job(tmp_path / 'edited', 12, new, lr=lr)
    job(tmp_path / 'new', 12, new, lr=lr)
    assert rates(tmp_path / 'edited')[6:] == pytest.approx(0.5 * rates(tmp_path / 'new')[6:])


@pytest.mark.parametrize('name', ['none', 'cosine', 'annealing', 'one cycle'])
def test_a_new_rate_keeps_the_schedule_and_a_rollback_keeps_the_change(tmp_path, capsys, name):
    def go_back(trainer, example):
        if example['id'] == 7:
            trainer.roll_back('ckpt_2.pth')

    schedule = SCHEDULES[name][1]
    job(tmp_path / 'edited', 6, SCHEDULES[name][name == 'annealing'])
    trainer = build(tmp_path / 'edited', 10, schedule, lr=0.002, weight_decay=0.3)
    trainer.register_hook(on(on_train_batch_end=go_back))
    trainer.train(examples(40), resume=True)
    job(tmp_path / 'new', 10, schedule, lr=0.002)
    assert rates(tmp_path / 'edited')[2:] == pytest.approx(rates(tmp_path / 'new')[2:])
    assert trainer.optimizer.optimizer.param_groups[0]['weight_decay'] == 0.3
    assert capsys.readouterr().out.count('optimizer.weight_decay changed from 0.01 to 0.3.') == 1
    (event,) = Record(tmp_path / 'edited').events_before(99, 'change')
    assert event['iteration'] == 6 and event['changes']['optimizer.weight_decay'] == [0.01, 0.3]
    assert load(tmp_path / 'edited')['provenance']['settings']['optimizer.weight_decay'] == 0.3


def test_each_group_takes_its_own_change(tmp_path):
    for stop, first in ((4, 0.001), (8, 0.004)):
        trainer = job(tmp_path, stop, annealing(4), groups=[{'params': 'first.*', 'lr': first}])
    assert [x['lr'] for x in trainer.optimizer.optimizer.param_groups] == pytest.approx(
        [0.001, 0.0004]
    )


def test_a_plateau_scheduler_keeps_its_counts(tmp_path):
    for stop, patience in ((6, 9), (8, 3)):
        trainer = make(tmp_path, lambda: Scored([1] * 9), stop=stop, checkpoint_trigger=every(2))
        trainer.register_validation_hook(examples(1), 'score')
        plateau = schedulers.ReduceLROnPlateau(trainer.optimizer.optimizer, patience=patience)
        trainer.register_hook(hooks.LRSchedulerHook(plateau, metric='score'))
        trainer.train(examples(20), resume='auto')
        assert rate(trainer) == pytest.approx(0.01 if stop == 6 else 0.001)


@pytest.mark.parametrize('name', ['none', 'cosine', 'annealing'])
def test_a_notebook_trains_on_with_the_same_trainer(tmp_path, capsys, name):
    schedule = SCHEDULES[name][1]
    trainer = job(tmp_path / 'parts', 6, schedule, halves_at=[2])
    trainer.stop_trigger = every(12)
    trainer.train(examples(40), resume=True)
    assert trainer.stop_trigger == every(12) and capsys.readouterr().out.count(' changed from') == 1
    assert_equal(weights(trainer), weights(job(tmp_path / 'whole', 12, schedule, halves_at=[2])))


def test_a_notebook_assigns_a_rate_and_a_new_scheduler(tmp_path):
    trainer = job(tmp_path / 'a', 6, halves_at=[2])
    trainer.optimizer.optimizer.param_groups[0]['lr'], trainer.stop_trigger = 0.001, every(8)
    trainer.train(examples(40), resume=True)
    assert rate(trainer) == pytest.approx(0.001)

    trainer = job(tmp_path / 'b', 8, cosine(8), halves_at=[2])
    trainer.hooks[3], trainer.stop_trigger = cosine(16)(trainer.optimizer.optimizer), every(12)
    trainer.train(examples(40), resume=True)
    assert rate(trainer) == pytest.approx(0.005 * (1 + math.cos(math.pi * 12 / 16)) / 2)


def test_an_assigned_checkpoint_trigger_moves_the_validation_too(tmp_path):
    trainer = make(tmp_path, stop=4)
    trainer.register_validation_hook(examples(1), max_checkpoints=None)
    trainer.checkpoint_trigger = every(2)
    trainer.register_hook(
        on(
            on_train_end=lambda t: None,
            post_optimize=lambda t, _: refusals.append(
                pytest.raises(RuntimeError, setattr, t, 'stop_trigger', every(9))
            ),
        )
    )
    refusals = []
    trainer.train(examples(30))
    assert len(trainer.hooks[3].ckpt_ranking) == 3 and len(refusals) == 4
    with pytest.raises(ValueError, match='summary_trigger=3 is not valid'):
        trainer.summary_trigger = 3


@pytest.mark.filterwarnings('ignore:The checkpoint does not say how much')
def test_padertorchs_checkpoint_keeps_its_values_until_the_script_changes(tmp_path):
    with oracle() as padertorch:

        class Theirs(Net, padertorch.Model):
            pass

        theirs = padertorch.Trainer(
            Theirs(), tmp_path, padertorch.optimizer.Adam(lr=0.004), stop_trigger=every(2)
        )
        theirs.train(examples(9), device='cpu', progress_bar=False)
    for stop, lr, expected in ((3, 0.01, 0.004), (4, 0.01, 0.004), (5, 0.005, 0.002)):
        trainer = make(tmp_path, optimizer=pt.optimizer.Adam(lr=lr), stop=stop)
        trainer.train(examples(9), resume=True)
        assert rate(trainer) == pytest.approx(expected)
        assert stop == 5 or load(tmp_path)['provenance']['settings']['optimizer.lr'] == 0.004


class Items:
    def __init__(self, start=0, rng=None, error=0):
        self.start, self.rng, self.error = start, rng, error

    def __len__(self):
        return 4

    def __getitem__(self, index):
        x = np.full(3, self.start + index + np.random.rand(), 'f') * np.float32(1 + self.error)
        return {'x': x + np.float32(self.rng.random() if self.rng else 0), 'y': x[:1]}


def loader(size=2, workers=0, **options):
    return lambda: pt.data.Loader(Items(**options), size, workers=workers)


def with_own_noise():
    return pt.data.Loader(Items(rng=np.random.default_rng()), 2)


def seeded_noise(start):
    return lambda: pt.data.Loader(Items(start, np.random.default_rng(0)), 2)


def pipeline(size=2, below=6):
    items = lazy_dataset.new(examples(8)).shuffle(reshuffle=True).filter(lambda x: x['id'] < below)
    return lambda: items.batch(size).map(lambda batch: batch[0])


def by_path(start):
    def read(paths):
        return examples(1, int(paths[0][0]))[0]

    return lambda: DataLoader([f'{start}/a.wav'], collate_fn=read)


def sampled(indices):
    return lambda: DataLoader(Items(), 2, sampler=indices)


VALIDATIONS = {
    'other items with own noise': (seeded_noise(0), seeded_noise(5), True),
    'another filter': (pipeline(), pipeline(below=7), True),
    'other batches of a pipeline': (pipeline(), pipeline(3), False),
    'another folder': (by_path(1), by_path(2), True),
    'another sampler': (sampled([0, 1]), sampled([2, 3]), True),
    'another list': (lambda: examples(2), lambda: examples(2, 9), True),
    'other items': (loader(), loader(start=5), True),
    'other items in a worker': (loader(workers=1), loader(workers=1, start=5), True),
    'another order': (lambda: examples(5), lambda: examples(5)[::-1], False),
    'another batch size': (loader(), loader(4, workers=1), False),
    'other last bits': (loader(), loader(error=1e-6), False),
    'random': (with_own_noise, with_own_noise, False),
}


@pytest.mark.parametrize('name', VALIDATIONS)
def test_other_validation_data_ranks_anew(tmp_path, capsys, name):
    *sources, is_other = VALIDATIONS[name]
    for stop, scores, source in zip((5, 8), ([2, 1, 3, 3], [9, 8, 7]), sources, strict=True):
        trainer = make(tmp_path, lambda: Scored(scores), stop=stop, checkpoint_trigger=every(2))
        trainer.register_validation_hook(source(), 'score', early_stopping_patience=3)
        trainer.train(examples(20), resume='auto')
    assert link(tmp_path, 'best_score') == ('ckpt_8.pth' if is_other else 'ckpt_2.pth')
    assert capsys.readouterr().out.count('Hook.data changed') == is_other
    former = [
        torch.load(x)['iteration'] for x in tmp_path.glob('checkpoints/ckpt_former_best_score*')
    ]
    assert former == [2] * is_other


def test_other_loss_weights_take_effect_under_annealing_and_rank_anew(tmp_path):
    class Two(Scored):
        def review(self, example, output):
            return {'losses': {'fit': output.square().mean(), 'size': output.abs().mean()}}

    first = {'fit': 1, 'size': 0.1}
    for stop, weights_, best in ((2, first, 0), (4, first, 0), (6, {'fit': 1, 'size': 0.4}, 4)):
        trainer = make(
            tmp_path,
            lambda: Two(range(stop, 99)),
            stop=stop,
            loss_weights=weights_,
            checkpoint_trigger=every(2),
        )
        trainer.register_hook(
            hooks.LossWeightAnnealingHook(every(1), [(2, 0.5)], 'iteration', 'size')
        )
        trainer.register_validation_hook(examples(1), 'score')
        trainer.train(examples(20), resume='auto')
        assert link(tmp_path, 'best_score') == f'ckpt_{best}.pth'
        assert trainer.loss_weights['size'] == pytest.approx(0.2 if best else 0.05)


def test_hparams_and_the_models_config_are_named(tmp_path, capsys):
    make(tmp_path, lambda: Net.new(), stop=2, hparams={'snr': 5}).train(examples(9))
    trainer = make(tmp_path, lambda: Net.new({'dropout': 0.1}), hparams={'snr': 5, 'room': 'small'})
    trainer.train(examples(9), resume=True)
    said = capsys.readouterr().out
    assert 'model.dropout changed from 0.3 to 0.1' in said and 'snr' not in said
    assert "hparams.room changed from None to 'small'" in said


# The start of a run


def start(folder, fails=False, resume='auto', init_from=None, branch_from=None, **options):
    trainer = make(folder, **options)
    trainer.register_hook(on(on_train_batch_start=lambda *_: 1 / (not fails)))
    if init_from:
        trainer.init_from(init_from)
    with pytest.raises(ZeroDivisionError) if fails else contextlib.nullcontext():
        trainer.train(examples(9), resume=resume, branch_from=branch_from)
    return weights(trainer)


@pytest.mark.parametrize('how', ['init_from', 'branch_from'])
def test_another_origin_wins_at_the_start_and_is_refused_later(tmp_path, how):
    start(tmp_path / 'a', stop=2)
    start(tmp_path / 'b', stop=3, seed=1)
    start(tmp_path / 'run', fails=True, **{how: tmp_path / 'a'})
    wanted = start(tmp_path / 'wanted', **{how: tmp_path / 'b'})
    assert_equal(start(tmp_path / 'run', **{how: tmp_path / 'b'}), wanted)
    assert listing(tmp_path / 'run') == listing(tmp_path / 'wanted')
    with pytest.raises(ValueError, match=f'leave {how} out'):
        start(tmp_path / 'run', **{how: tmp_path / 'a'})
    with pytest.raises(ValueError, match='began without it'):
        start(tmp_path / 'a', **{how: tmp_path / 'b'})
    start(tmp_path / 'run', stop=6, **{how: (tmp_path / 'b').rename(tmp_path / 'moved')})


def test_a_start_that_the_script_cannot_make_again_is_resumed(tmp_path):
    start(tmp_path / 'a', seed=5)
    wanted = start(tmp_path / 'wanted', init_from=tmp_path / 'a')
    start(tmp_path / 'run', fails=True, init_from=tmp_path / 'a')
    (tmp_path / 'copy/checkpoints').mkdir(parents=True)
    os.link(tmp_path / 'run/checkpoints/ckpt_0.pth', tmp_path / 'copy/checkpoints/ckpt_0.pth')
    assert_equal(start(tmp_path / 'copy', seed=1), wanted)
    assert_equal(start(tmp_path / 'run', resume=True, seed=1), wanted)


@pytest.mark.parametrize('target', ['ckpt_2.pth', 'ckpt_4.pth'])
def test_a_link_to_an_earlier_file_is_never_ignored(tmp_path, target):
    job(tmp_path, 6)
    (latest := tmp_path / 'checkpoints/ckpt_latest.pth').unlink()
    latest.symlink_to(target)
    before = listing(tmp_path)
    with pytest.raises(ValueError, match=f'branch_from=.*{target}'):
        job(tmp_path, 8)
    (trainer := build(tmp_path, 8)).load_checkpoint()
    assert f'ckpt_{trainer.iteration}.pth' == target and listing(tmp_path) == before


@pytest.mark.parametrize('validates', [False, True])
def test_a_job_without_an_update_changes_no_weights_on_disk(tmp_path, capsys, validates):
    def train(stop):
        trainer = make(tmp_path, stop=stop, checkpoint_trigger=every(4))
        if validates:
            trainer.register_validation_hook(examples(1))
        nudge = on(
            pre_step=lambda t: t.model.last.bias.data.add_(1),
            on_train_end=lambda t: t.save_checkpoint(),
        )
        trainer.register_hook(nudge)
        trainer.train(examples(9), resume='auto')
        return {name: load(tmp_path, name[5:-4])['model'] for name in listing(tmp_path)}

    assert_equal(train(6), train(2))
    said = capsys.readouterr().out
    assert 'had already finished after 6 updates' in said and 'Resuming' not in said


# Nothing stale


@pytest.mark.parametrize('names', [['frames'], []])
def test_a_count_that_is_no_longer_given_is_dropped(tmp_path, names):
    def train(names, limit):
        class Counts(Net):
            def review(self, example, output):
                counts = dict.fromkeys([*names, *['rare'] * (example['id'] == 1)], 1)
                return {**super().review(example, output), 'counts': counts}

        trainer = make(tmp_path, Counts, stop=(limit, 'counts/tokens'))
        trainer.train(examples(99), resume='auto')
        return trainer.counts

    train(['tokens'], 4)
    assert train(['tokens'], 60) == {'tokens': 60, 'rare': 1}
    with pytest.raises(ValueError, match="'counts/tokens' is in use"):
        train(names, 70)


def test_a_revisit_uses_the_settings_of_its_update_and_cannot_rewind_the_run(tmp_path):
    job(tmp_path, 5)
    job(tmp_path, 8, lr=0.1)
    losses, trainer = pt.io.read_history(tmp_path)['loss'], build(tmp_path, 8, lr=0.1)
    for iteration in (3, 5, 7):
        assert trainer.revisit(examples(40), iteration)[0]['loss'] == pytest.approx(
            losses[iteration]
        )
    with pytest.raises(RuntimeError, match='would rewind the run'):
        trainer.save_checkpoint()
    for name in ('ckpt_5.pth', 'ckpt_6.pth'):
        (tmp_path / 'checkpoints' / name).unlink()
    with pytest.raises(ValueError, match='changed optimizer.lr at iteration 5'):
        trainer.revisit(examples(40), 7)


def test_ranks_take_a_change_alike(tmp_path):
    def train(_):
        job(tmp_path, 4, cosine(8), halves_at=[5])
        return rate(job(tmp_path, 8, cosine(16), lr=0.1))

    assert all_succeed(2, train) == [pytest.approx(0.025)] * 2


def test_a_changed_schedule_is_no_change_of_the_hooks(tmp_path, capsys):
    for stop, gamma in ((2, 0.5), (4, 0.9)):
        trainer = make(tmp_path, stop=stop)
        decay = torch.optim.lr_scheduler.ExponentialLR(trainer.optimizer.optimizer, gamma)
        trainer.register_hook(hooks.LRSchedulerHook(decay, every(1)))
        trainer.train(examples(4), resume='auto')
    said = capsys.readouterr().out
    assert 'gamma changed from 0.5 to 0.9' in said and 'hooks have changed' not in said


def test_a_changed_schedule_keeps_a_plateaus_reductions(tmp_path):
    for stop, gamma in ((4, 0.9), (5, 0.8)):
        trainer = make(tmp_path, lambda: Scored([1, 2, 2]), stop=stop, checkpoint_trigger=every(4))
        trainer.register_validation_hook(examples(1), 'score')
        optimizer = trainer.optimizer.optimizer
        decay = hooks.LRSchedulerHook(schedulers.ExponentialLR(optimizer, gamma), every(1))
        plateau = schedulers.ReduceLROnPlateau(optimizer, patience=0)
        trainer.register_hook([decay, hooks.LRSchedulerHook(plateau, metric='score')])
        trainer.train(examples(9), resume='auto')
    assert rate(trainer) == pytest.approx(0.01 * 0.1 * 0.8**5)


@pytest.mark.parametrize(
    'build', [lambda o: schedulers.StepLR(o, 2), lambda o: schedulers.LambdaLR(o, lambda n: 0.9**n)]
)
def test_a_rate_that_is_raised_from_zero_follows_its_schedule(tmp_path, build):
    for stop, lr in ((4, 0), (6, 0.01)):
        groups = [{'params': 'first.*', 'lr': lr}]
        trainer = make(tmp_path, optimizer=pt.optimizer.Adam(lr=0.01, groups=groups), stop=stop)
        trainer.register_hook(hooks.LRSchedulerHook(build(trainer.optimizer.optimizer), every(1)))
        trainer.train(examples(9), resume='auto')
    one, other = (group['lr'] for group in trainer.optimizer.optimizer.param_groups)
    assert one == pytest.approx(other) and 0 < one < 0.006
