"""The probe, limits, layouts and buckets. None of this needs b12x."""

import json
import math
import random
import sys
import threading

import pytest
import torch

import glowplug as gp
from glowplug.backends import b12x
from glowplug.backends.b12x import cache, library, pool
from glowplug.backends.row_layout import RowMajorLayout
from glowplug.backends.swizzle import swizzle
from glowplug.cache.base import BuildContext
from glowplug.jit.runtime import offline_runtime
from glowplug.ops.limits import Limits
from tests.support import FP16, experts, weight

FP8, NVFP4 = {"format": "fp8_block"}, {"format": "nvfp4", "calibrated": True}
OPS = ("gemm/blockscaled", "attention/paged", "moe/fused_moe")
EMPTY_OPS = {f"{name}.py": "" for name in ("__init__", "preparation", *OPS)}
INSTALLATIONS = {
    "none": (None, "absent", "not installed", False),
    "bare folder": ({}, "broken", "is a folder with no package", False),
    "no libcuda": ({"__init__.py": "raise OSError('libcuda.so.1')"}, "broken", "libcuda.so", True),
    "exits": ({"__init__.py": "raise SystemExit(3)"}, "broken", "SystemExit: 3", True),
    "no cutlass": (EMPTY_OPS | {"preparation.py": "import cutlas"}, "broken", "'cutlas'", True),
    "1.3": ({"__init__.py": ""}, "unsupported version", "lacks b12x.preparation", True),
    "renamed": (EMPTY_OPS, "unsupported version", "lacks b12x.gemm.blockscaled.mm", True),
}


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Hide the real b12x, if there is one, and put these files in its place."""

    def forget():
        library._probe_installation.cache_clear()
        return {
            name: sys.modules.pop(name)
            for name in list(sys.modules)
            if name.split(".")[0] == "b12x"
        }

    def write(files):
        if files is None:
            sys.modules["b12x"] = None
            return
        for name, text in {"notes.txt": "", **files}.items():
            (tmp_path / "b12x" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "b12x" / name).write_text(text)
        from importlib.machinery import PathFinder

        class Finder:
            @staticmethod
            def find_spec(name, path=None, target=None):
                return PathFinder.find_spec(name, [str(tmp_path)]) if name == "b12x" else None

        monkeypatch.setattr(sys, "meta_path", [Finder, *sys.meta_path])

    real = forget()
    yield write
    forget()
    sys.modules.update(real)


@pytest.mark.parametrize("name", INSTALLATIONS)
def test_without_a_working_b12x_triton_runs_and_says_why(install, glowplug, name):
    files, state, reason, installed = INSTALLATIONS[name]
    install(files)
    assert gp.has_b12x() == installed
    assert b12x.probe("sm120").state == state
    assert b12x.get_b12x_mxfp8_linear() is None
    status, out, _ = glowplug("explain", "qwen3-30b-a3b-fp8", "--target", "sm120", "--json")
    layers = [layer for layer in json.loads(out)["layers"] if layer["spec"].get("format") != "bf16"]
    assert status == 0
    assert {layer["op"] for layer in layers} == {"gemm", "attention", "moe"}
    for layer in layers:
        assert layer["backend"] == "triton"
        assert reason in layer["rejected"]["b12x"]
        assert ("it would take this layer" in layer["rejected"]["b12x"]) == (layer["op"] != "moe")
    with gp.offline("sm120"), torch.device("meta"):
        w = gp.quantize(torch.empty(256, 256), "fp8_block")
        linear = gp.Linear(w)
        gp.warm_up(linear, max_tokens=1)
        with gp.freeze():
            assert linear(torch.empty(1, 256, dtype=torch.bfloat16)).shape == (1, 256)
        with pytest.raises(ValueError, match=reason):
            gp.Linear(w, backend="b12x")


def test_other_gpus_and_the_switch(monkeypatch):
    assert b12x.probe("h100").reason == "b12x needs SM120 or SM121; h100 is SM90"
    assert b12x.probe("sm100").state == b12x.probe(None).state == "unsupported GPU"
    monkeypatch.setenv("GLOWPLUG_B12X", "Off")
    assert "GLOWPLUG_B12X" in gp.select(gp.AttentionSpec(4, 1, 128), "sm120").rejected["b12x"]


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        (gp.GemmSpec(576, 256, **FP8), "N to be a multiple of 128; it is 576"),
        (gp.GemmSpec(256, 2880, **NVFP4), "K to be a multiple of 128; it is 2880"),
        (gp.GemmSpec(100, 256, **NVFP4), "N to be a multiple of 8"),
        (gp.GemmSpec(256, 48, format="nvfp4"), "K to be a multiple of 32"),
        (gp.GemmSpec(256, 256, **FP8, row_scales=True), "differ by row"),
        (gp.GemmSpec(256, 256, **FP8, activations="a16"), "a16 was asked for"),
        (gp.GemmSpec(256, 256, **FP8, weight_only=True), "quantizes weights only"),
        (gp.GemmSpec(256, 256, **NVFP4, mixed_scales=True), "global scales differ"),
        (gp.GemmSpec(256, 256, format="nvfp4", activations="quantized"), "stored input scale"),
        (gp.GemmSpec(256, 256, format="nvfp4", dtype=FP16), "bfloat16 for 16-bit activations"),
        (gp.MoeSpec(8, 256, 128, 2, **FP8), "no moe kernel for fp8_block"),
        (gp.MoeSpec(8, 256, 80, 2, **NVFP4), "intermediate_size to be a multiple of 64"),
        (gp.MoeSpec(8, 192, 64, 2, **NVFP4), "hidden_size to be a multiple of 128"),
        (gp.MoeSpec(8, 256, 64, 9, **NVFP4), "top_k to be at most 8"),
        (gp.MoeSpec(8, 256, 64, 2, **NVFP4, dtype=FP16), "needs bfloat16"),
        (gp.MoeSpec(8, 256, 64, 2, **NVFP4, mixed_scales=True), "global scales differ"),
        (gp.AttentionSpec(8, 2, 64), "head size of 128, 192 or 256; it is 64"),
        (gp.AttentionSpec(8, 2, 128, page_size=16), "page size of 64 or 128; it is 16"),
        (gp.AttentionSpec(8, 2, 128, scale=0.1), "softmax scale"),
        (gp.AttentionSpec(8, 2, 128, softcap=50), "no soft-capping"),
        (gp.AttentionSpec(8, 2, 192, page_size=128), "page size of 64 for heads of 192"),
        (gp.GemmSpec(256, 256, format="fp8_channel"), "no gemm kernel for fp8_channel"),
        (gp.GemmSpec(256, 256, format="fp8_tensor"), "stored input scale"),
        (gp.GemmSpec(256, 256, format="mxfp4"), "needs quantized activations for mxfp4"),
        (gp.GemmSpec(256, 384, format="mxfp4", activations="quantized"), "multiple of 256"),
        (gp.GemmSpec(256, 160, format="mxfp8"), "multiple of 128"),
        (gp.MoeSpec(8, 256, 64, 2, format="mxfp4", bias=True), "no expert biases"),
        (gp.MoeSpec(8, 256, 64, 2, "gelu", **NVFP4), "no gated gelu"),
        (gp.MoeSpec(8, 256, 64, 2, format="mxfp4", activations="quantized"), "mxfp4 activations"),
        (gp.AttentionSpec(8, 2, 128, dtype=FP16), "needs bfloat16"),
    ],
    ids=str,
)
def test_triton_runs_what_b12x_refuses(spec, reason):
    choice = gp.select(spec, "sm120")
    assert choice.backend == "triton"
    assert reason in choice.rejected["b12x"]


def test_a_layer_knows_whether_its_global_scales_differ():
    dense = [torch.randn(2, 64, 128), 2 * torch.randn(2, 64, 128)]
    down = weight("nvfp4", 2, 128, 64)
    for parts, mixed in (
        (gp.quantize(dense, "nvfp4"), False),
        ([gp.quantize(d, "nvfp4") for d in dense], True),
    ):
        assert gp.MoE(*parts, down, top_k=1).spec.mixed_scales == mixed
        layer = gp.Linear(gp.QuantizedWeight.cat(parts)[0])
        assert layer.spec.mixed_scales == mixed
    loaded = gp.Linear(weight("nvfp4", 128, 128))
    loaded.load_state_dict(layer.state_dict())
    assert loaded.spec.mixed_scales


def test_the_swizzle_follows_its_formula():
    scales = torch.randint(0, 256, (200, 10), dtype=torch.uint8)
    flat = swizzle(scales).flatten()
    r, c = torch.meshgrid(torch.arange(200), torch.arange(10), indexing="ij")
    at = (r // 128 * 3 + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4
    assert torch.equal(flat[at], scales)
    assert flat.sum() == scales.sum()


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("form", ["nvfp4", "mxfp4"])
def test_layouts_round_trip_and_share_no_storage(form, seed):
    draw, calibrated = random.Random(seed).randint, form == "nvfp4" and bool(seed % 2)
    sizes = draw(1, 3), 64 * draw(1, 5), 64 * draw(1, 3)
    _, _, down = experts(form, *sizes, calibrated=calibrated)
    layout, w = RowMajorLayout(form, one_scale=True), down[0].rows(slice(draw(0, 60), None))
    packed = layout.pack_layer({"weight": w})
    # A layer copies the values itself, if it is to keep them.
    own = [tensor for name, tensor in packed.items() if not name.endswith("values")]
    addresses = {tensor.untyped_storage().data_ptr() for tensor in own}
    given = {tensor.untyped_storage().data_ptr() for tensor in w.tensors().values()}
    assert len(addresses - given) == len(own)
    unpacked = layout.unpack_layer(packed, {"weight": w.shape})
    back = gp.QuantizedWeight(form, **unpacked["weight"]).tensors()
    assert back.keys() == w.tensors().keys()
    assert all(torch.equal(back[name].float(), t.float()) for name, t in w.tensors().items())


@pytest.mark.parametrize("seed", range(8))
def test_every_call_within_the_limits_has_a_warm_bucket(seed):
    draw = random.Random(seed).randint
    limits = Limits(draw(1, 9000), (), draw(1, 300), draw(1, 40000))
    runtime = offline_runtime(gp.Target.parse("sm120"))
    moe = b12x.adapter(gp.MoeSpec(8, 256, 64, 2, **NVFP4), runtime)
    assert {moe._bucket(tokens) for tokens in range(1, limits.tokens + 1)} == set(
        moe.buckets(limits)
    )
    attention = b12x.adapter(gp.AttentionSpec(8, 2, 128), runtime).pin()
    attention.warmup_unit(limits).compile.try_out()
    pages = math.ceil(limits.max_seq_len / 64)
    for _ in range(200):
        tokens, seqs = draw(1, limits.tokens), draw(1, limits.max_seqs)
        assert seqs <= attention._warm_bucket(True, tokens, seqs, draw(1, pages)).seqs < 2 * seqs
        assert (
            tokens <= attention._warm_bucket(False, tokens, seqs, pages).tokens < 4 * tokens + 128
        )
    assert attention._warm_bucket(True, 1, 1, pages + 1) is None


def test_a_folder_that_cannot_be_written_is_still_read(tmp_path, monkeypatch):
    def refuse(**_):
        raise OSError(30, "Read-only file system")

    (tmp_path / "b12x/ab").mkdir(parents=True)
    (tmp_path / "b12x/ab/old.o").write_text("built before")
    monkeypatch.delenv(cache.VARIABLE)
    monkeypatch.setattr("glowplug.cache.folders.TemporaryFile", refuse)
    with pytest.warns(RuntimeWarning, match="Read-only"), cache.b12x_folder(tmp_path) as folder:
        (folder / "ab/new.o").write_text((folder / "ab/old.o").read_text())
    assert [path.name for path in tmp_path.glob("b12x/*/*")] == ["old.o"]


def test_a_worker_that_dies_costs_only_its_own_job(tmp_path, monkeypatch):
    stand_in = tmp_path / "python"
    stand_in.write_text(
        "#!/bin/sh\nwhile read job; do\n"
        'case "$job" in *"[3, 0, 0]"*) echo killed >&2; exit 137;; esac\n'
        """echo '{"binaries": {}, "compiled": [], "scratch_bytes": 5}'\ndone\n"""
    )
    stand_in.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(stand_in))
    gpu, spec = pool.Gpu(gp.Target.parse("sm120"), 1), gp.GemmSpec(8, 128, **NVFP4)
    jobs = [pool.BucketJob(gpu, spec, (n, 0, 0)) for n in range(40)]
    context = BuildContext(cache.B12xStore(tmp_path, tmp_path), 3, threading.Event())
    outcomes = dict(pool.build(jobs, context))
    errors = {job.bucket[0]: each.deferred for job, each in outcomes.items() if each.deferred}
    assert (len(outcomes), errors) == (40, {3: "its compile worker ended with status 137: killed"})
