import copy
import json
import time

import numpy as np
import pytest
import torch

import padertrainer as pt
from padertrainer.train import hooks
from tests import sources
from tests.helpers import (
    Net,
    Scored,
    assert_equal,
    curves,
    every,
    examples,
    load,
    make,
    on,
    weights,
)


def logger(lines):
    return on(on_summary=lambda t, prefix, s: lines.append(dict(s['scalars'], at=t.iteration)))


def flat_gradient(model):
    return np.concatenate([p.grad.double().numpy().ravel() for p in model.parameters()])


@pytest.mark.parametrize('p', [1, 1.25, 1.5, 2, 3, 5, 10, 'inf'])
def test_gradient_norms_equal_numpys(tmp_path, p):
    def expect(trainer):
        named = {n: x.grad.double().numpy().ravel() for n, x in trainer.model.named_parameters()}
        named['total'] = flat_gradient(trainer.model)
        expected.append(
            {f'grad_{float(p)}_norm_{n}': np.linalg.norm(g, float(p)) for n, g in named.items()}
        )

    trainer = make(tmp_path, optimizer=pt.optimizer.Adam(0.01), summary_trigger=every(1))
    lines, expected = [], []
    trainer.register_hook(
        [hooks.GradNormHook(norm_type=p), logger(lines), on(on_before_optimizer_step=expect)]
    )
    trainer.train(examples(3))
    assert len(lines) == 4
    for line, norms in zip(lines, expected, strict=True):
        assert {k: v for k, v in line.items() if '_norm_' in k} == pytest.approx(norms, rel=1e-9)


def clean_loss(model, example):
    return (model(example) - example['x'][:, :1]).square().mean()


