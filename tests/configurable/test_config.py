import copy
import dataclasses
import functools
import json
from pathlib import Path

import pytest
import torch

import padertrainer as pt
from tests.helpers import Net, assert_equal, examples, load, make, oracle, python, script, weights

TASNET = 'padertorch.contrib.examples.source_separation.tasnet'


@dataclasses.dataclass
class Features:
    size: int = 4
    window: object = torch.nn.functional.relu
    layer: object = dataclasses.field(
        default_factory=functools.partial(torch.nn.Linear, in_features=2, out_features=3)
    )


class Encoder:
    def __init__(self, inputs, width=8, sizes=(1, 2), activation=None):
        self.width, self.activation = width, activation

    @classmethod
    def finalize_dogmatic_config(cls, config):
        config['inputs'] = 1
        config['sizes'] = [config['width'], config['inputs']]
        config['activation'] = {'factory': torch.nn.LeakyReLU}


class Outer:
    def __init__(self, encoder, head, features, options=None, name='x', **more):
        self.encoder, self.head, self.features = encoder, head, features

    @classmethod
    def finalize_dogmatic_config(cls, config):
        config['features'] = {'factory': Features}
        config['encoder'] = {'factory': Encoder, 'inputs': config['features']['size']}
        if config['encoder']['factory'] == Encoder:
            config['encoder']['activation']['negative_slope'] = 0.5
        config['head'] = {'partial': torch.nn.Linear, 'in_features': config['encoder']['width']}
        config.setdefault('name', 'y')


@pytest.mark.parametrize(
    'updates',
    [
        {},
        {'encoder': {'width': 3}, 'name': Path('a')},
        {'features': {'size': 9, 'layer': {'bias': False}}, 'options': {'a': {'b': (1, 2)}}},
        {
            'encoder': {
                'inputs': 2,
                'activation': {'factory': 'torch.nn.LeakyReLU', 'inplace': True},
            }
        },
        {'head': None, 'extra': {'factory': 'torch.nn.Dropout'}},
    ],
)
def test_get_config_and_its_text_equal_padertorchs(updates):
    def results(library):
        given = {'factory': Outer, **copy.deepcopy(updates)}
        config = library.Configurable.get_config(given)
        assert config is given
        return config, [library.io.dumps_config(config, suffix) for suffix in ('.json', '.yaml')]

    with oracle() as padertorch:
        assert results(pt) == results(padertorch)


def test_the_trainers_config_extends_padertorchs():
    def config(library):
        return library.Trainer.get_config({'model': {'factory': Net}, 'storage_dir': Path('/a')})

    with oracle() as padertorch:
        theirs = json.loads(json.dumps(config(padertorch)).replace('padertorch', 'padertrainer'))
    ours = config(pt)
    assert ours['optimizer'].pop('fused') is ours['optimizer'].pop('groups') is None
    assert {key: ours[key] for key in theirs} == theirs


@pytest.mark.parametrize(
    'updates',
    [
        {
            'factory': 'padertorch.modules.fully_connected_stack',
            'input_size': 3,
            'hidden_size': [4],
            'output_size': 2,
        },
        {'factory': 'padertorch.modules.normalization.Normalization', 'shape': [None, 2, 3, None]},
        {
            'factory': f'{TASNET}.model.TasNet',
            'encoder': {'factory': f'{TASNET}.tas_coders.TasEncoder'},
            'separator': {'factory': 'padertorch.modules.convnet.ConvNet'},
            'decoder': {'factory': f'{TASNET}.tas_coders.TasDecoder'},
        },
        {
            'factory': 'padertorch.contrib.je.modules.hybrid.CNN',
            'input_height': 8,
            'cnn_2d': {'in_channels': 1, 'out_channels': [2, 2], 'kernel_size': 3},
            'cnn_1d': {'out_channels': [3], 'kernel_size': 3},
        },
    ],
)
def test_padertorchs_layers_get_the_same_config(updates):
    with oracle() as padertorch:
        config = pt.Configurable.get_config(copy.deepcopy(updates))
        assert config == padertorch.Configurable.get_config(copy.deepcopy(updates))
        assert type(pt.Configurable.from_config(config)).__module__.startswith(
            ('padertorch', 'torch')
        )


