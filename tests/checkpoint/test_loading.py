"""Weights come in from the files that users have, and go out to transformers and peft."""

import argparse
import json
import re

import pytest
import torch
from torch import nn

import padertrainer as pt
from padertrainer import cli
from tests.helpers import Net, Scored, assert_equal, every, examples, load, make, weights

safetensors = pytest.importorskip('safetensors.torch')  # `make gpu` may lack it


def prefixed(prefix, state):
    return {f'{prefix}.{key}': value for key, value in state.items()}


def sharded(state, path):
    places = {key: f'{index % 2}.safetensors' for index, key in enumerate(state)}
    for name in set(places.values()):
        safetensors.save_file({k: state[k] for k in state if places[k] == name}, path.parent / name)
    path.write_text(json.dumps({'weight_map': places}))


def saved_as(layout):
    return lambda state, path: torch.save(layout(state), path)


LAYOUTS = {
    'model.safetensors': safetensors.save_file,
    'model.safetensors.index.json': sharded,
    'pytorch_model.bin': torch.save,
    'ddp.pth': saved_as(lambda x: prefixed('module', x)),
    'compiled.pth': saved_as(lambda x: prefixed('_orig_mod', x)),
    'lightning.ckpt': saved_as(
        lambda x: {'epoch': 1, 'state_dict': {**prefixed('net', x), 'loss.scale': torch.ones(1)}}
    ),
    'timm.pth.tar': saved_as(lambda x: {'args': argparse.Namespace(lr=1), 'state_dict': x}),
    'fairseq.pt': saved_as(lambda x: {'model': x, 'cfg': {'model': {'size': 3}}}),
}


class Wrapper(pt.Model):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, example):
        return self.inner(example)


@pytest.mark.parametrize('name', LAYOUTS)
def test_each_layout_loads_everywhere(tmp_path, name):
    source = make(tmp_path / 'source', seed=1)
    state, expected = weights(source), source.predict(examples(1))
    LAYOUTS[name](state, tmp_path / name)
    for path in [tmp_path / name, *[tmp_path] * ('model.' in name)]:
        assert_equal(Net().load_checkpoint(path).state_dict(), state)
        for build in (Net, lambda: Wrapper(Net())):
            trainer = make(tmp_path / 'other', build)
            own = weights(trainer)
            assert_equal(trainer.predict(examples(1), checkpoint=path), expected)
            assert_equal(weights(trainer), own)


@pytest.mark.parametrize('name', LAYOUTS)
@pytest.mark.parametrize('size', [0, 40])
def test_a_cut_file_is_named(tmp_path, capsys, name, size):
    trainer, path = make(tmp_path, stop=1), tmp_path / name
    LAYOUTS[name](weights(trainer), path)
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises((RuntimeError, ValueError), match=re.escape(str(path))):
        trainer.evaluate(examples(1), checkpoint=path)
    (tmp_path / 'checkpoints').mkdir()
    assert cli.main(['export', str(tmp_path), '-o', f'{path}.pt', '--checkpoint', str(path)]) == 1
    assert str(path) in capsys.readouterr().err


@pytest.mark.parametrize('strict', [True, False])
def test_a_mismatch_says_what_to_give(tmp_path, strict):
    def deep():
        return nn.Sequential(*[nn.Linear(2, 2) for _ in range(50)])

    path, state = tmp_path / 'a.pth', Wrapper(deep()).state_dict()
    for content, where, advice in [
        (prefixed('module', state), '', "in_checkpoint_path='module'"),
        (deep().state_dict(), '', r"get_submodule\('inner'\)"),
        ({'state_dict': state, 'ema': state}, 'model', "='state_dict'.*or .*='ema'"),
        ({'state_dict': state}, 'weights', "in_checkpoint_path='state_dict'"),
        ({'other': torch.ones(1)}, 'model', 'The file has other, and the module has inner.0'),
    ]:
        torch.save(content, path)
        with pytest.raises((RuntimeError, ValueError), match=advice) as error:
            Wrapper(deep()).load_checkpoint(path, where, strict=strict)
        assert len(str(error.value)) < 600


