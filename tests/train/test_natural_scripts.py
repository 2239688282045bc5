"""What is trained is what the script describes. An ambiguous script is refused at once."""

import importlib
import sys

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as schedulers
from torch.utils.data import Subset, random_split

import padertrainer as pt
from padertrainer import _secrets
from padertrainer.train import hooks
from tests.helpers import Net, assert_equal, every, examples, load, make, on, weights
from tests.ranks.launch import all_succeed, on_ranks


class Tuned(Net):
    def __init__(self):
        super().__init__(width=1)
        self.first, self.teacher = Net().eval(), Net().eval().requires_grad_(False)
        self.first.norm.requires_grad_(False)
        self.norm.eval()

    def forward(self, example):
        return self.last(self.norm(self.first(example))) + self.teacher(example)


def modes_by_update(folder, model, **events):
    trainer, seen = make(folder, model, stop=2), []
    note = on(
        post_step=lambda t, *_: seen.append(
            {k for k, x in t.model.named_modules() if not x.training}
        )
    )
    trainer.register_hook([note, on(**events)])
    trainer.train(examples(2))
    return [{name for name in names if name.endswith(('norm', 'dropout'))} for names in seen]


def test_a_pretrained_part_trains_while_it_is_trainable(tmp_path):
    def unfreeze(trainer, _):
        trainer.model.teacher.requires_grad_(True)

    always = {'norm', 'first.norm'}
    seen = modes_by_update(tmp_path, Tuned, post_optimize=unfreeze)
    assert seen == [always | {'teacher.norm', 'teacher.dropout'}, always]


def test_an_override_of_train_keeps_a_part_in_eval_mode(tmp_path):
    class Keeps(Tuned):
        def train(self, mode=True):
            super().train(mode).first.eval()
            return self

    assert 'first.dropout' in modes_by_update(tmp_path, Keeps)[0]


def warm_up(optimizer):
    import transformers

    return transformers.get_linear_schedule_with_warmup(optimizer, 5, 90)


IN_UPDATES = [
    lambda x: schedulers.OneCycleLR(x, 0.1, total_steps=30),
    lambda x: schedulers.CosineAnnealingLR(x, 60),
    lambda x: schedulers.LinearLR(x, 0.01, total_iters=1000),
    lambda x: schedulers.LambdaLR(x, lambda step: min(step / 5, 1)),
    lambda x: schedulers.LambdaLR(x, lambda step: min((step + 1) / 4000, 1)),
    lambda x: schedulers.SequentialLR(
        x, [schedulers.LinearLR(x), schedulers.CosineAnnealingLR(x, 45)], [15]
    ),
    warm_up,
]
IN_EPOCHS = [
    lambda x: schedulers.OneCycleLR(x, 0.1, total_steps=4),
    lambda x: schedulers.CosineAnnealingLR(x, 200),
    lambda x: schedulers.StepLR(x, 30),
    lambda x: schedulers.LambdaLR(x, lambda epoch: min((epoch + 1) / 5, 1)),
]


def scheduled(folder, build, *trigger):
    trainer = make(folder, stop=(3, 'epoch'))
    trainer.register_hook(hooks.LRSchedulerHook(build(trainer.optimizer.optimizer), *trigger))
    return trainer


@pytest.mark.parametrize('build', IN_UPDATES)
def test_a_schedule_in_updates_needs_its_trigger(tmp_path, build):
    trainer, both_ways = scheduled(tmp_path, build), r"'iteration'\).*\(1, 'epoch'\)"
    with pytest.raises(AssertionError, match=both_ways):
        trainer.test_run(examples(20), examples(2))
    with pytest.raises(ValueError, match=both_ways):
        trainer.train(examples(20))
    assert trainer.iteration == 0
    scheduled(tmp_path, build, (1, 'epoch')).train(examples(2))


@pytest.mark.parametrize('build', IN_EPOCHS)
def test_a_schedule_in_epochs_needs_none(tmp_path, build):
    (trainer := scheduled(tmp_path, build)).train(examples(20))
    assert trainer.hooks[-1].lr_scheduler.last_epoch == 3


def test_a_scheduler_on_a_twin_optimizer_is_refused_unless_a_hook_owns_that(tmp_path):
    trainer = make(tmp_path)
    twin = torch.optim.SGD(trainer.model.parameters(), 0.1)
    trainer.register_hook(hooks.LRSchedulerHook(schedulers.StepLR(twin, 1), every(1)))
    with pytest.raises(ValueError, match='belongs to another optimizer'):
        trainer.train(examples(4))
    trainer.register_hook(owner := on())
    owner.optimizer = twin
    trainer.train(examples(4))
    assert twin.param_groups[0]['lr'] == pytest.approx(1e-5)


