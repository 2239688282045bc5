"""Progress in the user's own units, ratios, and what is logged as no mean."""

import json
import math
import re
from unittest import mock

import pytest
import torch

import padertrainer as pt
from padertrainer import _ranks, cli
from padertrainer.train import hooks
from padertrainer.train.trigger import AnyTrigger, IntervalTrigger
from tests.helpers import (
    MODES,
    Net,
    assert_equal,
    curves,
    every,
    examples,
    make,
    on,
    rate,
    stop_at,
    weights,
)
from tests.ranks.launch import all_succeed

BIG = 2**53 + 1


class Counts(Net):
    """Example i has i + 1 tokens."""

    def extra(self, example):
        tokens = example['id'] + 1
        return {'counts': {'tokens': torch.tensor(tokens), 'hours': tokens / 10, 'big': BIG}}

    def review(self, example, output):
        return {**super().review(example, output), **self.extra(example)}


class Manual(Counts):
    def manual_step(self, trainer, example):
        trainer.backward((review := self.review(example, self(example)))['loss'])
        trainer.apply_gradients()
        return review


@pytest.mark.any_device
def test_triggers_fire_at_0_and_once_after_each_crossing(tmp_path):
    # The totals are 0, 1, 3, 6, 10, 15, 21.
    trainer, fired, rates = make(tmp_path, Counts, stop=(2, 'counts/hours')), [], []
    own = IntervalTrigger(0.5, 'counts/hours')
    scheduler = torch.optim.lr_scheduler.ExponentialLR(trainer.optimizer.optimizer, 0.5)
    trainer.register_hook(hooks.LRSchedulerHook(scheduler, (2, 'counts/tokens')))
    trainer.register_hook(
        on(
            pre_step=lambda t: own(t.iteration, t.epoch) and fired.append(t.counts['tokens']),
            on_train_batch_start=lambda t, _: rates.append(round(math.log2(0.01 / rate(t)))),
        )
    )
    trainer.register_validation_hook(examples(1), trigger=(10, 'counts/tokens'))
    trainer.train(examples(9))
    assert (fired, rates) == ([0, 6, 10, 15, 21], [0, 0, 1, 3, 5, 7])
    assert dict(trainer.counts) == {'tokens': 21, 'hours': pytest.approx(2.1), 'big': 6 * BIG}
    logged = curves(tmp_path)
    assert [step for step, _ in logged['validation/loss']] == [0, 4, 6]
    assert logged['training/counts/tokens'] == [(6, 21)]
    [(_, speed)] = logged['training_timings/tokens_per_second']
    assert speed * 6 * logged['training_timings/time_per_iteration'][0][1] == pytest.approx(21)
    assert ('training_timings/peak_memory_gb' in logged) == torch.cuda.is_available()
    with pytest.raises(TypeError):
        trainer.counts['tokens'] = 0


def test_annealing_and_the_stop_from_a_config(tmp_path):
    config = {'model': {'factory': Counts}, 'storage_dir': str(tmp_path)}
    config = pt.Trainer.get_config({**config, 'stop_trigger': (15, 'counts/tokens')})
    trainer, rates = pt.Trainer.from_config(json.loads(json.dumps(config))), []
    trainer.register_hook(hooks.LRAnnealingHook(every(1), [(0, 0), (1, 1)], 'counts/hours'))
    trainer.register_hook(on(on_train_batch_start=lambda t, _: rates.append(1000 * rate(t))))
    trainer.train(examples(9))
    assert rates == pytest.approx([0, 0.1, 0.3, 0.6, 1])


@pytest.mark.parametrize(
    ('model', 'names'), [(Counts, r"\['big', 'hours', 'tokens'\]"), (Net, 'nothing')]
)
def test_a_name_that_is_not_counted(tmp_path, model, names):
    trainer = make(tmp_path, model, stop=99)
    trainer.register_hook(hooks.LRAnnealingHook((1, 'epoch'), [(1, 0)], 'counts/hour'))
    with pytest.raises(ValueError, match=f"'counts/hour' is in use.*has counted {names}"):
        trainer.train(examples(9))
    assert trainer.iteration == 1


@pytest.mark.parametrize(
    'extra',
    [{'counts': {'a': x}} for x in (-1, math.nan, '3', torch.ones(2))] + [{'ratios': {'a': 0.1}}],
)
def test_bad_values(tmp_path, extra):
    model = Counts()
    model.extra = lambda _: extra
    with pytest.raises(ValueError, match=r"review\['(counts|ratios)'\].*'a'"):
        make(tmp_path, model).train(examples(1))


