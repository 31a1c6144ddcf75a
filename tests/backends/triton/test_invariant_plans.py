"""A batch-invariant plan's launches agree in all that decides the order of a token's sums.

Neither the interpreter nor the simulator shows how a tensor core adds within one instruction. So
these tests hold the instruction, and what is fed to it, to be the same.
"""

import json
import re
from dataclasses import replace

import pytest
import torch

import glowplug as gp
from glowplug.backends.base import Refusal
from glowplug.backends.choices import Subject
from glowplug.backends.triton.candidates import candidates_of
from glowplug.bench.suites import find_suite
from glowplug.decoder import Residual, Rotation
from glowplug.errors import NoBackendError, UnsupportedWarning
from glowplug.extend import Backend, Plan
from glowplug.formats.base import FP8
from glowplug.jit.runtime import Runtime
from glowplug.models import read_model
from glowplug.models.meta_modules import decode_batch, empty, make_block, make_layer
from glowplug.models.profiles import write_profile
from glowplug.ops.limits import Limits
from glowplug.ops.torch_ops import TorchOpsSpec
from glowplug.selection import unregister_backend
from tests.backends.triton.test_machine_code import binaries, machine_code
from tests.support import ALL_FORMATS, TARGETS

# The constexprs of a product that only place its tiles, or time its loads.
PLACING = ("BLOCK_M", "BLOCK_N", "STAGES", "UNSORTED_ROUTES")
TOKEN_COUNTS = (1, 2, 9, 17, 33, 129, 600, 2000, 8192)


def weighted_specs(form, **options):
    for activations in "auto", "a16", "quantized":
        fields = {"format": form, "activations": activations, "calibrated": form == "nvfp4"}
        yield gp.GemmSpec(4096, 4096, **fields, **options)
        yield gp.MoeSpec(128, 2048, 768, 8, **fields, **options)


def order_of(binary, arch):
    """Return what decides the order of a product's sums, but for its splits."""
    constants = binary.constants
    left_rows = constants["BLOCK_N" if constants["SWAP"] else "BLOCK_M"]
    has_tall_mma = arch in (90, 100) and left_rows >= 64 and binary.warps >= 4
    has_own_order_of_k = constants["WGMMA_ORDER"] and constants["BLOCK_N"] < 64
    others = tuple(item for item in constants.items() if item[0] not in PLACING)
    return binary.pointers["x_ptr"], has_tall_mma, has_own_order_of_k, others


def orders_by_product(plan):
    """Return the orders of GEMM, or of each of the two products of MoE."""
    orders = {}
    for binary in plan.binaries(Limits(2**30)):
        if "SWAP" in binary.constants:
            product = binary.constants.get("ACT_FN")
            orders.setdefault(product, set()).add(order_of(binary, plan.runtime.target.arch))
    return orders


@pytest.mark.parametrize("target", TARGETS)
def test_all_variants_of_a_layer_have_one_order(target):
    for form in ALL_FORMATS:
        for spec in weighted_specs(form, batch_invariant=True):
            selection = gp.select(spec, target)
            assert selection.backend == "triton"
            assert len({route.activations for route in selection.routes}) == 1
            orders = orders_by_product(selection.plan)
            assert {len(each) for each in orders.values()} == {1}, spec.full_name
    for spec in weighted_specs("bf16"):
        orders = orders_by_product(gp.select(spec, target, "triton").plan)
        assert max(map(len, orders.values())) > 1


@pytest.mark.parametrize("form", ["nvfp4", "int4"])
def test_4_bit_weights_keep_whole_steps_though_hoppers_prefill_has_short_ones(form):
    for spec in weighted_specs(form, batch_invariant=True):
        assert {span.variant.block_k for span in gp.select(spec, "sm90").plan.spans} == {128}


