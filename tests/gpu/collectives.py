"""Models that communicate or are sparse, over NCCL on two cards. gloo on the CPU is the reference.

python -m tests.gpu.collectives FOLDER [a part of a check's name]
"""

import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch import distributed, nn

import padertrainer as pt
from padertrainer._ranks import connection
from padertrainer.train import hooks
from padertrainer.train.distributed import reducer
from tests.helpers import MODES, Net, curves, every, examples, load, make, on, weights
from tests.ranks.launch import all_succeed
from tests.ranks.test_any_model import Zoo
from tests.train.test_healing import Picky, on_device

FOLDER = Path(sys.argv[1])


def assert_as_on_the_cpu(name, model, empty=(), hook=list, **options):
    results = []
    for device in ('cpu', 'cuda'):
        trainer = make(FOLDER / name / device, model, pt.optimizer.SGD(lr=0.05), **options)
        trainer.register_hook(hook())
        data = [{**x, 'empty': empty} for x in examples(8)]
        trainer.train(pt.data.shard(data), device=device, progress_bar=False)
        score = trainer.evaluate(pt.data.shard(examples(3)))
        results.append(({k: x.to_dense() for k, x in weights(trainer).items()}, score['loss']))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5, msg=lambda x: f'{name}: {x}')


def check_models_with_collectives_or_sparse_tensors(rank):
    for kinds in (
        'mean unused',
        'backward unused',
        'contrastive unused',
        'unused sparse coo',
        'integer shared reentrant',
    ):
        assert_as_on_the_cpu(kinds, lambda: Zoo(*kinds.split()), empty=(1, 6))
    if 'fsdp' in MODES:
        assert_as_on_the_cpu('fsdp mean', lambda: Zoo('mean', 'unused'), parallel='fsdp')
        assert_as_on_the_cpu('fsdp', lambda: Zoo('contrastive'), parallel='fsdp')


class Normed(Net):
    """Only rank 0 uses the head. Example 3 has no rows, and example 5 is left out."""

    def __init__(self):
        super().__init__(dropout=0)
        self.head = nn.Linear(1, 1)

    def losses(self, example, output):
        output = output if example['id'] % 2 else self.head(output)
        return (output - example['y']).square().sum() / 4

    def review(self, example, output):
        loss = self.losses(example, output)
        return None if example['id'] == 5 else {'loss': loss}


