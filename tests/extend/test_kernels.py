"""A user's own Triton kernel: declaring its variants, warming it and launching it."""

from __future__ import annotations

import copy

import pytest
import torch
import triton
import triton.language as tl

import glowplug as gp
from glowplug.extend import Kernel, launch
from tests.extend.backends import Dense, DensePlan

pytestmark = pytest.mark.triton_version


@triton.jit
def add(source, result, size: tl.int32, amount: tl.float32, block: tl.constexpr):
    offsets = tl.program_id(0) * block + tl.arange(0, block)
    values = tl.load(source + offsets, mask=offsets < size) + amount
    tl.store(result + offsets, values, mask=offsets < size)


@triton.jit
def constexpr_first(block: tl.constexpr, source):
    pass


@triton.jit
def odd_scalar(source, flag: tl.int1):
    pass


@triton.jit
def fill_where(mask, result, value: tl.constexpr = 1):
    offsets = tl.arange(0, 64)
    tl.store(result + offsets, value, mask=tl.load(mask + offsets))


@triton.jit
def clashes(source, stages: tl.constexpr):
    pass


def declare(*blocks, **options):
    """Return a new kernel, of which this process has built nothing."""
    kernel = Kernel(add, **options)
    for block in blocks:
        kernel.binary(source=torch.float32, result=torch.float32, block=block)
    return kernel


class Add(torch.nn.Module):
    def __init__(self, kernel):
        super().__init__()
        self.glowplug_kernels = [kernel]

    def forward(self, x, variant=0):
        binary, result = self.glowplug_kernels[0].binaries[variant], torch.empty_like(x)
        launch(binary, [triton.cdiv(len(x), binary.constants["block"])], x, result, len(x), 0.5)
        return result


@pytest.mark.kernel
def test_it_computes_the_right_values(device):
    module = Add(declare(64))
    gp.warm_up(module)
    for size in 0, 1, 63, 64, 65:
        x = torch.randn(size, device=device)
        assert torch.equal(module(x), x + 0.5)


def test_a_module_s_kernels_are_warmed_and_frozen():
    model = torch.nn.Sequential(Add(declare(64, 128)))
    x = torch.empty(1000, device="meta")
    with gp.offline("sm90"):
        with (
            gp.freeze(),
            pytest.raises(gp.LateCompileError, match=r"add\[fp32, block=64.*size=1000"),
        ):
            model(x)
        report = gp.warm_up(model)
        assert (report.binaries, report.units[0].name) == (2, "kernel add")
        with gp.freeze() as frozen:
            for size in 1, 16, 17, 1000:
                copy.deepcopy(model)[0](x[:size], variant=size % 2)
        assert not frozen.misses


def test_a_kernel_or_a_variant_is_warmed_by_itself():
    kernel = declare(64, 128)
    assert gp.warm_up(kernel, target="sm120", dry_run=True).binaries == 2
    report = gp.warm_up([kernel.binaries[0]], target="sm90")
    assert (report.binaries, report.target) == (1, "sm90")
    with pytest.raises(ValueError, match="add has no variants"):
        gp.warm_up(declare())


def test_constexpr_defaults_and_boolean_pointers():
    kernel, pointers = Kernel(fill_where), {"mask": torch.bool, "result": torch.float32}
    default = kernel.binary(**pointers)
    assert default is kernel.binary(**pointers, value=1)
    assert default is not kernel.binary(**pointers, value=1.0)
    assert gp.warm_up(default, target="sm90").binaries == 1


def test_a_module_without_tensors_is_warmed_for_the_device_that_is_not_the_cpu():
    parts = torch.nn.Embedding(2, 2), torch.nn.Linear(2, 2, device="meta"), Add(declare(64))
    assert gp.warm_up(torch.nn.Sequential(*parts), target="sm90", dry_run=True).binaries == 1


def test_a_module_on_the_cpu_has_nothing_to_build():
    assert gp.warm_up(torch.nn.Sequential(torch.nn.Linear(2, 2), Add(declare(64)))).units == []


def test_a_list_of_something_else_fails_its_module():
    with pytest.raises(gp.WarmupError, match="glowplug_kernels must list kernels"):
        gp.warm_up(Add(add))


def test_a_plan_s_binaries_are_warmed():
    kernel = declare(64)

    class AddPlan(DensePlan):
        def binaries(self, limits):
            return kernel.binaries

    gp.register_backend("mine", Dense(AddPlan))
    report = gp.warm_up(gp.GemmSpec(48, 128), backend="mine", target="sm90")
    assert report.units[0].binaries == (kernel.binaries[0].name,)
    assert report.compiled + report.cached == 1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Kernel(lambda x: x), "plain @triton.jit function"),
        (lambda: Kernel(triton.heuristics({})(add)), "no autotuning or heuristics"),
        (lambda: Kernel(constexpr_first), "must be its last parameters"),
        (lambda: Kernel(clashes), "rename stages of clashes"),
        (lambda: Kernel(odd_scalar), "flag of odd_scalar .* annotated as int1"),
        (lambda: Kernel(add, multiples={"n": 16}), "no parameter 'n'"),
        (lambda: Kernel(add).binary(source=torch.float32, block=8), "dtype for the pointer result"),
        (lambda: Kernel(add).binary(source=None, result=None), "value for the constexpr block"),
        (lambda: Kernel(add).binary(source=None, result=None, block=8, size=1), "constexpr 'size'"),
        (lambda: Kernel(add).binary(source="fp32", result=None, block=8), "source of add must be"),
    ],
)
def test_a_bad_declaration_is_explained(make, message):
    with pytest.raises(TypeError, match=message):
        make()


X = torch.zeros(64)


@pytest.mark.parametrize(
    ("grid", "arguments", "message"),
    [
        (1, (X, X, 64, 1.0), "grid must be one, two or three sizes"),
        ((1.0,), (X, X, 64, 1.0), "grid must be one, two or three sizes"),
        ((1, 2**16), (X, X, 64, 1.0), "cannot run on a grid of"),
        ((1,), (X, X, 64, 1.0, 64), "takes 4 arguments, without its constexprs; got 5"),
        ((1,), (X.half(), X, 64, 1.0), "source .* must be a float32 tensor, got torch.float16"),
        ((1,), (X, X[1:], 48, 1.0), "result .* must be aligned to 16 bytes"),
        ((1,), (X, X, 63, 1.0), "size .* must be a multiple of 16, got 63"),
        ((1,), (X, X, 2**31, 1.0), "size .* must fit in 32 bits"),
        ((1,), (X, X, 64.0, 1.0), "size .* must be an integer"),
        ((1,), (X, X.to("meta"), 64, 1.0), "needs tensors on one device, got cpu, meta"),
        ((1,), (X, X, 64, 1.0), "cannot run on cpu"),
    ],
)
def test_a_bad_launch_is_explained(grid, arguments, message):
    (binary,) = declare(64, multiples={"size": 16}).binaries
    with pytest.raises((TypeError, ValueError), match=message):
        launch(binary, grid, *arguments)
