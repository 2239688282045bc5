import json
import os
import shutil
import signal

import numpy as np
import pytest
import torch

import padertrainer as pt
from padertrainer import cli
from padertrainer.history import record
from padertrainer.io import read_history
from tests.helpers import Net, every, examples, forked, make, on
from tests.history.runs import GoBack, command, loader, scheduled, witnessed
from tests.ranks.launch import all_succeed


@pytest.mark.parametrize('size', [1, 3])
def test_a_row_has_what_the_hooks_saw(tmp_path, size):
    updates = witnessed(tmp_path, loader(), virtual_minibatch_size=size, stop=9)
    history = read_history(tmp_path)
    assert history['iteration'].tolist() == list(range(9))
    np.testing.assert_allclose(history['loss'], [np.mean(x['losses']) for x in updates])
    assert history['grad_norm'].tolist() == [float(x['norm']) for x in updates]
    assert history['lr'].tolist() == [x['lr'] for x in updates]
    assert history['batches'].tolist() == [len(x['examples']) for x in updates]
    places = list(zip(history['data_epoch'], history['position'], strict=True))
    assert places[3:5] == ([(0, 3), (0, 4)] if size == 1 else [(0, 9), (1, 0)])
    assert (tmp_path / 'history/updates.bin').stat().st_size <= 9 * 64


@pytest.mark.any_device
def test_after_kills_and_a_rollback_each_update_stands_once(tmp_path):
    def run(folder, killed_at=None, rollbacks=((134, 60),)):
        def kill(trainer):
            if trainer.iteration == killed_at:
                raise RuntimeError('killed')

        extra = [GoBack(*rollbacks), on(pre_step=kill)]
        options = {'stop': 150, 'gamma': 1, 'checkpoint_trigger': every(60)}
        scheduled(folder, extra=extra, **options).train(loader(), resume='auto')

    run(tmp_path / 'whole')
    for killed_at in (7, 110):
        with pytest.raises(RuntimeError, match='killed'):
            run(tmp_path / 'parts', killed_at)
    with (tmp_path / 'parts/history/updates.bin').open('ab') as file:
        file.write(b'half a row')
    assert read_history(tmp_path / 'parts')['iteration'].tolist() == list(range(110))
    run(tmp_path / 'parts')
    for abandoned, iterations in (False, range(150)), (True, range(60, 135)):
        whole, parts = (read_history(tmp_path / x, abandoned=abandoned) for x in ('whole', 'parts'))
        assert whole['iteration'].tolist() == list(iterations) and np.isfinite(whole['loss']).all()
        np.testing.assert_equal(parts, whole)


def test_a_real_kill(tmp_path):
    def run(killed_at):
        def kill(trainer):
            if trainer.iteration == killed_at:
                os.kill(os.getpid(), signal.SIGKILL)

        scheduled(tmp_path, extra=[on(pre_step=kill)]).train(loader(), resume='auto')

    assert forked(run, 17) == -signal.SIGKILL
    assert read_history(tmp_path)['iteration'].tolist() == list(range(10))
    run(None)
    assert read_history(tmp_path)['iteration'].tolist() == list(range(25))


def test_the_loss_is_the_weighted_mean_over_all_ranks(tmp_path):
    class Given(Net):
        def review(self, example, output):
            return {'loss': output.sum() * 0 + example['id'], 'weight': 1 + example['id'] % 2}

    def work(rank):
        make(tmp_path, Given, stop=103).train(pt.data.Loader(examples(206), shuffle=False))

    all_succeed(2, work)
    history = read_history(tmp_path)
    np.testing.assert_allclose(history['loss'], 2 * np.arange(103) + 2 / 3)
    assert history['position'].tolist() == list(range(0, 206, 2)) and set(history['ranks']) == {2}


def test_dropped_updates_and_the_one_that_fails_are_recorded(tmp_path, capsys):
    data = examples(9)
    for index in (3, 6, 7):
        data[index]['y'] = data[index]['y'] * np.nan
    with pytest.raises(RuntimeError, match='not finite'):
        make(tmp_path, stop=9, max_skipped_updates=1).train(data)
    assert np.flatnonzero(read_history(tmp_path)['dropped']).tolist() == [3, 6, 7]
    found = command(capsys, 'spikes', tmp_path)[:3]
    assert [(x['iteration'], x['loss']) for x in found] == [(3, None), (6, None), (7, None)]


@pytest.mark.any_device
def test_a_dropped_update_has_no_numbers_of_an_earlier_one(tmp_path):
    data = examples(230)
    for index in (105, 210):
        data[index]['y'] = data[index]['y'] * np.nan
    make(tmp_path, stop=230, max_skipped_updates=1).train(data)
    history = read_history(tmp_path)
    for column in ('loss', 'grad_norm'):
        assert np.flatnonzero(np.isnan(history[column])).tolist() == [105, 210]
    assert set(history['lr']) == {history['lr'][0]} and history['lr'][0] > 0


def test_a_failing_record_ends_no_run(tmp_path):
    def block(trainer):
        if trainer.iteration == 12:
            shutil.rmtree(tmp_path / 'history')
            (tmp_path / 'history').touch()
        elif trainer.iteration == 22:
            (tmp_path / 'history').unlink()

    with pytest.warns(UserWarning, match='record of the updates cannot be written') as caught:
        scheduled(tmp_path, extra=[on(pre_step=block)]).train(loader())
    assert len(caught) == 1
    assert read_history(tmp_path)['iteration'].tolist() == list(range(20, 25))


