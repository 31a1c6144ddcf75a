"""Tuning on a real card, with its real timer."""

import os
import time

import pytest
import torch

import glowplug as gp
from glowplug.backends import triton, vendor
from glowplug.backends.base import Refusal
from glowplug.backends.choices import choices_in_force
from glowplug.jit.runtime import default_runtime
from glowplug.models import read_model
from glowplug.ops.limits import Limits
from glowplug.ops.samples import CallSize
from glowplug.selection import select_on, use_choices
from glowplug.tuning.entrants import Entrant
from glowplug.tuning.timing import GraphTimer
from glowplug.tuning.workbench import Workbench

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.gpu_timer,
    pytest.mark.skipif(
        "PYTEST_XDIST_WORKER" in os.environ, reason="timing needs the GPU to itself"
    ),
]

BUDGET_SECONDS = 30
ALLOWED_SLOWDOWN = 1.05
# Tuning times the ends of its ranges, which are powers of two. Three of these lie between them.
TOKENS = (1, 8, 16, 32, 48, 64, 128, 256, 384, 512, 1024, 2048, 3000, 4096, 8192)
# What may stay allocated: cuBLAS keeps a workspace for each stream that it has run on.
WORKSPACE_BYTES = 2**27


@pytest.fixture
def runtime():
    runtime = default_runtime()
    yield runtime
    use_choices(runtime, dict.fromkeys(choices_in_force(runtime), ()))


def llama_for(target):
    """Return Llama-3.1-8B in the format for which this card has the vendor's best kernel."""
    if target.arch >= 100:
        return read_model("llama-3.1-8b", quantize="nvfp4", activations="quantized")
    return read_model("llama-3.1-8b", quantize="fp8_block" if target.arch == 90 else "fp8_channel")


def slow_calls(spec, runtime, timer, token_counts):
    """Yield each call that is too much slower than Triton's default or the vendor route."""
    selection, limits = select_on(spec, runtime, "auto"), Limits(max(token_counts))
    rivals = [triton.plan(spec, runtime)]
    rivals[0].warmup_unit(limits).compile()
    try:
        rivals.append(vendor.plan(rivals[0]))
    except Refusal:
        pass
    else:
        rivals[1].warmup_unit_from(1, limits.tokens, limits).compile()

    workbench = Workbench(Entrant(selection, runtime, num_layers=1), timer)
    for tokens in token_counts:
        quantized = selection.route_for(tokens).activations == "quantized"
        tuned, *others = (
            workbench.measure(plan, CallSize(tokens), quantized).timing
            for plan in (selection.plan, *rivals)
        )
        best = min(others, key=lambda timing: timing.time_us)
        if tuned.time_us > ALLOWED_SLOWDOWN * best.time_us and tuned.low_us > best.high_us:
            yield f"{spec} at {tokens} tokens: {tuned.time_us} us, against {best.time_us}"


def test_after_30_s_no_shape_is_5_percent_slower_than_triton_or_the_vendor(runtime, tmp_path):
    model = llama_for(runtime.target)
    # This brings the defaults' binaries from the usual cache into memory.
    gp.warm_up(model)
    allocated = torch.cuda.memory_allocated()
    report = gp.warm_up(model, tune=BUDGET_SECONDS, cache_dir=tmp_path)
    print(report.tuning)
    # A wave of compiles may take longer than the one before it.
    assert report.tuning.seconds < 1.15 * BUDGET_SECONDS
    assert torch.cuda.memory_allocated() - allocated <= WORKSPACE_BYTES
    assert [str(each) for each in report.tuning.dropped if "wrong answer" in each.reason] == []

    start = time.perf_counter()
    with gp.freeze():
        again = gp.warm_up(model, tune=BUDGET_SECONDS, cache_dir=tmp_path)
    assert (again.tuning.timed, again.tuning.not_timed, again.compiled) == (0, None, 0)
    assert time.perf_counter() - start < BUDGET_SECONDS / 10

    specs = {group.spec for group in model.layers if group.spec.op == "gemm"}
    quantized = [spec for spec in specs if spec.format != "bf16"]
    assert len(quantized) >= 4
    timer = GraphTimer(runtime.device)
    assert [call for spec in quantized for call in slow_calls(spec, runtime, timer, TOKENS)] == []
