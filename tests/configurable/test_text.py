import pytest

import padertrainer as pt
from tests.helpers import Net

CONFIG = {'lr': 1e-3, 'stop': [1e5, 'iterations'], 'name': 'Grüße', 'text': '1e-3'}
YAML = 'lr: 1e-3\nstop: [1e5, iterations]\nname: Grüße\ntext: "1e-3"\n'
JSON = '{\n"lr": 1e-3,\n"stop": [1e5, "iterations"],\n"name": "Grüße", "text": "1e-3"}\n'


@pytest.mark.parametrize('suffix', ['.json', '.JSON', '.yaml', '.yml', '.YML'])
@pytest.mark.parametrize('encoding', ['utf-8', 'utf-8-sig', 'utf-16'])
@pytest.mark.parametrize('newline', ['\n', '\r\n', '\r'])
def test_files_as_people_save_them(tmp_path, suffix, encoding, newline):
    path, text = tmp_path / f'config{suffix}', JSON if 'json' in suffix.lower() else YAML
    path.write_bytes(text.replace('\n', newline).encode(encoding))
    assert pt.io.load_config(path) == CONFIG
    pt.io.dump_config(CONFIG, path)
    assert pt.io.load_config(path) == CONFIG


def test_a_trainer_from_a_typed_file(tmp_path):
    (tmp_path / 'a.yml').write_text(
        'base: &base {lr: 1e-3, factory: padertorch.train.optimizer.SGD}\n'
        'trainer:\n  factory: padertorch.train.trainer.Trainer\n  storage_dir: run\n'
        '  model: {factory: tests.helpers.Net}\n  stop_trigger: [1e5, iterations]\n'
        '  optimizer: {<<: *base, lr: 2E-3}\n'
    )
    trainer = pt.Trainer.from_file(tmp_path / 'a.yml', 'trainer')
    assert type(trainer.model) is Net and type(trainer.optimizer) is pt.optimizer.SGD
    assert (trainer.optimizer.optimizer_kwargs['lr'], trainer.hooks[2].trigger.period) == (
        2e-3,
        100000,
    )


BOMB = 'a0: &a0 [x]\n' + ''.join(f'a{i}: &a{i} [{f"*a{i - 1}, " * 9}x]\n' for i in range(1, 20))
CHAIN = 'a0: &a0 [x]\n' + ''.join(f'a{i}: &a{i} [*a{i - 1}]\n' for i in range(1, 99))
FAULTS = {
    'duplicate.yaml': ('a: 1\nb:\n  c: 1\n  c: 2\n', "line 4: the key 'c' is a duplicate"),
    'duplicate.json': ('{"a": {"a": "}"},\n"\\u0061": 2}', "the key 'a' is a duplicate"),
    'syntax.yaml': ('a: 1\nb: [1\nc: 2\n', 'line 3.*line 2'),
    'syntax.json': ('{"a": 1,\n"b" 2}', 'line 2'),
    'tag.yaml': ('a: !!python/object/apply:os.getcwd []', 'line 1.*python/object'),
    'value.yaml': ('a: 1\nb: !!int x', 'line 2'),
    'deep.json': ('[' * 100_000, 'deeper than 64'),
    'just_too_deep.json': ('[' * 65 + ']' * 65, 'deeper than 64'),
    'deep.yaml': ('[' * 100, 'deeper than 64'),
    'chain.yaml': (CHAIN, 'deeper than 64'),
    'bomb.yaml': (BOMB, 'aliases expand'),
    'loop.yaml': ('a: &a [*a]', 'contains itself'),
    'large.json': (' ' * 2_000_000, 'larger than'),
    'empty.yaml': ('# nothing\n', 'empty'),
    'name.txt': ('a: 1', 'Give a .json'),
}


@pytest.mark.parametrize('name', FAULTS)
def test_faults_name_file_and_line(tmp_path, name):
    text, message = FAULTS[name]
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=f'{name}.*{message}'):
        pt.io.load_config(tmp_path / name)


@pytest.mark.parametrize('encoding', ['utf-8', 'utf-16-le', 'utf-16-be'])
def test_each_byte_order_mark(encoding):
    assert pt.io.loads_config(f'\ufeff{YAML}'.encode(encoding)) == CONFIG


@pytest.mark.parametrize('encoding', ['cp1252', 'utf-16-be', 'utf-32'])
def test_an_encoding_that_yaml_lacks_is_refused(encoding):
    with pytest.raises(ValueError, match='save the file as text in UTF-8'):
        pt.io.loads_config(YAML.encode(encoding))


def test_json_in_another_encoding(tmp_path):
    assert pt.io.loads_config(JSON.encode('utf-32'), '.json') == CONFIG
    with pytest.raises(ValueError, match='save the file as UTF-8'):
        pt.io.loads_config(JSON.encode('cp1252'), '.json')
