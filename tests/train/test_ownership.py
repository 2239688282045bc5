"""Hooks see the trainer as the user has built it, and it knows them only as `Hook` says."""

import contextlib
import copy
import types
from unittest import mock

import numpy as np
import pytest
import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

import padertrainer as pt
from padertrainer.train import hooks
from padertrainer.train.internals import internals_of
from padertrainer.train.listeners import EVENTS
from tests.helpers import (
    Net,
    Scored,
    assert_equal,
    every,
    examples,
    link,
    listing,
    make,
    on,
    oracle,
    rate,
    weights,
)


@pytest.mark.parametrize('name', ['ValidationHook', 'SummaryHook', 'CheckpointHook'])
def test_a_class_name_means_nothing(tmp_path, name):
    trainer = make(tmp_path, stop=1)
    trainer.hooks[1] = type(name, (hooks.Hook,), {'pre_step': lambda *_: None})()
    trainer.train(examples(2))
    assert listing(tmp_path) == []


def test_a_hook_of_the_user_can_rank_keep_and_lend_weights(tmp_path):
    class Own(hooks.ValidationHook):
        def kept_files(self, trainer, name):
            return ['ckpt_0.pth']

        @contextlib.contextmanager
        def evaluation_weights(self, trainer):
            marks.append(trainer.iteration)
            yield

        def pre_step(self, trainer):
            services = hooks.services_of(trainer)
            entry = (f'ckpt_{trainer.iteration}.pth', services.measure(self)['score'])
            self.ckpt_ranking = sorted([*self.ckpt_ranking, entry], key=lambda x: x[1])
            services.request_save()

    hook, marks = Own(None, examples(1), 'score', validate_at_end=False), []
    trainer = make(tmp_path, Scored([5, 4, 1, 3, 2]))
    trainer.register_hook(hook)
    trainer.train(examples(9))
    assert listing(tmp_path)[:3] == ['ckpt_0.pth', 'ckpt_2.pth', 'ckpt_4.pth']
    assert (link(tmp_path, 'best_score'), marks) == ('ckpt_2.pth', [0, 1, 2, 3, 4])


def test_a_hook_with_roles_is_refused_with_the_upgrade_step(tmp_path):
    trainer, old = make(tmp_path / 'run'), on(register_roles=lambda roles: None)
    with pytest.raises(TypeError, match='On defines register_roles.*accepts_tensors = True'):
        trainer.register_hook(old)
    trainer.hooks.append(old)
    with pytest.raises(TypeError, match='register_roles'):
        trainer.train(examples(2))
    assert not (tmp_path / 'run').exists()


def test_a_hook_of_the_user_can_rescue_the_run_and_start_anew(tmp_path):
    class Rescuer(hooks.Hook):
        def on_train_batch_start(self, trainer, example):
            if trainer.iteration == 2 and not rescued:
                trainer.model.last.bias.data.fill_(torch.nan)

        def on_not_finite(self, trainer, iteration, what):
            rescued.append((iteration, what))
            trainer.roll_back()
            return True

        def reset_hook_state(self):
            rescued.clear()

    trainer, rescued = make(tmp_path / 'a'), []
    trainer.register_hook(Rescuer())
    for trainer.storage_dir in (tmp_path / 'a', tmp_path / 'b'):
        trainer.register_hook(on(on_train_start=lambda _: at_start.append(list(rescued))))
        at_start = []
        trainer.train(examples(9))
        assert at_start[0] == [] and rescued[0] == (2, 'loss (nan)') and trainer.iteration == 4


@pytest.mark.parametrize('kind', ['usual', 'manual', 'revisit'])
def test_no_call_is_replaced_at_run_time(tmp_path, kind):
    def look(trainer, *_):
        run = internals_of(trainer).run
        for owner in (trainer, run, run.update, run.checkpoints, run.pre_step, run.ranks):
            replaced.update(x for x in vars(owner) if callable(getattr(type(owner), x, None)))
        looks.append(dict(vars(pt.Trainer)) == members)

    trainer = alternating(tmp_path) if kind == 'manual' else make(tmp_path, max_skipped_updates=1)
    replaced, looks, members = set(), [], dict(vars(pt.Trainer))
    if kind == 'revisit':
        trainer.train(examples(9))
    trainer.register_hook(on(post_step=look))
    trainer.revisit(examples(9), 2) if kind == 'revisit' else trainer.train(examples(9))
    assert replaced == set() and looks and all(looks)


