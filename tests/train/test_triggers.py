"""No trigger fires twice or loses its state, wherever a run is stopped."""

import copy
import functools
import pickle

import pytest
import torch

from padertrainer.train import hooks
from padertrainer.train.trigger import AllTrigger, AnyTrigger, EndTrigger, NotTrigger, Trigger
from tests.helpers import every, examples, make, on, oracle, rate, stop_at


class Counting:
    """Fires at every third call, so that one call too many shifts all later firings."""

    calls = 0

    def __call__(self, iteration, epoch):
        self.calls += 1
        return self.calls % 3 == 0

    def state_dict(self):
        return {'calls': self.calls}

    def load_state_dict(self, state):
        self.calls = state['calls']


class CountingTrigger(Trigger):
    calls, __call__ = 0, Counting.__call__
    state_dict, load_state_dict = Counting.state_dict, Counting.load_state_dict


def multiple(period, iteration, epoch):
    return iteration % period == 0


def padertorchs():
    with oracle() as padertorch:
        return padertorch.train.trigger.NotTrigger(every(3))


TRIGGERS = {
    'state pair': CountingTrigger,
    'state pair without the base class': Counting,
    'function': lambda: lambda iteration, epoch: iteration % 2 == 0,
    'partial': lambda: functools.partial(multiple, 2),
    'not': lambda: NotTrigger(every(3)),
    'any': lambda: AnyTrigger(CountingTrigger(), functools.partial(multiple, 4)),
    'all': lambda: AllTrigger(NotTrigger(Counting()), EndTrigger(2, 'iteration')),
    "padertorch's": padertorchs,
}


class Own(hooks.TriggeredHook):
    def __init__(self, trigger, priority, firings):
        super().__init__(trigger)
        self._priority, self.firings = priority, firings

    priority = property(lambda self: self._priority)

    def pre_step(self, trainer):
        if self.trigger(trainer.iteration, trainer.epoch):
            self.firings.append((self._priority, trainer.iteration))


@pytest.mark.parametrize('name', TRIGGERS)
@pytest.mark.parametrize('period', [1, 99], ids=['saved in the round', 'saved after it'])
def test_a_resume_changes_no_firing(tmp_path, name, period):
    def train(folder, stops):
        firings = []
        for stop in stops:
            trainer = make(tmp_path / folder, stop=stop, checkpoint_trigger=every(period))
            scheduler = torch.optim.lr_scheduler.ExponentialLR(trainer.optimizer.optimizer, 0.5)
            trainer.register_hook(hooks.LRSchedulerHook(scheduler, TRIGGERS[name]()))
            trainer.register_hook(Own(TRIGGERS[name](), 15, firings))
            trainer.train(examples(4), resume='auto')
        return firings, rate(trainer)

    whole = train('whole', [9])
    assert whole[0] and whole[1] < 0.01
    assert train('parts', [1, 2, 3, 4, 4, 6, 8, 9]) == whole


def test_a_built_in_hook_does_not_act_twice_on_an_end_trigger(tmp_path):
    for stop in (3, 4):
        trainer = make(tmp_path, stop=stop)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(trainer.optimizer.optimizer, 0.5)
        trainer.register_hook(hooks.LRSchedulerHook(scheduler, EndTrigger(2, 'iteration')))
        trainer.train(examples(9), resume='auto')
    assert rate(trainer) == 0.01 / 8


def test_a_function_in_an_update_is_still_asked_after_a_resume(tmp_path):
    firings = []
    for stop in (2, 4):
        trainer = make(tmp_path, stop=stop, summary_trigger=every(1))
        trainer.register_hook(hooks.GradNormHook(functools.partial(multiple, 2)))
        note = lambda t, _, summary: firings.append('grad_2.0_norm_total' in summary['scalars'])  # noqa: E731
        trainer.register_hook(on(on_summary=note))
        trainer.train(examples(9), resume='auto')
    assert firings == [True, False, True, False]


def test_a_finished_run_stays_finished_under_a_function(tmp_path):
    for _ in range(2):
        trainer = make(tmp_path, stop=lambda iteration, epoch: iteration >= 3)
        trainer.train(examples(9), resume='auto')
        assert trainer.iteration == 3


def test_another_kind_of_trigger_gets_no_foreign_state(tmp_path):
    firings = []
    for trigger, stop in ((CountingTrigger(), 3), (every(2), 6)):
        trainer = make(tmp_path, stop=9)
        trainer.register_hook([Own(trigger, 15, firings), stop_at(stop)])
        trainer.train(examples(9), resume='auto')
    assert [iteration for _, iteration in firings] == [2, 4, 6]


def test_a_callable_object_stays_within_reach():
    trigger = hooks.TriggeredHook(Counting()).trigger
    trigger.calls = 2
    for twin in (copy.deepcopy(trigger), pickle.loads(pickle.dumps(trigger)), trigger):
        assert twin(0, 0) and twin.calls == 3
