import os
import random
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

import padertrainer as pt
from padertrainer import _random
from padertrainer.train import hooks
from padertrainer.train.compute import devices
from tests import sources
from tests.helpers import (
    Net,
    assert_equal,
    curves,
    every,
    examples,
    load,
    make,
    on,
    python,
    rate,
    script,
    weights,
)

SCHEDULERS = {
    'step': lambda o: lr_scheduler.StepLR(o, 2, 0.5),
    'cosine': lambda o: lr_scheduler.CosineAnnealingLR(o, 20, eta_min=1e-3),
    'one cycle': lambda o: lr_scheduler.OneCycleLR(o, 0.05, total_steps=20),
    'lambda': lambda o: lr_scheduler.LambdaLR(o, lambda step: 1 / (step + 1)),
    'sequential': lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, 0.1, total_iters=4), lr_scheduler.ExponentialLR(o, 0.8)], [4]
    ),
}
SCHEDULES = [None, 'annealing', *SCHEDULERS]


class Jumpy(Net):
    """Its validation score is erratic, and it draws random numbers for snapshots."""

    gain = 1.0

    def review(self, example, output):
        loss = super().review(example, self.gain * output)['loss']
        if self.training and self.create_snapshot:
            torch.rand(1)
        return {
            'losses': {'fit': loss, 'size': output.abs().mean()},
            'scalars': {'score': loss * 1e3 % 1},
        }


def register_schedule(trainer, name):
    if name == 'annealing':
        points = [(2, 2), (9, 0.5)]
        trainer.register_hook(
            [
                hooks.LRAnnealingHook(every(1), points, 'iteration'),
                hooks.LossWeightAnnealingHook(every(3), points, 'iteration', 'size'),
                hooks.ModelAttributeAnnealingHook((1, 'epoch'), points, 'iteration', 'gain'),
            ]
        )
    elif name:
        scheduler = SCHEDULERS[name](trainer.optimizer.optimizer)
        trainer.register_hook(hooks.LRSchedulerHook(scheduler, every(1)))


def run(
    stops=(), source='loader', schedule=None, back_off=False, stop=14, event='pre_step', **options
):
    """Train to `stop`, with a new trainer, data and seed after each of the `stops` updates."""
    log = []

    def updates():
        return sum(entry[0] == 'update' for entry in log)

    def interrupt(trainer, *args):
        if updates() >= until:
            raise hooks.StopTraining

    def note_validation(trainer, name, metrics):
        if not hooks.services_of(trainer).measuring_hook.is_provisional:  # each stop adds one
            log.append(('validation', trainer.iteration, metrics))

    watch = on(
        post_step=lambda t, x, *_: log.append(('example', int(x['id']), x['x'].sum().item())),
        post_optimize=lambda t, _: log.append(('update', t.iteration, t.epoch, rate(t))),
        on_evaluation_end=note_validation,
        on_train_epoch_start=lambda t: log.append(('epoch start', t.epoch)),
        on_train_epoch_end=lambda t: log.append(('epoch end', t.epoch)),
        pre_step=lambda t: torch.rand(1),
    )
    options.setdefault('loss_weights', {'fit': 1, 'size': 0.1})
    with tempfile.TemporaryDirectory() as folder:
        for seed, until in enumerate([*sorted(stops), 999, 999]):  # noqa: B007
            fresh = {**options, 'loss_weights': dict(options['loss_weights'])}
            if not updates():  # a run that has saved only its start begins again
                log.clear()
            trainer = make(folder, Jumpy, stop=stop, seed=seed * bool(log), **fresh)
            register_schedule(trainer, schedule)
            if back_off:
                trainer.register_validation_hook(
                    sources.loader(sources.private_noise()),
                    'score',
                    max_checkpoints=2,
                    n_back_off=2,
                    back_off_patience=1,
                    early_stopping_patience=3,
                    trigger=every(2),
                )
            trainer.register_hook([watch, on(**{event: interrupt})])
            data = sources.SOURCES[source]() if isinstance(source, str) else source()
            trainer.train(data, resume='auto')
        return log, weights(trainer)


