"""Groups, optimizers of other libraries, planned updates, slim checkpoints and their mean."""

import json
import math

import pytest
import torch
from torch import nn

import padertrainer as pt
from padertrainer import cli
from padertrainer.train import hooks
from padertrainer.train.trigger import AllTrigger, AnyTrigger, EndTrigger
from tests.helpers import (
    MODES,
    Net,
    Scored,
    Unsized,
    assert_equal,
    curves,
    every,
    examples,
    load,
    make,
    on,
    weights,
)
from tests.ranks.launch import all_succeed

safetensors = pytest.importorskip('safetensors.torch')  # `make gpu` may lack these two
schedulefree = pytest.importorskip('schedulefree')
GROUPS = [
    {'params': 'first.*', 'lr': 1e-5, 'weight_decay': 0.5},
    {'params': ['*.bias', '*norm*'], 'weight_decay': 0},
]


def settings(trainer, optimizer=None):
    names = {p: name for name, p in trainer.model.named_parameters()}
    groups = (optimizer or trainer.optimizer).optimizer.param_groups
    return {names[p]: (g['lr'], g['weight_decay']) for g in groups for p in g['params']}


@pytest.mark.parametrize('kind', ['Adam', 'AdamW', 'SGD', 'Adadelta'])
def test_later_entries_win_also_from_a_config(tmp_path, kind):
    optimizer = {'factory': getattr(pt.optimizer, kind), 'lr': 0.1, 'weight_decay': 0.25}
    config = {'model': {'factory': Net}, 'storage_dir': str(tmp_path)}
    config = pt.Trainer.get_config({**config, 'optimizer': {**optimizer, 'groups': GROUPS}})
    trainer = pt.Trainer.from_config(json.loads(json.dumps(config)))
    assert settings(trainer) == {
        'first.weight': (1e-5, 0.5),
        'first.bias': (1e-5, 0),
        **dict.fromkeys(['norm.weight', 'norm.bias', 'last.bias'], (0.1, 0)),
        'last.weight': (0.1, 0.25),
    }
    trainer.train(examples(2))


