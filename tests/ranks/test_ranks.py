import math
import os
import re
import signal
import warnings

import lazy_dataset
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import padertrainer as pt
from padertrainer.checkpoint import files
from padertrainer.train import hooks
from padertrainer.train.distributed import sharding
from tests import sources
from tests.helpers import (
    MODES,
    Net,
    Unsized,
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
from tests.ranks.launch import all_succeed, on_ranks
from tests.train.test_guard import Spoiled
from tests.train.test_precision import Frames
from tests.train.test_resume import Jumpy, register_schedule


@pytest.fixture(params=MODES)
def mode(request, monkeypatch):
    monkeypatch.setattr(sharding, 'SMALLEST_BLOCK', 20)
    return request.param


class Awkward(Net):
    """Blocks, tied weights, and parameters that nothing, only review or only some examples use."""

    def __init__(self):
        super().__init__(dropout=0, norm=False)
        self.dropout = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6), nn.Linear(6, 6))
        self.dropout[3].weight = self.dropout[2].weight
        self.extra = nn.ParameterDict(
            {'unused': torch.ones(3), 'scale': torch.tensor(0.5), 'rare': torch.ones(1)}
        )

    def review(self, example, output):
        output = output * self.extra['scale'] + (self.extra['rare'] if example['id'] % 2 else 0)
        return {**super().review(example, output), 'weight': 1 + example['id'] % 3}


def awkward_run(folder, ranks, split=False, **options):
    optimizer = pt.optimizer.Adam(gradient_clipping=0.5, lr=0.01)
    if split:
        optimizer = {
            name: pt.optimizer.SGD(0.5, lr=0.1, momentum=0.5)
            for name in ('first', 'dropout', 'extra')
        }
        optimizer['last'] = None
    trainer = make(
        folder,
        Awkward,
        optimizer,
        seed=int(os.environ.get('RANK', 0)),
        stop=(2, 'epoch'),
        virtual_minibatch_size=6 // ranks,
        accumulation='mean',
        **options,
    )
    trainer.register_validation_hook(pt.data.shard(examples(5)))
    trainer.register_hook(
        [
            hooks.GradNormHook(norm_type=3),
            hooks.WeightNormHook(),
            hooks.GradientStatisticsHook(),
            hooks.WeightAveragingHook(0.5),
            hooks.JsonlLoggerHook(),
        ]
    )
    trainer.train(pt.data.shard(examples(12)))
    return weights(trainer), trainer.test(pt.data.shard(examples(3)), checkpoint='best')


@pytest.mark.parametrize(
    ('ranks', 'options', 'tolerance'),
    [
        (2, {}, 1e-4),
        (3, {}, 1e-4),
        (2, {'split': True}, 1e-4),
        (2, {'split': True, 'precision': 'bf16'}, 2e-2),
    ],
)
def test_ranks_equal_one_process(tmp_path, mode, ranks, options, tolerance):
    results = all_succeed(
        ranks, lambda _: awkward_run(tmp_path / 'many', ranks, parallel=mode, **options)
    )
    expected = awkward_run(tmp_path / 'one', 1, **options)
    assert_equal(results[0], results[-1])
    torch.testing.assert_close(results[0], expected, rtol=tolerance, atol=tolerance)
    assert_equal(load(tmp_path / 'many')['model'], results[0][0])
    assert len(os.listdir(tmp_path / 'many')) == 4  # checkpoints, history, metrics and events
    seen = curves(tmp_path / 'many')
    for tag, points in curves(tmp_path / 'one').items():
        if 'timings' not in tag:
            torch.testing.assert_close(seen[tag], points, rtol=tolerance, atol=tolerance, msg=tag)


