"""A score means what it says, and predictions come in the dataset's order."""

import importlib
import json
import types

import numpy as np
import pytest
import torch
import torchmetrics
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import padertrainer as pt
from padertrainer.train import hooks
from tests.helpers import (
    Net,
    assert_equal,
    curves,
    every,
    examples,
    load,
    make,
    on,
    oracle,
    weights,
)
from tests.ranks.launch import all_succeed

ITEMS = [
    {'x': x, 'y': x.sum(0, keepdim=True) * index}
    for index, x in enumerate(torch.linspace(-1, 1, 39).view(13, 3))
]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(ITEMS)


LOADERS = {
    'Loader': lambda: pt.data.Loader(ITEMS, 4),
    'by length': lambda: pt.data.Loader(ITEMS, lengths=range(1, 14), max_padded_length=30),
    'DataLoader': lambda: DataLoader(ITEMS, 6, shuffle=True),
    'batch_sampler': lambda: DataLoader(ITEMS, batch_sampler=[[0], range(1, 10), [10, 11, 12]]),
    'stream': lambda: DataLoader(Stream(), 6),
}


def true_loss(folder):
    return make(folder).evaluate(pt.data.Loader(ITEMS, 13))['loss']


@pytest.mark.parametrize('name', LOADERS)
def test_a_score_is_the_mean_over_the_items(tmp_path, name):
    trainer = make(tmp_path)
    trainer.register_hook(on(on_evaluation_batch_end=lambda t, x, *_: t.log('y', x['y'].mean())))
    scores = trainer.evaluate(LOADERS[name]())
    assert scores['loss'] == pytest.approx(true_loss(tmp_path), rel=1e-5)
    assert scores['y'] == pytest.approx(np.mean([x['y'] for x in ITEMS]), rel=1e-5)


def test_ranks_score_each_item_once(tmp_path):
    def evaluate(rank):
        padded = DataLoader(ITEMS, 3, sampler=DistributedSampler(ITEMS, 2, rank))
        loaders = [padded, *(build() for name, build in LOADERS.items() if name != 'stream')]
        with pytest.raises(ValueError, match='All ranks start on the same batch'):
            scores = [make(tmp_path).evaluate(loader)['loss'] for loader in loaders]
            make(tmp_path).evaluate(LOADERS['stream']())
        return scores

    assert all_succeed(2, evaluate) == [pytest.approx([true_loss(tmp_path)] * 5, rel=1e-5)] * 2


def test_a_list_of_values_counts_each_once_and_padertorchs_model_is_weighted(tmp_path):
    with oracle() as padertorch:

        class Frames(padertorch.Model):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(1, 1)

            def forward(self, batch):
                return batch

            def review(self, batch, output):
                return {
                    'loss': batch.float().mean(),
                    'scalars': {'frames': [batch[0]] * (2 + batch[0])},
                }

    scores = make(tmp_path, Frames).evaluate(DataLoader(range(4), 3))
    assert scores == pytest.approx({'loss': 1.5, 'frames': 15 / 7})


class Noisy:
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return {**ITEMS[index], 'x': ITEMS[index]['x'] + torch.rand(3) + np.random.rand()}


@pytest.mark.parametrize('wrap', [pt.data.Loader, DataLoader])
def test_a_score_does_not_follow_the_scripts_seed(tmp_path, wrap):
    trainer = make(tmp_path)
    trainer.register_validation_hook(wrap(Noisy(), 2))
    trainer.train(examples(4))
    _, best = load(tmp_path)['hooks']['BackOffValidationHook']['ckpt_ranking'][0]
    for seed in (1, 2):
        assert (
            make(tmp_path, seed=seed).evaluate(wrap(Noisy(), 2), checkpoint='best')['loss'] == best
        )


@pytest.mark.parametrize(
    'name', ['accuracy', 'valAcc', 'f1_macro', 'si-sdr', 'BLEU', 'top5', 'mAP']
)
def test_a_metric_that_usually_rises_needs_its_direction(tmp_path, name):
    with pytest.raises(ValueError, match='maximize=True .* maximize=False'):
        make(tmp_path).register_validation_hook(examples(1), name)
    with pytest.raises(ValueError, match='early_stopping_maximize=True'):
        hooks.ValidationHook(every(1), examples(1), early_stopping_metric=name)
    assert not hooks.ValidationHook(every(1), examples(1), name, maximize=False).maximize


@pytest.mark.parametrize(
    'name', ['wer_snr5', 'pesq_rmse', 'sdr_loss', 'neg_si_snr', 'top1_error', 'mape', 'perplexity']
)
def test_other_metrics_are_minimized(name):
    assert not hooks.ValidationHook(every(1), examples(1), name).maximize


def test_the_best_file_gives_the_weights_that_earned_its_score(tmp_path):
    trainer = make(tmp_path / 'a', lambda: Net.new(), stop=6)
    trainer.register_hook(hooks.WeightAveragingHook(0.9))
    trainer.train(examples(6))
    saved, path = load(tmp_path / 'a'), tmp_path / 'a/checkpoints/ckpt_6.pth'
    assert_equal(dict(Net().load_checkpoint(path).state_dict()), dict(saved['averaged_model']))
    assert_equal(dict(Net.from_checkpoint(path).state_dict()), dict(saved['averaged_model']))
    assert_equal(Net().load_checkpoint(path, 'model').state_dict(), saved['model'])
    for with_optimizer, entry in ((False, 'averaged_model'), (True, 'model')):
        (stage := make(tmp_path / 'b')).init_from(path, with_optimizer)
        assert_equal(weights(stage), dict(saved[entry]))


