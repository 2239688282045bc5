"""The figures that the tutorial and the how-tos compute are true."""

import json
import runpy

import pytest
import soundfile
import torch

from tests.helpers import ROOT
from tests.test_docs import blocks


def run_last_script(page, folder, monkeypatch):
    monkeypatch.chdir(folder)
    (folder / 'train.py').write_text(blocks(ROOT / 'docs' / page, 'python')[-1])
    return runpy.run_path('train.py')


def test_the_tutorial_gets_the_true_accuracy(tmp_path, monkeypatch, capsys):
    names = run_last_script('tutorial.rst', tmp_path, monkeypatch)
    assert [len(batch['label']) for batch in names['test']] == [32] * 8 + [5]

    model = names['Classifier']().eval()
    model.load_state_dict(torch.load('runs/hooks/checkpoints/ckpt_best_accuracy.pth')['model'])
    right = [int(model(digit).argmax()) == digit['label'] for digit in names['digits'][1536:]]
    assert len(right) == 261
    assert names['scores']['accuracy'] == pytest.approx(sum(right) / 261, abs=1e-6)
    assert f'Test accuracy: {sum(right) / 261:.3f}' in capsys.readouterr().out


def test_each_utterance_gets_its_audio_and_its_score(tmp_path, monkeypatch):
    items = run_last_script('howto/decode.rst', tmp_path, monkeypatch)['items'][:10]
    lines = map(json.loads, (tmp_path / 'scores.jsonl').read_text().splitlines())
    for line, (name, clean) in zip(lines, items, strict=True):
        error = torch.tensor(soundfile.read(f'enhanced/{name}.wav')[0]) - clean
        snr = 10 * torch.log10(clean.square().sum() / error.square().sum()).item()
        assert line == {'name': name, 'snr': pytest.approx(snr, abs=0.06)}
        assert snr > 6  # the noisy signals have 3 dB