@pytest.mark.parametrize(
    ('groups', 'message'),
    [
        ([{'params': 'frist.w*'}], r"'frist.w\*' matches no parameter.*\['first.weight"),
        ([{'params': '*', 'weightdecay': 0}], "'weightdecay'.*Did you mean 'weight_decay'"),
        ([{'params': '*', 'lr': '1e-5'}], 'is a string'),
        ([{'lr': 1}], 'must be a pattern'),
        ({'params': '*'}, 'Give a list of dicts'),
    ],
)
def test_bad_groups(tmp_path, groups, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make(tmp_path, optimizer=pt.optimizer.Adam(groups=groups))


def test_a_childs_optimizer_takes_either_name(tmp_path):
    first = pt.optimizer.SGD(groups=[{'params': 'bias', 'lr': 1}, {'params': 'first.w*', 'lr': 2}])
    trainer = make(tmp_path, optimizer={'first': first, 'norm': None, 'last': None})
    assert settings(trainer, first) == {'first.bias': (1, 0), 'first.weight': (2, 0)}


def test_given_parameters_are_kept_under_any_name(tmp_path):
    model, vectors = Net(), pt.optimizer.AdamW(lr=0.5, groups=[{'params': 'norm.*', 'lr': 0.0}])
    vectors.set_parameters([p for p in model.parameters() if p.ndim == 1])
    matrices = torch.optim.SGD([p for p in model.parameters() if p.ndim == 2], lr=1)
    with pytest.raises(ValueError, match="child 'first', so nothing would train first.weight"):
        make(tmp_path, model, {'vectors': vectors})
    with pytest.raises(ValueError, match="Did you mean 'first'"):
        make(tmp_path, model, {'frist': pt.optimizer.Adam()})
    trainer = make(tmp_path, model, {'vectors': vectors, 'm': pt.optimizer.wrap(matrices, 0.01)}, 1)
    assert len(settings(trainer, vectors)) == 4 and settings(trainer, vectors)['norm.bias'][0] == 0
    before = weights(trainer)
    trainer.train(examples(1))
    steps = [weights(trainer)[key] - before[key] for key in ('first.weight', 'last.weight')]
    assert math.hypot(*map(torch.norm, steps)) == pytest.approx(0.01, rel=1e-3)


def test_an_optimizer_of_another_model_or_trainer_is_bound_anew(tmp_path):
    optimizer, model = pt.optimizer.Adam(), Net()
    optimizer.set_parameters(Net().parameters())
    make(tmp_path / 'a', model, optimizer).train(examples(2))
    assert set(optimizer.optimizer.state) == set(model.parameters())
    assert not make(tmp_path / 'b', model, optimizer).optimizer.optimizer.state


def test_a_run_whose_groups_were_discarded_goes_on_as_it_was(tmp_path, capsys):
    whole = make(tmp_path / 'a', stop=7)
    whole.train(examples(9))
    make(tmp_path / 'b', stop=3).train(examples(9))
    for stop in (5, 7):
        model, optimizer = Net(), pt.optimizer.Adam(lr=0.01)
        optimizer.set_parameters(
            [{'params': child.parameters()} for child in (model.last, model.first)]
        )
        resumed = make(tmp_path / 'b', model, optimizer, stop)
        resumed.train(examples(9), resume=True)
    assert_equal(weights(resumed), weights(whole))
    assert 'all parameters in one group' in capsys.readouterr().out


def schedule_free(folder, stop, period=100, seed=0, **options):
    pt.seed_everything(seed)
    model = Net(norm=False)
    optimizer = pt.optimizer.wrap(schedulefree.AdamWScheduleFree(model.parameters(), lr=0.1), 1)
    trainer = make(folder, model, optimizer, stop, seed, **options)
    trainer.register_validation_hook(pt.data.shard(examples(2)), trigger=every(period))
    trainer.train(pt.data.shard(examples(30)), resume='auto')
    return trainer


@pytest.mark.any_device
def test_a_schedule_free_optimizer(tmp_path):
    whole = schedule_free(tmp_path / 'a', 9)
    schedule_free(tmp_path / 'b', 4, period=3).save_checkpoint()
    resumed = schedule_free(tmp_path / 'b', 9, period=3, seed=1)
    assert_equal(weights(resumed), weights(whole))
    assert_equal(load(tmp_path / 'a')['model'], weights(whole))
    assert not load(tmp_path / 'a')['optimizer']['param_groups'][0]['train_mode']
    score = curves(tmp_path / 'a')['validation/loss'][-1][1]
    assert whole.evaluate(examples(2))['loss'] == pytest.approx(score)
    whole.test_run(examples(4), examples(2))
    assert_equal(weights(resumed), weights(whole))


def test_it_equals_the_hand_written_loop(tmp_path):
    pt.seed_everything(0)
    model = Net(norm=False)
    optimizer = schedulefree.AdamWScheduleFree(model.parameters(), lr=0.1)
    pt.seed_everything(0)
    optimizer.train()
    for example in pt.data.example_to_device(examples(9)):
        model.review(example, model(example))['loss'].backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    optimizer.eval()
    torch.testing.assert_close(weights(schedule_free(tmp_path, 9, period=2)), model.state_dict())


class Module(pt.DataModule):
    def setup(self, trainer, stage):
        self.examples = examples(5)

    def train_dataset(self):
        return self.examples


@pytest.mark.parametrize(
    ('stop', 'data'),
    [
        ((3, 'epoch'), examples(5)),
        ((2, 'epoch'), Module()),
        (every(7), Unsized(examples(5))),
        (AnyTrigger((2, 'epoch'), every(5), (9, 'hour')), examples(5)),
        (AllTrigger(EndTrigger(2, 'epoch'), EndTrigger(5, 'iteration')), examples(5)),
    ],
)
def test_planned_updates_are_the_ones_made(tmp_path, stop, data):
    trainer = make(tmp_path, stop=stop, virtual_minibatch_size=2)
    planned = trainer.planned_updates(data)
    trainer.train(data)
    assert planned == trainer.iteration


@pytest.mark.parametrize(
    ('stop', 'reason'), [((1, 'epoch'), 'a Unsized, is empty or has no'), ((1, 'hour'), 'no limit')]
)
def test_where_they_are_unknown(tmp_path, stop, reason):
    with pytest.raises(ValueError, match=reason):
        make(tmp_path, stop=stop).planned_updates(Unsized([1]))


class Pretrained(Scored):
    """`first` and `norm` are the same for any seed, and frozen."""

    def __init__(self, base=0):
        super().__init__([5, 1, 2, 3, 4, 6, 7, 8, 9] * 9)
        self.first.weight.data = torch.rand(6, 3, generator=torch.Generator().manual_seed(base))
        self.first.bias.data.zero_()
        self.first.requires_grad_(False), self.norm.requires_grad_(False)


def unfreeze(trainer, example):
    if trainer.iteration == 3:
        trainer.model.first.weight.requires_grad_(True)


def slim(folder, stop, seed=0, model=Pretrained, save_frozen=False, extra=(), **options):
    trainer = make(folder, model, stop=stop, seed=seed, save_frozen=save_frozen, **options)
    trainer.register_validation_hook(
        pt.data.shard(examples(2)),
        'score',
        max_checkpoints=3,
        trigger=every(2),
        validate_at_end=False,
    )
    trainer.register_hook([on(on_train_batch_start=unfreeze), *extra])
    return trainer


def trained(*arguments, **options):
    trainer = slim(*arguments, **options)
    trainer.train(pt.data.shard(examples(30)), resume='auto')
    return trainer


@pytest.mark.any_device
@pytest.mark.parametrize('averages', [False, True])
def test_slim_files_serve_as_whole_ones(tmp_path, averages):
    def run(name, stops, save_frozen):
        for seed, stop in enumerate(stops):
            asked = []

            def go_back(trainer, summary):
                if trainer.iteration == 7 and not asked:
                    asked.append(trainer.roll_back('ckpt_2.pth'))

            extra = [on(post_optimize=go_back), *[hooks.WeightAveragingHook(0.5)] * averages]
            trainer = trained(
                tmp_path / name, stop, seed, save_frozen=save_frozen, extra=extra, keep_last=9
            )
        files = ['best', 'average', tmp_path / name / 'checkpoints/ckpt_0.pth']
        return weights(trainer), [trainer.predict(examples(1), checkpoint=x) for x in files]

    assert_equal(run('slim', [5, 9], False), run('whole', [5, 9], True))
    early, late = load(tmp_path / 'slim', 2), load(tmp_path / 'slim')
    assert set(early['frozen']['checksums']) == {
        'first.weight',
        'first.bias',
        'norm.weight',
        'norm.bias',
    }
    assert (
        early['frozen']['checksums']
        .keys()
        .isdisjoint({*early['model'], *early.get('averaged_model', ())})
    )
    assert 'first.weight' in late['model'] and list(late['frozen']['bases']) == ['first.weight']


def test_other_base_weights_are_named(tmp_path):
    own = weights(trained(tmp_path, 2))
    path, other = (
        tmp_path / 'checkpoints/ckpt_2.pth',
        slim(tmp_path, 4, model=lambda: Pretrained(1)),
    )
    for attempt in (
        lambda: other.train(examples(2), resume=True),
        lambda: other.test(examples(2), checkpoint='best'),
        lambda: other.model.load_checkpoint(path),
    ):
        with pytest.raises(ValueError, match='other base weights: first.weight differ'):
            attempt()
    assert_equal(Pretrained().load_checkpoint(path).state_dict(), own)
    assert_equal(other.model.load_checkpoint(path, ignore='first').last.bias.data, own['last.bias'])


def test_a_frozen_parameter_that_changes_is_saved(tmp_path):
    def drift(trainer, summary):
        trainer.model.norm.bias.data += 1

    with pytest.warns(UserWarning, match='norm.bias changed although it is frozen'):
        trained(tmp_path, 2, extra=[on(post_optimize=drift)])
    assert_equal(load(tmp_path)['model']['norm.bias'], torch.full([6], 2.0))


@pytest.mark.parametrize('mode', MODES)
def test_all_of_it_on_two_ranks(tmp_path, mode):
    def train(rank):
        trainer = make(tmp_path / 'planned', stop=(2, 'epoch'), virtual_minibatch_size=2)
        assert trainer.planned_updates(pt.data.shard(examples(9))) == 4
        results = []
        for name, stops in (('a', [3]), ('b', [2, 3])):
            for seed, stop in enumerate(stops):
                trainer = trained(tmp_path / name, stop, seed, parallel=mode)
                free = schedule_free(tmp_path / f'free_{name}', stop, 2, seed, parallel=mode)
            results.append((weights(trainer), weights(free)))
        assert_equal(*results)
        assert trainer.test(pt.data.shard(examples(2)), checkpoint='average')['loss'] > 0

    all_succeed(2, train)
    assert 'first.weight' not in load(tmp_path / 'b')['model']


def export(folder, name, *options):
    assert cli.main(['export', str(folder), '-o', str(folder / name), *options]) == 0
    return (torch.load if name.endswith('.pth') else safetensors.load_file)(folder / name)


@pytest.mark.parametrize('name', ['model.safetensors', 'model.pth'])
def test_export_gives_the_weights_that_earned_the_score(tmp_path, name):
    def tied():
        model = Pretrained()
        model.again = model.last
        return model

    trainer = trained(
        tmp_path, 8, model=tied, save_frozen=True, extra=[hooks.WeightAveragingHook(0.5)]
    )
    files = [load(tmp_path, iteration)['averaged_model'] for iteration in (2, 4, 6, 8)]
    assert_equal(export(tmp_path, name), files[0])
    assert_equal(export(tmp_path, name, '--checkpoint', 'latest'), files[3])
    assert_equal(export(tmp_path, name, '--checkpoint', 'ckpt_4.pth'), files[1])
    average, model = export(tmp_path, name, '--checkpoint', 'average'), tied().eval()
    torch.testing.assert_close(
        average['again.weight'], sum(x['last.weight'] for x in files[:3]) / 3
    )
    model.load_state_dict(average)
    example = pt.data.example_to_device(examples(1)[0])
    assert_equal(trainer.predict([example], checkpoint='average')[0], model(example))


def test_export_of_slim_files_says_so(tmp_path, capsys):
    trainer = trained(tmp_path, 6)
    average, model = export(tmp_path, 'a.pth', '--checkpoint', 'average'), Pretrained().eval()
    assert 'so 3 frozen parameters are not in the file' in capsys.readouterr().out
    assert len(model.load_state_dict(average, strict=False).missing_keys) == 3
    example = pt.data.example_to_device(examples(1)[0])
    assert_equal(trainer.predict([example], checkpoint='average')[0], model(example))


@pytest.mark.parametrize('norm', [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_the_mean_keeps_a_spectral_norm(tmp_path, norm):
    def build():
        model = Scored([9, 1, 2, 3])
        model.first = nn.Sequential(model.first, norm(nn.Linear(6, 6)))
        return model

    trainer = make(tmp_path, build, pt.optimizer.Adam(lr=0.5), 6)
    trainer.register_validation_hook(examples(1), 'score', max_checkpoints=3, trigger=every(2))
    trainer.train(examples(9))
    model = build().eval()
    model.load_state_dict(export(tmp_path, 'a.pth', '--checkpoint', 'average'))
    model.first(torch.zeros(3))
    assert torch.linalg.matrix_norm(model.first[1].weight, 2).item() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        (['-o', 'a.onnx'], 'no known format'),
        (['-o', 'checkpoints/ckpt_4.pth'], 'could replace a checkpoint'),
        (['-o', 'a.pth', '--checkpoint', 'best'], 'needs a run that has validated'),
        (['-o', 'a.pth', '--checkpoint', 'bets'], 'is no file'),
    ],
)
def test_a_wrong_export(tmp_path, capsys, monkeypatch, options, message):
    make(tmp_path).train(examples(4))
    monkeypatch.chdir(tmp_path)
    assert cli.main(['export', '.', *options]) == 1 and message in capsys.readouterr().err


def test_edited_groups_never_get_each_others_state(tmp_path):
    def train(name, stop, order):
        pt.seed_everything(0)
        model, optimizer = Net(), pt.optimizer.Adam(groups=[{'params': name, 'lr': 0.1}])
        optimizer.set_parameters(list(model.parameters())[::order])
        trainer = make(tmp_path / str(stop == 9), model, optimizer, min(stop, 6))
        trainer.train(examples(9), resume='auto')
        return weights(trainer)

    train('first.*', 3, 1)
    with pytest.raises(ValueError, match='group 0 now holds first.bias'):
        train('last.*', 6, 1)
    assert_equal(train('first.*', 6, -1), train('first.*', 9, 1))


def test_a_script_may_switch_the_optimizers_mode_itself(tmp_path):
    class Switches(Net):
        def train(self, mode=True):
            optimizer.train() if mode else optimizer.eval()
            return super().train(mode)

    pt.seed_everything(0)
    model = Switches(norm=False)
    optimizer = schedulefree.AdamWScheduleFree(model.parameters(), lr=0.1)
    trainer = make(tmp_path / 'a', model, pt.optimizer.wrap(optimizer, 1), 9)
    trainer.register_validation_hook(examples(2), trigger=every(2))
    trainer.train(examples(30))
    torch.testing.assert_close(weights(trainer), weights(schedule_free(tmp_path / 'b', 9)))


def test_a_small_change_of_a_frozen_bf16_parameter_is_noticed(tmp_path):
    def build():
        model = Pretrained()
        model.table = nn.Parameter(torch.ones(4001, dtype=torch.bfloat16)[1:], requires_grad=False)
        return model

    nudge = on(post_optimize=lambda t, _: t.model.table.data[0].add_(0.01))
    with pytest.warns(UserWarning, match='table changed although'):
        trained(tmp_path, 2, model=build, extra=[nudge])


def test_slim_files_outlive_a_stage_with_whole_ones(tmp_path):
    expected = trained(tmp_path, 2).predict(examples(1))
    for stop in (3, 5, 6):
        trainer = trained(tmp_path, stop, save_frozen=True, keep_last=9)
    assert_equal(
        trainer.predict(examples(1), checkpoint=tmp_path / 'checkpoints/ckpt_2.pth'), expected
    )
