"""What trains under torch's DDP trains here, and a model with collectives never hangs."""

import warnings

import pytest
import torch
import torch.distributed.nn.functional as with_gradients
from torch import distributed, nn
from torch.utils.checkpoint import checkpoint

import padertrainer as pt
from padertrainer import _ranks
from padertrainer._ranks import deadlock
from padertrainer.train.distributed import reducer
from tests.helpers import Net, assert_equal, every, examples, make, on, weights
from tests.ranks.launch import all_succeed, on_ranks

pytestmark = pytest.mark.filterwarnings(
    'ignore:.*torch.distributed.nn.functional',
    'ignore:Sparse (CSR|invariant)',
    'ignore:.*broadcast_buffers',
)


class SummedInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        distributed.all_reduce(gradient := gradient.clone())
        return gradient


class Zoo(pt.Model):
    """Each of the `kinds` adds one peculiarity."""

    def __init__(self, *kinds):
        super().__init__()
        self.kinds = kinds
        self.first, self.middle, self.last = nn.Linear(3, 4), nn.Linear(4, 4), nn.Linear(4, 1)
        if 'unused' in kinds:
            self.sometimes, self.never = nn.Linear(4, 1), nn.Linear(4, 1)
        if 'shared' in kinds:
            self.again = nn.Linear(4, 4)
            self.again.weight = self.middle.weight
        if 'sparse' in kinds:
            self.table = nn.Embedding(40, 4, sparse=True)
        if 'integer' in kinds:
            self.packed = nn.Parameter(torch.ones(4, dtype=torch.uint8), requires_grad=False)
        if 'float8' in kinds:
            self.small = nn.Parameter(torch.ones(4).to(torch.float8_e4m3fn), requires_grad=False)
        if 'coo' in kinds or 'csr' in kinds:
            layout = torch.sparse_coo if 'coo' in kinds else torch.sparse_csr
            self.register_buffer('graph', torch.rand(4, 4).tril().to_sparse(layout=layout))

    def forward(self, example):
        kinds, index = self.kinds, example['id']
        hidden = self.first(example['x'])
        if 'mean' in kinds:  # as SyncBatchNorm does
            hidden = hidden - with_gradients.all_reduce(hidden.mean(0)) / 3
        if 'backward' in kinds:
            hidden = SummedInBackward.apply(hidden)
        if 'sparse' in kinds:
            rows = torch.tensor([index, 0, 0, 1][: 1 + index % 4], device=hidden.device)
            hidden = hidden + self.table(rows).sum(0)
        if 'integer' in kinds:
            hidden = hidden * self.packed
        if 'float8' in kinds:
            hidden = hidden * self.small.float()
        if hasattr(self, 'graph'):
            hidden = self.graph @ hidden
        if 'checkpoint' in kinds or 'reentrant' in kinds:
            hidden = checkpoint(self.middle, hidden, use_reentrant='reentrant' in kinds)
        else:
            hidden = self.middle(hidden)
        hidden = self.again(hidden.tanh()) if 'shared' in kinds else hidden.tanh()
        if 'unused' in kinds and index % 4 == 0:
            return self.last(hidden) + self.sometimes(hidden)
        return self.last(hidden)

    def review(self, example, output):
        loss = (output - example['y']).square().mean()
        if 'contrastive' in self.kinds:
            loss = loss + (output @ torch.cat(with_gradients.all_gather(output)).T).logsumexp(1)[0]
        if example['id'] in example.get('empty', ()):
            return {'loss': loss, 'weight': 0} if 'contrastive' in self.kinds else None
        return {'loss': loss, 'scalars': {'id': example['id']}}


ZOO = [
    'mean unused', 'backward unused', 'contrastive unused', 'unused shared checkpoint',
    'mean reentrant', 'mean checkpoint', 'sparse', 'sparse mean', 'integer', 'coo', 'compile mean',
]  # fmt: skip


def under_torchs_ddp(model, data):
    options = {'find_unused_parameters': 'unused' in model.kinds}
    options['broadcast_buffers'] = 'coo' not in model.kinds
    wrapper = nn.parallel.DistributedDataParallel(model, **options)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for example in pt.data.example_to_device(data):
        loss = model.review({**example, 'empty': ()}, wrapper(example))['loss']
        (loss * (example['id'] not in example['empty'])).backward()
        optimizer.step()
        optimizer.zero_grad()
    return {name: x.float() for name, x in model.named_parameters()}


@pytest.mark.parametrize('size', [2, 3])
def test_the_weights_are_those_of_torchs_ddp(tmp_path, monkeypatch, size):
    def compare(rank):
        for number, kinds in enumerate(map(str.split, ZOO)):
            for empty in [(), (1, 3 * size)][: 1 if 'compile' in kinds else 2]:
                data = [{**x, 'empty': empty} for x in examples(5 * size)[rank::size]]
                options = {'compile': {'backend': 'aot_eager'}} if 'compile' in kinds else {}
                folder, optimizer = tmp_path / f'{number}{len(empty)}', pt.optimizer.SGD(lr=0.05)
                torch.manual_seed(rank)
                trainer = make(folder, Zoo(*kinds), optimizer, 5, **options)
                trainer.train(data, progress_bar=False)
                torch.manual_seed(0)
                expected = under_torchs_ddp(Zoo(*kinds), data)
                got = {name: x.float() for name, x in trainer.model.named_parameters()}
                torch.testing.assert_close(got, expected, msg=lambda x: f'{kinds} {empty}: {x}')

    monkeypatch.setattr(reducer, 'BUCKET_BYTES', 1)
    all_succeed(size, compare)


