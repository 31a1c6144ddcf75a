import tomllib
from dataclasses import dataclass

import pytest
import torch

import glowplug as gp
from glowplug.models import read_model
from glowplug.models.profiles import write_profile
from glowplug.ops import SPECS, Spec
from glowplug.ops.limits import Limits
from glowplug.ops.spec import WeightedSpec


@dataclass(frozen=True)
class PagedToySpec(Spec):
    op = "paged_toy"

    width: int
    page_size: int
    eps: float = 1e-6
    bound: int | None = None

    def __post_init__(self):
        if isinstance(self.dtype, str):
            object.__setattr__(self, "dtype", getattr(torch, self.dtype))


@dataclass(frozen=True)
class WeightedToySpec(WeightedSpec):
    op = "weighted_toy"

    rows: int


@pytest.fixture
def toy_ops(monkeypatch):
    for spec_type in PagedToySpec, WeightedToySpec:
        monkeypatch.setitem(SPECS, spec_type.op, spec_type)


@pytest.fixture
def read(tmp_path):
    def read_layer(layer, before="", **settings):
        path = tmp_path / "a.toml"
        path.write_text(f"version = 1\n{before}\n[[blocks]]\nlayers = [{{ {layer} }}]\n")
        (group,) = read_model(path, **settings).layers
        return group.spec

    return read_layer


def test_a_new_op_takes_its_fields_and_the_settings_that_it_has(toy_ops, read):
    settings = {"dtype": "fp16", "page_size": 16, "quantize": "nvfp4", "tp": 2}
    paged = read('op = "paged_toy", width = 8', **settings)
    assert paged == PagedToySpec(8, 16, dtype=torch.float16)
    weighted = read('op = "weighted_toy", rows = 8', activations="a16", **settings)
    assert weighted == WeightedToySpec(8, format="nvfp4", activations="a16", dtype=torch.float16)
    with pytest.raises(ValueError, match=r"a\.toml: paged_toy: .*`width`"):
        read('op = "paged_toy"')


def test_a_written_profile_gives_the_same_specs_under_any_settings(toy_ops, tmp_path):
    specs = [
        gp.GemmSpec(192, 256, format="fp8_block", row_scales=True, activations="a16"),
        gp.AttentionSpec(4, 2, 64, page_size=16, kv_dtype="fp8", scale=1e-7, window=2**30),
        gp.MoeSpec(4, 256, 128, 2, "relu2", format="nvfp4", global_experts=8, dtype="fp16"),
        PagedToySpec(8, 32, eps=1e-5),
        WeightedToySpec(8),
    ]
    limits = Limits(max_tokens=99, cudagraph_capture_sizes=(2, 4))
    path = tmp_path / "a.toml"
    write_profile(path, specs, limits)
    model = read_model(path, tp=2, quantize="mxfp8", dtype="fp32", page_size=128)
    assert ([group.spec for group in model.layers], model.limits) == (specs, limits)
    assert sum("op = " in line for line in path.read_text().splitlines()) == len(specs)
    assert tomllib.loads(path.read_text())["version"] == 1


GEMM = 'op = "gemm", n = 32, k = 64'


@pytest.mark.parametrize(
    ("layer", "before", "field"),
    [
        (GEMM, "colour = 1", "colour"),
        (GEMM, "settings = 1", "settings"),
        (GEMM, "[settings]\npages = 1", "settings: .*pages"),
        (GEMM, "[limits]\ntokens = 1", "limits: .*tokens"),
        (GEMM, "[[blocks]]\nlayers = []", "layers"),
        (GEMM, f"[[blocks]]\ncount = 0\nlayers = [{{ {GEMM} }}]", "count"),
        ("n = 32", "", "op"),
        (GEMM + ", keep = 1", "", "gemm: .*keep"),
        (GEMM + ", kv_heads = true", "", "gemm: .*kv_heads"),
        (GEMM + ', shard = "m"', "", "shard"),
        (GEMM + ', dtype = "fp16"', "", "gemm: .*dtype"),
        (GEMM + ', name = "up", settings = { pages = 1 }', "", "up: settings: .*pages"),
        (GEMM + ", settings = { tp = 0 }", "", "tp"),
        ('op = "attention", num_heads = 1, num_kv_heads = 1, head_dim = 8, fuse = "a"', "", "fuse"),
    ],
)
def test_errors_name_the_file_and_the_field(read, layer, before, field):
    with pytest.raises(ValueError, match=rf"a\.toml: .*{field}"):
        read(layer, before)