class Gan(pt.Model):
    def __init__(self, order):
        super().__init__()
        self.order, self.generator, self.critic = order, nn.Linear(3, 1), nn.Linear(1, 1)

    def manual_step(self, trainer, example):
        for action in self.order.split():
            fake = self.generator(example['x'])
            if action in ('generator', 'critic'):
                trainer.apply_gradients(action)
            elif action == 'zero':
                self.critic.zero_grad()
            else:
                inputs = {'fool': fake, 'real': example['y'], 'fake': fake.detach()}[action]
                trainer.backward(self.critic(inputs).exp().mean())


@pytest.mark.parametrize(
    ('natural', 'spelled_out'),
    [
        ('fool generator real fake critic', 'fool generator zero real fake critic'),
        ('real fool generator fake critic', 'fool generator zero real fake critic'),
    ],
)
def test_each_optimizer_of_a_gan_steps_on_its_own_loss(tmp_path, natural, spelled_out):
    def train(order):
        optimizers = {name: pt.optimizer.SGD(lr=0.01) for name in ('generator', 'critic')}
        (trainer := make(tmp_path / order, lambda: Gan(order), optimizers)).train(examples(4))
        return weights(trainer)

    assert_equal(train(natural), train(spelled_out))
    shared = train('fool generator critic')
    assert not torch.equal(
        shared['critic.bias'], train('fool generator zero real critic')['critic.bias']
    )
    assert not torch.equal(shared['critic.bias'], make(tmp_path, lambda: Gan('')).model.critic.bias)


@pytest.mark.parametrize('ranks', [1, 2])
def test_a_parameter_outside_the_model_is_trained_and_saved(tmp_path, ranks):
    def train(name, stop):
        pt.seed_everything(0)
        model, scale = Net(), nn.Parameter(torch.ones(()))
        model.review = lambda x, output: {'loss': (scale * output - x['y']).square().mean()}
        optimizer = pt.optimizer.Adam(lr=0.05)
        optimizer.set_parameters([*model.parameters(), scale])
        make(tmp_path / name, model, optimizer, stop=stop).train(examples(30), resume='auto')
        return scale.item()

    def both(_):
        return [train('parts', 3), train('parts', 6), train('whole', 6)]

    results = all_succeed(2, both) if ranks > 1 else [both(0)]
    assert results[0] == results[-1] and 1 != results[0][0] != results[0][1] == results[0][2]


@pytest.mark.parametrize('seeds', [(None, None), (None, 1), (1, 1)])
@pytest.mark.parametrize('join', ['zip', 'chain'])
def test_loaders_side_by_side_need_seeds(tmp_path, seeds, join):
    class Both:
        def __iter__(self):
            first, second = (pt.data.Loader(examples(4), seed=seed) for seed in seeds)
            if join == 'chain':
                yield from first
                yield from second
            else:
                yield from (x for x, _ in zip(first, second, strict=True))

    trainer = make(tmp_path)
    if seeds != (None, None) or join == 'chain':
        return trainer.train(Both())
    with pytest.raises(AssertionError, match='another seed'):
        trainer.test_run(Both(), examples(2))
    with pytest.raises(ValueError, match='another seed'):
        trainer.train(Both())


def split_job(folder, seed, stop, sizes=(30, 10)):
    trainer = make(folder, stop=stop, seed=seed)
    train, held_out = random_split(examples(40), sizes)
    trainer.register_validation_hook(pt.data.Loader(held_out))
    trainer.train(pt.data.Loader(train), resume='auto')


def test_a_split_that_differs_in_a_resume_is_refused(tmp_path):
    split_job(tmp_path, 0, 2)
    with pytest.raises(ValueError, match='Give the split a seed'):
        split_job(tmp_path, 1, 4)
    split_job(tmp_path, 0, 4)
    split_job(tmp_path, 0, 6, sizes=(32, 8))
    assert load(tmp_path)['iteration'] == 6


def test_a_split_that_differs_between_ranks_is_refused(tmp_path):
    def by_hand(rank):
        order = torch.randperm(40, generator=torch.Generator().manual_seed(0)).tolist()
        make(tmp_path / 'b').train(Subset(examples(40), order[rank::2]))

    for error in on_ranks(2, lambda rank: split_job(tmp_path / 'a', rank, 2)):
        assert 'Give the split a seed' in str(error)
    all_succeed(2, by_hand)


