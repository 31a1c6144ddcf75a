"""The router kernel, against a choice of experts made in plain Python."""

import math

import pytest
import torch

import glowplug as gp
from glowplug.backends.base import Refusal
from glowplug.backends.triton.activations import Activations
from glowplug.backends.triton.block.norms import AddNorm
from glowplug.backends.triton.block.router import TokenRouter
from glowplug.jit.runtime import offline_runtime, runtime_for
from glowplug.ops.block import Branch, Norm, Residual, Router
from tests.backends.triton.cases import VALUE_TARGETS, marked
from tests.backends.triton.test_machine_code import (
    faults,
    has_barrier_before_pipeline,
    machine_code,
)
from tests.support import BF16, FP16, TARGETS, pairwise


def token_router(where, experts, hidden, top_k, dtype=BF16, renormalize=True):
    spec = gp.MoeSpec(experts, hidden, 16, top_k, dtype=dtype)
    runtime = (
        offline_runtime(gp.Target.parse(where)) if isinstance(where, str) else runtime_for(where)
    )
    return TokenRouter(spec, renormalize, runtime)


def run(device, x, weight, bias, top_k, renormalize=True):
    launcher = token_router(device, *weight.shape, top_k, x.dtype, renormalize)
    router = Router(weight.to(device), None if bias is None else bias.to(device))
    ids, weights = launcher.run(router, x.to(device))
    return ids.cpu(), weights.cpu()


def exact_values(*shape, dtype=BF16):
    """Random multiples of 1/16. Sums of their products are exact in float32, in any order."""
    return (torch.randint(-15, 16, shape) / 16).to(dtype)


def check(device, x, weight, bias, top_k, renormalize=True):
    ids, weights = run(device, x, weight, bias, top_k, renormalize)
    exact = x.double() @ weight.double().T + (0 if bias is None else bias.double())
    for token, logits in enumerate(exact.to(x.dtype).tolist()):
        # The sort is stable, so of equal logits the lower expert comes first.
        chosen = sorted(range(len(logits)), key=lambda expert: -logits[expert])[:top_k]
        assert ids[token].tolist() == chosen
        exponentials = [math.exp(logit - max(logits)) for logit in logits]
        expected = [exponentials[expert] for expert in chosen]
        total = sum(expected if renormalize else exponentials)
        assert weights[token].tolist() == pytest.approx([e / total for e in expected], rel=1e-4)


# Experts, hidden size and top-k. They reach each tile, and the edges of some.
SHAPES = (
    (1, 8, 1),
    (8, 1800, 2),
    (17, 256, 17),
    (32, 1544, 4),
    (60, 904, 4),
    (128, 520, 8),
    (160, 328, 6),
    (512, 136, 10),
)


@pytest.mark.kernel
@pytest.mark.triton_version
@pytest.mark.parametrize(
    ("target", "shape", "dtype"),
    marked(
        pairwise(VALUE_TARGETS, SHAPES, (BF16, FP16), quick=lambda t, *_: t in ("sm120", "gpu")),
        simulated=[("sm120", (128, 520, 8), BF16)],
    ),
)
def test_ids_and_weights(device, launched, shape, dtype):
    experts, hidden, top_k = shape
    weight, bias = exact_values(experts, hidden, dtype=dtype), exact_values(experts, dtype=dtype)
    check(device, exact_values(1, hidden, dtype=dtype), weight, None, top_k)
    check(device, exact_values(17, hidden, dtype=dtype), weight, bias, top_k, renormalize=False)
    assert len(launched) == 2
    assert launched[0] is launched[1]


@pytest.mark.kernel
@pytest.mark.parametrize(("tokens", "has_bias"), [(15, True), (16, False), (50, True)])
def test_token_counts_and_strided_rows(device, tokens, has_bias):
    x = exact_values(tokens, 96).to(device)[:, 16:56]
    bias = exact_values(25)[1:] if has_bias else None
    ids, weights = run(device, x, weight := exact_values(24, 40), bias, 3)
    check(device, x.cpu().contiguous(), weight, bias, 3)
    torch.testing.assert_close((ids, weights), run(device, x.contiguous(), weight, bias, 3))


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("logits", "chosen"),
    [
        ([0, 0, 0, 0], [0, 1, 2]),
        ([-3, -1, -2, -1], [1, 3, 2]),
        # In bfloat16, 257 is 256.
        ([256, 257, 258, 1], [2, 0, 1]),
    ],
)
def test_ties_go_to_the_lower_expert(device, logits, chosen):
    weight = torch.zeros(4, 8, dtype=BF16)
    weight[:, 0] = torch.tensor(logits) // 2 * 2
    weight[:, 1] = torch.tensor(logits) % 2
    ids, _ = run(device, torch.ones(1, 8, dtype=BF16), weight, None, 3)
    assert ids.tolist() == [chosen]


