import types
from unittest import mock

import numpy as np
import pytest
import torch
from matplotlib import pyplot

import padertrainer as pt
from padertrainer.train import hooks
from tests.helpers import Net, curves, every, examples, make, tensorboard


def model_with(extra, modify=None):
    class Model(Net):
        def review(self, example, output):
            return {**super().review(example, output), **extra(self, example, output)}

        def modify_summary(self, summary):
            if modify:
                modify(summary)
            return super().modify_summary(summary)

    return Model


def test_every_kind_reaches_tensorboard(tmp_path):
    def extra(model, example, output):
        if not model.create_snapshot:
            return {}
        pyplot.plot([1, 2])
        signal = torch.zeros(80, dtype=torch.bfloat16)
        return {
            'histograms': {'h': output.bfloat16()},
            'images': {'i': output.sigmoid().bfloat16()[None]},
            'audios': {'a': signal, 'b': (np.zeros(80), 8000)},
            'texts': {'t': 'text'},
            'figures': {'f': pt.summary.figure()},
        }

    trainer = make(tmp_path, model_with(extra))
    trainer.register_validation_hook(examples(2))
    trainer.train(examples(2))
    shares = [f'time_rel_{x}' for x in ('data_loading', 'to_device', 'forward', 'review')]
    own = ['loss', 'h', 'i', 'a', 'b', 't/text_summary', 'f']
    expected = {
        'training': [*own, 'grad_norm', 'grad_norm_', 'lr/param_group_0'],
        'validation': own,
        'training_timings': [
            *shares,
            'time_per_iteration',
            'time_rel_backward',
            'time_rel_optimize',
        ],
        'validation_timings': [
            *shares,
            'time_per_iteration',
            'validation_time',
            'non_validation_time',
        ],
    }
    tags = {f'{prefix}/{key}' for prefix, keys in expected.items() for key in keys}
    assert set(tensorboard(tmp_path).Tags()['tensors']) == tags
    (path,) = tmp_path.glob('events*')
    events = [e for e in pt.summary.tfevents.load_events_as_dict(path) if 'summary' in e]
    values = {e['summary']['value'][0]['tag']: e['summary']['value'][0] for e in events}
    assert [values[f'training/{key}']['audio']['sample_rate'] for key in 'ab'] == [16000, 8000]


def test_the_mean_of_bf16_ones_is_one(tmp_path):
    one = torch.ones((), dtype=torch.bfloat16)
    trainer = make(tmp_path, model_with(lambda *_: {'scalars': {'one': one}}), stop=1000)
    trainer.train(examples(1) * 1000)
    assert curves(tmp_path)['training/one'] == [(1000, 1.0)]


def test_what_modify_summary_gets(tmp_path):
    def extra(model, example, output):
        snapshots.append(model.create_snapshot)
        labels = torch.tensor([[example['id'], 7]])
        return {
            'scalars': {'labels': labels},
            'buffers': {'out': [output]},
            'snapshots': {'s': output},
        }

    def modify(summary):
        labels, outputs = summary['scalars'].pop('labels'), summary['buffers'].pop('out')
        assert not summary['snapshots'].pop('s').requires_grad
        seen.append((labels, {type(x) for x in labels}, [x[0].requires_grad for x in outputs]))

    seen, snapshots = [], []
    trainer = make(tmp_path, model_with(extra, modify), summary_trigger=every(2))
    trainer.register_validation_hook(
        examples(2, start=8), trigger=lambda i, e: i == 1, validate_at_end=False
    )
    trainer.train(examples(4))
    assert seen == [([a, 7, a + 1, 7], {int}, [False, False]) for a in (8, 0, 2)]
    assert snapshots == [True, True, False, False, True, False]


@pytest.mark.parametrize(
    ('extra', 'message'),
    [
        ({'scalars': {'x': 1}, 'texts': {'x': ''}}, 'training/x is used for scalars and for texts'),
        ({'buffers': {'b': 1}}, r"still holds \['b'\]"),
        ({'images': {'i': np.zeros(3)}}, r"images\['i'\]"),
        ({'scalars': {'s': None}}, "NoneType for 's'"),
        ({'weight': -1}, r"review\['weight'\] is -1"),
    ],
)
def test_faults_are_named(tmp_path, extra, message):
    with pytest.raises(ValueError, match=message):
        make(tmp_path, model_with(lambda *_: extra)).train(examples(2))


def test_a_stand_in_trainer_will_do():
    trainer = types.SimpleNamespace(
        model=Net(),
        writer=mock.Mock(),
        iteration=1,
        epoch=0,
        train_timer=pt.trainer.ContextTimerDict(),
    )
    hook = hooks.SummaryHook(every(1))
    hook.update_summary({'scalars': {'a': [1, 2]}, 'histograms': {'h': np.arange(1_000_003)}})
    hook.pre_step(trainer)
    trainer.writer.add_scalar.assert_called_once_with('training/a', 1.5, 1)
    assert trainer.writer.add_histogram.call_args[0][1].tolist() == list(range(3, 1_000_003))
    assert hook.summary == hook.empty_summary_dict()


def test_one_event_file_per_call_in_order(tmp_path):
    for stop in (1, 2, 3):
        make(tmp_path, stop=stop).train(examples(1), resume='auto')
    assert len(list(tmp_path.glob('events*'))) == 3
    assert [step for step, _ in curves(tmp_path)['training/loss']] == [1, 2, 3]


def test_another_writer_class(tmp_path):
    from torch.utils.tensorboard import SummaryWriter

    for stop in (1, 2):
        trainer = make(tmp_path, stop=stop)
        trainer.writer_cls = SummaryWriter
        trainer.train(examples(1), resume='auto')
    assert len(list(tmp_path.glob('events*'))) == 2
    assert [step for step, _ in curves(tmp_path)['training/loss']] == [1, 2]