@pytest.mark.parametrize("target", ["sm90", "sm120"])
def test_tuning_offers_only_variants_of_that_order(target):
    for spec in weighted_specs("fp8_block", batch_invariant=True):
        plan = gp.select(spec, target).plan
        default = plan.contests(Limits())[0].default
        challengers = plan.challengers(default)
        assert challengers
        for choice in challengers:
            tuned = plan.with_choices([choice])
            assert orders_by_product(tuned) == orders_by_product(plan)
            if spec.op == "gemm":
                assert {config.max_splits for config in tuned.configs} == {4}
        unswapped = replace(plan.spans[0].variant, swap=False)
        with pytest.raises(Refusal, match="not batch invariant"):
            plan.with_choices([replace(default, settings=candidates_of(plan)._settings(unswapped))])
    attention = gp.AttentionSpec(32, 8, 128, batch_invariant=True)
    assert not gp.select(attention, target).plan.contests(Limits())


@pytest.fixture
def launches(monkeypatch):
    """Each launch's binary and grid. Nothing is compiled."""
    found = []
    monkeypatch.setattr(Runtime, "launch", lambda _, *arguments: found.append(arguments[:2]))
    return found


def run_block(block, tokens):
    spec = block.spec
    k_cache, v_cache, batch = decode_batch(spec.attention, 8192)
    batch = batch._replace(slots=empty(tokens, dtype=torch.int32), max_query_len=tokens)
    angles = empty(tokens, spec.attention.head_dim // 2, dtype=spec.dtype)
    residual = Residual(empty(tokens, spec.hidden_size, dtype=spec.dtype))
    block(residual, k_cache, v_cache, batch, Rotation(angles, angles))


@pytest.mark.parametrize("model", ["llama-3.1-8b", "qwen3-30b-a3b-nvfp4", "gpt-oss-20b"])
def test_a_fused_block_takes_the_same_steps_at_any_size_on_any_card(model, launches):
    spec = read_model(model, batch_invariant=True, activations="a16").blocks[0].spec
    steps = set()
    for card in gp.Target.parse("h100"), replace(gp.Target.parse("h100"), sm_count=16):
        with gp.offline(card):
            block = make_block(spec, "auto")
            for tokens in TOKEN_COUNTS:
                launches.clear()
                run_block(block, tokens)
                # The sort moves whole rows, and the merge has the bits of the fold in attention.
                steps.add(
                    tuple(
                        (order_of(binary, 90), grid[1]) if "SWAP" in binary.constants else binary
                        for binary, grid in launches
                        if binary.kernel.name not in ("sort_routes", "merge_segments")
                    )
                )
    assert len(steps) == 1


def test_a_block_that_runs_unfused_says_so(launches):
    spec = read_model("llama-3.1-8b", batch_invariant=True).blocks[0].spec
    with pytest.raises(ValueError, match="all layers of a block must be batch_invariant"):
        replace(spec, output=replace(spec.output, batch_invariant=False))
    with gp.offline("sm90"):
        block = make_block(spec, "auto")
        block.down.register_forward_hook(lambda *arguments: None)
        with pytest.warns(UnsupportedWarning, match="not batch invariant.*has a hook"):
            run_block(block, 1)


def test_a_call_beyond_the_offsets_of_the_sum_is_refused(launches):
    with gp.offline("sm90"):
        layer = make_layer(gp.GemmSpec(4096, 4096, batch_invariant=True), "auto")
        layer(empty(2**17 - 1, 4096, dtype=layer.dtype))
        with pytest.raises(ValueError, match="up to 131071 tokens"):
            layer(empty(2**17, 4096, dtype=layer.dtype))


class Unaware(Backend):
    """A back end that was written before there was such a flag."""

    class AnyPlan(Plan):
        def run(self, buffers, x):
            raise NotImplementedError

    def plan(self, spec, runtime):
        return self.AnyPlan(spec, runtime)


@pytest.mark.parametrize(
    ("backend", "reason"),
    [
        ("b12x", "b12x is not batch invariant"),
        ("torch", "torch is not batch invariant"),
        ("unaware", "AnyPlan does not declare that it is batch invariant"),
    ],
)
def test_other_back_ends_refuse(backend, reason):
    spec = gp.GemmSpec(256, 256, format="nvfp4", batch_invariant=True)
    gp.register_backend("unaware", Unaware())
    try:
        with pytest.raises(NoBackendError, match=reason):
            gp.select(spec, "sm120", backend)
    finally:
        unregister_backend("unaware")


@pytest.mark.parametrize(
    "spec", [gp.GemmSpec(64, 64), gp.MoeSpec(4, 64, 64, 2), gp.AttentionSpec(4, 2, 64)], ids=str
)
def test_only_a_spec_with_the_flag_shows_it(spec, tmp_path):
    def spellings(spec):
        write_profile(tmp_path / "saved.toml", [spec], Limits())
        assert [group.spec for group in read_model(tmp_path / "saved.toml").layers] == [spec]
        profile = (tmp_path / "saved.toml").read_text()
        record_key = Subject.of(spec, "triton", pinned=False).spec
        return str(spec), spec.full_name, str(spec.to_dict()), record_key, profile

    assert not any("invariant" in text for text in spellings(spec))
    assert all("invariant" in text for text in spellings(replace(spec, batch_invariant=True)))
    with pytest.raises(TypeError, match="batch_invariant"):
        replace(spec, batch_invariant="yes")


def test_convert_names_the_layers_that_it_leaves_to_torch():
    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64, device="meta") for _ in range(2)))
    with pytest.warns(UnsupportedWarning, match=r"not batch invariant: 1 \(it matches the ignore"):
        gp.convert(model.bfloat16(), "nvfp4", ignore="1", batch_invariant=True)
    assert model[0].spec.batch_invariant


