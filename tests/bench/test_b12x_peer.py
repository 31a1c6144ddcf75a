from importlib.util import find_spec

import pytest

from glowplug.bench.cases import Case
from glowplug.bench.peers.b12x import PEERS
from glowplug.ops import AttentionSpec, GemmSpec, MoeSpec
from tests.bench.b12x_flashinfer_support import assert_ran, dry_run, find, refusal
from tests.support import FP16

pytestmark = pytest.mark.b12x

FP8, NVFP4 = {"format": "fp8_block"}, {"format": "nvfp4", "calibrated": True}

# Shapes of `tests/backends/b12x`, so that its binaries serve here too.
TAKEN = {
    "fp8": ("b12x", Case(GemmSpec(256, 384, **FP8), 3)),
    "nvfp4": ("b12x", Case(GemmSpec(200, 256, **NVFP4, dtype=FP16), 130)),
    "a16": ("b12x a16", Case(GemmSpec(200, 160, format="nvfp4"), 5)),
    "decode": ("b12x", Case(AttentionSpec(8, 2, 128), 1, 3, 200)),
    "extend": ("b12x", Case(AttentionSpec(8, 2, 128, page_size=128), 70, 2, 200)),
    "moe few": ("b12x", Case(MoeSpec(8, 256, 192, 4, **NVFP4), 2)),
    "moe many": ("b12x", Case(MoeSpec(8, 256, 192, 4, **NVFP4), 33)),
}
REFUSED = {
    "bf16": ("b12x", Case(GemmSpec(128, 128), 1), "no kernel for bf16"),
    "fp8 n": ("b12x", Case(GemmSpec(192, 128, **FP8), 1), "n to be a multiple of 128, got 192"),
    "nvfp4 k": ("b12x", Case(GemmSpec(128, 64, **NVFP4), 1), "k to be a multiple of 128, got 64"),
    "no scale": ("b12x", Case(GemmSpec(128, 128, format="nvfp4"), 1), "calibrated"),
    "a16 fp8": ("b12x a16", Case(GemmSpec(128, 128, **FP8), 1), "no kernel for fp8_block"),
    "a16 k": ("b12x a16", Case(GemmSpec(128, 48, **NVFP4), 1), "k to be a multiple of 32"),
    "a16 fp16": ("b12x a16", Case(GemmSpec(128, 128, **NVFP4, dtype=FP16), 1), "only bfloat16"),
    "head": ("b12x", Case(AttentionSpec(2, 2, 64), 1, 1, 9), "head_dim"),
    "page": ("b12x", Case(AttentionSpec(2, 2, 128, page_size=16), 1, 1, 9), "page_size"),
    "scale": ("b12x", Case(AttentionSpec(2, 2, 128, scale=0.1), 1, 1, 9), "softmax scale"),
    "cache": ("b12x", Case(AttentionSpec(2, 2, 128, kv_dtype=FP16), 1, 1, 9), "queries' dtype"),
    "decode fp16": ("b12x", Case(AttentionSpec(2, 2, 128, dtype=FP16), 1, 1, 9), "only bfloat16"),
    "moe fp8": ("b12x", Case(MoeSpec(2, 128, 128, 1, **FP8), 1), "no kernel for fp8_block"),
    "moe width": ("b12x", Case(MoeSpec(2, 128, 48, 1, **NVFP4), 1), "intermediate_size"),
    "moe no scale": ("b12x", Case(MoeSpec(2, 128, 128, 1, format="nvfp4"), 1), "calibrated"),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    if find_spec("b12x") is None:
        pytest.skip("b12x is not installed")
    folder = tmp_path_factory.mktemp("b12x")
    return dry_run("b12x_dry_run", folder, GLOWPLUG_B12X=1)


@pytest.mark.parametrize("key", TAKEN)
def test_call_compiles_and_means_the_problem(outcomes, key):
    assert_ran(outcomes[key])


@pytest.mark.parametrize("key", REFUSED)
def test_refuses_what_it_cannot_take(outcomes, key):
    assert REFUSED[key][2] in outcomes[key].get("reason", ""), outcomes[key]


def test_moe_weights_do_not_pile_up(outcomes):
    assert outcomes["first weights freed"]


def test_a_missing_library_or_gpu_is_the_reason():
    name, case = next(iter(TAKEN.values()))[:2]
    assert "b12x needs SM120 or SM121" in refusal(find(PEERS, name, case), case)
