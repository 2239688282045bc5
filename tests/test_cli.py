import csv
import io
import itertools
import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure

import padertrainer as pt
from padertrainer.cli import main
from tests.checkpoint.test_survival import DAMAGE, flip, train
from tests.helpers import Net, Scored, every, examples, forked, load, make, on, oracle, python
from tests.history.runs import command
from tests.history.test_record import write
from tests.train.test_resume import Remembers


def status(capsys, *arguments, expect=0):
    capsys.readouterr()
    assert main(['status', '--json', *map(str, arguments)]) == expect
    output = capsys.readouterr()
    return json.loads(output.out), output.err.splitlines()


def cells(lines):
    """Cut a table at its header's columns, so that a row that is not aligned comes out wrong."""
    starts = [0, *(gap.end() for gap in re.finditer(' {2,}', lines[0])), None]
    return [[line[a:b].rstrip() for a, b in itertools.pairwise(starts)] for line in lines]


@pytest.fixture
def run(tmp_path):
    train(tmp_path / '_a $x^$')
    return tmp_path / '_a $x^$'


@pytest.fixture
def old_run(tmp_path):
    with oracle() as padertorch:
        model = Scored([3, 1, 2, 2, 2, 0.5, 4])
        trainer = padertorch.Trainer(
            model, tmp_path / 'old', padertorch.optimizer.SGD(), stop_trigger=every(4)
        )
        trainer.register_validation_hook(examples(1), 'score', n_back_off=1, back_off_patience=1)
        trainer.train(examples(1), device='cpu', progress_bar=False)
    return tmp_path / 'old'


def test_status(run, old_run, capsys):
    (ours, old), _ = status(capsys, '--verify', run, old_run)
    provenance, speed = ours.pop('provenance'), ours.pop('updates_per_second')
    assert provenance['settings']['optimizer'] and old['provenance'] is None
    assert speed > 0 and old['updates_per_second'] > 0
    [job] = ours.pop('jobs')
    assert (job['command'], job['state'], job['iteration']) == (sys.orig_argv, 'finished', 6)
    best = {
        'validation': 'validation',
        'metric': 'score',
        'checkpoint': 'ckpt_5.pth',
        'iteration': 5,
    }
    assert ours == {
        'run': str(run),
        'state': 'finished',
        'error': None,
        'former_best': {},
        'tests': [],
        'changes': [],
        'iteration': 6,
        'epoch': 1,
        'latest': 'ckpt_6.pth',
        'best': [{**best, 'score': -1, 'latest_score': 4}],
        'learning_rates': [1e-3],
        'counts': {},
        'progress': {'unit': 'iteration', 'done': 6, 'limit': 6, 'seconds_left': 0},
        'back_offs': [2],
        'problems': [],
    }
    assert (old['iteration'], old['back_offs'], old['state']) == (4, [1], 'unknown')
    assert [old['best'][0][key] for key in ('metric', 'checkpoint', 'score')] == [
        'score',
        'ckpt_3.pth',
        0.5,
    ]
    assert main(['status', str(run), str(old_run)]) == 0
    overview, origin, settings = capsys.readouterr().out.split('\n\n')
    lines, speeds = overview.splitlines(), [f'{x:.4g}' for x in (speed, old['updates_per_second'])]
    header, *rows = cells(lines[:3])
    assert (
        ' '.join(header) == 'RUN STATE ITERATION EPOCH LR UPDATES/S METRIC BEST SCORE LATEST SCORE'
    )
    assert [row[:6] for row in rows] == [
        [str(run), 'finished', '6', '1', '0.001', speeds[0]],
        [str(old_run), 'unknown', '4', '4', '0.0001', speeds[1]],
    ]
    assert [row[6:] for row in rows] == [
        ['score', 'ckpt_5.pth', '-1', 'ckpt_6.pth', '4'],
        ['score', 'ckpt_3.pth', '0.5', 'ckpt_4.pth', '4'],
    ]
    assert lines[3:] == [
        f'{run}: rollbacks and back-offs to iteration 2',
        f'{old_run}: rollbacks and back-offs to iteration 1',
    ]
    commit = (provenance['git']['commit'] or 'none')[:12]
    changed = ', changed' if provenance['git']['changed'] else ''
    versions = f'python {platform.python_version()}, torch {torch.__version__}'
    assert origin.splitlines() == [
        f'{run}: {shlex.join(sys.orig_argv)}',
        f'  commit {commit}{changed}; {versions}, padertrainer {pt.__version__}',
    ]
    saved = load(run)['provenance']['settings']
    assert provenance['settings'] == json.loads(json.dumps(saved))
    header, *rows = cells(settings.splitlines())
    assert header == ['SETTING', str(run)] and all(str(saved[key]) == x for key, x in rows)
    assert [key for key, _ in rows] == [
        'the stop trigger',
        'the saving trigger',
        'optimizer',
        'optimizer.lr',
        'BackOffValidationHook.metric',
        'BackOffValidationHook.n_back_off',
        'BackOffValidationHook.back_off_patience',
        'seed',
    ]