def test_gradients_are_summed_over_the_window_averaged_over_ranks_and_sent_once(tmp_path, mode):
    def train(rank):
        trainer = make(
            tmp_path / 'two',
            Frames,
            pt.optimizer.SGD(lr=0.2),
            stop=1,
            virtual_minibatch_size=2,
            parallel=mode,
        )
        profile = torch.profiler.profile()
        start, stop = (lambda t: profile.start()), (lambda t: profile.stop())
        trainer.register_hook(on(on_train_epoch_start=start, on_before_optimizer_step=stop))
        trainer.train(pt.data.shard(data))
        return weights(trainer), sum(
            e.name.startswith(('c10d::allreduce', 'c10d::send', 'c10d::_reduce_scatter'))
            for e in profile.events()
        )

    data = list(torch.rand(4, 3, 2))
    (ours, exchanges), _ = all_succeed(2, train)
    single = make(
        tmp_path / 'one', Frames, pt.optimizer.SGD(lr=0.1), stop=1, virtual_minibatch_size=4
    )
    single.train(data)
    torch.testing.assert_close(ours, weights(single))
    # Once, whether the ranks need equal draws. Then the window's size, gradients and counts.
    assert exchanges == 4


def test_the_resume_is_exact(tmp_path, mode):
    def train(rank):
        for name, stops in (('a', [99]), ('b', [1, 3, 4, 7, 99])):
            for seed, stop in enumerate(stops):
                trainer = make(
                    tmp_path / name,
                    Jumpy,
                    stop=9,
                    seed=10 * seed + rank,
                    parallel=mode,
                    loss_weights={'fit': 1, 'size': 1},
                    precision='fp16',
                )
                register_schedule(trainer, 'cosine')
                trainer.register_validation_hook(
                    pt.data.shard(examples(3)),
                    'score',
                    n_back_off=2,
                    back_off_patience=0,
                    trigger=every(2),
                )
                trainer.register_hook([stop_at(stop), hooks.WeightAveragingHook(0.5)])
                trainer.train(pt.data.shard(sources.pipeline().map(sources.augment)), resume='auto')

    all_succeed(2, train)
    whole, resumed = load(tmp_path / 'a'), load(tmp_path / 'b')
    assert whole['hooks']['BackOffValidationHook']['remaining_back_offs'] < 2
    assert whole['hooks'] == resumed['hooks']
    for key in ('model', 'averaged_model'):
        assert_equal(whole[key], resumed[key])


def test_another_number_of_ranks(tmp_path, mode):
    def train(stop, message):
        trainer = make(tmp_path, stop=stop, parallel=mode)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter('always')
            trainer.train(pt.data.shard(examples(8)), resume='auto')
        assert trainer.rank or not message or any(message in str(w.message) for w in caught)

    all_succeed(2, lambda _: train(2, None))
    train(4, 'from 2 ranks, not 1')
    all_succeed(2, lambda _: train(6, 'starts again from its first batch'))
    assert load(tmp_path)['optimizer']['state'][0]['step'] == 6


@pytest.mark.parametrize(('window', 'updates'), [(1, 6), (2, 4)])
def test_uneven_data(tmp_path, mode, capfd, window, updates):
    def train(rank):
        trainer = make(tmp_path, stop=(2, 'epoch'), parallel=mode, virtual_minibatch_size=window)
        trainer.train(Unsized(examples(5 - 2 * rank, 10 * rank)))
        return weights(trainer), trainer.iteration

    first, second = all_succeed(2, train)
    assert_equal(first, second)
    assert first[1] == updates
    assert capfd.readouterr().out.count('left out 2 batches, by rank [2, 0]') == 1


def lost_its_peer(result):
    """Whether this is our own error for a failed peer, or gloo's from within DDP or FSDP."""
    pattern = 'another rank has failed|Connection (closed|reset) by peer'
    return isinstance(result, RuntimeError) and re.search(pattern, str(result))


