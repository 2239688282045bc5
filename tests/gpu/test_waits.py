"""The host does not wait for the GPU, and reading late changes no result."""

import pytest
import torch

import padertrainer as pt
from padertrainer.train import hooks
from tests.helpers import Net, curves, every, examples, listing, load, make, on, weights
from tests.train.test_guard import Spoiled

pytestmark = pytest.mark.cuda


class Busy(Net):
    def review(self, example, output):
        loss = super().review(example, output)['loss']
        return {
            'losses': {'a': loss, 'b': output.abs().mean()},
            'scalars': {'ints': (output > 0).long(), 'plain': 1.5, 'bias': self.last.bias},
            'histograms': {'output': output},
            'progress': {'peak': output.max()},
            'weight': example['id'] + 1,
        }


def busy(folder, **options):
    optimizer = pt.optimizer.Adam(gradient_clipping=1)
    options = {'loss_weights': {'a': 1, 'b': 2}, 'accumulation': 'mean', **options}
    trainer = make(folder, Busy, optimizer, virtual_minibatch_size=2, **options)
    trainer.register_hook([hooks.GradNormHook(), hooks.GradientStatisticsHook()])
    return trainer


def test_the_results_are_those_of_the_cpu(tmp_path):
    def train(device):
        trainer = busy(tmp_path / device, stop=12)
        trainer.model.dropout.p = 0
        trainer.register_validation_hook(examples(11))
        trainer.train(examples(24), device=device)
        logged = {tag: x for tag, x in curves(tmp_path / device).items() if 'timings' not in tag}
        return logged, weights(trainer), trainer.progress_metrics

    torch.testing.assert_close(train('cuda'), train('cpu'), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize('fault', ['losses', 'gradients'])
@pytest.mark.parametrize('period', [4, 100])
def test_a_late_nan_names_its_update_and_reaches_no_checkpoint(tmp_path, fault, period):
    trainer = make(
        tmp_path, lambda: Spoiled(**{fault: [2]}), stop=50, checkpoint_trigger=every(period)
    )
    with pytest.raises(RuntimeError, match='not finite in the update at iteration 2.*in review'):
        trainer.train(examples(50))
    assert 2 < trainer.iteration < 20
    assert torch.load(tmp_path / 'log/error_state_example.pth', weights_only=False)['id'] == 2
    assert listing(tmp_path) == ['ckpt_0.pth', 'ckpt_latest.pth']


def test_a_users_post_step_reads_a_float(tmp_path, capsys):
    trainer, kinds = make(tmp_path), set()
    trainer.register_hook(
        on(post_step=lambda t, x, y, review: kinds.add(type(review['scalars']['loss'])))
    )
    trainer.train(examples(2))
    assert kinds == {float} and capsys.readouterr().out.count('On makes the host wait') == 1


class Renamed(hooks.SummaryHook):
    def dump_summary(self, trainer):
        self.summary_prefix = 'renamed'
        super().dump_summary(trainer)


def test_no_wait_between_summaries_or_in_a_validations_loop(tmp_path, capsys):
    def forbid(when):
        return lambda trainer, *_: torch.cuda.set_sync_debug_mode('error' if when(trainer) else 0)

    trainer = busy(tmp_path, stop=20)
    trainer.register_validation_hook(examples(20))
    trainer.register_hook(Renamed(every(100)))
    trainer.register_hook(
        on(
            pre_step=forbid(lambda t: 2 <= t.iteration < 18),
            on_evaluation_batch_start=forbid(lambda t: t.example_index < 19),
        )
    )
    try:
        trainer.train(examples(40))
        trainer.evaluate(examples(20))
    finally:
        torch.cuda.set_sync_debug_mode(0)
    assert len(curves(tmp_path)['renamed/loss']) == 1 and 'wait' not in capsys.readouterr().out


class Reads(hooks.SummaryHook):
    def update_summary(self, review):
        assert type(review['scalars'].get('loss', 0.0)) is float
        super().update_summary(review)


def test_whoever_sees_a_review_gets_floats(tmp_path, capsys):
    trainer, kinds = make(tmp_path), set()
    note = on(on_evaluation_batch_end=lambda t, x, y, z: kinds.add(type(z['scalars']['loss'])))
    trainer.register_hook([Reads(every(2)), note])
    trainer.register_validation_hook(examples(2))
    trainer.train(examples(4))
    kinds |= {type(review['scalars']['loss']) for *_, review in trainer.validate(examples(2))}
    assert kinds == {float} and 'Reads makes the host wait' in capsys.readouterr().out


def test_a_hook_that_waits_in_every_update_is_named_once(tmp_path, capsys):
    class Always(hooks.Hook):
        def on_before_backward(self, trainer, loss):
            self.last = loss.item()

    class Seldom(hooks.Hook):
        def on_before_backward(self, trainer, loss):
            self.last = trainer.iteration % 3 or loss.item()

    trainer = make(tmp_path, stop=20, summary_trigger=every(1))
    trainer.register_hook([Always(), Seldom()])
    trainer.train(examples(20))
    (line,) = [line for line in capsys.readouterr().out.splitlines() if 'wait' in line]
    assert line.startswith('Always makes the host wait') and 'test_waits.py:' in line
    assert not torch.cuda.get_sync_debug_mode()


@pytest.mark.cuda(simulated=True)
@pytest.mark.parametrize('options', [{'precision': 'fp16'}, {'max_skipped_updates': 1}])
def test_an_update_that_may_be_dropped_waits_once(tmp_path, card, options):
    trainer, counts = busy(tmp_path, stop=14, **options), []
    trainer.register_hook(on(pre_step=lambda t: counts.append(len(card.waits))))
    trainer.train(examples(30))
    assert counts[13] - counts[1] == 12, card.waits[counts[1] : counts[13]]


@pytest.mark.cuda(simulated=True)
@pytest.mark.parametrize('background_bytes', [0, 10**9])
def test_a_snapshot_reuses_pinned_buffers_and_waits_once(
    tmp_path, card, monkeypatch, background_bytes
):
    def look():
        return len(card.waits), card.memory.pinned_blocks

    monkeypatch.setattr('padertrainer.train.saving.writer.BACKGROUND_BYTES', background_bytes)
    trainer, before, after, true = make(tmp_path, stop=6, checkpoint_trigger=every(2)), {}, {}, {}
    trainer.register_hook(
        [
            on(pre_step=lambda t: true.update({t.iteration: weights(t)})),
            on(on_save_checkpoint=lambda t, _: before.update({t.iteration: look()})),
            on(priority=0, pre_step=lambda t: after.update({t.iteration: look()})),
        ]
    )
    trainer.train(examples(9))
    assert after[4] == (before[4][0] + 1, before[4][1])
    for iteration in (0, 2, 4, 6):
        torch.testing.assert_close(load(tmp_path, iteration)['model'], true[iteration])