def assert_same_run(stops, **setup):
    log, final = run(stops, **setup)
    reference, expected = run(**setup)
    assert log == reference
    assert_equal(final, expected)
    return log


@pytest.mark.parametrize('source', sources.SOURCES)
@pytest.mark.parametrize('trigger', [every(1), (1, 'epoch')], ids=['foreseen', 'unforeseen'])
def test_each_source_resumes_exactly(source, trigger):
    assert_same_run([0, 1, 5, 6, 7, 9, 12], source=source, checkpoint_trigger=trigger)


@pytest.mark.parametrize('schedule', SCHEDULES)
@pytest.mark.parametrize('back_off', [False, True])
def test_each_schedule_resumes_from_every_update(schedule, back_off):
    log = assert_same_run(range(1, 20), schedule=schedule, back_off=back_off)
    iterations = [entry[1] for entry in log if entry[0] == 'update']
    assert (iterations != sorted(set(iterations))) == back_off


triggers = st.sampled_from([every(1), every(2), every(5), (1, 'epoch'), (2, 'epoch')])


@pytest.mark.parametrize('event', ['pre_step', 'post_optimize'])
@pytest.mark.parametrize('back_off', [False, True])
@settings(max_examples=15)
@given(
    st.sets(st.integers(0, 16), min_size=1, max_size=4),
    st.fixed_dictionaries(
        {
            'source': st.sampled_from(list(sources.SOURCES)),
            'virtual_minibatch_size': st.integers(1, 4),
            'summary_trigger': triggers,
            'checkpoint_trigger': triggers,
            'schedule': st.sampled_from(SCHEDULES),
            'keep_last': st.sampled_from([None, 2]),
        }
    ),
)
def test_any_run_resumes_exactly(event, back_off, stops, setup):
    stops = stops - {0} if event == 'post_optimize' else stops
    assert_same_run(stops, event=event, back_off=back_off, **setup)


@pytest.mark.parametrize('schedule', SCHEDULES[1:])
@pytest.mark.any_device
def test_a_back_off_lowers_the_whole_schedule(schedule):
    def rates(**options):
        return [
            entry[1::2] for entry in run(schedule=schedule, **options)[0] if entry[0] == 'update'
        ]

    plain, factor, previous = dict(rates()), 1, -1
    for iteration, lr in rates(back_off=True):
        factor *= 0.1 if iteration <= previous else 1
        assert lr == pytest.approx(factor * plain[iteration])
        previous = iteration
    assert factor < 1


@pytest.mark.parametrize('stop', [9, 10, 11])
@pytest.mark.parametrize('kind', [list, lambda x: sources.stateful_loader(x, batch_size=None)])
def test_no_epoch_end_is_lost_or_doubled(stop, kind):
    log, _ = run([stop], lambda: kind(examples(5)), stop=(4, 'epoch'))
    kinds = [entry[0] for entry in log]
    assert (kinds.count('update'), kinds.count('epoch end')) == (20, 4)


@pytest.mark.parametrize('private', [False, True])
def test_a_resume_in_a_new_process(tmp_path, private):
    path = script(
        tmp_path / 'train.py',
        f"""
        import sys, torch
        from tests.helpers import *
        folder, stop = sys.argv[1], int(sys.argv[2])
        generator = torch.Generator().manual_seed(1) if {private} else None
        def collate(ids):
            print('ids', ids)
            return example(sum(ids))
        data = torch.utils.data.DataLoader(
            range(64), 4, shuffle=True, generator=generator, collate_fn=collate)
        make(folder, stop=stop, seed=int(sys.argv[3])).train(data, resume='auto')
        """,
    )

    def ids(name, stop, seed, fresh=False):
        lines = python(path, tmp_path / name, stop, seed, fresh=fresh).stdout.splitlines()
        return [line for line in lines if line.startswith('ids')][:-1]  # the last is pending

    # The fresh process has other hashes and addresses than those before and after it.
    assert ids('b', 19, 0) + ids('b', 25, 1, fresh=True) + ids('b', 40, 2) == ids('a', 40, 0)
    assert_equal(load(tmp_path / 'a')['model'], load(tmp_path / 'b')['model'])


