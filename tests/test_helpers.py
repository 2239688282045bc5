"""Each helper beside padertorch's."""

import dataclasses
import inspect
import operator

import numpy as np
import pytest
import torch
from matplotlib import pyplot

import padertrainer as pt
from tests.helpers import Net, oracle

rng = np.random.default_rng(0)
MASK = rng.random((7, 2, 5))
STFT = rng.normal(size=(7, 5)) + 1j * rng.normal(size=(7, 5))


@dataclasses.dataclass
class Item:
    x: object


def plot():
    pyplot.plot([1, 3, 2])
    return pyplot.gcf()


CALLS = [
    ('summary.mask_to_image', MASK),
    ('summary.mask_to_image', torch.tensor(MASK).float(), True, 'magma', 'upper'),
    ('summary.stft_to_image', STFT),
    ('summary.stft_to_image', torch.tensor(STFT).abs(), False, None, 'lower', 20),
    ('summary.spectrogram_to_image', MASK, True),
    ('summary.spectrogram_to_image', MASK * 0),
    ('summary.spectrogram_to_image', MASK, False, None, 'upper', False),
    ('summary.audio', MASK[:, 0]),
    ('summary.audio', torch.tensor(MASK[0]), 8000, True, False),
    ('summary.audio', np.zeros(4)),
    ('summary.figure_to_image', plot),
    ('data.utils.pad_tensor', MASK.astype(np.float32), 9, 0),
    ('data.utils.pad_tensor', np.ones((2, 2), int), 3, -1),
    ('data.utils.collate_fn', [{'a': 1, 'b': {'c': 2}}, {'a': 3, 'b': {'c': 4}}]),
    ('data.utils.collate_fn', (Item({'a': 1}), Item({'a': 2}))),
    ('data.example_to_numpy', {'a': [torch.ones(2, requires_grad=True), 'text']}, True),
    ('utils.to_numpy', torch.tensor(STFT).conj()),
    *[
        ('utils.to_list', x, n)
        for x, n in [(1, 2), ('ab', None), ((1, 2), 2), ({1: 2}, 2), ({3}, 1)]
    ],
    *[('configurable.class_to_str', x) for x in (torch.nn.ReLU, 'torch.nn.GRU', dict, Net.new)],
    ('configurable.import_class', 'torch.nn.functional.relu'),
    ('configurable.recursive_class_to_str', {'a': [{'factory': Net}], 'b': (1,)}),
    ('configurable.config_to_instance', [{'factory': Item, 'x': {'partial': 'len'}}]),
    ('configurable.resolve_main_python_path',),
    ('io.loads_config', 'a: [1, {b: 2.5}]'),
    ('io.dumps_config', {'a': np.float32(0.5), 'b': np.arange(2)}, '.json'),
]


@pytest.mark.parametrize('call', CALLS, ids=operator.itemgetter(0))
def test_results_equal_padertorchs(call):
    def result(library):
        return operator.attrgetter(call[0])(library)(*(x() if x is plot else x for x in call[1:]))

    with oracle() as padertorch:
        theirs = result(padertorch)
    ours = result(pt)
    np.testing.assert_equal(ours, theirs)
    assert (type(ours), getattr(ours, 'dtype', 0)) == (type(theirs), getattr(theirs, 'dtype', 0))


def test_the_remaining_helpers(tmp_path, monkeypatch):
    def results(library):
        monkeypatch.setenv('STORAGE_ROOT', str(root := tmp_path / library.__name__))
        model = Net()
        model.first.requires_grad_(False)
        folders = [library.io.get_new_storage_dir('a', prefix=p) for p in (None, None, 'x')]
        return (
            [folder.relative_to(root) for folder in folders if folder.is_dir()],
            dataclasses.asdict(library.summary.num_parameters(model)),
            library.data.Sorter('n')([{'n': 1}, {'n': 3}, {'n': 2}]),
            library.summary.review_dict(loss=1, texts={'a': 'b'}),
        )

    with oracle() as padertorch:
        assert results(pt) == results(padertorch)


METHODS = [
    *(f'Trainer.{name}' for name in ('__init__', 'train', 'test_run', 'register_validation_hook')),
    *(f'Module.{x}' for x in ('from_storage_dir', 'from_config_and_checkpoint', 'load_checkpoint')),
    *(f'optimizer.{name}' for name in ('Adam', 'SGD', 'Adadelta')),
    *(f'io.{name}' for name in pt.io.__all__ if not name.startswith('read_')),
    *(f'summary.{name}' for name in pt.summary.tbx_utils.__all__),
    *(
        f'train.hooks.{x}Hook'
        for x in ('Validation', 'BackOffValidation', 'ProgressBar', 'LRScheduler')
    ),
    'Configurable.from_file',
    'summary.tfevents.load_events_as_dict',
]


@pytest.mark.parametrize('name', METHODS)
def test_signatures_start_with_padertorchs(name):
    def parameters(library):
        every = inspect.signature(operator.attrgetter(name)(library)).parameters.values()
        return [(p.name, p.kind, p.name in ('device', 'maximize') or p.default) for p in every]

    with oracle() as padertorch:
        theirs = parameters(padertorch)
    assert parameters(pt)[: len(theirs)] == theirs