@pytest.mark.kernel
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("renormalize", [True, False])
def test_a_row_that_is_not_finite_gets_valid_ids_and_harms_no_other(device, dtype, renormalize):
    x, weight = exact_values(7, 64, dtype=dtype), exact_values(11, 64, dtype=dtype)
    weight[:, 0] = 1
    clean = run(device, x, weight, None, 5, renormalize)
    x[1] = torch.nan
    x[2, 0] = torch.inf
    x[3, 0] = -torch.inf
    x[4] = torch.inf
    x[5] = -torch.nan
    ids, weights = run(device, x, weight, None, 5, renormalize)
    for row in ids.tolist():
        assert len(set(row) & set(range(11))) == 5
    assert weights[1:6].isnan().all()
    assert torch.equal(ids[[0, 6]], clean[0][[0, 6]])
    assert torch.equal(weights[[0, 6]], clean[1][[0, 6]])


@pytest.mark.kernel
@pytest.mark.triton_version
@pytest.mark.parametrize(
    ("target", "shape", "dtype"),
    marked(
        pairwise(
            VALUE_TARGETS,
            ((128, 520, 8), (8, 2048, 2), (32, 2880, 4), (160, 328, 6), (16, 7168, 2)),
            (BF16, FP16),
            quick=lambda target, shape, _: target in ("sm120", "gpu") and shape[0] == 128,
        ),
        simulated=[("sm120", (128, 520, 8), BF16)],
    ),
)
def test_with_the_norm_one_launch_gives_the_bits_of_two(device, launched, shape, dtype):
    experts, hidden, top_k = shape

    def random(*sizes, dtype=dtype):
        return torch.randn(sizes).to(device, dtype)

    launcher = token_router(device, experts, hidden, top_k, dtype)
    spec = gp.GemmSpec(8, hidden, dtype=dtype)
    add_norm = AddNorm(spec, Activations(spec, runtime_for(device)))
    router = Router(random(experts, hidden) / hidden**0.5, random(experts))
    post_norm = Norm(random(hidden), "rms_plus_one", 1e-3)
    cases = (
        (Residual(random(1, hidden)), "rms_float32"),
        (Residual(random(1, hidden), Branch(random(7, 1, hidden, dtype=torch.float32))), "rms"),
        (
            Residual(
                random(3, 2 * hidden)[:, hidden:], Branch(random(2, 3, hidden), post_norm, 0.3)
            ),
            "rms_plus_one",
        ),
    )
    for residual, kind in cases:
        norm = Norm(random(hidden), kind, 1e-5)
        stream, _, rows = add_norm.run(residual, norm, (), keep_rows=True)
        expected = stream, rows, *launcher.run(router, rows)
        launched.clear()
        results = launcher.run_with_norm(router, residual, norm)
        assert launched == [launcher.binary]
        torch.testing.assert_close(results, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("shape", "reason"),
    [
        ((513, 64, 2), "at most 512 experts; got 513"),
        ((4, 64, 5), "cannot choose 5 of 4 experts"),
        ((4, 60, 2), "multiple of 8; it is 60"),
        ((4, 16392, 2), "rows of up to 16384 values; got 16392"),
    ],
)
def test_refusals(shape, reason):
    with pytest.raises(Refusal, match=reason):
        token_router("sm120", *shape)


@pytest.mark.triton_version
@pytest.mark.parametrize(
    ("target", "experts", "dtype"),
    pairwise(
        TARGETS,
        (8, 32, 64, 128, 256, 512),
        (BF16, FP16),
        quick=lambda *case: case in (("sm120", 128, BF16), ("sm90", 32, BF16)),
    ),
)
def test_machine_code(target, experts, dtype):
    binary = token_router(target, experts, 2048, 2, dtype).binary
    assert not list(faults(binary, target))
    build, code = machine_code(binary, target)
    assert code.mma
    assert code.pipelined
    assert has_barrier_before_pipeline(code)
    assert binary.constants["PDL"] == (target != "sm89")
    tile_bytes = binary.constants["BLOCK_EXPERTS"] * binary.constants["BLOCK_K"] * dtype.itemsize
    assert code.loop_load_bytes[16] * 16 * 32 * binary.warps >= tile_bytes
    # One program streams the whole weight, so much of it must be in flight.
    assert build.shared_bytes >= 64 * 1024
