"""Precision, accumulation and compile."""

import numpy as np
import pytest
import torch
from torch import nn

import padertrainer as pt
from padertrainer.train import hooks
from tests import sources
from tests.helpers import Net, assert_equal, curves, every, examples, load, make, on, weights


class Frames(pt.Model):
    """An example is any number of frames, and the loss their mean."""

    def __init__(self, weighted=True):
        super().__init__()
        self.weighted, self.layer = weighted, nn.Linear(2, 1)

    def forward(self, frames):
        return self.layer(frames)

    def review(self, frames, output):
        review = {
            'loss': output.square().mean(),
            'scalars': {'mean': frames.mean(), 'each': frames[:, 0]},
        }
        return {**review, 'weight': len(frames)} if self.weighted else review


class Ignores(Frames):
    def modify_summary(self, summary):
        summary['scalars'] = {key: np.mean(values) for key, values in summary['scalars'].items()}
        return summary


@pytest.mark.parametrize(('model', 'mean'), [(Frames, 1), (lambda: Frames(False), 3), (Ignores, 3)])
@pytest.mark.any_device
def test_weighted_means(tmp_path, model, mean):
    data = [torch.zeros(4, 2), torch.zeros(4, 2), torch.full((1, 2), 9.0)]
    metrics = make(tmp_path, model).evaluate(data)
    assert (metrics['mean'], metrics['each']) == (mean, 1)


def test_the_mean_of_a_window_is_the_gradient_of_one_batch(tmp_path):
    frames = torch.arange(20.0).view(10, 2) / 10
    whole = make(tmp_path / 'a', Frames, pt.optimizer.SGD(lr=0.1), stop=2)
    whole.train([frames])
    split = make(
        tmp_path / 'b',
        Frames,
        pt.optimizer.SGD(lr=0.1),
        stop=2,
        virtual_minibatch_size=2,
        accumulation='mean',
    )
    split.train([frames[:1], frames[1:]])
    torch.testing.assert_close(weights(split), weights(whole))