def test_a_backbone_needs_strict_off_and_leaves_the_head(tmp_path, capsys):
    model, state = Wrapper(Net()), Net().state_dict()
    model.head = nn.Linear(1, 1)
    torch.save(state, tmp_path / 'a.pth')
    with pytest.raises(RuntimeError, match='Missing in the file: head.weight, head.bias.*strict'):
        model.load_checkpoint(tmp_path / 'a.pth')
    model.inner = Net()
    model.load_checkpoint(tmp_path / 'a.pth', strict=False)
    assert_equal(model.inner.state_dict(), state)
    assert 'head.weight (not in the checkpoint)' in capsys.readouterr().out


@pytest.mark.parametrize('strict', [True, False])
def test_tied_weights_and_old_names_load(tmp_path, capsys, strict):
    model = Wrapper(nn.utils.parametrizations.weight_norm(nn.Linear(2, 2, bias=False)))
    model.embedding, model.head = nn.Embedding(5, 3), nn.Linear(3, 5, bias=False)
    model.head.weight = model.embedding.weight
    state = {'inner.weight_g': torch.ones(2, 1), 'inner.weight_v': 3 * torch.eye(2)}
    torch.save({**state, 'head.weight': torch.ones(5, 3)}, tmp_path / 'a.pth')
    model.load_checkpoint(tmp_path / 'a.pth', strict=strict)
    assert_equal((model.inner.weight, model.embedding.weight), (torch.eye(2), torch.ones(5, 3)))
    assert capsys.readouterr().out == ''


def test_only_a_trusted_file_may_hold_any_object(tmp_path):
    state = Net().state_dict()
    torch.save({'state_dict': state, 'hyper_parameters': nn.ReLU()}, tmp_path / 'a.ckpt')
    with pytest.raises(ValueError, match='weights_only=False'):
        Net().load_checkpoint(tmp_path / 'a.ckpt', weights_only=True)
    assert_equal(Net().load_checkpoint(tmp_path / 'a.ckpt', weights_only=False).state_dict(), state)


@pytest.mark.parametrize('path', ['best', 'ckpt_2.pth', 'runs/a'])
def test_a_trainer_refuses_a_path_for_a_device(tmp_path, path):
    with pytest.raises(TypeError, match='map_location=.*model.load_checkpoint'):
        make(tmp_path).load_checkpoint(path)


def assert_takes(folder, which, iterations):
    states = [load(folder, iteration)['model'] for iteration in iterations]
    expected, other = make(folder, lambda: Net(norm=False)), make(folder, lambda: Net(norm=False))
    expected.model.load_state_dict({k: sum(x[k] for x in states) / len(states) for k in states[0]})
    torch.testing.assert_close(
        other.predict(examples(1), checkpoint=which), expected.predict(examples(1))
    )


def test_choices_need_no_hook_and_leave_the_untrained_file_out(tmp_path):
    model = Scored([2, 5, 1, 4, 3])
    model.norm = nn.Identity()
    trainer = make(tmp_path, model, checkpoint_trigger=every(1))
    trainer.register_validation_hook(examples(1), 'score', max_checkpoints=None)
    trainer.train(examples(4))
    assert_takes(tmp_path, 'best', [2])
    assert_takes(tmp_path, tmp_path, [2])
    assert_takes(tmp_path, 'average', [1, 2, 3, 4])
    assert_takes(tmp_path, 'average:3', [2, 4, 3])
    with pytest.warns(UserWarning, match='finds only ckpt_2.pth'):
        assert_takes(tmp_path, 'average:9', [1, 2, 3, 4])
    with pytest.raises(ValueError, match="'average:0' is not valid"):
        assert_takes(tmp_path, 'average:0', [1])


def test_a_run_without_validation_averages_its_newest_files(tmp_path):
    make(tmp_path, Net(norm=False), checkpoint_trigger=every(1)).train(examples(4))
    assert_takes(tmp_path, 'average:2', [3, 4])
    with pytest.raises(ValueError, match="needs a run that has validated.*'average:3'"):
        assert_takes(tmp_path, 'average', [1])


