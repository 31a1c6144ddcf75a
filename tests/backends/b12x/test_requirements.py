"""The table of our calls to b12x is complete, and the probe refuses a version that lacks one."""

import ast
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import pytest

import glowplug as gp
from glowplug.backends import b12x
from glowplug.backends.b12x import library, requirements
from glowplug.backends.b12x.requirements import CALLS, LATENT_ATTENTION_CALLS
from tests.backends.b12x import layers
from tests.backends.b12x.conftest import needs_b12x

ADAPTER = Path(b12x.__file__).parent
# What the adapter's code calls b12x's modules and plans.
B12X_OBJECTS = ("api", "_api", "b12x_plan")


def last_name(path):
    return path.replace(":", ".").rpartition(".")[2]


def calls_in_the_source():
    """Yield the name of each function of b12x that the adapter calls, and its explicit keywords."""
    for path in ADAPTER.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)):
                continue
            if last_name(ast.unparse(node.func.value)) in B12X_OBJECTS:
                yield node.func.attr, {keyword.arg for keyword in node.keywords if keyword.arg}


def test_every_call_in_the_source_is_in_the_table():
    found = list(calls_in_the_source())
    assert len(found) >= len(CALLS) - 1
    for name, keywords in found:
        calls = (*CALLS, *LATENT_ATTENTION_CALLS)
        listed = [set(call.keywords.split()) for call in calls if last_name(call.path) == name]
        assert any(keywords <= each for each in listed), f"{name} with {sorted(keywords)}"


def owner_and_name(path):
    module, _, attributes = path.partition(":")
    class_name, _, name = attributes.rpartition(".")
    requirements.find(path)
    owner = requirements.find(f"{module}:{class_name}") if class_name else None
    return owner or sys.modules[f"b12x.{module}"], name


@pytest.mark.dry_run_values
@pytest.mark.full
def test_the_table_has_just_the_keywords_of_real_calls(record, monkeypatch):
    """This also sees the keywords that the source passes as `**options` or to `replace`."""
    passed = defaultdict(set)

    def spy_on(path):
        owner, name = owner_and_name(path)
        real = getattr(owner, name)

        def spy(*arguments, **keywords):
            if Path(sys._getframe(1).f_code.co_filename).is_relative_to(ADAPTER):
                passed[path].update(keywords)
            return real(*arguments, **keywords)

        monkeypatch.setattr(owner, name, spy)

    def replace_and_note(instance, **fields):
        if type(instance).__module__.startswith("b12x."):
            passed[paths_of_classes[type(instance)]].update(fields)
        return replace(instance, **fields)

    paths_of_classes = {requirements.find(call.path): call.path for call in CALLS}
    model = [layers.linear(name)[0] for name in layers.LINEARS]
    model += [layers.moe(name)[0] for name in ("nvfp4", "mxfp4-a8")]
    model.append(layers.attention())
    for name, module in list(sys.modules.items()):
        if name.startswith(b12x.__name__) and vars(module).get("replace") is replace:
            monkeypatch.setattr(module, "replace", replace_and_note)
    for call in CALLS:
        spy_on(call.path)
    gp.warm_up(model, max_tokens=9, max_seqs=1, max_seq_len=2000)
    assert passed == {call.path: set(call.keywords.split()) for call in CALLS}


@pytest.fixture
def probe_again():
    """Probe b12x as the test has patched it, and forget the answer afterwards."""

    def probe():
        library._probe_installation.cache_clear()
        return b12x.probe("sm120")

    yield probe
    library._probe_installation.cache_clear()


@pytest.mark.b12x
@needs_b12x
@pytest.mark.parametrize("call", [call for call in CALLS if call.keywords], ids=lambda c: c.path)
def test_a_version_without_a_keyword_is_refused(monkeypatch, probe_again, call):
    assert probe_again().state == "usable"
    # Where a function passes its keywords on, it is the receivers that change.
    for path in call.passes_to or [call.path]:
        monkeypatch.setattr(*owner_and_name(path), lambda *arguments: None)
    found = probe_again()
    assert found.state == "unsupported version"
    first_keyword = call.keywords.split()[0]
    assert (
        f"lacks the keyword {first_keyword} of b12x.{call.path.replace(':', '.')}" in found.reason
    )


@pytest.mark.b12x
@needs_b12x
def test_a_missing_method_is_refused_but_a_moved_private_function_is_not(monkeypatch, probe_again):
    monkeypatch.delattr(*owner_and_name("moe.fused_moe._impl:plan_b12x_fp4_moe_weights"))
    assert probe_again().state == "usable"
    (method,) = (call.path for call in CALLS if call.path.endswith("prepare_graph_replay_state"))
    monkeypatch.delattr(*owner_and_name(method))
    assert probe_again().reason.endswith("ScratchPlan.prepare_graph_replay_state")