class Linear(pt.Model):
    """The gradient of the loss is the example."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 1, bias=False)

    def forward(self, example):
        return self.layer(example)

    def review(self, example, output):
        assert output.dtype == torch.float16
        return {'loss': output.float().sum()}


def test_fp16_logs_and_clips_the_true_norm(tmp_path):
    optimizer = pt.optimizer.SGD(gradient_clipping=1, lr=1)
    trainer = make(tmp_path, Linear, optimizer, stop=1, precision='fp16', virtual_minibatch_size=2)
    trainer.load_state_dict(
        {**trainer.state_dict(), 'loss_scale': {'scale': 1024, 'good_updates': 0}}
    )
    before, norms = weights(trainer)['layer.weight'], []

    def note(trainer):
        norms.append(trainer.model.layer.weight.grad.norm().item())

    trainer.register_hook(on(on_after_backward=note, on_before_optimizer_step=note))
    trainer.train([torch.tensor([3.0, 0]), torch.tensor([0, 4.0])])
    assert norms == [3 * 1024, 5 * 1024, 5]
    assert curves(tmp_path)['training/grad_norm'] == [(1, 5)]
    assert (before - trainer.model.layer.weight).norm().item() == pytest.approx(1)


@pytest.mark.any_device
def test_fp16_overflows_stand_still_and_the_scale_is_resumed(tmp_path):
    for stop in (2, 3):
        trainer = make(tmp_path, Linear, stop=stop, precision='fp16')
        trainer.register_hook(hooks.WeightAveragingHook())
        trainer.train([torch.tensor([3.0, 0])], resume='auto')  # overflows above a scale of 21845
    first, second, third = (load(tmp_path, number) for number in (0, 2, 3))
    assert_equal(second['model'], first['model'])
    assert not second['optimizer']['state'] and second['hooks']['WeightAveragingHook']['count'] == 0
    assert third['loss_scale'] == {'scale': 16384, 'good_updates': 1}
    assert (
        third['optimizer']['state'][0]['step']
        == third['hooks']['WeightAveragingHook']['count']
        == 1
    )
    assert curves(tmp_path)['training/skipped_updates'] == [(1, 1), (2, 2), (3, 2)]


@pytest.mark.parametrize(
    ('precision', 'dtype'), [('bf16', torch.bfloat16), ('fp16', torch.float16)]
)
@pytest.mark.any_device
def test_mixed_precision_resumes_exactly(tmp_path, precision, dtype):
    dtypes = set()
    for name, stop, seed in (('a', 14, 0), ('b', 1, 0), ('b', 8, 1), ('b', 14, 2)):
        trainer = make(tmp_path / name, stop=stop, seed=seed, precision=precision)
        trainer.register_validation_hook(examples(2))
        note = lambda t, example, output, review: dtypes.add(output.dtype)  # noqa: E731
        trainer.register_hook(on(post_step=note, on_evaluation_batch_end=note))
        trainer.test_run(examples(2), examples(2))
        trainer.train(sources.loader(), resume='auto')
    assert dtypes == {dtype}
    assert load(tmp_path / 'a')['optimizer']['state']
    assert_equal(weights(trainer), load(tmp_path / 'a')['model'])


def test_checkpoints_pass_between_plain_and_compiled_models(tmp_path):
    def partly():
        model = Net()
        model.first = torch.compile(model.first, backend='eager')
        return model

    kinds = [
        {'model': Net},
        {'model': lambda: torch.compile(Net(), backend='eager')},
        {'model': partly},
        {'compile': {'backend': 'aot_eager'}},
        {'model': Net},
    ]
    for stop, options in enumerate(kinds, 1):
        make(tmp_path / 'a', stop=stop, **options).train(examples(3), resume='auto')
        assert list(load(tmp_path / 'a')['model']) == list(Net().state_dict())
    make(tmp_path / 'b', stop=5).train(examples(3))
    torch.testing.assert_close(load(tmp_path / 'a')['model'], load(tmp_path / 'b')['model'])


def test_no_recompiling_from_step_to_step(tmp_path):
    def backend(graph, inputs):
        compiled_at.append(trainer.iteration)
        return graph

    compiled_at = []
    torch.compiler.reset()
    trainer = make(tmp_path, stop=12, compile={'backend': backend})
    trainer.register_validation_hook(examples(2))
    trainer.register_hook(hooks.LRAnnealingHook(every(1), [(12, 0.1)], 'iteration'))
    trainer.train(examples(3))
    assert compiled_at == [0]


@pytest.mark.filterwarnings('ignore')
def test_reduce_overhead_with_a_window_trains_as_eager_mode(tmp_path):
    torch.compiler.reset()
    for name, compile in (('a', False), ('b', {'mode': 'reduce-overhead'})):
        trainer = make(
            tmp_path / name,
            Frames,
            pt.optimizer.SGD(lr=0.1),
            compile=compile,
            virtual_minibatch_size=2,
        )
        trainer.train(list(torch.rand(3, 4, 2)))
    torch.testing.assert_close(weights(trainer), load(tmp_path / 'a')['model'])


@pytest.mark.parametrize('way', ['window', 'split'])
@pytest.mark.parametrize(
    ('compile', 'has_graphs'),
    [
        ({'mode': 'reduce-overhead'}, True),
        ({'options': {'triton.cudagraphs': True}}, True),
        ({'backend': 'cudagraphs'}, True),
        ({'mode': 'max-autotune-no-cudagraphs'}, False),
        ({'options': {'triton.cudagraphs': False}}, False),
    ],
)
def test_gradients_outlast_a_cuda_graphs_memory(tmp_path, monkeypatch, compile, has_graphs, way):
    """There are no CUDA graphs here, so each new step ruins the gradients as a replay would."""

    class Limited(Frames):
        def split_example(self, frames):
            return list(frames.chunk(2))

        def forward(self, frames):
            if len(frames) > 2:
                raise torch.OutOfMemoryError
            return super().forward(frames)

    def watch(model, **arguments):
        def note(weight):
            if was_none.pop():  # otherwise autograd adds to the gradient that is there
                in_graph.append(weight.grad)

        weight = model.layer.weight
        weight.register_hook(lambda _: was_none.append(weight.grad is None))
        weight.register_post_accumulate_grad_hook(note)
        return model

    def begin_step():
        steps.append(len(in_graph))
        while in_graph:
            in_graph.pop().fill_(torch.nan)

    was_none, in_graph, steps, results = [], [], [], []
    monkeypatch.setattr(torch, 'compile', watch)
    monkeypatch.setattr(torch.compiler, 'cudagraph_mark_step_begin', begin_step)
    size = 2 if way == 'window' else 1
    data = list(torch.rand(8, 2).split(4 // size))
    for name, given in (('a', False), ('b', compile)):
        options = {'compile': given, 'virtual_minibatch_size': size, 'accumulation': 'mean'}
        trainer = make(tmp_path / name, Limited, pt.optimizer.SGD(lr=0.1), 2, **options)
        trainer.train(data)
        results.append(weights(trainer))
    assert_equal(*results)
    assert any(steps) == has_graphs