def test_building():
    config = pt.Configurable.get_config({'factory': Outer, 'encoder': {'width': 3}})
    built = pt.Configurable.from_config(config)
    assert built.config is config and built.encoder.config is config['encoder']
    assert built.head(out_features=2).weight.shape == (2, 3)
    assert (built.encoder.activation.negative_slope, built.features.window.func) == (
        0.5,
        torch.nn.functional.relu,
    )


def test_defaults_for_a_replaced_factory_hold_as_far_as_they_fit():
    class Other:
        def __init__(self, width=1):
            pass

    config = pt.Configurable.get_config({'factory': Outer, 'encoder': {'factory': Other}})
    assert list(config['encoder']) == ['factory', 'width']
    assert type(pt.Configurable.from_config(config).encoder) is Other


@pytest.mark.parametrize(
    ('updates', 'message'),
    [
        ({'stop_triger': 1}, "config.stop_triger.*Did you mean 'stop_trigger'"),
        ({'optimizer': {'betass': 1}}, "config.optimizer.betass.*Did you mean 'betas'"),
        ({'model': {'factory': 'torch.nn.Liner'}}, "Did you mean 'Linear'"),
        ({'model': {'factory': 'torch.nn.Linear'}}, r"config.model lacks \['in_features'"),
        ({'model': Net()}, 'config file cannot hold'),
    ],
)
def test_faults_are_named(updates, message):
    with pytest.raises((TypeError, ValueError, ImportError), match=f'(?s){message}'):
        pt.Trainer.get_config({'model': {'factory': Net}, 'storage_dir': 'a', **updates})


@pytest.mark.parametrize('as_module', [False, True])
def test_sacred_with_a_command_line_and_a_class_in_main(tmp_path, as_module):
    script(
        tmp_path / 'experiment.py',
        """
        import sacred
        import padertrainer as pt
        from tests.helpers import Net, examples

        class Mine(Net):
            pass

        ex = sacred.Experiment('test', save_git_info=False)

        @ex.config
        def config():
            trainer = {'model': {'factory': Mine, 'dropout': 0.1}, 'storage_dir': 'run'}
            pt.Trainer.get_config(trainer)

        @ex.automain
        def main(_config):
            trainer = pt.Trainer.from_config(_config['trainer'])
            pt.io.dump_config(_config, 'run/config.json')
            trainer.register_validation_hook(examples(1))
            trainer.test_run(examples(2), examples(2))
            trainer.train(examples(2))
            assert type(trainer.model) is type(Mine.from_storage_dir('run')) is Mine
            assert type(pt.Model.from_checkpoint('run/checkpoints/ckpt_latest.pth')) is Mine
        """,
    )
    updates = ['trainer.model.width=2', 'trainer.optimizer.factory=padertorch.optimizer.SGD']
    updates += ['trainer.optimizer.momentum=0.5', 'trainer.stop_trigger=[3,"iteration"]']
    python(
        *(['-m', 'experiment'] if as_module else ['experiment.py']), 'with', *updates, cwd=tmp_path
    )
    checkpoint = load(tmp_path / 'run')
    factory = 'experiment.Mine' if as_module else 'Mine'
    assert checkpoint['config'] == {'factory': factory, 'dropout': 0.1, 'norm': True, 'width': 2}
    assert (checkpoint['iteration'], checkpoint['optimizer']['param_groups'][0]['momentum']) == (
        3,
        0.5,
    )