@pytest.mark.parametrize('window', [1, 2, 4], ids=['minibatch', 'window', 'full batch'])
@pytest.mark.parametrize('noise', [False, True])
def test_gradient_statistics_equal_their_formulas(tmp_path, window, noise):
    def clean_gradient(trainer, example):
        twin = copy.deepcopy(trainer.model)
        twin.zero_grad()
        with torch.random.fork_rng():
            clean_loss(twin, pt.data.example_to_device(example)).backward()
        parts.append(flat_gradient(twin))

    trainer = make(tmp_path, stop=(2, 'epoch'), virtual_minibatch_size=window)
    lines, parts, noisy = [], [], []
    options = {'clean_loss': clean_loss, 'batch_size': 4} if noise else {}
    watch = on(
        on_train_batch_start=clean_gradient,
        on_before_optimizer_step=lambda t: noisy.append(flat_gradient(t.model)),
    )
    trainer.register_hook([hooks.GradientStatisticsHook(**options), watch, logger(lines)])
    trainer.train(examples(4))
    noisy = np.reshape(noisy, (2, 4 // window, -1))
    clean = np.reshape(parts, (2, 4 // window, window, -1)).sum(2) if noise else noisy
    for line, g, g_noisy in zip(lines, clean, noisy, strict=True):
        squares, noisy_squares = (g**2).sum(1), (g_noisy**2).sum(1)
        expected = {
            'grad/norm(batch)': np.sqrt(squares).mean(),
            'grad/norm': np.linalg.norm(g.mean(0)),
            'grad/reg': squares.mean() - (g.mean(0) ** 2).sum(),
        }
        if noise:
            expected['grad/noisy_norm(batch)'] = np.sqrt(noisy_squares).mean()
            expected['grad/tr_G'] = 4 * (noisy_squares.mean() - squares.mean())
        seen = {key: value for key, value in line.items() if key.startswith('grad/')}
        assert seen == pytest.approx(expected, rel=1e-6, abs=1e-10)


@pytest.mark.any_device
def test_diagnostics_change_nothing_and_resume_exactly(tmp_path):
    def train(name, stops, diagnose=True):
        lines = []
        for seed, stop in enumerate(stops):
            trainer = make(tmp_path / name, stop=stop, seed=seed, summary_trigger=every(1))
            if diagnose:
                trainer.register_hook(
                    [
                        hooks.GradNormHook(every(2)),
                        hooks.WeightNormHook(every(4)),
                        logger(lines),
                        hooks.GradientStatisticsHook(clean_loss=clean_loss, batch_size=4),
                        hooks.TensorReleaseHook(every(6)),
                        hooks.WeightAveragingHook(0.5),
                    ]
                )
            trainer.train(sources.loader(), resume='auto')
        return lines, load(tmp_path / name)

    (lines, whole), (resumed_lines, resumed) = train('a', [12]), train('b', [2, 3, 6, 8, 12])
    assert lines == resumed_lines
    assert_equal(whole['averaged_model'], resumed['averaged_model'])
    assert_equal(whole['model'], train('c', [12], diagnose=False)[1]['model'])
    parameters = [whole['model'][name].ravel() for name, _ in Net().named_parameters()]
    assert lines[-1]['weight/norm'] == pytest.approx(torch.cat(parameters).norm().item())


def test_the_epoch_timer_adds_up_over_a_resume(tmp_path):
    for stop in (2, 3):
        trainer = make(tmp_path, stop=stop)
        trainer.register_hook([hooks.EpochTimerHook(), on(post_step=lambda *_: time.sleep(0.1))])
        trainer.train(examples(3), resume='auto')
    ((step, seconds),) = curves(tmp_path)['training/time/sec_per_epoch']
    assert step == 3 and seconds >= 0.3


@pytest.mark.parametrize(
    ('keep', 'message'),
    [(lambda x: x, r'graph.*model\.seen\[0\]'), (torch.detach, r'growing.*model\.seen')],
)
def test_the_release_hook_names_the_holder(tmp_path, keep, message):
    trainer = make(tmp_path, stop=20)
    trainer.model.seen = []
    trainer.register_hook(hooks.TensorReleaseHook())
    trainer.register_hook(on(post_step=lambda t, x, output, _: t.model.seen.append(keep(output))))
    with pytest.raises(RuntimeError, match=message):
        trainer.train(examples(3))


@pytest.mark.parametrize('decay', [0.75, None])
def test_evaluation_uses_the_average(tmp_path, decay):
    trainer, history, scores = make(tmp_path), [], []
    trainer.register_validation_hook(examples(2))
    trainer.register_hook(hooks.WeightAveragingHook(decay))
    trainer.register_hook(
        on(
            post_optimize=lambda t, _: history.append(weights(t)),
            on_evaluation_end=lambda t, _, metrics: scores.append(metrics),
        )
    )
    trainer.train(examples(2))
    shares = [1 / 4] * 4 if decay is None else [27 / 64, 9 / 64, 3 / 16, 1 / 4]
    averaged = load(tmp_path)['averaged_model']
    for key in ('last.weight', 'norm.running_mean'):
        torch.testing.assert_close(
            averaged[key], sum(s * w[key] for s, w in zip(shares, history, strict=True))
        )
    plain = make(tmp_path / 'plain')
    plain.model.load_checkpoint(tmp_path / 'checkpoints/ckpt_latest.pth', 'averaged_model')
    expected = plain.evaluate(examples(2))
    assert scores[-1] == expected == trainer.evaluate(examples(2))
    assert trainer.evaluate(examples(2), checkpoint='latest') == expected
    assert_equal(weights(trainer), history[-1])


def test_jsonl_follows_a_back_off(tmp_path):
    trainer = make(tmp_path, Scored([2, 1, 3, 0]), stop=2)
    trainer.register_validation_hook(examples(1), 'score', n_back_off=1, back_off_patience=0)
    trainer.register_hook(hooks.JsonlLoggerHook())
    trainer.train(examples(1))
    lines = [json.loads(line) for line in (tmp_path / 'metrics.jsonl').read_text().splitlines()]
    assert [(x['iteration'], x['prefix'], x['scalars'].get('score')) for x in lines] == [
        (0, 'validation', 2), (1, 'training', None), (1, 'validation', 1),
        (2, 'training', None), (2, 'validation', 0),
    ]  # fmt: skip


def test_emissions_with_the_real_codecarbon(tmp_path, monkeypatch):
    monkeypatch.setenv('CODECARBON_COUNTRY_ISO_CODE', 'DEU')
    trainer = make(tmp_path, stop=2)
    trainer.register_hook(on(post_step=lambda *_: time.sleep(0.05)))
    trainer.train(examples(1), track_emissions=True)
    seen = curves(tmp_path)['x_emissions/emissions']
    assert [step for step, _ in seen] == [1, 2] and seen[-1][1] > 0
    assert 'DEU' in (tmp_path / 'emissions.csv').read_text()


@pytest.mark.parametrize(('delays', 'advice'), [([0.02] * 45, 1), ([], 0), ([0, 0, 0, 0.3], 0)])
def test_slow_loading_is_named_once(tmp_path, capsys, delays, advice):
    delays = iter(delays)

    class Slow(list):
        def __iter__(self):
            for example in super().__iter__():
                time.sleep(next(delays, 0))
                yield example

    make(tmp_path, stop=45).train(Slow(examples(15)))
    assert capsys.readouterr().out.count('Loading data takes') == advice