@pytest.mark.parametrize('kind', ['stateful', 'loader', 'pipeline'])
def test_the_first_900_are_not_read_again(tmp_path, kind):
    for stop in (9, 10):
        items = sources.Stateful(1000) if kind == 'stateful' else sources.Items(size=1000)
        data = {
            'stateful': lambda: items,
            'loader': lambda: DataLoader(items, batch_size=None, shuffle=True),
            'pipeline': lambda: (
                sources.lazy_dataset.new(list(range(1000))).shuffle(True).map(items.__getitem__)
            ),
        }[kind]()
        make(tmp_path, stop=stop, virtual_minibatch_size=100).train(data, resume='auto')
    assert len(items.reads) == 100


@pytest.mark.parametrize(
    ('source', 'stop', 'message'),
    [
        (lambda: sources.loader(num_workers=1, persistent_workers=True), 6, 'persistent workers'),
        (lambda: sources.loader(num_workers=1, persistent_workers=True), 8, 'did not come back'),
        (lambda: sources.pipeline().map(sources.augment).prefetch(1, 2), 2, 'prefetching threads'),
        (
            lambda: sources.loader(
                lambda x: sources.noisy(x, os.urandom(4)[0] + random.SystemRandom().random())
            ),
            2,
            'did not come back',
        ),
        (lambda: examples(random.SystemRandom().randrange(10, 2000)), 2, 'now has'),
    ],
)
def test_what_cannot_be_exact_gets_a_warning(tmp_path, source, stop, message):
    make(tmp_path, stop=stop).train(source())
    with pytest.warns(UserWarning, match=f'not exact.*{message}.*state_dict'):
        make(tmp_path, stop=9).train(source(), resume=True)
    assert load(tmp_path)['iteration'] == 9


@pytest.mark.any_device
def test_persistent_workers_keep_their_order():
    def source():
        return sources.loader(dict, num_workers=1, persistent_workers=True)

    with warnings.catch_warnings():
        warnings.filterwarnings('ignore', '.*persistent workers keep')
        assert_same_run([3, 6, 8], source=source)


@pytest.mark.any_device
def test_an_example_that_cannot_be_stored_is_fetched_again():
    def source():
        return [{**item, 'function': print} for item in examples(6)]

    assert_same_run([2, 8], source=source)


@pytest.mark.any_device
def test_a_hook_that_saves_in_the_round_and_within_an_update(tmp_path):
    def trainer_for(name, **events):
        trainer = make(tmp_path / name, Jumpy, stop=9, loss_weights={'fit': 1, 'size': 1})
        trainer.register_hook(on(**events))
        register_schedule(trainer, 'lambda')
        return trainer

    def save_at(iteration):
        return lambda t, *_: t.iteration == iteration and t.save_checkpoint()

    reference = trainer_for('a', pre_step=save_at(2), post_step=save_at(3))
    reference.train(sources.loader())
    for gone, iteration in (((9, 6), 4), ((9, 6, 4), 2)):
        for number in gone:
            (tmp_path / f'a/checkpoints/ckpt_{number}.pth').unlink()
        trainer, starts = trainer_for('a', on_train_start=lambda t: starts.append(t.iteration)), []
        trainer.train(sources.loader(), resume=True)
        assert starts == [iteration]
        assert_equal(weights(trainer), weights(reference))


def test_a_finished_run_goes_on_and_names_its_rate(tmp_path, capsys):
    make(tmp_path).train(examples(3))
    trainer = make(tmp_path, optimizer=pt.optimizer.Adam(lr=0.5), stop=6)
    trainer.train(examples(3), resume=True)
    assert (trainer.iteration, rate(trainer)) == (6, 0.5)
    assert 'with the learning rate 0.5.' in capsys.readouterr().out


def test_saving_again_after_training_keeps_the_position(tmp_path):
    trainer = make(tmp_path / 'a')
    trainer.train(sources.loader())
    trainer.save_checkpoint()
    for name in 'ab':
        make(tmp_path / name, stop=9).train(sources.loader(), resume='auto')
    assert_equal(load(tmp_path / 'a')['model'], load(tmp_path / 'b')['model'])


