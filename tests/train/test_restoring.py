"""All that decides the training is restored by a load, or compared."""

import io

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import padertrainer as pt
from padertrainer.train import hooks
from tests.helpers import (
    Net,
    Scored,
    assert_equal,
    every,
    examples,
    load,
    make,
    on,
    rate,
    weights,
)
from tests.train.test_resume import SCHEDULERS, register_schedule


def frozen(model=None):
    model = model or Net()
    model.first.requires_grad_(False)
    return model


def at_epoch_1(action):
    return on(on_train_epoch_start=lambda t: t.epoch == 1 and action(t))


def unfreeze(trainer):
    trainer.model.first.requires_grad_(True)


def add_group(trainer):
    unfreeze(trainer)
    group = {'params': list(trainer.model.first.parameters()), 'lr': 0.001}
    trainer.optimizer.optimizer.add_param_group(group)


def of_the_trainable(folder, model, stop):
    pt.seed_everything(0)
    model = model()
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.01)
    return make(folder, model, optimizer, stop)


@pytest.mark.parametrize('same_trainer', [False, True])
@pytest.mark.any_device
def test_what_a_hook_has_unfrozen_stays_so(tmp_path, capsys, same_trainer):
    for name, stop in (('a', 12), ('b', 7), ('b', 9), ('b', 12)):
        if same_trainer and stop == 9:
            trainer.hooks[2] = hooks.StopTrainingHook(every(9))  # noqa: F821
        else:
            trainer = make(tmp_path / name, frozen, stop=stop)
            trainer.register_hook(at_epoch_1(unfreeze))
        trainer.train(examples(3), resume='auto')
    assert_equal(load(tmp_path / 'a')['model'], load(tmp_path / 'b')['model'])
    assert 'other trainable' not in capsys.readouterr().out


@pytest.mark.parametrize('own_optimizer', [False, True])
def test_a_second_stage_of_the_script_wins(tmp_path, capsys, own_optimizer):
    build = of_the_trainable if own_optimizer else lambda f, m, stop: make(f, m, stop=stop)
    build(tmp_path, frozen, 3).train(examples(3))
    before = load(tmp_path)['model']
    for stop in (5, 6):
        trainer = build(tmp_path, Net, stop)
        trainer.train(examples(3), resume=True)
    assert (
        capsys.readouterr().out.count('Now trainable: first.bias, first.weight. Now frozen: none')
        == 1
    )
    state = trainer.optimizer.optimizer.state
    assert [state[layer.weight]['step'] for layer in (trainer.model.first, trainer.model.last)] == [
        3,
        6,
    ]
    assert not torch.equal(before['first.weight'], trainer.model.first.weight)


def test_freezing_in_on_train_start_is_the_scripts_choice(tmp_path, capsys):
    for stop, freezes in ((2, True), (3, True), (5, False)):
        trainer = make(tmp_path, stop=stop)
        trainer.register_hook(on(on_train_start=lambda t: freezes and frozen(t.model)))
        trainer.train(examples(3), resume='auto')
        assert trainer.model.first.weight.requires_grad != freezes
    assert capsys.readouterr().out.count('Now trainable: first.bias') == 1


def add_schedule(trainer, name):
    if name == 'annealing':
        trainer.register_hook(hooks.LRAnnealingHook(every(1), [(20, 0.5)], 'iteration'))
    elif name == 'plateau':
        plateau = lr_scheduler.ReduceLROnPlateau(
            trainer.optimizer.optimizer, patience=0, factor=0.9
        )
        trainer.register_hook(hooks.LRSchedulerHook(plateau, metric='score'))
    else:
        register_schedule(trainer, name)


@pytest.mark.parametrize('schedule', [None, 'annealing', 'plateau', *SCHEDULERS])
@pytest.mark.any_device
def test_an_added_group_survives_a_resume_and_a_back_off(tmp_path, schedule):
    def train(name, stops):
        scores, rates = iter([1, 2, 2, 0, 1, 0, 0]), []
        for count in stops:
            trainer = of_the_trainable(tmp_path / name, lambda: frozen(Scored(scores)), 12)
            options = {'n_back_off': 1, 'back_off_patience': 1, 'validate_at_end': False}
            trainer.register_validation_hook(examples(1), 'score', **options)
            add_schedule(trainer, schedule)

            def note(trainer, summary):
                rates.append([group['lr'] for group in trainer.optimizer.optimizer.param_groups])
                if len(rates) == count:
                    raise hooks.StopTraining

            trainer.register_hook([at_epoch_1(add_group), on(post_optimize=note)])
            trainer.train(examples(3), resume='auto')
        return rates, weights(trainer)

    whole, parts = train('a', [99]), train('b', [4, 5, 8, 10, 14, 99])
    assert whole[0] == parts[0]
    assert_equal(whole[1], parts[1])
    assert [len(rates) for rates in whole[0][:12]] == [1, 1, 1, 2, 2, 2] * 2
    assert all(0 < second < first / 2 for first, second in whole[0][4:6])


