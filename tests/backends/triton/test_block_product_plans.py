"""How a fused block's products are chosen, what they launch, and what their binaries hold."""

from dataclasses import replace

import pytest
import torch

import glowplug as gp
from glowplug._util.integers import round_up
from glowplug.backends.base import Refusal
from glowplug.backends.triton.block.joined import MAX_PARTS
from glowplug.backends.triton.block.products import gated_product_for, product_for, why_not_gated
from glowplug.backends.triton.gemm import TritonGemm
from glowplug.jit.runtime import Runtime, standing_in
from glowplug.ops.block import Branch, Norm, Residual
from glowplug.ops.limits import Limits
from glowplug.selection import select_on, use_choices
from tests.backends.triton.test_machine_code import (
    faults,
    has_barrier_before_pipeline,
    machine_code,
)
from tests.support import BF16, FORMATS, FP16, TARGETS, pairwise

META = torch.device("meta")
LLAMA_QKV, LLAMA_GATE_UP = (4096, 1024, 1024), (14336, 14336)
SM_COUNTS = (1, 20, 48, 132, 170, 400)


class Recorder(Runtime):
    """Checks the arguments of each launch and lists it, and compiles nothing."""

    compiles = False

    def __init__(self, target="sm120", sm_count=None):
        target = gp.Target.parse(target)
        super().__init__(replace(target, sm_count=sm_count or target.sm_count), META)
        self.launches = []

    def launch(self, binary, grid, *arguments):
        binary.check_arguments(grid, arguments)
        self.launches.append((binary, grid))

    def plans(self, widths, k=4096, backend="triton", **options):
        return [self.plan(gp.GemmSpec(n, k, **options), backend) for n in widths]

    def plan(self, spec, backend="triton"):
        return select_on(spec, self, backend).plan

    def layers(self, widths, k=4096, format="nvfp4", calibrated=False):
        """Return the plans and the buffers of layers on the meta device."""
        plans, buffers = [], []
        for n in widths:
            weight = gp.quantize(torch.empty(n, k, dtype=BF16, device=META), format)
            if calibrated:
                weight = replace(weight, input_scale=torch.empty((), device=META))
            with standing_in(self, "meta"):
                layer = gp.Linear(weight, backend="triton")
                plans.append(layer.get_plan())
            buffers.append(dict(layer.named_buffers()))
        return plans, buffers

    def run(self, product, buffers, tokens):
        """Return the operands and the parts of one call, whose only launch is listed last."""
        x = torch.empty(tokens, product.input_spec.k, dtype=BF16, device=META)
        scales = product.input_scales(buffers, tokens) or [None]
        operands = [product.activations_at(tokens).prepare(x, scale) for scale in scales]
        self.launches.clear()
        parts = product.run(buffers, operands)
        assert len(self.launches) == 1
        return operands, parts


@pytest.mark.parametrize("widths", [LLAMA_QKV, (264, 136), (4096,)], ids=str)
@pytest.mark.parametrize(
    ("target", "form", "calibrated"), [("sm120", "nvfp4", True), ("sm90", "fp8_block", False)]
)
def test_the_lists_and_the_scratch_bound_hold_on_any_gpu(target, form, calibrated, widths):
    counts = (1, 16, 17, 32, 33, 64, 65, 128, 129, 512, 513, 4096, 8192)
    lists = set()
    for sm_count in SM_COUNTS:
        runtime = Recorder(target, sm_count)
        plans, buffers = runtime.layers(widths, format=form, calibrated=calibrated)
        product = product_for(plans, runtime)
        lists.add(tuple(tuple(product.binaries(Limits(tokens))) for tokens in counts))
        for tokens in counts:
            limits = Limits(tokens)
            operands, parts = runtime.run(product, buffers, tokens)
            listed = product.binaries(limits) if len(widths) > 1 else plans[0].binaries(limits)
            assert runtime.launches[0][0] in listed
            assert product.activations_at(tokens) in product.activations_within(limits)
            assert [each.shape[1:] for each in parts] == [(tokens, n) for n in widths]
            assert len(parts[0]) <= MAX_PARTS
            tensors = [*parts, *(t for operand in operands for t in operand if t is not None)]
            assert sum(tensor.nbytes for tensor in tensors) <= product.scratch_bytes(limits)
    assert len(lists) == 1