def test_a_summary_hook_asks_little_of_a_stand_in_timer():
    written, hook = {}, hooks.SummaryHook(every(1))
    timer = types.SimpleNamespace(as_dict={'time_per_iteration': np.array([1, 3])}, clear=list)
    writer = types.SimpleNamespace(add_scalar=lambda tag, x, step: written.update({tag: x}))
    stand_in = types.SimpleNamespace(
        model=Net(), train_timer=timer, writer=writer, iteration=1, epoch=0
    )
    hook.post_step(stand_in, None, None, {'scalars': {'loss': 0.5}})
    hook.pre_step(stand_in)
    assert written == {'training/loss': 0.5, 'training_timings/time_per_iteration': 2}


def test_padertorchs_validation_counts_like_ours(tmp_path):
    def train(name, module):
        trainer = make(tmp_path / name, lambda: Scored([1] * 9), checkpoint_trigger=every(1))
        trainer.register_hook(module.ValidationHook(every(1), examples(1), 'score'))
        plateau = ReduceLROnPlateau(trainer.optimizer.optimizer, patience=1)
        trainer.register_hook(hooks.LRSchedulerHook(plateau, metric='score'))
        with pytest.raises(ValueError, match='would both link'):
            trainer.register_validation_hook(examples(1), 'score')
        trainer.train(examples(9))
        return rate(trainer), listing(tmp_path / name), trainer.test(examples(1), checkpoint='best')

    with oracle() as padertorch:
        assert train('theirs', padertorch.train.hooks) == train('ours', hooks)


def test_padertorchs_back_off_lowers_our_schedules(tmp_path):
    with oracle() as padertorch:
        back_off = padertorch.train.hooks.BackOffValidationHook(
            every(1), examples(1), 'score', n_back_off=1, back_off_patience=1
        )
    trainer = make(tmp_path, Scored([2, 1, 3, 3, 0, 0, 0]), checkpoint_trigger=every(1))
    trainer.register_hook([back_off, hooks.LRAnnealingHook(every(1), [(4, 0.5)], 'iteration')])
    trainer.train(examples(9))
    assert rate(trainer) == pytest.approx(0.01 * 0.5 * 0.1)


def test_a_back_off_with_a_stand_in_trainer(tmp_path):
    real = make(tmp_path, Scored([1, 2]))
    names = ['model', 'optimizer', 'validate', 'validate_timer', 'checkpoint_dir']
    names += ['default_checkpoint_path', 'load_checkpoint']
    writer = types.SimpleNamespace(add_scalar=lambda *_: None)
    stand_in = types.SimpleNamespace(writer=writer, epoch=0, **{n: getattr(real, n) for n in names})
    hook = hooks.BackOffValidationHook(None, examples(1), 'score', 0, 1, None, 1, 0.5, 0)
    for real.iteration in (0, 1):
        stand_in.iteration = real.iteration
        hook.pre_step(stand_in)
        real.save_checkpoint()
    assert (real.iteration, rate(real), hook.remaining_back_offs) == (0, 0.005, 0)


class Alternating(Net):
    spoils = False

    def manual_step(self, trainer, example):
        for name in ('first', 'last'):
            trainer.backward(self.review(example, self(example))['loss'])
            if self.spoils:
                self.first.weight.grad.fill_(torch.nan)
            trainer.apply_gradients(name)
            self.zero_grad()


def alternating(folder, **options):
    optimizers = {'first': pt.optimizer.SGD(lr=0.1), 'norm': None, 'last': pt.optimizer.SGD(lr=0.1)}
    return make(folder, Alternating, optimizers, stop=2, **options)


def test_no_event_sees_a_patched_trainer(tmp_path):
    def look(trainer, *args):
        seen.add((trainer.optimizer is optimizer, trainer.backward is own))
        seen.add((trainer.validate_timer is timer, vars(trainer).keys() == attributes))

    trainer, seen, losses = alternating(tmp_path), set(), []
    trainer.backward = own = lambda loss: (losses.append(loss), loss.backward())
    trainer.register_validation_hook(examples(1))
    trainer.register_hook(on(**dict.fromkeys(EVENTS, look)))
    trainer.register_hook(on(on_train_epoch_end=lambda t: t.test(examples(1))))
    optimizer, timer, attributes = trainer.optimizer, trainer.validate_timer, set(vars(trainer))
    trainer.train(examples(2))
    assert seen == {(True, True)} and trainer.backward is own and len(losses) == 4


def test_an_error_dump_holds_all_optimizers(tmp_path):
    trainer = alternating(tmp_path)
    trainer.model.spoils = True
    with pytest.raises(RuntimeError, match='not finite'):
        trainer.train(examples(2))
    dump = torch.load(tmp_path / 'log/error_state_state_dict.pth', weights_only=False)
    assert list(dump['optimizer']) == ['first', 'last']


