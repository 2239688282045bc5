"""The complete sequence of calls, with their arguments."""

import random
from pathlib import Path

import pytest
import torch

import padertrainer as pt
from padertrainer.train import hooks
from padertrainer.train.internals import internals_of
from padertrainer.train.listeners import EVENTS
from tests.helpers import (
    Net,
    assert_equal,
    curves,
    every,
    examples,
    load,
    make,
    on,
    stop_at,
    weights,
)


def show(value):
    if isinstance(value, dict):
        if 'id' in value:
            return f'x{value["id"]}'
        if 'model' in value:
            return f'state{value["iteration"]}'
        return 'loss' if 'loss' in value.get('scalars', value) else 'dict'
    if isinstance(value, torch.Tensor):
        return 'output' if value.ndim else 'loss'
    if isinstance(value, BaseException):
        return type(value).__name__
    return value.name if isinstance(value, Path) else str(value)


def recording(base, calls, names=EVENTS):
    def recorder(event):
        def method(self, trainer, *own_names):
            extra = [f'{trainer.iteration}/{trainer.epoch}'] if event == 'pre_step' else []
            calls.append(' '.join([event.removeprefix('on_'), *extra, *map(show, own_names)]))

        return method

    return type('Recording', (base,), {event: recorder(event) for event in names})


def watched(folder, **options):
    trainer, calls = make(folder, **options), []
    trainer.register_hook(recording(hooks.Hook, calls)())
    return trainer, calls


def batch(i):
    return [
        f'train_batch_start x{i}', f'post_step x{i} output loss', 'before_backward loss',
        'after_backward', f'train_batch_end x{i}',
    ]  # fmt: skip


def save(i):
    return [f'save_checkpoint state{i}', f'checkpoint_saved ckpt_{i}.pth']


def evaluation(prefix, name=None):
    return [
        f'evaluation_start {name}', 'evaluation_batch_start x7',
        'evaluation_batch_end x7 output loss',
        f'summary {prefix} loss', f'evaluation_end {name} loss',
    ]  # fmt: skip


STEP = ['before_optimizer_step', 'before_zero_grad', 'post_optimize dict']
START = ['setup train', 'train_start']
FIRST = ['pre_step 0/0', *save(0), 'train_epoch_start']
SUMMARY = 'summary training loss'
END = ['train_end', 'close', 'teardown train']


def test_training(tmp_path):
    trainer, calls = watched(tmp_path, stop=2)
    trainer.train(examples(2))
    assert calls == [
        *START, *FIRST, *batch(0), *STEP, 'pre_step 1/0', *batch(1), *STEP, 'train_epoch_end',
        SUMMARY, 'pre_step 2/1', *save(2), *END,
    ]  # fmt: skip


@pytest.mark.any_device
def test_training_with_validation_and_a_window(tmp_path):
    trainer, calls = watched(tmp_path, stop=2, virtual_minibatch_size=2)
    trainer.register_validation_hook(examples(1, 7))
    trainer.train(examples(3))
    assert calls == [
        *START, *evaluation('validation'), *FIRST, *batch(0), *batch(1), *STEP, 'pre_step 1/0',
        *batch(2), *STEP, 'train_epoch_end', SUMMARY, *evaluation('validation'), 'pre_step 2/1',
        *save(2), *END,
    ]  # fmt: skip


@pytest.mark.parametrize(
    ('stop', 'middle'),
    [
        (1, ['pre_step 1/0', *batch(1), *STEP, 'train_epoch_end', SUMMARY, 'pre_step 2/1',
             *save(2), *END]),
        (2, ['pre_step 2/1', 'train_epoch_start', *batch(0), *STEP, 'pre_step 3/1', *save(3),
             'train_end', SUMMARY, *END[1:]]),
    ],
)  # fmt: skip
def test_resumed(tmp_path, stop, middle):
    make(tmp_path, stop=stop).train(examples(2))
    trainer, calls = watched(tmp_path, stop=stop + 1)
    trainer.train(examples(2), resume=True)
    assert calls == ['setup train', f'load_checkpoint state{stop}', 'train_start', *middle]


def test_stopped(tmp_path):
    trainer, calls = watched(tmp_path)
    trainer.hooks.insert(0, stop_at(0, 'on_train_batch_start'))
    trainer.train(examples(3))
    assert calls == [
        *START, *FIRST, *batch(0), *STEP, 'pre_step 1/0', *save(1), 'train_end', SUMMARY, *END[1:],
    ]  # fmt: skip


