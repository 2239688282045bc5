"""A change to a trainer during a run applies wholly, or is refused."""

import pytest
import torch

from padertrainer.train import hooks
from tests.helpers import Net, every, examples, load, make, on

CHANGES = {
    'precision': 'bf16',
    'accumulation': 'mean',
    'max_skipped_updates': 2,
    'compile': {'backend': 'eager'},
    'parallel': 'fsdp',
    'save_frozen': False,
    'storage_dir': 'elsewhere',
    'model': Net(),
}


@pytest.mark.parametrize('name', CHANGES)
@pytest.mark.parametrize('event', ['on_train_start', 'pre_step', 'post_step'])
def test_an_option_that_the_run_was_built_for_is_refused(tmp_path, name, event):
    trainer = make(tmp_path)
    before = getattr(trainer, name)
    trainer.register_hook(on(**{event: lambda t, *_: setattr(t, name, CHANGES[name])}))
    with pytest.raises(RuntimeError, match=f'trainer.{name} cannot be set .* during a run'):
        trainer.train(examples(4))
    assert getattr(trainer, name) == before
    setattr(trainer, name, CHANGES[name])
    assert getattr(trainer, name) == CHANGES[name]


def test_in_setup_a_change_applies_wholly_and_the_same_value_is_none(tmp_path):
    def choose(trainer, *_):
        trainer.precision = 'fp16'

    trainer, dtypes = make(tmp_path), set()
    trainer.model.last.register_forward_hook(lambda module, x, y: dtypes.add(y.dtype))
    trainer.register_validation_hook(examples(1))
    trainer.register_hook(on(setup=choose, pre_step=choose))
    trainer.train(examples(4))
    assert dtypes == {torch.float16} and load(tmp_path)['loss_scale']['scale'] < 2**16


class Count(hooks.Hook):
    calls = 0

    def post_optimize(self, trainer, summary):
        self.calls += 1

    def state_dict(self):
        return self.calls

    def load_state_dict(self, state):
        self.calls = state


def test_a_hook_that_comes_or_goes_in_a_run_changes_neither_calls_nor_checkpoints(tmp_path):
    trainer, late = make(tmp_path / 'a'), Count()
    trainer.register_hook(on(on_train_start=lambda t: t.register_hook(late)))
    with pytest.warns(UserWarning, match='Count was added to trainer.hooks during the run'):
        trainer.train(examples(4))
    assert late.calls == 0 and load(tmp_path / 'a')['hooks'] == {}

    trainer, early = make(tmp_path / 'b'), Count()
    trainer.register_hook([early, on(on_train_start=lambda t: t.hooks.remove(early))])
    with pytest.warns(UserWarning, match='Count was removed from trainer.hooks during the run'):
        trainer.train(examples(4))
    assert load(tmp_path / 'b')['hooks'] == {'Count': 4}


def test_a_hook_for_one_evaluation_within_a_run_is_no_change(tmp_path):
    def evaluate(trainer):
        trainer.register_hook(on(on_evaluation_end=lambda t, *_: seen.append(t.iteration)))
        trainer.evaluate(examples(1))
        trainer.hooks.pop()

    trainer, seen = make(tmp_path, stop=2), []
    trainer.register_hook(on(pre_step=evaluate))
    trainer.train(examples(4))
    assert seen == [0, 1, 2]


def test_starting_anew_starts_a_loaded_schedule_anew(tmp_path):
    def build(name):
        trainer = make(tmp_path / name)
        scheduler = torch.optim.lr_scheduler.StepLR(trainer.optimizer.optimizer, 1)
        trainer.register_hook(hooks.LRSchedulerHook(scheduler, every(1)))
        return trainer

    build('first').train(examples(4))
    trainer = build('second')
    trainer.load_state_dict(load(tmp_path / 'first'))
    trainer.train(examples(4))
    assert trainer.optimizer.optimizer.param_groups[0]['lr'] == pytest.approx(0.01 * 0.1**4)


@pytest.mark.parametrize('name', ['train_step', 'backward', 'optimizer_step'])
def test_a_step_that_is_replaced_in_a_run_is_called(tmp_path, name):
    def replace(trainer):
        step = getattr(trainer, name)
        setattr(trainer, name, lambda *args: calls.append(name) or step(*args))

    trainer, calls = make(tmp_path), []
    trainer.register_hook(on(on_train_start=replace))
    trainer.train(examples(4))
    assert len(calls) == 4


def test_the_options_are_ordinary_attributes_outside_a_run(tmp_path):
    trainer = make(tmp_path)
    del trainer.model
    assert not hasattr(trainer, 'model')
