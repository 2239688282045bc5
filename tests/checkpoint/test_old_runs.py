"""Run folders that padertorch has really written."""

import zipfile

import pytest
import torch

import padertrainer as pt
from tests.helpers import assert_equal, curves, every, examples, link, listing, oracle, rate

with oracle() as padertorch:

    class OldModel(padertorch.Model):
        def __init__(self, width=4):
            super().__init__()
            self.net = padertorch.modules.fully_connected_stack(3, [width], 1, dropout=0)

        def forward(self, example):
            return self.net(example['x'])

        def review(self, example, output):
            return {'losses': {'fit': (output - example['y']).square().mean()}}


def prepared(library, folder, stop, hooks=None):
    config = pt.io.load_config(folder / 'config.json')['trainer']
    trainer = library.Trainer.from_config({**config, 'stop_trigger': every(stop)})
    hooks = hooks or library.train.hooks
    trainer.register_hook(hooks.LRAnnealingHook(every(1), [(10, 0.5)], 'iteration'))
    trainer.register_hook(hooks.LossWeightAnnealingHook(every(1), [(10, 2)], 'iteration', 'fit'))
    trainer.register_validation_hook(
        examples(2), max_checkpoints=2, n_back_off=1, back_off_patience=9
    )
    return trainer


def old_run(folder, stop):
    with oracle():
        torch.manual_seed(0)
        updates = {
            'model': {'factory': OldModel},
            'storage_dir': folder,
            'loss_weights': {'fit': 1},
        }
        folder.mkdir(exist_ok=True)
        config = padertorch.Trainer.get_config(updates)
        padertorch.io.dump_config({'trainer': config}, folder / 'config.json')
        trainer = prepared(padertorch, folder, stop)
        trainer.train(examples(2), device='cpu', progress_bar=False)
    return trainer


def as_pickled_by_numpy_1(path):
    with zipfile.ZipFile(path) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, 'w') as archive:
        for name, content in records.items():
            assert not name.endswith('data.pkl') or b'core.multiarray' in content
            archive.writestr(name, content.replace(b'numpy._core.', b'numpy.core.'))


@pytest.mark.parametrize('numpy_version', [1, 2])
def test_an_old_run_resumes_and_loads(tmp_path, numpy_version):
    old, folder = old_run(tmp_path / 'a', 4), tmp_path / 'a'
    for path in folder.glob('checkpoints/ckpt_[0-9]*') if numpy_version == 1 else ():
        as_pickled_by_numpy_1(path)
    loaded = pt.Model.from_storage_dir(folder, checkpoint_name='ckpt_latest.pth')
    assert_equal(loaded.state_dict(), old.model.state_dict())
    trainer = prepared(pt, folder, 8)
    assert (type(trainer), type(trainer.optimizer)) == (pt.Trainer, pt.optimizer.Adam)
    with pytest.warns(UserWarning, match='how much of the data was read.*epoch 2 starts again'):
        trainer.train(examples(2), resume=True)
    whole = old_run(tmp_path / 'b', 8)
    torch.testing.assert_close(trainer.model.state_dict(), whole.model.state_dict())
    assert (rate(trainer), trainer.loss_weights) == (
        pytest.approx(6e-4),
        {'fit': pytest.approx(1.8)},
    )
    assert listing(folder) == listing(tmp_path / 'b')
    assert link(folder, 'best_loss') == link(tmp_path / 'b', 'best_loss')
    assert [step for step, _ in curves(folder)['validation/loss']] == [0, 2, 4, 6, 8]


def test_padertorchs_own_hooks_back_off_save_and_stop(tmp_path):
    class Worse(OldModel):
        def modify_summary(self, summary):
            summary['scalars']['score'] = [0 if self.training else next(scores)]
            return super().modify_summary(summary)

    scores, hooks = iter([2, 1, 3, 3, 0, 0]), padertorch.train.hooks
    trainer = pt.Trainer(Worse(), tmp_path, padertorch.optimizer.SGD())
    trainer.hooks[:] = [
        hooks.SummaryHook(every(1)),
        hooks.CheckpointHook(every(1)),
        hooks.StopTrainingHook(every(3)),
        hooks.BackOffValidationHook(
            every(1), examples(1), 'score', n_back_off=1, back_off_patience=1
        ),
    ]
    trainer.train(examples(1))
    assert (trainer.iteration, rate(trainer)) == (3, pytest.approx(1e-4))
    assert (link(tmp_path), link(tmp_path, 'best_score')) == ('ckpt_3.pth', 'ckpt_2.pth')