@pytest.mark.parametrize("target", ["sm90", "sm120"])
@pytest.mark.parametrize("widths", [LLAMA_QKV, (4096,)], ids=["qkv", "o"])
def test_decode_fills_the_gpu_with_few_bytes_of_parts(target, widths):
    runtime = Recorder(target)
    plans, buffers = runtime.layers(widths)
    product = product_for(plans, runtime)
    weight_bytes = sum(tensor.nbytes for layer in buffers for tensor in layer.values())
    grids = set()
    for tokens in (1, 7, 8):
        _, parts = runtime.run(product, buffers, tokens)
        grids.add(runtime.launches[0][1])
        assert 2 * sum(each.nbytes for each in parts) <= weight_bytes / 4
    # One grid means one order of summing, so padding a batch does not change a row's bits.
    ((tiles, splits, _),) = grids
    # With 16 rows, as on Hopper with Triton 3.6, `o` has programs for 128 of the 132 SMs.
    programs_per_sm = tiles * splits / runtime.target.sm_count
    assert 0.95 <= programs_per_sm <= plans[0].spans[0].variant.programs_per_sm

    # More tokens make larger parts, so K is split only until half of the SMs have a program.
    runtime.run(product, buffers, 64)
    tiles, splits, _ = runtime.launches[0][1]
    assert runtime.target.sm_count / 2 < tiles * splits <= runtime.target.sm_count


def pending_stream(tokens, count=8, post_norm=None):
    parts = torch.empty(count, tokens, 4096, device=META)
    return Residual(torch.empty(tokens, 4096, dtype=BF16, device=META), Branch(parts, post_norm))


def test_the_norm_is_taken_only_while_its_reads_cost_less_than_a_launch():
    def takes_norm(sm_count, residual):
        runtime = Recorder(sm_count=sm_count)
        plans, buffers = runtime.layers(LLAMA_QKV)
        return product_for(plans, runtime).takes_norm(buffers, residual)

    assert takes_norm(170, pending_stream(1))
    assert not takes_norm(170, pending_stream(2))
    assert not takes_norm(48, pending_stream(1))
    assert takes_norm(170, pending_stream(2, count=2))
    assert not takes_norm(4000, pending_stream(3, count=1))


def test_the_norm_needs_no_other_binary_and_stays_within_the_scratch_bound():
    runtime = Recorder()
    plans, buffers = runtime.layers(LLAMA_QKV)
    product = product_for(plans, runtime)
    norm = Norm(torch.empty(4096, dtype=BF16, device=META), "rms", 1e-6)
    _, parts, late_norm = product.run_with_norm(buffers, pending_stream(2), norm)
    ((binary, (tiles, _, _)),) = runtime.launches
    assert [binary] == product.binaries(Limits(2))
    row_copies = tiles * 2 * 4096 * BF16.itemsize
    results = sum(each.nbytes for each in (*parts, late_norm.squares))
    assert row_copies + results <= product.scratch_bytes(Limits(2))


def test_equal_forms_of_operand_are_one_object():
    runtime = Recorder()
    product = product_for(runtime.plans(LLAMA_QKV, format="fp8_block"), runtime)
    assert product.activations_at(17) is product.activations_at(8192)
    assert [form.quantizer for form in product.activations_within(Limits())] == [None, "fp8_block"]
    assert [form.quantizer for form in product.activations_within(Limits(16))] == [None]