def only_rank_one(folder, mode, event=None, action=None, model=Net, **options):
    def train(rank):
        trainer = make(folder, model, stop=6, parallel=mode, checkpoint_trigger=every(4), **options)
        trainer.register_validation_hook(pt.data.shard(examples(4, 20)))
        if event:
            at = 4 if 'evaluation' in event or 'save' in event else 2
            trainer.register_hook(
                on(**{event: lambda t, *_: rank and t.iteration == at and action()})
            )
        trainer.train(pt.data.shard(examples(20)))
        return trainer.iteration, weights(trainer)

    return on_ranks(2, train)


@pytest.mark.parametrize(
    'event',
    [
        'pre_step',
        'post_step',
        'on_before_optimizer_step',
        'on_evaluation_batch_end',
        'on_save_checkpoint',
    ],
)
def test_an_exception_on_one_rank(tmp_path, mode, capfd, event):
    first, second = only_rank_one(tmp_path, mode, event, lambda: 1 / 0)
    assert lost_its_peer(first) and type(second) is ZeroDivisionError
    assert 'Rank 1 failed' in capfd.readouterr().err


@pytest.mark.parametrize('fault', ['losses', 'gradients'])
def test_a_nan_on_one_rank(tmp_path, mode, fault):
    first, second = only_rank_one(tmp_path / 'a', mode, model=lambda: Spoiled(**{fault: [5]}))
    assert 'not finite in the update at iteration 2' in str(second)
    if fault == 'losses':
        assert lost_its_peer(first)
    else:  # the averaged gradient is spoiled on both ranks
        assert 'grad_norm (nan) is not finite' in str(first) or lost_its_peer(first)
    first, second = only_rank_one(
        tmp_path / 'b', mode, model=lambda: Spoiled(**{fault: [5]}), max_skipped_updates=1
    )
    assert_equal(first, second)
    assert curves(tmp_path / 'b')['training/skipped_updates'] == [(6, 1)]


@pytest.mark.parametrize(('event', 'saved'), [('post_step', 3), ('on_evaluation_batch_start', 4)])
def test_a_signal_on_one_rank(tmp_path, mode, event, saved):
    results = only_rank_one(tmp_path, mode, event, lambda: os.kill(os.getpid(), signal.SIGTERM))
    assert [result.code for result in results] == [143, 143]
    assert load(tmp_path)['iteration'] == saved


@pytest.mark.parametrize(('event', 'saved'), [('pre_step', 2), ('post_optimize', 3)])
def test_stop_training_on_one_rank(tmp_path, mode, event, saved):
    def stop():
        raise hooks.StopTraining

    first, second = only_rank_one(tmp_path, mode, event, stop)
    assert first[0] == second[0] == load(tmp_path)['iteration'] == saved


def test_each_validation_example_counts_once(tmp_path, mode):
    class Values(Net):
        def review(self, example, output):
            scalars = {
                'value': 10.0 * (example['id'] == 0),
                **({'odd': 1} if example['id'] % 2 else {}),
            }
            return {
                **super().review(example, output),
                'scalars': scalars,
                'buffers': {'id': example['id']},
            }

        def modify_summary(self, summary):
            self.ids = sorted(summary['buffers'].pop('id'))
            return super().modify_summary(summary)

    def evaluate(rank):
        trainer, results = make(tmp_path, Values, parallel=mode), []
        for count in (5, 1):
            metrics = trainer.evaluate(pt.data.shard(examples(count)))
            results.append((metrics['value'], metrics.get('odd'), trainer.model.ids))
        return results, len(trainer.predict(pt.data.shard(examples(3))))

    expected = [(2, 1, [0, 1, 2, 3, 4]), (10, None, [0])]
    assert all_succeed(2, evaluate) == [(expected, 2), (expected, 1)]
    assert evaluate(0) == (expected, 3)


