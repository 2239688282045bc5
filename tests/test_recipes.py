"""The recipes and benchmarks, briefly. FSDD names a folder of the real recordings."""

import json
import math
import os
import re
from pathlib import Path

import numpy as np
import pytest
import soundfile

from tests.helpers import ROOT, curves, load, python, tensorboard
from tests.ranks.test_torchrun import torchrun

EGS = ROOT / 'egs'


def number(pattern, result):
    return float(re.search(pattern, result.stdout)[1])


def assert_no_warning(output):
    """Python may report a library's invalid escape sequence when it first compiles that file."""
    allowed = re.compile(r'-packages/\S+: SyntaxWarning: ')
    lines = [line for line in output.splitlines() if 'Warning' in line and not allowed.search(line)]
    assert not lines, output


def recipe(*arguments, fresh=False):
    result = python(*arguments, fresh=fresh)
    assert_no_warning(result.stderr)
    return result


def recipe_on_two_ranks(*arguments):
    statuses, output = torchrun(['--nproc-per-node=2', *arguments])
    assert statuses == [0], output
    assert_no_warning(output)  # such as that the ranks' weights differ


def test_digits_reaches_97_percent_and_runs_again(tmp_path):
    first, second = (recipe(EGS / 'digits/train.py', tmp_path, fresh=x) for x in (True, False))
    assert number(r'([\d.]+)%', first) == number(r'([\d.]+)%', second) >= 97
    assert 'Resuming' in second.stdout


def test_gan_on_two_ranks(tmp_path):
    recipe_on_two_ranks(EGS / 'gan/train.py', tmp_path, 2)
    assert 'training/samples' in tensorboard(tmp_path).Tags()['tensors']
    assert (tmp_path / 'samples.png').exists()


def test_label_noise(tmp_path):
    recipe(EGS / 'label_noise/train.py', tmp_path, 2)
    assert len(curves(tmp_path / 'noise_0.2')['training/grad/tr_G']) == 2
    assert (tmp_path / 'statistics.png').exists()


def test_the_mask_estimator_on_synthetic_signals(tmp_path):
    result = recipe(EGS / 'mask_estimator/train.py', '--storage-dir', tmp_path, '--epochs', 1)
    assert 'synthetic, not speech' in result.stdout
    assert (
        number(
            r'([\d.]+) dB', recipe(EGS / 'mask_estimator/evaluate.py', '--storage-dir', tmp_path)
        )
        > 5
    )
    tags = set(tensorboard(tmp_path).Tags()['tensors'])
    assert {'validation/mask', 'validation/noisy', 'validation/estimate_audio'} < tags


@pytest.fixture
def tones(tmp_path):
    """A pitch for each digit, under FSDD's names."""
    rng = np.random.default_rng(0)
    (tmp_path / 'tones').mkdir()
    for digit in range(10):
        for take in (0, 5, *range(10, 20)):
            signal = np.sin(np.arange(rng.integers(800, 1600)) * 0.25 * (1 + digit)) / 2
            soundfile.write(tmp_path / f'tones/{digit}_a_{take}.wav', signal, 8000)
    return tmp_path / 'tones'


@pytest.mark.parametrize('ranks', [1, 2])
def test_spoken_digits(tmp_path, tones, ranks):
    run = tmp_path / 'run'
    command = [EGS / 'spoken_digits/train.py', 'with', f'recordings={tones}', 'epochs=8']
    command += [f'trainer.storage_dir={run}', 'trainer.model.channels=32', 'batch_size=10']
    if ranks == 1:
        recipe(*command)
    else:
        recipe_on_two_ranks(*command)
    assert len(load(run)['run']['ranks']) == ranks
    assert 'validation/confusion' in tensorboard(run).Tags()['tensors']
    assert (
        number(r'([\d.]+)%', recipe(EGS / 'spoken_digits/evaluate.py', tones, '--storage-dir', run))
        >= 80
    )