def test_failed_with_failing_clean_up(tmp_path, capsys):
    trainer, calls = watched(tmp_path)
    trainer.hooks.insert(
        0,
        on(on_after_backward=lambda t: 1 / 0, close=lambda t: [][0], teardown=lambda t, s: {}['k']),
    )
    with pytest.raises(ZeroDivisionError):
        trainer.train(examples(3))
    assert calls == [*START, *FIRST, *batch(0)[:3], 'exception ZeroDivisionError', *END[1:]]
    errors = capsys.readouterr().err
    assert 'IndexError' in errors and 'KeyError' in errors
    assert (trainer.stage, trainer.writer) == (None, None)


def test_the_first_failing_close_is_raised_after_all_ran(tmp_path):
    trainer, calls = watched(tmp_path, stop=1)
    trainer.hooks[:0] = [on(close=lambda t: [][0]), on(close=lambda t: 1 / 0)]
    with pytest.raises(IndexError):
        trainer.train(examples(1))
    assert calls[-3:] == END


@pytest.mark.any_device
def test_manual(tmp_path):
    class Manual(Net):
        def manual_step(self, trainer, example):
            review = self.review(example, self(example))
            trainer.backward(review['loss'])
            trainer.apply_gradients()
            return review

    class Own(pt.Trainer):
        def backward(self, loss):
            loss.backward()

    trainer, calls = watched(tmp_path / 'a', model=Manual, stop=1, cls=Own)
    trainer.train(examples(1))
    assert calls == [
        *START, *FIRST, 'train_batch_start x0', 'before_backward loss', 'after_backward', *STEP,
        'post_step x0 None loss', 'train_batch_end x0', 'train_epoch_end', SUMMARY, 'pre_step 1/1',
        *save(1), *END,
    ]  # fmt: skip
    make(tmp_path / 'b', stop=1).train(examples(1))
    assert_equal(weights(trainer), load(tmp_path / 'b')['model'])


def test_evaluate_test_predict_save_and_load(tmp_path):
    trainer, calls = watched(tmp_path)
    trainer.evaluate(examples(1, 7))
    trainer.test(examples(1, 7), name='far')
    trainer.predict(examples(1, 7))
    assert not list(tmp_path.iterdir())
    trainer.save_checkpoint()
    trainer.load_checkpoint()
    assert calls == [
        'setup validation', *evaluation('validation'), 'teardown validation',
        'setup test', *evaluation('test_far', 'far'), 'teardown test',
        'setup predict', 'evaluation_start None', 'evaluation_batch_start x7',
        'evaluation_batch_end x7 output None', 'evaluation_end None dict', 'teardown predict',
        *save(-1), 'load_checkpoint state-1',
    ]  # fmt: skip


def test_a_data_module(tmp_path):
    class Data(pt.DataModule):
        reload_every_n_epochs = 2

        def prepare_data(self):
            calls.append('prepare_data')

        def train_dataset(self):
            calls.append('train_dataset')
            return examples(1)

        def validation_dataset(self):
            calls.append('validation_dataset')
            return examples(1)

        test_dataset = validation_dataset

    calls = []
    data = recording(Data, calls, ['setup', 'teardown', 'on_train_epoch_start'])()
    trainer = make(tmp_path, stop=3)
    trainer.register_validation_hook(data)
    trainer.train(data)
    trainer.test(data)
    assert calls == [
        'prepare_data', 'setup train', 'validation_dataset', 'train_epoch_start', 'train_dataset',
        'train_epoch_start', 'train_epoch_start', 'train_dataset', 'teardown train',
        'setup test', 'validation_dataset', 'teardown test',
    ]  # fmt: skip
    with pytest.raises(NotImplementedError, match='predict_dataset'):
        trainer.predict(data)


@pytest.mark.parametrize('stop', range(1, 9))
@pytest.mark.any_device
def test_a_data_module_resumes_exactly(tmp_path, stop):
    class Data(pt.DataModule):
        reload_every_n_epochs = 2
        loads = 0

        def setup(self, trainer, stage):
            self.trainer = trainer

        def train_dataset(self):
            self.loads += 1
            return examples(2, random.randrange(99) + self.loads + self.trainer.epoch)

        def state_dict(self):
            return {'loads': self.loads}

        def load_state_dict(self, state):
            self.loads = state['loads']

    for name, until, seed in (('a', 10, 0), ('b', stop, 0), ('b', 10, 1)):
        data = Data()
        make(tmp_path / name, stop=until, seed=seed).train(data, resume='auto')
    assert data.loads == 3
    assert_equal(load(tmp_path / 'a')['model'], load(tmp_path / 'b')['model'])


