"""Empty examples, a lack of memory, and divergence."""

import math
import os
import random

import pytest
import torch

import padertrainer as pt
from padertrainer import cli
from padertrainer.train import hooks
from padertrainer.train.distributed import reducer
from padertrainer.train.hooks.divergence import Series
from tests.helpers import (
    MODES,
    Net,
    assert_equal,
    curves,
    every,
    examples,
    listing,
    load,
    make,
    on,
    stop_at,
    weights,
)
from tests.ranks.launch import all_succeed
from tests.train.test_guard import Spoiled


class Picky(Net):
    """The examples in `empty` give None, or a weight of 0 and a NaN."""

    def __init__(self, empty=(), wrap=lambda weight, output: weight, nan=math.nan, **options):
        super().__init__(dropout=0, **options)
        self.empty, self.wrap, self.nan = empty, wrap, nan

    def review(self, example, output):
        loss, is_empty = super().review(example, output)['loss'], example['id'] in self.empty
        if is_empty and example['id'] % 2:
            return None
        weight = self.wrap(0 if is_empty else 2, output)
        loss = loss * self.nan if is_empty else loss
        return {'loss': loss, 'weight': weight, 'scalars': {'id': example['id']}}


@pytest.mark.any_device
@pytest.mark.parametrize('options', [{}, {'accumulation': 'mean'}, {'max_skipped_updates': 1}])
def test_an_empty_example_is_as_if_absent(tmp_path, capsys, options):
    empty = {1, 2, 3, 4}  # of the windows 0-1, 2-3, 4-5 and 6-7
    for stop in (2, 4):
        trainer = make(
            tmp_path / 'a', lambda: Picky(empty), stop=stop, virtual_minibatch_size=2, **options
        )
        trainer.register_validation_hook(examples(6))
        trainer.register_hook(on(post_step=lambda t, x, y, z: z['scalars']['loss']))
        trainer.train(examples(8), resume='auto')
    reference = make(tmp_path / 'b', Picky, stop=3, **options)
    reference.register_hook(
        on(pre_step=lambda t: setattr(t, 'virtual_minibatch_size', 1 + t.iteration // 2))
    )
    reference.train([x for x in examples(8) if x['id'] not in empty])
    assert_equal(weights(trainer), weights(reference))
    logged = curves(tmp_path / 'a')
    assert logged['training/skipped_examples'] == [(2, 3), (4, 4)]
    assert logged['training/id'][-1] == (4, 6) and logged['validation/id'][-1] == (4, 2.5)
    assert 'nothing to learn from is left out' in capsys.readouterr().out
    trainer.test_run(examples(8), examples(2))


def test_an_epoch_in_which_none_counts_is_an_error(tmp_path):
    make(tmp_path, lambda: Picky(range(9)), stop=2).train(examples(3))
    with pytest.raises(ValueError, match='No batch of epoch 0 counts'):
        make(tmp_path, lambda: Picky(range(9)), stop=9).train(examples(3), resume=True)


def test_none_from_a_manual_step_is_no_skip(tmp_path):
    class Manual(Net):
        def manual_step(self, trainer, example):
            trainer.backward(self.review(example, self(example))['loss'])
            trainer.apply_gradients()

    make(tmp_path, Manual).train(examples(2))
    assert 'training/skipped_examples' not in curves(tmp_path)


def on_device(weight, output):
    return output.new_full((), weight)


@pytest.mark.cuda
@pytest.mark.parametrize('accumulation', ['sum', 'mean'])
def test_a_weight_on_the_gpu(tmp_path, accumulation):
    def train(name, *arguments, **options):
        options.update(virtual_minibatch_size=2, accumulation=accumulation)
        trainer = make(
            tmp_path / name,
            lambda: Picky(*arguments, norm=False, nan=options.pop('nan', 9)),
            **{k: x for k, x in options.items() if k != 'nan'},
        )
        forbid = lambda t: torch.cuda.set_sync_debug_mode(2 * (1 <= t.iteration < 3))  # noqa: E731
        trainer.register_hook(on(pre_step=forbid))
        try:
            trainer.train([x for x in examples(16) if x['id'] % 2 == 0])
        finally:
            torch.cuda.set_sync_debug_mode(0)
        return weights(trainer)

    torch.testing.assert_close(train('late', {2}, on_device), train('at once', {2}))
    assert curves(tmp_path / 'late')['training/id'] == curves(tmp_path / 'at once')['training/id']
    assert curves(tmp_path / 'late')['training/skipped_examples'] == [(4, 1)]
    for name, empty, nan in (('nan', {2}, math.nan), ('whole', {0, 2}, 9)):
        with pytest.raises((RuntimeError, ValueError), match='Give it as a Python number'):
            train(name, empty, on_device, nan=nan)
        assert load(tmp_path / name)['iteration'] == 0


@pytest.mark.parametrize('mode', MODES)
def test_empty_examples_on_some_or_all_ranks(tmp_path, mode):
    def train(name, window):
        options = {'virtual_minibatch_size': window, 'accumulation': 'mean', 'parallel': mode}
        trainer = make(tmp_path / name, lambda: Picky({1, 2, 4, 5}, norm=False), **options)
        trainer.train(pt.data.shard(examples(8)))
        return weights(trainer)

    first, second = all_succeed(2, lambda rank: train('two', 1))
    assert_equal(first, second)
    torch.testing.assert_close(first, train('one', 2))
    assert curves(tmp_path / 'two')['training/skipped_examples'] == [(4, 4)]
    assert load(tmp_path / 'two')['optimizer']['state'][0]['step'] == 3


class Greedy(Net):
    """The examples in `large` run out of memory while they have more rows than `fitting`."""

    def __init__(self, large=(), where='forward', fitting=1):
        super().__init__(dropout=0, norm=False)
        self.large, self.where, self.fitting = large, where, fitting
        self.register_buffer('rows', torch.zeros(()))

    def forward(self, example):
        def run_out(*_):
            raise torch.OutOfMemoryError('CUDA out of memory.')

        self.rows += len(example['x']) * self.training
        hidden = self.first(example['x']).tanh()
        if example['id'] in self.large and len(hidden) > self.fitting:
            hidden.register_hook(
                run_out
            ) if self.where == 'backward' and self.training else run_out()
        return self.last(hidden)

    def review(self, example, output):
        extras = {'weight': len(output), 'buffers': {'rows': len(output)}}
        return {**super().review(example, output), **extras}

    def modify_summary(self, summary):
        summary['scalars']['rows'] = sum(summary['buffers'].pop('rows', ()))
        return super().modify_summary(summary)


class Splits(Greedy):
    def split_example(self, example):
        cut = (len(example['x']) + 2) // 3
        spans = [slice(cut), slice(cut, None)][: len(example['x'])]
        return [{**example, 'x': example['x'][s], 'y': example['y'][s]} for s in spans]


def greedy_run(folder, model, stops=(4,), window=2, **options):
    for stop in stops:
        options.update(stop=stop, virtual_minibatch_size=window, accumulation='mean')
        trainer = make(folder, model, pt.optimizer.SGD(lr=0.1), **options)
        trainer.register_validation_hook(pt.data.shard(examples(3)))
        trainer.train(pt.data.shard(examples(8)), resume='auto')
    return weights(trainer)


@pytest.mark.parametrize('where', ['forward', 'backward'])
def test_a_split_update_equals_the_whole_one(tmp_path, capsys, where):
    split = greedy_run(tmp_path / 'a', lambda: Splits({1, 2, 7}, where))
    torch.testing.assert_close(split, greedy_run(tmp_path / 'whole', Splits))
    assert_equal(split, greedy_run(tmp_path / 'b', lambda: Splits({1, 2, 7}, where), (1, 4)))
    ours, whole = curves(tmp_path / 'a'), curves(tmp_path / 'whole')
    for tag in ('training/loss', 'training/rows', 'validation/loss', 'validation/rows'):
        torch.testing.assert_close(ours[tag], whole[tag], rtol=1e-5, atol=0)
    assert curves(tmp_path / 'b')['training/split_examples'][-1] == (4, 3)
    assert 'out of memory and is split' in capsys.readouterr().out
    assert not (tmp_path / 'a/log').exists()


@pytest.mark.parametrize('where', ['forward', 'backward'])
def test_what_cannot_be_split_is_dropped_or_explained(tmp_path, capsys, where):
    dropped = greedy_run(tmp_path / 'a', lambda: Splits({5}, where, 0), max_skipped_updates=1)
    reference = make(
        tmp_path / 'b',
        Greedy,
        pt.optimizer.SGD(lr=0.1),
        3,
        virtual_minibatch_size=2,
        accumulation='mean',
    )
    reference.train([x for x in examples(8) if x['id'] not in (4, 5)])
    assert_equal(dropped, weights(reference))
    assert curves(tmp_path / 'a')['training/skipped_updates'] == [(4, 1)]
    assert 'out of memory, so the update is dropped' in capsys.readouterr().out
    message = r"example\['x'\] \(4, 3\).*split_example.*max_skipped_updates"
    with pytest.raises(torch.OutOfMemoryError, match=message):
        greedy_run(tmp_path / 'c', lambda: Greedy({5}, where))
    with pytest.raises(torch.OutOfMemoryError, match=r'limit \(max_skipped_updates=1\)'):
        greedy_run(tmp_path / 'd', lambda: Greedy({3, 5}, where), max_skipped_updates=1)
    assert not (tmp_path / 'c/log').exists()


@pytest.mark.parametrize('bucket_bytes', [1, 10**6])
@pytest.mark.parametrize('where', ['forward', 'backward'])
def test_one_rank_runs_out(tmp_path, monkeypatch, where, bucket_bytes):
    def train(rank):
        split = greedy_run(tmp_path / 'split', lambda: Splits({3, 5}, where))
        return split, greedy_run(
            tmp_path / 'drop', lambda: Greedy({3}, where), max_skipped_updates=1
        )

    monkeypatch.setattr(reducer, 'BUCKET_BYTES', bucket_bytes)
    first, second = all_succeed(2, train)
    assert_equal(first, second)
    whole = greedy_run(tmp_path / 'whole', Splits, window=4)
    torch.testing.assert_close(first[0], {**whole, 'rows': whole['rows'] / 2})
    assert curves(tmp_path / 'drop')['training/skipped_updates'][-1] == (4, 2)


@pytest.mark.cuda(simulated=True)
def test_with_a_real_limit_failed_attempts_free_their_memory(tmp_path, card):
    def train(name):
        pt.seed_everything(0)
        model = Splits()
        model.first, model.last = torch.nn.Linear(3, 2000), torch.nn.Linear(2000, 1)
        trainer = make(tmp_path / name, model, pt.optimizer.SGD(), 2, accumulation='mean')
        trainer.train([{'id': 0, 'x': rows, 'y': rows[:, :1]}] * 2)
        return weights(trainer)

    rows = torch.rand(300, 3)
    whole = train('whole')
    for share in (0.5, 2.5):  # of one activation: it runs out in forward, and in backward
        card.memory.limit = card.memory.live + round(share * 300 * 2000 * 4)
        torch.testing.assert_close(train(str(share)), whole)
        assert curves(tmp_path / str(share))['training/split_examples'] == [(2, 2)]


def fires(values, least=None):
    series = Series(100, 40, 5.0, least)
    return next(((i, series.onset) for i, value in enumerate(values) if series.add(i, value)), None)


@pytest.mark.parametrize('offset', [0, -20])
@pytest.mark.parametrize('seed', range(5))
def test_what_counts_as_divergence(seed, offset):
    noise = random.Random(seed)
    healthy = [offset + 5 * 0.98**i + 0.1 * noise.expovariate(1) for i in range(900)]
    assert fires(healthy) is None
    for decay in (0, 0.8, 0.95):
        spike = [x + (i >= 300) * 100 * decay ** abs(i - 300) for i, x in enumerate(healthy)]
        assert fires(spike) is None
    when, onset = fires([x + 5 * (i >= 300) for i, x in enumerate(healthy)])
    assert 290 <= onset <= 300 < when < 345


def ruin_at(*ids):
    def ruin(trainer, example):
        if example['id'] in ids:
            trainer.model.last.bias.data += 100

    return on(on_train_batch_start=ruin)


def guarded(folder, model=Net, extra=(), stops=(999,), stop=140, **options):
    for seed, until in enumerate(stops):
        trainer = make(
            folder, model, stop=stop, seed=seed, checkpoint_trigger=every(20), keep_last=1
        )
        trainer.register_hook([hook := hooks.RollbackHook(patience=12, **options), stop_at(until)])
        trainer.register_hook(list(extra))
        trainer.train(pt.data.shard(examples(600)), resume='auto')
    return trainer, hook.history


@pytest.mark.any_device
def test_a_ruined_run_goes_back_to_a_protected_file_and_resumes_exactly(tmp_path, capsys):
    trainer, history = guarded(tmp_path / 'a', extra=[ruin_at(75)], lr_factor=0.5)
    assert len(history) == 1 and 'stays at' in history[0] and 'to iteration 60' in history[0]
    logged = curves(tmp_path / 'a')
    assert logged['training/loss'][-1][1] < 2 and logged['training/rollbacks'] == [(140, 1)]
    assert trainer.optimizer.optimizer.param_groups[0]['lr'] == 0.005
    assert len(listing(tmp_path / 'a')) <= 5
    resumed, again = guarded(tmp_path / 'b', Net, [ruin_at(75)], (70, 83, 125, 999), lr_factor=0.5)
    assert_equal(weights(resumed), weights(trainer))
    assert again == history
    cli.main(['status', str(tmp_path / 'a')])
    assert 'rollbacks and back-offs to iteration 60' in capsys.readouterr().out


def test_an_undisturbed_run_is_unchanged(tmp_path):
    trainer, history = guarded(tmp_path / 'a')
    plain = make(tmp_path / 'b', stop=140)
    plain.train(examples(600))
    assert_equal(weights(trainer), weights(plain))
    assert not history


@pytest.mark.any_device
@pytest.mark.parametrize('fault', ['losses', 'gradients'])
def test_a_nan_rolls_back_until_the_limit(tmp_path, fault):
    trainer, history = guarded(tmp_path / 'a', lambda: Spoiled(**{fault: [39]}), stop=44)
    assert len(history) == 1 and 'not finite. Rolled back to iteration 20' in history[0]
    assert trainer.iteration == 44 and not os.path.exists(tmp_path / 'a/log')
    with pytest.raises(
        RuntimeError, match=r'max_rollbacks=2\.(\n.*Rolled back.*){2}\n.*not finite'
    ):
        guarded(tmp_path / 'b', lambda: Spoiled(**{fault: range(25, 600)}), max_rollbacks=2)


@pytest.mark.cuda
def test_watching_adds_no_wait(tmp_path):
    forbid = on(pre_step=lambda t: torch.cuda.set_sync_debug_mode(2 * (1 <= t.iteration < 58)))
    trainer = make(tmp_path, stop=60)
    trainer.register_hook([hooks.RollbackHook(), forbid])
    try:
        trainer.train(examples(60))
    finally:
        torch.cuda.set_sync_debug_mode(0)
    assert load(tmp_path)['hooks']['RollbackHook']['series']['loss']['history']


def test_ranks_roll_back_together(tmp_path):
    def train(rank):
        ruin = on(post_optimize=lambda t, _: next(steps) == 50 and t.model.last.bias.data.add_(100))
        steps = iter(range(999))
        trainer, history = guarded(tmp_path, lambda: Spoiled([201]), [ruin], stop=100)
        return weights(trainer), history

    first, second = all_succeed(2, train)
    assert_equal(first[0], second[0])
    assert first[1] == second[1] and ['stays' in x for x in first[1]] == [True, False]


def test_with_a_custom_trigger_and_an_optimizer_step_that_reports_nothing(tmp_path):
    class Silent(pt.Trainer):
        def optimizer_step(self):
            self.optimizer.step()
            self.optimizer.zero_grad()

    trainer = make(
        tmp_path, stop=100, cls=Silent, checkpoint_trigger=lambda i, e: i % 20 == 0, keep_last=1
    )
    trainer.register_hook([hook := hooks.RollbackHook(patience=12), ruin_at(75)])
    trainer.train(examples(300))
    assert len(hook.history) == 1 and 'to iteration 60' in hook.history[0]


def test_what_an_example_logs_counts_once_after_a_split(tmp_path):
    trainer = make(
        tmp_path, lambda: Splits({1}), stop=1, virtual_minibatch_size=3, accumulation='mean'
    )
    trainer.model.register_forward_hook(lambda m, x, y: trainer.log('rows_seen', len(y)))
    trainer.train(examples(3))
    assert curves(tmp_path)['training/rows_seen'] == [(1, 2)]


def test_the_healthy_rise_of_an_adversarial_loss_is_no_divergence():
    noise = random.Random(0)
    rising = [1.1 + 1.5 * math.sin(min(i / 320, math.pi)) ** 2 for i in range(1500)]
    rising = [x * noise.gauss(1, 0.03) for x in rising]
    assert fires(rising) is None and fires([*rising, *[4.0] * 40])