@pytest.mark.parametrize(
    ("first", "second", "reason"),
    [
        ({"format": "nvfp4"}, {"format": "mxfp4"}, "formats differ"),
        ({"format": "fp8_block"}, {"format": "fp8_block", "row_scales": True}, "for each row"),
        ({"format": "fp8_block"}, {"format": "fp8_block", "weight_only": True}, "token counts"),
        ({"format": "fp8_tensor"}, {"format": "fp8_tensor", "calibrated": True}, "input scale"),
    ],
)
def test_a_note_says_why_layers_run_one_by_one(first, second, reason):
    runtime = Recorder()
    plans = runtime.plans([128], **first) + runtime.plans([128], **second)
    product = product_for(plans, runtime)
    (note,) = product.notes
    assert "run one by one" in note
    assert reason in note
    # Only the scales of the weights differ there, and not the form of the input.
    shares_quantizer = "row_scales" in second
    assert (product.activations_at(4096).quantizer is not None) == shares_quantizer
    assert product.input_scales([{}, {}], 4096) == []
    assert gated_product_for(plans, "silu", runtime) is None
    assert reason in why_not_gated(plans)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {"mixed_scales": True}),
        ({}, {"weight_only": True}),
        ({"activations": "a16"}, {"activations": "a16", "calibrated": True}),
    ],
)
def test_flags_that_change_no_kernel_do_not_part_layers(first, second):
    runtime = Recorder()
    plans = [
        runtime.plan(gp.GemmSpec(128, 256, format="nvfp4", **each)) for each in (first, second)
    ]
    product = product_for(plans, runtime)
    assert product.notes == ()
    assert {binary.kernel.name for binary in product.binaries(Limits())} == {"joined_gemm"}


def test_another_back_end_gets_16_bit_rows():
    runtime = Recorder()
    plans = runtime.plans((64, 64), backend="torch", format="fp8_block", activations="quantized")
    product = product_for(plans, runtime)
    assert "runs on TorchGemm" in product.notes[0]
    assert [form.quantizer for form in product.activations_within(Limits())] == [None]
    assert product.binaries(Limits()) == []
    assert product_for(plans[:1], runtime).notes == ()


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        ([], "1 to 3 layers; got 0"),
        ([gp.GemmSpec(8, 64)] * 4, "1 to 3 layers; got 4"),
        ([gp.GemmSpec(8, 64), gp.GemmSpec(8, 128)], "same k and dtype"),
        ([gp.GemmSpec(8, 64), gp.GemmSpec(8, 64, dtype=FP16)], "same k and dtype"),
        ([gp.GemmSpec(12, 64)], "sizes that 8 divides; got gemm 12x64"),
        ([gp.GemmSpec(8, 60)], "sizes that 8 divides; got gemm 8x60"),
    ],
)
def test_layers_that_cannot_read_the_same_rows_are_refused(specs, message):
    runtime = Recorder()
    with pytest.raises(Refusal, match=message):
        product_for([runtime.plan(spec) for spec in specs], runtime)


def test_what_a_gated_product_refuses_or_leaves_to_others():
    runtime = Recorder()
    with pytest.raises(Refusal, match=r"one width; got \[64, 128\]"):
        gated_product_for(runtime.plans((64, 128)), "silu", runtime)
    with pytest.raises(Refusal, match="got 'relu2'"):
        gated_product_for(runtime.plans((64, 64)), "relu2", runtime)
    stacked = runtime.plans([2 * 96])
    quantized = runtime.plans((64, 64), format="nvfp4", activations="quantized")
    for plans, reason in (stacked, "up starts at row 96"), (quantized, "quantized at every"):
        assert gated_product_for(plans, "silu", runtime) is None
        assert reason in why_not_gated(plans)