def test_a_dataset_from_an_installed_package_resumes_exactly(tmp_path, monkeypatch):
    (site := tmp_path / 'site-packages').mkdir()
    (site / 'some_corpus.py').write_text(
        'import random\nfrom tests.helpers import example\n'
        'class Items:\n    rng = random.Random(0)\n    def __len__(self): return 3\n'
        '    def __getitem__(self, index): return example(self.rng.randrange(99))\n'
    )
    monkeypatch.syspath_prepend(site)

    def train(name, stop):
        sys.modules.pop('some_corpus', None)
        trainer, items = (
            make(tmp_path / name, stop=stop),
            importlib.import_module('some_corpus').Items(),
        )
        trainer.train(pt.data.Loader(items), resume='auto')
        return weights(trainer)

    train('parts', 4)
    assert_equal(train('parts', 7), train('whole', 7))


# Secrets

WORD = 'correct-horse'


class Gated(Net):
    def __init__(self, hf_token, url='', eos_token='</s>'):
        super().__init__()
        self.hf_token, self.eos_token = hf_token, eos_token

    def review(self, example, output):
        assert example['id'] < 3, f'cannot reach https://me:{WORD}@example.invalid'
        return super().review(example, output)


def test_no_file_of_a_run_holds_a_secret(tmp_path, monkeypatch):
    monkeypatch.setattr(
        sys, 'orig_argv', ['python', 'train.py', '--api-key', WORD, f'db.password={WORD}']
    )
    config = {'hf_token': WORD, 'url': f'https://me:{WORD}@example.invalid'}
    trainer = make(tmp_path, lambda: Gated.new(config), hparams={'wandb': {'apiKey': WORD}})
    with pytest.raises(AssertionError):
        trainer.train(examples(4))
    files = [path for path in tmp_path.rglob('*') if path.is_file()]
    assert {'log.txt', 'jobs.json', 'error_state_model.pth'} <= {path.name for path in files}
    assert [path for path in files if WORD.encode() in path.read_bytes()] == []
    model = Gated.from_checkpoint(tmp_path / 'checkpoints/ckpt_0.pth')
    assert (model.hf_token, model.eos_token) == (None, '</s>')


@pytest.mark.parametrize(
    ('arguments', 'expected'),
    [
        ('--max-tokens 4096 --eos-token </s> feature_key=log_mel_80 --tokenizer bpe', None),
        ('--data ssh://me@host/data --seed 1234567890123456789 --key utterance_id', None),
        ('--token bpe500 input_key=logmel80deltas2norm', None),
        ('DB_PWD=a --hf-auth=b', 'DB_PWD=*** --hf-auth=***'),
        (f'https://{"a1" * 9}@host/repo', 'https://***@host/repo'),
        ('--token abc --password=a,b', '--token *** --password=***'),
        ('with note=hf_' + 'aB' * 10, 'with note=***'),
        ('https://host/a.tar?part=1&sig=' + 'a1' * 12, 'https://host/a.tar?part=1&sig=***'),
    ],
)
def test_what_counts_as_a_secret(arguments, expected):
    assert _secrets.masked_command(arguments.split()) == (expected or arguments).split()


@pytest.mark.parametrize(
    ('name', 'ours'),
    [
        ('max_steps', 'stop_trigger'),
        ('callbacks', 'register_hook'),
        ('accumulate_grad_batches', 'virtual_'),
    ],
)
def test_another_trainers_argument_names_ours(tmp_path, name, ours):
    with pytest.raises(TypeError, match=f'no argument {name}. Use .*{ours}'):
        make(tmp_path, **{name: 1})


def test_an_interval_as_the_stop_trigger_is_a_limit(tmp_path):
    trainer = make(tmp_path, stop=pt.train.trigger.IntervalTrigger(3, 'epoch'))
    trainer.train(examples(2))
    assert trainer.iteration == 6


def test_a_sampled_text_passes_test_run(tmp_path):
    class Samples(Net):
        def review(self, example, output):
            return {**super().review(example, output), 'texts': {'sample': str(torch.rand(1))}}

    make(tmp_path, Samples).test_run(examples(2), examples(2))


def test_the_best_checkpoint_brings_its_parameters_outside_the_model(tmp_path):
    class Shifted(Net):
        def forward(self, example):
            return super().forward(example) + shift

    shift, model = torch.nn.Parameter(torch.zeros(())), Shifted(norm=False)
    trainer = make(tmp_path, model, torch.optim.SGD([*model.parameters(), shift], 0.1))
    trainer.register_validation_hook(examples(2), maximize=True)
    trainer.train(examples(4))
    last, (_, best) = shift.item(), trainer.hooks[-1].ckpt_ranking[0]
    assert trainer.test(examples(2), checkpoint='best')['loss'] == best
    assert shift.item() == last != 0
