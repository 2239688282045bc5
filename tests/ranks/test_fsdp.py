"""FSDP computes what one process does, or says why it cannot."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import padertrainer as pt
from padertrainer.train.distributed import block_calls, sharding
from tests.helpers import Net, examples, make, weights
from tests.ranks.launch import all_succeed, on_ranks

pytestmark = pytest.mark.skipif(torch.__version__ < '2.13', reason='FSDP needs torch 2.13')
WIDTH = 32


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(sharding, 'SMALLEST_BLOCK', 500)


class Blocks(Net):
    """`call(block, hidden, example)` runs each block."""

    def __init__(self, call):
        super().__init__(dropout=0, norm=False, width=WIDTH)
        self.call = call
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, example):
        hidden = self.first(example['x'])
        for block in self.blocks:
            hidden = self.call(block, hidden, example)
        return self.last(hidden)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, hidden, meddle=None):
        if meddle:
            meddle(self, hidden)
        return self.down(self.up(self.norm(hidden)).tanh())


def train(folder, call, ranks=2, **options):
    options.update(accumulation='mean', virtual_minibatch_size=4 // ranks, parallel='fsdp')
    trainer = make(folder, lambda: Blocks(call), pt.optimizer.SGD(lr=0.02), stop=2, **options)
    trainer.train(pt.data.shard(examples(8)))
    return weights(trainer)


def plain(block, hidden, example):
    return block(hidden)


def twice(use_reentrant):
    def call(block, hidden, example):
        for _ in range(2):
            hidden = checkpoint(block, hidden, use_reentrant=use_reentrant)
        return hidden

    return call


def test_it_trains_as_one_process_does(tmp_path):
    cases = [(plain, 'bf16'), (plain, 'fp16'), (twice(True), 'fp32'), (twice(False), 'bf16')]

    def all_cases(name, ranks):
        return [
            train(tmp_path / f'{name}{i}', call, ranks, precision=precision)
            for i, (call, precision) in enumerate(cases)
        ]

    ours = all_succeed(2, lambda rank: all_cases('two', 2))[0]
    torch.testing.assert_close(ours, all_cases('one', 1), rtol=0, atol=1e-6)


@pytest.mark.parametrize('precision', ['bf16', 'fp16'])
def test_the_backward_pass_keeps_no_copy_of_a_block(tmp_path, precision):
    def run(rank):
        def call(block, hidden, example):
            saved = []
            with torch.autograd.graph.saved_tensors_hooks(
                lambda x: saved.append(x) or x, lambda x: x
            ):
                hidden = block(hidden)
            held.extend(x.untyped_storage().nbytes() for x in saved if x.numel() == WIDTH**2)
            return hidden

        held = []
        train(tmp_path, call, precision=precision)
        return held

    assert [set(held) for held in all_succeed(2, run)] == [{0}, {0}]


def test_a_block_that_is_called_without_autocast_warns(tmp_path):
    def call(block, hidden, example):
        with torch.autocast('cpu', enabled=False):
            return checkpoint(block, hidden.float(), use_reentrant=False)

    def run(rank):
        with pytest.warns(UserWarning, match='A Linear runs without autocast'):
            return train(tmp_path / 'two', call, precision='bf16')

    expected = train(tmp_path / 'one', call, 1, precision='bf16')
    torch.testing.assert_close(all_succeed(2, run)[0], expected, rtol=0, atol=3e-4)


def skipped_by_one_rank(block, hidden, example):
    return hidden if example['id'] % 2 else block(hidden)


def ignored_by_one_rank(block, hidden, example):
    return (block(hidden), hidden)[example['id'] % 2]


def gradient_penalty(block, hidden, example):
    return torch.autograd.grad(block(hidden).sum(), hidden, create_graph=True)[0]


def written_through_data(block, hidden, example):
    return block(hidden, lambda block, hidden: block.up.weight.data.mul_(0.5))


def written_later(block, hidden, example):
    halve = torch.no_grad()(lambda block, hidden: block.up.weight.mul_(0.5))
    return block(hidden, halve if example['id'] >= 4 else None)


def weight_used_outside(block, hidden, example):
    return block(hidden) @ block.up.weight


def result_not_returned(block, hidden, example):
    return (
        block(hidden, lambda block, x: setattr(block, 'extra', block.up(x))).detach() + block.extra
    )


@pytest.mark.parametrize(
    ('call', 'message'),
    [
        (skipped_by_one_rank, 'The ranks use different blocks'),
        (ignored_by_one_rank, 'The ranks use different blocks'),
        (gradient_penalty, 'cannot differentiate through a block'),
        (written_through_data, 'changes its parameter blocks.0.up.weight'),
        (written_later, 'changes its parameter blocks.0.up.weight'),
        (weight_used_outside, 'are whole only while the block is called'),
        (result_not_returned, 'return all that the loss needs'),
    ],
)
def test_what_it_cannot_compute_is_refused(tmp_path, call, message):
    errors = on_ranks(2, lambda rank: train(tmp_path, call), timeout=30)
    assert all(message in str(error) for error in errors), errors


def test_a_gradient_that_fsdp_misses_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(block_calls.BlockCalls, '_before', lambda *_: None)
    errors = on_ranks(2, lambda rank: train(tmp_path, twice(use_reentrant=True)))
    assert all('has missed a part of the gradient of blocks' in str(x) for x in errors), errors


def test_sparse_gradients_are_refused(tmp_path):
    model = Net()
    model.table = nn.Embedding(3, 2, sparse=True)
    errors = on_ranks(2, lambda rank: make(tmp_path, model, parallel='fsdp').train(examples(4)))
    assert all('table has sparse=True' in str(error) for error in errors), errors


def test_uneven_validation_with_a_collective_counts_each_item_once(tmp_path):
    class Contrastive(Blocks):
        def review(self, example, output):
            torch.distributed.all_gather([torch.empty_like(output) for _ in range(2)], output)
            return {**super().review(example, output), 'scalars': {'id': example['id']}}

    def run(rank):
        trainer = make(tmp_path, Contrastive(plain), parallel='fsdp')
        return [trainer.evaluate(pt.data.shard(examples(n, 1)))['id'] for n in (3, 5)]

    assert all_succeed(2, run) == [[2, 3], [2, 3]]
