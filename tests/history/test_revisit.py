import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import padertrainer as pt
from padertrainer.io import read_history
from padertrainer.train import hooks
from tests.helpers import MODES, Net, assert_equal, every, examples, make, on, weights
from tests.history.runs import (
    GoBack,
    Noisy,
    Witness,
    contents,
    loader,
    scheduled,
    unfreezing,
    witnessed,
)
from tests.ranks.launch import all_succeed


def check(folder, data, update, abandoned=0, **options):
    """In a new trainer with another seed, both calls find `update` again."""
    trainer, before = scheduled(folder, seed=7, **options), contents(folder)
    own, iteration = weights(trainer), update['iteration']
    assert_equal(trainer.examples_at(data(), iteration, abandoned=abandoned), update['examples'])
    assert_equal(weights(trainer), own)
    results = trainer.revisit(data(), iteration, abandoned=abandoned)
    assert_equal([x['example'] for x in results], update['examples'])
    assert [x['loss'] for x in results] == update['losses']
    assert_equal(weights(trainer), update['weights'])
    assert contents(folder) == before and trainer.storage_dir == folder
    return results


@pytest.mark.parametrize(
    'data',
    [loader, lambda: DataLoader(Noisy(), 4, shuffle=True), lambda: examples(10)],
    ids=['Loader', 'DataLoader', 'list'],
)
def test_updates_are_found_again(tmp_path, data, capsys):
    updates = witnessed(tmp_path, data())
    for iteration in (0, 10, 17):
        [result] = check(tmp_path, data, updates[iteration], stop=5)
        assert result['grad_norm'] == pytest.approx(float(updates[iteration]['norm']))
    line = 'Revisiting iteration 17 takes 7 updates, from ckpt_10.pth.\n'
    assert capsys.readouterr().out.endswith(line)


@pytest.mark.any_device
@pytest.mark.parametrize('precision', ['fp32', 'fp16'])
def test_each_example_has_its_own_gradient_norm(tmp_path, precision):
    class Weighted(Net):
        def review(self, example, output):
            return {**super().review(example, output), 'weight': 1 + example['id']}

    def build():
        options = {'virtual_minibatch_size': 3, 'accumulation': 'mean', 'precision': precision}
        return make(tmp_path, Weighted(0, False), stop=14, **options)

    build().train(examples(12))
    results = (trainer := build()).revisit(examples(12), 13)
    assert [x['example']['id'] for x in results] == [3, 4, 5]
    for result in results:
        example = trainer.model.example_to_device(result['example'], trainer.device)
        loss = trainer.model.review(example, trainer.model(example))['loss']
        gradients = torch.autograd.grad(loss, list(trainer.model.parameters()))
        norm = torch.cat([x.flatten() for x in gradients]).norm().item()
        assert (result['loss'], result['grad_norm']) == pytest.approx((loss.item(), norm), 1e-2)


def test_abandoned_updates_from_a_checkpoint_that_the_rollback_saved_anew(tmp_path):
    updates = witnessed(tmp_path, loader(), [GoBack((16, 10), (14, 10))])
    first, second, valid = (x for x in updates if x['iteration'] == 13)
    for abandoned, update in enumerate([valid, first, second]):
        check(tmp_path, loader, update, abandoned)
    check(tmp_path, loader, updates[4])
    with pytest.raises(ValueError, match=r'abandoned=3 .* iteration 13 2 times'):
        scheduled(tmp_path).revisit(loader(), 13, abandoned=3)


def test_with_validation_back_off_milestones_and_averaging(tmp_path):
    def extra():
        options = {'n_back_off': 1, 'back_off_patience': 0, 'maximize': True}
        validation = hooks.BackOffValidationHook(every(4), examples(2), **options)
        return [validation, hooks.MilestoneHook(every(12)), hooks.WeightAveragingHook(0.5)]

    updates = witnessed(tmp_path, loader(), extra(), stop=20)
    assert len(abandoned := read_history(tmp_path, abandoned=True)['iteration']) > 0
    check(tmp_path, loader, updates[abandoned[-1]], 1, extra=extra())
    for index in (-10, -1):
        check(tmp_path, loader, updates[index], extra=extra())


def test_after_the_batch_size_and_the_accumulation_have_changed(tmp_path):
    updates = witnessed(tmp_path, loader(), stop=13)
    updates += witnessed(tmp_path, loader(size=6), stop=25, virtual_minibatch_size=2)
    for iteration in (11, 15, 22):
        check(tmp_path, lambda: loader(size=6), updates[iteration], virtual_minibatch_size=2)


def test_a_loader_needs_no_checkpoint_and_loads_only_that_update(tmp_path):
    class Data(pt.DataModule):
        def train_dataset(self):
            mixture = pt.data.mix({'a': Noisy(9), 'b': Noisy(30)}, {'a': 1, 'b': 1})
            return pt.data.Loader(mixture, 3, collate_fn=collate)

    def collate(items):
        loaded.append(items)
        return torch.utils.data.default_collate(items)

    loaded = []
    updates = witnessed(tmp_path, Data(), keep_last=1)
    loaded.clear()
    trainer = scheduled(tmp_path, seed=3)
    assert_equal(trainer.examples_at(Data(), 19), updates[19]['examples'])
    assert len(loaded) == 1
    with pytest.raises(FileNotFoundError, match=r'needs a checkpoint from iteration 0 to 19'):
        trainer.revisit(Data(), 19)
    with pytest.raises(ValueError, match='is not the Loader that the run had'):
        trainer.examples_at(loader(), 19)
    with pytest.raises(ValueError, match=r'iteration=25 is not in the record.* 0 to 24'):
        trainer.examples_at(Data(), 25)