def scheduled(folder, stops, model=Counts, **options):
    for seed, stop in zip([0, *stops], stops, strict=False):  # the seed is the earlier stop
        trigger = (9, 'counts/tokens')
        trainer = make(
            folder, model, None, (9, 'counts/hours'), seed, checkpoint_trigger=trigger, **options
        )
        scheduler = torch.optim.lr_scheduler.ExponentialLR(trainer.optimizer.optimizer, 0.9)
        trainer.register_hook([hooks.LRSchedulerHook(scheduler, (0.25, 'counts/hours'))])
        # This hook saves before the others have asked their triggers.
        saves = on(99, pre_step=lambda t: t.iteration == stop and t.save_checkpoint())
        trainer.register_hook([saves, stop_at(stop)])
        trainer.train(pt.data.Loader(examples(6)), resume='auto', progress_bar=False)
    return weights(trainer), rate(trainer), dict(trainer.counts)


def test_a_resume_is_exact(tmp_path):
    assert_equal(scheduled(tmp_path / 'a', [99]), scheduled(tmp_path / 'b', [0, 1, 4, 6, 7, 99]))


@pytest.mark.parametrize(
    ('size', 'model', 'mode'), [(3, Counts, 'ddp'), (2, Counts, MODES[-1]), (2, Manual, 'ddp')]
)
def test_the_totals_are_of_all_ranks_and_resume_exactly(tmp_path, size, model, mode):
    def train(rank):
        whole = scheduled(tmp_path / 'a', [99], model, parallel=mode)
        assert_equal(scheduled(tmp_path / 'b', [1, 3, 99], model, parallel=mode), whole)
        return whole[2]

    first, *others = all_succeed(size, train)
    assert all(other == first for other in others)
    assert first['tokens'] >= 90 and first['hours'] == pytest.approx(first['tokens'] / 10)
    assert first['big'] % (size * BIG) == 0 and 24 <= first['big'] // BIG <= 30


def test_counts_cost_no_collective_unless_a_name_is_new(tmp_path):
    class Late(Counts):
        def extra(self, example):
            return {'counts': {'hours': 0.013, **({'rare': 1} if example['id'] == 9 else {})}}

    def train(rank):
        trainer, seen = make(tmp_path, lambda: Late(norm=False), stop=8), []
        trainer.register_hook(on(on_train_batch_start=lambda *_: seen.append(_ranks._collectives)))
        trainer.train(pt.data.shard(examples(40)))
        return [b - a for a, b in zip(seen[1:], seen[2:], strict=False)], dict(trainer.counts)

    for steps, counts in all_succeed(2, train):
        assert [step - steps[0] for step in steps] == [0, 0, 0, 1, 0, 0] and steps[0] == 5
        assert counts == {'hours': pytest.approx(16 * 0.013, rel=1e-14), 'rare': 1}


def test_a_rollback_takes_the_totals_back(tmp_path):
    trainer, seen = make(tmp_path, Counts, checkpoint_trigger=(3, 'counts/tokens'), stop=4), []

    def note(trainer, example):
        seen.append((trainer.iteration, trainer.counts['tokens']))
        if example['id'] == 2:
            trainer.roll_back('ckpt_2.pth')

    trainer.register_hook(on(on_train_batch_start=note))
    trainer.train(examples(9))
    assert seen == [(0, 0), (1, 1), (2, 3), (2, 3), (3, 7)]


@pytest.mark.parametrize('resumes', [False, True])
def test_only_a_resume_says_that_a_total_starts_late(tmp_path, capsys, resumes):
    if resumes:
        make(tmp_path, stop=1).train(examples(3))
    model = Counts()
    model.extra = lambda example: {'weight': example['id'], 'counts': {'items': 1}}
    make(tmp_path, model, stop=3).train(examples(3), resume=resumes)
    assert ('The checkpoint has no total of items' in capsys.readouterr().out) == resumes


def test_split_and_empty_examples(tmp_path):
    class Splits(Counts):
        def split_example(self, example):
            return [{**example, 'x': x[None], 'y': x[None, :1]} for x in example['x']]

        def review(self, example, output):
            if len(output) > 1:
                output.register_hook(self.run_out)
            counts = {'rows': len(output), **({'whole': 1} if len(output) > 1 else {})}
            loss, weight = output.square().mean(), int(example['id'] != 1)
            return {
                'loss': loss,
                'weight': weight,
                'counts': counts,
                'ratios': {'r': (1 - weight, 1)},
            }

        def run_out(self, gradient):
            raise torch.OutOfMemoryError

    trainer = make(tmp_path, Splits(norm=False), stop=3, accumulation='mean')
    trainer.train(examples(3))
    assert dict(trainer.counts) == {'rows': 8}
    assert curves(tmp_path)['training/r'] == [(3, pytest.approx(1 / 3))]


