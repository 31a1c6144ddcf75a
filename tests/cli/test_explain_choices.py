"""`glowplug explain`, with choices that tuning has stored."""

import json
from dataclasses import replace

import pytest

import glowplug as gp
from glowplug.backends.choices import choices_in_force
from glowplug.decoder.planning import select_block
from glowplug.jit.runtime import offline_runtime
from glowplug.models import read_model
from glowplug.ops.limits import Limits
from glowplug.selection import select_on, use_choices
from glowplug.tuning.records import Finding, Tuned, write_records
from tests.tuning.stored import H100, RTX5090

MODEL = "llama-3.1-8b"
FLAGS = "--quantize", "nvfp4", "--target", "rtx5090"


@pytest.fixture
def runtime():
    runtime = offline_runtime(gp.Target.parse("rtx5090"))
    yield runtime
    use_choices(runtime, dict.fromkeys(choices_in_force(runtime), ()))


@pytest.fixture
def explain(glowplug, tmp_path, runtime):
    def run(*flags):
        status, out, err = glowplug("explain", MODEL, *FLAGS, "--cache-dir", tmp_path, *flags)
        assert status == 0, err
        return json.loads(out) if "--json" in flags else out

    return run


def found_for(selection, **settings):
    """Return what tuning would store if other settings had won at one token."""
    default = selection.plan.contests(Limits())[0].default
    choice = replace(default, settings=tuple(sorted((dict(default.settings) | settings).items())))
    return {selection.subject: Tuned((Finding(choice, 7.3, 11.5),), 30.0, 8192, complete=True)}


def block_spec():
    return read_model(MODEL, quantize="nvfp4").blocks[0].spec


def test_explain_follows_and_lists_the_stored_choices(explain, runtime, tmp_path):
    block = block_spec()
    joined = select_block(block, runtime, "auto").plan.joined_specs[0]
    before = explain("--json")
    assert before["measured_choices"] == []
    assert "Choices measured on rtx5090: none, so all are defaults" in explain()

    stored = found_for(select_on(block.output, runtime, "auto"), block_m=64, swap=0, split_k=0)
    stored |= found_for(select_on(joined, runtime, "triton"), stages=2)
    write_records(tmp_path, RTX5090, stored)
    after = explain("--json")
    layer, product = after["measured_choices"]
    assert (layer["spec"], layer["joined"]) == (block.output.to_dict(), False)
    assert (layer["first"], layer["kernel"], layer["settings"]["block_m"]) == (1, "triton", 64)
    assert (layer["time_us"], layer["default_us"]) == (7.3, 11.5)
    assert (product["spec"], product["joined"]) == (joined.to_dict(), True)
    changed = [
        new for old, new in zip(before["layers"], after["layers"], strict=True) if old != new
    ]
    assert [each["spec"] for each in changed] == [block.output.to_dict()]

    text = explain()
    assert "Choices measured on rtx5090; all others are defaults" in text
    (row,) = (line for line in text.splitlines() if f"joined {joined}" in line)
    assert all(part in row for part in ("7.3 us", "11.5 us", "stages=2"))


def test_the_launches_of_a_step_follow_the_choices(explain, runtime, tmp_path):
    selection = select_on(block_spec().output, runtime, "auto")

    def launches(split_k):
        write_records(tmp_path, RTX5090, found_for(selection, block_n=128, split_k=split_k))
        return explain("--json", "--no-fuse")["step"]["launches_at_least"]

    # Q and O of the 32 blocks have this spec. With split-K, each needs a launch to sum its parts.
    assert launches(split_k=1) - launches(split_k=0) == 2 * 32


@pytest.mark.parametrize(
    ("card", "settings", "cause"),
    [(H100, {}, "they are from NVIDIA H100"), (RTX5090, {"warps": 3}, "warps must be one of")],
)
def test_choices_that_do_not_apply_are_not_called_measured(
    glowplug, runtime, tmp_path, card, settings, cause
):
    selection = select_on(block_spec().output, runtime, "auto")
    write_records(tmp_path, card, found_for(selection, **settings))
    status, out, err = glowplug("explain", MODEL, *FLAGS, "--cache-dir", tmp_path, "--json")
    assert (status, json.loads(out)["measured_choices"], err.count(cause)) == (0, [], 1), err