@pytest.mark.any_device
def test_curves_never_run_backwards(tmp_path):
    def train(stop, *own):
        trainer = make(tmp_path, stop=stop, summary_trigger=every(1), checkpoint_trigger=every(10))
        trainer.register_validation_hook(examples(1))
        trainer.register_hook(own)
        trainer.train(examples(7), resume='auto')

    with pytest.raises(ZeroDivisionError):
        train(20, on(pre_step=lambda t: 1 / (t.iteration - 15)))
    train(20)
    seen = curves(tmp_path)
    assert [step for step, _ in seen['training/loss']] == list(range(1, 21))
    assert [step for step, _ in seen['validation/loss']] == [0, 10, 20]


class Remembers(hooks.Hook):
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_plain_torch_opens_any_hook_state(tmp_path):
    trainer = make(tmp_path)
    trainer.register_hook([Remembers({'array': np.arange(3), 'path': Path('a')}), Remembers([2])])
    trainer.train(sources.pipeline())
    code = f'import torch; torch.load("{tmp_path}/checkpoints/ckpt_latest.pth")'
    python('-I', '-c', code, fresh=True)
    assert list(load(tmp_path)['hooks']) == ['Remembers', 'Remembers#2']
    trainer = make(tmp_path)
    trainer.register_hook([Remembers(), Remembers()])
    trainer.load_checkpoint()
    first, second = (hook.state for hook in trainer.hooks[-2:])
    assert (first['array'].tolist(), first['path'], second) == ([0, 1, 2], Path('a'), [2])


@pytest.mark.parametrize(
    ('change', 'expectation'),
    [
        (
            {'model': lambda: Net(width=2)},
            pytest.raises(RuntimeError, match='(?s)model differs.*first.weight'),
        ),
        (
            {'optimizer': pt.optimizer.SGD()},
            pytest.raises(ValueError, match='optimizer is now SGD'),
        ),
    ],
)
def test_a_changed_script_is_told_the_difference(tmp_path, change, expectation):
    trainer = make(tmp_path)
    trainer.register_hook(Remembers(1))
    trainer.train(examples(2))
    with expectation:
        make(tmp_path, **change).train(examples(2), resume=True)


def test_a_new_scheduler_is_moved_forward(tmp_path, capsys):
    make(tmp_path).train(examples(2))
    trainer = make(tmp_path, stop=6)
    register_schedule(trainer, 'step')
    trainer.train(examples(2), resume=True)
    assert "Removed: []. Added: ['LRSchedulerHook']" in capsys.readouterr().out
    assert rate(trainer) == 0.01 / 8


def test_a_newer_format_is_refused(tmp_path):
    make(tmp_path).train(examples(2))
    torch.save({**load(tmp_path), 'format_version': 99}, tmp_path / 'checkpoints/ckpt_4.pth')
    with pytest.raises(ValueError, match='format_version 99.*Upgrade'):
        make(tmp_path).train(examples(2), resume=True)


def test_clock_triggers(tmp_path, monkeypatch):
    now, saved = [1000.0], []
    monkeypatch.setattr(
        'padertrainer.train.trigger.time', type('T', (), {'monotonic': lambda: now[0]})
    )
    for _ in range(2):
        trainer = make(tmp_path, stop=(2, 'minutes'), checkpoint_trigger=(50, 'second'))
        trainer.register_hook(
            on(
                post_step=lambda *_: now.append(now.pop() + 20),
                on_checkpoint_saved=lambda t, _: saved.append(t.iteration),
            )
        )
        now[0] += 777  # only the time in `train` counts
        trainer.train(sources.loader(), resume='auto')
    assert saved == [0, 3, 5, 6, 9, 11, 12]


def test_another_split_is_noticed_at_an_epochs_end(tmp_path):
    def train(stop, seed):
        trainer = make(tmp_path, stop=stop, seed=seed)
        part = torch.utils.data.random_split(examples(20), [4, 16])[0]
        trainer.train(DataLoader(part, batch_size=None), resume='auto')

    train(4, 0)
    with pytest.warns(UserWarning, match='holds other items'):
        train(6, 1)


