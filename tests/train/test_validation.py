import math
import os

import pytest

import padertrainer as pt
from tests.helpers import Scored, curves, every, examples, link, listing, load, make, on, rate


def numbered(folder):
    return sorted(int(name[5:-4]) for name in listing(folder) if name[5:-4].isdigit())


def scored(folder, scores, options=None, **validation):
    trainer = make(folder, lambda: Scored(scores), stop=len(scores) - 1, **(options or {}))
    trainer.register_validation_hook(examples(1), 'score', **validation)
    return trainer


@pytest.mark.any_device
def test_back_off_and_early_stopping(tmp_path):
    trainer = make(tmp_path, Scored([3, 2, 1, 0, 1, 1, 1, 1, 1, 1]), pt.optimizer.Adam(), stop=99)
    trainer.register_validation_hook(
        examples(1),
        'score',
        max_checkpoints=None,
        n_back_off=1,
        back_off_patience=2,
        early_stopping_patience=2,
    )
    seen = []
    trainer.register_hook(
        on(on_evaluation_start=lambda t, _: seen.append((rate(t), listing(tmp_path))))
    )
    trainer.train(examples(1))
    assert [lr for lr, _ in seen] == pytest.approx([1e-3] * 7 + [1e-4] * 3)
    links = ['ckpt_best_score.pth', 'ckpt_latest.pth']
    expected = [
        [f'ckpt_{i}.pth' for i in range(n + 1)] + links for n in (0, 1, 2, 3, 4, 5, 3, 4, 5)
    ]
    assert [files for _, files in seen] == [[], *expected]
    assert curves(tmp_path)['validation/score'] == list(enumerate([3, 2, 1, 0, 1, 1, 1]))


def test_two_back_offs_without_patience(tmp_path):
    trainer = make(tmp_path, Scored([1, 2, 2, 0, 0]), stop=2)
    trainer.register_validation_hook(examples(1), 'score', n_back_off=2, back_off_patience=0)
    trainer.train(examples(1))
    assert rate(trainer) == pytest.approx(1e-4)
    assert link(tmp_path, 'best_score') == 'ckpt_1.pth'


@pytest.mark.parametrize(
    ('maximize', 'best'), [(False, ('ckpt_2.pth', 0.5)), (True, ('ckpt_1.pth', 0.9))]
)
def test_nan_ranks_last(tmp_path, maximize, best):
    trainer = scored(tmp_path, [math.nan, 0.9, 0.5, math.nan, 0.7], maximize=maximize)
    with pytest.warns(UserWarning, match='score is NaN'):
        trainer.train(examples(1))
    assert load(tmp_path)['hooks']['BackOffValidationHook']['ckpt_ranking'][0] == best
    assert link(tmp_path, 'best_score') == best[0]


def test_rotation_keeps_best_latest_and_the_users_files(tmp_path):
    trainer = make(tmp_path, Scored([2, 1, 3, 3]), stop=100, checkpoint_trigger=lambda i, e: False)
    trainer.register_validation_hook(
        examples(1), 'score', trigger=lambda i, e: i in (9, 10, 99, 100)
    )
    (tmp_path / 'checkpoints').mkdir()
    for name in ('notes.txt', 'ckpt_mine.pth'):
        (tmp_path / 'checkpoints' / name).write_text('mine')
    seen = []
    trainer.register_hook(
        on(
            on_checkpoint_saved=lambda *_: seen.append(
                (load(tmp_path, 'best_score')['iteration'], load(tmp_path)['iteration'])
            )
        )
    )
    trainer.train(examples(7))
    assert seen == [(9, 9), (10, 10), (10, 99), (10, 100)]
    assert numbered(tmp_path) == [10, 100]
    assert {'notes.txt', 'ckpt_mine.pth'} < set(listing(tmp_path))


def test_a_link_of_the_user_keeps_its_file(tmp_path):
    def pin(trainer):
        if trainer.iteration == 2:
            os.symlink('ckpt_1.pth', tmp_path / 'checkpoints/paper.pth')

    trainer = scored(tmp_path, [4, 3, 2, 1])
    trainer.register_hook(on(pre_step=pin))
    trainer.train(examples(1))
    assert numbered(tmp_path) == [1, 3]


@pytest.mark.parametrize('metric', ['acc/top1', '../x', 'a b\n$(c)', 'ä' * 300])
def test_any_metric_name_gives_a_link_inside_the_folder(tmp_path, metric):
    trainer = make(tmp_path, Scored([2, 1], key=metric), stop=1)
    trainer.register_validation_hook(examples(1), metric, maximize=False)
    trainer.train(examples(1))
    (best,) = (tmp_path / 'checkpoints').glob('ckpt_best_*')
    assert (os.readlink(best), len(os.listdir(tmp_path))) == ('ckpt_1.pth', 3)


def test_keep_last(tmp_path):
    scored(tmp_path / 'a', [3, 0, 3, 3, 3, 3], {'keep_last': 2}).train(examples(1))
    make(tmp_path / 'b', keep_last=3, stop=5).train(examples(1))
    assert (numbered(tmp_path / 'a'), numbered(tmp_path / 'b')) == ([1, 4, 5], [3, 4, 5])