def test_differing_clocks_and_a_save_on_one_rank(tmp_path, mode):
    def train(rank):
        now, saved = [0.0], []
        pt.train.trigger.time = type('Time', (), {'monotonic': lambda: now[0]})
        folder = pt.io.get_new_subdir(tmp_path)
        trainer = make(
            folder, stop=(60, 'second'), checkpoint_trigger=(30, 'second'), parallel=mode
        )
        trainer.register_hook(
            on(
                post_step=lambda *_: now.append(now.pop() + 10 + 13 * rank),
                pre_step=lambda t: rank == 1 and t.iteration == 1 and t.save_checkpoint(),
                on_save_checkpoint=lambda t, _: saved.append(t.iteration),
            )
        )
        trainer.train(pt.data.shard(examples(4)))
        return folder.name, saved

    assert all_succeed(2, train) == [('1', [0, 1, 3, 6])] * 2
    assert os.listdir(tmp_path) == ['1'] and len(listing(tmp_path / '1')) == 5


def test_shard_and_set_epoch(tmp_path):
    def ids(rank):
        pt.seed_everything(rank)
        items = lazy_dataset.new(examples(7))
        datasets = [
            examples(7),
            sources.Items(size=7),
            Unsized(examples(7)),
            items.map(dict),
            items.shuffle(reshuffle=True).map(dict).batch(2).unbatch().prefetch(1, 2),
            items[:3].shuffle(reshuffle=True).concatenate(items[3:]),
        ]
        parts = [
            [x['id'] for x in DataLoader(part, batch_size=None)]
            if hasattr(part, 'indices')
            else [x['id'] for x in part]
            for part in map(pt.data.shard, datasets)
        ]
        named = lazy_dataset.new({str(x['id']): x for x in examples(7)})
        assert pt.data.shard(named).keys() == tuple(map(str, range(rank, 7, 2)))
        for dataset in (items, named, items[:3].concatenate(items[3:])):
            parts.append([x['id'] for x in pt.data.shard(dataset).map(dict).cache(lazy=False)])
        trainer, epochs = make(tmp_path, stop=(3, 'epoch')), []
        sampler = DistributedSampler(examples(4), 2, rank)
        trainer.register_hook(on(on_train_epoch_end=lambda t: epochs.append(sampler.epoch)))
        trainer.train(DataLoader(examples(4), batch_size=None, sampler=sampler))
        assert epochs == [0, 1, 2]
        return parts

    for first, second in zip(*all_succeed(2, ids), strict=True):
        assert sorted(first + second) == list(range(7))


def test_refusals(tmp_path):
    def train(rank):
        make(tmp_path).train(examples(2))
        with pytest.raises(FileExistsError):
            make(tmp_path).train(examples(2))
        manual = type('Manual', (Net,), {'manual_step': lambda *_: {}})
        with pytest.raises(ValueError, match="manual_step cannot train with parallel='fsdp'"):
            trainer = make(tmp_path, manual)
            trainer.parallel = 'fsdp'
            trainer.train(examples(2))
        torch.__version__ = type(torch.__version__)('2.7.1')  # in this process alone
        with pytest.raises(ValueError, match=r'needs torch 2\.13 or newer, not 2\.7\.1'):
            make(tmp_path, parallel='fsdp')

    all_succeed(2, train)


def test_test_run_leaves_no_trace(tmp_path, mode):
    def train(rank):
        for name in 'ab':
            trainer = make(tmp_path / name, parallel=mode)
            trainer.register_validation_hook(pt.data.shard(examples(3)))
            if name == 'a':
                trainer.test_run(pt.data.shard(examples(4)), pt.data.shard(examples(3)))
            trainer.train(pt.data.shard(examples(4)))

    all_succeed(2, train)
    assert sorted(os.listdir(tmp_path)) == ['a', 'b']
    assert_equal(load(tmp_path / 'a')['model'], load(tmp_path / 'b')['model'])