def check_that_sync_batch_norm_equals_one_large_batch(rank):
    data = examples(8)
    data[3] = {'id': 3, 'x': data[3]['x'][:0], 'y': data[3]['y'][:0]}
    torch.manual_seed(0)
    whole = Normed()
    optimizer = torch.optim.SGD(whole.parameters(), lr=0.05)
    for pair in pt.data.example_to_device(list(zip(data[::2], data[1::2], strict=True))):
        outputs = whole({'x': torch.cat([x['x'] for x in pair])}).split([len(x['x']) for x in pair])
        losses = [whole.losses(x, y) * (x['id'] != 5) for x, y in zip(pair, outputs, strict=True)]
        (sum(losses) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()

    for stop in (2, 4):
        model = lambda: nn.SyncBatchNorm.convert_sync_batchnorm(Normed())  # noqa: E731
        trainer = make(FOLDER / 'sync', model, pt.optimizer.SGD(lr=0.05), stop)
        trainer.register_validation_hook(pt.data.shard(examples(3)), trigger=every(2))
        trainer.train(pt.data.shard(data), resume='auto', progress_bar=False)
    torch.testing.assert_close(weights(trainer), dict(whole.state_dict()), rtol=1e-4, atol=1e-5)


class Strided(Net):
    """gloo would send these as they are."""

    def __init__(self):
        super().__init__(dropout=0)
        self.first.weight = nn.Parameter(self.first.weight.detach().T.contiguous().T)
        self.register_buffer('short', torch.ones(2, 3, dtype=torch.int16).T)


def check_tensors_that_nccl_refuses(rank):
    def hook():
        return hooks.GradientStatisticsHook(every(1), clean, batch_size=4)

    def clean(model, example):
        return model.review(example, model(example))['loss']

    for name, model in (('strided', Strided), ('sparse', lambda: Zoo('sparse'))):
        assert_as_on_the_cpu(name, model, hook=hook)
        if rank == 0:
            norms = [curves(FOLDER / name / x)['training/grad/norm'] for x in ('cpu', 'cuda')]
            torch.testing.assert_close(*norms, rtol=1e-4, atol=1e-5)


class Counted(Picky):
    """Its counts and ratios are on the model's device, and only example 5 has a rare count."""

    def review(self, example, output):
        rows = output.new_tensor(example['id'] + 1, dtype=torch.long)
        counts = {'rows': rows, **({'rare': 1} if example['id'] == 5 else {})}
        return {**super().review(example, output), 'counts': counts, 'ratios': {'r': (rows, 2)}}


def check_counts_ratios_and_weights(rank):
    model = lambda: Counted(set(), on_device, norm=False)  # noqa: E731
    trainer = make(FOLDER / 'counts', model, accumulation='mean')
    trainer.train(pt.data.shard(examples(8)), progress_bar=False)
    assert dict(trainer.counts) == {'rows': 36, 'rare': 1}
    assert trainer.evaluate(pt.data.shard(examples(3)))['r'] == 1
    assert rank or curves(FOLDER / 'counts')['training/r'] == [(4, 36 / 16)]


def check_a_batch_that_is_split_after_buckets_have_left(rank):
    class Splits(Net):
        def split_example(self, example):
            return [
                {'id': -1, 'x': example['x'][x], 'y': example['y'][x]} for x in ([0, 1], [2, 3])
            ]

        def forward(self, example):
            hidden = self.first(example['x'])
            if example['id'] == 5 and hidden.is_cuda and self.training:
                hidden.register_hook(self.run_out)
            return self.last(hidden)

        def review(self, example, output):
            return {**super().review(example, output), 'weight': len(output)}

        def run_out(self, gradient):
            raise torch.OutOfMemoryError

    assert_as_on_the_cpu('split', lambda: Splits(0, False), accumulation='mean')
    assert load(FOLDER / 'split/cuda')['run']['tally']['totals'] == {'split_examples': 1}


def check_that_a_failed_rank_ends_the_other(rank):
    """NCCL would not notice it. The other rank has sent its buckets by then."""

    def fail(trainer, example):
        if example['id'] == 5:
            raise KeyError('the real cause')

    trainer = make(FOLDER / 'failed')
    trainer.register_hook(on(on_train_batch_start=fail))
    with pytest.raises(KeyError if rank else RuntimeError, match='the real cause'):
        trainer.train(pt.data.shard(examples(8)), progress_bar=False)


def check_a_group_with_nccl_alone(rank):
    def train(name, model=lambda: Zoo('unused'), device=None, **options):
        trainer = make(FOLDER / 'alone' / name, model, pt.optimizer.SGD(lr=0.05), **options)
        trainer.train(pt.data.shard(examples(8)), device=device, progress_bar=False)
        return weights(trainer)

    torch.cuda.set_device(rank)
    distributed.init_process_group('nccl')
    expected = train('ddp')
    if 'fsdp' in MODES:
        moved = train('moved', lambda: Zoo('unused').cuda(), parallel='fsdp')
        torch.testing.assert_close(moved, expected)
    with pytest.raises(ValueError, match="device='cpu'.*'cpu:gloo,cuda:nccl'"):
        train('cpu', device='cpu')


def check_that_fsdp_names_the_remedy_for_nccl_alone(rank):
    if 'fsdp' in MODES:
        torch.cuda.set_device(rank)
        distributed.init_process_group('nccl')
        with pytest.raises(ValueError, match="parallel='fsdp'.*'cpu:gloo,cuda:nccl'"):
            make(FOLDER / 'remedy', parallel='fsdp').train(pt.data.shard(examples(8)))


def check_a_build_without_nccl(rank):
    distributed.distributed_c10d._NCCL_AVAILABLE = False
    for mode in MODES:
        trainer = make(FOLDER / 'without' / mode, stop=1, parallel=mode)
        trainer.train(pt.data.shard(examples(2)), device='cpu', progress_bar=False)


def check_that_nccls_calls_are_counted_and_outlast_a_disconnection(rank):
    torch.cuda.set_device(rank)
    ours, value = connection.group('tensors'), torch.ones(1, device='cuda')
    alone, counts = distributed.new_group(backend='nccl'), []
    for group in (ours, None, alone):
        before = connection.foreign_collectives()
        distributed.all_reduce(value, group=group)
        counts.append(connection.foreign_collectives() - before)
    assert counts == [0, 1, 1]
    connection.disconnect()
    for group in (ours, None, alone):
        distributed.all_reduce(value, group=group)
    assert value.item() == 2**6


if __name__ == '__main__':
    warnings.filterwarnings('ignore', '.*torch.distributed.nn.functional')
    reducer.BUCKET_BYTES = 1  # each gradient leaves as early as it may
    for name, check in list(globals().items()):
        if name.startswith('check_') and all(word in name for word in sys.argv[2:]):
            all_succeed(2, check)