def test_a_run_in_progress(tmp_path, capsys):
    trainer, seen = make(tmp_path, summary_trigger=every(1)), []
    trainer.register_hook(on(pre_step=lambda t: seen.append(status(capsys, tmp_path)[0][0])))
    trainer.train(examples(9))
    assert [(x['state'], x['iteration'], x['latest']) for x in seen[:3]] == [
        ('running', None, None),
        ('running', 1, 'ckpt_0.pth'),
        ('running', 2, 'ckpt_0.pth'),
    ]


def test_both_commands_need_none_of_the_users_code(tmp_path):
    trainer = make(tmp_path)
    trainer.register_hook(Remembers(Remembers(1)))
    trainer.train(examples(2))
    first = python('-I', '-m', 'padertrainer', 'status', tmp_path, cwd=tmp_path, fresh=True).stdout
    program = Path(sys.executable).with_name('padertrainer')
    assert subprocess.check_output([program, 'status', tmp_path], text=True) == first
    assert 'ckpt_4.pth' in first


@pytest.mark.parametrize(
    ('fault', 'message'),
    [
        (lambda run: DAMAGE['cut'](run / 'checkpoints/ckpt_6.pth'), 'ckpt_6.pth is damaged'),
        (lambda run: DAMAGE['flipped'](run / 'checkpoints/ckpt_5.pth'), 'ckpt_5.pth is damaged'),
        (lambda run: (run / 'checkpoints/ckpt_5.pth').unlink(), 'points to a file that is gone'),
        (lambda run: flip(next(run.glob('events*')), -6), 'is damaged near byte'),
    ],
)
def test_a_damaged_file_gets_one_line(run, capsys, fault, message):
    fault(run)
    _, (line,) = status(capsys, '--verify', run, expect=1)
    assert message in line


def test_a_wrong_path_gets_one_line(run, capsys):
    for path, message in (
        (run / 'no', 'not a folder'),
        (run / 'checkpoints', f'mean {run}?'),
        (run.parent, f'mean {run}?'),
    ):
        good, (line,) = status(capsys, path, run, expect=1)
        assert message in line and len(good) == 1


def test_plot(run, old_run, tmp_path, monkeypatch, capsys):
    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, 'savefig', lambda f, *a, **k: (figures.append(f), save(f, *a, **k)))
    assert main(['plot', str(run), str(old_run), '-o', str(tmp_path / 'a.png')]) == 0
    assert (tmp_path / 'a.png').read_bytes().startswith(b'\x89PNG')
    assert [axis.get_title() for axis in figures[0].axes] == ['loss', 'score']
    lines = figures[0].axes[1].lines
    assert [x.get_xydata().tolist() for x in lines if x.get_marker() == '*'] == [
        [[5, -1]],
        [[3, 0.5]],
    ]
    assert [x.get_xdata()[0] for x in lines if x.get_linestyle() == '--'] == [2, 1]
    assert [list(x.get_ydata()) for x in lines if x.get_marker() == 's'] == [
        [2, 1, 0, 1, 2, -1, 4],
        [3, 1, 2, 0.5, 4],
    ]
    for arguments in (['-o', str(tmp_path / 'no/a.png')], ['-o', 'a.xyz'], ['--metrics', 'los']):
        capsys.readouterr()
        assert main(['plot', str(run), *arguments]) == 1
        assert len(capsys.readouterr().err.splitlines()) == 1


