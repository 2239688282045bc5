import itertools
import json
import platform
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from matplotlib.figure import Figure

import padertrainer as pt
from padertrainer.cli import main
from tests.checkpoint.test_survival import DAMAGE, flip, train
from tests.helpers import Scored, every, examples, load, make, on, oracle, python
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
    best = {
        'validation': 'validation',
        'metric': 'score',
        'checkpoint': 'ckpt_5.pth',
        'iteration': 5,
    }
    assert ours == {
        'run': str(run),
        'running': False,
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
    assert (old['iteration'], old['back_offs'], old['running']) == (4, [1], None)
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
        [str(run), 'not running', '6', '1', '0.001', speeds[0]],
        [str(old_run), 'maybe running', '4', '4', '0.0001', speeds[1]],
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
    assert cells(settings.splitlines()) == [
        ['SETTING', str(run)],
        *([key, str(value)] for key, value in load(run)['provenance']['settings'].items()),
    ]


def test_a_run_in_progress(tmp_path, capsys):
    trainer, seen = make(tmp_path, summary_trigger=every(1)), []
    trainer.register_hook(on(pre_step=lambda t: seen.append(status(capsys, tmp_path)[0][0])))
    trainer.train(examples(9))
    assert [(x['running'], x['iteration'], x['latest']) for x in seen[:3]] == [
        (True, None, None),
        (True, 1, 'ckpt_0.pth'),
        (True, 2, 'ckpt_0.pth'),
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