def test_what_torchs_ddp_cannot_do_works_or_is_refused_by_name(tmp_path):
    def train(name, stops, model):
        for stop in stops:
            trainer = make(tmp_path / name, model, stop=stop, max_skipped_updates=1)
            trainer.train(pt.data.shard(examples(8)), resume='auto')
        return {key: value.to_dense().float() for key, value in weights(trainer).items()}

    def run(rank):
        whole = train('a', [3], lambda: Zoo('csr', 'float8', 'mean'))
        assert_equal(train('b', [1, 3], lambda: Zoo('csr', 'float8', 'mean')), whole)
        model = Zoo()
        model.edges = nn.Parameter(torch.eye(2).to_sparse())
        with pytest.raises(ValueError, match='parameter edges has the layout torch.sparse_coo'):
            train('c', [1], model)

    all_succeed(2, run)


@pytest.mark.parametrize('size', [2, 3])
def test_uneven_evaluation_counts_each_item_once(tmp_path, size):
    def evaluate(rank):
        results = []
        for kind in ('mean', 'contrastive'):
            trainer = make(tmp_path / kind, lambda: Zoo(kind), stop=1)
            data = pt.data.Loader(examples(size + 1), shuffle=False)
            results.append(trainer.evaluate(data)['id'])
            assert sum(_ranks.gather(len(trainer.predict(data)))) == size + 1
        trainer = make(tmp_path / 'few', lambda: Zoo('mean'), stop=1)
        trainer.register_hook(on(on_train_end=lambda t: results.append(t.evaluate(few)['id'])))
        few = pt.data.Loader(examples(1, 7))
        trainer.train(pt.data.Loader(examples(size)))
        return results

    assert all_succeed(size, evaluate) == [[size / 2, size / 2, 7]] * size


class Troubled(Zoo):
    def split_example(self, example):
        return [example, example]

    def review(self, example, output):
        is_due = example['id'] == 3
        if is_due and 'memory' in self.kinds:
            raise torch.OutOfMemoryError('CUDA out of memory')
        if is_due and 'early' in self.kinds:
            return None
        review = super().review(example, output)
        return {'loss': review['loss'] * (torch.nan if is_due and 'nan' in self.kinds else 1)}


@pytest.mark.parametrize(
    ('trouble', 'options', 'cause'),
    [
        ('nan', {}, 'The loss (nan) is not finite'),
        ('nan', {'max_skipped_updates': 1}, None),
        ('memory', {'max_skipped_updates': 1, 'accumulation': 'mean'}, 'neither split nor dropped'),
        ('early mean', {}, 'from your model or script, which rank'),
        ('early', {}, 'from your model or script, which rank'),
    ],
)
def test_trouble_on_one_rank_ends_all_with_its_cause(
    tmp_path, monkeypatch, trouble, options, cause
):
    def train(rank):
        trainer = make(tmp_path, lambda: Troubled('contrastive', *trouble.split()), **options)
        trainer.train(pt.data.shard(examples(8)))

    monkeypatch.setattr(deadlock, '_SECONDS_BETWEEN_LOOKS', 0.05)
    results = on_ranks(2, train, timeout=40)
    assert all(cause in str(result) if cause else result is None for result in results), results


def test_a_ranks_own_error_in_a_collective_is_its_own(tmp_path):
    def broken(*args, **options):
        raise RuntimeError('CUDA error: device-side assert triggered')

    def train(rank):
        reducer.distributed.all_reduce = broken if rank else distributed.all_reduce
        make(tmp_path).train(pt.data.shard(examples(8)))

    other, own = on_ranks(2, train)
    assert str(own) == 'CUDA error: device-side assert triggered'
    assert f'another rank has failed. Rank 1 has raised RuntimeError: {own}' in str(other)


def test_a_trigger_that_differs_between_ranks_is_named(tmp_path):
    def train(rank):
        def by_own_clock(iteration, epoch):
            return iteration == 1 + rank

        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter('always')
            triggers = {'checkpoint_trigger': by_own_clock, 'summary_trigger': lambda i, _: i == 2}
            make(tmp_path, **triggers).train(pt.data.shard(examples(8)))
        return {str(warning.message) for warning in caught if 'trigger' in str(warning.message)}

    [message], _ = all_succeed(2, train)
    assert 'by_own_clock of CheckpointHook fires on some ranks only' in message


def test_buckets_leave_early_and_once_with_unused_and_reused_layers(tmp_path, monkeypatch):
    class Odd(Net):
        def __init__(self):
            super().__init__(0, False)
            self.twice, self.never = nn.Linear(6, 6), nn.Linear(1, 1)

        def forward(self, example):
            hidden = self.first(example['x'])
            hidden.register_hook(lambda _: early.append(len(sent)))
            for _ in range(2):
                hidden = checkpoint(self.twice, hidden, use_reentrant=True)
            return self.last(hidden)

    def train(rank):
        send = reducer._Bucket.send
        reducer._Bucket.send = lambda bucket: sent.append(send(bucket))
        make(tmp_path, Odd, checkpoint_trigger=every(9)).train(pt.data.shard(examples(8)))
        return early, len(sent)

    early, sent = [], []
    monkeypatch.setattr(reducer, 'BUCKET_BYTES', 1)
    assert all_succeed(2, train) == [([0, 8 + 6, 16 + 6, 24 + 6], 4 * 8)] * 2


@pytest.mark.parametrize('size', [2, 5])
def test_maxima(size):
    def run(rank):
        return [_ranks.maxima(rank == turn, -rank, turn * rank) for turn in range(size + 1)]

    expected = [[turn < size, 0, turn * (size - 1)] for turn in range(size + 1)]
    assert all_succeed(size, run) == [expected] * size
