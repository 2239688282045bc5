"""What a resume or a rollback loads is where it was in use, and what memory that takes."""

import os

import pytest
import torch

import padertrainer as pt
from padertrainer.train import hooks
from tests.helpers import (
    Net,
    WithClosure,
    assert_equal,
    curves,
    every,
    examples,
    load,
    make,
    on,
    python,
    weights,
)

pytestmark = pytest.mark.cuda


def resumed_and_whole(tmp_path, build, devices=(None, None)):
    """Return a trainer that was stopped and resumed, and one that was not."""
    trainers = []
    for name, stop, seed, device in (('b', 3, 0, 0), ('b', 7, 1, 1), ('a', 7, 0, 0)):
        trainers.append(build(tmp_path / name, stop=stop, seed=seed))
        trainers[-1].train(examples(5), resume='auto', device=devices[device])
    assert_equal(weights(trainers[1]), weights(trainers[2]))
    return trainers[1:]


def places(trainer):
    state = trainer.optimizer.optimizer.state.values()
    found = pt._nested.leaves(list(state))
    return {path: x.device.type for path, x in found if torch.is_tensor(x)}


@pytest.mark.parametrize('name', ['LBFGS', 'NAdam', 'ASGD', 'Adam', 'Rprop'])
def test_any_optimizers_state_is_back_in_its_place(tmp_path, name):
    def build(folder, **options):
        pt.seed_everything(0)
        model = WithClosure(dropout=0) if name == 'LBFGS' else Net()
        settings = {'max_iter': 2} if name == 'LBFGS' else {}
        return make(
            folder, model, getattr(torch.optim, name)(model.parameters(), **settings), **options
        )

    resumed, whole = resumed_and_whole(tmp_path, build)
    assert places(resumed) == places(whole) and 'cuda' in places(whole).values()


class Tally(hooks.Hook):
    def __init__(self):
        self.state = {'sums': [], 'count': torch.zeros(())}

    def on_before_backward(self, trainer, loss):
        self.state['sums'].append(torch.stack([*self.state['sums'][-1:], loss.detach()]).sum())
        self.state['count'] += 1

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class WithExtraState(Net):
    seen = None

    def forward(self, example):
        self.seen = example['x'] if self.seen is None else self.seen + example['x']
        return super().forward(example)

    def get_extra_state(self):
        return {'seen': self.seen}

    def set_extra_state(self, state):
        self.seen = state['seen']


def test_so_is_that_of_a_hook_and_a_modules_extra_state(tmp_path):
    def train(stop, device=None):
        trainer = make(tmp_path, WithExtraState, stop=stop, checkpoint_trigger=every(2))
        tally, asked = Tally(), []

        def go_back(trainer, summary):
            if trainer.iteration == 4 and not asked:
                asked.append(trainer.roll_back())

        trainer.register_hook([tally, on(post_optimize=go_back)])
        trainer.train(examples(9), resume='auto', device=device)
        state = tally.state
        return [x.device.type for x in (state['sums'][0], trainer.model.seen, state['count'])]

    assert train(3) == train(6) == ['cuda', 'cuda', 'cpu']
    assert load(tmp_path)['hooks']['Tally']['sums'][0].is_cpu
    assert train(7, 'cpu') == ['cpu'] * 3


@pytest.mark.cuda(cards=2)
@pytest.mark.parametrize('devices', [(1, 0), (0, 1)])
def test_a_run_resumes_exactly_on_another_card(tmp_path, devices):
    resumed_and_whole(tmp_path, make, devices)


@pytest.mark.cuda(cards=2)
def test_the_current_device_is_the_one_in_use(tmp_path):
    trainer, seen = make(tmp_path), set()
    events = ('setup', 'on_train_batch_start', 'on_evaluation_batch_start')
    trainer.model.register_forward_hook(lambda *_: seen.add(torch.cuda.current_device()))
    trainer.register_hook(
        on(**dict.fromkeys(events, lambda *_: seen.add(torch.cuda.current_device())))
    )
    trainer.test_run(examples(4), examples(2), device=0)
    trainer.train(examples(2), device=0)
    trainer.evaluate(examples(2))
    assert seen == {0} and torch.cuda.current_device() == torch.cuda.device_count() - 1


def test_parameters_that_a_move_replaces_are_trained(tmp_path):
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    try:
        swapped = make(tmp_path / 'a')
        swapped.train(examples(4))
    finally:
        torch.__future__.set_overwrite_module_params_on_conversion(False)
    plain = make(tmp_path / 'b')
    plain.train(examples(4))
    assert_equal(weights(swapped), weights(plain))


