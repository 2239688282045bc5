import gc
import io
import multiprocessing
import os
import threading
import time
import types
import weakref

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import padertrainer as pt
from padertrainer.train import hooks
from tests.helpers import (
    Net,
    Unsized,
    assert_equal,
    curves,
    every,
    examples,
    listing,
    load,
    make,
    on,
    python,
    stop_at,
    weights,
)


def test_pre_step_sees_the_right_epoch(tmp_path):
    trainer, seen = make(tmp_path, stop=(2, 'epoch')), []
    trainer.register_hook(on(pre_step=lambda t: seen.append((t.iteration, t.epoch))))
    assert (trainer.iteration, trainer.epoch, os.listdir(tmp_path)) == (-1, -1, [])
    trainer.train(examples(2))
    assert seen == [(0, 0), (1, 0), (2, 1), (3, 1), (4, 2)]
    assert listing(tmp_path) == ['ckpt_0.pth', 'ckpt_2.pth', 'ckpt_4.pth', 'ckpt_latest.pth']
    assert len(os.listdir(tmp_path)) == 3  # checkpoints, history and one event file
    assert {'model', 'optimizer', 'iteration', 'epoch', 'hooks'} < load(tmp_path).keys()


@pytest.mark.parametrize(('count', 'updates'), [(5, 2), (3, 1)])
def test_each_example_of_a_short_window_counts_once(tmp_path, count, updates):
    trainer, ids, epochs = make(tmp_path, stop=(2, 'epoch'), virtual_minibatch_size=4), [], []
    trainer.register_hook(
        on(
            post_step=lambda t, example, *_: ids.append(example['id']),
            post_optimize=lambda t, _: epochs.append(t.epoch),
        )
    )
    trainer.train(Unsized(examples(count)))
    assert ids == 2 * list(range(count))
    assert epochs == [0] * updates + [1] * updates


def test_a_frozen_batch_norm_stays_frozen(tmp_path):
    trainer = make(tmp_path, checkpoint_trigger=every(2))
    trainer.model.norm.eval()
    trainer.register_validation_hook(examples(2))
    trainer.test_run(examples(4), examples(2))
    trainer.train(examples(4))
    assert trainer.model.norm.num_batches_tracked == 0
    assert not trainer.model.norm.running_mean.any()
    assert trainer.model.dropout.training


def test_a_model_in_eval_mode_trains_with_dropout(tmp_path):
    trainer, modes = make(tmp_path), []
    trainer.model.eval()
    trainer.register_hook(on(post_step=lambda t, *_: modes.append(t.model.dropout.training)))
    trainer.train(examples(2))
    assert modes == [True] * 4


@pytest.mark.parametrize('test_run', [False, True])
@pytest.mark.parametrize('period', [None, 2, 5])
def test_validation_and_test_run_do_not_change_the_training(tmp_path, period, test_run):
    def train(folder, period, test_run):
        trainer = make(folder, stop=11)
        data = DataLoader(examples(4), batch_size=None, shuffle=True)
        held_out = DataLoader(examples(2), batch_size=None, shuffle=True)
        if period:
            trainer.register_validation_hook(held_out, trigger=every(period))
        if test_run:
            trainer.test_run(data, held_out)
        trainer.train(data)
        return weights(trainer)

    assert_equal(train(tmp_path / 'a', period, test_run), train(tmp_path / 'b', None, False))


def test_tensors_are_released(tmp_path):
    def live():
        gc.collect()
        return [x for x in gc.get_objects() if issubclass(type(x), torch.Tensor)]

    def census(trainer):
        model, state = trainer.model, trainer.optimizer.optimizer.state.values()
        expected = [*model.parameters(), *model.buffers(), *(x for s in state for x in s.values())]
        counts.append(len({id(x) for x in live()} - {id(x) for x in [*before, *expected]}))

    def released(trainer, loss):
        outputs.append(output_ref() is None)

    def note(trainer, example, output, review):
        nonlocal output_ref
        output_ref = weakref.ref(output)

    before, counts, outputs, output_ref = live(), [], [], None
    trainer = make(tmp_path, virtual_minibatch_size=2, stop=3)
    trainer.register_validation_hook(examples(2))
    trainer.register_hook(on(pre_step=census, post_step=note, on_before_backward=released))
    trainer.train(examples(3))
    assert counts == [0] * 4
    assert outputs == [True] * 5


@pytest.mark.parametrize(
    ('event', 'iteration'), [('pre_step', 2), ('post_step', 3), ('post_optimize', 3)]
)
def test_stop_training_lets_the_update_and_the_round_finish(tmp_path, event, iteration):
    trainer, seen = make(tmp_path, stop=9, virtual_minibatch_size=2), []
    trainer.register_hook([stop_at(2, event), on(pre_step=lambda t: seen.append(t.iteration))])
    trainer.train(examples(20))
    assert seen == list(range(iteration + 1))
    assert load(tmp_path)['iteration'] == iteration


