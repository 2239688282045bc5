"""Mistakes are named when they are made, and what is no mistake stays quiet."""

import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler

import padertrainer as pt
from padertrainer.train import hooks
from padertrainer.train.trigger import AllTrigger, AnyTrigger, EndTrigger, Trigger
from tests.helpers import Net, curves, every, examples, link, make, on


@pytest.mark.parametrize('no', [0, np.False_])
def test_what_counts_as_false_does_not_overwrite_a_run(tmp_path, no):
    make(tmp_path, compile=no).train(examples(2))
    with pytest.raises(FileExistsError):
        make(tmp_path).train(examples(2), resume=no)
    make(tmp_path, stop=6).train(examples(2), resume=np.bool_(not no))
    assert link(tmp_path) == 'ckpt_6.pth' and pt.optimizer.Adam(fused=no).fused is False


def scheduler_hook(trainer, kind=lr_scheduler.StepLR, *arguments, optimizer=None):
    return hooks.LRSchedulerHook(kind(optimizer or trainer.optimizer.optimizer, *arguments))


@pytest.mark.parametrize(
    ('mistake', 'message'),
    [
        (lambda t: t.register_validation_hook(examples(1), maximize='min'), "maximize='min'"),
        (lambda t: t.train(examples(1), resume='True'), "'auto', or True or False, without quotes"),
        (lambda t: hooks.LRSchedulerHook(t.optimizer.optimizer), 'a Adam, is not a scheduler'),
        (lambda t: hooks.LRAnnealingHook(None, [(1, -1)], 'epoch'), 'negative'),
        (lambda t: make('s3://bucket/run'), 'is a URL.*Mount'),
        (lambda t: make(Path('gs://bucket/run')), 'is a URL'),
    ],
)
def test_errors(tmp_path, mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake(make(tmp_path))
    assert not os.listdir(tmp_path)


def having(base, name):
    return type('Mine', (base,), {name: lambda *_: {}, '__call__': lambda *_: True})()


@pytest.mark.parametrize(
    ('mistake', 'message'),
    [
        (lambda t: t.register_hook(having(hooks.Hook, 'state_dict')), 'but not load_state_dict'),
        (lambda t: t.register_hook(having(hooks.Hook, 'load_state_dict')), 'but not state_dict'),
        (lambda t: t.register_hook(hooks.WeightNormHook(having(Trigger, 'state_dict'))), 'but not'),
        (lambda t: t.train(type('Mine', (list,), {'state_dict': dict})(examples(1))), 'but not'),
    ],
)
def test_warnings(tmp_path, mistake, message):
    with pytest.warns(UserWarning, match=message):
        mistake(make(tmp_path))


def test_rival_schedules_are_refused_and_those_that_chain_are_not(tmp_path):
    trainer = make(tmp_path / 'a')
    trainer.register_validation_hook(examples(1))
    trainer.register_hook(scheduler_hook(trainer, lr_scheduler.ReduceLROnPlateau))
    trainer.register_hook(scheduler_hook(trainer, lr_scheduler.LinearLR))
    trainer.train(examples(2))
    trainer.register_hook(hooks.LRAnnealingHook(every(1), [(2, 8)], 'iteration'))
    trainer.storage_dir = tmp_path / 'b'
    with pytest.raises(
        ValueError, match='(ReduceLROnPlateau|LinearLR) and LRAnnealingHook set the same'
    ):
        trainer.train(examples(2))
    trainer = make(tmp_path / 'c')
    for name in ('dropout.p', 'norm.eps', 'dropout.p'):
        trainer.register_hook(hooks.ModelAttributeAnnealingHook(None, [(2, 1)], 'epoch', name))
    with pytest.raises(ValueError, match=r'\(dropout.p\) and .*\(dropout.p\) set'):
        trainer.train(examples(2))


@pytest.mark.parametrize(
    ('trigger', 'updates'),
    [
        (AnyTrigger(every(7), (2, 'hour')), 7),
        (AllTrigger(every(4), (2, 'epoch')), 6),
        (AllTrigger(EndTrigger(4, 'iteration'), (1, 'epoch')), 6),
        (AnyTrigger(AllTrigger(EndTrigger(4, 'iteration'), (1, 'epoch')), (1, 'hour')), 6),
    ],
    ids=repr,
)
def test_composite_stop_triggers(tmp_path, trigger, updates):
    trainer = make(tmp_path, stop=trigger)
    trainer.train(examples(3))
    assert trainer.iteration == updates


def test_tags_that_would_collide_get_curves_of_their_own(tmp_path):
    values = {'SDR+': 1, 'SDR*': 2, 'SDR_': 3}
    trainer = make(tmp_path)
    trainer.register_hook(on(post_step=lambda t, *_: [t.log(*x) for x in values.items()]))
    with pytest.warns(UserWarning, match=r"'training/SDR_' and 'training/SDR[+*]' are the same"):
        trainer.train(examples(4))
    seen = {tag[9:]: points for tag, points in curves(tmp_path).items() if 'SDR' in tag}
    assert seen == {'SDR_': [(4, 3)], 'SDR__2': [(4, 2)], 'SDR__3': [(4, 1)]}


def test_numpy_on_a_bf16_output(tmp_path):
    class Scores(Net):
        def review(self, example, output):
            output.detach().numpy()

    with pytest.raises(TypeError, match=r'Call \.float\(\) before'):
        make(tmp_path, Scores, precision='bf16').train(examples(1))


def test_the_error_state_of_a_test_run_is_there_and_loads(tmp_path, capsys):
    with pytest.raises(KeyError):
        make(tmp_path).test_run(examples(2), [{}])
    output = capsys.readouterr().out
    folder = Path(re.search(r"torch.load\('(.*?)'", output)[1]).parent
    model = torch.load(folder / 'error_state_model.pth', weights_only=False)
    shutil.rmtree(folder.parent)
    assert model(pt.data.example_to_device(examples(1)[0])).shape == (4, 1)
    assert 'Cannot pickle' not in output and not os.listdir(tmp_path)


def test_a_log_gets_a_line_of_progress_a_minute(tmp_path, capsys, monkeypatch):
    trainer = make(tmp_path, stop=(4, 'epoch'))
    monkeypatch.setattr(hooks.progress, 'monotonic', lambda: 20.0 * trainer.iteration)
    trainer.train(examples(2))
    lines = re.findall(r'Iteration (\d) of 8, epoch \d: training loss \d', capsys.readouterr().out)
    assert lines == ['2', '6']


@pytest.mark.parametrize('looks', [False, True])
def test_a_large_scalar_keeps_its_mean_and_is_folded_unless_a_hook_looks(tmp_path, looks):
    class Large(Net):
        def review(self, example, output):
            scalars = {'frames': torch.full((4000,), float(example['id']))}
            return {
                **super().review(example, output),
                'scalars': scalars,
                'weight': example['id'] + 1,
            }

    trainer, sizes = make(tmp_path, Large, stop=30), []
    collected = (lambda hook: hook.summary) if looks else (lambda hook: vars(hook)['_summary'])
    size = lambda t, _: sizes.append(len(collected(t.hooks[0])['scalars']['frames']))  # noqa: E731
    trainer.register_hook(on(post_optimize=size))
    trainer.train(examples(30))
    assert max(sizes) == 120_000 if looks else max(sizes) < 40_000
    mean = np.average(range(30), weights=range(1, 31))
    assert curves(tmp_path)['training/frames'] == [(30, pytest.approx(mean))]


def test_a_direction_in_words_is_refused(tmp_path):
    with pytest.raises((TypeError, ValueError), match="maximize='min'"):
        make(tmp_path).register_validation_hook(examples(1), maximize='min')


@pytest.mark.parametrize('ends', [False, True])
def test_a_schedule_that_would_undo_another_is_refused(tmp_path, ends):
    trainer = make(tmp_path)
    optimizer = trainer.optimizer.optimizer
    warm_up = lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 2))
    trigger = (lambda iteration, _: iteration < 2) if ends else (1, 'iteration')
    trainer.register_hook(hooks.LRSchedulerHook(warm_up, trigger))
    decay = hooks.LRSchedulerHook(lr_scheduler.StepLR(optimizer, 3), (1, 'iteration'))
    decay.name = 'decay'
    trainer.register_hook(decay)
    if ends:
        trainer.train(examples(4))
        assert optimizer.param_groups[0]['lr'] == pytest.approx(0.001)
    else:
        with pytest.raises(ValueError, match='LambdaLR and StepLR set the same value'):
            trainer.train(examples(4))
