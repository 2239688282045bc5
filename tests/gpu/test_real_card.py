"""What the simulator cannot show: cuDNN, CUDA graphs, the allocator, and a card that lags."""

import json

import pytest
import torch
from torch import nn

import padertrainer as pt
from padertrainer.train import hooks
from tests.helpers import Net, assert_equal, curves, every, examples, load, make, on, weights
from tests.train.test_healing import Splits
from tests.train.test_splitting import Halves

pytestmark = pytest.mark.cuda(simulated=False)
GRAPHS = {'mode': 'reduce-overhead'}


class Speech(pt.Model):
    def __init__(self):
        super().__init__()
        self.front = nn.Sequential(nn.Conv1d(8, 64, 3), nn.BatchNorm1d(64), nn.Dropout(0.2))
        self.lstm = nn.LSTM(64, 32, bidirectional=True, batch_first=True)
        self.attention = nn.TransformerEncoderLayer(64, 2, 64, batch_first=True)

    def forward(self, batch):
        return self.attention(self.lstm(self.front(batch['x']).mT)[0]).mean(1)[:, :8]

    def review(self, batch, output):
        return {'loss': (output - batch['x'].mean(2)).square().mean()}


class Noisy:
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return {'x': torch.randn(8, 30) + index / 20}


@pytest.fixture
def deterministic(monkeypatch):
    monkeypatch.setenv('CUBLAS_WORKSPACE_CONFIG', ':4096:8')
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize('precision', ['fp32', 'bf16', 'fp16'])
def test_with_deterministic_kernels_a_resume_is_exact(tmp_path, deterministic, precision):
    collate = torch.utils.data.default_collate
    for name, stop, seed in (('a', 12, 0), ('b', 7, 0), ('b', 12, 1)):
        trainer = make(tmp_path / name, Speech, stop=stop, seed=seed, precision=precision)
        trainer.register_validation_hook([collate([Noisy()[0]])])
        trainer.register_hook(hooks.WeightAveragingHook(0.5))
        data = pt.data.Loader(Noisy(), batch_size=4, workers=2, collate_fn=collate, seed=0)
        trainer.train(data, resume='auto')
    assert_equal(load(tmp_path / 'a')['model'], load(tmp_path / 'b')['model'])
    assert not load(tmp_path / 'a')['model']['lstm.bias_ih_l0'].isnan().any()


def test_a_card_that_lags_behind_changes_no_result(tmp_path, monkeypatch):
    def train(name, hook):
        trainer = make(tmp_path / name, stop=30, checkpoint_trigger=every(10), keep_last=9)
        trainer.model.register_forward_hook(hook)
        trainer.register_validation_hook(examples(11))
        trainer.train(examples(12))
        logged = {tag: x for tag, x in curves(tmp_path / name).items() if 'timings' not in tag}
        saved = [load(tmp_path / name, iteration)['model'] for iteration in (10, 20, 30)]
        return logged, saved, trainer.predict(examples(11))

    monkeypatch.setattr('padertrainer.train.saving.writer.BACKGROUND_BYTES', 0)
    lagging = train('lagging', lambda *_: torch.cuda._sleep(20_000_000))  # cycles
    assert_equal(lagging, train('in step', lambda *_: torch.cuda.synchronize()))


@pytest.mark.parametrize('share', [0.5, 2.5])  # of an activation: too little for forward; backward
def test_a_batch_that_the_allocator_refuses_is_split(tmp_path, share):
    def train(name):
        pt.seed_everything(0)
        model = Splits()
        model.first, model.last = nn.Linear(3, 20_000), nn.Linear(20_000, 1)
        trainer = make(tmp_path / name, model, pt.optimizer.SGD(lr=1e-5), 2, accumulation='mean')
        trainer.train([{'id': 0, 'x': rows, 'y': rows[:, :1]}] * 2)
        return weights(trainer)

    rows = torch.rand(4096, 3)
    whole = train('whole')
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + share * 4096 * 20_000 * 4
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        torch.testing.assert_close(train('split'), whole)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert curves(tmp_path / 'split')['training/split_examples'] == [(2, 2)]


class Logs(Net):
    def __init__(self):
        super().__init__(dropout=0)

    def review(self, example, output):
        review = super().review(example, output)
        return {**review, 'scalars': {'output': output}, 'histograms': {'outputs': output}}


class SplitsInReview(Logs):
    split_example = Halves.split_example

    def review(self, example, output):
        if len(output) > 2 and example['id'] % 3 == 0 and self.training:
            raise torch.OutOfMemoryError('CUDA out of memory.')
        return {**super().review(example, output), 'weight': len(output)}


@pytest.mark.parametrize(
    ('model', 'options'),
    [
        (Logs, {}),
        (Logs, {'virtual_minibatch_size': 3}),
        (Logs, {'precision': 'fp16'}),
        (SplitsInReview, {'accumulation': 'mean'}),
    ],
)
def test_cuda_graphs_give_the_results_of_eager_code(tmp_path, model, options):
    def train(name, compile):
        def go_back(trainer, summary):
            if trainer.iteration == 8 and not asked:
                asked.append(trainer.roll_back())

        asked, folder, optimizer = [], tmp_path / name, pt.optimizer.SGD(lr=0.01, momentum=0.5)
        trainer = make(folder, model, optimizer, stop=14, compile=compile, **options)
        trainer.register_validation_hook(examples(2))
        trainer.register_hook([hooks.WeightAveragingHook(0.5), hooks.GradientStatisticsHook()])
        trainer.register_hook(on(post_optimize=go_back))
        trainer.train(examples(6))
        logged = curves(folder)
        return weights(trainer), logged['training/output'], logged['validation/loss']

    torch.compiler.reset()
    tolerance = 1e-2 if 'precision' in options else 1e-4
    torch.testing.assert_close(
        train('graphs', GRAPHS), train('eager', False), rtol=tolerance, atol=tolerance
    )


def test_a_profile_shows_the_cards_kernels(tmp_path):
    trainer = make(tmp_path, stop=5)
    trainer.register_hook(hooks.ProfilerHook(start=2, updates=2))
    trainer.train(examples(5))
    (path,) = (tmp_path / 'profile').iterdir()
    assert 'kernel' in {event.get('cat') for event in json.loads(path.read_text())['traceEvents']}