def test_overrides_are_called_through_the_instance(tmp_path):
    names = ['step', 'train_step', 'validation_step', 'optimizer_step', 'clip_grad', 'backward']
    names += ['optimizer_zero_grad', 'save_checkpoint', 'validate', 'state_dict']
    called = set()

    def spy(name):
        def method(self, *args, **kwargs):
            called.add(name)
            return getattr(pt.Trainer, name)(self, *args, **kwargs)

        return method

    trainer = make(tmp_path, cls=type('Mine', (pt.Trainer,), {n: spy(n) for n in names}))
    trainer.register_validation_hook(examples(1))
    trainer.train(examples(2))
    assert called == set(names)


def test_a_dict_of_optimizers(tmp_path):
    optimizers = {'first': pt.optimizer.SGD(lr=0.1), 'norm': None, 'last': pt.optimizer.AdamW()}
    trainer = make(tmp_path, optimizer=optimizers)
    before = weights(trainer)
    trainer.test_run(examples(2), examples(2))
    trainer.train(examples(2))
    changed = {k for k, v in trainer.model.named_parameters() if not torch.equal(v, before[k])}
    assert changed == {'first.weight', 'first.bias', 'last.weight', 'last.bias'}
    assert all(parameter.grad is None for parameter in trainer.model.parameters())
    assert {'training/first_grad_norm', 'training/lr/last/param_group_0'} < curves(tmp_path).keys()


def test_a_plain_torch_optimizer_equals_a_hand_written_loop(tmp_path):
    models = [make(tmp_path).model for _ in range(2)]
    optimizers = [torch.optim.RMSprop(model.parameters()) for model in models]
    trainer = make(tmp_path, models[0], optimizers[0])
    trainer.train(examples(4))
    assert trainer.optimizer.optimizer is optimizers[0]
    pt.seed_everything(0)
    for example in pt.data.example_to_device(examples(4)):
        models[1].review(example, models[1](example))['loss'].backward()
        optimizers[1].step()
        optimizers[1].zero_grad()
    assert_equal(models[0].state_dict(), models[1].state_dict())


def test_a_reassigned_model_is_trained(tmp_path):
    trainer = make(tmp_path)
    optimizer, trainer.model = trainer.optimizer.optimizer, Net(width=2)
    before = weights(trainer)
    trainer.train(examples(2))
    assert trainer.optimizer.optimizer is optimizer
    assert not torch.equal(before['last.weight'], trainer.model.last.weight)


def test_a_loss_with_weight_zero_is_left_out(tmp_path):
    class Two(Net):
        def review(self, example, output):
            losses = {'a': output.square().mean(), 'b': output.sum() * np.nan}
            return types.MappingProxyType({'losses': losses})

    make(tmp_path, Two, loss_weights={'a': 2, 'b': 0}).train(examples(4))
    seen = {tag: values[0][1] for tag, values in curves(tmp_path).items()}
    assert seen['training/loss'] == pytest.approx(2 * seen['training/a'])
    assert (seen['training/a_loss_weight'], seen['training/b_loss_weight']) == (2, 0)


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        ({'summary_trigger': (1, 'epok')}, "summary_trigger.*Did you mean 'epoch'"),
        ({'checkpoint_trigger': (0, 'epoch')}, 'checkpoint_trigger.*period=0'),
        ({'stop': (1.5, 'epoch')}, 'stop_trigger.*whole number'),
        ({'summary_trigger': 5}, 'summary_trigger=5'),
        ({'virtual_minibatch_size': 0}, 'virtual_minibatch_size=0'),
        ({'keep_last': -1}, 'keep_last=-1'),
        ({'precision': 'bf32'}, "precision='bf32'"),
        ({'optimizer': pt.optimizer.Adam}, 'Give an instance'),
        ({'optimizer': {'frist': pt.optimizer.Adam()}}, "Did you mean 'first'"),
        ({'optimizer': {'first': pt.optimizer.Adam()}}, "no entry for the model's child 'norm'"),
    ],
)
def test_bad_arguments(tmp_path, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make(tmp_path / 'run', **options)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        ({'device': 'cuda:7'}, "device='cuda:7' is not available"),
        ({'device': 'gpu'}, "device='gpu' is unknown"),
        ({'device': [0, 1]}, 'torchrun --nproc-per-node 2'),
        ({'resume': 'yes'}, "resume='yes'"),
        ({'resume': True}, "no checkpoint.*resume='auto'"),
    ],
)
def test_bad_arguments_of_train(tmp_path, options, message):
    with pytest.raises((ValueError, RuntimeError, FileNotFoundError), match=message):
        make(tmp_path / 'run').train(examples(1), **options)
    assert not os.listdir(tmp_path)


