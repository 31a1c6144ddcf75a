"""Continuous batching warms the model up, so that no batch compiles anything."""

import json

import pytest

from tests.hf.support import transformers  # noqa: F401
from tests.support import python

pytestmark = pytest.mark.full


def sweep(*arguments):
    output = python("-m", "tests.hf.batching.offline_sweep", *arguments).stdout
    print(output)
    return json.loads(output.splitlines()[-1])


@pytest.mark.parametrize("target", ["sm90", "sm120"])
def test_a_sweep_compiles_nothing_late(target):
    found = sweep(target)
    assert (found["late"], found["unfused"]) == (0, [])
    assert found["shapes"] > 50


def test_the_same_sweep_compiles_late_without_the_warmup():
    assert sweep("sm90", "--no-warmup")["late"] > 5
