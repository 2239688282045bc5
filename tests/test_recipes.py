"""The recipes and benchmarks, briefly. FSDD names a folder of the real recordings."""

import json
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


def test_digits_reaches_97_percent_and_runs_again(tmp_path):
    first, second = (python(EGS / 'digits/train.py', tmp_path) for _ in range(2))
    assert number(r'([\d.]+)%', first) == number(r'([\d.]+)%', second) >= 97
    assert 'Resuming' in second.stdout and 'UserWarning' not in first.stderr + second.stderr


def test_gan_on_two_ranks(tmp_path):
    statuses, output = torchrun(['--nproc-per-node=2', EGS / 'gan/train.py', tmp_path, 2])
    assert statuses == [0] and 'UserWarning' not in output, output  # as of weights that differ
    assert 'training/samples' in tensorboard(tmp_path).Tags()['tensors']
    assert (tmp_path / 'samples.png').exists()


def test_label_noise(tmp_path):
    python(EGS / 'label_noise/train.py', tmp_path, 2)
    assert len(curves(tmp_path / 'noise_0.2')['training/grad/tr_G']) == 2
    assert (tmp_path / 'statistics.png').exists()


def test_the_mask_estimator_on_synthetic_signals(tmp_path):
    result = python(EGS / 'mask_estimator/train.py', '--storage-dir', tmp_path, '--epochs', 1)
    assert 'synthetic, not speech' in result.stdout and 'UserWarning' not in result.stderr
    assert (
        number(
            r'([\d.]+) dB', python(EGS / 'mask_estimator/evaluate.py', '--storage-dir', tmp_path)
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
        python(*command)
    else:
        statuses, output = torchrun(['--nproc-per-node=2', *command])
        assert statuses == [0] and 'UserWarning' not in output, output
    assert len(load(run)['run']['ranks']) == ranks
    assert 'validation/confusion' in tensorboard(run).Tags()['tensors']
    assert (
        number(r'([\d.]+)%', python(EGS / 'spoken_digits/evaluate.py', tones, '--storage-dir', run))
        >= 80
    )


def test_whisper(tmp_path, tones):
    hub = pytest.importorskip('huggingface_hub')
    try:
        hub.hf_hub_download('openai/whisper-tiny', 'model.safetensors')
    except OSError as error:
        pytest.skip(f'whisper-tiny cannot be fetched: {error}')
    for path in tones.iterdir():
        if not re.fullmatch(r'[12]_a_(0|5|10)\.wav', path.name):
            path.unlink()
    result = python(EGS / 'whisper/train.py', tones, '--storage-dir', tmp_path, '--updates', 3)
    assert 'Word error rate: untuned' in result.stdout and 'UserWarning' not in result.stderr
    (_, first), (_, last) = curves(tmp_path)['validation/loss']
    assert last < first and (tmp_path / 'checkpoints/ckpt_3.pth').stat().st_size < 15e6
    assert (tmp_path / 'lora.safetensors').exists()


@pytest.mark.skipif('FSDD' not in os.environ, reason='FSDD does not name a folder of recordings')
def test_both_speech_recipes_on_real_recordings(tmp_path):
    folder, masks, digits = Path(os.environ['FSDD']), tmp_path / 'masks', tmp_path / 'digits'
    python(EGS / 'mask_estimator/train.py', folder, '--storage-dir', masks, '--epochs', 1)
    result = python(
        EGS / 'mask_estimator/evaluate.py', folder, '--storage-dir', masks, '--part', 'validation'
    )
    assert number(r'([\d.]+) dB', result) > 8
    python(
        EGS / 'spoken_digits/train.py',
        'with',
        f'recordings={folder}',
        'epochs=2',
        f'trainer.storage_dir={digits}',
    )
    assert curves(digits)['validation/accuracy'][-1][1] > 0.9


def test_the_benchmarks_run():
    folder = ROOT / 'benchmarks'
    options = ['--workloads', 'mlp', '--rounds', 1, '--scale', 0.01, '--json']
    assert (
        json.loads(python(folder / 'update.py', *options).stdout)['mlp']['floor']['to_floor'] == 1
    )
    assert 'Items per second' in python(folder / 'loader.py', '--batches', 10, '--rounds', 1).stdout
    assert 'evaluate over' in python(folder / 'history.py', '--scale', 0.02).stdout
    assert 'padertrainer: 0 of 3 kills' in python(folder / 'kills.py', '--kills', 3).stdout
    assert 'ratio' in python(folder / 'checkpoint.py', '--megabytes', 30, '--saves', 2).stdout
