import math

import pytest

import padertrainer as pt
from padertrainer.train import hooks
from padertrainer.train.trigger import EndTrigger
from tests import sources
from tests.helpers import (
    MODES,
    Net,
    Scored,
    assert_equal,
    curves,
    every,
    examples,
    link,
    listing,
    load,
    make,
    on,
    rate,
    weights,
)
from tests.ranks.launch import all_succeed
from tests.train.test_guard import Spoiled
from tests.train.test_resume import SCHEDULES, Jumpy, register_schedule

SCORES = [3, 2, 1, 5, 6, 0, 0, 0, 0, 0]  # the best is at iteration 2 when 4 is validated


def once(event, iteration, *arguments, priority=hooks.Priority.DEFAULT, rank=0):
    def ask(trainer, *_):
        if trainer.iteration == iteration and trainer.rank == rank and not asked:
            asked.append(True)
            trainer.roll_back(*arguments)

    asked = []
    return on(priority, **{event: ask})


class ScoredJumpy(Scored, Jumpy):
    pass


@pytest.mark.parametrize('schedule', SCHEDULES)
@pytest.mark.parametrize('event', ['on_evaluation_end', 'pre_step'])
def test_it_does_what_a_back_off_does(tmp_path, schedule, event):
    def train(name, hook=(), **options):
        loss_weights = {'fit': 1, 'size': 1}
        trainer = make(
            tmp_path / name, lambda: ScoredJumpy(SCORES), stop=6, loss_weights=loss_weights
        )
        trainer.register_validation_hook(examples(1), 'score', trigger=every(1), **options)
        trainer.register_hook(hook)
        register_schedule(trainer, schedule)
        trainer.train(sources.loader())
        scores = curves(tmp_path / name)['validation/score']
        return weights(trainer), rate(trainer), listing(tmp_path / name), scores

    ours = train('a', once(event, 4, 'best', 0.1))
    expected = train('b', n_back_off=1, back_off_patience=1)
    assert_equal(ours[0], expected[0])
    assert ours[1:] == expected[1:]


@pytest.mark.parametrize('to', ['ckpt_2.pth', 'checkpoints/ckpt_2.pth', 'absolute'])
def test_to_a_file_deletes_the_later_ones_and_the_data_moves_on(tmp_path, monkeypatch, to):
    monkeypatch.chdir(tmp_path)
    to = tmp_path / 'checkpoints/ckpt_2.pth' if to == 'absolute' else to
    trainer, seen = make(tmp_path, stop=6, checkpoint_trigger=every(2)), []
    watch = on(
        post_step=lambda t, x, *_: seen.append((t.iteration, x['id'])),
        on_rollback=lambda t, factor: seen.append((factor, rate(t))),
        on_checkpoint_saved=lambda t, path: seen.append(len(listing(tmp_path)) - 1),
    )
    trainer.register_hook([once('post_optimize', 4, to, 0.5), watch])
    trainer.train(examples(20))
    assert seen == [
        1, (0, 0), (1, 1), 2, (2, 2), (3, 3), 3, (4, 4), (0.5, 0.005), 2,
        (2, 5), (3, 6), 3, (4, 7), (5, 8), 4,
    ]  # fmt: skip


@pytest.mark.parametrize('stop', [3, 4, 5])
@pytest.mark.any_device
def test_a_resume_after_it_is_exact(tmp_path, stop):
    def stopper(trainer):
        if rate(trainer) < 0.01 and trainer.iteration == until:
            raise hooks.StopTraining

    for name, until, asks in (('a', 9, True), ('b', stop, True), ('b', 9, False)):  # noqa: B007
        trainer = make(tmp_path / name, stop=9, checkpoint_trigger=every(3))
        trainer.register_hook([once('post_step', 4 if asks else 99, 'latest', 0.5)])
        trainer.register_hook(on(pre_step=stopper))
        trainer.train(sources.loader(), resume='auto')
    assert_equal(load(tmp_path / 'a')['model'], load(tmp_path / 'b')['model'])