@pytest.mark.any_device
def test_a_resume_with_the_same_dataset_object():
    data = sources.SOURCES['own sampler']()
    assert run([3, 6, 8], source=lambda: data)[0] == run(source='own sampler')[0]


def test_a_scheduler_without_state_is_stepped_forward(tmp_path):
    class Noam:
        steps = 0

        def step(self):
            self.steps += 1
            trainer.optimizer.optimizer.param_groups[0]['lr'] = 0.001 * self.steps

    for stop in (3, 5):
        trainer = make(tmp_path, stop=stop)
        trainer.register_hook(hooks.LRSchedulerHook(Noam(), every(1)))
        trainer.train(examples(2), resume='auto')
    assert rate(trainer) == 0.005


def test_changed_settings_take_effect_and_are_named(tmp_path, capsys):
    def train(stop, scheduler, **settings):
        trainer = make(tmp_path, optimizer=pt.optimizer.Adam(lr=1, **settings), stop=stop)
        trainer.register_hook(
            hooks.LRSchedulerHook(scheduler(trainer.optimizer.optimizer), every(1))
        )
        trainer.train(examples(2), resume='auto')
        return rate(trainer)

    train(1, lambda o: lr_scheduler.StepLR(o, 2, 0.1))
    assert train(2, lambda o: lr_scheduler.StepLR(o, 2, 0.3), weight_decay=0.5) == 0.3
    output = capsys.readouterr().out
    assert 'weight_decay changed from 0 to 0.5' in output
    assert 'gamma changed from 0.1 to 0.3' in output
    assert train(3, lambda o: lr_scheduler.ExponentialLR(o, 0.5)) == 0.125


@pytest.mark.parametrize('stop', [3, 6, 9])
def test_a_list_that_a_hook_shuffles(tmp_path, stop):
    for name, until, seed in (('a', 14, 0), ('b', stop, 0), ('b', 14, 1)):
        trainer, data = make(tmp_path / name, stop=until, seed=seed), examples(6)
        trainer.register_hook(on(on_train_epoch_start=lambda t: random.shuffle(data)))
        trainer.train(data, resume='auto')
    assert_equal(load(tmp_path / 'a')['model'], load(tmp_path / 'b')['model'])


@pytest.mark.parametrize('workers', [0, 1])
def test_data_that_refers_to_its_module_and_a_stateful_transform(tmp_path, workers):
    class Counts:
        count = 0

        def __call__(self, item):
            self.count += 1
            return sources.noisy(item, self.count)

        def state_dict(self):
            return {'count': self.count}

        def load_state_dict(self, state):
            self.count = state['count']

    class Data(pt.DataModule):
        count, state_dict, load_state_dict = 0, Counts.state_dict, Counts.load_state_dict

        def setup(self, trainer, stage):
            self.held_out = sources.pipeline().map(sources.private_noise())

        def on_train_batch_end(self, trainer, example):
            self.count += 1

        def collate(self, item):
            return item

        def train_dataset(self):
            return sources.loader(Counts(), collate_fn=self.collate, num_workers=workers)

        def validation_dataset(self):
            return self.held_out

    for name, until, seed in (('a', 14, 0), ('b', 9, 0), ('b', 14, 1)):
        trainer, data = make(tmp_path / name, stop=until, seed=seed), Data()
        trainer.register_validation_hook(data, trigger=every(2), max_checkpoints=None)
        trainer.train(data, resume='auto')
    assert data.count == 14
    assert load(tmp_path / 'a')['hooks'] == load(tmp_path / 'b')['hooks']
    assert_equal(load(tmp_path / 'a')['model'], load(tmp_path / 'b')['model'])


def test_the_generator_of_any_accelerator_is_kept(monkeypatch):
    generator, device = torch.Generator(), torch.device('mps', 0)
    monkeypatch.setattr(torch.mps, 'get_rng_state', lambda device: generator.get_state())
    monkeypatch.setattr(
        torch.mps, 'set_rng_state', lambda state, device: generator.set_state(state)
    )
    with devices.in_use(device), _random.preserved():
        first = torch.rand(3, generator=generator)
    assert_equal(torch.rand(3, generator=generator), first)
    assert 'mps:0' not in _random.get_state()