class Recogniser(Net):
    def review(self, example, output):
        errors, words = [(1, 0), (0, 90), (9, 10)][example['id']]
        ratios = {'wer': (torch.tensor(errors, device=output.device), words), 'none': (1, 0)}
        return {**super().review(example, output), 'weight': words, 'ratios': ratios}

    def on_evaluation_batch_end(self, trainer, example, output, review):
        for reduce in ('mean', 'sum', 'max', 'last'):
            trainer.log(reduce, output.new_tensor(example['id'] + 1.0), reduce=reduce)

    def on_evaluation_end(self, trainer, name, metrics):
        trainer.log('late', [1, 2], reduce='sum')


@pytest.mark.parametrize('bases', [(Recogniser,), (Recogniser, Manual)])
def test_the_ratio_of_an_example_with_the_weight_0_is_used_once(tmp_path, bases):
    make(tmp_path, type('Model', bases, {}), stop=3).train(examples(3))
    assert curves(tmp_path)['training/wer'] == [(3, pytest.approx(0.1))]


def scores(folder):
    trainer = make(folder, Recogniser, stop=1)
    trainer.register_validation_hook(data := pt.data.shard(examples(3)), 'wer')
    trainer.train(examples(1, 1 + _ranks.rank()))
    found = trainer.evaluate(data)
    assert math.isnan(found['none']) and trainer.hooks[-1].ckpt_ranking[0][1] == 0.1
    return [found[key] for key in ('wer', 'mean', 'sum', 'max', 'last', 'late')]


@pytest.mark.any_device
def test_ratios_and_reductions(tmp_path):
    assert scores(tmp_path) == [0.1, 2, 6, 3, 3, 3]


def test_ratios_and_reductions_on_two_ranks(tmp_path):
    assert all_succeed(2, lambda rank: scores(tmp_path)) == [[0.1, 2, 6, 3, 3, 3]] * 2


@pytest.mark.parametrize(('reduce', 'message'), [('sum', 'as a mean and as a sum'), ('top', 'max')])
def test_a_wrong_reduction(tmp_path, reduce, message):
    trainer = make(tmp_path)
    trainer.register_hook(on(post_step=lambda t, *_: t.log('loss', 1, reduce=reduce)))
    with pytest.raises(ValueError, match=message):
        trainer.train(examples(2))


def test_progress_is_shown_in_the_unit_of_the_stop_trigger(tmp_path, capsys):
    stop = AnyTrigger((9, 'hour'), (50, 'counts/tokens'))
    trainer = make(tmp_path, Counts, stop=stop, summary_trigger=every(2))
    trainer.test_run(examples(9), examples(2))
    assert 'The whole run: 50 tokens in about 34 updates, about 0:00:' in capsys.readouterr().out
    trainer.register_validation_hook(examples(1), trigger=every(3))
    trainer.register_hook(stop_at(4))
    trainer.train(examples(9))
    line = r'Iteration 2, epoch 0, 3 of 50 tokens: training loss [\d.]+; about 0:00:\d\d left'
    assert re.search(line, capsys.readouterr().out)
    assert cli.main(['status', str(tmp_path)]) == 0
    assert ': 10 of 50 tokens\n' in capsys.readouterr().out  # it has stopped early
    (tmp_path / 'history/jobs.json').unlink()
    assert cli.main(['status', str(tmp_path)]) == 0
    assert re.search(
        r': 10 of 50 tokens, about 0:00:\d\d of training left', capsys.readouterr().out
    )

    with mock.patch('matplotlib.figure.Figure.savefig', autospec=True) as save:
        assert cli.main(['plot', str(tmp_path), '--x', 'counts/tokens']) == 0
    [axis] = save.call_args.args[0].axes
    assert [list(line.get_xdata()) for line in axis.lines[:2]] == [[3, 10], [0, 6.5, 10]]
    assert cli.main(['plot', str(tmp_path), '--x', 'counts/token']) == 1
    assert "Did you mean 'counts/tokens'" in capsys.readouterr().err


def test_the_bar_counts_in_that_unit_too(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr('sys.stderr.isatty', lambda: True)
    for limit, start in ((0.5, 0), (2, 0.6)):
        trainer = make(tmp_path, Counts, stop=(limit, 'counts/hours'))
        trainer.register_hook(bar := hooks.ProgressBarHook((limit, 'counts/hours')))
        trainer.train(examples(9), resume='auto')
        assert (bar.pbar.initial, bar.pbar.n) == pytest.approx((start, limit))
    assert '2.00/2.00' in str(bar.pbar) and 'hours' in str(bar.pbar)


def test_test_run_finds_a_name_that_is_not_counted(tmp_path):
    trainer = make(tmp_path, Counts, checkpoint_trigger=(1, 'counts/frames'))
    with pytest.raises(AssertionError, match="'counts/frames' is in use"):
        trainer.test_run(examples(2), examples(2))