def test_triggers_are_taken_as_meant(tmp_path):
    trigger = make(tmp_path, stop=[1e5, 'Epochs']).hooks[2].trigger
    assert repr(trigger) == "EndTrigger(100000, 'epoch')"


def test_a_used_folder_is_refused_and_unchanged(tmp_path):
    make(tmp_path).train(examples(2))
    before = {path: path.lstat().st_mtime_ns for path in tmp_path.rglob('*')}
    with pytest.raises(FileExistsError, match='resume=True'):
        make(tmp_path).train(examples(2))
    assert before == {path: path.lstat().st_mtime_ns for path in tmp_path.rglob('*')}


@pytest.mark.parametrize(
    ('review', 'metric', 'data', 'message'),
    [
        (lambda loss: {'scalars': {}}, None, 2, 'no loss'),
        (lambda loss: {'loss': loss, 'scalar': {}}, None, 2, "Did you mean 'scalars'"),
        (lambda loss: {'loss': loss.expand(2)}, None, 2, r'shape \(2,\)'),
        (lambda loss: {'loss': loss.detach()}, None, 2, 'no graph'),
        (lambda loss: {'losses': {'a': loss, 'b': loss}}, None, 2, "no entry for the loss 'a'"),
        (lambda loss: {'loss': loss}, 'los', 2, "metric='los'.*Did you mean 'loss'"),
        (lambda loss: {'loss': loss}, 'loss', 0, 'train_dataset, a list, is empty'),
    ],
)
def test_the_corrected_script_runs_in_the_same_folder(tmp_path, review, metric, data, message):
    class Faulty(Net):
        def review(self, example, output):
            return review(output.square().mean())

    trainer = make(tmp_path, Faulty)
    if metric:
        trainer.register_validation_hook(examples(1), metric)
    with pytest.raises(ValueError, match=message):
        trainer.train(examples(data))
    make(tmp_path).train(examples(2))
    assert listing(tmp_path) == ['ckpt_0.pth', 'ckpt_2.pth', 'ckpt_4.pth', 'ckpt_latest.pth']


def test_a_used_up_generator_is_named(tmp_path):
    with pytest.raises(ValueError, match='generator, is used up'):
        make(tmp_path).train(x for x in examples(2))
    assert load(tmp_path)['iteration'] == 2


@pytest.mark.parametrize('validates', [False, True])
def test_stop_iteration_in_forward_is_an_error(tmp_path, validates):
    class Leaks(Net):
        def forward(self, example):
            raise StopIteration

    trainer = make(tmp_path, Leaks)
    if validates:
        trainer.register_validation_hook(examples(1))
    with pytest.raises(RuntimeError, match='StopIteration'):
        trainer.train(examples(2))
    assert torch.is_grad_enabled()


def test_a_failed_step_saves_what_exists(tmp_path):
    class Fails(Net):
        def review(self, example, output):
            return 1 / (example['id'] - 1) and super().review(example, output)

    with pytest.raises(ZeroDivisionError):
        make(tmp_path, Fails).train(examples(3))
    names = ['example', 'model', 'model_out', 'state_dict']
    assert sorted(os.listdir(tmp_path / 'log')) == [f'error_state_{name}.pth' for name in names]
    assert torch.load(tmp_path / 'log/error_state_example.pth')['id'] == 1
    assert listing(tmp_path) == ['ckpt_0.pth', 'ckpt_latest.pth']


@pytest.mark.parametrize('zipped', [True, False])
def test_log_error_state_replaces_what_cannot_be_pickled(tmp_path, monkeypatch, zipped):
    save = torch.save
    monkeypatch.setattr(
        torch, 'save', lambda *a, **k: save(*a, **k, _use_new_zipfile_serialization=zipped)
    )

    class Local:
        pass

    bad, out = [lambda: 0, threading.Lock(), Local()], io.StringIO()
    data = {'a': {'deep': [types.SimpleNamespace(bad=bad, good=torch.ones(2))]}, 'b': Net()}
    pattern = make(tmp_path).log_error_state(data, file=out)
    assert pattern == f'{tmp_path}/log/error_state_{{a,b}}.pth'
    assert out.getvalue() == ''.join(f'Cannot pickle {x!r}, replace it with a str.\n' for x in bad)
    saved = torch.load(tmp_path / 'log/error_state_a.pth', weights_only=False)['deep'][0]
    assert (saved.bad, saved.good.tolist()) == ([repr(x) for x in bad], [1, 1])