@pytest.mark.parametrize('name', ['a.pth', 'a.safetensors'])
def test_the_export_of_a_slim_run_loads_on_its_base_alone(tmp_path, name):
    def build(seed):
        torch.manual_seed(seed)
        model = Net()
        model.first.requires_grad_(False)
        return model

    trainer = make(tmp_path, build(0), save_frozen=False)
    trainer.train(examples(4))
    assert cli.main(['export', str(tmp_path), '-o', str(tmp_path / name)]) == 0
    assert_equal(build(0).load_checkpoint(tmp_path / name).state_dict(), weights(trainer))
    with pytest.raises(ValueError, match='other base weights: first.weight'):
        build(1).load_checkpoint(tmp_path / name)


def test_an_unknown_module_is_refused(tmp_path, capsys):
    make(tmp_path, stop=1).train(examples(1))
    assert cli.main(['export', str(tmp_path), '-o', f'{tmp_path}/a.pt', '--module', 'frist']) == 1
    assert "Did you mean 'first'" in capsys.readouterr().err


class Classifier(pt.Model):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, ids):
        return self.net(input_ids=ids).logits

    def review(self, ids, logits):
        return {'loss': (logits - 1).square().mean()}


IDS = torch.arange(1, 11).view(2, 5)


@pytest.fixture
def base(tmp_path):
    """A function that loads a masked language model's folder as a `kind` of model."""
    transformers = pytest.importorskip('transformers')
    sizes = {'hidden_size': 8, 'intermediate_size': 8, 'num_attention_heads': 2}
    config = transformers.BertConfig(vocab_size=20, num_hidden_layers=1, **sizes)
    transformers.BertForMaskedLM(config).save_pretrained(tmp_path / 'base')
    return lambda kind, folder='base': (
        getattr(transformers, f'BertFor{kind}').from_pretrained(tmp_path / folder).train()
    )


def exported(tmp_path, model, name, **options):
    trainer = make(tmp_path / 'run', model, **options)
    trainer.train([IDS])
    output = tmp_path / 'out' / name
    assert cli.main(['export', f'{tmp_path}/run', '-o', str(output), '--module', 'net']) == 0
    return trainer.predict([IDS])[0]


def test_the_way_to_transformers_and_back(tmp_path, base):
    model = Classifier(base('MaskedLM'))
    untrained = model.eval()(IDS)
    expected = exported(tmp_path, model.train(), 'model.safetensors')
    model.net.config.save_pretrained(tmp_path / 'out')
    net = base('MaskedLM', 'out')
    assert_equal(Classifier(net).eval()(IDS), expected)
    assert_equal(model.load_checkpoint(tmp_path / 'base').eval()(IDS), untrained)


@pytest.mark.parametrize(
    ('kind', 'options', 'save_frozen', 'name'),
    [
        ('LoraConfig', {'modules_to_save': ['transform']}, True, 'default'),
        ('LoraConfig', {'use_dora': True, 'bias': 'all'}, False, 'mine'),
        ('LoraConfig', {}, False, None),
        ('LoraConfig', {}, True, 'encoder'),  # BERT has a submodule of this name
        ('IA3Config', {'feedforward_modules': []}, False, 'default'),
    ],
)
def test_the_way_to_peft_and_back(tmp_path, base, kind, options, save_frozen, name):
    peft = pytest.importorskip('peft')
    config = getattr(peft, kind)(target_modules=['query', 'value'], **options)

    def build():
        if name is None:
            return Classifier(peft.inject_adapter_in_model(config, base('MaskedLM')))
        return Classifier(peft.get_peft_model(base('MaskedLM'), config, name))

    expected = exported(tmp_path, build, 'adapter_model.safetensors', save_frozen=save_frozen)
    assert not torch.equal(build().eval()(IDS), expected)
    config.save_pretrained(tmp_path / 'out')
    net = peft.PeftModel.from_pretrained(base('MaskedLM'), tmp_path / 'out')
    assert_equal(Classifier(net).eval()(IDS), expected)
    net.save_pretrained(tmp_path / 'theirs')
    for folder in ('out', 'theirs'):
        assert_equal(build().load_checkpoint(tmp_path / folder).eval()(IDS), expected)


