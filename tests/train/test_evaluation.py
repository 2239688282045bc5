import pytest
import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader

import padertrainer as pt
from padertrainer.train import hooks
from tests.helpers import (
    Net,
    Scored,
    Unsized,
    assert_equal,
    examples,
    load,
    make,
    on,
    rate,
    weights,
)


@pytest.mark.any_device
def test_from_a_checkpoint_and_back(tmp_path):
    trainer, scores = make(tmp_path, Scored([3, 1, 2] + [0] * 9), stop=2), []
    trainer.register_validation_hook(examples(2), 'score')
    trainer.register_hook(
        on(on_evaluation_end=lambda t, _, metrics: scores.append(metrics['loss']))
    )
    trainer.train(examples(1))
    before, random = weights(trainer), torch.get_rng_state()
    for checkpoint, index in (
        ('best', 1),
        ('latest', 2),
        (tmp_path / 'checkpoints/ckpt_1.pth', 1),
        (None, 2),
    ):
        assert trainer.evaluate(examples(2), checkpoint=checkpoint)['loss'] == scores[index]
    (tmp_path / 'checkpoints/ckpt_best_score.pth').unlink()
    assert trainer.test(examples(2), checkpoint='best')['loss'] == scores[1]
    assert_equal((weights(trainer), torch.get_rng_state()), (before, random))
    assert trainer.model.training and trainer.iteration == 2


def test_predict(tmp_path):
    trainer = make(tmp_path)
    trainer.model.review = None
    outputs = trainer.predict(Unsized(examples(2)))
    assert_equal(outputs, [trainer.model.eval()(x) for x in pt.data.example_to_device(examples(2))])
    assert trainer.predict(examples(2), keep_outputs=False) == []


@pytest.mark.parametrize(
    ('checkpoint', 'message'),
    [('best', 'validation hook'), ('bset', 'no file'), ('latest', 'no checkpoint')],
)
def test_a_wrong_checkpoint(tmp_path, checkpoint, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        make(tmp_path).test(examples(1), checkpoint=checkpoint)


@pytest.mark.any_device
def test_a_hook_may_evaluate_without_changing_the_run(tmp_path):
    trainer, results = make(tmp_path / 'a'), []
    trainer.register_hook(
        on(on_train_epoch_end=lambda t: results.append(t.test(examples(1), checkpoint='latest')))
    )
    trainer.train(examples(2))
    make(tmp_path / 'b').train(examples(2))
    assert len(results) == 2
    assert_equal(weights(trainer), load(tmp_path / 'b')['model'])


@pytest.mark.parametrize('stops', [[4], [1, 2, 3, 4]])
def test_plateau_cuts_after_the_third_validation(tmp_path, stops):
    rates = {}
    for stop in stops:
        trainer = make(tmp_path, Scored([1] * 20), stop=stop)
        trainer.register_validation_hook(examples(1))
        trainer.register_validation_hook(examples(1), name='other')
        plateau = ReduceLROnPlateau(trainer.optimizer.optimizer, patience=1)
        trainer.register_hook(hooks.LRSchedulerHook(plateau, metric='score'))
        trainer.register_hook(on(pre_step=lambda t: rates.update({t.iteration: rate(t)})))
        trainer.train(examples(1), resume='auto')
    assert list(rates.values()) == pytest.approx([1e-2, 1e-2, 1e-3, 1e-3, 1e-4])


@pytest.mark.parametrize('freeze', [False, True])
def test_take(freeze):
    torch.manual_seed(0)
    part = pt.data.take(DataLoader(range(50), batch_size=None, shuffle=True), 3, freeze=freeze)
    assert (len(part), len(list(part)), list(part) == list(part)) == (3, 3, freeze)


@pytest.mark.any_device
def test_several_optimizers_by_hand(tmp_path):
    class Alternating(Net):
        def manual_step(self, trainer, example):
            for name in ('first', 'last'):
                trainer.optimizer_zero_grad()
                loss = self.review(example, self(example))['loss']
                trainer.backward(loss)
                trainer.apply_gradients(name)
            return {'losses': {'a': loss, 'b': loss}}

    optimizers = {name: pt.optimizer.SGD(lr=0.1) for name in ('first', 'last')}
    trainer = make(tmp_path, lambda: Alternating(0, norm=False), optimizers, stop=3)
    trainer.train(examples(3))
    model = make(tmp_path, lambda: Net(0, norm=False)).model
    for example in pt.data.example_to_device(examples(3)):
        for layer in (model.first, model.last):
            model.zero_grad()
            model.review(example, model(example))['loss'].backward()
            torch.optim.SGD(layer.parameters(), lr=0.1).step()
    torch.testing.assert_close(weights(trainer), model.state_dict())


def test_lbfgs_with_a_closure_resumes_exactly(tmp_path):
    class Solved(Net):
        def manual_step(self, trainer, example):
            def closure():
                loss = self.review(example, self(example))['loss']
                trainer.backward(loss)
                return loss

            trainer.apply_gradients(closure=closure)

    for name, stop in (('a', 4), ('b', 2), ('b', 4)):
        torch.manual_seed(0)
        model = Solved(0, norm=False)
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=6, line_search_fn='strong_wolfe')
        trainer = make(tmp_path / name, model, optimizer, stop=stop)
        trainer.train(examples(1), resume='auto')
    assert trainer.evaluate(examples(1))['loss'] < 1e-3
    assert_equal(weights(trainer), load(tmp_path / 'a')['model'])