def test_other_losses_draw_a_warning_and_nothing_is_logged(tmp_path):
    def extra():
        logger = on(on_summary=lambda *x: logged.append(x), on_train_end=logged.append)
        saver = on(pre_step=lambda trainer: trainer.save_checkpoint(tmp_path / 'own.pth'))
        validation = hooks.ValidationHook(every(3), examples(2), max_checkpoints=None)
        return [logger, saver, validation, hooks.JsonlLoggerHook(tmp_path / 'log.jsonl')]

    logged = []
    witnessed(tmp_path, loader(shuffle=False), extra(), stop=6, summary_trigger=every(1))
    logged.clear()
    trainer = scheduled(tmp_path, extra=extra(), summary_trigger=every(1))
    (tmp_path / 'checkpoints/ckpt_3.pth').write_bytes(b'damaged')
    before = contents(tmp_path)
    with pytest.warns(UserWarning, match='does not match the record: the loss at iteration 4 is'):
        trainer.revisit(loader(poisoned=17, shuffle=False), 5)
    assert not logged and contents(tmp_path) == before


def test_the_update_that_ended_the_run(tmp_path):
    data = examples(9)
    data[7]['y'] = data[7]['y'] * np.nan
    with pytest.raises(RuntimeError, match='not finite'):
        make(tmp_path, virtual_minibatch_size=3).train(data)
    results = make(tmp_path, virtual_minibatch_size=3).revisit(data, 2)
    assert [(x['example']['id'], np.isnan(x['loss'])) for x in results] == [(6, False), (7, True)]


def test_a_manual_step_gets_its_weights_back(tmp_path):
    class Manual(Net):
        def manual_step(self, trainer, example):
            trainer.backward(loss := self.review(example, self(example))['loss'])
            trainer.apply_gradients()
            return {'loss': loss}

    class Late(Witness):
        def post_optimize(self, trainer, summary):
            self.updates[-1]['norm'] = summary['scalars']['grad_norm']

        def on_train_batch_end(self, trainer, example):
            self.updates[-1]['lr'] = None

    scheduled(tmp_path, extra=[witness := Late()], model=Manual).train(loader())
    [result] = check(tmp_path, loader, witness.updates[13], model=Manual)
    assert result['grad_norm'] == pytest.approx(float(witness.updates[13]['norm']))


@pytest.mark.parametrize('parallel', MODES)
def test_a_run_of_two_ranks_on_two_ranks_and_in_one_process(tmp_path, parallel):
    run, options = tmp_path / 'run', {'parallel': parallel, 'virtual_minibatch_size': 2}

    def build(**more):
        return scheduled(run, **{**options, 'optimizer': pt.optimizer.SGD(lr=0.01), **more})

    def work(rank):
        seen = []
        watch = on(post_step=lambda t, x, _, review: seen.append((x, review['scalars']['loss'])))
        trainer = build(extra=[watch], stop=18)
        torch.manual_seed(rank)
        trainer.train(loader(44))
        trainer = build(seed=5)
        results = trainer.revisit(loader(44), 16)  # 5 batches in 3 updates make a rank's epoch
        assert_equal([(x['example'], x['loss']) for x in results[rank::2]], seen[27:29])
        torch.save((results, weights(trainer)), tmp_path / f'{rank}.pth')

    all_succeed(2, work)
    expected, then = torch.load(tmp_path / '0.pth')
    assert np.isnan([x['grad_norm'] for x in expected]).tolist() == [parallel == 'fsdp'] * 4
    trainer = build(seed=6)
    assert_equal(trainer.examples_at(loader(44), 16), [x['example'] for x in expected])
    results = trainer.revisit(loader(44), 16)
    for result in (*results, *expected) if parallel == 'fsdp' else ():
        del result['grad_norm']
    torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-6)
    torch.testing.assert_close(weights(trainer), then)


def test_with_the_trainer_of_a_run_that_has_unfrozen_a_layer(tmp_path):
    data = DataLoader(Noisy(), 4, shuffle=True)
    (whole := unfreezing(tmp_path / 'whole', stop=9)).train(data)
    (trainer := unfreezing(tmp_path / 'run', [witness := Witness()], 8)).train(data)
    updates = list(witness.updates)
    assert_equal(trainer.examples_at(data, 1), updates[1]['examples'])
    assert trainer.model.first.weight.requires_grad
    trainer.save_checkpoint()
    for iteration in (5, 7, 2):
        trainer.revisit(data, iteration)
        assert_equal(weights(trainer), updates[iteration]['weights'])
    (resumed := unfreezing(tmp_path / 'run', stop=9)).train(data, resume=True)
    assert_equal(weights(resumed), weights(whole))


def test_another_rate_is_named(tmp_path):
    scheduled(tmp_path, 6).train(loader())
    halve = on(on_train_start=lambda t: t.optimizer.optimizer.param_groups[0].update(lr=0.005))
    with pytest.warns(UserWarning, match='learning rate at iteration 0 is 0.005, and was 0.01'):
        scheduled(tmp_path, 6, [halve]).revisit(loader(), 2)


def test_an_example_is_returned_as_it_was_before_the_model_changed_it(tmp_path):
    class InPlace(Net):
        def forward(self, example):
            example['x'] *= 2
            return super().forward(example)

    make(tmp_path, InPlace).train(loader())
    [result] = make(tmp_path, InPlace).revisit(loader(), 2)
    assert_equal([result['example']], make(tmp_path).examples_at(loader(), 2))


def test_examples_with_a_lazy_model(tmp_path):
    def lazy():
        (model := Net()).first = torch.nn.LazyLinear(6)
        return model

    make(tmp_path, lazy).train(examples(5))
    assert_equal(make(tmp_path, lazy).examples_at(examples(5), 2), examples(1, 2))