def test_ctc_from_shards_on_two_ranks_and_a_revisit_in_one_process(tmp_path, tones, own_cache):
    run, shards = tmp_path / 'run', tmp_path / 'shards'
    recipe(EGS / 'ctc/write_shards.py', tones, shards)
    options = ['--storage-dir', run, '--hours', 0.05]
    recipe_on_two_ranks(EGS / 'ctc/train.py', shards, *options)
    assert 0.05 <= curves(run)['training/counts/hours'][-1][1] < 0.07
    assert len(curves(run)['validation/wer']) == len(curves(run)['validation/loss']) > 2
    lines = list(map(json.loads, (run / 'test.jsonl').read_text().splitlines()))
    assert sorted(''.join(line['reference'] for line in lines)) == list('0123456789')
    result = recipe(EGS / 'ctc/explain.py', shards, 2, *options)
    assert result.stdout.count('A batch with the loss') == 2 and 'is labelled' in result.stdout


def test_whisper(tmp_path, tones):
    hub = pytest.importorskip('huggingface_hub')
    try:
        hub.hf_hub_download('openai/whisper-tiny', 'model.safetensors')
    except (hub.errors.LocalEntryNotFoundError, hub.errors.HfHubHTTPError) as error:
        # The hub is out of reach or refuses. Other OSErrors, such as a full disk, are failures.
        pytest.skip(f'whisper-tiny cannot be fetched: {error}')
    for path in tones.iterdir():
        if not re.fullmatch(r'[12]_a_(0|5|10)\.wav', path.name):
            path.unlink()
    result = recipe(EGS / 'whisper/train.py', tones, '--storage-dir', tmp_path, '--updates', 3)
    assert 'Word error rate: untuned' in result.stdout
    (_, first), (_, last) = curves(tmp_path)['validation/loss']
    assert last < first and (tmp_path / 'checkpoints/ckpt_3.pth').stat().st_size < 15e6
    assert 'The exported adapter hears' in result.stdout and 'missing' not in result.stderr


@pytest.mark.skipif('FSDD' not in os.environ, reason='FSDD does not name a folder of recordings')
def test_both_speech_recipes_on_real_recordings(tmp_path):
    folder, masks, digits = Path(os.environ['FSDD']), tmp_path / 'masks', tmp_path / 'digits'
    recipe(EGS / 'mask_estimator/train.py', folder, '--storage-dir', masks, '--epochs', 1)
    result = recipe(
        EGS / 'mask_estimator/evaluate.py', folder, '--storage-dir', masks, '--part', 'validation'
    )
    assert number(r'([\d.]+) dB', result) > 8
    recipe(
        EGS / 'spoken_digits/train.py',
        'with',
        f'recordings={folder}',
        'epochs=2',
        f'trainer.storage_dir={digits}',
    )
    assert curves(digits)['validation/accuracy'][-1][1] > 0.9


def test_the_benchmarks_run(tones):
    folder = ROOT / 'benchmarks'
    assert float(python(folder / 'job.py', tones, '--job', 'padertrainer', 'fork', 'long').stdout)
    options = ['--workloads', 'mlp', '--rounds', 1, '--scale', 0.01, '--json']
    rows = json.loads(python(folder / 'update.py', *options).stdout)['mlp']
    assert 0 < rows['padertrainer']['to_floor'] < math.inf
    assert 'Items per second' in python(folder / 'loader.py', '--batches', 10, '--rounds', 1).stdout
    assert 'by length' in python(folder / 'corpora.py', '--scale', 0.02, '--rounds', 1).stdout
    assert 'diff on' in python(folder / 'record.py', '--updates', 99).stdout
    assert 'evaluate over' in python(folder / 'history.py', '--scale', 0.02).stdout
    assert 'padertrainer: 0 of 3 kills' in python(folder / 'kills.py', '--kills', 3).stdout
    assert 'ratio' in python(folder / 'checkpoint.py', '--megabytes', 30, '--saves', 2).stdout
