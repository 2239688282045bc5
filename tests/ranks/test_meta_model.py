"""Models that are built on the meta device, in one process and under FSDP."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor

import padertrainer as pt
from padertrainer.checkpoint import files, parts
from padertrainer.train.distributed import initial_values, meta_model, sharding
from tests.helpers import Net, assert_equal, every, examples, make, on, weights
from tests.ranks.launch import all_succeed, on_ranks

needs_fsdp = pytest.mark.skipif(torch.__version__ < '2.13', reason='FSDP needs torch 2.13')


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(sharding, 'SMALLEST_BLOCK', 20)
    monkeypatch.setattr(initial_values, 'SMALLEST_SPLIT', 20)


def on_meta(build):
    with torch.device('meta'):
        return build()


def whole(trainer):
    state = trainer.model.state_dict()
    return {k: x.full_tensor() if isinstance(x, DTensor) else x for k, x in state.items()}


class Deep(Net):
    def __init__(self):
        super().__init__(dropout=0, norm=False, width=7)
        self.dropout = nn.Sequential(nn.Linear(7, 7), nn.LayerNorm(7), nn.Linear(7, 7))


class WithOwnValues(Deep):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.empty(()))

    def init_weights(self):
        for parameter in self.parameters():
            nn.init.normal_(parameter)
        nn.init.orthogonal_(self.dropout[0].weight)
        self.dropout[2].weight.copy_(self.dropout[0].weight.T @ self.dropout[2].weight / 4)

    def forward(self, example):
        return self.scale * super().forward(example)


@torch.no_grad()
def from_the_cpu():
    model = WithOwnValues()
    torch.manual_seed(0)
    model.init_weights()
    return model


class Forgetful(Deep):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.ones(5, 5))
        self.register_buffer('steps', torch.arange(3), persistent=False)


def first_weights(folder, build, **options):
    trainer = make(folder, on_meta(build), pt.optimizer.SGD(lr=0.0), stop=1, **options)
    trainer.train(pt.data.shard(examples(4)))
    return whole(trainer)


def test_the_values_are_those_of_a_model_from_the_cpu(tmp_path):
    expected = weights(make(tmp_path, Net))
    trainer = make(tmp_path, on_meta(Net))
    assert_equal(dict(trainer.state_dict()['model']), expected)
    trainer.train(examples(4))
    assert not torch.equal(trainer.model.first.weight, expected['first.weight'])


def test_models_in_a_row_and_the_next_draw_are_those_from_the_cpu(tmp_path):
    def draws(device):
        pt.seed_everything(0)
        with torch.device(device):
            models = [Net(), Net()]
        trainers = [pt.Trainer(model, tmp_path, pt.optimizer.Adam()) for model in models]
        return [dict(trainer.state_dict()['model']) for trainer in trainers], torch.rand(3)

    assert_equal(draws('meta'), draws('cpu'))


def test_a_test_run_changes_no_result(tmp_path):
    def train(name, tests):
        trainer = make(tmp_path / name, on_meta(Net))
        if tests:
            trainer.test_run(examples(4), examples(2, 4))
        trainer.train(examples(4))
        return weights(trainer)

    assert_equal(train('tested', True), train('plain', False))


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(6, 9)

    def init_weights(self):
        self.out.reset_parameters()


class Tied(Net):
    def __init__(self, tie):
        super().__init__()
        self.table, self.linear, self.head = nn.Embedding(9, 6), nn.Linear(6, 9), Head()
        tie(self)


TIES = {
    'to the earlier': lambda model: setattr(model.linear, 'weight', model.table.weight),
    'to the later': lambda model: setattr(model.table, 'weight', model.linear.weight),
    'within init_weights': lambda model: setattr(model.head.out, 'weight', model.table.weight),
}


@pytest.mark.parametrize('tie', TIES.values(), ids=TIES)
def test_a_tied_weight_has_the_values_of_the_module_that_created_it(tmp_path, tie):
    expected = weights(make(tmp_path, lambda: Tied(tie)))
    model = on_meta(lambda: Tied(tie))
    for built in (copy.deepcopy(model), model):
        assert_equal(dict(make(tmp_path, built).state_dict()['model']), expected)
        assert len(list(built.parameters())) == len(list(Tied(tie).parameters()))


@needs_fsdp
def test_ranks_get_tied_weights_and_their_generators_stay_alike_or_different(tmp_path):
    def start(seed, **options):
        model = on_meta(lambda: Tied(TIES['to the earlier']))
        trainer = make(tmp_path, model, seed=seed, **options)
        meta_model.materialize(trainer)
        return whole(trainer), torch.rand(3)

    first, second = all_succeed(2, lambda rank: [start(x, parallel='fsdp') for x in (0, rank)])
    values, draw = start(0)
    own_draw = torch.rand(3, generator=torch.Generator().manual_seed(1))
    assert_equal([first, second], [[(values, draw)] * 2, [(values, draw), (values, own_draw)]])


def test_init_weights_gives_the_values(tmp_path):
    assert_equal(first_weights(tmp_path, WithOwnValues), dict(from_the_cpu().state_dict()))


def test_test_run_and_a_resume_in_one_process(tmp_path):
    make(tmp_path / 'a', on_meta(Net)).test_run(examples(4), examples(2, 4))
    for folder, stop in (('a', 4), ('b', 2), ('b', 4)):
        trainer = make(tmp_path / folder, on_meta(Net), stop=stop)
        trainer.train(examples(3), resume='auto')
    assert_equal(weights(trainer), files.load(tmp_path / 'a/checkpoints/ckpt_4.pth')['model'])


def test_a_tensor_without_values_is_named(tmp_path):
    trainer = make(tmp_path, on_meta(Forgetful))
    for _ in range(2):
        with pytest.raises(ValueError, match='nothing gives values to table, steps\\.'):
            trainer.train(examples(4))


def test_a_replaced_parameter_is_refused(tmp_path):
    model = on_meta(Deep)
    model.init_weights = lambda: setattr(model.last, 'bias', nn.Parameter(torch.ones(1)))
    with pytest.raises(ValueError, match='replaced its parameter last.bias'):
        make(tmp_path, model).train(examples(4))


def test_init_weights_may_load_a_file(tmp_path):
    torch.save(saved := Net().state_dict(), tmp_path / 'a.pth')
    model = on_meta(Net)
    model.init_weights = lambda: model.load_checkpoint(tmp_path / 'a.pth')
    assert_equal(dict(make(tmp_path, model).state_dict()['model']), dict(saved))


def test_loading_into_the_meta_device_is_refused(tmp_path):
    torch.save(Net().state_dict(), tmp_path / 'a.pth')
    with pytest.raises(ValueError, match='has no memory to load into'):
        on_meta(Net).load_checkpoint(tmp_path / 'a.pth')


@needs_fsdp
def test_three_ranks_get_the_values_of_one_process(tmp_path):
    def both(name, **options):
        builds = (Deep, WithOwnValues)
        return [first_weights(tmp_path / name / x.__name__, x, **options) for x in builds]

    ours = all_succeed(3, lambda rank: both('three', parallel='fsdp', seed=rank))
    assert_equal(ours, [both('one')] * 3)


@needs_fsdp
def test_all_ranks_name_a_tensor_without_values(tmp_path):
    errors = on_ranks(2, lambda rank: first_weights(tmp_path, Forgetful, parallel='fsdp'))
    assert all('nothing gives values to table, steps.' in str(error) for error in errors), errors


@needs_fsdp
def test_nothing_is_whole_from_the_start_to_the_last_test(tmp_path, monkeypatch):
    def run(folder, model, stop):
        def go_back(trainer, summary):
            if trainer.iteration == 4 and not asked:
                asked.append(trainer.roll_back('ckpt_2.pth', 0.5))

        options = {'sharded_checkpoints': True, 'checkpoint_trigger': every(2), 'keep_last': 9}
        trainer, asked = make(folder, model, stop=stop, parallel='fsdp', **options), []
        trainer.register_validation_hook(pt.data.Loader(examples(3)), max_checkpoints=2)
        trainer.register_hook(on(post_optimize=go_back))
        trainer.train(pt.data.Loader(examples(20)), resume='auto')
        data = pt.data.shard(examples(3))
        return trainer, [trainer.test(data, checkpoint=x) for x in (None, 'best', 'average')]

    def both(rank):
        def own_rows(reader, key, span):
            assert span.stop - span.start <= (reader.shape(key)[0] + 1) // 2
            return rows(reader, key, span)

        usual, expected = run(tmp_path / 'cpu', from_the_cpu(), 6)
        rows = parts._Reader.rows
        with monkeypatch.context() as patch:
            patch.setattr(DTensor, 'full_tensor', None)
            patch.setattr(parts._Reader, 'rows', own_rows)
            for stop in (2, 6):
                trainer, scores = run(tmp_path / 'meta', on_meta(WithOwnValues), stop)
        assert all(isinstance(p, DTensor) for p in trainer.model.parameters() if p.ndim)
        assert_equal((whole(trainer), scores), (weights(usual), expected))
        with pytest.raises(ValueError, match='needs a whole model'):
            list(trainer.validate(examples(2)))

    all_succeed(2, both)


@needs_fsdp
def test_second_stages_and_a_branch_stay_sharded(tmp_path, monkeypatch):
    def runs(folder, build):
        def new(name, stop):
            return make(
                folder / name, build(), stop=stop, parallel='fsdp', sharded_checkpoints=True
            )

        data, first = pt.data.Loader(examples(20)), folder / 'first'
        new('first', 2).train(data)
        trainers = [new('weights', 2), new('moments', 2), new('pretrained', 2)]
        trainers[0].init_from(first)
        trainers[1].init_from(first, optimizer=True)
        trainers[2].init_from(tmp_path / 'pretrained.pth')
        for trainer in trainers:
            trainer.train(data)
        (branch := new('branch', 4)).train(data, branch_from=first)
        return [*trainers, branch]

    def both(rank):
        def own_rows(reader, key, span):
            assert span.stop - span.start <= (reader.shape(key)[0] + 1) // 2
            return rows(reader, key, span)

        expected = list(map(weights, runs(tmp_path / 'cpu', from_the_cpu)))
        rows = parts._Reader.rows
        with monkeypatch.context() as patch:
            patch.setattr(parts._Reader, 'rows', own_rows)
            trainers = runs(tmp_path / 'meta', lambda: on_meta(WithOwnValues))
        assert_equal(list(map(whole, trainers)), expected)

    torch.save(
        {k: x / 2 for k, x in from_the_cpu().state_dict().items()}, tmp_path / 'pretrained.pth'
    )
    all_succeed(2, both)


@needs_fsdp
def test_a_model_of_transformers_trains_and_generates(tmp_path):
    transformers = pytest.importorskip('transformers')
    sizes = {'hidden_size': 8, 'intermediate_size': 8, 'num_attention_heads': 2, 'vocab_size': 16}
    config = transformers.LlamaConfig(num_hidden_layers=2, tie_word_embeddings=True, **sizes)

    class Language(pt.Model):
        def __init__(self):
            super().__init__()
            self.llama = transformers.LlamaForCausalLM(config)

        def forward(self, tokens):
            return self.llama(input_ids=tokens, labels=tokens).loss

        def review(self, tokens, loss):
            if self.training:
                return {'loss': loss}
            count = 1 + int(tokens[0, 0]) % 3  # differs between the ranks
            text = self.llama.generate(tokens, min_new_tokens=count, max_new_tokens=count)
            return {'loss': loss, 'scalars': {'text': text.sum().item()}}

    def train(folder, ranks):
        data = list(torch.arange(3, 7)[:, None, None] * torch.arange(1, 4) % 16)
        options = {'accumulation': 'mean', 'virtual_minibatch_size': 2 // ranks, 'stop': 2}
        optimizer = pt.optimizer.SGD(lr=0.1)
        trainer = make(folder, on_meta(Language), optimizer, parallel='fsdp', **options)
        trainer.register_validation_hook(pt.data.shard(data[:3]))
        trainer.train(pt.data.shard(data))
        llama = trainer.model.llama
        assert llama.lm_head.weight is llama.model.embed_tokens.weight
        assert_equal(dict(trainer.model.named_buffers()), dict(Language().named_buffers()))
        return whole(trainer), trainer.test(pt.data.shard(data[:3]))

    expected = train(tmp_path / 'one', 1)
    ours = all_succeed(2, lambda rank: train(tmp_path / 'two', 2))[0]
    torch.testing.assert_close(ours, expected, rtol=1e-5, atol=1e-6)
