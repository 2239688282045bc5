import gzip
import pickle
import sys
import tracemalloc
import warnings

import numpy as np
import pytest
import torch

from padertrainer import cli
from padertrainer.checkpoint import files, weight_files
from tests.checkpoint.test_loading import IDS, Classifier, safetensors, sharded
from tests.helpers import Net, assert_equal, make


def without_checksums(state, path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(state, path)
    finally:
        torch.serialization.set_crc32_options(True)


def legacy(state, path):
    torch.save(state, path, _use_new_zipfile_serialization=False)


@pytest.mark.parametrize('name', ['9f2c', 'a.safetensors', 'a.pth', 'a.json'])
@pytest.mark.parametrize(
    'save', [torch.save, legacy, without_checksums, safetensors.save_file, sharded]
)
def test_the_content_decides_the_format(tmp_path, name, save):
    state = dict(Net().state_dict())
    save(state, tmp_path / name)
    assert_equal(dict(Net().load_checkpoint(tmp_path / name).state_dict()), state)


def test_links_and_blobs_of_a_hub_cache(tmp_path):
    state, blobs, snapshot = dict(Net().state_dict()), tmp_path / 'blobs', tmp_path / 'snapshots/a'
    blobs.mkdir(), snapshot.mkdir(parents=True)
    sharded(state, index := snapshot / 'model.safetensors.index.json')
    for number, path in enumerate(list(snapshot.iterdir())):
        path.rename(blobs / str(number))
        path.symlink_to(f'../../blobs/{number}')
    for path in (index, index.resolve()):
        assert_equal(dict(Net().load_checkpoint(path).state_dict()), state)
    (tmp_path / 'snapshots/b').mkdir()
    (tmp_path / 'snapshots/b' / index.name).symlink_to(index.resolve())
    with pytest.raises(ValueError, match='index of several snapshots'):
        weight_files.read(index.resolve())


def scripted(path):
    with warnings.catch_warnings():
        warnings.simplefilter('ignore')  # torch has deprecated it
        torch.jit.script(torch.nn.Linear(2, 2)).save(str(path))


def holding(content):
    return lambda path: path.write_bytes(content)


@pytest.mark.parametrize(
    ('write', 'cause'),
    [
        (scripted, 'is a TorchScript program'),
        (holding(b'version https://git-lfs.github.com/spec/v1\nsize 9\n'), 'git lfs pull'),
        (lambda path: np.savez(path, weight=np.ones(2)), r"zip archive of \['weight.npy'\]"),
        (holding(b'<!DOCTYPE html><html>'), "begins with b'<!DOCTYPE"),
        (holding(pickle.dumps({'weight': [1.0]})), 'neither by torch.save nor'),
        (holding(gzip.compress(b'weights')), 'neither by torch.save nor'),
    ],
)
def test_a_file_of_another_kind_is_refused_as_what_it_is(tmp_path, capsys, write, cause):
    write(path := tmp_path / 'a.npz')
    with pytest.raises((ValueError, files.DamagedCheckpoint), match=cause) as caught:
        Net().load_checkpoint(path)
    (tmp_path / 'checkpoints').mkdir()
    assert cli.main(['export', str(tmp_path), '-o', f'{path}.pt', '--checkpoint', str(path)]) == 1
    assert str(caught.value) in capsys.readouterr().err and 'damaged' not in str(caught.value)


class Settings:
    pass


def test_a_missing_class_is_no_damage(tmp_path, monkeypatch):
    torch.save({'model': Net().state_dict(), 'settings': Settings()}, tmp_path / 'a.pth')
    monkeypatch.delattr(sys.modules[__name__], 'Settings')
    with pytest.raises(ValueError, match='class cannot be found.*Settings'):
        Net().load_checkpoint(tmp_path / 'a.pth', weights_only=False)


@pytest.mark.parametrize(
    ('piece', 'count', 'size', 'cause'),
    [
        (b'"', 1, 2**31, 'larger than 50 MB'),
        (b'[', 100_000, 0, 'more than 500 lists'),
        (b'[[]', 3_000_000, 0, 'more than 500 lists'),
        (b'{"a": 1}}', 1, 0, "'weight_map' cannot be read"),
    ],
)
def test_other_json_is_refused_in_little_memory(tmp_path, piece, count, size, cause):
    with open(tmp_path / 'a.json', 'wb') as file:
        file.truncate(max(size, file.write(b'{"weight_map": ' + piece * count)))
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=cause):
            weight_files.read(tmp_path / 'a.json')
        assert tracemalloc.get_traced_memory()[1] < 60_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.filterwarnings('ignore')
@pytest.mark.parametrize(
    ('size', 'options', 'source'),
    [
        (30, {'target_modules': ['q_proj', 'embed_tokens', 'lm_head']}, None),
        (30, {'target_modules': ['q_proj', 'lm_head']}, None),
        (30, {}, 'folder'),
        (30, {}, 'hub'),
        (30, {'modules_to_save': ['lm_head']}, 'folder'),
        (30, {'trainable_token_indices': [6]}, 'folder'),
        (6, {}, 'folder'),
    ],
)
def test_an_adapter_holds_the_rows_of_added_tokens(tmp_path, monkeypatch, size, options, source):
    peft, transformers = pytest.importorskip('peft'), pytest.importorskip('transformers')
    sizes = {'hidden_size': 8, 'intermediate_size': 8, 'num_attention_heads': 2}
    config = transformers.LlamaConfig(vocab_size=6, num_hidden_layers=1, **sizes)
    folder = tmp_path / 'models--a--b/snapshots/main'
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    monkeypatch.setattr('huggingface_hub.constants.HF_HUB_CACHE', str(tmp_path))

    def base():  # Each call draws other rows.
        net = transformers.LlamaForCausalLM.from_pretrained(folder)
        net.resize_token_embeddings(size, mean_resizing=False)
        return net.train()

    lora, ids = peft.LoraConfig(**options), IDS % size
    model = Classifier(peft.get_peft_model(base(), lora))
    lora.base_model_name_or_path = {'folder': str(folder), 'hub': 'a/b', None: None}[source]
    lora.save_pretrained(out := tmp_path / 'out')
    make(tmp_path / 'run', model).train([ids])
    path = out / 'adapter_model.safetensors'
    assert cli.main(['export', f'{tmp_path}/run', '-o', str(path), '--module', 'net']) == 0
    expected = model.eval()(ids)
    assert_equal(Classifier(peft.PeftModel.from_pretrained(base(), out)).eval()(ids), expected)
    other = Classifier(peft.get_peft_model(base(), lora))
    assert_equal(other.load_checkpoint(out).eval()(ids), expected)
    assert all('.lora_' in key for key in safetensors.load_file(path)) == (size == 6)
