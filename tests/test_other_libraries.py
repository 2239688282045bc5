"""Names that are forwarded to padertorch, and Hydra's containers."""

import dataclasses
import functools
import importlib
import sys

import pytest
import torch
from omegaconf import OmegaConf

import padertrainer as pt
from padertrainer.train import hooks
from tests.helpers import Net, assert_equal, examples, load, make, oracle, weights


def test_layers_and_losses_are_padertorchs_own():
    with oracle() as theirs:
        from padertrainer.contrib.je.modules.conv import Conv1d
        from padertrainer.data.segment import Segmenter
        from padertrainer.ops import losses

        assert losses is theirs.ops.losses and Segmenter is theirs.data.segment.Segmenter
        assert Conv1d is sys.modules['padertorch.contrib.je.modules.conv'].Conv1d
        for name in ('ops', 'modules', 'contrib', 'pad_sequence', 'STFT', 'pit_loss'):
            assert getattr(pt, name) is getattr(theirs, name)
        stack = pt.configurable.import_class('padertrainer.modules.fully_connected_stack')
        assert stack is theirs.modules.fully_connected_stack
        with pytest.raises(ModuleNotFoundError, match='ops.nothing'):
            importlib.import_module('padertrainer.ops.nothing')
        for typo, meant in (('Trainr', 'Trainer'), ('pit_los', 'pit_loss')):
            with pytest.raises(AttributeError, match=f"Did you mean '{meant}'"):
                getattr(pt, typo)
        assert not hasattr(pt, 'InteractiveTrainer')
        assert pt.utils.normalize_axis is theirs.utils.normalize_axis
        assert pt.trainer.StopTraining is hooks.StopTraining
        assert hooks.IntervalTrigger is pt.train.trigger.IntervalTrigger


def test_without_padertorch_the_error_says_where_they_are(monkeypatch):
    monkeypatch.setitem(sys.modules, 'padertorch', None)
    for owner, name in ((pt, 'ops'), (pt, 'modules'), (pt, 'STFT'), (pt.data, 'segment')):
        monkeypatch.delitem(vars(owner), name, raising=False)
        monkeypatch.delitem(sys.modules, f'{owner.__name__}.{name}', raising=False)
        with pytest.raises(AttributeError, match='from padertorch'):
            getattr(owner, name)
    for name in ('ops.losses', 'data.segment'):
        monkeypatch.delitem(sys.modules, f'padertrainer.{name}', raising=False)
        with pytest.raises(ImportError, match='from padertorch'):
            importlib.import_module(f'padertrainer.{name}')


@dataclasses.dataclass
class Inner:
    size: int = 1
    names: list = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Outer:
    big: Inner = dataclasses.field(default_factory=functools.partial(Inner, size=8))
    small: Inner = dataclasses.field(default_factory=Inner)
    table: dict = dataclasses.field(default_factory=functools.partial(dict, a=1))
    function: object = examples


@dataclasses.dataclass
class Open:
    needed: int


def test_dataclass_to_config_equals_padertorchs():
    ours = pt.configurable.dataclass_to_config
    with oracle() as theirs:
        assert ours(Outer) == theirs.configurable.dataclass_to_config(Outer)
    assert pt.Configurable.from_config(ours(Outer)) == Outer()
    assert ours(Open, force_valid_config=False) == {'factory': Open}
    with pytest.raises(RuntimeError, match='needed'):
        ours(Open)


def test_fix_module_names_a_module_within_its_package(tmp_path, monkeypatch):
    (tmp_path / 'package').mkdir()
    (tmp_path / 'package/__init__.py').touch()
    (tmp_path / 'package/stray.py').write_text('class Thing: pass')
    monkeypatch.syspath_prepend(tmp_path / 'package')
    thing = importlib.import_module('stray').Thing
    names = [pt.configurable.class_to_str(thing, fix_module=fix) for fix in (False, True)]
    assert names == ['stray.Thing', 'package.stray.Thing']
    assert pt.configurable.class_to_str(dict, fix_module=True) == 'dict'


SETTINGS = {
    'period': 2,
    'trigger': [2, 'iteration'],
    'points': [[0, 0.5], [3, 1]],
    'lengths': [1, 2, 3, 4],
    'device': ['cpu'],
    'ignore': ['last'],
    'betas': [0.5, 0.9],
    'trainer': {
        'model': {'factory': 'tests.helpers.Net'},
        'optimizer': {'betas': [0.8, 0.9], 'groups': [{'params': ['*.bias'], 'betas': [0.5, 0.6]}]},
        'stop_trigger': [4, 'iteration'],
        'loss_weights': {'a': 1},
    },
}


def test_hydras_containers_count_as_lists_and_dicts(tmp_path):
    def train(settings, folder):
        pt.seed_everything(0)
        settings['trainer']['storage_dir'] = str(folder)
        if OmegaConf.is_config(settings):
            OmegaConf.set_struct(settings, True)
        config = pt.Trainer.get_config(settings['trainer'])
        pt.io.dump_config(settings, folder / 'given.json')
        trainer = pt.Trainer.from_config(
            config if type(settings) is dict else OmegaConf.create(config)
        )
        trainer.register_validation_hook(examples(2), trigger=settings['trigger'])
        trainer.register_hook(
            hooks.LRAnnealingHook(settings['trigger'], settings['points'], 'iteration')
        )
        data = pt.data.Loader(
            examples(4), 1, lengths=settings['lengths'], collate_fn=lambda x: x[0]
        )
        trainer.train(data, device=settings['device'])
        Net().load_checkpoint(folder / 'checkpoints/ckpt_4.pth', ignore=settings['ignore'])
        model = Net()
        for optimizer in (
            pt.optimizer.Adam(
                betas=settings['betas'], groups=settings['trainer']['optimizer']['groups']
            ),
            torch.optim.Adam(model.parameters(), betas=settings['betas']),
        ):
            other = make(folder / type(optimizer).__module__, model, optimizer, settings['trigger'])
            other.train(examples(2))
        return weights(trainer), weights(other)

    hydras = OmegaConf.create({**SETTINGS, 'trigger': ['${period}', 'iteration']})
    assert_equal(
        train(hydras, tmp_path / 'a'),
        train(OmegaConf.to_object(OmegaConf.create(SETTINGS)), tmp_path / 'b'),
    )
    assert (
        load(tmp_path / 'a')['provenance']['settings']
        == load(tmp_path / 'b')['provenance']['settings']
    )