@pytest.mark.parametrize('registered', [False, True])
def test_a_model_is_called_once_after_the_default_hooks(tmp_path, registered):
    class Model(Net):
        def setup(self):
            raise AssertionError('not the event')

        def on_train_start(self, trainer):
            calls.append('model')

        def configure_hooks(self):
            return [on(on_train_start=lambda t: calls.append('configured'), priority=16)]

    trainer, calls = make(tmp_path, Model), []
    trainer.register_hook(on(on_train_start=lambda t: calls.append('late'), priority=14))
    trainer.register_hook(on(on_train_start=lambda t: calls.append('default')))
    trainer.register_hook([trainer.model] if registered else [])
    trainer.evaluate(examples(1))
    trainer.train(examples(1))
    assert calls == ['configured', 'default', 'model', 'late']


@pytest.mark.parametrize(
    ('name', 'meant'),
    [
        ('on_epoch_end', 'on_train_epoch_end'),
        ('poststep', 'post_step'),
        ('on_validation_end', 'on_evaluation_end'),
    ],
)
def test_a_near_miss_draws_a_warning(tmp_path, name, meant):
    with pytest.warns(UserWarning, match=f'{name} is no event.*{meant}'):
        make(tmp_path).register_hook(type('Mine', (hooks.Hook,), {name: lambda self: 0})())


def test_unused_events_cost_nothing(tmp_path):
    trainer, tables = make(tmp_path), []
    trainer.register_hook(
        on(on_train_start=lambda t: tables.append(internals_of(t).stages.current.events.table))
    )
    trainer.train(examples(1), progress_bar=False)
    used = {event for event, methods in tables[0].items() if methods} - {'reset_hook_state'}
    assert used == {'pre_step', 'post_step', 'post_optimize', 'close', 'on_train_start'}


@pytest.mark.any_device
def test_log_progress_and_example_index(tmp_path):
    class Shows(Net):
        def review(self, example, output):
            trainer.log('index', trainer.example_index, progress=True)
            return {
                **super().review(example, output),
                'progress': {'id': torch.tensor(example['id'])},
            }

    trainer = make(tmp_path, Shows, stop=2, virtual_minibatch_size=2, summary_trigger=every(1))
    trainer.register_validation_hook(examples(2), trigger=every(1))
    trainer.train(examples(5))
    seen = curves(tmp_path)
    assert seen['training/index'] == [(1, 0.5), (2, 2.5)]
    assert seen['validation/index'][0] == (0, 0.5)
    assert trainer.progress_metrics.keys() == {'loss', 'index', 'id'} and 'training/id' not in seen
    assert trainer.progress_metrics['id'] == 3


@pytest.mark.parametrize('options', [{}, {'accumulation': 'mean'}, {'precision': 'fp16'}])
def test_a_known_loss_is_seen_unchanged_and_no_graph_is_kept(tmp_path, options):
    class Fixed(pt.Model):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.tensor(0.25))

        def forward(self, example):
            return self.weight * 3

        def review(self, example, loss):
            kept = {'buffers': {'b': {'loss': loss}}, 'images': {'i': loss.expand(1, 2, 2)}}
            return {'loss': loss, 'weight': 5, 'audios': {'a': (loss.expand(4), 8000)}, **kept}

        def modify_summary(self, summary):
            kept = [entry['loss'] for entry in summary['buffers'].pop('b')]
            kept += [summary['images']['i'][0, 0, 0], summary['audios']['a'][0][0]]
            assert not any(tensor.requires_grad for tensor in kept)
            seen.extend(map(float, kept))
            return super().modify_summary(summary)

    class Own(pt.Trainer):
        def backward(self, loss):
            seen.append(loss.item())
            super().backward(loss)

    seen = []
    make(
        tmp_path,
        Fixed,
        pt.optimizer.SGD(lr=0),
        stop=1,
        cls=Own,
        virtual_minibatch_size=2,
        **options,
    ).train([0, 1])
    assert seen == [0.75] * 6
    assert curves(tmp_path)['training/loss'] == [(1, 0.75)]
