"""A resume with other sizes goes on at the next item."""

import json

import numpy as np
import pytest
import torch

from padertrainer.data import Loader, mix
from tests.helpers import Net, examples, load, make, on, stop_at
from tests.ranks.launch import all_succeed

COUNT = 61
LENGTHS = np.random.default_rng(0).integers(1, 10, COUNT)


def seen(folder, stop, data=None, epochs=1, **sizes):
    """Train until iteration `stop`, or to the end, and return the ids in each batch."""
    trainer, batches = make(folder, Net(norm=False), stop=(epochs, 'epoch')), []
    trainer.register_hook(on(post_step=lambda _, x, *rest: batches.append(x['id'].tolist())))
    trainer.register_hook(stop_at(stop))
    trainer.train(Loader(data or examples(COUNT), **sizes), resume='auto')
    return batches


@pytest.mark.parametrize('is_mixed', [False, True])
def test_the_items_keep_their_order_through_several_changes(tmp_path, is_mixed):
    data = mix({'a': examples(50), 'b': examples(9, 50)}, {'a': 1, 'b': 1}) if is_mixed else None
    whole = seen(tmp_path / 'whole', None, data, 2, batch_size=6)
    parts = []
    for stop, size in (2, 4), (3, 9), (5, 9), (7, 2), (None, 6):
        batches = seen(tmp_path / 'parts', stop, data, 2, batch_size=size)
        assert len(batches[0]) == size
        parts += batches
    assert sum(parts, []) == sum(whole, []) and parts[-5:] == whole[-5:]


def test_the_rest_is_batched_anew_under_a_new_limit_and_resumes_exactly(tmp_path):
    def run(folder, *stages):
        options = [(stop, {'max_padded_length': limit}) for stop, limit in stages]
        return [seen(tmp_path / folder, stop, lengths=LENGTHS, **x) for stop, x in options]

    before, after = run('a', (3, 40), (None, 15))
    assert sorted(sum(before + after, [])) == list(range(COUNT))
    assert max(len(batch) * LENGTHS[batch].max() for batch in after) <= 15
    assert sum(run('b', (3, 40), (6, 15), (None, 15)), []) == before + after


def test_items_that_the_old_size_would_drop_are_used(tmp_path):
    batches = seen(tmp_path, 1, batch_size=25, drop_last=True)
    batches += seen(tmp_path, None, batch_size=4, drop_last=True)
    assert sorted(sum(batches, [])) == list(range(COUNT))


def test_with_other_ranks_too(tmp_path):
    first = seen(tmp_path, 2, batch_size=5)

    def work(rank):
        batches = seen(tmp_path, None, batch_size=9)
        (tmp_path / f'{rank}.json').write_text(json.dumps(batches))

    all_succeed(2, work)
    later = [json.loads((tmp_path / f'{rank}.json').read_text()) for rank in range(2)]
    assert sorted(sum(first + later[0] + later[1], [])) == list(range(COUNT))


def test_from_a_checkpoint_that_does_not_name_its_size(tmp_path):
    first = seen(tmp_path, 3, batch_size=7)
    checkpoint = load(tmp_path)
    del checkpoint['run']['ranks'][0]['feed']['cursor']['mark']['sizes']
    torch.save(checkpoint, tmp_path / 'checkpoints/ckpt_3.pth')
    assert sorted(sum(first + seen(tmp_path, None, batch_size=2), [])) == list(range(COUNT))
