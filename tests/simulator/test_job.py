"""`python -m tests.simulator` passes on sound kernels, and fails for each thing that it checks."""

import os
import re
import shutil
from dataclasses import replace
from functools import partial

import pytest

import glowplug as gp
from glowplug.weights.report import ReloadReport
from tests.simulator import __main__ as command
from tests.simulator.planting import SWAPPED_MMA_OPERANDS, Fault
from tests.simulator.runtime import SimulatedRuntime

pytestmark = pytest.mark.simulator


@pytest.fixture
def simulate(monkeypatch, capsys):
    """Return a function that runs the command, and gives its exit status and last line."""
    pytest.importorskip("transformers")
    # The command shares the tests' cache, and the variables that it sets are put back afterwards.
    monkeypatch.setenv("GLOWPLUG_TEST_CACHE_DIR", os.environ["GLOWPLUG_CACHE_DIR"])
    for name in "GLOWPLUG_CACHE_DIR", "TRITON_CACHE_DIR":
        monkeypatch.setenv(name, os.environ[name])

    def run(*arguments, fault=None):
        monkeypatch.setattr(command, "SimulatedRuntime", partial(SimulatedRuntime, edit=fault))
        status = command.main(["--tokens", "2", "--activations", "a16", *arguments])
        return status, capsys.readouterr().out.splitlines()[-1]

    return run


def assert_fails(outcome, reason):
    status, last_line = outcome
    assert status == 1
    assert re.match(f"FAILED: .*{reason}", last_line), last_line


def test_the_tiny_models_pass_and_leave_the_users_cache_alone(simulate, monkeypatch, tmp_path):
    monkeypatch.delenv("GLOWPLUG_TEST_CACHE_DIR")
    monkeypatch.setenv("GLOWPLUG_CACHE_DIR", str(tmp_path))
    status, last_line = simulate()
    assert status == 0
    assert re.match(r"PASSED: tiny dense .* tiny MoE .* on sm120: .* 0 late compiles", last_line)
    # Two models of two blocks, each with two steps before the reload and two after it.
    assert ", 16 calls of fused blocks" in last_line
    assert not list(tmp_path.iterdir())


@pytest.mark.simulated
def test_wrong_values_name_their_layer(simulate):
    outcome = simulate("--quantize", "bf16", fault=SWAPPED_MMA_OPERANDS)
    assert_fails(outcome, r"the output of model\.layers\.0\.self_attn\.q_proj")


@pytest.mark.parametrize(
    ("activations", "reason"), [("a16", "the logits"), ("quantized", r"the input of \S+o_proj")]
)
def test_wrong_values_in_the_kv_cache_fail(simulate, activations, reason):
    """A layer's twin reads the same cache, so only the comparison of whole models can see this."""
    swapped_words = Fault("write_kv", r"(st\.global[^{;]*\{\s*)(%\w+), (%\w+)", r"\1\3, \2")
    assert_fails(simulate("--activations", activations, fault=swapped_words), reason)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (
            replace(SWAPPED_MMA_OPERANDS, kernel="joined_gemm"),
            r"the fused model\.layers\.0\.self_attn\.q_proj",
        ),
        (
            Fault("norm_rope", r"(?s)(griddepcontrol\.wait;)(.*)ret;", r"\2 \1 ret;"),
            "before its griddepcontrol.wait; in norm_rope",
        ),
        (
            replace(SWAPPED_MMA_OPERANDS, kernel="route_tokens"),
            r"sent \d+ of 70 tokens to other experts",
        ),
    ],
    ids=["wrong product", "late wait", "wrong routes"],
)
def test_a_fault_in_a_kernel_of_the_fused_block_fails(simulate, fault, reason):
    assert_fails(simulate(fault=fault), reason)


def test_blocks_that_fall_back_in_silence_fail(simulate, monkeypatch):
    monkeypatch.setattr("glowplug.hf.fused.decoder.FusedDecoder.try_step", lambda *_: None)
    assert_fails(simulate(), "0 of the 2 blocks ran fused")


def test_tiny_models_that_cannot_be_fused_fail(simulate, monkeypatch):
    monkeypatch.setattr("glowplug.hf.fused.install.find_family", lambda decoder: None)
    assert_fails(simulate(), r"model\.layers\.0 would not run fused: the blocks of .* not known")


def test_a_reload_that_does_nothing_fails(simulate, monkeypatch):
    monkeypatch.setattr(gp.WeightManager, "reload", lambda *_: ReloadReport())
    assert_fails(simulate(), r"the output of model\.layers\.0")


def test_other_weights_that_are_the_same_fail(simulate, monkeypatch):
    monkeypatch.setattr("tests.simulator.job.write_other_weights", shutil.copytree)
    assert_fails(simulate(), "the reload moved the logits by only 0,")


def test_a_late_compile_fails(simulate, monkeypatch):
    monkeypatch.setattr("tests.simulator.job.WARMUP_TOKENS", 1)
    assert_fails(simulate(), "LateCompileError")


def test_a_fall_to_the_torch_back_end_fails(simulate, monkeypatch):
    load = gp.hf.load

    def load_on_torch(*arguments, **options):
        return load(*arguments, **options | {"backend": "torch"})

    monkeypatch.setattr(gp.hf, "load", load_on_torch)
    assert_fails(simulate(), "launched no simulated kernel; its back end is torch")


def test_a_folder_with_no_model_fails(simulate, tmp_path):
    assert_fails(simulate("--model", str(tmp_path)), "config.json")


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("flag", "value"), [("--target", "sm100"), ("--quantize", "int3"), ("--tokens", "1")]
)
def test_a_bad_argument_is_named(capsys, flag, value):
    with pytest.raises(SystemExit, match="2"):
        command.main([flag, value])
    assert re.search(f"error: .*{flag}.*{value}", capsys.readouterr().err)
