"""Checkpoints of each released format go on as they would have. Never write these files again."""

import shutil
from pathlib import Path

import pytest
import torch

import padertrainer as pt
from padertrainer.train import hooks
from tests import sources
from tests.helpers import every, examples, load, weights
from tests.train.test_resume import Jumpy, register_schedule


def train(folder, stop):
    model = {'factory': Jumpy, 'dropout': 0}  # its masks differ between builds of torch
    config = {'model': model, 'storage_dir': folder, 'stop_trigger': every(stop)}
    trainer = pt.Trainer.new({**config, 'loss_weights': {'fit': 1, 'size': 0.1}})
    register_schedule(trainer, 'annealing')
    trainer.register_hook([hooks.WeightAveragingHook(0.5), hooks.GradientStatisticsHook()])
    trainer.register_validation_hook(examples(2), n_back_off=1, back_off_patience=5)
    trainer.train(sources.pipeline().map(sources.augment), resume='auto')
    return trainer


@pytest.mark.parametrize('name', ['format_1', 'format_2'])
def test_a_released_checkpoint_resumes(tmp_path, name):
    folder = Path(__file__).with_name(name)
    shutil.copytree(folder / 'checkpoints', tmp_path / 'checkpoints')
    assert type(pt.Model.from_checkpoint(tmp_path / 'checkpoints/ckpt_8.pth')) is Jumpy
    trainer = train(tmp_path, 14)
    ours = {'model': weights(trainer), 'averaged_model': load(tmp_path)['averaged_model']}
    expected = torch.load(folder / 'after_14_updates.pth')
    torch.testing.assert_close(ours, expected, rtol=1e-3, atol=1e-4)