def test_an_override_of_optimizer_step_sees_the_chosen_optimizer(tmp_path):
    class Own(pt.Trainer):
        def optimizer_step(self):
            seen.append((list(self.optimizer), list(self.state_dict()['optimizer'])))
            for wrapper in self.optimizer.values():
                wrapper.step()
            return {}

    seen, trainers = [], [alternating(tmp_path / 'a', cls=Own), alternating(tmp_path / 'b')]
    for trainer in trainers:
        pt.seed_everything(0)
        trainer.train(examples(2))
    assert seen == [([name], ['first', 'last']) for name in ('first', 'last')] * 2
    assert_equal(*map(weights, trainers))


@pytest.mark.parametrize('kind', ['instance', 'subclass', 'super', 'mixin'])
def test_any_override_of_backward_gets_events_and_the_loss_scale(tmp_path, kind):
    def plain(self, loss):
        calls.append('backward')
        loss.backward()

    class Super(pt.Trainer):
        def backward(self, loss):
            calls.append('backward')
            super().backward(loss)

    classes = {
        'subclass': type('Sub', (pt.Trainer,), {'backward': plain}),
        'super': type('Below', (Super,), {}),
        'mixin': type('Mixed', (type('Mixin', (), {'backward': plain}), pt.Trainer), {}),
    }
    calls, results = [], []
    for name, cls in (('reference', pt.Trainer), (kind, classes.get(kind, pt.Trainer))):
        trainer = alternating(tmp_path / name, cls=cls, precision='fp16')
        if name == 'instance':
            trainer.backward = types.MethodType(plain, trainer)
        trainer.register_hook(on(on_before_backward=lambda *_: calls.append('event')))
        calls.clear()
        trainer.train([{**x, 'x': x['x'] / 100, 'y': x['y'] / 100} for x in examples(2)])
        results.append(weights(trainer))
    assert calls == ['event', 'backward'] * 4
    assert_equal(*results)


def test_a_patch_of_the_class_would_lose_the_loss_scale_of_a_manual_step(tmp_path, monkeypatch):
    monkeypatch.setattr(pt.Trainer, 'backward', lambda _, loss: loss.backward())
    with pytest.raises(ValueError, match='Override it in a subclass'):
        alternating(tmp_path, precision='fp16').train(examples(2))


def test_a_mock_on_the_class_is_called_in_a_manual_step(tmp_path):
    with mock.patch.object(pt.Trainer, 'backward', side_effect=torch.Tensor.backward) as patch:
        alternating(tmp_path).train(examples(2))
    assert patch.call_count == 4


@pytest.mark.parametrize('where', ['on_before_backward', 'manual_step'])
def test_a_backward_that_is_assigned_within_a_manual_step_stays(tmp_path, where):
    def own(loss):
        calls.append('own')
        loss.backward()

    def assign(trainer, *_):
        trainer.backward = own

    trainer, calls = alternating(tmp_path), []
    trainer.register_hook(on(on_before_backward=lambda *_: calls.append('event')))
    if where == 'manual_step':
        step = trainer.model.manual_step
        trainer.model.manual_step = lambda *args: (assign(*args), step(*args))[1]
    else:
        trainer.register_hook(on(on_before_backward=assign))
    trainer.train(examples(2))
    assert calls == ['event', 'own'] * 4 and trainer.backward is own


def test_a_manual_step_of_a_base_class_changes_no_other_trainer(tmp_path):
    class Base(pt.Trainer):
        pass

    class Overriding(Base):
        def backward(self, loss):
            calls.append('override')
            super().backward(loss)

    calls = []
    assigned = make(tmp_path / 'a', cls=type('Plain', (Base,), {}), stop=1)
    assigned.backward = lambda loss: (calls.append('assigned'), loss.backward())
    alternating(tmp_path / 'b', cls=Base).train(examples(2))
    for trainer in assigned, make(tmp_path / 'c', cls=Overriding, stop=1):
        trainer.train(examples(1))
    assert calls == ['assigned', 'override'] and Base.backward is pt.Trainer.backward


def test_a_subclass_may_use_common_names_and_copies_are_independent(tmp_path):
    class Own(pt.Trainer):
        def run(self):
            self._engine = self._run = self._optimizer = self.stage = 'mine'
            self.train(examples(2))

    trainer = make(tmp_path / 'a', cls=Own)
    trainer.run()
    assert trainer.stage == 'mine'
    for name, twin in (('b', copy.copy(trainer)), ('c', copy.deepcopy(trainer))):
        twin.storage_dir, twin.iteration = tmp_path / name, 0
        twin.hooks = [*twin.hooks[:2], hooks.StopTrainingHook(every(2))]
        twin.run()
        assert (trainer.iteration, link(tmp_path / name)) == (4, 'ckpt_2.pth')
