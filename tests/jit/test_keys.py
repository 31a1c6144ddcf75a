"""The cache key of a shipped kernel changes with all that the kernel uses."""

import importlib
import pkgutil
from collections import namedtuple
from typing import NamedTuple

import pytest
import triton
import triton.language as tl
from triton.runtime import JITFunction
from triton.runtime.jit import DependenciesFinder

from glowplug.backends.triton import kernels
from glowplug.jit.keys import describe_code

pytestmark = pytest.mark.triton_version


def shipped_functions():
    for found in pkgutil.iter_modules(kernels.__path__, prefix=f"{kernels.__name__}."):
        members = vars(importlib.import_module(found.name)).values()
        yield from (each for each in members if isinstance(each, JITFunction))


def test_it_has_every_helper_that_triton_s_own_key_has():
    class Helpers(DependenciesFinder):
        def _update_hash(self, helper):
            direct_helpers.append(helper)

    num_helpers = 0
    for function in shipped_functions():
        direct_helpers = []
        finder = Helpers(function.__name__, function.__globals__, {}, function.src)
        finder.visit(function.parse())
        ours = [each for each in direct_helpers if each.__module__.startswith("glowplug")]
        described = {description[0] for description in describe_code(function)}
        assert {helper.src for helper in [function, *ours]} <= described
        num_helpers += len(ours)
    assert num_helpers > 50


class Pair(NamedTuple):
    first: tl.tensor
    second: tl.tensor


@triton.jit
def first_of(x, y):
    return Pair(x, y).first


@triton.jit
def outer(x):
    return [first_of(x, y) for y in (x, x)]


def test_it_changes_with_the_fields_of_a_named_tuple_in_a_helper(monkeypatch):
    before = describe_code(outer)
    monkeypatch.setitem(globals(), "Pair", namedtuple("Pair", ["second", "first"]))
    assert describe_code(outer) != before


@pytest.mark.parametrize("value", [tl.constexpr(3), kernels])
def test_a_global_that_it_cannot_follow_is_refused(monkeypatch, value):
    monkeypatch.setitem(globals(), "Pair", value)
    with pytest.raises(TypeError, match="outer uses the global"):
        describe_code(outer)