def test_a_reused_hook_starts_anew(tmp_path):
    def build():
        return [
            hooks.ValidationHook(every(2), examples(2, 70), early_stopping_patience=1),
            hooks.WeightAveragingHook(0.5),
            hooks.LRAnnealingHook(every(1), [(8, 0.1)], 'iteration'),
        ]

    def trial(name, lr, own):
        trainer = make(tmp_path / name, optimizer=pt.optimizer.Adam(lr=lr), stop=8)
        trainer.register_hook(own)
        trainer.train(examples(10))
        return (
            weights(trainer),
            curves(tmp_path / name)['validation/loss'],
            own[0].ckpt_ranking[0][1],
        )

    trial('first', 0.1, shared := build())
    assert_equal(trial('second', 0.01, shared), trial('alone', 0.01, build()))


class Measured(Net):
    def __init__(self, metric):
        super().__init__()
        self.ids = metric

    def review(self, example, output):
        self.ids.update(float(example['id']))
        return {**super().review(example, output), 'scalars': {'ids': self.ids}}


class OwnMean:
    def __init__(self):
        self.values = []

    def update(self, value):
        self.values.append(value)

    def compute(self):
        return np.mean(self.values)

    def reset(self):
        self.values.clear()


def measure(folder, metric, held_out):
    trainer = make(folder, lambda: Measured(metric()), stop=4, summary_trigger=every(4))
    trainer.register_validation_hook(held_out, 'ids', trigger=every(3))
    trainer.test_run(examples(8), held_out)
    trainer.train(examples(8))


@pytest.mark.parametrize('metric', [torchmetrics.MeanMetric, OwnMean])
def test_one_metric_object_serves_training_and_validation(tmp_path, metric):
    measure(tmp_path, metric, examples(3, 100))
    assert curves(tmp_path)['training/ids'] == [(4, 1.5)]
    assert curves(tmp_path)['validation/ids'] == [(0, 101), (3, 101), (4, 101)]


@pytest.mark.filterwarnings('ignore:.*was called before the ``update``')
@pytest.mark.parametrize(('count', 'expected'), [(3, 303), (1, 100)])
def test_a_metric_object_is_computed_over_all_ranks(tmp_path, count, expected):
    all_succeed(2, lambda _: measure(tmp_path, torchmetrics.SumMetric, examples(count, 100)))
    assert curves(tmp_path)['training/ids'] == [(4, 28)]
    assert {value for _, value in curves(tmp_path)['validation/ids']} == {expected}


class Echo(Net):
    def forward(self, batch):
        return batch


def as_list(model, batch):
    return batch.tolist()


@pytest.mark.parametrize('wrap', [pt.data.Loader, DataLoader])
def test_predictions_are_not_shuffled(tmp_path, wrap):
    outputs = make(tmp_path, Echo).predict(wrap(range(11), 4, shuffle=True))
    assert torch.cat(outputs).tolist() == list(range(11))


def test_predictions_by_length_are_put_in_order_or_refused(tmp_path):
    trainer, loader = make(tmp_path, Echo), pt.data.Loader(range(11), 4, lengths=range(11, 0, -1))
    assert sum(trainer.predict(loader, step=as_list), []) == list(range(11))
    for options in ({}, {'to': tmp_path / 'out.jsonl'}):
        with pytest.raises(ValueError, match="cannot restore the dataset's order"):
            trainer.predict(loader, **options)


@pytest.mark.parametrize('beams', [(1, 1), (1, 2)])
def test_unfinished_predictions_count_only_for_the_same_step(tmp_path, capsys, beams):
    class Items:
        def __len__(self):
            return 6

        def __getitem__(self, index):
            if index == 4 and not (tmp_path / 'mounted').exists():
                raise OSError
            return index

    def predict(beam):
        loader, path = pt.data.Loader(Items(), 2), tmp_path / 'out.jsonl'
        make(tmp_path, Echo).predict(loader, to=path, step=lambda _, x: (beam * x).tolist())
        return list(map(json.loads, path.read_text().splitlines()))

    with pytest.raises(OSError):
        predict(beams[0])
    (tmp_path / 'mounted').touch()
    assert predict(beams[1]) == [beams[1] * index for index in range(6)]
    assert ('Going on with' in capsys.readouterr().out) == (beams[0] == beams[1])


def test_a_metric_with_a_value_for_each_class_logs_each(tmp_path):
    class PerClass(Net):
        recall = types.SimpleNamespace(compute=lambda: torch.tensor([0, 1.0]), reset=lambda: None)

        def review(self, example, output):
            return {**super().review(example, output), 'scalars': {'recall': self.recall}}

    scores = make(tmp_path, PerClass).evaluate(examples(2))
    assert (scores['recall/0'], scores['recall/1']) == (0, 1) and 'recall' not in scores


def test_a_metric_object_brings_nothing_into_an_evaluation(tmp_path):
    class UpdatesAlways(Net):
        def __init__(self):
            super().__init__()
            self.mean = importlib.import_module('torchmetrics').MeanMetric()

        def review(self, example, output):
            self.mean.update(example['id'])
            scalars = {} if self.training else {'id': self.mean}
            return {**super().review(example, output), 'scalars': scalars}

    trainer = make(tmp_path, UpdatesAlways, checkpoint_trigger=every(2))
    trainer.register_validation_hook(examples(3, 10))
    trainer.train(examples(4))
    assert [value for _, value in curves(tmp_path)['validation/id']] == [11] * 3
    assert trainer.model.mean.compute() == 1.5
