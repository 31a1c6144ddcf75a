"""With b12x installed and no GPU: selection, and building its binaries in worker processes."""

import json
import os
import shutil
import sys

import pytest
import torch

import glowplug as gp
from glowplug.backends import b12x
from tests.backends.b12x.conftest import needs_b12x
from tests.support import SHARED, needs_shared, python

pytestmark = [pytest.mark.b12x, needs_b12x]
SPEC = gp.GemmSpec(128, 256, format="fp8_block")
PROFILE = """version = 1
[[blocks]]
count = 2
layers = [{ op = "gemm", n = 128, k = 256, format = "fp8_block" }]
"""
# A process that stands for the GPU. It gets no help from workers, and counts b12x's own compiles.
SERVER = """
import sys, glowplug as gp
from glowplug.backends.b12x import dry_run, pool
record = dry_run.enter(gp.Target.parse("dgx-spark"))
pool._build_for = None
gp.warm_up(sys.argv[1], max_tokens=2, cache_dir=sys.argv[2])
print(len(record.compiled), sum(path is not None for _, path in record.launches))
"""


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.delenv("B12X_COMPILE_CACHE_DIR")
    (tmp_path / "model.toml").write_text(PROFILE)
    return tmp_path / "cache"


def test_the_probe_and_the_getters():
    assert gp.has_b12x()
    assert (b12x.probe("sm121").state, b12x.probe("sm121").reason) == ("usable", None)
    names = {
        name: getattr(b12x, name)().__name__ for name in b12x.__all__ if name.startswith("get_")
    }
    assert names == {
        "get_b12x_blockscaled": "b12x.gemm.blockscaled",
        "get_b12x_dense_mla": "b12x.attention.dense_mla",
        "get_b12x_fused_moe": "b12x.moe.fused_moe",
        "get_b12x_intrinsics": "b12x._lib.intrinsics",
        "get_b12x_mxfp8_linear": "b12x.gemm.mxfp8_linear",
        "get_b12x_paged_attention": "b12x.attention.paged",
        "get_b12x_tensor_fp8_linear": "b12x.gemm.tensor_fp8_linear",
    }


def test_b12x_is_imported_only_for_its_own_gpus():
    code = (
        "import sys, glowplug as gp; gp.has_b12x(); gp.select(gp.AttentionSpec(4, 1, 128), 'h100')"
    )
    assert python("-c", f"{code}; print('b12x' in sys.modules)").stdout.strip() == "False"


def test_our_swizzle_is_b12xs():
    from glowplug.backends.swizzle import swizzle

    scales = torch.randint(0, 127, (3, 200, 10), dtype=torch.uint8).view(torch.float8_e4m3fn)
    theirs = b12x.get_b12x_intrinsics().swizzle_block_scale(scales)
    assert torch.equal(swizzle(scales).view(torch.uint8), theirs.view(torch.uint8))


@needs_shared
def test_explain_shows_what_b12x_takes(glowplug):
    status, out, _ = glowplug("explain", SHARED / "configs/Qwen3-30B-A3B-NVFP4", "--json")
    layers = json.loads(out)["layers"]
    taken = {
        (layer["op"], layer["spec"].get("format")) for layer in layers if not layer["rejected"]
    }
    assert status == 0
    assert taken == {("gemm", "nvfp4"), ("moe", "nvfp4"), ("attention", None)}
    assert {layer["backend"] for layer in layers} == {"b12x", "torch"}


def test_a_cache_built_offline_serves_another_process(glowplug, own_cache, monkeypatch):
    model = own_cache.with_name("model.toml")

    def warm(folder, target="dgx-spark"):
        arguments = "--target", target, "--max-tokens", 2, "--cache-dir", folder, "--jobs", 1
        status, out, err = glowplug("warmup", model, *arguments, "--json")
        assert status == 0
        return json.loads(out), err

    cold, err = warm(own_cache)
    objects = list(own_cache.glob("b12x/*/*.o"))
    assert "only cards with 48 SMs" in err
    assert cold["compiled"] == cold["binaries"] == len(objects) + 2 > 2
    assert all(b"sm_121a" in path.read_bytes() for path in objects)
    assert "B12X_COMPILE_CACHE_DIR" not in os.environ

    moved, bundle = own_cache.with_name("moved"), own_cache.with_name("bundle.zip")
    assert glowplug("cache", "export", bundle, "--cache-dir", own_cache)[0] == 0
    assert glowplug("cache", "import", bundle, "--cache-dir", moved, "--strict")[0] == 0
    shutil.rmtree(own_cache)
    assert python("-c", SERVER, model, moved).stdout.split() == ["0", "2"]

    # From here on, any worker fails.
    monkeypatch.setattr(sys, "executable", shutil.which("false"))
    again, err = warm(moved, "sm121")
    assert (again["details"][0]["deferred"], again["binaries"]) == (None, cold["binaries"])
    next(moved.glob("b12x/*/*.o")).write_bytes(b"")
    damaged, err = warm(moved)
    assert "ended with status 1" in damaged["details"][0]["deferred"]
    assert "b12x gemm 128x256 fp8_block will compile on the GPU" in err
    flags = "--target", "dgx-spark", "--max-tokens", 2, "--cache-dir", moved, "--strict"
    assert glowplug("warmup", model, *flags)[0] == 1


def test_meta_layers_keep_count_of_buckets(own_cache, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/no/such/python")
    with gp.offline("sm120"), torch.device("meta"):
        experts = [gp.quantize(torch.empty(4, 128, 128), "nvfp4") for _ in range(3)]
        linear, moe = (
            gp.Linear(gp.quantize(torch.empty(128, 256), "fp8_block")),
            gp.MoE(*experts, top_k=2),
        )
        attention = gp.PagedAttention(8, 2, 128, backend="b12x")
        report = gp.warm_up([linear, moe, attention], max_tokens=20, max_seqs=3, max_seq_len=128)
        assert all("cannot start" in unit.deferred for unit in report.units)

        def call(layer, tokens):
            x, index = torch.empty(tokens, 256).bfloat16(), torch.empty(tokens + 1, 2).int()
            if layer is attention:
                cache = x.new_empty(9, 64, 2, 128)
                tables = index[1:], index[1:, 0], index[:, 0]
                return layer(x.new_empty(tokens, 8, 128), cache, cache, *tables, 1)
            return layer(x) if layer is linear else layer(x[:, :128], index[1:], index[1:].float())

        with gp.freeze():
            for layer in linear, moe, attention:
                assert [len(call(layer, tokens)) for tokens in (1, 3)] == [1, 3]
                with pytest.raises(gp.LateCompileError, match="b12x"):
                    call(layer, 33)
