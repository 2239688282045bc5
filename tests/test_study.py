"""The recipe egs/study, on tones."""

import padertrainer as pt
from tests.test_recipes import EGS, recipe, tones  # noqa: F401


def test_the_study_trains_only_what_is_unfinished(tmp_path, tones):  # noqa: F811
    folder = tmp_path / 'study'
    command = [EGS / 'study/run.py', tones, '--storage-dir', folder, '--epochs', 2, '--channels', 4]
    recipe(*command, '--seeds', 0)
    saved = (first := folder / 'channels_4_seed_0/checkpoints/ckpt_latest.pth').stat().st_mtime_ns
    header, row, _ = recipe(*command).stdout.splitlines()[-3:]
    assert first.stat().st_mtime_ns == saved and (folder / 'curves.png').exists()
    accuracies = [run['test/accuracy'] for run in pt.io.read_results(folder.glob('channels_*'))]
    assert header.split() == ['runs', 'validation/accuracy', 'test/accuracy']
    assert row.split()[0] == '2' and abs(float(row.split()[-3]) - sum(accuracies) / 2) < 1e-3
