"""Loading weights into a module with many children."""

import cProfile
import pstats

import pytest
import torch
from torch import nn

from padertrainer.checkpoint.weights import get_weights, set_weights
from tests.helpers import assert_equal


def layers(count=100):
    return nn.ModuleList(nn.Linear(2, 2) for _ in range(count))


def test_the_number_of_calls_grows_in_proportion_to_the_tensors():
    def calls(count):
        model, weights = layers(count), get_weights(layers(count))
        with cProfile.Profile() as profile:
            set_weights(model, weights)
        assert_equal(get_weights(model), weights)
        return pstats.Stats(profile).total_calls

    assert calls(1000) <= 10.5 * calls(100)


@pytest.mark.parametrize('strict', [False, True])
@pytest.mark.parametrize('fault', [None, 'keys', 'shape'])
def test_the_outcome_is_that_of_load_state_dict(strict, fault):
    def rename(module, state, prefix, *_):
        state[f'{prefix}3.bias'] = state.pop(f'{prefix}old')

    def outcome(load):
        torch.manual_seed(0)
        model, calls = nn.ModuleDict({'wide': layers(), 'norm': nn.BatchNorm1d(2), 'no': None}), []
        setattr(model, 'a.b', nn.Linear(2, 2))
        model.wide.register_load_state_dict_pre_hook(rename)
        model.wide[7].register_load_state_dict_post_hook(lambda _, keys: calls.append(repr(keys)))
        weights = model.state_dict()
        weights.update({key: value + 1 for key, value in weights.items()})
        weights['wide.old'] = weights.pop('wide.3.bias')
        if fault == 'keys':
            weights['wide.5.other'] = weights['wide.500.bias'] = weights.pop('wide.1.bias')
            del weights['norm.num_batches_tracked']  # Missing only if the layer's version arrives.
        if fault == 'shape':
            weights['wide.2.bias'] = torch.ones(3)
        try:
            result = load(model, weights, strict)
        except RuntimeError as error:
            result = str(error)
        return result, calls, {key: value.tolist() for key, value in model.state_dict().items()}

    assert outcome(set_weights) == outcome(nn.Module.load_state_dict)


def test_a_models_own_load_state_dict_is_called():
    class Own(nn.ModuleList):
        def load_state_dict(self, state, strict):
            return 'own'

    assert set_weights(Own(layers()), {}) == 'own'