def test_a_recurrent_model_with_a_scheduler_is_whole_afterwards(tmp_path, mode):
    class Recurrent(Net):
        def __init__(self):
            super().__init__()
            self.norm = nn.LSTM(6, 3, bidirectional=True)

        def forward(self, example):
            return self.last(self.norm(self.first(example['x']))[0])

    def run(folder, ranks):
        trainer = make(
            folder, Recurrent, parallel=mode, accumulation='mean', virtual_minibatch_size=2 // ranks
        )
        register_schedule(trainer, 'step')
        trainer.register_validation_hook(pt.data.shard(examples(2)))
        trainer.train(pt.data.shard(examples(4)))
        return trainer.model(pt.data.example_to_device(examples(1)[0])).detach()

    output = all_succeed(2, lambda _: run(tmp_path / 'two', 2))[0]
    torch.testing.assert_close(output, run(tmp_path / 'one', 1))


def test_label_noise_statistics_over_ranks(tmp_path):
    def run(folder, ranks):
        trainer = make(folder, Awkward, accumulation='mean', virtual_minibatch_size=2 // ranks)
        clean = hooks.GradientStatisticsHook(clean_loss=lambda m, x: m(x).mean(), batch_size=2)
        trainer.register_hook(clean)
        trainer.train(pt.data.shard(examples(8)))

    all_succeed(2, lambda _: run(tmp_path / 'two', 2))
    run(tmp_path / 'one', 1)
    two, one = (curves(tmp_path / name)['training/grad/tr_G'][0][1] for name in ('two', 'one'))
    assert math.isclose(two, one, rel_tol=1e-4)


def test_unfreezing_weight_decay_and_caches(tmp_path, mode):
    def run(folder, ranks, rank=0):
        trainer = make(
            folder,
            Awkward,
            pt.optimizer.AdamW(lr=0.01, weight_decay=1),
            parallel=mode,
            accumulation='mean',
            virtual_minibatch_size=2 // ranks,
        )
        trainer.model.first.requires_grad_(False)
        trainer.model.register_buffer('cache', torch.arange(3.0 + rank), persistent=False)
        trainer.register_hook(on(on_train_epoch_end=lambda t: t.model.first.requires_grad_(True)))
        trainer.train(pt.data.shard(examples(4)))
        assert trainer.model.cache.tolist() == list(range(3 + rank))
        return weights(trainer)

    first, second = all_succeed(2, lambda rank: run(tmp_path / 'two', 2, rank))
    assert_equal(first, second)
    torch.testing.assert_close(first, run(tmp_path / 'one', 1))


def test_drifting_ranks_are_reported(tmp_path):
    def train(rank):
        trainer = make(tmp_path)
        trainer.register_hook(on(post_optimize=lambda t, _: t.model.last.bias.data.add_(rank)))
        with pytest.warns(UserWarning, match='drifted apart'):
            trainer.train(pt.data.shard(examples(4)))

    all_succeed(2, train)


def test_an_exception_in_evaluate_on_one_rank(tmp_path, mode):
    results = on_ranks(
        2, lambda rank: make(tmp_path, parallel=mode).evaluate([{}] if rank else examples(1))
    )
    assert lost_its_peer(results[0]) and type(results[1]) is KeyError


def test_a_rollback_does_not_follow_a_link_that_one_node_has_cached(tmp_path):
    def load_as_over_nfs(path, *arguments, load=files.load, **options):
        stale = path.with_name('ckpt_0.pth') if path.is_symlink() else path
        return load(stale, *arguments, **options)

    def train(rank):
        def go_back(trainer, summary):
            if trainer.iteration == 2 and not landed:
                trainer.roll_back()

        files.load = load_as_over_nfs if rank else files.load
        trainer, landed = make(tmp_path, checkpoint_trigger=every(2)), []
        note = lambda t, _: landed.append(t.iteration)  # noqa: E731
        trainer.register_hook(on(post_optimize=go_back, on_rollback=note))
        trainer.train(pt.data.shard(examples(20)))
        return landed

    assert all_succeed(2, train) == [[2], [2]]
