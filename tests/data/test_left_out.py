"""A Loader leaves out filtered items, and a limited number of broken ones."""

import json
import os

import lazy_dataset
import numpy as np
import pytest
import torch

import padertrainer as pt
from tests.helpers import ROOT, Net, assert_equal, every, example, make, on, python, script, weights
from tests.ranks.launch import all_succeed


class Corpus:
    def __init__(self, filtered=(), broken=(), size=12):
        self.filtered, self.broken, self.size = filtered, broken, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if index in self.broken:
            raise OSError(f'{index}.wav is cut off')
        if index in self.filtered and index % 2:
            raise lazy_dataset.FilterException()
        item = {key: example(index)[key][0] for key in 'xy'}
        return None if index in self.filtered else {**item, 'id': index}


def loader(workers=0, max_bad_items=0, **options):
    return pt.data.Loader(
        Corpus(**options), 2, shuffle=False, workers=workers, max_bad_items=max_bad_items
    )


def plain_net():
    return Net(norm=False)


@pytest.mark.parametrize('workers', [0, 2])
def test_items_and_whole_batches_are_left_out(workers):
    batches = loader(workers, 2, filtered={1, 2, 3}, broken={4, 9})
    assert [x['id'].tolist() for x in batches] == [[0], [5], [6, 7], [8], [10, 11]]


@pytest.mark.parametrize('workers', [0, 1])
def test_the_error_names_the_item(workers):
    with pytest.raises(OSError) as raised:
        list(loader(workers, broken={7}))
    assert 'Loading item 7' in ' '.join(
        [str(raised.value), *getattr(raised.value, '__notes__', [])]
    )
    with pytest.raises(RuntimeError, match=r'item 9 .*9.wav is cut off\n.*max_bad_items=1.*\[7\]'):
        list(loader(workers, 1, broken={7, 9}))


def train(folder, stop, data, **options):
    trainer, seen = make(folder, plain_net, stop=stop, **options), []
    trainer.register_hook(on(on_train_batch_start=lambda _, x: seen.append(x['id'].tolist())))
    trainer.train(data, resume='auto')
    return weights(trainer), seen


@pytest.mark.parametrize('ranks', [1, 2])
def test_a_resume_is_exact_and_the_log_names_the_items(tmp_path, ranks):
    def data():
        return loader(0, 3, filtered={2, 3}, broken={6, 7, 9}, size=24)

    def run(_):
        whole, seen = train(tmp_path / 'whole', 12, data())
        parts = [train(tmp_path / 'parts', stop, data()) for stop in (1, 2, 3, 12)]
        assert_equal(parts[-1][0], whole)
        assert sum((own for _, own in parts), []) == seen
        return seen

    seen = all_succeed(2, run) if ranks > 1 else [run(0)]
    assert 'Item 9 is left out: OSError: 9.wav' in (tmp_path / 'whole/history/log.txt').read_text()
    assert 'Item 6 is left out' in (tmp_path / 'whole/history/log.txt').read_text()
    found = make(tmp_path / 'whole', plain_net).examples_at(data(), 2) if ranks == 1 else None
    assert ranks > 1 or [x['id'].tolist() for x in found] == [own[2] for own in seen]


def test_the_limit_holds_for_an_epoch_across_resumes(tmp_path):
    train(tmp_path, 3, loader(0, 1, broken={1, 11}))
    with pytest.raises(RuntimeError, match='max_bad_items=1'):
        train(tmp_path, 9, loader(0, 1, broken={1, 11}))


def test_evaluations_say_what_they_leave_out(tmp_path, capsys):
    trainer, data = make(tmp_path, plain_net), loader(0, 1, filtered={1, 2, 3}, broken={11})
    kept = [x for x in map(Corpus().__getitem__, range(12)) if x['id'] not in (1, 2, 3, 11)]
    expected = [None if index in (1, 2, 3, 11) else index for index in range(12)]
    assert trainer.evaluate(data) == pytest.approx(trainer.evaluate(pt.data.Loader(kept, 8)))
    assert sum(trainer.predict(data, step=lambda _, x: x['id'].tolist()), []) == expected
    trainer.predict(data, step=lambda _, x: x['id'].tolist(), to=tmp_path / 'ids.jsonl')
    assert list(map(json.loads, (tmp_path / 'ids.jsonl').read_text().splitlines())) == expected
    assert capsys.readouterr().out.count('has left out 4 items') == 3


