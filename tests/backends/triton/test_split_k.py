"""How far K is split, in a layer and in a fused block."""

import random
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

import glowplug as gp
from glowplug._util.launch_mode import launch_mode
from glowplug.backends.triton.block.products import product_for
from glowplug.backends.triton.gemm import TritonGemm
from glowplug.backends.triton.tables import Variant, built_in_table
from glowplug.jit import compiler
from glowplug.jit.dependent import dependent_launches
from glowplug.jit.runtime import Runtime
from glowplug.ops.limits import Limits
from tests.backends.triton.test_block_product_plans import LLAMA_QKV, META, Recorder
from tests.support import BF16

# With its share of the block scales.
WEIGHT_BYTES = {"bf16": 2, "nvfp4": 9 / 16, "fp8_block": 1 + 4 / 128**2}


class Holds(Recorder):
    """An SM holds this many programs of each kernel. `asked` lists the binaries asked about."""

    def __init__(self, target="sm120", sm_count=None, **resident):
        super().__init__(target, sm_count)
        self.resident = resident
        self.asked = []

    def residency(self, binary, call):
        self.asked.append(binary)
        return self.resident[binary.kernel.name]


def test_the_limits_hold_for_any_shape():
    rng = random.Random(0)
    num_split = 0
    for _ in range(300):
        sm_count, resident = rng.choice([8, 48, 132, 170]), rng.randint(1, 4)
        runtime = Holds(rng.choice(["sm90", "sm120"]), sm_count, gemm=resident)
        n, k = 8 * rng.randint(1, 1500), 128 * rng.randint(1, 120)
        form, tokens = rng.choice(list(WEIGHT_BYTES)), rng.randint(1, 128)
        plan = runtime.plan(gp.GemmSpec(n, k, format=form))
        config = next(config for config in plan.configs if tokens <= config.span.last)
        variant = config.variant
        tiles, splits, _ = config.grid(tokens)
        rows = tiles // config.column_tiles * variant.block_m
        assert config.grid(rows) == config.grid(rows - variant.block_m + 1) == (tiles, splits, 1)
        if splits == 1:
            continue
        num_split += 1
        assert config.may_split(tokens)
        assert tiles * splits <= min(variant.programs_per_sm, resident) * sm_count
        assert k // variant.block_k // splits >= variant.stages
        part_bytes = splits * rows * n * 4
        needed_for_idle_sms = tiles * (splits - 1) < sm_count / 2
        assert 2 * part_bytes <= n * k * WEIGHT_BYTES[form] / 4 or needed_for_idle_sms
        assert splits * tokens * n * 4 <= plan.scratch_bytes(Limits(tokens))
    assert num_split > 50


@pytest.mark.parametrize(("resident", "splits"), [(1, 2), (2, 5), (6, 5)])
def test_a_split_aims_at_one_wave_and_asks_once(resident, splits):
    runtime = Holds(gemm=resident)
    plans, buffers = runtime.layers([4096], k=8192, format="fp8_block")
    assert runtime.asked == []
    for tokens in (1, 1, 2):
        plans[0].run(buffers[0], torch.empty(tokens, 8192, dtype=BF16, device=META))
    assert [grid for _, grid in runtime.launches[::2]] == [(64, splits, 1)] * 3
    assert runtime.asked == [runtime.launches[0][0]]


def test_a_joined_product_goes_by_its_own_binary():
    runtime = Holds(gemm=2, joined_gemm=1)
    plans, buffers = runtime.layers(LLAMA_QKV)
    runtime.run(product_for(plans, runtime), buffers, 1)
    assert runtime.launches[0][1] == (48, 170 // 48, 1)


@pytest.mark.parametrize("tokens", [1, 16, 17, 64, 128])
def test_a_layer_and_a_block_split_alike(tokens):
    runtime = Holds(gemm=2)
    plans, buffers = runtime.layers([4096], format="fp8_block")
    runtime.run(product_for(plans, runtime), buffers, tokens)
    ((binary, grid),) = runtime.launches
    plans[0].run(buffers[0], torch.empty(tokens, 4096, dtype=BF16, device=META))
    assert (binary, grid) in runtime.launches[1:]


def test_a_real_binary_that_fills_an_sm_gets_one_program_on_each(monkeypatch):
    monkeypatch.setattr(compiler, "_builds", {})
    runtime = Runtime(gp.Target.parse("rtx5090"), META)
    variant = Variant(16, 64, warps=4, stages=4, swap=True, split_k=True, programs_per_sm=4)
    table = replace(built_in_table(120), by_tokens=(variant,))
    (config,) = TritonGemm(gp.GemmSpec(4096, 8192), runtime, table).configs
    with gp.freeze(), pytest.raises(gp.LateCompileError, match=r"of gemm\[.* num_tokens=3 "):
        config.grid(3)
    assert not compiler.is_built(config.binary, runtime.target)

    assert config.grid(3) == (64, 170 // 64, 1)
    assert compiler.build(config.binary, runtime.target).shared_bytes > 50 * 1024


class ModeRecorder(Holds):
    """Keeps whether each launch was a dependent one."""

    def __init__(self, target):
        super().__init__(target, gemm=4)
        self.modes = []

    def launch(self, binary, grid, *arguments):
        self.modes.append((binary.kernel.name, launch_mode.dependent))


@pytest.mark.parametrize(
    ("target", "chosen", "variable", "expected"),
    [
        ("sm90", None, "", (False, True)),
        ("sm90", True, "", (True, True)),
        ("sm90", False, "", (False, False)),
        ("sm90", None, "off", (False, False)),
        ("sm89", None, "", (False, False)),
    ],
)
def test_the_sum_is_a_dependent_launch_by_default(monkeypatch, target, chosen, variable, expected):
    monkeypatch.setenv("GLOWPLUG_PDL", variable)
    runtime = ModeRecorder(target)
    (plan,), (buffers,) = runtime.layers([1024])
    with nullcontext() if chosen is None else dependent_launches(chosen):
        plan.run(buffers, torch.empty(1, 4096, dtype=BF16, device=META))
    assert runtime.modes == list(zip(("gemm", "sum_splits"), expected, strict=True))
    assert not launch_mode.dependent


def test_a_narrow_layer_keeps_smaller_tiles_longer_unless_the_user_has_measured_the_ranges():
    spec, runtime = gp.GemmSpec(1024, 4096, format="nvfp4"), Recorder("sm90")
    table = built_in_table(90)
    section = table.sections["gemm.nvfp4"]
    assert section.measured_on
    own = table.with_section("gemm.nvfp4", replace(section, measured_on="my card"))
    last_small = section.lists["a16"][-2].up_to
    assert TritonGemm(spec, runtime, own).last_tokens[-2] == last_small
    assert TritonGemm(spec, runtime, table).last_tokens[-2] > last_small