def test_what_cannot_be_read_is_named(tmp_path, capsys):
    assert cli.main(['spikes', str(tmp_path)]) == 1
    assert 'has no record of its updates' in capsys.readouterr().err
    make(tmp_path).train(examples(4))
    index = tmp_path / 'history/index.json'
    index.write_text(json.dumps({**json.loads(index.read_text()), 'format_version': 3}))
    with pytest.raises(ValueError, match=r'format version 3.*Upgrade'):
        read_history(tmp_path)


def write(folder, losses):
    rows = np.zeros(len(losses), record.ROW)
    rows['iteration'], rows['loss'], rows['grad_norm'] = range(len(losses)), losses, 1
    rows['ranks'] = rows['has_loss'] = 1
    (folder / 'history').mkdir(exist_ok=True)
    rows.tofile(folder / 'history/updates.bin')
    (folder / 'history/index.json').write_text('{"format_version": 1, "seed": 0, "events": []}')


def test_spikes_stand_out_from_a_falling_noisy_loss(tmp_path, capsys):
    losses = 1 + 20 * np.exp(-np.arange(3000) / 15) + np.random.default_rng(0).normal(0, 0.02, 3000)
    for healthy in (losses, losses - 50, losses[:1], losses[:2], losses[:0], np.ones(99)):
        write(tmp_path, healthy)
        assert command(capsys, 'spikes', tmp_path) == []
    losses[[200, 1500, 2999]] += 0.3, 2, 1
    write(tmp_path, losses)
    assert [x['iteration'] for x in command(capsys, 'spikes', tmp_path)] == [1500, 2999, 200]
    assert len(command(capsys, 'spikes', tmp_path, '--top', 2)) == 2


def test_an_abandoned_spike_is_listed_and_plotted(tmp_path, capsys, monkeypatch):
    from matplotlib.figure import Figure

    data = loader(400, poisoned=70, shuffle=False)
    scheduled(tmp_path, extra=[GoBack((19, 10))], summary_trigger=every(5)).train(data)
    worst = command(capsys, 'spikes', tmp_path)[0]
    assert (worst['iteration'], worst['abandoned']) == (17, 1) and worst['loss'] > 2000
    assert cli.main(['spikes', str(tmp_path)]) == 0
    assert capsys.readouterr().out.splitlines()[1].split()[::6] == ['17', 'abandoned=1']
    figures = []
    monkeypatch.setattr(Figure, 'savefig', lambda figure, *_, **__: figures.append(figure))
    assert cli.main(['plot', str(tmp_path)]) == 0
    [marks] = [line for line in figures[0].axes[0].lines if line.get_marker() == 'v']
    assert marks.get_xdata()[0] == 17


def test_diff_tells_when_and_why(tmp_path, capsys):
    def diff(name, data=None, **options):
        scheduled(tmp_path / name, **options).train(data or loader(shuffle=False))
        result = command(capsys, 'diff', tmp_path / 'first', tmp_path / name)
        return result['first_difference'], result['cause'], result['settings']

    assert diff('first') == (None, None, {})
    assert diff('shorter', stop=12)[:2] == (None, None)
    assert diff('gamma', gamma=0.5) == (3, 'rate', {'LRSchedulerHook.gamma': [0.9, 0.5]})
    assert diff('seed', seed=1) == (0, 'data', {'seed': [0, 1]})
    assert diff('size', loader(size=5, shuffle=False)) == (0, 'data', {'Loader.batch_size': [4, 5]})
    assert diff('label', loader(poisoned=22, shuffle=False)) == (5, 'loss', {})
    assert cli.main(['diff', str(tmp_path / 'first'), str(tmp_path / 'gamma')]) == 0
    text = capsys.readouterr().out
    assert 'part at iteration 3. Their learning rate' in text and 'LRSchedulerHook.gamma' in text


def test_several_optimizers_in_a_manual_step(tmp_path):
    class Both(Net):
        def manual_step(self, trainer, example):
            trainer.backward(self.review(example, self(example))['loss'])
            norms.append(torch.cat([p.grad.flatten() for p in self.parameters()]).norm().item())
            trainer.apply_gradients('first')
            trainer.apply_gradients('last')

    norms, optimizers = [], {'first': pt.optimizer.SGD(lr=0.1), 'last': pt.optimizer.Adam()}
    make(tmp_path, Both(norm=False), optimizers).train(examples(4))
    history = read_history(tmp_path)
    np.testing.assert_allclose(history['grad_norm'], norms, rtol=1e-6)
    assert np.isnan(history['loss']).all() and set(history['lr']) == {0.1}


def test_a_checkpoint_that_does_not_count_the_rows_keeps_the_earlier_ones(tmp_path):
    scheduled(tmp_path, 14, [GoBack((3, 0))]).train(loader())
    before = read_history(tmp_path)['loss'].tolist()
    for name in ('ckpt_14.pth', 'ckpt_latest.pth'):
        (tmp_path / 'checkpoints' / name).unlink()
    checkpoint = torch.load(path := tmp_path / 'checkpoints/ckpt_10.pth')
    del checkpoint['run']['record']
    torch.save(checkpoint, path)
    scheduled(tmp_path, 14).train(loader(), resume=True)
    assert read_history(tmp_path)['loss'].tolist() == before
    assert read_history(tmp_path, abandoned=True)['iteration'].tolist() == [0, 1, 2, 3]


def test_a_gradient_that_is_not_finite_is_a_spike_though_the_loss_is_usual(tmp_path, capsys):
    def spoil(trainer):
        if trainer.iteration == 8:
            trainer.model.last.bias.grad *= np.nan

    with pytest.raises(RuntimeError, match='not finite'):
        scheduled(tmp_path, 9, [on(on_after_backward=spoil)]).train(loader())
    assert [x['iteration'] for x in command(capsys, 'spikes', tmp_path) if x['dropped']] == [8]