def test_a_trigger_of_its_own_saves_too(tmp_path):
    trainer = make(tmp_path, Scored([3, 1, 2]), stop=7, checkpoint_trigger=every(2))
    trainer.register_validation_hook(examples(1), 'score', trigger=every(3), validate_at_end=False)
    trainer.train(examples(9))
    assert numbered(tmp_path) == [3, 7]
    assert load(tmp_path)['hooks']['BackOffValidationHook']['ckpt_ranking'] == [('ckpt_3.pth', 1)]


def test_min_delta(tmp_path):
    scores = [5, 4, 3.9, 3.8, 3.7, 0, 0]
    trainer = scored(tmp_path, scores, min_delta=0.5, early_stopping_patience=2)
    trainer.train(examples(1))
    assert (trainer.iteration, link(tmp_path, 'best_score')) == (4, 'ckpt_4.pth')


def test_back_off_within_min_delta_stays_at_the_best(tmp_path):
    trainer = scored(tmp_path, [5, 4.9, 1], min_delta=0.5, n_back_off=1, back_off_patience=0)
    trainer.train(examples(1))
    assert (trainer.iteration, rate(trainer)) == (2, pytest.approx(1e-3))


def test_early_stopping_on_another_metric(tmp_path):
    trainer = make(tmp_path, Scored([1, 2, 2, 1, 9]), stop=9)
    trainer.register_validation_hook(
        examples(1),
        early_stopping_metric='score',
        early_stopping_maximize=True,
        early_stopping_patience=1,
    )
    trainer.train(examples(1))
    assert (trainer.iteration, 'ckpt_best_loss.pth' in listing(tmp_path)) == (3, True)


def test_named_sets_roll_back_together(tmp_path):
    scores = [5, 5, 1, 4, 2, 3, 2, 0, 9, 0, 9]  # in turns; the first hook backs off at its 2nd 2
    trainer, seen = make(tmp_path, Scored(scores), stop=3), []
    trainer.register_validation_hook(examples(1), 'score', n_back_off=1, back_off_patience=1)
    trainer.register_validation_hook(examples(1), 'score', name='noisy')
    trainer.register_hook(
        on(
            on_checkpoint_saved=lambda *_: seen.append(
                (
                    numbered(tmp_path),
                    link(tmp_path, 'best_score'),
                    link(tmp_path, 'best_noisy_score'),
                )
            )
        )
    )
    trainer.train(examples(1))
    assert seen[2:] == [
        ([1, 2], 'ckpt_1.pth', 'ckpt_2.pth'),
        ([1], 'ckpt_1.pth', 'ckpt_1.pth'),
        ([1, 2], 'ckpt_2.pth', 'ckpt_1.pth'),
        ([1, 2, 3], 'ckpt_2.pth', 'ckpt_1.pth'),
    ]
    assert curves(tmp_path)['validation_noisy/score'] == [(0, 5), (1, 4), (2, 9), (3, 9)]


@pytest.mark.parametrize(
    ('second', 'message'),
    [({}, 'own name'), ({'name': 'b', 'n_back_off': 1, 'back_off_patience': 1}, 'Only one')],
)
def test_clashing_validation_hooks(tmp_path, second, message):
    trainer = scored(tmp_path, [1, 1], n_back_off=1, back_off_patience=1)
    with pytest.raises(ValueError, match=message):
        trainer.register_validation_hook(examples(1), 'score', **second)


def test_an_empty_validation_set(tmp_path):
    trainer = make(tmp_path)
    trainer.register_validation_hook([])
    with pytest.raises(ValueError, match='validation dataset, a list, is empty'):
        trainer.train(examples(1))


def test_a_back_off_keeps_the_best_that_another_hook_returns_to(tmp_path):
    scores = [5, 5, 4, 1, 0, 9, 0.5, 9, 0, 9]  # first hook: 0, 2, 4, 6, 8, 6; second: 0, 3, 6, 6
    trainer = make(tmp_path, Scored([*scores, 9]), stop=8)
    trainer.register_validation_hook(
        examples(1), 'score', n_back_off=1, back_off_patience=1, trigger=every(2)
    )
    trainer.register_validation_hook(
        examples(1), 'score', name='b', trigger=every(3), validate_at_end=False
    )
    trainer.train(examples(20))
    assert link(tmp_path, 'best_b_score') == 'ckpt_3.pth'
    assert load(tmp_path, 'best_b_score')['iteration'] == 3


@pytest.mark.any_device
def test_a_scalar_logged_at_the_end_of_a_validation_can_rank(tmp_path):
    trainer = make(tmp_path, stop=2)
    trainer.register_validation_hook(examples(1), 'wer')
    trainer.register_hook(
        on(
            on_evaluation_end=lambda t, *_: t.log('wer', abs(t.iteration - 1)),
            on_train_end=lambda t: t.log('final', 7),
        )
    )
    trainer.train(examples(1))
    seen = curves(tmp_path)
    assert (seen['validation/wer'], seen['training/final']) == ([(0, 1), (1, 0), (2, 1)], [(2, 7)])
    assert link(tmp_path, 'best_wer') == 'ckpt_1.pth'
