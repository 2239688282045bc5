"""Checks on two ranks with a card each. A process that has used a GPU cannot fork them."""

import sys
import warnings
from pathlib import Path

import pytest
import torch

import padertrainer as pt
from tests import simulated_gpu
from tests.gpu.test_recurrent import Recurrent
from tests.helpers import MODES, Net, assert_equal, examples, load, make, on, weights
from tests.ranks.launch import all_succeed
from tests.train.test_healing import Picky, on_device

FOLDER = Path(sys.argv[1])


def check_that_each_rank_takes_its_own_card(rank):
    trainer = make(FOLDER / 'own')
    trainer.train(pt.data.shard(examples(8)), device=0)
    assert trainer.device.index == torch.cuda.current_device() == rank


def check_that_a_shared_card_is_named(rank):
    torch.cuda.device_count = lambda: 1
    with pytest.warns(UserWarning, match='Several ranks share the device cuda:0'):
        make(FOLDER / 'shared').evaluate(pt.data.shard(examples(2)), device=0)


def check_that_the_resume_is_exact(rank):
    for mode in MODES:
        for name, stop, seed in (('a', 6, 0), ('b', 3, 0), ('b', 6, 2)):
            trainer = make(FOLDER / mode / name, stop=stop, seed=seed + rank, parallel=mode)
            trainer.register_validation_hook(pt.data.shard(examples(3)))
            trainer.train(pt.data.shard(examples(10)), resume='auto')
        assert_equal(load(FOLDER / mode / 'a')['model'], load(FOLDER / mode / 'b')['model'])


def check_that_weights_on_the_cards_count_as_on_the_host(rank):
    results = []
    for name, wrap in (('host', lambda weight, output: weight), ('card', on_device)):
        model = lambda: Picky({2, 4, 5}, wrap, nan=9, norm=False)  # noqa: E731
        trainer = make(FOLDER / name, model, virtual_minibatch_size=2, accumulation='mean')
        trainer.train(pt.data.shard(examples(16)))
        results.append(weights(trainer))
    torch.testing.assert_close(*results)
    assert load(FOLDER / 'card')['run']['tally']['totals'] == {'skipped_examples': 3}


def check_that_sharded_checkpoints_resume_exactly(rank):
    if 'fsdp' in MODES:
        for stop, seed in ((3, 0), (6, 2)):
            options = {'parallel': 'fsdp', 'sharded_checkpoints': True}
            trainer = make(FOLDER / 'parts', stop=stop, seed=seed + rank, **options)
            trainer.register_validation_hook(pt.data.shard(examples(3)))
            trainer.train(pt.data.shard(examples(10)), resume='auto')
        assert_equal(weights(trainer), dict(load(FOLDER / 'fsdp/a')['model']))


def check_that_recurrent_layers_train_under_fsdp_as_under_ddp(rank):
    def train(mode, precision):
        options = {'parallel': mode, 'precision': precision}
        optimizer = pt.optimizer.SGD(lr=0.05)
        trainer = make(FOLDER / 'lstm' / mode / precision, Recurrent, optimizer, 3, **options)
        with warnings.catch_warnings():
            warnings.filterwarnings('error', 'RNN module weights')
            trainer.register_validation_hook(pt.data.shard(examples(2)))
            trainer.train(pt.data.shard(examples(6)))
            assert not [x for x in warnings.filters if x[0] == 'ignore' and 'RNN' in str(x[1])]
        return trainer

    for precision in ('fp32', 'bf16') if 'fsdp' in MODES else ():
        sharded = train('fsdp', precision)
        torch.testing.assert_close(weights(sharded), weights(train('ddp', precision)))
        flattened = sharded.model.layer.cuda().parameters()
        assert len({weight.untyped_storage().data_ptr() for weight in flattened}) == 1


def check_that_gathered_tensors_leave_the_card_one_by_one(rank):
    if simulated_gpu.library is None or 'fsdp' not in MODES:
        return
    from tests.simulated_gpu.runtime import memory

    def start(trainer, checkpoint):
        memory.peak = memory.live
        before.append(memory.live)

    model, before, extra = Net(width=64), [], []
    model.norm = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(12)))
    trainer = make(FOLDER / 'memory', model, stop=1, parallel='fsdp')
    trainer.register_hook(
        on(on_save_checkpoint=start, on_train_end=lambda t: extra.append(memory.peak - before[-1]))
    )
    trainer.train(pt.data.shard(examples(4)))
    assert 0 < extra[0] <= 3 * model.norm[0].weight.nbytes, extra


if __name__ == '__main__':
    for name, check in list(globals().items()):
        if name.startswith('check_'):
            all_succeed(2, check)