def test_validate_is_lazy_and_holds_nothing_across_a_yield(tmp_path):
    class Draws(Net):
        def forward(self, example):
            inside.append((self.training, trainer.stage, self.last.bias.item(), torch.rand(1)))
            return super().forward(example)

    def surroundings():
        modes = [module.training for module in trainer.model.modules()]
        random = torch.get_rng_state().tolist()
        return modes, torch.is_grad_enabled(), trainer.stage, random, trainer.model.last.bias.item()

    trainer, inside = make(tmp_path, Draws), []
    trainer.register_hook(hooks.WeightAveragingHook(0.5))
    trainer.train(examples(4))
    inside.clear()
    before, results = surroundings(), trainer.validate(examples(3))
    for count in (1, 2):
        example, output, review = next(results)
        assert (len(inside), example['id'], output.requires_grad) == (count, count - 1, False)
        assert isinstance(review['scalars']['loss'], float)
        assert surroundings() == before
    average = load(tmp_path)['averaged_model']['last.bias'].item()
    assert [entry[:3] for entry in inside] == [(False, 'validation', average)] * 2
    assert average != before[-1] and inside[0][3] != inside[1][3]


def test_two_validations_at_once_leave_no_trace(tmp_path):
    def compare(trainer):
        pairs = zip(trainer.validate(examples(2)), trainer.validate(examples(2, 5)), strict=False)
        ids.extend((clean[0]['id'], noisy[0]['id']) for clean, noisy in pairs)

    trainer, ids, saved = make(tmp_path / 'a', stop=2), [], []
    trainer.register_hook(on(pre_step=compare))
    trainer.train(examples(4))
    make(tmp_path / 'b', stop=2).train(examples(4))
    assert_equal(weights(trainer), load(tmp_path / 'b')['model'])
    compare(trainer)
    assert ids == [(0, 5), (1, 6)] * 4
    trainer.register_hook(on(on_save_checkpoint=lambda *_: saved.append(True)))
    trainer.save_checkpoint()
    assert saved


def test_the_bar_shows_on_a_terminal_and_not_in_a_log(tmp_path, capfd, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    slow = on(pre_step=lambda t: time.sleep(0.15))
    for name, stream in (('log', io.StringIO()), ('terminal', Terminal())):
        monkeypatch.setattr('sys.stderr', stream)
        trainer = make(tmp_path / name, stop=(2, 'epoch'), virtual_minibatch_size=2)
        trainer.register_hook(slow)
        trainer.train(examples(5))
        text = stream.getvalue()
        assert (
            all(x in text for x in ('6/6', 'loss=', 'it/s', '<')) if stream.isatty() else not text
        )


def test_imports_are_lazy_and_layers_are_refused():
    heavy = (
        'tensorboardX',
        'paderbox',
        'yaml',
        'matplotlib',
        'sacred',
        'padertorch',
        'torch._dynamo',
    )
    code = f'import sys, padertrainer; assert not set({heavy}) & set(sys.modules)'
    python('-c', code, fresh=True)
    from padertrainer.optimizer import Adam
    from padertrainer.trainer import Trainer

    assert (Adam, Trainer) == (pt.train.optimizer.Adam, pt.Trainer)


@pytest.mark.parametrize('event', ['pre_step', 'post_step', 'on_train_epoch_end', 'close'])
def test_a_hook_saves_a_file_of_its_own(tmp_path, event):
    trainer = make(tmp_path, keep_last=1)
    trainer.register_hook(
        on(**{event: lambda t, *_: t.save_checkpoint(t.checkpoint_dir / 'ckpt_mine.pth')})
    )
    trainer.train(examples(2))
    assert listing(tmp_path) == ['ckpt_4.pth', 'ckpt_latest.pth', 'ckpt_mine.pth']
    assert load(tmp_path, 'mine')['iteration'] == 4 - (event == 'post_step')


def test_a_hook_registered_in_setup_is_called(tmp_path):
    trainer, calls = make(tmp_path, stop=1), []
    late = on(
        setup=lambda t, stage: calls.append(stage), pre_step=lambda t: calls.append(t.iteration)
    )
    trainer.register_hook(on(setup=lambda t, stage: t.register_hook(late)))
    trainer.train(examples(1))
    assert calls == ['train', 0, 1]


def test_workers_end_with_a_run_that_stops_within_an_epoch(tmp_path):
    before = set(multiprocessing.active_children())
    gc.disable()
    try:
        make(tmp_path).train(DataLoader(examples(9), batch_size=None, num_workers=1))
        assert set(multiprocessing.active_children()) <= before
    finally:
        gc.enable()
