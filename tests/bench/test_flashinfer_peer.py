import sys
from functools import cache
from importlib.util import find_spec

import pytest

from glowplug.bench.cases import Case
from glowplug.bench.peers.flashinfer import NAME, PEERS
from glowplug.ops import AttentionSpec, GemmSpec, MoeSpec
from tests.bench.b12x_flashinfer_support import assert_ran, dry_run, find, pretend, refusal
from tests.support import FP16

FP8, NVFP4 = {"format": "fp8_block"}, {"format": "nvfp4", "calibrated": True}
HOPPER, BLACKWELL = ("sm90",), ("sm100", "sm120")
ALL = HOPPER + BLACKWELL

TAKEN = {
    "fp8": (ALL, Case(GemmSpec(256, 384, **FP8), 3)),
    "fp8 tall": (ALL, Case(GemmSpec(256, 384, **FP8), 257)),
    "nvfp4": (BLACKWELL, Case(GemmSpec(200, 160, **NVFP4, dtype=FP16), 130)),
    "decode": (ALL, Case(AttentionSpec(6, 2, 64, page_size=16, scale=0.3), 1, 3, 48)),
    "prefill": (ALL, Case(AttentionSpec(8, 2, 128, dtype=FP16), 70, 2, 200)),
    "moe bf16": (ALL, Case(MoeSpec(4, 128, 64, 2), 5)),
    "moe fp8": (HOPPER, Case(MoeSpec(4, 256, 384, 2, **FP8), 5)),
    "moe nvfp4": (BLACKWELL, Case(MoeSpec(4, 256, 192, 2, **NVFP4), 5)),
}
REFUSED = {
    "bf16": (HOPPER, Case(GemmSpec(128, 128), 1), "no kernel for bf16"),
    "fp8 fp16": (HOPPER, Case(GemmSpec(128, 128, **FP8, dtype=FP16), 1), "only bfloat16"),
    "fp8 n": (BLACKWELL, Case(GemmSpec(192, 128, **FP8), 1), "n to be a multiple of 128, got 192"),
    "row scales": (HOPPER, Case(GemmSpec(256, 128, **FP8, row_scales=True), 1), "scale per row"),
    "nvfp4 card": (HOPPER, Case(GemmSpec(128, 128, **NVFP4), 1), "nvfp4 GEMM needs SM100"),
    "nvfp4 k": (BLACKWELL, Case(GemmSpec(128, 48, **NVFP4), 1), "k to be a multiple of 32"),
    "no scale": (BLACKWELL, Case(GemmSpec(128, 128, format="nvfp4"), 1), "calibrated"),
    "head": (HOPPER, Case(AttentionSpec(2, 2, 80), 1, 1, 9), "head_dim"),
    "cache": (HOPPER, Case(AttentionSpec(2, 2, 64, kv_dtype=FP16), 1, 1, 9), "queries' dtype"),
    "moe fp8 card": (BLACKWELL, Case(MoeSpec(2, 128, 128, 1, **FP8), 1), "MoE needs SM90"),
    "moe fp8 width": (HOPPER, Case(MoeSpec(2, 128, 192, 1, **FP8), 1), "intermediate_size"),
    "moe nvfp4 card": (HOPPER, Case(MoeSpec(2, 128, 128, 1, **NVFP4), 1), "MoE needs SM100"),
    "moe nvfp4 width": (BLACKWELL, Case(MoeSpec(2, 128, 48, 1, **NVFP4), 1), "intermediate_size"),
}


def on_each_card(table):
    return [(card, key) for key, (cards, *_) in table.items() for card in cards]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    if find_spec("flashinfer") is None:
        pytest.skip("flashinfer-python is not installed")

    @cache
    def on(card):
        folder = tmp_path_factory.mktemp("flashinfer")
        return dry_run(
            *("flashinfer_dry_run", folder, card),
            FLASHINFER_CUDA_ARCH_LIST=f"{card[2:-1]}.{card[-1]}a",
            CUTE_DSL_ARCH=f"sm_{card[2:]}a",
            FLASHINFER_WORKSPACE_BASE=folder,
            FLASHINFER_NO_DOWNLOAD=1,
            CUDA_VISIBLE_DEVICES="",
        )

    return on


@pytest.mark.parametrize(("card", "key"), on_each_card(TAKEN))
def test_call_is_accepted_and_means_the_problem(outcomes, card, key):
    assert_ran(outcomes(card)[key])


@pytest.mark.parametrize(("card", "key"), on_each_card(REFUSED))
def test_refuses_what_it_cannot_take(outcomes, card, key):
    outcome = outcomes(card)[key]
    assert REFUSED[key][2] in outcome.get("reason", ""), outcome


@pytest.fixture(params=["fp8", "decode", "moe bf16"])
def reason(request):
    _, case = TAKEN[request.param]
    return lambda: refusal(find(PEERS, NAME, case), case)


@pytest.fixture
def broken(tmp_path, monkeypatch):
    (tmp_path / "flashinfer.py").write_text("raise OSError('no libcudart')")
    monkeypatch.syspath_prepend(tmp_path)


def test_absent(reason, monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    assert reason() == "flashinfer-python is not installed"


def test_wrong_device(reason, broken):
    assert reason().endswith("cpu is no NVIDIA GPU")


def test_broken(reason, broken, monkeypatch):
    pretend(monkeypatch, "h100")
    assert reason() == "FlashInfer fails to import: OSError: no libcudart"
