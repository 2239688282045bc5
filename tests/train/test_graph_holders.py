"""`test_run` finds graphs in global variables, without reading all of a large one."""

import cProfile
import pstats
import sys

import pytest
import torch

from padertrainer.train.hooks.release import graph_holders
from tests.helpers import Net, examples, make


def set_global(monkeypatch, value):
    monkeypatch.setattr(sys.modules['__main__'], 'KEPT', value, raising=False)


@pytest.mark.parametrize(
    'build',
    [
        lambda size: [{'id': [index]} for index in range(size)],
        lambda size: {index: [index] for index in range(size)},
        lambda size: {'train': [set(range(size))]},
        lambda size: [[[0] * 20 for _ in range(100)] for _ in range(size // 25)],
    ],
    ids=['list', 'dict', 'set', 'nested'],
)
def test_the_work_does_not_grow_with_a_global_variable(tmp_path, monkeypatch, build):
    def calls(size):
        set_global(monkeypatch, build(size))
        with cProfile.Profile() as profile:
            assert graph_holders(trainer) == []
        return pstats.Stats(profile).total_calls

    trainer = make(tmp_path)
    assert calls(50_000) < 1.1 * calls(5_000) < 200_000


@pytest.mark.parametrize('index', [0, 4999])
@pytest.mark.parametrize('kind', [list, lambda items: dict(enumerate(items))], ids=['list', 'dict'])
def test_a_graph_at_either_end_is_named(tmp_path, monkeypatch, kind, index):
    items = [0] * 5000
    items[index] = {'loss': torch.ones(1, requires_grad=True) * 2}
    set_global(monkeypatch, kind(items))
    assert graph_holders(make(tmp_path)) == [f"__main__.KEPT[{index}]['loss']"]


def test_test_run_finds_a_loss_that_is_appended_to_a_long_global_list(tmp_path, monkeypatch):
    class Appending(Net):
        def review(self, example, output):
            review = super().review(example, output)
            losses.append(review['loss'])
            return review

    set_global(monkeypatch, losses := [0.0] * 50_000)
    with pytest.warns(
        UserWarning, match=r'__main__\.KEPT\[500\d\d\].* keeps a tensor with a graph'
    ):
        make(tmp_path, Appending).test_run(examples(4), examples(2))