def printed(capsys, *arguments, expect=0):
    capsys.readouterr()
    assert main(list(map(str, arguments))) == expect
    return capsys.readouterr()


@pytest.fixture
def figures(monkeypatch):
    drawn, save = [], Figure.savefig
    monkeypatch.setattr(Figure, 'savefig', lambda f, *a, **k: (drawn.append(f), save(f, *a, **k)))
    return drawn


def member(folder, scores, hparams, seed=0, stop=4, hook=(), **options):
    trainer = make(folder, lambda: Scored(scores), stop=stop, seed=seed, hparams=hparams, **options)
    trainer.register_validation_hook(examples(1), 'score', trigger=every(2))
    trainer.register_hook(hook)
    trainer.train(examples(2))
    return trainer


@pytest.fixture(scope='module')
def study(tmp_path_factory):
    """The best scores are 1, 2 and 6 for the rate 0.1, and 4 for 0.02. A fifth run has failed."""
    root = tmp_path_factory.mktemp('study')
    for index, (lr, best) in enumerate([(0.1, 1), (0.1, 2), (0.1, 6), (0.02, 4)]):
        folder = root / f'run{index}'
        hparams = {'lr': lr, 'seed': index, 'out': folder, 'log': f'{folder}/a', 'corpus': 'a/b'}
        options = {'keep_last': index + 1, 'summary_trigger': every(index % 2 + 1)}
        options['optimizer'] = pt.optimizer.Adam(lr=lr)
        member(folder, [900, best, 7], hparams, index, **options)
    with pytest.raises(RuntimeError):
        member(root / 'run4', [900, 0], {'lr': 0.1}, hook=on(post_optimize=fail_at_the_fourth))
    return sorted(root.iterdir())


def fail_at_the_fourth(trainer, summary):
    if trainer.iteration == 3:
        raise RuntimeError('The disk is gone.')


def test_a_table_has_one_row_for_the_seeds(study, tmp_path, capsys):
    (tmp_path / 'again').symlink_to(study[0])
    arguments = ['table', *study, tmp_path / 'again', '--metrics', 'validation/score', '--format']
    out, err = printed(capsys, *arguments, 'csv')
    assert out.splitlines() == [
        'lr,runs,validation/score,validation/score_std',
        '0.02,1,4.0,',
        f'0.1,3,3.0,{7**0.5}',
    ]
    assert err == f"padertrainer: {study[4]} is left out, because its state is 'failed'.\n"
    assert cells(printed(capsys, *arguments, 'text').out.splitlines())[1:] == [
        ['0.02', '1', '4.000'],
        ['0.1', '3', '3.000 ± 2.646'],
    ]
    assert printed(capsys, *arguments, 'markdown').out.splitlines()[1::2] == [
        '| --- | ---: | ---: |',
        '| 0.1 | 3 | 3.000 ± 2.646 |',
    ]
    assert r'0.1 & 3 & 3.000 $\pm$ 2.646 \\' in printed(capsys, *arguments, 'latex').out
    assert 'validation/loss' in printed(capsys, 'table', *study).out
    assert 'Did you mean' in printed(capsys, *arguments[:-2], 'validation/scor', expect=1).err
    assert 'No run has finished' in printed(capsys, 'table', study[4], expect=1).err


