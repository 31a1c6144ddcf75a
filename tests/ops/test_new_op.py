"""A new op is a spec, an `Op`, a layer and a plan. The commands need to be told nothing else."""

import json
from dataclasses import dataclass

import pytest
import torch

import glowplug as gp
from glowplug import layers, ops
from glowplug.backends import torch as torch_backend
from glowplug.backends.torch.base import TorchPlan
from glowplug.bench import machine, selfcheck
from glowplug.layers.base import Layer
from glowplug.ops import Op, Spec
from glowplug.ops.limits import Limits
from glowplug.tuning.timing import Timing

CPU = torch.device("cpu")
SUITE = """version = 1
[[cases]]
op = "square"
layers = [{ width = 32 }]
options = [{}, { dtype = "float16" }]
tokens = [5]
"""
PROFILE = """version = 1
blocks = [{ count = 2, layers = [{ op = "square", width = 32 }] }]
"""


@dataclass(frozen=True)
class SquareSpec(Spec):
    op = "square"

    width: int


class SquareOp(Op[SquareSpec]):
    spec_type = SquareSpec

    def sample_inputs(self, spec, size, random):
        return (random.normal(size.tokens, spec.width, dtype=spec.dtype),)

    def reference(self, sample, rows, quantized):
        (x,) = sample.inputs
        return x[rows].float() ** 2

    def specs_to_check(self, dtype):
        return [SquareSpec(width=100, dtype=dtype)]


class Square(Layer[SquareSpec]):
    def __init__(self, width, *, dtype, device, backend):
        super().__init__(SquareSpec(width, dtype=dtype), backend, device)

    def forward(self, x):
        return self.get_plan().run(self._buffers, x)


class TorchSquare(TorchPlan[SquareSpec]):
    """It lists no routes."""

    def run(self, buffers, x):
        return x * x


@pytest.fixture(autouse=True)
def square(monkeypatch):
    """Stands for the lines in `ops/__init__.py`, in `layers.LAYERS` and in the torch back end."""
    monkeypatch.setitem(ops.OPS, "square", SquareOp())
    monkeypatch.setitem(ops.SPECS, "square", SquareSpec)
    monkeypatch.setitem(layers.LAYERS, "square", Square)
    monkeypatch.setitem(torch_backend.PLANS, "square", TorchSquare)
    # The built-in ops are checked elsewhere.
    for name in ops.OPS.keys() - {"square"}:
        monkeypatch.setattr(ops.OPS[name], "specs_to_check", lambda dtype: [])


def test_check_runs_it(glowplug):
    status, out, _ = glowplug("check", "--json")
    results = json.loads(out)["results"]
    assert status == 0
    assert {result["layer"] for result in results} == {"square width=100"}
    assert [(result["backend"], result["size"], result["status"]) for result in results] == [
        ("torch", "1", "passed"),
        ("torch", "3", "passed"),
        ("torch", "130", "passed"),
        ("triton", "any", "skipped"),
        ("b12x", "any", "skipped"),
    ]


def test_check_can_run_one_op_alone(glowplug, monkeypatch):
    monkeypatch.setattr(ops.OPS["gemm"], "specs_to_check", lambda dtype: [gp.GemmSpec(8, 16)])
    for op in "gemm", "square":
        out = glowplug("check", "--backend", "torch", "--op", op, "--json")[1]
        assert {result["layer"].split()[0] for result in json.loads(out)["results"]} == {op}
    status, _, err = glowplug("check", "--op", "cube")
    assert (status, "unknown op 'cube'" in err) == (2, True)


def test_check_finds_a_wrong_plan(monkeypatch):
    monkeypatch.setattr(TorchSquare, "run", lambda self, buffers, x: x * x.abs())
    outcomes = selfcheck.check_in_this_process("torch", CPU, torch.bfloat16)
    assert {outcome.status for outcome in outcomes} == {"failed"}
    assert "wrong answer" in outcomes[0].reason


def test_bench_times_it_and_the_peers_say_why_they_cannot(glowplug, tmp_path, monkeypatch):
    class CpuAsGpu:
        device, runtime, target = CPU, None, gp.Target.parse("h100")

        def timer(self, run):
            return Timing(10, 9, 11)

    monkeypatch.setattr(machine, "find_bench_gpu", CpuAsGpu)
    monkeypatch.setattr(machine, "measure_ceilings", lambda bench_gpu: machine.Ceilings(1e9, {}))
    (tmp_path / "suite.toml").write_text(SUITE)
    status, out, _ = glowplug("bench", tmp_path / "suite.toml", "--json")
    first, second = json.loads(out)["results"]
    assert status == 0
    assert (first["layer"], second["layer"]) == ("square width=32", "square width=32 dtype=float16")
    assert (first["time_us"], first["bytes"], first["flops"]) == (10, 2 * 5 * 32 * 2, 0)
    assert first["peers"]["vLLM Triton"] == {"missing": "it has no kernel for the op square"}


@pytest.mark.filterwarnings("ignore::glowplug.FallbackWarning")
def test_explain_and_warmup_read_it_from_a_profile(glowplug, tmp_path):
    (tmp_path / "model.toml").write_text(PROFILE)
    options = tmp_path / "model.toml", "--target", "sm90", "--json"
    (layer,) = json.loads(glowplug("explain", *options)[1])["layers"]
    assert (layer["op"], layer["count"], layer["backend"]) == ("square", 2, "torch")
    (unit,) = json.loads(glowplug("warmup", *options)[1])["details"]
    assert unit["name"] == "torch square width=32"


def test_its_torch_plan_can_load_its_kernels_from_a_sample():
    TorchSquare(SquareSpec(32), runtime=None).load_kernels(Limits(), buffers=None, device=CPU)
