"""A batch arrives from a worker as it was made."""

import collections

import pytest
import torch

import padertrainer as pt

Pair = collections.namedtuple('Pair', 'inputs targets')


def through_a_worker(make_batch):
    (batch,) = pt.data.Loader([0], 1, collate_fn=lambda _: make_batch(), workers=1)
    return batch


def tensors():
    values = torch.arange(12.0).reshape(3, 4)
    kinds = (torch.bool, torch.int16, torch.bfloat16, torch.complex64)
    return {
        **{str(kind): values.to(kind) for kind in kinds},
        'transposed': values.clone().T,
        'part': values.clone()[1:, ::2],
        'number': torch.tensor(3),
        'empty': torch.empty(0, 4),
        'large': torch.arange(100_000),
        'leaf': values.clone().requires_grad_(),
    }


def test_tensors_keep_their_values_types_and_strides():
    batch = through_a_worker(tensors)
    torch.testing.assert_close(batch, tensors(), rtol=0, atol=0, check_stride=True)
    assert [name for name, x in batch.items() if x.requires_grad] == ['leaf']
    assert [name for name, x in batch.items() if x.numel() and x.is_shared()] == ['large']


def test_packed_and_sparse_tensors_arrive():
    def make_batch():
        signals = [torch.ones(3, 2), torch.zeros(1, 2)]
        return torch.nn.utils.rnn.pack_sequence(signals), torch.eye(3).to_sparse()

    packed, sparse = through_a_worker(make_batch)
    assert packed.batch_sizes.tolist() == [2, 1, 1] and packed.data.sum() == 6
    assert torch.equal(sparse.to_dense(), torch.eye(3))


def test_views_go_on_sharing_their_memory():
    def make_batch():
        tokens = torch.arange(5)
        return Pair(tokens[:-1], tokens[1:])

    batch = through_a_worker(make_batch)
    batch.inputs.zero_()
    assert batch.targets.tolist() == [0, 0, 0, 4]


@pytest.mark.timeout(60)
def test_a_batch_that_cannot_be_pickled_is_an_error_and_no_endless_wait():
    with pytest.raises(TypeError, match="cannot pickle 'generator'"):
        through_a_worker(lambda: {'words': (word for word in 'ab')})