@pytest.mark.parametrize(("target", "most"), [("sm120", 32), ("sm90", 32)])
@pytest.mark.parametrize(("widths", "k"), [(LLAMA_GATE_UP, 4096), ((16384,), 3072), ((64, 64), 64)])
def test_the_gated_product_covers_decode_on_any_gpu(target, most, widths, k):
    for sm_count in SM_COUNTS:
        runtime = Recorder(target, sm_count)
        plans, buffers = runtime.layers(widths, k)
        product = gated_product_for(plans, "silu", runtime)
        assert product.always_covers(Limits(most))
        assert not product.always_covers(Limits(most + 1))
        assert not product.covers(most + 1)
        for tokens in (1, 8, 9, 16, 17, most):
            assert product.covers(tokens)
            x = torch.empty(tokens, k, dtype=BF16, device=META)
            y = product.run(buffers, x)
            assert y.shape == (tokens, sum(widths) // 2)
            assert runtime.launches[-1][0] == product.binaries(Limits(tokens))[-1]


def test_a_narrow_mlp_with_long_rows_is_left_to_split_k_on_a_large_gpu():
    small, large = (
        gated_product_for(runtime.plans((1024, 1024), k=8192, format="fp8_block"), "silu", runtime)
        for runtime in (Recorder(sm_count=20), Recorder(sm_count=170))
    )
    assert (small.covers(1), large.covers(1)) == (True, False)
    assert small.notes == ()
    assert "only 16 of 170 SMs" in large.notes[0]
    assert not small.always_covers(Limits(1))
    assert small.binaries(Limits()) == large.binaries(Limits())


def check_machine_code(target, **options):
    runtime = Recorder(target)
    plans = runtime.plans((4096, 4096), **options)
    joined = product_for(plans, runtime).binaries(Limits(2**30))
    gated_product = gated_product_for(plans, "gelu", runtime)
    gated = [] if gated_product is None else gated_product.binaries(Limits())
    found = [f"{binary}: {fault}" for binary in joined + gated for fault in faults(binary, target)]
    assert not found, "\n".join(found)

    for binary, config in zip(joined, plans[0].configs, strict=True):
        _, code = machine_code(binary, target)
        _, gemm_code = machine_code(config.binary, target)
        assert code.loop_load_bytes == gemm_code.loop_load_bytes, binary
        assert len(code.main_loop) <= 1.1 * len(gemm_code.main_loop), binary
        if binary.pointers["hidden_ptr"] is not None:
            assert has_barrier_before_pipeline(code), binary
            # The registers of the norm's first half must not keep a program off its SM.
            threads = config.variant.programs_per_sm * 32 * binary.warps
            assert threads * round_up(code.registers, 8) <= 2**16, binary
    for binary in gated:
        # Llama's 224 programs must all fit on the GPU at once. Each program costs an SM 1 KiB more.
        build, code = machine_code(binary, target)
        assert 2 * (build.shared_bytes + 1024) <= runtime.target.shared_bytes + 1024, binary
        assert 2 * code.registers * 32 * binary.warps <= 2**16, binary


QUICK_MACHINE_CODE = [("sm120", "nvfp4", BF16, "a16")]


@pytest.mark.triton_version
@pytest.mark.parametrize(
    ("target", "form", "dtype", "activations"),
    pairwise(
        TARGETS,
        FORMATS,
        (BF16, FP16),
        ("a16", "quantized"),
        quick=lambda *case: case in QUICK_MACHINE_CODE,
    ),
)
@pytest.mark.slow
def test_joining_costs_the_main_loop_nothing(target, form, dtype, activations):
    check_machine_code(target, format=form, dtype=dtype, activations=activations)


@pytest.mark.full
@pytest.mark.triton_version
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "options",
    [
        {"format": "bf16", "k": 2896},
        {"format": "fp8_block", "k": 2896, "row_scales": True},
        {"format": "nvfp4", "k": 2896, "calibrated": True},
        {"format": "mxfp4", "k": 2912},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_machine_code_with_ragged_k_row_scales_and_stored_scales(target, options):
    check_machine_code(target, **options)


def test_measured_tiles_stay_with_the_activations_that_they_were_timed_on():
    """Beside b12x, Triton's plans start to quantize at another token count than the table says."""
    runtime = Recorder()
    plans = runtime.plans(LLAMA_QKV, format="fp8_block")
    (wide,) = product_for(plans, runtime).joined_specs
    selection = select_on(wide, runtime, "triton")
    default = selection.plan.contests(Limits(max_tokens=1))[0].default
    choice = replace(default, settings=tuple((dict(default.settings) | {"stages": 9}).items()))
    use_choices(runtime, {selection.subject: (choice,)})

    table, name = plans[0].table, "gemm.fp8_block"
    early = table.with_section(name, replace(table.sections[name], quantize_above=0))
    beside_b12x = [TritonGemm(plan.spec, runtime, early) for plan in plans]
    for layers, is_measured in (plans, True), (beside_b12x, False):
        product = product_for(layers, runtime)
        assert (product.binaries(Limits(max_tokens=1))[0].stages == 9) == is_measured
        assert bool(product.joined_specs) == is_measured
