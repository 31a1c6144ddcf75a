"""b12x's caches keep none of a sleeping layer's weights, and none of its old addresses."""

import copy

import pytest

import glowplug as gp
from tests.backends.b12x import layers
from tests.backends.b12x.checks import check_linear, check_moe

pytestmark = [pytest.mark.dry_run_values, pytest.mark.usefixtures("record")]


def sleep_and_reload(layer):
    state = copy.deepcopy(layer.state_dict())
    assert layer.backend == "b12x"
    assert gp.sleep(layer, keep_weights=False).held == ()
    gp.wake(layer)
    gp.WeightManager(layer).reload(state)


@pytest.mark.full
@pytest.mark.parametrize("name", layers.LINEARS)
def test_a_linear_is_freed_and_gives_the_same_results(name):
    layer, weight, bias = layers.linear(name)
    check_linear(layer, weight, bias, tokens=9)
    sleep_and_reload(layer)
    check_linear(layer, weight, bias, tokens=9)


@pytest.mark.full
@pytest.mark.parametrize("name", layers.MOE_PARAMS)
def test_experts_are_freed_and_give_the_same_results(name):
    layer, weights = layers.moe(name)
    check_moe(layer, weights, tokens=2)
    sleep_and_reload(layer)
    check_moe(layer, weights, tokens=2)