@pytest.mark.parametrize('event', ['pre_step', 'post_step', 'on_train_epoch_end'])
@pytest.mark.parametrize('mode', MODES)
def test_from_one_rank_even_in_the_last_round(tmp_path, event, mode):
    def train(rank):
        trainer = make(tmp_path, stop=3, checkpoint_trigger=every(2), parallel=mode)
        seen = []
        trainer.register_hook(once(event, 3 - (event == 'post_step'), 'latest', 0.5, rank=1))
        trainer.register_hook(on(post_optimize=lambda t, _: seen.append((t.iteration, rate(t)))))
        trainer.train(pt.data.shard(examples(6)))
        return seen

    assert all_succeed(2, train) == [[(0, 0.01), (1, 0.01), (2, 0.01), (2, 0.005)]] * 2


def test_back_to_the_best_and_stop(tmp_path):
    def give_up(trainer):
        if trainer.iteration == 4:
            trainer.roll_back('best')
            raise hooks.StopTraining

    trainer = make(tmp_path, lambda: Scored(SCORES), stop=9, checkpoint_trigger=every(1))
    trainer.register_validation_hook(examples(1), 'score')
    trainer.register_hook(on(pre_step=give_up))
    trainer.train(examples(9))
    assert (trainer.iteration, link(tmp_path)) == (2, 'ckpt_2.pth')


@pytest.mark.cuda
def test_it_drops_a_late_nan_and_frees_the_optimizer(tmp_path):
    trainer = make(tmp_path / 'a', lambda: Spoiled([3]), stop=4, checkpoint_trigger=every(2))
    trainer.register_hook(once('post_optimize', 3))
    trainer.train(examples(9))
    reference = make(tmp_path / 'b', Spoiled, stop=4)
    reference.train([x for x in examples(9) if x['id'] not in (2, 3)])
    assert_equal(weights(trainer), weights(reference))
    assert all(math.isfinite(loss) for _, loss in curves(tmp_path / 'a')['training/loss'])


@pytest.mark.any_device
def test_it_resets_the_count_of_drops_in_a_row(tmp_path):
    trainer = make(tmp_path, lambda: Spoiled([1, 2]), stop=3, max_skipped_updates=1)
    trainer.register_hook(once('post_optimize', 1))
    trainer.train(examples(9))
    assert curves(tmp_path)['training/skipped_updates'] == [(3, 2)]


class WarmUp(hooks.Hook):
    base = 0.01

    def pre_step(self, trainer):
        group = trainer.optimizer.optimizer.param_groups[0]
        group['lr'] = self.base * min(1, (trainer.iteration + 1) / 4)


class Informed(WarmUp):
    def on_rollback(self, trainer, lr_factor):
        self.base *= lr_factor


def backing_off(folder, hook, scores=SCORES, model=Scored):
    trainer = make(folder, lambda: model(scores), stop=5, checkpoint_trigger=every(1))
    trainer.register_validation_hook(examples(1), 'score', n_back_off=1, back_off_patience=1)
    trainer.register_hook(hook)
    trainer.train(examples(9))
    return trainer


def test_a_hook_that_puts_the_old_rate_back_is_named(tmp_path):
    with pytest.warns(UserWarning, match='WarmUp has put the learning rate back.*on_rollback'):
        backing_off(tmp_path / 'a', WarmUp())
    in_update = on(on_train_batch_start=lambda t, _: WarmUp().pre_step(t))
    with pytest.warns(UserWarning, match='A hook has put the learning rate back'):
        backing_off(tmp_path / 'b', in_update)
    assert rate(backing_off(tmp_path / 'c', Informed())) == pytest.approx(0.001)


def test_a_value_that_was_not_yet_annealed_comes_back(tmp_path):
    class Gain(Scored):
        gain = 1.0

    seen = []
    annealing = hooks.ModelAttributeAnnealingHook(
        EndTrigger(4, 'iteration'), [(4, 0.5)], 'iteration', 'gain'
    )
    watch = on(post_step=lambda t, *_: seen.append((t.iteration, t.model.gain)))
    backing_off(tmp_path, [annealing, watch], [3, 2, 1, 0, 5, 5, 0, 0, 0], Gain)
    assert seen[3:] == [(3, 1), (4, 0.5), (3, 1), (4, 0.5)]


