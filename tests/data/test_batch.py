import collections
import dataclasses

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import PackedSequence, pack_sequence

import padertrainer as pt

Pair = collections.namedtuple('Pair', 'a b')


@dataclasses.dataclass(frozen=True)
class Frozen:
    x: object


class Movable:
    def to(self, device):
        return str(device)


def test_types_and_sharing_are_kept_and_the_input_is_unchanged():
    shared = np.ones(2)
    example = {
        'pair': Pair(shared, [shared, 'text', None]),
        'frozen': Frozen(np.ones(1)),
        'default': collections.defaultdict(list, x=torch.ones(1)),
        'user': collections.UserDict(x=np.ones(1)),
        'packed': pack_sequence([torch.ones(2)]),
        'movable': Movable(),
        'names': np.array(['a', 'b']),
    }
    moved = pt.data.example_to_device(example, 'meta')
    assert all(type(moved[key]) is type(example[key]) for key in example if key != 'movable')
    assert moved['pair'].a is moved['pair'].b[0]
    tensors = [moved['pair'].a, moved['frozen'].x, moved['default']['x'], moved['user']['x']]
    assert all(tensor.is_meta for tensor in [*tensors, moved['packed'].data])
    assert isinstance(moved['packed'], PackedSequence) and moved['packed'].batch_sizes.is_cpu
    assert (moved['default']['new'], moved['movable']) == ([], 'meta')
    assert moved['names'] is example['names']
    assert example['pair'].a is shared and example['default']['x'].is_cpu
    assert type(example['frozen'].x) is type(example['user']['x']) is np.ndarray


@pytest.mark.parametrize(
    'array',
    [
        np.arange(4.0)[::-1],
        np.broadcast_to(np.arange(2), (2, 2)),
        np.arange(3, dtype='>f4'),
        np.array(2.0),
        np.array([1j]),
    ],
)
@pytest.mark.filterwarnings('error')
def test_awkward_arrays(array):
    assert pt.data.example_to_device(array, 'cpu').tolist() == array.tolist()


def test_to_numpy():
    array = np.ones(2)
    assert not pt.utils.to_numpy(array).flags.writeable and array.flags.writeable
    assert pt.utils.to_numpy(torch.ones(1).bfloat16(), copy=True).flags.writeable
    with pytest.raises(RuntimeError, match='detach=True'):
        pt.utils.to_numpy(torch.ones(1, requires_grad=True))