@pytest.mark.parametrize('options', [{}, {'precision': 'bf16'}, {'precision': 'fp16'}])
def test_a_run_with_all_its_stages_resumes(tmp_path, options):
    def build(folder, **given):
        trainer = make(folder, virtual_minibatch_size=2, **given, **options)
        trainer.register_validation_hook(examples(2))
        trainer.register_hook(hooks.WeightAveragingHook(0.5))
        if given['seed']:
            trainer.test_run(examples(4), examples(2))
        return trainer

    resumed, whole = resumed_and_whole(tmp_path, build)
    assert resumed.device.type == 'cuda' and not os.path.exists(tmp_path / 'b/log')
    scores = [trainer.test(examples(2), checkpoint='best') for trainer in (resumed, whole)]
    assert scores[0] == scores[1] and resumed.predict(examples(1))[0].is_cpu


@pytest.mark.cuda(simulated=False)
def test_a_run_with_cuda_graphs_resumes(tmp_path):
    options = {'virtual_minibatch_size': 2, 'compile': {'mode': 'reduce-overhead'}}
    for name, stop, seed in (('a', 12, 0), ('b', 7, 0), ('b', 12, 1)):
        trainer = make(tmp_path / name, stop=stop, seed=seed, **options)
        trainer.register_validation_hook(examples(2))
        trainer.train(examples(5), resume='auto')
    torch.testing.assert_close(load(tmp_path / 'a')['model'], load(tmp_path / 'b')['model'])


@pytest.mark.cuda(simulated=False)
def test_summaries_and_validations_leave_an_lstms_dropout_alone(tmp_path):
    class Recurrent(Net):
        def __init__(self):
            super().__init__()
            self.lstm = torch.nn.LSTM(3, 3, num_layers=2, dropout=0.5)

        def forward(self, example):
            return super().forward({'x': self.lstm(example['x'])[0]})

    results = []
    for period in (2, 100):
        trainer = make(tmp_path / str(period), Recurrent, stop=9, summary_trigger=every(period))
        trainer.register_validation_hook(examples(1), trigger=every(period))
        trainer.train(examples(9))
        results.append(weights(trainer))
    torch.testing.assert_close(*results)


@pytest.mark.cuda(simulated=True)
def test_a_generator_is_set_only_if_it_has_changed(tmp_path):
    class Draws(Net):
        def review(self, example, output):
            if self.draws and not self.training:
                torch.rand(1, device=output.device)
            return super().review(example, output)

    for draws, expected in ((False, 0), (True, 3)):
        trainer = make(tmp_path / str(draws), Draws, summary_trigger=every(1))
        trainer.model.draws = draws
        trainer.register_validation_hook(examples(2), trigger=every(2))
        before = sum(generator.times_set for generator in torch.cuda.default_generators)
        trainer.train(examples(9))
        assert sum(x.times_set for x in torch.cuda.default_generators) - before == expected


@pytest.mark.cuda(simulated=True)
def test_pinning_costs_an_examples_own_size(card):
    strided, before = torch.rand(4, 10_000, 8)[:, 0], card.memory.pinned_bytes
    assert_equal(pt.data.example_to_device(strided, 'cuda').cpu(), strided)
    assert card.memory.pinned_bytes - before == strided.nbytes
    pinned, before = strided.contiguous().pin_memory(), card.memory.pinned_bytes
    pt.data.example_to_device(pinned, 'cuda')
    assert card.memory.pinned_bytes == before


def test_the_summary_has_the_peak_of_the_memory_so_far(tmp_path):
    def allocate_briefly(trainer, example):
        if trainer.iteration == 2:
            torch.empty(200_000_000, dtype=torch.uint8, device=trainer.device)

    trainer = make(tmp_path, summary_trigger=every(1))
    trainer.register_hook(on(on_train_batch_start=allocate_briefly))
    torch.cuda.reset_peak_memory_stats()
    trainer.train(examples(4))
    peaks = dict(curves(tmp_path)['training_timings/peak_memory_gb'])
    assert peaks[1] > 0 and peaks[4] == pytest.approx(torch.cuda.max_memory_allocated() / 1e9)
    assert [peaks[i] - peaks[2] for i in (3, 4)] == pytest.approx([0.2, 0.2], abs=0.005)


@pytest.mark.cuda(cards=2)
@pytest.mark.timeout(300)  # on real cards, each check starts NCCL anew
@pytest.mark.parametrize('module', ['two_cards', 'collectives'])
def test_two_ranks_on_two_cards(tmp_path, module):
    python('-m', f'tests.gpu.{module}', tmp_path)


@pytest.mark.cuda(cards=2, simulated=True)
def test_the_simulator_refuses_what_nccl_would():
    python('-m', 'tests.gpu.nccl_rules')