def test_every_changed_setting_is_named(tmp_path, capsys):
    def train(stop, optimizer, **options):
        make(tmp_path, optimizer=optimizer, stop=stop, **options).train(examples(4), resume='auto')
        return capsys.readouterr().out

    train(2, pt.optimizer.Adam(gradient_clipping=1))
    output = train(2, pt.optimizer.Adam(gradient_clipping=1, betas=[0.9, 0.999]))
    assert 'settings' not in output and 'changed' not in output
    optimizer = pt.optimizer.Adam(gradient_clipping=5, betas=(0.8, 0.9))
    output = train(3, optimizer, virtual_minibatch_size=2, precision='bf16', accumulation='mean')
    for change in (
        "stop_trigger changed from (2, 'iteration') to (3, 'iteration')",
        'gradient_clipping changed from 1 to 5',
        "precision changed from 'fp32' to 'bf16'",
        'virtual_minibatch_size changed from 1 to 2',
        "accumulation changed from 'sum' to 'mean'",
        'optimizer.betas changed from (0.9, 0.999) to (0.8, 0.9)',
    ):
        assert f'{change}.' in output.splitlines()


def test_a_scheduler_within_a_scheduler(tmp_path):
    class WarmUp(lr_scheduler.LRScheduler):
        def __init__(self, optimizer):
            self.after, self.shape = lr_scheduler.StepLR(optimizer, 3, 0.5), lambda x: x / 2
            super().__init__(optimizer)

        def get_lr(self):
            if self.last_epoch <= 2:
                return [rate * self.shape(self.last_epoch) for rate in self.base_lrs]
            self.after.step()
            return self.after.get_last_lr()

    for stop in (4, 6, 9):
        trainer = make(tmp_path, stop=stop)
        trainer.register_hook(hooks.LRSchedulerHook(WarmUp(trainer.optimizer.optimizer), every(1)))
        trainer.train(examples(4), resume='auto')
    assert rate(trainer) == 0.0025


def test_extra_state_that_only_pickle_could_hold(tmp_path):
    class Extra(Net):
        def __init__(self):
            super().__init__()
            self.extra = {'rng': np.random.default_rng(0), 'act': torch.tanh, 'file': io.StringIO()}

        def forward(self, example):
            return self.extra['act'](super().forward(example)) + self.extra['rng'].random()

        def get_extra_state(self):
            return self.extra

        def set_extra_state(self, state):
            self.extra = state

    for name, stop in (('a', 6), ('b', 3), ('b', 6)):
        with pytest.warns(
            UserWarning, match=r"cannot hold model\['_extra_state'\]\['file'\], a StringIO"
        ):
            trainer = make(tmp_path / name, Extra, stop=stop)
            trainer.train(examples(4), resume='auto')
    assert_equal(load(tmp_path / 'a')['model']['last.weight'], trainer.model.last.weight.data)
    assert trainer.evaluate(examples(1), checkpoint='latest')


def test_a_slim_file_for_an_evaluation_passes_through_the_hooks(tmp_path):
    class Slim(hooks.Hook):
        def __init__(self):
            self.loads = []

        def on_save_checkpoint(self, trainer, checkpoint):
            for entry in ('model', 'averaged_model'):
                checkpoint[entry] = {k: v for k, v in checkpoint[entry].items() if 'first' not in k}

        def on_load_checkpoint(self, trainer, checkpoint):
            self.loads.append(checkpoint['iteration'])
            checkpoint['model'] = {**trainer.model.state_dict(), **checkpoint['model']}

        def state_dict(self):
            return self.loads

        def load_state_dict(self, loads):
            self.loads = loads

    trainer, slim = make(tmp_path, frozen, checkpoint_trigger=every(2), keep_last=9), Slim()
    trainer.register_hook([hooks.WeightAveragingHook(0.5), slim])
    trainer.register_validation_hook(examples(2), max_checkpoints=None)
    trainer.train(examples(4))
    scores = dict(trainer.hooks[-1].ckpt_ranking)
    path = trainer.checkpoint_dir / 'ckpt_2.pth'
    assert trainer.evaluate(examples(2), checkpoint=path)['loss'] == scores['ckpt_2.pth']
    assert trainer.evaluate(examples(2))['loss'] == scores['ckpt_4.pth'] and slim.loads == []


@pytest.mark.parametrize('norm', [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_averaged_layers_keep_their_spectral_norm(tmp_path, norm):
    def model():
        net = Net(norm=False)
        net.dropout = nn.Sequential(*(norm(nn.Linear(6, 6)) for _ in range(6)))
        net.register_buffer('temperature', torch.zeros(()))
        return net

    def look(trainer, *_):
        seen[:] = [torch.linalg.matrix_norm(x.weight, 2).item() for x in trainer.model.dropout]
        assert trainer.model.temperature == trainer.iteration

    trainer, seen = make(tmp_path, model, pt.optimizer.Adam(lr=0.1), stop=40), []
    warms = on(post_step=lambda t, *_: t.model.temperature.add_(1))
    trainer.register_hook([hooks.WeightAveragingHook(None), warms])
    trainer.train(examples(40))
    trainer.register_hook(on(on_evaluation_batch_end=look))
    for checkpoint in (None, 'latest'):
        trainer.evaluate(examples(1), checkpoint=checkpoint)
        assert seen == pytest.approx([1] * 6, abs=0.05)


@pytest.mark.any_device
def test_lazy_batch_norm_with_fp16(tmp_path):
    def model():
        net = Net()
        net.norm = nn.LazyBatchNorm1d()
        return net

    for name, stop in (('a', 9), ('b', 5), ('b', 9)):
        make(tmp_path / name, model, stop=stop, precision='fp16').train(examples(4), resume='auto')
    assert_equal(load(tmp_path / 'a')['model'], load(tmp_path / 'b')['model'])
