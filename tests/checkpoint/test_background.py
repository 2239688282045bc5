import errno
import threading

import pytest
import torch

import padertrainer as pt
from padertrainer.checkpoint import files
from padertrainer.train.saving import writer
from tests.checkpoint.test_survival import outcome, train
from tests.helpers import (
    Net,
    assert_equal,
    every,
    examples,
    listing,
    load,
    make,
    on,
    stop_at,
    weights,
)


@pytest.fixture
def writes(monkeypatch):
    """Every state counts as large. Calls `before(path)` in the thread that writes."""
    save, hook = files.save, type('Writes', (), {'before': staticmethod(lambda path: None)})
    monkeypatch.setattr(writer, 'BACKGROUND_BYTES', 0)
    monkeypatch.setattr(files, 'save', lambda state, path: (hook.before(path), save(state, path)))
    return hook


def test_training_goes_on_while_a_true_copy_is_written(tmp_path, writes):
    def tied():
        model = Net()
        model.twin = model.first
        return model

    def pre_step(trainer):
        seen[trainer.iteration] = weights(trainer)
        if trainer.iteration == 3:
            waited.append('ckpt_2.pth' in listing(tmp_path))
            release.set()
            waited.append((trainer.checkpoint_dir / 'ckpt_2.pth').exists())

    release, seen, waited, saved = threading.Event(), {}, [], []
    writes.before = lambda path: path.name == 'ckpt_2.pth' and release.wait(20)
    trainer = make(tmp_path, tied, checkpoint_trigger=every(2))
    note = lambda t, path: saved.append((path.name, path.exists(), threading.current_thread()))  # noqa: E731
    trainer.register_hook(on(pre_step=pre_step, on_checkpoint_saved=note))
    trainer.train(examples(9))
    assert waited == [False, True]
    assert saved == [(f'ckpt_{i}.pth', True, threading.current_thread()) for i in (0, 2, 4)]
    for iteration in (0, 2, 4):
        model = load(tmp_path, iteration)['model']
        assert_equal(model, seen[iteration])
        assert model['twin.weight'].data_ptr() == model['first.weight'].data_ptr()


@pytest.mark.parametrize('iteration', [2, 4])
def test_a_write_error_surfaces_in_the_training_thread(tmp_path, writes, iteration):
    def fail(path):
        if path.name == f'ckpt_{iteration}.pth':
            raise OSError(errno.ENOSPC, 'full')

    writes.before = fail
    with pytest.raises(OSError, match='full'):
        make(tmp_path, checkpoint_trigger=every(2)).train(examples(9))
    assert load(tmp_path)['iteration'] == iteration - 2


def test_rotation_and_back_off_are_the_same(tmp_path, request):
    train(tmp_path / 'now')
    request.getfixturevalue('writes')
    train(tmp_path / 'later')
    assert listing(tmp_path / 'now') == listing(tmp_path / 'later')
    assert_equal(outcome(tmp_path / 'now'), outcome(tmp_path / 'later'))


def test_an_override_of_save_checkpoint_sees_the_file(tmp_path, writes):
    class Copies(pt.Trainer):
        def save_checkpoint(self):
            super().save_checkpoint()
            seen.append(load(tmp_path)['iteration'])

    seen = []
    make(tmp_path, cls=Copies).train(examples(2))
    assert seen == [0, 2, 4]


def test_a_stored_example_does_not_drag_its_dataset_along(tmp_path):
    data = [{'x': x, 'y': x[:, :1]} for x in torch.rand(100_000, 4, 3)[:5]]
    trainer = make(tmp_path)
    trainer.register_hook(stop_at(2))
    trainer.train(data)
    assert (tmp_path / 'checkpoints/ckpt_2.pth').stat().st_size < 200_000
