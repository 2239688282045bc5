"""Recurrent layers in each precision and mode. On a card they follow cuDNN's rules."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import padertrainer as pt
from padertrainer.train import hooks
from tests import simulated_gpu
from tests.helpers import Net, assert_equal, every, examples, make, on, weights

pytestmark = pytest.mark.any_device


class Recurrent(Net):
    def __init__(self, kind=nn.LSTM, **options):
        super().__init__(dropout=0, norm=False)
        self.layer = kind(6, 6, **options)

    def forward(self, batch):
        self.layer.flatten_parameters()
        return self.last(self.recur(self.first(batch['x'])))

    def recur(self, hidden):
        return self.layer(hidden)[0]


class Packed(Recurrent):
    def recur(self, hidden):
        packed = pack_sequence([hidden[:1], hidden[1:]], enforce_sorted=False)
        return self.layer(packed)[0].data


class WithState(Recurrent):
    def recur(self, hidden):
        state = (hidden[:1], hidden[1:2]) if self.layer.mode == 'LSTM' else hidden[:1]
        return self.layer(hidden, hx=state)[0]


def first_gradient(folder, build, factor, precision):
    model, kept = make(folder, build).model, []
    model.review = lambda batch, output: {'loss': factor * (output - batch['y']).square().mean()}
    trainer = make(folder, model, stop=1, precision=precision)
    gradient = lambda _: kept.append(model.layer.weight_ih_l0.grad.clone())  # noqa: E731
    trainer.register_hook(on(on_before_optimizer_step=gradient))
    trainer.train(examples(1))
    return kept[0] / factor


@pytest.mark.parametrize('precision', ['bf16', 'fp16'])
@pytest.mark.parametrize(
    ('model', 'kind'),
    [(Recurrent, nn.LSTM), (Packed, nn.GRU), (WithState, nn.LSTM), (WithState, nn.RNN)],
)
def test_small_gradients_are_those_of_float32(tmp_path, model, kind, precision):
    factor = 1e-8 if precision == 'bf16' else 1e-4  # fp16 alone has no number below 6e-8
    expected, gradient = (
        first_gradient(tmp_path / x, lambda: model(kind), factor, x) for x in ('fp32', precision)
    )
    assert (gradient - expected).norm() < 0.03 * expected.norm()


def test_under_bf16_only_the_layer_computes_in_float32(tmp_path):
    trainer, dtypes = make(tmp_path, Recurrent, stop=1, precision='bf16'), []
    trainer.model.layer.register_forward_hook(lambda _, x, y: dtypes.append(y[0].dtype))
    trainer.model.last.register_forward_hook(lambda _, x, y: dtypes.append(y.dtype))
    trainer.train(examples(1))
    trainer.evaluate(examples(1))
    trainer.predict(examples(1))
    assert dtypes == [torch.float32, torch.bfloat16] * 3


class DropsItsInput(nn.LSTM):
    def forward(self, hidden):
        return super().forward(nn.functional.dropout(hidden, 0.5, self.training))


class Frozen(Recurrent):
    def __init__(self, kind):
        super().__init__(kind, num_layers=2, dropout=0.5)
        self.layer.requires_grad_(False).eval()


@pytest.mark.cuda
@pytest.mark.parametrize('precision', ['fp32', 'bf16', 'fp16'])
@pytest.mark.parametrize('kind', [nn.LSTM, DropsItsInput])
def test_the_layers_before_one_in_eval_mode_train_as_on_the_cpu(tmp_path, kind, precision):
    def change(device):
        optimizer = pt.optimizer.SGD(lr=0.1)
        trainer = make(tmp_path / device, lambda: Frozen(kind), optimizer, 2, precision=precision)
        if precision == 'fp16':
            trainer.model.review = lambda batch, output: {'loss': output.float().mean() / 8}
        before = weights(trainer)['first.weight']
        trainer.train(examples(2), device=device)
        assert (trainer.model.layer.training, trainer.model.layer.dropout) == (False, 0.5)
        return weights(trainer)['first.weight'] - before

    expected = change('cpu')
    assert (change('cuda') - expected).norm() < 0.05 * expected.norm()
    assert torch.backends.cudnn.enabled


@pytest.mark.filterwarnings('ignore:This torch compiles the backward pass under autocast')
def test_a_compiled_model_trains_as_an_eager_one(tmp_path):
    def train(name, compile):
        options = {'precision': 'bf16', 'compile': compile, 'stop': 2}
        trainer = make(
            tmp_path / name, lambda: Frozen(nn.LSTM), pt.optimizer.SGD(lr=0.1), **options
        )
        trainer.train(examples(2))
        return weights(trainer)

    if simulated_gpu.library is not None:
        pytest.skip('the simulated GPU has no torch.compile')
    torch.testing.assert_close(train('compiled', {'backend': 'aot_eager'}), train('eager', False))


@pytest.mark.cuda
@pytest.mark.filterwarnings('error:RNN module weights')
def test_the_weights_stay_in_one_buffer_through_averaging_and_a_resume(tmp_path):
    class Trusts(Recurrent):
        def forward(self, batch):
            return self.last(self.recur(self.first(batch['x'])))

    def train(name, stop):
        trainer = make(tmp_path / name, Trusts, stop=stop, precision='bf16')
        trainer.register_validation_hook(examples(1), trigger=every(2))
        trainer.register_hook(hooks.WeightAveragingHook(0.5))
        trainer.test_run(examples(2), examples(1))
        trainer.train(examples(4), resume='auto')
        trainer.evaluate(examples(1), checkpoint='best')
        return weights(trainer)

    train('resumed', 2)
    torch.testing.assert_close(train('resumed', 4), train('whole', 4))


@pytest.mark.cuda(simulated=True)
def test_without_the_trainer_the_simulator_has_the_faults_of_cudnn():
    layer, x = nn.LSTM(6, 6).cuda().eval(), torch.ones(4, 6, device='cuda')
    with torch.autocast('cuda', torch.bfloat16):
        output = layer(x)[0]
    assert output.dtype == torch.float16
    with pytest.raises(RuntimeError, match='only be called in training mode'):
        output.sum().backward()
    layer.bias_hh_l0.data = layer.bias_hh_l0.data.clone()
    with pytest.warns(UserWarning, match='not part of single contiguous chunk'):
        layer(x)


@pytest.mark.parametrize('error', [ZeroDivisionError, KeyboardInterrupt])
def test_an_error_within_the_layer_leaves_no_trace(tmp_path, error):
    def fail(*args):
        raise error

    trainer = make(tmp_path, lambda: Frozen(nn.LSTM), precision='bf16')
    layer = trainer.model.layer
    layer.check_forward_args = fail
    with pytest.raises(error):
        trainer.train(examples(1))
    assert (layer.training, layer.dropout) == (False, 0.5)
    assert not layer._forward_pre_hooks and not layer._forward_hooks
    assert not torch.is_autocast_enabled(trainer.device.type)


def test_autocast_goes_on_after_an_error_that_the_model_catches(tmp_path):
    class Catches(Recurrent):
        def recur(self, hidden):
            with pytest.raises(RuntimeError, match='input_size'):
                self.layer(hidden[:, :2])
            return hidden.float()

    trainer, dtypes = make(tmp_path, Catches, precision='bf16'), []
    trainer.model.last.register_forward_hook(lambda _, x, y: dtypes.append(y.dtype))
    trainer.evaluate(examples(1))
    assert dtypes == [torch.bfloat16]


def test_a_model_can_be_copied_and_pickled_during_a_run(tmp_path):
    def duplicate(trainer, summary):
        copies.extend([copy.deepcopy(trainer.model), pickle.loads(pickle.dumps(trainer.model))])

    trainer, copies = make(tmp_path, Recurrent, stop=1, precision='bf16'), []
    trainer.register_hook(on(post_optimize=duplicate))
    trainer.train(examples(1))
    batch = pt.data.example_to_device(examples(1)[0], trainer.device)
    assert_equal([model(batch) for model in copies], [trainer.model(batch)] * 2)