@pt.torch_dataclass
class Declared(pt.Model):
    scale: float = 2.0
    layer: torch.nn.Module = dataclasses.field(
        default_factory=functools.partial(torch.nn.Linear, in_features=3, out_features=1)
    )

    def forward(self, example):
        return self.layer(example['x'])

    def review(self, example, output):
        return {'loss': output.square().mean()}

    def on_save_checkpoint(self, trainer, checkpoint):
        checkpoint['note'] = Path('kept')

    def on_load_checkpoint(self, trainer, checkpoint):
        self.loaded = (trainer, checkpoint['note'])


def test_from_checkpoint(tmp_path):
    trainer = make(tmp_path, Declared.new)
    trainer.train(examples(2))
    model = pt.Model.from_checkpoint(tmp_path / 'checkpoints/ckpt_latest.pth', {'scale': 3})
    assert_equal(model.state_dict(), weights(trainer))
    assert (model.scale, model.loaded) == (3, (None, Path('kept')))


@pytest.mark.parametrize('key', ['factory', 'partial'])
def test_from_checkpoint_calls_other_code_only_if_trusted(tmp_path, key):
    make(tmp_path, Declared.new).save_checkpoint(tmp_path / 'a.pth')
    checkpoint = torch.load(tmp_path / 'a.pth')
    checkpoint['config']['scale'] = [{key: 'os.makedirs', 'name': str(tmp_path / 'ran')}]
    torch.save(checkpoint, tmp_path / 'a.pth')
    with pytest.raises(ValueError, match='os.makedirs.*trusted=True'):
        Declared.from_checkpoint(tmp_path / 'a.pth')
    assert not (tmp_path / 'ran').exists()
    Declared.from_checkpoint(tmp_path / 'a.pth', trusted=True)
    assert (tmp_path / 'ran').exists() == (key == 'factory')


def test_starting_from_a_part_of_a_checkpoint(tmp_path, capsys):
    trainer, path = make(tmp_path), tmp_path / 'a.pth'
    trainer.save_checkpoint(path)
    model = Net().load_checkpoint(path, ignore=['last'])
    assert 'without last.weight (ignored), last.bias (ignored).' in capsys.readouterr().out
    assert torch.equal(model.first.weight, trainer.model.first.weight)
    assert not torch.equal(model.last.weight, trainer.model.last.weight)
    model = Net(norm=False)
    model.last = torch.nn.Linear(6, 2)
    with pytest.raises(RuntimeError, match='last.weight'):
        model.load_checkpoint(path)
    model.load_checkpoint(path, strict=False)
    report = capsys.readouterr().out
    assert 'last.weight (another shape)' in report and 'norm.bias (not in the model)' in report
    with pytest.raises(ValueError, match="ignore='lst' matches no key"):
        model.load_checkpoint(path, ignore=['lst'])
    layer = pt.Module.load_checkpoint(torch.nn.Linear(3, 6), path, 'model.first')
    assert torch.equal(layer.weight, trainer.model.first.weight)


def test_test_run_from_config(tmp_path):
    config = pt.Trainer.get_config({'model': {'factory': Net}, 'storage_dir': tmp_path / 'run'})
    pt.train.runtime_tests.test_run_from_config(config, examples(2), examples(2))
    config['optimizer']['lr'] = 0
    with pytest.raises(AssertionError, match='did not change'):
        pt.train.runtime_tests.test_run_from_config(config, examples(2), examples(2))
    assert not list(tmp_path.iterdir())


def test_partial_loading_knows_lazy_and_tied_weights(tmp_path):
    def tied():
        model = Net()
        model.twin = model.last
        return model

    trainer, path = make(tmp_path, tied), tmp_path / 'a.pth'
    trainer.save_checkpoint(path)
    model = tied()
    model.first, before = torch.nn.LazyLinear(6), model.last.weight.clone()
    model.load_checkpoint(path, strict=False, ignore=['twin'])
    assert_equal((model.first.weight, model.last.weight), (trainer.model.first.weight, before))