def test_a_slim_lora_classifier_resumes_under_any_seed(tmp_path, base):
    peft = pytest.importorskip('peft')

    def build():  # Its head and its frozen pooler are new and random.
        config = peft.LoraConfig(task_type='SEQ_CLS', r=2)
        return Classifier(peft.get_peft_model(base('SequenceClassification'), config))

    def train(name, stop, seed):
        trainer = make(tmp_path / name, build, stop=stop, seed=seed, save_frozen=False)
        trainer.train([IDS], resume='auto')
        return weights(trainer)

    whole = train('a', 4, 0)
    train('b', 2, 0)
    assert_equal(train('b', 4, 1), whole)
    assert_equal(build().load_checkpoint(tmp_path / 'b').state_dict(), whole)
    assert any('position_embeddings' in key for key in load(tmp_path / 'b')['frozen']['checksums'])


def test_an_adapter_excuses_only_its_base(tmp_path, base):
    peft = pytest.importorskip('peft')
    model = Classifier(peft.get_peft_model(base('MaskedLM'), peft.LoraConfig()))
    model.net.save_pretrained(tmp_path / 'adapter')
    torch.save(
        prefixed('net', safetensors.load_file(tmp_path / 'adapter/adapter_model.safetensors')),
        tmp_path / 'a.pth',
    )
    model.net_head = nn.Linear(1, 1)
    for name in ('adapter', 'a.pth'):
        with pytest.raises(RuntimeError, match='in the file: net_head.weight, net_head.bias[.]'):
            model.load_checkpoint(tmp_path / name)


def test_a_base_loads_into_the_layers_that_peft_has_wrapped(tmp_path, base, capsys):
    peft = pytest.importorskip('peft')
    net = base('MaskedLM')
    expected = Classifier(net).eval()(IDS)
    for parameter in net.parameters():
        nn.init.normal_(parameter)
    model = Classifier(peft.get_peft_model(net, peft.LoraConfig(modules_to_save=['transform'])))
    model.extra = nn.Linear(1, 1)
    model.load_checkpoint(tmp_path / 'base', strict=False)
    assert_equal(model.eval()(IDS), expected)
    assert 'extra.weight (not in the checkpoint)' in capsys.readouterr().out


def test_skipped_keys_are_printed_if_an_override_returns_nothing(tmp_path, capsys):
    class Overriding(Net):
        def load_state_dict(self, state, strict=True):
            super().load_state_dict(state, strict)

    torch.save(Net(norm=False).state_dict(), tmp_path / 'a.pth')
    Overriding().load_checkpoint(tmp_path / 'a.pth', strict=False)
    assert 'norm.weight (not in the checkpoint)' in capsys.readouterr().out


def test_the_prefix_model_wins_a_tie(tmp_path):
    state, other = Net().state_dict(), Net().state_dict()
    torch.save({**prefixed('ema', other), **prefixed('model', state)}, tmp_path / 'a.pth')
    assert_equal(Net().load_checkpoint(tmp_path / 'a.pth').state_dict(), state)


def test_the_averaged_weights_are_evaluated_without_their_hook(tmp_path):
    trainer = make(tmp_path)
    trainer.register_hook(pt.train.hooks.WeightAveragingHook())
    trainer.register_validation_hook(examples(1), max_checkpoints=2)
    trainer.train(examples(4))
    for which in ('best', 'latest', 'average'):
        expected = trainer.predict(examples(1), checkpoint=which)
        assert_equal(make(tmp_path).predict(examples(1), checkpoint=which), expected)


@pytest.mark.filterwarnings('ignore:Sparse .* tensor support is in beta')
@pytest.mark.parametrize('layout', [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
def test_a_checkpoint_with_a_sparse_buffer_is_not_called_damaged(tmp_path, capsys, layout):
    def model():
        net = Net()
        net.register_buffer('graph', torch.eye(3).to_sparse(layout=layout))
        return net

    trainer = make(tmp_path, model)
    trainer.train(examples(4))
    found = make(tmp_path, model).predict(examples(1), checkpoint='latest')
    assert_equal(found, trainer.predict(examples(1), checkpoint=None))
    assert not cli.main(['status', '--verify', str(tmp_path)])
    assert 'damaged' not in capsys.readouterr().out
