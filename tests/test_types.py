"""mypy finds typos in hooks, events and the engine, and accepts a user's typed hook."""

import shutil

from tests.helpers import ROOT, python

#: The file below `train/`, the right text, the planted one, and mypy's code for the error.
TYPOS = [
    ('hooks/checkpoint.py', '{trainer.iteration}', '{trainer.iteraton}', 'attr-defined'),
    ('hooks/validation.py', 'services.request_save()', 'services.request_safe()', 'attr-defined'),
    ('hooks/summary.py', 'Hook.on_summary', 'Hook.on_sumary', 'attr-defined'),
    ('hooks/progress.py', 'roles.shows_progress', 'roles.show_progress', 'attr-defined'),
    ('engine/loop.py', 'events.on_train_epoch_end()', 'events.on_epoch_end()', 'attr-defined'),
    ('engine/loop.py', 'feed.must_seek', 'feed.must_seak', 'attr-defined'),
    ('engine/update.py', 'step(example, output, review)', 'step(example, review)', 'call-arg'),
    ('engine/keeper.py', 'on_rollback(factor)', 'on_rollback(factor, name)', 'call-arg'),
    ('engine/run.py', 'Hook.on_exception, error)', 'Hook.on_exception)', 'call-arg'),
]  # fmt: skip
USERS_HOOK = """
import padertrainer as pt
from padertrainer.train import hooks

class Mine(hooks.Hook):
    def pre_step(self, trainer: pt.Trainer) -> None:
        trainer.optimizer.optimizer.param_groups[0]['lr'] = trainer.iteration
        trainer.roll_back('best', lr_factor=0.5)
"""


def test_mypy_finds_each_planted_typo(tmp_path):
    shutil.copytree(ROOT / 'padertrainer', tmp_path / 'padertrainer')
    shutil.copy(ROOT / 'pyproject.toml', tmp_path)
    (tmp_path / 'padertrainer/users_hook.py').write_text(USERS_HOOK)
    expected = set()
    for name, right, wrong, code in TYPOS:
        path = tmp_path / 'padertrainer/train' / name
        before, found, after = path.read_text().partition(right)
        assert found, right
        path.write_text(before + wrong + after)
        expected.add((f'padertrainer/train/{name}:{before.count(chr(10)) + 1}', code))
    output = python(
        '-m', 'mypy', '--cache-dir', ROOT / '.mypy_cache', status=1, cwd=tmp_path, env=None
    ).stdout
    errors = [line.split(': error: ') for line in output.splitlines() if ': error: ' in line]
    assert {(place, text.rpartition('[')[2][:-1]) for place, text in errors} == expected