def test_a_pipeline_that_cuts_segments_and_filters_short_ones_resumes_exactly(tmp_path):
    from padertrainer.data.segment import Segmenter

    def data():
        signals = [
            {'s': np.random.default_rng(n).normal(size=6 + 3 * n).astype('f')} for n in range(12)
        ]
        cut = Segmenter(12, include_keys=('s',), anchor='random')
        pick = lambda segments: segments[np.random.randint(len(segments))]['s']  # noqa: E731
        items = lazy_dataset.new(signals).map(cut).map(pick)
        items = items.map(lambda s: {'x': s.reshape(4, 3), 'y': s[:4, None], 'id': len(s)})
        return pt.data.Loader(items, 2, workers=1)

    whole, seen = train(tmp_path / 'whole', (2, 'epoch'), data())
    assert sum(map(len, seen)) == 2 * 10
    train(tmp_path / 'parts', 7, data(), checkpoint_trigger=every(3))
    assert_equal(train(tmp_path / 'parts', (2, 'epoch'), data())[0], whole)


@pytest.mark.parametrize('method', ['spawn'])
def test_spawned_workers_are_kept_and_get_each_epochs_dataset(tmp_path, method):
    source = f"""
        import json, multiprocessing, os
        import padertrainer as pt
        from tests.helpers import example, make, on

        class Items:
            level = loads = 0

            def __len__(self):
                return 4

            def __getitem__(self, index):
                self.loads += 1
                return {{**example(index), 'facts': [self.level, self.loads], 'pid': os.getpid()}}

        if __name__ == '__main__':
            multiprocessing.set_start_method({method!r})
            trainer = make({str(tmp_path)!r}, stop=(2, 'epoch'))
            items, seen, pids = Items(), [], set()
            trainer.register_validation_hook(pt.data.Loader(Items(), workers=2))
            trainer.register_hook(on(
                on_train_epoch_start=lambda t: setattr(items, 'level', t.epoch),
                on_train_batch_start=lambda _, x: seen.append(x['facts']) or pids.add(x['pid']),
                on_evaluation_batch_start=lambda _, x: pids.add(x['pid']),
            ))
            trainer.train(pt.data.Loader(items, workers=2))
            print(json.dumps([seen, len(pids), len(multiprocessing.active_children())]))
    """
    output = python(script(tmp_path / 'train.py', source), fresh=True, cwd=ROOT).stdout
    facts = [[level, loads] for level in (0, 1) for loads in (1, 1, 2, 2)]
    assert json.loads(output.splitlines()[-1]) == [facts, 2, 0]


class Changing:
    """The main process raises `level` with each epoch, or a worker does with each item."""

    level = of_the_class = 0

    def __init__(self, changer):
        self.changer = changer

    def __len__(self):
        return 3

    def set_epoch(self, epoch):
        self.level = epoch if self.changer == 'set_epoch' else 0
        Changing.of_the_class = epoch if self.changer == 'its class' else 0

    def __getitem__(self, index):
        self.level += self.changer == 'worker'
        return {**example(index), 'level': self.level + self.of_the_class, 'pid': os.getpid()}


@pytest.mark.parametrize(
    ('changer', 'levels', 'processes'),
    [
        (None, [0] * 6, 1),
        ('set_epoch', [0, 0, 0, 1, 1, 1], 2),
        ('its class', [0, 0, 0, 1, 1, 1], 2),
        ('hook', [0, 0, 0, 1, 1, 1], 2),
        ('worker', [1, 2, 3, 1, 2, 3], 2),
    ],
)
def test_a_forked_worker_is_kept_while_its_dataset_is_the_same(
    tmp_path, monkeypatch, changer, levels, processes
):
    class Watching(Net):
        def forward(self, batch):
            seen.append(batch)
            return super().forward(batch)

    def change_the_class(trainer):
        monkeypatch.setattr(Changing, 'of_the_class', trainer.epoch)

    trainer, seen = make(tmp_path, Watching, stop=(2, 'epoch')), []
    if changer == 'hook':
        trainer.register_hook(on(on_train_epoch_start=change_the_class))
    trainer.train(pt.data.Loader(Changing(changer), workers=1))
    assert [x['level'] for x in seen] == levels and len({x['pid'] for x in seen}) == processes
    assert not torch.multiprocessing.active_children()


def test_no_worker_outlives_an_error(tmp_path):
    trainer = make(tmp_path, plain_net)
    trainer.register_hook(on(post_optimize=lambda *_: 1 / 0))
    with pytest.raises(ZeroDivisionError) as kept:
        trainer.train(loader(workers=2))
    assert kept.value.__traceback__ and not torch.multiprocessing.active_children()