def test_the_commands_take_the_flag(glowplug):
    arguments = "llama-3.1-8b", "--batch-invariant", "--target", "h100"
    status, out, _ = glowplug("explain", *arguments, "--json")
    assert status == 0
    layers = {layer["names"][0]: layer for layer in json.loads(out)["layers"]}
    assert layers["down_proj"]["spec"]["batch_invariant"]
    assert "torch ops take over" in layers["lm_head"]["notes"][0]
    status, _, errors = glowplug("tune", *arguments, "--dry-run")
    assert status != 0
    assert "use glowplug warmup --tune" in errors
    cases = find_suite("llama-3.1-8b", batch_invariant=True).cases
    assert {case.spec.op for case in cases if case.spec.batch_invariant} == {"gemm", "attention"}


def instruction_kinds(code):
    """Return the matrix instructions without `wgmma`'s N, which only counts its tokens."""
    return frozenset(re.sub(r"\.64x\d+x", ".64xNx", opcode) for opcode in code.mma)


@pytest.mark.full
@pytest.mark.parametrize("target", ["sm90", "sm100", "sm120"])
@pytest.mark.parametrize(
    "form", ["bf16", "fp8_block", "fp8_channel", "mxfp8", "mxfp4", "nvfp4", "int4"]
)
def test_all_variants_build_to_one_instruction(target, form):
    for spec in weighted_specs(form, batch_invariant=True):
        if spec.activations == "auto":
            continue
        products = [binary for binary in binaries(spec, target) if "SWAP" in binary.constants]
        codes = [machine_code(binary, target)[1] for binary in products]
        assert len(set(map(instruction_kinds, codes))) == 1, spec.full_name
        assert not any(code.loop_spills or code.hazards for code in codes), spec.full_name


@pytest.mark.full
@pytest.mark.parametrize("target", TARGETS)
def test_attention_and_the_torch_ops_build(target):
    for spec in (
        gp.AttentionSpec(32, 8, 128, batch_invariant=True),
        gp.AttentionSpec(64, 8, 64, window=128, sinks=True, batch_invariant=True),
        gp.AttentionSpec(32, 8, 128, kv_dtype=FP8, batch_invariant=True),
        gp.AttentionSpec(16, 8, 256, window=4096, softcap=50.0, batch_invariant=True),
    ):
        _, attention, merge = (machine_code(each, target)[1] for each in binaries(spec, target))
        # The second accumulator may wait in local memory, but not be read for each tile of keys.
        spills = [opcode for opcode in attention.steady_loop if opcode.startswith(("LDL", "STL"))]
        assert len(spills) <= 2, spec
        assert attention.hazards + attention.before_grid_wait + merge.before_grid_wait == ()
    short, tall, *_ = (machine_code(each, target)[1] for each in binaries(TorchOpsSpec(), target))
    assert instruction_kinds(short) == instruction_kinds(tall) != frozenset()
    assert short.spill_bytes == tall.spill_bytes == 0