@pytest.mark.parametrize(
    ('arguments', 'message'),
    [
        (('bset',), "to='bset' is no checkpoint of this run. Did you mean 'best'"),
        (('best',), 'needs a validation hook'),
        ((3,), 'to=3 is no checkpoint'),
        (('../../other.pth',), 'no checkpoint of this run'),
        (('../half.pth',), 'may hold half an update'),
        (('latest', 0), 'lr_factor=0'),
    ],
)
def test_bad_arguments(tmp_path, arguments, message):
    def save(trainer, *_):
        trainer.save_checkpoint(tmp_path / 'run/half.pth')
        trainer.save_checkpoint(tmp_path / 'other.pth')

    trainer = make(tmp_path / 'run')
    trainer.register_hook([on(post_step=save), once('post_optimize', 1, *arguments)])
    with pytest.raises(ValueError, match=message):
        trainer.train(examples(4))


def test_before_the_first_save(tmp_path):
    trainer = make(tmp_path)
    trainer.register_hook(once('on_train_start', 0))
    with pytest.raises(FileNotFoundError, match='Cannot roll back.*holds no ckpt_latest.pth'):
        trainer.train(examples(4))


def test_an_override_of_load_checkpoint_is_called(tmp_path):
    class Counts(pt.Trainer):
        def load_checkpoint(self):
            super().load_checkpoint()
            seen.append(self.iteration)

    trainer, seen = make(tmp_path, cls=Counts, checkpoint_trigger=every(1)), []
    trainer.register_hook(once('post_step', 3, 'ckpt_1.pth'))
    trainer.train(examples(9))
    assert seen == [1]


def stops_at(place, index):
    class Stops(Net):
        def forward(self, example):
            if place == 'forward' and example['id'] == index:
                raise hooks.StopTraining
            return super().forward(example)

        def review(self, example, output):
            if place == 'review' and example['id'] == index:
                raise hooks.StopTraining
            return super().review(example, output)

    class Data:
        def __iter__(self):
            for example in examples(10):
                if place == 'data' and example['id'] == index:
                    raise hooks.StopTraining
                yield example

    return (lambda: Stops(dropout=0)), Data()


@pytest.mark.parametrize('place', ['forward', 'review', 'data'])
@pytest.mark.parametrize(('index', 'updates'), [(0, 0), (4, 2), (5, 3)])
def test_a_stop_within_an_update_saves_whole_updates(tmp_path, place, index, updates):
    def train(name, place):
        model, data = stops_at(place, index)
        trainer = make(tmp_path / name, model, stop=(1, 'epoch'), virtual_minibatch_size=2)
        trainer.register_hook(on(post_step=lambda t, x, *_: ids.append(x['id'])))
        trainer.train(data, resume='auto')
        return load(tmp_path / name)

    ids = []
    saved = train('a', place)
    assert (saved['iteration'], saved['model']['norm.num_batches_tracked']) == (updates, index)
    assert not (tmp_path / 'a/log').exists()
    resumed = train('a', None)
    assert ids == list(range(10))
    if index % 2 == 0:
        assert_equal(resumed['model'], train('b', None)['model'])


@pytest.mark.parametrize('applies', [False, True])
def test_a_stop_within_a_manual_step(tmp_path, applies):
    class Manual(Net):
        def manual_step(self, trainer, example):
            trainer.backward(self.review(example, self(example))['loss'])
            if example['id'] < 2 or applies:
                trainer.apply_gradients()
            if example['id'] == 2:
                raise hooks.StopTraining

    make(tmp_path, Manual).train(examples(9))
    saved = load(tmp_path)
    steps = saved['optimizer']['state'][0]['step']
    assert saved['iteration'] == steps == saved['model']['norm.num_batches_tracked'] == 2 + applies