def test_a_table_says_what_makes_a_mean_doubtful(study, tmp_path, capsys):
    runs = [shutil.copytree(study[i], tmp_path / str(n), True) for n, i in enumerate((0, 1, 1))]
    for run, choice in zip(runs, ('best', 'latest'), strict=False):
        make(run).test(examples(1), checkpoint=choice)
    out, err = printed(capsys, 'table', *runs, '--metrics', 'test/loss', '--format', 'csv')
    assert out.splitlines()[1] == '3,,' and f'test/loss is missing in {runs[2]}.' in err
    assert f'{runs[1]} and {runs[2]} have the same settings and seed' in err
    assert f"'best' in {runs[0]}, 'latest' in {runs[1]}" in err


def test_names_stay_text_in_a_table(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ['=1+1', '[a]_b&c|50%\\\x1b']
    for name in names:  # a setting that is also the name of the folder stays a setting
        member(name, [1, 1, 1], {'@cell': name, 'shift': -len(name)})
    rows = list(csv.reader(io.StringIO(printed(capsys, 'table', *names, '--format', 'csv').out)))
    assert [row[:2] for row in rows] == [
        ["'@cell", 'shift'],
        ["'=1+1", '-4'],
        [r'[a]_b&c|50%\\x1b', '-13'],
    ]
    latex = printed(capsys, 'table', *names, '--format', 'latex').out
    assert r'{[}a{]}\_b\&c\textbar{}50\%\textbackslash{}\textbackslash{}x1b & -13' in latex
    assert r'\&c\|50%' in printed(capsys, 'table', *names, '--format', 'markdown').out


def test_the_models_config_tells_runs_apart(tmp_path, capsys):
    runs = [tmp_path / 'a', tmp_path / 'b']
    for run, width in zip(runs, (3, 5), strict=True):
        config = {'model': {'factory': Net, 'width': width}, 'storage_dir': run}
        pt.Trainer.new(config).train(examples(2))
    for name in ('status', 'diff'):
        assert re.search(r'\nmodel.width +3 +5\n', printed(capsys, name, *runs).out)
    assert printed(capsys, 'table', *runs, '--format', 'csv').out == 'model.width,runs\n3,1\n5,1\n'


def test_status_lists_changes_and_shows_no_secret_of_an_older_checkpoint(tmp_path, capsys):
    run, other = tmp_path / 'run', tmp_path / 'other'
    member(run, [3, 2, 1], {'a': 1})
    shutil.copytree(run, other, True)
    content = load(run)
    content['provenance']['command'] = ['train.py', '--password', 'hunter2']
    content['provenance']['settings'].update({'model.api_key': 'hunter2', 'ValidationHook.data': 7})
    change = {'optimizer.lr': [1, 2], 'model.api_key': ['hunter2', 'hunter2!']}
    content['run']['record']['events'] += [{'kind': 'change', 'iteration': 2, 'changes': change}]
    torch.save(content, run / 'checkpoints/ckpt_4.pth')
    (run / 'checkpoints/ckpt_former_best_loss.pth').symlink_to('ckpt_4.pth')
    out, err = printed(capsys, 'table', run, other)
    assert 'model.api_key' in out and 'ValidationHook' not in out and 'changed optimizer.lr' in err
    (run / 'history/jobs.json').unlink()
    text = printed(capsys, 'status', run).out
    assert 'at iteration 2, optimizer.lr changed from 1 to 2' in text and '--password' in text
    assert 'ckpt_former_best_loss.pth is the best of an earlier ranking' in text
    for words in (['status', '--json'], ['diff'], ['diff', '--json']):
        text += printed(capsys, *words, run, other).out
    assert 'hunter2' not in text + out + err + str(pt.io.read_results(run))


def test_odd_names_stay_text(tmp_path, capsys):
    trainer = make(tmp_path / 'run', lambda: Scored([2, 1, 3], 'a\x1b[2J'))
    trainer.register_validation_hook(examples(1), 'a\x1b[2J')
    trainer.train(examples(4))
    trainer.test(examples(1))
    run = (tmp_path / 'run').rename(tmp_path / os.fsdecode(b'caf\xe9'))
    text = printed(capsys, 'status', run, '--verify').out
    assert 'ckpt_4.pth' in text and r'test of best: loss' in text
    for words in (['table'], ['spikes'], ['diff', run], ['plot', '-o', run / 'a.svg']):
        text += printed(capsys, *words, run).out
    assert '\x1b' not in text and r'caf\udce9' in text


def test_a_closed_pipe_ends_a_command_quietly(run, capfd):
    def into_a_closed_pipe(*words):
        reading, writing = os.pipe()
        os.close(reading)
        sys.stdout = open(writing, 'w', buffering=1)  # noqa: SIM115
        code = main([*words, str(run)])
        sys.stdout.flush()
        sys.exit(code)

    for words in (['status', '--json'], ['table'], ['spikes']):
        assert forked(into_a_closed_pipe, *words) == 0
    assert not capfd.readouterr().err


def test_plot_draws_seeds_as_a_mean_with_a_band(study, tmp_path, figures, capsys):
    printed(capsys, 'plot', *study, '--metrics', 'score', '--x', 'epoch', '-o', tmp_path / 'a')
    [axis] = figures[0].axes
    assert [x.get_xydata().tolist() for x in axis.lines if x.get_marker() == 's'] == [
        [[0, 900], [1, 4], [2, 7]],
        [[0, 900], [1, 3], [2, 7]],
        [[0, 900], [1, 0]],
    ]
    [band] = axis.collections
    edges = {y for x, y in band.get_paths()[0].vertices if x == 1}
    np.testing.assert_allclose(sorted(edges), [3 - 7**0.5, 3 + 7**0.5])
    assert axis.get_ylim()[0] < 0 and 7 < axis.get_ylim()[1] < 9
    labels = [text.get_text().strip() for text in figures[0].legends[0].texts]
    assert labels[:3] == [str(study[3]), 'lr=0.1, 3 runs', f'{study[4]} (failed)']


def test_plot_tells_sets_apart_and_names_what_has_no_room(tmp_path, figures, capsys, monkeypatch):
    class Many(Net):
        def review(self, example, output):
            return {**super().review(example, output), 'scalars': dict.fromkeys('abc', 1.0)}

    monkeypatch.setattr('padertrainer.cli.plot._MOST_PANELS', 2)
    trainer = make(tmp_path, Many)
    trainer.register_validation_hook(examples(1))
    trainer.register_validation_hook(examples(1, 4), name='far')
    trainer.train(examples(2))
    assert 'no room for b, c.' in printed(capsys, 'plot', tmp_path, '-o', tmp_path / 'a').err
    assert len({line.get_color() for line in figures[0].axes[0].lines[:3]}) == 3


def test_plot_marks_no_first_descent_and_no_merely_hard_batch(tmp_path, figures, capsys):
    make(tmp_path).train(examples(2))
    losses = 1 + np.exp(-np.arange(300) / 40) + np.random.default_rng(0).normal(0, 0.02, 300)
    losses[[2, 150, 250]] += 1.5, 0.4, 2
    write(tmp_path, losses)
    printed(capsys, 'plot', tmp_path, '-o', tmp_path / 'a')
    [marks] = [line for line in figures[0].axes[0].lines if line.get_marker() == 'v']
    assert list(marks.get_xdata()) == [250]
    assert [spike['iteration'] for spike in command(capsys, 'spikes', tmp_path)] == [250, 150]


def test_a_group_whose_rate_equals_the_first_ones_is_no_difference(tmp_path, capsys):
    for lr in (0.001, 0.01):
        optimizer = pt.optimizer.Adam(lr=lr, groups=[{'params': 'last.*', 'lr': 0.001}])
        make(tmp_path / str(lr), optimizer=optimizer, stop=1).train(examples(1))
    capsys.readouterr()
    out = printed(capsys, 'table', tmp_path / '0.001', tmp_path / '0.01').out
    assert 'optimizer.lr' in out and 'group_1' not in out
