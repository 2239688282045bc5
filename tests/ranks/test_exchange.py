"""What travels between ranks, and steps of any kind on them."""

import datetime
import errno
import fcntl
import os
import threading
import time

import pytest
import torch
from torch import distributed, nn
from torch.utils.checkpoint import checkpoint

import padertrainer as pt
from padertrainer._ranks import connection
from padertrainer.checkpoint import files, lock
from padertrainer.train import hooks
from padertrainer.train.distributed import reducer
from tests.helpers import (
    Net,
    Unsized,
    WithClosure,
    assert_equal,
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
from tests.ranks.test_ranks import Awkward, lost_its_peer, mode  # noqa: F401
from tests.train.test_healing import Picky


@pytest.mark.parametrize(
    ('model', 'source', 'events', 'options', 'expected'),
    [
        # The gradients, the counts and two agreements.
        (lambda: Net(norm=False), list, [], {}, 4),
        (lambda: Net(norm=False), Unsized, ['pre_step', 'post_optimize'], {}, 4),
        (Net, list, [], {}, 5),
        (lambda: Net(norm=False), pt.data.Loader, [], {'virtual_minibatch_size': 2}, 5),
        (lambda: Net(norm=False), list, [], {'max_skipped_updates': 1}, 5),
    ],
)
def test_collectives_per_update(tmp_path, model, source, events, options, expected):
    def train(rank):
        def switch(trainer, example):
            if trainer.iteration in (2, 6) and trainer.iteration not in passed:
                passed.append(trainer.iteration)
                profile.start() if trainer.iteration == 2 else profile.stop()

        trainer, profile, passed = (
            make(tmp_path, model, stop=8, **options),
            torch.profiler.profile(),
            [],
        )
        trainer.register_hook(
            on(on_train_batch_start=switch, **dict.fromkeys(events, lambda *_: None))
        )
        trainer.train(source(examples(60, 100 * rank * (source is not pt.data.Loader))))
        return sum(event.name.startswith('c10d::') for event in profile.events())

    assert all_succeed(2, train) == [4 * expected] * 2


@pytest.mark.parametrize('event', ['pre_step', 'post_optimize', 'on_train_batch_end'])
def test_ranks_keep_the_files_that_one_process_keeps(tmp_path, event):
    def train(folder):
        def save(trainer, *_):
            if trainer.iteration == 9 and trainer.rank == trainer.world_size - 1:
                trainer.save_checkpoint()

        trainer = make(folder, stop=22, checkpoint_trigger=every(20))
        trainer.register_hook([hooks.MilestoneHook(every(7)), on(**{event: save})])
        trainer.train(pt.data.Loader(examples(100)))

    all_succeed(2, lambda rank: train(tmp_path / 'two'))
    train(tmp_path / 'one')
    assert listing(tmp_path / 'two') == listing(tmp_path / 'one')
    assert {'ckpt_7.pth', 'ckpt_14.pth', 'ckpt_21.pth'} < set(listing(tmp_path / 'two'))


class Demanding(Awkward):
    """Adds reentrant checkpoints that share weights, sparse, complex and transposed parameters."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(20, 6, sparse=True)
        self.phase = nn.Parameter(torch.ones(6, dtype=torch.complex64))
        self.last.weight = nn.Parameter(torch.rand(6, 1).T)
        self.turned = nn.Parameter(torch.rand(6, 6).T)

    def forward(self, example):
        hidden = self.first(example['x']) @ self.turned * self.phase.abs()
        if example['id'] % 3 == 0:
            hidden = hidden + self.table(torch.tensor(example['id']))
        for _ in range(2):
            hidden = checkpoint(self.dropout, hidden, use_reentrant=True)
        return self.last(hidden)


class Halves(pt.Trainer):
    def backward(self, loss):
        loss.backward()
        self.model.last.weight.grad.mul_(0.5)

    def optimizer_zero_grad(self):
        self.model.zero_grad(set_to_none=False)


@pytest.mark.parametrize('cls', [pt.Trainer, Halves])
@pytest.mark.parametrize('bucket_bytes', [1, 100, 10**6])
def test_any_buckets_equal_one_process(tmp_path, monkeypatch, bucket_bytes, cls):
    def train(name, ranks):
        data = pt.data.shard(examples(10))
        if ranks == 1:  # the two examples' mean, in one backward pass
            data = list(zip(data[::2], data[1::2], strict=True))
        kind = Demanding if ranks > 1 else Paired
        trainer = make(tmp_path / name, kind, pt.optimizer.SGD(lr=0.05), 5, cls=cls)
        trainer.train(data)
        return weights(trainer)

    class Paired(Demanding):
        def forward(self, pair):
            return [Demanding.forward(self, example) for example in pair]

        def review(self, pair, outputs):
            losses = [Demanding.review(self, *x)['loss'] for x in zip(pair, outputs, strict=True)]
            return {'loss': sum(losses) / 2}

    monkeypatch.setattr(reducer, 'BUCKET_BYTES', bucket_bytes)
    first, second = all_succeed(2, lambda rank: train('two', 2))
    assert_equal(first, second)
    torch.testing.assert_close(first, train('one', 1))


def test_buckets_leave_during_the_backward_pass(tmp_path, monkeypatch):
    def train(rank):
        trainer, sent, early = make(tmp_path, stop=2), [], []
        send = reducer._Bucket.send
        reducer._Bucket.send = lambda bucket: sent.append(send(bucket))
        trainer.model.first.weight.register_hook(lambda _: early.append(len(sent)))
        trainer.train(pt.data.shard(examples(8)))
        return early, len(sent)

    monkeypatch.setattr(reducer, 'BUCKET_BYTES', 1)
    for early, total in all_succeed(2, train):
        # The first update shows whether the model has collectives that the buckets could cross.
        assert early[0] == 0 and early[1] >= 6 + 4 and total == 2 * 6


def test_a_length_that_is_too_long_costs_no_exactness(tmp_path):
    class Boasts(Unsized):
        def __len__(self):
            return 9

    def train(rank, name, stops):
        for stop in stops:
            trainer = make(tmp_path / name, stop=(2, 'epoch'))
            trainer.register_hook(stop_at(stop))
            trainer.train(Boasts(examples(3 if rank else 9, 10 * rank)), resume='auto')
        return trainer.iteration, weights(trainer)

    first, second = all_succeed(2, lambda r: (train(r, 'a', [99]), train(r, 'b', [2, 3, 4, 99])))
    assert_equal(first, second[::-1])
    assert first[0][0] == 6


class Adversarial(Net):
    def manual_step(self, trainer, example):
        for name in ('last', 'first'):
            trainer.backward(self.review(example, self(example))['loss'])
            trainer.apply_gradients(name)
            self.zero_grad()


@pytest.mark.parametrize('kind', [Adversarial, WithClosure])
def test_manual_steps_equal_one_process_and_resume_exactly(tmp_path, kind):
    def train(name, data, stops=(3,)):
        for stop in stops:
            pt.seed_everything(0)
            model = kind(dropout=0, norm=False).double()
            optimizer = {'first': pt.optimizer.Adam(), 'last': pt.optimizer.SGD(lr=0.1)}
            if kind is WithClosure:
                optimizer = torch.optim.LBFGS(
                    model.parameters(), max_iter=3, line_search_fn='strong_wolfe'
                )
            trainer = make(tmp_path / name, model, optimizer, stop)
            trainer.train(data, resume='auto')
        return weights(trainer)

    rows = torch.rand(3, 8, 3, dtype=torch.float64)
    halves = [[{'x': x[rank::2], 'y': x[rank::2, :1]} for x in rows] for rank in (0, 1)]
    results = all_succeed(
        2, lambda rank: (train('a', halves[rank]), train('b', halves[rank], (1, 3)))
    )
    assert_equal(results[0], results[1][::-1])
    assert_equal(results[0][0], results[1][0])
    whole = train('one', [{'x': x, 'y': x[:, :1]} for x in rows])
    torch.testing.assert_close(results[0][0], whole, rtol=1e-4, atol=1e-4)


class Seen(hooks.Hook):
    def __init__(self):
        self.ids = []

    def on_train_batch_end(self, trainer, example):
        self.ids.append(example['id'])

    def on_evaluation_batch_end(self, trainer, example, output, review):
        self.ids.append(example['id'])

    def state_dict(self):
        return {'ids': torch.tensor(self.ids, dtype=torch.long)}

    def load_state_dict(self, state):
        self.ids = state['ids'].tolist()


def test_hook_state_is_saved_by_rank(tmp_path, mode):  # noqa: F811
    def train(stops):
        for stop in stops:
            trainer = make(tmp_path, stop=9, parallel=mode)
            trainer.register_validation_hook(pt.data.shard(examples(2, 50)))
            trainer.register_hook([seen := Seen(), stop_at(stop)])
            trainer.train(pt.data.shard(examples(20)), resume='auto')
        return seen.ids

    assert all_succeed(2, lambda rank: train((2, 3))) == [[50, 0, 2, 4, 50], [51, 1, 3, 5, 51]]
    assert [list(own['hooks']) for own in load(tmp_path)['hooks_by_rank']] == [[], ['Seen']]


def test_padding_reaches_neither_review_nor_a_hook(tmp_path, mode):  # noqa: F811
    import torchmetrics  # here, as it imports transformers, which takes seconds

    class Counted(Awkward):
        def __init__(self):
            super().__init__()
            self.count = torchmetrics.SumMetric()

        def review(self, example, output):
            self.count.update(len(output))
            return super().review(example, output)

        def modify_summary(self, summary):
            summary['scalars']['count'] = self.count.compute()
            return super().modify_summary(summary)

    def evaluate(rank):
        trainer = make(tmp_path, Counted, parallel=mode)
        trainer.register_hook(seen := Seen())
        return trainer.evaluate(pt.data.shard(examples(3)))['count'], seen.ids

    assert all_succeed(2, evaluate) == [(12, [0, 2]), (12, [1])]


def test_a_slow_rank_is_not_called_failed_and_the_timeout_is_the_scripts(tmp_path):
    def train(rank):
        distributed.init_process_group('gloo', timeout=datetime.timedelta(seconds=5))
        trainer = make(tmp_path)
        trainer.register_hook(on(pre_step=lambda t: rank and t.iteration == 1 and time.sleep(7)))
        trainer.train(pt.data.shard(examples(20)))

    assert 'has waited 0:00:05 for another rank, which is slow' in str(on_ranks(2, train)[0])


def test_after_an_error_no_rank_waits_for_the_teardown(tmp_path):
    def train(rank):
        distributed.destroy_process_group = threading.Event().wait
        trainer = make(tmp_path)
        trainer.register_hook(on(post_step=lambda t, *_: rank and 1 / (1 - t.iteration)))
        try:
            trainer.train(pt.data.shard(examples(20)))
        finally:
            connection._leave()  # what an exit would call

    first, second = on_ranks(2, train, timeout=15)
    assert lost_its_peer(first) and type(second) is ZeroDivisionError


def test_the_keys_of_dead_ranks_mislead_nobody():
    def attempt(delays):
        def join(rank):
            time.sleep(delays[rank])
            names.add(connection._name_of_this_attempt(store, rank, 3))

        names = set()
        threads = [threading.Thread(target=join, args=[rank]) for rank in range(3)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        assert len(names) == 1
        return names.pop()

    store = distributed.HashStore()
    assert len({attempt(x) for x in ((0, 0, 0), (0, 0.1, 0.2), (0.2, 0, 0.1))}) == 3


def test_the_lock_holds_where_only_files_are_locked_across_machines(tmp_path, monkeypatch):
    def as_on_nfs(descriptor, operation, flock=fcntl.flock):
        if not os.path.isdir(f'/proc/self/fd/{descriptor}'):
            is_writable = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
            assert is_writable or not operation & fcntl.LOCK_EX
            flock(descriptor, operation)

    def second_job(trainer):
        assert lock.is_locked(tmp_path)
        with pytest.raises(RuntimeError, match='in use.*2 tasks without torchrun'):
            make(tmp_path).train(examples(2), resume='auto')
        assert (tmp_path / '.lock').exists()

    monkeypatch.setattr(fcntl, 'flock', as_on_nfs)
    monkeypatch.setenv('SLURM_STEP_NUM_TASKS', '2')
    (tmp_path / '.lock').touch()  # from a killed job
    trainer = make(tmp_path)
    trainer.register_hook(on(on_train_end=second_job))
    trainer.train(examples(2))
    assert not (tmp_path / '.lock').exists() and not lock.is_locked(tmp_path)


def test_a_lock_that_answers_as_on_cifs_admits_no_second_job(tmp_path, monkeypatch):
    def as_on_cifs(descriptor, operation, flock=fcntl.flock):
        try:
            flock(descriptor, operation)
        except BlockingIOError:
            raise PermissionError(errno.EACCES, 'Permission denied') from None

    with open(tmp_path / '.lock', 'w') as other_job:
        fcntl.flock(other_job, fcntl.LOCK_EX)
        monkeypatch.setattr(fcntl, 'flock', as_on_cifs)
        assert lock.is_locked(tmp_path)
        with pytest.raises(RuntimeError, match='in use by another job'):
            make(tmp_path).train(examples(2))
    assert os.listdir(tmp_path) == ['.lock']


def test_two_writers_of_one_file_do_not_mix(tmp_path):
    def write_slowly(file):
        file.write(b'first')
        files.write_whole(tmp_path / 'file', lambda other: other.write(b'the second'))
        file.write(b' writer')

    files.write_whole(tmp_path / 'file', write_slowly)
    assert (tmp_path / 'file').read_bytes() == b'first writer' and len(os.listdir(tmp_path)) == 1


def test_models_that_differ_are_refused(tmp_path):
    results = on_ranks(2, lambda rank: make(tmp_path, Net(width=4 + rank)).train(examples(2)))
    assert all("ranks' models differ" in str(error) for error in results)


def test_hooks_on_one_rank_alone(tmp_path):
    def train(rank):
        trainer = make(tmp_path, stop=9)
        trainer.register_hook([stop_at(3), on(post_optimize=lambda *_: None)] * rank)
        trainer.train(pt.data.shard(examples(40)))
        return trainer.iteration

    assert all_succeed(2, train) == [3, 3]


def test_an_override_of_backward_and_a_hook_see_the_mean(tmp_path):
    class Clips(pt.Trainer):
        def backward(self, loss):
            torch.autograd.grad(loss, self.model.last.bias, retain_graph=True)
            loss.backward()
            nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)

    def train(name, cls=pt.Trainer, empty=(), **events):
        trainer = make(tmp_path / name, Picky(empty, norm=False), pt.optimizer.SGD(lr=1), cls=cls)
        trainer.model.load_state_dict(initial)
        trainer.register_hook(
            [
                on(**events),
                hooks.GradientStatisticsHook(clean_loss=lambda m, x: m(x).sum(), batch_size=1),
            ]
        )
        trainer.train(pt.data.shard(examples(8)))
        return weights(trainer)

    def clip(trainer):
        nn.utils.clip_grad_norm_(trainer.model.parameters(), 0.1)

    def all_ways(rank):
        assert_equal(train('a', Clips), train('b', on_before_optimizer_step=clip))
        assert_equal(
            train('c', empty={3}, on_after_backward=clip),
            train('d', empty={3}, on_before_optimizer_step=clip),
        )

    initial = Picky(norm=False).state_dict()
    all_succeed(2, all_ways)


def test_a_manual_step_may_freeze_before_it_applies(tmp_path):
    class Toggles(Net):
        def manual_step(self, trainer, example):
            trainer.backward(self.requires_grad_(True).review(example, self(example))['loss'])
            self.first.requires_grad_(False)
            trainer.apply_gradients()

    def train(rank):
        (trainer := make(tmp_path, Toggles)).train(pt.data.shard(examples(8)))
        return weights(trainer)

    assert_equal(*all_succeed(2, train))


def test_review_may_call_a_block_on_uneven_data_and_an_empty_output_may_be_nan(tmp_path, mode):  # noqa: F811
    class Judges(Awkward):
        def forward(self, example):
            return super().forward(example) / (example['id'] != 1)

        def review(self, example, output):
            review = super().review(example, self.dropout(output.expand(-1, 6))[:, :1])
            return {**review, 'weight': int(example['id'] != 1)}

    def run(name, window):
        trainer = make(
            tmp_path / name,
            Judges,
            stop=1,
            parallel=mode,
            accumulation='mean',
            virtual_minibatch_size=window,
        )
        trainer.train(pt.data.shard(examples(2)))
        return [trainer.evaluate(pt.data.shard(examples(count, 2))) for count in (3, 1)]

    torch.testing.assert_close(all_succeed(2, lambda rank: run('two', 1))[1], run('one', 2))
